"""Calls of every operation, with the results that NumPy gives for Burn's meaning.

Axes of size 5 or more are also tried as symbolic, so channels and kernels stay below that.
"""

import functools
import itertools
import operator
from typing import Any, NamedTuple

import numpy as np

from fusion_mlir.ir import dtypes
from fusion_mlir.ops.registry import ENTRIES
from tests.ops import oracles

_PLAIN = ("exp", "log", "log1p", "sqrt", "floor", "ceil", "trunc")
_TRIGONOMETRY = ("sin", "cos", "tan", "sinh", "cosh", "tanh")


class Case(NamedTuple):
    name: str
    arguments: tuple
    options: dict[str, Any]
    expected: tuple[np.ndarray, ...]

    def __str__(self):
        def brief(x):
            return f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else repr(x)[:60]

        return f"{self.name}({', '.join(map(brief, self.arguments))}, {self.options})"


class Maker:
    """Makes the data and the cases for one dtype."""

    def __init__(self, dtype):
        self.dtype, self.cases, self.random = dtype, [], np.random.default_rng(1)
        self.is_float = dtype in dtypes.FLOATS

    def data(self, *shape, low=-3.0, high=3.0):
        if self.is_float:
            return self.random.uniform(low, high, shape).astype(self.dtype)
        if self.dtype == dtypes.BOOL:
            return self.mask(*shape)
        low = max(low, 0) if self.dtype in dtypes.UNSIGNED else low
        return self.random.integers(round(3 * low), round(3 * high), shape).astype(self.dtype)

    def mask(self, *shape):
        return self.random.random(shape) < 0.4

    def indices(self, size, *shape, dtype=np.int32):
        return self.random.integers(size, size=shape).astype(dtype)

    def add(self, name, oracle, *arguments, gives=None, **options):
        """`oracle` takes the same arguments, with floats in float64."""
        if self.dtype not in ENTRIES[name].dtypes:
            return
        with np.errstate(all="ignore"):
            results = oracle(*map(self._exact, arguments), **options)
        results = results if isinstance(results, tuple) else (results,)
        kinds = gives or [self.dtype] * len(results)
        expected = tuple(self._rounded(*pair) for pair in zip(results, kinds, strict=True))
        self.cases.append(Case(name, arguments, options, expected))

    def _exact(self, x):
        is_float = isinstance(x, np.ndarray) and x.dtype in dtypes.FLOATS
        return x.astype(np.float64) if is_float else x

    def _rounded(self, x, dtype):
        x, dtype = np.asarray(x), np.dtype(dtype)
        wraps = x.dtype.kind == "f" and dtype in dtypes.INTEGERS
        return (x.astype(np.int64) if wraps else x).astype(dtype)


def _quotient(a, b):
    return a / b if a.dtype.kind == "f" else np.trunc(a / b)


def _arithmetic(m):
    x, y, positive = m.data(3, 7), m.data(1, 7), m.data(3, 7, low=0.4)
    y[0, :3] = x[0, :3]
    divisor = np.where(y == 0, np.ones_like(y), y)
    for name, oracle in {
        "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _quotient,
        "rem": np.remainder, "clamp_min": np.maximum, "clamp_max": np.minimum,
        "arc_tan2": np.arctan2, "hypot": np.hypot, "and_": np.logical_and, "or_": np.logical_or,
        "xor": np.logical_xor, "bitwise_and": np.bitwise_and, "bitwise_or": np.bitwise_or,
        "bitwise_xor": np.bitwise_xor,
    }.items():  # fmt: skip
        m.add(name, oracle, x, y if m.dtype == dtypes.BOOL else divisor)
        m.add(name, oracle, x, True if m.dtype == dtypes.BOOL else 2)
    for name, oracle in {
        "equal": np.equal, "not_equal": np.not_equal, "greater": np.greater, "lower": np.less,
        "greater_equal": np.greater_equal, "lower_equal": np.less_equal,
    }.items():  # fmt: skip
        m.add(name, oracle, x, y, gives=[bool])
    for name, oracle in {
        "neg": np.negative, "abs": np.abs, "sign": np.sign, "not_": np.logical_not,
        "bitwise_not": np.invert, "recip": np.reciprocal, "erf": oracles.erf, "round": np.rint,
        **{name: getattr(np, name) for name in _PLAIN},
        **{name: getattr(np, name) for name in _TRIGONOMETRY},
        **{f"arc_{n}": getattr(np, f"arc{n}") for n in _TRIGONOMETRY},
    }.items():  # fmt: skip
        m.add(name, oracle, x)
    counts = m.indices(64, 3, 7, dtype=m.dtype)
    m.add("bitwise_left_shift", np.left_shift, x, counts)
    m.add("bitwise_right_shift", np.right_shift, x, counts)
    m.add("powi", np.power, x, m.indices(4, 3, 7, dtype=np.int32 if m.is_float else m.dtype))
    m.add("powi", np.power, x, 3)
    m.add("powf", np.power, positive, y)
    m.add("powf", np.power, x, 1.5)
    m.add("clamp", np.clip, x, 1, 2)
    m.add("mask_where", lambda t, k, v: np.where(k, v, t), y, m.mask(3, 1), x)
    m.add("mask_fill", lambda t, k, v: np.where(k, v, t), y, m.mask(3, 7), 1)
    m.add("cast", lambda x, _: x, positive, "uint8", gives=["uint8"])
    m.add("into_float", lambda x: x, x, gives=["float32"])
    m.add("into_int", lambda x: x, x, gives=["int32"])
    if m.is_float:
        special = np.array([np.nan, np.inf, -np.inf, -0.0, 0.5, 1.5, -2.5], m.dtype)
        m.add("is_nan", np.isnan, special, gives=[bool])
        m.add("is_inf", np.isinf, special, gives=[bool])
        m.add("round", np.rint, special)
        m.add("sign", np.sign, special)
        m.add("clamp", np.clip, special, -1, 1)
        m.add("rem", np.remainder, special, -2)
    for name, fill in {"zeros": 0, "ones": 1, "empty": 0}.items():
        m.add(name, lambda shape, _, fill=fill: np.full(shape, fill), (2, 3), m.dtype)
    m.add("full", np.full, (2, 3), 1, m.dtype)


def _region(ranges):
    return [slice(start, end) for start, end, _ in ranges], [
        slice(None, None, r[2]) for r in ranges
    ]


def _sliced(x, ranges):
    intervals, steps = _region(ranges)
    return x[*intervals][*steps]


def _assigned(x, ranges, value):
    out = x.copy()
    _sliced(out, ranges)[...] = value
    return out


def _movement(m):
    x = m.data(2, 9, 5)
    m.add("reshape", np.reshape, x, (-1, 2))
    m.add("swap_dims", np.swapaxes, x, 0, 2)
    m.add("permute", np.transpose, x, (1, 2, 0))
    m.add("flip", np.flip, x, (0, 1))
    m.add("expand", np.broadcast_to, m.data(3, 1), (2, 3, 4))
    windows = np.lib.stride_tricks.sliding_window_view
    m.add("unfold", lambda x, dim, size, step: windows(x, size, dim)[:, ::step], x, 1, 3, 2)
    m.add("unfold", lambda *_: np.zeros((2, 0, 5, 12)), x, 1, 12, 2)
    m.add("repeat_dim", lambda x, dim, times: np.concatenate([x] * times, dim), x, 1, 3)
    m.add("repeat_dim", lambda x, *_: x[:, :0], x, 1, 0)
    m.add("cat", np.concatenate, [x, x[:, :0], m.data(2, 3, 5), x], 1)
    for ranges in (
        [(0, None, -1), (2, 8, -2)],
        [(1, 2, 1), (-7, 99, 3), (-99, -1, -3)],
        [(0, 2, 1), (6, 2, -1)],
    ):
        m.add("slice", _sliced, x, ranges)
        m.add("slice_assign", _assigned, x, ranges, m.data(*_sliced(x, ranges).shape))


def _indexing(m):
    x, rows, along = m.data(3, 6), m.indices(6, 8, dtype=np.uint8), m.indices(6, 3, 8, dtype=int)
    values, pairs = m.data(3, 8), m.indices(2, 4, 3, 2, dtype=np.int16)
    m.add("select", lambda x, dim, i: x.take(i, dim), x, 1, rows)
    m.add("gather", lambda x, dim, i: np.take_along_axis(x, i, dim), x, 1, along)
    for name, indices, place in (
        ("select_add", rows, lambda p: (p[0], rows[p[1]])),
        ("scatter_add", along, lambda p: (p[0], along[p])),
    ):
        m.add(
            name,
            lambda x, _, i, v, p=place: oracles.scatter(x, p, v, np.add),
            x,
            1,
            indices,
            values,
        )
    cube, slices = m.data(2, 3, 5), m.data(4, 3, 5, low=0.4, high=1.2)
    m.add("gather_nd", lambda x, i: x[*np.moveaxis(i, -1, 0)], cube, pairs)
    for reduction, combine in {
        "Assign": lambda _, new: new, "Add": np.add, "Mul": np.multiply,
        "Min": np.minimum, "Max": np.maximum,
    }.items():  # fmt: skip

        def oracle(x, i, v, _, combine=combine):
            return oracles.scatter(x, lambda p: (*i[p[:2]], p[2]), v, combine)

        m.add("scatter_nd", oracle, cube, pairs, slices, reduction)
    words = m.indices(3, 2, 5)
    m.add("embedding", operator.getitem, x, words)

    def gradient(weights, out_grad, indices):
        return oracles.adjoint(lambda w: w[indices], weights.shape, out_grad)

    m.add("embedding_backward", gradient, x, m.data(2, 5, 6), words)


def _mean(x, axis=None, keepdims=True):
    total = x.sum(axis, x.dtype, keepdims=keepdims)
    return _quotient(total, x.size // total.size)


def _reductions(m):
    x = m.data(2, 7, 3, low=-1.5, high=1.5)
    for name, oracle in {
        "sum": np.sum, "prod": np.prod, "mean": _mean, "max": np.max, "min": np.min,
        "max_abs": lambda x, *a, **k: np.max(abs(x), *a, **k), "any": np.any, "all": np.all,
    }.items():  # fmt: skip
        gives = [bool] if name in ("any", "all") else None
        m.add(name, lambda x, f=oracle: f(x).reshape(1), x, gives=gives)
        m.add(f"{name}_dim", functools.partial(oracle, keepdims=True), x, 1, gives=gives)
        if name in ("sum", "prod", "any", "all"):
            m.add(f"{name}_dim", functools.partial(oracle, keepdims=True), x[:, :0], 1, gives=gives)
    x = np.concatenate([x, x[:, :2]], 1)  # Ties.
    if m.is_float:
        x[0, 3:5, 0] = np.nan
    both = [m.dtype, "int64"]
    for kind, ufunc in {
        "sum": np.add,
        "prod": np.multiply,
        "max": np.maximum,
        "min": np.minimum,
    }.items():
        m.add(f"cum_{kind}", ufunc.accumulate, x, 1)
    for kind in ("max", "min"):
        find, pick = (
            functools.partial(getattr(np, n), keepdims=True) for n in (f"arg{kind}", kind)
        )
        m.add(
            f"arg_{kind}", lambda x, a, dtype, f=find: f(x, a), x, 1, dtype="int8", gives=["int8"]
        )
        m.add(
            f"{kind}_dim_with_indices", lambda *a, f=find, p=pick: (p(*a), f(*a)), x, 1, gives=both
        )

    def ordered(x, dim, descending, k=None):
        keys = np.nan_to_num(x.astype(float), nan=np.inf) * (-1 if descending else 1)
        order = np.argsort(keys, dim, kind="stable")[:, :k]
        return np.take_along_axis(x, order, dim), order

    m.add("sort_with_indices", ordered, x, 1, True, gives=both)
    m.add("sort", lambda *a: ordered(*a)[0], x, 1, False)
    m.add("arg_sort", lambda *a: ordered(*a)[1], x, 1, False, gives=["int64"])
    m.add("topk_with_indices", lambda x, dim, k: ordered(x, dim, True, k), x, 1, 9, gives=both)
    m.add("topk", lambda x, dim, k: ordered(x, dim, True, k)[0], x, 1, 3)
    m.add("arg_topk", lambda x, dim, k: ordered(x, dim, True, k)[1], x, 1, 3, gives=["int64"])


def _activations(m):
    x, g, slope = m.data(3, 7), m.data(3, 7), oracles.derivative

    def log_sigmoid(x):
        return np.log(oracles.sigmoid(x))

    m.add("relu", lambda x: x * (x > 0), x)
    m.add("relu_backward", lambda y, g: g * (y > 0), x, g)
    m.add("leaky_relu", lambda x, a: np.where(x < 0, a * x, x), x, 0.25)
    m.add("prelu", lambda x, a: np.where(x < 0, a * x, x), x, m.data(1, 7))
    m.add("gelu", oracles.gelu, x)
    m.add("gelu_backward", lambda x, g: g * slope(oracles.gelu, x), x, g)
    m.add("sigmoid", oracles.sigmoid, x)
    m.add("sigmoid_backward", lambda y, g: g * y * (1 - y), x, g)
    m.add("hard_sigmoid", lambda x, a, b: np.clip(a * x + b, 0, 1), x, 0.3, 0.4)
    m.add("log_sigmoid", log_sigmoid, x)
    m.add("log_sigmoid_backward", lambda x, g: g * slope(log_sigmoid, x), x, g)
    if m.is_float:
        far = np.array([[-2000, -80, 80, 2000]], m.dtype)
        m.add("sigmoid", oracles.sigmoid, far)
        m.add("log_sigmoid", lambda x: -np.logaddexp(0, -x), far)
        m.add("softmax", oracles.softmax, far, 1)
    m.add("softmax", oracles.softmax, x, 0)
    m.add("log_softmax", lambda x, axis: np.log(oracles.softmax(x, axis)), x, 1)
    m.add("softmin", lambda x, axis: oracles.softmax(-x, axis), x, 1)


def _layers(m):
    x, w, b, g = m.data(2, 5, 6), m.data(6, 3), m.data(3), m.data(2, 5, 3)
    m.add("matmul", np.matmul, m.data(2, 1, 5, 6), m.data(1, 3, 6, 7))
    m.add(
        "cross",
        lambda a, b, _: np.cross(a * 1.0, b * 1.0, axis=1),
        m.data(5, 3, 1),
        m.data(1, 3, 2),
        1,
    )
    m.add("linear", lambda x, w, b: x @ w + b, x, w, b)
    m.add("linear", np.matmul, m.data(6), w)
    m.add("linear_x_backward", lambda w, g: oracles.adjoint(lambda x: x @ w, x.shape, g), w, g)
    m.add("linear_weight_backward", lambda x, g: oracles.adjoint(lambda w: x @ w, w.shape, g), x, g)
    m.add("linear_bias_backward", lambda g: g.sum((0, 1)), g)

    def layer_norm(x, gamma, beta, epsilon):
        deviation = np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return (x - x.mean(-1, keepdims=True)) / deviation * gamma + (0 if beta is None else beta)

    def batch_norm(x, gamma, beta, mean, variance, epsilon):
        return ((x.swapaxes(1, 2) - mean) / np.sqrt(variance + epsilon) * gamma + beta).swapaxes(
            1, 2
        )

    m.add("layer_norm", layer_norm, x, m.data(6), m.data(6), 0.1)
    m.add("layer_norm", layer_norm, x, m.data(6), None, 1e-5)
    m.add("batch_norm", batch_norm, x, m.data(5), m.data(5), m.data(5), m.data(5, low=0.5), 0.1)
    q, k, v = m.data(2, 2, 7, 4), m.data(2, 2, 5, 4), m.data(2, 2, 5, 3)
    hidden = m.mask(2, 1, 7, 5)
    hidden[0, 0, 1] = True
    m.add("attention", oracles.attention, q, k, v)
    m.add("attention", oracles.attention, q, k, v, is_causal=True)
    m.add("attention", oracles.attention, k, q, q, is_causal=True, scale=0.3)
    m.add("attention", oracles.attention, q, k, v, hidden, m.data(1, 2, 7, 5), softcap=2.0)


def _convolutions(m):
    for shape, kernel, options, padding_out in (
        ((2, 4, 9), (3,), {"stride": 3, "padding": 4, "dilation": 2, "groups": 2}, 2),
        ((1, 2, 6, 7), (3, 2), {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}, (1, 0)),
        ((1, 2, 5, 6), (1, 3), {"stride": 2, "groups": 2}, 3),
        ((1, 2, 3, 5, 2), (2, 3, 1), {"stride": (1, 2, 1), "padding": (1, 0, 0)}, 0),
    ):
        rank, per_group = len(kernel), shape[1] // options.get("groups", 1)
        x = m.data(*shape, low=-1, high=1)
        for name, forward, weight, chosen in (
            (f"conv{rank}d", oracles.conv, m.data(4, per_group, *kernel), options),
            (
                f"conv_transpose{rank}d",
                oracles.conv_transpose,
                m.data(shape[1], 2, *kernel),
                {**options, "padding_out": padding_out},
            ),
        ):
            g = m.data(
                *forward(x.astype(float), weight.astype(float), **chosen).shape, low=-1, high=1
            )
            bias = m.data(g.shape[1])

            def for_x(x, w, g, f=forward, **options):
                return oracles.adjoint(lambda x: f(x, w, **options), x.shape, g)

            def for_weight(x, w, g, f=forward, **options):
                return oracles.adjoint(lambda w: f(x, w, **options), w.shape, g)

            m.add(name, forward, x, weight, bias, **chosen)
            m.add(f"{name}_weight_backward", for_weight, x, weight, g, **chosen)
            m.add(
                f"{name}_bias_backward", lambda x, b, g: g.sum((0, *range(2, g.ndim))), x, bias, g
            )
            if forward is oracles.conv:
                m.add(f"{name}_x_backward", for_x, x, weight, g, **chosen)


def _padding(m):
    def padded(x, pairs, mode, value=0):
        return np.pad(x, pairs, mode.lower(), **({"constant_values": value} if value else {}))

    m.add("pad", padded, m.data(2, 5), [(1, 0), (2, 3)], "Constant", 1)
    m.add("pad", padded, m.data(2, 5), [(0, 1), (4, 2)], "Reflect")
    m.add("pad", padded, m.data(1, 5, 2), [(2, 1), (0, 7), (0, 0)], "Edge")
    m.add("sum_dims", lambda x, axes: x.sum(axes, keepdims=True), m.data(2, 5, 3), (2, 0))
    x, weight = m.data(1, 2, 6, 5, low=-1, high=1), m.data(2, 1, 3, 2)
    options = {"stride": (2, 1), "padding": [(0, 2), (3, 1)], "groups": 2}
    g = m.data(1, 2, 3, 8, low=-1, high=1)

    def for_x(x, w, g, **options):
        return oracles.adjoint(lambda x: oracles.conv(x, w, **options), x.shape, g)

    def for_weight(x, w, g, **options):
        return oracles.adjoint(lambda w: oracles.conv(x, w, **options), w.shape, g)

    m.add("conv2d", oracles.conv, x, weight, **options)
    m.add("conv2d_x_backward", for_x, x, weight, g, **options)
    m.add("conv2d_weight_backward", for_weight, x, weight, g, **options)


def _deformable(m):
    if not m.is_float:
        return
    # Offsets stay off the pixels, where the slope jumps.
    offset = m.random.integers(-2, 2, (1, 8, 2, 2)) + m.random.uniform(0.3, 0.7, (1, 8, 2, 2))
    tensors = [m.data(1, 2, 3, 4), offset.astype(m.dtype), m.data(2, 1, 1, 2), m.data(1, 4, 2, 2)]
    options = {"stride": (3, 1), "padding": (1, 0), "dilation": (1, 2)}
    options |= {"weight_groups": 2, "offset_groups": 2}

    def backward(*arguments, **options):
        *given, g = arguments

        def gradient(n):  # Within a pixel it is linear in each element.
            def change(unit):
                moved = [*given[:n], given[n] + unit / 4, *given[n + 1 :]]
                return 4 * (oracles.deform_conv(*moved, **options) - y)

            return oracles.adjoint(change, given[n].shape, g)

        y = oracles.deform_conv(*given, **options)
        return tuple(gradient(n) for n, each in enumerate(given) if each is not None)

    weight = m.data(3, 2, 1, 2)
    m.add("deform_conv2d", oracles.deform_conv, *tensors, m.data(2), **options)
    m.add("deform_conv2d", oracles.deform_conv, m.data(2, 2, 5, 2), m.data(2, 4, 5, 1), weight)
    m.add("deform_conv2d_backward", backward, *tensors, None, m.data(1, 2, 2, 2), **options)


def _losses(m):
    if not m.is_float:
        return
    log_probs = np.log(oracles.softmax(m.random.normal(size=(5, 4, 3)), 2)).astype(m.dtype)
    # Repeated labels, no labels, padding that is out of range, and a sequence that is cut short.
    labels = np.array([[0, 0, 2], [2, 0, 2], [2, 9, -1], [0, 2, 0]])
    given = log_probs, labels, np.array([5, 4, 5, 3]), np.array([3, 0, 1, 2])

    def backward(log_probs, labels, steps, counts, g, blank):
        slope = np.exp(log_probs) - oracles.ctc(log_probs, labels, steps, counts, blank)[1]
        return slope * g[:, None] * (np.arange(5)[:, None] < steps)[..., None]

    m.add("ctc_loss", lambda *arguments: oracles.ctc(*arguments)[0], *given, 1)
    m.add("ctc_loss_backward", backward, *given, m.data(4), 1)


def _with_backward(m, name, forward, x, *arguments, **options):
    """A linear operation, and its adjoint."""
    if not m.is_float:
        return
    m.add(name, forward, x, *arguments, **options)
    g = m.data(*m.cases[-1].expected[0].shape)

    def backward(x, g, *_, **__):
        return oracles.adjoint(lambda x: forward(x, *arguments, **options), x.shape, g)

    m.add(f"{name}_backward", backward, x, g, *(() if "adaptive" in name else arguments), **options)


def _pools(m):
    for shape, kernel, stride, padding, dilation, ceil_mode in (
        ((2, 1, 5), 2, 2, 1, 1, True),  # The last window holds no data.
        ((1, 2, 9), 2, 3, 0, 2, False),
        ((1, 2, 6, 6), 2, 2, 0, 1, False),
        ((1, 1, 6, 7), (3, 4), (2, 1), (1, 2), (2, 1), True),
    ):
        x, name = m.data(*shape), f"pool{len(shape) - 2}d"
        for counted in (True, False) if padding else (True,):
            options = {"count_include_pad": counted, "ceil_mode": ceil_mode}
            _with_backward(
                m, f"avg_{name}", oracles.avg_pool, x, kernel, stride, padding, **options
            )
        if m.dtype == dtypes.BOOL:
            continue
        x, window = x.copy(), (kernel, stride, padding, dilation)
        x[..., :2] = dtypes.lowest(m.dtype) if m.dtype.itemsize < 8 else 0  # Ties with the padding.
        peaks, indices = oracles.max_pool(x.astype(float), *window, ceil_mode)
        peaks = np.maximum(peaks, dtypes.lowest(m.dtype))

        def backward(x, g, indices, *_, **__):
            return oracles.adjoint(lambda x: oracles.picked(x, indices), x.shape, g)

        options = {"ceil_mode": ceil_mode}
        m.add(f"max_{name}", lambda *_, p=peaks, **__: p, x, *window, **options)
        name, both = f"max_{name}_with_indices", [m.dtype, "int64"]
        m.add(name, lambda *_, r=(peaks, indices), **__: r, x, *window, gives=both, **options)
        m.add(f"{name}_backward", backward, x, m.data(*peaks.shape), indices, *window, **options)
    for shape, size in (((2, 1, 7), (3,)), ((1, 2, 6, 5), (2, 7)), ((1, 1, 5, 3, 6), (1, 6, 4))):
        name = f"adaptive_avg_pool{len(size)}d"
        _with_backward(m, name, oracles.adaptive_avg_pool, m.data(*shape), size)
    options = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
    m.add("unfold4d", oracles.unfold4d, m.data(2, 2, 5, 6), (2, 3), **options)


def _resampling(m):
    for mode, aligned, shape, size in (
        ("Nearest", True, (30, 2), (22, 6)),  # Burn's float ratio misses a cell for 30 to 22.
        ("Nearest", False, (5, 7), (8, 3)),
        ("NearestExact", True, (5, 7), (10, 3)),
        *itertools.product(("Bilinear", "Bicubic", "Lanczos3"), (True, False), [(5, 7)], [(8, 3)]),
        ("Bilinear", True, (1, 5), (3, 1)),
    ):
        x, options = m.data(1, 2, *shape), {"mode": mode, "align_corners": aligned}
        _with_backward(m, "interpolate", oracles.interpolate, x, size, **options)
        if mode.startswith("Nearest") and not m.is_float:
            m.add("interpolate", oracles.interpolate, x, size, **options)
    x, grid = m.data(2, 2, 5, 6), m.data(2, 3, 7, 2, low=-2.5, high=2.5)
    for padding_mode, mode, aligned in (
        *itertools.product(("Zeros", "Border", "Reflection"), ["Bilinear"], (True, False)),
        ("Zeros", "Nearest", True),
        ("Reflection", "Nearest", False),
    ):
        options = {"mode": mode, "padding_mode": padding_mode, "align_corners": aligned}
        m.add("grid_sample2d", oracles.grid_sample, x, grid, **options)


def _fourier(m):
    def forward(x, dim, n):
        spectrum = np.fft.rfft(x, n, dim)
        return spectrum.real, spectrum.imag

    def inverse(re, im, dim, n):
        return np.fft.irfft(re + 1j * im, n, dim)

    for shape, dim, n in (((4, 5), 0, None), ((2, 11), 1, 16), ((2, 11, 2), 1, 9), ((3,), 0, 1)):
        m.add("rfft", forward, m.data(*shape), dim, n)
    for shape, dim, n in (((3, 5), 0, None), ((2, 6), 1, 16), ((2, 6), 1, 7), ((3,), 0, 1)):
        m.add("irfft", inverse, m.data(*shape), m.data(*shape), dim, n)


FAMILIES = {
    family.__name__[1:]: family
    for family in (
        _arithmetic, _movement, _indexing, _reductions, _activations, _layers, _convolutions,
        _pools, _resampling, _fourier, _padding, _deformable, _losses,
    )
}  # fmt: skip


@functools.cache
def cases(family, dtype):
    maker = Maker(np.dtype(dtype))
    FAMILIES[family](maker)
    return maker.cases
