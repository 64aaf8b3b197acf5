"""How a launch's groups are laid out on IREE's grid."""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler import ir

from fusion_mlir.codegen import entry
from fusion_mlir.codegen.body import Body
from fusion_mlir.graph import sizes
from fusion_mlir.graph.sizes import Size
from fusion_mlir.targets import Target

_LONGEST_SIDE = (1 << 16) - 1  # On Vulkan.
# IREE's CPU workers claim this many places at a time. With a group at only the first of them, no
# worker is left with several groups to do while the others wait.
_CLAIM = 8


def sides(groups: Size, target: Target) -> tuple[Size, Size]:
    """The width and height of a grid with a place for each group. On a GPU it is never empty."""
    if target.kind == "cpu":
        return 1 if groups == 1 else groups * _CLAIM, 1
    places = sizes.maximum(groups, 1)
    if target.kind != "vulkan":
        return places, 1
    height = sizes.ceildiv(places, _LONGEST_SIDE)
    return sizes.ceildiv(places, height), height


def in_each_group(body: Body, groups: Size, target: Target, emit: Callable[[Size], None]) -> None:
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
        loops.when_positive(
            1 - place % _CLAIM, lambda: emit(loops.name(loops.index(place // _CLAIM), groups))
        )
    else:
        loops.when_positive(groups - place, lambda: emit(loops.name(loops.index(place), groups)))
