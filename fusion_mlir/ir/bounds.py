"""Bounds on a size over all steps of the loops around it, in terms of the other symbols."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection

from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Atom, Call, Expr, LoopIndex, Size

# The value that cost estimates assume for a symbolic size.
TYPICAL_SIZE = 256
# The names that start so are of sizes that are bound to data while recording, and of capacities.
DATA_SIZE, CAPACITY = "data.", "capacity."


def from_data(*found: Size) -> bool:
    """Whether no call's shapes decide these sizes, nor the counts of the loops that they are in."""
    return any(
        symbol.name.startswith((DATA_SIZE, CAPACITY))
        or (isinstance(symbol, LoopIndex) and from_data(symbol.count))
        for symbol in sizes.symbols_of(*found)
    )


def without_data_names(message: str) -> str:
    """Those names differ from trace to trace, and mean nothing to the user."""
    return re.sub(r"'(data|i)\.\d+'", "?", message)


def loop_indices(*found: Size) -> list[LoopIndex]:
    """Those that occur in the sizes, each before the ones that its count depends on."""
    indices = (symbol for symbol in sizes.symbols_of(*found) if isinstance(symbol, LoopIndex))
    return sorted(indices, key=lambda index: (-sizes.nesting_depth(index), index.name))


def are_given(*found: Size) -> bool:
    """Whether the sizes are known when a call begins: they need no data and no loop's index."""
    return not from_data(*found) and not loop_indices(*found)


def lower_bound(size: Size, keep: Collection[LoopIndex] = ()) -> Size:
    """A size that is never above `size`, and has no loop index but those to `keep`."""
    while indices := [index for index in loop_indices(size) if index not in keep]:
        size = _lower(size, indices[0])
    return size


def upper_bound(size: Size, keep: Collection[LoopIndex] = ()) -> Size:
    return -lower_bound(-size, keep)


def capacity(size: Size) -> Size:
    """Enough elements for `size` at every step."""
    return sizes.maximum(upper_bound(size), 0) if loop_indices(size) else size


def midway(size: Size) -> Size:
    """`size` at the middle step of each loop."""
    while indices := loop_indices(size):
        size = sizes.substitute(size, {indices[0]: indices[0].count // 2})
    return size


def typical(size: Size) -> int:
    """The value of `size` midway through its loops, with `TYPICAL_SIZE` for each other symbol."""
    size = midway(size)
    return sizes.evaluate(size, {symbol.name: TYPICAL_SIZE for symbol in sizes.symbols_of(size)})


@functools.lru_cache(4096)
def _lower(size: Size, index: LoopIndex) -> Size:
    if not isinstance(size, Expr) or index not in size.symbols:
        return size
    calls = (atom for atom in size.atoms if isinstance(atom, Call) and index in atom.symbols)
    atom = next(calls, index)
    parts = sizes.linear_in(size, atom)
    if parts is None or index in sizes.symbols_of(parts[0]):
        return _lower_by_intervals(size, index)
    scale, rest = parts
    rises, falls = sizes.is_nonnegative(scale), sizes.is_nonnegative(-scale)
    if not isinstance(atom, Call):
        last = rest + scale * (index.count - 1)
        return rest if rises else last if falls else sizes.minimum(rest, last)
    if not (rises or falls or index in sizes.symbols_of(rest)):
        return sizes.minimum(*(rest + scale * end for end in _interval(atom, index)))
    if atom.function != "floordiv":
        takes_larger = rises if atom.function == "max" else falls
        sides = (_lower(rest + scale * side, index) for side in (atom.left, atom.right))
        return (sizes.maximum if takes_larger else sizes.minimum)(*sides)
    if not (isinstance(scale, int) and isinstance(divisor := atom.right, int)):
        return _lower_by_intervals(size, index)
    dividend = atom.left - divisor + 1 if rises else atom.left
    return sizes.ceildiv(_lower(rest * divisor + scale * dividend, index), divisor)


def _lower_by_intervals(size: Expr, index: LoopIndex) -> Size:
    """Bounds each term by itself, which is coarse, but always possible."""
    lows = []
    for monomial, coefficient in size.terms:
        if coefficient < 0 and all(sizes.is_nonnegative(atom.expr) for atom in monomial):
            lows.append(coefficient * sizes.product(_interval(x, index)[1] for x in monomial))
            continue
        ends: list[Size] = [coefficient]
        for atom in monomial:
            products = [end * factor for end in ends for factor in _interval(atom, index)]
            ends = [functools.reduce(f, products) for f in (sizes.minimum, sizes.maximum)]
        lows.append(ends[0])
    return sizes.total(lows)


def _interval(atom: Atom, index: LoopIndex) -> tuple[Size, Size]:
    if index not in atom.symbols:
        return atom.expr, atom.expr
    if not isinstance(atom, Call):
        return 0, sizes.maximum(index.count - 1, 0)
    if atom.function != "floordiv":
        return _lower(atom.expr, index), -_lower(-atom.expr, index)
    low, high = _lower(atom.left, index), -_lower(-atom.left, index)
    if index in sizes.symbols_of(atom.right):
        return sizes.minimum(low, 0), sizes.maximum(high, 0)
    return low // atom.right, high // atom.right
