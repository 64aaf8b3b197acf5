"""Copies a block of one panel to the stack, widened or transposed, for the strips to read."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from fusion_mlir.codegen import vectors
from fusion_mlir.codegen.cpu.prefetches import prefetch_ahead
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import contractions, terms
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import count, estimate, extent, position
from fusion_mlir.kernels.terms import Load, MemRef, Term
from fusion_mlir.targets import Target

# An innermost axis of the depth that is no longer than this is unrolled: the fields of a word.
_MAX_UNROLLED = 8
_STREAMS = 8


def across_panel(
    contraction: Contraction, point: Point, left: Size, active: Size | None = None
) -> list[Point]:
    """Vectors that cover a panel. LLVM keeps only those of a power of two lanes in registers."""
    columns, points, offset = contraction.tile.columns, [], 0
    while offset < columns:
        width = 1 << (columns - offset).bit_length() - 1
        count = None if active is None else active - offset
        points.append(point.along(contraction.column, left + offset, width, count))
        offset += width
    return points


def over_depth(
    emitter: KernelEmitter,
    contraction: Contraction,
    point: Point,
    span: tuple[Size, Size],
    state: State,
    step: Callable[[Point, State], State],
) -> State:
    """Loops over `span` of the outermost reduction axis, and all of the others."""
    outermost, *inner = contraction.kernel.reduction_axes
    right = contraction.operand_terms(contraction.column)
    unpacks = any(contractions.as_load(term) is None for term in right)

    def over(axes: list[Symbol], at: Point, state: State) -> State:
        if not axes:
            return step(at, state)
        first, *rest = axes
        is_short = unpacks and not rest and sizes.is_less(extent(first), _MAX_UNROLLED + 1)
        return emitter.loops.for_loop(
            0,
            extent(first),
            state,
            lambda n, s: over(rest, at.at({first: n}), s),
            unrolled=is_short,
        )

    return emitter.loops.for_loop(
        *span, state, lambda n, s: over(inner, point.at({outermost: n}), s)
    )


def over_streams(
    emitter: KernelEmitter,
    contraction: Contraction,
    point: Point,
    span: tuple[Size, Size],
    state: State,
    step: Callable[[Point, State], State],
) -> State:
    """Like `over_depth`, by turns through several parts: one stream leaves memory half idle."""
    [depth], (start, stop) = contraction.kernel.reduction_axes, span
    length = emitter.loops.named((stop - start) // _STREAMS)

    def steps(number: Size, state: State) -> State:
        for part in range(_STREAMS):
            state = step(point.at({depth: start + part * length + number}), state)
        return state

    state = emitter.loops.for_loop(0, length, state, steps)
    return over_depth(emitter, contraction, point, (start + _STREAMS * length, stop), state, step)


@attrs.frozen
class PanelStage:
    """Stack memory for each of some right operands of a contraction."""

    emitter: KernelEmitter
    contraction: Contraction
    buffers: dict[Term, MemRef]
    target: Target

    @staticmethod
    def of(
        emitter: KernelEmitter, contraction: Contraction, depth: int, target: Target
    ) -> PanelStage:
        """`depth` is the most steps of the outermost reduction axis in a block."""
        steps = depth * estimate(count(contraction.kernel.reduction_axes[1:]))
        # A transposition writes whole squares.
        size = (steps + target.vector_bytes) * contraction.tile.columns
        staged = contractions.staged_terms(contraction)
        buffers = {term: emitter.memory.allocate("panel", term.dtype, size) for term in staged}
        return PanelStage(emitter, contraction, buffers, target)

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
        side = min(self.target.vector_bytes // term.dtype.itemsize, columns, 16)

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
