"""A plain NumPy interpreter of the primitives: the oracle for everything below a Graph.

It is written to be obviously right, and shares no arithmetic with the compiler. Maths functions
are taken in float64 and sums in at least float32, then rounded once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from fusion_mlir.errors import CHECK_ERRORS, BoundsError, ShapeError
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.bounds import CAPACITY
from fusion_mlir.ir.build import RANDOM_KEY
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.module import inline_calls

_keys = np.random.default_rng(0)


def evaluate(
    graph: Graph, inputs: Mapping[str, np.ndarray], scalars: Mapping[str, object] | None = None
) -> dict[str, np.ndarray]:
    """Each output and written input by name. Random keys not in `scalars` are drawn afresh."""
    graph = inline_calls(graph)
    arrays = {name: np.asarray(inputs[name], t.dtype) for name, t in graph.parameters}
    drawn = {
        name: _keys.integers(1 << 64, dtype=np.uint64)
        for name in graph.scalars
        if name.startswith(RANDOM_KEY)
    }
    numbers = {**drawn, **(scalars or {})}
    values = {t: arrays[name] for name, t in graph.parameters}
    values |= {t: _held(graph.constants[name]).reshape(t.shape) for name, t in graph.weights}
    capacities = {each.name: 1 for each in graph.symbols if each.name.startswith(CAPACITY)}
    while True:
        try:
            _run_block(graph, values, _solve(graph, arrays, capacities | numbers), numbers)
            break
        except MemoryError as error:
            capacities[str(error).split()[0]] *= 2
    found = {name: np.array(values[t], order="C") for name, t in graph.results}
    outputs = {name: _trimmed(name, found, graph.padding) for name in graph.outputs}
    return outputs | {name: np.array(values[t], order="C") for name, t in graph.writes}


def _trimmed(name, results, padding):
    lengths = {axis: int(results[n]) for output, axis, n in padding.lengths if output == name}
    shape = [lengths.get(axis, size) for axis, size in enumerate(results[name].shape)]
    return results[name].reshape(-1)[: math.prod(shape)].reshape(shape)


def _run_block(graph, values, symbols, numbers):
    for op in graph.operations:
        attributes = {name: _concrete(value, symbols) for name, value in op.attributes.items()}
        operands = [values[t] for t in op.inputs]
        with np.errstate(all="ignore"):
            if op.name == "scalar":
                results = np.array(numbers[attributes["name"]], attributes["dtype"])
            elif op.is_control:
                results = _run_control(op, operands, attributes.get("count"), symbols, numbers)
            else:
                results = MEANINGS[op.name](*operands, **attributes)
            results = results if isinstance(results, tuple) else (results,)
            for tensor, result in zip(op.outputs, results, strict=True):
                values[tensor] = np.asarray(result).astype(tensor.dtype, copy=False)
                assert values[tensor].shape == _concrete(tensor.shape, symbols), op


def _run_control(op, operands, count, symbols, numbers):
    carried, captured = operands[: len(op.outputs)], operands[len(op.outputs) :]

    def run(region, index=None):
        values = dict(zip(region.arguments, [*carried, *captured], strict=True))
        _run_block(region, values, {**symbols, op.attributes.get("index"): index}, numbers)
        return tuple(values[t] for t in region.returned)

    if op.name == "if":
        return run(op.regions[0 if captured[0] else 1])
    if op.name == "bind_size":
        return run(op.regions[0], max(min(int(captured[0]), count - 1), 0))
    for index in range(count):
        if op.name == "while" and not carried[0]:
            break
        carried = run(op.regions[0], index)
    return tuple(carried)


def _held(data):
    return np.asarray(data.numpy() if hasattr(data, "numpy") else data)


def _solve(graph, arrays, scalars):
    symbols = {each.name: scalars[each.name] for each in graph.symbols if each.name in scalars}
    for name, tensor in graph.parameters:
        for size, found in zip(tensor.shape, arrays[name].shape, strict=False):
            if symbol := sizes.as_symbol(size):
                symbols.setdefault(symbol.name, found)
    for name, tensor in graph.parameters:
        if _concrete(tensor.shape, symbols) != arrays[name].shape:
            raise ShapeError(f"{name} must be {tensor.spec}, not {arrays[name].shape}")
    for guard in graph.guards:
        if not guard.holds(symbols):
            raise ShapeError(f"{guard} does not hold for {symbols}")
    return symbols


def _concrete(value, symbols):
    if isinstance(value, tuple):
        return tuple(_concrete(item, symbols) for item in value)
    return sizes.evaluate(value, symbols) if isinstance(value, sizes.Expr) else value


def _is_float(x):
    return x.dtype in dtypes.INEXACT


def _widened(x):
    return x.astype(dtypes.accumulator(x.dtype), copy=False)


def _exact(function):
    # One float32 operation and a second rounding give the correctly rounded 16-bit result.
    return lambda *operands: function(*map(_widened, operands))


def _maths(function):
    return lambda *operands: function(
        *(x.astype("D" if x.dtype.kind == "c" else "d") for x in operands)
    )


def _div(x, y):
    return _widened(x) / _widened(y) if _is_float(x) else (x - np.fmod(x, y)) // y


def _pow(x, y):
    if _is_float(x):
        return _maths(np.power)(x, y)
    of_units = np.where(x == 1, 1, np.where(x == -1, 1 - 2 * (y & 1).astype(np.int8), 0))
    return np.where(y < 0, of_units.astype(x.dtype), np.power(x, np.maximum(y, 0)))


def _as_complex(x):
    return np.ascontiguousarray(x).view(dtypes.complex_of(x.dtype))[..., 0]


def _cast(x, *, dtype):
    if dtype == dtypes.BFLOAT16:  # As ml_dtypes does before 0.7, whichever is installed.
        return x.astype(np.float32).astype(dtype)
    if not (_is_float(x) and dtype in dtypes.INTEGERS):
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    whole = np.trunc(np.nan_to_num(x.astype(np.float64)))
    above, below = whole >= float(limits.max), whole <= float(limits.min)
    inside = np.where(above | below, 0, whole).astype(dtype)
    return np.where(above, dtype.type(limits.max), np.where(below, dtype.type(limits.min), inside))


def _places(starts, shape, steps):
    return np.ix_(*(s + np.arange(n) * t for s, n, t in zip(starts, shape, steps, strict=True)))


def _store(x, update, mask, *, starts, steps):
    old = x[_places(starts, update.shape, steps)]
    return _update_slice(x, np.where(mask, update, old), starts=starts, steps=steps)


def _update_slice(x, update, *, starts, steps):
    result = x.copy()
    result[_places(starts, update.shape, steps)] = update
    return result


def _pad(x, fill, *, low, high, interior):
    shape = [
        before + n + max(n - 1, 0) * gap + after
        for n, before, after, gap in zip(x.shape, low, high, interior, strict=True)
    ]
    steps = [gap + 1 for gap in interior]
    return _update_slice(np.full(shape, fill, x.dtype), x, starts=low, steps=steps)


def _window(x, *, axis, size, step, dilation):
    span = max((size - 1) * dilation + 1, 0)
    count = max((x.shape[axis] - span) // step + 1, 0)
    places = np.arange(count)[:, None] * step + np.arange(size) * dilation
    return np.moveaxis(np.take(x, places, axis), axis + 1, -1)


def _indexed(x, indices, axis, checked):
    """Which indices are in range, and the places in `x` that those name."""
    valid = (indices >= 0) & (indices < x.shape[axis])
    if checked and not valid.all():
        raise BoundsError(f"index {indices[~valid][0]} is out of range for size {x.shape[axis]}")
    places = list(np.nonzero(valid))
    places[axis] = indices[valid].astype(np.int64)
    return valid, tuple(places)


def _gather(x, indices, *, axis, checked):
    valid, places = _indexed(x, indices, axis, checked)
    result = np.zeros(indices.shape, x.dtype)
    result[valid] = x[places]
    return result


def _check(x, condition, *, error, message, checked):
    if checked and not condition.all():
        raise CHECK_ERRORS[error](message)
    return x


_COMBINERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _scatter(x, indices, updates, *, axis, kind, checked):
    valid, places = _indexed(x, indices, axis, checked)
    result = x.copy()
    if kind == "assign":
        result[places] = updates[valid]
    else:
        _COMBINERS[kind].at(result, places, updates[valid])
    return result


def _reduce(x, *, axes, kind):
    x = _widened(x)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    length = math.prod(x.shape[axis] for axis in axes)
    rows = x.transpose(*kept, *axes).reshape(math.prod(x.shape[axis] for axis in kept), length)
    if kind in _COMBINERS:
        # NumPy sums pairwise only along contiguous rows.
        reduced = _COMBINERS[kind].reduce(np.ascontiguousarray(rows), axis=1, dtype=x.dtype)
    else:
        reduced = getattr(np, kind)(rows, axis=1)
    return reduced.reshape([1 if axis in axes else n for axis, n in enumerate(x.shape)])


def _scan(x, *, axis, kind):
    x = _widened(x)
    return _COMBINERS[kind].accumulate(x, axis=axis, dtype=x.dtype)


def _nonzero(mask, *, axis):
    return np.argsort(~mask, axis, kind="stable")


def _sort(x, *, axis, descending):
    if descending:
        backwards = np.argsort(np.flip(_widened(x), axis), axis, kind="stable")
        order = x.shape[axis] - 1 - np.flip(backwards, axis)
    else:
        order = np.argsort(_widened(x), axis, kind="stable")
    return np.take_along_axis(x, order, axis), order


def _partition(x, *, axis, descending, start, count, whole):
    kept = np.arange(x.shape[axis]) if whole else np.arange(start, start + count)
    return tuple(y.take(kept, axis) for y in _sort(x, axis=axis, descending=descending))


def _conv(x, weight, *, strides, low, high, dilations, input_dilations, groups, channels_last):
    x, weight = _widened(np.moveaxis(x, -1, 1) if channels_last else x), _widened(weight)
    x = _pad(
        x,
        0,
        low=[0, 0, *(max(amount, 0) for amount in low)],
        high=[0, 0, *(max(amount, 0) for amount in high)],
        interior=[0, 0, *(gap - 1 for gap in input_dilations)],
    )
    crops = zip(low, high, x.shape[2:], strict=True)
    x = x[..., *(slice(max(-before, 0), n + min(after, 0)) for before, after, n in crops)]
    for axis, size in enumerate(weight.shape[2:]):
        x = _window(x, axis=2 + axis, size=size, step=strides[axis], dilation=dilations[axis])
    taps = range(len(strides))
    summed = [1, *(weight.ndim + tap for tap in taps)], [1, *(2 + tap for tap in taps)]
    pairs = zip(np.split(x, groups, axis=1), np.split(weight, groups), strict=True)
    result = np.concatenate([np.tensordot(part, w, summed) for part, w in pairs], axis=-1)
    return result if channels_last else np.moveaxis(result, -1, 1)


_EXACT = {
    "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil,
    "trunc": np.trunc, "round": np.rint, "not": np.invert, "add": np.add, "sub": np.subtract,
    "mul": np.multiply, "rem": np.fmod, "max": np.maximum, "min": np.minimum,
    "gcd": np.gcd,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "shl": np.left_shift,
    "shr": np.right_shift, "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "matmul": np.matmul,
}  # fmt: skip
_MATHS = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "sin", "cos", "tan", "asin",
    "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "atan2", "hypot",
)  # fmt: skip

# Each primitive but `scalar`, as a function of ndarrays and attributes. The caller rounds the
# result to the primitive's dtype.
MEANINGS = {
    **{name: _exact(function) for name, function in _EXACT.items()},
    **{name: _maths(getattr(np, name)) for name in _MATHS},
    "erf": _maths(np.vectorize(math.erf, otypes=[np.float64])),
    "constant": lambda *, value: value.scalar,
    "size": lambda *, value: value,
    "iota": lambda *, length, dtype: np.arange(length),
    "div": _div,
    "pow": _pow,
    "select": np.where,
    "cast": _cast,
    "bitcast": lambda x, *, dtype: x.view(dtype),
    "as_real": lambda x: np.stack([x.real, x.imag], -1),
    "as_complex": _as_complex,
    "reshape": lambda x, *, shape: x.reshape(shape),
    "permute": lambda x, *, axes: x.transpose(axes),
    "broadcast": lambda x, *, shape: np.broadcast_to(x, shape),
    "slice": lambda x, *, starts, shape, steps: x[_places(starts, shape, steps)],
    "pad": _pad,
    "window": _window,
    "concat": lambda x, y, *, axis: np.concatenate([x, y], axis),
    "update_slice": _update_slice,
    "store": _store,
    "gather": _gather,
    "check": _check,
    "scatter": _scatter,
    "reduce": _reduce,
    "scan": _scan,
    "nonzero": _nonzero,
    "sort": _sort,
    "partition": _partition,
    "conv": _conv,
}
