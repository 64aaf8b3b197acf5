"""Exponentials and hyperbolic functions, all by way of `x = n log(2) + r` with a small `r`."""

from __future__ import annotations

import math

from fusion_mlir.codegen.lanes import VectorValue, at_least, at_most, select, times_sign
from fusion_mlir.codegen.machine import Machine
from fusion_mlir.codegen.maths import coefficients, double_word
from fusion_mlir.codegen.maths.double_word import DoubleWord
from fusion_mlir.codegen.maths.floats import (
    bias,
    clamp,
    fraction_bits,
    nearest,
    polynomial,
    power_of_two,
    scale,
)

LN2 = math.log(2)


def _reduce(machine: Machine, x: VectorValue, offset: int) -> tuple[VectorValue, VectorValue]:
    """Range reduction. Returns `r`, and `n + offset` in the low bits of an integer."""
    n = nearest(machine, x, 1 / LN2, offset)
    high, low = coefficients.LN2[x.dtype]
    return machine.fma(n.value, -low, machine.pin(machine.fma(n.value, -high, x))), n.bits


def _clamp_to_scale(x: VectorValue, unit: float) -> VectorValue:
    """Clamps `x` to the range of `scale`. The lowest value scales by 0, which is never slow."""
    return clamp(x, -2 * bias(x) * unit, (bias(x) + 3) * unit)


def _saturation(x: VectorValue) -> float:
    """Beyond this, `exp(x) + 1` rounds to `exp(x)`."""
    return (fraction_bits(x) + 4) * LN2


def _small_expm1(machine: Machine, r: VectorValue) -> VectorValue:
    return machine.fma(r * r, polynomial(machine, r, coefficients.EXPM1), r)


def exp(machine: Machine, x: VectorValue) -> VectorValue:
    """`e**x`."""
    r, n = _reduce(machine, _clamp_to_scale(x, LN2), 2 * bias(x))
    return scale(machine, polynomial(machine, r, coefficients.EXP), n)


def exp_nonpositive(machine: Machine, x: VectorValue) -> VectorValue:
    """The same bits as `exp`, faster, for `x <= 0`, as in a softmax."""
    # No result is large, so one scale factor can reach the subnormal ones.
    lift = fraction_bits(x) + 3
    r, n = _reduce(machine, at_least(x, -(bias(x) + lift) * LN2), bias(x) + lift)
    return polynomial(machine, r, coefficients.EXP, -lift) * power_of_two(n, x)


def exp2(machine: Machine, x: VectorValue) -> VectorValue:
    """`2**x`."""
    x = _clamp_to_scale(x, 1)
    n = nearest(machine, x, offset=2 * bias(x))
    return scale(machine, polynomial(machine, x - n.value, coefficients.EXP2), n.bits)


def precise_exp(machine: Machine, x: DoubleWord) -> VectorValue:
    """`e**x` to little more than half an ulp."""
    bounded = _clamp_to_scale(x.high, LN2)
    n = nearest(machine, bounded, 1 / LN2, 2 * bias(bounded))
    high, low = coefficients.LN2[bounded.dtype]
    rest = machine.fma(n.value, -low, select(bounded.equals(x.high), x.low, 0))
    r = double_word.two_sum(machine, machine.pin(machine.fma(n.value, -high, bounded)), rest)
    linear = double_word.fast_two_sum(machine, bounded.like(1), r.high)
    small = machine.fma(r.low, linear.high, linear.low)
    small = machine.fma(r.high * r.high, polynomial(machine, r.high, coefficients.EXPM1), small)
    return scale(machine, linear.high + machine.pin(small), n.bits)


def expm1(machine: Machine, x: VectorValue) -> VectorValue:
    """`e**x - 1`."""
    # Half of it is computed, since 2**n may overflow where the result does not.
    r, n = _reduce(machine, clamp(x, -_saturation(x), (bias(x) + 1.25) * LN2), bias(x) - 1)
    half = power_of_two(n, x)
    result = machine.pin(machine.fma(half, _small_expm1(machine, r), machine.pin(half - 0.5))) * 2
    return select(abs(x) < 2.0 ** -(fraction_bits(x) + 2), x, result)


def _half_exp(
    machine: Machine, magnitude: VectorValue
) -> tuple[VectorValue, VectorValue, VectorValue]:
    """`e**magnitude / 2`, and the `expm1(r)` and `n + bias` that it was computed from."""
    r, n = _reduce(machine, at_most(magnitude, (bias(magnitude) + 3) * LN2), bias(magnitude))
    small = _small_expm1(machine, r)
    return scale(machine, small + 1, n + (bias(magnitude) - 1)), small, n


def cosh(machine: Machine, x: VectorValue) -> VectorValue:
    """The hyperbolic cosine."""
    half, _, _ = _half_exp(machine, abs(x))
    return half + 0.25 / half


def sinh(machine: Machine, x: VectorValue) -> VectorValue:
    """The hyperbolic sine."""
    magnitude = abs(x)
    half, small, n = _half_exp(machine, magnitude)
    power = power_of_two(n, x)
    expm1_magnitude = machine.pin(machine.fma(power, small, machine.pin(power - 1)))
    moderate = (expm1_magnitude + expm1_magnitude / (expm1_magnitude + 1)) * 0.5
    return times_sign(select(magnitude < _saturation(x), moderate, half), x)


def tanh(machine: Machine, x: VectorValue) -> VectorValue:
    """The hyperbolic tangent, in one form for every `x`.

    With `2x = n log(2) + 2r` and `a = r coth(r) + r`, `exp(2r)` is `a / (a - 2r)`. So for
    `h = 2**n / 2`, tanh is `((h - 1/2) a + r) / ((h + 1/2) a - r)`.
    """
    limit = _saturation(x) / 2
    bounded = clamp(x, -limit, limit) if machine.has_fma else at_most(abs(x), limit)
    n = nearest(machine, bounded, 2 / LN2, bias(x) - 1)
    r = machine.fma(n.value, -LN2 / 2, bounded)  # One step will do: tanh flattens as n grows.
    square = r * r
    a = machine.fma(square, polynomial(machine, square, coefficients.COTH), r) + 1
    h = power_of_two(n.bits, x)
    numerator = machine.fma(-(0.5 - h), a, r)  # Not h - 1/2, which would lose the sign of a zero.
    if machine.has_fma:
        return numerator / machine.fma(h + 0.5, a, -r)
    # Without FMA, the divisor is built on the numerator, so that their rounding errors cancel.
    return times_sign(numerator / (numerator + machine.pin(a - (r + r))), x)
