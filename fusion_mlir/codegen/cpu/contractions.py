"""The contraction schedule: strips of rows times panels of columns, in register tiles."""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs

from fusion_mlir.codegen.cpu.blocks import CacheBlock
from fusion_mlir.codegen.cpu.contraction_workgroups import (
    needs_one_block,
    split_k_for_cache,
    split_k_for_cores,
    workgroup_shape,
)
from fusion_mlir.codegen.cpu.maps import map_launch
from fusion_mlir.codegen.cpu.reductions import reduction_launches
from fusion_mlir.codegen.cpu.tiling import clipped
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import contractions, splitting, symmetry
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.cpu_model import MIN_WORK
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.targets import Target


def contraction_launches(contraction: Contraction, target: Target) -> list[Launch]:
    contraction = contractions.oriented(contraction, target)
    length = split_k_for_cache(contraction)
    maps, packed = contractions.pack(contraction, in_chunks=length is not None)
    launches = [map_launch(each, target) for each in maps]
    mirror = symmetry.mirror_kernel(contraction)
    last = [] if mirror is None else [map_launch(mirror, target)]
    is_one_block = length is None and needs_one_block(packed)
    if (length := length or split_k_for_cores(packed, is_one_block)) is None:
        return [*launches, _launch(packed, is_one_block, is_upper=bool(last)), *last]
    partial, final = splitting.split_reduction(packed.kernel, length)
    chunked = attrs.evolve(packed, kernel=partial, batch=(partial.parallel_axes[0], *packed.batch))
    is_one_block = is_one_block or needs_one_block(chunked)
    launches.append(_launch(chunked, is_one_block, is_upper=bool(last)))
    return [*launches, *reduction_launches(final, target), *last]


def _launch(contraction: Contraction, is_one_block: bool, *, is_upper: bool) -> Launch:
    """A workgroup is one block, which reuses its rows; or a block per strip, which reuse panels.

    With `is_upper`, the blocks that lie wholly below the diagonal are left out.
    """
    tile = contraction.tile
    rows, columns = extent(contraction.row), extent(contraction.column)
    strips, panels = workgroup_shape(contraction, is_one_block=is_one_block)
    height, width = strips * tile.rows, panels * tile.columns
    across = Symbol("#across", sizes.ceildiv(columns, width))
    down = Symbol("#down", sizes.ceildiv(rows, height))
    nest = [*contraction.batch, across, down]
    # Several small matrices share a workgroup.
    matrix = count([contraction.row, contraction.column, *contraction.kernel.reduction_axes])
    is_small = isinstance(matrix, int) and across.extent == down.extent == 1
    together = max(1, MIN_WORK // estimate(matrix)) if is_small else 1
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
        block_height = height if is_one_block else tile.rows
        block = CacheBlock.of(emitter, contraction, block_height, width, may_be_short)
        if is_one_block:
            top = part * height
            block.emit(point, top, clipped(height, top, rows), left, visit_strips)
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
