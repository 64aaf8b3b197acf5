"""The map schedules: every point by itself, if need be with some loads turned in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.threads import Shared, clamped
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import choice, nests, terms
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import Load
from fusion_mlir.targets import Target

# Below this many points, a map gains nothing from giving a thread several.
_SMALL = 1 << 16
# What a thread should be loading at any time, to keep the memory busy.
_BYTES_IN_FLIGHT = 32
_LONG_BODY = 150
_TILE = 32
# Rows of an odd length keep the threads that write a column in different banks.
_STRIDE = _TILE + 1


def map_launch(kernel: Kernel, target: Target) -> Launch:
    kernel = nests.canonicalize_loops(kernel)
    across = choice.transposed_variable(kernel, target)
    if across is not None and estimate(extent(across)) >= _TILE // 4:
        return _transposing_map(kernel, across, target)
    kernel, variable = (
        nests.merge(kernel, kernel.parallel_axes)
        if kernel.parallel_axes
        else (kernel, Symbol("#", 1))
    )
    length, values = extent(variable), [store.value for store in kernel.stores]
    width = repeats = 1
    if not sizes.is_less(length, _SMALL):
        roots = [root for store in kernel.stores for root in store.roots]
        width = threads.access_width(roots, variable, target)
        itemsize = max(store.value.dtype.itemsize for store in kernel.stores)
        if terms.cost(kernel.terms) <= _LONG_BODY:
            repeats = max(1, min(8, _BYTES_IN_FLIGHT // (width * max(itemsize, 2))))
    size, items = threads.most_threads(target), length // width

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        thread = threads.thread_number(emitter, size)

        def whole_vectors() -> None:
            places = [(workgroup * repeats + n) * size + thread for n in range(repeats)]
            points = [
                Point().along(variable, clamped(emitter, place, items) * width, width)
                for place in places
            ]
            threads.load_ahead(emitter, values, points)
            for place, point in zip(places, points, strict=True):
                threads.store_if(emitter, [items - place], kernel.stores, point)

        def remainder() -> None:
            point = Point({variable: items * width + thread})
            threads.store_if(emitter, [1], kernel.stores, point)

        emitter.loops.when_positive(items, whole_vectors)
        emitter.loops.when_positive(length % width - thread - workgroup * size, remainder)

    return Launch.of(kernel, sizes.ceildiv(length, size * repeats * width), emit, size)


class _Vector(NamedTuple):
    """A thread's elements of a tile. They are spare ones unless all margins are positive."""

    point: Point
    slot: Size
    margins: Sequence[Size]


def _transposing_map(kernel: Kernel, across: Symbol, target: Target) -> Launch:
    inner, size = kernel.parallel_axes[-1], threads.most_threads(target) // 2
    loads = _fitting(choice.transposed_loads(kernel, across), target)
    others = [access for access in kernel.accesses if access not in loads]
    read_width = threads.exact_width(loads, across, target)
    write_width = threads.exact_width(others, inner, target)
    steps = {v: Symbol(f"{v.name}t", sizes.ceildiv(extent(v), _TILE)) for v in (across, inner)}
    nest = [
        *(variable for variable in kernel.parallel_axes if variable not in steps),
        *steps.values(),
    ]

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        thread, tile = threads.thread_number(emitter, size), Point().within(nest, workgroup)

        def vector(start: Size, slow: Symbol, fast: Symbol, width: int) -> _Vector:
            within = {slow: start // _TILE, fast: start % _TILE}
            at = {v: tile.resolve(steps[v].expr) * _TILE + n for v, n in within.items()}
            first = clamped(emitter, at[fast] // width, extent(fast) // width) * width
            point = tile.at({slow: clamped(emitter, at[slow], extent(slow))}).along(
                fast, first, width
            )
            slot = within[across] * _STRIDE + within[inner]
            return _Vector(point, slot, [extent(v) - place for v, place in at.items()])

        def vectors(slow: Symbol, fast: Symbol, width: int) -> list[_Vector]:
            firsts = range(0, _TILE * _TILE, size * width)
            return [vector(first + thread * width, slow, fast, width) for first in firsts]

        read, written = vectors(inner, across, read_width), vectors(across, inner, write_width)
        tiles = {load: Shared.of(emitter, load.dtype, _TILE * _STRIDE) for load in loads}
        threads.load_ahead(emitter, loads, [each.point for each in read])
        for (load, shared), each in itertools.product(tiles.items(), read):
            for lane, x in enumerate(threads.apart(emitter.vector(load, each.point))):
                shared.put(each.slot + lane * _STRIDE, x)
        threads.barrier(emitter)
        for (load, shared), each in itertools.product(tiles.items(), written):
            each.point.known[load] = shared.get(each.slot, write_width)
        values = [store.value for store in kernel.stores]
        threads.load_ahead(emitter, values, [each.point for each in written])
        for each in written:
            threads.store_if(emitter, each.margins, kernel.stores, each.point)

    return Launch.of(kernel, count(nest), emit, size)


def _fitting(loads: Sequence[Load], target: Target) -> Sequence[Load]:
    """As many of `loads` as there is room to turn."""
    itemsize = max(threads.carrier(load.dtype).itemsize for load in loads)
    return loads[: threads.shared_bytes(target) // (_TILE * _STRIDE * itemsize)]
