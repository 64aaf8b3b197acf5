"""The scatter schedule: updates run in order along the scattered axis, in parallel across it."""

from __future__ import annotations

from fusion_mlir.codegen.combiners import combine
from fusion_mlir.codegen.cpu.tiling import Tiling, fitted_width
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import choice, nests
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.kernel import Kernel, Store, stride_of
from fusion_mlir.targets import Target


def scatter_launch(kernel: Kernel, target: Target) -> Launch:
    kernel = nests.coalesce(kernel)
    [store] = kernel.stores
    assert store.condition is not None
    valid, updates = store.condition, count(kernel.reduction_axes)
    tiling = Tiling(kernel.parallel_axes, weight=updates)
    if (
        kernel.parallel_axes
        and kernel.parallel_axes[-1] not in valid.variables
        and stride_of(store.target, kernel.parallel_axes[-1]) == 1
    ):
        *outer, inner = kernel.parallel_axes
        width = fitted_width(choice.native_width(kernel, inner, target), 4, extent(inner))
        tiling = Tiling(outer, inner, width, updates)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        def visit(point: Point) -> None:
            emitter.loops.for_each(
                0,
                updates,
                lambda n: emit_update(emitter, store, point.within(kernel.reduction_axes, n)),
            )

        tiling.visit(emitter, workgroup, visit)

    return Launch.of(kernel, tiling.workgroup_count, emit)


def emit_update(emitter: KernelEmitter, store: Store, point: Point) -> None:
    """Combines one update into its place, if the index is valid."""

    def write(state: State) -> State:
        value = emitter.evaluate(store.value, point)
        if store.kind not in (None, "assign"):
            value = combine(emitter, store.kind, emitter.evaluate(store.target, point), value)
        emitter.write(store.target, value, point)
        return state

    assert store.condition is not None
    emitter.loops.if_then(emitter.evaluate(store.condition, point).value, (), write)
