"""The launches of a sort. A short row is sorted on the stack, and a long one by a sample sort."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.cpu.sorts.items import SortPlan
from fusion_mlir.codegen.cpu.sorts.networks import SortItems
from fusion_mlir.codegen.cpu.sorts.quicksort import Area, Quicksort
from fusion_mlir.codegen.cpu.sorts.runs import ItemRun
from fusion_mlir.codegen.cpu.tiling import Tiling
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import INT32, INT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels.indices import count, estimate
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import Target

# The items that a workgroup sorts on its stack.
_STACK_BYTES = 96 << 10
_NETWORK_REGISTERS = 16
_MAX_BUCKETS = 128
_SAMPLES_PER_BUCKET = 8
# Sorting an element costs about as much as this many of a map.
_COST_PER_ELEMENT = 8


def sort_launches(kernel: Kernel, target: Target) -> list[Launch]:
    items = SortPlan.of(kernel, target)
    # For a symbolic length, the launches that do not apply get no workgroups.
    is_long = sizes.is_above(items.length, _capacity(items))
    short = [] if is_long == 1 else [_short_rows(items).only_if(1 - is_long)]
    return short if is_long == 0 else [*short, *_SampleSort(items, is_long).launches()]


def _capacity(items: SortPlan) -> int:
    return _STACK_BYTES // (len(items.parts) * items.dtype.itemsize)


def _networks(items: SortPlan, length: Size | None = None) -> list[int]:
    """The base cases for rows of `length`, or for parts of longer ones, in vectors."""
    most = _NETWORK_REGISTERS // len(items.parts)
    if isinstance(length, int) and length <= most * items.width:
        return [1 << ((length - 1) // items.width).bit_length()]
    if items.ranks is not None and estimate(items.ranks.count) < 4 * items.width:
        return [4]  # A selection ends in only one or two of them.
    return [*[1] * (length is not None and not isinstance(length, int)), most // 2, most]


def _on_stack(emitter: KernelEmitter, items: SortPlan, length: Size) -> ItemRun:
    """Room for an `Area` of `length` items. The sorts in one loop share these few sizes."""
    share = 16 if sizes.is_nonnegative(_capacity(items) // 16 - length) else 1
    slack = _NETWORK_REGISTERS * items.width
    size = Area.size(_STACK_BYTES // items.dtype.itemsize // share, slack)
    return items.in_memory(emitter, emitter.memory.allocate("items", items.dtype, estimate(size)))


def _quicksort(items: SortPlan, area: Area, networks: Sequence[int], first: Size = 0) -> Quicksort:
    """For the ranks of a row from `first` on."""
    if (ranks := items.ranks) is None:
        return Quicksort(area, networks)
    start = ranks.start - first
    return Quicksort(area, networks, (start, start + ranks.count), ranks.whole)


def _short_rows(items: SortPlan) -> Launch:
    length, networks = items.length, _networks(items, items.length)
    weight = _COST_PER_ELEMENT * sizes.maximum(length, items.width)
    tiling = Tiling(items.kernel.parallel_axes, weight=weight)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        area = Area(_on_stack(emitter, items, length), length, networks[-1] * items.width)

        def visit(row: Point) -> None:
            ties = items.read(row, 0, length, area.copy(0))
            _quicksort(items, area, networks).emit()
            items.write(emitter, row, (0, length), area.memory.load)
            if items.ties is not None:
                emitter.loops.when_positive(emitter.indices.name(ties), lambda: restore(row))

        def restore(row: Point) -> None:
            span = 0, length
            items.restore_ties(emitter, row, span, items.count_ties(emitter, row, span, "lt"))

        tiling.visit(emitter, workgroup, visit)

    return Launch(tiling.workgroup_count, emit, items.reads, items.kernel.writes)


class _SampleSort:
    """Splitters from a sample divide each chunk of a row into buckets, which are then sorted."""

    def __init__(self, items: SortPlan, enabled: Size) -> None:
        self._items, self._chunk = items, _capacity(items)
        self._rows = rows = enabled * count(items.kernel.parallel_axes)
        self._chunks = sizes.ceildiv(items.length, self._chunk)
        # A power of two, such that nearly every bucket fits on the stack.
        doublings = (1 << level for level in range(1, _MAX_BUCKETS.bit_length() - 1))
        self._buckets = 2 + sizes.total(
            n * sizes.is_above(items.length, n * self._chunk // 3) for n in doublings
        )
        self._networks = _networks(items)
        self._slack = self._networks[-1] * items.width

        def of_items(name: str, size: Size) -> MemRef:
            return MemRef(name, items.dtype, len(items.parts) * size)

        self._splitters = of_items("splitters", rows * _MAX_BUCKETS)
        self._divided = of_items("divided", rows * self._chunks * (self._chunk + items.width))
        # For each chunk: where each of its buckets starts, its end, and whether it has ties.
        self._tables = MemRef("tables", INT32, rows * self._chunks * (_MAX_BUCKETS + 2))
        self._tie_counts = MemRef("ties", INT64, rows * _MAX_BUCKETS * 4)
        areas = 2 * items.length + _MAX_BUCKETS * Area.size(0, self._slack)
        self._overflow = of_items("overflow", rows * areas)

    def launches(self) -> list[Launch]:
        items, divided = self._items, [self._divided, self._tables]
        reads, writes = items.reads, items.kernel.writes
        launches = [
            self._launch(1, self._sample, reads, [self._splitters]),
            self._launch(self._chunks, self._divide, [*reads, self._splitters], divided),
            self._launch(
                self._buckets,
                self._sort_bucket,
                [*items.kernel.reads, *divided, self._splitters],
                [*writes, self._overflow],
            ),
        ]
        if items.ties is None:
            return launches
        reads, counts = [*reads, self._tables], self._tie_counts
        return [
            *launches,
            self._launch(self._buckets, self._count_ties, reads, [counts]),
            self._launch(self._buckets, self._restore_ties, [*reads, counts, *writes], writes),
        ]

    def _launch(
        self,
        pieces: Size,
        visit: Callable[[KernelEmitter, Point, Size, Size], None],
        reads: Sequence[MemRef],
        writes: Sequence[MemRef],
    ) -> Launch:
        """A workgroup for each piece of each row. `visit` gets the row's number and the piece's."""

        def emit(emitter: KernelEmitter, workgroup: Size) -> None:
            named = emitter.loops.named
            row, piece = named(workgroup // named(pieces)), named(workgroup % named(pieces))
            visit(emitter, Point().within(self._items.kernel.parallel_axes, row), row, piece)

        return Launch(self._rows * pieces, emit, reads, writes)

    def _entry(self, row: Size, chunk: Size, number: Size) -> Size:
        return (row * self._chunks + chunk) * (_MAX_BUCKETS + 2) + number

    def _bound(self, emitter: KernelEmitter, row: Size, chunk: Size, number: Size) -> VectorValue:
        return emitter.memory.load(self._tables, self._entry(row, chunk, number)).convert(INT64)

    def _divided_chunk(self, emitter: KernelEmitter, row: Size, chunk: Size) -> ItemRun:
        start = (row * self._chunks + chunk) * (self._chunk + self._items.width)
        return self._items.in_memory(emitter, self._divided) + start

    def _sample(self, emitter: KernelEmitter, point: Point, row: Size, _: Size) -> None:
        items, loops = self._items, emitter.loops
        buckets = loops.named(self._buckets)
        samples = buckets * _SAMPLES_PER_BUCKET
        area = Area(_on_stack(emitter, items, self._chunk), samples, 2 * items.width)
        stride = loops.named(items.length // samples)

        def take(number: Size) -> None:
            at = point.at({items.variable: loops.named(_jittered(number, stride))})
            area.copy(0).scalar.store(number, [emitter.evaluate(part, at) for part in items.parts])

        loops.for_each(0, samples, take)
        Quicksort(area, [2]).emit()

        def splitter(number: Size) -> SortItems:
            return area.memory.scalar.load(sizes.minimum(number * _SAMPLES_PER_BUCKET, samples - 1))

        def choose(number: Size) -> None:
            before, found, after = (splitter(number + n) for n in (-1, 0, 1))
            if len(found) == 1:  # A frequent value gets a bucket to itself.
                is_frequent = (before[0] < found[0]) & found[0].equals(after[0])
                found = [found[0] - is_frequent.convert(items.dtype)]
            self._splitters_of(emitter, row).store(number, found)

        loops.for_each(1, buckets, choose)

    def _splitters_of(self, emitter: KernelEmitter, row: Size) -> ItemRun:
        """Bucket `n` has the items above splitter `n`, up to splitter `n + 1`."""
        return self._items.in_memory(emitter, self._splitters).scalar + row * _MAX_BUCKETS

    def _is_worth_dividing(
        self, emitter: KernelEmitter, first: VectorValue, span: VectorValue
    ) -> VectorValue:
        """Whether `span` buckets are several, and are likely to hold a rank that is kept."""
        if (ranks := self._items.ranks) is None or ranks.whole:
            return span > 1
        buckets, length = emitter.loops.named(self._buckets), self._items.length
        error = buckets // 32 + 2  # Three standard deviations of a splitter's rank.
        ends = (ranks.start * buckets // length, (ranks.start + ranks.count) * buckets // length)
        low, high = (
            emitter.indices.integers(x, 1, INT64) for x in (ends[0] - error, ends[1] + error)
        )
        return (span > 1) & (first <= high) & (first + span > low)

    def _divide(self, emitter: KernelEmitter, point: Point, row: Size, chunk: Size) -> None:
        """Walks the binary tree of splitters, and copies each leaf's items out."""
        items, loops, memory = self._items, emitter.loops, emitter.memory
        length = loops.named(sizes.minimum(items.length - chunk * self._chunk, self._chunk))
        area = Area(_on_stack(emitter, items, self._chunk), self._chunk, items.width)
        splitters, size = self._splitters_of(emitter, row), emitter.indices.name
        buckets = emitter.indices.integers(self._buckets, 1, INT64)

        def set_bound(number: Size, x: VectorValue) -> None:
            memory.store(self._tables, self._entry(row, chunk, number), x.convert(INT32))

        def step(state: State) -> State:
            first, span = state
            start, stop = (self._bound(emitter, row, chunk, size(x)) for x in (first, first + span))
            # Each level of the tree is in the other copy.
            copy = ((buckets / span) & 0xAAAAAAAA).differs(0).convert(INT64)
            source, held = area.copy(size(copy)) + size(start), size(stop - start)

            def descend() -> State:
                middle, target = size(first + (span >> 1)), area.copy(size(1 - copy)) + size(start)
                pivot = splitters.load(middle)
                [left] = loops.choose(
                    loops.compare("sge", held, items.width),
                    lambda: [source.partition_to(target, held, pivot)],
                    lambda: [source.scalar.partition_to(target.scalar, held, pivot)],
                    like=[start],
                )
                set_bound(middle, start + left)
                return [first, span >> 1]

            def leave() -> State:
                source.copy_to(self._divided_chunk(emitter, row, chunk) + size(start), held)
                after = first + span
                loops.for_each(size(first + 1), size(after), lambda n: set_bound(n, stop))
                return [after, after & -after]

            return loops.choose(
                self._is_worth_dividing(emitter, *state).value, descend, leave, like=state
            )

        set_bound(_MAX_BUCKETS + 1, items.read(point, chunk * self._chunk, length, area.copy(0)))
        set_bound(0, buckets.like(0))
        set_bound(size(buckets), emitter.indices.integers(length, 1, INT64))
        loops.repeat_while([buckets.like(0), buckets], lambda state: state[0] < buckets, step)

    def _totals(self, emitter: KernelEmitter, row: Size, numbers: Sequence[Size]) -> list[Size]:
        """The sum over a row's chunks of each of these entries of their tables."""

        def add(chunk: Size, totals: State) -> State:
            pairs = zip(totals, numbers, strict=True)
            return [total + self._bound(emitter, row, chunk, number) for total, number in pairs]

        zeros = [emitter.constant(0, INT64, 1)] * len(numbers)
        totals = emitter.loops.for_loop(0, self._chunks, zeros, add)
        return [emitter.indices.name(total) for total in totals]

    def _sort_bucket(self, emitter: KernelEmitter, point: Point, row: Size, bucket: Size) -> None:
        items, loops = self._items, emitter.loops
        first, stop = self._totals(emitter, row, [bucket, bucket + 1])
        length = loops.named(stop - first)
        needed = length
        if (ranks := items.ranks) is not None and not ranks.whole:
            needed = sizes.minimum(stop, ranks.start + ranks.count) - sizes.maximum(
                first, ranks.start
            )

        def sort() -> None:
            area = Area(self._memory_for(emitter, row, bucket, first, length), length, self._slack)

            def collect(chunk: Size, state: State) -> State:
                start, end = (self._bound(emitter, row, chunk, bucket + n) for n in (0, 1))
                source, held, filled = (
                    emitter.indices.name(x) for x in (start, end - start, state[0])
                )
                piece = self._divided_chunk(emitter, row, chunk) + source
                piece.copy_to(area.copy(0) + filled, held)
                return [state[0] + end - start]

            loops.for_loop(0, self._chunks, [emitter.constant(0, INT64, 1)], collect)
            _quicksort(items, area, self._networks, first).emit()
            items.write(emitter, point, (first, length), area.memory.load)

        def sort_or_fill() -> None:
            inner = sizes.maximum(sizes.minimum(bucket, loops.named(self._buckets) - 2), 1)
            [low], [high] = (self._splitters_of(emitter, row).load(inner + n) for n in (0, 1))
            is_inner = emitter.indices.nonnegative(bucket * (self._buckets - 1 - bucket) - 1, 1)
            repeated = [lanes.splat(high, items.width)]
            loops.if_else(
                (is_inner & (high - low).equals(1)).value,
                lambda: items.write(emitter, point, (first, length), lambda _: repeated),
                sort,
            )

        has_all_buckets = ranks is None or ranks.whole
        loops.when_positive(
            needed, sort_or_fill if has_all_buckets and len(items.parts) == 1 else sort
        )

    def _memory_for(
        self, emitter: KernelEmitter, row: Size, bucket: Size, first: Size, length: Size
    ) -> ItemRun:
        """The stack, which stays cached; or for a bucket that is too large, memory of its own."""
        items = self._items
        stack = _on_stack(emitter, items, self._chunk)
        heap = items.in_memory(emitter, self._overflow)
        slack = (row * _MAX_BUCKETS + bucket) * Area.size(0, self._slack)
        start = 2 * (row * items.length + first) + slack
        fits = emitter.indices.nonnegative(self._chunk - length, 1)

        def either(*found: Size) -> Size:
            values = (emitter.indices.integers(each, 1, INT64) for each in found)
            return emitter.indices.name(lanes.select(fits, *values))

        buffer = emitter.memory.either(fits.value, stack.buffer, heap.buffer)
        stride = either(stack.stride, heap.stride)
        return ItemRun(emitter, buffer, stack.parts, stride, items.width, either(0, start))

    def _if_tied(
        self,
        emitter: KernelEmitter,
        row: Size,
        piece: Size,
        visit: Callable[[tuple[Size, Size]], None],
    ) -> None:
        """Visits the start and the count of a piece of the row, if the row has any tie."""
        named, [ties] = emitter.loops.named, self._totals(emitter, row, [_MAX_BUCKETS + 1])
        first, stop = (
            named((piece + n) * self._items.length // named(self._buckets)) for n in (0, 1)
        )
        emitter.loops.when_positive(ties, lambda: visit((first, named(stop - first))))

    def _count_ties(self, emitter: KernelEmitter, point: Point, row: Size, piece: Size) -> None:
        def visit(span: tuple[Size, Size]) -> None:
            for number, x in enumerate(self._items.count_ties(emitter, point, span, "lt", "eq")):
                emitter.memory.store(self._tie_counts, (row * _MAX_BUCKETS + piece) * 4 + number, x)

        self._if_tied(emitter, row, piece, visit)

    def _restore_ties(self, emitter: KernelEmitter, point: Point, row: Size, piece: Size) -> None:
        def add(other: Size, ranks: State) -> State:
            entry = (row * _MAX_BUCKETS + other) * 4
            counts = [emitter.memory.load(self._tie_counts, entry + n) for n in range(4)]
            is_earlier = emitter.indices.nonnegative(piece - other - 1, 1)
            return [
                ranks[n] + counts[n] + lanes.select(is_earlier, counts[2 + n], 0) for n in (0, 1)
            ]

        def visit(span: tuple[Size, Size]) -> None:
            zeros = [emitter.constant(0, INT64, 1)] * 2
            ranks = emitter.loops.for_loop(0, self._buckets, zeros, add)
            self._items.restore_ties(emitter, point, span, ranks)

        self._if_tied(emitter, row, piece, visit)


def _jittered(number: Size, stride: Size) -> Size:
    """A place in each stride, varied by multiples of the golden ratio to miss any period."""
    return number * stride + (number + 1) * 40503 % (1 << 16) * stride // (1 << 16)
