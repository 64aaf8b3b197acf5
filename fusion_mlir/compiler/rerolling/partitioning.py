"""Partitions a long graph where it repeats, so that an unrolled loop becomes a few small graphs.

A loop of equal iterations is cut into long segments, which keep their fusion. One whose iterations
differ, such as a loop over the rows of a triangle, is cut into statements with symbolic sizes.
A huge graph in which not even statements repeat is cut into single operations.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusion_mlir.compiler.rerolling import concatenation, sharing
from fusion_mlir.compiler.rerolling.segments import (
    Segment,
    is_rematerialisable,
    last_uses,
    split_graph,
    typical_bytes,
)
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.primitives import MATHS, PRIMITIVES, Family
from fusion_mlir.ir.values import Operation, Value

# In operations. A cut ends fusion and costs a call, so anything shorter is left whole.
LONG_GRAPH = 2000
_MIN_SEGMENT = 200
_MAX_SEGMENT = 4000
_CONTEXT = 12  # Two positions match if this many operations that follow them do.

_WRITES = ("update_slice", "scatter")
_KERNEL_ROOTS = {
    *_WRITES, *(name for name, each in PRIMITIVES.items() if each.family is Family.COLLECTIVE)
}  # fmt: skip
# The cost of a compile, in units of what one more operation adds: a few milliseconds.
_COST_PER_GRAPH, _COST_PER_KERNEL, _COST_PER_FUNCTION = 100, 40, 4
# Statements run slower than long segments, so they must save most of a large compile cost.
_LOW_COST, _MEDIUM_COST, _HIGH_COST = 3000, 6000, 12_000
_MIN_SAVING = 2
_DENSE_EXTENT = 8
_LARGE_BYTES, _SMALL_SHARE = 1 << 20, 32
_MAX_USES_PER_STATEMENT = 32  # Uses of one primitive on one line; any more suggest a loop.
_MAX_KERNELS_PER_STATEMENT = 2


class Partition(NamedTuple):
    segments: list[Segment]
    results: list[Value]  # For each result of the whole graph, the value that holds it.


def partition(graph: Graph, *, host_updates: bool = False) -> Partition | None:
    """The segments of a graph that would be slow to compile, if they repeat enough.

    `host_updates` says that the host can apply a slice update in place, between segments.
    """
    best, cost = None, _compile_cost([graph])
    if cost <= _LOW_COST and len(graph.operations) < LONG_GRAPH:
        return None
    graph = concatenation.concats_to_updates(graph)
    if len(graph.operations) >= LONG_GRAPH and len(cuts := _periodic_cuts(graph)) > 1:
        segments, results = split_graph(
            graph, cuts, lambda op: host_updates and _is_small_write(op)
        )
        segments = sharing.across_numbers(segments)
        if 2 * sum(len(each.operations) for each in _distinct(segments)) < len(graph.operations):
            best, cost = Partition(segments, results), _compile_cost(_distinct(segments))
    threshold = _LOW_COST if best is None else _MEDIUM_COST
    if any(map(_is_dense_product, graph.operations)):
        threshold = _HIGH_COST
    for find_cuts, limit in ((_statement_cuts, threshold), (_operation_cuts, _HIGH_COST)):
        if cost > limit:
            segments, results = split_graph(graph, find_cuts(graph), lambda _: host_updates)
            segments = sharing.across_sizes(segments)
            if _MIN_SAVING * (less := _compile_cost(_distinct(segments))) < cost:
                best, cost = Partition(segments, results), less
    return best


def _is_small_write(update: Operation) -> bool:
    """Such as `frames[t] = u`, where a kernel would copy all the other frames in each segment."""
    base, part = map(typical_bytes, update.inputs)
    return base >= max(_LARGE_BYTES, _SMALL_SHARE * part)


def _is_dense_product(op: Operation) -> bool:
    """For these, static sizes and fusion are worth a longer compile."""
    if op.name != "matmul":
        return op.name == "conv"
    extents = (*op.outputs[0].shape[-2:], op.inputs[0].shape[-1])
    return not any(isinstance(size, int) and size < _DENSE_EXTENT for size in extents)


def _distinct(segments: Sequence[Segment]) -> list[Graph]:
    return list({id(segment.graph): segment.graph for segment in segments}.values())


def _compile_cost(graphs: Iterable[Graph]) -> int:
    """Equal kernels are compiled once, so the layers of a network count little."""
    total = 0
    for graph in graphs:
        kernels = {
            (op.name, op.attributes, *(value.spec for value in op.inputs))
            for op in graph.operations
            if op.name in _KERNEL_ROOTS
        }
        total += _COST_PER_GRAPH + len(graph.operations) + _COST_PER_KERNEL * len(kernels)
        total += _COST_PER_FUNCTION * sum(op.name in MATHS for op in graph.operations)
    return total


def _operation_cuts(graph: Graph) -> list[int]:
    return [
        position + 1 for position, op in enumerate(graph.operations) if not is_rematerialisable(op)
    ][:-1]


def _statement_cuts(graph: Graph) -> list[int]:
    """Where to cut: after each write, and where the program comes back to an earlier line."""
    cuts = [0]
    lines: dict[tuple[str, int], None] = {}
    uses = collections.Counter[tuple[Location, str]]()
    end, has_written = 0, False
    for position, op in enumerate(graph.operations):
        if is_rematerialisable(op):
            continue
        line = op.location.file, op.location.line
        is_back = line in lines and line != next(reversed(lines))
        most = _MAX_KERNELS_PER_STATEMENT if op.name in _KERNEL_ROOTS else _MAX_USES_PER_STATEMENT
        if has_written or is_back or uses[op.location, op.name] == most:
            cuts.append(end)
            lines.clear()
            uses.clear()
        lines[line] = None
        uses[op.location, op.name] += 1
        end, has_written = position + 1, op.name in _WRITES
    return cuts[1:]


def _periodic_cuts(graph: Graph) -> list[int]:
    """Where to cut: where the last cut's context recurs, or else where few bytes are live."""
    tokens = [
        hash((op.name, op.location, op.outputs[0].spec, tuple(v.spec for v in op.inputs)))
        for op in graph.operations
    ]
    contexts = [hash(tuple(tokens[n : n + _CONTEXT])) for n in range(len(tokens))]
    counts = collections.Counter(contexts)
    live = _live_bytes(graph)
    cuts = [0]
    while (earliest := cuts[-1] + _MIN_SEGMENT) < len(contexts):
        window = range(earliest, min(cuts[-1] + _MAX_SEGMENT, len(contexts)))
        matches = (n for n in window if contexts[n] == contexts[cuts[-1]])
        if len(cuts) == 1 or (cut := next(matches, None)) is None:
            repeated = [n for n in window if counts[contexts[n]] > 2]
            cut = min(repeated, key=live.__getitem__, default=window.stop)
        cuts.append(cut)
    return [cut for cut in cuts[1:] if cut < len(contexts)]


def _live_bytes(graph: Graph) -> list[int]:
    """For each operation, about how much would have to be stored if a segment began with it."""
    last = last_uses(graph)
    changes = [0] * (len(graph.operations) + 2)
    for position, op in enumerate(graph.operations):
        for value in () if is_rematerialisable(op) else op.outputs:
            nbytes = typical_bytes(value)
            changes[position + 1] += nbytes
            changes[last.get(value, position) + 1] -= nbytes
    return list(itertools.accumulate(changes))
