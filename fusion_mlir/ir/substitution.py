"""Replaces symbolic sizes throughout a graph."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import attrs

from fusion_mlir.ir import sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Operation, Value


def substitute_guard(guard: Guard, values: Mapping[Symbol, Size]) -> Guard:
    left, right = (sizes.substitute(side, values) for side in (guard.left, guard.right))
    return Guard(left, guard.relation, right)


def substitute_sizes(graph: Graph, values: Mapping[Symbol, Size]) -> Graph:
    """The graph with `values` for those symbols. Assumptions that become true are dropped."""

    @functools.cache
    def spec(old: TensorSpec) -> TensorSpec:
        return TensorSpec([sizes.substitute(size, values) for size in old.shape], old.dtype)

    def operation(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        types, attributes = tuple(map(spec, op.result_types)), op.attributes.substitute(values)
        regions = tuple(substitute_sizes(region, values) for region in op.regions)
        return Operation(op.name, inputs, types, attributes, op.location, regions).outputs

    assumed = (substitute_guard(guard, values) for guard in graph.assumed)
    return attrs.evolve(
        graph.clone(operation, [Value(spec(value.spec)) for value in graph.arguments]),
        assumed=tuple(guard for guard in assumed if not guard.verdict()),
        attributes=graph.attributes.substitute(values),
    )


def merge_symbols(graph: Graph) -> Graph:
    """Unifies the symbols that a guard makes equal, so that the passes see that shapes agree."""
    values: dict[Symbol, Size] = {}
    for guard in graph.guards:
        if guard.relation == "==":
            found = _solve(sizes.substitute(guard.left - guard.right, values))
            values = {old: sizes.substitute(new, found) for old, new in values.items()} | found
    return substitute_sizes(graph, values) if values else graph


def _solve(zero: Size) -> dict[Symbol, Size]:
    """Solves `zero == 0` for one symbol, in terms of the others."""
    for symbol in sorted(sizes.symbols_of(zero), key=lambda symbol: symbol.name, reverse=True):
        coefficient, rest = sizes.linear_in(zero, symbol) or (0, 0)
        if isinstance(coefficient, int) and symbol not in sizes.symbols_of(rest):
            value = sizes.exact_quotient(-rest, coefficient)
            if value is not None and sizes.is_nonnegative(value):
                return {symbol: value}
    return {}
