"""Turns a sort of which only a part is read into a selection."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fusion_mlir.ir import bounds, build, sizes
from fusion_mlir.ir.graph import Graph, users_of
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.module import Module, rewrite_graphs
from fusion_mlir.ir.primitives import SORTS
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.passes.rules.rewriter import keeping_guards
from fusion_mlir.targets import Options


def select_ranks(module: Module, options: Options) -> None:
    """Replaces a sort that only slices read by a `partition` that gives just their ranks.

    That covers top-k, medians and quantiles, however they are written. For the portable lowering
    it does the reverse, and each `partition` becomes a sort.
    """
    rewrite_graphs(module, _expanded if options.portable else _narrowed)


def _expanded(graph: Graph) -> Graph:
    def rewritten(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if op.name != "partition":
            return op.with_inputs(inputs).outputs
        axis, start, count = (op.attributes[name] for name in ("axis", "start", "count"))
        with AtLocation(op.location):
            results = build.sort(inputs[0], axis, descending=op.attributes["descending"])
            if op.attributes["whole"]:
                return results
            return [build.narrow(each, axis, start, count) for each in results]

    if all(op.name != "partition" for op in graph.operations):
        return graph
    return keeping_guards(graph, graph.clone(rewritten, prune=True))


def _narrowed(graph: Graph) -> Graph:
    if not (ranks := _ranks_read(graph)):
        return graph

    def rewritten(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        given, source = op.attributes, op.inputs[0].defining_op if op.inputs else None
        with AtLocation(op.location):
            if op in ranks:
                order = {"descending": given["descending"], "whole": False}
                return build.partition(inputs[0], given["axis"], *ranks[op], **order)
            if source is not None and source in ranks:
                axis, starts = source.attributes["axis"], given["starts"]
                starts = replace(starts, axis, starts[axis] - ranks[source][0])
                return [build.slice_(inputs[0], starts, given["shape"], given["steps"])]
        return op.with_inputs(inputs).outputs

    return keeping_guards(graph, graph.clone(rewritten, prune=True))


def _ranks_read(graph: Graph) -> dict[Operation, tuple[Size, Size]]:
    """The start and the count of the ranks that are read, for each sort that is worth narrowing."""
    sorts = {op for op in graph.operations if op.name in SORTS and op.attributes.get("whole", True)}
    sorts -= {value.defining_op for value in graph.returned}
    users = users_of(graph.operations if sorts else ())
    found = {op: _hull(op, [user for x in op.outputs for user in users[x]]) for op in sorts}
    return {op: hull for op, hull in found.items() if hull is not None}


def _hull(sort: Operation, readers: Sequence[Operation]) -> tuple[Size, Size] | None:
    if {op.name for op in readers} != {"slice"}:
        return None
    axis = sort.attributes["axis"]
    length, starts, stops = sort.inputs[0].shape[axis], [], []
    for op in readers:
        first, count, step = (op.attributes[name][axis] for name in ("starts", "shape", "steps"))
        last = first + (count - 1) * step
        starts.append(first if step > 0 else last)
        stops.append((last if step > 0 else first) + 1)
    if not bounds.are_given(length, *starts, *stops):
        return None
    # An empty slice may start anywhere.
    start = sizes.minimum(sizes.maximum(functools.reduce(sizes.minimum, starts), 0), length)
    count = sizes.maximum(sizes.minimum(functools.reduce(sizes.maximum, stops), length) - start, 0)
    # A partition would now sort the ranks that it was free to leave in any order.
    share = 1 if sort.name == "sort" else 4
    is_too_many = sizes.is_nonnegative(share * count - length)
    return None if is_too_many else (start, count)
