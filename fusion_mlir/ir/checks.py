"""The run-time checks of operations that are `checked`, as ordinary primitives."""

from __future__ import annotations

import itertools

import attrs

from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.sizes import Size, is_less
from fusion_mlir.ir.updates import chain_of
from fusion_mlir.ir.values import Operation, Value, constant


def is_checked(op: Operation) -> bool:
    return bool(op.attributes.get("checked"))


def checks_in(op: Operation) -> list[Operation]:
    """The operation if it is checked; for a loop or a branch, the checked ones inside it."""
    if op.is_control:
        return [each for region in op.regions for each in region.walk() if is_checked(each)]
    return [op] if is_checked(op) else []


def independent_checks(graph: Graph) -> list[Operation]:
    """The checked operations that can run before the graph updates any input."""
    inputs = dict(graph.parameters)
    chains = (chain_of(final, inputs[name]) or () for name, final in graph.writes)
    dependent: set[Operation | None] = {op for chain in chains for op in chain}
    for op in graph.operations:
        if any(value.defining_op in dependent for value in op.inputs):
            dependent.add(op)
    checked = filter(
        is_checked, itertools.takewhile(lambda op: not op.is_control, graph.operations)
    )
    return [op for op in checked if op.inputs[1].defining_op not in dependent]


def error_of(op: Operation) -> tuple[str, str]:
    """The name of the exception that a checked operation raises, and its message."""
    if op.name == "check":
        return op.attributes["error"], op.attributes["message"]
    size = op.inputs[0].shape[op.attributes["axis"]]
    return "IndexError", f"an index is out of range for an axis of size {size}"


def with_explicit_check(
    op: Operation, inputs: tuple[Value, ...], condition: Value | None = None
) -> Operation:
    """The operation on `inputs`, checked only by a `check`, and only if `condition` holds."""
    copy = op.with_inputs(inputs)
    if not is_checked(op) or (op.name == "check" and condition is None):
        return copy
    x, tested, *rest = inputs
    passed = ~failure(copy) if condition is None else ~(failure(copy) & condition)
    if op.name == "check":
        return op.with_inputs((x, passed))
    tested = build.check(tested, passed, *error_of(op))
    unchecked = Attributes({**op.attributes, "checked": False})
    return attrs.evolve(op, inputs=(x, tested, *rest), attributes=unchecked)


def failure(op: Operation) -> Value:
    """A bool of rank 0: whether the operation's check fails."""
    with AtLocation(op.location):
        if op.name == "check" and op.inputs[1].size == 1:
            return ~op.inputs[1].reshape(())
        flags = _violations(op)
        if flags.size == 1 and is_less(0, op.inputs[1].size):
            return flags.reshape(())
        if not is_less(0, flags.size):
            flags = build.pad(flags, [0], [1], False)  # A maximum needs an element.
        failed = build.reduce(flags.astype(dtypes.INT32), [0], "max", keepdims=False) > 0
        if is_less(0, count := op.inputs[1].size):
            return failed
        return failed & (constant(count, dtypes.INT64) > 0)  # An empty broadcast uses no index.


def _violations(op: Operation) -> Value:
    """Which elements of the condition, or which indices, are bad, as a vector."""
    tested = op.inputs[1]
    while (view := tested.defining_op) and view.name in ("broadcast", "reshape", "permute"):
        tested = view.inputs[0]
    if op.name == "check":
        return ~tested.reshape([tested.size])
    wide = tested.astype(dtypes.INT64).reshape([tested.size])
    size: Size = op.inputs[0].shape[op.attributes["axis"]]
    return wide.astype(dtypes.UINT64) >= size  # A negative index is a very large one.
