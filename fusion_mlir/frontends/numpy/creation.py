"""Functions that make an array from a few numbers, or from other data."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.errors import ArgumentError, ShapeError
from fusion_mlir.frontends.numpy import arguments, extents, selections, shapes, ufuncs
from fusion_mlir.frontends.numpy.arguments import array
from fusion_mlir.frontends.numpy.arithmetic import floor
from fusion_mlir.frontends.numpy.reductions import accumulate
from fusion_mlir.frontends.numpy.table import AliasedResult, Aliasing, Order, implements, refusal
from fusion_mlir.frontends.numpy.validation import require
from fusion_mlir.ir import bounds, build, dtypes, guards, sizes
from fusion_mlir.ir.dtypes import FLOAT64, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, broadcast_shapes, constant
from fusion_mlir.ops.common import along, widened


def _dtype(dtype: Any, default: DType = FLOAT64) -> DType:
    return default if dtype is None else dtypes.as_dtype(dtype)


@implements("array", aliasing=Aliasing.VIEW)
def new_array(
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: Any = False,
    ndmin: Any = 0,
) -> Value | AliasedResult:
    x = shapes.at_least(array(object, dtype), arguments.integer(ndmin))
    return asarray(x, order=order, copy=copy)


@implements("asarray", "asanyarray", aliasing=Aliasing.VIEW)
def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None
) -> Value | AliasedResult:
    x, order = array(a, dtype), arguments.memory_order(order)
    if order in ("C", "F") and not copy:
        return AliasedResult(x, Aliasing.RAVELLED if order == "C" else Aliasing.UNKNOWN)
    return AliasedResult(x) if copy else x


@implements("ascontiguousarray", aliasing=Aliasing.RAVELLED, order=Order.ROWS)
def ascontiguousarray(a: Any, dtype: Any = None) -> Value:
    return shapes.at_least(array(a, dtype), 1)


@implements("asfortranarray", aliasing=Aliasing.UNKNOWN, order=Order.UNKNOWN)
def asfortranarray(a: Any, dtype: Any = None) -> Value:
    return ascontiguousarray(a, dtype)


@implements("full", aliasing=Aliasing.ARRAY, order=Order.ROWS)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None
) -> Value:
    # Unlike an assignment, this wraps a Python float that does not fit.
    fill = array(fill_value) if arguments.weak_type(fill_value) is float else fill_value
    return arguments.broadcast_for_assignment(array(fill, dtype), arguments.shape(shape))


@implements("full_like", aliasing=Aliasing.ARRAY)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: Any = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Value:
    x = array(a)
    return full(x.shape if shape is None else shape, fill_value, _dtype(dtype, x.dtype))


def _register_filled(name: str, fill: int) -> None:
    @implements(name, aliasing=Aliasing.ARRAY)
    def filled(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Value:
        return full(shape, fill, _dtype(dtype))

    @implements(f"{name}_like", aliasing=Aliasing.ARRAY)
    def filled_like(
        a: Any,
        dtype: Any = None,
        order: Any = "K",
        subok: Any = True,
        shape: Any = None,
        *,
        device: Any = None,
    ) -> Value:
        return full_like(a, fill, dtype, shape=shape)


_register_filled("zeros", 0)
_register_filled("empty", 0)
_register_filled("ones", 1)


def _is_whole(x: Any) -> bool:
    return arguments.weak_type(x) in (int, bool) or getattr(x, "dtype", FLOAT64).kind in "biu"


@implements("arange")
def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Value:
    if stop is None:
        start, stop = None, start
    if stop is None:
        raise ArgumentError("arange needs `stop`")
    ends: tuple[Any, ...] = 0 if start is None else start, stop, 1 if step is None else step
    if all(map(_is_whole, ends)):
        ends = tuple(array(x, int) if getattr(x, "dtype", None) == dtypes.BOOL else x for x in ends)
        first, last, stride = map(arguments.size_or_value, ends)
        if any(isinstance(end, Value) for end in (first, last, stride)):
            numbers = (array(end, dtypes.INT64) for end in (first, last, stride))
            return extents.counting(*numbers).astype(_dtype(dtype, dtypes.INT64))
        assert not isinstance(first, Value) and not isinstance(last, Value)
        if (stride := arguments.integer(ends[2])) == 0:
            raise ArgumentError("the step cannot be zero")
        span = last - first if stride > 0 else first - last
        count = guards.larger(sizes.ceildiv(span, abs(stride)), 0)
        positions = build.iota(count)
        positions = positions if stride == 1 else positions * stride
        return (positions if first == 0 else positions + first).astype(_dtype(dtype, dtypes.INT64))
    if any(map(_is_unknown, ends)):
        return _arange_of_values(*map(array, ends), dtype=_dtype(dtype))
    begin, end, delta = map(float, ends)
    if delta == 0 or not math.isfinite((end - begin) / delta):
        raise ArgumentError(f"cannot count from {begin} to {end} in steps of {delta}")
    wanted = _dtype(dtype)
    one, two = map(array, np.array([begin, begin + delta]).astype(wanted))
    return _continued(one, two, max(math.ceil((end - begin) / delta), 0))


def _continued(one: Value, two: Value, count: Size) -> Value:
    """NumPy rounds the first two elements of a range, and continues with their difference."""
    dtype, one, two = one.dtype, widened(one), widened(two)
    positions = build.iota(count, one.dtype)
    return array(build.select(positions.equals(1), two, positions * (two - one) + one), dtype)


def _is_unknown(x: Any) -> bool:
    is_array = not arguments.weak_type(x) and hasattr(type(x), "__array_function__")
    return is_array and arguments.importer.get().elements_of(array(x)) is None


def _arange_of_values(start: Value, stop: Value, step: Value, *, dtype: DType) -> Value:
    if {start.dtype, stop.dtype, step.dtype} & (set(dtypes.FLOATS) - {FLOAT64}):
        raise refusal("np.arange between narrow floats from the data", "convert them to float64")
    start, stop, step = (x.astype(FLOAT64).reshape(()) for x in (start, stop, step))
    count = extents.steps_between(start, stop, step)
    return _continued(array(start, dtype), array(start + step, dtype), count)


@implements("linspace")
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    retstep: Any = False,
    dtype: Any = None,
    axis: Any = 0,
    *,
    device: Any = None,
) -> Any:
    [count] = arguments.shape(num)
    first, last, _ = arguments.promoted(start, stop, 0.0)
    delta, intervals = last - first, count - 1 if endpoint else count
    positions = along(build.iota(count), 0, delta.ndim + 1)
    if guards.decide(intervals, "<=", 0):
        step, points = constant(math.nan, FLOAT64), positions.astype(delta.dtype) * delta + first
    else:
        step = delta / intervals
        if bounds.from_data(intervals):
            step = build.select(array(intervals) > 0, step, math.nan)
        points = build.select(
            positions.equals(0), first, positions.astype(delta.dtype) * step + first
        )
        if endpoint:
            points = build.select(positions.equals(sizes.maximum(intervals, 1)), last, points)
    wanted = _dtype(dtype, points.dtype)
    points = floor(points) if wanted in dtypes.INTEGERS else points
    points = array(shapes.moveaxis(points, 0, axis), wanted)
    return (points, step) if retstep else points


@implements("logspace")
def logspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: Any = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: Any = 0,
) -> Value:
    if rank := array(base).ndim:
        start, stop = (shapes.at_least(array(end), rank) for end in (start, stop))
    powers = ufuncs.apply(np.power, base, linspace(start, stop, num, endpoint))
    return array(shapes.moveaxis(powers, 0, axis), dtype)


@implements("geomspace")
def geomspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, dtype: Any = None, axis: Any = 0
) -> Value:
    first, last, _ = arguments.promoted(array(start), array(stop), array(0, _dtype(dtype)))
    first, last = arguments.inexact(first), arguments.inexact(last)
    first = require(
        first.differs(0) & last.differs(0), first, "a geometric sequence cannot include zero"
    )
    sign = ufuncs.apply(np.sign, first)
    first, last = first / sign, last / sign
    low, high = (ufuncs.apply(np.log10, end) for end in (first, last))
    points = ufuncs.apply(np.power, 10.0, linspace(low, high, num, endpoint))
    # The ends are exact.
    positions = along(build.iota(count := points.shape[0]), 0, points.ndim)
    if endpoint:
        points = build.select(positions.equals(count - 1), last, points)
    points = build.select(positions.equals(0), first, points) * sign
    return array(shapes.moveaxis(points, 0, axis), dtype)


def offsets(rows: Size, columns: Size) -> Value:
    """The diagonal offset of each element of a matrix: its column minus its row."""
    return build.iota(columns) - build.iota(rows).reshape((rows, 1))


def _matrix_offsets(rows: Any, columns: Any) -> Value:
    return offsets(*arguments.shape((rows, rows if columns is None else columns)))


@implements("eye")
def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = None, order: Any = "C", *, device: Any = None
) -> Value:
    return _matrix_offsets(N, M).equals(array(k, np.int64)).astype(_dtype(dtype))


@implements("identity")
def identity(n: Any, dtype: Any = None) -> Value:
    return eye(n, dtype=dtype)


@implements("tri")
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Value:
    return (_matrix_offsets(N, M) <= array(k, np.int64)).astype(_dtype(dtype))


def _register_triangle(name: str, keeps: Callable[[Value, Value], Value]) -> None:
    @implements(name)
    def triangle(m: Any, k: Any = 0) -> Value:
        x = shapes.need_rank(array(m), 1)
        numbers = offsets(x.shape[-min(x.ndim, 2)], x.shape[-1])
        return build.select(keeps(numbers, array(k, np.int64)), x, 0)


_register_triangle("tril", Value.__le__)
_register_triangle("triu", Value.__ge__)


@implements("diagflat")
def diagflat(v: Any, k: Any = 0) -> Value:
    x, shift = arguments.flattened(array(v)), arguments.integer(k)
    row = build.pad(x, [max(shift, 0)], [max(-shift, 0)])
    return build.select(offsets(row.size, row.size).equals(shift), row, 0)


@implements("diag", aliasing=Aliasing.READ_ONLY)
def diag(v: Any, k: Any = 0) -> Value | AliasedResult:
    x = array(v)
    if x.ndim not in (1, 2):
        raise ShapeError(f"diag takes a vector or a matrix, not shape {x.shape}")
    return shapes.diagonal(x, k) if x.ndim == 2 else AliasedResult(diagflat(x, k))


@implements("meshgrid")
def meshgrid(
    *xi: Any, copy: Any = True, sparse: Any = False, indexing: Any = "xy"
) -> tuple[Value, ...]:
    if indexing not in ("xy", "ij"):
        raise ArgumentError("indexing must be 'xy' or 'ij'")
    if not copy:
        raise refusal("np.meshgrid with copy=False", "leave it out: no copy is made anyway")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids = [along(array(x), axis, len(xi)) for x, axis in zip(xi, axes, strict=True)]
    shape = broadcast_shapes((), *(grid.shape for grid in grids))
    return tuple(grid if sparse else grid.broadcast_to(shape) for grid in grids)


@implements("indices")
def indices(dimensions: Any, dtype: Any = int, sparse: Any = False) -> Any:
    counts = (build.iota(size, _dtype(dtype)) for size in arguments.shape(dimensions))
    grids = meshgrid(*counts, sparse=sparse, indexing="ij")
    return grids if sparse else array(list(grids), dtype)


@implements("ix_", aliasing=Aliasing.UNKNOWN)
def open_mesh(*args: Any) -> tuple[Value, ...]:
    vectors = [array(x) for x in args]
    if any(x.ndim != 1 for x in vectors):
        raise ShapeError("a cross index must be one-dimensional")
    vectors = [selections.positions(x) if x.dtype == dtypes.BOOL else x for x in vectors]
    return meshgrid(*vectors, sparse=True, indexing="ij")


@implements("vander")
def vander(x: Any, N: Any = None, increasing: Any = False) -> Value:
    base = array(x)
    if base.ndim != 1:
        raise ShapeError("x must be a one-dimensional array")
    [count] = arguments.shape(base.size if N is None else N)
    column = base.astype(np.promote_types(base.dtype, int)).reshape((base.size, 1))
    powers = accumulate(np.multiply, build.select(build.iota(count).equals(0), 1, column), 1)
    return powers if increasing else shapes.flip(powers, 1)
