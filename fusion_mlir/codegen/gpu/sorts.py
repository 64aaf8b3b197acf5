"""The sort schedule: a bitonic network in shared memory, made stable by sorting places as well."""

from __future__ import annotations

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.threads import Shared, clamped, power_of_two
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
    size, padded = threads.most_threads(target), power_of_two(length, gpu_choice.LONGEST_SORT)
    # A workgroup holds whole rows, and at least one pair for each thread.
    held = max(padded, 2 * size)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        loops, thread = emitter.loops, threads.thread_number(emitter, size)
        keys, origins = Shared.of(emitter, key.dtype, held), Shared.of(emitter, INT32, held)

        def locate(turn: Size) -> tuple[Size, Size, Point]:
            slot = turn * size + thread
            row = (workgroup * held + slot) // padded
            point = Point().within(kernel.parallel_axes, clamped(emitter, row, rows))
            return slot, row, point.at({variable: clamped(emitter, slot % padded, length)})

        def fill(turn: Size) -> None:
            slot, _, point = locate(turn)
            real = emitter.indices.nonnegative(length - 1 - slot % padded, 1)
            # Padding ties with the largest key, and then loses by its place.
            largest = int(dtypes.highest(key.dtype))
            keys.put(slot, lanes.select(real, emitter.evaluate(key, point), largest))
            origins.put(slot, emitter.indices.integers(slot % padded, 1, INT32))

        def drain(turn: Size) -> None:
            slot, row, point = locate(turn)
            origin = origins.get(slot)
            source = clamped(emitter, emitter.indices.name(origin, None), length)
            found = emitter.evaluate(value, point.at({variable: source}))
            for term in results:
                point.known[term] = origin.convert(term.dtype) if term.gives_indices else found
            threads.store_if(emitter, [rows - row, length - slot % padded], kernel.stores, point)

        loops.for_each(0, held // size, fill)
        _sort_runs(keys, origins, padded, thread, size, held // (2 * size))
        threads.barrier(emitter)
        loops.for_each(0, held // size, drain)

    return Launch.of(kernel, sizes.ceildiv(rows, held // padded), emit, size)


def _sort_runs(
    keys: Shared, origins: Shared, run: int, thread: Size, size: int, turns: int
) -> None:
    """Sorts each `run` slots. In every step, each of `size` threads orders `turns` pairs."""
    emitter = keys.emitter

    def step(level: Size, number: Size) -> None:
        power = emitter.indices.integers(level - number, 1, INT32)
        distance = power.like(1) << power
        # A merge starts by pairing mirrored slots, so that all runs can ascend.
        is_first = emitter.indices.nonnegative(-number, 1)
        flip = lanes.select(is_first, distance + distance - 1, distance)
        threads.barrier(emitter)
        for turn in range(turns):
            pair = emitter.indices.integers(turn * size + thread, 1, INT32)
            low = pair + (pair & -distance)
            slots = [emitter.indices.name(slot, None) for slot in (low, low ^ flip)]
            (a, b), (i, j) = ([array.get(slot) for slot in slots] for array in (keys, origins))
            swap = (a > b) | (a.equals(b) & (i > j))
            for array, first, second in ((keys, a, b), (origins, i, j)):
                array.put(slots[0], lanes.select(swap, second, first))
                array.put(slots[1], lanes.select(swap, first, second))

    def merge(level: Size) -> None:
        emitter.loops.for_each(0, level + 1, lambda number: step(level, number))

    emitter.loops.for_each(0, run.bit_length() - 1, merge)
