"""The error function, with no division, no exponential and one form for every argument."""

from __future__ import annotations

from fusion_mlir.codegen.lanes import VectorValue, at_most, times_sign
from fusion_mlir.codegen.machine import Machine
from fusion_mlir.codegen.maths import coefficients
from fusion_mlir.codegen.maths.floats import polynomial
from fusion_mlir.ir.dtypes import FLOAT32


def erf(machine: Machine, x: VectorValue) -> VectorValue:
    """Fits one polynomial to a root of erfc, which is smoother, and squares it repeatedly.

    The n-th root is held as `1 - y/n`, so that small results keep their precision and subnormal
    ones their bits. Each squaring halves `n` and shrinks the error, and the result cannot exceed 1.
    """
    roots, limit = ((8, 4, 2), 4) if x.dtype == FLOAT32 else ((4, 2), 6)
    magnitude = at_most(abs(x), limit)  # From there on erf rounds to 1.
    y = machine.fma(magnitude, polynomial(machine, magnitude, coefficients.ERF), magnitude)
    for n in roots:
        y = machine.fma(y * (-0.5 / n), y, y)
    return times_sign(y, x)
