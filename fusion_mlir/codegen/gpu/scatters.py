"""The scatter schedules: one thread per row of updates in order, or per update with atomics."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusion_mlir.codegen.combiners import combine
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.memory import gpu_memory
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import INT32
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import gpu_choice, indices, nests, terms
from fusion_mlir.kernels.indices import count
from fusion_mlir.kernels.kernel import Kernel, Store
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import Target

# Up to this many updates in a row are quickest in a serial loop.
_MAX_SERIAL_UPDATES = 16


def scatter_launches(kernel: Kernel, target: Target) -> list[Launch]:
    kernel = nests.coalesce(kernel)
    [store], updates = kernel.stores, count(kernel.reduction_axes)
    if not sizes.is_nonnegative(_MAX_SERIAL_UPDATES - updates):
        if store.kind == "assign":
            return _last_wins(kernel, target)
        if gpu_choice.has_atomic(store, target):
            return [_in_parallel(kernel, store, target)]

    def in_order(emitter: KernelEmitter, row: Point) -> None:
        emitter.loops.for_each(
            0, updates, lambda n: _update(emitter, store, row.within(kernel.reduction_axes, n))
        )

    return [_launch(kernel, kernel.parallel_axes, in_order, target)]


def _last_wins(kernel: Kernel, target: Target) -> list[Launch]:
    """Assignment in three launches, so that the last update of an element wins.

    They clear a buffer of votes, take the atomic maximum of the update numbers there, and let only
    that update write.
    """
    [store] = kernel.stores
    assert store.condition is not None
    votes = MemRef("votes", INT32, store.target.buffer.size)
    vote, winner = (
        terms.load(votes, store.target.address, maybe_out_of_bounds=x) for x in (False, True)
    )
    update_number = terms.Position(INT32, indices=(indices.position(kernel.reduction_axes),))
    has_won = terms.apply("eq", winner, update_number, dtype=store.condition.dtype)
    rounds = [
        Store(vote, terms.constant(0, INT32), "assign", store.condition),
        Store(vote, update_number, "max", store.condition),
        Store(store.target, store.value, "assign", terms.apply("and", store.condition, has_won)),
    ]
    return [_in_parallel(kernel, each, target) for each in rounds]


def _in_parallel(kernel: Kernel, store: Store, target: Target) -> Launch:
    along_rows = gpu_choice.coalesces_along_rows(kernel)
    nest = (
        kernel.parallel_axes + kernel.reduction_axes
        if along_rows
        else kernel.reduction_axes + kernel.parallel_axes
    )

    def visit(emitter: KernelEmitter, point: Point) -> None:
        _update(emitter, store, point, atomic=True)

    return _launch(
        Kernel(kernel.parallel_axes, kernel.reduction_axes, (store,)), nest, visit, target
    )


def _update(emitter: KernelEmitter, store: Store, point: Point, *, atomic: bool = False) -> None:
    kind, target = store.kind, store.target
    assert store.condition is not None and kind is not None

    def write(state: State) -> State:
        value = emitter.evaluate(store.value, point)
        if kind == "assign":
            emitter.write(target, value, point)
        elif atomic:
            address = emitter.address(target, point)
            gpu_memory(emitter.memory).combine_atomically(target.buffer, address, kind, value)
        else:
            emitter.write(
                target, combine(emitter, kind, emitter.evaluate(target, point), value), point
            )
        return state

    emitter.loops.if_then(emitter.evaluate(store.condition, point).value, (), write)


def _launch(
    kernel: Kernel,
    nest: Sequence[Symbol],
    visit: Callable[[KernelEmitter, Point], None],
    target: Target,
) -> Launch:
    """A thread for each point of `nest`."""
    size, points = threads.max_workgroup_size(target), count(nest)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        position = workgroup * size + threads.thread_id(emitter, size)
        emitter.loops.when_positive(
            points - position,
            lambda: visit(
                emitter, Point().within(nest, threads.clamped(emitter, position, points))
            ),
        )

    return Launch.of(kernel, sizes.ceildiv(points, size), emit, size)
