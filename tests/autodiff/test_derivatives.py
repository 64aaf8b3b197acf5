"""First and second derivatives of every function: against differences of NumPy's own results
wherever the function is smooth, and against the formula at kinks, poles and in the tails."""

import math

import numpy as np
import pytest
import scipy.special

import fusion_mlir as fm
from fusion_mlir import ops
from fusion_mlir.autodiff.derivatives import gradients, variable
from fusion_mlir.frontends.numpy import UFUNCS
from fusion_mlir.frontends.numpy.arguments import array
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.graph import collect
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.tensor import dispatch
from tests.arrays import harness
from tests.arrays.cases import CLOSE, EXACT, FIXED_SIZES
from tests.ops import running
from tests.ops.cases import FAMILIES, cases

NAN, INF = math.nan, math.inf
STEP = 1e-4


def total(x):
    return build.reduce(x, range(x.ndim), "sum", keepdims=False)


def noise(shape, seed):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape)


def assert_derivatives(record, oracle, data, label=""):
    """Compares derivatives along a random direction with central differences of `oracle`.

    `record` maps graph values to a list of values, as `oracle` maps arrays to a list of arrays.
    Results at which the oracle is not smooth are masked out, and must not spoil the gradient.
    """
    moved = [name for name, x in data.items() if x.dtype == np.float64]
    direction = {
        name: np.random.default_rng(n).uniform(-1, 1, data[name].shape)
        for n, name in enumerate(moved)
    }
    samples = [
        oracle({**data, **{n: np.asarray(data[n] + k * STEP * direction[n]) for n in moved}})
        for k in (-2, -1, 0, 1, 2)
    ]
    weights, sums, scale = {}, np.zeros(5), 1
    for part, results in enumerate(zip(*samples, strict=True)):
        if np.asarray(results[2]).dtype == np.float64:
            results = np.stack(results)
            with np.errstate(all="ignore"):
                roughness = abs(np.diff(results, 3, axis=0)).max(0)
                smooth = (roughness < 1e-9 * (1 + abs(results[2]))) & (abs(results[2]) < 1e9)
            weights[part] = np.where(smooth, noise(smooth.shape, part), 0)
            terms = (np.where(smooth, results, 0) * weights[part]).reshape(5, -1)
            sums, scale = sums + terms.sum(1), scale + abs(terms[2]).sum()
    with harness.traced(data) as (inputs, _):
        variables = [variable(inputs[name]) for name in moved]
        results = record({**inputs, **dict(zip(moved, variables, strict=True))})
        loss = build.full((), 0, dtypes.FLOAT64)
        for part, weight in weights.items():
            weighted = results[part] * build.weight(weight)
            loss += total(weighted if weight.all() else masked(weighted, weight > 0))

        def along_direction(f):
            parts = zip(gradients(f, variables), direction.values(), strict=True)
            return sum((total(g * build.weight(d)) for g, d in parts), start=0.0)

        first = along_direction(loss)
        graph = collect(inputs, {"first": first, "second": along_direction(first)})
    found, rounding = harness.interpreted(graph, data), 2e-15 * scale
    first, second = sums @ [1, -8, 0, 8, -1] / 12, sums @ [-1, 16, -30, 16, -1] / 12
    np.testing.assert_allclose(found["first"] * STEP, first, 1e-7, rounding, False, label)
    np.testing.assert_allclose(found["second"] * STEP**2, second, 1e-5, rounding, False, label)


def masked(x, keep):
    return build.select(build.weight(keep), x, 0)


def recording(case):
    def record(inputs):
        with dispatch.DispatchContext(case, get_device()):
            results = harness.run_case(case, harness.tensors(inputs), harness.Recording())
            return [array(x) for x in results]

    return record


def assert_case(case, data):
    used = {name: x for name, x in data.items() if name in compile(case, "", "exec").co_names}
    used = {**used, "s": np.array(1.5)} if "lambda" not in case and " for " not in case else data
    assert_derivatives(recording(case), lambda given: harness.expected(case, given), used, case)


DOUBLES = {
    name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in harness.DATA.items()
}
FUNCTIONS = [
    case
    for family in (*EXACT.values(), *CLOSE.values(), FIXED_SIZES)
    for case in family
    if not any(rough in case for rough in ("bf16", ".view(", "digitize"))
]


@pytest.mark.thorough
@pytest.mark.parametrize("case", FUNCTIONS)
def test_numpys_functions_at_ordinary_points(case):
    assert_case(case, DOUBLES)


def float_ufuncs():
    for name in UFUNCS:
        module, _, short = name.rpartition(".")
        ufunc = getattr(np if module == "np" else scipy.special, short)
        if isinstance(ufunc, np.ufunc) and ufunc.signature is None and short != "spacing":
            loops = [loop for loop in ufunc.types if loop.startswith("d" * ufunc.nin + "->d")]
            call = f"{name.removeprefix('scipy.')}({', '.join('xy'[: ufunc.nin])})"
            yield from [call][: len(loops)]


@pytest.mark.parametrize("case", [*float_ufuncs()])
def test_ufuncs_inside_and_outside_their_domains(case):
    assert_case(case, {"x": np.array([[-1.7], [-0.3], [0.4], [2.6]]), "y": np.array([-0.9, 0.7])})


# Points at which the function is smooth, though the formula that computes it is not.
SMOOTH = harness.lines("""
np.logaddexp(x, y), np.logaddexp2(x, y), np.logaddexp(0, x), np.logaddexp(x, -np.inf)
np.logaddexp.reduce(zeros), np.logaddexp.accumulate(x), np.logaddexp.outer(x, y)
special.expit(x), special.log_expit(x), 1 / (1 + np.exp(-x)), special.logit(x / 4 + 0.5)
special.xlogy(x, y + 3), np.sinc(x), np.sinc(x / np.pi), np.sinc(x * 1e-3)
np.ldexp(x, 3), np.ldexp(x[:, None], host.arange(-2, 2)), np.frexp(x + 0.3)[0]
np.abs(x) ** 2, np.square(np.abs(x)), np.linalg.norm(zeros) ** 2, np.std(zeros + 1) ** 2
np.abs(x) * np.abs(x), np.hypot(x, y) ** 2, np.corrcoef(x[:3], y[:3] ** 2)
np.linalg.norm(x), np.linalg.norm(x, 4), np.hypot(x, 1), np.hypot.reduce(x[2:]), np.arctan2(x, 1)
x[:, None] ** host.arange(5.0), (x + 3) ** y, x**3, x**4, x**5
np.prod(x), np.prod(x[1:]), np.prod(zeros[:2]), np.prod(zeros), np.prod(x[:, None] + y, axis=0)
np.cumprod(x), np.cumprod(x[::-1]), np.cumprod(zeros), np.vander(x, 4), np.polyval(y, x)
t = x.copy(); np.multiply.at(t, [0, 1, 1, 2, 3], y); t
t = y + 3; np.multiply.at(t, [0, 0, 0, 0, 1], x); t
np.interp(x, host.arange(-3.0, 4), 3 * host.arange(-3.0, 4))
np.divide(1.0, x, out=np.zeros_like(x), where=nonzero)
np.log(x, out=np.zeros_like(x), where=positive), np.power(x, y, out=y.copy(), where=positive)
np.where(positive, x * np.log(x), 0), np.where(positive, np.sqrt(x), y), np.log(x)[positive].sum()
np.select([positive, ~nonzero], [np.log(x), x], np.exp(x)), np.sum(1 / x, where=nonzero)
np.where(positive[:, None], y / np.sqrt(x)[:, None], 0)
np.where(positive[::-1], np.log(x)[::-1], 0), np.cumprod(gaps[1:])
np.log(x)[3:], np.log(x)[[4, 3, 4]], np.log(x)[3] * np.log(x)[4], np.maximum(np.log(x * x), -3)
t = 1 / x; t[1:3] = 0; t
t = np.matrix_transpose(np.outer(x, y)); np.asfortranarray(t), np.real(t), np.imag(t)
np.matvec(x[None], y), np.vecmat(x, y[:, None])
np.nanvar(gaps), np.nanstd(gaps), np.nanmean(gaps * x), np.nansum((gaps - x) ** 2)
np.nanprod(gaps), np.nanmax(gaps * y), np.nanmedian(gaps / x[4]), np.nanquantile(gaps * x[4], 0.3)
np.nancumsum(np.exp(gaps)), np.nan_to_num(gaps * x), np.fmax(gaps * x, -9)
np.var(gaps, where=gaps == gaps), np.std(1 / x, where=nonzero)
np.tanh(x), np.arcsinh(x), np.expm1(x), special.erf(x), np.nextafter(x, 9), np.unwrap(x * 0.1)
""")
SPECIAL_POINTS = {
    "x": np.array([-1.0, 0.0, 0.0, 1.0, 2.0]),
    "y": np.array([-1.0, 0.0, 1.0, 0.0, 2.0]),
    "zeros": np.zeros(3),
    "gaps": np.array([NAN, 1.0, 3.0, NAN, -2.0]),
    "nonzero": np.array([True, False, False, True, True]),
    "positive": np.array([False, False, False, True, True]),
}


@pytest.mark.parametrize("case", SMOOTH)
def test_zeros_ties_knots_and_masked_elements(case):
    assert_case(case, SPECIAL_POINTS)


# Each operation once for each set of option names.
OPERATIONS = {
    f"{case.name} {len(case.arguments)} {sorted(case.options)}": case
    for family in FAMILIES
    for case in cases(family, dtypes.FLOAT64)
    if case.expected[0].dtype == np.float64
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_at_ordinary_points(name):
    case = OPERATIONS[name]
    data = {f"x{n}": x for n, x in enumerate(case.arguments) if isinstance(x, np.ndarray)}
    for n, (key, x) in enumerate(data.items()):  # Breaks the ties.
        data[key] = x * (1 - noise(x.shape, n) / 10) if x.dtype == np.float64 else x

    def arguments(given):
        return [given.get(f"x{n}", x) for n, x in enumerate(case.arguments)]

    def record(given):
        lifted = [[*map(build.weight, x)] if is_arrays(x) else x for x in arguments(given)]
        return harness.leaves(ops.REGISTRY[case.name](*lifted, **case.options))

    def oracle(given):
        return harness.leaves(running.interpreted(case.name, *arguments(given), **case.options))

    assert_derivatives(record, oracle, {**data, "unused": np.zeros(())}, str(case))


def is_arrays(x):
    return isinstance(x, list) and x and isinstance(x[0], np.ndarray)


def first_and_second(function):
    """The gradient of the sum of `function`, and the sums of the rows of its Hessian."""
    first = fm.grad(lambda x: function(x).sum())
    return lambda x: (first(x), fm.grad(lambda x: first(x).sum())(x))


E30, TAILS = math.exp(-30), [-800, -30, 0, 30, 800]
LOGISTIC = TAILS, [0, E30, 0.25, E30, 0], [0, E30, 0, -E30, 0]
LOG_LOGISTIC = TAILS, [1, 1, 0.5, E30, 0], [0, -E30, -0.25, -E30, 0]
GRID = np.arange(3.0)
# A function, the points, and its first and second derivatives there. None is left unchecked.
FORMULAS = {
    "expit": (scipy.special.expit, *LOGISTIC),
    "sigmoid": (fm.ops.sigmoid, *LOGISTIC),
    "log_expit": (scipy.special.log_expit, *LOG_LOGISTIC),
    "log_sigmoid": (fm.ops.log_sigmoid, *LOG_LOGISTIC),
    "softplus": (lambda x: -np.logaddexp(0, -x), *LOG_LOGISTIC),
    "logaddexp of infinities": (lambda x: np.logaddexp(x, -INF), [-INF, INF], [0.5, 1], [0, 0]),
    "logsumexp": (lambda x: scipy.special.logsumexp(x * [1, 2]), [0, 0], [0.5, 1], [-0.25, 0.5]),
    "logsumexp of a hole": (scipy.special.logsumexp, [-INF, 3], [0, 1], [0, 0]),
    "log_softmax": (lambda x: fm.ops.log_softmax(x, 0)[:1], [-800, 0], [1, -1], [0, 0]),
    "softmax": (lambda x: fm.ops.softmax(x, 0)[:1], [5, 5, -INF], [0.25, -0.25, 0], [0, 0, 0]),
    "gelu": (fm.ops.gelu, [-50, 0, 50], [0, 0.5, 1], [0, math.sqrt(2 / math.pi), 0]),
    "tanh": (np.tanh, [-800, 800], [0, 0], [0, 0]),
    "relu": (fm.ops.relu, [-1, 0, 1], [0, 0, 1], [0, 0, 0]),
    "abs": (np.abs, [-1, 0, 1], [-1, 0, 1], [0, 0, 0]),
    "maximum": (lambda x: np.maximum(x, 0), [-1, 0, 1], [0, 0.5, 1], [0, 0, 0]),
    "max": (np.max, [2, 1, 2], [0.5, 0, 0.5], [0, 0, 0]),
    "sqrt": (np.sqrt, [0, 4], [INF, 0.25], [-INF, -1 / 32]),
    "half power": (lambda x: x**1.5, [0, 4], [0, 3], [INF, 0.375]),
    "power of zero": (lambda x: 0.0**x, [1, 2], [0, 0], [0, 0]),
    "indeterminate": (lambda x: np.cos(np.sqrt(x)), [0], [NAN], None),
    "xlogy": (lambda x: scipy.special.xlogy(0, x), [0, 2], [0, 0], [0, 0]),
    "remainder": (lambda x: x % 2, [-2, 0, 4], [1, 1, 1], [0, 0, 0]),
    "rem": (lambda x: fm.ops.rem(x, -2), [-2, 0, 4], [1, 1, 1], [0, 0, 0]),
    "divisor": (lambda x: np.fmod(1, x) + 6 % x, [0.4, 2], [-16, -3], [0, 0]),
    "modf": (lambda x: np.modf(x)[0], [-2, 0, 0.5], [1, 1, 1], [0, 0, 0]),
    "frexp": (lambda x: np.frexp(x)[0], [1, -12], [0.5, 1 / 16], [0, 0]),
    "spacing": (np.spacing, [1, -12], [0, 0], [0, 0]),
    "interp": (lambda x: np.interp(x, GRID, GRID**2), [-1, 0, 1, 2, 3], [0, 1, 3, 3, 0], [0] * 5),
    "interp heights": (lambda x: np.interp([0, 1.5, 2], GRID, x), [5, 1, 2], [1, 0.5, 1.5], None),
    "interp one knot": (lambda x: np.interp(x, [1.0], [7.0]), [0, 1, 2], [0, 0, 0], [0, 0, 0]),
    "arccosh": (np.arccosh, [1e30], [1e-30], None),
    "arctan2": (lambda x: np.arctan2(x, 1e-30), [0], [1e30], None),
    "arctan2 far": (lambda x: np.arctan2(x, 1e30), [1e30], [0.5e-30], None),
    "hypot": (lambda x: np.hypot(x, x), [0], [0], [0]),
    **{
        f"norm {order}": (lambda x, order=order: np.linalg.norm(x, order), [0, 0], [0, 0], None)
        for order in (None, 0, 0.5, 1, 1.5, 3, 7, INF)
    },
    "frobenius": (lambda x: np.linalg.norm(x[:, None] - x), [1, 1], [0, 0], [0, 0]),
    "distance": (lambda x: np.sqrt(x @ x) + np.sqrt(x[0] ** 2 + x[1] ** 2), [0, 0], [0, 0], [0, 0]),
    "distance written twice": (lambda x: np.sqrt((x - 1) @ (x - 1)), [1, 1], [0, 0], [0, 0]),
    "scaled distance": (lambda x: np.sqrt(0.5 * np.sum(3 * x * x)), [0, 0], [0, 0], [0, 0]),
    "leaky_relu": (lambda x: fm.ops.leaky_relu(x, 0.5), [-1, 0, 1], [0.5, 1, 1], [0, 0, 0]),
    "std": (lambda x: np.std(x) + np.nanstd(x, ddof=1), [1, 1], [0, 0], [0, 0]),
    "prod": (np.prod, [1e-30, 1e-30, 1e30], [1, 1, 1e-60], None),
    "prod of infinity": (np.prod, [INF, 2], [2, INF], None),
    "cross entropy": (lambda x: np.log(x)[np.array([1, 1])], [0, 0.5], [0, 4], [0, -8]),
}


def assert_formula(name, results, dtype):
    for found, wanted in zip(results, FORMULAS[name][2:], strict=True):
        if wanted is not None:
            rtol = 1e-12 if dtype == np.float64 else 1e-5
            np.testing.assert_allclose(found, np.array(wanted, dtype), rtol, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_kinks_poles_and_tails(name, dtype):
    function, points, *_ = FORMULAS[name]
    x = np.array(points, dtype)
    results = harness.interpreted(fm.record(first_and_second(function), x), {"x": x})
    assert_formula(name, results.values(), dtype)


def test_compiled():
    names = ["sigmoid", "softplus", "half power", "interp", "std", "prod", "cross entropy"]
    functions = [first_and_second(FORMULAS[name][0]) for name in names]
    results = fm.jit(lambda points: [f(x) for f, x in zip(functions, points, strict=True)])(
        [np.array(FORMULAS[name][1], np.float64) for name in names]
    )
    for name, pair in zip(names, results, strict=True):
        assert_formula(name, pair, np.float64)


@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=str)
def test_composites_are_found_in_16_bit_floats(dtype):
    def function(x):
        return fm.ops.sigmoid(x) + np.logaddexp(x, x[::-1]) + np.ldexp(x, 3) + x % 2

    x = np.zeros(2, dtype)
    [gradient] = harness.interpreted(
        fm.record(fm.grad(lambda x: function(x).sum()), x), {"x": x}
    ).values()
    np.testing.assert_array_equal(gradient.astype(float), [10.25, 10.25])


def test_equal_arguments_are_separate_variables():
    def both(x):
        return fm.grad(lambda a, b: (np.abs(a) * np.abs(b)).sum(), argnums=(0, 1))(x, x)

    x = np.array([-2.0, 3.0])
    found = harness.interpreted(fm.record(both, x), {"x": x})
    np.testing.assert_array_equal([*found.values()], [x, x])


def test_symbolic_sizes():
    def function(x):
        logs = np.where(x > 0, np.log(x.sum(1, keepdims=True)), 0)
        return logs[1:].sum() + np.logaddexp(x[:, :1], x).sum() + np.prod(x, 0).sum()

    x = np.array([[1.0, 2.0], [0.0, 0.0], [3.0, 3.0]])
    symbolic, static = (
        harness.interpreted(fm.record(fm.grad(function), spec), {"x": x})["out0"]
        for spec in (fm.TensorSpec(("n", "m"), "float64"), x)
    )
    tied, apart = [1.5, 0.5], [1 + 1 / (1 + math.e), math.e / (1 + math.e)]
    expected = [apart, np.add(tied, [3, 6]), np.add(tied, 1 / 3)]
    np.testing.assert_allclose([symbolic, static], [expected, expected])


def test_a_rectifier_network_pays_nothing_for_masks():
    def loss(w, x, labels):
        z = np.maximum(fm.ops.relu(x @ w / np.sqrt(w[0])) @ w, 0)
        return (z - np.log(np.exp(z).sum(1, keepdims=True)))[np.arange(4), labels].sum()

    graph = fm.record(fm.grad(loss), np.eye(3), np.ones((4, 3)), np.zeros(4, int))
    names = [op.name for op in graph.operations]
    assert (names.count("scatter"), names.count("reduce")) == (1, 3)
