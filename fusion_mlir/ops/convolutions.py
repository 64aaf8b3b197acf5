"""Convolutions, transposed ones and their gradients, all through the one `conv` primitive.

Tensors are `[batch, channels, space...]`. An option is one number, or one per spatial axis. An
axis's padding may also be a pair: before and after.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import attrs

from fusion_mlir.errors import ShapeError
from fusion_mlir.ir import build, guards, sizes
from fusion_mlir.ir.dtypes import NUMBERS
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks
from fusion_mlir.ops.checks import PerAxis
from fusion_mlir.ops.common import along, merge_axes, reverse_axis, split_axis
from fusion_mlir.ops.movement import swap_dims
from fusion_mlir.ops.registry import operation

_RANKS = (1, 2, 3)
Margins: TypeAlias = PerAxis | Sequence[tuple[int, int]]


@attrs.frozen
class _ConvGeometry:
    """A convolution maps `image` to `features`; its transpose maps `features` to `image`."""

    strides: tuple[int, ...]
    low: Shape
    high: Shape
    dilations: tuple[int, ...]
    groups: int
    spans: Shape

    @staticmethod
    def of(
        x: Value, weight: Value, stride: PerAxis, padding: Margins, dilation: PerAxis, groups: int
    ) -> _ConvGeometry:
        checks.same_dtype(x, weight)
        checks.rank(weight, x.ndim, "weight")
        dilations = checks.per_axis(dilation, x, "dilation", 1)
        groups = checks.whole(groups, "groups", 1)
        if sizes.exact_quotient(weight.shape[0], groups) is None:
            raise ShapeError(f"weight {weight.shape} cannot be split into {groups} groups")
        pairs = [
            checks.margins(each, "padding") for each in checks.each_axis(padding, x, "padding")
        ]
        return _ConvGeometry(
            checks.per_axis(stride, x, "stride", 1),
            tuple(low for low, _ in pairs),
            tuple(high for _, high in pairs),
            dilations,
            groups,
            tuple(d * (k - 1) + 1 for k, d in zip(weight.shape[2:], dilations, strict=True)),
        )

    @property
    def padding(self) -> list[Size]:
        """Per axis, that of both sides together."""
        return [low + high for low, high in zip(self.low, self.high, strict=True)]

    def forward(self, image: Value, weight: Value) -> Value:
        return build.conv(
            image,
            weight,
            strides=self.strides,
            low=self.low,
            high=self.high,
            dilations=self.dilations,
            groups=self.groups,
        )

    def unused_margin(self, image: Shape, features: Shape) -> list[Size]:
        """Per axis, the elements of the padded `image` that follow the last window."""
        axes = zip(image, features, self.strides, self.padding, self.spans, strict=True)
        return [n + p - (m - 1) * s - span for n, m, s, p, span in axes]

    def image_shape(self, x: Value, weight: Value, padding_out: PerAxis) -> Shape:
        extras = checks.per_axis(padding_out, x, "padding_out", 0)
        axes = zip(x.shape[2:], self.strides, self.padding, self.spans, extras, strict=True)
        space = [(m - 1) * s - p + span + extra for m, s, p, span, extra in axes]
        message = f"{x.shape} does not fit the weight {weight.shape} and the padding"
        guards.require(x.shape[1], "==", weight.shape[0], message)
        for size in space:
            guards.require(1, "<=", size, message)
        return (x.shape[0], weight.shape[1] * self.groups, *space)

    def transposed(self, features: Value, weight: Value, image: Shape) -> Value:
        grouped = split_axis(weight, 0, self.groups, weight.shape[0] // self.groups)
        mirrored = merge_axes(swap_dims(grouped, 1, 2), 0)
        for axis in range(2, weight.ndim):
            mirrored = reverse_axis(mirrored, axis)
        low, high = (
            [span - 1 - p for span, p in zip(self.spans, side, strict=True)]
            for side in (self.low, self.high)
        )
        extras = self.unused_margin(image[2:], features.shape[2:])
        result = build.conv(
            features,
            mirrored,
            strides=(1,) * len(low),
            low=low,
            high=[after + extra for after, extra in zip(high, extras, strict=True)],
            dilations=self.dilations,
            input_dilations=self.strides,
            groups=self.groups,
        )
        return build.conform(result, image)

    def weight_gradient(self, image: Value, features: Value) -> Value:
        """Convolves `image` with `features` as the kernel, contracting over the batch."""
        extras = self.unused_margin(image.shape[2:], features.shape[2:])
        by_channel = split_axis(image, 1, self.groups, image.shape[1] // self.groups)
        gradient = build.conv(
            merge_axes(swap_dims(by_channel, 0, 2), 1),
            swap_dims(features, 0, 1),
            strides=self.dilations,
            low=self.low,
            high=[p - extra for p, extra in zip(self.high, extras, strict=True)],
            dilations=self.strides,
            groups=self.groups,
        )
        return swap_dims(gradient, 0, 1)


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
    geometry = _ConvGeometry.of(x, weight, stride, padding, dilation, groups)
    return biased(geometry.forward(x, weight), bias)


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
    geometry = _ConvGeometry.of(x, weight, stride, padding, dilation, groups)
    gradient = _gradient(output_grad, x, geometry.forward(x, weight).shape)
    return geometry.transposed(gradient, weight, x.shape)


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
    geometry = _ConvGeometry.of(x, weight, stride, padding, dilation, groups)
    gradient = _gradient(output_grad, x, geometry.forward(x, weight).shape)
    return build.conform(geometry.weight_gradient(x, gradient), weight.shape)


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
    geometry = _ConvGeometry.of(x, weight, stride, padding, dilation, groups)
    image = geometry.image_shape(x, weight, padding_out)
    return biased(geometry.transposed(x, weight, image), bias)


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
    geometry = _ConvGeometry.of(x, weight, stride, padding, dilation, groups)
    gradient = _gradient(output_grad, x, geometry.image_shape(x, weight, padding_out))
    return build.conform(geometry.weight_gradient(gradient, x), weight.shape)
