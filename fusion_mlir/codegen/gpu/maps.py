"""The map schedules: every point by itself, if need be with some loads turned in shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.codegen.body import Body, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.threads import Shared, clamped
from fusion_mlir.codegen.launches import Launch
from fusion_mlir.graph import sizes
from fusion_mlir.graph.sizes import Size, Symbol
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


def map_launch(kernel: Kernel, target: Target) -> Launch:
    kernel = nests.tidy(kernel)
    across = choice.transposed_variable(kernel, target)
    if across is not None and estimate(extent(across)) >= _TILE // 4:
        return _transposing_map(kernel, across, target)
    kernel, variable = nests.merge(kernel, kernel.kept) if kernel.kept else (kernel, Symbol("#", 1))
    length, values = extent(variable), [store.value for store in kernel.stores]
    width = repeats = 1
    if not sizes.is_less(length, _SMALL):
        roots = [root for store in kernel.stores for root in store.roots]
        width = threads.access_width(roots, variable, target)
        itemsize = max(store.value.dtype.itemsize for store in kernel.stores)
        if terms.cost(kernel.terms) <= _LONG_BODY:
            repeats = max(1, min(8, _BYTES_IN_FLIGHT // (width * max(itemsize, 2))))
    size, items = threads.most_threads(target), length // width

    def emit(body: Body, group: Size) -> None:
        thread = threads.thread_number(body, size)

        def whole_vectors() -> None:
            places = [(group * repeats + n) * size + thread for n in range(repeats)]
            points = [
                Point().along(variable, clamped(body, place, items) * width, width)
                for place in places
            ]
            threads.load_ahead(body, values, points)
            for place, point in zip(places, points, strict=True):
                threads.store_if(body, [items - place], kernel.stores, point)

        def remainder() -> None:
            point = Point({variable: items * width + thread})
            threads.store_if(body, [1], kernel.stores, point)

        body.loops.when_positive(items, whole_vectors)
        body.loops.when_positive(length % width - thread - group * size, remainder)

    return Launch.of(kernel, sizes.ceildiv(length, size * repeats * width), emit, size)


def _transposing_map(kernel: Kernel, across: Symbol, target: Target) -> Launch:
    inner, size = kernel.kept[-1], threads.most_threads(target) // 2
    loads = _fitting(choice.transposed_loads(kernel, across), target)
    down = Symbol("#down", sizes.ceildiv(extent(across), _TILE))
    along = Symbol("#along", sizes.ceildiv(extent(inner), _TILE))
    nest = [*(variable for variable in kernel.kept[:-1] if variable != across), down, along]

    def emit(body: Body, group: Size) -> None:
        thread, tile = threads.thread_number(body, size), Point().within(nest, group)
        top, left = (tile.resolve(side.expr) * _TILE for side in (down, along))
        fast = thread % _TILE
        slow = [thread // _TILE + first for first in range(0, _TILE, size // _TILE)]

        def at(row: Size, column: Size) -> Point:
            places = {across: top + row, inner: left + column}
            return tile.at({v: clamped(body, place, extent(v)) for v, place in places.items()})

        points = [at(row, fast) for row in slow]
        # Rows of an odd length keep the threads that read a column in different banks.
        tiles = [Shared.of(body, load.dtype, _TILE * (_TILE + 1)) for load in loads]
        for load, shared in zip(loads, tiles, strict=True):
            read = [body.evaluate(load, at(fast, column)) for column in slow]
            for column, value in zip(slow, read, strict=True):
                shared.put(column * (_TILE + 1) + fast, value)
        threads.barrier(body)
        for row, point in zip(slow, points, strict=True):
            for load, shared in zip(loads, tiles, strict=True):
                point.known[load] = shared.get(fast * (_TILE + 1) + row)
        threads.load_ahead(body, [store.value for store in kernel.stores], points)
        for row, point in zip(slow, points, strict=True):
            margins = extent(across) - top - row, extent(inner) - left - fast
            threads.store_if(body, margins, kernel.stores, point)

    return Launch.of(kernel, count(nest), emit, size)


def _fitting(loads: Sequence[Load], target: Target) -> Sequence[Load]:
    """As many of `loads` as there is room to turn."""
    itemsize = max(threads.carrier(load.dtype).itemsize for load in loads)
    return loads[: threads.shared_bytes(target) // (_TILE * (_TILE + 1) * itemsize)]
