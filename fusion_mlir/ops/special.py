"""The special functions of statistics and physics, in float64, with their derivatives.

Each computes every one of its ranges and selects, so that it fuses like other arithmetic.
docs/numerics.md has their measured errors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from fusion_mlir.autodiff.composites import Partials, partials_of
from fusion_mlir.ir.build import select
from fusion_mlir.ir.dtypes import FLOAT64, INT64
from fusion_mlir.ir.values import Operand, Value, elementwise
from fusion_mlir.ops import special_coefficients as fits

_exp, _log, _log1p, _sqrt, _round, _floor, _min, _max = (
    functools.partial(elementwise, name)
    for name in ("exp", "log", "log1p", "sqrt", "round", "floor", "min", "max")
)

_ROOT_HALF, _ROOT_PI, _ROOT_TWO_PI = math.sqrt(0.5), math.sqrt(math.pi), 2.5066282746310007
_LOG_ROOT_TWO_PI = 0.9189385332046728
_ASYMPTOTIC = 8  # From about here on, the series in 1 / x serve.
_EXACT_FACTORIALS = 23  # The last whole number whose gamma float64 holds exactly.


def _derivative(function: Callable[..., Value]) -> Callable[[Partials], Partials]:
    return partials_of(function, (FLOAT64,) * function.__code__.co_argcount)


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The higher terms are two chains, which halves the latency."""
    square = x * x
    higher = _horner(square, coefficients[1::2]) + x * _horner(square, coefficients[2::2])
    return x * higher + coefficients[0]


def _exp_of_square(x: Value, factor: float) -> Value:
    """`exp(factor * x * x)`, for a power of two, without the error of rounding the square."""
    x = _min(abs(x), 40)
    high = (x.bitcast(INT64) & -(1 << 27)).bitcast(FLOAT64)
    rest = (x - high) * (x + high) * factor
    return _exp(high * high * factor) * _horner(rest, (1, 1, 1 / 2, 1 / 6))


def _erfcx_of_size(x: Value) -> Value:
    size = abs(x)
    u = (bounded := _min(size, 1e30)) / (bounded + 4)
    return (0.5 + 0.5 * u * _polynomial(2 * u - 1, fits.ERFCX)) / (size + 0.5)


def erfcx(x: Value) -> Value:
    scaled = _erfcx_of_size(x)
    return select(x < 0, 2 * _exp_of_square(x, 1) - scaled, scaled)


@_derivative(erfcx)
def _erfcx_partials(result: Value, x: Value) -> list[Operand]:
    # The exact form cancels far out, where the asymptotic series takes over.
    z = 1 / (x * x)
    far = z * _horner(z, (-1, 3 / 2, -15 / 4, 105 / 8, -945 / 16)) / _ROOT_PI
    return [select(x > 50, far, 2 * x * result - 2 / _ROOT_PI)]


def erfc(x: Value) -> Value:
    tail = _erfcx_of_size(x) * _exp_of_square(x, -1)
    return select(x < 0, 2 - tail, tail)


@_derivative(erfc)
def _erfc_partials(result: Value, x: Value) -> list[Operand]:
    return [_exp(-x * x) * (-2 / _ROOT_PI)]


def ndtr(x: Value) -> Value:
    tail = 0.5 * _erfcx_of_size(x * _ROOT_HALF) * _exp_of_square(x, -0.5)
    return select(x < 0, tail, 1 - tail)


def _density(x: Value) -> Value:
    return _exp(-0.5 * x * x) / _ROOT_TWO_PI


@_derivative(ndtr)
def _ndtr_partials(result: Value, x: Value) -> list[Operand]:
    return [_density(x)]


def log_ndtr(x: Value) -> Value:
    scaled = 0.5 * _erfcx_of_size(x * _ROOT_HALF)
    return select(x < 0, _log(scaled) - 0.5 * x * x, _log1p(-(scaled * _exp_of_square(x, -0.5))))


@_derivative(log_ndtr)
def _log_ndtr_partials(result: Value, x: Value) -> list[Operand]:
    return [select(x < 0, 2 / _ROOT_TWO_PI / erfcx(x * -_ROOT_HALF), _density(x) / ndtr(x))]


def _erfinv(y: Value, rest: Value) -> Value:
    """`rest` is `1 - y * y`, which the caller knows more accurately."""
    w = -_log(rest)
    v = _log(_max(w, 6))
    near, far = _polynomial(v - 2.5, fits.ERFINV_TAIL), _polynomial(v - 4.9, fits.ERFINV_FAR)
    tail = _sqrt(w) * select(v < 3.2, near, far)
    return y * select(w < 6, _polynomial(w - 3, fits.ERFINV_CENTRE), select(w > 800, w, tail))


def erfinv(y: Value) -> Value:
    return _erfinv(y, (1 - y) * (1 + y))


@_derivative(erfinv)
def _erfinv_partials(result: Value, y: Value) -> list[Operand]:
    return [_exp(result * result) * (_ROOT_PI / 2)]


def erfcinv(y: Value) -> Value:
    return _erfinv(1 - y, y * (2 - y))


@_derivative(erfcinv)
def _erfcinv_partials(result: Value, y: Value) -> list[Operand]:
    return [_exp(result * result) * (-_ROOT_PI / 2)]


def ndtri(p: Value) -> Value:
    return _erfinv(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2)


@_derivative(ndtri)
def _ndtri_partials(result: Value, p: Value) -> list[Operand]:
    return [_exp(0.5 * result * result) * _ROOT_TWO_PI]


def _falling(x: Value, least: float, count: int) -> Value:
    """`(x - 1) * (x - 2) * ...`, of up to `count` factors, without those below `least`."""
    factors = [select(x - k >= least, x - k, 1) for k in range(1, count + 1)]
    while len(factors) > 1:
        factors = [*factors[2:], factors[0] * factors[1]]
    return factors[0]


def _stirling(x: Value) -> Value:
    """What Stirling's formula lacks of `gammaln`."""
    inverse = 1 / x
    return inverse * _horner(inverse * inverse, fits.STIRLING)


def _nearest(x: Value) -> Value:
    """The nearest whole number to one that is not negative; halves go up."""
    whole = _floor(x)
    return select(x - whole >= 0.5, whole + 1, whole)


def _turn(x: Value) -> Value:
    """`pi * x`, less a multiple of pi."""
    return (x - _round(x)) * math.pi


def gamma(x: Value) -> Value:
    size = _min(abs(x), 200)
    is_near_zero = size < 0.5
    f = select(is_near_zero, x, size - _nearest(size))
    inverse = 1 + f * _polynomial(f, fits.GAMMA)
    small = _falling(size, 0.5, _EXACT_FACTORIALS - 1) / select(is_near_zero, inverse * x, inverse)
    # Stirling's formula as two factors, neither of which overflows.
    is_small, root = size < _EXACT_FACTORIALS + 0.5, elementwise("pow", size, 0.5 * size - 0.25)
    series = _stirling(size)
    growth = _horner(series, (1, 1, 1 / 2, 1 / 6, 1 / 24, 1 / 120))
    first = select(is_small, small, root * _exp(-size) * (growth * _ROOT_TWO_PI))
    second = select(is_small, 1, root)
    sine, is_odd = elementwise("sin", _turn(x)), (_floor(_round(x) * 0.5) * 2).differs(_round(x))
    reflected = math.pi / (size * select(is_odd, -sine, sine)) / first / second
    return select(x <= -0.5, select(sine.equals(0), math.nan, reflected), first * second)


@_derivative(gamma)
def _gamma_partials(result: Value, x: Value) -> list[Operand]:
    return [result * digamma(x)]


def gammaln(x: Value) -> Value:
    size = abs(x)
    is_near_zero, is_small = size < 0.5, size < _ASYMPTOTIC - 0.5
    f = select(is_near_zero, x, size - _nearest(size))
    # Gamma is that of 2 + f, times some factors or over some.
    below = select(is_near_zero, size * (1 + x), size)
    factors = select(size < 1.5, below, _falling(size, 1.5, _ASYMPTOTIC - 3))
    logarithm = _log(select(is_small, factors, size))
    small = f * _polynomial(f, fits.LOG_GAMMA) + select(size < 1.5, -logarithm, logarithm)
    large = (size - 0.5) * (logarithm - 1) + (_stirling(size) + (_LOG_ROOT_TWO_PI - 0.5))
    direct, is_reflected = select(is_small, small, large), x <= -0.5
    stretch = select(is_reflected, abs(x * elementwise("sin", _turn(x))) / math.pi, 1)
    reflected = select(stretch.equals(0), math.inf, -_log(stretch) - direct)
    return select(size < math.inf, select(is_reflected, reflected, direct), x)


@_derivative(gammaln)
def _gammaln_partials(result: Value, x: Value) -> list[Operand]:
    return [digamma(x)]


def digamma(x: Value) -> Value:
    z = select(x < 0, 1 - x, x)
    f = z - _floor(z)
    high, low = fits.DIGAMMA_ROOT
    base = ((f - (high - 1)) - low) * _polynomial(f - 0.5, fits.DIGAMMA)
    # The sum of 1 / (z - k) down to 1 + f, as one fraction.
    above, below = select(z < 1, -1, (z >= 2).astype(FLOAT64)), select(z >= 2, z - 1, z)
    for k in range(2, _ASYMPTOTIC - 1):
        counts = z >= k + 1
        above = select(counts, above * (z - k) + below, above)
        below = select(counts, below * (z - k), below)
    inverse = 1 / z
    series = inverse * (0.5 + inverse * _horner(inverse * inverse, fits.DIGAMMA_TAIL))
    direct = select(z < _ASYMPTOTIC, base + above / below, _log(z) - series)
    tangent = elementwise("tan", _turn(x))
    return select(x < 0, select(tangent.equals(0), math.nan, direct - math.pi / tangent), direct)


@_derivative(digamma)
def _digamma_partials(result: Value, x: Value) -> list[Operand]:
    z = select(x < 0, 1 - x, x)
    inverse = 1 / (z + _ASYMPTOTIC)
    square = inverse * inverse
    total = inverse + square * (0.5 + inverse * _horner(square, fits.TRIGAMMA_TAIL))
    for k in reversed(range(_ASYMPTOTIC)):
        total = total + 1 / ((z + k) * (z + k))
    cosecant = math.pi / elementwise("sin", _turn(x))
    return [select(x < 0, cosecant * cosecant - total, total)]


def betaln(a: Value, b: Value) -> Value:
    p, q = _min(a, b), _max(a, b)
    # The pole of a negative whole number cancels against that of the sum.
    cancels = (p <= 0) & p.equals(_floor(p)) & q.equals(_floor(q)) & (q > 0) & (p + q <= 0)
    p = select(cancels, 1 - p - q, p)
    p, q = _min(p, q), _max(p, q)
    total, of_p = p + q, gammaln(p)
    plain = of_p + (gammaln(q) - gammaln(total))
    # For a large q the last two nearly cancel, so their series are subtracted term by term.
    shared = _stirling(q) - _stirling(total) - (q - 0.5) * _log1p(p / q)
    one_large = of_p + (shared + p) - p * _log(total)
    both = (
        shared + _stirling(p) + _LOG_ROOT_TWO_PI + (p - 0.5) * _log(p / total) - 0.5 * _log(total)
    )
    result = select(_min(q, total) < _ASYMPTOTIC, plain, select(p < _ASYMPTOTIC, one_large, both))
    result = select(q.equals(math.inf) & (p > 0), -math.inf, result)
    poles = [(x <= 0) & x.equals(_floor(x)) for x in (a, b)]
    return select((poles[0] | poles[1]) & ~cancels, math.inf, result)


@_derivative(betaln)
def _betaln_partials(result: Value, a: Value, b: Value) -> list[Operand]:
    of_sum = digamma(a + b)
    return [digamma(a) - of_sum, digamma(b) - of_sum]


def _bessel(x: Value, order: int, *, scaled: bool) -> Value:
    size = abs(x)
    near, far = (fits.I1, fits.I1_TAIL) if order else (fits.I0, fits.I0_TAIL)
    series, tail = _horner(x * x, near), _polynomial(16 / size - 1, far) / _sqrt(size)
    if order:
        series, tail = series * x, select(x < 0, -tail, tail)
    if scaled:
        return select(size <= 8, series * _exp(-size), tail)
    # The exponential overflows a little before the result does.
    return select(size <= 8, series, _exp(size - 8) * tail * math.exp(8))


def i0(x: Value) -> Value:
    return _bessel(x, 0, scaled=False)


def i1(x: Value) -> Value:
    return _bessel(x, 1, scaled=False)


def i0e(x: Value) -> Value:
    return _bessel(x, 0, scaled=True)


def i1e(x: Value) -> Value:
    return _bessel(x, 1, scaled=True)


@_derivative(i0)
def _i0_partials(result: Value, x: Value) -> list[Operand]:
    return [i1(x)]


@_derivative(i1)
def _i1_partials(result: Value, x: Value) -> list[Operand]:
    return [i0(x) - select(abs(x) < 1, _horner(x * x, fits.I1), result / x)]


def _signed(x: Value, sign: Value) -> Value:
    return select(sign.equals(0), 0, select(sign < 0, -x, x))


@_derivative(i0e)
def _i0e_partials(result: Value, x: Value) -> list[Operand]:
    return [i1e(x) - _signed(result, x)]


@_derivative(i1e)
def _i1e_partials(result: Value, x: Value) -> list[Operand]:
    quotient = select(abs(x) < 1, _horner(x * x, fits.I1) * _exp(-abs(x)), result / x)
    return [i0e(x) - quotient - _signed(result, x)]
