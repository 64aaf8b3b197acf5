"""The map schedules: element-wise kernels, and those that transpose loads in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.threads import SharedArray, clamped
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import choice, nests, stacks, terms
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import Load
from fusion_mlir.targets import Target

# Below this many points, a map gains nothing from giving a thread several.
_MIN_UNROLLED_POINTS = 1 << 16
# The bytes that each thread should have in flight to saturate memory bandwidth.
_BYTES_IN_FLIGHT = 32
_MAX_UNROLLED_COST = 150
# A thread of a stencil takes up to this many rows, if that saves a quarter of its loads.
_STENCIL_ROWS = 8
_MAX_STENCIL_COST = 200
_TILE = 32
# An odd row stride avoids bank conflicts when threads write a column.
_TILE_STRIDE = _TILE + 1


def map_launch(kernel: Kernel, target: Target, *, may_transpose: bool = True) -> Launch:
    kernel = stacks.map_loops(kernel)
    across = choice.transposed_axis(kernel, target) if may_transpose else None
    if across is not None and estimate(extent(across)) >= _TILE // 4:
        return _transposing_map(kernel, across, target)
    if (down := _stencil_axis(kernel)) is not None:
        return _stencil_map(kernel, down, target)
    kernel, variable = (
        nests.merge(kernel, kernel.parallel_axes)
        if kernel.parallel_axes
        else (kernel, Symbol("#", 1))
    )
    length, values = extent(variable), kernel.values
    width = unroll = 1
    if not sizes.is_less(length, _MIN_UNROLLED_POINTS):
        width = threads.access_width(kernel.roots, variable, target)
        itemsize = max(store.value.dtype.itemsize for store in kernel.stores)
        if terms.cost(kernel.terms) <= _MAX_UNROLLED_COST:
            unroll = max(1, min(8, _BYTES_IN_FLIGHT // (width * max(itemsize, 2))))
    size, vector_count = threads.max_workgroup_size(target), length // width

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        thread = threads.thread_id(emitter, size)

        def whole_vectors() -> None:
            positions = [(workgroup * unroll + n) * size + thread for n in range(unroll)]
            points = [
                Point().along(variable, clamped(emitter, position, vector_count) * width, width)
                for position in positions
            ]
            threads.issue_loads(emitter, values, points)
            for position, point in zip(positions, points, strict=True):
                threads.store_if(emitter, [vector_count - position], kernel.stores, point)

        def remainder() -> None:
            point = Point({variable: vector_count * width + thread})
            threads.store_if(emitter, [1], kernel.stores, point)

        emitter.loops.when_positive(vector_count, whole_vectors)
        emitter.loops.when_positive(length % width - thread - workgroup * size, remainder)

    return Launch.of(kernel, sizes.ceildiv(length, size * unroll * width), emit, size)


def _stencil_axis(kernel: Kernel) -> Symbol | None:
    """An outer axis along which neighbouring points load many of the same elements."""
    if sizes.is_less(kernel.points, _MIN_UNROLLED_POINTS * _STENCIL_ROWS):
        return None
    loads = terms.loads(kernel.values)
    if terms.cost(kernel.terms) > _MAX_STENCIL_COST or any(load.lookups for load in loads):
        return None
    for axis in reversed(kernel.parallel_axes[:-1]):
        moving = [load for load in loads if {axis, kernel.parallel_axes[-1]} <= load.variables]
        distinct = {
            (load.buffer, sizes.substitute(load.address, {axis: axis.expr + row}))
            for load in moving
            for row in range(_STENCIL_ROWS)
        }
        is_tall = sizes.is_less(_STENCIL_ROWS // 2, extent(axis))
        if is_tall and 4 * len(distinct) < 3 * len(moving) * _STENCIL_ROWS:
            return axis
    return None


def _stencil_map(kernel: Kernel, down: Symbol, target: Target) -> Launch:
    """Each thread takes consecutive rows of one column. The compiler merges their equal loads."""
    height, rows = extent(down), _STENCIL_ROWS
    if isinstance(height, int):
        rows = -(-height // -(-height // rows))
    rows = rows if sizes.is_nonnegative(height - rows) else _STENCIL_ROWS // 2
    strip = Symbol(f"{down.name}s", sizes.ceildiv(extent(down), rows))
    nest = [strip if axis == down else axis for axis in kernel.parallel_axes]
    size, strips = threads.max_workgroup_size(target), count(nest)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        position = workgroup * size + threads.thread_id(emitter, size)
        column = Point().within(nest, clamped(emitter, position, strips))
        first = column.resolve(strip.expr) * rows
        # The last strip moves up to fit, and then does not store the rows of the one before.
        top = clamped(emitter, first, extent(down) - rows + 1)
        points = [column.at({down: top + row}) for row in range(rows)]
        threads.issue_loads(emitter, kernel.values, points)
        for row, point in enumerate(points):
            remaining = strips - position, top + row + 1 - first
            threads.store_if(emitter, remaining, kernel.stores, point)

    return Launch.of(kernel, sizes.ceildiv(strips, size), emit, size)


class _TileVector(NamedTuple):
    """One thread's vector in a tile. It is in bounds if all of `remaining` are positive."""

    point: Point
    slot: Size
    remaining: Sequence[Size]


def _transposing_map(kernel: Kernel, across: Symbol, target: Target) -> Launch:
    inner, size = kernel.parallel_axes[-1], threads.max_workgroup_size(target) // 2
    loads = _loads_that_fit(choice.transposed_loads(kernel, across), target)
    others = [access for access in kernel.accesses if access not in loads]
    read_width = threads.exact_width(loads, across, target)
    write_width = threads.exact_width(others, inner, target)
    tile_axes = {v: Symbol(f"{v.name}t", sizes.ceildiv(extent(v), _TILE)) for v in (across, inner)}
    nest = [
        *(variable for variable in kernel.parallel_axes if variable not in tile_axes),
        *tile_axes.values(),
    ]

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        thread, tile = threads.thread_id(emitter, size), Point().within(nest, workgroup)

        def vector(start: Size, major: Symbol, minor: Symbol, width: int) -> _TileVector:
            within = {major: start // _TILE, minor: start % _TILE}
            at = {v: tile.resolve(tile_axes[v].expr) * _TILE + n for v, n in within.items()}
            first = clamped(emitter, at[minor] // width, extent(minor) // width) * width
            point = tile.at({major: clamped(emitter, at[major], extent(major))}).along(
                minor, first, width
            )
            slot = within[across] * _TILE_STRIDE + within[inner]
            return _TileVector(point, slot, [extent(v) - position for v, position in at.items()])

        def vectors(major: Symbol, minor: Symbol, width: int) -> list[_TileVector]:
            firsts = range(0, _TILE * _TILE, size * width)
            return [vector(first + thread * width, major, minor, width) for first in firsts]

        read, written = vectors(inner, across, read_width), vectors(across, inner, write_width)
        tiles = {
            load: SharedArray.allocate(emitter, load.dtype, _TILE * _TILE_STRIDE) for load in loads
        }
        threads.issue_loads(emitter, loads, [each.point for each in read])
        for (load, shared), each in itertools.product(tiles.items(), read):
            for lane, x in enumerate(threads.unpack_lanes(emitter.vector(load, each.point))):
                shared.store(each.slot + lane * _TILE_STRIDE, x)
        threads.barrier(emitter)
        for (load, shared), each in itertools.product(tiles.items(), written):
            each.point.known[load] = shared.load(each.slot, write_width)
        values = kernel.values
        threads.issue_loads(emitter, values, [each.point for each in written])
        for each in written:
            threads.store_if(emitter, each.remaining, kernel.stores, each.point)

    return Launch.of(kernel, count(nest), emit, size)


def _loads_that_fit(loads: Sequence[Load], target: Target) -> Sequence[Load]:
    """As many of `loads` as have room for a tile each in shared memory."""
    itemsize = max(threads.exchange_dtype(load.dtype).itemsize for load in loads)
    return loads[: threads.max_shared_bytes(target) // (_TILE * _TILE_STRIDE * itemsize)]
