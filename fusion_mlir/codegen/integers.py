"""The integer operations that need guards to give NumPy's values and never trap."""

from __future__ import annotations

from fusion_mlir.codegen.lanes import VectorValue, at_most, select
from fusion_mlir.codegen.machine import while_any
from fusion_mlir.ir.dtypes import FLOAT32, FLOAT64, SIGNED


def divide(x: VectorValue, y: VectorValue) -> VectorValue:
    """Rounds toward zero. `x / 0` is 0 and `MIN / -1` wraps."""
    quotient = _quotient(x, _safe_divisor(y))
    if x.dtype in SIGNED:
        quotient = select(y.equals(-1), -x, quotient)
    return select(y.equals(0), 0, quotient)


def remainder(x: VectorValue, y: VectorValue) -> VectorValue:
    """Has the sign of `x`. `x % 0` is 0."""
    divisor = _safe_divisor(y)
    return x - _quotient(x, divisor) * divisor


def gcd(x: VectorValue, y: VectorValue) -> VectorValue:
    """Euclid's algorithm with the least remainder, until every lane is done."""

    def step(larger: VectorValue, smaller: VectorValue) -> list[VectorValue]:
        rest = remainder(larger, smaller)
        return [select(smaller.equals(0), larger, smaller), at_most(rest, smaller - rest)]

    state = [abs(x).unsigned, abs(y).unsigned]
    return while_any(lambda _, smaller: smaller.differs(0), step, state)[0].view(x.dtype)


def _safe_divisor(y: VectorValue) -> VectorValue:
    """`y`, with 1 for the divisors that can trap."""
    if (known := y.known) is not None:
        return y.like(1) if known in (0, -1) else y
    return select((y + 1).unsigned <= 1 if y.dtype in SIGNED else y.equals(0), 1, y)


def _quotient(x: VectorValue, y: VectorValue) -> VectorValue:
    if x.width == 1 or x.dtype.itemsize == 8 or y.known is not None:
        return x / y
    # CPUs have vector division only for floats. With spare bits, the truncated quotient is exact.
    wide = FLOAT64 if x.dtype.itemsize == 4 else FLOAT32
    return (x.convert(wide) / y.convert(wide)).convert(x.dtype)


def shift_left(x: VectorValue, count: VectorValue) -> VectorValue:
    """0 for a count that is negative or not below the width."""
    return select(count.unsigned < 8 * x.dtype.itemsize, x << count, 0)


def shift_right(x: VectorValue, count: VectorValue) -> VectorValue:
    """A count that is negative or not below the width shifts every bit out."""
    bits = 8 * x.dtype.itemsize
    if x.dtype in SIGNED:
        return x >> at_most(count.unsigned, bits - 1)
    return select(count < bits, x >> count, 0)


def power(x: VectorValue, y: VectorValue) -> VectorValue:
    """By repeated squaring, which wraps. A negative power rounds toward zero."""
    if (known := y.known) is not None and known >= 0:
        result = x.like(1)
        for digit in f"{known:b}":
            result = result * result * x if digit == "1" else result * result
        return result

    def step(result: VectorValue, square: VectorValue, rest: VectorValue) -> list[VectorValue]:
        return [select((rest & 1).differs(0), result * square, result), square * square, rest >> 1]

    # Only 1 and -1 survive a negative power, and for them only its parity matters.
    count = select(y < 0, y & 1, y) if x.dtype in SIGNED else y
    result, _, _ = while_any(lambda _, __, rest: rest.differs(0), step, [x.like(1), x, count])
    return select((y < 0) & abs(x).differs(1), 0, result) if x.dtype in SIGNED else result
