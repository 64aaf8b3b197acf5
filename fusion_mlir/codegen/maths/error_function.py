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
    size = at_most(abs(x), 4 if x.dtype == FLOAT32 else 6)  # From there on erf rounds to 1.
    y = size * polynomial(machine, size, coefficients.ERF)
    if x.dtype == FLOAT32:
        # One more squaring. Its y comes doubled, or a subnormal x would lose three bits.
        y = machine.fma(y * -0.25, y, y)
    for _ in range(2):
        y = machine.fence(y)
        y = machine.fma(-y, y, y + y)
    return times_sign(y, x)
