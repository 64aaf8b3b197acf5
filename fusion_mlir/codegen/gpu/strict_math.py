"""Rewrites emitted arithmetic so that the fast-math folds of Vulkan's drivers cannot change it.

NVIDIA's driver assumes that there is no NaN and no negative zero wherever that simplifies an
expression, divides by a constant through its reciprocal, and approximates float32 quotients and
roots. Mesa 22.3 miscompares a widened 32-bit integer with a 64-bit constant.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, math

from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.machine import Machine
from fusion_mlir.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT32

_DTYPES = {"f32": FLOAT32, "f64": FLOAT64, "i64": INT64}


def make_strict(block: ir.Block, machine: Machine) -> None:
    """Rewrites the ops of `block` in place. Does nothing on targets other than Vulkan."""
    if not machine.is_vulkan or machine.zero is None:
        return
    zero = VectorValue(machine.zero, INT32, 1)
    rules = _RULES | _THROUGH_FLOAT64 if machine.target.has_float64 else _RULES
    for op in [op for op in _operations(block) if op.name in rules]:
        if (dtype := _DTYPES.get(str(op.operands[-1].type))) is None:
            continue
        operands = [VectorValue(x, dtype, 1) for x in op.operands]
        with ir.InsertionPoint(op):
            replacement = rules[op.name](op, zero, *operands)
        if replacement is not None:
            op.result.replace_all_uses_with(replacement.value)
            op.erase()


def _operations(block: ir.Block) -> Iterator[ir.Operation]:
    for view in block.operations:
        yield view.operation
        for region in view.operation.regions:
            for inner in region.blocks:
                yield from _operations(inner)


def _opaque(x: VectorValue, zero: VectorValue) -> VectorValue:
    """Hides `x` from folding by an `or` with a run-time zero.

    An `xor` would cancel that of `Machine.pin`, and NVIDIA miscompiles an `add` here.
    """
    bits = x.bits
    return (bits | zero.convert(bits.dtype)).view(x.dtype)


def _widened(x: VectorValue, zero: VectorValue) -> VectorValue:
    """A float64 quotient or root of float32 operands rounds to the exact float32 one."""
    return _opaque(x.convert(FLOAT64), zero)


def _is_nan(x: VectorValue) -> VectorValue:
    bits = x.bits
    infinity = np.array(np.inf, x.dtype).view(bits.dtype)
    return bits & int(np.iinfo(bits.dtype).max) > int(infinity)


def _compare(
    op: ir.Operation, zero: VectorValue, x: VectorValue, y: VectorValue
) -> VectorValue | None:
    """Hides an operand, or a select between the two would be folded to a min or max."""
    if op.attributes["predicate"].value == arith.CmpFPredicate.UNO:
        return _is_nan(x) if x.value == y.value else _is_nan(x) | _is_nan(y)
    side = int(x.known is None)
    op.operands[side] = _opaque((x, y)[side], zero).value
    return None


def _compare_integers(
    op: ir.Operation, zero: VectorValue, x: VectorValue, y: VectorValue
) -> VectorValue | None:
    """Compares by 32-bit halves. Opaque operands suit Mesa, but can break NVIDIA's compiler."""
    predicate = arith.CmpIPredicate(op.attributes["predicate"].value)
    if predicate in (arith.CmpIPredicate.eq, arith.CmpIPredicate.ne):
        return None
    high = [(side.unsigned >> 32).convert(UINT32) for side in (x, y)]
    low = [side.convert(UINT32) for side in (x, y)]
    by_high = arith.cmpi(predicate, *(half.value for half in high))
    by_low = arith.cmpi(arith.CmpIPredicate["u" + predicate.name[1:]], *(h.value for h in low))
    return VectorValue(arith.select(high[0].equals(high[1]).value, by_low, by_high), BOOL, 1)


def _is_visibly_zero(x: VectorValue) -> bool:
    """Whether `x` is the constant zero, or a select with a constant zero operand."""
    owner, sides = x.value.owner, [x.value]
    if not isinstance(owner, ir.Block) and owner.name == "arith.select":
        sides = list(owner.operands)[1:]
    return any(VectorValue(side, x.dtype, 1).known == 0 for side in sides)


def _add_or_multiply(op: ir.Operation, zero: VectorValue, x: VectorValue, y: VectorValue) -> None:
    """Hides operands so that `x + 0`, `x * 0` and `x - x` are not folded."""
    if _is_visibly_zero(x):
        op.operands[0] = _opaque(x, zero).value
    if _is_visibly_zero(y) or (op.name == "arith.subf" and x.value == y.value):
        op.operands[1] = _opaque(y, zero).value


def _select(
    op: ir.Operation, zero: VectorValue, _: VectorValue, x: VectorValue, y: VectorValue
) -> None:
    """Hides a negative zero, or a choice between it and 0.0 would be folded to one of them."""
    for position, side in ((1, x), (2, y)):
        if side.known == 0 and np.signbit(side.known):
            op.operands[position] = _opaque(side, zero).value


def _divide(op: ir.Operation, zero: VectorValue, x: VectorValue, y: VectorValue) -> VectorValue:
    dividend = _widened(x, zero) if _is_visibly_zero(x) else x.convert(FLOAT64)
    return (dividend / _widened(y, zero)).convert(x.dtype)


def _root(op: ir.Operation, zero: VectorValue, x: VectorValue) -> VectorValue:
    return _widened(x, zero).map(math.sqrt).convert(x.dtype)


_RULES: dict[str, Callable[..., VectorValue | None]] = {
    "arith.cmpf": _compare,
    "arith.cmpi": _compare_integers,
    "arith.select": _select,
    "arith.addf": _add_or_multiply,
    "arith.subf": _add_or_multiply,
    "arith.mulf": _add_or_multiply,
}
_THROUGH_FLOAT64: dict[str, Callable[..., VectorValue | None]] = {
    "arith.divf": _divide,
    "math.sqrt": _root,
}
