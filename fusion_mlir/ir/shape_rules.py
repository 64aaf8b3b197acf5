"""The result shape of each primitive, and the checks on its operands and attributes.

A rule takes the operands' shapes and the attributes. Shapes that must agree are compared by
structure; `broadcast` is the one primitive that turns an unproved equality into a guard.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.errors import ArgumentError, AxisError, ShapeError
from fusion_mlir.ir import bounds, sizes
from fusion_mlir.ir.guards import require_always as require
from fusion_mlir.ir.sizes import Shape, Size


def replace(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def inverse_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def check_axis(shape: Shape, axis: int) -> None:
    if not 0 <= axis < len(shape):
        raise AxisError(f"axis {axis} is out of range for shape {shape}")


def _check_lengths(count: int, **lists: Sequence[Size]) -> None:
    for name, values in lists.items():
        if len(values) != count:
            raise ShapeError(f"{name} has {len(values)} entries where {count} are needed")


def _check_least(least: int, **lists: Sequence[Size]) -> None:
    for name, values in lists.items():
        for value in values:
            require(least, "<=", value, f"{name} must be at least {least}, got {value}")


def _check_agree_off_axis(first: Shape, second: Shape, axis: int) -> None:
    check_axis(first, axis)
    if len(first) != len(second) or replace(first, axis, 0) != replace(second, axis, 0):
        raise ShapeError(f"shapes {first} and {second} may differ only along axis {axis}")


def scalar(**_: object) -> Shape:
    return ()


def iota(*, length: Size, **_: object) -> Shape:
    _check_least(0, length=[length])
    return (length,)


def same(first: Shape, *others: Shape, **_: object) -> Shape:
    for other in others:
        if other != first:
            raise ShapeError(f"shapes {first} and {other} differ")
    return first


def first(x: Shape, *_: Shape, **__: object) -> Shape:
    return x


def reshape(x: Shape, *, shape: Shape) -> Shape:
    _check_least(0, shape=shape)
    require(sizes.product(x), "==", sizes.product(shape), f"cannot reshape {x} into {shape}")
    return shape


def permute(x: Shape, *, axes: tuple[int, ...]) -> Shape:
    if sorted(axes) != list(range(len(x))):
        raise AxisError(f"{axes} is not a permutation of the axes of shape {x}")
    return tuple(x[axis] for axis in axes)


def broadcast(x: Shape, *, shape: Shape) -> Shape:
    _check_lengths(len(x), shape=shape)
    _check_least(0, shape=shape)
    for old, new in zip(x, shape, strict=True):
        if old != 1:
            require(old, "==", new, f"cannot broadcast {x} to {shape}")
    return shape


def slice_(x: Shape, *, starts: Shape, shape: Shape, steps: tuple[int, ...]) -> Shape:
    _check_lengths(len(x), starts=starts, shape=shape, steps=steps)
    _check_least(0, shape=shape)
    if 0 in steps:
        raise ArgumentError("a slice's step cannot be zero")
    for size, start, count, step in zip(x, starts, shape, steps, strict=True):
        if (start, count, step) == (0, size, 1):
            continue
        last = start + (count - 1) * step
        low, high = (start, last) if step > 0 else (last, start)
        message = f"{count} elements from {start} in steps of {step} do not fit in size {size}"
        for margin in (low, size - 1 - high):
            if not sizes.is_nonnegative(margin):
                # The product is zero for an empty slice, which may start anywhere.
                varies = bounds.loop_indices(margin, count)  # Then the product has no tight bound.
                require(0, "<=", margin if varies and count != 0 else margin * count, message)
    return shape


def update_slice(x: Shape, update: Shape, *, starts: Shape, steps: tuple[int, ...]) -> Shape:
    slice_(x, starts=starts, shape=update, steps=steps)
    return x


def store(x: Shape, update: Shape, mask: Shape, *, starts: Shape, steps: tuple[int, ...]) -> Shape:
    return update_slice(x, same(update, mask), starts=starts, steps=steps)


def dilated(size: Size, dilation: int) -> Size:
    """The span of `size` elements that stand `dilation` apart."""
    return size if dilation == 1 else sizes.maximum((size - 1) * dilation + 1, 0)


def pad(x: Shape, fill: Shape, *, low: Shape, high: Shape, interior: tuple[int, ...]) -> Shape:
    same((), fill)
    _check_lengths(len(x), low=low, high=high, interior=interior)
    _check_least(0, low=low, high=high, interior=interior)
    return tuple(
        before + dilated(size, gap + 1) + after
        for size, before, after, gap in zip(x, low, high, interior, strict=True)
    )


def window_count(length: Size, size: Size, step: int, dilation: int) -> Size:
    return sizes.maximum((length - dilated(size, dilation)) // step + 1, 0)


def window(x: Shape, *, axis: int, size: Size, step: int, dilation: int) -> Shape:
    check_axis(x, axis)
    _check_least(0, size=[size])
    _check_least(1, step=[step], dilation=[dilation])
    return (*replace(x, axis, window_count(x[axis], size, step, dilation)), size)


def concat(first: Shape, second: Shape, *, axis: int) -> Shape:
    _check_agree_off_axis(first, second, axis)
    return replace(first, axis, first[axis] + second[axis])


def gather(x: Shape, indices: Shape, *, axis: int, **_: object) -> Shape:
    _check_agree_off_axis(x, indices, axis)
    return indices


def scatter(x: Shape, indices: Shape, updates: Shape, *, axis: int, **_: object) -> Shape:
    _check_agree_off_axis(x, same(indices, updates), axis)
    return x


def reduce(x: Shape, *, axes: tuple[int, ...], kind: str) -> Shape:
    if list(axes) != sorted(set(axes)):
        raise AxisError(f"axes {axes} must be distinct and in increasing order")
    for axis in axes:
        check_axis(x, axis)
        if kind not in ("sum", "prod"):
            require(1, "<=", x[axis], f"{kind} over the empty axis {axis} of {x} has no value")
    return tuple(1 if axis in axes else size for axis, size in enumerate(x))


def along_axis(x: Shape, *, axis: int, **_: object) -> Shape:
    check_axis(x, axis)
    return x


def partition(x: Shape, *, axis: int, start: Size, count: Size, whole: bool, **_: object) -> Shape:
    check_axis(x, axis)
    _check_least(0, start=[start], count=[count])
    require(start + count, "<=", x[axis], f"{count} ranks from {start} do not fit in {x[axis]}")
    return x if whole else replace(x, axis, count)


def matmul(left: Shape, right: Shape) -> Shape:
    if len(left) < 2 or len(left) != len(right) or left[:-2] != right[:-2] or left[-1] != right[-2]:
        raise ShapeError(f"cannot multiply matrices of shapes {left} and {right}")
    return (*left[:-1], right[-1])


def conv(
    x: Shape,
    weight: Shape,
    *,
    strides: tuple[int, ...],
    low: Shape,
    high: Shape,
    dilations: tuple[int, ...],
    input_dilations: tuple[int, ...],
    groups: int,
    channels_last: bool,
) -> Shape:
    if len(x) < 3 or len(weight) != len(x):
        raise ShapeError(f"input {x} and weight {weight} need one rank, of at least 3")
    steps = {"strides": strides, "dilations": dilations, "input_dilations": input_dilations}
    _check_lengths(len(x) - 2, low=low, high=high, **steps)
    _check_least(1, groups=[groups], kernel=weight[2:], **steps)
    channels, space = (x[-1], x[1:-1]) if channels_last else (x[1], x[2:])
    if channels != weight[1] * groups or sizes.exact_quotient(weight[0], groups) is None:
        raise ShapeError(f"weight {weight} does not fit {channels} channels in {groups} group(s)")
    counts = []
    for axis, size in enumerate(space):
        padded = low[axis] + dilated(size, input_dilations[axis]) + high[axis]
        span = dilated(weight[2 + axis], dilations[axis])
        require(span, "<=", padded, f"the kernel spans {span}, the padded input only {padded}")
        counts.append((padded - span) // strides[axis] + 1)
    return (x[0], *counts, weight[0]) if channels_last else (x[0], weight[0], *counts)


def as_real(x: Shape) -> Shape:
    return (*x, 2)


def as_complex(x: Shape) -> Shape:
    if x[-1:] != (2,):
        raise ShapeError(f"the parts of complex numbers need a last axis of 2, not shape {x}")
    return x[:-1]
