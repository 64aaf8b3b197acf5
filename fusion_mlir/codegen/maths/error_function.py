"""The error function, with no division, no exponential and one form for every argument."""

from __future__ import annotations

from fusion_mlir.codegen.lanes import Lanes, at_most, times_sign
from fusion_mlir.codegen.machine import Machine
from fusion_mlir.codegen.maths import coefficients
from fusion_mlir.codegen.maths.floats import polynomial
from fusion_mlir.graph.dtypes import FLOAT32


def erf(machine: Machine, x: Lanes) -> Lanes:
    """A root of erfc is gentle enough for one polynomial, and squaring it shrinks the error.

    It is held as `1 - y`, so that small results keep their precision. A squaring is then
    `y = 2y - y*y`, which never passes 1.
    """
    squarings, limit = (3, 4) if x.dtype == FLOAT32 else (2, 6)
    size = at_most(abs(x), limit)  # From there on erf rounds to 1.
    # Each squaring doubles what a subnormal y has lost. So all but the last two, and where
    # subnormals are flushed all, work on y scaled up, for a product in place of a sum.
    plain = 0 if machine.portable else 2
    y = size * polynomial(machine, size, coefficients.ERF, -plain)
    for lift in range(squarings - plain, 0, -1):
        y = machine.fma(y * -(0.5 ** (lift + 1)), y, y)
    for _ in range(plain):
        y = machine.fence(y)
        y = machine.fma(-y, y, y + y)
    return times_sign(y, x)
