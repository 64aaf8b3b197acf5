"""The trigonometric functions and their inverses."""

from __future__ import annotations

from fusion_mlir.codegen.lanes import VectorValue, select, times_sign
from fusion_mlir.codegen.machine import Machine
from fusion_mlir.codegen.maths import coefficients, range_reduction
from fusion_mlir.codegen.maths.floats import odd_polynomial, polynomial


def _sine_and_cosine(
    machine: Machine, x: VectorValue
) -> tuple[VectorValue, VectorValue, VectorValue]:
    """`sin(r)`, `cos(r)` and `n`, where `abs(x) = n * pi/2 + r`."""
    r, n = range_reduction.reduce(machine, abs(x))
    square = r * r
    sine = odd_polynomial(machine, r, square, coefficients.SIN)
    return sine, polynomial(machine, square, coefficients.COS), n


def _quadrant_sine(sine: VectorValue, cosine: VectorValue, n: VectorValue) -> VectorValue:
    """`sin(r + n * pi/2)`, from the sine and cosine of `r`."""
    return times_sign(select((n & 1).equals(0), sine, cosine), n << (8 * n.dtype.itemsize - 2))


def sin(machine: Machine, x: VectorValue) -> VectorValue:
    """The sine."""
    return times_sign(_quadrant_sine(*_sine_and_cosine(machine, x)), x)


def cos(machine: Machine, x: VectorValue) -> VectorValue:
    """The cosine."""
    sine, cosine, n = _sine_and_cosine(machine, x)
    return _quadrant_sine(sine, cosine, n + 1)


def tan(machine: Machine, x: VectorValue) -> VectorValue:
    """The tangent."""
    sine, cosine, n = _sine_and_cosine(machine, x)
    even = (n & 1).equals(0)
    return times_sign(select(even, sine, -cosine) / select(even, cosine, sine), x)


def _right_angles_minus(machine: Machine, count: int, angle: VectorValue) -> VectorValue:
    """`count * pi/2 - angle`."""
    high, low = coefficients.HALF_PI[angle.dtype][:2]
    return count * high - machine.pin(angle - count * low)


def _folded_asin(machine: Machine, magnitude: VectorValue) -> tuple[VectorValue, VectorValue]:
    """Whether `magnitude > 1/2`; and its arc cosine if so, else its arc sine."""
    steep = magnitude > 0.5
    square = select(steep, machine.fma(magnitude, -0.5, 0.5), magnitude * magnitude)
    base = select(steep, machine.sqrt(square) * 2, magnitude)
    return steep, odd_polynomial(machine, base, square, coefficients.ASIN)


def asin(machine: Machine, x: VectorValue) -> VectorValue:
    """The arc sine."""
    steep, angle = _folded_asin(machine, abs(x))
    return times_sign(select(steep, _right_angles_minus(machine, 1, angle), angle), x)


def acos(machine: Machine, x: VectorValue) -> VectorValue:
    """The arc cosine."""
    steep, angle = _folded_asin(machine, abs(x))
    near_axis = select(x < 0, _right_angles_minus(machine, 2, angle), angle)
    return select(steep, near_axis, _right_angles_minus(machine, 1, times_sign(angle, x)))


def _folded_atan(machine: Machine, steep: VectorValue, ratio: VectorValue) -> VectorValue:
    """`atan(ratio)` for a `ratio` in `[0, 1]`, or `atan(1 / ratio)` where `steep`."""
    angle = odd_polynomial(machine, ratio, ratio * ratio, coefficients.ATAN)
    return select(steep, _right_angles_minus(machine, 1, angle), angle)


def atan(machine: Machine, x: VectorValue) -> VectorValue:
    """The arc tangent."""
    magnitude = abs(x)
    steep = magnitude > 1
    return times_sign(_folded_atan(machine, steep, select(steep, 1 / magnitude, magnitude)), x)


def atan2(machine: Machine, y: VectorValue, x: VectorValue) -> VectorValue:
    """The angle of the point `(x, y)`."""
    height, width = abs(y), abs(x)
    steep = height > width
    ratio = select(steep, width, height) / select(steep, height, width)
    # Two zeros and two infinities have an angle too.
    ratio = select(height.equals(width), select(height > 0, 1, x.like(0)), ratio)
    angle = _folded_atan(machine, steep, ratio)
    return times_sign(select(x.bits < 0, _right_angles_minus(machine, 2, angle), angle), y)
