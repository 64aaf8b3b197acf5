"""The scatter schedules: a thread takes the updates of a row in order, or just one, atomically."""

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

# Up to this many updates in a row are quickest in order.
_FEW = 16


def scatter_launches(kernel: Kernel, target: Target) -> list[Launch]:
    kernel = nests.coalesce(kernel)
    [store], updates = kernel.stores, count(kernel.reduction_axes)
    if not sizes.is_nonnegative(_FEW - updates):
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
    """The updates of each place vote for the last among them, which then writes."""
    [store] = kernel.stores
    assert store.condition is not None
    votes = MemRef("votes", INT32, store.target.buffer.size)
    vote, winner = (
        terms.load(votes, store.target.address, maybe_out_of_bounds=x) for x in (False, True)
    )
    own = terms.Position(INT32, indices=(indices.position(kernel.reduction_axes),))
    has_won = terms.apply("eq", winner, own, dtype=store.condition.dtype)
    rounds = [
        Store(vote, terms.constant(0, INT32), "assign", store.condition),
        Store(vote, own, "max", store.condition),
        Store(store.target, store.value, "assign", terms.apply("and", store.condition, has_won)),
    ]
    return [_in_parallel(kernel, each, target) for each in rounds]


def _in_parallel(kernel: Kernel, store: Store, target: Target) -> Launch:
    adjacent = gpu_choice.runs_along_rows(kernel)
    nest = (
        kernel.parallel_axes + kernel.reduction_axes
        if adjacent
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
    size, points = threads.most_threads(target), count(nest)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        place = workgroup * size + threads.thread_number(emitter, size)
        emitter.loops.when_positive(
            points - place,
            lambda: visit(emitter, Point().within(nest, threads.clamped(emitter, place, points))),
        )

    return Launch.of(kernel, sizes.ceildiv(points, size), emit, size)
