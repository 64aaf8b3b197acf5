"""A dispatch of one `linalg.generic` whose iterators are all parallel.

Its body may loop and read any element of any operand, so it can express every kernel, and IREE
compiles it for every target.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import attrs

from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.frames import Frame
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.portable.regions import DispatchRegion, is_static, point_with
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.indices import count
from fusion_mlir.kernels.kernel import Store
from fusion_mlir.kernels.terms import Load, MemRef, Term
from fusion_mlir.targets import Target

Compute: TypeAlias = Callable[[KernelEmitter, Point], Sequence[VectorValue]]

# Mesa's software Vulkan silently aborts a thread's loops after 65,535 iterations in total.
MAX_LOOP_TRIPS = 1 << 15


@attrs.frozen
class ParallelGeneric:
    """`compute` gives one element of each of `writes`, which are row-major along `nest`.

    It evaluates `loads` at its own point, so the dense ones can become operands. Dispatches that
    differ only in the values of their `launch_constants` are compiled once.
    """

    nest: Sequence[Symbol]
    writes: Sequence[MemRef]
    compute: Compute
    loads: Sequence[Load] = ()
    launch_constants: Mapping[Symbol, int] = attrs.Factory(dict)

    def dispatch(self, frame: Frame, target: Target) -> None:
        region = DispatchRegion(frame, target, self.launch_constants)
        loops, bindings = self._loops()
        inputs = region.operands(self.loads, loops, bindings)

        def compute(emitter: KernelEmitter, elements: list[VectorValue]) -> Sequence[VectorValue]:
            if count(self.nest) == 0:
                return [emitter.constant(0, buffer.dtype, 1) for buffer in self.writes]
            return self.compute(emitter, point_with(inputs, elements).at(bindings))

        with region.writing(self.writes, loops) as results:
            results[:] = region.generic(loops, (), list(inputs.values()), results, compute)

    def _loops(self) -> tuple[Sequence[Symbol], dict[Symbol, Size]]:
        """The loops of the `linalg.generic`, and the variables of `nest` in terms of those.

        An empty tensor still has one element, which no shape of several axes can describe. So a
        nest that may be empty runs as a single loop.
        """
        points = count(self.nest)
        loops = [variable for variable in self.nest if variable.extent != 1]
        if is_static(self.nest) and loops and points != 0:
            return loops, {variable: 0 for variable in self.nest if variable not in loops}
        flat = Symbol("#flat", sizes.maximum(points, 1) if isinstance(points, int) else points)
        return [flat], indices.in_terms_of(self.nest, [flat])


def placeholders(buffers: Sequence[MemRef]) -> ParallelGeneric:
    """A dispatch that creates these empty buffers, each of which has one dummy element."""
    return ParallelGeneric([Symbol("#nothing", 0)], buffers, lambda emitter, point: ())


def group_by_layout(stores: Sequence[Store]) -> dict[tuple[Symbol, ...], list[Store]]:
    """Groups stores by the nest that they are row-major in. A dispatch writes one group."""
    groups: dict[tuple[Symbol, ...], list[Store]] = {}
    for store in stores:
        size = store.target.buffer.size
        nest = indices.layout(store.target.indices, (size,)) if size else (Symbol("#nothing", 0),)
        assert nest is not None
        groups.setdefault(nest, []).append(store)
    return groups


def generics_for(
    stores: Sequence[Store],
    collectives: Sequence[Term] = (),
    compute: Compute = lambda emitter, point: (),
) -> list[ParallelGeneric]:
    """Dispatches for `stores`. `compute` evaluates `collectives`: reductions, scans or sorts."""

    def generic(
        nest: Sequence[Symbol], values: list[Term], writes: list[MemRef]
    ) -> ParallelGeneric:
        def elements(emitter: KernelEmitter, point: Point) -> list[VectorValue]:
            point.known.update(zip(collectives, compute(emitter, point), strict=True))
            return [emitter.evaluate(value, point) for value in values]

        outside = terms.loads(values, collectives)
        return ParallelGeneric(nest, writes, elements, outside)

    return [
        generic(nest, [store.value for store in group], [store.target.buffer for store in group])
        for nest, group in group_by_layout(stores).items()
    ]


def element(
    emitter: KernelEmitter, term: Term, point: Point, moves: Mapping[Symbol, Size]
) -> VectorValue:
    """`term` at `point` shifted by `moves`, reusing no value or lookup from `point`."""
    bindings = {s: size for s, size in point.bindings.items() if not isinstance(s, terms.Lookup)}
    return emitter.evaluate(term, Point(bindings | dict(moves)))
