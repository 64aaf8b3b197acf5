"""A launch whose points are all independent: one parallel `linalg.generic`.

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
from fusion_mlir.codegen.portable.regions import Region, is_static, point_with
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.indices import count
from fusion_mlir.kernels.kernel import Store
from fusion_mlir.kernels.terms import Load, MemRef, Term
from fusion_mlir.targets import Target

Compute: TypeAlias = Callable[[KernelEmitter, Point], Sequence[VectorValue]]

# Mesa's software Vulkan silently ends a thread's loops after 65,535 iterations in all.
MAX_LOOP_TRIPS = 1 << 15


@attrs.frozen
class Sweep:
    """`compute` gives an element of each of `writes`, which are laid out along `nest`.

    It evaluates `loads` at the point that it is given, so the dense ones can become operands.
    Launches that differ only in the values of their `settings` are compiled once.
    """

    nest: Sequence[Symbol]
    writes: Sequence[MemRef]
    compute: Compute
    loads: Sequence[Load] = ()
    settings: Mapping[Symbol, int] = attrs.Factory(dict)

    def dispatch(self, frame: Frame, target: Target) -> None:
        region = Region(frame, target, self.settings)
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
        index = indices.unflatten(indices.position([flat]), tuple(map(indices.extent, self.nest)))
        return [flat], dict(zip(self.nest, index, strict=True))


def placeholders(buffers: Sequence[MemRef]) -> Sweep:
    """Makes the one element that stands for each of these empty buffers."""
    return Sweep([Symbol("#nothing", 0)], buffers, lambda emitter, point: ())


def by_layout(stores: Sequence[Store]) -> dict[tuple[Symbol, ...], list[Store]]:
    """The stores that are laid out along each nest, which is what one launch can write."""
    groups: dict[tuple[Symbol, ...], list[Store]] = {}
    for store in stores:
        size = store.target.buffer.size
        nest = indices.layout(store.target.indices, (size,)) if size else (Symbol("#nothing", 0),)
        assert nest is not None
        groups.setdefault(nest, []).append(store)
    return groups


def storing(
    stores: Sequence[Store],
    collectives: Sequence[Term] = (),
    compute: Compute = lambda emitter, point: (),
) -> list[Sweep]:
    """Launches for `stores`, in which `compute` gives the values of `collectives`."""

    def sweep(nest: Sequence[Symbol], values: list[Term], writes: list[MemRef]) -> Sweep:
        def elements(emitter: KernelEmitter, point: Point) -> list[VectorValue]:
            point.known.update(zip(collectives, compute(emitter, point), strict=True))
            return [emitter.evaluate(value, point) for value in values]

        outside = [t for t in terms.walk(values, collectives) if isinstance(t, Load)]
        return Sweep(nest, writes, elements, outside)

    return [
        sweep(nest, [store.value for store in group], [store.target.buffer for store in group])
        for nest, group in by_layout(stores).items()
    ]


def element(
    emitter: KernelEmitter, term: Term, point: Point, moves: Mapping[Symbol, Size]
) -> VectorValue:
    """`term` at another point: nothing that was evaluated or looked up at `point` is reused."""
    parallel_axes = {
        s: size for s, size in point.bindings.items() if not isinstance(s, terms.Lookup)
    }
    return emitter.evaluate(term, Point(parallel_axes | dict(moves)))
