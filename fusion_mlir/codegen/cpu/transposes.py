"""The transpose schedule: a map whose strided loads are first transposed into stack tiles."""

from __future__ import annotations

import attrs

from fusion_mlir.codegen import vectors
from fusion_mlir.codegen.cpu.interleaving import store_all
from fusion_mlir.codegen.cpu.prefetches import Prefetcher
from fusion_mlir.codegen.cpu.tiling import Tiling, clipped
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import choice, cpu_model, terms
from fusion_mlir.kernels.indices import estimate, extent
from fusion_mlir.kernels.kernel import Kernel, stride_of
from fusion_mlir.kernels.terms import Load, Term
from fusion_mlir.targets import Target

_TILE_BYTES = 256  # Along each side.


def _tile_extent(variable: Symbol, limit: int, multiple: int) -> int:
    length = extent(variable)
    return min(limit, -(-length // multiple) * multiple) if isinstance(length, int) else limit


def _is_distant(load: Load) -> bool:
    """Prefetching from the shared cache costs more than it gains."""
    return estimate(load.buffer.size) * load.dtype.itemsize > 16 * cpu_model.CACHED_BYTES


def transposing_map(kernel: Kernel, across: Symbol, target: Target) -> Launch:
    inner = kernel.parallel_axes[-1]
    loads = choice.transposed_loads(kernel, across)
    width = min(cpu_model.native_width(kernel, inner, target), 16)
    itemsize = max(4, *(load.dtype.itemsize for load in loads))
    side = max(16, _TILE_BYTES // itemsize // len(loads).bit_length() // 16 * 16)
    height, length = _tile_extent(across, side, width), _tile_extent(inner, side, width)
    down = Symbol("#down", sizes.ceildiv(extent(across), height))
    along = Symbol("#along", sizes.ceildiv(extent(inner), length))
    others = [variable for variable in kernel.parallel_axes[:-1] if variable != across]
    tiling = Tiling([*others, down, along], weight=height * length)

    # A tile has too many short rows for the hardware's prefetchers.
    in_order = [x for x in kernel.accesses if stride_of(x, inner) == 1 and not x.lookups]
    next_tile = Prefetcher([*filter(_is_distant, in_order)], inner, length)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        tiles = [emitter.memory.allocate("tile", load.dtype, height * length) for load in loads]

        def visit_tile(point: Point) -> None:
            top, left = point.resolve(down.expr) * height, point.resolve(along.expr) * length
            rows = clipped(height, top, extent(across))
            columns = clipped(length, left, extent(inner))
            address = (across.expr - top) * length + inner.expr - left
            staged: dict[Term, Term] = {}
            for load, tile in zip(loads, tiles, strict=True):
                staged[load] = destination = terms.load(tile, address)
                transposer = _TileTransposer(
                    emitter, point, load, destination, across, inner, width, length
                )
                transposer.transpose_tile(top, rows, left, columns)
            tiled = kernel.rewritten(replaced=staged)

            def visit(row: Size, first: Size, count: Size | None) -> None:
                at = point.at({across: top + row}).along(inner, left + first, width, count)
                next_tile.emit(emitter, at)
                store_all(emitter, tiled.stores, inner, at)

            def visit_row(row: Size) -> None:
                emitter.loops.for_each(0, columns // width, lambda n: visit(row, n * width, None))
                if extent(inner) % width != 0:
                    rest = columns % width
                    emitter.loops.when_positive(rest, lambda: visit(row, columns - rest, rest))

            emitter.loops.for_each(0, rows, visit_row)

        tiling.visit(emitter, workgroup, visit_tile)

    return Launch.of(kernel, tiling.workgroup_count, emit)


@attrs.frozen
class _TileTransposer:
    """Copies `load` to `destination` in `width` x `width` squares, transposed in registers."""

    emitter: KernelEmitter
    point: Point
    load: Load
    destination: Load
    across: Symbol
    inner: Symbol
    width: int
    length: int  # Of a tile, along `inner`.

    def transpose_tile(self, top: Size, rows: Size, left: Size, columns: Size) -> None:
        width, loops = self.width, self.emitter.loops

        def transpose_strip(strip: Size) -> None:
            first = left + strip * width
            loops.for_each(
                0,
                sizes.ceildiv(rows, width),
                lambda n: self._transpose_square(top + n * width, first),
            )

        loops.for_each(0, sizes.ceildiv(columns, width), transpose_strip)

    def _transpose_square(self, top: Size, left: Size) -> None:
        emitter, width = self.emitter, self.width
        ragged = any(extent(variable) % width != 0 for variable in (self.across, self.inner))
        load = attrs.evolve(self.load, maybe_out_of_bounds=self.load.maybe_out_of_bounds or ragged)
        columns = [self.point.at({self.inner: left + n}) for n in range(width)]
        read = [emitter.vector(load, column.along(self.across, top, width)) for column in columns]
        next_tile = Prefetcher([*filter(_is_distant, [self.load])], self.inner, self.length)
        for column in columns:
            next_tile.emit(emitter, column.along(self.across, top, width))
        for number, row in enumerate(vectors.transposed(read)):
            at = self.point.at({self.across: top + number}).along(self.inner, left, width)
            emitter.write(self.destination, row, at)
