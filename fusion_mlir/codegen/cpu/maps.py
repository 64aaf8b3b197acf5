"""The map schedule: every point by itself."""

from __future__ import annotations

import math

from fusion_mlir.codegen.cpu.prefetches import next_rows
from fusion_mlir.codegen.cpu.tiling import Tiling, can_overlap, fitted_width
from fusion_mlir.codegen.cpu.transposes import transposing_map
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import choice, nests, terms
from fusion_mlir.kernels.indices import estimate, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.targets import Target

_LONGEST_PERIOD = 8


def map_launch(kernel: Kernel, target: Target) -> Launch:
    kernel = nests.canonicalize_loops(kernel)
    if (across := choice.transposed_axis(kernel, target)) is not None:
        return transposing_map(kernel, across, target)
    kernel, period = _without_short_rows(kernel, target)
    division = Tiling(())
    if kernel.parallel_axes:
        *outer, inner = kernel.parallel_axes
        registers = _registers(terms.cost(kernel.terms))
        width = fitted_width(choice.native_width(kernel, inner, target), registers, extent(inner))
        if period < _LONGEST_PERIOD and width % period and 8 * width < estimate(extent(inner)):
            # With whole rows in each vector, every load is a fixed pattern of lanes.
            width = math.lcm(max(width // 2, 1), period)
        division = Tiling(outer, inner, width, overlap=can_overlap(kernel, inner))

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        def visit(case: Kernel, point: Point) -> None:
            if division.inner is not None:
                next_rows(case, division.inner, division.outer).emit(emitter, point)
            for store in case.stores:
                emitter.store(store, point)

        division.visit_by_cases(emitter, workgroup, kernel, visit)

    return Launch.of(kernel, division.workgroup_count, emit)


def _registers(cost: int) -> int:
    """Several registers' worth of lanes hide the latency of a chain; a long one must stay small."""
    return 2 if cost < 12 else 4 if cost < 300 else 2 if cost < 600 else 1


def _without_short_rows(kernel: Kernel, target: Target) -> tuple[Kernel, int]:
    """Lets vectors run on across rows that would not fill one; also gives the length of those."""
    period = 1
    while len(kernel.parallel_axes) > 1:
        length = extent(kernel.parallel_axes[-1])
        if not isinstance(length, int) or length >= choice.native_width(
            kernel, kernel.parallel_axes[-1], target
        ):
            break
        period = length
        kernel, _ = nests.merge(kernel, kernel.parallel_axes[-2:])
    return kernel, period
