"""Dead code elimination. Every operation is pure, so whatever no result needs can go."""

from __future__ import annotations

import attrs
from iree.compiler import ir

from fusion_mlir.dialect.functions import CALL, erase_function, read_functions, write_function
from fusion_mlir.ir.graph import Graph
from fusion_mlir.passes.rules.rewriter import keeping_guards
from fusion_mlir.targets import Options


def dce(module: ir.Module, options: Options) -> None:
    """Removes the operations that no result needs, and the private functions that none calls.

    Signatures stay as they are. A requirement on sizes that only a dead operation implied becomes
    an assumption of the function.
    """
    unreached = read_functions(module)
    pending = [name for name, function in unreached.items() if function.public]
    while pending:
        if function := unreached.pop(pending.pop(), None):
            graph = without_dead_operations(function.graph)
            if graph is not function.graph:
                write_function(module, attrs.evolve(function, graph=graph))
            pending += [op.attributes["callee"] for op in graph.operations if op.name == CALL]
    for name in unreached:
        erase_function(module, name)


def without_dead_operations(graph: Graph) -> Graph:
    needed = {tensor.id for _, tensor in graph.results}
    live = []
    for op in reversed(graph.operations):
        if any(tensor.id in needed for tensor in op.outputs):
            live.append(op)
            needed.update(tensor.id for tensor in op.inputs)
    if len(live) == len(graph.operations):
        return graph
    return keeping_guards(graph, attrs.evolve(graph, operations=tuple(reversed(live))))
