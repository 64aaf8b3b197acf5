"""Dead code elimination. Every operation is pure, so whatever no result needs can go."""

from __future__ import annotations

import attrs

from fusion_mlir.ir.graph import Graph, toposort
from fusion_mlir.ir.module import Module
from fusion_mlir.passes.rules.rewriter import keeping_guards
from fusion_mlir.targets import Options


def dce(module: Module, options: Options) -> None:
    """Removes the operations that no result needs, and the private functions that none calls.

    Signatures stay as they are. A requirement on sizes that only a dead operation implied becomes
    an assumption of the function.
    """
    for name, graph in list(module.items()):
        if "sym_visibility" in graph.attributes:
            del module[name]
        else:
            module[name] = without_dead_operations(graph)


def without_dead_operations(graph: Graph) -> Graph:
    live, _ = toposort(graph.returned, graph.arguments)
    if len(live) == len(graph.operations):
        return graph
    return keeping_guards(graph, attrs.evolve(graph, operations=tuple(live)))
