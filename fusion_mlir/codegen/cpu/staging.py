"""Copies a block of one panel to the stack, widened or transposed, for the strips to read."""

from __future__ import annotations

import attrs

from fusion_mlir.codegen import vectors
from fusion_mlir.codegen.cpu.panel_loops import across_panel, over_depth
from fusion_mlir.codegen.cpu.prefetches import prefetch_ahead
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import contractions, terms
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import count, estimate, extent, position
from fusion_mlir.kernels.terms import Load, MemRef, Term


@attrs.frozen
class PanelStage:
    """Stack memory for each of some right operands of a contraction."""

    emitter: KernelEmitter
    contraction: Contraction
    buffers: dict[Term, MemRef]

    @staticmethod
    def of(emitter: KernelEmitter, contraction: Contraction, depth: int) -> PanelStage:
        """`depth` is the most steps of the outermost reduction axis in a block."""
        steps = depth * estimate(count(contraction.kernel.reduction_axes[1:]))
        # A transposition writes whole squares.
        size = (steps + emitter.target.vector_bytes) * contraction.tile.columns
        staged = contractions.staged_terms(contraction)
        buffers = {term: emitter.memory.allocate("panel", term.dtype, size) for term in staged}
        return PanelStage(emitter, contraction, buffers)

    def filled(
        self, point: Point, left: Size, active: Size | None, span: tuple[Size, Size]
    ) -> Contraction:
        """Copies `active` columns, or a whole panel, from `left` on. The result reads the copy."""
        start, stop = span
        contraction, axes = self.contraction, self.contraction.kernel.reduction_axes
        steps = position(axes) - start * count(axes[1:])
        address = steps * contraction.tile.columns + contraction.column.expr - left
        copies = {term: terms.load(buffer, address) for term, buffer in self.buffers.items()}
        for term, copy in copies.items():
            if contractions.panel_loads(contraction, term) is None:
                self._transpose(term, copy, point, left, start, stop)
            else:
                self._widen(term, copy, point, left, active, span)
        return attrs.evolve(contraction, kernel=contraction.kernel.rewritten(replaced=copies))

    def _widen(
        self,
        term: Term,
        copy: Load,
        point: Point,
        left: Size,
        active: Size | None,
        span: tuple[Size, Size],
    ) -> None:
        emitter = self.emitter

        def step(depth: Point, state: State) -> State:
            for at in across_panel(self.contraction, depth, left, active):
                prefetch_ahead(emitter, contractions.panel_loads(self.contraction, term) or [], at)
                emitter.write(copy, emitter.evaluate(term, at), attrs.evolve(at, count=None))
            return state

        over_depth(emitter, self.contraction, point, span, (), step)

    def _transpose(
        self, term: Term, copy: Load, point: Point, left: Size, start: Size, stop: Size
    ) -> None:
        """Columns past the last repeat it."""
        emitter, column = self.emitter, self.contraction.column
        [depth] = self.contraction.kernel.reduction_axes
        columns, last = self.contraction.tile.columns, sizes.maximum(extent(column) - 1, 0)
        side = min(emitter.target.vector_bytes // term.dtype.itemsize, columns, 16)

        def square(first: Size, step: Size) -> None:
            active = None if (stop - start) % side == 0 else emitter.loops.named(stop - step)
            lines = [point.at({column: sizes.minimum(first + n, last)}) for n in range(side)]
            read = [emitter.vector(term, at.along(depth, step, side, active)) for at in lines]
            if (load := contractions.as_load(term)) is not None and not load.lookups:
                for n in range(side):
                    later = point.at({column: first + 2 * side + n, depth: step})
                    emitter.memory.prefetch(load.buffer, emitter.address(load, later))
            for n, row in enumerate(vectors.transposed(read)):
                emitter.write(copy, row, point.at({depth: step + n}).along(column, first, side))

        def strip(number: Size) -> None:
            squares = sizes.ceildiv(stop - start, side)
            first = left + number * side
            emitter.loops.for_each(0, squares, lambda n: square(first, start + n * side))

        emitter.loops.for_each(0, columns // side, strip)
