"""The loops over one panel of a contraction: across its columns, and along its depth."""

from __future__ import annotations

from collections.abc import Callable

from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import contractions
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import extent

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
