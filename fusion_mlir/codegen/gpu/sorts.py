"""The sort schedule: a stable merge sort along the merge path.

One launch sorts tiles in shared memory, and each further launch merges pairs of runs. In both, a
thread bisects for the start of its own few outputs and then merges those serially.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.threads import SharedArray, TeamLayout, TeamMember, clamped
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.codegen.searches import bisect
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT32, INT64, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import nests, terms
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.keys import sort_key
from fusion_mlir.kernels.terms import Load, MemRef, Sorted, Term
from fusion_mlir.targets import VULKAN_REACH, Target

# The bits of an element and, if the sort returns indices, its index.
_Item: TypeAlias = State

# Counts per thread are odd, so that the threads' runs start in different banks.
_MAX_PER_THREAD = {"cuda": 15, "vulkan": 7}
# The scratch memory for a longer row, 512 GiB, exists on no CUDA device.
_CUDA_REACH = 1 << 36
# The threads that probe together for one end of a workgroup's inputs in global memory.
_PROBES = 16


def sort_launches(kernel: Kernel, target: Target) -> list[Launch]:
    """A symbolic length gets a launch for each merge that it may need. Spare ones do nothing."""
    sort = _TiledSort(nests.merge(kernel, kernel.reduction_axes)[0], target)
    merges = (max(sort.max_length - 1, 0) // sort.tile).bit_length()
    if merges == 0:
        return [_tile_launch(sort, [])]
    first, second = sort.new_runs(), sort.new_runs()
    if merges == 1:
        return [_tile_launch(sort, [first]), _merge_launch(sort, first, None)]
    back_and_forth = _merge_launch(sort, first, second), _merge_launch(sort, second, first)
    return [_tile_launch(sort, [first, second]), *(back_and_forth[n % 2] for n in range(merges))]


@attrs.frozen
class _Runs:
    """Rows that are sorted in runs of `2**level` tiles.

    With the level in memory, two kernels serve all merges.
    """

    items: Sequence[MemRef]
    level: MemRef

    @property
    def buffers(self) -> list[MemRef]:
        return [*self.items, self.level]

    def set_level(self, emitter: KernelEmitter, workgroup: Size, thread: Size, level: Size) -> None:
        value = emitter.indices.integers(level, 1, INT32)
        emitter.loops.when_positive(
            1 - sizes.maximum(workgroup, thread), lambda: emitter.memory.store(self.level, 0, value)
        )


class _TiledSort:
    """What is sorted, and the size of a tile."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        [self.axis] = kernel.reduction_axes
        self.length = extent(self.axis)
        reach = _CUDA_REACH if target.kind == "cuda" else VULKAN_REACH // 4
        self.max_length = self.length if isinstance(self.length, int) else reach
        self.results = [term for term in kernel.terms if isinstance(term, Sorted)]
        [self.value] = self.results[0].operands
        self._wide = threads.exchange_dtype(self.value.dtype)
        self._bits = Term(dtypes.unsigned_like(self._wide))
        element = terms.apply("bitcast", self._bits, dtype=self._wide)
        self._key = sort_key(element, descending=self.results[0].descending)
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

    def key(self, emitter: KernelEmitter, bits: VectorValue) -> VectorValue:
        return emitter.evaluate(self._key, Point(known={self._bits: bits}))

    def read(self, emitter: KernelEmitter, row: Point, position: Size) -> _Item:
        """Beyond the row's end it is the value that sorts last, which stays behind its equals."""
        at = row.at({self.axis: clamped(emitter, position, self.length)})
        bits = emitter.evaluate(self.value, at).convert(self._wide).view(self._bits.dtype)
        last = np.nan if self._wide in dtypes.FLOATS else dtypes.highest(self._wide)
        last = dtypes.lowest(self._wide) if self.results[0].descending else last
        padding = np.array(last, self._wide).view(bits.dtype).item()
        in_bounds = emitter.indices.nonnegative(self.length - 1 - position, 1)
        indices = (emitter.indices.integers(position, 1, dtype) for dtype in self.item_dtypes[1:])
        return [lanes.select(in_bounds, bits, padding), *indices]

    def write(self, emitter: KernelEmitter, row: Point, position: Size, item: _Item) -> None:
        at = row.at({self.axis: position})
        for term in self.results:
            found = item[1] if term.gives_indices else item[0].view(self._wide)
            at.known[term] = threads.exchange_cast(found, term.dtype)
        threads.store_if(emitter, [1], self.kernel.stores, at)

    def new_runs(self) -> _Runs:
        size = count(self.kernel.parallel_axes) * self.length
        return _Runs([MemRef("runs", d, size) for d in self.item_dtypes], MemRef("level", INT32, 1))


class _SharedTile:
    """A workgroup's items in shared memory. Each thread makes `per_thread` consecutive ones."""

    def __init__(
        self, emitter: KernelEmitter, sort: _TiledSort, size: int, per_thread: int
    ) -> None:
        self._emitter, self._sort, self._size, self._per_thread = emitter, sort, size, per_thread
        self.thread = threads.thread_id(emitter, size)
        self._capacity = size * per_thread
        self._arrays = [SharedArray.allocate(emitter, d, self._capacity) for d in sort.item_dtypes]

    def _load(self, slot: Size) -> _Item:
        return [array.load(slot) for array in self._arrays]

    def _store(self, slots: Sequence[Size], items: Sequence[_Item]) -> None:
        for slot, item in zip(slots, items, strict=True):
            for array, x in zip(self._arrays, item, strict=True):
                array.store(slot, x)
        threads.barrier(self._emitter)

    @property
    def _own_slots(self) -> list[Size]:
        return [self.thread * self._per_thread + n for n in range(self._per_thread)]

    def fill(self, read: Callable[[Size], _Item]) -> None:
        slots = [first + self.thread for first in range(0, self._capacity, self._size)]
        self._store(slots, [read(slot) for slot in slots])

    def for_each_item(self, visit: Callable[[Size, _Item], None]) -> None:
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
                keyed[n : n + 2] = _selected(swap, b, a), _selected(swap, a, b)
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
            _, slot, bits = _selected(from_left, left, right)
            items.append([bits, *(array.load(slot_at(slot)) for array in self._arrays[1:])])
            following = head(slot + 1)
            left, right = (
                _selected(from_left, following, left),
                _selected(from_left, right, following),
            )
        threads.barrier(emitter)
        self._store(self._own_slots, items)


def _selected(condition: VectorValue, first: State, second: State) -> State:
    return [lanes.select(condition, x, y) for x, y in zip(first, second, strict=True)]


def _output(
    emitter: KernelEmitter,
    sort: _TiledSort,
    runs: _Runs | None,
    run_length: Size,
    row: Size,
    position: Size,
    item: _Item,
) -> None:
    """Stores an item in the results if its run is the whole row, and else in `runs`."""

    def to_runs() -> None:
        for buffer, x in zip(runs.items if runs else (), item, strict=False):
            emitter.memory.store(buffer, row * sort.length + position, x)

    def to_results() -> None:
        sort.write(emitter, Point().within(sort.kernel.parallel_axes, row), position, item)

    unmerged = sort.length - run_length if runs else 0
    emitter.loops.when_positive(unmerged, to_runs)
    emitter.loops.when_positive(1 - unmerged, to_results)


def _tile_launch(sort: _TiledSort, scratch: Sequence[_Runs]) -> Launch:
    """A team of threads sorts each segment: a tile of a long row, or a short row whole.

    It fills the first of `scratch`, and is the launch that brings all buffers into being.
    """
    runs = scratch[0] if scratch else None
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

        def read(slot: Size) -> _Item:
            row, position, _ = locate(slot)
            return sort.read(emitter, Point().within(sort.kernel.parallel_axes, row), position)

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

        def write(slot: Size, item: _Item) -> None:
            row, position, remaining = locate(slot)
            output = functools.partial(_output, emitter, sort, runs, sort.tile, row, position, item)
            loops.when_positive(sizes.minimum(remaining, length - position), output)

        if runs:
            runs.set_level(emitter, workgroup, tile.thread, 0)
        tile.fill(read)
        tile.sort_own_items()
        powers = (1 << n for n in range(size.bit_length()))
        loops.for_each(0, sizes.total(_is_above(members, power) for power in powers), merge)
        tile.for_each_item(write)

    writes = [*(buffer for each in scratch for buffer in each.buffers), *sort.kernel.writes]
    return Launch(sizes.ceildiv(segments, size // team_size), emit, sort.kernel.reads, writes, size)


def _is_above(size: Size, bound: int) -> Size:
    """1 if `size > bound`, else 0."""
    return sizes.minimum(sizes.maximum(size - bound, 0), 1)


def _merge_launch(sort: _TiledSort, source: _Runs, runs: _Runs | None) -> Launch:
    """Each workgroup makes one tile of the merge of two runs."""
    length, per_row = sort.length, sizes.ceildiv(sort.length, sort.tile)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        loops, tile = emitter.loops, _SharedTile(emitter, sort, sort.threads, sort.per_thread)
        stored = emitter.memory.load(source.level, 0)
        level, tiles = (emitter.indices.name(n, None) for n in (stored, stored.like(1) << stored))
        run = tiles * sort.tile

        def merge() -> None:
            row, number = loops.named(workgroup // per_row), loops.named(workgroup % per_row)
            first, start = number * sort.tile, loops.named(number // (2 * tiles)) * 2 * run
            items = loops.named(sizes.minimum(length - first, sort.tile))
            middle, stop = (loops.named(sizes.minimum(length, start + n * run)) for n in (1, 2))
            pair = _GlobalRunPair(emitter, sort, source.items, row * length, (start, middle, stop))
            left, left_end = pair.left_positions(
                first, first + items, level + sort.tile.bit_length()
            )
            from_left = left_end - left

            def read(slot: Size) -> _Item:
                right = first + middle - left - from_left
                is_left = emitter.indices.nonnegative(from_left - 1 - slot, 1)
                sides = (emitter.indices.integers(n, 1, sort.index_dtype) for n in (left, right))
                position = emitter.indices.name(lanes.select(is_left, *sides), None)
                return pair.load(position + clamped(emitter, slot, items))

            def write(slot: Size, item: _Item) -> None:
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

        if runs:
            runs.set_level(emitter, workgroup, tile.thread, level + 1)
        loops.when_positive(length - run, merge)

    stored = terms.walk((store.value for store in sort.kernel.stores), sort.results)
    reads = [*source.buffers, *(term.buffer for term in stored if isinstance(term, Load))]
    writes = [*(runs.buffers if runs else ()), *sort.kernel.writes]
    workgroups = count(sort.kernel.parallel_axes) * per_row * _is_above(length, sort.tile)
    return Launch(workgroups, emit, reads, writes, sort.threads)


@attrs.frozen
class _GlobalRunPair:
    """Two neighbouring runs in global memory, between `bounds` in the row at `offset`."""

    emitter: KernelEmitter
    sort: _TiledSort
    buffers: Sequence[MemRef]
    offset: Size
    bounds: tuple[Size, Size, Size]

    def load(self, position: Size) -> _Item:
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
        member = TeamMember(emitter, teams, sort.target)
        output, start, middle, stop, rank = (
            emitter.indices.integers(n, 1, sort.index_dtype)
            for n in (first + member.team % 2 * (last - first), *self.bounds, member.rank)
        )
        total, high = output + middle, lanes.at_most(output, middle)
        bits_per_step = _PROBES.bit_length() - 1

        def key(position: VectorValue) -> VectorValue:
            inside = emitter.indices.name(lanes.at_least(position, 0), None)
            return sort.key(emitter, self.load(inside)[0])

        def step(number: Size, state: State) -> State:
            shift = sizes.maximum(bits - (number + 1) * bits_per_step, 0)
            stride = rank.like(1) << emitter.indices.integers(shift, 1, rank.dtype)
            probe = lanes.at_most(state[0] + (rank + 1) * stride - 1, high)
            is_before = (probe < high) & (key(probe) <= key(total - probe - 1))
            [passed] = member.reduce([lanes.select(is_before, stride, 0)], _added)
            return [state[0] + passed]

        low = lanes.at_least(total - stop, start)
        [found] = emitter.loops.for_loop(0, sizes.ceildiv(bits, bits_per_step), [low], step)
        shared = SharedArray.allocate(emitter, found.dtype, teams.count)
        emitter.loops.when_positive(1 - member.rank, lambda: shared.store(member.team, found))
        threads.barrier(emitter)
        return [emitter.indices.name(shared.load(team), None) for team in (0, 1)]


def _added(first: State, second: State) -> State:
    return [first[0] + second[0]]
