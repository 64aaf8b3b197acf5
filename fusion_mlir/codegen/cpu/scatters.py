"""The scatter schedule. The updates of each element run in their order.

Workgroups therefore divide the target: across the scattered axis, or into ranges along it. Integer
updates can be combined in any order, so there each workgroup may fill a table of its own instead.
"""

from __future__ import annotations

from collections.abc import Callable

import attrs

from fusion_mlir.codegen import vectors
from fusion_mlir.codegen.combiners import update, update_if_valid
from fusion_mlir.codegen.cpu.compression import LISTED, list_points
from fusion_mlir.codegen.cpu.prefetches import is_large, prefetch_range
from fusion_mlir.codegen.cpu.reductions import reduction_launches
from fusion_mlir.codegen.cpu.tiling import GRAIN, Tiling
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch, only_if
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT64
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import cpu_model, nests, terms
from fusion_mlir.kernels.cpu_model import ENOUGH_WORKGROUPS, LINE_BYTES
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel, Store, stride_of
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import Target

# Every range reads all the indices, so there is one for every this many bytes of a row.
_BYTES_PER_RANGE = 64
_MIN_RANGES = 4
_PIECE = 4096  # Of a long row, in elements.
_PREFETCH_BYTES = 2 << 10
# Clearing and adding up a private table takes less time than this many updates for each entry.
_UPDATES_PER_ENTRY = 8
_MAX_TABLES = 2 * ENOUGH_WORKGROUPS


def scatter_launches(kernel: Kernel, target: Target, *, may_split: bool = True) -> list[Launch]:
    kernel = nests.coalesce(kernel)
    [store] = kernel.stores
    assert store.condition is not None
    inner = kernel.parallel_axes[-1] if kernel.parallel_axes else None
    if inner and inner not in store.condition.variables and stride_of(store.target, inner) == 1:
        return [_Rows(kernel, inner, target, may_split).launch()]
    launch = _elements(kernel)
    is_any_order = store.kind != "assign" and store.target.dtype not in dtypes.FLOATS
    if inner or not (may_split and is_any_order):
        return [launch]
    size = _UPDATES_PER_ENTRY * store.target.buffer.size + 2 * GRAIN
    tables = sizes.minimum(kernel.points // size, _MAX_TABLES)
    is_split = sizes.minimum(tables // 2, 1)
    if is_split == 0:
        return [launch]
    launches = only_if(is_split, _privatised(kernel, tables, target))
    return launches if is_split == 1 else [launch.only_if(1 - is_split), *launches]


def _elements(kernel: Kernel) -> Launch:
    """One element at a time."""
    [store], updates = kernel.stores, count(kernel.reduction_axes)
    tiling = Tiling(kernel.parallel_axes, weight=updates)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        def visit(point: Point) -> None:
            emitter.loops.for_each(
                0,
                updates,
                lambda n: update_if_valid(emitter, store, point.within(kernel.reduction_axes, n)),
            )

        tiling.visit(emitter, workgroup, visit)

    return Launch.of(kernel, tiling.workgroup_count, emit)


def _privatised(kernel: Kernel, tables: Size, target: Target) -> list[Launch]:
    """Each workgroup scatters a share of the updates into its own table, and those are reduced."""
    [store], updates = kernel.stores, kernel.points
    result, dtype, kind = store.target.buffer, store.target.dtype, store.kind
    assert kind is not None
    line = LINE_BYTES // dtype.itemsize
    stride = (sizes.ceildiv(result.size, line) + 2) * line  # Neighbours share no cache line.
    # This bounds `tables * stride`, and unlike that can itself be bounded if sizes come from data.
    private = MemRef("tables", dtype, updates // _UPDATES_PER_ENTRY + 3 * line * _MAX_TABLES)
    own = attrs.evolve(result)
    own_store = attrs.evolve(store, target=attrs.evolve(store.target, buffer=own))

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        loops, memory = emitter.loops, emitter.memory
        memory.alias(own, private, workgroup * stride)
        start = emitter.constant(dtypes.identity(kind, dtype), dtype, line)
        loops.for_each(
            0,
            stride // line,
            lambda n: memory.store(own, n * line + vectors.lane(line), start, line),
        )
        first, stop = (
            loops.named((workgroup + n) * updates // loops.named(tables)) for n in (0, 1)
        )
        loops.for_each(
            first,
            stop,
            lambda n: update_if_valid(emitter, own_store, Point().within(kernel.reduction_axes, n)),
        )

    entry, table = Symbol("#entry", result.size), Symbol("#table", sizes.maximum(tables, 1))
    partial = terms.load(private, table.expr * stride + entry.expr)
    total = terms.Reduce(dtype, (partial,), kind=kind)
    combined = terms.apply(terms.COMBINERS[kind], terms.load(result, entry.expr), total)
    final = Kernel((entry,), (table,), (Store(terms.load(result, entry.expr), combined),))
    reads = [each for each in kernel.reads if each is not result]
    return [
        Launch(tables, emit, reads, [private]),
        *reduction_launches(final, target, may_split=False, along_rows=False),
    ]


@attrs.frozen
class _Rows:
    """Each update is a contiguous row along `inner`."""

    kernel: Kernel
    inner: Symbol
    target: Target
    may_split: bool

    @property
    def _store(self) -> Store:
        return self.kernel.stores[0]

    @property
    def _row_bytes(self) -> int:
        return min(estimate(extent(self.inner)), _PIECE) * self._store.target.dtype.itemsize

    @property
    def _piece(self) -> Symbol:
        """Counts the pieces of a row, each of which is scattered by itself."""
        return Symbol("#piece", sizes.ceildiv(extent(self.inner), _PIECE))

    @property
    def _across(self) -> list[Symbol]:
        return [*self.kernel.parallel_axes[:-1], self._piece]

    def _ranges(self) -> Size:
        """Into how many ranges the scattered axis is divided."""
        kernel, lookups = self.kernel, self._store.target.lookups
        most = min(self._row_bytes // _BYTES_PER_RANGE, 2 * ENOUGH_WORKGROUPS)
        is_worthwhile = self.may_split and cpu_model.lacks_workgroups(
            kernel, self.inner, count(self._across), self.target, rereads=False
        )
        if not (is_worthwhile and most >= _MIN_RANGES and lookups and kernel.reduction_axes):
            return 1
        # Neighbours share a cache line, so a range has many.
        lines = extent(lookups[0]) * (self._row_bytes // LINE_BYTES)
        return sizes.maximum(
            sizes.minimum(sizes.minimum(most, extent(lookups[0])), lines // 128), 1
        )

    def launch(self) -> Launch:
        kernel, ranges = self.kernel, self._ranges()
        updates = count(kernel.reduction_axes)
        tiling = Tiling(self._across, weight=updates * sizes.minimum(extent(self.inner), _PIECE))

        def emit(emitter: KernelEmitter, workgroup: Size) -> None:
            named = emitter.loops.named

            def visit(point: Point) -> None:
                if ranges != 1:
                    self._visit_range(emitter, point, named(workgroup % named(ranges)), ranges)
                    return
                emitter.loops.for_each(
                    0, updates, lambda n: self._update(emitter, point, n, lambda d: n + d, updates)
                )

            tiling.visit(emitter, named(workgroup // named(ranges)), visit)

        return Launch.of(kernel, tiling.workgroup_count * ranges, emit)

    def _visit_range(
        self, emitter: KernelEmitter, point: Point, number: Size, ranges: Size
    ) -> None:
        """Lists the updates of each block that fall in a range, and applies them."""
        [variable], [lookup] = self.kernel.reduction_axes, self._store.target.lookups
        loops, memory, updates = emitter.loops, emitter.memory, extent(variable)

        def is_own(at: Point) -> VectorValue:
            ends = ((number + n) * extent(lookup) // ranges for n in (0, 1))
            low, high = (emitter.indices.integers(end, at.width, INT64) for end in ends)
            place = emitter.vector(lookup.term, at)
            return (place >= low) & (place < high)

        def visit_block(block: Size) -> None:
            first = block * LISTED
            span = first, loops.named(sizes.minimum(updates - first, LISTED))
            listed, found = list_points(emitter, point, variable, span, is_own)
            length = emitter.indices.name(found)

            def listed_at(position: Size) -> Size:
                entry = memory.load(listed, sizes.minimum(position, length - 1))
                return first + emitter.indices.name(entry)

            loops.for_each(
                0,
                length,
                lambda n: self._update(
                    emitter, point, listed_at(n), lambda d: listed_at(n + d), updates
                ),
            )

        loops.for_each(0, sizes.ceildiv(updates, LISTED), visit_block)

    def _update(
        self,
        emitter: KernelEmitter,
        point: Point,
        number: Size,
        ahead: Callable[[int], Size],
        updates: Size,
    ) -> None:
        """Applies one update, and prefetches for the one that `ahead` gives at a distance."""
        kernel, store, inner = self.kernel, self._store, self.inner
        assert store.condition is not None
        row = point.within(kernel.reduction_axes, number)
        next_number = sizes.minimum(ahead(-(-_PREFETCH_BYTES // self._row_bytes)), updates - 1)
        later = point.within(kernel.reduction_axes, emitter.loops.named(next_number))
        streams = [x for x in kernel.accesses if stride_of(x, inner) == 1 and is_large(x)]
        streams = [x for x in streams if not x.lookups or x is store.target]
        streams = streams if self._row_bytes <= 2 * _PREFETCH_BYTES else []

        def combine_part(first: Size, width: int, active: Size | None = None) -> None:
            for load in streams:
                address = emitter.address(load, later.along(inner, first, width))
                prefetch_range(emitter, load, address, width)
            update(emitter, store, row.along(inner, first, width, active))

        def combine_row() -> None:
            width, length = cpu_model.native_width(kernel, inner, self.target), extent(inner)
            piece, whole = point.resolve(self._piece.expr), _PIECE // width
            stop = sizes.minimum((piece + 1) * whole, length // width)
            emitter.loops.for_each(piece * whole, stop, lambda n: combine_part(n * width, width))
            is_last = piece + 2 - extent(self._piece)
            emitter.loops.when_positive(is_last, lambda: combine_rest(width, length))

        def combine_rest(width: int, length: Size) -> None:
            first, rest = length // width * width, length % width
            if not isinstance(rest, int):
                emitter.loops.when_positive(rest, lambda: combine_part(first, width, rest))
                return
            # A later load would have to wait for a masked store.
            for part in (1 << bit for bit in reversed(range(width)) if rest >> bit & 1):
                combine_part(first, part)
                first += part

        for each in (row, later):
            emitter.look_up(store.target, each)
        emitter.loops.when(emitter.evaluate(store.condition, row).value, combine_row)
