"""Images sampled at positions that another tensor gives, and the grids of such positions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fusion_mlir.frontends.onnx import known
from fusion_mlir.frontends.onnx.resizing import filter_for
from fusion_mlir.frontends.onnx.table import choose, one_of, operator
from fusion_mlir.ir import build, data_sizes, dtypes, guards, sizes
from fusion_mlir.ir.dtypes import INT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant, elementwise
from fusion_mlir.ops import checks, filters
from fusion_mlir.ops.common import along, clip, pad_axis, widened
from fusion_mlir.ops.filters import Tap

_RANK = 6  # Boxes, the bins along two axes, their samples along two axes, and channels.


@operator("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: bool) -> Value:
    """The standard's own expansion squeezes without axes, which would refuse a batch of 1."""
    batch, _, *space = known.lengths(size, "size")
    rank = one_of("the number of spatial axes", len(space), 2, 3)
    matrix = widened(checks.shaped(theta, (batch, rank, rank + 1), "theta"))

    def column(position: int) -> Value:
        return build.narrow(matrix, 2, position, 1).reshape((batch, *[1] * rank, rank))

    grid = column(rank)
    for axis, count in enumerate(space):
        span = sizes.maximum(count - 1, 1) if align_corners else count
        coordinates = (build.iota(count, matrix.dtype) * 2 - (count - 1)) / span
        grid = grid + column(rank - 1 - axis) * along(coordinates, axis + 1, rank + 2)
    return grid.astype(theta.dtype)


@operator("GridSample")
def grid_sample(
    x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: bool
) -> Value:
    """Unlike Burn's, it rounds halves to even, and pads each tap rather than the position."""
    if (filter_ := filter_for(mode.removeprefix("bi"))) is not None:
        one_of(f"the dtype for {mode} interpolation", x.dtype, *dtypes.FLOATS)
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")

    def taps_at(position: Value, size: Size) -> list[Tap]:
        if filter_ is None:
            taps = [(elementwise("round", position), constant(1, position.dtype))]
        else:
            floor = elementwise("floor", position)
            taps = filters.taps(floor, position - floor, filter_)
        taps = [(filters.padded_position(i, size, padding_mode, align_corners), w) for i, w in taps]
        return [(filters.as_index(index), weight) for index, weight in taps]

    return filters.sample_grid(x, grid, align_corners, taps_at)


class _Samples(NamedTuple):
    """A bin's samples along one axis. Each box uses its `number` of what the largest needs."""

    taps: list[Tap]
    number: Value
    is_used: Value
    is_inside: Value


def _samples(start: Value, extent: Value, size: Size, bins: int, ratio: int, axis: int) -> _Samples:
    step = extent / checks.whole(bins, "the output's size", 1)
    most: Size = ratio
    count = build.full((), ratio, step.dtype)
    if ratio == 0:
        count = elementwise("max", elementwise("ceil", step), 0)
        counts = pad_axis(count.astype(INT64).reshape([count.size]), 0, 0, 1)
        most = data_sizes.unbounded(build.reduce(counts, [0], "max", keepdims=False) - 1) + 1
    numbers = along(build.iota(most, step.dtype), axis + 2, _RANK)
    position = start + along(build.iota(bins, step.dtype), axis, _RANK) * step
    position = position + (numbers + 0.5) * step / count
    inner = clip(position, 0, size - 1)
    floor = elementwise("floor", inner)
    taps = filters.taps(floor.astype(INT64), inner - floor, filters.linear)
    is_inside = (position >= -1) & (position <= size)
    return _Samples(
        filters.bounded(taps, size, exclude_outside=False), count, numbers < count, is_inside
    )


@operator("RoiAlign")
def roi_align(
    x: Value,
    boxes: Value,
    batch_indices: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    """As the standard has it, `max` takes the largest of the weighted neighbours, not of sums."""
    one_of("mode", mode, "avg", "max")
    one_of("the dtype", x.dtype, *dtypes.FLOATS)
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = choose("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    checks.rank(x, 4, "the input")
    checks.same_dtype(x, boxes)
    checks.whole(sampling_ratio, "sampling_ratio")
    batch, channels, height, width = x.shape
    guards.require(1, "<=", height * width, f"cannot sample the empty image {x.shape}")
    images = checks.indices(batch_indices).astype(INT64)
    corners = widened(checks.shaped(boxes, (images.size, 4), "rois")) * spatial_scale - shift
    is_valid = (images >= 0) & (images < batch)
    images = build.check(images, is_valid, "IndexError", "a batch index is out of range")

    def samples(column: int, size: Size, bins: int, axis: int) -> _Samples:
        start, end = (along(build.narrow(corners, 1, n, 1), 0, _RANK) for n in (column, column + 2))
        extent = end - start if shift else elementwise("max", end - start, 1)
        return _samples(start, extent, size, bins, sampling_ratio, axis)

    rows, columns = samples(1, height, output_height, 1), samples(0, width, output_width, 2)
    pixels = widened(x).permute((0, 2, 3, 1)).reshape((batch * height * width, channels))
    terms = []
    for (row, row_weight), (column, weight) in itertools.product(rows.taps, columns.taps):
        index = (along(images, 0, _RANK) * height + row) * width + column
        read = build.take(pixels, index.reshape(index.shape[:-1]), 0, checked=False)
        terms.append(read * (row_weight * weight))
    combine = functools.partial(elementwise, "add" if mode == "avg" else "max")
    values = build.select(rows.is_inside & columns.is_inside, functools.reduce(combine, terms), 0)
    is_used, count = rows.is_used & columns.is_used, rows.number * columns.number
    if mode == "avg":
        pooled = build.reduce(build.select(is_used, values, 0), [3, 4], "sum")
        pooled = pooled / elementwise("max", count, 1)
    else:
        pooled = build.reduce(build.select(is_used, values, -math.inf), [3, 4], "max")
        pooled = build.select(count > 0, pooled, 0)
    shape = (images.size, output_height, output_width, channels)
    return pooled.reshape(shape).permute((0, 3, 1, 2)).astype(x.dtype)


@operator("MaxRoiPool")
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float
) -> Value:
    """The maximum of each bin of whole pixels, one axis after the other. An empty bin gives 0."""
    one_of("the dtype", x.dtype, *dtypes.FLOATS)
    checks.rank(x, 4, "the input")
    checks.rank(rois, 2, "rois")
    rois = widened(checks.shaped(rois, (rois.shape[0], 5), "rois"))
    images = build.narrow(rois, 1, 0, 1).astype(INT64).reshape(rois.shape[:1])
    scaled = rois * spatial_scale
    corners = elementwise("trunc", build.select(scaled < 0, scaled - 0.5, scaled + 0.5))
    y, is_filled = build.take(x, images, 0), constant(True, dtypes.BOOL)
    for axis, bins in enumerate(checks.per_axis(pooled_shape, x, "pooled_shape", 1), 2):
        start, end = (along(build.narrow(corners, 1, n - axis, 1), 0, 5) for n in (4, 6))
        step = elementwise("max", end - start + 1, 1) / bins
        numbers, size = along(build.iota(bins, step.dtype), axis, 5), x.shape[axis]
        low = clip(start + elementwise("floor", numbers * step), 0, size)
        high = clip(start + elementwise("ceil", (numbers + 1) * step), 0, size)
        pixels = along(build.iota(size, step.dtype), axis + 1, 5)
        y = y.reshape((*y.shape[:axis], 1, *y.shape[axis:]))
        y = build.select((pixels >= low) & (pixels < high), y, -math.inf)
        y = build.reduce(y, [axis + 1], "max", keepdims=False)
        is_filled = is_filled & (low < high).reshape(low.shape[:4])
    return build.select(is_filled, y, 0)
