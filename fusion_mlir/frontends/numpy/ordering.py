"""Sorting, searching and order statistics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from fusion_mlir.autodiff.composites import partials_of
from fusion_mlir.errors import ArgumentError, DTypeError, ShapeError
from fusion_mlir.frontends.numpy import arguments, arithmetic, lookups, shapes, statistics
from fusion_mlir.frontends.numpy.arguments import array, flattened
from fusion_mlir.frontends.numpy.arithmetic import isnan
from fusion_mlir.frontends.numpy.indexing import index, section
from fusion_mlir.frontends.numpy.reductions import reduce, reduced_axes
from fusion_mlir.frontends.numpy.table import Order, implements, refusal
from fusion_mlir.frontends.numpy.validation import require
from fusion_mlir.ir import bounds, build, dtypes, guards, sizes
from fusion_mlir.ir.build import select
from fusion_mlir.ir.dtypes import FLOAT64, FLOATS, INT64, DType
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.values import Value, elementwise, from_parts
from fusion_mlir.ops.arithmetic import remainder
from fusion_mlir.ops.common import clip

# Up to this table size, a linear search is cheaper than a binary one.
_MAX_LINEAR_SEARCH = 16


def _check_options(function: Callable[..., Any], *operands: Any, **options: Any) -> None:
    """Has NumPy check options that choose an algorithm, and so make no difference here."""
    arguments.checked(function, *operands, **{k: v for k, v in options.items() if v is not None})


@implements("sort")
def sort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Value:
    _check_options(np.sort, [0], kind=kind, order=order, stable=stable)
    x, position = arguments.array_and_axis(a, axis)
    return build.sort(x, position if axis is None else arguments.axis(axis, array(a).ndim))[0]


@implements("argsort", order=Order.ROWS)
def argsort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Value:
    _check_options(np.argsort, [0], kind=kind, order=order, stable=stable)
    return build.sort(*arguments.array_and_axis(a, axis))[1]


def _register_partition(name: str, part: int) -> None:
    @implements(name)
    def partition(a: Any, kth: Any, axis: Any = -1, kind: Any = None, order: Any = None) -> Value:
        _check_options(np.partition, [0], 0, kind=kind, order=order)
        x, axis = arguments.array_and_axis(a, axis)
        length, places = x.shape[axis], [*map(arguments.size, arguments.listed(kth))]
        for place in places:
            guards.require(-length, "<=", place, f"kth {place} is out of bounds")
            guards.require(place + 1, "<=", length, f"kth {place} is out of bounds")
        if not places or not bounds.are_given(length, *places):
            return build.sort(x, axis)[part]
        ranks = [k + length * (k < 0) if isinstance(k, int) else k % length for k in places]
        first, last = (functools.reduce(pick, ranks) for pick in (sizes.minimum, sizes.maximum))
        return build.partition(x, axis, first, last + 1 - first)[part]


_register_partition("partition", 0)
_register_partition("argpartition", 1)


@implements("lexsort", order=Order.ROWS)
def lexsort(keys: Any, axis: Any = -1) -> Value:
    first, *others = map(array, keys)
    axis = arguments.axis(axis, first.ndim)
    order = build.sort(first, axis)[1]
    for key in others:
        arranged = build.gather(build.conform(key, first.shape), order, axis, checked=False)
        order = build.gather(order, build.sort(arranged, axis)[1], axis, checked=False)
    return order


def _precedes(x: Value, y: Value) -> Value:
    """`x < y` in the order of a sort, where NaN is last."""
    if x.is_complex:
        first, second = (
            2 * isnan(z.real).astype(INT64) + isnan(z.imag).astype(INT64) for z in (x, y)
        )
        by_parts = _precedes(x.real, y.real) | (~_precedes(y.real, x.real) & (x.imag < y.imag))
        return select(first.equals(second), by_parts, first < second)
    return (x < y) | (isnan(y) & ~isnan(x)) if x.dtype in FLOATS else x < y


def _search_steps(length: Size) -> int:
    """The steps of a binary search. Rounded up for a symbolic length, so the guard is loose."""
    if isinstance(length, int):
        return length.bit_length()
    return next((bits for bits in (8, 16, 24) if guards.decide(length + 1, "<=", 1 << bits)), 40)


def insertion_index(table: Value, x: Value, *, right: bool) -> Value:
    """How many elements of the sorted vector `table` come before each of `x`."""

    def before(entry: Value) -> Value:
        return ~_precedes(x, entry) if right else _precedes(entry, x)

    count = build.full(x.shape, 0, INT64)
    if isinstance(table.size, int) and table.size <= _MAX_LINEAR_SEARCH:
        for place in range(table.size):
            count = count + before(index(table, place)).astype(INT64)
        return count
    for bit in reversed(range(_search_steps(table.size))):
        last = count + ((1 << bit) - 1)
        entry = build.take(table, last, 0, checked=False)
        count = select((last < table.size) & before(entry), last + 1, count)
    return count


def vector(x: Any, name: str) -> Value:
    value = array(x)
    if value.ndim != 1:
        raise ShapeError(f"{name} must be one-dimensional, not of shape {value.shape}")
    return value


@implements("searchsorted", order=Order.ROWS)
def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Value:
    if side not in ("left", "right"):
        raise ArgumentError(f"side must be 'left' or 'right', not {side!r}")
    table, x = arguments.promoted(vector(a, "the sorted array"), array(v))
    if sorter is not None:
        order = build.conform(lookups.integers(sorter), table.shape)
        order = require((order >= 0) & (order < table.size), order, "sorter index out of range")
        table = build.take(table, order, 0, checked=False)
    return insertion_index(table, x, right=side == "right")


def neighbours(edges: Value) -> tuple[Value, Value]:
    """The left and the right end of each interval."""
    return section(edges, 0, None, -1), section(edges, 0, 1, None)


@implements("digitize", order=Order.ROWS)
def digitize(x: Any, bins: Any, right: Any = False) -> Value:
    edges, value = arguments.promoted(vector(bins, "bins"), array(x))
    if edges.size == 0:
        return build.full(value.shape, 0, INT64)
    first, last = (build.take(edges, array(n), 0, checked=False) for n in (0, edges.size - 1))
    falling, (left_ends, right_ends) = last < first, neighbours(edges)
    out_of_order = select(falling, left_ends < right_ends, right_ends < left_ends)
    edges = require(~out_of_order, edges, "bins must be monotonically increasing or decreasing")
    count = insertion_index(select(falling, shapes.flip(edges), edges), value, right=not right)
    return select(falling, edges.size - count, count)


@implements("isin", order=Order.ROWS)
def isin(
    element: Any,
    test_elements: Any,
    assume_unique: Any = False,
    invert: Any = False,
    *,
    kind: Any = None,
) -> Value:
    x, table = array(element), flattened(array(test_elements))
    if kind is not None:
        _check_options(np.isin, np.zeros(1, x.dtype), np.zeros(1, table.dtype), kind=kind)
    x, table = arguments.promoted(x, table)
    if isinstance(table.size, int) and table.size <= _MAX_LINEAR_SEARCH:
        found = reduce(np.logical_or, shapes.expand_dims(x, -1).equals(table), -1)
    else:
        table = build.sort(table, 0)[0]
        place = insertion_index(table, x, right=False)
        found = (place < table.size) & build.take(table, place, 0, checked=False).equals(x)
    return ~found if invert else found


@implements("interp", order=Order.ROWS)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Value:
    if array(fp).is_complex:

        def part(name: str) -> Value:
            heights, *ends = (
                y if y is None else getattr(array(y), name) for y in (fp, left, right)
            )
            return interp(x, xp, heights, ends[0], ends[1], period)

        return from_parts(part("real"), part("imag"))
    point, knots = array(x, FLOAT64), vector(xp, "xp").astype(FLOAT64)
    heights = build.conform(vector(fp, "fp").astype(FLOAT64), knots.shape)
    guards.require(1, "<=", knots.size, "the array of sample points is empty")
    if period is not None:
        span, left, right = abs(array(period, FLOAT64)), None, None
        span = require(span.differs(0), span, "period must be a non-zero value")
        point = remainder(point, span)
        knots, order = build.sort(remainder(knots, span), 0)
        heights = build.take(heights, order, 0, checked=False)
        first, last = slice(1), slice(-1, None)
        knots = build.concat([index(knots, last) - span, knots, index(knots, first) + span], 0)
        heights = build.concat([index(heights, last), heights, index(heights, first)], 0)
    place = insertion_index(knots, point, right=True)
    # The last knot belongs to the last segment, which gives it a slope.
    end = arithmetic.minimum(place, knots.size - 1)
    segment = arithmetic.maximum(end - 1, 0), end
    ends = (build.take(table, at, 0, checked=False) for table in (knots, heights) for at in segment)
    result = _on_segment(point, *ends)
    below = index(heights, 0) if left is None else array(left, FLOAT64)
    above = index(heights, -1) if right is None else array(right, FLOAT64)
    result = select(point > index(knots, -1), above, select(place.equals(0), below, result))
    return result if knots.size == 1 else select(isnan(point), point, result)


def _on_segment(x: Value, x0: Value, x1: Value, y0: Value, y1: Value) -> Value:
    slope = (y1 - y0) / (x1 - x0)
    # With an infinite height, NumPy tries from the other end, and then a constant.
    result = slope * (x - x0) + y0
    result = select(isnan(result), slope * (x - x1) + y1, result)
    result = select(x.equals(x0) | (isnan(result) & y0.equals(y1)), y0, result)
    return select(x.equals(x1), y1, result)


@partials_of(_on_segment)
def _on_segment_partials(
    result: Value, x: Value, x0: Value, x1: Value, y0: Value, y1: Value
) -> list[Value]:
    width = x1 - x0
    slope = select(width.equals(0), 0, (y1 - y0) / width)
    weight = select(width.equals(0), 1, (x - x0) / width)
    return [slope, slope * (weight - 1), -slope * weight, 1 - weight, weight]


class _OrderStatistics:
    """The elements of an array by rank, in rows that hold all of `axis`."""

    def __init__(self, a: Any, axis: Any, keepdims: Any, *, skip_nan: bool) -> None:
        x = array(a)
        axes = reduced_axes(tuple(axis) if isinstance(axis, list) else axis, x)
        kept = tuple(size for each, size in enumerate(x.shape) if each not in axes)
        ones = tuple(1 if each in axes else size for each, size in enumerate(x.shape))
        self.shape: Shape = ones if arguments.given(keepdims) and keepdims else kept
        self._rows = arguments.as_rows(x, axes)
        self.length = self._rows.shape[-1]
        self._sorted = build.sort(self._rows, len(kept))[0]
        self._first: Size = 0
        self._skips_nan = skip_nan and x.dtype in dtypes.INEXACT
        self.count = array(self.length)
        if self._skips_nan:
            self.count = reduce(np.add, ~isnan(self._rows), -1, keepdims=True)

    def expect(self, first: Size, count: Size) -> None:
        """Promises that no other ranks are read if all elements count, so only these are sorted."""
        if not self._skips_nan and bounds.are_given(self.length):
            self._sorted = build.narrow(self._sorted, self._rows.ndim - 1, first, count)
            self._first = first

    def at(self, ranks: Value) -> Value:
        rows, places = self._sorted, ranks - array(self._first)
        spread = places.broadcast_to((*rows.shape[:-1], shapes.at_least(places, 1).shape[-1]))
        return build.gather(rows, spread, rows.ndim - 1, checked=False)

    def nan_if_undefined(self, result: Value) -> Value:
        """NaN for rows that are empty or hold a counted NaN."""
        if result.dtype not in dtypes.INEXACT:
            return result
        is_undefined = self.count.equals(0)
        if not self._skips_nan and self._rows.dtype in dtypes.INEXACT:
            is_undefined |= reduce(np.logical_or, isnan(self._rows), -1, keepdims=True)
        if not result.is_complex:
            return select(is_undefined, math.nan, result)
        # NumPy gives the last element, which may have one part that is a number.
        axis = self._rows.ndim - 1
        last = build.take(
            build.sort(self._rows, axis)[0], array(self.length - 1), axis, checked=False
        )
        nan = select(isnan(last), last, complex("nan+nanj"))
        return select(is_undefined, shapes.expand_dims(nan, -1), result)


def _register_median(name: str, *, skip_nan: bool) -> None:
    @implements(name)
    def median(
        a: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: Any = False,
        keepdims: Any = False,
    ) -> Value:
        rows = _OrderStatistics(a, axis, keepdims, skip_nan=skip_nan)
        first = sizes.maximum(rows.length - 1, 0) // 2
        rows.expect(first, sizes.minimum(rows.length - first, 2))
        low, high = rows.at((rows.count - 1) >> 1), rows.at(rows.count >> 1)
        middle = statistics.mean(build.concat([low, high], low.ndim - 1), -1, keepdims=True)
        middle = select((rows.count & 1).equals(1), low.astype(middle.dtype), middle)
        return rows.nan_if_undefined(middle).reshape(rows.shape)


_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}
_AROUND_LINEAR = ("linear", "midpoint", *_ROUNDINGS)
# Hyndman and Fan's estimators put the k-th of n samples at `(k - alpha) / (n + 1 - alpha - beta)`.
_PLOTTING_POSITIONS = {
    "inverted_cdf": (0, 1),
    "averaged_inverted_cdf": (0, 1),
    "closest_observation": (0, 1),
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}


def _register_quantile(name: str, whole: int, *, skip_nan: bool) -> None:
    @implements(name, order=Order.UNKNOWN)
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: Any = False,
        method: Any = "linear",
        keepdims: Any = False,
        *,
        weights: Any = None,
    ) -> Value:
        if weights is not None:
            raise refusal(f"np.{name} with weights")
        if method not in (*_AROUND_LINEAR, *_PLOTTING_POSITIONS):
            raise ArgumentError(f"{method!r} is not a method of np.{name}")
        if method == "linear" and whole == 1 and array(q).dtype in dtypes.INTEGERS:
            method = "lower"  # NumPy takes the elements at whole ranks as they are.
        if array(a).is_complex:
            raise DTypeError("a must be an array of real numbers")
        rows = _OrderStatistics(a, axis, keepdims, skip_nan=skip_nan)
        fractions = arguments.inexact(q)
        dtype = arguments.result_type(array(a), 1.0 if arguments.weak_type(q) else fractions)
        flat = flattened(fractions if whole == 1 else fractions / whole)
        if not arguments.is_data(q):
            flat = require((flat >= 0) & (flat <= 1), flat, f"q must be in the range [0, {whole}]")
        elif not np.all((arguments.data(q) >= 0) & (arguments.data(q) <= whole)):
            raise ArgumentError(f"q must be in the range [0, {whole}]")
        elif isinstance(rows.length, int) and flat.size != 0 and method in _AROUND_LINEAR:
            rows.expect(*_ranks_around(arguments.data(q), whole, flat.dtype, rows.length))
        exact = _ranks(rows.count, flat, method)
        if method in (*_ROUNDINGS, "inverted_cdf", "closest_observation"):
            result = rows.at(exact.astype(INT64))
        else:
            result = _interpolated(rows, exact, dtype, halfway=method == "midpoint")
        result = shapes.moveaxis(rows.nan_if_undefined(result), -1, 0)
        return result.reshape((*fractions.shape, *rows.shape))


def _ranks(count: Value, fractions: Value, method: str) -> Value:
    """Where each quantile lies among `count` sorted elements, from 0."""
    last = (count - 1).astype(FLOAT64)
    if method in _AROUND_LINEAR:
        ranks = _fractional_ranks(last, fractions)
        return elementwise(_ROUNDINGS[method], ranks) if method in _ROUNDINGS else ranks
    alpha, beta = _PLOTTING_POSITIONS[method]
    offset = fractions.astype(FLOAT64) * (1 - alpha - beta) + alpha
    ordinal = _fractional_ranks(last + 1, fractions) + offset
    above = elementwise("ceil", ordinal)
    if method == "inverted_cdf":
        ordinal = above
    elif method == "averaged_inverted_cdf":
        ordinal = select(ordinal.equals(above), above + 0.5, above)
    elif method == "closest_observation":
        ordinal = elementwise("round", ordinal)
    return clip(ordinal - 1, 0, last)


def _fractional_ranks(last: Value, fractions: Value) -> Value:
    """Rounded to the dtype of `fractions` as in NumPy, where ten times a float32 0.7 is 7."""
    exact = last * fractions.astype(FLOAT64)
    if fractions.dtype == FLOAT64:
        return exact
    rounded = exact.astype(fractions.dtype).astype(FLOAT64)
    return select(rounded <= last, rounded, exact)


def _ranks_around(q: Any, whole: int, dtype: DType, length: int) -> tuple[int, int]:
    """The first and the count of the ranks that quantiles may read, however `q / whole` rounds."""
    error = 2 * float(ml_dtypes.finfo(dtype).eps)
    first = math.floor((float(q.min()) / whole - error) * (length - 1))
    last = math.floor((float(q.max()) / whole + error) * (length - 1)) + 1
    return max(first, 0), min(last + 1, length) - max(first, 0)


def _interpolated(rows: _OrderStatistics, exact: Value, dtype: DType, *, halfway: bool) -> Value:
    below = arithmetic.floor(exact)
    weight = select(exact > below, 0.5, exact - below) if halfway else exact - below
    place = below.astype(INT64)
    low = rows.at(place).astype(dtype)
    high = rows.at(arithmetic.minimum(place + 1, rows.count - 1)).astype(dtype)
    # From the nearer end, so that the result is monotonic and exact at both.
    from_low = low + (high - low) * weight.astype(dtype)
    return select(weight >= 0.5, high - (high - low) * (1 - weight).astype(dtype), from_low)


for _prefix in ("", "nan"):
    _register_median(f"{_prefix}median", skip_nan=bool(_prefix))
    _register_quantile(f"{_prefix}quantile", 1, skip_nan=bool(_prefix))
    _register_quantile(f"{_prefix}percentile", 100, skip_nan=bool(_prefix))
