"""The operators of QOperator models. Each dequantises, computes as on floats, and quantises."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Unpack

from fusion_mlir.errors import ArgumentError
from fusion_mlir.frontends.numpy.reductions import squeezed
from fusion_mlir.frontends.numpy.shapes import moveaxis
from fusion_mlir.frontends.onnx import attention, broadcasting, fused, layers, recurrent, windows
from fusion_mlir.frontends.onnx.quantisation import (
    dequantize_linear,
    dynamic_quantize_linear,
    fitted,
    matmul_integer_to_float,
)
from fusion_mlir.frontends.onnx.table import microsoft, operator
from fusion_mlir.frontends.onnx.windows import WindowAttributes
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import activations, checks, quantisation
from fusion_mlir.ops.reductions import mean


def _real(x: Value, scale: Value, zero: Value | None, axis: int = 1) -> Value:
    return dequantize_linear(x, scale.astype(dtypes.FLOAT32), zero, axis=axis)


def _quantised(y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    """Without a zero point, the result has the dtype of `like`."""
    dtype = like.dtype if zero is None else zero.dtype
    zero = None if zero is None else fitted(zero, y, -1)
    return quantisation.quantize(y, fitted(scale, y, -1).astype(y.dtype), zero, dtype)


@operator("QLinearMatMul")
def matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    product = broadcasting.matmul(_real(a, a_scale, a_zero, -2), _real(b, b_scale, b_zero, -1))
    return _quantised(product, scale, zero, a)


@microsoft("QGemm")
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    left, right = _real(a, a_scale, a_zero), _real(b, b_scale, b_zero, int(not transB))
    addend = None if c is None else c.astype(dtypes.FLOAT32) * (a_scale * b_scale)
    y = layers.gemm(left, right, addend, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if scale is None else _quantised(y, scale, zero, a)


@operator("QLinearConv")
def conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    group: int,
    **window: Unpack[WindowAttributes],
) -> Value:
    bias = None if bias is None else bias.astype(dtypes.FLOAT32) * (x_scale.reshape(()) * w_scale)
    real, weight = _real(x, x_scale, x_zero), _real(w, w_scale, w_zero, 0)
    return _quantised(windows.conv(real, weight, bias, group=group, **window), scale, zero, x)


@microsoft("QLinearConv")
def conv_in_either_layout(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    channels_last: bool = False,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Value:
    """The weight keeps the standard's layout."""
    channels = -1 if channels_last else 1
    operands = moveaxis(x, channels, 1), x_scale, x_zero, w, w_scale, w_zero
    return moveaxis(conv(*operands, scale, zero, bias, group=group, **window), 1, channels)


def _binary(
    primitive: str,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    y = elementwise(
        primitive, *broadcasting.together(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    )
    return _quantised(y, scale, zero, a)


microsoft("QLinearAdd")(functools.partial(_binary, "add"))
microsoft("QLinearMul")(functools.partial(_binary, "mul"))


@microsoft("QLinearWhere")
def where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    operands = broadcasting.together(
        condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero)
    )
    return _quantised(build.select(*operands), scale, zero, a)


@microsoft("QLinearConcat")
def concat(scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    if not inputs or len(inputs) % 3:
        raise ArgumentError("each input needs its scale and its zero point")
    parts = list(map(_real, inputs[0::3], inputs[1::3], inputs[2::3]))
    return _quantised(build.concat(parts, checks.axis(parts[0], axis)), scale, zero, zero)


@microsoft("QLinearSigmoid")
def sigmoid(
    x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None
) -> Value:
    return _quantised(activations.sigmoid(_real(x, x_scale, x_zero)), scale, zero, x)


@microsoft("QLinearLeakyRelu")
def leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _quantised(activations.leaky_relu(_real(x, x_scale, x_zero), alpha), scale, zero, x)


@microsoft("QLinearSoftmax")
def softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    real, axis = _real(x, x_scale, x_zero), checks.axis(x, axis)
    if opset < 13:
        y = layers.on_flattened_rows(activations.softmax, real, axis=axis)
    else:
        y = activations.softmax(real, axis)
    return _quantised(y, scale, zero, x)


@microsoft("QLinearReduceMean")
def reduce_mean(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    axes: Sequence[int],
    keepdims: bool,
) -> Value:
    reduced = tuple([checks.axis(x, axis) for axis in axes] or range(x.ndim))
    y = squeezed(mean(_real(x, x_scale, x_zero), reduced), reduced, keepdims)
    return _quantised(y, scale, zero, x)


@microsoft("QLinearGlobalAveragePool")
def global_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value,
    *,
    channels_last: bool = False,
) -> Value:
    space = range(2 - channels_last, x.ndim - channels_last)
    return _quantised(mean(_real(x, x_scale, x_zero), space), scale, zero, x)


@microsoft("QLinearAveragePool")
def average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    channels_last: bool = False,
    count_include_pad: bool = False,
    **window: Unpack[WindowAttributes],
) -> Value:
    real, channels = _real(x, x_scale, x_zero), -1 if channels_last else 1
    y = windows.average_pool(
        moveaxis(real, channels, 1), count_include_pad=count_include_pad, **window
    )
    return _quantised(moveaxis(y, 1, channels), scale, zero, x)


@microsoft("QAttention")
def self_attention(
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **options: Unpack[attention.AttentionAttributes],
) -> tuple[Value, ...]:
    projected = matmul_integer_to_float(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return attention.self_attention(projected, mask, past, **options)


@microsoft("QEmbedLayerNormalization")
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero: Value,
    position_zero: Value,
    segment_zero: Value | None,
    gamma_zero: Value,
    beta_zero: Value,
    *,
    epsilon: float = fused.BERT_EPSILON,
) -> tuple[Value, Value]:
    if segments is not None and segment_scale is not None:
        segments = _real(segments, segment_scale, segment_zero)
    words, positions = (
        _real(words, word_scale, word_zero),
        _real(positions, position_scale, position_zero),
    )
    gamma, beta = _real(gamma, gamma_scale, gamma_zero), _real(beta, beta_scale, beta_zero)
    return fused.embed_layer_normalization(
        ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )[:2]


@microsoft("DynamicQuantizeLSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: Value | None,
    h: Value | None,
    c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    input_forget: bool = False,
    **options: Unpack[recurrent.RecurrentAttributes],
) -> tuple[Value, ...]:
    """Its weights are those of `LSTM` transposed, with scales for each direction or column."""

    def matrices(integers: Value, *parameters: Value) -> Value:
        checks.rank(integers, 3, "a weight")
        count = integers.shape[0]
        scale, zero = (each.reshape((count, 1, each.size // count)) for each in parameters)
        return quantisation.dequantize(integers, scale, zero).permute((0, 2, 1))

    inputs = x, matrices(w, w_scale, w_zero), matrices(r, r_scale, r_zero), b, lengths
    return recurrent.run_lstm(
        inputs,
        [h, c],
        peepholes,
        input_forget,
        options,
        lambda y: quantisation.dequantize(*dynamic_quantize_linear(y)),
    )
