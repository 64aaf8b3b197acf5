"""`Resize`, and its older form `Upsample`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import attrs
import numpy as np

from fusion_mlir.errors import ArgumentError
from fusion_mlir.frontends.numpy import arguments, extents
from fusion_mlir.frontends.onnx import known, symbolic
from fusion_mlir.frontends.onnx.shapes import axes_of
from fusion_mlir.frontends.onnx.table import choose, one_of, operator
from fusion_mlir.ir import bounds, build, data_sizes, dtypes, guards
from fusion_mlir.ir.dtypes import FLOAT64, INT64, DType
from fusion_mlir.ir.sizes import Size, ceildiv, exact_quotient, maximum
from fusion_mlir.ir.values import Value, constant, elementwise
from fusion_mlir.ops import checks, filters
from fusion_mlir.ops.common import along, clip, repeat_each, widened
from fusion_mlir.ops.filters import Filter

_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: elementwise("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: elementwise("floor", x + 0.5),
    "floor": lambda x: elementwise("floor", x),
    "ceil": lambda x: elementwise("ceil", x),
}
_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_TRANSFORMS = (
    *_CENTRED,
    "asymmetric",
    "align_corners",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
)


@attrs.frozen
class _ResizedAxis:
    """One axis, whose `size` elements become `count`, at the scale `numerator / denominator`."""

    axis: int
    size: Size
    count: Size
    numerator: Size | Value
    denominator: Size
    region: Sequence[float] = (0.0, 1.0)
    precision: DType = FLOAT64

    @property
    def has_symbolic_scale(self) -> bool:
        """Whether the scale follows from the shapes of a call, and no sooner."""
        if isinstance(self.numerator, Value) or bounds.from_data(self.numerator, self.denominator):
            return False
        return not (isinstance(self.numerator, int) and isinstance(self.denominator, int))

    def _unscaled(self, positions: Value) -> Value:
        """Divides by the scale in its own dtype: in float64, 1 over a float32 0.2 is below 5."""
        return (
            (positions * self.denominator / self.numerator).astype(self.precision).astype(FLOAT64)
        )

    def positions(self, transform: str) -> Value:
        """Where each element of the result lies in the input. Dividing last keeps ties exact."""
        indices, last = build.iota(self.count, FLOAT64), self.size - 1
        intervals = symbolic.larger(self.count - 1, 1)
        has_several = constant(self.count, INT64) > 1
        if transform == "asymmetric":
            return self._unscaled(indices)
        if transform == "tf_half_pixel_for_nn":
            return self._unscaled(indices + 0.5)
        if transform == "align_corners":
            return indices * last / intervals
        if transform == "tf_crop_and_resize":
            start, end = self.region
            offsets = build.select(
                has_several, indices * (end - start) / intervals, (end - start) / 2
            )
            return (offsets + start) * last
        centres = self._unscaled(indices + 0.5) - 0.5
        if transform == "half_pixel_symmetric":
            covered = constant(self.count, FLOAT64) * self.denominator / self.numerator
            return centres + (self.size - covered) / 2
        return (
            build.select(has_several, centres, 0) if transform == "pytorch_half_pixel" else centres
        )


def _by_scale(x: Value, axis: int, given: Value) -> _ResizedAxis:
    size, dtype = x.shape[axis], given.dtype
    if (array := known.constant_value(given)) is None or array.dtype == object:
        given = build.check(given, given > 0, "ValueError", "a scale must be positive")
        length = extents.as_size((constant(size, dtype) * given).astype(INT64))
        return _ResizedAxis(axis, size, length, given.astype(FLOAT64), 1, precision=dtype)
    if not 0 < (scale := array.item()) < math.inf:
        raise ArgumentError(f"a scale must be positive, not {scale}")
    # The product is rounded as a float32, which makes 10 times 0.7 come to 7.
    product = constant(size, dtype) * scale
    count = known.size_or_value(product.astype(INT64), "the size at this scale")
    if isinstance(count, Value):
        steps = 64 << max(-math.floor(math.log2(scale)), 0)  # The bound is within 3%.
        count = data_sizes.bind(count, size * math.ceil(scale * steps + 1) // steps)
    numerator, denominator = scale.as_integer_ratio()
    return _ResizedAxis(axis, size, count, numerator, denominator, precision=dtype)


def _by_sizes(x: Value, axes: Sequence[int], sizes: Value, policy: str) -> list[_ResizedAxis]:
    pick_scale = choose(
        "keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max}
    )
    if pick_scale is None:
        pairs = zip(axes, known.lengths(sizes, "sizes"), strict=True)
        return [_ResizedAxis(axis, x.shape[axis], n, n, x.shape[axis]) for axis, n in pairs]
    old_sizes = [known.static_size(x.shape[axis], "the aspect ratio") for axis in axes]
    scale = pick_scale(map(Fraction, known.integers(sizes, "sizes"), old_sizes))
    return [
        _ResizedAxis(axis, old, int(scale * old + Fraction(1, 2)), *scale.as_integer_ratio())
        for axis, old in zip(axes, old_sizes, strict=True)
    ]


def filter_for(mode: str, cubic: Filter = filters.cubic) -> Filter | None:
    """The filter of an interpolation mode; None for the nearest element."""
    return choose("mode", mode, {"nearest": None, "linear": filters.linear, "cubic": cubic})


def _for_interpolation(x: Value) -> Value:
    one_of("the dtype for interpolation", x.dtype, *dtypes.NUMBERS)
    if x.dtype in dtypes.FLOATS:
        return widened(x)
    return x.astype(dtypes.FLOAT32 if x.dtype.itemsize == 1 else FLOAT64)


def _as_integers(y: Value, *, truncated: bool) -> Value:
    """A sum of weights just below 1 must not turn a flat area of 255 into 254."""
    if not truncated:
        return elementwise("round", y)
    return y * (1 + 4 * float(np.finfo(y.dtype).eps))


@operator("Upsample")
def upsample(x: Value, scales: Value | Sequence[float], *, mode: str) -> Value:
    given = scales if isinstance(scales, Value) else build.weight(np.array(scales, np.float32))
    return _asymmetric(x, given, mode, "floor")


@operator("Resize")
def early_resize(x: Value, scales: Value, *, mode: str) -> Value:
    """Opset 10 does not say which element is nearest. ONNX Runtime rounds up where it shrinks."""
    if mode != "nearest":
        return upsample(x, scales, mode=mode)
    larger = _asymmetric(x, elementwise("max", scales, 1), mode, "floor")
    return _asymmetric(larger, elementwise("min", scales, 1), mode, "ceil")


def _asymmetric(x: Value, scales: Value, mode: str, rounding: str) -> Value:
    return resize(
        x,
        scales=scales,
        mode=choose("mode", mode, {"nearest": "nearest", "linear": "linear", "bilinear": "linear"}),
        coordinate_transformation_mode="asymmetric",
        nearest_mode=rounding,
        cubic_coeff_a=0.0,
        exclude_outside=False,
        extrapolation_value=0.0,
    )


@operator("Resize", since=11)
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
    filter_ = filter_for(mode, functools.partial(filters.cubic, a=cubic_coeff_a))
    round_ = choose("nearest_mode", nearest_mode, _ROUNDINGS)
    chosen = axes_of(x, axes)
    match [None if y is None or y.size == 0 else y for y in (scales, sizes)]:
        case [Value() as given, None]:
            factors = checks.shaped(given, [len(chosen)], "scales")
            resized = [
                _by_scale(x, axis, known.folded(known.component(factors, n)).reshape(()))
                for n, axis in enumerate(chosen)
            ]
        case [None, Value() as given]:
            given = checks.shaped(given, [len(chosen)], "sizes")
            resized = _by_sizes(x, chosen, given, keep_aspect_ratio_policy)
        case _:
            raise ArgumentError("it needs either scales or sizes")
    if crops := transform == "tf_crop_and_resize":
        if roi is None or scales is given:
            raise ArgumentError("tf_crop_and_resize is supported with roi and sizes")
        edges = known.numbers(checks.shaped(roi, [2 * len(chosen)], "roi"), "roi")
        resized = [attrs.evolve(s, region=edges[n :: len(chosen)]) for n, s in enumerate(resized)]
    if not crops and all(each.count == each.size for each in resized):
        return x  # Whatever the scale, as in ONNX Runtime and PyTorch.
    is_repetition = filter_ is None and (
        (transform, nearest_mode) == ("asymmetric", "floor")
        or (transform in _CENTRED and nearest_mode.startswith("round"))
    )
    y, outside = x if filter_ is None else _for_interpolation(x), constant(False, dtypes.BOOL)
    for each in resized:
        if each.numerator == each.denominator and tuple(each.region) == (0, 1):
            continue
        guards.require(1, "<=", each.size, f"cannot resize the empty axis {each.axis}")
        position = each.positions(transform)
        if not crops and bounds.from_data(*(other.count for other in resized)):
            is_same = (constant(other.count, INT64).equals(other.size) for other in resized)
            indices = build.iota(each.count, FLOAT64)
            position = build.select(functools.reduce(Value.__and__, is_same), indices, position)
        if crops:
            beyond = known.folded((position < 0) | (position > each.size - 1))
            outside = outside | along(beyond, each.axis, x.ndim)
        if (
            is_repetition
            and not isinstance(each.numerator, Value)
            and (times := exact_quotient(each.numerator, each.denominator)) is not None
        ):
            y = repeat_each(y, each.axis, times)
        elif filter_ is None:
            nearest = known.folded(clip(round_(position).astype(INT64), 0, each.size - 1))
            y = build.take(y, nearest, each.axis, checked=False)
        elif antialias and each.has_symbolic_scale:
            y = _antialiased(y, each, position, filter_, exclude_outside)
        else:
            scale = arguments.array(each.numerator, FLOAT64) / each.denominator
            shrink = min(known.number(scale, "the scale for antialias"), 1) if antialias else 1
            scaled_filter = (
                functools.partial(filters.antialiased, filter_, shrink) if shrink < 1 else filter_
            )
            y = _interpolated(y, each.axis, position, scaled_filter, exclude_outside)
    if x.dtype not in dtypes.FLOATS and filter_ is not None:
        y = _as_integers(y, truncated=mode == "linear" and not antialias)
    return (build.select(outside, extrapolation_value, y) if crops else y).astype(x.dtype)


def _interpolated(
    x: Value, axis: int, position: Value, filter_: Filter, exclude_outside: bool
) -> Value:
    """With static sizes the taps become constants, and no float64 is left for the device."""
    floor = elementwise("floor", position)
    taps = filters.taps(floor.astype(INT64), position - floor, filter_)
    taps = filters.bounded(taps, x.shape[axis], exclude_outside=exclude_outside)
    folded = [(known.folded(i), known.folded(weight.astype(x.dtype))) for i, weight in taps]
    return filters.resample(x, axis, folded)


def _antialiased(
    x: Value, each: _ResizedAxis, position: Value, filter_: Filter, exclude_outside: bool
) -> Value:
    """The number of taps depends on the sizes, so they lie along an axis of their own."""
    longer, last = maximum(each.size, each.count), each.size - 1
    reach = ceildiv(len(filter_(position)) // 2 * longer, each.count)
    centres = position.reshape((each.count, 1))
    indices = elementwise("floor", centres).astype(INT64) + (build.iota(2 * reach) + (1 - reach))
    weights = filters.weight_at(
        filter_, abs(indices.astype(FLOAT64) - centres) * each.count / longer
    )
    if exclude_outside:
        weights = build.select((indices >= 0) & (indices <= last), weights, 0)
    weights = (weights / build.reduce(weights, [1], "sum")).astype(x.dtype)
    read = build.take(x, clip(indices, 0, last), each.axis, checked=False)
    terms = read * weights.reshape((*weights.shape, *[1] * (x.ndim - 1 - each.axis)))
    return build.reduce(terms, [each.axis + 1], "sum", keepdims=False)
