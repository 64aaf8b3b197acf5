"""Runs of sort items in memory, and the passes that copy, measure and partition them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.cpu.compression import compress, count_lanes
from fusion_mlir.codegen.cpu.sorts import networks
from fusion_mlir.codegen.cpu.sorts.networks import SortItems
from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels.terms import MemRef


@attrs.frozen
class ItemRun:
    """Items from the address `start` on. A second part of each lies `stride` further."""

    emitter: KernelEmitter
    buffer: MemRef
    parts: int
    stride: Size
    width: int
    start: Size = 0

    def __add__(self, offset: Size) -> ItemRun:
        return attrs.evolve(self, start=self.start + offset)

    @property
    def scalar(self) -> ItemRun:
        """The same, for one item at a time."""
        return attrs.evolve(self, width=1)

    def _addresses(self, offset: Size) -> list[Size]:
        first = self.start + offset + vectors.lane(self.width)
        return [first + part * self.stride for part in range(self.parts)]

    def load(self, offset: Size) -> SortItems:
        memory = self.emitter.memory
        return [memory.load(self.buffer, at, self.width) for at in self._addresses(offset)]

    def store(self, offset: Size, items: SortItems) -> None:
        for address, x in zip(self._addresses(offset), items, strict=True):
            self.emitter.memory.store(self.buffer, address, x, self.width)

    def load_padded(self, offset: Size, length: Size) -> SortItems:
        """A vector in which the items from `length` on are the greatest possible."""
        items = self.load(offset)
        if sizes.is_nonnegative(length - offset - self.width):
            return items
        dtype, indices = self.buffer.dtype, self.emitter.indices
        padding = [self.emitter.constant(dtypes.highest(dtype), dtype, self.width)] * self.parts
        positions = indices.integers(offset + vectors.lane(self.width), self.width, dtype)
        is_real = positions < indices.integers(length, self.width, dtype)
        return lanes.select_all(is_real, items, padding)

    def copy_to(self, target: ItemRun, length: Size) -> None:
        """Copies whole vectors, so it may write a little too much."""
        width = self.width
        self.emitter.loops.for_each(
            0, sizes.ceildiv(length, width), lambda n: target.store(n * width, self.load(n * width))
        )

    def extremes(self, length: Size) -> tuple[SortItems, SortItems]:
        """The least and the greatest value of each part. The run is at least a vector long."""
        width, parts = self.width, self.parts
        picks = [lanes.at_most] * parts + [lanes.at_least] * parts

        def step(number: Size, state: State) -> State:
            items = [*self.load(number * width)] * 2
            return [pick(x, y) for pick, x, y in zip(picks, state, items, strict=True)]

        state = self.emitter.loops.for_loop(
            0, length // width, [*self.load(length - width)] * 2, step
        )
        found = [_across_lanes(pick, x) for pick, x in zip(picks, state, strict=True)]
        return found[:parts], found[parts:]

    def partition_to(self, target: ItemRun, length: Size, pivot: SortItems) -> VectorValue:
        """Moves the items up to `pivot` to the start of `target`, and the others to its end.

        Gives the number of the former. Each vector is compressed and stored at both ends of the gap
        between the two, so there is no branch. The run is at least a vector long.
        """
        emitter, width = self.emitter, self.width
        pivot = [lanes.splat(x, width) for x in pivot]

        def move(offset: Size, low: VectorValue, count: Size | None = None) -> VectorValue:
            items = self.load(offset)
            is_low = ~networks.exceeds(items, pivot)
            if count is not None:  # The surplus lanes end up in the gap.
                is_low = is_low & emitter.indices.prefix_mask(count, width)
            packed, front = compress(emitter, is_low, items), emitter.indices.name(low)
            target.store(front, packed)
            target.store(front + length - offset - width, packed)
            return low + count_lanes(is_low)

        odd, low = emitter.loops.named(length % width), emitter.constant(0, dtypes.INT64, 1)
        state = [low if odd == 0 else move(0, low, odd)]
        return emitter.loops.for_loop(
            0, length // width, state, lambda n, state: [move(odd + n * width, state[0])]
        )[0]


def _across_lanes(pick: Callable[..., VectorValue], x: VectorValue) -> VectorValue:
    while x.width > 1:
        halves: Sequence[range] = range(x.width // 2), range(x.width // 2, x.width)
        x = pick(*(vectors.shuffle(x, x, half) for half in halves))
    return x
