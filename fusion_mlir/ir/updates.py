"""Recognises update chains: a value derived from another by overwriting some elements."""

from __future__ import annotations

from fusion_mlir.ir import bounds
from fusion_mlir.ir.sizes import Size, symbols_of
from fusion_mlir.ir.values import Operation, Value

UPDATES = ("update_slice", "store", "scatter", "select")
# The views that contain each element of their operand exactly once.
BIJECTIVE_VIEWS = ("reshape", "permute", "bitcast")

_LARGE_ELEMENTS = 1 << 16  # From this many elements on, a copy takes longer than a launch.


def base_of(update: Operation) -> Value:
    """The operand whose elements remain wherever the operation writes none."""
    return update.inputs[2 if update.name == "select" else 0]


def versions_of(final: Value, initial: Value | None = None) -> list[Value] | None:
    """The values after `initial` (or any leaf) up to `final`, if each is an update or a view.

    A loop or a branch updates the values that it carries.
    """
    versions = []
    while (op := final.defining_op) is not None:
        if op.name not in UPDATES and op.name not in BIJECTIVE_VIEWS and not op.is_control:
            return None
        versions.append(final)
        final = op.inputs[final.index] if op.is_control else base_of(op)
    return versions[::-1] if initial in (None, final) else None


def chain_of(final: Value, initial: Value | None = None) -> list[Operation] | None:
    """The operations that make `versions_of`."""
    versions = versions_of(final, initial)
    return None if versions is None else [v.defining_op for v in versions if v.defining_op]


def is_small_part(part: Size, whole: Size, *, any_whole: bool = False) -> bool:
    """Whether `part` is small enough to write in place. `any_whole` allows a small base."""
    # Sizes of their own, such as a cache's capacity and the tokens of a step, may have any ratio.
    own = [each for each in symbols_of(part) ^ symbols_of(whole) if each.limit is None]
    least = max(0 if own else 4 * bounds.typical(part), 0 if any_whole else _LARGE_ELEMENTS)
    return bounds.typical(whole) >= least


def is_sparse(chain: list[Operation], *, any_whole: bool = False) -> bool:
    """Whether a chain writes so little that updating in place beats computing a new tensor."""
    updates = [op for op in chain if op.name in UPDATES]
    if any(op.is_control for op in chain):
        return False
    parts = ((_innermost_part(op).size, op.outputs[0].size) for op in updates)
    return bool(updates) and all(is_small_part(*each, any_whole=any_whole) for each in parts)


def _innermost_part(update: Operation) -> Value:
    """The value assigned, looking through one nested update of a view."""
    part = update.inputs[1 if update.name == "select" else -1]
    op = part.defining_op
    while op is not None and op.name in BIJECTIVE_VIEWS:
        op = op.inputs[0].defining_op
    is_nested = (
        update.name != "select" and op is not None and op.name in ("update_slice", "scatter")
    )
    return op.inputs[-1] if op is not None and is_nested else part
