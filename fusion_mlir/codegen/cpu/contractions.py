"""The contraction schedule: strips of rows times panels of columns, in register tiles."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable

import attrs

from fusion_mlir.codegen.cpu.blocks import CacheBlock
from fusion_mlir.codegen.cpu.maps import map_launch
from fusion_mlir.codegen.cpu.reductions import reduction_launches
from fusion_mlir.codegen.cpu.tiling import balanced_tile_size
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import contractions, splitting, symmetry, terms
from fusion_mlir.kernels.contractions import Contraction, is_streamed
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.splitting import max_extent
from fusion_mlir.targets import Target

# The multiply-adds of one workgroup: from a few microseconds to a tenth of a millisecond. An idle
# worker sleeps after ten microseconds and is slow to wake, so a short launch needs short tails.
_MIN_WORK, _MAX_WORK = 1 << 18, 1 << 22
_WORKGROUPS = 64
_STORE_COST = 8
_MIN_STRIPS = 2
_STRIPS_PER_WORKGROUP = 8
# The panels of one workgroup stay in L2 while it loops over its strips.
_PANEL_BYTES = 192 << 10
_MAX_COLUMNS = 1024
_STREAMED_TOTALS = 4096
_MANY_ROWS = 256
# The most columns in a block of many strips.
_BLOCK_COLUMNS = 256
_SMALL_RESULT = 1 << 15
_CHUNK_DEPTH = 256


def contraction_launches(contraction: Contraction, target: Target) -> list[Launch]:
    contraction = contractions.oriented(contraction, target)
    length = _split_k_length(contraction)
    maps, packed = contractions.pack(contraction, in_chunks=length is not None)
    launches = [map_launch(each, target) for each in maps]
    mirror = symmetry.mirror_kernel(contraction)
    last = [] if mirror is None else [map_launch(mirror, target)]
    if length is None:
        return [*launches, _launch(packed, target, is_upper=bool(last)), *last]
    partial, final = splitting.split_reduction(packed.kernel, length)
    chunked = attrs.evolve(packed, kernel=partial, batch=(partial.parallel_axes[0], *packed.batch))
    launches.append(_launch(chunked, target, is_upper=bool(last)))
    return [*launches, *reduction_launches(final, target), *last]


def _split_k_length(contraction: Contraction) -> int | None:
    """The chunk length, if a deep sum with a small result should be split along its depth."""
    outputs, (outermost, *inner) = (
        count(contraction.kernel.parallel_axes),
        contraction.kernel.reduction_axes,
    )
    depth = count(contraction.kernel.reduction_axes)
    if (
        not isinstance(outputs, int)
        or not isinstance(depth, int)
        or contractions.has_panels(contraction)
    ):
        return None
    if outputs > _SMALL_RESULT or depth < 4 * _CHUNK_DEPTH or outputs * depth < _MAX_WORK:
        return None
    # A single row is read in its whole width, so chunks are the only parallelism.
    chunk = _CHUNK_DEPTH // 2 if contraction.row.extent == 1 else _CHUNK_DEPTH
    length = max(1, chunk // estimate(count(inner)))
    return length if sizes.is_less(length, extent(outermost)) else None


def _is_memory_bound(contraction: Contraction) -> bool:
    """Whether there may be too few rows to hide the time that loading the right operand takes."""
    rows, kernel = extent(contraction.row), contraction.kernel
    right = estimate(max_extent(count([*kernel.reduction_axes, contraction.column]), kernel))
    is_large = right * contraction.reduction.dtype.itemsize > _PANEL_BYTES
    return is_large and not sizes.is_less(_MANY_ROWS, rows)


def _workgroup_shape(contraction: Contraction, *, is_one_block: bool) -> tuple[int, int]:
    """The number of strips and the number of panels in one workgroup."""
    tile, kernel = contraction.tile, contraction.kernel
    strips = sizes.ceildiv(extent(contraction.row), tile.rows)
    panels = sizes.ceildiv(extent(contraction.column), tile.columns)
    depth = estimate(max_extent(count(kernel.reduction_axes), kernel))
    epilogue = terms.cost(terms.walk((s.value for s in kernel.stores), {contraction.reduction}))
    tile_work = tile.rows * tile.columns * (depth + _STORE_COST + epilogue)
    # A symbolic size is often a batch of one, which must keep the cores busy too.
    fewest_strips, fewest_panels = _at_least(strips), _at_least(panels)
    work = _at_least(count(contraction.batch)) * fewest_strips * fewest_panels * tile_work
    tiles = max(1, min(max(work // _WORKGROUPS, _MIN_WORK), _MAX_WORK) // tile_work)

    def across(max_panels: int, max_columns: int) -> int:
        return balanced_tile_size(panels, max(1, min(max_panels, max_columns // tile.columns)))

    if is_one_block:
        down = balanced_tile_size(strips, 2 * _STRIPS_PER_WORKGROUP)
        if is_streamed(contraction):
            max_columns = max(_MAX_COLUMNS, _STREAMED_TOTALS // estimate(extent(contraction.row)))
            return down, across(max_columns, max_columns)
        return down, across(tiles // min(down, fewest_strips), _BLOCK_COLUMNS)
    cached = _PANEL_BYTES // (depth * tile.columns * contraction.reduction.dtype.itemsize)
    wide = across(min(cached, tiles // min(fewest_strips, _MIN_STRIPS)), _MAX_COLUMNS)
    least = _MIN_STRIPS if depth * tile.columns < _PANEL_BYTES // 8 else _STRIPS_PER_WORKGROUP
    return balanced_tile_size(strips, max(least, tiles // wide)), wide


def _at_least(size: Size) -> int:
    return max(1, sizes.evaluate(size, collections.defaultdict(lambda: 1)))


def _launch(contraction: Contraction, target: Target, *, is_upper: bool) -> Launch:
    """A workgroup is one block, which reuses its rows; or a block per strip, which reuse panels.

    With `is_upper`, the blocks that lie wholly below the diagonal are left out.
    """
    tile = contraction.tile
    is_one_block = _is_memory_bound(contraction) or bool(contractions.staged_terms(contraction))
    rows, columns = extent(contraction.row), extent(contraction.column)
    strips, panels = _workgroup_shape(contraction, is_one_block=is_one_block)
    height, width = strips * tile.rows, panels * tile.columns
    across = Symbol("#across", sizes.ceildiv(columns, width))
    down = Symbol("#down", sizes.ceildiv(rows, height))
    nest = [*contraction.batch, across, down]
    # Several small matrices share a workgroup.
    matrix = count([contraction.row, contraction.column, *contraction.kernel.reduction_axes])
    is_small = isinstance(matrix, int) and across.extent == down.extent == 1
    together = max(1, _MIN_WORK // estimate(matrix)) if is_small else 1
    # Rows that are a product of symbols are mostly a batch or tokens, and often a single one.
    may_be_short = not contraction.batch and (
        sizes.as_symbol(rows) is not None or (is_one_block and sizes.terms_of(rows)[0][1] == 1)
    )

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        first = workgroup * together
        stop = first + 1 if together == 1 else sizes.minimum(first + together, count(nest))
        emitter.loops.for_each(first, stop, functools.partial(emit_if_needed, emitter))

    def emit_if_needed(emitter: KernelEmitter, number: Size) -> None:
        reach = (across.expr + 1) * width - down.expr * height if is_upper else 1
        emitter.loops.when_positive(
            Point().within(nest, number).resolve(reach), lambda: emit_block(emitter, number)
        )

    def emit_block(emitter: KernelEmitter, number: Size) -> None:
        point = Point().within(nest, number)
        part, left = point.resolve(down.expr), point.resolve(across.expr) * width
        visit_strips = functools.partial(for_each_strip, emitter, rows, tile.rows, part, strips)
        block = CacheBlock.of(
            emitter,
            contraction,
            height if is_one_block else tile.rows,
            width,
            target,
            may_be_short=may_be_short,
        )
        if is_one_block:
            top = part * height
            valid_rows = height if rows % height == 0 else sizes.minimum(height, rows - top)
            block.emit(point, top, valid_rows, left, visit_strips)
        else:
            visit_strips(lambda top, height: block.emit_strip(point, top, height, left))

    return Launch.of(contraction.kernel, sizes.ceildiv(count(nest), together), emit)


def for_each_strip(
    emitter: KernelEmitter,
    rows: Size,
    height: int,
    part: Size,
    strips_per_part: int,
    visit: Callable[[Size, int], None],
) -> None:
    """Calls `visit` with the first row and the height of each strip of one `part` of the rows.

    A static number of rows ends in a shorter strip. A symbolic one ends in a strip that overhangs.
    """
    whole = rows // height if isinstance(rows, int) else sizes.ceildiv(rows, height)
    stop = sizes.minimum((part + 1) * strips_per_part, whole)
    emitter.loops.for_each(
        part * strips_per_part, stop, lambda number: visit(number * height, height)
    )
    if isinstance(rows, int) and (rest := rows % height):
        emitter.loops.when_positive(
            (part + 1) * strips_per_part - whole, lambda: visit(rows - rest, rest)
        )
