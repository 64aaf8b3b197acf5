"""The parts of complex numbers, and the ufuncs whose complex loop is not just a primitive."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.frontends.numpy.arguments import array
from fusion_mlir.frontends.numpy.arithmetic import copysign, isnan
from fusion_mlir.frontends.numpy.table import AliasedResult, Aliasing, implements, refusal
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.build import select
from fusion_mlir.ir.values import Value, elementwise, from_parts


def _part(part: Value, whole: Any) -> Value | AliasedResult:
    is_scalar = arguments.is_numpy_scalar(whole) or arguments.weak_type(whole)
    return AliasedResult(part, Aliasing.FRESH) if is_scalar else part


@implements("real", aliasing=Aliasing.VIEW)
def real(val: Any) -> Value | AliasedResult:
    return _part(array(val).real, val)


@implements("imag", aliasing=Aliasing.VIEW)
def imag(val: Any) -> Value | AliasedResult:
    return _part(array(val).imag, val)


@implements("real_if_close", aliasing=Aliasing.VIEW)
def real_if_close(a: Any, tol: Any = 100) -> Value:
    if (x := array(a)).is_complex:
        raise refusal("np.real_if_close, whose dtype depends on the data,", "use np.real")
    return x


@implements("angle", elementwise=True)
def angle(z: Any, deg: Any = False) -> Value:
    x = array(z)
    if x.dtype in dtypes.BITS:
        x = x.astype(np.arctan2.resolve_dtypes((x.dtype, int, None))[0])
    radians = elementwise("atan2", x.imag, x.real)
    return radians * (180 / math.pi) if deg else radians


@implements("sort_complex")
def sort_complex(a: Any) -> Value:
    x, axis = arguments.array_and_axis(a, -1)
    is_narrow = x.dtype == dtypes.COMPLEX64 or (x.dtype in dtypes.INTEGERS and x.dtype.itemsize < 4)
    return build.sort(x, axis)[0].astype(dtypes.COMPLEX64 if is_narrow else dtypes.COMPLEX128)


def _is_below(z: Value, w: Value, *, or_equal: bool) -> Value:
    """NumPy orders by the real part, and then by the imaginary one."""
    by_real = (z.real < w.real) & ~(isnan(z) | isnan(w))
    return by_real | (
        z.real.equals(w.real) & elementwise("le" if or_equal else "lt", z.imag, w.imag)
    )


def _at_most(z: Value, w: Value) -> Value:
    return _is_below(z, w, or_equal=True)


def _is_infinite(x: Value) -> Value:
    return abs(x).equals(math.inf)


def _sign(z: Value) -> Value:
    """`z / abs(z)`. One infinite part gives the direction of its axis."""
    x, y, radius = z.real, z.imag, abs(z)
    unit, zero = (build.full(z.shape, number, x.dtype) for number in (1, 0))
    along_real = select(_is_infinite(y), complex("nan+nanj"), from_parts(copysign(unit, x), zero))
    limit = select(_is_infinite(x), along_real, from_parts(zero, copysign(unit, y)))
    usual = select(radius.equals(0), 0, from_parts(x / radius, y / radius))
    return select(_is_infinite(radius), limit, usual)


def _reciprocal(z: Value) -> Value:
    is_wide = abs(z.imag) <= abs(z.real)
    large, small = select(is_wide, z.real, z.imag), select(is_wide, z.imag, z.real)
    ratio = small / large
    divisor = large + small * ratio
    return from_parts(select(is_wide, 1, ratio) / divisor, -select(is_wide, ratio, 1) / divisor)


UFUNCS: dict[np.ufunc, Callable[..., Value]] = {
    np.conjugate: Value.conj,
    np.sign: _sign,
    np.reciprocal: _reciprocal,
    np.rint: lambda z: from_parts(elementwise("round", z.real), elementwise("round", z.imag)),
    np.isinf: lambda z: _is_infinite(z.real) | _is_infinite(z.imag),
    np.isfinite: lambda z: (abs(z.real) < math.inf) & (abs(z.imag) < math.inf),
    np.less: lambda z, w: _is_below(z, w, or_equal=False),
    np.greater: lambda z, w: _is_below(w, z, or_equal=False),
    np.less_equal: _at_most,
    np.greater_equal: lambda z, w: _at_most(w, z),
    np.maximum: lambda z, w: select(isnan(z) | _at_most(w, z), z, w),
    np.minimum: lambda z, w: select(isnan(z) | _at_most(z, w), z, w),
    np.fmax: lambda z, w: select(isnan(w) | _at_most(w, z), z, w),
    np.fmin: lambda z, w: select(isnan(w) | _at_most(z, w), z, w),
}
