"""Interpolation filters, and sampling a tensor between its elements with them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant, elementwise
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import along, clip, widened

# From the fractional part of a position to the weights of the elements around it, left to right.
Filter: TypeAlias = Callable[[Value], list[Value]]
# For each sampled position: the index of one element that it reads, and that element's weight.
Tap: TypeAlias = tuple[Value, Value]


def linear(fraction: Value) -> list[Value]:
    return [1 - fraction, fraction]


def cubic(fraction: Value, a: float = -0.75) -> list[Value]:
    """Keys' cubic convolution."""

    def near(t: Value) -> Value:
        return ((a + 2) * t - (a + 3)) * t * t + 1

    def far(t: Value) -> Value:
        return a * (t - 1) * (t - 2) * (t - 2)

    return [far(1 + fraction), near(fraction), near(1 - fraction), far(2 - fraction)]


def lanczos3(fraction: Value) -> list[Value]:
    def sinc(t: Value) -> Value:
        return build.select(t.equals(0), 1, elementwise("sin", t * math.pi) / (t * math.pi))

    distances = [fraction - offset for offset in range(-2, 4)]
    return [sinc(distance) * sinc(distance / 3) for distance in distances]


def weight_at(filter_: Filter, distance: Value) -> Value:
    """The filter's weight at any distance from its centre."""
    whole, weight = elementwise("floor", distance), constant(0, distance.dtype)
    pieces = filter_(distance - whole)
    # From the centre leftwards, the filter's weights lie at the fraction plus 0, 1, ...
    for offset, piece in enumerate(pieces[len(pieces) // 2 - 1 :: -1]):
        weight = build.select(whole.equals(offset), piece, weight)
    return weight


def antialiased(filter_: Filter, scale: float, fraction: Value) -> list[Value]:
    """The weights of a filter that is stretched by `1 / scale`, for downsampling."""
    reach = math.ceil(len(filter_(fraction)) // 2 / scale)
    distances = (abs(fraction - n) * scale for n in range(1 - reach, 1 + reach))
    return _normalised([weight_at(filter_, distance) for distance in distances])


def _total(terms: Iterable[Value]) -> Value:
    return functools.reduce(Value.__add__, terms)


def _normalised(weights: Sequence[Value]) -> list[Value]:
    total = _total(weights)
    return [weight / total for weight in weights]


def taps(floor: Value, fraction: Value, filter_: Filter) -> list[Tap]:
    """The taps for the positions `floor + fraction`. Their indices may be out of bounds."""
    weights = filter_(fraction)
    return [(floor + n, weight) for n, weight in enumerate(weights, 1 - len(weights) // 2)]


def bounded(unbounded: Sequence[Tap], size: Size, *, exclude_outside: bool) -> list[Tap]:
    """Taps beyond an axis of `size` read its edge, or else give up their weight to the others."""
    if not exclude_outside:
        return [(clip(index, 0, size - 1), weight) for index, weight in unbounded]
    weights = [build.select((i >= 0) & (i < size), weight, 0) for i, weight in unbounded]
    return list(zip((index for index, _ in unbounded), _normalised(weights), strict=True))


def resample(x: Value, axis: int, axis_taps: Sequence[Tap]) -> Value:
    """The weighted sum of the taps along one axis."""
    return _total(
        build.take(x, index, axis, checked=False) * along(weight, axis, x.ndim)
        for index, weight in axis_taps
    )


def padded_position(position: Value, size: Size, padding: str, align_corners: bool) -> Value:
    """Where a position reads an axis of `size`, with `zeros`, `border` or `reflection` padding."""
    if padding == "reflection":
        first, span = (0.0, size - 1) if align_corners else (-0.5, size)
        offset = abs(position - first)
        period = elementwise("max", constant(2 * span, offset.dtype), 1)
        offset = offset - elementwise("floor", offset / period) * period
        position = span - abs(offset - span) + first
    return position if padding == "zeros" else clip(position, 0, size - 1)


def as_index(whole: Value) -> Value:
    """Saturating to 32 bits keeps the arithmetic on a far position's index from overflowing."""
    return whole.astype(dtypes.INT32).astype(dtypes.INT64)


def sample_grid(
    x: Value, grid: Value, align_corners: bool, taps_at: Callable[[Value, Size], Sequence[Tap]]
) -> Value:
    """Samples `[batch, channels, space...]` at the points of `[batch, points..., coordinates]`.

    Coordinates span `[-1, 1]` and list the last axis first. `taps_at(position, size)` gives the
    taps along one axis; those out of bounds read zero.
    """
    checks.rank(grid, x.ndim, "grid")
    (batch, channels, *space), points = x.shape, grid.shape[1:-1]
    grid = widened(checks.shaped(grid, (batch, *points, len(space)), "grid"))
    count, taps_by_axis, terms = sizes.product(points), [], []
    for axis, size in enumerate(space):
        unit = build.narrow(grid, x.ndim - 1, len(space) - 1 - axis, 1).reshape((batch, 1, count))
        position = (unit + 1) * (size - 1) * 0.5 if align_corners else (unit + 1) * size * 0.5 - 0.5
        taps_by_axis.append(taps_at(position, size))
    planes = widened(x).reshape((batch, channels, sizes.product(space)))
    corners = list(itertools.product(*taps_by_axis))
    for corner in corners:
        flat, inside = constant(0, dtypes.INT64), constant(True, dtypes.BOOL)
        for (index, _), size in zip(corner, space, strict=True):
            flat, inside = flat * size + index, inside & (index >= 0) & (index < size)
        flat = build.select(inside, flat, -1).broadcast_to((batch, channels, count))
        read = build.gather(planes, flat, 2, checked=False)
        weight = functools.reduce(Value.__mul__, [weight for _, weight in corner])
        terms.append(read * weight.astype(read.dtype) if len(corners) > 1 else read)
    return _total(terms).reshape((batch, channels, *points)).astype(x.dtype)
