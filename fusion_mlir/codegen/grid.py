"""How a launch's groups are laid out on IREE's grid."""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler import ir

from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.host import entry
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.targets import Target

_LONGEST_SIDE = (1 << 16) - 1  # On Vulkan.
# IREE's CPU workers claim this many places at a time. Neighbouring groups read memory best in one
# claim, but the last groups get a claim each, so that all workers finish together.
_CLAIM = 8
_FEWEST_SINGLES = 64


def _side_by_side(groups: Size) -> Size:
    """How many of a CPU's groups have no spare places between them."""
    singles = sizes.maximum(groups // 4, _FEWEST_SINGLES)
    return sizes.maximum(groups - singles, 0) // _CLAIM * _CLAIM


def sides(groups: Size, target: Target) -> tuple[Size, Size]:
    """The width and height of a grid with a place for each group. On a GPU it is never empty."""
    if target.kind == "cpu":
        first = _side_by_side(groups)
        return 1 if groups == 1 else first + (groups - first) * _CLAIM, 1
    places = sizes.maximum(groups, 1)
    if target.kind != "vulkan":
        return places, 1
    height = sizes.ceildiv(places, _LONGEST_SIDE)
    return sizes.ceildiv(places, height), height


def in_each_group(
    body: KernelEmitter, groups: Size, target: Target, emit: Callable[[Size], None]
) -> None:
    """Emits the code of a group, given its number. Spare places of the grid do nothing."""
    loops, index = body.loops, ir.IndexType.get()
    width, height = sides(groups, target)

    def coordinate(axis: int, side: Size) -> Size:
        dimension = ir.IntegerAttr.get(index, axis)
        [value] = entry.create("stream.dispatch.workgroup.id", [index], dimension=dimension)
        return 0 if side == 1 else loops.name(value, side)

    place = coordinate(0, width) + (0 if height == 1 else coordinate(1, height) * width)
    if (width, height) == (groups, 1):
        emit(place)
    elif target.kind == "cpu":
        beyond = loops.name(loops.index(sizes.maximum(place - _side_by_side(groups), 0)))
        group = place - beyond + beyond // _CLAIM
        loops.when_positive(
            1 - beyond % _CLAIM, lambda: emit(loops.name(loops.index(group), groups))
        )
    else:
        loops.when_positive(groups - place, lambda: emit(loops.name(loops.index(place), groups)))
