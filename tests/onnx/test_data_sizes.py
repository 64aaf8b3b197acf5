"""Operators and shapes that depend on the data, against ONNX Runtime."""

import numpy as np
import pytest

import fusion_mlir as fm
from tests import reference
from tests.onnx.models import load, model
from tests.tiers import tiered

runtime = pytest.importorskip("onnxruntime")


def constants(**values):
    """The nodes that give these numbers: whole ones as int64 and others as float32."""
    kinds = {name: np.asarray(value).dtype.kind for name, value in values.items()}
    return " ".join(
        f"{name} = Constant<value_{'int' if kinds[name] == 'i' else 'float'}"
        f"{'s' * isinstance(value, list)} = {value}>()"
        for name, value in values.items()
    )


def floats(rng, *shape):
    return (rng.integers(-4, 5, shape) / 2).astype("f4")


def matrix(rng):
    """Its elements may be all positive, all zero, or none."""
    x = floats(rng, rng.choice([0, 1, 2, 5, 9]), 3)
    return [x, x, abs(x) + 1, x * 0][rng.integers(4)]


def with_ints(low, high, count):
    return lambda rng: {"x": floats(rng, 4, 3), "k": rng.integers(low, high, count)}


def detections(rng):
    count = rng.choice([0, 1, 6, 30])
    boxes, scores = abs(floats(rng, 2, count, 4)), rng.random((2, 3, count), "f4").round(1)
    limits = rng.integers(0, 8, 1), rng.choice(np.float32([0, 0.3, 1]), 1)
    return dict(zip("bskot", (boxes, scores, *limits, rng.random(1, "f4")), strict=True))


def image(rng):
    return {"x": floats(rng, 1, 1, *rng.choice([1, 2, 7, 10, 30], 2))}


ROWS = "(float[n,3] x)"
POSITIVE = (
    constants(zero=0.0, one=[1]) + " top = ReduceMax<keepdims=0>(x, one) m = Greater(top, zero)"
)
BOXES = "(float[2,n,4] b, float[2,3,n] s, int64[1] k, float[1] o, float[1] t)"
# By name: the inputs, the outputs, the nodes, and what draws the inputs.
CASES = {
    "non_zero": (ROWS, "int64 y", "y = NonZero(x)", None),
    "masked_put": (
        ROWS, "float y",
        "z = NonZero(x) i = Transpose(z) v = GatherND(x, i) e = Neg(v) y = ScatterND(x, i, e)",
        None,
    ),
    "compress": (
        ROWS, "float y, float z", f"{POSITIVE} y = Compress<axis=0>(x, m) z = Compress(x, m)", None
    ),
    "work_on_a_selection": (
        ROWS, "float y, float z, int64 r",
        f"""{POSITIVE} {constants(far=[2**63 - 1], back=[-1], first=[0], i=0, j=1)}
        c = Compress<axis=0>(x, m) rest = Slice(c, one, far) y = Softmax(rest)
        z = Slice(c, back, first, first, back) s = Shape(c) k = Gather(s, i) r = Range(i, k, j)""",
        None,
    ),
    **{
        f"unique_{attributes}": (
            ROWS, "float y, int64 i, int64 v, int64 c", f"y, i, v, c = Unique<{attributes}>(x)",
            lambda rng: {"x": floats(rng, rng.choice([1, 4, 20]), 3) // 2 + 3},
        )
        for attributes in ("sorted=1", "sorted=0", "axis=0", "sorted=0,axis=0")
    },
    "suppression": (BOXES, "int64 y", "y = NonMaxSuppression(b, s, k, o, t)", detections),
    "suppression_by_centres": (
        BOXES, "int64 y, int64 z",
        f"""{constants(most=[4])} y = NonMaxSuppression<center_point_box=1>(b, s, most, o)
        z = NonMaxSuppression(b, s)""",
        detections,
    ),
    "suppression_without_a_limit": (
        BOXES, "int64 y", f"{constants(most=[2**63 - 1])} y = NonMaxSuppression(b, s, most, o)",
        detections,
    ),
    "range": (
        "(float[4,3] x, int64[3] k)", "int64 y, float z",
        f"""{constants(i=0, j=1, l=2, half=0.5)}
        a = Gather(k, i) b = Gather(k, j) y = Range(a, b, l)
        s = ReduceSum<keepdims=0>(x) z = Range(half, s, half)""",
        with_ints(-9, 30, 3),
    ),
    "slice": (
        "(float[4,3] x, int64[4] k)", "float y, float z",
        f"""{constants(axes=[1, 0], steps=[-1, -2])} a, b = Split<num_outputs=2>(k)
        y = Slice(x, a, b) z = Slice(x, a, b, axes, steps)""",
        with_ints(-6, 7, 4),
    ),
    "reshape": (
        "(float[4,3] x, int64[1] k)", "float y",
        f"{constants(rest=[-1, 1])} s = Concat<axis=0>(k, rest) y = Reshape(x, s)",
        with_ints(0, 5, 1),
    ),
    "fills": (
        "(float[4,3] x, int64[2] k)", "float y, float z, float e",
        f"""{constants(ones=[1, 1])} y = ConstantOfShape(k) z = Tile(x, k)
        s = Concat<axis=0>(k, ones) e = Expand(x, s)""",
        with_ints(0, 7, 2),
    ),
    **{
        f"pad_{mode}": (
            "(float[4,3] x, int64[4] k)", "float y", f'y = Pad<mode="{mode}">(x, k)', draw
        )
        for mode, draw in (
            ("constant", with_ints(-1, 4, 4)), ("edge", with_ints(-1, 4, 4)),
            ("reflect", with_ints(0, 3, 4)),
        )
    },
    "top_k_and_split": (
        "(float[4,3] x, int64[1] k)", "float y, float a, float b",
        f"""{constants(four=[4])} y, i = TopK<axis=0>(x, k) r = Sub(four, k)
        s = Concat<axis=0>(k, r) a, b = Split(x, s)""",
        with_ints(0, 5, 1),
    ),
    "a_share_of_the_rows": (
        ROWS, "float y",
        f"""{constants(share=[0.3], first=[0])} s = Shape<end=1>(x) c = Cast<to=1>(s)
        d = Mul(c, share) e = Ceil(d) k = Cast<to=7>(e) y = Slice(x, first, k)""",
        lambda rng: {"x": floats(rng, rng.choice([0, 7, 10, 50]), 3)},
    ),
    "resize_by_a_fraction": (
        "(float[1,1,h,w] x)", "float y",
        constants(s=[1.0, 1.0, 1.3, 1.3]) + ' y = Resize<mode="linear">(x, , s)', image,
    ),
    "resize_by_the_data": (
        "(float[1,1,h,w] x, float[2] s, int64[2] k)", "float y, float z",
        f"""{constants(a=[1.0, 1.0], b=[1, 1])} t = Concat<axis=0>(a, s) l = Concat<axis=0>(b, k)
        y = Resize<mode="linear">(x, , t) z = Resize<mode="linear">(x, , , l)""",
        lambda rng: image(rng) | {"s": 1 + rng.random(2, "f4"), "k": rng.integers(1, 12, 2)},
    ),
}  # fmt: skip


def check(name, runner):
    inputs, outputs, nodes, draw = CASES[name]
    proto = model(
        f"g {inputs} => ({outputs.replace(' ', '[] ').replace(',[]', ',')}) {{ {nodes} }}"
    )
    del proto.opset_import[1]
    session = runtime.InferenceSession(proto.SerializeToString())
    run, rng = runner(load(proto)), np.random.default_rng(0)
    for _ in range(25):
        feeds = draw(rng) if draw else {"x": matrix(rng)}
        for found, wanted in zip(run(feeds).values(), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(found, wanted, 1e-5, 1e-5, err_msg=str(feeds), strict=True)


@pytest.mark.parametrize("name", CASES)
def test_the_graph_means_what_onnx_runtime_does(name):
    check(name, lambda graph: lambda feeds: reference.evaluate(graph, feeds))


@pytest.mark.parametrize(
    "name",
    tiered(
        ["non_zero"],
        ["suppression", "suppression_without_a_limit", "range", "resize_by_a_fraction"],
        CASES,
    ),
)
def test_compiled(name):
    check(name, lambda graph: fm.compile(graph, "cpu-host").run)


@pytest.mark.skipif("vulkan" not in "".join(fm.devices()), reason="needs Vulkan")
@pytest.mark.parametrize("name", tiered([], ["work_on_a_selection"], CASES))
def test_vulkan(name):
    check(name, lambda graph: fm.compile(graph, "vulkan").run)


@pytest.mark.parametrize(
    ("node", "k"),
    [
        ("y = Reshape(x, k)", [5, -1]),
        ("y = Reshape(x, k)", [-1, -1]),
        ("y = Reshape(x, k)", [2**62 + 3, 4]),
        ("y = Expand(x, k)", [2, 3]),
        ("y = ConstantOfShape(k)", [2, -3]),
        ("y, z = Split(x, k)", [1, 2]),
        ("y, z = Split(x, k)", [5, -1]),
    ],
)
def test_a_shape_that_does_not_fit_is_an_error(node, k):
    graph = load(model(f"g (float[4,3] x, int64[2] k) => (float[] y) {{ {node} }}"))
    with pytest.raises(ValueError, match=r"reshape|broadcast|negative|add up"):
        reference.evaluate(graph, {"x": np.ones((4, 3)), "k": np.array(k)})
