"""The tiles of a contraction's result: which one a workgroup takes, and their epilogue."""

from __future__ import annotations

from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import count, extent

# Tiles are visited in bands of this many tile rows, so that those in flight share their operands.
_BAND_ROWS = 8


def tile_count(contraction: Contraction, height: int, width: int) -> Size:
    down = sizes.ceildiv(extent(contraction.row), height)
    return count(contraction.batch) * down * sizes.ceildiv(extent(contraction.column), width)


def locate_tile(
    contraction: Contraction, height: int, width: int, workgroup: Size
) -> tuple[Point, Size, Size]:
    """A workgroup's point in the batch, and its tile's first row and column."""
    down = sizes.ceildiv(extent(contraction.row), height)
    band = _BAND_ROWS if sizes.exact_quotient(down, _BAND_ROWS) is not None else 1
    across = Symbol("#across", sizes.ceildiv(extent(contraction.column), width))
    bands, within = Symbol("#band", down // band), Symbol("#within", band)
    point = Point().within([*contraction.batch, bands, across, within], workgroup)
    top = point.resolve(bands.expr * band + within.expr) * height
    return point, top, point.resolve(across.expr) * width


def emit_epilogue(
    emitter: KernelEmitter,
    contraction: Contraction,
    point: Point,
    row: Size,
    column: Size,
    sums: VectorValue,
    *,
    down: bool = False,
) -> None:
    """Runs the epilogue on a vector of a row, or `down` a column, where it is in bounds."""
    first_element = {contraction.row: row, contraction.column: column}
    remaining = {variable: extent(variable) - first for variable, first in first_element.items()}
    minor = contraction.row if down else contraction.column
    is_full = sizes.exact_quotient(extent(minor), sums.width) is not None

    def finish() -> None:
        at = point.at(first_element).along(
            minor, first_element[minor], sums.width, None if is_full else remaining[minor]
        )
        at.known[contraction.reduction] = sums
        threads.store_if(emitter, [1], contraction.kernel.stores, at)

    emitter.loops.when_positive(sizes.minimum(*remaining.values()), finish)
