"""Sequences of tensors, which are lists while the model is recorded."""

from __future__ import annotations

from fusion_mlir.errors import BoundsError
from fusion_mlir.frontends.numpy import joining
from fusion_mlir.frontends.onnx import known, shapes
from fusion_mlir.frontends.onnx.table import operator
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant
from fusion_mlir.ops import checks

# Each piece, and each turn of a loop, is recorded by itself.
MOST_PIECES = 4096


def unrolled(size: Size) -> int:
    length = known.fixed(size, "the length of the sequence")
    if length > MOST_PIECES:
        raise BoundsError(f"a sequence of {length} is longer than the limit of {MOST_PIECES}")
    return length


def _position(position: Value | None, length: int, last: int) -> int:
    place: int = last if position is None else known.number(position, "the position")
    if not -length <= place <= last:
        raise BoundsError(f"position {place} is out of range for a sequence of {length}")
    return place + length if place < 0 else place


@operator("SequenceEmpty", "SequenceConstruct")
def construct(*items: Value, dtype: int = 0) -> list[Value]:
    return list(items)


@operator("SequenceLength")
def length(items: list[Value]) -> Value:
    return constant(len(items), dtypes.INT64)


@operator("SequenceAt")
def at(items: list[Value], position: Value) -> Value:
    return items[_position(position, len(items), len(items) - 1)]


@operator("SequenceInsert")
def insert(items: list[Value], item: Value, position: Value | None = None) -> list[Value]:
    place = _position(position, len(items), len(items))
    return [*items[:place], item, *items[place:]]


@operator("SequenceErase")
def erase(items: list[Value], position: Value | None = None) -> list[Value]:
    place = _position(position, len(items), len(items) - 1)
    return [*items[:place], *items[place + 1 :]]


@operator("SplitToSequence")
def split(x: Value, split: Value | None = None, *, axis: int, keepdims: bool) -> list[Value]:
    axis = checks.axis(x, axis)
    if split is None:
        slices = shapes.pieces(x, axis, [1] * unrolled(x.shape[axis]))
        return slices if keepdims else [shapes.squeeze(each, [axis]) for each in slices]
    if split.ndim:
        return shapes.pieces(x, axis, known.sizes(split, "the split"))
    each = checks.size(known.size(split, "the split"), "the split", 1)
    count = unrolled(x.shape[axis] // each)
    rest = x.shape[axis] - each * count
    return shapes.pieces(x, axis, [each] * count + [rest] * (rest != 0))


@operator("ConcatFromSequence")
def concat(items: list[Value], *, axis: int, new_axis: bool) -> Value:
    checks.same_dtype(*items)
    return joining.stack(items, axis) if new_axis else shapes.concat(*items, axis=axis)
