"""Sizes and slice bounds that are elements of arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.data_sizes import bind, unbounded
from fusion_mlir.ir.dtypes import INT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant, elementwise

_MAX_DEPTH = 12


def as_int64(number: Value) -> Value:
    """A uint64 that int64 cannot hold stays large."""
    if number.dtype == dtypes.UINT64:
        number = elementwise("min", number, int(dtypes.highest(INT64)))
    return number.astype(INT64).reshape(())


def as_size(number: Value, message: str = "negative dimensions are not allowed") -> Size:
    """An integer of one element as a size. A negative one is a ValueError."""
    bound, number = _upper_limit(number, _MAX_DEPTH), as_int64(number)
    number = build.check(number, number >= 0, "ValueError", message)
    return unbounded(number) if bound is None else bind(number, bound)


def _upper_limit(x: Value, depth: int) -> Size | None:
    """A size that no element is above, where counts and positions give one."""
    if x.dtype == dtypes.BOOL:
        return 1
    if (op := x.defining_op) is None or not depth or x.dtype not in dtypes.INTEGERS:
        return None
    given = op.attributes
    if op.name == "constant":
        return max(int(given["value"].number), 0)
    if op.name in ("size", "iota"):
        return sizes.maximum(given["value" if op.name == "size" else "length"], 0)
    if op.name in ("reshape", "broadcast", "permute", "slice", "gather", "check"):
        return _upper_limit(op.inputs[0], depth - 1)
    if op.name == "cast" and x.dtype == INT64:
        return _upper_limit(op.inputs[0], depth - 1)
    if op.name == "reduce":
        [source], kind = op.inputs, given["kind"]
        count = sizes.product(source.shape[axis] for axis in given["axes"])
        if kind in ("argmax", "argmin") or (kind == "sum" and _is_flag(source)):
            return count
        return _upper_limit(source, depth - 1) if kind in ("min", "max") else None
    if op.name == "min":
        limits = (_upper_limit(each, depth - 1) for each in op.inputs)
        return next((limit for limit in limits if limit is not None), None)
    return None


def _is_flag(x: Value) -> bool:
    op = x.defining_op
    return op is not None and op.name == "cast" and op.inputs[0].dtype == dtypes.BOOL


def counting(start: Value, stop: Value, step: Value) -> Value:
    """`arange` of three int64."""
    return build.iota(steps_between(start, stop, step)) * step + start


def steps_between(start: Value, stop: Value, step: Value) -> Size:
    """The length of `arange`, for three int64 or three float64."""
    if literal(step) in (None, 0):
        step = build.check(step, step.differs(0), "ZeroDivisionError", "the step cannot be zero")
    if start.dtype in dtypes.FLOATS:
        steps = elementwise("ceil", (stop - start) / step)
        steps = build.check(
            steps, steps < np.inf, "ValueError", "cannot compute the range's length"
        )
        return unbounded(steps.astype(INT64))
    span, stride = build.select(step > 0, stop - start, start - stop), abs(step)
    steps = build.select(span > 0, (span - 1) / elementwise("max", stride, 1) + 1, 0)
    first, gap = literal(start), literal(step)
    counts_up = first is not None and gap is not None and first >= 0 and gap > 0
    bound = _upper_limit(stop, _MAX_DEPTH) if counts_up else None
    return unbounded(steps) if bound is None else bind(steps, bound)


def literal(x: Value) -> Any:
    op = x.defining_op
    return op.attributes["value"].number if op is not None and op.name == "constant" else None


def reshaped(wanted: Sequence[Value], total: Size) -> list[Value]:
    """A shape of `total` elements, in which a negative size has taken what the others leave."""
    whole, rest, free = constant(total, INT64), constant(1, INT64), constant(0, INT64)
    for size in wanted:
        rest, free = build.select(size < 0, rest, rest * size), free + (size < 0).astype(INT64)
    left = whole / elementwise("max", rest, 1)
    divides = free.equals(1) & (rest > 0) & (left * rest).equals(whole)
    fits = build.select(free > 0, divides, rest.equals(whole))
    for size in wanted:  # A product that has wrapped may seem right.
        fits = fits & ((size <= whole) | whole.equals(0))
    message = "cannot reshape the array into a shape that depends on the data"
    return [build.check(build.select(n < 0, left, n), fits, "ValueError", message) for n in wanted]


def slice_bounds(
    start: Size | Value | None,
    stop: Size | Value | None,
    step: int,
    length: Size,
    *,
    keeps_first: bool = False,
) -> tuple[Size, Size]:
    """The start and count of a slice, by Python's rules.

    With `keeps_first`, a backward slice that starts before the axis starts at its first element.
    """
    whole = constant(length, INT64)

    def offset(end: Size | Value | None, default: Size) -> Value:
        """How far the bound is from the end at which the slice's direction enters the axis."""
        if end is None:
            return constant(default, INT64)
        if isinstance(end, int):
            end = min(max(end, -(1 << 62)), 1 << 62)
        number = as_int64(end) if isinstance(end, Value) else constant(end, INT64)
        place = build.select(number < 0, number + whole, number)
        place = place if step > 0 else (whole - 1) - elementwise("max", place, -1)
        return elementwise("min", elementwise("max", place, 0), whole)

    first = offset(start, 0)
    if keeps_first and step < 0:
        first = elementwise("min", first, elementwise("max", whole - 1, 0))
    span, stride = offset(stop, length) - first, min(abs(step), 1 << 62)
    before = 0 if start is None or (step > 0 and start == 0) else bind(first, length)
    steps = span if stride == 1 else (span + (stride - 1)) / stride
    count = bind(steps, sizes.ceildiv(length - before, stride))
    return before if step > 0 else length - 1 - before, count
