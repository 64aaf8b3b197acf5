"""The rules of `simplify` for element-wise operations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from fusion_mlir.ir import dtypes, exponents
from fusion_mlir.ir.dtypes import FLOATS, INTEGERS, DType, Literal
from fusion_mlir.ir.folding import fold
from fusion_mlir.ir.primitives import COMMUTATIVE
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.passes.rules.rewriter import Rewriter, defined_by, literal_of

# The right operand that changes nothing. Adding 0.0 would turn -0.0 into 0.0; adding -0.0 does not.
NEUTRAL: dict[str, Callable[[DType], Any]] = {
    "add": lambda _: -0.0,
    "mul": lambda _: 1,
    "div": lambda _: 1,
    "and": lambda dtype: np.invert(dtype.type(0)),
    "max": dtypes.lowest,
    "min": dtypes.highest,
    **dict.fromkeys(("sub", "or", "xor", "shl", "shr"), lambda _: 0),
}


def fold_constants(rewriter: Rewriter, op: Operation) -> Value | None:
    """An exact operation on constants is a constant. Maths functions are left to the kernels."""
    operands = []
    for value in op.inputs:
        if (literal := literal_of(value)) is None:
            return None
        operands.append(literal)
    [result] = op.result_types
    folded = fold(op.name, [literal.scalar for literal in operands], result.dtype, exact=True)
    return None if folded is None else rewriter.full(result.shape, folded[()], result.dtype)


def fold_size(rewriter: Rewriter, op: Operation) -> Value | None:
    """A size without symbols is a constant."""
    size = op.attributes["value"]
    return rewriter.full((), size, dtypes.INT64) if isinstance(size, int) else None


@functools.cache
def _neutral(name: str, dtype: DType) -> Literal:
    return Literal.of(NEUTRAL[name](dtype), dtype)


def drop_neutral_operand(_: Rewriter, op: Operation) -> Value | None:
    """`x * 1`, `x - 0`, `x + -0.0`, `x | 0`, `x << 0`, `max(x, -inf)` and the like are `x`."""
    x, y = op.inputs
    neutral = _neutral(op.name, x.dtype)
    if literal_of(y) == neutral:
        return x
    return y if op.name in (*COMMUTATIVE, "max", "min") and literal_of(x) == neutral else None


def absorb_into_zero(_: Rewriter, op: Operation) -> Value | None:
    """`x * 0` and `x & 0` are 0, except among floats."""
    if op.result_types[0].dtype in FLOATS:
        return None
    return next((x for x in op.inputs if literal_of(x) == Literal(x.dtype, 0)), None)


def drop_repeated_operand(_: Rewriter, op: Operation) -> Value | None:
    """`max(x, x)`, `min(x, x)`, `x & x` and `x | x` are `x`."""
    x, y = op.inputs
    return x if x is y else None


def cancel_involution(_: Rewriter, op: Operation) -> Value | None:
    """`-(-x)` and `~(~x)` are `x`."""
    inner = defined_by(op.inputs[0], op.name)
    return inner.inputs[0] if inner else None


def decide_select(_: Rewriter, op: Operation) -> Value | None:
    """A select with a constant condition, or with equal branches, is one branch."""
    condition, x, y = op.inputs
    if (known := literal_of(condition)) is not None:
        return x if known.bits else y
    return x if x is y else None


def merge_casts(rewriter: Rewriter, op: Operation) -> Value | None:
    """A cast to the same dtype is removed, as is one that only widens before another cast."""
    [x], dtype = op.inputs, op.result_types[0].dtype
    if (inner := defined_by(x, "cast")) and _widens(inner.inputs[0].dtype, x.dtype):
        return rewriter.cast(inner.inputs[0], dtype)
    return x if x.dtype == dtype else None


def _widens(old: DType, new: DType) -> bool:
    """An integer must stay an integer: on the way back it wraps, where a float would saturate."""
    if old in FLOATS:
        return new in FLOATS and new.itemsize > old.itemsize
    return old == dtypes.BOOL or (new in INTEGERS and np.can_cast(old, new))


def merge_bitcasts(rewriter: Rewriter, op: Operation) -> Value | None:
    """Only the last of several bitcasts counts."""
    [x], dtype = op.inputs, op.result_types[0].dtype
    if inner := defined_by(x, "bitcast"):
        [source] = inner.inputs
        return source if source.dtype == dtype else rewriter.make("bitcast", source, dtype=dtype)
    return x if x.dtype == dtype else None


def multiply_by_reciprocal(rewriter: Rewriter, op: Operation) -> Value | None:
    """Dividing a float by a power of two is multiplying by its reciprocal, if both are normal."""
    x, y = op.inputs
    if x.dtype not in FLOATS or (divisor := literal_of(y)) is None:
        return None
    magnitude, least = abs(divisor.number), float(ml_dtypes.finfo(x.dtype).smallest_normal)
    if math.frexp(magnitude)[0] != 0.5 or not least <= magnitude <= 1 / least:
        return None
    return rewriter.make("mul", x, rewriter.full(x.shape, 1 / divisor.number, x.dtype))


def expand_power(rewriter: Rewriter, op: Operation) -> Value | None:
    """`pow` by a small whole or half literal is products, divisions and a square root."""
    x, y = op.inputs
    if (literal := literal_of(y)) is None or not exponents.is_special(literal.number):
        return None
    if literal.number % 1:
        return _half_power(rewriter, x, literal.number)
    if exponents.needs_wider_float(literal.number) if x.dtype in FLOATS else literal.number < 0:
        return None
    exponent = int(literal.number)
    if exponent == 0:
        return rewriter.full(x.shape, 1, x.dtype)
    # Where there are several roundings, 16-bit floats take them in float32.
    wide = x.dtype if exponent in (-1, 1, 2) else dtypes.accumulator(x.dtype)
    base = rewriter.cast(x, wide)
    if exponent < 0:  # Inverting last would lose the results whose reciprocal overflows.
        base = rewriter.make("div", rewriter.full(x.shape, 1, wide), base)
    power = base
    for bit in f"{abs(exponent):b}"[1:]:
        power = rewriter.make("mul", power, power)
        if bit == "1":
            power = rewriter.make("mul", power, base)
    return rewriter.cast(power, x.dtype)


def _half_power(rewriter: Rewriter, x: Value, exponent: float) -> Value:
    """Unlike `sqrt`, C's `pow` gives 0.0 for -0.0 and infinity for minus infinity."""
    make, wide = rewriter.make, dtypes.accumulator(x.dtype)
    base = rewriter.cast(x, wide)
    one, lowest, highest = (rewriter.full(x.shape, n, wide) for n in (1, -math.inf, math.inf))
    power = make("select", make("eq", base, lowest), highest, make("abs", make("sqrt", base)))
    if exponent == 1.5:
        power = make("mul", make("abs", base), power)
    elif exponent < 0:
        power = make("div", one if exponent == -0.5 else make("div", one, make("abs", base)), power)
    return rewriter.cast(power, x.dtype)
