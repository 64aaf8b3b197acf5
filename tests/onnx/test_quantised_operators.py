"""Each quantised operator against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import fusion_mlir as fm
from tests.onnx.models import load
from tests.onnx.oracle import Free, assert_node_agrees, expected, node_model, normal
from tests.reference import evaluate

rng = np.random.default_rng(1)
MS = "com.microsoft."


def ints(dtype, *shape, bound=None):
    limits = ml_dtypes.iinfo(dtype)
    low, high = (limits.min, limits.max) if bound is None else (max(limits.min, -bound), bound)
    return rng.integers(low, high + 1, shape).astype(dtype)


def scale(*shape, around=0.02):
    return (around * (0.5 + rng.random(shape))).astype(np.float32)


def tensor(dtype, *shape):
    return Free(ints(dtype, *shape), "n"), scale(), ints(dtype, bound=40)


def weight(dtype, *shape, channels=()):
    """Of 7 bits, since ONNX Runtime's sums of pairs saturate on processors without VNNI."""
    return ints(dtype, *shape, bound=63), scale(*channels), np.full(channels, 3, dtype)


def result(dtype, around=0.05):
    return scale(around=around), ints(dtype, bound=40)


def requantising(t):
    image = tensor(t, 2, 6, 7, 5)
    bias = ints(np.int32, 4, bound=999)
    yield "QLinearMatMul", (*tensor(t, 3, 5, 9), *weight(t, 9, 4), *result(t)), {}
    yield (
        "QLinearConv",
        (*image, *weight(np.int8, 4, 3, 3, 2, channels=[4]), *result(t, 0.2), bias),
        {"group": 2, "pads": [1, 0, 2, 1]},
    )
    yield (
        MS + "QGemm",
        (*tensor(t, 5, 9), *weight(np.int8, 4, 9, channels=[4]), bias, *result(t)),
        {"transB": 1, "alpha": 0.5},
    )
    for name in ("QLinearAdd", "QLinearMul"):
        yield MS + name, (*image, *weight(t, 7, 1), *result(t)), {}
    yield MS + "QLinearWhere", (ints(t, 7, 5) > 20, *image, *weight(t, 5), *result(t)), {}
    # A symbolic size that is 1 at the call broadcasts.
    one = Free(ints(t, 1, 6, 5, 5, bound=63), "m"), scale(), ints(t, bound=40)
    yield "QLinearMatMul", (*image, *one, *result(t)), {}
    one = Free(ints(t, 1, 6, 7, 5), "m"), *one[1:]
    yield MS + "QLinearAdd", (*image, *one, *result(t)), {}
    yield MS + "QLinearWhere", (ints(t, 7, 5) > 20, *one, *image, *result(t)), {}
    yield MS + "QLinearConcat", (*result(t), *image, *tensor(t, 2, 1, 7, 5)), {"axis": -3}
    yield MS + "QLinearSigmoid", (*image, *result(t, 0.005)), {}
    yield MS + "QLinearLeakyRelu", (*image, *result(t)), {"alpha": 0.3}
    probability = np.float32(1 / 256), np.array(np.iinfo(t).min, t)
    for opset in (11, 13):
        yield MS + "QLinearSoftmax", (*image, *probability), {"axis": 2, "opset_": opset}
    for last in (0, 1):
        pooled = (*image, *result(t, 0.02))
        yield MS + "QLinearGlobalAveragePool", pooled, {"channels_last": last}
        window = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "channels_last": last}
        yield MS + "QLinearAveragePool", pooled, window
        filters = weight(np.int8, 4, 5 if last else 6, 3, 2, channels=[4])
        yield MS + "QLinearConv", (*image, *filters, *result(t, 0.2), bias), window


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_requantised_results_are_within_a_step(dtype):
    for name, inputs, attributes in requantising(dtype):
        model, feeds = node_model(name, *inputs, **attributes)
        for attribute in model.graph.node[0].attribute:
            attribute.name = attribute.name.rstrip("_")
        [found], [wanted] = evaluate(load(model), feeds).values(), expected(model, feeds)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), name
        steps = np.abs(found.astype(int) - wanted)
        assert steps.max() <= 1 and steps.mean() < 0.05 and np.ptp(wanted.astype(int)) > 5, name


def test_products_of_integers():
    w, w_scale, w_zero = weight(np.int8, 12, 36, channels=[36])
    x, x_scale, x_zero = tensor(np.uint8, 2, 5, 12)
    bias = normal(36)
    assert_node_agrees(MS + "MatMulIntegerToFloat", x, w, x_scale, w_scale, x_zero, w_zero, bias)
    assert_node_agrees("MatMulInteger", x, Free(w[None], "m"), x_zero)
    for real in (normal(5, 12), np.zeros((5, 12), np.float32), np.abs(normal(1, 12))):
        assert_node_agrees("DynamicQuantizeLinear", Free(real, "n"), outputs=3)
        assert_node_agrees(MS + "DynamicQuantizeMatMul", Free(real, "n"), w, w_scale, None, bias)
    assert_node_agrees("DynamicQuantizeLinear", Free(normal(0, 12)), outputs=3)
    mask = Free(np.array([5, 3], np.int32), "n")
    assert_node_agrees(
        MS + "QAttention", x, w, bias, x_scale / 4, w_scale, mask, x_zero, w_zero, num_heads=3
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("depth", [96, 70])
def test_matmul_n_bits(bits, depth):
    columns, blocks = 5, 3
    packed = ints(np.uint8, columns, blocks, 32 * bits // 8)
    zeros = [None, ints(np.uint8, columns * -(-blocks * bits // 8))]
    for zero in zeros + [normal(columns, blocks)] * (bits == 4):
        assert_node_agrees(
            MS + "MatMulNBits",
            *(Free(normal(2, 3, depth), "n"), packed, scale(columns * blocks), zero),
            *(None, normal(columns)),
            **{"K": depth, "N": columns, "bits": bits, "block_size": 32},
        )


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_four_bit_tensors(dtype):
    table = ints(dtype, 7, 41)
    for axis, shape, block in ((0, [7], 0), (1, [41], 0), (1, [], 0), (1, [7, 3], 16)):
        for zero in (None, ints(dtype, *shape)):
            parameters = Free(scale(*shape)), zero
            assert_node_agrees("DequantizeLinear", table, *parameters, axis=axis, block_size=block)
    rows = Free(np.array([[6, 0, -2]]), "n")
    for zero in (None, ints(dtype, 7, 3)):
        assert_node_agrees(
            MS + "GatherBlockQuantized", table, rows, scale(7, 3), zero, block_size=16
        )
    with pytest.raises(fm.FormatError, match="4-bit"):
        load(node_model("Transpose", table)[0])
    with pytest.raises(fm.FormatError, match="4-bit"):
        load(node_model("QuantizeLinear", Free(normal(3)), scale(), ints(dtype))[0])


@pytest.mark.parametrize("bits", [4, 8])
def test_gathering_from_packed_bytes(bits):
    table, rows = ints(np.uint8, 7, 48 * bits // 8), Free(np.array([6, 0]), "n")
    for zero in (None, ints(np.uint8, 7, -(-3 * bits // 8))):
        assert_node_agrees(
            MS + "GatherBlockQuantized", table, rows, scale(7, 3), zero, block_size=16, bits=bits
        )


def test_quantised_embedding():
    tables = [ints(np.uint8, *shape) for shape in ((30, 8), (6, 8), (2, 8), (8,), (8,))]
    ids, kinds = (Free(rng.integers(n, size=(2, 5), dtype=np.int32), "n") for n in (30, 2))
    parameters = [*(scale() for _ in tables), *(ints(np.uint8) for _ in tables)]
    inputs = ids, kinds, *tables, None, *parameters
    assert_node_agrees(MS + "QEmbedLayerNormalization", *inputs, outputs=2)


@pytest.mark.parametrize("channels", [(2,), (2, 16)])
def test_dynamically_quantised_lstm(channels):
    (w, *w_parameters), (r, *r_parameters) = (
        weight(np.int8, 2, depth, 16, channels=channels) for depth in (6, 4)
    )
    w_parameters[1][...] = r_parameters[1][...] = 0
    inputs = Free(normal(5, 1, 6), "n"), w, r, normal(2, 32), *[None] * 4
    assert_node_agrees(
        MS + "DynamicQuantizeLSTM",
        *(*inputs, *w_parameters, *r_parameters),
        **{"outputs": 3, "hidden_size": 4, "direction": "bidirectional"},
    )
