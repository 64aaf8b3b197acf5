"""If. It is decided at compile time where its condition is known, and else at each call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fusion_mlir.errors import FusionError
from fusion_mlir.frontends.onnx import known, subgraphs
from fusion_mlir.frontends.onnx.subgraphs import Recorded, Subgraph
from fusion_mlir.frontends.onnx.table import one_of, operator
from fusion_mlir.ir import bounds, build, control, data_sizes, dtypes, sizes
from fusion_mlir.ir.graph import toposort
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.values import IF, Value, constant


@operator("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    one_of("the dtype of the condition", condition.dtype, dtypes.BOOL)
    condition = known.scalar(condition, "the condition")
    if (taken := known.constant_value(condition)) is not None:
        return tuple((then_branch if taken else else_branch).record())
    try:
        arms = [subgraphs.record(branch) for branch in (then_branch, else_branch)]
    except FusionError as error:
        role = f"a branch cannot be recorded ({subgraphs.first_line(error)}), so the condition"
        raise known.NotConstantError(role, condition) from None
    first, second = ([(x.ndim, x.dtype) for x in arm.outputs] for arm in arms)
    if first != second:
        role = "its branches differ in the ranks or dtypes of their outputs, so the condition"
        raise known.NotConstantError(role, condition)
    # Each call would check the guards of both branches, which defeats such a condition.
    if any(arm.guards for arm in arms) and _depends_only_on_sizes(condition):
        role = "a branch is valid only for some sizes, so the condition"
        raise known.NotConstantError(role, condition)
    with AtLocation(then_branch.location):
        return _branch(condition, arms)


def _depends_only_on_sizes(x: Value) -> bool:
    operations, leaves = toposort([x])
    symbols = (symbol.expr for op in operations for symbol in op.symbols)
    return all(leaf.data is not None for leaf in leaves) and not bounds.from_data(*symbols)


def _branch(condition: Value, arms: Sequence[Recorded]) -> tuple[Value, ...]:
    """An axis on which the branches differ is padded, and its size is one more result."""
    shapes = list(zip(*([x.shape for x in arm.outputs] for arm in arms), strict=True))
    rooms = [
        tuple(
            sizes.maximum(_bound(a, arms[0]), _bound(b, arms[1]))
            for a, b in zip(*pair, strict=True)
        )
        for pair in shapes
    ]
    padded = [
        (position, axis)
        for position, (room, (one, other)) in enumerate(zip(rooms, shapes, strict=True))
        for axis, size in enumerate(room)
        if not size == one[axis] == other[axis]
    ]
    regions = []
    for arm in arms:
        finals = list(map(_padded, arm.outputs, rooms))
        finals += [constant(arm.outputs[n].shape[axis], dtypes.INT64) for n, axis in padded]
        regions.append(arm.arm([Value(x.spec) for x in finals], finals))
    initial = [control.unset(x.spec) for x in regions[0].finals]
    results = list(control.close(IF, initial, regions, selector=condition))
    for (n, axis), length in zip(padded, results[len(rooms) :], strict=True):
        results[n] = build.narrow(results[n], axis, 0, data_sizes.bind(length, rooms[n][axis]))
    return tuple(results[: len(rooms)])


def _bound(size: Size, arm: Recorded) -> Size:
    """The most that a size can be, whatever the branch takes from the data."""
    own = {binding.index for binding in arm.scope.bindings}
    while inner := own & sizes.symbols_of(size):
        counts = (index.count for index in inner)
        size = bounds.upper_bound(size, set(bounds.loop_indices(size, *counts)) - own)
    return size


def _padded(x: Value, room: Shape) -> Value:
    if x.shape == room:
        return x
    return build.update_slice(build.full(room, 0, x.dtype), x, [0] * x.ndim)
