"""Recognises update chains: a value derived from another by overwriting some elements."""

from __future__ import annotations

from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operation, Value

UPDATES = ("update_slice", "scatter", "select")
# The views that contain each element of their operand exactly once.
BIJECTIVE_VIEWS = ("reshape", "permute", "bitcast")

_LARGE_ELEMENTS = 1 << 16  # From this many elements on, a copy takes longer than a launch.
_TYPICAL_SIZE = 256


def base_of(update: Operation) -> Value:
    """The operand whose elements remain wherever the operation writes none."""
    return update.inputs[2 if update.name == "select" else 0]


def chain_of(final: Value, initial: Value | None = None) -> list[Operation] | None:
    """The path from `initial` (or any leaf) to `final`, if it has only updates and views."""
    chain = []
    while (op := final.defining_op) is not None:
        if op.name not in UPDATES and op.name not in BIJECTIVE_VIEWS:
            return None
        chain.append(op)
        final = base_of(op)
    return chain[::-1] if initial in (None, final) else None


def is_small_part(part: Size, whole: Size, *, any_whole: bool = False) -> bool:
    """Whether `part` is small enough to write in place. `any_whole` allows a small base."""
    typical = {symbol.name: _TYPICAL_SIZE for symbol in sizes.symbols_of(part, whole)}
    least = max(4 * sizes.evaluate(part, typical), 0 if any_whole else _LARGE_ELEMENTS)
    return sizes.evaluate(whole, typical) >= least


def is_sparse(chain: list[Operation], *, any_whole: bool = False) -> bool:
    """Whether a chain writes so little that updating in place beats computing a new tensor."""
    updates = [op for op in chain if op.name in UPDATES]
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
