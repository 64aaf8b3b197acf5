"""One cache block of a contraction: its register tiles, and the epilogue on their totals."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from fusion_mlir.codegen import vectors
from fusion_mlir.codegen.combiners import Combiner
from fusion_mlir.codegen.cpu import prefetches
from fusion_mlir.codegen.cpu.tiling import balanced_tile_size, fitted_width
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import choice, contractions
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import count, estimate, extent, position
from fusion_mlir.kernels.splitting import max_extent
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import Target

# Calls its argument with the first row and the height of each strip.
Strips: TypeAlias = Callable[[Callable[[Size, int], None]], None]

# The accumulators are added to the totals after this depth, which bounds rounding errors.
_BLOCK_DEPTH = 512
# An unpacked, streamed right operand is read this many rows at a time.
_STREAMED_DEPTH = 6
# The height of a second microkernel, for when a whole strip would mostly overhang the rows.
_SHORT_STRIP = 2


@attrs.frozen
class CacheBlock:
    """Sums up to `height` x `width` results into `totals` on the stack, and runs the epilogue."""

    emitter: KernelEmitter
    contraction: Contraction
    height: int
    width: int
    totals: MemRef
    target: Target

    @staticmethod
    def of(
        emitter: KernelEmitter, contraction: Contraction, height: int, width: int, target: Target
    ) -> CacheBlock:
        if isinstance(rows := extent(contraction.row), int):
            height = min(height, rows)
        totals = emitter.memory.allocate("totals", contraction.reduction.dtype, height * width)
        return CacheBlock(emitter, contraction, height, width, totals, target)

    def emit_strip(self, point: Point, top: Size, height: int, left: Size) -> None:
        """Emits a block that is a single strip."""
        rows = extent(self.contraction.row)
        valid_rows = height if isinstance(rows, int) else sizes.minimum(height, rows - top)
        self.emit(point, top, valid_rows, left, lambda visit: visit(top, height))

    def emit(self, point: Point, top: Size, valid_rows: Size, left: Size, strips: Strips) -> None:
        """Emits a block of `valid_rows` rows. If that is symbolic, a strip may overhang them."""
        loops, contraction = self.emitter.loops, self.contraction
        columns = extent(contraction.column)
        length = (
            self.width if columns % self.width == 0 else sizes.minimum(self.width, columns - left)
        )
        placed = _PlacedBlock(self, point, top, valid_rows, left, length, strips)
        outermost, *inner = contraction.kernel.reduction_axes
        depth = point.resolve(extent(outermost))
        max_depth = max_extent(extent(outermost), contraction.kernel)
        block_depth = _STREAMED_DEPTH if contractions.is_streamed(contraction) else _BLOCK_DEPTH
        block_depth = max(1, block_depth // estimate(count(inner)))
        if sizes.is_nonnegative(2 * block_depth - max_depth):
            placed.sum_k_block(0, depth, is_full_depth=True)
        else:
            block_depth = balanced_tile_size(max_depth, block_depth)
            self._clear(valid_rows)

            def sum_k_block(number: Size) -> None:
                stop = (number + 1) * block_depth
                stop = stop if depth % block_depth == 0 else sizes.minimum(stop, depth)
                placed.sum_k_block(number * block_depth, stop, is_full_depth=False)

            loops.for_each(0, sizes.ceildiv(depth, block_depth), sum_k_block)
        loops.for_each(
            0,
            valid_rows,
            lambda n: self._finish_row(point.at({contraction.row: top + n}), n, left, length),
        )

    def _clear(self, rows: Size) -> None:
        emitter, tile = self.emitter, self.contraction.tile
        step = tile.columns
        zeros = emitter.constant(0, self.totals.dtype, step)

        def clear(number: Size) -> None:
            emitter.memory.store(self.totals, number * step + vectors.lane(step), zeros, step)

        if not isinstance(extent(self.contraction.row), int):
            rows = sizes.minimum(rows + tile.rows, self.height)
        emitter.loops.for_each(0, rows * (self.width // step), clear)

    def _finish_row(self, point: Point, row: Size, left: Size, length: Size) -> None:
        emitter, contraction = self.emitter, self.contraction
        kernel, column = contraction.kernel, contraction.column
        native = choice.native_width(kernel, column, self.target)
        width = min(fitted_width(native, 2, extent(column)), contraction.tile.columns)

        def finish(first: Size, active: Size | None) -> None:
            at = point.along(column, left + first, width, active)
            address = row * self.width + at.bindings[column] - left
            at.known[contraction.reduction] = emitter.memory.load(self.totals, address, width)
            for store in kernel.stores:
                emitter.store(store, at)

        emitter.loops.for_each(0, length // width, lambda number: finish(number * width, None))
        if extent(column) % width != 0:
            rest = length % width
            emitter.loops.when_positive(rest, lambda: finish(length // width * width, rest))


@attrs.frozen
class _PlacedBlock:
    """A cache block at its position in the result."""

    block: CacheBlock
    point: Point
    top: Size
    valid_rows: Size
    left: Size
    length: Size
    strips: Strips

    def sum_k_block(self, start: Size, stop: Size, *, is_full_depth: bool) -> None:
        """Sums a range of the outermost reduction axis: for each panel, over all strips."""
        emitter, contraction, totals = self.block.emitter, self.block.contraction, self.block.totals
        step, length = contraction.tile.columns, self.length

        def sum_panel(number: Size, active: Size | None = None) -> None:
            at = self.point.along(contraction.column, self.left + number * step, step, active)

            def sum_strip(top: Size, height: int) -> None:
                prefetch = self._prefetcher(number, top, start, stop, is_full_depth)
                sums = self._sum_tile(at, top, height, start, stop, prefetch)
                for row, total in enumerate(sums):
                    address = (top - self.top + row) * self.block.width + number * step
                    address += vectors.lane(step)
                    if not is_full_depth:
                        total += emitter.memory.load(totals, address, step)
                    emitter.memory.store(totals, address, total, step)

            def sum_short_or_whole(top: Size, height: int) -> None:
                short, whole = (
                    functools.partial(sum_strip, top, n) for n in (_SHORT_STRIP, height)
                )
                is_short = emitter.loops.compare("sle", rows - top, _SHORT_STRIP)
                emitter.loops.if_else(is_short, short, whole)

            # Rows that are one symbol are mostly a batch, which is often a single sample.
            rows = extent(contraction.row)
            may_be_few = sizes.as_symbol(rows) and not contraction.batch
            self.strips(sum_short_or_whole if may_be_few else sum_strip)

        right = contraction.operand_terms(contraction.column)
        padded = all(contractions.is_padded(contraction, term) for term in right)
        emitter.loops.for_each(
            0, sizes.ceildiv(length, step) if padded else length // step, sum_panel
        )
        if not padded and extent(contraction.column) % step != 0:
            rest = length % step
            emitter.loops.when_positive(rest, lambda: sum_panel(length // step, rest))

    def _prefetcher(
        self, panel: Size, top: Size, start: Size, stop: Size, is_full_depth: bool
    ) -> Callable[[Point], None]:
        """The prefetches of one step. Together, the strips fetch what is multiplied next."""
        emitter, contraction = self.block.emitter, self.block.contraction
        tile, (outermost, *inner) = contraction.tile, contraction.kernel.reduction_axes
        found = map(contractions.as_load, contraction.operand_terms(contraction.column))
        loads = [each for each in found if each and not each.lookups and prefetches.is_large(each)]
        if self.block.height <= tile.rows:  # Nothing is reread, so memory is never idle.
            return lambda at: None
        if contractions.is_streamed(contraction):

            def prefetch_next_rows(at: Point) -> None:
                below = at.at({outermost: at.bindings[outermost] + stop - start})
                for load in loads:
                    prefetches.prefetch_range(
                        emitter, load, emitter.address(load, below), tile.columns
                    )

            return prefetch_next_rows
        if not contractions.has_panels(contraction):
            return lambda at: None

        named = emitter.loops.named
        panels = named(sizes.ceildiv(self.length, tile.columns))
        wraps = 0 if is_full_depth else named((panel + 1) // panels)
        column = self.left + named(panel + 1 - wraps * panels) * tile.columns
        first = {contraction.column: column, outermost: start + wraps * (stop - start)}
        following = self.point.at(first | dict.fromkeys(inner, 0))
        elements_per_step = named(
            sizes.ceildiv(tile.columns, sizes.ceildiv(self.valid_rows, tile.rows))
        )
        before = ((top - self.top) // tile.rows * (stop - start) - start) * count(inner)

        def prefetch_next_panel(at: Point) -> None:
            steps = before + at.resolve(position(contraction.kernel.reduction_axes))
            for load in loads:
                emitter.memory.prefetch(
                    load.buffer,
                    emitter.address(load, following) + steps * elements_per_step,
                    soon=False,
                )

        return prefetch_next_panel

    def _sum_tile(
        self,
        point: Point,
        top: Size,
        height: int,
        start: Size,
        stop: Size,
        prefetch: Callable[[Point], None],
    ) -> State:
        """The microkernel: one register tile, with a vector accumulator for each row."""
        emitter, contraction = self.block.emitter, self.block.contraction
        combiner = Combiner(emitter, contraction.reduction, point.width)
        right, total = contraction.operand_terms(contraction.column), extent(contraction.row)
        rows = [top + number for number in range(height)]
        if not isinstance(total, int):
            last = sizes.maximum(total - 1, 0)  # A provably non-negative row divides cheaply.
            rows = [sizes.minimum(row, last) for row in rows]

        def step(at: Point, sums: State) -> State:
            prefetch(at)
            for term in right:
                emitter.evaluate(term, at)
            pairs = zip(rows, sums, strict=True)
            return [combiner.step([each], at.at({contraction.row: row}))[0] for row, each in pairs]

        def sum_over(nest: Sequence[Symbol], at: Point, sums: State, *span: Size) -> State:
            if not nest:
                return step(at, sums)
            first, *rest = nest
            low, high = span or (0, extent(first))
            return emitter.loops.for_loop(
                low, high, sums, lambda n, s: sum_over(rest, at.at({first: n}), s)
            )

        zeros = [*combiner.start()] * len(rows)
        return sum_over(contraction.kernel.reduction_axes, point, zeros, start, stop)
