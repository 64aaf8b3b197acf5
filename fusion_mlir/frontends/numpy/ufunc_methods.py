"""`ufunc.at`, `ufunc.reduceat`, and reductions of what a mask selects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.errors import BoundsError
from fusion_mlir.frontends.numpy import arguments, indexing, keys, reductions, selections, ufuncs
from fusion_mlir.frontends.numpy.indexing import section
from fusion_mlir.frontends.numpy.selections import Selection
from fusion_mlir.frontends.numpy.table import FunctionEntry, refusal
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.values import Value

_LOGICAL = (np.logical_and, np.logical_or)
_EXTREMES = {"np.max": "max", "np.amax": "max", "np.min": "min", "np.amin": "min"}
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
    if key.mask is not None:  # It names no place twice, so this is an ordinary update.
        new = selections.elementwise(update, [indexing.read(x, key), *operands])
        if new is None:
            raise refusal(f"np.{ufunc.__name__}.at with a mask and an array", "use np.where")
        return indexing.write(x, key, new)
    scattered = _at_by_scatter(ufunc, x, key, *operands) if len(operands) == 1 else None
    return _at_by_rounds(ufunc, x, key, operands) if scattered is None else scattered


def _at_by_scatter(ufunc: np.ufunc, x: Value, key: keys.Key, operand: Any) -> Value | None:
    kind = reductions.kind_of(np.add if ufunc is np.subtract else ufunc, x.dtype)
    chosen = selections.selection_of(operand)
    values = arguments.array(operand) if chosen is None else chosen.values
    if ufunc in _LOGICAL:
        values = values.astype(dtypes.BOOL)
    carried = arguments.result_type(x, values)
    # NumPy casts back after every step. For wrapping sums, once at the end comes to the same.
    wraps = kind in ("sum", "prod") and carried in dtypes.INTEGERS and x.dtype != dtypes.BOOL
    if kind is None or not (carried == x.dtype or x.dtype in dtypes.FLOATS or wraps):
        return None
    if ufunc in (np.fmax, np.fmin) or (ufunc in _LOGICAL and x.dtype != dtypes.BOOL):
        return None
    carried = x.dtype if wraps else carried
    values = -values.astype(carried) if ufunc is np.subtract else values.astype(carried)
    updates = values if chosen is None else Selection(values, chosen.keep, chosen.axis)
    return indexing.write(x.astype(carried), key, updates, kind).astype(x.dtype)


def _at_by_rounds(ufunc: np.ufunc, x: Value, key: keys.Key, operands: tuple[Any, ...]) -> Value:
    """Any ufunc, in rounds of which none names a place twice."""
    name = f"np.{ufunc.__name__}.at"
    named = indexing.read(build.iota(x.size).reshape(x.shape), key)
    if isinstance(named, Selection):
        raise refusal(f"{name} with indices that a mask selects", "use np.where")
    flat, places = arguments.flattened(x), arguments.flattened(named)
    others = [arguments.flattened(arguments.array(y).broadcast_to(named.shape)) for y in operands]
    count = arguments.static(places.size, name)
    if (
        ufunc in reductions.REORDERABLE
        and others[0].dtype == x.dtype
        and ufunc is not np.logical_xor
    ):
        places, totals = _running_totals(ufunc, places, others[0], count)
        rounds = [(places, [totals])]
    else:
        reductions.check_unrolled(count, name)
        rounds = [
            (build.narrow(places, 0, i, 1), [build.narrow(y, 0, i, 1) for y in others])
            for i in range(count)
        ]
    for where, values in rounds:
        new = ufuncs.apply(ufunc, build.take(flat, where, 0, checked=False), *values)
        flat = build.put(flat, where, new.astype(x.dtype), 0, "assign", checked=False)
    return flat.reshape(x.shape)


def _running_totals(
    ufunc: np.ufunc, places: Value, values: Value, count: int
) -> tuple[Value, Value]:
    """The places in order, each with all of its values so far. The last, which wins, has all."""
    places, order = build.sort(places, 0)
    totals = build.take(values, order, 0, checked=False)
    for reach in (1 << bit for bit in range(max(count - 1, 0).bit_length())):
        earlier, later = section(totals, 0, 0, -reach), section(totals, 0, reach, None)
        same = section(places, 0, 0, -reach).equals(section(places, 0, reach, None))
        joined = build.select(same, ufuncs.apply(ufunc, earlier, later), later)
        totals = build.concat([section(totals, 0, 0, reach), joined], 0)
    return places, totals


def reduceat(
    ufunc: np.ufunc, a: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Value:
    name = f"np.{ufunc.__name__}.reduceat"
    x = reductions.carried(ufunc, arguments.array(a), dtype, out)
    axis, kind = arguments.axis(axis, x.ndim), reductions.kind_of(ufunc, x.dtype)
    if kind is None or ufunc in (np.fmax, np.fmin):
        raise refusal(name, "add, multiply, maximum, minimum, logical_and and logical_or have it")
    length, starts = arguments.static(x.shape[axis], name), arguments.data(indices, np.int64)
    if starts.ndim != 1 or ((starts < 0) | (starts >= length)).any():
        raise BoundsError(f"{name} needs a vector of indices from 0 to {length - 1}")
    counts = np.maximum(np.diff(starts, append=length), 1)
    owners = np.repeat(np.arange(len(starts)), counts)
    places = np.arange(len(owners)) + (starts - counts.cumsum() + counts)[owners]
    empty = build.full(replace(x.shape, axis, len(starts)), dtypes.identity(kind, x.dtype), x.dtype)
    members = build.take(x, arguments.array(places), axis, checked=False)
    return build.put(empty, arguments.array(owners), members, axis, kind, checked=False)


METHODS: dict[str, Callable[..., Value]] = {
    "reduce": reductions.reduce,
    "accumulate": reductions.accumulate,
    "reduceat": reduceat,
}


def reduce_selection(
    function: FunctionEntry, chosen: Selection, options: dict[str, Any]
) -> Value | Selection | None:
    """A reduction of `x[mask]` as one of `x` under `where`; None if it cannot be done so."""
    if function.name not in _MASKABLE or options.keys() & {"where", "out", "mean"}:
        return None
    x = chosen.values
    axes = reductions.reduced_axes(options.get("axis"), x)
    if chosen.axis not in axes:
        gone = 0 if options.get("keepdims") else sum(axis < chosen.axis for axis in axes)
        return Selection(function.record(x, **options), chosen.keep, chosen.axis - gone)
    if function.name not in _EXTREMES or "initial" in options:
        result: Value = function.record(x, where=chosen.mask, **options)
        return result
    neutral = dtypes.identity(_EXTREMES[function.name], x.dtype)
    result = function.record(x, where=chosen.mask, initial=neutral, **options)
    any_kept = build.reduce(chosen.keep, [0], "max", keepdims=False)
    return reductions.failing_unless(any_kept, result)
