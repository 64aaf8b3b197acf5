"""Divides a contraction into workgroups: by strips, by panels, and along its depth."""

from __future__ import annotations

import collections

from fusion_mlir.codegen.cpu.tiling import balanced_tile_size
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import contractions, cpu_model, terms
from fusion_mlir.kernels.contractions import Contraction, has_panels, is_streamed
from fusion_mlir.kernels.cpu_model import ENOUGH_WORKGROUPS, LONG_LAUNCH, MAX_WORK, MIN_WORK
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.splitting import max_extent

_WORKGROUPS = 2 * ENOUGH_WORKGROUPS
_STORE_COST = 8  # In multiply-adds.
# The fewest strips in a workgroup: in general, and where they are reduced to occupy more cores.
_MIN_STRIPS, _FEWEST_STRIPS = 2, 5
_STRIPS_PER_WORKGROUP = 8
# The panels of one workgroup stay in L2 while it loops over its strips.
_PANEL_BYTES = 192 << 10
_MAX_COLUMNS = 1024
_STREAMED_TOTALS = 4096
_MANY_ROWS = 256
# The most columns in a block of many strips.
_BLOCK_COLUMNS = 256


def split_k_for_cache(contraction: Contraction) -> int | None:
    """Before packing: the steps of the outermost reduction axis in a chunk, if it is split.

    Chunks of a deep sum with a small result fit the cache, so their operands need no packing.
    """
    kernel, (outermost, *inner) = contraction.kernel, contraction.kernel.reduction_axes
    outputs, depth = count(kernel.parallel_axes), count(kernel.reduction_axes)
    if not isinstance(outputs, int) or not isinstance(depth, int) or has_panels(contraction):
        return None
    chunk = cpu_model.cached_depth(estimate(extent(contraction.row)), outputs, depth)
    length = max(1, chunk // estimate(count(inner)))
    return length if chunk < depth and sizes.is_less(length, extent(outermost)) else None


def split_k_for_cores(contraction: Contraction, is_one_block: bool) -> int | None:
    """The same after packing, if a long launch has too few tiles for many cores."""
    kernel, tile = contraction.kernel, contraction.tile
    rows, columns = extent(contraction.row), extent(contraction.column)
    outputs, depth = count(kernel.parallel_axes), count(kernel.reduction_axes)
    if not isinstance(outputs, int) or not isinstance(depth, int) or is_streamed(contraction):
        return None
    strips, panels = workgroup_shape(contraction, is_one_block=is_one_block)
    across = sizes.ceildiv(columns, panels * tile.columns)
    down = sizes.ceildiv(rows, strips * tile.rows)
    workgroups = estimate(count(contraction.batch) * across * down)
    chunks = cpu_model.depth_chunks(estimate(rows), outputs, depth, workgroups)
    return max(1, estimate(extent(kernel.reduction_axes[0])) // chunks) if chunks > 1 else None


def needs_one_block(contraction: Contraction) -> bool:
    """Whether a workgroup's strips take each block of a panel in turn, and not the whole panel."""
    depth = estimate(max_extent(count(contraction.kernel.reduction_axes), contraction.kernel))
    panel_bytes = depth * contraction.tile.columns * contraction.reduction.dtype.itemsize
    return (
        panel_bytes > 2 * _PANEL_BYTES
        or _is_memory_bound(contraction)
        or bool(contractions.staged_terms(contraction))
    )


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
    tiles = max(1, min(max(work // _WORKGROUPS, MIN_WORK), MAX_WORK) // tile_work)

    def across(max_panels: int, max_columns: int) -> int:
        return balanced_tile_size(panels, max(1, min(max_panels, max_columns // tile.columns)))

    def shared(down: int) -> int:
        """Fewer strips, if a long launch would have too few workgroups."""
        blocks = -(-ENOUGH_WORKGROUPS // (_at_least(count(contraction.batch)) * fewest_panels))
        if work < LONG_LAUNCH or -(-fewest_strips // down) >= blocks:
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
