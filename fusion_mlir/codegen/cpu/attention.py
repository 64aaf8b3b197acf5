"""The attention schedule: each strip of rows goes through all three stages while it is cached."""

from __future__ import annotations

import attrs

from fusion_mlir.codegen.cpu.blocks import Block
from fusion_mlir.codegen.cpu.contractions import each_strip
from fusion_mlir.codegen.cpu.maps import map_launch
from fusion_mlir.codegen.cpu.reductions import RowReduction
from fusion_mlir.codegen.cpu.tiling import even_share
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
_STRIPS_PER_ITEM = 8
_MAX_PANELS = 16


def attention_launches(attention: Attention, target: Target) -> list[Launch]:
    first_maps, qk = contractions.pack(attention.qk)
    last_maps, pv = contractions.pack(attention.pv, in_place=attention.weights)
    launches = [map_launch(each, target) for each in (*first_maps, *last_maps)]
    return [*launches, _launch(attrs.evolve(attention, qk=qk, pv=pv), target)]


def _launch(attention: Attention, target: Target) -> Launch:
    qk, softmax_kernel, pv = attention.qk, attention.softmax_kernel, attention.pv
    rows, length = extent(qk.row), extent(qk.column)
    height = min(qk.tile.rows, pv.tile.rows)
    strips = sizes.ceildiv(rows, height)
    share = even_share(strips, _STRIPS_PER_ITEM)
    matrix, down = (
        Symbol("#matrix", count(qk.batch)),
        Symbol("#down", sizes.ceildiv(strips, share)),
    )
    items = count([matrix, down])
    workgroup_count = sizes.minimum(items, _MAX_WORKGROUPS)
    # Whole cache lines, so that no two workgroups share one.
    slot = sizes.ceildiv(height * length, 32) * 32
    unstored = attention.scores, attention.weights
    scratch = [MemRef("strip", buffer.dtype, workgroup_count * slot) for buffer in unstored]

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        stages = [_block(emitter, each, target) for each in (qk, pv)]

        def multiply(block: Block, number: Size, top: Size, height: int) -> None:
            point = Point().within(block.contraction.batch, number)
            blocks = sizes.ceildiv(extent(block.contraction.column), block.width)
            emitter.loops.for_each(
                0, blocks, lambda n: block.emit_strip(point, top, height, n * block.width)
            )

        def visit_item(item: Size) -> None:
            number, part = item // extent(down), item % extent(down)

            def visit_strip(top: Size, height: int) -> None:
                first = number * rows + top
                for buffer, place in zip(unstored, scratch, strict=True):
                    emitter.memory.alias(buffer, place, workgroup * slot - first * length)
                real = height if isinstance(rows, int) else sizes.minimum(height, rows - top)
                multiply(stages[0], number, top, height)
                row = RowReduction(emitter, softmax_kernel, True, target)
                emitter.loops.for_each(
                    0,
                    real,
                    lambda n: row.emit(Point().within(softmax_kernel.parallel_axes, first + n)),
                )
                multiply(stages[1], number, top, height)

            each_strip(emitter, rows, height, part, share, visit_strip)

        bounds = (
            emitter.loops.index(items * n // workgroup_count) for n in (workgroup, workgroup + 1)
        )
        start, stop = (emitter.loops.name(bound) for bound in bounds)
        emitter.loops.for_each(start, stop, visit_item)

    kernels = qk.kernel, softmax_kernel, pv.kernel
    reads = dict.fromkeys(b for kernel in kernels for b in kernel.reads if b not in unstored)
    return Launch(workgroup_count, emit, list(reads), [*pv.kernel.writes, *scratch])


def _block(emitter: KernelEmitter, contraction: Contraction, target: Target) -> Block:
    tile = contraction.tile
    panels = even_share(sizes.ceildiv(extent(contraction.column), tile.columns), _MAX_PANELS)
    return Block.of(emitter, contraction, tile.rows, panels * tile.columns, target)
