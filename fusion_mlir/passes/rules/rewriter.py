"""Applies local rules to a graph, in one sweep from its inputs to its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from fusion_mlir.ir.dtypes import DType, Literal, Number
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.module import Module, rewrite_graphs
from fusion_mlir.ir.sizes import Shape
from fusion_mlir.ir.values import Operation, Value, new_operation

# Given an operation, a rule returns what replaces its results, or None where it does not apply.
Rule: TypeAlias = Callable[["Rewriter", Operation], Value | Sequence[Value] | None]

# The limit on nested rewrites, which bounds the work per operation and the stack.
_MAX_DEPTH = 32


class Rewriter:
    """Builds operations for rules, and rewrites those in turn, so that one sweep is enough."""

    def __init__(self, rules_for: Callable[[Operation], Sequence[Rule]]) -> None:
        self._rules_for = rules_for
        self._location = Location("")
        self._depth = 0
        self.changed = False

    def visit(self, op: Operation) -> Sequence[Value]:
        self._location = op.location
        for rule in self._rules_for(op) if self._depth < _MAX_DEPTH else ():
            self._depth += 1
            replacement = rule(self, op)
            self._depth -= 1
            if replacement is not None:
                self.changed = True
                return [replacement] if isinstance(replacement, Value) else replacement
        return op.outputs

    def make(self, name: str, /, *inputs: Value, **attributes: Any) -> Value:
        """One primitive, at the location of the operation that is being replaced."""
        [value] = self.visit(new_operation(name, inputs, attributes, self._location))
        return value

    def plain(self, name: str, /, *inputs: Value, **attributes: Any) -> Value:
        """Like `make`, but no rule is applied to it."""
        return new_operation(name, inputs, attributes, self._location).outputs[0]

    def reshape(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.make("reshape", x, shape=shape)

    def permute(self, x: Value, axes: Sequence[int]) -> Value:
        return x if list(axes) == sorted(axes) else self.make("permute", x, axes=tuple(axes))

    def broadcast(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.make("broadcast", x, shape=shape)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.make("cast", x, dtype=dtype)

    def splat(self, scalar: Value, shape: Shape) -> Value:
        return self.broadcast(self.reshape(scalar, (1,) * len(shape)), shape)

    def full(self, shape: Shape, number: Number, dtype: DType) -> Value:
        return self.splat(self.make("constant", value=Literal.of(number, dtype)), shape)


def defined_by(value: Value, name: str) -> Operation | None:
    op = value.defining_op
    return op if op is not None and op.name == name else None


def splatted(value: Value) -> Value | None:
    """The operand of rank 0, if `value` is a splat as `Rewriter.splat` builds it."""
    for name in ("broadcast", "reshape"):
        if op := defined_by(value, name):
            [value] = op.inputs
    return None if value.shape else value


def literal_of(value: Value) -> Literal | None:
    """The literal, if `value` is a constant splat."""
    if (scalar := splatted(value)) is not None and (op := defined_by(scalar, "constant")):
        literal: Literal = op.attributes["value"]
        return literal
    return None


def rewrite_by_rules(module: Module, rules_for: Callable[[Operation], Sequence[Rule]]) -> None:
    """`apply_rules`, to each function and region of the module."""
    rewrite_graphs(module, lambda graph: apply_rules(graph, rules_for))


def apply_rules(graph: Graph, rules_for: Callable[[Operation], Sequence[Rule]]) -> Graph:
    """The rewritten graph without its dead operations; `graph` itself if no rule applied."""
    if not any(map(rules_for, graph.operations)):
        return graph
    rewriter = Rewriter(rules_for)

    def rewritten(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        results = rewriter.visit(op.with_inputs(inputs))
        assert tuple([v.spec for v in results]) == op.result_types, f"a rule made {results} of {op}"
        return results

    new = graph.clone(rewritten, prune=True)
    return keeping_guards(graph, new) if rewriter.changed else graph


def keeping_guards(old: Graph, new: Graph) -> Graph:
    """`new`, with an assumption for each guard that only the removed operations implied."""
    if not old.guards:
        return new
    lost = [guard for guard in old.guards if guard not in new.guards]
    return attrs.evolve(new, assumed=(*new.assumed, *lost)) if lost else new
