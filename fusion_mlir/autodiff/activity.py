"""Activity analysis: which values depend on the variables, and on which the total depends."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Sequence

from fusion_mlir.autodiff import composites, cotangents
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.values import FOR, WHILE, Operation, Value


class Activity(enum.IntEnum):
    CONSTANT = 0
    ACTIVE = 1
    MASKED = 2  # Its cotangent will be multiplied by a local derivative, and so needs its mask.


def activities(
    operations: Iterable[Operation], given: Iterable[tuple[Value, Activity]]
) -> dict[Value, Activity]:
    """The activity of each value that is not constant."""
    found = {value: activity for value, activity in given if activity}
    for op in operations:
        if any(operands := [found.get(value, Activity.CONSTANT) for value in op.inputs]):
            if composites.loop_rule(op) is not None:
                results = [Activity.ACTIVE] * len(op.result_types)
            else:
                results = across(op, operands)[1] if op.is_control else [_of_result(op, operands)]
            pairs = zip(op.outputs, results, strict=False)
            found.update((x, each) for x, each in pairs if each and x.dtype in dtypes.INEXACT)
    return found


def _of_result(op: Operation, operands: Sequence[Activity]) -> Activity:
    if cotangents.scales(op):
        return Activity.MASKED
    return Activity.ACTIVE if cotangents.mixes(op) else max(operands)


def across(op: Operation, operands: Sequence[Activity]) -> tuple[list[Activity], list[Activity]]:
    """The activities of a control operation's parameters, at any step, and of its results."""
    parameters, count = list(operands), len(op.result_types)
    while True:
        finals = [Activity.CONSTANT] * count
        for region in op.regions:
            found = activities(region.operations, zip(region.arguments, parameters, strict=True))
            pairs = zip(region.returned, finals, strict=True)
            finals = [max(found.get(value, other), other) for value, other in pairs]
        if op.name not in (FOR, WHILE):
            return parameters, finals
        raised = list(map(max, parameters, finals))
        if raised == parameters[:count]:
            return parameters, raised
        parameters[:count] = raised


def useful(operations: Sequence[Operation], roots: Iterable[Value]) -> set[Value]:
    """The values from which floats lead to `roots`."""
    found = set(roots)
    for op in reversed(operations):
        if results := {n for n, value in enumerate(op.outputs) if value in found}:
            is_whole = not op.is_control or composites.loop_rule(op) is not None
            positions = range(len(op.inputs)) if is_whole else useful_across(op, results)[0]
            found.update(op.inputs[n] for n in positions if op.inputs[n].dtype in dtypes.INEXACT)
    return found


def useful_across(op: Operation, results: Collection[int]) -> tuple[set[int], set[int]]:
    """The positions of the parameters and of the final values that lead to these results."""
    finals, count = set(results), len(op.result_types)
    while True:
        parameters = set[int]()
        for region in op.regions:
            found = useful(region.operations, (region.returned[n] for n in finals))
            parameters.update(n for n, value in enumerate(region.arguments) if value in found)
        if op.name not in (FOR, WHILE):
            return parameters, finals
        if finals >= (carried := parameters.intersection(range(count))):
            return parameters | finals, finals
        finals |= carried
