"""Finds the values that only widen large, narrow arrays: dequantised weights, above all.

Storing one would waste memory, and the time to read it. Those who read it compute it instead.
"""

from __future__ import annotations

from collections.abc import Iterable

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.primitives import MATHS, Family
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.kernels.indices import estimate

# A smaller value stays in the cache in any dtype.
_MIN_ELEMENTS = 1 << 16
_UNPACKING = ("and", "shr", "shl")


def widened_values(operations: Iterable[Operation], arrays: Iterable[Value]) -> set[Value]:
    """What cheap operations make of `arrays` alone, from a widening cast or an unpacking on."""
    known, widened = set(arrays), set[Value]()
    for op in operations:
        if op.regions or op.name == "scalar" or not known.issuperset(op.inputs):
            continue
        known.update(op.outputs)
        if is_widening(op, widened):
            widened.update(op.outputs)
    return widened


def is_widening(op: Operation, widened: set[Value]) -> bool:
    """Whether `op` starts to widen something, or goes on from a value in `widened`."""
    if op.regions:
        return False
    [result, *_] = op.result_types
    if op.name == "cast" and (op.inputs[0].dtype, result.dtype) == (dtypes.INT8, dtypes.INT32):
        return True  # Dot products take bytes at any size.
    if estimate(result.size) < _MIN_ELEMENTS:
        return False
    return _is_cheap(op) and (_widens(op) or not widened.isdisjoint(op.inputs))


def _widens(op: Operation) -> bool:
    [result] = op.result_types
    if op.name == "cast":
        return result.dtype.itemsize > op.inputs[0].dtype.itemsize
    return op.name in _UNPACKING and result.dtype in dtypes.INTEGERS


def _is_cheap(op: Operation) -> bool:
    family = op.family
    if op.name == "cast" and op.inputs[0].dtype in dtypes.FLOATS:  # Else it quantises.
        return op.result_types[0].dtype in dtypes.FLOATS
    if family is Family.ELEMENTWISE:
        return op.name not in (*MATHS, "rem")
    return family is Family.MOVEMENT and op.name != "gather"
