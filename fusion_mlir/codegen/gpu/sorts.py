"""The sort schedule: a bitonic network in shared memory. Ties go by index, so it is stable."""

from __future__ import annotations

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.threads import SharedArray, clamped, next_power_of_two
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT32
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import gpu_choice, nests, terms
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.keys import sort_key
from fusion_mlir.kernels.terms import Sorted
from fusion_mlir.targets import Target


def sort_launch(kernel: Kernel, target: Target) -> Launch:
    kernel, variable = nests.merge(kernel, kernel.reduction_axes)
    results = [term for term in kernel.terms if isinstance(term, Sorted)]
    [value], length, rows = results[0].operands, extent(variable), count(kernel.parallel_axes)
    key = sort_key(value, descending=results[0].descending)
    key = terms.cast(key, dtypes.UINT32) if key.dtype.itemsize < 4 else key
    size, padded = (
        threads.max_workgroup_size(target),
        next_power_of_two(length, gpu_choice.MAX_SORT_LENGTH),
    )
    # A workgroup holds whole rows, and at least one pair for each thread.
    slot_count = max(padded, 2 * size)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        loops, thread = emitter.loops, threads.thread_id(emitter, size)
        keys, origins = (
            SharedArray.allocate(emitter, key.dtype, slot_count),
            SharedArray.allocate(emitter, INT32, slot_count),
        )

        def locate(iteration: Size) -> tuple[Size, Size, Point]:
            slot = iteration * size + thread
            row = (workgroup * slot_count + slot) // padded
            point = Point().within(kernel.parallel_axes, clamped(emitter, row, rows))
            return slot, row, point.at({variable: clamped(emitter, slot % padded, length)})

        def load_keys(iteration: Size) -> None:
            slot, _, point = locate(iteration)
            in_bounds = emitter.indices.nonnegative(length - 1 - slot % padded, 1)
            # Padding ties with the largest key, and then sorts last by its index.
            largest = int(dtypes.highest(key.dtype))
            keys.store(slot, lanes.select(in_bounds, emitter.evaluate(key, point), largest))
            origins.store(slot, emitter.indices.integers(slot % padded, 1, INT32))

        def store_results(iteration: Size) -> None:
            slot, row, point = locate(iteration)
            origin = origins.load(slot)
            source = clamped(emitter, emitter.indices.name(origin, None), length)
            found = emitter.evaluate(value, point.at({variable: source}))
            for term in results:
                point.known[term] = origin.convert(term.dtype) if term.gives_indices else found
            threads.store_if(emitter, [rows - row, length - slot % padded], kernel.stores, point)

        loops.for_each(0, slot_count // size, load_keys)
        _sort_runs(keys, origins, padded, thread, size, slot_count // (2 * size))
        threads.barrier(emitter)
        loops.for_each(0, slot_count // size, store_results)

    return Launch.of(kernel, sizes.ceildiv(rows, slot_count // padded), emit, size)


def _sort_runs(
    keys: SharedArray,
    origins: SharedArray,
    run: int,
    thread: Size,
    size: int,
    pairs_per_thread: int,
) -> None:
    """Sorts each run of `run` slots, with `size` threads that compare and swap pairs."""
    emitter = keys.emitter

    def step(level: Size, number: Size) -> None:
        power = emitter.indices.integers(level - number, 1, INT32)
        distance = power.like(1) << power
        # A merge starts by pairing mirrored slots, so that all runs can ascend.
        is_first = emitter.indices.nonnegative(-number, 1)
        flip = lanes.select(is_first, distance + distance - 1, distance)
        threads.barrier(emitter)
        for iteration in range(pairs_per_thread):
            pair = emitter.indices.integers(iteration * size + thread, 1, INT32)
            low = pair + (pair & -distance)
            slots = [emitter.indices.name(slot, None) for slot in (low, low ^ flip)]
            (a, b), (i, j) = ([array.load(slot) for slot in slots] for array in (keys, origins))
            swap = (a > b) | (a.equals(b) & (i > j))
            for array, first, second in ((keys, a, b), (origins, i, j)):
                array.store(slots[0], lanes.select(swap, second, first))
                array.store(slots[1], lanes.select(swap, first, second))

    def merge(level: Size) -> None:
        emitter.loops.for_each(0, level + 1, lambda number: step(level, number))

    emitter.loops.for_each(0, run.bit_length() - 1, merge)
