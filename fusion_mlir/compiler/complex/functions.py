"""Complex division and maths functions, with the branch cuts and special values of C's Annex G.

The square root, the hyperbolic tangent and the inverse functions follow Kahan's "Branch Cuts for
Complex Elementary Functions". Division and powers take the steps that NumPy's do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.ir import build, dtypes, pairs
from fusion_mlir.ir.build import select
from fusion_mlir.ir.pairs import Pair
from fusion_mlir.ir.values import Operand, Value, elementwise

_exp, _log, _log1p, _sqrt, _sin, _cos, _atan2, _hypot, _asinh, _max, _min = (
    functools.partial(elementwise, name)
    for name in "exp log log1p sqrt sin cos atan2 hypot asinh max min".split()  # noqa: SIM905
)
_LN2 = math.log(2)
_MAX_MULTIPLIED = 100  # NumPy multiplies out the whole powers below this.


def _limits(x: Value) -> Any:
    return np.finfo(x.dtype)


def _full(like: Value, number: float) -> Value:
    return build.full(like.shape, number, like.dtype)


def _is_infinite(x: Value) -> Value:
    return abs(x).equals(math.inf)


def _is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def _is_zero(z: Pair) -> Value:
    return z.re.equals(0) & z.im.equals(0)


def _signed(magnitude: Operand, sign: Value) -> Value:
    """A magnitude with the sign bit of `sign`."""
    positive = magnitude if isinstance(magnitude, Value) else _full(sign, float(magnitude))  # type: ignore[arg-type]
    return select(sign.bitcast(dtypes.signed_like(sign.dtype)) < 0, -positive, positive)


def divide(z: Pair, w: Pair) -> Pair:
    """Smith's algorithm, which does not square the divisor."""
    (a, b), (c, d) = z, w
    is_wide, is_zero = abs(c) >= abs(d), _is_zero(w)
    large, small = select(is_wide, c, d), select(is_wide, d, c)
    ratio = select(is_zero, 0, small / large)
    scale = 1 / select(is_zero, 0, large + small * ratio)
    wide, tall = Pair(a + b * ratio, b - a * ratio), Pair(a * ratio + b, b * ratio - a)
    return pairs.select(is_zero, z, pairs.select(is_wide, wide, tall)).scaled(scale)


def _rescaling(z: Pair, shrunk: float, grown: float, usual: float) -> Value:
    """One of three numbers, by whether the modulus could overflow, lose digits, or neither."""
    size, limits = _max(abs(z.re), abs(z.im)), _limits(z.re)
    small = select(size < limits.tiny * 4, grown, _full(size, usual))
    return select(size > limits.max / 4, shrunk, small)


def sqrt(z: Pair) -> Pair:
    x, y = z.scaled(_rescaling(z, 0.25, 2.0**60, 1))
    larger = _sqrt((abs(x) + _hypot(x, y)) * 0.5) * _rescaling(z, 2, 2.0**-30, 1)
    smaller = select(_is_zero(z), 0, abs(z.im) / (2 * larger))
    re, im = pairs.select(x < 0, Pair(smaller, larger), Pair(larger, smaller))
    return pairs.select(_is_infinite(y), Pair(abs(y), y), Pair(re, _signed(im, y)))


def exp(z: Pair) -> Pair:
    x, y = z
    # Where exp(x) overflows, its product with a sine may not.
    is_large = x > math.log(_limits(x).max) - 1
    first = _exp(select(is_large, x * 0.5, x))
    second = select(is_large, first, 1)
    has_no_angle = _is_infinite(x) & ~_is_finite(y)
    re = first * select(has_no_angle, 1, _cos(y)) * second
    im = first * select(has_no_angle & (x < 0), _signed(1, y), _sin(y)) * second
    return Pair(re, select(y.equals(0), y, im))


def _log_modulus(z: Pair) -> Value:
    scaled = z.scaled(_rescaling(z, 0.25, 2.0**60, 1))
    return _log(_hypot(*scaled)) + _rescaling(z, 2 * _LN2, -60 * _LN2, 0)


def log(z: Pair) -> Pair:
    large, small = _max(abs(z.re), abs(z.im)), _min(abs(z.re), abs(z.im))
    near_one = _log1p((large - 1) * (large + 1) + small * small) * 0.5
    return Pair(select((large > 0.5) & (large < 2), near_one, _log_modulus(z)), _atan2(z.im, z.re))


def expm1(z: Pair) -> Pair:
    x, y = z
    half = _sin(y * 0.5)
    return Pair(elementwise("expm1", x) * _cos(y) - 2 * half * half, _exp(x) * _sin(y))


def log1p(z: Pair) -> Pair:
    x, y = z
    near_zero = _log1p(x * (2 + x) + y * y) * 0.5
    is_small = _max(abs(x), abs(y)) < 0.5
    return Pair(select(is_small, near_zero, _log(_hypot(x + 1, y))), _atan2(y, x + 1))


def _hyperbolic(z: Pair, of_real: str, of_imaginary: str) -> Pair:
    """`f(x) cos(y) + i g(x) sin(y)`, where `f` and `g` are the hyperbolic sine and cosine."""
    x, y = z
    is_large, root = abs(x) > math.log(_limits(x).max) - 1, _exp(abs(x) * 0.5)

    def product(name: str, factor: Value) -> Value:
        half = _signed(root, x) if name == "sinh" else root
        first = select(is_large, half * 0.5, elementwise(name, x))
        plain = first * factor * select(is_large, root, 1)
        # An exact zero stays zero, even beside an infinity or a NaN.
        zero = select(first.equals(0), first, _signed(factor, first))
        return select(plain.differs(plain) & (first.equals(0) | factor.equals(0)), zero, plain)

    cos = select(_is_infinite(x) & ~_is_finite(y), 1, _cos(y))
    return Pair(product(of_real, cos), product(of_imaginary, _sin(y)))


def sinh(z: Pair) -> Pair:
    return _hyperbolic(z, "sinh", "cosh")


def cosh(z: Pair) -> Pair:
    return _hyperbolic(z, "cosh", "sinh")


def tanh(z: Pair) -> Pair:
    x, y = z
    tan, sinh = elementwise("tan", y), elementwise("sinh", x)
    secant_squared = 1 + tan * tan
    divisor = 1 + secant_squared * sinh * sinh
    usual = Pair(secant_squared * _sqrt(1 + sinh * sinh) * sinh / divisor, tan / divisor)
    decay = 4 * tan / secant_squared * _exp(-2 * abs(x))
    limit = Pair(select(_is_finite(y) | _is_infinite(x), _signed(1, x), math.nan), decay)
    re, im = pairs.select(abs(x) > 2 - math.log(_limits(x).eps) / 2, limit, usual)
    is_real = y.equals(0) | (_is_infinite(x) & ~_is_finite(y))
    return Pair(select(x.equals(0), x, re), select(is_real, _signed(0, y), im))


def _is_far(z: Pair) -> Value:
    """Whether 1 is negligible beside `z`."""
    bound = 1 / _limits(z.re).eps
    return (abs(z.re) > float(bound)) | (abs(z.im) > float(bound))


def _inverse_sines(z: Pair) -> tuple[Value, Value, Value]:
    """The real parts of the arcsine and the arccosine, and the imaginary part of the former."""
    x, y = z
    below, above, is_far = sqrt(Pair(1 - x, -y)), sqrt(Pair(1 + x, y)), _is_far(z)
    sine = _atan2(x, select(is_far, abs(y), (below * above).re))
    cosine = select(is_far, _atan2(abs(y), x), 2 * _atan2(below.re, above.re))
    height = select(is_far, _log_modulus(z) + _LN2, abs(_asinh((below.conjugate() * above).im)))
    is_imaginary = x.equals(0)
    return (
        select(is_imaginary, x, sine),
        select(is_imaginary, math.pi / 2, cosine),
        _signed(height, y),
    )


def asin(z: Pair) -> Pair:
    re, _, im = _inverse_sines(z)
    return Pair(re, im)


def acos(z: Pair) -> Pair:
    _, re, im = _inverse_sines(z)
    return Pair(re, -im)


def acosh(z: Pair) -> Pair:
    _, angle, height = _inverse_sines(z)
    return Pair(abs(height), _signed(angle, z.im))


def atanh(z: Pair) -> Pair:
    x, y = abs(z.re), z.im
    radius, is_far = _hypot(x * 0.5, y * 0.5), _is_far(z)
    re = _log1p(4 * x / ((1 - x) * (1 - x) + y * y)) * 0.25
    # Beside the pole, the square of y may underflow.
    re = select(x.equals(1) & (abs(y) < _limits(x).eps), (_LN2 - _log(abs(y))) * 0.5, re)
    re = select(is_far, x * 0.25 / radius / radius, re)
    re = select(x.equals(0) | _is_infinite(radius), 0, re)
    im = _atan2(2 * y, (1 - x) * (1 + x) - y * y) * 0.5
    is_upright = (is_far & radius.equals(radius)) & y.equals(y)
    return Pair(_signed(re, z.re), select(is_upright, _signed(math.pi / 2, y), im))


def power(z: Pair, w: Pair) -> Pair:
    count, one = abs(w.re), Pair(_full(z.re, 1), _full(z.re, 0))
    is_whole = w.im.equals(0) & count.equals(elementwise("floor", count))
    bits, square, product = count.astype(dtypes.INT32), z, one
    for bit in range(_MAX_MULTIPLIED.bit_length()):
        is_first = (bits & ((1 << bit) - 1)).equals(0)
        more = pairs.select(is_first, square, product * square)
        product, square = pairs.select((bits & (1 << bit)) > 0, more, product), square * square
    product = pairs.select(w.re < 0, divide(one, product), product)
    result = pairs.select(is_whole & (count < _MAX_MULTIPLIED), product, exp(w * log(z)))
    of_zero = select(w.re > 0, 0, _full(z.re, math.nan))
    return pairs.select(_is_zero(w), one, pairs.select(_is_zero(z), Pair(of_zero, of_zero), result))


def _mirrored(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """`f(iz) / i`, for an odd function. It takes circular functions to hyperbolic ones and back."""
    return lambda z: function(z.swapped()).swapped()


FUNCTIONS: dict[str, Callable[..., Pair]] = {
    "neg": Pair.__neg__, "add": Pair.__add__, "sub": Pair.__sub__, "mul": Pair.__mul__,
    "div": divide, "pow": power, "sqrt": sqrt,
    "exp": exp, "exp2": lambda z: exp(z.scaled(_LN2)), "expm1": expm1,
    "log": log, "log1p": log1p,
    "log2": lambda z: log(z).scaled(1 / _LN2), "log10": lambda z: log(z).scaled(1 / math.log(10)),
    "sinh": sinh, "cosh": cosh, "tanh": tanh,
    "sin": _mirrored(sinh), "cos": lambda z: cosh(z.times_i()), "tan": _mirrored(tanh),
    "asin": asin, "acos": acos, "atan": _mirrored(atanh),
    "asinh": _mirrored(asin), "acosh": acosh, "atanh": atanh,
}  # fmt: skip
