"""Common subexpression elimination, by value numbering."""

from __future__ import annotations

from collections.abc import Hashable

import attrs
from iree.compiler import ir

from fusion_mlir.dialect.functions import rewrite_graphs
from fusion_mlir.ir.descriptions import Operation, TensorDescription
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import COMMUTATIVE
from fusion_mlir.targets import Options


def cse(module: ir.Module, options: Options) -> None:
    """Keeps only the first of equal operations.

    `x + y` equals `y + x`. Constants are compared by their bits, so 0.0 is not -0.0. Two random
    draws never merge, since each reads a key of its own.
    """
    rewrite_graphs(module, without_repeats)


def without_repeats(graph: Graph) -> Graph:
    first: dict[Hashable, Operation] = {}
    replaced: dict[int, TensorDescription] = {}
    for op in graph.operations:
        inputs = tuple([replaced.get(tensor.id, tensor) for tensor in op.inputs])
        ids = [tensor.id for tensor in inputs]
        key = (op.name, op.attributes, *(sorted(ids) if op.name in COMMUTATIVE else ids))
        if earlier := first.get(key):
            replaced.update(zip((t.id for t in op.outputs), earlier.outputs, strict=True))
        else:
            first[key] = Operation(op.name, inputs, op.outputs, op.attributes, op.location)
    if not replaced:
        return graph
    results = tuple((name, replaced.get(tensor.id, tensor)) for name, tensor in graph.results)
    return attrs.evolve(graph, operations=tuple(first.values()), results=results)
