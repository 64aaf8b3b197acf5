"""The sort schedule: a vectorised merge sort.

It sorts *items*: a key with the element's position below it, which makes the sort stable. A short
row is sorted on the stack. A long one is sorted in pieces, which further launches merge.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from fusion_mlir.codegen.cpu import networks
from fusion_mlir.codegen.cpu.merges import Merger, RunPair
from fusion_mlir.codegen.cpu.networks import SortItems
from fusion_mlir.codegen.cpu.tiling import GRAIN, Tiling, emit_masked_tail, fitted_width
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT32, INT64, DType
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import nests, terms
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.keys import sort_key
from fusion_mlir.kernels.terms import Lookup, MemRef, Sorted, Term, TermRewriter
from fusion_mlir.targets import Target

_SHORT_ROW = 1 << 13
# A long row is cut into up to 2**_MERGE_LEVELS pieces, unless there are that many rows.
_MERGE_LEVELS = 4
# Sorting an element costs about as much as this many of a map.
_COST_PER_ELEMENT = 8


def sort_launches(kernel: Kernel, target: Target) -> list[Launch]:
    sort = _Sort.of(kernel, target)
    # For a symbolic length, the launches that do not apply get no workgroups.
    is_long = _is_positive(sort.length - _SHORT_ROW)
    short = [] if is_long == 1 else [_short_rows(sort, 1 - is_long)]
    return short if is_long == 0 else [*short, *_LongRows(sort, is_long).launches()]


def _is_positive(size: Size) -> Size:
    """1 if `size` is positive, else 0."""
    return sizes.minimum(sizes.maximum(size, 0), 1)


@attrs.frozen
class _Sort:
    """`parts` compute an element's item. `sorted_parts` stand for the sorted one in `kernel`."""

    kernel: Kernel
    variable: Symbol
    parts: Sequence[Term]
    sorted_parts: Sequence[Term]
    reads: Sequence[MemRef]
    width: int

    @staticmethod
    def of(kernel: Kernel, target: Target) -> _Sort:
        kernel, variable = nests.merge(kernel, kernel.reduction_axes)
        kernel = nests.coalesce(kernel)
        results = [term for term in kernel.terms if isinstance(term, Sorted)]
        [value], descending = results[0].operands, results[0].descending
        key = sort_key(value, descending=descending)
        if value.dtype in dtypes.INTEGERS and not any(r.gives_indices for r in results):
            # Equal integers need no position, and the key function is its own inverse.
            parts = [_signed(key, INT32 if key.dtype.itemsize <= 4 else INT64)]
            items = [Term(parts[0].dtype)]
            back = terms.cast(_signed(items[0], items[0].dtype), value.dtype)
            values = terms.cast(sort_key(back, descending=descending), value.dtype)
            replaced: dict[Term, Term] = dict.fromkeys(results, values)
        else:
            parts, items, origin = _with_position(key, variable)
            # The lanes beyond the end of a row hold padding, and are loaded too.
            length = sizes.maximum(extent(variable), 1)
            last = terms.Position(INT64, indices=(length - 1,))
            lookup = Lookup("?origin", length, term=terms.apply("min", origin, last))
            values = TermRewriter({variable: lookup.expr})(value)
            replaced = {
                r: terms.cast(origin, r.dtype) if r.gives_indices else values for r in results
            }
        native = target.vector_bytes // parts[0].dtype.itemsize
        width = max(2, fitted_width(4 * native // len(parts), 1, extent(variable)))
        return _Sort(
            kernel.rewritten(replaced=replaced), variable, parts, items, kernel.reads, width
        )

    @property
    def length(self) -> Size:
        return extent(self.variable)

    @property
    def padded_length(self) -> Size:
        return sizes.ceildiv(self.length, self.width) * self.width

    def _for_each_vector(
        self,
        emitter: KernelEmitter,
        row: Point,
        first: Size,
        stop: Size,
        visit: Callable[[Point, Size], None],
    ) -> None:
        """Visits the vectors of a row from `first` to `stop`, at most its padded length."""
        width, whole = self.width, self.length // self.width

        def visit_whole(number: Size) -> None:
            visit(row.along(self.variable, number * width, width), number * width)

        def visit_tail(point: Point, state: State) -> State:
            visit(point, whole * width)
            return state

        emitter.loops.for_each(first // width, sizes.minimum(stop // width, whole), visit_whole)
        emitter.loops.when_positive(
            stop - self.length,
            lambda: emit_masked_tail(emitter, row, self.variable, width, (), visit_tail),
        )

    def sort(self, merger: Merger, row: Point, base: Size, first: Size, stop: Size) -> None:
        """Leaves a piece of a row sorted in the merger's copy 0, where the row starts at `base`."""
        emitter, passes = merger.emitter, merger.passes(stop - first)

        def visit(point: Point, offset: Size) -> None:
            items: SortItems = [emitter.vector(part, point) for part in self.parts]
            if point.count is not None:
                items = merger.padded(items, point.count)
            merger.store(passes % 2, base + offset, networks.sort(items))

        self._for_each_vector(emitter, row, first, stop, visit)
        merger.merge_all(base + first, stop - first, passes)

    def finish(
        self, merger: Merger, copy: Size, row: Point, base: Size, first: Size, stop: Size
    ) -> None:
        """Stores the results for a piece of a sorted row."""

        def visit(point: Point, offset: Size) -> None:
            items = merger.load(copy, base + offset, self.width)
            point.known.update(zip(self.sorted_parts, items, strict=True))
            for store in self.kernel.stores:
                merger.emitter.store(store, point)

        self._for_each_vector(merger.emitter, row, first, stop, visit)


def _signed(key: Term, dtype: DType) -> Term:
    """An unsigned key as a signed one in the same order, which every CPU can compare."""
    return terms.apply("xor", terms.cast(key, dtype), terms.constant(dtypes.lowest(dtype), dtype))


def _with_position(key: Term, variable: Symbol) -> tuple[list[Term], list[Term], Term]:
    """An item's parts, placeholders for the sorted parts, and the position read from those."""
    bits = 8 * key.dtype.itemsize
    fits_32_bits = bits < 32 and sizes.is_less(extent(variable), 1 << (32 - bits))
    dtype = INT32 if fits_32_bits else INT64
    position = terms.Position(dtype, indices=(variable.expr,))
    if bits == 64:
        items = [Term(dtype), Term(dtype)]
        return [_signed(key, dtype), position], items, items[1]
    item, room = Term(dtype), 8 * dtype.itemsize - bits
    shifted = terms.apply("shl", terms.cast(key, dtype), terms.constant(room, dtype))
    origin = terms.apply("and", item, terms.constant((1 << room) - 1, dtype))
    return [_signed(terms.apply("or", shifted, position), dtype)], [item], terms.cast(origin, INT64)


def _short_rows(sort: _Sort, enabled: Size) -> Launch:
    stop = sort.padded_length
    half = stop if isinstance(stop, int) else _SHORT_ROW
    tiling = Tiling(sort.kernel.parallel_axes, weight=_COST_PER_ELEMENT * stop)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        buffers = [
            emitter.memory.allocate("items", p.dtype, 2 * half + sort.width) for p in sort.parts
        ]
        merger = Merger(emitter, buffers, half, sort.width)

        def visit(row: Point) -> None:
            sort.sort(merger, row, 0, 0, stop)
            sort.finish(merger, 0, row, 0, 0, stop)

        tiling.visit(emitter, workgroup, visit)

    return Launch(enabled * tiling.workgroup_count, emit, sort.reads, sort.kernel.writes)


class _LongRows:
    """Launches that sort the pieces, merge them in pairs, and store the results."""

    def __init__(self, sort: _Sort, enabled: Size) -> None:
        self._sort, self._length = sort, sort.padded_length
        self._rows = enabled * count(sort.kernel.parallel_axes)
        self._half = self._rows * self._length
        size = 2 * self._half + sort.width
        self._buffers = [MemRef("items", part.dtype, size) for part in sort.parts]
        # A piece is a whole number of the spans that one workgroup merges.
        is_cut = not sizes.is_nonnegative(count(sort.kernel.parallel_axes) - (1 << _MERGE_LEVELS))
        self._merges = _MERGE_LEVELS if is_cut else 0
        self._piece = sizes.maximum(sizes.ceildiv(self._length, GRAIN << self._merges), 1) * GRAIN

    def launches(self) -> list[Launch]:
        sort, buffers = self._sort, self._buffers
        runs = [self._piece * (1 << level) for level in range(self._merges)]
        needed = [_is_positive(self._length - run) for run in runs]

        def sort_piece(merger: Merger, row: Point, base: Size, first: Size, stop: Size) -> None:
            sort.sort(merger, row, base, first, stop)

        def finish(merger: Merger, row: Point, base: Size, first: Size, stop: Size) -> None:
            sort.finish(merger, sizes.total(needed) % 2, row, base, first, stop)

        return [
            self._launch(self._piece, 1, sort_piece, sort.reads, buffers),
            *(self._merge(n % 2, runs[n], used) for n, used in enumerate(needed) if used != 0),
            self._launch(GRAIN, 1, finish, [*sort.kernel.reads, *buffers], sort.kernel.writes),
        ]

    def _merge(self, copy: int, run: Size, enabled: Size) -> Launch:
        def merge(merger: Merger, row: Point, base: Size, first: Size, stop: Size) -> None:
            runs = RunPair.at(base + first // (2 * run) * 2 * run, run, base + self._length)
            merger.merge(
                copy, runs, merger.merge_path(copy, runs, base + first), base + first, base + stop
            )

        return self._launch(GRAIN, enabled, merge, self._buffers, self._buffers)

    def _launch(
        self,
        span: Size,
        enabled: Size,
        visit: Callable[[Merger, Point, Size, Size, Size], None],
        reads: Sequence[MemRef],
        writes: Sequence[MemRef],
    ) -> Launch:
        """A workgroup for each `span` of each row."""
        spans = sizes.ceildiv(self._length, span)

        def emit(emitter: KernelEmitter, workgroup: Size) -> None:
            named = emitter.loops.named
            width = self._sort.width
            row, first = named(workgroup // spans), named(workgroup % spans * span // width) * width
            stop = named(sizes.minimum(first + span, self._length) // width) * width
            merger = Merger(emitter, self._buffers, self._half, width)
            point = Point().within(self._sort.kernel.parallel_axes, row)
            visit(merger, point, row * self._length, first, stop)

        return Launch(enabled * self._rows * spans, emit, reads, writes)
