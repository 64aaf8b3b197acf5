"""The contraction schedule: strips of rows against panels of columns, summed in registers."""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs

from fusion_mlir.codegen.cpu.blocks import Block
from fusion_mlir.codegen.cpu.maps import map_launch
from fusion_mlir.codegen.cpu.reductions import reduction_launches
from fusion_mlir.codegen.cpu.tiling import even_share
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import contractions, splitting
from fusion_mlir.kernels.contractions import Contraction, is_streamed
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.splitting import max_extent
from fusion_mlir.targets import Target

# The multiply-adds of one workgroup: about a tenth of a millisecond.
_WORKGROUP_WORK = 1 << 22
_STRIPS = 8
# The panels of one workgroup stay in the second-level cache while its strips go by.
_PANEL_BYTES = 192 << 10
_MAX_COLUMNS = 1024
_STREAMED_TOTALS = 4096
_MANY_ROWS = 256
# For a block of many strips: the panels that repay fetching its rows, and its greatest width.
_BLOCK_PANELS, _BLOCK_COLUMNS = 4, 256
_SMALL_RESULT = 1 << 15
_CHUNK_DEPTH = 256


def contraction_launches(contraction: Contraction, target: Target) -> list[Launch]:
    contraction = contractions.oriented(contraction, target)
    length = _chunk_length(contraction)
    maps, packed = contractions.pack(contraction, in_chunks=length is not None)
    launches = [map_launch(each, target) for each in maps]
    if length is None:
        return [*launches, _launch(packed, target)]
    partial, final = splitting.split_reduction(packed.kernel, length)
    chunked = attrs.evolve(packed, kernel=partial, batch=(partial.parallel_axes[0], *packed.batch))
    return [*launches, _launch(chunked, target), *reduction_launches(final, target)]


def _chunk_length(contraction: Contraction) -> int | None:
    """A deep sum with a small result is divided among the workgroups along its depth."""
    parallel_axes, (outermost, *inner) = (
        count(contraction.kernel.parallel_axes),
        contraction.kernel.reduction_axes,
    )
    depth = count(contraction.kernel.reduction_axes)
    if (
        not isinstance(parallel_axes, int)
        or not isinstance(depth, int)
        or contractions.has_panels(contraction)
    ):
        return None
    if (
        parallel_axes > _SMALL_RESULT
        or depth < 4 * _CHUNK_DEPTH
        or parallel_axes * depth < _WORKGROUP_WORK
    ):
        return None
    # One row is read in its whole width, so only chunks can share it out.
    chunk = _CHUNK_DEPTH // 2 if contraction.row.extent == 1 else _CHUNK_DEPTH
    length = max(1, chunk // estimate(count(inner)))
    return length if sizes.is_less(length, extent(outermost)) else None


def _is_bound_by_panels(contraction: Contraction) -> bool:
    """Whether there may be too few rows to hide the time that the right side takes to arrive."""
    rows, kernel = extent(contraction.row), contraction.kernel
    right = estimate(max_extent(count([*kernel.reduction_axes, contraction.column]), kernel))
    is_large = right * contraction.reduction.dtype.itemsize > _PANEL_BYTES
    return is_large and not sizes.is_less(_MANY_ROWS, rows)


def _workgroup_shape(contraction: Contraction, *, is_one_block: bool) -> tuple[int, int]:
    """The strips and the panels of one workgroup."""
    tile, kernel = contraction.tile, contraction.kernel
    strips = sizes.ceildiv(extent(contraction.row), tile.rows)
    panels = sizes.ceildiv(extent(contraction.column), tile.columns)
    panel = estimate(max_extent(count(kernel.reduction_axes), kernel)) * tile.columns
    tiles = _WORKGROUP_WORK // (panel * tile.rows)

    def across(most: int, widest: int) -> int:
        return even_share(panels, max(1, min(most, widest // tile.columns)))

    if is_one_block:
        down = even_share(strips, 2 * _STRIPS)
        if is_streamed(contraction):
            widest = max(_MAX_COLUMNS, _STREAMED_TOTALS // estimate(extent(contraction.row)))
            return down, across(widest, widest)
        return down, across(max(tiles // down, _BLOCK_PANELS), _BLOCK_COLUMNS)
    cached = _PANEL_BYTES // (panel * contraction.reduction.dtype.itemsize)
    wide = across(min(cached, tiles // min(estimate(strips), _STRIPS)), _MAX_COLUMNS)
    return even_share(strips, max(_STRIPS, tiles // wide)), wide


def _launch(contraction: Contraction, target: Target) -> Launch:
    """A workgroup is one block, whose rows stay cached; or a block a strip, and its panels do."""
    tile, is_one_block = contraction.tile, _is_bound_by_panels(contraction)
    rows, columns = extent(contraction.row), extent(contraction.column)
    strips, panels = _workgroup_shape(contraction, is_one_block=is_one_block)
    height, width = strips * tile.rows, panels * tile.columns
    across = Symbol("#across", sizes.ceildiv(columns, width))
    down = Symbol("#down", sizes.ceildiv(rows, height))
    nest = [*contraction.batch, across, down]

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        point = Point().within(nest, workgroup)
        part, left = point.resolve(down.expr), point.resolve(across.expr) * width
        visit_strips = functools.partial(each_strip, emitter, rows, tile.rows, part, strips)
        block = Block.of(emitter, contraction, height if is_one_block else tile.rows, width, target)
        if is_one_block:
            top = part * height
            real = height if rows % height == 0 else sizes.minimum(height, rows - top)
            block.emit(point, top, real, left, visit_strips)
        else:
            visit_strips(lambda top, height: block.emit_strip(point, top, height, left))

    return Launch.of(contraction.kernel, count(nest), emit)


def each_strip(
    emitter: KernelEmitter,
    rows: Size,
    height: int,
    part: Size,
    share: int,
    visit: Callable[[Size, int], None],
) -> None:
    """Visits, by first row and height, the strips of one part; each part has `share` of them.

    A static number of rows ends in a lower strip. A symbolic one ends in a strip that overhangs.
    """
    whole = rows // height if isinstance(rows, int) else sizes.ceildiv(rows, height)
    stop = sizes.minimum((part + 1) * share, whole)
    emitter.loops.for_each(part * share, stop, lambda number: visit(number * height, height))
    if isinstance(rows, int) and (rest := rows % height):
        emitter.loops.when_positive((part + 1) * share - whole, lambda: visit(rows - rest, rest))
