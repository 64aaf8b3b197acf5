"""Divides a contraction into workgroups: by strips, by panels, and along its depth."""

from __future__ import annotations

import collections

from fusion_mlir.codegen.cpu.tiling import balanced_tile_size
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import contractions, terms
from fusion_mlir.kernels.contractions import Contraction, is_streamed
from fusion_mlir.kernels.cpu_model import ENOUGH_WORKGROUPS
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.splitting import max_extent

# The multiply-adds of one workgroup: from a few microseconds to a tenth of a millisecond. An idle
# worker sleeps after ten microseconds and is slow to wake, so a short launch needs short tails.
MIN_WORK, _MAX_WORK = 1 << 18, 1 << 22
_WORKGROUPS = 64
# From about a quarter of a millisecond, a launch is divided for many cores even at some cost.
_LONG_LAUNCH, _FEWEST_STRIPS = 1 << 24, 5
# Loading a weight from memory takes as long as multiplying so many rows by it.
_ROWS_PER_LOAD = 16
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


def chunk_for_more_workgroups(contraction: Contraction, is_one_block: bool) -> int | None:
    """The chunk length, if a long launch has too few tiles to divide among many cores."""
    tile, (outermost, *inner) = contraction.tile, contraction.kernel.reduction_axes
    rows, columns = extent(contraction.row), extent(contraction.column)
    outputs, depth = count(contraction.kernel.parallel_axes), count([outermost, *inner])
    if not isinstance(outputs, int) or not isinstance(depth, int) or is_streamed(contraction):
        return None
    strips, panels = workgroup_shape(contraction, is_one_block=is_one_block)
    across, down = (
        sizes.ceildiv(columns, panels * tile.columns),
        sizes.ceildiv(rows, strips * tile.rows),
    )
    workgroups = estimate(count(contraction.batch) * across * down)
    work = depth * max(outputs, outputs // estimate(rows) * _ROWS_PER_LOAD)
    chunks = min(-(-ENOUGH_WORKGROUPS // workgroups), depth // _CHUNK_DEPTH)
    if work < _LONG_LAUNCH or chunks < 2:
        return None
    return max(1, estimate(extent(outermost)) // chunks)


def needs_one_block(contraction: Contraction) -> bool:
    """Whether a workgroup's strips take each block of a panel in turn, and not the whole panel."""
    depth = estimate(max_extent(count(contraction.kernel.reduction_axes), contraction.kernel))
    panel_bytes = depth * contraction.tile.columns * contraction.reduction.dtype.itemsize
    return (
        panel_bytes > 2 * _PANEL_BYTES
        or _is_memory_bound(contraction)
        or bool(contractions.staged_terms(contraction))
    )


def split_k_length(contraction: Contraction) -> int | None:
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


def workgroup_shape(contraction: Contraction, *, is_one_block: bool) -> tuple[int, int]:
    """The number of strips and the number of panels in one workgroup."""
    tile, kernel = contraction.tile, contraction.kernel
    strips = sizes.ceildiv(extent(contraction.row), tile.rows)
    panels = sizes.ceildiv(extent(contraction.column), tile.columns)
    depth = estimate(max_extent(count(kernel.reduction_axes), kernel))
    epilogue = terms.cost(terms.walk(kernel.values, {contraction.reduction}))
    tile_work = tile.rows * tile.columns * (depth + _STORE_COST + epilogue)
    # A symbolic size is often a batch of one, which must keep the cores busy too.
    fewest_strips, fewest_panels = _at_least(strips), _at_least(panels)
    work = _at_least(count(contraction.batch)) * fewest_strips * fewest_panels * tile_work
    tiles = max(1, min(max(work // _WORKGROUPS, MIN_WORK), _MAX_WORK) // tile_work)

    def across(max_panels: int, max_columns: int) -> int:
        return balanced_tile_size(panels, max(1, min(max_panels, max_columns // tile.columns)))

    def shared(down: int) -> int:
        """Fewer strips, if a long launch would have too few workgroups."""
        blocks = -(-ENOUGH_WORKGROUPS // (_at_least(count(contraction.batch)) * fewest_panels))
        if work < _LONG_LAUNCH or -(-fewest_strips // down) >= blocks:
            return down
        return balanced_tile_size(strips, min(down, max(fewest_strips // blocks, _FEWEST_STRIPS)))

    if is_one_block:
        down = balanced_tile_size(strips, 2 * _STRIPS_PER_WORKGROUP)
        if is_streamed(contraction):
            max_columns = max(_MAX_COLUMNS, _STREAMED_TOTALS // estimate(extent(contraction.row)))
            return down, across(max_columns, max_columns)
        down = shared(down)
        return down, across(tiles // min(down, fewest_strips), _BLOCK_COLUMNS)
    cached = _PANEL_BYTES // (depth * tile.columns * contraction.reduction.dtype.itemsize)
    wide = across(min(cached, tiles // min(fewest_strips, _MIN_STRIPS)), _MAX_COLUMNS)
    least = _MIN_STRIPS if depth * tile.columns < _PANEL_BYTES // 8 else _STRIPS_PER_WORKGROUP
    return shared(balanced_tile_size(strips, max(least, tiles // wide))), wide


def _at_least(size: Size) -> int:
    return max(1, sizes.evaluate(size, collections.defaultdict(lambda: 1)))
