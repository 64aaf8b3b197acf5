"""Functions that join, repeat or rotate arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from fusion_mlir.frontends.numpy import arguments, shapes
from fusion_mlir.frontends.numpy.arguments import array
from fusion_mlir.frontends.numpy.indexing import section, wrapped
from fusion_mlir.frontends.numpy.selections import Selection, positions
from fusion_mlir.frontends.numpy.table import Aliasing, Order, implements
from fusion_mlir.frontends.numpy.validation import require
from fusion_mlir.ir import bounds, build, data_sizes, dtypes, guards, sizes
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, elementwise


def _arrays(sequence: Any) -> list[Value]:
    values = [array(x) for x in sequence]
    if not values:
        raise ArgumentError("need at least one array to join")
    return values


@implements("concatenate")
def concatenate(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Value:
    values = _arrays(arrays)
    if axis is None:
        if dtype is None:  # Python numbers are weak here.
            common = arguments.result_type(*map(arguments.operand, arrays))
            values = [
                v.astype(common) if arguments.weak_type(x) else v
                for x, v in zip(arrays, values, strict=True)
            ]
        values, axis = [arguments.flattened(x) for x in values], 0
    if out is not None:
        if dtype is not None:
            raise DTypeError("give `out` or `dtype`, not both")
        dtype = out.dtype
    if any(x.ndim == 0 for x in values):
        raise ShapeError("zero-dimensional arrays cannot be concatenated")
    common = arguments.result_type(*values) if dtype is None else dtypes.as_dtype(dtype)
    for x in values:
        arguments.check_cast(x.dtype, common, casting)
    return build.concat([array(x, common) for x in values], arguments.axis(axis, values[0].ndim))


@implements("stack")
def stack(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Value:
    values = _arrays(arrays)
    layers = [shapes.expand_dims(build.conform(x, values[0].shape), axis) for x in values]
    return concatenate(layers, axis, out, dtype=dtype, casting=casting)


def _register_stack(name: str, widen: Callable[[Value], Value], axis: int) -> None:
    @implements(name)
    def stacked(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Value:
        values = [widen(x) for x in _arrays(tup)]
        return concatenate(values, min(axis, values[0].ndim - 1), dtype=dtype, casting=casting)


_register_stack("vstack", lambda x: shapes.at_least(x, 2), 0)
_register_stack("hstack", lambda x: shapes.at_least(x, 1), 1)
_register_stack("column_stack", lambda x: x if x.ndim > 1 else x.reshape((x.size, 1)), 1)
_register_stack("dstack", shapes.at_least_3d, 2)


@implements("block", order=Order.UNKNOWN)
def block(arrays: Any) -> Value:
    def depth(item: Any) -> int:
        if isinstance(item, tuple):
            raise DTypeError("blocks are arranged in lists, not tuples")
        depths = {depth(each) + 1 for each in item} if isinstance(item, list) else {0}
        if len(depths) != 1:
            raise ArgumentError("the lists of blocks must be of one depth, and not empty")
        return depths.pop()

    def joined(item: Any, levels: int) -> Value:
        if levels == 0:
            return array(item)
        parts = [joined(each, levels - 1) for each in item]
        ndim = max(levels, *(part.ndim for part in parts))
        return concatenate([shapes.at_least(part, ndim) for part in parts], -levels)

    return joined(arrays, depth(arrays))


@implements("append")
def append(arr: Any, values: Any, axis: Any = None) -> Value:
    return concatenate((array(arr), array(values)), axis)


@implements("insert", order=Order.UNKNOWN)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Value:
    x, axis = arguments.array_and_axis(arr, axis)
    new = array(values, x.dtype)
    if isinstance(obj, slice):
        obj = np.arange(*obj.indices(arguments.static_size(x.shape[axis], "np.insert")))
    position = array(obj) if arguments.is_sequence(obj) else arguments.size_or_value(obj)
    if isinstance(position, Value):
        return _inserted(x, axis, position, new)
    guards.require(-x.shape[axis], "<=", position, f"index {position} is out of bounds")
    guards.require(position, "<=", x.shape[axis], f"index {position} is out of bounds")
    new = shapes.moveaxis(shapes.at_least(new, x.ndim), 0, axis)
    new = new.broadcast_to(replace(x.shape, axis, new.shape[axis]))
    return build.concat(
        [section(x, axis, None, position), new, section(x, axis, position, None)], axis
    )


def _inserted(x: Value, axis: int, places: Value, new: Value) -> Value:
    """`insert` before each of an array of places."""
    if places.ndim > 1 or (places.dtype not in dtypes.BITS and places.size != 0):
        raise ArgumentError(f"the places must be a vector of integers, not {places.spec}")
    places = positions(places) if places.dtype == dtypes.BOOL else places.astype(dtypes.INT64)
    length, count = x.shape[axis], places.size
    if guards.decide(count, "==", 1):  # One place takes any number of slices.
        new = shapes.at_least(new, x.ndim)
        new = new if places.ndim else shapes.moveaxis(new, 0, axis)
        count = new.shape[axis]
    new = arguments.broadcast_for_assignment(new, replace(x.shape, axis, count))
    valid = (places >= -length) & (places <= length)
    places = require(valid, places, "an index is out of bounds for np.insert", IndexError)
    places = build.select(places < 0, places + length, places).broadcast_to([count])
    ordered, order = build.sort(places, 0)
    zeros, ones = build.full([length], 0, dtypes.INT64), build.full([count], 1, dtypes.INT64)
    shifts = build.scan(build.put(zeros, places, ones, 0, "sum", checked=False), 0, "sum")
    result = build.full(replace(x.shape, axis, length + count), 0, x.dtype)
    result = build.put(result, build.iota(length) + shifts, x, axis, "assign", checked=False)
    new = build.take(new, order, axis, checked=False)
    return build.put(result, build.iota(count) + ordered, new, axis, "assign", checked=False)


@implements("delete", order=Order.UNKNOWN)
def delete(arr: Any, obj: Any, axis: Any = None) -> Value | Selection:
    x, axis = arguments.array_and_axis(arr, axis)
    if not isinstance(obj, slice) and not arguments.weak_type(obj) and not arguments.is_data(obj):
        if (known := arguments.importer.get().elements_of(places := array(obj))) is None:
            return _without(x, axis, places)
        obj = known
    if not isinstance(obj, slice) and not arguments.is_sequence(obj):
        gap = wrapped(arguments.data(obj), x.shape[axis], axis).indices
        rest = x.shape[axis] - 1
        indices = build.iota(sizes.maximum(rest, 0) if bounds.from_data(rest) else rest)
        return build.take(x, build.select(indices < gap, indices, indices + 1), axis, checked=False)
    everything = np.arange(arguments.static_size(x.shape[axis], "np.delete"))
    gone = obj if isinstance(obj, slice | list) else arguments.data(obj)
    return build.take(x, array(arguments.checked(np.delete, everything, gone)), axis, checked=False)


def _without(x: Value, axis: int, places: Value) -> Value | Selection:
    length = x.shape[axis]
    if places.dtype == dtypes.BOOL:
        return Selection(x, ~build.conform(places, [length]), axis)
    if places.dtype not in dtypes.INTEGERS:
        raise BoundsError("arrays used as indices must be of integer or boolean type")
    gaps, keep = wrapped(places, length, axis).indices, build.full([length], True, dtypes.BOOL)
    keep = build.put(keep, gaps, build.full(gaps.shape, False, dtypes.BOOL), 0, "assign")
    return Selection(x, keep, axis)


@implements("tile")
def tile(A: Any, reps: Any) -> Value:
    counts = arguments.shape(reps)
    x = shapes.at_least(array(A), len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    expanded = x.reshape([each for _, size in pairs for each in (1, size)])
    tiled = expanded.broadcast_to([each for pair in pairs for each in pair])
    return tiled.reshape([count * size for count, size in pairs])


@implements("repeat", order=Order.ROWS)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Value:
    x, axis = arguments.array_and_axis(a, axis)
    if arguments.is_sequence(repeats):
        counts: Any = repeats
        if not arguments.is_data(repeats):
            counts = arguments.importer.get().elements_of(given := array(repeats))
            if counts is None:
                return build.take(x, _repeated_places(given, x.shape[axis]), axis, checked=False)
        counts = arguments.data(counts)
        if counts.size != 1:
            length = arguments.static_size(x.shape[axis], "np.repeat by an array")
            indices = arguments.checked(np.repeat, np.arange(length), counts)
            return build.take(x, array(indices), axis, checked=False)
        repeats = counts.item()
    [count] = arguments.shape(repeats)
    expanded = shapes.expand_dims(x, axis + 1)
    repeated = expanded.broadcast_to(replace(expanded.shape, axis + 1, count))
    return repeated.reshape(replace(x.shape, axis, x.shape[axis] * count))


def _repeated_places(counts: Value, length: Size) -> Value:
    """`repeat(arange(length), counts)`: the number of runs that have ended by each place."""
    arguments.check_cast(counts.dtype, dtypes.INT64, "safe")
    counts = counts.astype(dtypes.INT64).broadcast_to([length])
    counts = require(counts >= 0, counts, "repeats may not contain negative values")
    total = data_sizes.unbounded(build.reduce(counts, [0], "sum", keepdims=False))
    zeros, ones = build.full([total], 0, dtypes.INT64), build.full([length], 1, dtypes.INT64)
    ends = build.put(zeros, build.scan(counts, 0, "sum"), ones, 0, "sum", checked=False)
    return build.scan(ends, 0, "sum")


@implements("trim_zeros", aliasing=Aliasing.VIEW)
def trim_zeros(filt: Any, trim: Any = "fb", axis: Any = None) -> Value:
    x, sides = array(filt), trim.lower()
    if sides not in ("fb", "bf", "f", "b"):
        raise ArgumentError(f"unexpected characters in trim: {trim!r}")
    used = array(x, bool).astype(dtypes.INT64)
    for along in arguments.axes(axis, x.ndim):
        others, length = [each for each in range(x.ndim) if each != along], x.shape[along]
        counts = build.reduce(used, others, "sum", keepdims=False) if others else used
        places = build.pad(build.select(counts > 0, build.iota(length), length), [0], [1], length)
        start = build.reduce(places, [0], "min", keepdims=False)
        stop = build.reduce(
            build.select(places < length, places + 1, 0), [0], "max", keepdims=False
        )
        x = section(x, along, start if "f" in sides else None, stop if "b" in sides else None)
    return x


@implements("resize", order=Order.ROWS)
def resize(a: Any, new_shape: Any) -> Value:
    x, shape = arguments.flattened(array(a)), arguments.shape(new_shape)
    if x.size == 0:
        return build.full(shape, 0, x.dtype)
    count = sizes.product(shape)
    if bounds.from_data(x.size, count):
        places = elementwise("rem", build.iota(count), sizes.maximum(x.size, 1))
        return build.take(x, places, 0, checked=False).reshape(shape)
    return build.narrow(tile(x, sizes.ceildiv(count, x.size)), 0, 0, count).reshape(shape)


@implements("roll")
def roll(a: Any, shift: Any, axis: Any = None) -> Value:
    x = array(a)
    if axis is None:
        return roll(arguments.flattened(x), shift, 0).reshape(x.shape)
    shifts, axes = arguments.listed(shift), arguments.listed(axis)
    count = max(len(shifts), len(axes))
    if {len(shifts), len(axes)} - {1, count}:
        raise ShapeError("shift and axis must have the same length")
    for step in range(count):
        along = arguments.axis(axes[step % len(axes)], x.ndim)
        x = _rolled(x, shifts[step % len(shifts)], along)
    return x


def _rolled(x: Value, shift: Any, axis: int) -> Value:
    length = x.shape[axis]
    if length == 0:
        return x
    is_array = arguments.weak_type(shift) is None and not arguments.is_data(shift)
    if is_array or bounds.from_data(length, arguments.size(shift)):
        back = elementwise("rem", build.iota(length) - array(shift, np.int64), length)
        return build.take(x, build.select(back < 0, back + length, back), axis, checked=False)
    amount = arguments.size(shift)
    backwards = arguments.is_negative(amount)
    distance = -amount if backwards else amount
    if not guards.decide(distance, "<=", length):
        distance = distance % length
    cut = distance if backwards else length - distance
    return build.concat(
        [build.narrow(x, axis, cut, length - cut), build.narrow(x, axis, 0, cut)], axis
    )
