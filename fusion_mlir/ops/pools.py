"""Pooling as padding, windows and a reduction, and its gradients.

Tensors are `[batch, channels, space...]`. An option is one number, or one per spatial axis; the
stride defaults to the kernel size. With `ceil_mode` the count of windows is rounded up and, unlike
in PyTorch, a last window that holds no data is kept.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
from numpy.typing import DTypeLike

from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.dtypes import ALL, FLOATS, INT64, NUMBERS, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operand, Value, constant, elementwise
from fusion_mlir.ops import checks
from fusion_mlir.ops.checks import PerAxis
from fusion_mlir.ops.common import (
    along,
    clip,
    fit_axis,
    merge_axes,
    pad_axis,
    repeat_each,
    split_axis,
    sum_runs,
    widened,
)
from fusion_mlir.ops.registry import operation


@attrs.frozen
class _Sliding:
    """The `count` windows along one axis of `size` elements."""

    axis: int
    size: Size
    kernel: int
    stride: int
    padding: int
    dilation: int
    count: Size

    @property
    def reach(self) -> Size:
        """Where the last window ends, counted from the start of the padding."""
        return (self.count - 1) * self.stride + self.dilation * (self.kernel - 1) + 1


def _slidings(
    x: Value,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
) -> list[_Sliding]:
    options = zip(
        checks.per_axis(kernel_size, x, "kernel_size", 1),
        checks.per_axis(kernel_size if stride is None else stride, x, "stride", 1),
        checks.per_axis(padding, x, "padding", 0),
        checks.per_axis(dilation, x, "dilation", 1),
        strict=True,
    )
    slidings = []
    for axis, (k, s, p, d) in enumerate(options, 2):
        span, padded = d * (k - 1) + 1, x.shape[axis] + 2 * p
        room = padded - span + (s - 1 if checks.flag(ceil_mode, "ceil_mode") else 0)
        guards.require(0, "<=", room, f"the kernel spans {span}, the padded input only {padded}")
        slidings.append(_Sliding(axis, x.shape[axis], k, s, p, d, room // s + 1))
    return slidings


def _windows(x: Value, slidings: Sequence[_Sliding], fill: Operand) -> Value:
    """`[batch, channels, windows..., kernel...]`."""
    low = [0, 0, *(each.padding for each in slidings)]
    high = [0, 0, *(guards.larger(each.reach - each.size - each.padding, 0) for each in slidings)]
    windows = build.pad(x, low, high, fill)
    for each in slidings:
        windows = build.window(windows, each.axis, each.kernel, each.stride, each.dilation)
        windows = build.narrow(windows, each.axis, 0, each.count)
    return windows


def _pool(windows: Value, rank: int, kind: str) -> Value:
    return build.reduce(windows, range(rank, windows.ndim), kind, keepdims=False)


def _gradient(grad: Value, x: Value, space: Sequence[Size]) -> Value:
    checks.same_dtype(x, grad)
    return widened(checks.shaped(grad, (*x.shape[:2], *space), "grad"))


@operation(NUMBERS, "max_pool{}d", ranks=(1, 2))
def max_pool(
    x: Value,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    ceil_mode: bool = False,
) -> Value:
    """The largest element of each window. Padding acts as minus infinity, and NaN propagates."""
    slidings = _slidings(x, kernel_size, stride, padding, dilation, ceil_mode)
    return _pool(_windows(x, slidings, dtypes.lowest(x.dtype)), x.ndim, "max")


@operation(NUMBERS, "max_pool{}d_with_indices", ranks=(1, 2))
def max_pool_with_indices(
    x: Value,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    ceil_mode: bool = False,
    dtype: DTypeLike = "int64",
) -> tuple[Value, Value]:
    """Max pooling, and each first maximum's row-major place in its plane (-1 without data)."""
    slidings = _slidings(x, kernel_size, stride, padding, dilation, ceil_mode)
    windows = _windows(x, slidings, dtypes.lowest(x.dtype))
    peaks = build.reduce(windows, range(x.ndim, windows.ndim), "max")
    # An argmax could choose padding that ties with the data; no cell has the padding's place.
    cells = sizes.product(x.shape[2:])
    places = _windows(build.iota(cells).reshape((1, 1, *x.shape[2:])), slidings, cells)
    winning = windows.equals(peaks) | windows.differs(windows)
    first = _pool(build.select(winning, places, cells), x.ndim, "min")
    indices = checks.as_indices(build.select(first < cells, first, -1), cells, dtype)
    return peaks.reshape(first.shape), indices


@operation(NUMBERS, "max_pool{}d_with_indices_backward", ranks=(1, 2))
def max_pool_with_indices_backward(
    x: Value,
    grad: Value,
    indices: Value,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    ceil_mode: bool = False,
) -> Value:
    """The gradient of max pooling: `grad`, added up at `indices`."""
    slidings = _slidings(x, kernel_size, stride, padding, dilation, ceil_mode)
    gradient = _gradient(grad, x, [each.count for each in slidings])
    places = checks.shaped(checks.indices(indices), gradient.shape, "indices").astype(INT64)
    without_data = places.equals(-1)
    flat = (*x.shape[:2], sizes.product(gradient.shape[2:]))
    planes = build.scatter(
        build.full((*x.shape[:2], sizes.product(x.shape[2:])), 0, gradient.dtype),
        build.select(without_data, 0, places).reshape(flat),
        build.select(without_data, 0, gradient).reshape(flat),
        2,
        "sum",
    )
    return planes.reshape(x.shape).astype(x.dtype)


def _cells(slidings: Sequence[_Sliding], count_include_pad: bool, dtype: DType) -> Value:
    """The divisor of each window's average. What overhangs the padding never counts."""
    with_padding = checks.flag(count_include_pad, "count_include_pad")
    cells = constant(1, INT64)
    for each in slidings:
        low = 0 if with_padding else each.padding
        high = each.size + 2 * each.padding - low
        if low == 0 and sizes.is_nonnegative(high - each.reach):
            cells = cells * each.kernel
        else:
            starts = along(build.iota(each.count) * each.stride, each.axis, len(slidings) + 2)
            cells = cells * (clip(starts + each.kernel, low, high) - clip(starts, low, high))
    return elementwise("max", cells, 1).astype(dtype)


@operation(FLOATS, "avg_pool{}d", ranks=(1, 2))
def avg_pool(
    x: Value,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    *,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
) -> Value:
    """The average of each window; 0 for one without data."""
    slidings = _slidings(x, kernel_size, stride, padding, 1, ceil_mode)
    sums = _pool(_windows(widened(x), slidings, 0), x.ndim, "sum")
    return (sums / _cells(slidings, count_include_pad, sums.dtype)).astype(x.dtype)


@operation(FLOATS, "avg_pool{}d_backward", ranks=(1, 2))
def avg_pool_backward(
    x: Value,
    grad: Value,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    *,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
) -> Value:
    """The gradient of average pooling."""
    slidings = _slidings(x, kernel_size, stride, padding, 1, ceil_mode)
    shares = _gradient(grad, x, [each.count for each in slidings])
    shares = shares / _cells(slidings, count_include_pad, shares.dtype)
    for each in slidings:
        shares = _sum_over_covering_windows(shares, each)
    return shares.astype(x.dtype)


def _sum_over_covering_windows(shares: Value, sliding: _Sliding) -> Value:
    """Cell `a * stride + r` lies in window `a - t` if `r + t * stride < kernel`; no scatter."""
    axis, stride = sliding.axis, sliding.stride
    overlap = -(-sliding.kernel // stride)
    recent = build.window(pad_axis(shares, axis, overlap - 1, overlap - 1), axis, overlap)
    recent = split_axis(recent, axis, recent.shape[axis], 1)
    rank = recent.ndim
    lag = along(overlap - 1 - build.iota(overlap), rank - 1, rank)
    covers = along(build.iota(stride), axis + 1, rank) + lag * stride < sliding.kernel
    cells = build.reduce(build.select(covers, recent, 0), [rank - 1], "sum", keepdims=False)
    return fit_axis(merge_axes(cells, axis), axis, sliding.padding, sliding.size)


def _bins(size: Size, count: Size) -> tuple[Value, Value]:
    """The start and end of each of `count` bins over `size` elements. They may overlap."""
    scaled = build.iota(count) * size
    return scaled / count, (scaled + (size + count - 1)) / count


def _bin_sums(x: Value, axis: int, count: Size) -> Value:
    size = x.shape[axis]
    if (length := sizes.exact_quotient(size, count)) is not None:
        return sum_runs(x, axis, count, length)
    if (times := sizes.exact_quotient(count, size)) is not None:
        return repeat_each(x, axis, times)
    starts, ends = (along(edge, 0, 2) for edge in _bins(size, count))
    places = starts + along(build.iota(sizes.ceildiv(size, count) + 1), 1, 2)
    # An unchecked index of -1 reads zero.
    taken = build.take(x, build.select(places < ends, places, -1), axis, checked=False)
    return build.reduce(taken, [axis + 1], "sum", keepdims=False)


def _over_bin_widths(pooled: Value, x: Value) -> Value:
    widths = constant(1, INT64)
    for axis in range(2, x.ndim):
        size, count = x.shape[axis], pooled.shape[axis]
        guards.require(1, "<=", size, f"cannot average the empty axis {axis} of {x.shape}")
        if (length := sizes.exact_quotient(size, count)) is not None:
            widths = widths * length
        else:
            starts, ends = _bins(size, count)
            widths = widths * along(ends - starts, axis, x.ndim)
    return pooled / widths.astype(pooled.dtype)


@operation(FLOATS, "adaptive_avg_pool{}d", ranks=(1, 2, 3))
def adaptive_avg_pool(x: Value, output_size: Size | Sequence[Size]) -> Value:
    """Averages over `output_size` bins per axis, which cover it evenly and may overlap."""
    sums = widened(x)
    for axis, count in enumerate(checks.each_axis(output_size, x, "output_size"), 2):
        sums = _bin_sums(sums, axis, checks.size(count, "output_size"))
    return _over_bin_widths(sums, x).astype(x.dtype)


@operation(FLOATS, "adaptive_avg_pool{}d_backward", ranks=(1, 2, 3))
def adaptive_avg_pool_backward(x: Value, grad: Value) -> Value:
    """The gradient of adaptive average pooling."""
    checks.rank(grad, x.ndim, "grad")
    shares = _over_bin_widths(_gradient(grad, x, grad.shape[2:]), x)
    # Cell j lies in bin i of the forward pass exactly when cell i lies in bin j of this one.
    for axis in range(2, x.ndim):
        shares = _bin_sums(shares, axis, x.shape[axis])
    return shares.astype(x.dtype)


@operation(ALL)
def unfold4d(
    x: Value,
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> Value:
    """Each window of an image as a column: `[batch, channels * kernel cells, windows]`."""
    checks.rank(x, 4, "x")
    windows = _windows(x, _slidings(x, kernel_size, stride, padding, dilation, False), 0)
    columns = windows.permute((0, 1, 4, 5, 2, 3))
    batch, *rest = columns.shape
    return columns.reshape((batch, sizes.product(rest[:3]), sizes.product(rest[3:])))
