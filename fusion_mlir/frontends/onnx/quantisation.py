"""Conversions between reals and quantised integers, and products of such integers."""

from __future__ import annotations

from typing import Unpack

import numpy as np

from fusion_mlir.errors import DTypeError
from fusion_mlir.frontends.onnx import broadcasting, known
from fusion_mlir.frontends.onnx.reductions import reduced
from fusion_mlir.frontends.onnx.table import microsoft, one_of, operator
from fusion_mlir.frontends.onnx.tensors import Nibbles, dtype_of
from fusion_mlir.frontends.onnx.windows import WindowAttributes, conv
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import checks, quantisation
from fusion_mlir.ops.common import along


def integers(x: Value | Nibbles, axis: int) -> Value:
    """4-bit integers stay packed, in pairs along `axis`: that of the blocks, or a sum's."""
    if isinstance(x, Value):
        return x
    if x.array.size == 1:
        return build.weight(x.array)
    fields = np.moveaxis(x.array, axis, 0).view(np.uint8) & 15
    pairs = fields[::2].copy()
    pairs[: len(fields) // 2] |= fields[1::2] << 4
    words = build.weight(np.moveaxis(pairs.view(x.array.dtype), 0, axis))
    axis = checks.axis(words, axis)
    return build.narrow(quantisation.unpack(words, 4, axis), axis, 0, len(fields))


def fitted(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point: per tensor, or per element or block along `axis`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = checks.axis(x, axis)
    if block_size:
        parameter = quantisation.per_block(parameter, x, axis, block_size)
    elif parameter.ndim == 1:
        parameter = along(parameter, axis, x.ndim)
    return parameter.broadcast_to(x.shape)


def zero_point(
    zero: Value | Nibbles | None, x: Value, axis: int, block_size: int = 0
) -> Value | None:
    """None if it is all zeros, as it is for symmetric weights; that saves a product's row sums."""
    if zero is None:
        return None
    zero = integers(zero, axis if block_size else 0)
    checks.same_dtype(checks.indices(x), zero)
    is_zero = (data := known.constant_value(zero)) is not None and not data.any()
    return None if is_zero else fitted(zero, x, axis, block_size)


@operator("QuantizeLinear")
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | Nibbles | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Value:
    if isinstance(zero, Nibbles):
        raise DTypeError("4-bit integers are supported as weights, not as results")
    dtype = dtype_of(output_dtype) if output_dtype else dtypes.UINT8 if zero is None else zero.dtype
    one_of("the quantised dtype", dtype, *dtypes.SIGNED[:2], *dtypes.UNSIGNED[:2])
    working = one_of("precision", dtype_of(precision) if precision else scale.dtype, *dtypes.FLOATS)
    return quantisation.quantize(
        x.astype(working),
        fitted(scale, x, axis, block_size).astype(working),
        None if zero is None else fitted(zero, x, axis, block_size),
        dtype,
    )


@operator("DequantizeLinear")
def dequantize_linear(
    x: Value | Nibbles,
    scale: Value,
    zero: Value | Nibbles | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    is_per_row = scale.size != 1 and axis == 0
    x = integers(x, axis if block_size else -1 if is_per_row else 0)
    factor = fitted(scale.astype(dtypes.FLOAT32) if output_dtype else scale, x, axis, block_size)
    real = quantisation.dequantize(x, factor, zero_point(zero, x, axis, block_size))
    return real.astype(dtype_of(output_dtype)) if output_dtype else real


@microsoft("QuantizeLinear")
def _quantize(x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1) -> Value:
    return quantize_linear(x, scale, zero, axis=axis)


@microsoft("DequantizeLinear")
def _dequantize(
    x: Value | Nibbles, scale: Value, zero: Value | Nibbles | None = None, *, axis: int = 1
) -> Value:
    return dequantize_linear(x, scale, zero, axis=axis)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    """As in ONNX Runtime, a tensor of zeros has the scale 1, where the standard divides by 0."""
    low, high = (
        elementwise(kind, reduced(kind, x, range(x.ndim)).reshape(()), 0) for kind in ("min", "max")
    )
    scale = build.select(high.equals(low), 1, (high - low) / 255)
    zero = quantisation.quantize(-low, scale, None, dtypes.UINT8)
    return quantisation.quantize(x, scale, zero, dtypes.UINT8), scale, zero


def _centred(x: Value, zero: Value | None, axis: int) -> Value:
    return quantisation.centred(x, zero_point(zero, x, axis))


@operator("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return broadcasting.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@operator("ConvInteger")
def conv_integer(
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    *,
    group: int,
    **window: Unpack[WindowAttributes],
) -> Value:
    x, weight = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    return conv(x, weight, group=group, **window)


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """Either scale may be any factor of the product, since the optimiser folds those into it."""
    product = matmul_integer(a, b, a_zero, b_zero).astype(dtypes.FLOAT32)
    product = product * (a_scale.astype(dtypes.FLOAT32) * b_scale.astype(dtypes.FLOAT32))
    if bias is not None:
        product = product + bias.astype(dtypes.FLOAT32)
    return product.astype(a_scale.dtype)


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)
