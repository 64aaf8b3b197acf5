"""Python compares and divides its ints exactly, also those that a float64 cannot hold."""

from __future__ import annotations

from fusion_mlir.frontends.numpy.arithmetic import power_of_two
from fusion_mlir.ir import build, control
from fusion_mlir.ir.dtypes import FLOAT64, INT64, UINT64
from fusion_mlir.ir.values import Value, elementwise

FLOAT_BITS = 53
_EXPONENT_BIAS = 1023
_QUOTIENT_BITS = FLOAT_BITS + 2
_MAX_SHIFT = _QUOTIENT_BITS + 64
_SPARE_BITS = 6  # A float's estimate of a scaled quotient is less than 2**5 off.


def comparable(whole: Value, real: Value) -> tuple[Value, Value]:
    """Two floats that are ordered as the int64 and the float64 are."""
    rounded, low = whole.astype(FLOAT64), whole & (1 << 64 - FLOAT_BITS) - 1
    lost = (whole - low).astype(FLOAT64) - rounded + low.astype(FLOAT64)
    ties = rounded.equals(real)
    return build.select(ties, lost, rounded), build.select(ties, real - real, real)


def quotient(dividend: Value, divisor: Value) -> Value:
    """The float64 that is nearest to the quotient of two int64s."""
    a, b = dividend.astype(FLOAT64), divisor.astype(FLOAT64)
    estimate, are_exact = a / b, (abs(a) < 2.0**FLOAT_BITS) & (abs(b) < 2.0**FLOAT_BITS)
    [result] = control.if_else(
        are_exact, lambda: [estimate], lambda: [_corrected(estimate, dividend, divisor)]
    )
    return result


def _corrected(estimate: Value, dividend: Value, divisor: Value) -> Value:
    exponent = (abs(estimate).bitcast(INT64) >> FLOAT_BITS - 1) - _EXPONENT_BIAS
    shift = elementwise("min", elementwise("max", _QUOTIENT_BITS - exponent, 0), _MAX_SHIFT)
    scale = power_of_two(shift)
    a, b, shift = (x.astype(UINT64) for x in (abs(dividend), abs(divisor), shift))
    scaled = (abs(estimate) * scale).astype(UINT64)
    # The remainder is right modulo 2**64. A large divisor makes it wrap, but not its top part.
    remainder = ((a << shift) - scaled * b).astype(INT64)
    high, low = b >> _SPARE_BITS, b & (1 << _SPARE_BITS) - 1
    top = (a << shift - _SPARE_BITS) - scaled * high - (scaled * low >> _SPARE_BITS)
    rough = build.select(
        b < 1 << 63 - _SPARE_BITS,
        remainder.astype(FLOAT64),
        top.astype(INT64).astype(FLOAT64) * (1 << _SPARE_BITS),
    )
    error = elementwise("round", rough / b.astype(FLOAT64)).astype(INT64)
    remainder = remainder - error * b.astype(INT64)
    floor = scaled + error.astype(UINT64) - (remainder < 0).astype(UINT64)
    # An odd last bit stands for the fraction, so that the conversion rounds as the quotient would.
    magnitude = (floor | remainder.differs(0).astype(UINT64)).astype(FLOAT64) / scale
    return build.select((dividend ^ divisor) < 0, -magnitude, magnitude)
