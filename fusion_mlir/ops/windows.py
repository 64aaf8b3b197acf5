"""Sliding windows over the spatial axes of `[batch, channels, space...]`, and pooling over them."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operand, Value, constant, elementwise
from fusion_mlir.ops.common import along, clip, widened


@attrs.frozen
class WindowAxis:
    """How windows slide along one axis of `size` elements, padded by `low` and `high`."""

    axis: int
    size: Size
    kernel: Size
    stride: int
    dilation: int
    low: Size = 0
    high: Size = 0
    # How far a window may extend past the padding: this is what `ceil_mode` changes.
    overhang: Size = 0

    @property
    def span(self) -> Size:
        """The length of the dilated kernel."""
        return (self.kernel - 1) * self.dilation + 1

    def count(self) -> Size:
        """The number of windows, which is required to be at least 1."""
        padded = self.low + self.size + self.high
        last_start = padded + self.overhang - self.span
        message = f"the kernel spans {self.span}, the padded input only {padded}"
        guards.require(0, "<=", last_start, message)
        return last_start // self.stride + 1

    def end(self, count: Size) -> Size:
        """Where the last of `count` windows ends, counted from the start of the data."""
        return (count - 1) * self.stride + self.span - self.low


def extract(x: Value, axes: Sequence[WindowAxis], fill: Operand) -> Value:
    """The windows of `x`, padded with `fill`, as `[batch, channels, windows..., kernel...]`."""
    # Padding that no window reads would only add a bounds check to the kernel.
    high = [
        0 if guards.decide(each.end(each.count()), "<=", each.size) else each.high + each.overhang
        for each in axes
    ]
    x = build.pad(x, [0, 0, *(each.low for each in axes)], [0, 0, *high], fill)
    for each in axes:
        x = build.window(x, each.axis, each.kernel, each.stride, each.dilation)
        x = build.narrow(x, each.axis, 0, each.count())
    return x


def reduce(windows: Value, kind: str) -> Value:
    """Reduces the kernel axes of what `extract` gives."""
    return build.reduce(windows, range(windows.ndim // 2 + 1, windows.ndim), kind, keepdims=False)


def maximum(x: Value, axes: Sequence[WindowAxis]) -> Value:
    return reduce(extract(x, axes, dtypes.lowest(x.dtype)), "max")


def maximum_with_indices(x: Value, axes: Sequence[WindowAxis]) -> tuple[Value, Value]:
    """Each maximum, and the flat spatial index of its first occurrence (-1 if all is padding)."""
    windows = extract(x, axes, dtypes.lowest(x.dtype))
    maxima = build.reduce(windows, range(x.ndim, windows.ndim), "max")
    # An argmax could choose padding that ties with the data, so padding gets the largest index.
    area = sizes.product(x.shape[2:])
    indices = extract(build.iota(area).reshape((1, 1, *x.shape[2:])), axes, area)
    is_maximum = windows.equals(maxima) | windows.differs(windows)
    first = reduce(build.select(is_maximum, indices, area), "min")
    return maxima.reshape(first.shape), build.select(first < area, first, -1)


def average(x: Value, axes: Sequence[WindowAxis], count_include_pad: bool) -> Value:
    sums = reduce(extract(widened(x), axes, 0), "sum")
    return (sums / divisors(axes, count_include_pad).astype(sums.dtype)).astype(x.dtype)


def divisors(axes: Sequence[WindowAxis], count_include_pad: bool) -> Value:
    """The number of elements that each window averages, at least 1. The overhang never counts."""
    product = constant(1, dtypes.INT64)
    for each in axes:
        low, high = (-each.low, each.size + each.high) if count_include_pad else (0, each.size)
        if low == -each.low and sizes.is_nonnegative(high - each.end(each.count())):
            product = product * each.kernel
            continue
        starts = along(build.iota(each.count()) * each.stride - each.low, each.axis, len(axes) + 2)
        before_low, before_high = (
            clip((bound + each.dilation - 1 - starts) / each.dilation, 0, each.kernel)
            for bound in (low, high)
        )
        product = product * (before_high - before_low)
    return elementwise("max", product, 1)
