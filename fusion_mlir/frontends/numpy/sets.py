"""`unique`, and the set operations that are built on it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fusion_mlir.frontends.numpy import arguments, ordering
from fusion_mlir.frontends.numpy.arguments import array, flattened
from fusion_mlir.frontends.numpy.selections import Selection
from fusion_mlir.frontends.numpy.table import Order, implements
from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.dtypes import BOOL, INT64
from fusion_mlir.ir.values import Value


class Distinct(NamedTuple):
    """The distinct slices of an array, sorted, as NumPy's `unique_all` lists them."""

    values: Selection
    indices: Selection
    inverse_indices: Value
    counts: Selection


def distinct(x: Value, axis: int, *, equal_nan: bool) -> Distinct:
    length = x.shape[axis]
    if x.ndim == 1:
        ordered, order = build.sort(x, 0)
    else:
        order = _row_order(x, axis)
        ordered = build.take(x, order, axis, checked=False)
    places = build.iota(length)
    before = build.take(ordered, places - 1, axis, checked=False)
    differs = ordered.differs(before)
    if equal_nan and x.dtype in dtypes.INEXACT:
        differs = differs & (ordered.equals(ordered) | before.equals(before))
    if others := [each for each in range(x.ndim) if each != axis]:
        differs = build.reduce(differs.astype(INT64), others, "sum", keepdims=False) > 0
    is_first = differs | places.equals(0)
    groups, zeros = build.scan(is_first.astype(INT64), 0, "sum") - 1, build.full([length], 0, INT64)
    counts = build.put(zeros, groups, build.full([length], 1, INT64), 0, "sum", checked=False)
    return Distinct(
        Selection(ordered, is_first, axis),
        Selection(order, is_first, 0),
        build.put(zeros, order, groups, 0, "assign", checked=False),
        Selection(build.take(counts, groups, 0, checked=False), is_first, 0),
    )


def _row_order(x: Value, axis: int) -> Value:
    """The lexicographic order of the slices along `axis`."""
    length, rows = x.shape[axis], arguments.move_axes(x, [axis], 0)
    width = arguments.static_size(sizes.product(rows.shape[1:]), "unique along an axis")
    rows = rows.reshape([length, width])
    keys = [build.narrow(rows, 1, column, 1).reshape([length]) for column in range(width)]
    return ordering.lexsort(keys[::-1]) if keys else build.iota(length)


@implements("unique", order=Order.UNKNOWN)
def unique(
    ar: Any,
    return_index: Any = False,
    return_inverse: Any = False,
    return_counts: Any = False,
    axis: Any = None,
    *,
    equal_nan: Any = True,
    sorted: Any = True,
) -> Any:
    x, position = arguments.array_and_axis(ar, axis)
    # NumPy compares the slices of a matrix as records, in which no NaN equals another.
    found = distinct(x, position, equal_nan=bool(equal_nan) and x.ndim == 1)
    if axis is None:
        found = found._replace(inverse_indices=found.inverse_indices.reshape(array(ar).shape))
    wanted = True, return_index, return_inverse, return_counts
    results = tuple(part for part, is_wanted in zip(found, wanted, strict=True) if is_wanted)
    return results if len(results) > 1 else results[0]


@implements("unique_values")
def unique_values(x: Any) -> Any:
    return unique(x, equal_nan=False)


def _register_unique(name: str) -> None:
    """These give named tuples."""
    kind = type(getattr(np, name)([0]))

    @implements(name)
    def some_parts(x: Any) -> Any:
        found = Distinct(*unique(x, True, True, True, equal_nan=False))
        return kind(*(getattr(found, field) for field in kind._fields))


for _name in ("unique_all", "unique_counts", "unique_inverse"):
    _register_unique(_name)


def _members(x: Value, table: Value, assume_unique: Any) -> tuple[Selection, Value]:
    """The distinct elements of `x`, and whether each is in `table`."""
    x = flattened(x)
    elements = Selection(x, build.full(x.shape, True, BOOL), 0) if assume_unique else unique(x)
    return elements, ordering.isin(elements.values, table)


@implements("union1d")
def union1d(ar1: Any, ar2: Any) -> Any:
    return unique(
        build.concat([flattened(x) for x in arguments.promoted(array(ar1), array(ar2))], 0)
    )


@implements("intersect1d")
def intersect1d(ar1: Any, ar2: Any, assume_unique: Any = False, return_indices: Any = False) -> Any:
    x, y = map(flattened, arguments.promoted(array(ar1), array(ar2)))
    found = distinct(x, 0, equal_nan=True)
    values = found.values.values
    keep = found.values.keep & ordering.isin(values, y)
    if not return_indices:
        return Selection(values, keep, 0)
    table, order = build.sort(y, 0)
    places = ordering.insertion_index(table, values, right=False)
    parts = values, found.indices.values, build.take(order, places, 0, checked=False)
    return tuple(Selection(part, keep, 0) for part in parts)


@implements("setdiff1d")
def setdiff1d(ar1: Any, ar2: Any, assume_unique: Any = False) -> Selection:
    elements, is_shared = _members(array(ar1), array(ar2), assume_unique)
    return Selection(elements.values, elements.keep & ~is_shared, 0)


@implements("setxor1d")
def setxor1d(ar1: Any, ar2: Any, assume_unique: Any = False) -> Selection:
    x, y = arguments.promoted(array(ar1), array(ar2))
    halves = [setdiff1d(x, y, assume_unique), setdiff1d(y, x, assume_unique)]
    values, order = build.sort(build.concat([half.values for half in halves], 0), 0)
    keep = build.concat([half.keep for half in halves], 0)
    return Selection(values, build.take(keep, order, 0, checked=False), 0)
