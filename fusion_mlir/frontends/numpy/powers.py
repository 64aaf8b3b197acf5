"""Powers whose exponent is a constant. `simplify` expands the special ones that are left here."""

from __future__ import annotations

from fusion_mlir.errors import ArgumentError
from fusion_mlir.frontends.numpy.arithmetic import NEGATIVE_POWER, sqrt
from fusion_mlir.ir import build, dtypes, exponents
from fusion_mlir.ir.values import Value, elementwise


def constant_power(x: Value, exponent: float) -> Value:
    """`x ** exponent`, with NumPy's own shortcuts, whose results differ from those of `pow`."""
    if x.is_complex:
        return _complex_power(x, exponent)
    if x.dtype not in dtypes.FLOATS and exponent < 0:
        raise ArgumentError(NEGATIVE_POWER)
    if exponent in (0, 1, 2):
        return _multiplied_out(x, int(exponent))
    if exponent in (-1, 0.5):
        return 1 / x if exponent == -1 else sqrt(x)
    is_long_product = exponents.is_special(exponent) and exponents.needs_wider_float(exponent)
    if is_long_product and x.dtype in (*dtypes.HALVES, dtypes.FLOAT32):
        wide = x.astype(dtypes.FLOAT64)
        base = 1 / wide if exponent < 0 else wide
        return _multiplied_out(base, abs(int(exponent))).astype(x.dtype)
    return elementwise("pow", x, exponent)


def _complex_power(z: Value, exponent: complex) -> Value:
    if exponent == 0.5:
        return sqrt(z)
    if exponent not in range(-99, 100):
        return elementwise("pow", z, exponent)
    product = _multiplied_out(z, abs(count := int(exponent.real)))
    return product if count >= 0 else build.select(z.equals(0), complex("nan+nanj"), 1 / product)


def _multiplied_out(x: Value, count: int) -> Value:
    if count <= 1:
        return x if count else build.full(x.shape, 1, x.dtype)
    root = _multiplied_out(x, count // 2)
    return root * root * x if count % 2 else root * root
