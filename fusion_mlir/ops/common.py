"""Small compositions that several modules of operations share."""

from __future__ import annotations

from fusion_mlir.ir import build, dtypes, guards
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operand, Value, elementwise


def widened(x: Value) -> Value:
    """16-bit floats as float32, so that a composed operation rounds only once, at its end."""
    return x.astype(dtypes.accumulator(x.dtype))


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return elementwise("min", elementwise("max", x, low), high)


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along `axis` of a tensor of this rank."""
    return vector.reshape(replace((1,) * rank, axis, vector.size))


def split_axis(x: Value, axis: int, *parts: Size) -> Value:
    return x.reshape((*x.shape[:axis], *parts, *x.shape[axis + 1 :]))


def merge_axes(x: Value, axis: int) -> Value:
    """Joins `axis` and the one after it."""
    return x.reshape((*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def pad_axis(x: Value, axis: int, low: Size, high: Size, fill: Operand = 0) -> Value:
    none = (0,) * x.ndim
    return build.pad(x, replace(none, axis, low), replace(none, axis, high), fill)


def fit_axis(x: Value, axis: int, start: Size, count: Size) -> Value:
    """`count` elements from `start`, zero-padded beyond the end of `x`."""
    missing = guards.larger(start + count - x.shape[axis], 0)
    return build.narrow(pad_axis(x, axis, 0, missing), axis, start, count)


def reverse_axis(x: Value, axis: int) -> Value:
    return build.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def repeat_each(x: Value, axis: int, times: Size) -> Value:
    """`[a, b]` as `[a, a, b, b]`."""
    single = split_axis(x, axis, x.shape[axis], 1)
    return merge_axes(single.broadcast_to(replace(single.shape, axis + 1, times)), axis)


def sum_runs(x: Value, axis: int, count: Size, length: Size) -> Value:
    """The sums of `count` consecutive runs of `length` elements: the adjoint of `repeat_each`."""
    return build.reduce(split_axis(x, axis, count, length), [axis + 1], "sum", keepdims=False)
