"""Data movement that depends only on shapes: reshapes, transposes, slices and joins."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from fusion_mlir.autodiff.axes import swap
from fusion_mlir.errors import ArgumentError, AxisError, ShapeError
from fusion_mlir.ir import build, guards, sizes
from fusion_mlir.ir.dtypes import ALL
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operand, Value
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import merge_axes, reverse_axis, split_axis
from fusion_mlir.ops.registry import operation


@operation(ALL)
def reshape(input: Value, shape: Sequence[Size]) -> Value:
    """The same elements in row-major order. One size may be -1, for whatever is left."""
    target = [checks.size(size, "a size", -1) for size in checks.listed(shape)]
    if -1 in target:
        known = sizes.product(size for size in target if size != -1)
        if target.count(-1) > 1 or known == 0:
            raise ShapeError(f"cannot reshape {input.shape} into {tuple(target)}")
        target[target.index(-1)] = input.size // known
    return input.reshape(target)


@operation(ALL)
def swap_dims(input: Value, dim1: int, dim2: int) -> Value:
    """Exchanges two axes."""
    return swap(input, checks.axis(input, dim1), checks.axis(input, dim2))


@operation(ALL)
def permute(input: Value, axes: Sequence[int]) -> Value:
    """Axis `i` of the result is axis `axes[i]` of `input`."""
    return input.permute([checks.axis(input, axis) for axis in checks.listed(axes)])


@operation(ALL)
def flip(input: Value, axes: Sequence[int]) -> Value:
    """Reverses each of `axes`."""
    chosen = [checks.axis(input, axis) for axis in checks.listed(axes)]
    if len(set(chosen)) < len(chosen):
        raise AxisError(f"axes {reprlib.repr(axes)} name an axis twice")
    for axis in chosen:
        input = reverse_axis(input, axis)
    return input


@operation(ALL)
def expand(input: Value, shape: Sequence[Size]) -> Value:
    """Broadcasts to `shape`, aligned at the right. A size of -1 keeps the axis as it is."""
    target = [checks.size(size, "a size", -1) for size in checks.listed(shape)]
    for back, size in enumerate(reversed(input.shape[-len(target) :] if target else ()), 1):
        if target[-back] == -1:
            target[-back] = size
    return input.broadcast_to(target)


@operation(ALL)
def unfold(input: Value, dim: int, size: Size, step: int) -> Value:
    """Axis `dim` counts windows `step` apart, and a new last axis runs inside one."""
    length, stride = checks.size(size, "size"), checks.whole(step, "step", 1)
    return build.window(input, checks.axis(input, dim), length, stride)


@operation(ALL)
def slice_(tensor: Value, ranges: Sequence[Any]) -> Value:
    """A `slice` or `(start, end, step)` per axis; a negative step walks down from `end - 1`.

    The interval is fixed before the step's sign matters, so `(2, 8, -2)` picks 7, 5 and 3.
    """
    return build.slice_(tensor, *_region(tensor, ranges))


@operation(ALL)
def slice_assign(tensor: Value, ranges: Sequence[Any], value: Value) -> Value:
    """`tensor` with `value` in the places that `slice` would read, in the same order."""
    starts, shape, steps = _region(tensor, ranges)
    checks.same_dtype(tensor, value)
    if 0 in shape and value.size == 0:
        return tensor
    return build.update_slice(tensor, checks.shaped(value, shape, "value"), starts, steps)


def bounds(entry: Any) -> tuple[Size, Size | None, int]:
    """The start, end and step of one of `ranges`."""
    match entry:
        case slice() | range():
            start, end, step = entry.start, entry.stop, entry.step
        case Mapping() if "start" in entry and "end" in entry:
            start, end, step = entry["start"], entry["end"], entry.get("step")
        case [start, end, *rest] if len(rest) <= 1:
            step = rest[0] if rest else None
        case _:
            raise ArgumentError(
                f"a range has a start, an end and a step; got {reprlib.repr(entry)}"
            )
    if step == 0:
        raise ArgumentError("a slice's step cannot be zero")
    return (
        0 if start is None else checks.size(start, "start", None),
        None if end is None else checks.size(end, "end", None),
        1 if step is None else checks.whole(step, "step", None),
    )


def _region(tensor: Value, ranges: Sequence[Any]) -> tuple[list[Size], list[Size], list[int]]:
    entries = checks.listed(ranges)
    if len(entries) > tensor.ndim:
        raise ShapeError(f"{len(entries)} ranges are too many for shape {tensor.shape}")
    starts: list[Size] = [0] * tensor.ndim
    shape, steps = list(tensor.shape), [1] * tensor.ndim
    for axis, (start, end, step) in enumerate(map(bounds, entries)):
        size = shape[axis]
        low, high = _clamp_bound(start, size), size if end is None else _clamp_bound(end, size)
        shape[axis] = sizes.ceildiv(guards.larger(high - low, 0), abs(step))
        if shape[axis] != 0:
            starts[axis] = low if step > 0 else high - 1
            steps[axis] = 1 if shape[axis] == 1 else step
    return starts, shape, steps


def _clamp_bound(bound: Size, size: Size) -> Size:
    if guards.decide(bound, "<=", -1):
        return guards.larger(size + bound, 0)
    guards.require(0, "<=", bound, f"the bound {bound} must keep its sign")
    return guards.smaller(bound, size)


@operation(ALL)
def repeat_dim(tensor: Value, dim: int, times: Size) -> Value:
    """Tiles along `dim`: `[a, b]` becomes `[a, b, a, b]`."""
    axis = checks.axis(tensor, dim)
    once = split_axis(tensor, axis, 1, tensor.shape[axis])
    tiled = once.broadcast_to(replace(once.shape, axis, checks.size(times, "times")))
    return merge_axes(tiled, axis)


@operation(ALL)
def pad(
    input: Value, padding: Sequence[tuple[Size, Size]], mode: str = "Constant", value: Operand = 0
) -> Value:
    """Adds `(before, after)` elements to each axis: Constant `value`, Reflect, or Edge."""
    pairs = [checks.margins(pair, "padding") for pair in checks.listed(padding)]
    if len(pairs) != input.ndim:
        raise ShapeError(f"padding needs a pair for each axis of {input.shape}, not {len(pairs)}")
    mode = checks.choice(mode, {name: name for name in ("Constant", "Reflect", "Edge")}, "mode")
    if mode == "Constant":
        fill = checks.number_as(value, input.dtype)
        return build.pad(input, [low for low, _ in pairs], [high for _, high in pairs], fill)
    for axis, (low, high) in enumerate(pairs):
        before = [_margin(input, axis, low, mode)] if low != 0 else []
        mirrored = [_margin(reverse_axis(input, axis), axis, high, mode)] if high != 0 else []
        input = build.concat([*before, input, *(reverse_axis(x, axis) for x in mirrored)], axis)
    return input


def _margin(x: Value, axis: int, count: Size, mode: str) -> Value:
    """The `count` elements that go before `x`."""
    message = f"axis {axis} of {x.shape} is too short for {mode} padding of {count}"
    guards.require(count + 1 if mode == "Reflect" else 1, "<=", x.shape[axis], message)
    if mode == "Reflect":
        return build.narrow(x, axis, count, count, -1)
    return build.narrow(x, axis, 0, 1).broadcast_to(replace(x.shape, axis, count))


@operation(ALL)
def cat(tensors: Sequence[Value], dim: int) -> Value:
    """Joins tensors along `dim`."""
    if not tensors:
        raise ArgumentError("there is nothing to concatenate")
    checks.same_dtype(*tensors)
    return build.concat(tensors, checks.axis(tensors[0], dim))
