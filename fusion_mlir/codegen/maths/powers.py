"""Powers and roots."""

from __future__ import annotations

import math

from fusion_mlir.codegen.lanes import VectorValue, select, times_sign
from fusion_mlir.codegen.machine import Machine
from fusion_mlir.codegen.maths import coefficients, double_word
from fusion_mlir.codegen.maths.double_word import DoubleWord
from fusion_mlir.codegen.maths.exponential import precise_exp
from fusion_mlir.codegen.maths.floats import (
    bias,
    clamp,
    decompose,
    fraction_bits,
    nearest,
    polynomial,
    power_of_two,
)
from fusion_mlir.codegen.maths.logarithm import precise_log


def power(machine: Machine, x: VectorValue, y: VectorValue) -> VectorValue:
    """C's `pow`: `exp(y log|x|)` in extra precision, so that `10 ** 2` is exactly 100."""
    if (simple := _simple_power(machine, x, y.known)) is not None:
        return simple
    # A larger y changes no result, and this limit, which is even, cannot overflow a product.
    limit = 2.0 ** (fraction_bits(x) + 12)
    y = clamp(y, -limit, limit)
    m, e = decompose(machine, abs(x))
    high, low = double_word.multiply(machine, precise_log(machine, m, e), y)
    result = precise_exp(machine, DoubleWord(select(abs(e) < math.inf, high, e * y), low))

    is_integer = machine.round(y).equals(y)
    odd = is_integer & (machine.round(y * 0.5) * 2).differs(y)
    result = select(odd, times_sign(result, x), result)
    result = select(~is_integer & (x < 0) & (x > -math.inf), math.nan, result)
    return select(y.equals(0) | x.equals(1), 1, result)


def _simple_power(machine: Machine, x: VectorValue, exponent: float | None) -> VectorValue | None:
    """The constant powers that take at most three roundings."""
    match exponent:
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 4:
            square = x * x
            return square * square
        case -1:
            return 1 / x
        case -2:
            return 1 / x / x
        case 0.5 | -0.5:
            root = select(x.equals(-math.inf), math.inf, abs(machine.sqrt(x)))
            return root if exponent > 0 else 1 / root
    return None


def cbrt(machine: Machine, x: VectorValue) -> VectorValue:
    """The cube root; exact for cubes."""
    m, e = decompose(machine, abs(x))
    third = nearest(machine, e, 1 / 3, bias(x))
    left = nearest(machine, machine.fma(third.value, -3, e), offset=bias(x))
    m = m * power_of_two(left.bits, x)

    root = polynomial(machine, m, coefficients.CBRT)
    cube = root * root * root
    root = root * (cube + m + m) / (cube + cube + m)  # Halley's step triples the correct digits.
    square = double_word.two_product(machine, root, root)
    error = machine.fma(-square.low, root, double_word.residual(machine, m, square.high, root))
    root = root + error / (square.high * 3)  # Newton's step, on an exact residual.
    return select(abs(e) < math.inf, times_sign(root * power_of_two(third.bits, x), x), x)


def hypot(machine: Machine, x: VectorValue, y: VectorValue) -> VectorValue:
    """`sqrt(x*x + y*y)`, scaled so that the squares neither overflow nor vanish."""
    x, y = abs(x), abs(y)
    large, small = select(x > y, x, y), select(x > y, y, x)
    limit, shift = 2.0 ** (bias(x) // 3), 2.0 ** (3 * bias(x) // 4)

    def factor(if_huge: float) -> VectorValue:
        return select(large > limit, if_huge, select(large < 1 / limit, 1 / if_huge, x.like(1)))

    a, b = (machine.pin(side * factor(1 / shift)) for side in (large, small))
    result = machine.sqrt(machine.fma(a, a, b * b)) * factor(shift)
    return select(x.equals(math.inf) | y.equals(math.inf), math.inf, result)
