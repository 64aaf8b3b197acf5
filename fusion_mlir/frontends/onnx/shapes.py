"""Operators that read shapes or move data: reshapes, slices, splits and padding."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from fusion_mlir.errors import ArgumentError, AxisError, ShapeError
from fusion_mlir.frontends.numpy import arguments, extents, joining, padding, shapes
from fusion_mlir.frontends.numpy.indexing import section
from fusion_mlir.frontends.onnx import broadcasting, known, symbolic
from fusion_mlir.frontends.onnx.known import Ints
from fusion_mlir.frontends.onnx.table import choose, one_of, operator
from fusion_mlir.ir import bounds, build, dtypes, guards, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.specs import as_shape
from fusion_mlir.ir.values import Operand, Value, constant, elementwise
from fusion_mlir.ops import checks, movement
from fusion_mlir.ops.arithmetic import remainder
from fusion_mlir.ops.common import along, clip


def axes_of(x: Value, axes: Ints | None) -> tuple[int, ...]:
    """Distinct axes of `x`; all of them by default."""
    return arguments.axes(None if axes is None else known.integers(axes, "axes"), x.ndim)


@operator("Identity")
def identity(x: Any) -> Any:
    return x


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    parts = [build.full((1,), size, dtypes.INT64) for size in x.shape[start:end]]
    return build.concat(parts, 0) if parts else build.full((0,), 0, dtypes.INT64)


@operator("Size")
def size_of(x: Value) -> Value:
    return constant(x.size, dtypes.INT64)


@operator("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: bool = False) -> Value:
    given = known.sizes_or_values(shape, "the shape")
    wanted = [size for size in given if not isinstance(size, Value)]
    if len(wanted) < len(given):
        return x.reshape(_shape_from_data(x, given, allowzero))
    if not allowzero:
        if 0 in wanted[x.ndim :]:
            raise ShapeError(f"{wanted} copies an axis that {x.shape} does not have")
        wanted = [x.shape[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    if wanted.count(-1) == 1:
        rest = sizes.exact_quotient(x.size, -sizes.product(wanted))
        wanted[wanted.index(-1)] = -1 if rest is None else rest
    return movement.reshape(x, wanted)


def _shape_from_data(x: Value, given: Sequence[Size | Value], allowzero: bool) -> list[Size]:
    wanted = list(given)
    for axis, (size, old) in enumerate(zip(given, () if allowzero else x.shape, strict=False)):
        if isinstance(size, Value):
            wanted[axis] = build.select(size.equals(0), constant(old, dtypes.INT64), size)
        elif size == 0:
            wanted[axis] = old
    found = extents.reshaped([arguments.array(size, dtypes.INT64) for size in wanted], x.size)
    return [
        extents.as_size(new) if isinstance(size, Value) or size == -1 else size
        for size, new in zip(wanted, found, strict=True)
    ]


@operator("Flatten")
def flatten(x: Value, *, axis: int) -> Value:
    if abs(axis) > x.ndim:
        raise AxisError(f"axis {axis} is out of range for shape {x.shape}")
    return x.reshape((sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Value, axes: Ints | None = None) -> Value:
    if axes is None:
        chosen = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in x.shape:
            if not isinstance(size, int):
                message = (
                    f"it names no axes, so its rank is fixed only if {size} is above 1; "
                    "give that size with shapes= (--shape)"
                )
                guards.require(2, "<=", size, message)
    else:
        chosen = list(axes_of(x, axes))
        for axis in chosen:
            guards.require(x.shape[axis], "==", 1, f"axis {axis} of {x.shape} is not of size 1")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in chosen])


@operator("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    return shapes.expand_dims(x, known.integers(axes, "axes"))


@operator("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return shapes.transpose(x, perm)


@operator("Expand")
def expand(x: Value, shape: Value) -> Value:
    wanted = as_shape(known.lengths(shape, "the shape"))
    result = broadcasting.common_shape(x.shape, wanted)
    for size, found in zip(wanted[::-1], result[::-1], strict=False):
        if not isinstance(size, int):
            guards.require((size - 1) * (size - found), "==", 0, "the shapes do not broadcast")
    return broadcasting.expanded(x, result)


@operator("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return joining.tile(x, known.lengths(checks.shaped(repeats, (x.ndim,), "repeats"), "repeats"))


@operator("Concat")
def concat(*parts: Value, axis: int) -> Value:
    axis = checks.axis(parts[0], axis)
    nonempty = [x for x in parts if x.ndim != parts[0].ndim or x.shape[axis] != 0]
    return movement.cat(nonempty or parts, axis)


def split_into(x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    message = f"the parts {list(lengths)} do not add up to {x.shape[axis]}"
    guards.require(sizes.total(lengths), "==", x.shape[axis], message)
    starts = itertools.accumulate(lengths, initial=0)
    return [build.narrow(x, axis, *piece) for piece in zip(starts, lengths, strict=False)]


@operator("Split")
def split(
    x: Value, split: Ints | None = None, *, axis: int, outputs: int, num_outputs: int = 0
) -> tuple[Value, ...]:
    axis = checks.axis(x, axis)
    if split is not None:
        given = known.sizes_or_values(split, "the split")
        lengths = [size for size in given if not isinstance(size, Value)]
        if len(lengths) < len(given) == outputs:
            return _split_by_data(x, axis, [arguments.array(n, dtypes.INT64) for n in given])
    elif num_outputs:
        each = sizes.ceildiv(x.shape[axis], one_of("num_outputs", num_outputs, outputs))
        lengths = [*[each] * (outputs - 1), x.shape[axis] - each * (outputs - 1)]
    else:
        lengths = [x.shape[axis] // outputs] * outputs
    if len(lengths) != outputs:
        raise ArgumentError(f"{len(lengths)} parts do not make {outputs} outputs")
    return tuple(split_into(x, axis, lengths))


def _split_by_data(x: Value, axis: int, lengths: Sequence[Value]) -> tuple[Value, ...]:
    *starts, total = itertools.accumulate(lengths, initial=constant(0, dtypes.INT64))
    fits = functools.reduce(Value.__and__, (n >= 0 for n in lengths), total.equals(x.shape[axis]))
    x = build.check(x, fits, "ValueError", "the parts do not add up to the length of the axis")
    return tuple(section(x, axis, a, a + n) for a, n in zip(starts, lengths, strict=True))


def _slice_of_data(x: Value, axis: int, start: Size | Value, end: Size | Value, step: int) -> Value:
    """Where the bounds or the axis depend on the data. Forwards, the rules are Python's."""
    if step < 0:
        first, count = extents.slice_bounds(start, end, step, x.shape[axis], keeps_first=True)
        return build.narrow(x, axis, first, count, step)
    is_whole = isinstance(end, int) and end >= known.NO_LIMIT
    return section(x, axis, start, None if is_whole else end, step)


def _slice_bound(bound: Size, size: Size, low: Size, high: Size) -> Size:
    """A bound of a slice, counted from the start and clamped to `[low, high]`."""
    if isinstance(bound, int) and not isinstance(size, int) and abs(bound) >= known.NO_LIMIT:
        return high if bound > 0 else low
    from_end = symbolic.assume_at_most(bound, -1)
    if not from_end:
        guards.require(0, "<=", bound, f"the bound {bound} must keep its sign")
    index = bound + size if from_end else bound
    if not isinstance(bound, int):
        # `positions[:length]` must be known to have that length, or it will not broadcast.
        for lesser, greater in ((low, index), (index, high)):
            if sizes.is_nonnegative(lesser - greater):  # As for the last part of `torch.chunk`.
                return low if lesser is low else high
            guards.require(lesser, "<=", greater, f"{bound} lies outside an axis of {size}")
        return index
    return symbolic.smaller(symbolic.larger(index, low), high)


@operator("Slice")
def slice_(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    firsts, lasts = known.sizes_or_values(starts, "starts"), known.sizes_or_values(ends, "ends")
    strides = [1] * len(firsts) if steps is None else known.integers(steps, "steps")
    chosen = axes_of(x, range(len(firsts)) if axes is None else axes)
    if not len(chosen) == len(firsts) == len(lasts) == len(strides) or 0 in strides:
        raise ArgumentError("each axis needs a start, an end, and a step that is not 0")
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        size = x.shape[axis]
        if isinstance(start, Value) or isinstance(end, Value) or bounds.from_data(size, start, end):
            x = _slice_of_data(x, axis, start, end, step)
            continue
        if step > 0:
            first = _slice_bound(start, size, 0, size)
            span = _slice_bound(end, size, 0, size) - first
        else:
            first = _slice_bound(start, size, 0, size - 1)
            span = first - _slice_bound(end, size, -1, size - 1)
        count = sizes.ceildiv(symbolic.larger(span, 0), abs(step))
        x = build.narrow(x, axis, 0 if count == 0 else first, count, 1 if count in (0, 1) else step)
    return x


def cropped(x: Value, axis: int, low: Size, high: Size) -> Value:
    """Applies the negative amounts of a padding, which remove elements."""
    before, after = symbolic.larger(-low, 0), symbolic.larger(-high, 0)
    return build.narrow(x, axis, before, x.shape[axis] - before - after)


def _padded_by_data(x: Value, axis: int, *ends: Value, mode: str, fill: Operand) -> Value:
    (low, high), size = ends, constant(x.shape[axis], dtypes.INT64)
    total = size + low + high
    places = build.iota(extents.as_size(total, "the pads crop more than there is")) - low
    if mode == "constant":
        inside = along((places >= 0) & (places < size), axis, x.ndim)
        return build.select(inside, build.take(x, places, axis, checked=False), fill)
    first = elementwise("max", -low, 0)
    length = size - first - elementwise("max", -high, 0)
    length = build.check(length, (length > 0) | total.equals(0), "ValueError", "the axis is empty")
    if mode == "edge":
        places = clip(places - first, 0, length - 1)
    else:
        period = length if mode == "wrap" else 2 * (length - 1)
        places = remainder(places - first, period)
        places = build.select(places < length, places, period - places)
    return build.take(x, places + first, axis, checked=False)


@operator("Pad")
def pad(
    x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, *, mode: str
) -> Value:
    one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    chosen = axes_of(x, axes)
    amounts = known.sizes_or_values(checks.shaped(pads, (2 * len(chosen),), "pads"), "pads")
    value = 0 if fill is None or fill.size == 0 else known.scalar(fill, "constant_value")
    axis_pads = []
    for axis, low, high in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        if isinstance(low, Value) or isinstance(high, Value) or bounds.from_data(low, high):
            ends = (arguments.array(amount, dtypes.INT64) for amount in (low, high))
            x = _padded_by_data(x, axis, *ends, mode=mode, fill=value)
        else:
            axis_pads.append((axis, low, high))
    widths = {axis: [symbolic.larger(amount, 0) for amount in pair] for axis, *pair in axis_pads}

    def crop(y: Value) -> Value:
        return functools.reduce(lambda y, axis_pad: cropped(y, *axis_pad), axis_pads, y)

    if not axis_pads:
        return x
    if mode == "constant":  # One end may crop what the other adds.
        return crop(padding.pad(x, widths, constant_values=value))
    return padding.pad(crop(x), widths, mode)


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str) -> Value:
    checks.rank(x, 4, "the input")
    (batch, channels, height, width), block = x.shape, checks.whole(blocksize, "blocksize", 1)
    depth = channels // (block * block)
    parts, order = choose(
        "mode",
        mode,
        {
            "DCR": ((block, block, depth), (0, 3, 4, 1, 5, 2)),
            "CRD": ((depth, block, block), (0, 1, 4, 2, 5, 3)),
        },
    )
    moved = x.reshape((batch, *parts, height, width)).permute(order)
    return moved.reshape((batch, depth, height * block, width * block))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    checks.rank(x, 4, "the input")
    (batch, channels, height, width), block = x.shape, checks.whole(blocksize, "blocksize", 1)
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = x.reshape((batch, channels, height // block, block, width // block, block))
    shape = (batch, channels * block * block, height // block, width // block)
    return blocks.permute(order).reshape(shape)
