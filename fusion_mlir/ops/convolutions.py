"""Convolutions, transposed ones and their gradients, all through the one `conv` primitive.

Tensors are `[batch, channels, space...]`. An option is one number, or one per spatial axis. An
axis's padding may also be a pair: before and after.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from fusion_mlir.autodiff.convolutions import Convolution
from fusion_mlir.errors import ShapeError
from fusion_mlir.ir import build, guards, sizes
from fusion_mlir.ir.dtypes import NUMBERS
from fusion_mlir.ir.sizes import Shape
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks
from fusion_mlir.ops.checks import PerAxis
from fusion_mlir.ops.common import along
from fusion_mlir.ops.registry import operation

_RANKS = (1, 2, 3)
Margins: TypeAlias = PerAxis | Sequence[tuple[int, int]]


def _convolution(
    x: Value, weight: Value, stride: PerAxis, padding: Margins, dilation: PerAxis, groups: int
) -> Convolution:
    checks.same_dtype(x, weight)
    checks.rank(weight, x.ndim, "weight")
    groups = checks.whole(groups, "groups", 1)
    if sizes.exact_quotient(weight.shape[0], groups) is None:
        raise ShapeError(f"weight {weight.shape} cannot be split into {groups} groups")
    pairs = [checks.margins(each, "padding") for each in checks.each_axis(padding, x, "padding")]
    return Convolution(
        strides=checks.per_axis(stride, x, "stride", 1),
        low=tuple(low for low, _ in pairs),
        high=tuple(high for _, high in pairs),
        dilations=checks.per_axis(dilation, x, "dilation", 1),
        input_dilations=(1,) * len(pairs),
        groups=groups,
    )


def _transposed_shape(c: Convolution, x: Value, weight: Value, padding_out: PerAxis) -> Shape:
    extras = checks.per_axis(padding_out, x, "padding_out", 0)
    spans = [d * (k - 1) + 1 for k, d in zip(weight.shape[2:], c.dilations, strict=True)]
    axes = zip(x.shape[2:], c.strides, c.low, c.high, spans, extras, strict=True)
    space = [(m - 1) * s - low - high + span + extra for m, s, low, high, span, extra in axes]
    message = f"{x.shape} does not fit the weight {weight.shape} and the padding"
    guards.require(x.shape[1], "==", weight.shape[0], message)
    for size in space:
        guards.require(1, "<=", size, message)
    return (x.shape[0], weight.shape[1] * c.groups, *space)


def biased(x: Value, bias: Value | None) -> Value:
    if bias is None:
        return x
    checks.same_dtype(x, bias)
    return x + along(checks.shaped(bias, x.shape[1:2], "bias"), 1, x.ndim)


def _gradient(output_grad: Value, x: Value, shape: Shape) -> Value:
    checks.same_dtype(x, output_grad)
    return checks.shaped(output_grad, shape, "output_grad")


@operation(NUMBERS, "conv{}d", ranks=_RANKS)
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    padding: Margins = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """Cross-correlation with zero padding. The weight is `[out, in / groups, kernel...]`."""
    convolution = _convolution(x, weight, stride, padding, dilation, groups)
    return biased(build.conv(x, weight, **convolution._asdict()), bias)


@operation(NUMBERS, "conv{}d_x_backward", ranks=_RANKS)
def conv_x_backward(
    x: Value,
    weight: Value,
    output_grad: Value,
    *,
    stride: PerAxis = 1,
    padding: Margins = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """The gradient of the convolution for `x`."""
    convolution = _convolution(x, weight, stride, padding, dilation, groups)
    gradient = _gradient(output_grad, x, build.conv(x, weight, **convolution._asdict()).shape)
    return convolution.input_gradient(gradient, weight, x.shape)


@operation(NUMBERS, "conv{}d_weight_backward", ranks=_RANKS)
def conv_weight_backward(
    x: Value,
    weight: Value,
    output_grad: Value,
    *,
    stride: PerAxis = 1,
    padding: Margins = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """The gradient of the convolution for `weight`."""
    convolution = _convolution(x, weight, stride, padding, dilation, groups)
    gradient = _gradient(output_grad, x, build.conv(x, weight, **convolution._asdict()).shape)
    return convolution.weight_gradient(gradient, x, weight.shape)


@operation(NUMBERS, "conv_transpose{}d_bias_backward", ranks=_RANKS)
@operation(NUMBERS, "conv{}d_bias_backward", ranks=_RANKS)
def conv_bias_backward(x: Value, bias: Value, output_grad: Value) -> Value:
    """The gradient of the convolution for `bias`."""
    checks.same_dtype(x, bias, output_grad)
    checks.rank(output_grad, x.ndim, "output_grad")
    checks.shaped(bias, output_grad.shape[1:2], "bias")
    return build.reduce(output_grad, [0, *range(2, x.ndim)], "sum", keepdims=False)


@operation(NUMBERS, "conv_transpose{}d", ranks=_RANKS)
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    padding: Margins = 0,
    padding_out: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """The transpose of a convolution. The weight is `[in, out / groups, kernel...]`."""
    convolution = _convolution(x, weight, stride, padding, dilation, groups)
    image = _transposed_shape(convolution, x, weight, padding_out)
    return biased(convolution.input_gradient(x, weight, image), bias)


@operation(NUMBERS, "conv_transpose{}d_weight_backward", ranks=_RANKS)
def conv_transpose_weight_backward(
    x: Value,
    weight: Value,
    output_grad: Value,
    *,
    stride: PerAxis = 1,
    padding: Margins = 0,
    padding_out: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """The gradient of the transposed convolution for `weight`."""
    convolution = _convolution(x, weight, stride, padding, dilation, groups)
    gradient = _gradient(output_grad, x, _transposed_shape(convolution, x, weight, padding_out))
    return convolution.weight_gradient(x, gradient, weight.shape)
