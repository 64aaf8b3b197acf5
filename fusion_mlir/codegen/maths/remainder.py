"""The exact remainder of a division of floats."""

from __future__ import annotations

import math

from fusion_mlir.codegen.lanes import VectorValue, at_most, select, times_sign
from fusion_mlir.codegen.machine import Machine, while_any
from fusion_mlir.codegen.maths import double_word
from fusion_mlir.codegen.maths.floats import (
    bias,
    decompose,
    fraction_bits,
    nearest,
    power_of_two,
    scale,
)


def fmod(machine: Machine, x: VectorValue, y: VectorValue) -> VectorValue:
    """C's `fmod`, by long division. A digit is most of a float, so one step is usually enough."""
    dividend, x_exponent = decompose(machine, abs(x))
    divisor, y_exponent = decompose(machine, abs(y))
    defined = (abs(x) < math.inf) & (abs(y) > 0)
    divides = defined & (abs(x) >= abs(y))

    def step(rest: VectorValue, places: VectorValue) -> list[VectorValue]:
        shift = at_most(places, fraction_bits(x) - 5)  # So a rounded quotient will do.
        rest = rest * power_of_two(nearest(machine, shift, offset=bias(x)).bits, x)
        digit = nearest(machine, rest / divisor).value
        return [double_word.residual(machine, rest, digit, divisor), places - shift]

    first = step(dividend, select(divides, x_exponent - y_exponent, 0))
    rest, _ = while_any(lambda _, places: places > 0, step, first)
    rest = select(rest < 0, rest + divisor, rest)
    magnitude = scale(machine, rest, nearest(machine, y_exponent, offset=2 * bias(x)).bits)
    return select(divides, times_sign(magnitude, x), select(defined, x, math.nan))
