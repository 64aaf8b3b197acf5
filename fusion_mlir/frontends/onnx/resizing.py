"""`Resize` and `GridSample`: tensors sampled between their elements."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import attrs

from fusion_mlir.errors import ArgumentError
from fusion_mlir.frontends.onnx import known, symbolic
from fusion_mlir.frontends.onnx.shapes import axes_of
from fusion_mlir.frontends.onnx.table import meaning, one_of, operator
from fusion_mlir.ir import build, dtypes, guards
from fusion_mlir.ir import sizes as algebra
from fusion_mlir.ir.dtypes import FLOAT64, INT64, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant, elementwise
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import along, clip, repeat_each, widened

_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: elementwise("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: elementwise("floor", x + 0.5),
    "floor": lambda x: elementwise("floor", x),
    "ceil": lambda x: elementwise("ceil", x),
}
_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_TRANSFORMS = (*_CENTRED, "asymmetric", "align_corners", "tf_crop_and_resize")


@attrs.frozen
class _Stretch:
    """One axis, whose `size` elements become `count`, at the scale `above / below`."""

    axis: int
    size: Size
    count: Size
    above: Size
    below: Size
    region: Sequence[float] = (0.0, 1.0)
    precision: DType = FLOAT64

    def _unscaled(self, places: Value) -> Value:
        """Rounded as the scale was, or 1 over a float32 0.2 would fall short of 5."""
        return (places * self.below / self.above).astype(self.precision).astype(FLOAT64)

    def positions(self, transform: str) -> Value:
        """Where each element of the result lies in the input. Dividing last keeps ties exact."""
        steps, last = build.iota(self.count, FLOAT64), self.size - 1
        intervals = symbolic.larger(self.count - 1, 1)
        several = constant(self.count, INT64) > 1
        if transform == "asymmetric":
            return self._unscaled(steps)
        if transform == "align_corners":
            return steps * last / intervals
        if transform == "tf_crop_and_resize":
            start, end = self.region
            offsets = build.select(several, steps * (end - start) / intervals, (end - start) / 2)
            return (offsets + start) * last
        centres = self._unscaled(steps + 0.5) - 0.5
        if transform == "half_pixel_symmetric":
            covered = constant(self.count, FLOAT64) * self.below / self.above
            return centres + (self.size - covered) / 2
        return build.select(several, centres, 0) if transform == "pytorch_half_pixel" else centres


def _by_scales(x: Value, axes: Sequence[int], scales: Value) -> list[_Stretch]:
    stretches = []
    for axis, scale in zip(axes, known.numbers(scales, "scales"), strict=True):
        if not 0 < scale < math.inf:
            raise ArgumentError(f"a scale must be positive, not {scale}")
        # The product is rounded as a float32, which makes 10 times 0.7 come to 7.
        product = constant(x.shape[axis], scales.dtype) * scale
        count = known.size(product.astype(INT64), "the size at this scale")
        above, below = scale.as_integer_ratio()
        stretches.append(_Stretch(axis, x.shape[axis], count, above, below, precision=scales.dtype))
    return stretches


def _by_sizes(x: Value, axes: Sequence[int], sizes: Value, policy: str) -> list[_Stretch]:
    choose = meaning(
        "keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}
    )
    if choose is None:
        pairs = zip(axes, known.sizes(sizes, "sizes"), strict=True)
        return [_Stretch(axis, x.shape[axis], n, n, x.shape[axis]) for axis, n in pairs]
    olds = [known.fixed(x.shape[axis], "the aspect ratio") for axis in axes]
    scale = choose(map(Fraction, known.integers(sizes, "sizes"), olds))
    return [
        _Stretch(axis, old, int(scale * old + Fraction(1, 2)), *scale.as_integer_ratio())
        for axis, old in zip(axes, olds, strict=True)
    ]


def _linear(distance: Value) -> Value:
    return elementwise("max", 1 - distance, 0)


def _cubic(a: float, distance: Value) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return build.select(distance <= 1, near, build.select(distance < 2, far, 0))


def _filter(mode: str, cubic_coeff_a: float) -> tuple[Callable[[Value], Value], int] | None:
    """The weight at a distance, and how far that reaches. The nearest cell needs none."""
    if one_of("mode", mode, "nearest", "linear", "cubic") == "cubic":
        return functools.partial(_cubic, cubic_coeff_a), 2
    return (_linear, 1) if mode == "linear" else None


def _taps(
    position: Value, weigh: Callable[[Value], Value], radius: int, scale: float = 1
) -> list[tuple[Value, Value]]:
    """The cells around each position, and their weights. A scale below 1 widens the filter."""
    floor, reach = elementwise("floor", position), math.ceil(radius / scale)
    return [
        (floor + offset, weigh(abs(position - floor - offset) * scale))
        for offset in range(1 - reach, 1 + reach)
    ]


def _total(terms: Sequence[Value]) -> Value:
    return functools.reduce(Value.__add__, terms)


def _at(x: Value, axis: int, cells: Value) -> Value:
    places = known.folded(clip(cells.astype(INT64), 0, x.shape[axis] - 1))
    return build.take(x, places, axis, checked=False)


@operator("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float,
    exclude_outside: bool,
    extrapolation_value: float,
    antialias: bool = False,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    transform = one_of(
        "coordinate_transformation_mode", coordinate_transformation_mode, *_TRANSFORMS
    )
    blend = _filter(mode, cubic_coeff_a)
    rounded = meaning("nearest_mode", nearest_mode, _ROUNDINGS)
    chosen = axes_of(x, axes)
    match [None if y is None or y.size == 0 else y for y in (scales, sizes)]:
        case [Value() as given, None]:
            stretches = _by_scales(x, chosen, checks.shaped(given, [len(chosen)], "scales"))
        case [None, Value() as given]:
            given = checks.shaped(given, [len(chosen)], "sizes")
            stretches = _by_sizes(x, chosen, given, keep_aspect_ratio_policy)
        case _:
            raise ArgumentError("it needs either scales or sizes")
    if crops := transform == "tf_crop_and_resize":
        if roi is None or scales is given:
            raise ArgumentError("tf_crop_and_resize is supported with roi and sizes")
        edges = known.numbers(checks.shaped(roi, [2 * len(chosen)], "roi"), "roi")
        stretches = [
            attrs.evolve(s, region=edges[n :: len(chosen)]) for n, s in enumerate(stretches)
        ]
    if blend is not None:
        one_of(f"the dtype for {mode} resizing", x.dtype, *dtypes.FLOATS)
    if not crops and all(each.count == each.size for each in stretches):
        return x  # Whatever the scale, as in ONNX Runtime and PyTorch.
    repeats = blend is None and (
        (transform, nearest_mode) == ("asymmetric", "floor")
        or (transform in _CENTRED and nearest_mode.startswith("round"))
    )
    y, outside = x if blend is None else widened(x), constant(False, dtypes.BOOL)
    for each in stretches:
        if each.above == each.below and tuple(each.region) == (0, 1):
            continue
        guards.require(1, "<=", each.size, f"cannot resize the empty axis {each.axis}")
        position = each.positions(transform)
        if crops:
            beyond = known.folded((position < 0) | (position > each.size - 1))
            outside = outside | along(beyond, each.axis, x.ndim)
        if repeats and (times := algebra.exact_quotient(each.above, each.below)) is not None:
            y = repeat_each(y, each.axis, times)
        elif blend is None:
            y = _at(y, each.axis, rounded(position))
        else:
            scale = constant(each.above, FLOAT64) / each.below
            shrink = min(known.number(scale, "the scale for antialias"), 1) if antialias else 1
            y = _blended(y, each.axis, _taps(position, *blend, shrink), exclude_outside)
    return (build.select(outside, extrapolation_value, y) if crops else y).astype(x.dtype)


def _blended(x: Value, axis: int, taps: list[tuple[Value, Value]], exclude_outside: bool) -> Value:
    if exclude_outside:
        taps = [(at, build.select((at >= 0) & (at < x.shape[axis]), w, 0)) for at, w in taps]
    total = _total([weight for _, weight in taps])
    weights = [known.folded((weight / total).astype(x.dtype)) for _, weight in taps]
    pairs = zip(taps, weights, strict=True)
    return _total([_at(x, axis, cells) * along(w, axis, x.ndim) for (cells, _), w in pairs])


def _reflected(position: Value, size: Size, align_corners: bool) -> Value:
    first, span = (0.0, size - 1) if align_corners else (-0.5, size)
    period = elementwise("max", constant(2 * span, position.dtype), 1)
    return span - abs(elementwise("rem", abs(position - first), period) - span) + first


@operator("GridSample")
def grid_sample(
    x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: bool
) -> Value:
    """Unlike Burn's, it has any rank and a cubic mode, and rounds halves to even."""
    blend = _filter(mode.removeprefix("bi"), -0.75)
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    if blend is not None:
        one_of(f"the dtype for {mode} sampling", x.dtype, *dtypes.FLOATS)
    checks.rank(grid, x.ndim, "the grid")
    (batch, channels, *space), places = x.shape, grid.shape[1:-1]
    grid = widened(checks.shaped(grid, (batch, *places, len(space)), "the grid"))
    points, planes = algebra.product(places), widened(x)
    planes = planes.reshape((batch, channels, algebra.product(space)))

    def taps(axis: int, size: Size) -> list[tuple[Value, Value]]:
        unit = build.narrow(grid, x.ndim - 1, len(space) - 1 - axis, 1).reshape((batch, 1, points))
        position = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        one = constant(1, position.dtype)
        found = _taps(position, *blend) if blend else [(elementwise("round", position), one)]
        if padding_mode == "reflection":
            found = [(_reflected(cell, size, align_corners), w) for cell, w in found]
        if padding_mode != "zeros":
            found = [(clip(cell, 0, size - 1), w) for cell, w in found]
        # Saturating in 32 bits leaves room for the arithmetic on far positions.
        return [(cell.astype(dtypes.INT32).astype(INT64), w) for cell, w in found]

    terms = []
    for corner in itertools.product(*itertools.starmap(taps, enumerate(space))):
        place, inside = constant(0, INT64), constant(True, dtypes.BOOL)
        for (cell, _), size in zip(corner, space, strict=True):
            place, inside = place * size + cell, inside & (cell >= 0) & (cell < size)
        place = build.select(inside, place, -1).broadcast_to((batch, channels, points))
        read = build.gather(planes, place, 2, checked=False)
        weight = functools.reduce(Value.__mul__, [w for _, w in corner])
        terms.append(read * weight.astype(read.dtype) if blend else read)
    return _total(terms).reshape((batch, channels, *places)).astype(x.dtype)
