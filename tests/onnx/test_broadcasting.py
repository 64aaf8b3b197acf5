"""Symbolic sizes that are 1 at a call, lower bounds of sizes from data, and failed checks."""

import itertools

import numpy as np
import pytest

import fusion_mlir as fm
from tests.onnx.models import load, model
from tests.onnx.oracle import assert_agrees, expected, normal
from tests.reference import evaluate
from tests.tiers import thorough

# Each body, of `x: float[a, 3, b]` and `m: float[c, 3, d]`.
BODIES = {
    "add": "y = Add(x, m)",
    "twice": "t = Mul(x, m)  u = Sub(t, x)  y = Max(u, m, x)",
    "where": "k = Greater(x, m)  y = Where(k, m, x)",
    "power": "p = Abs(x)  y = Pow(p, m)",
    "expand": "s = Shape(m)  y = Expand(x, s)",
    "reshaped": "t = Add(x, m)  s = Constant<value_ints = [0, -1, 3]>()  y = Reshape(t, s)",
    "batched product": "t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(t, m)",
    "fixed": "w = Constant<value_floats = [1., 2., 3., 4.]>()  t = Add(x, w)  y = Add(t, m)",
    "einsum": 'y = Einsum<equation = "...ij,...ik->...jk">(x, m)',
    "slope": "y = PRelu(x, m)",
}
SIZES = [(2, 4, 2, 4), (2, 4, 1, 1), (1, 1, 2, 4), (1, 4, 2, 1), (1, 1, 1, 1)]


def pair(body):
    return model(f"g (float[a, 3, b] x, float[c, 3, d] m) => (float[] y) {{ {body} }}")


def cases():
    for (name, body), (a, b, c, d) in itertools.product(BODIES.items(), SIZES):
        if name != "slope" or (c <= a and d <= b):
            yield pair(body), {"x": normal(a, 3, b), "m": normal(c, 3, d)}


def test_a_free_size_may_be_one():
    for proto, feeds in cases():
        assert_agrees(proto, feeds)
    assert_agrees(pair(BODIES["add"]), {"x": normal(0, 3, 1), "m": normal(1, 3, 0)})


@thorough
def test_a_free_size_may_be_one_in_compiled_code():
    proto = pair("u = Mul(x, m)  t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(t, u)")
    artifact = fm.compile(load(proto), "cpu-host")
    for a, b, c, d in (*SIZES, (3, 37, 1, 37), (1, 1, 3, 37)):
        feeds = {"x": normal(a, 3, b), "m": normal(c, 3, d)}
        [got], [wanted] = artifact.run(feeds).values(), expected(proto, feeds)
        np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, strict=True)


def test_a_free_size_may_be_one_beside_a_size_from_data():
    text = """g (float[n] x, float[k] m) => (float[] y) {
        zero = Constant<value_float = 0.>()  keep = Greater(x, zero)
        kept = Compress(x, keep)  y = Add(kept, m) }"""
    for x, length in ([1, -1, 2], 1), ([1, -1, 2], 2), ([1, -1, -2], 5):
        assert_agrees(model(text), {"x": np.float32(x), "m": normal(length)})


def test_sizes_that_another_operator_makes_equal_are_not_stretched():
    graph = load(pair("t = Add(x, m)  u = Concat<axis = 1>(x, m)  y = Concat<axis = 1>(t, u)"))
    assert not any(op.name == "gather" for op in graph.operations)


def test_attention_still_fuses_if_its_mask_has_a_length_of_its_own():
    text = """g (float[b, 4, n, 32] q, float[b, 4, n, 32] k, float[b, 1, 1, total] mask)
        => (float[] y) {
        turned = Transpose<perm = [0, 1, 3, 2]>(k)  scores = MatMul(q, turned)
        masked = Add(scores, mask)  weights = Softmax(masked)  y = MatMul(weights, k) }"""
    schedules = [kernel.schedule for kernel in fm.explain(load(model(text))).kernels]
    assert [each for each in schedules if each != "map"] == ["attention"]
    for total in 1, 5:
        x = normal(2, 4, 5, 32)
        assert_agrees(model(text), {"q": x, "k": x, "mask": normal(2, 1, 1, total)})


@pytest.mark.parametrize("name", ["*", "?", "unk", "Dynamic"])
def test_placeholders_name_no_size(name):
    proto = model("g (float[a, a] x) => (float[] y) { y = Relu(x) }")
    for size in proto.graph.input[0].type.tensor_type.shape.dim:
        size.dim_param = name
    assert evaluate(load(proto), {"x": normal(2, 3)})["y"].shape == (2, 3)


def test_failed_checks_name_the_node_and_the_inputs(tmp_path):
    text = """g (float[a, 4] x, float[b, 4] m, int64[k] ids, float[3] unused) => (float[] y) {
        total = Add(x, m)  y = Gather(total, ids) }"""
    proto = model(text)
    feeds = {"x": normal(3, 4), "m": normal(2, 4), "ids": np.int64([0]), "unused": normal(3)}
    for name in "first", "second":  # These share their compiled code.
        proto.graph.node[0].name = name
        load(proto).save(tmp_path / "graph.json")
        fm.compile(fm.load_graph(tmp_path / "graph.json"), "cpu-host").save(tmp_path / name)
        with pytest.raises(ValueError, match="do not fit") as caught:
            fm.load(tmp_path / name).run(feeds)
        node, _, *inputs = str(caught.value).split("\n  ")
        assert f"in Add at node '{name}': cannot broadcast" in node
        assert inputs == [
            "input 'x' has shape (3, 4), for (a, 4)",
            "input 'm' has shape (2, 4), for (b, 4)",
        ]
    with pytest.raises(IndexError, match=r"Gather at node 1, from the input 'ids'$"):
        fm.load(tmp_path / name).run(feeds | {"m": normal(1, 4), "ids": np.int64([3])})


def test_convolutions_along_a_length_from_data():
    text = """g (float[1, 1, n] x, int64[1] end) => (float[] y) {
        start = Constant<value_ints = [0]>()  axes = Constant<value_ints = [2]>()
        w = Constant<value = float[1, 1, 3] {1, 2, 3}>()  cut = Slice(x, start, end, axes)
        a = Conv<pads = [1, 1]>(cut, w)  b = Add(a, cut)  c = Conv<dilations = [2]>(b, w)
        y = ConvTranspose<strides = [2]>(c, w) }"""
    graph, x = load(model(text)), normal(1, 1, 9)
    artifact = fm.compile(graph, "cpu-host")
    for end in 5, 9:
        feeds = {"x": x, "end": np.int64([end])}
        np.testing.assert_allclose(artifact.run(feeds)["y"], expected(model(text), feeds)[0], 1e-5)
    with pytest.raises(ValueError, match=r"at least 5.*\n.*Slice.*'end'"):
        artifact.run({"x": x, "end": np.int64([4])})
    with pytest.raises(ValueError, match=r"in Slice at node 3"):
        artifact.run({"x": x[..., :2], "end": np.int64([9])})
