"""The map schedule: element-wise kernels, vectorised along the innermost axis."""

from __future__ import annotations

import math

from fusion_mlir.codegen.cpu.interleaving import store_all
from fusion_mlir.codegen.cpu.prefetches import row_prefetcher
from fusion_mlir.codegen.cpu.tiling import Tiling, can_overlap, fitted_width
from fusion_mlir.codegen.cpu.transposes import transposing_map
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import choice, cpu_model, nests, stacks
from fusion_mlir.kernels.indices import estimate, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.targets import Target

_MAX_PERIOD = 8


def map_launch(kernel: Kernel, target: Target) -> Launch:
    """The `transpose` schedule where it fits, and otherwise `map`."""
    kernel = stacks.map_loops(kernel)
    if (across := choice.transposed_axis(kernel, target)) is not None:
        return transposing_map(kernel, across, target)
    return plain_map_launch(kernel, target)


def plain_map_launch(kernel: Kernel, target: Target) -> Launch:
    kernel, period = _merge_short_rows(stacks.map_loops(kernel), target)
    is_in_place = not set(kernel.reads).isdisjoint(kernel.writes)
    tiling, stacked = Tiling(()), _stacked_stores(kernel)
    if kernel.parallel_axes:
        *outer, inner = kernel.parallel_axes
        native, overlap = cpu_model.native_width(kernel, inner, target), can_overlap(kernel, inner)
        # The stores of a stack are independent, so they hide latency as unrolling does.
        unroll = max(cpu_model.map_unroll(kernel) // stacked, 1)
        width = fitted_width(native, unroll, extent(inner))
        if period < _MAX_PERIOD and width % period and 8 * width < estimate(extent(inner)):
            # With whole rows in each vector, every load is a constant shuffle.
            width = math.lcm(max(width // 2, 1), period)
        elif overlap and sizes.is_less(extent(inner), width) and target.vector_bytes < 64:
            width = max(width // 2, 1)  # Only AVX-512 has cheap masked stores.
        grain = cpu_model.grain(kernel, inner, target)
        tiling = Tiling(outer, inner, width, overlap=overlap, grain=grain)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        def visit(version: Kernel, point: Point) -> None:
            if tiling.inner is not None:
                row_prefetcher(version, tiling.inner, tiling).emit(emitter, point)
            for store in version.stores if is_in_place else ():  # Every load precedes every store.
                emitter.evaluate(store.value, point)
            if tiling.inner is not None:
                store_all(emitter, version.stores, tiling.inner, point)
                return
            for store in version.stores:
                emitter.store(store, point)

        tiling.visit_versions(emitter, workgroup, kernel, visit)

    return Launch.of(kernel, tiling.workgroup_count, emit)


def _stacked_stores(kernel: Kernel) -> int:
    return len(kernel.stores) // len(kernel.writes)


def _merge_short_rows(kernel: Kernel, target: Target) -> tuple[Kernel, int]:
    """Merges inner axes that would not fill a vector. Also returns the last merged length."""
    period = 1
    while len(kernel.parallel_axes) > 1 and _stacked_stores(kernel) == 1:
        length = extent(kernel.parallel_axes[-1])
        native = cpu_model.native_width(kernel, kernel.parallel_axes[-1], target)
        if not isinstance(length, int) or length >= native:
            break
        if length >= _MAX_PERIOD and native % length:  # Every load would become a gather.
            break
        period = length
        kernel, _ = nests.merge(kernel, kernel.parallel_axes[-2:])
    return kernel, period
