"""A stable radix sort of long rows on CUDA, from the key's lowest byte to its highest.

Each pass counts the digits of every tile, scans those counts along the row, and moves the items.
A tile is put in order in shared memory first, so that its stores coalesce.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.gpu import ptx, threads
from fusion_mlir.codegen.gpu.scans import scan_launches
from fusion_mlir.codegen.gpu.sort_items import Item, Sort
from fusion_mlir.codegen.gpu.threads import SharedArray, TeamLayout, TeamMember
from fusion_mlir.codegen.host.launches import REPETITION, Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import INT32
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.kernel import Kernel, scratch
from fusion_mlir.kernels.terms import MemRef

_DIGIT_BITS = 8
_DIGITS = _THREADS = 1 << _DIGIT_BITS
_WARPS = _THREADS // ptx.WARP
_MAX_PER_THREAD, _TILE_BYTES = 16, 36 << 10


@attrs.frozen
class _Passes:
    """`runs` hold two copies of the rows, between which the passes alternate."""

    sort: Sort
    per_thread: int
    runs: list[MemRef]
    counts: MemRef  # By row, digit and tile.
    totals: MemRef  # The same, summed over this tile and those before.

    @property
    def tile(self) -> int:
        return _THREADS * self.per_thread

    @property
    def tiles(self) -> Size:
        return sizes.ceildiv(self.sort.length, self.tile)


def radix_sort_launches(sort: Sort, is_needed: Size) -> list[Launch]:
    """Where `is_needed` is 0 they take no scratch memory."""
    slot_bytes, rows = sum(each.itemsize for each in sort.item_dtypes), sort.rows * is_needed
    per_thread = min(_MAX_PER_THREAD, _TILE_BYTES // (_THREADS * slot_bytes))
    tiles = sizes.ceildiv(sort.length, _THREADS * per_thread)
    nest = Symbol("#digits", rows * _DIGITS), Symbol("#tile", tiles)
    _, counts = scratch("counts", terms.Term(sort.index_dtype), nest)
    zero = terms.constant(0, counts.dtype)
    store, totals = scratch("totals", terms.Scan(counts.dtype, (counts, zero), kind="sum"), nest)
    runs = [MemRef("runs", dtype, 2 * rows * sort.length) for dtype in sort.item_dtypes]
    passes = _Passes(sort, per_thread, runs, counts.buffer, totals.buffer)

    def count(emitter: KernelEmitter, workgroup: Size) -> None:
        _Tile(emitter, passes, workgroup).count()

    def move(emitter: KernelEmitter, workgroup: Size) -> None:
        _Tile(emitter, passes, workgroup).move()

    workgroups, reads = sort.rows * tiles, sort.kernel.reads
    # The runs count as written, since the first pass binds them before they hold anything.
    counting = Launch(workgroups, count, reads, [passes.counts, runs[0]], _THREADS)
    scanning = scan_launches(Kernel(nest[:1], nest[1:], (store,)), sort.target, may_split=False)
    writes = [*runs, *sort.kernel.writes]
    moving = Launch(workgroups, move, [*reads, passes.totals], writes, _THREADS, 3)
    return [
        launch
        for number in range(sort.value.dtype.itemsize)
        for launch in (counting.repeated(number), *scanning, moving.repeated(number))
    ]


class _Tile:
    """One workgroup in one pass. Where a step is by digit, a thread's number is its digit."""

    def __init__(self, emitter: KernelEmitter, passes: _Passes, workgroup: Size) -> None:
        self._emitter, self._passes, self._sort = emitter, passes, passes.sort
        self._thread, loops = threads.thread_id(emitter, _THREADS), emitter.loops
        self._row_number = loops.named(workgroup // passes.tiles)
        self._number = loops.named(workgroup % passes.tiles)
        self._row = self._sort.row(self._row_number)
        self._first = self._number * passes.tile

    def _locate(self, slot: Size) -> tuple[VectorValue, Size]:
        return self._sort.in_tile(self._emitter, self._first, self._passes.tile, slot)

    def _run_address(self, pass_number: Size, position: Size) -> Size:
        return (pass_number % 2 * self._sort.rows + self._row_number) * self._sort.length + position

    def _count_address(self, tile: Size) -> Size:
        return (self._row_number * _DIGITS + self._thread) * self._passes.tiles + tile

    def _digit(self, item: Item) -> VectorValue:
        key = self._sort.short_key(self._emitter, item[0])
        shift = self._emitter.indices.integers(REPETITION.expr * _DIGIT_BITS, 1, key.dtype)
        return (key >> shift).convert(INT32) & (_DIGITS - 1)

    def _read(self, slots: list[Size], fields: int) -> list[Item]:
        """The first `fields` of the item in each slot. Those beyond the row's end mean nothing."""
        emitter, sort, runs = self._emitter, self._sort, self._passes.runs[:fields]
        positions = [self._locate(slot)[1] for slot in slots]

        def from_source(_: State) -> State:
            return [x for at in positions for x in sort.load(emitter, self._row, at)[:fields]]

        def from_runs(_: State) -> State:
            addresses = (self._run_address(REPETITION.expr + 1, at) for at in positions)
            return [emitter.memory.load(buffer, at) for at in addresses for buffer in runs]

        found: State = [emitter.constant(0, buffer.dtype, 1) for buffer in runs] * len(slots)
        found = emitter.loops.if_positive(1 - REPETITION.expr, found, from_source)
        found = emitter.loops.if_positive(REPETITION.expr, found, from_runs)
        return [found[n : n + fields] for n in range(0, len(found), fields)]

    def count(self) -> None:
        emitter, passes = self._emitter, self._passes
        counts = SharedArray.allocate(emitter, INT32, _DIGITS)
        counts.store(self._thread, emitter.constant(0, INT32, 1))
        slots = [first + self._thread for first in range(0, passes.tile, _THREADS)]
        items = self._read(slots, 1)
        threads.barrier(emitter)
        for slot, item in zip(slots, items, strict=True):
            digit = emitter.indices.name(self._digit(item), _DIGITS)
            exists, _ = self._locate(slot)
            emitter.loops.when(exists.value, functools.partial(counts.increment, digit))
        threads.barrier(emitter)
        own = counts.load(self._thread).convert(passes.counts.dtype)
        emitter.memory.store(passes.counts, self._count_address(self._number), own)

    def _rank(self, counts: SharedArray, digit: VectorValue) -> tuple[Size, VectorValue]:
        """The warp's counter for the digit, and how many of its items with that digit precede."""
        emitter, lane = self._emitter, self._thread % ptx.WARP
        peers = functools.reduce(
            operator.and_, (ptx.lanes_that_agree(digit, bit) for bit in range(_DIGIT_BITS))
        )
        counter = self._thread // ptx.WARP * _DIGITS + emitter.indices.name(digit, _DIGITS)
        before = counts.load(counter)
        ptx.sync_warp()
        counts.store(counter, before + ptx.count_ones(peers))
        ptx.sync_warp()
        earlier = (peers.like(1) << emitter.indices.integers(lane, 1, INT32)) - 1
        return counter, before + ptx.count_ones(peers & earlier)

    def _place_digits(self, counts: SharedArray) -> SharedArray:
        """Turns the warps' counts into first slots. Gives each digit's position less its slot."""
        emitter, passes = self._emitter, self._passes
        member = TeamMember(emitter, TeamLayout(_THREADS, 1, along_rows=True))

        def total(tile: Size) -> VectorValue:
            return emitter.memory.load(passes.totals, self._count_address(tile))

        in_row, so_far = total(passes.tiles - 1), total(sizes.maximum(self._number - 1, 0))
        so_far = lanes.select(emitter.indices.nonnegative(self._number - 1, 1), so_far, 0)
        counters = [warp * _DIGITS + self._thread for warp in range(_WARPS)]
        *earlier, in_tile = itertools.accumulate(map(counts.load, counters), operator.add)
        first = member.prefix_sum(in_tile)[0]
        for counter, slot in zip(counters, [first, *(first + x for x in earlier)], strict=True):
            counts.store(counter, slot)
        offsets = SharedArray.allocate(emitter, in_row.dtype, _DIGITS)
        lower_digits = member.prefix_sum(in_row)[0]
        offsets.store(self._thread, lower_digits + so_far - first.convert(in_row.dtype))
        return offsets

    def move(self) -> None:
        emitter, passes, sort = self._emitter, self._passes, self._sort
        counts = SharedArray.allocate(emitter, INT32, _WARPS * _DIGITS)
        for first in range(0, _WARPS * _DIGITS, _THREADS):
            counts.store(first + self._thread, emitter.constant(0, INT32, 1))
        start = self._thread // ptx.WARP * ptx.WARP * passes.per_thread + self._thread % ptx.WARP
        slots = [start + n * ptx.WARP for n in range(passes.per_thread)]
        items = self._read(slots, len(passes.runs))
        threads.barrier(emitter)
        ranks = []
        for slot, item in zip(slots, items, strict=True):
            exists = self._locate(slot)[0]
            ranks.append(self._rank(counts, lanes.select(exists, self._digit(item), _DIGITS - 1)))
        threads.barrier(emitter)
        offsets = self._place_digits(counts)
        threads.barrier(emitter)
        ordered = [SharedArray.allocate(emitter, dtype, passes.tile) for dtype in sort.item_dtypes]
        for (counter, rank), item in zip(ranks, items, strict=True):
            slot = emitter.indices.name(counts.load(counter) + rank, passes.tile)
            for array, x in zip(ordered, item, strict=True):
                array.store(slot, x)
        threads.barrier(emitter)
        self._write(ordered, offsets)

    def _write(self, ordered: list[SharedArray], offsets: SharedArray) -> None:
        emitter, passes, sort = self._emitter, self._passes, self._sort
        remaining = sort.value.dtype.itemsize - 1 - REPETITION.expr

        def to_runs(position: Size, item: Item) -> None:
            for buffer, x in zip(passes.runs, item, strict=True):
                emitter.memory.store(buffer, self._run_address(REPETITION.expr, position), x)

        def write_all(write: Callable[[Size, Item], None], *, unrolled: bool) -> None:
            def step(number: Size, state: State) -> State:
                slot = number * _THREADS + self._thread
                item = [array.load(slot) for array in ordered]
                offset = offsets.load(emitter.indices.name(self._digit(item), _DIGITS))
                place = offset + emitter.indices.integers(slot, 1, offset.dtype)
                position = emitter.indices.name(place)
                emitter.loops.when(self._locate(slot)[0].value, lambda: write(position, item))
                return state

            emitter.loops.for_loop(0, passes.per_thread, (), step, unrolled=unrolled)

        final = functools.partial(sort.write, emitter, self._row)
        emitter.loops.when_positive(remaining, lambda: write_all(to_runs, unrolled=True))
        emitter.loops.when_positive(1 - remaining, lambda: write_all(final, unrolled=False))
