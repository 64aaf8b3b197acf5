"""The rules of `simplify` for views, and for the operations that read a broadcast."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.sizes import Shape, Size, is_less, is_nonnegative
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.passes.rules.rewriter import Rewriter, defined_by, splatted

# How many updates a slice looks past. The bound keeps the pass linear in time.
_LOOK_BACK = 32


def _broadcast_source(value: Value) -> Value | None:
    """The operand, if `value` is a broadcast that does not also retype a symbolic size."""
    if (op := defined_by(value, "broadcast")) is None:
        return None
    [x] = op.inputs
    return (
        x if all(old in (1, new) for old, new in zip(x.shape, value.shape, strict=True)) else None
    )


def compute_before_broadcast(rewriter: Rewriter, op: Operation) -> Value | None:
    """An element-wise operation on broadcasts is computed at the smaller shape, and broadcast."""
    shape = op.result_types[0].shape
    scalars = [scalar for x in op.inputs if (scalar := splatted(x)) is not None]
    if shape and len(scalars) == len(op.inputs):
        return rewriter.splat(rewriter.make(op.name, *scalars, **op.attributes), shape)
    sources = [source for x in op.inputs if (source := _broadcast_source(x)) is not None]
    if len(sources) < len(op.inputs):
        return None
    small = tuple(1 if all(x.shape[n] == 1 for x in sources) else s for n, s in enumerate(shape))
    if small == shape:
        return None
    operands = (rewriter.broadcast(x, small) for x in sources)
    return rewriter.broadcast(rewriter.make(op.name, *operands, **op.attributes), shape)


def drop_identity_view(_: Rewriter, op: Operation) -> Value | None:
    """A view that leaves every element in its place is removed."""
    x = op.inputs[0]
    if x.shape != op.result_types[0].shape:
        return None
    if op.name == "permute":
        return x if op.attributes["axes"] == tuple(range(x.ndim)) else None
    if op.name == "slice":
        return x if all(r == _Range(0, r.count, 1) for r in _ranges(op, x.shape)) else None
    return x


def view_of_splat(rewriter: Rewriter, op: Operation) -> Value | None:
    """Any view of one repeated number is that number, repeated to the view's shape."""
    [x], shape = op.inputs, op.result_types[0].shape
    if (scalar := splatted(x)) is None:
        return None
    ones = (1,) * len(shape)
    if (op.name, x.shape, shape) == ("reshape", (), ones):
        return None
    if (op.name, x.shape) == ("broadcast", ones):
        return None
    return rewriter.splat(scalar, shape)


def merge_reshapes(rewriter: Rewriter, op: Operation) -> Value | None:
    """Only the last of several reshapes counts."""
    inner = defined_by(op.inputs[0], "reshape")
    return rewriter.reshape(inner.inputs[0], op.result_types[0].shape) if inner else None


def merge_permutes(rewriter: Rewriter, op: Operation) -> Value | None:
    """Two permutations are one."""
    if (inner := defined_by(op.inputs[0], "permute")) is None:
        return None
    axes = tuple(inner.attributes["axes"][axis] for axis in op.attributes["axes"])
    return rewriter.make("permute", inner.inputs[0], axes=axes)


def merge_broadcasts(rewriter: Rewriter, op: Operation) -> Value | None:
    """Only the last of several broadcasts counts."""
    source = _broadcast_source(op.inputs[0])
    return None if source is None else rewriter.broadcast(source, op.result_types[0].shape)


def permute_to_reshape(rewriter: Rewriter, op: Operation) -> Value | None:
    """A permutation that moves only axes of size 1 is a reshape."""
    [x] = op.inputs
    moved = [axis for axis in op.attributes["axes"] if x.shape[axis] != 1]
    return rewriter.reshape(x, op.result_types[0].shape) if moved == sorted(moved) else None


def reshape_before_broadcast(rewriter: Rewriter, op: Operation) -> Value | None:
    """A reshape that only adds or drops axes of size 1 moves before a broadcast."""
    [x], shape = op.inputs, op.result_types[0].shape
    if (source := _broadcast_source(x)) is None:
        return None
    if [size for size in x.shape if size != 1] != [size for size in shape if size != 1]:
        return None
    kept = (old for old, new in zip(source.shape, x.shape, strict=True) if new != 1)
    small = tuple(1 if size == 1 else next(kept) for size in shape)
    return rewriter.broadcast(rewriter.reshape(source, small), shape)


def permute_before_broadcast(rewriter: Rewriter, op: Operation) -> Value | None:
    """A permutation moves before a broadcast."""
    if (source := _broadcast_source(op.inputs[0])) is None:
        return None
    permuted = rewriter.make("permute", source, **op.attributes)
    return rewriter.broadcast(permuted, op.result_types[0].shape)


@attrs.frozen
class _Range:
    """The positions that a slice reads, or an update writes, along one axis."""

    start: Size
    count: Size
    step: int

    @property
    def ends(self) -> tuple[Size, Size]:
        """The lowest position and the highest."""
        last = self.start + (self.count - 1) * self.step
        return (self.start, last) if self.step > 0 else (last, self.start)

    def is_disjoint_from(self, other: _Range) -> bool:
        return is_less(self.ends[1], other.ends[0]) or is_less(other.ends[1], self.ends[0])

    def within(self, other: _Range) -> _Range | None:
        """This range relative to `other`, if it is provably a subset of that."""
        if self == other:
            return _Range(0, self.count, 1)
        margins = self.ends[0] - other.ends[0], other.ends[1] - self.ends[1]
        if other.step != 1 or not all(map(is_nonnegative, margins)):
            return None
        return _Range(self.start - other.start, self.count, self.step)


def _ranges(op: Operation, counts: Shape) -> list[_Range]:
    axes = zip(op.attributes["starts"], counts, op.attributes["steps"], strict=True)
    return [_Range(start, count, 1 if count == 1 else stride) for start, count, stride in axes]


def _slice(rewriter: Rewriter, x: Value, ranges: Sequence[_Range]) -> Value:
    return rewriter.make(
        "slice",
        x,
        starts=tuple(r.start for r in ranges),
        shape=tuple(r.count for r in ranges),
        steps=tuple(r.step for r in ranges),
    )


def _slice_part(
    rewriter: Rewriter, read: Sequence[_Range], part: Value, region: Sequence[_Range]
) -> Value | None:
    """The slice of `part`, which occupies `region`, if `read` lies within that."""
    inside = [r for a, b in zip(read, region, strict=True) if (r := a.within(b)) is not None]
    return _slice(rewriter, part, inside) if len(inside) == len(read) else None


def _disjoint(read: Sequence[_Range], region: Sequence[_Range]) -> bool:
    return any(a.is_disjoint_from(b) for a, b in zip(read, region, strict=True))


def merge_slices(rewriter: Rewriter, op: Operation) -> Value | None:
    """Two slices are one."""
    [x] = op.inputs
    if (inner := defined_by(x, "slice")) is None:
        return None
    pairs = zip(_ranges(inner, x.shape), _ranges(op, op.result_types[0].shape), strict=True)
    merged = [_Range(a.start + b.start * a.step, b.count, a.step * b.step) for a, b in pairs]
    return _slice(rewriter, inner.inputs[0], merged)


def slice_before_broadcast(rewriter: Rewriter, op: Operation) -> Value | None:
    """A slice moves before a broadcast, where it leaves the repeated axes alone."""
    if (source := _broadcast_source(op.inputs[0])) is None:
        return None
    shape = op.result_types[0].shape
    pairs = zip(source.shape, _ranges(op, shape), strict=True)
    read = [_Range(0, 1, 1) if size == 1 else along for size, along in pairs]
    return rewriter.broadcast(_slice(rewriter, source, read), shape)


def slice_of_update(rewriter: Rewriter, op: Operation) -> Value | None:
    """A slice that lies within an update reads the update; one that misses it looks past it."""
    [x], read = op.inputs, _ranges(op, op.result_types[0].shape)
    for _ in range(_LOOK_BACK):
        if (write := defined_by(x, "update_slice")) is None:
            break
        original, update = write.inputs
        region = _ranges(write, update.shape)
        if not _disjoint(read, region):
            if (inside := _slice_part(rewriter, read, update, region)) is not None:
                return inside
            break
        x = original
    else:
        return None
    return None if x is op.inputs[0] else _slice(rewriter, x, read)


def slice_of_concat(rewriter: Rewriter, op: Operation) -> Value | None:
    """A slice that lies within one side of a concatenation reads that side."""
    if (joined := defined_by(op.inputs[0], "concat")) is None:
        return None
    axis, read = joined.attributes["axis"], _ranges(op, op.result_types[0].shape)
    first, second = joined.inputs
    for side, offset in ((first, 0), (second, first.shape[axis])):
        if inside := read[axis].within(_Range(offset, side.shape[axis], 1)):
            return _slice(rewriter, side, [*read[:axis], inside, *read[axis + 1 :]])
    return None


def slice_of_pad(rewriter: Rewriter, op: Operation) -> Value | None:
    """A slice that lies within what was padded reads that; one that misses it is the fill."""
    if (padded := defined_by(op.inputs[0], "pad")) is None:
        return None
    (x, fill), shape = padded.inputs, op.result_types[0].shape
    axes = zip(padded.attributes["low"], x.shape, padded.attributes["interior"], strict=True)
    region = [_Range(low, size, gap + 1) for low, size, gap in axes]
    if _disjoint(read := _ranges(op, shape), region):
        return rewriter.splat(fill, shape)
    return _slice_part(rewriter, read, x, region)


def drop_overwritten(_: Rewriter, op: Operation) -> Value | None:
    """An update of every element, in order, is the update."""
    x, update = op.inputs
    whole = [_Range(0, size, 1) for size in x.shape]
    return update if _ranges(op, update.shape) == whole else None


def reduce_one_element(rewriter: Rewriter, op: Operation) -> Value | None:
    """A reduction over axes of size 1 is its operand, or position 0."""
    [x], kind = op.inputs, op.attributes["kind"]
    if x.shape != op.result_types[0].shape:
        return None
    if kind.startswith("arg"):
        return rewriter.full(x.shape, 0, dtypes.INT64)
    # A sum starts from 0.0, which turns -0.0 into 0.0.
    return rewriter.make("add", x, rewriter.full(x.shape, 0, x.dtype)) if kind == "sum" else x


def extremum_of_broadcast(rewriter: Rewriter, op: Operation) -> Value | None:
    """The largest or smallest element of a broadcast is that of what it repeats."""
    source = _broadcast_source(op.inputs[0])
    if source is None or op.attributes["kind"] not in ("max", "min"):
        return None
    reduced = rewriter.make("reduce", source, **op.attributes)
    return rewriter.broadcast(reduced, op.result_types[0].shape)
