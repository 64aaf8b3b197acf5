"""Common subexpression elimination, by value numbering."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.module import Module, rewrite_graphs
from fusion_mlir.ir.primitives import COMMUTATIVE
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.targets import Options


def cse(module: Module, options: Options) -> None:
    """Keeps only the first of equal operations.

    `x + y` equals `y + x`. Constants are compared by their bits, so 0.0 is not -0.0. Two random
    draws never merge, since each reads a key of its own.
    """
    rewrite_graphs(module, _numbered)


def _numbered(graph: Graph) -> Graph:
    seen: dict[Hashable, Sequence[Value]] = {}

    def numbered(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if op.regions:  # Loops, branches, and calls that were in the input module.
            return op.with_inputs(inputs).outputs
        operands = frozenset(inputs) if op.name in COMMUTATIVE else inputs
        key = op.name, op.attributes, operands
        return seen.get(key) or seen.setdefault(key, op.with_inputs(inputs).outputs)

    return graph.clone(numbered)
