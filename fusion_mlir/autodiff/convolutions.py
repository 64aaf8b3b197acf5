"""The gradients of the `conv` primitive, each of which is another convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusion_mlir.autodiff.axes import flip, swap
from fusion_mlir.ir import build
from fusion_mlir.ir.shape_rules import dilated
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.values import Value


def _spans(shape: Shape, spacing: Sequence[int]) -> list[Size]:
    return [dilated(size, gap) for size, gap in zip(shape[2:], spacing, strict=True)]


def _beyond(end: Size, count: Size, stride: int) -> Size:
    """How far `end` lies past `count` strided elements. Where it can be, it is a number."""
    plain = end - (count - 1) * stride - 1
    return plain if isinstance(plain, int) and count != 0 else end - dilated(count, stride)


class Convolution(NamedTuple):
    """The primitive's attributes. Values and shapes are `[batch, channels, space...]`."""

    strides: tuple[int, ...]
    low: Shape
    high: Shape
    dilations: tuple[int, ...]
    input_dilations: tuple[int, ...]
    groups: int

    def input_gradient(self, g: Value, weight: Value, image: Shape) -> Value:
        """The transposed convolution of `g`."""
        outputs, inputs, *kernel = weight.shape
        grouped = weight.reshape((self.groups, outputs // self.groups, inputs, *kernel))
        swapped = swap(grouped, 1, 2).reshape((self.groups * inputs, grouped.shape[1], *kernel))
        axes = zip(
            _spans(image, self.input_dilations), self.low, g.shape[2:], self.strides, strict=True
        )
        taps = _spans(weight.shape, self.dilations)
        gradient = build.conv(
            g,
            flip(swapped, *range(2, g.ndim)),
            strides=self.input_dilations,
            low=[k - 1 - low for k, low in zip(taps, self.low, strict=True)],
            high=[_beyond(n + low, m, stride) for n, low, m, stride in axes],
            dilations=self.dilations,
            input_dilations=self.strides,
            groups=self.groups,
        )
        return build.conform(gradient, image)

    def weight_gradient(self, g: Value, image: Value, weight: Shape) -> Value:
        """The batch becomes the channels that are summed over, and `g` the kernel."""
        (batch, _, *space), inputs = image.shape, weight[1]
        split = image.reshape((batch, self.groups, inputs, *space))
        spans = _spans(image.shape, self.input_dilations), _spans(g.shape, self.strides)
        axes = zip(*spans, _spans(weight, self.dilations), self.low, strict=True)
        gradient = build.conv(
            swap(split, 0, 2).reshape((inputs, self.groups * batch, *space)),
            swap(g, 0, 1),
            strides=self.dilations,
            low=self.low,
            high=[m + k - 1 - n - low for n, m, k, low in axes],
            dilations=self.strides,
            input_dilations=self.input_dilations,
            groups=self.groups,
        )
        return build.conform(swap(gradient, 0, 1), weight)
