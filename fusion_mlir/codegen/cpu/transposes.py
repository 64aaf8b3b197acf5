"""The map schedule for loads that run across the stores: they are turned in tiles on the stack."""

from __future__ import annotations

import attrs

from fusion_mlir.codegen import vectors
from fusion_mlir.codegen.cpu.tiling import Tiling
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import choice, terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import Load, Term
from fusion_mlir.targets import Target

_TILE_BYTES = 256  # Along each side.


def _side(variable: Symbol, most: int, multiple: int) -> int:
    length = extent(variable)
    return min(most, -(-length // multiple) * multiple) if isinstance(length, int) else most


def transposing_map(kernel: Kernel, across: Symbol, target: Target) -> Launch:
    inner = kernel.parallel_axes[-1]
    loads = choice.transposed_loads(kernel, across)
    width = min(choice.native_width(kernel, inner, target), 16)
    side = max(
        16,
        _TILE_BYTES
        // max(4, *(load.dtype.itemsize for load in loads))
        // len(loads).bit_length()
        // 16
        * 16,
    )
    height, length = _side(across, side, width), _side(inner, side, width)
    down = Symbol("#down", sizes.ceildiv(extent(across), height))
    along = Symbol("#along", sizes.ceildiv(extent(inner), length))
    others = [variable for variable in kernel.parallel_axes[:-1] if variable != across]
    division = Tiling([*others, down, along], weight=height * length)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        tiles = [emitter.memory.allocate("tile", load.dtype, height * length) for load in loads]

        def visit_tile(point: Point) -> None:
            top, left = point.resolve(down.expr) * height, point.resolve(along.expr) * length
            rows, columns = (
                _clipped(extent(across), top, height),
                _clipped(extent(inner), left, length),
            )
            address = (across.expr - top) * length + inner.expr - left
            staged: dict[Term, Term] = {}
            for load, tile in zip(loads, tiles, strict=True):
                staged[load] = place = terms.load(tile, address)
                square = _Square(emitter, point, load, place, across, inner, width)
                square.turn_all(top, rows, left, columns)
            turned = kernel.rewritten(replaced=staged)

            def visit(row: Size, first: Size, count: Size | None) -> None:
                at = point.at({across: top + row}).along(inner, left + first, width, count)
                for store in turned.stores:
                    emitter.store(store, at)

            def visit_row(row: Size) -> None:
                emitter.loops.for_each(0, columns // width, lambda n: visit(row, n * width, None))
                if extent(inner) % width != 0:
                    rest = columns % width
                    emitter.loops.when_positive(rest, lambda: visit(row, columns - rest, rest))

            emitter.loops.for_each(0, rows, visit_row)

        division.visit(emitter, workgroup, visit_tile)

    return Launch.of(kernel, division.workgroup_count, emit)


def _clipped(length: Size, start: Size, side: int) -> Size:
    return side if length % side == 0 else sizes.minimum(side, length - start)


@attrs.frozen
class _Square:
    """Copies `load` to `place` in squares of `width` vectors, each turned in registers."""

    emitter: KernelEmitter
    point: Point
    load: Load
    place: Load
    across: Symbol
    inner: Symbol
    width: int

    def turn_all(self, top: Size, rows: Size, left: Size, columns: Size) -> None:
        width, loops = self.width, self.emitter.loops

        def turn_strip(strip: Size) -> None:
            first = left + strip * width
            loops.for_each(
                0, sizes.ceildiv(rows, width), lambda n: self._turn(top + n * width, first)
            )

        loops.for_each(0, sizes.ceildiv(columns, width), turn_strip)

    def _turn(self, top: Size, left: Size) -> None:
        emitter, width = self.emitter, self.width
        ragged = any(extent(variable) % width != 0 for variable in (self.across, self.inner))
        load = attrs.evolve(self.load, maybe_out_of_bounds=self.load.maybe_out_of_bounds or ragged)
        columns = [self.point.at({self.inner: left + n}) for n in range(width)]
        read = [emitter.vector(load, column.along(self.across, top, width)) for column in columns]
        for number, row in enumerate(vectors.transposed(read)):
            at = self.point.at({self.across: top + number}).along(self.inner, left, width)
            emitter.write(self.place, row, at)
