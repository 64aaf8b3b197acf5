"""Pooling as padding, windows and a reduction, and its gradients.

Tensors are `[batch, channels, space...]`. An option is one number, or one per spatial axis; the
stride defaults to the kernel size. With `ceil_mode` the count of windows is rounded up and, unlike
in PyTorch, a last window that holds no data is kept.
"""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import DTypeLike

from fusion_mlir.ir import build, guards, sizes
from fusion_mlir.ir.dtypes import ALL, FLOATS, INT64, NUMBERS
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant
from fusion_mlir.ops import checks, windows
from fusion_mlir.ops.checks import PerAxis
from fusion_mlir.ops.common import (
    along,
    fit_axis,
    merge_axes,
    pad_axis,
    repeat_each,
    split_axis,
    sum_runs,
    widened,
)
from fusion_mlir.ops.registry import operation
from fusion_mlir.ops.windows import WindowAxis


def _axes(
    x: Value,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
) -> list[WindowAxis]:
    options = zip(
        checks.per_axis(kernel_size, x, "kernel_size", 1),
        checks.per_axis(kernel_size if stride is None else stride, x, "stride", 1),
        checks.per_axis(dilation, x, "dilation", 1),
        checks.per_axis(padding, x, "padding", 0),
        strict=True,
    )
    rounds_up = checks.flag(ceil_mode, "ceil_mode")
    return [
        WindowAxis(axis, x.shape[axis], k, s, d, low=p, high=p, overhang=s - 1 if rounds_up else 0)
        for axis, (k, s, d, p) in enumerate(options, 2)
    ]


def _checked_gradient(grad: Value, x: Value, space: Sequence[Size]) -> Value:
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
    return windows.maximum(x, _axes(x, kernel_size, stride, padding, dilation, ceil_mode))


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
    axes = _axes(x, kernel_size, stride, padding, dilation, ceil_mode)
    maxima, indices = windows.maximum_with_indices(x, axes)
    return maxima, checks.as_indices(indices, sizes.product(x.shape[2:]), dtype)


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
    axes = _axes(x, kernel_size, stride, padding, dilation, ceil_mode)
    gradient = _checked_gradient(grad, x, [each.count() for each in axes])
    positions = checks.shaped(checks.indices(indices), gradient.shape, "indices").astype(INT64)
    is_padding = positions.equals(-1)
    flat = (*x.shape[:2], sizes.product(gradient.shape[2:]))
    planes = build.scatter(
        build.full((*x.shape[:2], sizes.product(x.shape[2:])), 0, gradient.dtype),
        build.select(is_padding, 0, positions).reshape(flat),
        build.select(is_padding, 0, gradient).reshape(flat),
        2,
        "sum",
    )
    return planes.reshape(x.shape).astype(x.dtype)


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
    axes = _axes(x, kernel_size, stride, padding, 1, ceil_mode)
    return windows.average(x, axes, checks.flag(count_include_pad, "count_include_pad"))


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
    axes = _axes(x, kernel_size, stride, padding, 1, ceil_mode)
    terms = _checked_gradient(grad, x, [each.count() for each in axes])
    divisors = windows.divisors(axes, checks.flag(count_include_pad, "count_include_pad"))
    terms = terms / divisors.astype(terms.dtype)
    for each in axes:
        terms = _sum_over_covering_windows(terms, each)
    return terms.astype(x.dtype)


def _sum_over_covering_windows(terms: Value, window: WindowAxis) -> Value:
    """The adjoint of summing windows, without a scatter.

    Element `a * stride + r` is in window `a - t` if `r + t * stride < kernel`.
    """
    axis, stride = window.axis, window.stride
    overlap = sizes.ceildiv(window.kernel, stride)
    neighbours = build.window(pad_axis(terms, axis, overlap - 1, overlap - 1), axis, overlap)
    neighbours = split_axis(neighbours, axis, neighbours.shape[axis], 1)
    rank = neighbours.ndim
    lag = along(overlap - 1 - build.iota(overlap), rank - 1, rank)
    covers = along(build.iota(stride), axis + 1, rank) + lag * stride < window.kernel
    sums = build.reduce(build.select(covers, neighbours, 0), [rank - 1], "sum", keepdims=False)
    return fit_axis(merge_axes(sums, axis), axis, window.low, window.size)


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
    positions = starts + along(build.iota(sizes.ceildiv(size, count) + 1), 1, 2)
    # An unchecked index of -1 reads zero.
    taken = build.take(x, build.select(positions < ends, positions, -1), axis, checked=False)
    return build.reduce(taken, [axis + 1], "sum", keepdims=False)


def _divide_by_bin_sizes(pooled: Value, x: Value) -> Value:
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
    return _divide_by_bin_sizes(sums, x).astype(x.dtype)


@operation(FLOATS, "adaptive_avg_pool{}d_backward", ranks=(1, 2, 3))
def adaptive_avg_pool_backward(x: Value, grad: Value) -> Value:
    """The gradient of adaptive average pooling."""
    checks.rank(grad, x.ndim, "grad")
    terms = _divide_by_bin_sizes(_checked_gradient(grad, x, grad.shape[2:]), x)
    # Element j is in bin i of the forward pass exactly when element i is in bin j of this one.
    for axis in range(2, x.ndim):
        terms = _bin_sums(terms, axis, x.shape[axis])
    return terms.astype(x.dtype)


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
    axes = _axes(x, kernel_size, stride, padding, dilation, False)
    columns = windows.extract(x, axes, 0).permute((0, 1, 4, 5, 2, 3))
    batch, *rest = columns.shape
    return columns.reshape((batch, sizes.product(rest[:3]), sizes.product(rest[3:])))
