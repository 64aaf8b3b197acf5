"""Applies local rules to a graph, in one sweep from its inputs to its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from fusion_mlir.dialect.functions import CALL
from fusion_mlir.ir import guards
from fusion_mlir.ir.descriptions import Attributes, Operation, TensorDescription
from fusion_mlir.ir.dtypes import DType, Literal, Number
from fusion_mlir.ir.graph import Graph, toposort
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.primitives import PRIMITIVES
from fusion_mlir.ir.sizes import Shape
from fusion_mlir.ir.values import Step, Value

# A rule is given a step, and gives what replaces its results, or None where it does not apply.
Rule: TypeAlias = Callable[["Rewriter", Step], Value | Sequence[Value] | None]

# Rules that lead to rules stop at this depth, which bounds the work per step and the stack.
_DEEPEST = 32


class Rewriter:
    """Makes new steps for rules. The rules apply to those in turn, so one sweep is enough."""

    def __init__(self, rules_for: Callable[[Step], Sequence[Rule]]) -> None:
        self._rules_for = rules_for
        self._location = Location("")
        self._depth = 0
        self.changed = False

    def visit(self, step: Step) -> Sequence[Value]:
        self._location = step.location
        for rule in self._rules_for(step) if self._depth < _DEEPEST else ():
            self._depth += 1
            replacement = rule(self, step)
            self._depth -= 1
            if replacement is not None:
                self.changed = True
                return [replacement] if isinstance(replacement, Value) else replacement
        return [Value(spec, step, index) for index, spec in enumerate(step.results)]

    def make(self, name: str, /, *inputs: Value, **attributes: Any) -> Value:
        """One primitive, at the origin of the step that is being replaced."""
        results = PRIMITIVES[name].infer([value.spec for value in inputs], attributes)
        [value] = self.visit(
            Step(name, inputs, tuple(results), Attributes(attributes), self._location)
        )
        return value

    def reshape(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.make("reshape", x, shape=shape)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.make("broadcast", x, shape=shape)

    def splat(self, scalar: Value, shape: Shape) -> Value:
        return self.broadcast(self.reshape(scalar, (1,) * len(shape)), shape)

    def full(self, shape: Shape, number: Number, dtype: DType) -> Value:
        return self.splat(self.make("constant", value=Literal.of(number, dtype)), shape)


def defined_by(value: Value, name: str) -> Step | None:
    return value.step if value.step is not None and value.step.name == name else None


def splatted(value: Value) -> Value | None:
    """The value of rank 0 that `value` repeats, if it is one that `Rewriter.splat` could make."""
    for name in ("broadcast", "reshape"):
        if step := defined_by(value, name):
            [value] = step.inputs
    return None if value.shape else value


def literal_of(value: Value) -> Literal | None:
    """The constant that every element of `value` is."""
    if (scalar := splatted(value)) is not None and (step := defined_by(scalar, "constant")):
        literal: Literal = step.attributes["value"]
        return literal
    return None


def apply_rules(graph: Graph, rules_for: Callable[[Step], Sequence[Rule]]) -> Graph:
    """The rewritten graph without its dead operations; `graph` itself if no rule applied."""
    arguments = {Value(tensor.spec): tensor for _, tensor in graph.parameters + graph.weights}
    values = {tensor.id: value for value, tensor in arguments.items()}
    rewriter = Rewriter(rules_for)
    with guards.assuming():  # Shuts out a trace that may be going on around this compile.
        for op in graph.operations:
            inputs = tuple([values[tensor.id] for tensor in op.inputs])
            specs = tuple([tensor.spec for tensor in op.outputs])
            results = rewriter.visit(Step(op.name, inputs, specs, op.attributes, op.location))
            for tensor, value in zip(op.outputs, results, strict=True):
                assert value.spec == tensor.spec, f"a rule made {value.spec} of {op}"
                values[tensor.id] = value
    if not rewriter.changed:
        return graph
    outputs = {name: values[tensor.id] for name, tensor in graph.results}
    return keeping_guards(graph, _with_outputs(graph, arguments, outputs))


def _with_outputs(
    graph: Graph, arguments: dict[Value, TensorDescription], outputs: dict[str, Value]
) -> Graph:
    made: dict[Step, tuple[TensorDescription, ...]] = {}

    def described(value: Value) -> TensorDescription:
        return arguments[value] if value.step is None else made[value.step][value.index]

    operations = []
    count = 1 + max((tensor.id for tensor in arguments.values()), default=-1)
    for step in toposort(outputs.values(), arguments)[0]:
        made[step] = tuple(TensorDescription(count + n, s) for n, s in enumerate(step.results))
        count += len(step.results)
        inputs = tuple(map(described, step.inputs))
        operations.append(Operation(step.name, inputs, made[step], step.attributes, step.location))
    results = tuple((name, described(value)) for name, value in outputs.items())
    return attrs.evolve(graph, operations=tuple(operations), results=results)


def keeping_guards(old: Graph, new: Graph) -> Graph:
    """`new`, which now states what only the vanished operations of `old` required of sizes."""
    if not (required := _implied_guards(old)):
        return new
    kept = {*new.assumed, *_implied_guards(new)}
    return attrs.evolve(new, assumed=(*new.assumed, *(g for g in required if g not in kept)))


def _implied_guards(graph: Graph) -> tuple[Guard, ...]:
    primitives = tuple(op for op in graph.operations if op.name != CALL)
    return attrs.evolve(graph, operations=primitives, assumed=()).guards
