"""What the ways of sorting share: how a row's items are read, compared and written."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from iree.compiler.dialects import arith

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.threads import clamped
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT32, INT64, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.keys import sort_key
from fusion_mlir.kernels.terms import Term
from fusion_mlir.targets import VULKAN_REACH, Target

# The bits of an element and, if the sort returns indices, its index.
Item: TypeAlias = State

# Counts per thread are odd, so that the threads' runs start in different banks.
_MAX_PER_THREAD = {"cuda": 15, "vulkan": 7}
# The scratch memory for a longer row, 512 GiB, exists on no CUDA device.
_CUDA_REACH = 1 << 36


class Sort:
    """What is sorted, and the size of a tile that shared memory holds."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        [self.axis] = kernel.reduction_axes
        self.rows, self.length = count(kernel.parallel_axes), extent(self.axis)
        reach = _CUDA_REACH if target.kind == "cuda" else VULKAN_REACH // 4
        self.max_length = self.length if isinstance(self.length, int) else reach
        self.results = kernel.sorts
        [self.value] = self.results[0].operands
        self._wide = threads.exchange_dtype(self.value.dtype)
        self._bits = Term(dtypes.unsigned_like(self._wide))
        element = terms.apply("bitcast", self._bits, dtype=self._wide)
        self._key, short_key = (
            sort_key(x, descending=self.results[0].descending)
            for x in (element, terms.cast(element, self.value.dtype))
        )
        self._short_key = terms.cast(short_key, self._bits.dtype)
        # A search adds several positions.
        self.index_dtype: DType = INT32 if self.max_length <= 1 << 29 else INT64
        has_indices = any(term.gives_indices for term in self.results)
        self.item_dtypes = [self._bits.dtype, *[self.index_dtype] * has_indices]
        self.threads = threads.max_workgroup_size(target)
        slot_bytes = sum(dtype.itemsize for dtype in self.item_dtypes)
        # One slot for each thread is kept for the exchanges of a team.
        most = min(
            threads.max_shared_bytes(target) // (self.threads * slot_bytes) - 1,
            _MAX_PER_THREAD[target.kind],
        )
        self.per_thread = (most - 1) | 1
        self.tile = self.threads * self.per_thread
        if sizes.is_nonnegative(self.tile - self.length):
            self.max_length = min(self.max_length, self.tile)

    def row(self, number: Size) -> Point:
        return Point().within(self.kernel.parallel_axes, number)

    def value_of(self, bits: Term) -> Term:
        return terms.cast(terms.apply("bitcast", bits, dtype=self._wide), self.value.dtype)

    def short_key(self, emitter: KernelEmitter, bits: VectorValue) -> VectorValue:
        """A key with no more bits than the elements have. It does not order `read`'s padding."""
        return emitter.evaluate(self._short_key, Point(known={self._bits: bits}))

    def key(self, emitter: KernelEmitter, bits: VectorValue) -> VectorValue:
        return emitter.evaluate(self._key, Point(known={self._bits: bits}))

    def load(self, emitter: KernelEmitter, row: Point, position: Size) -> Item:
        value = emitter.evaluate(self.value, row.at({self.axis: position}))
        indices = (emitter.indices.integers(position, 1, dtype) for dtype in self.item_dtypes[1:])
        return [value.convert(self._wide).view(self._bits.dtype), *indices]

    def in_tile(
        self, emitter: KernelEmitter, first: Size, length: int, slot: Size
    ) -> tuple[VectorValue, Size]:
        """Whether a slot of the tile from `first` on is in the row, and the nearest place in it.

        It compares in 32 bits, which halves the instructions.
        """
        own, last = (
            emitter.indices.integers(n, 1, INT32)
            for n in (slot, sizes.minimum(self.length - first, length) - 1)
        )
        return own <= last, first + emitter.indices.name(own.map(arith.minui, last), length)

    def read(self, emitter: KernelEmitter, row: Point, position: Size) -> Item:
        """Beyond the row's end it is the value that sorts last, which stays behind its equals."""
        bits, *indices = self.load(emitter, row, clamped(emitter, position, self.length))
        last = np.nan if self._wide in dtypes.FLOATS else dtypes.highest(self._wide)
        last = dtypes.lowest(self._wide) if self.results[0].descending else last
        padding = np.array(last, self._wide).view(bits.dtype).item()
        in_bounds = emitter.indices.nonnegative(self.length - 1 - position, 1)
        return [lanes.select(in_bounds, bits, padding), *indices]

    def write(self, emitter: KernelEmitter, row: Point, position: Size, item: Item) -> None:
        at = row.at({self.axis: position})
        for term in self.results:
            found = item[1] if term.gives_indices else item[0].view(self._wide)
            at.known[term] = threads.exchange_cast(found, term.dtype)
        ranks, remaining = self.results[0].ranks, list[Size]([1])
        if ranks and not ranks.whole:
            remaining = [position + 1 - ranks.start, ranks.start + ranks.count - position]
        threads.store_if(emitter, remaining, self.kernel.stores, at)
