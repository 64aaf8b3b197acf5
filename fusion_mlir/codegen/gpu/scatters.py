"""The scatter schedules: updates combined in order, or a thread per update with atomics."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.combiners import combine, update_if_valid
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.memory import gpu_memory
from fusion_mlir.codegen.gpu.reductions import ENOUGH_THREADS, reduction_launches
from fusion_mlir.codegen.gpu.threads import SharedArray
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import BOOL, INT32, INT64
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import gpu_choice, indices, nests, terms, unfolding
from fusion_mlir.kernels.gpu_model import assumed, model_of
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.kernel import Kernel, Store, scratch
from fusion_mlir.kernels.terms import Constant, Load, MemRef, Reduce, TermRewriter, apply
from fusion_mlir.targets import Target

# Up to this many updates in a row are quickest in a serial loop.
_MAX_SERIAL_UPDATES = 16
# Atomics on one sector wait for each other, so this many updates of a small target go through
# copies of it. A copy takes at least a few updates for each element.
_CONTENDED_UPDATES, _UPDATES_PER_ELEMENT, _WORKGROUPS_PER_SM = 1 << 16, 4, 4
# With more indices than this, there are enough rows for a serial loop in each to beat grouping.
_MAX_GROUPED_INDICES = 1 << 20
_NUMBER_BITS = 16  # Enough for the updates of a short row.
_BATCH = 8  # The updates whose loads are in flight together.


def scatter_launches(kernel: Kernel, target: Target) -> list[Launch]:
    kernel = nests.coalesce(kernel)
    [store], updates = kernel.stores, count(kernel.reduction_axes)
    if not sizes.is_nonnegative(_MAX_SERIAL_UPDATES - updates):
        if store.kind == "assign":
            return _last_wins(kernel, target)
        # The order of a float sum shows in its bits, so atomics are its last resort.
        keeps_order = store.value.dtype in dtypes.FLOATS and gpu_choice.is_short(updates)
        if gpu_choice.has_atomic(store, target) and not keeps_order:
            return [_privatised(kernel, target) or _in_parallel(kernel, store, target)]
        if assumed(count(_index_axes(kernel)) * updates) <= _MAX_GROUPED_INDICES:
            return _grouped(kernel, target)

    def in_order(emitter: KernelEmitter, row: Point) -> None:
        emitter.loops.for_each(
            0,
            updates,
            lambda n: update_if_valid(emitter, store, row.within(kernel.reduction_axes, n)),
        )

    return [_launch(kernel, kernel.parallel_axes, in_order, target)]


def _index_axes(kernel: Kernel) -> list[Symbol]:
    """The parallel axes along which the indices differ."""
    condition = kernel.stores[0].condition
    assert condition is not None
    return [axis for axis in kernel.parallel_axes if axis in condition.variables]


def _grouping(kernel: Kernel) -> tuple[Kernel, Load]:
    """Sorts each row's updates stably by their index, by comparing every pair.

    An entry holds an update's number. In the first entry of a group with one valid index, the high
    bits hold the group's length.
    """
    [store], [axis], rows = kernel.stores, kernel.reduction_axes, _index_axes(kernel)
    assert store.condition is not None
    other, updates = Symbol("#other", extent(axis)), extent(axis)
    zero, one, never = (terms.constant(n, INT32) for n in (0, 1, -gpu_choice.MAX_LOOP_TRIPS))
    index = next((each.term for each in store.target.lookups), terms.constant(0, INT64))
    own = apply("select", store.condition, index, terms.constant(-1, INT64))
    if sizes.is_less(store.target.buffer.size, 1 << 31):
        own = terms.cast(own, INT32)
    theirs = TermRewriter({axis: other.expr})(own)
    is_same, is_less = (apply(name, theirs, own, dtype=BOOL) for name in ("eq", "lt"))
    is_earlier = terms.inside([axis.expr - other.expr - 1])
    precedes = apply("or", is_less, apply("and", is_same, is_earlier))
    rank = Reduce(INT32, (apply("select", precedes, one, zero),), kind="sum")
    member = apply("select", is_same, apply("select", is_earlier, never, one), zero)
    length = apply("max", Reduce(INT32, (member,), kind="sum"), zero)
    high = apply("mul", length, terms.constant(1 << _NUMBER_BITS, INT32))
    number = terms.Position(INT32, indices=(axis.expr,))
    entry = apply("add", apply("select", store.condition, high, zero), number)
    _, entries = scratch("groups", entry, (*rows, axis))
    place = terms.Lookup("?rank", sizes.maximum(updates, 1), term=terms.cast(rank, INT64))
    ranked = terms.load(entries.buffer, indices.position(rows) * updates + place.expr)
    return Kernel((*rows, axis), (other,), (Store(ranked, entry),)), entries


def _grouped(kernel: Kernel, target: Target) -> list[Launch]:
    """Groups the updates by index. A thread then combines one element's updates, in order."""
    kernel, axis = nests.merge(kernel, kernel.reduction_axes)
    [store], updates, (grouping, entries) = kernel.stores, extent(axis), _grouping(kernel)
    kind = store.kind
    assert kind is not None
    number = apply("and", entries, terms.constant((1 << _NUMBER_BITS) - 1, INT32))
    group_length = apply("shr", entries, terms.constant(_NUMBER_BITS, INT32))

    def visit(emitter: KernelEmitter, point: Point) -> None:
        length = emitter.indices.name(emitter.evaluate(group_length, point), updates + 1)
        row = Point({each: point.bindings[each] for each in kernel.parallel_axes})

        def member(n: Size) -> Point:
            place = threads.clamped(emitter, point.bindings[axis] + n, updates)
            found = emitter.evaluate(number, row.at({axis: place}))
            return row.at({axis: emitter.indices.name(found, updates)})

        def combine_batch(batch: Size, state: State) -> State:
            [total], numbers = state, [batch * _BATCH + n for n in range(_BATCH)]
            members = list(map(member, numbers))
            threads.issue_loads(emitter, [store.value], members)
            for n, each in zip(numbers, members, strict=True):
                combined = combine(emitter, kind, total, emitter.evaluate(store.value, each))
                total = lanes.select(
                    emitter.indices.nonnegative(length - 1 - n, 1), combined, total
                )
            return [total]

        def combine_group() -> None:
            first, batches = member(0), sizes.ceildiv(length, _BATCH)
            start = [emitter.evaluate(store.target, first)]
            [total] = emitter.loops.for_loop(0, batches, start, combine_batch)
            emitter.write(store.target, total, first)

        emitter.loops.when_positive(length, combine_group)

    combining = _launch(kernel, _coalesced_nest(kernel), visit, target)
    return [
        *reduction_launches(grouping, target, may_split=False, along_rows=True),
        attrs.evolve(combining, reads=[*combining.reads, entries.buffer]),
    ]


def _privatised(kernel: Kernel, target: Target) -> Launch | None:
    """Each workgroup combines its updates of a small target in shared memory first."""
    [store], size = kernel.stores, threads.max_workgroup_size(target)
    buffer, kind = store.target.buffer, store.kind
    assert kind is not None
    is_count = kind == "sum" and isinstance(store.value, Constant) and store.value.literal.bits == 1
    dtype = INT32 if is_count and buffer.dtype not in dtypes.FLOATS else buffer.dtype
    length, points = buffer.size, kernel.points
    room = threads.max_shared_bytes(target) // dtype.itemsize
    if not isinstance(length, int) or not 0 < length <= room:
        return None
    if sizes.is_less(points, _CONTENDED_UPDATES):
        return None
    tile, most = size * _BATCH, _WORKGROUPS_PER_SM * model_of(target).multiprocessors
    workgroups = sizes.minimum(
        sizes.ceildiv(points, max(_UPDATES_PER_ELEMENT * length, tile)), most
    )

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        loops, memory = emitter.loops, gpu_memory(emitter.memory)
        thread = threads.thread_id(emitter, size)
        copy = SharedArray.allocate(emitter, dtype, length)
        # Adding -0.0 leaves every float as it is, so an element that still holds it is skipped.
        neutral = emitter.evaluate(unfolding.neutral(kind, dtype), Point())

        def for_own_elements(visit: Callable[[Size], None]) -> None:
            turns = sizes.ceildiv(length - thread, size)
            loops.for_each(0, turns, lambda turn: visit(turn * size + thread))

        def update(turn: Size) -> None:
            first = (turn * workgroups + workgroup) * tile + thread
            for is_valid, point in _batch(emitter, kernel, store, range(0, tile, size), first):
                x = emitter.evaluate(store.value, point).convert(dtype)
                place = copy.buffer, emitter.address(store.target, point)
                loops.when(
                    is_valid.value, functools.partial(memory.combine_atomically, *place, kind, x)
                )

        def flush(element: Size) -> None:
            x = copy.load(element)
            total = x.convert(buffer.dtype)
            combining = functools.partial(memory.combine_atomically, buffer, element, kind, total)
            loops.when(x.bits.differs(neutral.bits).value, combining)

        for_own_elements(lambda element: copy.store(element, neutral))
        threads.barrier(emitter)
        loops.for_each(0, sizes.ceildiv(points, tile * workgroups), update)
        threads.barrier(emitter)
        for_own_elements(flush)

    return Launch.of(kernel, workgroups, emit, size)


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
    has_won = apply("eq", winner, update_number, dtype=store.condition.dtype)
    rounds = [
        Store(vote, terms.constant(0, INT32), "assign", store.condition),
        Store(vote, update_number, "max", store.condition),
        Store(store.target, store.value, "assign", apply("and", store.condition, has_won)),
    ]
    return [_in_parallel(kernel, each, target) for each in rounds]


def _coalesced_nest(kernel: Kernel) -> tuple[Symbol, ...]:
    if gpu_choice.coalesces_along_rows(kernel):
        return kernel.parallel_axes + kernel.reduction_axes
    return kernel.reduction_axes + kernel.parallel_axes


def _batch(
    emitter: KernelEmitter, kernel: Kernel, store: Store, offsets: Sequence[int], first: Size
) -> list[tuple[VectorValue, Point]]:
    """Loads the updates at `offsets` from `first`. Each comes with whether it is to be made."""
    assert store.condition is not None
    nest, points = _coalesced_nest(kernel), kernel.points
    batch = [Point().within(nest, threads.clamped(emitter, first + n, points)) for n in offsets]
    sources = [store.value, store.condition, *(each.term for each in store.target.lookups)]
    threads.issue_loads(emitter, sources, batch)
    exist = (emitter.indices.nonnegative(points - 1 - first - n, 1) for n in offsets)
    return [
        (x & emitter.evaluate(store.condition, at), at) for x, at in zip(exist, batch, strict=True)
    ]


def _in_parallel(kernel: Kernel, store: Store, target: Target) -> Launch:
    size, kind = threads.max_workgroup_size(target), store.kind
    assert kind is not None
    tile = size * (1 if sizes.is_less(kernel.points, _BATCH * ENOUGH_THREADS) else _BATCH // 2)

    def write(emitter: KernelEmitter, point: Point) -> None:
        value, address = emitter.evaluate(store.value, point), emitter.address(store.target, point)
        if kind == "assign":
            emitter.write(store.target, value, point)
        else:
            gpu_memory(emitter.memory).combine_atomically(store.target.buffer, address, kind, value)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        first = workgroup * tile + threads.thread_id(emitter, size)
        for is_valid, point in _batch(emitter, kernel, store, range(0, tile, size), first):
            emitter.loops.when(is_valid.value, functools.partial(write, emitter, point))

    return Launch.of(
        attrs.evolve(kernel, stores=(store,)), sizes.ceildiv(kernel.points, tile), emit, size
    )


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
