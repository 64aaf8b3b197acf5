"""One cache block of a contraction: its register tiles, and the epilogue on their totals."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

import attrs

from fusion_mlir.codegen import vectors
from fusion_mlir.codegen.combiners import Combiner
from fusion_mlir.codegen.cpu import prefetches
from fusion_mlir.codegen.cpu.panel_loops import across_panel, over_depth, over_streams
from fusion_mlir.codegen.cpu.staging import PanelStage
from fusion_mlir.codegen.cpu.tiling import balanced_tile_size, clipped, fitted_width
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import contractions, cpu_model
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import count, estimate, extent, position
from fusion_mlir.kernels.splitting import max_extent
from fusion_mlir.kernels.terms import Load, MemRef
from fusion_mlir.targets import Target

# Calls its argument with the first row and the height of each strip.
Strips: TypeAlias = Callable[[Callable[[Size, int], None]], None]

# The accumulators are added to the totals after this depth, which bounds rounding errors.
_BLOCK_DEPTH = 512
# An unpacked, streamed right operand is read this many rows at a time.
_STREAMED_DEPTH = 6
# The height of a second microkernel, for when a whole strip would mostly overhang the rows.
_SHORT_STRIP = 2
_MIN_STREAMED = 128


def _block_depth(contraction: Contraction) -> tuple[int, bool]:
    """The most steps of the outermost reduction axis in a block, and whether that is all."""
    outermost, *inner = contraction.kernel.reduction_axes
    max_depth = max_extent(extent(outermost), contraction.kernel)
    depth = contractions.STAGED_DEPTH if contractions.staged_terms(contraction) else _BLOCK_DEPTH
    depth = _STREAMED_DEPTH if contractions.is_streamed(contraction) else depth
    depth = max(1, depth // estimate(count(inner)))
    if sizes.is_nonnegative(2 * depth - max_depth):
        return max_depth if isinstance(max_depth, int) else 2 * depth, True
    return balanced_tile_size(max_depth, depth), False


def _fills_registers(contraction: Contraction, height: int, target: Target) -> bool:
    tile_bytes = height * contraction.tile.columns * contraction.reduction.dtype.itemsize
    return 2 * tile_bytes >= target.vector_registers * target.vector_bytes


def _streamed_loads(contraction: Contraction) -> list[Load]:
    """The large, packed loads that run along the whole depth, if that is a single axis.

    Widening takes about as long as its loads, and gains nothing from more streams.
    """
    axes, right = contraction.kernel.reduction_axes, contraction.operand_terms(contraction.column)
    if (
        len(axes) != 1
        or estimate(extent(axes[0])) < _MIN_STREAMED
        or not contractions.has_panels(contraction)
    ):
        return []
    plain = (term for term in right if not contractions.is_widened(contraction, term))
    loads = (load for term in plain for load in contractions.panel_loads(contraction, term) or ())
    return [load for load in loads if axes[0] in load.variables and prefetches.is_large(load)]


@attrs.frozen
class CacheBlock:
    """Sums up to `height` x `width` results into `totals` on the stack, and runs the epilogue."""

    emitter: KernelEmitter
    contraction: Contraction
    height: int
    width: int
    totals: MemRef
    stage: PanelStage
    may_be_short: bool  # Whether a symbolic number of rows may well be one or two.

    @staticmethod
    def of(
        emitter: KernelEmitter,
        contraction: Contraction,
        height: int,
        width: int,
        may_be_short: bool,
    ) -> CacheBlock:
        if isinstance(rows := extent(contraction.row), int):
            height = min(height, rows)
        totals = emitter.memory.allocate("totals", contraction.reduction.dtype, height * width)
        stage = PanelStage.of(emitter, contraction, _block_depth(contraction)[0])
        may_be_short = may_be_short and not isinstance(rows, int)
        return CacheBlock(emitter, contraction, height, width, totals, stage, may_be_short)

    def emit_strip(self, point: Point, top: Size, height: int, left: Size) -> None:
        """Emits a block that is a single strip."""
        rows = extent(self.contraction.row)
        valid_rows = height if isinstance(rows, int) else sizes.minimum(height, rows - top)
        self.emit(point, top, valid_rows, left, lambda visit: visit(top, height))

    def emit(self, point: Point, top: Size, valid_rows: Size, left: Size, strips: Strips) -> None:
        """Emits a block of `valid_rows` rows. If that is symbolic, a strip may overhang them."""
        loops, contraction = self.emitter.loops, self.contraction
        columns = extent(contraction.column)
        length = clipped(self.width, left, columns)
        placed = _PlacedBlock(self, point, top, valid_rows, left, length, strips)
        depth = point.resolve(extent(contraction.kernel.reduction_axes[0]))
        block_depth, is_full_depth = _block_depth(contraction)
        if is_full_depth:
            placed.sum_k_block(0, depth, is_full_depth=True)
        else:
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
        step = tile.columns & -tile.columns
        zeros = emitter.constant(0, self.totals.dtype, step)

        def clear(number: Size) -> None:
            emitter.memory.store(self.totals, number * step + vectors.lane(step), zeros, step)

        if not isinstance(extent(self.contraction.row), int):
            rows = sizes.minimum(rows + tile.rows, self.height)
        emitter.loops.for_each(0, rows * (self.width // step), clear)

    def _finish_row(self, point: Point, row: Size, left: Size, length: Size) -> None:
        emitter, contraction = self.emitter, self.contraction
        kernel, column = contraction.kernel, contraction.column
        native = cpu_model.native_width(kernel, column, emitter.target)
        width = math.gcd(fitted_width(native, 2, extent(column)), contraction.tile.columns)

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
            left, span = self.left + number * step, (start, stop)

            def sum_strip(source: Contraction, top: Size, height: int) -> None:
                prefetch = self._prefetcher(source, number, top, start, stop, is_full_depth)
                sums = self._sum_tile(source, left, active, top, height, span, prefetch)
                for row, column, total in sums:
                    address = (top - self.top + row) * self.block.width + column - self.left
                    if not is_full_depth:
                        total += emitter.memory.load(totals, address, total.width)
                    emitter.memory.store(totals, address, total, total.width)
                if _fills_registers(contraction, height, emitter.target):
                    # LLVM takes the epilogue's nested loops for the hotter ones, and would keep
                    # their constants in registers at the cost of the accumulators.
                    emitter.arithmetic.machine.evict_vectors()

            def sum_strips(source: Contraction) -> None:
                self.strips(functools.partial(self._fitted, functools.partial(sum_strip, source)))

            def sum_staged() -> None:
                sum_strips(stage.filled(self.point, left, active, span))

            stage, is_one_strip = self.block.stage, self.block.height <= contraction.tile.rows
            is_loadable = all(contractions.panel_loads(contraction, each) for each in right)
            if not stage.buffers or (is_loadable and is_one_strip):
                sum_strips(contraction)
            elif is_loadable and self.block.may_be_short:  # Then nothing reuses what is widened.
                is_short = emitter.loops.compare("sle", self.valid_rows, 1)
                emitter.loops.if_else(
                    is_short, lambda: sum_strip(contraction, self.top, 1), sum_staged
                )
            else:
                sum_staged()

        right = contraction.operand_terms(contraction.column)
        padded = all(contractions.is_padded(contraction, term) for term in right)
        emitter.loops.for_each(
            0, sizes.ceildiv(length, step) if padded else length // step, sum_panel
        )
        if not padded and extent(contraction.column) % step != 0:
            rest = length % step
            emitter.loops.when_positive(rest, lambda: sum_panel(length // step, rest))

    def _fitted(self, sum_strip: Callable[[Size, int], None], top: Size, height: int) -> None:
        """Sums a strip; a short one if the rows end early."""
        if not self.block.may_be_short:
            sum_strip(top, height)
            return
        loops, rows = self.block.emitter.loops, extent(self.block.contraction.row)
        short, whole = (functools.partial(sum_strip, top, n) for n in (_SHORT_STRIP, height))
        loops.if_else(loops.compare("sle", rows - top, _SHORT_STRIP), short, whole)

    def _prefetcher(
        self,
        contraction: Contraction,
        panel: Size,
        top: Size,
        start: Size,
        stop: Size,
        is_full_depth: bool,
    ) -> Callable[[Point], None]:
        """The prefetches of one step. Together, the strips fetch what is multiplied next."""
        emitter, right = self.block.emitter, contraction.operand_terms(contraction.column)
        if widened := [term for term in right if contractions.is_widened(contraction, term)]:
            narrow = contractions.panel_loads(contraction, widened[0]) or []
            return functools.partial(prefetches.prefetch_ahead, emitter, narrow)
        tile, (outermost, *inner) = contraction.tile, contraction.kernel.reduction_axes
        found = map(contractions.as_load, right)
        loads = [each for each in found if each and not each.lookups and prefetches.is_large(each)]
        if self.block.height <= tile.rows:  # Nothing is reread, so memory is never idle.
            return lambda at: None
        if contractions.is_streamed(contraction):

            def prefetch_next_rows(at: Point) -> None:
                below = at.at({outermost: at.bindings[outermost] + stop - start})
                for load in loads:
                    prefetches.prefetch_range(emitter, load, emitter.address(load, below), at.width)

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
            if 2 * at.width <= tile.columns:  # Once for a step, by its widest vector.
                return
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
        contraction: Contraction,
        left: Size,
        active: Size | None,
        top: Size,
        height: int,
        span: tuple[Size, Size],
        prefetch: Callable[[Point], None],
    ) -> list[tuple[int, Size, VectorValue]]:
        """The microkernel: one register tile. It gives each accumulator's row and columns too."""
        emitter, column = self.block.emitter, contraction.column
        right, total = contraction.operand_terms(column), extent(contraction.row)
        rows = [top + number for number in range(height)]
        if not isinstance(total, int):
            last = sizes.maximum(total - 1, 0)  # A provably non-negative row divides cheaply.
            rows = [sizes.minimum(row, last) for row in rows]
        parts = across_panel(contraction, self.point, left, active)
        combiners = [Combiner(emitter, contraction.reduction, part.width) for part in parts]

        is_alone = height <= _SHORT_STRIP and not sizes.is_less(_SHORT_STRIP, total)
        streamed = _streamed_loads(contraction) if is_alone else []
        if streamed:
            prefetch = functools.partial(
                prefetches.prefetch_ahead, emitter, streamed, is_one_of_many=True
            )

        def step(depth: Point, sums: State) -> State:
            points = across_panel(contraction, depth, left, active)
            for at in points:
                prefetch(at)
                for term in right:
                    emitter.evaluate(term, at)
            cells = itertools.product(rows, zip(points, combiners, strict=True))
            return [
                combiner.step([each], at.at({contraction.row: row}))[0]
                for (row, (at, combiner)), each in zip(cells, sums, strict=True)
            ]

        zeros = [zero for each in combiners for zero in each.start()] * height
        loop = over_streams if streamed else over_depth
        sums = loop(emitter, contraction, self.point, span, zeros, step)
        cells = zip(itertools.product(range(height), parts), sums, strict=True)
        return [(row, part.bindings[column], total) for (row, part), total in cells]
