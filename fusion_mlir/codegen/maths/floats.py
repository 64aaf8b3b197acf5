"""Helpers for the maths functions: polynomials, and splitting and building floats."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusion_mlir.codegen.lanes import Operand, VectorValue, at_least, at_most, select
from fusion_mlir.codegen.machine import Machine, if_any
from fusion_mlir.ir.dtypes import FLOAT32, DType

Table = Mapping[DType, Sequence[float]]

# From this many terms on, the latency of Horner's rule costs more than one extra product.
_LONG_POLYNOMIAL = 10


def fraction_bits(x: VectorValue) -> int:
    """23 or 52."""
    return int(np.finfo(x.dtype).nmant)


def bias(x: VectorValue) -> int:
    """The exponent field of 1.0: 127 or 1023."""
    return int(np.finfo(x.dtype).maxexp) - 1


def clamp(x: VectorValue, low: float, high: float) -> VectorValue:
    """`x` within the bounds; a NaN stays."""
    return at_most(at_least(x, low), high)


def polynomial(machine: Machine, x: VectorValue, table: Table, exponent: int = 0) -> VectorValue:
    """The polynomial that `table` has for the dtype of `x`, times `2**exponent`."""

    def horner(at: VectorValue, terms: Sequence[Operand]) -> VectorValue:
        result = at.like(terms[-1])
        for term in terms[-2::-1]:
            result = machine.fma(result, at, term)
        return result

    terms = [math.ldexp(term, exponent) for term in table[x.dtype]]
    if len(terms) < _LONG_POLYNOMIAL:
        return horner(x, terms)
    # Even and odd terms run in parallel. The low ones, which decide the rounding, still come last.
    square = x * x
    return horner(x, [*terms[:2], horner(square, terms[2::2]), horner(square, terms[3::2])])


def odd_polynomial(
    machine: Machine, x: VectorValue, square: VectorValue, table: Table
) -> VectorValue:
    """`x + x * square * P(square)`."""
    return machine.fma(x * square, polynomial(machine, square, table), x)


class RoundedInteger(NamedTuple):
    """An integer as a float, and, plus an offset, in the low bits of an unsigned integer."""

    value: VectorValue
    bits: VectorValue


def nearest(machine: Machine, x: VectorValue, factor: float = 1, offset: int = 0) -> RoundedInteger:
    """Rounds `x * factor` to an integer, by adding a number so large that its ulp is 1."""
    shifter = 1.5 * 2.0 ** fraction_bits(x) + offset
    shifted = machine.pin(x + shifter if factor == 1 else machine.fma(x, factor, shifter))
    return RoundedInteger(machine.pin(shifted - shifter), shifted.unsigned)


def power_of_two(biased: VectorValue, like: VectorValue) -> VectorValue:
    """The float whose exponent field is the low bits of `biased`. A field of 0 gives 0."""
    return (biased << fraction_bits(like)).view(like.dtype)


def scale(machine: Machine, x: VectorValue, twice_biased: VectorValue) -> VectorValue:
    """`x * 2**n`, given `n + 2 * bias`. Two steps make it overflow and underflow correctly."""
    half = twice_biased >> 1
    return machine.pin(x * power_of_two(half, x)) * power_of_two(twice_biased - half, x)


def slow_path(
    machine: Machine,
    condition: VectorValue,
    then: Callable[[], Sequence[VectorValue]],
    usual: Sequence[VectorValue],
) -> Sequence[VectorValue]:
    """`then()` where `condition` holds, else `usual`. `then` must be cheap and right everywhere.

    Our schedules branch around it. IREE cannot vectorise a branch, so portable code always runs it.
    """
    return then() if machine.portable else if_any(condition, then, usual)


def decompose(machine: Machine, x: VectorValue) -> tuple[VectorValue, VectorValue]:
    """`m` in `[sqrt(1/2), sqrt(2))` and an integer `e`, with `x = m * 2**e`.

    If `x` is not positive and finite, `e` is `log(x)`, infinite or NaN, and `m` is still in range.
    """
    width, tiny = fraction_bits(x), 2.0 ** (1 - bias(x))

    def special_cases() -> Sequence[VectorValue]:
        small = x < tiny
        m, e = _decompose_normal(machine, select(small, x * 2.0**width, x))
        e = select(x < math.inf, select(small, e - width, e), x)
        return m, select(x > 0, e, select(x.equals(0), -math.inf, x.like(math.nan)))

    # Adding 1 to the exponent field makes infinity and NaN negative: one comparison finds all.
    condition = x.bits + (1 << width) < 2 << width
    m, e = slow_path(machine, condition, special_cases, _decompose_normal(machine, x))
    return m, e


def _decompose_normal(machine: Machine, x: VectorValue) -> tuple[VectorValue, VectorValue]:
    width = fraction_bits(x)
    lowest = int(np.array(math.sqrt(0.5), x.dtype).view(x.bits.dtype))
    distance = x.bits - lowest
    m = ((distance & ((1 << width) - 1)) + lowest).view(x.dtype)
    if x.dtype == FLOAT32:
        return m, (distance >> width).convert(x.dtype)
    # Few CPUs convert int64 vectors, so the exponent goes into the low bits of the float 2**52.
    field = (distance + (bias(x) << width)).unsigned >> width
    embedded = (field | ((bias(x) + width) << width)).view(x.dtype)
    return m, machine.pin(embedded - (2.0**width + bias(x)))
