"""Bitonic networks, which sort the lanes of a vector without a branch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.lanes import VectorValue

# The sort items of a vector: one integer per lane, or two, of which the second breaks ties.
SortItems: TypeAlias = Sequence[VectorValue]


def in_order(first: SortItems, second: SortItems) -> VectorValue:
    """Whether `first` may come before `second`, lane by lane."""
    if len(first) == 1:
        return first[0] <= second[0]
    return (first[0] < second[0]) | (first[0].equals(second[0]) & (first[1] <= second[1]))


def either(condition: VectorValue, first: SortItems, second: SortItems) -> SortItems:
    return [lanes.select(condition, x, y) for x, y in zip(first, second, strict=True)]


def flipped(items: SortItems, bits: int) -> SortItems:
    """Swaps each lane with lane `lane ^ bits`."""
    return [vectors.shuffle(x, x, [lane ^ bits for lane in range(x.width)]) for x in items]


def _compare_exchange(items: SortItems, bits: int) -> SortItems:
    """Orders each pair of lanes `lane` and `lane ^ bits`."""
    partners, width = flipped(items, bits), items[0].width
    ordered = in_order(items, partners)
    halves = zip(either(ordered, items, partners), either(ordered, partners, items), strict=True)
    mask = [lane if lane < lane ^ bits else width + lane for lane in range(width)]
    return [vectors.shuffle(lower, higher, mask) for lower, higher in halves]


def sort_bitonic(items: SortItems, run: int) -> SortItems:
    """Sorts each `run` lanes, which must hold a bitonic sequence."""
    while (run := run // 2) > 0:
        items = _compare_exchange(items, run)
    return items


def sort(items: SortItems) -> SortItems:
    run = 1
    while run < items[0].width:
        items = sort_bitonic(_compare_exchange(items, 2 * run - 1), run)
        run *= 2
    return items
