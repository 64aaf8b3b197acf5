"""Merges symbols that a guard makes equal, so that the passes see that the shapes agree."""

from __future__ import annotations

import functools

import attrs

from fusion_mlir.ir import sizes
from fusion_mlir.ir.descriptions import TensorDescription
from fusion_mlir.ir.graph import Graph, Named
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.ir.specs import TensorSpec


def merge_symbols(graph: Graph) -> Graph:
    """A graph that is the same wherever the guards of `graph` hold."""
    values: dict[Symbol, Size] = {}
    for guard in graph.guards:
        if guard.relation == "==":
            found = _isolate(sizes.substitute(guard.left - guard.right, values))
            values = {old: sizes.substitute(new, found) for old, new in values.items()} | found
    return _substitute(graph, values) if values else graph


def _isolate(zero: Size) -> dict[Symbol, Size]:
    """One symbol of `zero == 0`, as a size in the others."""
    for symbol in sorted(sizes.symbols_of(zero), key=lambda symbol: symbol.name, reverse=True):
        slope, rest = sizes.linear_in(zero, symbol) or (0, 0)
        if isinstance(slope, int) and symbol not in sizes.symbols_of(rest):
            value = sizes.exact_quotient(-rest, slope)
            if value is not None and sizes.is_nonnegative(value):
                return {symbol: value}
    return {}


def _substitute(graph: Graph, values: dict[Symbol, Size]) -> Graph:
    @functools.cache
    def replaced(tensor: TensorDescription) -> TensorDescription:
        shape = [sizes.substitute(size, values) for size in tensor.shape]
        return TensorDescription(tensor.id, TensorSpec(shape, tensor.dtype))

    def named(tensors: Named) -> Named:
        return tuple((name, replaced(tensor)) for name, tensor in tensors)

    operations = tuple(
        attrs.evolve(
            op,
            inputs=tuple(map(replaced, op.inputs)),
            outputs=tuple(map(replaced, op.outputs)),
            attributes=op.attributes.substitute(values),
        )
        for op in graph.operations
    )
    assumed = (
        Guard(sizes.substitute(g.left, values), g.relation, sizes.substitute(g.right, values))
        for g in graph.assumed
    )
    return attrs.evolve(
        graph,
        parameters=named(graph.parameters),
        operations=operations,
        results=named(graph.results),
        assumed=tuple(guard for guard in assumed if not guard.verdict()),
    )
