"""Each derivative rule against finite differences and PyTorch, and `fm.grad` itself."""

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.autodiff import derivatives, rules
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.graph import collect
from fusion_mlir.ir.primitives import REAL_PRIMITIVES, UNARY_MATHS, Family
from fusion_mlir.ir.values import elementwise
from tests.jit.helpers import X, assert_same
from tests.reference import evaluate

INDICES = build.weight(np.array([[0, 2, 2], [1, 1, 0]]))


def conv(**options):
    plain = {"strides": (1, 1), "low": (0, 0), "high": (0, 0), "dilations": (1, 1)}
    return lambda x, w: build.conv(x, w, **{**plain, **options})


CASES = {
    **{
        name: (lambda x, name=name: elementwise(name, x + (name == "acosh")), (2, 3))
        for name in (*UNARY_MATHS, "neg", "abs", "sqrt", "floor")
    },
    **{
        name: (lambda x, y, name=name: elementwise(name, x, y), (2, 3), (3,))
        for name in ("add", "sub", "mul", "div", "rem", "pow", "atan2", "hypot", "max", "min")
    },
    "select": (lambda x, y: build.select(x < y, x * x, y), (2, 3), (2, 1)),
    "permute": (lambda x: x.permute((2, 0, 1)).reshape((4, 6)), (2, 3, 4)),
    "slice": (lambda x: build.slice_(x, (1, 5), (2, 3), (2, -2)), (5, 7)),
    "empty slice": (lambda x: build.concat([build.narrow(x, 0, 2, 0), x], 0), (3,)),
    "pad": (lambda x, fill: build.pad(x, (1, 0), (2, 1), fill, (1, 2)), (2, 3), ()),
    "concat": (lambda x, y: build.concat([x, y, x], 1), (2, 3), (2, 1)),
    "update": (lambda x, y: build.update_slice(x, y, (3, 0), (-2, 1)), (4, 3), (2, 2)),
    "gather": (lambda x: build.gather(x, INDICES, 1), (2, 4)),
    "sort": (lambda x: build.sort(x, 0, descending=True)[0], (4, 2)),
    "partition": (lambda x: build.partition(x, 0, 1, 2, whole=False)[0], (4, 2)),
    "matmul": (build.matmul, (2, 3, 4), (4, 2)),
    **{
        f"window {options}": (lambda x, options=options: build.window(x, 0, *options), (21, 2))
        for options in ((2, 2, 1), (3, 2, 1), (2, 3, 1), (3, 2, 2), (3, 1, 1), (19, 1, 1))
    },
    **{
        f"scatter {k}": (lambda x, y, k=k: build.scatter(x, INDICES, y, 1, k), (2, 4), (2, 3))
        for k in ("assign", "sum", "prod", "max", "min")
    },
    **{
        f"{name} {kind}": (lambda x, f=f, kind=kind, axes=axes: f(x, axes, kind), (2, 4, 2))
        for name, f, axes in (("reduce", build.reduce, (0, 1)), ("scan", build.scan, 1))
        for kind in ("sum", "prod", "max", "min")
    },
    "conv": (conv(low=(1, 0), high=(2, -1), strides=(2, 3)), (2, 2, 6, 7), (3, 2, 3, 2)),
    "conv grouped": (conv(groups=2, dilations=(2, 1)), (2, 4, 5, 3), (6, 2, 2, 2)),
    "conv spread": (conv(input_dilations=(2, 1), channels_last=True), (1, 3, 3, 2), (3, 2, 2, 2)),
}


def sample(name):
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(0.1, 0.9, shape) for shape in CASES[name][1:]]
    if name.endswith("prod"):
        arrays[0].flat[[2, 3, 5]] = 0
    return arrays


def differentiated(name):
    """Graphs of a weighted sum of the case's result, and of its gradients."""
    function, *shapes = CASES[name]
    inputs = {f"x{n}": build.placeholder(fm.TensorSpec(s, "float64")) for n, s in enumerate(shapes)}
    variables = [derivatives.variable(x) for x in inputs.values()]
    y = function(*variables)
    weights = build.weight(np.random.default_rng(1).normal(size=y.shape))
    total = build.reduce(y * weights, range(y.ndim), "sum", keepdims=False)
    gradients = derivatives.gradients(total, variables)
    named = {f"d{name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    return collect(inputs, {"total": total}), collect(inputs, named)


def test_every_primitive_that_makes_floats_has_a_rule():
    for name, primitive in REAL_PRIMITIVES.items():
        makes_floats = dtypes.FLOAT32 in next(iter(primitive.results.values())).allowed
        is_recorded = name != "store"  # Only a pass makes it, after differentiation.
        needs_rule = makes_floats and primitive.family != Family.SOURCE and is_recorded
        assert (name in rules.RULES) == needs_rule


@pytest.mark.parametrize("name", CASES)
def test_rules_against_finite_differences(name):
    forward, backward = differentiated(name)
    inputs, rng = dict(zip(forward.inputs, sample(name), strict=True)), np.random.default_rng(2)
    gradients = evaluate(backward, inputs)
    for key, x in inputs.items():
        nudge = 1e-6 * rng.normal(size=x.shape)
        above, below = (evaluate(forward, {**inputs, key: x + d})["total"] for d in (nudge, -nudge))
        predicted = (gradients[f"d{key}"] * nudge).sum()
        np.testing.assert_allclose(predicted, (above - below) / 2, rtol=1e-6, atol=1e-13)


def network(ops, np, x, kernel, dense):
    x = ops.max_pool2d(ops.relu(ops.conv2d(x, kernel, stride=2, padding=1)), 2)
    z = np.tanh(x.reshape(len(x), -1) @ dense)
    z = np.maximum(z, z * z) + np.cumsum(z, 1)[:, [0, 0, 2]] + abs(z) ** 1.5
    return np.log(np.exp(z - np.amax(z)).sum(1)).mean()


@pytest.mark.thorough
def test_a_compiled_network_against_pytorch():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    arrays = [0.3 * rng.normal(size=shape) for shape in ((3, 2, 9, 9), (4, 2, 3, 3), (16, 3))]
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = network(torch.nn.functional, torch, *tensors)
    function = fm.value_and_grad(lambda *args: network(fm.ops, np, *args), argnums=(0, 1, 2))
    value, gradients = function(*arrays)
    np.testing.assert_allclose(value, expected.item(), rtol=1e-12)
    for found, wanted in zip(gradients, torch.autograd.grad(expected, tensors), strict=True):
        np.testing.assert_allclose(found, wanted.numpy(), rtol=1e-9, atol=1e-12)


def test_nesting_captures_and_composition():
    gain = 2.0

    def loss(weights, x):
        return (weights["w"] ** 2 * x * gain).sum() + weights["b"]

    weights = {"w": X, "b": 1.0, "unused": [X + 1]}
    gradient = fm.grad(loss)
    jitted = fm.jit(lambda weights, x: gradient(weights, x))
    for gain in (2.0, 3.0):
        expected = {"w": 2 * X * X * gain, "b": np.float64(1), "unused": [0 * X]}
        assert_same(gradient(weights, X), expected)
        assert_same(jitted(weights, X), expected)


def test_second_derivatives_and_closures_over_the_argument():
    def function(x):
        return fm.grad(fm.grad(lambda y: y * y * y))(x), fm.grad(lambda y: x * y)(x)

    outputs = evaluate(fm.record(function, np.array(0.0)), {"x": np.array(2.0)})
    assert list(outputs.values()) == [12, 2]


@pytest.mark.parametrize(
    ("function", "argument", "words"),
    [
        (fm.grad(lambda x: x), X, "rank 0"),
        (fm.grad(lambda x: x.sum()), np.arange(2), "int64"),
        (fm.grad(lambda x: x.sum(), argnums=1), X, "argnums"),
    ],
)
def test_refusals(function, argument, words):
    with pytest.raises(fm.FusionError, match=words):
        function(argument)
