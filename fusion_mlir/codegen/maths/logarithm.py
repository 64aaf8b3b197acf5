"""Logarithms and inverse hyperbolic functions, all by way of `x = m * 2**e` with `m` near 1."""

from __future__ import annotations

import math

from fusion_mlir.codegen.lanes import VectorValue, select, times_sign
from fusion_mlir.codegen.machine import Machine
from fusion_mlir.codegen.maths import coefficients, pairs
from fusion_mlir.codegen.maths.exponential import LN2
from fusion_mlir.codegen.maths.floats import decompose, fraction_bits, polynomial
from fusion_mlir.codegen.maths.pairs import Pair


def _log_near_one(machine: Machine, m: VectorValue) -> VectorValue:
    f = machine.pin(m - 1)
    if m.dtype in coefficients.LOG1P:
        return machine.fma(f * f, polynomial(machine, f, coefficients.LOG1P), f)
    # A division saves 13 terms: log(m) = 2 atanh(s). Writing 2s as f - s f damps the error of s.
    s = f / (m + 1)
    square = s * s
    return machine.fma(
        s, machine.fma(square, polynomial(machine, square, coefficients.ATANH), -f), f
    )


def log(machine: Machine, x: VectorValue) -> VectorValue:
    """The natural logarithm."""
    m, e = decompose(machine, x)
    return machine.fma(e, LN2, machine.pin(_log_near_one(machine, m)))


def log2(machine: Machine, x: VectorValue) -> VectorValue:
    """The logarithm to base 2; exact for powers of two."""
    m, e = decompose(machine, x)
    return machine.fma(_log_near_one(machine, m), 1 / LN2, e)


def log10(machine: Machine, x: VectorValue) -> VectorValue:
    """The logarithm to base 10; exact for powers of ten, which takes extra precision."""
    m, e = decompose(machine, x)
    result = pairs.multiply(machine, precise_log(machine, m, e), Pair.of(coefficients.LOG10_E, x))
    return select(abs(e) < math.inf, result.rounded(), e)


def precise_log(machine: Machine, m: VectorValue, e: VectorValue) -> Pair:
    """`log(m * 2**e)` with about 11 more bits than the dtype has, for a finite `e`."""
    f = machine.pin(m - 1)
    divisor = pairs.ordered_sum(machine, m.like(2), f)
    inverse = 1 / divisor.high
    ratio = machine.fence(f * inverse)
    error = machine.fma(-ratio, divisor.low, pairs.residual(machine, f, ratio, divisor.high))
    s = Pair(ratio, error * inverse)

    square = pairs.multiply(machine, s, s)
    tail = machine.fence(square.high * polynomial(machine, square.high, coefficients.ATANH_TAIL))
    series = pairs.add(machine, Pair.of(coefficients.TWO_THIRDS, m), Pair(tail, m.like(-0.0)))
    cubic = pairs.multiply(machine, pairs.multiply(machine, square, s), series)
    near_one = pairs.add(machine, Pair(s.high * 2, s.low * 2), cubic)

    high, low = coefficients.LN2[m.dtype]
    return pairs.ordered_sum(machine, *pairs.add(machine, Pair(e * high, e * low), near_one))


def log1p(machine: Machine, x: VectorValue) -> VectorValue:
    """`log(1 + x)`."""
    x = machine.fence(x)
    rounded = machine.pin(x + 1)
    lost = machine.pin(x - machine.pin(rounded - 1))
    # Nothing is lost at -1, and at infinity `lost` is NaN: the comparison skips both.
    result = log(machine, rounded) + select(abs(lost) > 0, lost / rounded, 0)
    return select(x.equals(0), x, result)


def _log_of_root_sum(machine: Machine, x: VectorValue, excess: VectorValue) -> VectorValue:
    """`log(x + sqrt(x*x ± 1))`, given that sum less 1. For a large `x` the sum is `2x`."""
    large = x > 2.0 ** (fraction_bits(x) + 2)
    return log1p(machine, select(large, x, excess)) + select(large, x.like(LN2), 0)


def asinh(machine: Machine, x: VectorValue) -> VectorValue:
    """The inverse hyperbolic sine."""
    size = abs(x)
    excess = machine.fma(size, size / (1 + machine.sqrt(machine.fma(size, size, 1))), size)
    return times_sign(_log_of_root_sum(machine, size, excess), x)


def acosh(machine: Machine, x: VectorValue) -> VectorValue:
    """The inverse hyperbolic cosine."""
    above = machine.pin(x - 1)
    excess = above + machine.sqrt(machine.fma(above, above, above + above))
    return select(x < 1, math.nan, _log_of_root_sum(machine, x, excess))


def atanh(machine: Machine, x: VectorValue) -> VectorValue:
    """The inverse hyperbolic tangent."""
    size = abs(x)
    return times_sign(log1p(machine, (size + size) / (1 - size)) * 0.5, x)
