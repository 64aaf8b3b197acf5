"""Powers whose exponent is known while recording, which need no `pow`."""

from __future__ import annotations

import math

from fusion_mlir.errors import ArgumentError
from fusion_mlir.frontends.numpy.arithmetic import sqrt, widened
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.values import Value

_LARGEST_UNROLLED = 16


def special_power(x: Value, exponent: float) -> Value | None:
    """`x ** exponent` by multiplications and roots, where that stays within 4 ulp."""
    if x.dtype not in dtypes.FLOATS:
        if exponent < 0:
            raise ArgumentError("integers to negative integer powers are not allowed")
        return _repeated(x, int(exponent)) if exponent <= _LARGEST_UNROLLED else None
    if exponent in (0, 1, 2):
        return _repeated(x, int(exponent))
    if exponent in (-1, 0.5):
        return 1 / x if exponent == -1 else sqrt(x)
    if exponent in (-1.5, -0.5, 1.5):
        return widened(lambda wide: _half_power(wide, exponent))(x)
    if not abs(exponent) <= _LARGEST_UNROLLED or exponent != int(exponent):
        return None
    # Longer products gather too much rounding error, unless there is a wider type to carry them.
    short = exponent in (-2, 3, 4)
    if not short and x.dtype == dtypes.FLOAT64:
        return None
    wide = x.astype(dtypes.accumulator(x.dtype) if short else dtypes.FLOAT64)
    return _repeated(1 / wide if exponent < 0 else wide, abs(int(exponent))).astype(x.dtype)


def _repeated(x: Value, count: int) -> Value:
    if count <= 1:
        return x if count else build.full(x.shape, 1, x.dtype)
    root = _repeated(x, count // 2)
    return root * root * x if count % 2 else root * root


def _half_power(x: Value, exponent: float) -> Value:
    # Unlike a square root, `pow` ignores the sign of an infinity or a zero.
    root = abs(sqrt(build.select(x.equals(-math.inf), math.inf, x)))
    if exponent == -0.5:
        return 1 / root
    return abs(x) * root if exponent > 0 else 1 / abs(x) / root
