"""Functions that read or write at indices or under a mask."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusion_mlir.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from fusion_mlir.frontends.numpy import arguments, creation, joining, keys, ufuncs
from fusion_mlir.frontends.numpy.arguments import array, flattened
from fusion_mlir.frontends.numpy.indexing import AxisIndices, read, section, wrapped
from fusion_mlir.frontends.numpy.selections import Selection, compacted
from fusion_mlir.frontends.numpy.shapes import need_rank
from fusion_mlir.frontends.numpy.table import Aliasing, Order, implements, refusal
from fusion_mlir.frontends.numpy.validation import require
from fusion_mlir.ir import bounds, build, dtypes, guards, sizes
from fusion_mlir.ir.dtypes import BOOL, INT64
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, broadcast_shapes
from fusion_mlir.ops.arithmetic import remainder
from fusion_mlir.ops.common import clip


def integers(indices: Any) -> Value:
    x = array(indices, INT64 if isinstance(indices, list | tuple) and not indices else None)
    if x.dtype in dtypes.FLOATS:
        raise DTypeError(f"indices must be integers, not {x.dtype}")
    return x.astype(INT64)


def _axis_indices(indices: Any, length: Size, mode: Any = "raise") -> AxisIndices:
    index = integers(indices)
    if mode == "raise":
        return wrapped(
            arguments.data(indices, np.int64) if arguments.is_data(indices) else index, length
        )
    if mode not in ("wrap", "clip"):
        raise ArgumentError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode == "wrap":
        return AxisIndices(remainder(index, array(length)), checked=length == 0)
    return AxisIndices(clip(index, 0, length - 1), checked=length == 0)


@implements("take", order=Order.ROWS)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Value:
    x, axis = arguments.array_and_axis(a, axis)
    places = _axis_indices(indices, x.shape[axis], mode)
    return build.take(x, places.indices, axis, checked=places.checked)


def _unless_empty(values: Value, written: Value, x: Value) -> Value:
    """A write that repeats its values to fill the places does nothing if there are none."""
    if bounds.from_data(values.size):
        return build.select(array(values.size) > 0, written, x)
    return x if values.size == 0 else written


@implements("put", aliasing=Aliasing.IN_PLACE)
def put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> Value:
    x = array(a)
    places, values = _axis_indices(ind, x.size, mode), array(v, x.dtype)
    updates = joining.resize(values, places.indices.shape)
    flat = build.put(flattened(x), places.indices, updates, 0, "assign", checked=places.checked)
    return _unless_empty(values, flat.reshape(x.shape), x)


def _broadcast_along_axis(x: Value, indices: Any, axis: int) -> tuple[Value, AxisIndices]:
    """An array and indices into one of its axes, broadcast along the others."""
    if array(indices).dtype not in dtypes.INTEGERS:
        raise BoundsError("`indices` must be an integer array")
    places = _axis_indices(indices, x.shape[axis])
    index = places.indices
    if index.ndim != x.ndim:
        raise ShapeError("`indices` and `arr` must have the same number of dimensions")
    shape = broadcast_shapes(replace(x.shape, axis, 1), index.shape)
    spread = AxisIndices(index.broadcast_to(shape), places.checked)
    return x.broadcast_to(replace(shape, axis, x.shape[axis])), spread


@implements("take_along_axis")
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Value:
    x, axis = arguments.array_and_axis(arr, axis)
    x, places = _broadcast_along_axis(x, indices, axis)
    return build.gather(x, places.indices, axis, checked=places.checked)


@implements("put_along_axis", aliasing=Aliasing.IN_PLACE)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> Value:
    x, axis = arguments.array_and_axis(arr, axis)
    spread, places = _broadcast_along_axis(x, indices, axis)
    if spread.shape != x.shape:
        raise refusal("np.put_along_axis with indices wider than the array", "index it directly")
    updates = arguments.broadcast_for_assignment(array(values, x.dtype), places.indices.shape)
    result = build.scatter(x, places.indices, updates, axis, "assign", checked=places.checked)
    return result.reshape(array(arr).shape)


@implements("choose", order=Order.ROWS)
def choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Value:
    result, *others = arguments.promoted(*choices)
    count = len(others) + 1
    index = integers(a) if mode == "raise" else _axis_indices(a, count, mode).indices
    result = result.broadcast_to(broadcast_shapes(result.shape, index.shape))
    for number, choice in enumerate(others, 1):
        result = build.select(index.equals(number), choice, result)
    if mode != "raise":
        return result
    valid = ((index >= 0) & (index < count)).broadcast_to(result.shape)
    return require(valid, result, "invalid entry in choice array")


@implements("copyto", aliasing=Aliasing.IN_PLACE)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> Value:
    x, source = array(dst), arguments.operand(src)
    if not isinstance(source, Value):
        source = arguments.cast(source, arguments.result_type(x, source))
    return ufuncs.stored(arguments.broadcast_for_assignment(source, x.shape), x, where, casting)


def _flat_mask(mask: Any, x: Value) -> Value:
    return build.conform(flattened(array(mask, BOOL)), (x.size,))


@implements("putmask", aliasing=Aliasing.IN_PLACE)
def putmask(a: Any, mask: Any, values: Any) -> Value:
    x = array(a)
    chosen, given = _flat_mask(mask, x).reshape(x.shape), array(values, x.dtype)
    return _unless_empty(given, build.select(chosen, joining.resize(given, x.shape), x), x)


@implements("place", aliasing=Aliasing.IN_PLACE)
def place(arr: Any, mask: Any, vals: Any) -> Value:
    x = array(arr)
    chosen, values = _flat_mask(mask, x), flattened(array(vals, x.dtype))
    if values.size == 0 or bounds.from_data(values.size):
        chosen = require(
            ~chosen | (array(values.size) > 0), chosen, "cannot insert from an empty array"
        )
    if values.size == 0:
        values = build.full((1,), 0, x.dtype)
    turn = remainder(build.scan(chosen.astype(INT64), 0, "sum") - 1, array(values.size))
    updates = build.take(values, turn, 0, checked=False)
    return build.select(chosen, updates, flattened(x)).reshape(x.shape)


@implements("fill_diagonal", aliasing=Aliasing.IN_PLACE)
def fill_diagonal(a: Any, val: Any, wrap: Any = False) -> Value:
    x = need_rank(array(a), 2)
    values = array(val, x.dtype)
    if x.ndim > 2 or wrap:
        shape = x.shape if x.ndim == 2 else build.conform(x, x.shape[:1] * x.ndim).shape
        step = sum(sizes.product(shape[axis + 1 :]) for axis in range(x.ndim))
        return put(x, build.iota(sizes.ceildiv(x.size, step)) * step, values)
    on_diagonal = creation.offsets(*x.shape).equals(0)
    written = build.select(on_diagonal, joining.resize(values, x.shape[1:]), x)
    return _unless_empty(values, written, x)


@implements("diag_indices")
def diag_indices(n: Any, ndim: Any = 2) -> tuple[Value, ...]:
    [length] = arguments.shape(n)
    return (build.iota(length),) * arguments.integer(ndim)


@implements("diag_indices_from")
def diag_indices_from(arr: Any) -> tuple[Value, ...]:
    x = need_rank(array(arr), 2)
    return diag_indices(build.conform(x, x.shape[:1] * x.ndim).shape[0], x.ndim)


def _register_triangle_indices(name: str) -> None:
    @implements(f"{name}_indices_from")
    def indices_from(arr: Any, k: Any = 0) -> tuple[Value, ...]:
        x = array(arr)
        if x.ndim != 2:
            raise ShapeError("the array must be two-dimensional")
        rows, columns = (arguments.static_size(size, f"np.{name}_indices_from") for size in x.shape)
        return tuple(
            map(array, getattr(np, f"{name}_indices")(rows, arguments.integer(k), columns))
        )


_register_triangle_indices("tril")
_register_triangle_indices("triu")


@implements("unravel_index")
def unravel_index(indices: Any, shape: Any, order: Any = "C") -> tuple[Value, ...]:
    flat, lengths = integers(indices), arguments.shape(shape)
    valid = (flat >= 0) & (flat < sizes.product(lengths))
    flat = require(valid, flat, "an index is out of bounds for the shape")
    by_columns = arguments.memory_order(order, "CF") == "F"
    inner = (lengths[:i] if by_columns else lengths[i + 1 :] for i in range(len(lengths)))
    return tuple(
        remainder(flat / sizes.product(faster), array(length))
        for faster, length in zip(inner, lengths, strict=True)
    )


@implements("ravel_multi_index")
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C") -> Value:
    indices, lengths = list(multi_index), arguments.shape(dims)
    modes = arguments.listed(mode) * (1 if isinstance(mode, list | tuple) else len(lengths))
    if not len(indices) == len(lengths) == len(modes):
        raise ArgumentError("there must be one index and one mode for each dimension")
    flat, valid = array(0), array(True)
    axes = list(zip(indices, lengths, modes, strict=True))
    for each, length, rule in axes[::-1] if arguments.memory_order(order, "CF") == "F" else axes:
        index = integers(each) if rule == "raise" else _axis_indices(each, length, rule).indices
        flat, valid = flat * length + index, valid & (index >= 0) & (index < length)
    return require(valid, flat, "invalid entry in coordinates array") if "raise" in modes else flat


@implements("nonzero")
def nonzero(a: Any) -> tuple[Selection, ...]:
    return tuple(keys.nonzero(array(a, BOOL)))


@implements("flatnonzero")
def flatnonzero(a: Any) -> Selection:
    return nonzero(flattened(array(a)))[0]


@implements("argwhere", order=Order.UNKNOWN)
def argwhere(a: Any) -> Selection:
    columns = nonzero(a)
    return Selection(joining.stack([column.values for column in columns], 1), columns[0].keep, 0)


@implements("compress", order=Order.ROWS)
def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Value | Selection:
    x, axis = arguments.array_and_axis(a, axis)
    mask = (
        arguments.data(condition, bool) if arguments.is_data(condition) else array(condition, BOOL)
    )
    if mask.ndim != 1:
        raise ShapeError("the condition must be one-dimensional")
    length, message = x.shape[axis], "the condition selects an element beyond the axis"
    if guards.decide(length + 1, "<=", mask.size):
        mask = array(mask)
        x = require(~section(mask, 0, length, None), x, message, IndexError)
        mask = section(mask, 0, None, length)
    guards.require(mask.size, "<=", length, "the condition is longer than the axis")
    x = build.narrow(x, axis, 0, mask.size)
    kept = read(x, keys.parse((*[slice(None)] * axis, mask), x.shape))
    return compacted(kept) if out is not None and isinstance(kept, Selection) else kept


@implements("extract")
def extract(condition: Any, arr: Any) -> Value | Selection:
    return compress(flattened(array(condition)), arr)
