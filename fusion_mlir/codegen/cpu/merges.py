"""Merges sorted runs in memory, a vector at a time."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
from iree.compiler.dialects import math, vector

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.cpu import networks
from fusion_mlir.codegen.cpu.networks import Items
from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.codegen.searches import bisect
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT32, INT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels.terms import MemRef


@attrs.frozen
class Runs:
    """Two neighbouring runs: from `start` to `middle`, and from there to `end`."""

    start: Size
    middle: Size
    end: Size

    @staticmethod
    def at(start: Size, run: Size, limit: Size) -> Runs:
        return Runs(start, *(sizes.minimum(start + n * run, limit) for n in (1, 2)))


@attrs.frozen
class Merger:
    """Each buffer holds two copies, `half` apart, and a merge goes from one to the other.

    Runs are whole vectors long, and a vector beyond the last can be read.
    """

    emitter: KernelEmitter
    buffers: Sequence[MemRef]
    half: Size
    width: int

    def load(self, copy: Size, place: Size, width: int) -> Items:
        address = copy * self.half + place + vectors.lane(width)
        return [self.emitter.memory.load(buffer, address, width) for buffer in self.buffers]

    def store(self, copy: Size, place: Size, items: Items) -> None:
        address = copy * self.half + place + vectors.lane(self.width)
        for buffer, x in zip(self.buffers, items, strict=True):
            self.emitter.memory.store(buffer, address, x, self.width)

    def padded(self, items: Items, count: Size) -> Items:
        """The first `count` items, and after them the largest that there can be."""
        largest = [self.emitter.constant(dtypes.highest(x.dtype), x.dtype, x.width) for x in items]
        return networks.either(self.emitter.indices.first(count, self.width), items, largest)

    def _integer(self, size: Size) -> VectorValue:
        return self.emitter.indices.integers(size, 1, INT64)

    def _size(self, x: VectorValue) -> Size:
        return self.emitter.indices.name(x, None)

    def passes(self, length: Size) -> Size:
        """How many rounds of merges make one run of the sorted vectors in `length` items."""
        more = sizes.maximum(length // self.width - 1, 0)
        if isinstance(more, int):
            return more.bit_length()
        return self._size(64 - self._integer(more).map(math.ctlz))

    def merge_all(self, start: Size, length: Size, passes: Size) -> None:
        """Sorts items whose vectors are sorted. They begin in copy `passes % 2`, and end in 0."""
        loops = self.emitter.loops

        def merge_pairs(level: Size) -> None:
            run = self._size(self._integer(self.width) << self._integer(level))

            def merge_pair(pair: Size) -> None:
                runs = Runs.at(start + 2 * run * pair, run, start + length)
                self.merge((passes - level) % 2, runs, runs.start, runs.start, runs.end)

            loops.for_each(0, sizes.ceildiv(length, 2 * run), merge_pair)

        loops.for_each(0, passes, merge_pairs)

    def cut(self, copy: Size, runs: Runs, place: Size) -> Size:
        """How far the merged items before `place` reach into the first run."""
        both = self._integer(place + runs.middle)

        def is_taken(cut: VectorValue) -> VectorValue:
            other = lanes.at_least(both - cut - 1, 0)
            return networks.in_order(*(self.load(copy, self._size(at), 1) for at in (cut, other)))

        low = self._integer(sizes.maximum(place + runs.middle - runs.end, runs.start))
        high = self._integer(sizes.minimum(place, runs.middle))
        steps = self._size(64 - (high - low).map(math.ctlz))
        return self._size(bisect(self.emitter, low, high, steps, is_taken))

    def merge(self, copy: Size, runs: Runs, cut: Size, first: Size, stop: Size) -> None:
        """Writes the merged items from `first`, whose cut is `cut`, to `stop`.

        Of the next vector of one run and the reversed next vector of the other, the smaller in
        each lane are the next items of the result. So only a comparison stands between one step
        and the next, and the network that orders those items runs beside it.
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
        state = [self._integer(at) for at in (cut, first + runs.middle - cut)]
        self.emitter.loops.for_loop(0, (stop - first) // width, state, step)


def _count(mask: VectorValue) -> VectorValue:
    ones = mask.convert(INT32).value
    total = vector.reduction(lanes.register_type(INT32, 1), vector.CombiningKind.ADD, ones)
    return VectorValue(total, dtypes.UINT32, 1).convert(INT64)
