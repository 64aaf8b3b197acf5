"""The attention schedule: each strip of queries goes through all three stages in the cache."""

from __future__ import annotations

import attrs

from fusion_mlir.codegen.cpu.blocks import CacheBlock
from fusion_mlir.codegen.cpu.contractions import for_each_strip
from fusion_mlir.codegen.cpu.maps import map_launch
from fusion_mlir.codegen.cpu.reductions import RowReduction
from fusion_mlir.codegen.cpu.tiling import balanced_tile_size
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import contractions
from fusion_mlir.kernels.attention import Attention
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import Target

# Each workgroup has scratch memory for one strip, so their number is bounded.
_MAX_WORKGROUPS = 256
_STRIPS_PER_TASK = 8
_MAX_PANELS = 16
_FEW_STRIPS = 2
_MANY_KEYS = 255


def attention_launches(attention: Attention, target: Target) -> list[Launch]:
    """A few queries read the keys and values where they are. More share packed copies."""
    rows, keys = extent(attention.qk.row), extent(attention.qk.column)
    few = _FEW_STRIPS * attention.qk.tile.rows
    if isinstance(rows, int):
        return _launches(attention, target, has_few_rows=rows <= few)
    if sizes.symbols_of(keys) <= sizes.symbols_of(rows) and not sizes.is_less(_MANY_KEYS, keys):
        return _launches(attention, target, has_few_rows=False)
    # There is a cache, so each call chooses. The launches of the other way have no workgroups.
    is_few = sizes.minimum(sizes.maximum(few + 1 - rows, 0), 1)
    return [
        attrs.evolve(launch, workgroup_count=launch.workgroup_count * chosen)
        for has_few_rows, chosen in ((True, is_few), (False, 1 - is_few))
        for launch in _launches(attention, target, has_few_rows=has_few_rows)
    ]


def _launches(attention: Attention, target: Target, *, has_few_rows: bool) -> list[Launch]:
    first_maps, qk = contractions.pack(attention.qk, has_few_rows=has_few_rows)
    last_maps, pv = contractions.pack(
        attention.pv, in_place=attention.weights, has_few_rows=has_few_rows
    )
    launches = [map_launch(each, target) for each in (*first_maps, *last_maps)]
    return [*launches, _launch(attrs.evolve(attention, qk=qk, pv=pv), target, has_few_rows)]


def _launch(attention: Attention, target: Target, has_few_rows: bool) -> Launch:
    qk, softmax_kernel, pv = attention.qk, attention.softmax_kernel, attention.pv
    rows, length = extent(qk.row), extent(qk.column)
    height = min(qk.tile.rows, pv.tile.rows)
    strips = sizes.ceildiv(rows, height)
    strips_per_task = balanced_tile_size(strips, _STRIPS_PER_TASK)
    matrix, down = (
        Symbol("#matrix", count(qk.batch)),
        Symbol("#down", sizes.ceildiv(strips, strips_per_task)),
    )
    tasks = count([matrix, down])
    workgroup_count = sizes.minimum(tasks, _MAX_WORKGROUPS)
    # Whole cache lines, to avoid false sharing.
    slot = sizes.ceildiv(height * length, 32) * 32
    intermediates = attention.scores, attention.weights
    scratch = [MemRef("strip", buffer.dtype, workgroup_count * slot) for buffer in intermediates]

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        stages = [_block(emitter, each, target, has_few_rows) for each in (qk, pv)]

        def multiply(block: CacheBlock, batch_index: Size, top: Size, height: int) -> None:
            point = Point().within(block.contraction.batch, batch_index)
            blocks = sizes.ceildiv(extent(block.contraction.column), block.width)
            emitter.loops.for_each(
                0, blocks, lambda n: block.emit_strip(point, top, height, n * block.width)
            )

        def visit_task(task: Size) -> None:
            batch_index, part = task // extent(down), task % extent(down)

            def visit_strip(top: Size, height: int) -> None:
                first = batch_index * rows + top
                for buffer, backing in zip(intermediates, scratch, strict=True):
                    emitter.memory.alias(buffer, backing, workgroup * slot - first * length)
                valid_rows = height if isinstance(rows, int) else sizes.minimum(height, rows - top)
                multiply(stages[0], batch_index, top, height)
                row = RowReduction(emitter, softmax_kernel, True, target)
                emitter.loops.for_each(
                    0,
                    valid_rows,
                    lambda n: row.emit(Point().within(softmax_kernel.parallel_axes, first + n)),
                )
                multiply(stages[1], batch_index, top, height)

            for_each_strip(emitter, rows, height, part, strips_per_task, visit_strip)

        bounds = (
            emitter.loops.index(tasks * n // workgroup_count) for n in (workgroup, workgroup + 1)
        )
        start, stop = (emitter.loops.name(bound) for bound in bounds)
        emitter.loops.for_each(start, stop, visit_task)

    kernels = qk.kernel, softmax_kernel, pv.kernel
    reads = dict.fromkeys(b for kernel in kernels for b in kernel.reads if b not in intermediates)
    return Launch(workgroup_count, emit, list(reads), [*pv.kernel.writes, *scratch])


def _block(
    emitter: KernelEmitter, contraction: Contraction, target: Target, has_few_rows: bool
) -> CacheBlock:
    tile = contraction.tile
    panels = balanced_tile_size(
        sizes.ceildiv(extent(contraction.column), tile.columns), _MAX_PANELS
    )
    return CacheBlock.of(
        emitter, contraction, tile.rows, panels * tile.columns, target, may_be_short=has_few_rows
    )
