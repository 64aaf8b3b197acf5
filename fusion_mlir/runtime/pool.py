"""A caching allocator, so that a warm loop neither allocates nor faults pages in.

A block returns to its size class's free list when its allocation dies. No Python code may run then
(see `finalizers`), so the limit on cached bytes is enforced ahead of time: each free list has a
maximum length, and those lengths share the limit.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import attrs

from fusion_mlir.runtime import forks
from fusion_mlir.runtime.signatures import ALIGNMENT
from fusion_mlir.runtime.stats import live_allocations

# Limits on cached free bytes: normally, and before allocating.
_MAX_IDLE_BYTES = 1 << 30
_MAX_IDLE_BYTES_WHILE_GROWING = 1 << 27

ALLOCATION_SLOTS = ("__del__", "block", "nbytes")

_clock = itertools.count()
_forget = live_allocations.pop


@attrs.define(eq=False)
class MemoryBlock:
    handle: Any  # As the calling convention wants it: an address, or a buffer of IREE's.
    owner: Any  # Keeps the memory alive.


class Allocation:
    """The use of the first `nbytes` of a block. A subclass has `ALLOCATION_SLOTS`."""

    __del__: Callable[[], None]  # Set for each instance, to a function written in C.
    block: MemoryBlock
    nbytes: int

    def detach(self) -> None:
        """Has the block freed with this allocation, instead of cached."""
        self.__del__ = type(None)


class SizeClass:
    """The blocks of one capacity."""

    def __init__(self, pool: Pool, capacity: int) -> None:
        self.capacity = capacity
        self.free: collections.deque[MemoryBlock] = collections.deque(maxlen=0)
        self.last_use = 0
        self._pool = pool
        self._release = self.free.append
        self._new_allocation = pool.allocation_maker(capacity)

    def allocate(self, nbytes: int) -> Allocation:
        self.last_use = next(_clock)
        try:
            block = self.free.pop()
        except IndexError:
            block = self._pool.grow(self)
        allocation = self._new_allocation(block.handle)
        allocation.block, allocation.nbytes = block, nbytes
        allocation.__del__ = functools.partial(self._release, block)
        if nbytes:
            live_allocations[weakref.ref(allocation, _forget)] = nbytes
        return allocation

    @property
    def quota(self) -> int:
        """The bytes that the free list may hold."""
        return (self.free.maxlen or 0) * self.capacity

    def reset(self, quota: int) -> None:
        """Empties the free list and sets its quota. Live allocations refer to this very list."""
        self.free.__init__((), quota // self.capacity)  # type: ignore[misc]


class Pool:
    """One device's memory. `allocation_maker(capacity)(handle)` gives a blank allocation."""

    def __init__(
        self,
        allocate_block: Callable[[int], MemoryBlock],
        allocation_maker: Callable[[int], Callable[[Any], Allocation]],
    ) -> None:
        self._allocate_block = allocate_block
        self.allocation_maker = allocation_maker
        self._size_classes: dict[int, SizeClass] = {}
        self._lock = forks.Lock()
        self._quotas = 0  # At least the sum of the size classes' quotas.
        self.limit = _MAX_IDLE_BYTES

    @property
    def idle_bytes(self) -> int:
        return sum([len(each.free) * each.capacity for each in self._size_classes.copy().values()])

    def size_class(self, nbytes: int) -> SizeClass:
        """The smallest size class that fits `nbytes`. There are eight for each power of two."""
        step = max(ALIGNMENT, 1 << nbytes.bit_length() >> 4)
        capacity = -(-max(nbytes, 1) // step) * step
        classes = self._size_classes
        return classes.get(capacity) or classes.setdefault(capacity, SizeClass(self, capacity))

    def allocate(self, nbytes: int) -> Allocation:
        return self.size_class(nbytes).allocate(nbytes)

    def grow(self, size_class: SizeClass) -> MemoryBlock:
        """A new block for a size class whose free list is empty."""
        capacity = size_class.capacity
        with self._lock:
            self._raise_quota(size_class)
        # A loop that alternates between large sizes must be able to keep a block of each.
        if capacity > ALIGNMENT:  # A GPU's status words pile up for a while, and displace nothing.
            self.trim(max(_MAX_IDLE_BYTES_WHILE_GROWING, 4 * capacity))
        with contextlib.suppress(Exception):
            return self._allocate_block(capacity)
        self.trim(0)
        return self._allocate_block(capacity)

    def _raise_quota(self, size_class: SizeClass) -> None:
        """Makes room for one more block, at the cost of the size classes longest unused."""
        if (quota := size_class.quota + size_class.capacity) > self.limit:
            return
        self._quotas += size_class.capacity
        if self._quotas > self.limit:
            others = [each for each in self._by_last_use() if each is not size_class]
            total = quota + sum([each.quota for each in others])
            for each in others:
                if total > self.limit:
                    total -= each.quota
                    each.reset(0)
            self._quotas = total
        size_class.reset(quota)

    def trim(self, keep: int) -> None:
        """Frees cached blocks, of the sizes longest unused first, until `keep` bytes are left."""
        if self._quotas <= keep or (excess := self.idle_bytes - keep) <= 0:
            return
        for size_class in self._by_last_use():
            with contextlib.suppress(IndexError):
                while excess > 0:
                    size_class.free.pop()
                    excess -= size_class.capacity

    def _by_last_use(self) -> list[SizeClass]:
        return sorted(self._size_classes.copy().values(), key=lambda each: each.last_use)
