"""The serial schedule: one thread takes a kernel's points one by one, with no vectors.

A tiny kernel is unrolled, so that its arrays are indexed by constants and live in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusion_mlir.codegen.combiners import update_if_valid
from fusion_mlir.codegen.cpu.reductions import RowReduction
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import splitting, stacks, terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel

MAX_UNROLLED_POINTS = 16
_MAX_UNROLLED_COST = 320


def fits(kernel: Kernel) -> bool:
    return not kernel.scans and not kernel.sorts


def is_unrolled(kernel: Kernel) -> bool:
    if not isinstance(points := kernel.points, int) or points > MAX_UNROLLED_POINTS:
        return False
    return points == 1 or points * terms.cost(kernel.terms) <= _MAX_UNROLLED_COST


def serial_launches(kernel: Kernel) -> list[Launch]:
    kernel = stacks.unroll_stacks(kernel)
    is_scatter = kernel.stores[0].kind is not None
    is_whole = is_scatter or kernel.reductions or not kernel.reduction_axes
    return [_launch(x) for x in ([kernel] if is_whole else splitting.separate_phases(kernel))]


def _launch(kernel: Kernel) -> Launch:
    def emit(emitter: KernelEmitter, _: Size) -> None:
        def visit(point: Point) -> None:
            if kernel.stores[0].kind is not None:
                update_if_valid(emitter, kernel.stores[0], point)
            elif kernel.reductions:
                RowReduction(emitter, kernel, along_row=False).emit(point)
            else:
                for store in kernel.stores:  # In place, every load must precede every store.
                    emitter.evaluate(store.value, point)
                for store in kernel.stores:
                    emitter.store(store, point)

        axes = kernel.parallel_axes + (() if kernel.reductions else kernel.reduction_axes)
        _for_each_point(emitter, axes, Point(), visit, is_unrolled(kernel))

    return Launch.of(kernel, 1, emit)


def _for_each_point(
    emitter: KernelEmitter,
    axes: Sequence[Symbol],
    point: Point,
    visit: Callable[[Point], None],
    unrolled: bool,
) -> None:
    def step(position: Size, state: State) -> State:
        _for_each_point(emitter, axes[1:], point.at({axes[0]: position}), visit, unrolled)
        return state

    if axes:
        emitter.loops.for_loop(0, extent(axes[0]), (), step, unrolled=unrolled)
    else:
        visit(point)
