"""Linear quantisation to integers of 8 or 16 bits, and products of such integers."""

from __future__ import annotations

from typing import Unpack

from fusion_mlir.frontends.numpy import products
from fusion_mlir.frontends.onnx.table import one_of, operator
from fusion_mlir.frontends.onnx.tensors import dtype_of
from fusion_mlir.frontends.onnx.windows import WindowAttributes, conv
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import along, clip, repeat_each, widened


def _broadcast_parameter(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point: per tensor, or per element or block along `axis`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = checks.axis(x, axis)
    if block_size:
        parameter = build.narrow(repeat_each(parameter, axis, block_size), axis, 0, x.shape[axis])
    elif parameter.ndim == 1:
        parameter = along(parameter, axis, x.ndim)
    return parameter.broadcast_to(x.shape)


def _minus_zero_point(x: Value, zero: Value | None, axis: int, block_size: int = 0) -> Value:
    checks.same_dtype(checks.indices(x), zero)
    wide = x.astype(dtypes.INT32)
    return (
        wide
        if zero is None
        else wide - _broadcast_parameter(zero, x, axis, block_size).astype(wide.dtype)
    )


@operator("QuantizeLinear")
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else dtypes.UINT8 if zero is None else zero.dtype
    one_of("the quantised dtype", dtype, *dtypes.SIGNED[:2], *dtypes.UNSIGNED[:2])
    working = one_of("precision", dtype_of(precision) if precision else scale.dtype, *dtypes.FLOATS)
    ratio = x.astype(working) / _broadcast_parameter(scale, x, axis, block_size).astype(working)
    quantised = elementwise("round", widened(ratio))
    if zero is not None:
        quantised = quantised + _broadcast_parameter(zero, x, axis, block_size).astype(
            quantised.dtype
        )
    return clip(quantised, dtypes.lowest(dtype), dtypes.highest(dtype)).astype(dtype)


@operator("DequantizeLinear")
def dequantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    factor = widened(_broadcast_parameter(scale, x, axis, block_size))
    real = _minus_zero_point(x, zero, axis, block_size).astype(factor.dtype) * factor
    return real.astype(dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return products.matmul(_minus_zero_point(a, a_zero, -2), _minus_zero_point(b, b_zero, -1))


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
    x, weight = _minus_zero_point(x, x_zero, 1), _minus_zero_point(weight, weight_zero, 0)
    return conv(x, weight, group=group, **window)
