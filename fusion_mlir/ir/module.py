"""The typed form of a `fusion` module, on which the passes work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from fusion_mlir.errors import FormatError
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.values import CALL, Operation, Value

# The entry points, by name. A called function is held as the region of each call to it.
Module: TypeAlias = dict[str, Graph]

MAX_OPERATIONS = 2_000_000


def rewrite_graphs(module: Module, rewrite: Callable[[Graph], Graph]) -> None:
    """Rewrites each function, after the regions of its loops and branches."""
    module.update({name: bottom_up(graph, rewrite) for name, graph in module.items()})


def bottom_up(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    return rewrite(map_regions(graph, lambda region: bottom_up(region, rewrite)))


def map_regions(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """The graph with `change` made to the regions of its own loops and branches."""

    def changed(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        regions = tuple(map(change, op.regions)) if op.is_control else op.regions
        return attrs.evolve(op, inputs=inputs, regions=regions).outputs

    return graph.clone(changed) if any(op.is_control for op in graph.operations) else graph


def inline_calls(graph: Graph, keep: Callable[[Operation], bool] = lambda call: False) -> Graph:
    """Inlines every call for which `keep` is false."""
    if all(op.name != CALL or keep(op) for op in graph.walk()):
        return graph
    visits, assumed = itertools.count(), dict.fromkeys(graph.assumed)

    def inlined(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if next(visits) > MAX_OPERATIONS:
            raise FormatError(f"the calls expand to over {MAX_OPERATIONS:,} operations")
        if op.is_control:
            regions = tuple(region.clone(inlined) for region in op.regions)
            return attrs.evolve(op, inputs=inputs, regions=regions).outputs
        if op.name != CALL or keep(op):
            return op.with_inputs(inputs).outputs
        [callee] = op.regions
        assumed.update(dict.fromkeys(callee.assumed))
        return callee.apply(inputs, inlined)

    return attrs.evolve(graph.clone(inlined), assumed=tuple(assumed))
