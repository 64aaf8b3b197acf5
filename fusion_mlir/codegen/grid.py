"""Maps a launch's workgroups onto IREE's dispatch grid."""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler import ir

from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.host.builders import create
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.targets import Target

_MAX_GRID_DIM = (1 << 16) - 1  # On Vulkan.
# IREE's CPU workers claim this many grid cells at a time. Consecutive workgroups have the best
# locality in one claim, but the last ones get a claim each, so that all workers finish together.
_CELLS_PER_CLAIM = 8
_MIN_SINGLE_CLAIMS = 64


def _packed_count(workgroup_count: Size) -> Size:
    """How many of a CPU's workgroups take consecutive cells. The rest are a claim apart."""
    singles = sizes.maximum(workgroup_count // 4, _MIN_SINGLE_CLAIMS)
    return sizes.maximum(workgroup_count - singles, 0) // _CELLS_PER_CLAIM * _CELLS_PER_CLAIM


def sides(workgroup_count: Size, target: Target) -> tuple[Size, Size]:
    """The width and height of a grid that holds all workgroups. On a GPU it is never empty."""
    if target.kind == "cpu":
        packed = _packed_count(workgroup_count)
        cells = packed + (workgroup_count - packed) * _CELLS_PER_CLAIM
        return 1 if workgroup_count == 1 else cells, 1
    cells = sizes.maximum(workgroup_count, 1)
    if target.kind != "vulkan":
        return cells, 1
    height = sizes.ceildiv(cells, _MAX_GRID_DIM)
    return sizes.ceildiv(cells, height), height


def for_each_workgroup(
    emitter: KernelEmitter, workgroup_count: Size, target: Target, emit: Callable[[Size], None]
) -> None:
    """Calls `emit` with the workgroup id, under a guard that skips the grid's unused cells."""
    loops, index = emitter.loops, ir.IndexType.get()
    width, height = sides(workgroup_count, target)

    def coordinate(axis: int, side: Size) -> Size:
        dimension = ir.IntegerAttr.get(index, axis)
        [value] = create("stream.dispatch.workgroup.id", [index], dimension=dimension)
        return 0 if side == 1 else loops.name(value, side)

    cell = coordinate(0, width) + (0 if height == 1 else coordinate(1, height) * width)
    if (width, height) == (workgroup_count, 1):
        emit(cell)
    elif target.kind == "cpu":
        beyond = loops.name(loops.index(sizes.maximum(cell - _packed_count(workgroup_count), 0)))
        workgroup = cell - beyond + beyond // _CELLS_PER_CLAIM
        loops.when_positive(
            1 - beyond % _CELLS_PER_CLAIM,
            lambda: emit(loops.name(loops.index(workgroup), workgroup_count)),
        )
    else:
        loops.when_positive(
            workgroup_count - cell, lambda: emit(loops.name(loops.index(cell), workgroup_count))
        )
