"""Reuses memory, so that a warm loop neither allocates nor faults pages in.

A block is lent out as a lease, and comes back when the lease dies. That can happen in any thread
and inside the garbage collector, so there are no locks here, only atomic list operations.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from fusion_mlir.runtime.signatures import ALIGNMENT
from fusion_mlir.runtime.stats import counters

# What may lie idle; and what may still do so when new memory has to be allocated.
_MOST_IDLE_BYTES = 1 << 30
_MOST_IDLE_BYTES_WHILE_GROWING = 1 << 27

_clock = itertools.count()


class MemoryBlock(NamedTuple):
    place: Any  # As the calling convention wants it: an address, or a buffer of IREE's.
    owner: object


class Allocation:
    """The use of the first `nbytes` of a block."""

    size_class: SizeClass
    block: MemoryBlock
    nbytes: int

    def __del__(self, counters: Any = counters) -> None:  # Globals may be gone at exit.
        counters.live_bytes -= self.nbytes
        size_class = self.size_class
        size_class.idle.append(self.block)
        pool = size_class.pool
        pool.idle_bytes += size_class.capacity
        if pool.idle_bytes > pool.limit:
            pool.trim(pool.limit)


class SizeClass:
    """The blocks of one capacity."""

    def __init__(self, pool: Pool, capacity: int) -> None:
        self.pool = pool
        self.capacity = capacity
        self.idle: list[MemoryBlock] = []
        self.last_use = 0
        self._new_lease = pool.allocation_maker(capacity)

    def lease(self, nbytes: int) -> Allocation:
        try:
            block = self.idle.pop()
            self.pool.idle_bytes -= self.capacity
        except IndexError:
            block = self.pool.grow(self.capacity)
        self.last_use = next(_clock)
        lease = self._new_lease(block.place)
        lease.size_class, lease.block, lease.nbytes = self, block, nbytes
        counters.live_bytes += nbytes
        return lease


class Pool:
    """One device's memory. `allocation_maker(capacity)(place)` gives a blank lease."""

    def __init__(
        self,
        allocate: Callable[[int], MemoryBlock],
        allocation_maker: Callable[[int], Callable[[Any], Allocation]],
    ) -> None:
        self._allocate = allocate
        self.allocation_maker = allocation_maker
        self._size_classes: dict[int, SizeClass] = {}
        self.idle_bytes = 0
        self.limit = _MOST_IDLE_BYTES

    def size_class(self, nbytes: int) -> SizeClass:
        """Where blocks that hold `nbytes` are kept. There are eight capacities to a doubling."""
        step = max(ALIGNMENT, 1 << nbytes.bit_length() >> 4)
        capacity = -(-max(nbytes, 1) // step) * step
        classes = self._size_classes
        return classes.get(capacity) or classes.setdefault(capacity, SizeClass(self, capacity))

    def lease(self, nbytes: int) -> Allocation:
        return self.size_class(nbytes).lease(nbytes)

    def grow(self, capacity: int) -> MemoryBlock:
        # A loop that alternates between large sizes must be able to keep a block of each.
        self.trim(max(_MOST_IDLE_BYTES_WHILE_GROWING, 4 * capacity))
        with contextlib.suppress(Exception):
            return self._allocate(capacity)
        self.trim(0)
        return self._allocate(capacity)

    def trim(self, keep: int) -> None:
        """Frees idle blocks, of the sizes longest unused first, until `keep` bytes are left."""
        if self.idle_bytes <= keep:
            return
        for size_class in sorted(
            self._size_classes.copy().values(), key=lambda size_class: size_class.last_use
        ):
            while self.idle_bytes > keep:
                try:
                    size_class.idle.pop()
                except IndexError:
                    break
                self.idle_bytes -= size_class.capacity
