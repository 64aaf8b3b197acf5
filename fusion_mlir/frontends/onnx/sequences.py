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

# Each item of a sequence, and each iteration of a loop, adds its own operations to the graph.
MAX_UNROLL = 4096


def unroll_count(size: Size) -> int:
    length = known.static_size(size, "the length of the sequence")
    if length > MAX_UNROLL:
        raise BoundsError(f"a sequence of {length} is longer than the limit of {MAX_UNROLL}")
    return length


def _position(position: Value | None, length: int, last: int) -> int:
    index: int = last if position is None else known.number(position, "the position")
    if not -length <= index <= last:
        raise BoundsError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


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
    index = _position(position, len(items), len(items))
    return [*items[:index], item, *items[index:]]


@operator("SequenceErase")
def erase(items: list[Value], position: Value | None = None) -> list[Value]:
    index = _position(position, len(items), len(items) - 1)
    return [*items[:index], *items[index + 1 :]]


@operator("SplitToSequence")
def split(x: Value, split: Value | None = None, *, axis: int, keepdims: bool) -> list[Value]:
    axis = checks.axis(x, axis)
    if split is None:
        slices = shapes.split_into(x, axis, [1] * unroll_count(x.shape[axis]))
        return slices if keepdims else [shapes.squeeze(each, [axis]) for each in slices]
    if split.ndim:
        return shapes.split_into(x, axis, known.sizes(split, "the split"))
    each = checks.size(known.size(split, "the split"), "the split", 1)
    count = unroll_count(x.shape[axis] // each)
    rest = x.shape[axis] - each * count
    return shapes.split_into(x, axis, [each] * count + [rest] * (rest != 0))


@operator("ConcatFromSequence")
def concat(items: list[Value], *, axis: int, new_axis: bool) -> Value:
    checks.same_dtype(*items)
    return joining.stack(items, axis) if new_axis else shapes.concat(*items, axis=axis)
