"""Images sampled at other positions: interpolation, its gradient, and sampling by a grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from fusion_mlir.errors import DTypeError
from fusion_mlir.ir import build, guards, sizes
from fusion_mlir.ir.dtypes import ALL, FLOAT64, FLOATS, INT64, DType
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant, elementwise
from fusion_mlir.ops import checks, filters
from fusion_mlir.ops.common import along, repeat_each, sum_runs, widened
from fusion_mlir.ops.filters import Filter, Tap
from fusion_mlir.ops.registry import operation

# Up to this size, we check whether integer arithmetic gives the indices that Burn's floats do.
_MAX_COMPARED_SIZE = 1 << 20


def _nearest(size: Size, count: Size) -> Value:
    """Burn multiplies by a float64 ratio, which for a few sizes gives an index one too low."""
    if _ratio_is_exact(size, count):
        return build.iota(count) * size / count
    ratio = constant(size, FLOAT64) / count
    return elementwise("min", (build.iota(count, FLOAT64) * ratio).astype(INT64), size - 1)


def _ratio_is_exact(size: Size, count: Size) -> bool:
    if isinstance(size, int) and isinstance(count, int) and max(size, count) <= _MAX_COMPARED_SIZE:
        positions = np.arange(count)
        return count == 0 or bool(
            ((positions * (size / count)) // 1 == positions * size // count).all()
        )
    return sizes.exact_quotient(count, size) in (1, 2, 4, 8)


def _nearest_exact(size: Size, count: Size) -> Value:
    return (build.iota(count) * 2 + 1) * size / (2 * count)


_NEAREST_MODES: dict[str, Callable[[Size, Size], Value]] = {
    "Nearest": _nearest,
    "NearestExact": _nearest_exact,
}
_FILTERS: dict[str, Filter] = {
    "Bilinear": filters.linear,
    "Bicubic": filters.cubic,
    "Lanczos3": filters.lanczos3,
}
_PADDINGS = {name: name.lower() for name in ("Zeros", "Border", "Reflection")}
_MODES = {name: name for name in (*_NEAREST_MODES, *_FILTERS)}


def _taps(mode: str, size: Size, count: Size, align_corners: bool, dtype: DType) -> list[Tap]:
    # A position is an exact ratio of integers, so its whole part does not depend on rounding.
    if align_corners:
        numerator, denominator = build.iota(count) * (size - 1), guards.larger(count - 1, 1)
    else:
        numerator, denominator = (build.iota(count) * 2 + 1) * size - count, 2 * count
    floor = (numerator + denominator) / denominator - 1
    fraction = (numerator - floor * denominator).astype(dtype) / denominator
    if mode == "Bilinear":  # Before the first element's centre, its value is copied exactly.
        fraction = build.select(floor < 0, 0, fraction)
    taps = filters.taps(floor, fraction, _FILTERS[mode])
    return filters.bounded(taps, size, exclude_outside=mode == "Lanczos3")


def _repeat_count(mode: str, size: Size, count: Size) -> Size | None:
    """How often each element is repeated, if nearest interpolation is only a repetition."""
    exact = mode == "NearestExact" or _ratio_is_exact(size, count)
    return sizes.exact_quotient(count, size) if mode in _NEAREST_MODES and exact else None


def _checked_options(
    x: Value, output_size: Size | Sequence[Size], mode: str, align_corners: bool
) -> tuple[str, list[Size]]:
    checks.rank(x, 4, "x")
    checks.flag(align_corners, "align_corners")
    for size in x.shape[2:]:
        guards.require(1, "<=", size, f"cannot interpolate the empty image {x.shape}")
    mode = checks.choice(mode, _MODES, "mode")
    if mode in _FILTERS and x.dtype not in FLOATS:
        raise DTypeError(f"{mode} interpolation takes floats, not {x.dtype}")
    counts = checks.each_axis(output_size, x, "output_size")
    return mode, [checks.size(count, "output_size") for count in counts]


@operation(ALL)
def interpolate(
    x: Value,
    output_size: Size | Sequence[Size],
    *,
    mode: str = "Nearest",
    align_corners: bool = True,
) -> Value:
    """Resizes images: Nearest or NearestExact, or for floats Bilinear, Bicubic or Lanczos3."""
    mode, counts = _checked_options(x, output_size, mode, align_corners)
    image = x if mode in _NEAREST_MODES else widened(x)
    for axis, count in enumerate(counts, 2):
        size = x.shape[axis]
        if (times := _repeat_count(mode, size, count)) is not None:
            image = repeat_each(image, axis, times)
        elif mode in _NEAREST_MODES:
            image = build.take(image, _NEAREST_MODES[mode](size, count), axis, checked=False)
        else:
            taps = _taps(mode, size, count, align_corners, image.dtype)
            image = filters.resample(image, axis, taps)
    return image.astype(x.dtype)


@operation(FLOATS)
def interpolate_backward(
    x: Value,
    grad: Value,
    output_size: Size | Sequence[Size],
    *,
    mode: str = "Nearest",
    align_corners: bool = True,
) -> Value:
    """The gradient of `interpolate`, in every mode."""
    mode, counts = _checked_options(x, output_size, mode, align_corners)
    checks.same_dtype(x, grad)
    image = widened(checks.shaped(grad, (*x.shape[:2], *counts), "grad"))
    for axis, count in enumerate(counts, 2):
        size = x.shape[axis]
        if (times := _repeat_count(mode, size, count)) is not None:
            image = sum_runs(image, axis, size, times)
            continue
        if mode in _NEAREST_MODES:
            indices, terms = _NEAREST_MODES[mode](size, count), image
        else:
            taps = _taps(mode, size, count, align_corners, image.dtype)
            indices = build.concat([index for index, _ in taps], 0)
            terms = build.concat([image * along(weight, axis, 4) for _, weight in taps], axis)
        zeros = build.full(replace(image.shape, axis, size), 0, image.dtype)
        image = build.put(zeros, indices, terms, axis, "sum", checked=False)
    return image.astype(x.dtype)


@operation(FLOATS, "grid_sample2d", "grid_sample_2d")
def grid_sample2d(
    tensor: Value,
    grid: Value,
    *,
    mode: str = "Bilinear",
    padding_mode: str = "Zeros",
    align_corners: bool = False,
) -> Value:
    """Samples images at the `(x, y)` of a grid `[batch, height, width, 2]`, which span `[-1, 1]`.

    `mode` is Bilinear or Nearest, whose halves round away from zero. `padding_mode` is Zeros,
    Border or Reflection.
    """
    checks.rank(tensor, 4, "tensor")
    checks.same_dtype(tensor, grid)
    is_linear = checks.choice(mode, {"Bilinear": True, "Nearest": False}, "mode")
    padding = checks.choice(padding_mode, _PADDINGS, "padding_mode")
    aligned = checks.flag(align_corners, "align_corners")

    def taps_at(position: Value, size: Size) -> list[Tap]:
        position = filters.padded_position(position, size, padding, aligned)
        floor = elementwise("floor", position)
        fraction = position - floor
        if is_linear:
            return filters.taps(filters.as_index(floor), fraction, filters.linear)
        upward = build.select(position < 0, fraction > 0.5, fraction >= 0.5)
        return [(filters.as_index(floor) + upward.astype(INT64), constant(1, floor.dtype))]

    checks.rank(grid, 4, "grid")
    if padding == "border":  # Burn samples the centre for a point that is not finite.
        grid = checks.shaped(grid, (*grid.shape[:3], 2), "grid")
        across, down = (abs(build.narrow(grid, 3, n, 1)) < math.inf for n in (0, 1))
        grid = build.select(across & down, grid, 0)
    return filters.sample_grid(tensor, grid, aligned, taps_at)
