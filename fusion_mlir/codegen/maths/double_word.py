"""Double-word arithmetic: nearly twice the precision, from unevaluated sums of two floats."""

from __future__ import annotations

from typing import NamedTuple

from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.machine import Machine
from fusion_mlir.codegen.maths.floats import Table, fraction_bits


class DoubleWord(NamedTuple):
    """The number `high + low`, where `low` is about a rounding error of `high`."""

    high: VectorValue
    low: VectorValue

    @staticmethod
    def of(table: Table, like: VectorValue) -> DoubleWord:
        """The constant that `table` has for the dtype of `like`."""
        high, low, *_ = table[like.dtype]
        return DoubleWord(like.like(high), like.like(low))

    def rounded(self) -> VectorValue:
        """The nearest single float."""
        return self.high + self.low


def fast_two_sum(machine: Machine, large: VectorValue, small: VectorValue) -> DoubleWord:
    """The exact sum, if `large` is 0 or has at least the exponent of `small`."""
    high = machine.pin(large + small)
    return DoubleWord(high, machine.pin(small - machine.pin(high - large)))


def two_sum(machine: Machine, a: VectorValue, b: VectorValue) -> DoubleWord:
    """The exact sum of any two floats."""
    pin = machine.pin
    high = pin(a + b)
    from_b = pin(high - a)
    return DoubleWord(high, pin(a - pin(high - from_b)) + pin(b - from_b))


def two_product(machine: Machine, a: VectorValue, b: VectorValue) -> DoubleWord:
    """The exact product, barring overflow and underflow."""
    high = machine.fence(a * b)
    if machine.has_fma:
        return DoubleWord(high, machine.fma(a, b, -high))
    low = -high
    b_halves = _split(machine, b)
    for a_half in _split(machine, a):
        for b_half in b_halves:
            low = machine.pin(a_half * b_half + low)
    return DoubleWord(high, low)


def _split(machine: Machine, x: VectorValue) -> DoubleWord:
    """Splits `x` into two terms so short that products of such terms are exact."""
    unit = 1 << (fraction_bits(x) + 2) // 2
    high = ((x.bits + unit // 2) & -unit).view(x.dtype)
    return DoubleWord(high, machine.pin(x - high))


def residual(machine: Machine, x: VectorValue, a: VectorValue, b: VectorValue) -> VectorValue:
    """`x - a * b`, for a product near `x`. It is exact if a float can hold it."""
    if machine.has_fma:
        return machine.fma(-a, b, x)
    product = two_product(machine, a, b)
    return machine.pin(machine.pin(x - product.high) - product.low)


def multiply(machine: Machine, a: DoubleWord, b: DoubleWord | VectorValue) -> DoubleWord:
    """The product of a double word and a double word or a float."""
    if isinstance(b, VectorValue):
        high, low = two_product(machine, a.high, b)
        return DoubleWord(high, machine.fma(a.low, b, low))
    high, low = multiply(machine, a, b.high)
    return DoubleWord(high, machine.fma(a.high, b.low, low))


def add(machine: Machine, large: DoubleWord, small: DoubleWord) -> DoubleWord:
    """The sum, under the precondition of `fast_two_sum`."""
    high, low = fast_two_sum(machine, large.high, small.high)
    return DoubleWord(high, machine.pin(low + (large.low + small.low)))
