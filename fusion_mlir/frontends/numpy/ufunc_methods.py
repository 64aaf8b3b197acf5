"""`ufunc.at`, `ufunc.reduceat`, and reductions of `x[mask]`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.errors import BoundsError
from fusion_mlir.frontends.numpy import (
    arguments,
    indexing,
    joining,
    keys,
    lookups,
    ordering,
    reductions,
    selections,
    ufuncs,
)
from fusion_mlir.frontends.numpy.indexing import section
from fusion_mlir.frontends.numpy.selections import Selection
from fusion_mlir.frontends.numpy.table import FunctionEntry, refusal
from fusion_mlir.frontends.numpy.validation import only_where, require
from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value
from fusion_mlir.ops.common import clip

_LOGICAL = (np.logical_and, np.logical_or)
_EXTREMES: dict[str, np.ufunc] = dict.fromkeys(("np.max", "np.amax"), np.maximum)
_EXTREMES |= dict.fromkeys(("np.min", "np.amin"), np.minimum)
_TOTALS = ("sum", "prod", "mean", "var", "std")
_MASKABLE = {"np.any", "np.all", *_EXTREMES}
_MASKABLE |= {f"np.{prefix}{name}" for name in _TOTALS for prefix in ("", "nan")}


def at(ufunc: np.ufunc, x: Value, index: Any, *operands: Any) -> Value:
    """`x` after `ufunc.at(x, index, ...)`, in which a repeated index counts each time."""
    key = keys.parse(index, x.shape)

    def update(*inputs: Any) -> Value:
        return ufuncs.apply(ufunc, *map(arguments.array, inputs))

    if key.is_basic:
        return indexing.write(x, key, update(indexing.read(x, key), *operands))
    if key.mask is not None:  # A mask repeats no index, so this is an ordinary update.
        old = indexing.read(x, key)
        assert isinstance(old, Selection)
        with only_where(old.mask):
            new = update(old.values, *(selections.spread(each, old) for each in operands))
        return indexing.write(x, key, Selection(new, old.keep, new.ndim - old.trailing))
    scattered = _at_by_scatter(ufunc, x, key, *operands) if len(operands) == 1 else None
    return _at_by_rounds(ufunc, x, key, operands) if scattered is None else scattered


def _at_by_scatter(ufunc: np.ufunc, x: Value, key: keys.IndexKey, operand: Any) -> Value | None:
    kind = reductions.combiner_of(np.add if ufunc is np.subtract else ufunc, x.dtype)
    selection = selections.selection_of(operand)
    values = arguments.array(operand) if selection is None else selection.values
    if ufunc in _LOGICAL:
        values = values.astype(dtypes.BOOL)
    compute_dtype = arguments.result_type(x, values)
    # NumPy casts back after every step. For wrapping sums, once at the end comes to the same.
    wraps = kind in ("sum", "prod") and compute_dtype in dtypes.INTEGERS and x.dtype != dtypes.BOOL
    if kind is None or not (compute_dtype == x.dtype or x.dtype in dtypes.FLOATS or wraps):
        return None
    if ufunc in (np.fmax, np.fmin) or (ufunc in _LOGICAL and x.dtype != dtypes.BOOL):
        return None
    compute_dtype = x.dtype if wraps else compute_dtype
    values = -values.astype(compute_dtype) if ufunc is np.subtract else values.astype(compute_dtype)
    updates = values if selection is None else Selection(values, selection.keep, selection.axis)
    return indexing.write(x.astype(compute_dtype), key, updates, kind).astype(x.dtype)


def _at_by_rounds(
    ufunc: np.ufunc, x: Value, key: keys.IndexKey, operands: tuple[Any, ...]
) -> Value:
    """`ufunc.at` for any ufunc, as rounds of gather, apply and assign."""
    flat_indices = selections.as_value(indexing.read(build.iota(x.size).reshape(x.shape), key))
    flat, positions = arguments.flattened(x), arguments.flattened(flat_indices)
    given = (arguments.array(selections.as_value(y)) for y in operands)
    others = [arguments.flattened(y.broadcast_to(flat_indices.shape)) for y in given]

    def updated(flat: Value, where: Value, *values: Value) -> Value:
        new = ufuncs.apply(ufunc, build.take(flat, where, 0, checked=False), *values)
        return build.put(flat, where, arguments.array(new, x.dtype), 0, "assign", checked=False)

    def one(index: Size, flat: Value) -> Value:
        return updated(flat, *(build.narrow(y, 0, index, 1) for y in (positions, *others)))

    can_scan = ufunc in reductions.REORDERABLE - {np.logical_xor} and others[0].dtype == x.dtype
    if can_scan and (count := guards.fixed(positions.size)) is not None:
        return updated(flat, *_segmented_scan(ufunc, positions, others[0], count)).reshape(x.shape)
    return reductions.in_order(positions.size, flat, one).reshape(x.shape)


def _segmented_scan(
    ufunc: np.ufunc, positions: Value, values: Value, count: int
) -> tuple[Value, Value]:
    """Sorts by position and scans each run of equal ones. The last is assigned last, and wins."""
    positions, order = build.sort(positions, 0)
    totals = build.take(values, order, 0, checked=False)
    for stride in (1 << bit for bit in range(max(count - 1, 0).bit_length())):
        earlier, later = section(totals, 0, 0, -stride), section(totals, 0, stride, None)
        same = section(positions, 0, 0, -stride).equals(section(positions, 0, stride, None))
        joined = build.select(same, ufuncs.apply(ufunc, earlier, later), later)
        totals = build.concat([section(totals, 0, 0, stride), joined], 0)
    return positions, totals


def reduceat(
    ufunc: np.ufunc, a: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Value:
    name = f"np.{ufunc.__name__}.reduceat"
    x = reductions.as_accumulator(ufunc, arguments.array(a), dtype, out)
    axis, kind = arguments.axis(axis, x.ndim), reductions.combiner_of(ufunc, x.dtype)
    if kind is None or ufunc in (np.fmax, np.fmin):
        raise refusal(name, "add, multiply, maximum, minimum, logical_and and logical_or have it")
    find = _known_segments if arguments.is_data(indices) else _segments
    count, segments, positions = find(indices, x.shape[axis], name)
    empty = build.full(replace(x.shape, axis, count), dtypes.identity(kind, x.dtype), x.dtype)
    members = build.take(x, positions, axis, checked=False)
    return build.put(empty, segments, members, axis, kind, checked=False)


def _segments(indices: Any, length: Size, name: str) -> tuple[Size, Value, Value]:
    """The number of segments, and the segment and the place of each of their members."""
    starts = lookups.integers(ordering.vector(indices, "indices"))
    valid = (starts >= 0) & (starts < length)
    starts = require(valid, starts, f"an index of {name} is out of bounds", IndexError)
    stops = build.narrow(build.pad(starts, [0], [1], length), 0, 1, starts.size)
    counts = clip(stops - starts, 1, sizes.maximum(length, 1))
    segments = joining.repeat(build.iota(starts.size), counts)
    shifts = starts - build.scan(counts, 0, "sum") + counts
    positions = build.iota(segments.size) + build.take(shifts, segments, 0, checked=False)
    return starts.size, segments, positions


def _known_segments(indices: Any, size: Size, name: str) -> tuple[Size, Value, Value]:
    length, starts = arguments.static_size(size, name), arguments.data(indices, np.int64)
    if starts.ndim != 1 or ((starts < 0) | (starts >= length)).any():
        raise BoundsError(f"{name} needs a vector of indices from 0 to {length - 1}")
    counts = np.maximum(np.diff(starts, append=length), 1)
    segments = np.repeat(np.arange(len(starts)), counts)
    positions = np.arange(len(segments)) + (starts - counts.cumsum() + counts)[segments]
    return len(starts), arguments.array(segments), arguments.array(positions)


METHODS: dict[str, Callable[..., Value]] = {
    "reduce": reductions.reduce,
    "accumulate": reductions.accumulate,
    "reduceat": reduceat,
}


def reduce_selection(
    function: FunctionEntry, selection: Selection, options: dict[str, Any]
) -> Value | Selection | None:
    """A reduction of `x[mask]` as one of `x` under `where`; None if it cannot be done so."""
    if function.name not in _MASKABLE or options.keys() & {"where", "out", "mean"}:
        return None
    x = selection.values
    axes = reductions.reduced_axes(options.get("axis"), x)
    if selection.axis not in axes:
        gone = 0 if options.get("keepdims") else sum(axis < selection.axis for axis in axes)
        return Selection(function.record(x, **options), selection.keep, selection.axis - gone)
    if function.name not in _EXTREMES or "initial" in options:
        result: Value = function.record(x, where=selection.mask, **options)
        return result
    neutral = reductions.identity_of(_EXTREMES[function.name], x.dtype)
    result = function.record(x, where=selection.mask, initial=neutral, **options)
    any_kept = build.reduce(selection.keep, [0], "max", keepdims=False)
    return require(any_kept, result, f"zero-size array to {function.name}, which has no identity")
