"""`ufunc.at`, and reductions of what a mask selects."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusion_mlir.frontends.numpy import arguments, indexing, keys, reductions, selections, ufuncs
from fusion_mlir.frontends.numpy.selections import Selection
from fusion_mlir.frontends.numpy.table import Function, refusal
from fusion_mlir.graph import build, dtypes
from fusion_mlir.graph.values import Value

_EXTREMES = {"np.max": "max", "np.amax": "max", "np.min": "min", "np.amin": "min"}
_TOTALS = ("sum", "prod", "mean", "var", "std")
_MASKABLE = {"np.any", "np.all", *_EXTREMES}
_MASKABLE |= {f"np.{prefix}{name}" for name in _TOTALS for prefix in ("", "nan")}


def at(ufunc: np.ufunc, x: Value, index: Any, *operands: Any) -> Value:
    """`x` after `ufunc.at(x, index, ...)`, in which a repeated index counts each time."""
    key = keys.parse(index, x.shape)
    if not key.arrays:
        # No place is named twice, so this is an ordinary update.
        old = indexing.read(x, key)

        def update(*inputs: Any) -> Value:
            return ufuncs.apply(ufunc, *map(arguments.array, inputs))

        new = update(old, *operands) if key.is_basic else None
        if new is None and (new := selections.elementwise(update, [old, *operands])) is None:
            raise refusal(f"np.{ufunc.__name__}.at with a mask and an array", "use np.where")
        return indexing.write(x, key, new)
    combiner = np.add if ufunc is np.subtract else ufunc
    kind = None if ufunc in (np.fmax, np.fmin) else reductions.kind_of(combiner, x.dtype)
    if kind is None or (ufunc.__name__.startswith("logical") and x.dtype != dtypes.BOOL):
        raise refusal(
            f"np.{ufunc.__name__}.at with an array of indices",
            "add, subtract, multiply, maximum and minimum are",
        )
    [operand] = operands
    if (chosen := selections.selection_of(operand)) is not None:
        values = chosen.values
    else:
        values = arguments.array(operand)
    carried = arguments.result_type(x, values)
    if x.dtype not in dtypes.FLOATS and carried != x.dtype:
        wraps = kind in ("sum", "prod") and carried in dtypes.INTEGERS
        if not wraps:
            raise refusal(
                f"np.{ufunc.__name__}.at of {values.dtype} into {x.dtype}", "cast it first"
            )
    values = values.astype(carried)
    values = -values if ufunc is np.subtract else values
    updates = values if chosen is None else Selection(values, chosen.keep, chosen.axis)
    return indexing.write(x.astype(carried), key, updates, kind).astype(x.dtype)


def reduce_selection(
    function: Function, chosen: Selection, options: dict[str, Any]
) -> Value | Selection | None:
    """A reduction of `x[mask]` as one of `x` under `where`; None if it cannot be done so."""
    if function.name not in _MASKABLE or options.keys() & {"where", "out", "mean"}:
        return None
    x = chosen.values
    axes = reductions.reduced_axes(options.get("axis"), x)
    if chosen.axis not in axes:
        gone = 0 if options.get("keepdims") else sum(axis < chosen.axis for axis in axes)
        return Selection(function.record(x, **options), chosen.keep, chosen.axis - gone)
    result: Value
    if function.name not in _EXTREMES or "initial" in options:
        result = function.record(x, where=chosen.mask, **options)
        return result
    neutral = dtypes.identity(_EXTREMES[function.name], x.dtype)
    result = function.record(x, where=chosen.mask, initial=neutral, **options)
    any_kept = build.reduce(chosen.keep, [0], "max", keepdims=False)
    return reductions.failing_unless(any_kept, result)
