"""`x[key]` and `x[key] = update`. A write is functional: it returns the updated array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fusion_mlir.autodiff.axes import inverse
from fusion_mlir.errors import BoundsError, ShapeError
from fusion_mlir.frontends.numpy import arguments, keys, selections
from fusion_mlir.frontends.numpy.keys import IndexKey
from fusion_mlir.frontends.numpy.selections import Selection
from fusion_mlir.ir import bounds, build, dtypes, sizes
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.values import Value, broadcast_shapes


@attrs.frozen
class AxisIndices:
    """Indices into one axis. If `checked`, they need a bounds check at run time."""

    indices: Value
    checked: bool
    # For indices that a mask selected: which are valid. The others are 0.
    keep: Value | None = None


def wrapped(index: Any, length: Size, axis: int = 0) -> AxisIndices:
    """An array of indices, with the negative ones counted from the end."""
    if isinstance(index, np.ndarray):
        if index.size:
            for extreme in (index.min(), index.max()):
                keys.position(int(extreme), length, axis)
        if not (index < 0).any():
            return AxisIndices(arguments.array(index.astype(np.int64)), checked=False)
        index = arguments.array(index)
    if index.dtype in dtypes.UNSIGNED:
        return AxisIndices(index, checked=True)
    index = index.astype(dtypes.INT64)
    return AxisIndices(build.select(index < 0, index + length, index), checked=True)


def _linearized(arrays: Sequence[Any], lengths: Shape) -> AxisIndices:
    """Row-major linear indices into axes of `lengths`, from one index array per axis."""
    selection = next((x for x in arrays if isinstance(x, Selection)), None)
    if selection is not None:
        full = [selections.unmasked(x, selection) for x in arrays]
        # The indices that are masked out become 0, which an empty axis does not have.
        if any(x is None or x.ndim > 1 for x in full) or bounds.from_data(*lengths):
            arrays, selection = list(map(selections.as_value, arrays)), None
        else:
            arrays = [build.select(selection.keep, x, 0) for x in full]
    each = [wrapped(x, length) for x, length in zip(arrays, lengths, strict=True)]
    keep = None if selection is None else selection.keep
    if len(each) == 1:
        return attrs.evolve(each[0], keep=keep)
    try:
        broadcast_shapes(*(places.indices.shape for places in each))
    except ShapeError as error:
        raise BoundsError(f"the index arrays do not fit each other: {error}") from None
    flat, valid = None, None
    for places, length in zip(each, lengths, strict=True):
        index = places.indices.astype(dtypes.INT64)
        flat = index if flat is None else flat * length + index
        if places.checked:
            inside = (index >= 0) & (index < length)
            valid = inside if valid is None else valid & inside
    assert flat is not None
    return AxisIndices(
        flat if valid is None else build.select(valid, flat, -1), valid is not None, keep
    )


@attrs.frozen
class _MergedAxes:
    """A view whose advanced-indexed axes are collapsed into `axis`. `restore` undoes that."""

    value: Value
    axis: int
    restore: Callable[[Value], Value]


def _merge(view: Value, key: IndexKey) -> _MergedAxes:
    if key.mask is None:
        indexed = list(key.arrays)
    else:
        indexed = list(range(key.mask[1], key.mask[1] + key.mask[0].ndim))
    axis = key.position
    others = [each for each in range(view.ndim) if each not in indexed]
    order = [*others[:axis], *indexed, *others[axis:]]
    apart = view.permute(order)
    end = axis + len(indexed)
    shape = (*apart.shape[:axis], sizes.product(apart.shape[axis:end]), *apart.shape[end:])
    return _MergedAxes(
        apart.reshape(shape), axis, lambda x: x.reshape(apart.shape).permute(inverse(order))
    )


def _key_indices(key: IndexKey) -> AxisIndices:
    return _linearized(list(key.arrays.values()), tuple(key.shape[axis] for axis in key.arrays))


def _sliced(x: Value, key: IndexKey) -> Value:
    return build.slice_(x, key.starts, key.counts, key.steps).reshape(key.shape)


def read(x: Value, key: IndexKey) -> Value | Selection:
    view = _sliced(x, key)
    if key.is_basic:
        return view
    merged = _merge(view, key)
    if key.mask is not None:
        selection = Selection(merged.value, arguments.flattened(key.mask[0]), merged.axis)
        if x.dtype not in dtypes.FLOATS:
            return selection
        # Masked-out elements become 1, which keeps `np.log(x[x > 0])` off its slow path.
        return attrs.evolve(selection, values=build.select(selection.mask, selection.values, 1))
    places = _key_indices(key)
    taken = build.take(merged.value, places.indices, merged.axis, checked=places.checked)
    return taken if places.keep is None else Selection(taken, places.keep, merged.axis)


def write(x: Value, key: IndexKey, update: Any, kind: str = "assign") -> Value:
    """`x` after `x[key] = update`; or after another `kind` of scatter, as in `ufunc.at`."""
    if key.is_basic:
        assert kind == "assign"
        update = arguments.element(update, x.dtype)
        view = arguments.broadcast_for_assignment(
            arguments.converted(update, x.dtype), tuple(key.shape)
        )
    else:
        merged = _merge(_sliced(x, key), key)
        if key.mask is None:
            view = merged.restore(_scattered(merged, _key_indices(key), update, kind))
        else:
            assert kind == "assign"
            old = Selection(merged.value, arguments.flattened(key.mask[0]), merged.axis)
            view = merged.restore(build.select(old.mask, _masked_update(update, old), old.values))
    return overwritten(x, view.reshape(key.counts), key.starts, key.steps)


def overwritten(x: Value, update: Value, starts: Sequence[Size], steps: Sequence[int]) -> Value:
    """`update_slice`, with no dependence on `x` if the update covers all of it."""
    if update.shape == x.shape and all(step == 1 for step in steps):
        return update
    return x if 0 in update.shape else build.update_slice(x, update, starts, steps)


def _masked_update(update: Any, target: Selection) -> Value:
    full = selections.spread(update, target)
    return arguments.broadcast_for_assignment(
        arguments.converted(full, target.values.dtype), target.values.shape
    )


def _scattered(merged: _MergedAxes, places: AxisIndices, update: Any, kind: str) -> Value:
    x, axis, indices = merged.value, merged.axis, places.indices
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if places.keep is None:
        updates = arguments.converted(selections.as_value(update), x.dtype)
        updates = arguments.broadcast_for_assignment(updates, shape)
        return build.put(x, indices, updates, axis, kind, checked=places.checked)
    # Indices count from 1, so that 0 stands for a masked-out update; bad ones stay out of bounds.
    updates = _masked_update(update, Selection(build.full(shape, 0, x.dtype), places.keep, axis))
    indices = indices.astype(dtypes.INT64)
    indices = build.select(places.keep, build.select(indices < 0, indices, indices + 1), 0)
    # The gather checks them, and the scatter skips what it turns into -1.
    checked = build.take(build.iota(x.shape[axis] + 1), indices, 0) - 1
    return build.put(x, checked, updates, axis, kind, checked=False)


def index(x: Value, *key: Any) -> Value:
    """`x[key]`, for a key without masks."""
    result = read(x, keys.parse(key, x.shape))
    assert isinstance(result, Value)
    return result


def section(x: Value, axis: int, start: Any, stop: Any, step: int = 1) -> Value:
    """`x[start:stop:step]` along one axis."""
    return build.narrow(x, axis, *keys.bounds(slice(start, stop, step), x.shape[axis]))
