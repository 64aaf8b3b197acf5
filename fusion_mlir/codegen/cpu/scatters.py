"""The scatter schedule: updates go in order along the axis, and in parallel across it."""

from __future__ import annotations

from fusion_mlir.codegen.combiners import combine
from fusion_mlir.codegen.cpu.tiling import Tiling, fitted_width
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import choice, nests
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.kernel import Kernel, stride_of
from fusion_mlir.targets import Target


def scatter_launch(kernel: Kernel, target: Target) -> Launch:
    kernel = nests.coalesce(kernel)
    [store] = kernel.stores
    assert store.condition is not None and store.kind is not None
    valid, kind, updates = store.condition, store.kind, count(kernel.reduction_axes)
    division = Tiling(kernel.parallel_axes, weight=updates)
    if (
        kernel.parallel_axes
        and kernel.parallel_axes[-1] not in valid.variables
        and stride_of(store.target, kernel.parallel_axes[-1]) == 1
    ):
        *outer, inner = kernel.parallel_axes
        width = fitted_width(choice.native_width(kernel, inner, target), 4, extent(inner))
        division = Tiling(outer, inner, width, updates)

    def emit(body: KernelEmitter, group: Size) -> None:
        def update(point: Point) -> None:
            def write(state: State) -> State:
                value = body.evaluate(store.value, point)
                if kind != "assign":
                    value = combine(body, kind, body.evaluate(store.target, point), value)
                body.write(store.target, value, point)
                return state

            body.loops.branch(body.evaluate(valid, point).value, (), write)

        def visit(point: Point) -> None:
            body.loops.each(0, updates, lambda n: update(point.within(kernel.reduction_axes, n)))

        division.visit(body, group, visit)

    return Launch.of(kernel, division.groups, emit)
