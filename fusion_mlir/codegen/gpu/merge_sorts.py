"""A stable merge sort along the merge path.

One launch sorts tiles in shared memory, and each further launch merges pairs of runs. In both, a
thread bisects for the start of its own few outputs and then merges those serially.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.sort_items import Item, Sort
from fusion_mlir.codegen.gpu.threads import SharedArray, TeamLayout, TeamMember, clamped
from fusion_mlir.codegen.host.launches import REPETITION, Launch
from fusion_mlir.codegen.lanes import VectorValue, select_all
from fusion_mlir.codegen.loops import State
from fusion_mlir.codegen.searches import bisect
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import INT32
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.indices import count
from fusion_mlir.kernels.terms import MemRef

# The threads that probe together for one end of a workgroup's inputs in global memory.
_PROBES = 16


def merge_sort_launches(sort: Sort, longest: int) -> list[Launch]:
    """For rows of up to `longest`. Two kernels, in turn, serve all merges."""
    merges = (max(min(longest, sort.max_length) - 1, 0) // sort.tile).bit_length()
    if merges == 0:
        return [_tile_launch(sort, [])]
    size = sort.rows * sort.length * sizes.is_above(sort.length, sort.tile)
    first, second = ([MemRef("runs", dtype, size) for dtype in sort.item_dtypes] for _ in range(2))
    if merges == 1:
        return [_tile_launch(sort, first), _merge_launch(sort, first, []).repeated(0)]
    back_and_forth = _merge_launch(sort, first, second), _merge_launch(sort, second, first)
    merging = (
        back_and_forth[n % 2].repeated(n).only_if(sizes.is_above(sort.length, sort.tile << n))
        for n in range(merges)
    )
    return [_tile_launch(sort, first), *merging]


class _SharedTile:
    """A workgroup's items in shared memory. Each thread makes `per_thread` consecutive ones."""

    def __init__(self, emitter: KernelEmitter, sort: Sort, size: int, per_thread: int) -> None:
        self._emitter, self._sort, self._size, self._per_thread = emitter, sort, size, per_thread
        self.thread = threads.thread_id(emitter, size)
        self._capacity = size * per_thread
        self._arrays = [SharedArray.allocate(emitter, d, self._capacity) for d in sort.item_dtypes]

    def _load(self, slot: Size) -> Item:
        return [array.load(slot) for array in self._arrays]

    def _store(self, slots: Sequence[Size], items: Sequence[Item]) -> None:
        for slot, item in zip(slots, items, strict=True):
            for array, x in zip(self._arrays, item, strict=True):
                array.store(slot, x)
        threads.barrier(self._emitter)

    @property
    def _own_slots(self) -> list[Size]:
        return [self.thread * self._per_thread + n for n in range(self._per_thread)]

    def fill(self, read: Callable[[Size], Item]) -> None:
        slots = [first + self.thread for first in range(0, self._capacity, self._size)]
        self._store(slots, [read(slot) for slot in slots])

    def for_each_item(self, visit: Callable[[Size, Item], None]) -> None:
        def step(number: Size) -> None:
            slot = number * self._size + self.thread
            visit(slot, self._load(slot))

        self._emitter.loops.for_each(0, self._per_thread, step)

    def sort_own_items(self) -> None:
        """An odd-even transposition network. It swaps only neighbours, so it is stable."""
        items = [self._load(slot) for slot in self._own_slots]
        keys = [self._sort.key(self._emitter, item[0]) for item in items]

        def two_rounds(_: Size, state: State) -> State:
            width = len(items[0]) + 1
            keyed = [state[n : n + width] for n in range(0, len(state), width)]
            for n in (*range(0, len(items) - 1, 2), *range(1, len(items) - 1, 2)):
                a, b = keyed[n : n + 2]
                swap = a[0] > b[0]
                keyed[n : n + 2] = select_all(swap, b, a), select_all(swap, a, b)
            return [x for each in keyed for x in each]

        start = [x for key, item in zip(keys, items, strict=True) for x in (key, *item)]
        state = iter(self._emitter.loops.for_loop(0, (len(items) + 1) // 2, start, two_rounds))
        self._store(self._own_slots, [[next(state) for _ in (0, *item)][1:] for item in items])

    def merge(
        self, start: VectorValue, middle: VectorValue, stop: VectorValue, steps: Size
    ) -> None:
        """Makes the thread's items of the merge of two neighbouring runs of slots.

        `steps` is at least the bit length of the shorter run's length.
        """
        emitter = self._emitter

        def slot_at(slot: VectorValue) -> Size:
            # As an unsigned number, a negative slot is too large as well.
            inside = lanes.at_most(slot.unsigned, self._capacity - 1)
            return emitter.indices.name(inside, self._capacity)

        def head(slot: VectorValue) -> State:
            bits = self._arrays[0].load(slot_at(slot))
            return [self._sort.key(emitter, bits), slot, bits]

        # The slots of the two heads add up to this.
        total = emitter.indices.integers(self._own_slots[0], 1, INT32) + middle
        low, high = lanes.at_least(total - stop, start), lanes.at_most(total - middle, middle)
        first = bisect(emitter, low, high, steps, lambda n: head(n)[0] <= head(total - n - 1)[0])
        left, right, items = head(first), head(total - first), []
        for _ in range(self._per_thread):
            from_left = (right[1] >= stop) | ((left[1] < middle) & (left[0] <= right[0]))
            _, slot, bits = select_all(from_left, left, right)
            items.append([bits, *(array.load(slot_at(slot)) for array in self._arrays[1:])])
            following = head(slot + 1)
            left = select_all(from_left, following, left)
            right = select_all(from_left, right, following)
        threads.barrier(emitter)
        self._store(self._own_slots, items)


def _output(
    emitter: KernelEmitter,
    sort: Sort,
    runs: Sequence[MemRef],
    run_length: Size,
    row: Size,
    position: Size,
    item: Item,
) -> None:
    """Stores an item in the results if its run is the whole row, and else in `runs`."""

    def to_runs() -> None:
        for buffer, x in zip(runs, item, strict=False):
            emitter.memory.store(buffer, row * sort.length + position, x)

    def to_results() -> None:
        sort.write(emitter, sort.row(row), position, item)

    unmerged = sort.length - run_length if runs else 0
    emitter.loops.when_positive(unmerged, to_runs)
    emitter.loops.when_positive(1 - unmerged, to_results)


def _tile_launch(sort: Sort, runs: Sequence[MemRef]) -> Launch:
    """A team of threads sorts each segment: a tile of a long row, or a short row whole."""
    length, size, per_thread = sort.length, sort.threads, sort.per_thread
    team_size = sizes.maximum(sizes.minimum(sizes.ceildiv(length, per_thread), size), 1)
    if isinstance(length, int) and length <= sort.tile:
        assert isinstance(team_size, int)
        per_thread, size = -(-length // team_size) | 1, size // team_size * team_size
    per_row = sizes.ceildiv(length, sort.tile)
    segments = count(sort.kernel.parallel_axes) * per_row

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        loops, tile = emitter.loops, _SharedTile(emitter, sort, size, per_thread)
        members = loops.named(team_size)
        teams, slots = loops.named(size // members), members * per_thread

        def locate(slot: Size) -> tuple[Size, Size, Size]:
            """Its row and position, and a number that is positive unless its segment is spare."""
            team = loops.named(slot // slots)
            segment = workgroup * teams + team
            inside = clamped(emitter, segment, segments)
            position = loops.named(inside % per_row * sort.tile + slot - team * slots)
            remaining = sizes.minimum(segments - segment, teams - team)
            return loops.named(inside // per_row), position, remaining

        def read(slot: Size) -> Item:
            row, position, _ = locate(slot)
            return sort.read(emitter, sort.row(row), position)

        def merge(level: Size) -> None:
            rank, first, last, shift = (
                emitter.indices.integers(n, 1, INT32)
                for n in (tile.thread % members, tile.thread // members * members, members, level)
            )
            half = rank.like(1) << shift
            start = rank & -(half + half)
            bounds = (lanes.at_most(n, last) for n in (start, start + half, start + half + half))
            begin, middle, stop = ((first + n) * per_thread for n in bounds)
            tile.merge(begin, middle, stop, level + per_thread.bit_length())

        def write(slot: Size, item: Item) -> None:
            row, position, remaining = locate(slot)
            output = functools.partial(_output, emitter, sort, runs, sort.tile, row, position, item)
            loops.when_positive(sizes.minimum(remaining, length - position), output)

        tile.fill(read)
        tile.sort_own_items()
        powers = (1 << n for n in range(size.bit_length()))
        loops.for_each(0, sizes.total(sizes.is_above(members, power) for power in powers), merge)
        tile.for_each_item(write)

    writes = [*runs, *sort.kernel.writes]
    return Launch(sizes.ceildiv(segments, size // team_size), emit, sort.kernel.reads, writes, size)


def _merge_launch(sort: Sort, source: Sequence[MemRef], runs: Sequence[MemRef]) -> Launch:
    """Each workgroup makes one tile of the merge of two runs."""
    length, per_row = sort.length, sizes.ceildiv(sort.length, sort.tile)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        loops, tile = emitter.loops, _SharedTile(emitter, sort, sort.threads, sort.per_thread)
        shift = emitter.indices.integers(level := REPETITION.expr, 1, INT32)
        tiles = emitter.indices.name(shift.like(1) << shift)
        run = tiles * sort.tile

        def merge() -> None:
            row, number = loops.named(workgroup // per_row), loops.named(workgroup % per_row)
            first, start = number * sort.tile, loops.named(number // (2 * tiles)) * 2 * run
            items = loops.named(sizes.minimum(length - first, sort.tile))
            middle, stop = (loops.named(sizes.minimum(length, start + n * run)) for n in (1, 2))
            pair = _GlobalRunPair(emitter, sort, source, row * length, (start, middle, stop))
            left, left_end = pair.left_positions(
                first, first + items, level + sort.tile.bit_length()
            )
            from_left = left_end - left

            def read(slot: Size) -> Item:
                right = first + middle - left - from_left
                is_left = emitter.indices.nonnegative(from_left - 1 - slot, 1)
                sides = (emitter.indices.integers(n, 1, sort.index_dtype) for n in (left, right))
                position = emitter.indices.name(lanes.select(is_left, *sides))
                return pair.load(position + clamped(emitter, slot, items))

            def write(slot: Size, item: Item) -> None:
                loops.when_positive(
                    items - slot,
                    lambda: _output(emitter, sort, runs, 2 * run, row, first + slot, item),
                )

            tile.fill(read)
            zero, split, end = (
                emitter.indices.integers(n, 1, INT32) for n in (0, from_left, items)
            )
            tile.merge(zero, split, end, (sort.tile // 2).bit_length())
            tile.for_each_item(write)

        loops.when_positive(length - run, merge)

    reads = [*source, *(load.buffer for load in terms.loads(sort.kernel.values, sort.results))]
    writes = [*runs, *sort.kernel.writes]
    workgroups = count(sort.kernel.parallel_axes) * per_row * sizes.is_above(length, sort.tile)
    return Launch(workgroups, emit, reads, writes, sort.threads)


@attrs.frozen
class _GlobalRunPair:
    """Two neighbouring runs in global memory, between `bounds` in the row at `offset`."""

    emitter: KernelEmitter
    sort: Sort
    buffers: Sequence[MemRef]
    offset: Size
    bounds: tuple[Size, Size, Size]

    def load(self, position: Size) -> Item:
        address = self.offset + position
        return [
            self.emitter.memory.load(b, address, maybe_out_of_bounds=True) for b in self.buffers
        ]

    def left_positions(self, first: Size, last: Size, bits: Size) -> list[Size]:
        """How far the merge has come in the left run when it writes `first`, and `last`.

        A run has at most `2**bits` items. A probe waits for memory, so many are made at once.
        """
        emitter, sort = self.emitter, self.sort
        teams = TeamLayout(_PROBES, sort.threads // _PROBES, along_rows=True)
        member = TeamMember(emitter, teams)
        output, start, middle, stop, rank = (
            emitter.indices.integers(n, 1, sort.index_dtype)
            for n in (first + member.team % 2 * (last - first), *self.bounds, member.rank)
        )
        total, high = output + middle, lanes.at_most(output, middle)
        bits_per_step = _PROBES.bit_length() - 1

        def key(position: VectorValue) -> VectorValue:
            inside = emitter.indices.name(lanes.at_least(position, 0))
            return sort.key(emitter, self.load(inside)[0])

        def step(number: Size, state: State) -> State:
            shift = sizes.maximum(bits - (number + 1) * bits_per_step, 0)
            stride = rank.like(1) << emitter.indices.integers(shift, 1, rank.dtype)
            probe = lanes.at_most(state[0] + (rank + 1) * stride - 1, high)
            is_before = (probe < high) & (key(probe) <= key(total - probe - 1))
            [passed] = member.sum([lanes.select(is_before, stride, 0)])
            return [state[0] + passed]

        low = lanes.at_least(total - stop, start)
        [found] = emitter.loops.for_loop(0, sizes.ceildiv(bits, bits_per_step), [low], step)
        shared = SharedArray.allocate(emitter, found.dtype, teams.count)
        emitter.loops.when_positive(1 - member.rank, lambda: shared.store(member.team, found))
        threads.barrier(emitter)
        return [emitter.indices.name(shared.load(team)) for team in (0, 1)]
