"""Logarithms and inverse hyperbolic functions, all by way of `x = m * 2**e` with `m` near 1."""

from __future__ import annotations

import math

from fusion_mlir.codegen.lanes import VectorValue, select, times_sign
from fusion_mlir.codegen.machine import Machine
from fusion_mlir.codegen.maths import coefficients, double_word
from fusion_mlir.codegen.maths.double_word import DoubleWord
from fusion_mlir.codegen.maths.exponential import LN2
from fusion_mlir.codegen.maths.floats import decompose, fraction_bits, polynomial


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
    result = double_word.multiply(
        machine, precise_log(machine, m, e), DoubleWord.of(coefficients.LOG10_E, x)
    )
    return select(abs(e) < math.inf, result.rounded(), e)


def precise_log(machine: Machine, m: VectorValue, e: VectorValue) -> DoubleWord:
    """`log(m * 2**e)` with about 11 more bits than the dtype has, for a finite `e`."""
    f = machine.pin(m - 1)
    divisor = double_word.fast_two_sum(machine, m.like(2), f)
    inverse = 1 / divisor.high
    ratio = machine.fence(f * inverse)
    error = machine.fma(-ratio, divisor.low, double_word.residual(machine, f, ratio, divisor.high))
    s = DoubleWord(ratio, error * inverse)

    square = double_word.multiply(machine, s, s)
    tail = machine.fence(square.high * polynomial(machine, square.high, coefficients.ATANH_TAIL))
    series = double_word.add(
        machine, DoubleWord.of(coefficients.TWO_THIRDS, m), DoubleWord(tail, m.like(-0.0))
    )
    cubic = double_word.multiply(machine, double_word.multiply(machine, square, s), series)
    near_one = double_word.add(machine, DoubleWord(s.high * 2, s.low * 2), cubic)

    high, low = coefficients.LN2[m.dtype]
    return double_word.fast_two_sum(
        machine, *double_word.add(machine, DoubleWord(e * high, e * low), near_one)
    )


def log1p(machine: Machine, x: VectorValue) -> VectorValue:
    """`log(1 + x)`."""
    x = machine.fence(x)
    rounded = machine.pin(x + 1)
    error = machine.pin(x - machine.pin(rounded - 1))
    # The error is 0 at -1 and NaN at infinity: the comparison skips both.
    result = log(machine, rounded) + select(abs(error) > 0, error / rounded, 0)
    return select(x.equals(0), x, result)


def _log_of_root_sum(machine: Machine, x: VectorValue, excess: VectorValue) -> VectorValue:
    """`log(x + sqrt(x*x ± 1))`, given that sum less 1. For a large `x` the sum is `2x`."""
    large = x > 2.0 ** (fraction_bits(x) + 2)
    return log1p(machine, select(large, x, excess)) + select(large, x.like(LN2), 0)


def asinh(machine: Machine, x: VectorValue) -> VectorValue:
    """The inverse hyperbolic sine."""
    magnitude = abs(x)
    excess = machine.fma(
        magnitude, magnitude / (1 + machine.sqrt(machine.fma(magnitude, magnitude, 1))), magnitude
    )
    return times_sign(_log_of_root_sum(machine, magnitude, excess), x)


def acosh(machine: Machine, x: VectorValue) -> VectorValue:
    """The inverse hyperbolic cosine."""
    above = machine.pin(x - 1)
    excess = above + machine.sqrt(machine.fma(above, above, above + above))
    return select(x < 1, math.nan, _log_of_root_sum(machine, x, excess))


def atanh(machine: Machine, x: VectorValue) -> VectorValue:
    """The inverse hyperbolic tangent."""
    magnitude = abs(x)
    return times_sign(log1p(machine, (magnitude + magnitude) / (1 - magnitude)) * 0.5, x)
