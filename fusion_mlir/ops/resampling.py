"""Images sampled at other positions: interpolation, its gradient, and sampling by a grid."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from fusion_mlir.errors import DTypeError
from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.dtypes import ALL, FLOAT64, FLOATS, INT64, DType
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant, elementwise
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import along, clip, repeat_each, sum_runs, widened
from fusion_mlir.ops.registry import operation

# For each output position along an axis: a source index, and the weight of the element there.
Tap: TypeAlias = tuple[Value, Value]

_CUBIC = -0.75
# Up to this size, it is worth finding out whether integers pick the cells that Burn's floats do.
_LONGEST_COMPARED = 1 << 20


def _total(terms: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def _nearest(size: Size, count: Size) -> Value:
    """Burn multiplies by a float64 ratio, which for a few sizes falls one cell short."""
    if _ratio_is_exact(size, count):
        return build.iota(count) * size / count
    ratio = constant(size, FLOAT64) / count
    return elementwise("min", (build.iota(count, FLOAT64) * ratio).astype(INT64), size - 1)


def _ratio_is_exact(size: Size, count: Size) -> bool:
    if isinstance(size, int) and isinstance(count, int) and max(size, count) <= _LONGEST_COMPARED:
        positions = np.arange(count)
        return count == 0 or bool(
            ((positions * (size / count)) // 1 == positions * size // count).all()
        )
    return sizes.exact_quotient(count, size) in (1, 2, 4, 8)


def _nearest_exact(size: Size, count: Size) -> Value:
    return (build.iota(count) * 2 + 1) * size / (2 * count)


def _linear(cell: Value, fraction: Value, size: Size) -> list[Tap]:
    fraction = build.select(cell < 0, 0, fraction)
    return [(clip(cell, 0, size - 1), 1 - fraction), (clip(cell + 1, 0, size - 1), fraction)]


def _cubic(cell: Value, fraction: Value, size: Size) -> list[Tap]:
    def near(t: Value) -> Value:
        return ((_CUBIC + 2) * t - (_CUBIC + 3)) * t * t + 1

    def far(t: Value) -> Value:
        return _CUBIC * (t - 1) * (t - 2) * (t - 2)

    weights = far(1 + fraction), near(fraction), near(1 - fraction), far(2 - fraction)
    return [(clip(cell + offset, 0, size - 1), w) for offset, w in enumerate(weights, -1)]


def _lanczos(cell: Value, fraction: Value, size: Size) -> list[Tap]:
    def sinc(t: Value) -> Value:
        return build.select(t.equals(0), 1, elementwise("sin", t * math.pi) / (t * math.pi))

    taps = []
    for offset in range(-2, 4):
        index, distance = cell + offset, fraction - offset
        inside = (index >= 0) & (index < size)
        taps.append((index, build.select(inside, sinc(distance) * sinc(distance / 3), 0)))
    total = _total([weight for _, weight in taps])
    return [(index, weight / total) for index, weight in taps]


_PICKS: dict[str, Callable[[Size, Size], Value]] = {
    "Nearest": _nearest,
    "NearestExact": _nearest_exact,
}
_BLENDS: dict[str, Callable[[Value, Value, Size], list[Tap]]] = {
    "Bilinear": _linear,
    "Bicubic": _cubic,
    "Lanczos3": _lanczos,
}
_MODES = {name: name for name in (*_PICKS, *_BLENDS)}


def _taps(mode: str, size: Size, count: Size, align_corners: bool, dtype: DType) -> list[Tap]:
    # A position is an exact ratio of integers, so its whole part does not depend on rounding.
    if align_corners:
        above, below = build.iota(count) * (size - 1), guards.larger(count - 1, 1)
    else:
        above, below = (build.iota(count) * 2 + 1) * size - count, 2 * count
    cell = (above + below) / below - 1
    return _BLENDS[mode](cell, (above - cell * below).astype(dtype) / below, size)


def _repeats(mode: str, size: Size, count: Size) -> Size | None:
    """How often each cell is repeated, where picking the nearest is no more than that."""
    exact = mode == "NearestExact" or _ratio_is_exact(size, count)
    return sizes.exact_quotient(count, size) if mode in _PICKS and exact else None


def _checked_options(
    x: Value, output_size: Size | Sequence[Size], mode: str, align_corners: bool
) -> tuple[str, list[Size]]:
    checks.rank(x, 4, "x")
    checks.flag(align_corners, "align_corners")
    for size in x.shape[2:]:
        guards.require(1, "<=", size, f"cannot interpolate the empty image {x.shape}")
    mode = checks.choice(mode, _MODES, "mode")
    if mode in _BLENDS and x.dtype not in FLOATS:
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
    image = x if mode in _PICKS else widened(x)
    for axis, count in enumerate(counts, 2):
        size = x.shape[axis]
        if (times := _repeats(mode, size, count)) is not None:
            image = repeat_each(image, axis, times)
        elif mode in _PICKS:
            image = build.take(image, _PICKS[mode](size, count), axis, checked=False)
        else:
            taps = _taps(mode, size, count, align_corners, image.dtype)
            image = _total(
                [build.take(image, i, axis, checked=False) * along(w, axis, 4) for i, w in taps]
            )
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
        if (times := _repeats(mode, size, count)) is not None:
            image = sum_runs(image, axis, size, times)
            continue
        if mode in _PICKS:
            indices, shares = _PICKS[mode](size, count), image
        else:
            taps = _taps(mode, size, count, align_corners, image.dtype)
            indices = build.concat([index for index, _ in taps], 0)
            shares = build.concat([image * along(weight, axis, 4) for _, weight in taps], axis)
        zeros = build.full(replace(image.shape, axis, size), 0, image.dtype)
        image = build.put(zeros, indices, shares, axis, "sum", checked=False)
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
    checks.rank(grid, 4, "grid")
    checks.same_dtype(tensor, grid)
    batch, channels, height, width = tensor.shape
    grid = widened(checks.shaped(grid, (batch, *grid.shape[1:3], 2), "grid"))
    blended = checks.choice(mode, {"Bilinear": True, "Nearest": False}, "mode")
    padding = checks.choice(padding_mode, _PADDINGS, "padding_mode")
    points = grid.shape[1] * grid.shape[2]
    across, down = (build.narrow(grid, 3, n, 1).reshape((batch, 1, points)) for n in (0, 1))
    if padding == "Border":  # Burn samples the centre for a point that is not finite.
        finite = (abs(across) < math.inf) & (abs(down) < math.inf)
        across, down = build.select(finite, across, 0), build.select(finite, down, 0)
    aligned = checks.flag(align_corners, "align_corners")
    rows = _grid_taps(_grid_position(down, height, padding, aligned), blended)
    columns = _grid_taps(_grid_position(across, width, padding, aligned), blended)
    planes, terms = widened(tensor).reshape((batch, channels, height * width)), []
    for (row, row_weight), (column, column_weight) in itertools.product(rows, columns):
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        places = build.select(inside, row * width + column, -1)
        read = build.gather(
            planes, places.broadcast_to((batch, channels, points)), 2, checked=False
        )
        terms.append(read * (row_weight * column_weight))
    return _total(terms).reshape((batch, channels, *grid.shape[1:3])).astype(tensor.dtype)


_PADDINGS = {name: name for name in ("Zeros", "Border", "Reflection")}


def _grid_position(coordinate: Value, size: Size, padding: str, align_corners: bool) -> Value:
    first, span = (0.0, size - 1) if align_corners else (-0.5, size)
    offset = (coordinate + 1) * span * 0.5
    if padding == "Reflection":
        # Folds the line, like a ruler, onto [0, span].
        period = elementwise("max", constant(2 * span, offset.dtype), 1)
        folded = abs(offset) - elementwise("floor", abs(offset) / period) * period
        offset = span - abs(folded - span)
    return offset + first if padding == "Zeros" else clip(offset + first, 0, size - 1)


def _grid_taps(position: Value, blended: bool) -> list[Tap]:
    floor = elementwise("floor", position)
    fraction = position - floor
    # Saturating in 32 bits leaves room for the arithmetic on far positions.
    cell = floor.astype(dtypes.INT32).astype(INT64)
    if blended:
        return [(cell, 1 - fraction), (cell + 1, fraction)]
    upward = build.select(position < 0, fraction > 0.5, fraction >= 0.5)
    return [(cell + upward.astype(INT64), constant(1, position.dtype))]
