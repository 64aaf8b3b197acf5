"""Recognises a computation that has been recorded twice."""

from __future__ import annotations

from fusion_mlir.ir import guards
from fusion_mlir.ir.values import Value


def same_value(first: Value, second: Value) -> bool:
    """Whether two values are the same computation, as when `x < 0` is written twice.

    Under the JIT, that may take guards that sizes are equal.
    """
    pending, seen, sizes = [(first, second)], set(), []
    while pending:
        pair = x, y = pending.pop()
        if x is y or pair in seen:
            continue
        seen.add(pair)
        one, other = x.defining_op, y.defining_op
        if one is None or other is None or x.index != y.index or one.name != other.name:
            return False
        if one.name == "size":
            sizes.append((one.attributes["value"], other.attributes["value"]))
        elif one.attributes != other.attributes or one.regions != other.regions:
            return False
        else:
            pending.extend(zip(one.inputs, other.inputs, strict=True))
    return all(guards.holds(left, "==", right) for left, right in sizes)
