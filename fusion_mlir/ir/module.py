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
    module.update({name: rewrite(graph) for name, graph in module.items()})


def inline_calls(graph: Graph, keep: Callable[[Operation], bool] = lambda call: False) -> Graph:
    """Inlines every call for which `keep` is false."""
    if all(op.name != CALL or keep(op) for op in graph.operations):
        return graph
    visits, assumed = itertools.count(), dict.fromkeys(graph.assumed)

    def inlined(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if next(visits) > MAX_OPERATIONS:
            raise FormatError(f"the calls expand to over {MAX_OPERATIONS:,} operations")
        if op.name != CALL or keep(op):
            return op.with_inputs(inputs).outputs
        [callee] = op.regions
        assumed.update(dict.fromkeys(callee.assumed))
        mapping = callee.inline(inputs, inlined)
        return [mapping[value] for value in callee.returned]

    return attrs.evolve(graph.clone(inlined), assumed=tuple(assumed))
