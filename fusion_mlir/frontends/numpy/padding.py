"""`np.pad`."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusion_mlir.errors import ArgumentError, ShapeError
from fusion_mlir.frontends.numpy import arguments, casts, shapes
from fusion_mlir.frontends.numpy.arguments import array
from fusion_mlir.frontends.numpy.indexing import section
from fusion_mlir.frontends.numpy.table import FUNCTIONS, Aliasing, implements, refusal
from fusion_mlir.ir import bounds, build, dtypes, guards, sizes
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops.arithmetic import remainder
from fusion_mlir.ops.common import along, clip

_COPYING = ("edge", "wrap", "reflect", "symmetric")
_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
# The keyword that each mode takes, if any, and its default.
_OPTIONS: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(("edge", "wrap", "empty"), ("", 0)),
    **dict.fromkeys(("reflect", "symmetric"), ("reflect_type", "even")),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
}


def _pairs(given: Any, ndim: int) -> list[list[Any]]:
    """A pair for each axis, from anything that broadcasts to shape `(ndim, 2)`."""
    items = arguments.listed(given)
    nested = any(map(arguments.is_sequence, items))
    rows = [arguments.listed(item) for item in items] if nested else [items]
    if len(rows) not in (1, ndim) or any(len(row) not in (1, 2) for row in rows):
        raise ShapeError(f"{given} does not give a pair for each of {ndim} axes")
    return [[rows[axis % len(rows)][0], rows[axis % len(rows)][-1]] for axis in range(ndim)]


@implements("pad", aliasing=Aliasing.ARRAY)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Value:
    x = arguments.array(array)
    if callable(mode):
        raise refusal("np.pad with a function")
    if mode not in _OPTIONS:
        raise ArgumentError(f"mode {mode!r} is not a mode of np.pad")
    name, default = _OPTIONS[mode]
    option = options.pop(name, default)
    if options:
        raise ArgumentError(f"the mode {mode!r} does not take {', '.join(options)}")
    if isinstance(pad_width, dict):
        by_axis = {arguments.axis(axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [arguments.listed(by_axis.get(axis, 0)) for axis in range(x.ndim)]
    widths = [arguments.shape(pair) for pair in _pairs(pad_width, x.ndim)]
    if mode in ("constant", "empty"):
        return _pad_constant(x, widths, option)
    for axis, ((low, high), ends) in enumerate(zip(widths, _pairs(option, x.ndim), strict=True)):
        if low == high == 0:
            continue
        guards.require(1, "<=", x.shape[axis], f"cannot extend the empty axis {axis} by {mode!r}")
        if mode in ("reflect", "symmetric") and option == "odd":
            x = _pad_odd(x, axis, low, high, int(mode == "reflect"))
        elif mode in _COPYING:
            x = _pad_by_copying(x, axis, low, high, mode)
        elif mode in _STATISTICS:
            before, after = (
                _statistic(x, axis, mode, count, at_end=bool(side))
                for side, count in enumerate(ends)
            )
            x = _concat_margins(_repeated(before, axis, low), x, _repeated(after, axis, high), axis)
        else:
            after = shapes.flip(_ramp(x, axis, x.shape[axis] - 1, ends[1], high), axis)
            x = _concat_margins(_ramp(x, axis, 0, ends[0], low), x, after, axis)
    return x


def _pad_constant(x: Value, widths: list[tuple[Size, ...]], fills: Any) -> Value:
    if not arguments.is_sequence(fills):
        low, high = ([pair[side] for pair in widths] for side in (0, 1))
        return build.pad(x, low, high, casts.astype(array(fills), x.dtype))
    none: tuple[Size, ...] = (0,) * x.ndim
    for axis, pair in enumerate(_pairs(fills, x.ndim)):
        before, after = (casts.astype(array(fill), x.dtype) for fill in pair)
        x = build.pad(x, replace(none, axis, widths[axis][0]), none, before)
        x = build.pad(x, none, replace(none, axis, widths[axis][1]), after)
    return x


def _concat_margins(before: Value, x: Value, after: Value, axis: int) -> Value:
    return build.concat([part for part in (before, x, after) if part.shape[axis] != 0], axis)


def _repeated(slab: Value, axis: int, count: Size) -> Value:
    return slab.broadcast_to(replace(slab.shape, axis, count))


def _rounded(values: Value, like: Value, rounding: str) -> Value:
    needed = like.dtype in dtypes.INTEGERS and values.dtype in dtypes.FLOATS
    return casts.astype(elementwise(rounding, values) if needed else values, like.dtype)


def _statistic(x: Value, axis: int, mode: str, count: Any, *, at_end: bool) -> Value:
    """Of the `count` elements at one end of the axis, or of all."""
    if count is not None:
        [count] = arguments.shape(count)
        x = section(shapes.flip(x, axis) if at_end else x, axis, None, count)
    return _rounded(FUNCTIONS[_STATISTICS[mode]].record(x, axis, keepdims=True), x, "round")


def _pad_odd(x: Value, axis: int, low: Size, high: Size, skip: int) -> Value:
    """Reflects through each end. Two reflections shift the array by twice its rise."""
    length = x.shape[axis]
    period = array(sizes.maximum(2 * (length - skip), 1))
    positions = build.iota(low + length + high) - low
    places = remainder(positions, period)
    is_mirrored, periods = places >= length, (positions - places) / period
    places = build.select(is_mirrored, period + (skip - 1) - places, places)
    copies = build.take(x, places, axis, checked=False)
    first, last = (
        build.take(x, array(n).reshape((1,)), axis, checked=False) for n in (0, length - 1)
    )
    is_mirrored, is_before, periods = (
        along(each, axis, x.ndim)
        for each in (
            is_mirrored,
            positions < 0,
            periods + (is_mirrored & (positions < 0)).astype(dtypes.INT64),
        )
    )
    copies = build.select(is_mirrored, build.select(is_before, first, last) * 2 - copies, copies)
    shifted = copies + (last - first) * 2 * periods.astype(x.dtype)
    return build.select(periods.equals(0), copies, shifted)


def _ramp(x: Value, axis: int, edge: Size, end: Any, count: Size) -> Value:
    inner, outer, _ = arguments.promoted(build.narrow(x, axis, edge, 1), array(end), 0.0)
    steps = along(build.iota(count, inner.dtype), axis, x.ndim)
    return _rounded(steps * ((inner - outer) / count) + outer, x, "floor")


def _pad_by_copying(x: Value, axis: int, low: Size, high: Size, mode: str) -> Value:
    length = x.shape[axis]
    if mode == "edge" and bounds.from_data(length):
        places = clip(build.iota(low + length + high) - low, 0, length - 1)
        return build.take(x, places, axis, checked=False)
    if mode == "edge" or length == 1:
        first, last = (build.narrow(x, axis, place, 1) for place in (0, length - 1))
        return _concat_margins(_repeated(first, axis, low), x, _repeated(last, axis, high), axis)
    skip = int(mode == "reflect")
    if not bounds.from_data(length) and all(
        guards.decide(width + skip, "<=", length) for width in (low, high)
    ):
        if mode == "wrap":
            before, after = build.narrow(x, axis, length - low, low), build.narrow(x, axis, 0, high)
        else:
            before = build.narrow(x, axis, low - 1 + skip, low, -1)
            after = build.narrow(x, axis, length - 1 - skip, high, -1)
        return _concat_margins(before, x, after, axis)
    # Margins that may be wider than the array repeat it with a period.
    period = length if mode == "wrap" else 2 * (length - skip)
    places = remainder(build.iota(low + length + high) - low, array(period))
    places = build.select(places < length, places, (period - 1 + skip) - places)
    return build.take(x, places, axis, checked=False)
