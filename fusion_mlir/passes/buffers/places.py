"""Which elements of an array a functional update replaces, and the simplest update that does so.

A *place* is a view of the array, through slices, gathers and bijective views.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.shape_rules import inverse_permutation
from fusion_mlir.ir.sizes import Shape, Size, Symbol
from fusion_mlir.ir.updates import BIJECTIVE_VIEWS, UPDATES, base_of
from fusion_mlir.ir.values import Operation, Value, constant, record
from fusion_mlir.kernels import indices
from fusion_mlir.kernels.indices import Index

_PLACES = (*BIJECTIVE_VIEWS, "slice", "gather")


@attrs.frozen
class Write:
    """Combines `value` into `place` by `kind`, where `mask` holds. All three have one shape."""

    place: Value
    value: Value
    mask: Value | None = None
    kind: str = "assign"


def as_write(op: Operation, array: Value) -> Write:
    """The innermost write of an update whose base is a view of `array`."""
    base, given = base_of(op), op.attributes
    if op.name == "select":
        return Write(base, op.inputs[1], op.inputs[0])
    part = op.inputs[-1]
    if op.name == "store":
        place = build.slice_(base, given["starts"], part.shape, given["steps"])
        return Write(place, op.inputs[1], part)
    if op.name == "update_slice":
        place = build.slice_(base, given["starts"], part.shape, given["steps"])
    elif given["kind"] != "assign" and base.dtype != array.dtype:
        return Write(base, op.outputs[0])  # It computes on the same bits as another dtype.
    else:
        place = build.gather(base, op.inputs[1], given["axis"], checked=given["checked"])
        if given["kind"] != "assign" or part.shape[given["axis"]] != 1:
            return Write(place, part, kind=given["kind"])  # Its indices may repeat.
    # `x[i][j] = v` replaces the row by an update of that same row.
    inner = part.defining_op
    while inner is not None and inner.name in BIJECTIVE_VIEWS:
        inner = inner.inputs[0].defining_op
    if inner is not None and inner.name in UPDATES:
        address = _address(part, array, inner)
        if address is not None and address == _address(place, array):
            return as_write(inner, array)
    return Write(place, part)


def is_identity(view: Value, array: Value) -> bool:
    """Whether `view` is all of `array`, unchanged."""
    return view.spec == array.spec and _address(view, array) == _address(array, array)


def same_view(view: Value, array: Value, other: Value, *, bits: bool = True) -> Value:
    """What `view` is of `array`, of `other`; without its bitcasts, unless `bits`."""
    for op in reversed(list(_views(view, array))):
        if op.name != "bitcast" or bits:
            other = record(op.name, other, *op.inputs[1:], **op.attributes)
    return other


def marked(write: Write, array: Value, marks: Value | None) -> Value:
    """A mask of the array's shape, in which the elements of `write` have been set too."""
    if marks is None:
        marks = build.full(array.shape, False, dtypes.BOOL)
    set_ = build.full(write.place.shape, True, dtypes.BOOL)
    return _updated(Write(write.place, set_, write.mask), array, marks, None, False)


def written(
    write: Write, array: Value, condition: Value | None = None, *, in_place: bool = False
) -> Value:
    """`array` after the write. One `in_place` happens only if `condition`, of rank 0, holds."""
    write = attrs.evolve(write, value=write.value.bitcast(array.dtype))
    return _updated(write, array, array, condition, in_place)


def _updated(
    write: Write, array: Value, target: Value, condition: Value | None, in_place: bool
) -> Value:
    """`target`, which has the shape of `array`, with the write made in it."""
    write = _without_outer_views(write, array)
    place, value, mask = write.place, write.value, write.mask
    if (part := _as_slice(place, array)) is not None:
        x, update = target.reshape(part.whole), part.arranged(value)
        mask = None if mask is None else part.arranged(mask)
        if in_place:
            mask = _both(mask, condition).broadcast_to(update.shape)
            stored = record("store", x, update, mask, starts=part.starts, steps=part.steps)
            return stored.reshape(array.shape)
        if mask is not None:
            update = build.select(
                mask, update, build.slice_(x, part.starts, part.counts, part.steps)
            )
        return build.update_slice(x, update, part.starts, part.steps).reshape(array.shape)
    op = place.defining_op
    assert op is not None
    if op.name == "gather" and all(each.name == "reshape" for each in _views(op.inputs[0], array)):
        x, where = target.reshape(op.inputs[0].shape), op.inputs[1]
        axis, checked = op.attributes["axis"], op.attributes["checked"] and mask is None
    else:
        # A gather gives 0 for a bad index, so the addresses count from 1 until it is done.
        numbers = (build.iota(array.size) + 1).reshape(array.shape)
        x, where = target.reshape([array.size]), same_view(place, array, numbers, bits=False) - 1
        axis, checked = 0, False
    if mask is not None or condition is not None:
        where = build.select(_both(mask, condition), where.astype(dtypes.INT64), -1)
    if x.ndim == 1:
        where, value = where.reshape([where.size]), value.reshape([value.size])
    return build.scatter(x, where, value, axis, write.kind, checked=checked).reshape(array.shape)


def _both(first: Value | None, second: Value | None) -> Value:
    present = [mask for mask in (first, second) if mask is not None]
    return functools.reduce(operator.and_, present) if present else constant(True, dtypes.BOOL)


def _views(view: Value, array: Value) -> Iterator[Operation]:
    """The operations from `view` back to `array`."""
    while view is not array:
        assert view.defining_op is not None
        yield view.defining_op
        view = view.defining_op.inputs[0]


def _without_outer_views(write: Write, array: Value) -> Write:
    """The same write, to a place that is the array itself, a slice or a gather."""
    place, operands = write.place, [write.value, write.mask]
    for op in _views(place, array):
        if op.name not in BIJECTIVE_VIEWS:
            break
        [place] = op.inputs
        axes = inverse_permutation(op.attributes.get("axes", ()))
        operands = [
            x if x is None else x.permute(axes) if axes else x.reshape(place.shape)
            for x in operands
        ]
    value, mask = operands
    assert value is not None
    return Write(place, value, mask, write.kind)


def _descend(view: Value, array: Value, through: Operation | None) -> Iterator[tuple[Value, Index]]:
    """Each value from `view` down to `array`, with the index there of one generic element.

    It ends early at anything but a place's operations, or the update `through`.
    """
    index = indices.index_of(indices.variables_for(view.shape))
    yield view, index
    while view is not array and (op := view.defining_op) is not None:
        if op is not through and op.name not in _PLACES:
            return
        view = base_of(op)
        if op.name == "gather":
            # Indices that are one value, read at one position, name one element.
            axis, at = op.attributes["axis"], (id(op.inputs[1]), index)
            index = (*index[:axis], Symbol(f"?{at}", view.shape[axis]).expr, *index[axis + 1 :])
        elif op is not through and op.name != "bitcast":
            index = indices.sources(op, index)[0].index
        yield view, index


def _address(view: Value, array: Value, through: Operation | None = None) -> Size | None:
    *_, (last, index) = _descend(view, array, through)
    return indices.flatten(index, array.shape) if last is array else None


class _StridedSlice(NamedTuple):
    """A slice of the array, once that is reshaped to `whole`."""

    whole: Shape
    starts: Shape
    counts: Shape
    steps: tuple[int, ...]
    axes: Sequence[int]  # Those of the place, in the order in which the slice has them.

    def arranged(self, value: Value) -> Value:
        rest = [axis for axis in range(value.ndim) if axis not in self.axes]
        return value.permute([*self.axes, *rest]).reshape(self.counts)


def _as_slice(place: Value, array: Value) -> _StridedSlice | None:
    views = list(_views(place, array))
    if any(op.name == "gather" for op in views):
        return None
    variables = indices.variables_for(place.shape)
    levels = list(_descend(place, array, None))
    candidates = [(array.shape, levels[-1][1])]
    for op, (view, index) in zip(reversed(views), reversed(levels[:-1]), strict=True):
        if op.name not in ("reshape", "bitcast"):
            break
        candidates.append((view.shape, index))
    candidates.append(((array.size,), (indices.flatten(levels[-1][1], array.shape),)))
    return next(filter(None, (_slice_at(*each, variables) for each in candidates)), None)


def _slice_at(whole: Shape, index: Index, variables: Sequence[Symbol]) -> _StridedSlice | None:
    """The slice, if each axis is `start + step * variable` with a variable of its own."""
    starts, counts, steps, axes = [], [], [], list[int]()
    for position in index:
        used = [variable for variable in variables if variable in sizes.symbols_of(position)]
        step, start = (sizes.linear_in(position, used[0]) or (0, 0)) if used else (1, position)
        if not isinstance(step, int) or not step or sizes.symbols_of(start) & {*variables}:
            return None
        starts.append(start)
        steps.append(step)
        counts.append(indices.count(used))
        axes += map(variables.index, used)
    if sorted(axes) != [axis for axis, variable in enumerate(variables) if variable.extent != 1]:
        return None
    return _StridedSlice(whole, tuple(starts), tuple(counts), tuple(steps), axes)
