"""Arithmetic in nearly twice the precision, on unevaluated sums of two floats."""

from __future__ import annotations

from typing import NamedTuple

from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.machine import Machine
from fusion_mlir.codegen.maths.floats import Table, fraction_bits


class Pair(NamedTuple):
    """The number `high + low`, where `low` is about a rounding error of `high`."""

    high: VectorValue
    low: VectorValue

    @staticmethod
    def of(table: Table, like: VectorValue) -> Pair:
        """The constant that `table` has for the dtype of `like`."""
        high, low, *_ = table[like.dtype]
        return Pair(like.like(high), like.like(low))

    def rounded(self) -> VectorValue:
        """The nearest single float."""
        return self.high + self.low


def ordered_sum(machine: Machine, large: VectorValue, small: VectorValue) -> Pair:
    """The exact sum, if `large` is 0 or has at least the exponent of `small`."""
    high = machine.pin(large + small)
    return Pair(high, machine.pin(small - machine.pin(high - large)))


def exact_sum(machine: Machine, a: VectorValue, b: VectorValue) -> Pair:
    """The exact sum of any two floats."""
    pin = machine.pin
    high = pin(a + b)
    from_b = pin(high - a)
    return Pair(high, pin(a - pin(high - from_b)) + pin(b - from_b))


def exact_product(machine: Machine, a: VectorValue, b: VectorValue) -> Pair:
    """The exact product, barring overflow and underflow."""
    high = machine.fence(a * b)
    if machine.has_fma:
        return Pair(high, machine.fma(a, b, -high))
    low = -high
    b_halves = _halves(machine, b)
    for a_half in _halves(machine, a):
        for b_half in b_halves:
            low = machine.pin(a_half * b_half + low)
    return Pair(high, low)


def _halves(machine: Machine, x: VectorValue) -> Pair:
    """Two terms so short that products of such terms are exact."""
    unit = 1 << (fraction_bits(x) + 2) // 2
    high = ((x.bits + unit // 2) & -unit).view(x.dtype)
    return Pair(high, machine.pin(x - high))


def residual(machine: Machine, x: VectorValue, a: VectorValue, b: VectorValue) -> VectorValue:
    """`x - a * b`, for a product near `x`. It is exact if a float can hold it."""
    if machine.has_fma:
        return machine.fma(-a, b, x)
    product = exact_product(machine, a, b)
    return machine.pin(machine.pin(x - product.high) - product.low)


def multiply(machine: Machine, a: Pair, b: Pair | VectorValue) -> Pair:
    """The product of a pair and a pair or a float."""
    if isinstance(b, VectorValue):
        high, low = exact_product(machine, a.high, b)
        return Pair(high, machine.fma(a.low, b, low))
    high, low = multiply(machine, a, b.high)
    return Pair(high, machine.fma(a.high, b.low, low))


def add(machine: Machine, large: Pair, small: Pair) -> Pair:
    """The sum, on the condition of `ordered_sum`."""
    high, low = ordered_sum(machine, large.high, small.high)
    return Pair(high, machine.pin(low + (large.low + small.low)))
