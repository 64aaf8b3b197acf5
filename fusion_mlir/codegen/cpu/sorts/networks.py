"""Sorting networks, which sort items in registers without a branch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.ir.dtypes import INT64

# The sort items of a vector: one integer per lane, or two, of which the second breaks ties.
SortItems: TypeAlias = Sequence[VectorValue]


def exceeds(first: SortItems, second: SortItems) -> VectorValue:
    """Whether `first` must come after `second`, lane by lane."""
    if len(first) == 1:
        return first[0] > second[0]
    return (first[0] > second[0]) | (first[0].equals(second[0]) & (first[1] > second[1]))


def ordered(first: SortItems, second: SortItems) -> tuple[SortItems, SortItems]:
    """The lesser and the greater item of each lane."""
    swap = exceeds(first, second)
    lesser, [x, *others] = lanes.select_all(swap, second, first), first
    if not others and (x.dtype == INT64 or x.width == 16):
        # These have one port for min and max, or no such instruction.
        return lesser, [x ^ second[0] ^ lesser[0]]
    return lesser, lanes.select_all(swap, first, second)


def shuffled(first: SortItems, second: SortItems, mask: Sequence[int]) -> SortItems:
    if list(mask) == list(range(first[0].width)):
        return first
    return [vectors.shuffle(x, y, mask) for x, y in zip(first, second, strict=True)]


def _bitonic_stages(run: int, length: int) -> Iterator[int]:
    """Stages that merge sorted runs up to `length`. Each compares rank `n` with `n ^ stage`."""
    while run < length:
        yield 2 * run - 1
        yield from (run >> shift for shift in range(1, run.bit_length()))
        run *= 2


def sort_lanes(items: SortItems, length: int) -> SortItems:
    """Sorts the first `length` lanes of one vector, whose other lanes hold padding."""
    width = items[0].width
    for stage in _bitonic_stages(1, length):
        halves = ordered(items, shuffled(items, items, [lane ^ stage for lane in range(width)]))
        items = shuffled(*halves, [n if n < n ^ stage else width + n for n in range(width)])
    return items


def _odd_even_pairs(count: int) -> Iterator[tuple[int, int]]:
    """The comparators of Batcher's odd-even merge sort."""
    for run in (1 << level for level in range(count.bit_length() - 1)):
        for gap in (run >> shift for shift in range(run.bit_length())):
            for first in range(count - gap):
                is_merged = first // (2 * run) == (first + gap) // (2 * run)
                if is_merged and first // gap % 2 == (gap != run):
                    yield first, first + gap


@attrs.frozen
class _Register:
    """Items, and the wire of the network that each lane holds."""

    items: SortItems
    wires: list[int]


def _picked(first: _Register, second: _Register, wires: list[int]) -> _Register:
    mask = [*map([*first.wires, *second.wires].index, wires)]
    return _Register(shuffled(first.items, second.items, mask), wires)


def sort_vectors(rows: Sequence[SortItems]) -> list[SortItems]:
    """Sorts all the items of a power of two of vectors.

    Comparing whole registers needs no shuffle. So each lane is first sorted down the registers, and
    in the bitonic merges that follow, wires stay wherever the last stage left them.
    """
    rows, count, width = list(rows), len(rows), rows[0][0].width
    if count == 1:
        return [sort_lanes(rows[0], width)]
    for first, second in _odd_even_pairs(count):
        rows[first], rows[second] = ordered(rows[first], rows[second])
    registers = [_Register(row, [*range(n, count * width, count)]) for n, row in enumerate(rows)]
    stages = list(_bitonic_stages(count, count * width))
    for number, stage in enumerate(stages):
        if stage in registers[0].wires:
            _separate(registers, stage, stages[number + 1 :])
        _compare(registers, stage)
    return [register.items for register in _in_order(registers)]


def _separate(registers: list[_Register], stage: int, later: Sequence[int]) -> None:
    """Moves the wires that `stage` compares into different registers, by 2x2 transposes.

    That brings other wires together in one register: those that are compared again the latest.
    """

    def next_use(bit: int) -> int:
        joined = registers[bit].wires
        return next((n for n, each in enumerate(later) if each in joined), len(later))

    bit = max((1 << n for n in range(len(registers).bit_length() - 1)), key=next_use)
    distance = registers[0].wires.index(stage)
    top = 1 << (distance.bit_length() - 1)
    for number in (n for n in range(len(registers)) if not n & bit):
        first, second = registers[number], registers[number ^ bit]
        wires = [
            second.wires[lane ^ distance] if lane & top else wire
            for lane, wire in enumerate(first.wires)
        ]
        registers[number] = _picked(first, second, wires)
        registers[number ^ bit] = _picked(first, second, [wire ^ stage for wire in wires])


def _compare(registers: list[_Register], stage: int) -> None:
    distance = next(n for n, register in enumerate(registers) if stage in register.wires)
    for number in (n for n in range(len(registers)) if n < n ^ distance):
        first, second = registers[number], registers[number ^ distance]
        partners = _picked(second, second, [wire ^ stage for wire in first.wires])
        lesser, greater = ordered(first.items, partners.items)
        wires = [min(wire, wire ^ stage) for wire in first.wires]
        registers[number] = _Register(lesser, wires)
        registers[number ^ distance] = _Register(greater, [wire ^ stage for wire in wires])


def _in_order(registers: Sequence[_Register]) -> list[_Register]:
    """Registers that hold consecutive wires, by halving."""
    if len(registers) == 1:
        return [_picked(registers[0], registers[0], sorted(registers[0].wires))]
    width = len(registers[0].wires)
    half = len(registers) * width // 2
    if len({wire & half for wire in registers[0].wires}) > 1:
        mixed, registers = registers, []
        for first, second in zip(mixed[::2], mixed[1::2], strict=True):
            wires = sorted([*first.wires, *second.wires])
            registers += [_picked(first, second, each) for each in (wires[:width], wires[width:])]
    sides = ([each for each in registers if each.wires[0] & half == side] for side in (0, half))
    return [register for side in sides for register in _in_order(side)]
