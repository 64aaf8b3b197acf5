"""Dead code elimination. Every operation is pure, so whatever no result needs can go."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import attrs

from fusion_mlir.ir import control
from fusion_mlir.ir.graph import Graph, toposort
from fusion_mlir.ir.module import Module, map_regions
from fusion_mlir.ir.values import FOR, WHILE, Operation, Value, next_serial
from fusion_mlir.passes.rules.rewriter import keeping_guards
from fusion_mlir.targets import Options


def dce(module: Module, options: Options) -> None:
    """Removes the operations that no result needs, and the private functions that none calls.

    A loop or a branch stops carrying what nothing needs, and what it never changes. Signatures stay
    as they are. A requirement on sizes that only a dead operation implied becomes an assumption of
    the function.
    """
    for name, graph in list(module.items()):
        if "sym_visibility" in graph.attributes:
            del module[name]
        else:
            module[name] = _without_dead_operations(graph)


def _without_dead_operations(graph: Graph) -> Graph:
    if control.has_control(graph):
        return keeping_guards(graph, _without_dead_carries(graph))
    live, _ = toposort(graph.returned, graph.arguments)
    if len(live) == len(graph.operations):
        return graph
    return keeping_guards(graph, attrs.evolve(graph, operations=tuple(live)))


def _needed(graph: Graph, roots: Sequence[Value]) -> tuple[set[Value], dict[Operation, set[int]]]:
    """The values that `roots` need, and for each loop or branch the positions of its operands."""
    live, operands = set(roots), {}
    for op in reversed(graph.operations):
        if wanted := {n for n, value in enumerate(op.outputs) if value in live}:
            if op.is_control:
                operands[op] = _needed_operands(op, wanted)
            live.update(op.inputs[n] for n in operands.get(op, range(len(op.inputs))))
    return live, operands


def _needed_operands(op: Operation, results: Collection[int]) -> set[int]:
    count = len(op.result_types)
    needed = {*results} | ({0} if op.name == WHILE else set() if op.name == FOR else {count})
    while True:
        before = {n for n in needed if n < count}
        for region in op.regions:
            live, _ = _needed(region, [region.returned[n] for n in before])
            needed.update(n for n, value in enumerate(region.arguments) if value in live)
        if before == {n for n in needed if n < count}:
            return needed


def _without_dead_carries(graph: Graph) -> Graph:
    _, operands = _needed(graph, graph.returned)

    def rewrite(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if op not in operands:
            return op.with_inputs(inputs).outputs
        results = list(control.carried(op.with_inputs(inputs)))
        kept = [
            n
            for n in sorted(operands[op].intersection(range(len(results))))
            if (n == 0 and op.name == WHILE)
            or any(region.returned[n] is not region.arguments[n] for region in op.regions)
        ]

        def body(region: Graph, arguments: list[Value]) -> control.Arm:
            arguments = [x if n in kept else inputs[n] for n, x in enumerate(arguments)]
            start, mapping = next_serial(), region.inline(arguments)
            finals = [mapping[region.returned[n]] for n in kept]
            return control.Arm(start, [arguments[n] for n in kept], finals)

        if kept:
            carried = control.reopen(op, inputs, body, initial=[inputs[n] for n in kept])
            for n, value in zip(kept, carried, strict=True):
                results[n] = value
        return results

    return map_regions(graph.clone(rewrite, prune=True), _without_dead_operations)
