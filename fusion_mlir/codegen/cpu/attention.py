"""The attention schedule: each strip of queries goes through all three stages in the cache."""

from __future__ import annotations

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.cpu.blocks import CacheBlock
from fusion_mlir.codegen.cpu.contractions import for_each_strip
from fusion_mlir.codegen.cpu.maps import map_launch
from fusion_mlir.codegen.cpu.reductions import RowReduction, reduction_launches
from fusion_mlir.codegen.cpu.tiling import balanced_tile_size
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import contractions
from fusion_mlir.kernels.attention import Attention
from fusion_mlir.kernels.attention_masks import TileMasks, tile_masks
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.online_softmax import as_online_attention
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import Target

# Each workgroup has scratch memory for one strip, so their number is bounded.
_MAX_WORKGROUPS = 256
_MAX_STRIPS_PER_TASK = 8
_TASKS = 64
_MAX_PANELS = 16
_FEW_STRIPS = 2
_MANY_KEYS = 255
# With fewer panels of keys than this, too few can be skipped to pay for finding them.
_MIN_MASKED_PANELS = 3


def attention_launches(attention: Attention, target: Target) -> list[Launch]:
    """A few queries read the keys and values where they are. More share packed copies."""
    rows, keys = extent(attention.qk.row), extent(attention.qk.column)
    few = _FEW_STRIPS * attention.qk.tile.rows
    if isinstance(rows, int):
        return _launches(attention, target, has_few_rows=rows <= few)
    if sizes.symbols_of(keys) <= sizes.symbols_of(rows) and not sizes.is_less(_MANY_KEYS, keys):
        return _launches(attention, target, has_few_rows=False)
    # With a key-value cache the queries may be one or many, so each call chooses.
    is_few = sizes.is_above(few + 1, rows)
    return [
        launch.only_if(chosen)
        for has_few_rows, chosen in ((True, is_few), (False, 1 - is_few))
        for launch in _launches(attention, target, has_few_rows=has_few_rows)
    ]


def _launches(attention: Attention, target: Target, *, has_few_rows: bool) -> list[Launch]:
    masks = None if has_few_rows else _masks(attention)
    first_maps, qk = contractions.pack(attention.qk, has_few_rows=has_few_rows)
    last_maps, pv = contractions.pack(
        attention.pv, in_place=attention.weights, has_few_rows=has_few_rows
    )
    launches = [map_launch(each, target) for each in (*first_maps, *last_maps)]
    for kernel in masks.kernels if masks else ():
        launches += reduction_launches(kernel, target)
    packed = attrs.evolve(attention, qk=qk, pv=pv)
    return [*launches, _launch(packed, masks, has_few_rows)]


def _height(attention: Attention) -> int:
    return min(attention.qk.tile.rows, attention.pv.tile.rows)


def _masks(attention: Attention) -> TileMasks | None:
    """Flags for each strip and each panel of keys, if the mask differs from query to query."""
    qk = attention.qk
    is_long = estimate(extent(qk.column)) >= _MIN_MASKED_PANELS * qk.tile.columns
    over_keys = attention.softmax_kernel.reduction_axes, attention.pv.kernel.reduction_axes
    if not is_long or any(len(axes) != 1 for axes in over_keys):
        return None
    online = as_online_attention(attention)
    masks = online and tile_masks(online, _height(attention), qk.tile.columns)
    return masks if masks and masks.row_tile in masks.is_needed.variables else None


def _launch(attention: Attention, masks: TileMasks | None, has_few_rows: bool) -> Launch:
    qk, softmax_kernel, pv = attention.qk, attention.softmax_kernel, attention.pv
    rows, length, height = extent(qk.row), extent(qk.column), _height(attention)
    strips = sizes.ceildiv(rows, height)
    most = estimate(count(qk.batch) * strips) // _TASKS
    strips_per_task = balanced_tile_size(strips, min(max(most, 1), _MAX_STRIPS_PER_TASK))
    down = sizes.ceildiv(strips, strips_per_task)
    tasks = count(qk.batch) * down
    workgroup_count = sizes.minimum(tasks, _MAX_WORKGROUPS)
    # Whole cache lines, to avoid false sharing.
    slot = sizes.ceildiv(height * length, 32) * 32
    intermediates = attention.scores, attention.weights
    scratch = [MemRef("strip", buffer.dtype, workgroup_count * slot) for buffer in intermediates]

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        def multiply(contraction: Contraction, batch_index: Size, top: Size, height: int) -> None:
            emitter.memory.free_stack()
            block = _block(emitter, contraction, has_few_rows)
            point = Point().within(contraction.batch, batch_index)
            blocks = sizes.ceildiv(extent(contraction.column), block.width)
            emitter.loops.for_each(
                0, blocks, lambda n: block.emit_strip(point, top, height, n * block.width)
            )

        def visit_task(task: Size) -> None:
            batch_index, part = task // down, task % down

            def visit_strip(top: Size, height: int) -> None:
                first, stages = batch_index * rows + top, attention
                for buffer, backing in zip(intermediates, scratch, strict=True):
                    emitter.memory.alias(buffer, backing, workgroup * slot - first * length)
                if masks is not None:
                    strip = Point({masks.row_tile: top // _height(attention)})
                    keys = _needed_keys(emitter, masks, strip.within(qk.batch, batch_index), qk)
                    stages = _with_keys(attention, keys)
                valid_rows = height if isinstance(rows, int) else sizes.minimum(height, rows - top)
                multiply(stages.qk, batch_index, top, height)
                row = RowReduction(emitter, stages.softmax_kernel, along_row=True)
                emitter.loops.for_each(
                    0,
                    valid_rows,
                    lambda n: row.emit(Point().within(softmax_kernel.parallel_axes, first + n)),
                )
                multiply(stages.pv, batch_index, top, height)

            for_each_strip(emitter, rows, height, part, strips_per_task, visit_strip)

        bounds = (
            emitter.loops.index(tasks * n // workgroup_count) for n in (workgroup, workgroup + 1)
        )
        start, stop = (emitter.loops.name(bound) for bound in bounds)
        emitter.loops.for_each(start, stop, visit_task)

    kernels = qk.kernel, softmax_kernel, pv.kernel
    reads = dict.fromkeys(b for kernel in kernels for b in kernel.reads if b not in intermediates)
    flags = masks.buffers if masks else []
    return Launch(workgroup_count, emit, [*reads, *flags], [*pv.kernel.writes, *scratch])


def _needed_keys(emitter: KernelEmitter, masks: TileMasks, strip: Point, qk: Contraction) -> Size:
    """How many keys a strip needs: the mask hides all the later ones. At least a panel of them."""

    def note(panel: Size, state: State) -> State:
        is_needed = emitter.evaluate(masks.is_needed, strip.at({masks.key_tile: panel}))
        return [lanes.select(is_needed, emitter.indices.integers(panel, 1, dtypes.INT64), state[0])]

    panels, first = extent(masks.key_tile), emitter.constant(0, dtypes.INT64, 1)
    [last] = emitter.loops.for_loop(0, panels, [first], note)
    keys = (emitter.indices.name(last, panels) + 1) * qk.tile.columns
    whole = extent(qk.column)
    return keys if whole % qk.tile.columns == 0 else sizes.minimum(keys, whole)


def _with_keys(attention: Attention, keys: Size) -> Attention:
    def shortened(kernel: Kernel, axis: Symbol) -> tuple[Kernel, Symbol]:
        short = Symbol(axis.name, keys)
        parallel, reduced = (
            [short if each == axis else each for each in axes]
            for axes in (kernel.parallel_axes, kernel.reduction_axes)
        )
        return kernel.rewritten(
            {axis: short.expr}, parallel_axes=parallel, reduction_axes=reduced
        ), short

    qk, softmax_kernel, pv = attention.qk, attention.softmax_kernel, attention.pv
    kernel, column = shortened(qk.kernel, qk.column)
    return Attention(
        attrs.evolve(qk, kernel=kernel, column=column),
        shortened(softmax_kernel, *softmax_kernel.reduction_axes)[0],
        attrs.evolve(pv, kernel=shortened(pv.kernel, *pv.kernel.reduction_axes)[0]),
    )


def _block(emitter: KernelEmitter, contraction: Contraction, has_few_rows: bool) -> CacheBlock:
    tile = contraction.tile
    panels = balanced_tile_size(
        sizes.ceildiv(extent(contraction.column), tile.columns), _MAX_PANELS
    )
    return CacheBlock.of(emitter, contraction, tile.rows, panels * tile.columns, has_few_rows)
