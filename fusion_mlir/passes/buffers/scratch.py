"""Lays a function's temporaries out in one scratch buffer, by when each is live."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fusion_mlir.ir import bounds, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.runtime.signatures import ALIGNMENT


class Accesses(NamedTuple):
    """The memory that one launch reads and writes."""

    reads: Collection[MemRef]
    writes: Collection[MemRef]


class ScratchLayout(NamedTuple):
    offsets: dict[MemRef, Size]  # In bytes, like the size.
    size: Size


def nbytes(memory: MemRef) -> Size:
    """Room for any step of a loop, and for one element: IREE cannot bind an empty buffer."""
    return sizes.maximum(bounds.capacity(memory.size), 1) * memory.dtype.itemsize


def concurrent_groups(launches: Sequence[Accesses]) -> list[range]:
    """Runs of consecutive launches that need no barrier between them."""
    starts: list[int] = []
    read, written = set[MemRef](), set[MemRef]()
    for position, (reads, writes) in enumerate(launches):
        if not (starts and written.isdisjoint((*reads, *writes)) and read.isdisjoint(writes)):
            starts.append(position)
            read, written = set(), set()
        read.update(reads)
        written.update(writes)
    return list(map(range, starts, [*starts[1:], len(launches)]))


def lay_out(groups: Sequence[Collection[MemRef]]) -> ScratchLayout:
    """`groups` gives, for each step in turn, the temporaries that it uses."""
    last_use = {memory: step for step, group in enumerate(groups) for memory in group}
    static, symbolic = _FirstFit(), _Slots()
    for step, group in enumerate(groups):
        for memory in group:
            (static if isinstance(memory.size, int) else symbolic).allocate(memory)
        for memory in group:
            if last_use[memory] == step:
                (static if isinstance(memory.size, int) else symbolic).free(memory)
    starts: list[Size] = [static.size]
    for capacity in symbolic.capacities:
        starts.append(starts[-1] + _aligned(sizes.maximum(capacity, ALIGNMENT)))
    offsets = {memory: starts[slot] for memory, slot in symbolic.slots.items()}
    return ScratchLayout({**static.offsets, **offsets}, starts[-1])


def _aligned(size: Size) -> Size:
    return sizes.ceildiv(size, ALIGNMENT) * ALIGNMENT


class _FirstFit:
    """Temporaries of fixed size, each at the lowest offset where it fits."""

    def __init__(self) -> None:
        self.offsets: dict[MemRef, int] = {}
        self.size = 0
        self._live: list[tuple[int, int]] = []  # Start and end, in order.

    def allocate(self, memory: MemRef) -> None:
        if memory in self.offsets:
            return
        length, start = sizes.evaluate(_aligned(nbytes(memory)), {}), 0
        for first, end in self._live:
            if first - start >= length:
                break
            start = end
        bisect.insort(self._live, (start, start + length))
        self.offsets[memory], self.size = start, max(self.size, start + length)

    def free(self, memory: MemRef) -> None:
        del self._live[bisect.bisect(self._live, (self.offsets[memory], 0))]


class _Slots:
    """Temporaries of symbolic size. Two share a slot if one is never the larger."""

    def __init__(self) -> None:
        self.slots: dict[MemRef, int] = {}
        self.capacities: list[Size] = []
        self._free: list[int] = []

    def allocate(self, memory: MemRef) -> None:
        if memory in self.slots:
            return
        length, capacities = bounds.capacity(memory.size) * memory.dtype.itemsize, self.capacities
        equal = (slot for slot in self._free if capacities[slot] == length)
        larger = (slot for slot in self._free if sizes.is_nonnegative(capacities[slot] - length))
        smaller = (slot for slot in self._free if sizes.is_nonnegative(length - capacities[slot]))
        if (slot := next(itertools.chain(equal, larger, smaller), None)) is None:
            slot = len(capacities)
            capacities.append(length)
        else:
            self._free.remove(slot)
            capacities[slot] = sizes.maximum(capacities[slot], length)
        self.slots[memory] = slot

    def free(self, memory: MemRef) -> None:
        self._free.append(self.slots[memory])
