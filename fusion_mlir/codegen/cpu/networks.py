"""Bitonic networks, which sort the lanes of a vector without a branch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.lanes import VectorValue

# One integer for each lane, or two, of which the second breaks ties.
Items: TypeAlias = Sequence[VectorValue]


def in_order(first: Items, second: Items) -> VectorValue:
    """Whether `first` may come before `second`, lane by lane."""
    if len(first) == 1:
        return first[0] <= second[0]
    return (first[0] < second[0]) | (first[0].equals(second[0]) & (first[1] <= second[1]))


def either(condition: VectorValue, first: Items, second: Items) -> Items:
    return [lanes.select(condition, x, y) for x, y in zip(first, second, strict=True)]


def flipped(items: Items, bits: int) -> Items:
    """Each lane swapped with the one whose number differs in `bits`."""
    return [vectors.shuffle(x, x, [lane ^ bits for lane in range(x.width)]) for x in items]


def _exchange(items: Items, bits: int) -> Items:
    """Orders each pair of lanes whose numbers differ in `bits`."""
    partners, width = flipped(items, bits), items[0].width
    ordered = in_order(items, partners)
    halves = zip(either(ordered, items, partners), either(ordered, partners, items), strict=True)
    picks = [lane if lane < lane ^ bits else width + lane for lane in range(width)]
    return [vectors.shuffle(lower, higher, picks) for lower, higher in halves]


def sort_bitonic(items: Items, run: int) -> Items:
    """Sorts each `run` of lanes, in which the items rise and then fall."""
    while (run := run // 2) > 0:
        items = _exchange(items, run)
    return items


def sort(items: Items) -> Items:
    run = 1
    while run < items[0].width:
        items = sort_bitonic(_exchange(items, 2 * run - 1), run)
        run *= 2
    return items
