"""Pools, `Resize` and `GridSample` with generated attributes and shapes, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from tests.onnx.models import load
from tests.reference import evaluate

onnxruntime = pytest.importorskip("onnxruntime")
flags = st.integers(0, 1)


def per_axis(data, rank, low, high):
    return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_agrees(data, node, feeds, **weights):
    """The spatial sizes of `x` are symbolic in some examples."""
    shapes = {name: list(array.shape) for name, array in feeds.items()}
    if data.draw(st.booleans()):
        shapes["x"][2:] = "dhw"[: feeds["x"].ndim - 2]
    graph = helper.make_graph(
        [node],
        "g",
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in shapes.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output],
        [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for got, want in zip(evaluate(load(model), feeds).values(), wanted, strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-4, strict=True)


@settings(max_examples=40)
@given(data=st.data(), rank=st.integers(1, 3), ceil_mode=flags, flag=flags)
def test_pools(data, rank, ceil_mode, flag):
    kernel, x = per_axis(data, rank, 1, 3), normal(2, 2, *per_axis(data, rank, 5, 8))
    window = {
        "kernel_shape": kernel,
        "strides": per_axis(data, rank, 1, 3),
        "dilations": per_axis(data, rank, 1, 2),
        "pads": [data.draw(st.integers(0, length - 1)) for length in kernel * 2],
        "ceil_mode": ceil_mode,
    }
    for node in (
        helper.make_node("MaxPool", ["x"], ["y", "indices"], storage_order=flag, **window),
        helper.make_node("AveragePool", ["x"], ["y"], count_include_pad=flag, **window),
    ):
        assert_agrees(data, node, {"x": x})


@settings(max_examples=40)
@given(data=st.data(), mode=st.sampled_from(["linear", "cubic"]), antialias=flags, exclude=flags)
def test_resize(data, mode, antialias, exclude):
    node = helper.make_node(
        "Resize",
        ["x", "", "", "sizes"],
        ["y"],
        mode=mode,
        antialias=antialias,
        exclude_outside=exclude and (antialias or mode == "cubic"),
    )
    sizes = np.array([1, 2, *per_axis(data, 2, 1, 12)])
    assert_agrees(data, node, {"x": normal(1, 2, *per_axis(data, 2, 1, 9))}, sizes=sizes)


@settings(max_examples=30)
@given(
    data=st.data(),
    rank=st.integers(2, 3),
    mode=st.sampled_from(["nearest", "linear"]),
    padding=st.sampled_from(["zeros", "border", "reflection"]),
    aligned=flags,
)
def test_grid_sample(data, rank, mode, padding, aligned):
    node = helper.make_node(
        "GridSample", ["x", "grid"], ["y"], mode=mode, padding_mode=padding, align_corners=aligned
    )
    x, grid = normal(2, 2, *per_axis(data, rank, 2, 6)), 2 * normal(2, *[3] * rank, rank)
    assert_agrees(data, node, {"x": x, "grid": grid})
