"""If-conversion: runs both arms of a cheap branch, and selects between their results."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.ir import bounds, build, sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.module import Module, rewrite_graphs
from fusion_mlir.ir.primitives import VIEWS
from fusion_mlir.ir.updates import UPDATES
from fusion_mlir.ir.values import IF, Operation, Value
from fusion_mlir.kernels.terms import arithmetic_cost
from fusion_mlir.passes.control.inlining import inline_flat, owners_of
from fusion_mlir.targets import Options

_MAX_ELEMENTS = 16
# In instructions. A mispredicted branch costs about the first; vector lanes share the second.
_MAX_COST, _MAX_COST_IN_VECTORS = 24, 400


def convert_branches(module: Module, options: Options) -> None:
    """Replaces each `if` whose arms compute a few numbers by both arms and a `select`."""
    rewrite_graphs(module, without_branches)


def without_branches(graph: Graph, *, in_vectors: bool = False) -> Graph:
    """`in_vectors` admits costlier arms, and arms that write to arrays, as masked stores."""
    if all(op.name != IF for op in graph.operations):
        return graph
    made: list[Value] = []

    def rewrite(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if op.name != IF:
            return op.with_inputs(inputs).outputs
        arms = [without_branches(x, in_vectors=True) if in_vectors else x for x in op.regions]
        limit = _MAX_COST_IN_VECTORS if in_vectors else _MAX_COST
        costs = [_cost(arm, in_vectors) for arm in arms]
        if None in costs or sum(filter(None, costs)) > limit:
            return op.with_inputs(inputs).outputs
        with AtLocation(op.location):
            return _selected(arms, inputs, made)

    return graph.clone(rewrite).extended(made)  # For their checks.


def _is_small(value: Value) -> bool:
    return sizes.is_nonnegative(_MAX_ELEMENTS - value.size)


def _updated_in_place(arm: Graph) -> set[int]:
    """The carried arrays that the arm leaves alone, or changes only by updates."""
    pairs = enumerate(zip(arm.returned, arm.arguments, strict=False))
    unchanged = {n for n, (final, initial) in pairs if final is initial and initial.shape}
    return unchanged | {*owners_of(arm).values()}


def _cost(arm: Graph, may_write: bool) -> int | None:
    """The instructions that running the arm in vain would waste; None if it must not run so."""
    owners, in_place, cost = owners_of(arm), _updated_in_place(arm), 0
    if not all(_is_small(final) or n in in_place for n, final in enumerate(arm.returned)):
        return None
    for op in arm.operations:
        if op.regions or (op.outputs[0] in owners and not may_write):
            return None
        if op.outputs[0] in owners and op.name not in UPDATES:
            if op.name != "reshape":
                return None
        elif op.inputs and op.name not in VIEWS:
            touched = op.inputs[1:] if op.name in (*UPDATES, "gather") else op.inputs
            if not all(map(_is_small, touched)):
                return None
            cost += arithmetic_cost(op.name) * bounds.typical(touched[0].size)
    return cost


def _selected(arms: Sequence[Graph], inputs: Sequence[Value], made: list[Value]) -> list[Value]:
    count = len(arms[0].writes)
    results = list(inputs[:count])
    for arm, taken in zip(arms, (inputs[count], ~inputs[count]), strict=True):
        # Where this arm is taken, the other has left `results` as they were.
        arguments = [new if new.shape else old for new, old in zip(results, inputs, strict=False)]
        mapping = inline_flat(arm, [*arguments, *inputs[count:]], taken)
        made += mapping.values()
        in_place = _updated_in_place(arm)
        for n, final in enumerate(map(mapping.__getitem__, arm.returned)):
            if n in in_place:
                results[n] = final
            elif final is not inputs[n]:
                results[n] = build.select(taken, final, results[n])
    return results
