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


class Block(NamedTuple):
    place: Any  # As the calling convention wants it: an address, or a buffer of IREE's.
    owner: object


class Lease:
    """The use of the first `nbytes` of a block."""

    shelf: Shelf
    block: Block
    nbytes: int

    def __del__(self, counters: Any = counters) -> None:  # Globals may be gone at exit.
        counters.live_bytes -= self.nbytes
        shelf = self.shelf
        shelf.idle.append(self.block)
        pool = shelf.pool
        pool.idle_bytes += shelf.capacity
        if pool.idle_bytes > pool.limit:
            pool.trim(pool.limit)


class Shelf:
    """The blocks of one capacity."""

    def __init__(self, pool: Pool, capacity: int) -> None:
        self.pool = pool
        self.capacity = capacity
        self.idle: list[Block] = []
        self.last_use = 0
        self._new_lease = pool.lease_maker(capacity)

    def lease(self, nbytes: int) -> Lease:
        try:
            block = self.idle.pop()
            self.pool.idle_bytes -= self.capacity
        except IndexError:
            block = self.pool.grow(self.capacity)
        self.last_use = next(_clock)
        lease = self._new_lease(block.place)
        lease.shelf, lease.block, lease.nbytes = self, block, nbytes
        counters.live_bytes += nbytes
        return lease


class Pool:
    """One device's memory. `lease_maker(capacity)(place)` gives a blank lease."""

    def __init__(
        self,
        allocate: Callable[[int], Block],
        lease_maker: Callable[[int], Callable[[Any], Lease]],
    ) -> None:
        self._allocate = allocate
        self.lease_maker = lease_maker
        self._shelves: dict[int, Shelf] = {}
        self.idle_bytes = 0
        self.limit = _MOST_IDLE_BYTES

    def shelf(self, nbytes: int) -> Shelf:
        """Where blocks that hold `nbytes` are kept. There are eight capacities to a doubling."""
        step = max(ALIGNMENT, 1 << nbytes.bit_length() >> 4)
        capacity = -(-max(nbytes, 1) // step) * step
        shelves = self._shelves
        return shelves.get(capacity) or shelves.setdefault(capacity, Shelf(self, capacity))

    def lease(self, nbytes: int) -> Lease:
        return self.shelf(nbytes).lease(nbytes)

    def grow(self, capacity: int) -> Block:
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
        for shelf in sorted(self._shelves.copy().values(), key=lambda shelf: shelf.last_use):
            while self.idle_bytes > keep:
                try:
                    shelf.idle.pop()
                except IndexError:
                    break
                self.idle_bytes -= shelf.capacity
