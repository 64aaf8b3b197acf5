"""Merges sorted runs in memory, a vector at a time."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
from iree.compiler.dialects import math, vector

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.cpu import networks
from fusion_mlir.codegen.cpu.networks import SortItems
from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.codegen.searches import bisect
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT32, INT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels.terms import MemRef


@attrs.frozen
class RunPair:
    """Two adjacent sorted runs: from `start` to `middle`, and from there to `end`."""

    start: Size
    middle: Size
    end: Size

    @staticmethod
    def at(start: Size, run: Size, limit: Size) -> RunPair:
        return RunPair(start, *(sizes.minimum(start + n * run, limit) for n in (1, 2)))


@attrs.frozen
class Merger:
    """Merges between two halves of each buffer: `copy` 0, and `copy` 1 at offset `half`.

    Runs are a whole number of vectors long, and one vector beyond the last may be read.
    """

    emitter: KernelEmitter
    buffers: Sequence[MemRef]
    half: Size
    width: int

    def load(self, copy: Size, position: Size, width: int) -> SortItems:
        address = copy * self.half + position + vectors.lane(width)
        return [self.emitter.memory.load(buffer, address, width) for buffer in self.buffers]

    def store(self, copy: Size, position: Size, items: SortItems) -> None:
        address = copy * self.half + position + vectors.lane(self.width)
        for buffer, x in zip(self.buffers, items, strict=True):
            self.emitter.memory.store(buffer, address, x, self.width)

    def padded(self, items: SortItems, count: Size) -> SortItems:
        """The first `count` items, with the maximum value in the remaining lanes."""
        largest = [self.emitter.constant(dtypes.highest(x.dtype), x.dtype, x.width) for x in items]
        return networks.either(self.emitter.indices.prefix_mask(count, self.width), items, largest)

    def _integer(self, size: Size) -> VectorValue:
        return self.emitter.indices.integers(size, 1, INT64)

    def _size(self, x: VectorValue) -> Size:
        return self.emitter.indices.name(x, None)

    def passes(self, length: Size) -> Size:
        """How many merge passes turn `length` items, sorted within each vector, into one run."""
        more = sizes.maximum(length // self.width - 1, 0)
        if isinstance(more, int):
            return more.bit_length()
        return self._size(64 - self._integer(more).map(math.ctlz))

    def merge_all(self, start: Size, length: Size, passes: Size) -> None:
        """Sorts items that are sorted within each vector, from copy `passes % 2` into copy 0."""
        loops = self.emitter.loops

        def merge_pairs(level: Size) -> None:
            run = self._size(self._integer(self.width) << self._integer(level))

            def merge_pair(pair: Size) -> None:
                runs = RunPair.at(start + 2 * run * pair, run, start + length)
                self.merge((passes - level) % 2, runs, runs.start, runs.start, runs.end)

            loops.for_each(0, sizes.ceildiv(length, 2 * run), merge_pair)

        loops.for_each(0, passes, merge_pairs)

    def merge_path(self, copy: Size, runs: RunPair, position: Size) -> Size:
        """Where the first run is split by the merged items before `position`: a binary search."""
        both = self._integer(position + runs.middle)

        def is_before(split: VectorValue) -> VectorValue:
            other = lanes.at_least(both - split - 1, 0)
            return networks.in_order(*(self.load(copy, self._size(at), 1) for at in (split, other)))

        low = self._integer(sizes.maximum(position + runs.middle - runs.end, runs.start))
        high = self._integer(sizes.minimum(position, runs.middle))
        steps = self._size(64 - (high - low).map(math.ctlz))
        return self._size(bisect(self.emitter, low, high, steps, is_before))

    def merge(self, copy: Size, runs: RunPair, split: Size, first: Size, stop: Size) -> None:
        """Writes the merged items from `first` to `stop`. `split` is the merge path at `first`.

        The lane-wise minimum of one run's next vector and the other's, reversed, is the next vector
        of the result, in bitonic order. So only one comparison is on the loop's critical path, and
        the sorting network runs off it.
        """
        width = self.width
        ends = runs.middle, runs.end

        def step(number: Size, state: State) -> State:
            left, right = (
                self.padded(self.load(copy, at, width), end - at)
                for at, end in zip(map(self._size, state), ends, strict=True)
            )
            right = networks.flipped(right, width - 1)
            from_left = networks.in_order(left, right)
            smallest = networks.either(from_left, left, right)
            self.store(1 - copy, first + number * width, networks.sort_bitonic(smallest, width))
            taken = _count(from_left)
            # Padding can tie with real items, and be taken in their place.
            return [lanes.at_most(state[0] + taken, middle), state[1] + width - taken]

        middle = self._integer(runs.middle)
        state = [self._integer(at) for at in (split, first + runs.middle - split)]
        self.emitter.loops.for_loop(0, (stop - first) // width, state, step)


def _count(mask: VectorValue) -> VectorValue:
    ones = mask.convert(INT32).value
    total = vector.reduction(lanes.register_type(INT32, 1), vector.CombiningKind.ADD, ones)
    return VectorValue(total, dtypes.UINT32, 1).convert(INT64)
