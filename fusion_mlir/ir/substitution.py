"""Replaces symbolic sizes throughout a graph."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import attrs

from fusion_mlir.ir import sizes
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.sizes import LoopIndex, Size, Symbol
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Operation, Value


def substitute_guard(guard: Guard, values: Mapping[Symbol, Size]) -> Guard:
    left, right = (sizes.substitute(side, values) for side in (guard.left, guard.right))
    return Guard(left, guard.relation, right, guard.origin)


def substitute_sizes(graph: Graph, values: Mapping[Symbol, Size]) -> Graph:
    """The graph with `values` for those symbols. Assumptions that become true are dropped."""
    return _substituted(graph, values, {})


def _substituted(graph: Graph, values: Mapping[Symbol, Size], callees: dict[int, Graph]) -> Graph:
    @functools.cache
    def spec(old: TensorSpec) -> TensorSpec:
        return TensorSpec([sizes.substitute(size, values) for size in old.shape], old.dtype)

    def region(old: Graph) -> Graph:
        if id(old) not in callees:
            is_affected = not values.keys().isdisjoint(old.symbols)
            callees[id(old)] = _substituted(old, values, callees) if is_affected else old
        return callees[id(old)]

    def operation(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        types, attributes = tuple(map(spec, op.result_types)), op.attributes.substitute(values)
        if (index := op.index) is None or attributes["count"] == index.count:
            regions = tuple(map(region, op.regions))
        else:
            inner = {**values, index: attrs.evolve(index, count=attributes["count"]).expr}
            regions = tuple(substitute_sizes(each, inner) for each in op.regions)
        return Operation(op.name, inputs, types, attributes, op.location, regions).outputs

    assumed = (substitute_guard(guard, values) for guard in graph.assumed)
    return attrs.evolve(
        graph.clone(operation, [Value(spec(value.spec)) for value in graph.arguments]),
        assumed=tuple(guard for guard in assumed if not guard.verdict()),
        attributes=graph.attributes.substitute(values),
    )


def with_index(op: Operation, index: LoopIndex) -> Operation:
    """The loop with another name or count for its index."""
    assert op.index is not None
    return attrs.evolve(
        op,
        attributes=Attributes({**op.attributes, "index": index.name, "count": index.count}),
        regions=tuple(substitute_sizes(region, {op.index: index.expr}) for region in op.regions),
    )


def with_short_indices(graph: Graph, taken: frozenset[str] = frozenset()) -> Graph:
    """Names each loop's index by its depth, so that equal programs give equal graphs."""
    if not any(op.is_control for op in graph.operations):
        return graph
    taken |= {symbol.name for symbol in graph.symbols}
    name = next(name for depth in itertools.count() if (name := f"i{depth}") not in taken)

    def renamed(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if not op.is_control:
            return op.with_inputs(inputs).outputs
        # Inner loops go first, as one of them may have this name now.
        inner = taken if op.index is None else taken | {name}
        op = attrs.evolve(op, regions=tuple(with_short_indices(r, inner) for r in op.regions))
        op = op if op.index is None else with_index(op, attrs.evolve(op.index, name=name))
        return op.with_inputs(inputs).outputs

    return graph.clone(renamed)


def merge_symbols(graph: Graph) -> Graph:
    """Unifies the symbols that a guard makes equal, so that the passes see that shapes agree."""
    values = solutions(graph.guards)
    return _without_clipping(substitute_sizes(graph, values) if values else graph)


def solutions(
    guards: Iterable[Guard], known: Mapping[Symbol, Size] | None = None
) -> dict[Symbol, Size]:
    """The symbols that the equalities give in terms of the others, with those `known` before."""
    values = dict(known or {})
    for guard in guards:
        if guard.relation == "==":
            found = _solve(sizes.substitute(guard.left - guard.right, values))
            values = {old: sizes.substitute(new, found) for old, new in values.items()} | found
    return values


def _without_clipping(graph: Graph) -> Graph:
    """`x[:n]` has `min(n, size)` elements. If a guard makes that `n`, it is `n` everywhere."""
    for guard in graph.guards if graph.symbols else ():
        for clipped, length in ((guard.left, guard.right), (guard.right, guard.left)):
            for size in sizes.symbols_of(clipped) - sizes.symbols_of(length):
                if guard.relation == "==" and clipped == sizes.minimum(size.expr, length):
                    spare = Symbol(f"{size.name}%spare")
                    graph = substitute_sizes(graph, {size: length + spare.expr})
                    graph = substitute_sizes(graph, {spare: size.expr - length})
                    assumed = (*graph.assumed, Guard(length, "<=", size.expr))
                    return _without_clipping(attrs.evolve(graph, assumed=assumed))
    return graph


def _solve(zero: Size) -> dict[Symbol, Size]:
    """Solves `zero == 0` for one symbol, in terms of the others."""
    for symbol in sorted(sizes.symbols_of(zero), key=lambda symbol: symbol.name, reverse=True):
        coefficient, rest = sizes.linear_in(zero, symbol) or (0, 0)
        if isinstance(coefficient, int) and symbol not in sizes.symbols_of(rest):
            value = sizes.exact_quotient(-rest, coefficient)
            if value is not None and sizes.is_nonnegative(value):
                return {symbol: value}
    return {}
