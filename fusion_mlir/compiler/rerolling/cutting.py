"""Cuts a long graph where it repeats, so that an unrolled loop becomes a few small graphs.

A loop whose steps are alike is cut into long pieces, which keep their fusion. One whose steps
differ, such as a loop over the rows of a triangle, is cut into statements with symbolic sizes.
A huge graph in which not even statements repeat is cut into single operations.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusion_mlir.compiler.rerolling import concatenation, sharing
from fusion_mlir.compiler.rerolling.pieces import (
    Piece,
    is_free,
    last_uses,
    take_apart,
    typical_bytes,
)
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.primitives import MATHS, PRIMITIVES, Family
from fusion_mlir.ir.values import Operation, Value

# In operations. A cut ends fusion and costs a call, so shorter graphs and pieces are left whole.
LONG_GRAPH = 2000
_SHORTEST_PIECE = 200
_LONGEST_PIECE = 4000
_CONTEXT = 12  # Two places are alike if this many operations that follow them are.

_WRITES = ("update_slice", "scatter")
_ENDING_KERNELS = {
    *_WRITES, *(name for name, each in PRIMITIVES.items() if each.family is Family.COLLECTIVE)
}  # fmt: skip
# The effort of a compile, in units of what one more operation adds: a few milliseconds.
_EFFORT_PER_GRAPH, _EFFORT_PER_KERNEL, _EFFORT_PER_FUNCTION = 100, 40, 4
# Statements run slower than long pieces, so they must save most of an effort that is large.
_MODEST_EFFORT, _FAIR_EFFORT, _GREAT_EFFORT = 3000, 6000, 12_000
_LEAST_SAVING = 2
_DENSE_EXTENT = 8
_LARGE_BYTES, _SMALL_SHARE = 1 << 20, 32
_LONGEST_STATEMENT = 32  # Uses of one primitive on one line; any more suggest a loop.
_MOST_KERNELS_IN_A_STATEMENT = 2


class Cut(NamedTuple):
    pieces: list[Piece]
    results: list[Value]  # The value under which each result of the whole is given.


def cut(graph: Graph, *, patching: bool = False) -> Cut | None:
    """The pieces of a graph that would be slow to compile, if they repeat enough.

    `patching` says that whatever runs them can write a part of a tensor in place.
    """
    best, effort = None, _effort([graph])
    if effort <= _MODEST_EFFORT and len(graph.operations) < LONG_GRAPH:
        return None
    graph = concatenation.written_stepwise(graph)
    if len(graph.operations) >= LONG_GRAPH and len(places := _periods(graph)) > 1:
        pieces, results = take_apart(graph, places, lambda op: patching and _is_small_write(op))
        pieces = sharing.across_numbers(pieces)
        if 2 * sum(len(each.operations) for each in _distinct(pieces)) < len(graph.operations):
            best, effort = Cut(pieces, results), _effort(_distinct(pieces))
    patience = _MODEST_EFFORT if best is None else _FAIR_EFFORT
    if any(map(_is_dense_product, graph.operations)):
        patience = _GREAT_EFFORT
    for find_places, tolerated in ((_statements, patience), (_operations, _GREAT_EFFORT)):
        if effort > tolerated:
            pieces, results = take_apart(graph, find_places(graph), lambda _: patching)
            pieces = sharing.across_sizes(pieces)
            if _LEAST_SAVING * (less := _effort(_distinct(pieces))) < effort:
                best, effort = Cut(pieces, results), less
    return best


def _is_small_write(update: Operation) -> bool:
    """Such as `frames[t] = u`, where a kernel would copy all the other frames once a piece."""
    base, part = map(typical_bytes, update.inputs)
    return base >= max(_LARGE_BYTES, _SMALL_SHARE * part)


def _is_dense_product(op: Operation) -> bool:
    """Networks are made of these, and fixed sizes and fusion repay them a longer compile."""
    if op.name != "matmul":
        return op.name == "conv"
    extents = (*op.outputs[0].shape[-2:], op.inputs[0].shape[-1])
    return not any(isinstance(size, int) and size < _DENSE_EXTENT for size in extents)


def _distinct(pieces: Sequence[Piece]) -> list[Graph]:
    return list({id(piece.graph): piece.graph for piece in pieces}.values())


def _effort(graphs: Iterable[Graph]) -> int:
    """Equal kernels are compiled once, so the layers of a network count little."""
    total = 0
    for graph in graphs:
        kernels = {
            (op.name, op.attributes, *(tensor.spec for tensor in op.inputs))
            for op in graph.operations
            if op.name in _ENDING_KERNELS
        }
        total += _EFFORT_PER_GRAPH + len(graph.operations) + _EFFORT_PER_KERNEL * len(kernels)
        total += _EFFORT_PER_FUNCTION * sum(op.name in MATHS for op in graph.operations)
    return total


def _operations(graph: Graph) -> list[int]:
    return [position + 1 for position, op in enumerate(graph.operations) if not is_free(op)][:-1]


def _statements(graph: Graph) -> list[int]:
    """Where to cut: after each write, and where the program comes back to an earlier line."""
    places = [0]
    lines: dict[tuple[str, int], None] = {}
    uses = collections.Counter[tuple[Location, str]]()
    end, has_written = 0, False
    for position, op in enumerate(graph.operations):
        if is_free(op):
            continue
        line = op.location.file, op.location.line
        is_back = line in lines and line != next(reversed(lines))
        most = _MOST_KERNELS_IN_A_STATEMENT if op.name in _ENDING_KERNELS else _LONGEST_STATEMENT
        if has_written or is_back or uses[op.location, op.name] == most:
            places.append(end)
            lines.clear()
            uses.clear()
        lines[line] = None
        uses[op.location, op.name] += 1
        end, has_written = position + 1, op.name in _WRITES
    return places[1:]


def _periods(graph: Graph) -> list[int]:
    """Where to cut: at a place like that of the last cut, or else where little is alive."""
    tokens = [
        hash((op.name, op.location, op.outputs[0].spec, tuple(t.spec for t in op.inputs)))
        for op in graph.operations
    ]
    looks = [hash(tuple(tokens[n : n + _CONTEXT])) for n in range(len(tokens))]
    counts = collections.Counter(looks)
    live = _live_bytes(graph)
    places = [0]
    while (earliest := places[-1] + _SHORTEST_PIECE) < len(looks):
        window = range(earliest, min(places[-1] + _LONGEST_PIECE, len(looks)))
        alike = (n for n in window if looks[n] == looks[places[-1]])
        if len(places) == 1 or (place := next(alike, None)) is None:
            repeated = [n for n in window if counts[looks[n]] > 2]
            place = min(repeated, key=live.__getitem__, default=window.stop)
        places.append(place)
    return [place for place in places[1:] if place < len(looks)]


def _live_bytes(graph: Graph) -> list[int]:
    """For each operation, about how much would have to be stored if a piece began with it."""
    last = last_uses(graph)
    changes = [0] * (len(graph.operations) + 2)
    for position, op in enumerate(graph.operations):
        for tensor in () if is_free(op) else op.outputs:
            nbytes = typical_bytes(tensor)
            changes[position + 1] += nbytes
            changes[last.get(tensor, position) + 1] -= nbytes
    return list(itertools.accumulate(changes))
