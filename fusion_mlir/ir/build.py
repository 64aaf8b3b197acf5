"""Typed builders for the primitives, of which every operation is composed.

They broadcast where the primitive wants equal shapes, and take axes that are already non-negative.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import ArgumentError, ShapeError
from fusion_mlir.ir import dtypes, guards
from fusion_mlir.ir.dtypes import DType, Number
from fusion_mlir.ir.shape_rules import check_axis, replace
from fusion_mlir.ir.sizes import Expr, Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import (
    Operand,
    Value,
    broadcast_shapes,
    constant,
    elementwise,
    record,
    record_all,
)

# Scalars with this prefix are filled, at each call, with the next key of the random stream.
RANDOM_KEY = "random."
_draws = itertools.count()


def placeholder(spec: TensorSpec) -> Value:
    return Value(spec)


def weight(array: NDArray[Any]) -> Value:
    """An array as a constant of the graph. It is not copied, so it must not change afterwards."""
    spec = TensorSpec(array.shape, array.dtype)
    if array.size == 1:
        return constant(array.flat[0], spec.dtype).reshape(spec.shape)
    return Value(spec, data=np.asarray(array, spec.dtype, order="C"))


def random_key() -> Value:
    """A uint64 that is fresh on every call, and independent of every other."""
    return record("scalar", name=f"{RANDOM_KEY}{next(_draws)}", dtype=dtypes.UINT64)


def full(shape: Sequence[Size], fill: Number | complex | Expr, dtype: DType) -> Value:
    return constant(fill, dtype).broadcast_to(shape)


def iota(length: Size, dtype: DType = dtypes.INT64) -> Value:
    counter = dtype if dtype in dtypes.INTEGERS else dtypes.INT64
    return record("iota", length=length, dtype=counter).astype(dtype)


def select(condition: Value, x: Operand, y: Operand) -> Value:
    return elementwise("select", condition, x, y)


def conform(x: Value, shape: Sequence[Size]) -> Value:
    """Requires `x` to have `shape`, and retypes it with those very size expressions."""
    message = f"expected shape {tuple(shape)}, got {x.shape}"
    if x.ndim != len(shape):
        raise ShapeError(message)
    for found, wanted in zip(x.shape, shape, strict=True):
        guards.require(found, "==", wanted, message)
    return x.broadcast_to(shape)


def _decided(x: Value) -> Value:
    """Removes the `max(..., 0)` that shape rules add, where the example sizes decide it."""
    return x.broadcast_to(tuple(map(guards.decided, x.shape)))


def _conform_off_axis(x: Value, like: Value, axis: int) -> Value:
    check_axis(like.shape, axis)
    if x.ndim != like.ndim:
        raise ShapeError(f"shapes {like.shape} and {x.shape} differ in rank")
    for position, (found, wanted) in enumerate(zip(x.shape, like.shape, strict=True)):
        if position != axis:
            message = f"shapes {like.shape} and {x.shape} may differ only along axis {axis}"
            guards.require(found, "==", wanted, message)
    return x.broadcast_to(replace(like.shape, axis, x.shape[axis]))


def slice_(
    x: Value, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[int] | None = None
) -> Value:
    steps = (1,) * x.ndim if steps is None else tuple(steps)
    if (tuple(starts), tuple(shape), steps) == ((0,) * x.ndim, x.shape, (1,) * x.ndim):
        return x
    return record("slice", x, starts=tuple(starts), shape=tuple(shape), steps=steps)


def narrow(x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
    """A slice along one axis."""
    check_axis(x.shape, axis)
    steps = [step if position == axis else 1 for position in range(x.ndim)]
    return slice_(x, replace((0,) * x.ndim, axis, start), replace(x.shape, axis, count), steps)


def update_slice(
    x: Value, update: Value, starts: Sequence[Size], steps: Sequence[int] | None = None
) -> Value:
    steps = (1,) * x.ndim if steps is None else tuple(steps)
    return record("update_slice", x, update, starts=tuple(starts), steps=steps)


def pad(
    x: Value,
    low: Sequence[Size],
    high: Sequence[Size],
    fill: Operand = 0,
    interior: Sequence[int] | None = None,
) -> Value:
    gaps = (0,) * x.ndim if interior is None else tuple(interior)
    if all(amount == 0 for amount in (*low, *high, *gaps)):
        return x
    filler = fill if isinstance(fill, Value) else constant(fill, x.dtype)
    return _decided(record("pad", x, filler, low=tuple(low), high=tuple(high), interior=gaps))


def window(x: Value, axis: int, size: Size, step: int = 1, dilation: int = 1) -> Value:
    return _decided(record("window", x, axis=axis, size=size, step=step, dilation=dilation))


def concat(values: Sequence[Value], axis: int) -> Value:
    """Joins any number of values, as a balanced tree of the binary primitive."""
    if not values:
        raise ArgumentError("there is nothing to concatenate")
    if len(values) == 1:
        check_axis(values[0].shape, axis)
        return values[0]
    half = len(values) // 2
    first, second = concat(values[:half], axis), concat(values[half:], axis)
    return record("concat", first, _conform_off_axis(second, first, axis), axis=axis)


def gather(x: Value, indices: Value, axis: int, *, checked: bool = True) -> Value:
    """`take_along_axis`. Pass `checked=False` where the indices are not the user's."""
    return record("gather", x, _conform_off_axis(indices, x, axis), axis=axis, checked=checked)


def _broadcast_indices(indices: Value, x: Value, axis: int) -> Value:
    """`indices`, flattened along `axis` and repeated along the other axes of `x`."""
    check_axis(x.shape, axis)
    column = indices.reshape(replace((1,) * x.ndim, axis, indices.size))
    return column.broadcast_to(replace(x.shape, axis, indices.size))


def take(x: Value, indices: Value, axis: int, *, checked: bool = True) -> Value:
    """As NumPy's `take`: the axes of `indices` replace `axis`."""
    taken = gather(x, _broadcast_indices(indices, x, axis), axis, checked=checked)
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def scatter(
    x: Value, indices: Value, updates: Value, axis: int, kind: str, *, checked: bool = True
) -> Value:
    indices = _conform_off_axis(indices, x, axis)
    updates = conform(updates, indices.shape)
    return record("scatter", x, indices, updates, axis=axis, kind=kind, checked=checked)


def put(
    x: Value, indices: Value, updates: Value, axis: int, kind: str, *, checked: bool = True
) -> Value:
    """Combines `updates` into the elements that `take` would read."""
    repeated = _broadcast_indices(indices, x, axis)
    updates = conform(updates, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return scatter(x, repeated, updates.reshape(repeated.shape), axis, kind, checked=checked)


def check(x: Value, condition: Value, error: str, message: str) -> Value:
    """`x`, with a run-time assertion: the built-in `error` is raised unless `condition` holds."""
    rows = x.reshape(x.shape or (1,))  # Like every checked operation, it has an axis.
    checked = record("check", rows, condition, error=error, message=message, checked=True)
    return checked.reshape(x.shape)


def reduce(x: Value, axes: Sequence[int], kind: str, *, keepdims: bool = True) -> Value:
    for axis in () if kind in ("sum", "prod") else axes:
        if 0 <= axis < x.ndim and guards.scope_for(size := x.shape[axis]):
            guards.require(1, "<=", size, f"zero-size array to {kind}, which has no identity")
            zeros = (0,) * x.ndim
            x = pad(x, zeros, replace(zeros, axis, guards.larger(1 - size, 0)))
    reduced = record("reduce", x, axes=tuple(sorted(axes)), kind=kind)
    if keepdims:
        return reduced
    return reduced.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


def scan(x: Value, axis: int, kind: str) -> Value:
    return record("scan", x, axis=axis, kind=kind)


def nonzero(mask: Value, axis: int) -> Value:
    return record("nonzero", mask, axis=axis)


def sort(x: Value, axis: int, *, descending: bool = False) -> tuple[Value, Value]:
    if x.is_complex:
        # By the real part and then the imaginary one, as NumPy does; any NaN counts as large.
        nans = [part.differs(part).astype(dtypes.INT32) for part in (x.real, x.imag)]
        order = sort(x.imag, axis, descending=descending)[1]
        for key in (x.real, 2 * nans[0] + nans[1]):
            moves = sort(gather(key, order, axis, checked=False), axis, descending=descending)[1]
            order = gather(order, moves, axis, checked=False)
        return gather(x, order, axis, checked=False), order
    values, indices = record_all("sort", x, axis=axis, descending=descending)
    return values, indices


def partition(
    x: Value, axis: int, start: Size, count: Size, *, descending: bool = False, whole: bool = True
) -> tuple[Value, Value]:
    if x.is_complex:
        values, indices = sort(x, axis, descending=descending)
        if whole:
            return values, indices
        return narrow(values, axis, start, count), narrow(indices, axis, start, count)
    values, indices = record_all(
        "partition", x, axis=axis, descending=descending, start=start, count=count, whole=whole
    )
    return values, indices


def matmul(x: Value, y: Value) -> Value:
    """Multiplies operands of rank 2 or more, whose leading axes broadcast."""
    message = f"cannot multiply matrices of shapes {x.shape} and {y.shape}"
    if min(x.ndim, y.ndim) < 2:
        raise ShapeError(message)
    guards.require(x.shape[-1], "==", y.shape[-2], message)
    depth = y.shape[-2] if isinstance(y.shape[-2], int) else x.shape[-1]
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    left = x.broadcast_to((*batch, x.shape[-2], depth))
    return record("matmul", left, y.broadcast_to((*batch, depth, y.shape[-1])))


def conv(
    x: Value,
    kernel: Value,
    *,
    strides: Sequence[int],
    low: Sequence[Size],
    high: Sequence[Size],
    dilations: Sequence[int],
    input_dilations: Sequence[int] | None = None,
    groups: int = 1,
    channels_last: bool = False,
) -> Value:
    return record(
        "conv",
        x,
        kernel,
        strides=tuple(strides),
        low=tuple(low),
        high=tuple(high),
        dilations=tuple(dilations),
        input_dilations=(1,) * len(strides) if input_dilations is None else tuple(input_dilations),
        groups=groups,
        channels_last=channels_last,
    )
