"""Old opsets, and operators and attributes that few node tests cover, against ONNX Runtime."""

import numpy as np
import pytest

import fusion_mlir as fm
from tests.onnx.models import load, model, run_together
from tests.onnx.oracle import Free, assert_agrees, assert_node_agrees, expected, node_model, normal
from tests.reference import evaluate
from tests.tiers import tiered


def image(height=5, width=7):
    return Free(normal(2, 3, height, width), "b", None, "h", "w")


STATISTICS = normal(3), normal(3), normal(3), abs(normal(3))
OLD_NODES = [
    (7, "Slice", [], {"starts": [1, -3], "ends": [99, -1], "axes": [2, 3]}),
    (9, "Slice", [], {"starts": [0, 1], "ends": [2**63 - 1, 2]}),
    (10, "Slice", [np.int64([4]), np.int64([0]), np.int64([3]), np.int64([-2])], {}),
    (7, "Pad", [], {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "value": 1.5}),
    (10, "Pad", [], {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "mode": "reflect"}),
    (7, "Clip", [], {"min": -0.5, "max": 0.25}),
    (9, "Clip", [], {"max": 0.25}),
    (7, "TopK", [], {"k": 2, "axis": 1, "outputs": 2}),
    (10, "TopK", [np.int64([2])], {"outputs": 2}),
    (7, "BatchNormalization", STATISTICS, {"spatial": 1}),
    (7, "Dropout", [], {"ratio": 0.3}),
    (7, "MaxPool", [], {"kernel_shape": [2, 2], "pads": [0, 0, 1, 1]}),
    (7, "AveragePool", [], {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER"}),
    (7, "Conv", [normal(4, 3, 3, 3)], {"strides": [2, 2]}),
    (8, "ConvTranspose", [normal(3, 2, 3, 3)], {"strides": [2, 2]}),
    (7, "Softmax", [], {}),
    (7, "ReduceMean", [], {"axes": [2, 3], "keepdims": 0}),
    (7, "Unsqueeze", [], {"axes": [0, 3]}),
    (7, "Split", [], {"axis": 1, "split": [1, 2], "outputs": 2}),
    (7, "Flatten", [], {}),
    (7, "Sum", [image(), image()], {}),
    (7, "Cast", [], {"to": 6}),
    (7, "PRelu", [normal(3, 1, 1)], {}),
    (7, "Upsample", [], {"scales": [1.0, 1.0, 2.0, 1.5]}),
    (9, "Upsample", [np.float32([1, 1, 2, 1.5])], {"mode": "linear"}),
    (10, "Resize", [np.float32([1, 1, 0.75, 1.5])], {}),
    (10, "Resize", [np.float32([1, 1, 0.75, 1.5])], {"mode": "linear"}),
    (7, "ImageScaler", [], {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
    (7, "Crop", [], {"border": [1, 2, 0, 1]}),
    (7, "Crop", [], {"border": [1, 2, 0, 1], "scale": [2, 3]}),
    (7, "Affine", [], {"alpha": 2.0, "beta": 0.5}),
    (7, "ScaledTanh", [], {"alpha": 2.0, "beta": 0.5}),
    (7, "ThresholdedRelu", [], {"alpha": 0.5}),
    (7, "Scale", [], {"scale": 0.5}),
    (9, "DynamicSlice", [np.int64([1]), np.int64([4]), np.int64([3])], {}),
    (11, "LayerNormalization", [normal(7), normal(7)], {}),
    (9, "Scatter", [np.int64([[[[3, 0]]]]), normal(1, 1, 1, 2)], {"axis": 3}),
]


@pytest.mark.parametrize(("opset", "name", "others", "attributes"), OLD_NODES)
def test_old_opsets(opset, name, others, attributes):
    assert_node_agrees(name, image(), *others, opset=opset, **attributes)


def test_old_opsets_in_subgraphs():
    text = """g (float[n] x, bool c) => (float[n] y) {
        y = If(c) <then_branch = a () => (float[n] t) { t = Clip<min = 0.>(x) },
                   else_branch = b () => (float[n] u) { u = Neg(x) }> }"""
    assert_agrees(model(text, 8), {"x": normal(5), "c": np.array(True)})


def test_an_old_node_keeps_its_name():
    proto, _ = node_model("Pad", image(), opset=9, pads=[1, 1])
    proto.graph.node[0].name = "border"
    with pytest.raises(fm.FormatError, match=r"^[^()]*node 'border' \(Pad\): pads must"):
        load(proto)


def transforms(scale=1):
    for parts, length, options in (
        (1, None, {"onesided": 1}),
        (1, 16, {}),
        (2, 5, {}),
        (2, None, {"inverse": 1}),
        (2, None, {"inverse": 1, "onesided": 1}),
    ):
        length = None if length is None else np.int64(length * scale)
        yield node_model(
            "DFT", Free(normal(2, 7 * scale, 3, parts), "b"), length, opset=17, **options
        )
    yield node_model("DFT", Free(normal(2, 3, 12 * scale, 2), "b", "c"))
    for parts, onesided in (1, 1), (1, 0), (2, 0):
        signal = Free(normal(2, 53 * scale, parts), "b", "n")
        yield node_model("STFT", signal, np.int64(5), normal(20 * scale), onesided=onesided)
    yield node_model("STFT", Free(normal(2, 53, 1), "b", "n"), np.int64(9), None, np.int64(7))


def pooled_boxes():
    boxes = np.float32([[0, 0, 13, 9], [-6, 2.2, 7, 30], [5, 5, 5.5, 5.1], [8, 6, 3, 1]])
    inputs = image(), Free(boxes, "n"), Free(np.int64([1, 0, 0, 1]), "n")
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    for ratio in 0, 2:
        yield node_model("RoiAlign", *inputs, opset=10, sampling_ratio=ratio, **sizes)
        yield node_model("RoiAlign", *inputs, opset=16, sampling_ratio=ratio, mode="max", **sizes)
    yield node_model("RoiAlign", image(), Free(boxes[:0], "n"), Free(np.int64([]), "n"), opset=16)


def folded_columns():
    options = {"strides": [2, 1], "pads": [1, 0, 0, 2], "dilations": [1, 2]}
    columns = Free(normal(2, 12, 12), "b", None, "n")
    yield node_model("Col2Im", columns, np.int64([5, 6]), np.int64([2, 3]), **options)
    yield node_model("Col2Im", columns, Free(np.int64([5, 6])), np.int64([2, 3]), **options)


def caches():
    cache, update = Free(normal(2, 3, 6, 4), "b"), Free(normal(2, 3, 2, 4), "b", None, "s")
    for starts, mode in ([4, 1], "linear"), ([5, 8], "circular"):
        starts = Free(np.int64(starts), "b")
        yield node_model("TensorScatter", cache, update, starts, opset=24, mode=mode)


def recurrences():
    x = Free(normal(4, 2, 3), "t", "b")
    for name, gates, options in (
        ("LSTM", 4, {"input_forget": 1}),
        ("LSTM", 4, {"activations": ["HardSigmoid", "Elu", "Affine"]}),
        ("GRU", 3, {"activations": ["HardSigmoid", "LeakyRelu"]}),
        ("RNN", 1, {"activations": ["ScaledTanh"]}),
    ):
        if "activations" in options:
            options |= {"activation_alpha": [0.3, 0.7, 1.1], "activation_beta": [0.4, 0.2]}
        weights = normal(1, 5 * gates, 3), normal(1, 5 * gates, 5), normal(1, 10 * gates)
        yield node_model(name, x, *weights, hidden_size=5, clip=0.9, **options)


FAMILIES = [transforms, pooled_boxes, folded_columns, caches, recurrences]


@pytest.mark.parametrize("family", FAMILIES)
def test_operators(family):
    for proto, feeds in family():
        assert_agrees(proto, feeds, 1e-4)


@pytest.mark.parametrize("family", tiered(thorough=[transforms], exhaustive=FAMILIES))
def test_operators_compiled(family):
    cases = list(family())
    results = run_together([(load(proto), feeds) for proto, feeds in cases])
    for case, [got] in zip(cases, results, strict=True):
        np.testing.assert_allclose(got, expected(*case)[0], 1e-4, 1e-4, strict=True)


def test_long_transforms():
    for proto, feeds in transforms(14):
        [got], [wanted] = evaluate(load(proto), feeds).values(), expected(proto, feeds)
        np.testing.assert_allclose(got, wanted, 0, 1e-4 * abs(wanted).max(), strict=True)


def test_batch_norm_of_a_vector():
    assert_node_agrees("BatchNormalization", Free(normal(5), "n"), *(x[:1] for x in STATISTICS))


@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor"])
def test_tensorflows_nearest_pixel(rounding):
    options = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": rounding}
    inputs = image(), np.float32([]), np.float32([1, 1, 0.75, 2.5])
    assert_node_agrees("Resize", *inputs, opset=11, **options)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_linear_resizing_of_integers(dtype):
    pixels = Free(np.random.default_rng(0).integers(0, 256, (1, 2, 9, 8)).astype(dtype))
    assert_node_agrees("Resize", pixels, None, np.float32([1, 1, 2, 0.5]), mode="linear")
    # At other scales a whole number may come out just below itself in ONNX Runtime.
    for antialias in 0, int(dtype == np.uint8):
        options = {"mode": "linear", "antialias": antialias}
        proto, feeds = node_model("Resize", pixels, None, None, np.int64([1, 2, 5, 13]), **options)
        gaps = evaluate(load(proto), feeds)["y0"].astype(int) - expected(proto, feeds)[0]
        assert abs(gaps).max() <= 1
        assert gaps.astype(bool).mean() < (0.3 if antialias else 0.05)
        flat = {"x0": np.full_like(pixels.array, 127)}
        assert (evaluate(load(proto), flat)["y0"] == 127).all()


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("space", [(4, 3), (2, 5, 3)])
def test_affine_grid_with_a_batch_of_one(space, align_corners):
    rank, names = len(space), ", ".join("dhw"[: len(space)])
    proto = model(
        f"""g (float[b, {rank}, {rank + 1}] theta, float[b, 2, {names}] x) => (float[] y) {{
            s = Shape(x)  y = AffineGrid<align_corners = {align_corners}>(theta, s) }}""",
        opset=20,
    )
    for batch in 1, 3:
        assert_agrees(
            proto, {"theta": normal(batch, rank, rank + 1), "x": normal(batch, 2, *space)}
        )


@pytest.mark.parametrize("rows", ["n", None])
def test_the_mean_of_no_elements_is_zero(rows):
    proto, feeds = node_model("ReduceMean", Free(normal(0, 3), rows), np.int64([0]))
    np.testing.assert_array_equal(evaluate(load(proto), feeds)["y0"], [[0, 0, 0]])


@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [0, 1, 2, 1]])
def test_deformable_convolution(pads):
    x, offset, mask = (
        Free(normal(2, 4, 5, 7), "b", None, "h", "w"),
        normal(2, 36, 5, 3),
        normal(2, 18, 5, 3),
    )
    inputs = x, normal(6, 2, 3, 3), Free(offset, "b"), normal(6), Free(mask, "b")
    window = {"pads": pads, "strides": [1, 2], "dilations": [1, 2]}
    assert_node_agrees("DeformConv", *inputs, group=2, offset_group=2, opset=22, **window)


@pytest.mark.parametrize("exclude_outside", [0, 1])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing_from_a_symbolic_size(mode, exclude_outside):
    options = {"mode": mode, "exclude_outside": exclude_outside, "antialias": 1, "axes": [2, 3]}
    for x in image(23, 9), image(3, 4), image(1, 17):
        assert_node_agrees("Resize", x, None, None, np.int64([5, 4]), **options)


def test_max_roi_pool():
    rois = np.float32([[0, 1, 3, 9, 8], [1, -5, -3, 30, 4], [1, 6, 6, 2, 2], [0, 40, 0, 50, 9]])
    options = {"pooled_shape": [2, 3], "spatial_scale": 0.5}
    assert_node_agrees("MaxRoiPool", image(), Free(rois, "r"), **options)
