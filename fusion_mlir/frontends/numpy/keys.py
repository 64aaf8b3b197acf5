"""Parses a subscript into its basic part (a strided slice) and its advanced part (arrays)."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from fusion_mlir.errors import ArgumentError, BoundsError
from fusion_mlir.frontends.numpy import arguments, extents
from fusion_mlir.frontends.numpy.selections import Selection, selection_of
from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.bounds import from_data, loop_indices
from fusion_mlir.ir.sizes import Expr, Shape, Size
from fusion_mlir.ir.values import Value, constant
from fusion_mlir.ops.common import along

_INVALID = "only integers, slices, `...`, None and integer or boolean arrays are valid indices"


@attrs.define
class IndexKey:
    """A parsed subscript: a strided slice, a reshape to `shape`, then advanced indexing."""

    starts: list[Size] = attrs.Factory(list)
    counts: list[Size] = attrs.Factory(list)
    steps: list[int] = attrs.Factory(list)
    shape: list[Size] = attrs.Factory(list)
    # By axis of `shape`: an ndarray, a value or a selection of integers.
    arrays: dict[int, Any] = attrs.Factory(dict)
    # A mask that is known only at run time, and the first axis of `shape` that it covers.
    mask: tuple[Value, int] | None = None
    # The first result axis of the broadcast index arrays.
    position: int = 0

    @property
    def is_basic(self) -> bool:
        return not self.arrays and self.mask is None

    def _slice(self, start: Size, count: Size, step: int = 1, *, kept: bool = True) -> None:
        self.starts.append(start)
        self.counts.append(count)
        self.steps.append(step)
        if kept:
            self.shape.append(count)


def parse(key: Any, shape: Shape) -> IndexKey:
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    items = _without_extra_masks(items)
    used = sum(map(_axes_used, items))
    if used > len(shape):
        raise BoundsError(
            f"too many indices: the array is {len(shape)}-dimensional, but {used} were indexed"
        )
    ellipses = sum(item is ... for item in items)
    if ellipses > 1:
        raise BoundsError("an index can only have a single ellipsis")
    parsed = IndexKey()
    advanced: list[tuple[int, int]] = []  # Each advanced item's position in the key and result.
    for place, item in enumerate(items if ellipses else [*items, ...]):
        axis = len(parsed.starts)
        if item is None:
            parsed.shape.append(1)
        elif item is ...:
            for length in shape[axis : axis + len(shape) - used]:
                parsed._slice(0, length)
        elif isinstance(item, slice):
            parsed._slice(*bounds(item, shape[axis]))
        elif isinstance(item, int | Expr) and not _is_inside_at_every_step(item, shape[axis]):
            return parse((*items[:place], constant(item, dtypes.INT64), *items[place + 1 :]), shape)
        else:
            advanced.append((place, len(parsed.shape)))
            _add_advanced(parsed, item, shape)
    if advanced and advanced[-1][0] - advanced[0][0] == len(advanced) - 1:
        parsed.position = advanced[0][1]
    return parsed


def _is_inside_at_every_step(index: Size, length: Size) -> bool:
    """If a loop's index is involved and this cannot be shown, each step has to check for itself."""
    if not loop_indices(index, length):
        return True
    if guards.decide(0, "<=", index):
        return bool(guards.decide(index + 1, "<=", length))
    return bool(guards.decide(index, "<=", -1) and guards.decide(-length, "<=", index))


def _add_advanced(parsed: IndexKey, item: Any, shape: Shape) -> None:
    axis, first = len(parsed.starts), len(parsed.shape)
    if isinstance(item, int | Expr):
        parsed._slice(position(item, shape[axis], axis), 1, kept=False)
    elif not _is_mask(item):
        parsed.arrays[first] = item
        parsed._slice(0, shape[axis])
    else:
        covered = shape[axis : axis + item.ndim]
        message = f"a boolean index of shape {item.shape} does not match the sizes {covered}"
        for found, length in zip(item.shape, covered, strict=True):
            _require(found, "==", length, message)
            parsed._slice(0, length)
        if item.ndim == 0:
            parsed.shape.append(1)
        if isinstance(item, Value):
            parsed.mask = item.broadcast_to(covered or (1,)), first
        else:
            parsed.arrays.update(enumerate(np.nonzero(np.atleast_1d(item)), first))


def _item(item: Any) -> Any:
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if hasattr(type(item), "__fusion_indices__"):
        return item.__fusion_indices__()
    if (selection := selection_of(item)) and selection.values.dtype in dtypes.INTEGERS:
        return selection
    if arguments.weak_type(item) is int or issubclass(type(item), np.integer):
        return arguments.size(item)
    if arguments.weak_type(item) is float or isinstance(item, str):
        raise BoundsError(_INVALID)
    if arguments.is_data(item):
        empty_list = isinstance(item, list | tuple | range) and np.size(item) == 0
        index: Any = arguments.data(item, np.intp if empty_list else None)
    else:
        index = arguments.array(item)
    if index.dtype.kind not in "biu":
        raise BoundsError(_INVALID)
    return index


def _is_mask(item: Any) -> bool:
    return isinstance(item, Value | np.ndarray) and item.dtype == dtypes.BOOL


def _axes_used(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _without_extra_masks(items: list[Any]) -> list[Any]:
    """Replaces a run-time mask by its `nonzero` indices, if there are other index arrays."""
    if sum(isinstance(item, Value | np.ndarray | Selection) for item in items) < 2:
        return items
    expanded: list[Any] = []
    for item in items:
        expanded += nonzero(item) if isinstance(item, Value) and _is_mask(item) else [item]
    return expanded


def nonzero(mask: Value) -> list[Selection]:
    if mask.ndim == 0:
        raise ArgumentError("nonzero needs an array of at least one dimension")
    keep = arguments.flattened(mask)
    grids = (
        along(build.iota(length), axis, mask.ndim).broadcast_to(mask.shape)
        for axis, length in enumerate(mask.shape)
    )
    return [Selection(arguments.flattened(grid), keep, 0) for grid in grids]


def _require(left: Size, relation: str, right: Size, message: str) -> None:
    guards.require(left, relation, right, message, BoundsError)


def position(index: Size, length: Size, axis: int) -> Size:
    """An integer index, bounds-checked and made non-negative."""
    if type(index) is int and type(length) is int and -length <= index < length:
        return index % length
    place = index + length if arguments.is_negative(index) else index
    message = f"index {index} is out of bounds for axis {axis} with size {length}"
    _require(0, "<=", place, message)
    _require(place + 1, "<=", length, message)
    return place


def bounds(item: slice, length: Size) -> tuple[Size, Size, int]:
    """The start, count and step of a slice."""
    if item.start is None and item.stop is None and item.step is None:
        return 0, length, 1
    step = 1 if item.step is None else arguments.integer(item.step)
    if step == 0:
        raise ArgumentError("slice step cannot be zero")
    ends = (item.start, item.stop)
    start, stop = (None if end is None else arguments.size_or_value(end) for end in ends)
    if isinstance(start, Value) or isinstance(stop, Value):
        return *extents.slice_bounds(start, stop, step, length), step
    if not from_data(length, start or 0, stop or 0):
        return _known_bounds(start, stop, step, length)
    if all(guards.decide(end or 0, "<=", -1) is not None for end in (start, stop)):
        first, count, step = _clamped_bounds(start, stop, step, length)
        places = (first, first + (count - 1) * step)[:: 1 if step > 0 else -1]
        if guards.holds(0, "<=", places[0]) and guards.holds(places[1] + 1, "<=", length):
            return first, count, step
    return *extents.slice_bounds(start, stop, step, length), step


def _known_bounds(
    start: Size | None, stop: Size | None, step: int, length: Size
) -> tuple[Size, Size, int]:
    if not (isinstance(length, Expr) or isinstance(start, Expr) or isinstance(stop, Expr)):
        places = range(length)[start:stop:step]
        return places.start if places else 0, len(places), step if len(places) > 1 else 1
    if (start or 0, stop, step) in ((0, 1, 1), (-1, None, 1)) and guards.decide(
        1, "<=", length
    ) is None:
        # `x[:1]` is usually broadcast, which needs a static size of 1.
        return position(start or 0, length, 0), 1, 1
    return _clamped_bounds(start, stop, step, length)


def _clamped_bounds(
    start: Size | None, stop: Size | None, step: int, length: Size
) -> tuple[Size, Size, int]:
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(end: Size | None, default: Size) -> Size:
        if end is None:
            return default
        if arguments.is_negative(end):
            return guards.larger(end + length, low)
        return guards.smaller(end, high)

    if step > 0:
        first = clamped(start, low)
        span = clamped(stop, high) - first
    else:
        first = clamped(start, high)
        span = first - clamped(stop, low)
    return first, sizes.ceildiv(guards.larger(span, 0), abs(step)), step
