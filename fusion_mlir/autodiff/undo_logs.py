"""What a loop's step overwrites in a carried array, so that the backward pass can put it back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import attrs

from fusion_mlir.ir import bounds, build, sizes
from fusion_mlir.ir.sizes import LoopIndex, Shape, Size
from fusion_mlir.ir.updates import versions_of
from fusion_mlir.ir.values import Value


@attrs.frozen
class Box:
    """A slice of the array, once that is reshaped to `whole`."""

    whole: Shape
    starts: Shape
    counts: Shape
    steps: tuple[int, ...]

    def read(self, array: Value) -> list[Value]:
        return [build.slice_(array.reshape(self.whole), self.starts, self.counts, self.steps)]

    def restore(self, array: Value, log: Sequence[Value]) -> Value:
        return build.update_slice(array.reshape(self.whole), log[0], self.starts, self.steps)

    def over_all(self, index: LoopIndex) -> Box:
        """A box that holds this one at every value of the index."""
        axes = zip(self.whole, self.starts, self.counts, self.steps, strict=True)
        starts, counts, steps = zip(*(_swept(index, *axis) for axis in axes), strict=True)
        return Box(self.whole, starts, counts, steps)


@attrs.frozen
class Scattered:
    """The elements that a scatter updates."""

    whole: Shape
    indices: Value
    axis: int

    def read(self, array: Value) -> list[Value]:
        old = build.gather(array.reshape(self.whole), self.indices, self.axis, checked=False)
        return [old, self.indices]

    def restore(self, array: Value, log: Sequence[Value]) -> Value:
        old, indices = log
        whole = array.reshape(self.whole)
        return build.scatter(whole, indices, old, self.axis, "assign", checked=False)


Place: TypeAlias = Box | Scattered


def overwritten(final: Value, initial: Value) -> list[tuple[Value, Place]] | None:
    """In order, each version of the array and a place that it differs in from the one before.

    None if the final value is not known to come from updates of the initial one.
    """
    if not initial.shape or (versions := versions_of(final, initial)) is None:
        return None
    found: list[tuple[Value, Place]] = []
    for version in versions:
        op = version.defining_op
        assert op is not None
        given = op.attributes
        if op.name == "update_slice":
            box = Box(version.shape, given["starts"], op.inputs[1].shape, given["steps"])
            found.append((version, box))
        elif op.name == "scatter":
            found.append((version, Scattered(version.shape, op.inputs[1], given["axis"])))
        elif op.name != "reshape" and not op.is_control:
            return None
        for region in op.regions:
            inner = overwritten(region.returned[version.index], region.arguments[version.index])
            if inner is None:
                return None
            for _, place in inner:
                if not isinstance(place, Box):
                    return None
                found.append((version, place.over_all(op.index) if op.index else place))
    return found


def _swept(
    index: LoopIndex, size: Size, start: Size, count: Size, step: int
) -> tuple[Size, Size, int]:
    if index not in sizes.symbols_of(start, count):
        return start, count, step
    first, last = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
    others = set(bounds.loop_indices(first, last, index.count)) - {index}
    low = sizes.minimum(sizes.maximum(bounds.lower_bound(first, others), 0), size)
    high = sizes.minimum(bounds.upper_bound(last, others) + 1, size)
    return low, sizes.maximum(high - low, 0), 1
