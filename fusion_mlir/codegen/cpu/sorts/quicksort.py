"""A vectorised quicksort for one thread, which also selects.

Segments are partitioned back and forth between two copies, until a network can sort them. A pivot
is the median of a sample. After two lopsided splits in a row it is the middle of the segment's
range of values instead, so the depth is at most O(log n) plus three times the bits of an item.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import attrs

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.cpu.sorts import networks
from fusion_mlir.codegen.cpu.sorts.networks import SortItems
from fusion_mlir.codegen.cpu.sorts.runs import ItemRun
from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels.terms import MemRef

# Splits that leave 7/8 of 2**48 items, and three lopsided ones for each of 128 bits.
_MAX_DEPTH = 256 + 3 * 128
# In place of a segment's number of lopsided splits: all of its items are equal.
_ALL_EQUAL = -1


@attrs.frozen
class Area:
    """Working memory for `length` items: two copies, with `slack` before, between and after them.

    The items are given in copy 0, and end up sorted at the start of `memory`. Segments are finished
    from left to right, so a store of whole vectors there overwrites nothing that is still needed.
    """

    memory: ItemRun
    length: Size
    slack: int

    @staticmethod
    def size(length: Size, slack: int) -> Size:
        return 2 * length + 3 * slack

    def copy(self, number: Size) -> ItemRun:
        return self.memory + (self.slack + number * (self.length + self.slack))


@attrs.frozen
class Quicksort:
    """Puts the ranks from `start` to `stop` in their places, or all of them if `ranks` is None.

    With `keeps_rest`, the other items are left on their side of those. `networks` are the sizes of
    the base cases, in vectors, ascending; the last fills the area's slack.
    """

    area: Area
    networks: Sequence[int]
    ranks: tuple[Size, Size] | None = None
    keeps_rest: bool = True

    @property
    def _emitter(self) -> KernelEmitter:
        return self.area.memory.emitter

    def _integer(self, size: Size) -> VectorValue:
        return self._emitter.indices.integers(size, 1, INT64)

    def emit(self) -> None:
        area, emitter = self.area, self._emitter
        if sizes.is_nonnegative(area.slack - area.length):
            self._sort_short(area.copy(0), area.memory, area.length, self.networks)
            return
        # Each pending segment is its end, its copy and its number of lopsided splits in a row.
        pending = emitter.memory.allocate("segments", INT64, 3 * _MAX_DEPTH)
        zero = self._integer(0)
        self._push(pending, 0, self._integer(area.length), zero, zero)
        emitter.loops.repeat_while(
            [zero, zero], lambda state: state[1] >= 0, functools.partial(self._step, pending)
        )

    def _push(self, pending: MemRef, depth: Size, *fields: VectorValue) -> None:
        for number, x in enumerate(fields):
            self._emitter.memory.store(pending, 3 * depth + number, x)

    def _step(self, pending: MemRef, state: State) -> State:
        """Splits or finishes the leftmost segment. The state is its start, and its depth."""
        area, loops, size = self.area, self._emitter.loops, self._emitter.indices.name
        first, depth = map(size, state)
        stop, copy, lopsided = (self._emitter.memory.load(pending, 3 * depth + n) for n in range(3))
        count = stop - state[0]
        length, source = size(count), area.copy(size(copy)) + first
        is_wanted = count > 0
        if self.ranks is not None:
            low, high = map(self._integer, self.ranks)
            is_wanted = is_wanted & (state[0] < high) & (stop > low)
        is_unsorted = is_wanted & lopsided.differs(_ALL_EQUAL)
        is_split = is_unsorted & (count > area.slack)

        def partition(pivot: SortItems) -> State:
            target = area.copy(size(1 - copy)) + first
            left = source.partition_to(target, length, pivot)
            # Rounded down, so that a split which moves nothing is lopsided at any length.
            most = count * 7 >> 3
            for level, (end, part) in enumerate([(stop, count - left), (state[0] + left, left)]):
                in_a_row = lanes.select(part > most, lopsided + 1, 0)
                self._push(pending, depth + level, end, 1 - copy, in_a_row)
            return [state[0], state[1] + 1]

        def split() -> State:
            is_varied, *pivot = loops.if_then(
                (lopsided > 0).value,
                [self._emitter.constant(True, dtypes.BOOL, 1), *_sampled_pivot(source, length)],
                lambda sampled: _safe_pivot(source, length, sampled[1:], lopsided),
            )
            return loops.choose(
                is_varied.value, lambda: partition(pivot), mark_all_equal, like=state
            )

        def mark_all_equal() -> State:
            self._push(pending, depth, stop, copy, lopsided.like(_ALL_EQUAL))
            return state

        def finish() -> State:
            result = area.memory + first
            kept = length if self.keeps_rest else size(lanes.select(is_wanted, count, 0))
            loops.if_else(
                is_unsorted.value,
                lambda: self._sort_short(source, result, length, self.networks),
                lambda: source.copy_to(result, kept),
            )
            return [stop, state[1] - 1]

        return loops.choose(is_split.value, split, finish, like=state)

    def _sort_short(
        self, source: ItemRun, result: ItemRun, length: Size, counts: Sequence[int]
    ) -> None:
        """Sorts by the smallest of the networks of `counts` vectors that holds `length` items."""
        [count, *larger], width = counts, source.width
        if larger:
            self._emitter.loops.if_else(
                self._emitter.loops.compare("sle", length, count * width),
                lambda: self._sort_short(source, result, length, [count]),
                lambda: self._sort_short(source, result, length, larger),
            )
            return
        smaller = max((each for each in self.networks if each < count), default=0)
        rows = [
            source.load(n * width) if n < smaller else source.load_padded(n * width, length)
            for n in range(count)
        ]
        if count == 1 and isinstance(length, int):
            rows = [networks.sort_lanes(rows[0], length)]
        else:
            rows = networks.sort_vectors(rows)
        for number, items in enumerate(rows):
            result.store(number * width, items)


def _sampled_pivot(run: ItemRun, length: Size) -> SortItems:
    """The median across lanes of the medians of three vectors."""
    width = run.width
    first, second, third = (run.load((length - width) * n // 8) for n in (1, 4, 7))
    lesser, greater = networks.ordered(first, second)
    medians = networks.ordered(lesser, networks.ordered(greater, third)[0])[1]
    medians = networks.sort_lanes(medians, width)
    return [vectors.shuffle(x, x, [(width - 1) // 2]) for x in medians]


def _safe_pivot(run: ItemRun, length: Size, sampled: SortItems, lopsided: VectorValue) -> State:
    """Whether the items differ at all, and a pivot that then leaves some on each side."""
    least, greatest = run.extremes(length)
    ranges = list(zip(least, greatest, strict=True))
    differ = [low < high for low, high in ranges]
    pivot = [(low & high) + ((low ^ high) >> 1) for low, high in ranges]
    if run.parts == 1:
        # A split is mostly lopsided because many items equal the pivot. This splits those off.
        below = lanes.at_most(sampled[0], greatest[0] - 1)
        pivot = [lanes.select(lopsided.equals(1), below, pivot[0])]
    else:
        pivot[1] = lanes.select(differ[0], greatest[1], pivot[1])
    return [functools.reduce(operator.or_, differ), *pivot]
