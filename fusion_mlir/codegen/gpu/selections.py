"""Radix selection: finds some ranks of long rows without sorting them.

From the key's highest digit down, each pass counts the digits within the bucket that holds the
first rank, and within that of the last. It ends early once no unwanted rank shares those buckets.
The two buckets then divide a row into five classes. One stable pass puts those in order, and what
it brings to the wanted places is left to a sort.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.maps import map_launch
from fusion_mlir.codegen.gpu.memory import gpu_memory
from fusion_mlir.codegen.gpu.sort_items import Item, Sort
from fusion_mlir.codegen.gpu.threads import SharedArray, TeamLayout, TeamMember, clamped
from fusion_mlir.codegen.host.launches import REPETITION, Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import INT32, INT64
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.gpu_model import model_of
from fusion_mlir.kernels.kernel import Kernel, scratch
from fusion_mlir.kernels.terms import MemRef, Ranks, Term

_PER_THREAD = 8
_CLASSES = 5
_COUNT_BITS = 12  # Enough for the items of one class in a tile, so that all counts fit an int64.
_WORKGROUPS_PER_SM = 8


@attrs.frozen
class _Selection:
    """A workgroup takes one of a row's `chunks`. There is a digit for each of its threads."""

    sort: Sort
    ranks: Ranks
    chunks: Size
    passes: int
    histograms: MemRef  # By row, pass, bucket and digit.
    # By row and pass: the mask of the known bits and those bits of both buckets; and how many items
    # precede each bucket, and whether the search is over.
    buckets: tuple[MemRef, MemRef]
    class_counts: MemRef  # By row, chunk and class.
    kept: list[MemRef]  # The items at the wanted places.


def selection_launches(
    sort: Sort, ranks: Ranks, is_needed: Size
) -> tuple[list[Launch], Kernel | None]:
    """The launches, and the kernel that sorts what they keep.

    Where `is_needed` is 0 they take no scratch memory.
    """
    size, rows, dtype = sort.threads, sort.rows * is_needed, sort.index_dtype
    passes = -(-8 * sort.value.dtype.itemsize // (size.bit_length() - 1))
    room = _WORKGROUPS_PER_SM * model_of(sort.target).multiprocessors
    most = sizes.ceildiv(sort.length, 2 * size * _PER_THREAD)
    chunks = sizes.maximum(sizes.minimum(sizes.ceildiv(room, sizes.maximum(sort.rows, 1)), most), 1)
    entry = Symbol("#entry", rows * passes * 2 * size)
    clear, histograms = scratch("histograms", terms.constant(0, dtype), [entry])
    bits, counts = (MemRef("buckets", d, rows * passes * 3) for d in (sort.item_dtypes[0], dtype))
    class_counts = MemRef("classes", dtype, rows * chunks * _CLASSES)
    kept = [MemRef("kept", each, rows * ranks.count) for each in sort.item_dtypes]
    selection = _Selection(
        sort, ranks, chunks, passes, histograms.buffer, (bits, counts), class_counts, kept
    )

    def launch(step: Callable[[_Chunk], None], reads: list[MemRef], writes: list[MemRef]) -> Launch:
        def emit(emitter: KernelEmitter, workgroup: Size) -> None:
            step(_Chunk(emitter, selection, workgroup))

        return Launch(sort.rows * chunks, emit, [*sort.kernel.reads, *reads], writes, size)

    counting = launch(_Chunk.count_digits, [], [histograms.buffer, bits, counts])
    results = sort.kernel.writes if ranks.whole else []
    launches = [
        map_launch(Kernel((entry,), (), (clear,)), sort.target),
        *map(counting.repeated, range(passes)),
        launch(_Chunk.count_classes, [histograms.buffer], [bits, counts, class_counts]),
        launch(_Chunk.distribute, [bits, class_counts], [*kept, *results]),
    ]
    return launches, None if ranks.count == 0 else _sort_of_kept(sort, ranks, kept)


def _sort_of_kept(sort: Sort, ranks: Ranks, kept: Sequence[MemRef]) -> Kernel:
    place, parallel_axes = Symbol("#place", ranks.count), sort.kernel.parallel_axes
    first = indices.position(parallel_axes) * ranks.count
    value = sort.value_of(terms.load(kept[0], first + place.expr))
    replaced: dict[Term, Term] = {}
    for result in sort.results:
        found: Term = attrs.evolve(result, operands=(value,), ranks=None)
        if result.gives_indices:
            source = terms.Lookup("?kept", sizes.maximum(ranks.count, 1), term=found)
            found = terms.cast(terms.load(kept[1], first + source.expr), result.dtype)
        replaced[result] = found
    moved = {sort.axis: ranks.start + place.expr}
    return sort.kernel.rewritten(moved, replaced, reduction_axes=[place])


class _Chunk:
    """One workgroup's part of a row."""

    def __init__(self, emitter: KernelEmitter, selection: _Selection, workgroup: Size) -> None:
        self._emitter, self._selection, self._sort = emitter, selection, selection.sort
        loops, sort = emitter.loops, selection.sort
        self._size, self._chunks = sort.threads, loops.named(selection.chunks)
        self._member = TeamMember(emitter, TeamLayout(self._size, 1, along_rows=True))
        self._thread = self._member.rank
        self._row_number = loops.named(workgroup // self._chunks)
        self._number = loops.named(workgroup % self._chunks)
        self._row = sort.row(self._row_number)

    def _integer(self, size: Size) -> VectorValue:
        return self._emitter.indices.integers(size, 1, self._sort.index_dtype)

    def _fold(
        self,
        state: State,
        step: Callable[[State, list[tuple[VectorValue, Item]]], State],
        *,
        blocked: bool = False,
    ) -> State:
        """Calls `step` for each tile, with the thread's items and whether each exists."""
        emitter, sort, tile = self._emitter, self._sort, self._size * _PER_THREAD
        tiles = sizes.ceildiv(sort.length, tile)
        first, stop = (
            emitter.loops.named((self._number + n) * tiles // self._chunks) for n in (0, 1)
        )

        def visit(number: Size, state: State) -> State:
            slots = self._member.positions(_PER_THREAD, blocked=blocked)
            places = (sort.in_tile(emitter, number * tile, tile, slot) for slot in slots)
            return step(state, [(x, sort.load(emitter, self._row, at)) for x, at in places])

        return emitter.loops.for_loop(first, stop, state, visit)

    def _shift(self, pass_number: Size) -> VectorValue:
        """The last digit may repeat bits of the one before."""
        known = (pass_number + 1) * (self._size.bit_length() - 1)
        shift = sizes.maximum(8 * self._sort.value.dtype.itemsize - known, 0)
        return self._emitter.indices.integers(shift, 1, self._sort.item_dtypes[0])

    def _histogram(self, pass_number: Size) -> Size:
        return (self._row_number * self._selection.passes + pass_number) * 2 * self._size

    def _bucket_addresses(
        self, pass_number: Size, buffers: Sequence[MemRef]
    ) -> list[tuple[MemRef, Size]]:
        first = (self._row_number * self._selection.passes + pass_number) * 3
        return [(buffer, first + n) for buffer in buffers for n in range(3)]

    def _buckets_after(self, passes: Size) -> State:
        """What is known after that many passes. The row's first thread also stores it."""
        emitter, selection = self._emitter, self._selection
        start = [emitter.constant(0, each.dtype, 1) for each in selection.buckets for _ in range(3)]

        def stored(_: State) -> State:
            places = self._bucket_addresses(passes - 2, selection.buckets)
            return [emitter.memory.load(*place) for place in places]

        def advanced(_: State) -> State:
            new = self._narrowed(emitter.loops.if_positive(passes - 1, start, stored), passes - 1)

            def store() -> None:
                places = self._bucket_addresses(passes - 1, selection.buckets)
                for place, x in zip(places, new, strict=True):
                    emitter.memory.store(*place, x)

            emitter.loops.when_positive(1 - self._number - self._thread, store)
            return new

        return emitter.loops.if_positive(passes, start, advanced)

    def _narrowed(self, old: State, pass_number: Size) -> State:
        """Takes in the histograms of one more pass."""
        emitter, ranks, length = self._emitter, self._selection.ranks, self._sort.length
        mask, *prefixes = old[:3]
        first = sizes.minimum(ranks.start, length - 1)
        wanted = [self._integer(first + n) for n in (0, sizes.maximum(ranks.count - 1, 0))]
        address, buffer = self._histogram(pass_number) + self._thread, self._selection.histograms
        counts = [emitter.memory.load(buffer, address + n) for n in (0, self._size)]
        counts[1] = lanes.select(prefixes[0].equals(prefixes[1]), *counts)
        found: list[VectorValue] = []
        for count, preceding, rank in zip(counts, old[3:5], wanted, strict=True):
            before = preceding + self._member.prefix_sum(count)[0]
            holds = (before <= rank) & (rank < before + count)
            own = self._integer(self._thread), before, before + count
            found += [lanes.select(holds, x, 0) for x in own]
        low, before_low, _, high, before_high, end = self._member.sum(found)
        digits = mask.like(self._size - 1), low.convert(mask.dtype), high.convert(mask.dtype)
        bits = [
            x | digit << self._shift(pass_number) for x, digit in zip(old, digits, strict=False)
        ]
        is_tight = before_low.equals(wanted[0]) & end.equals(wanted[1] + 1)
        new = *bits, before_low, before_high, lanes.select(is_tight, end.like(1), 0)
        return [lanes.select(old[5].differs(0), *pair) for pair in zip(old, new, strict=True)]

    def count_digits(self) -> None:
        emitter, size = self._emitter, self._size
        mask, low, high, _, _, is_over = self._buckets_after(REPETITION.expr)
        counts, shift = SharedArray.allocate(emitter, INT32, 2 * size), self._shift(REPETITION.expr)

        def count(state: State, items: list[tuple[VectorValue, Item]]) -> State:
            for exists, item in items:
                key = self._sort.short_key(emitter, item[0])
                digit, is_low = (key >> shift).convert(INT32) & (size - 1), (key & mask).equals(low)
                slot = emitter.indices.name(lanes.select(is_low, digit, digit + size), 2 * size)
                is_counted = exists & (is_low | (key & mask).equals(high))
                emitter.loops.when(is_counted.value, functools.partial(counts.increment, slot))
            return state

        def count_all() -> None:
            slots = self._thread, size + self._thread
            for slot in slots:
                counts.store(slot, emitter.constant(0, INT32, 1))
            threads.barrier(emitter)
            self._fold((), count)
            threads.barrier(emitter)
            buffer, add = self._selection.histograms, gpu_memory(emitter.memory).combine_atomically
            for slot in slots:
                x, at = counts.load(slot), self._histogram(REPETITION.expr) + slot
                adding = functools.partial(add, buffer, at, "sum", x.convert(buffer.dtype))
                emitter.loops.when(x.differs(0).value, adding)

        emitter.loops.when(is_over.equals(0).value, count_all)

    def _class_of(self, bits: State, item: Item) -> VectorValue:
        mask, low, high = bits
        key, one = self._sort.short_key(self._emitter, item[0]) & mask, lanes.constant(1, INT32, 1)
        passed = (lanes.select(x, one, 0) for x in (key >= low, key > low, key >= high, key > high))
        return functools.reduce(operator.add, passed)

    def _class_address(self, chunk: Size) -> Size:
        return (self._row_number * self._chunks + chunk) * _CLASSES

    def _unit(self, exists: VectorValue, class_: VectorValue) -> VectorValue:
        """A count of one item of the class, in the form that packs all classes' counts."""
        shift = (class_ * _COUNT_BITS).convert(INT64)
        return lanes.select(exists, shift.like(1) << shift, 0)

    def _unpacked(self, packed: VectorValue, class_: VectorValue | int) -> VectorValue:
        shift = class_ if isinstance(class_, int) else class_.convert(INT64)
        return (packed >> shift * _COUNT_BITS).convert(self._sort.index_dtype) & (
            (1 << _COUNT_BITS) - 1
        )

    def _plus(self, counts: State, packed: VectorValue) -> State:
        return [x + self._unpacked(packed, n) for n, x in enumerate(counts)]

    def count_classes(self) -> None:
        emitter, selection = self._emitter, self._selection
        bits = self._buckets_after(selection.passes)[:3]

        def count(state: State, items: list[tuple[VectorValue, Item]]) -> State:
            units = (self._unit(exists, self._class_of(bits, item)) for exists, item in items)
            return self._plus(state, functools.reduce(operator.add, units))

        totals = self._member.sum(self._fold([self._integer(0)] * _CLASSES, count))

        def store() -> None:
            for n, x in enumerate(totals):
                emitter.memory.store(
                    selection.class_counts, self._class_address(self._number) + n, x
                )

        emitter.loops.when_positive(1 - self._thread, store)

    def _class_counts(self, chunk: Size) -> State:
        buffer, first = self._selection.class_counts, self._class_address(chunk)
        return [self._emitter.memory.load(buffer, first + n) for n in range(_CLASSES)]

    def _first_places(self) -> State:
        """Where the chunk's first item of each class goes."""
        emitter, zero = self._emitter, self._integer(0)

        def add(number: Size, state: State) -> State:
            chunk = number * self._size + self._thread
            counts = self._class_counts(clamped(emitter, chunk, self._chunks))
            exists, precedes = (
                emitter.indices.nonnegative(n - 1 - chunk, 1) for n in (self._chunks, self._number)
            )
            lower = itertools.accumulate(counts[:-1], operator.add, initial=zero)
            pairs = zip(lower, counts, strict=True)
            own = [lanes.select(exists, x, 0) + lanes.select(precedes, y, 0) for x, y in pairs]
            return list(map(operator.add, state, own))

        turns = sizes.ceildiv(self._chunks, self._size)
        return self._member.sum(emitter.loops.for_loop(0, turns, [zero] * _CLASSES, add))

    def distribute(self) -> None:
        emitter, selection, ranks = self._emitter, self._selection, self._selection.ranks
        addresses = self._bucket_addresses(selection.passes - 1, selection.buckets[:1])
        bits = [emitter.memory.load(*each) for each in addresses]

        def put(place: Size, item: Item) -> None:
            def keep() -> None:
                for buffer, x in zip(selection.kept, item, strict=True):
                    address = self._row_number * ranks.count + place - ranks.start
                    emitter.memory.store(buffer, address, x)

            room = sizes.minimum(place - ranks.start + 1, ranks.start + ranks.count - place)
            emitter.loops.when_positive(room, keep)
            if ranks.whole:
                write = functools.partial(self._sort.write, emitter, self._row, place, item)
                emitter.loops.when_positive(1 - room, write)

        def move(firsts: State, items: list[tuple[VectorValue, Item]]) -> State:
            classes = [self._class_of(bits, item) for _, item in items]
            units = list(map(self._unit, (exists for exists, _ in items), classes))
            own = functools.reduce(operator.add, units)
            before, total = self._member.prefix_sum(own)
            for (exists, item), class_, unit in zip(items, classes, units, strict=True):
                first = firsts[0]
                for n in range(1, _CLASSES):
                    first = lanes.select(class_.equals(n), firsts[n], first)
                place = emitter.indices.name(first + self._unpacked(before, class_))
                emitter.loops.when(exists.value, functools.partial(put, place, item))
                before += unit
            return self._plus(firsts, total)

        def move_all() -> None:
            self._fold(self._first_places(), move, blocked=True)

        if ranks.whole:
            move_all()
        else:
            inner = functools.reduce(operator.add, self._class_counts(self._number)[1:-1])
            emitter.loops.when(inner.differs(0).value, move_all)
