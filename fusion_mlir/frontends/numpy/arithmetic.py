"""The element-wise ufuncs, on values that already have the dtypes of NumPy's loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from fusion_mlir.autodiff.composites import partials_of
from fusion_mlir.frontends.numpy.table import UFUNCS
from fusion_mlir.frontends.numpy.validation import require
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.build import select
from fusion_mlir.ir.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT64, UNSIGNED
from fusion_mlir.ir.values import Operand, Value, constant, elementwise
from fusion_mlir.ops.activations import log_logistic, logistic, logistic_partials
from fusion_mlir.ops.arithmetic import remainder, truncation_rounded_up
from fusion_mlir.ops.common import clip

NEGATIVE_POWER = "integers to negative integer powers are not allowed"


def _primitive(name: str) -> Callable[..., Value]:
    return functools.partial(elementwise, name)


maximum, minimum, sqrt = _primitive("max"), _primitive("min"), _primitive("sqrt")
floor, exp, log = _primitive("floor"), _primitive("exp"), _primitive("log")


def _by_kind(
    floats: Callable[..., Any],
    integers: Callable[..., Any],
    bools: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    def choose(x: Value, *others: Value) -> Any:
        if x.dtype in FLOATS:
            return floats(x, *others)
        return (bools if bools and x.dtype == BOOL else integers)(x, *others)

    return choose


def widened(function: Callable[..., Value]) -> Callable[..., Value]:
    """Computes 16-bit floats in float32 and rounds once, as NumPy's loops do."""

    def compute(*operands: Value) -> Value:
        wide = (x.astype(dtypes.accumulator(x.dtype)) for x in operands)
        return function(*wide).astype(operands[0].dtype)

    return compute


def _identity(x: Value) -> Value:
    return x


def _always(truth: bool) -> Callable[[Value], Value]:
    return lambda x: build.full(x.shape, truth, BOOL)


def isnan(x: Value) -> Value:
    return x.differs(x) if x.dtype in dtypes.INEXACT else build.full(x.shape, False, BOOL)


def _bits(x: Value) -> Value:
    return x.bitcast(dtypes.signed_like(x.dtype))


def _signbit(x: Value) -> Value:
    return _bits(x) < 0


def copysign(x: Value, y: Value) -> Value:
    return select(_signbit(y), -abs(x), abs(x))


def _sign(x: Value) -> Value:
    sign = (x > 0).astype(x.dtype)
    if x.dtype not in UNSIGNED:
        sign = sign - (x < 0).astype(x.dtype)
    if x.dtype == dtypes.BFLOAT16:  # ml_dtypes keeps the sign of a zero.
        sign = copysign(sign, x)
    return select(isnan(x), x, sign) if x.dtype in FLOATS else sign


def floor_divide(x: Value, y: Value) -> Value:
    if x.dtype in UNSIGNED:
        return x / y
    rest = elementwise("rem", x, y)
    excess = truncation_rounded_up(rest, y).astype(x.dtype)
    if x.dtype not in FLOATS:
        return x / y - excess
    # NumPy divides the exact multiple of y, and snaps the quotient to the nearest whole number.
    quotient = (x - rest) / y - excess
    whole = floor(quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    plain = x / y
    return select(y.equals(0), plain, select(quotient.equals(0), copysign(whole, plain), whole))


def _modf(x: Value) -> tuple[Value, Value]:
    whole = elementwise("trunc", x)
    return copysign(select(abs(x).equals(math.inf), 0, x - whole), x), whole


@partials_of(lambda x: _modf(x)[0])
def _fractional_part_partials(result: Value, x: Value) -> list[Operand]:
    return [1]


def _nextafter(x: Value, y: Value) -> Value:
    bits = _bits(x)
    moved = select((x < y).equals(x > 0), bits + 1, bits - 1).bitcast(x.dtype)
    tiny = constant(ml_dtypes.finfo(x.dtype).smallest_subnormal, x.dtype)
    result = select(x.equals(0), copysign(tiny, y), moved)
    # Up to 2.4, NumPy's float16 loop differs from C in the sign of zero.
    tie = x if x.dtype == dtypes.FLOAT16 and np.lib.NumpyVersion(np.__version__) < "2.5.0" else y
    return select(isnan(x) | isnan(y), x + y, select(x.equals(y), tie, result))


@partials_of(_nextafter)
def _nextafter_partials(result: Value, x: Value, y: Value) -> list[Operand | None]:
    return [1, None]


def _spacing(x: Value) -> Value:
    away = constant(math.inf, x.dtype)
    if x.dtype != dtypes.FLOAT16:  # NumPy's float16 loop always steps upwards.
        away = select(_signbit(x) if x.dtype == dtypes.BFLOAT16 else x < 0, -away, away)
    return select(abs(x).equals(math.inf), math.nan, _nextafter(x, away) - x)


def power_of_two(exponent: Value) -> Value:
    return ((exponent + 1023) << 52).bitcast(FLOAT64)


def _frexp(x: Value) -> tuple[Value, Value]:
    wide = x.astype(FLOAT64)
    subnormal = abs(wide) < 2.0**-1022
    bits = _bits(select(subnormal, wide * 2.0**54, wide))
    exponent = ((bits >> 52) & 0x7FF) - 1022 - subnormal.astype(INT64) * 54
    fraction = ((bits & ~(0x7FF << 52)) | (1022 << 52)).bitcast(FLOAT64).astype(x.dtype)
    ordinary = x.differs(0) & (abs(x) < math.inf)
    return select(ordinary, fraction, x), select(ordinary, exponent, 0).astype(dtypes.INT32)


@partials_of(lambda x: _frexp(x)[0])
def _significand_partials(result: Value, x: Value) -> list[Operand]:
    return [_ldexp(constant(1, x.dtype), -_frexp(x)[1])]


def _ldexp(x: Value, exponent: Value) -> Value:
    return _scalbn(x.astype(FLOAT64), exponent.astype(INT64)).astype(x.dtype)


def _scalbn(x: Value, exponent: Value) -> Value:
    # The first factor keeps the fraction normal, so that only the second can round.
    fraction, own = _frexp(x)
    total = clip(clip(exponent, -4000, 4000) + own.astype(INT64), -2000, 2000)
    half = total >> 1
    return fraction * power_of_two(half) * power_of_two(total - half)


@partials_of(_scalbn, (FLOAT64, INT64))
def _scalbn_partials(result: Value, x: Value, exponent: Value) -> list[Operand | None]:
    return [_scalbn(constant(1, FLOAT64), exponent), None]


def _logaddexp(power: str, scale: float) -> Callable[..., Value]:
    def add(x: Value, y: Value) -> Value:
        # `inf - inf` would be NaN.
        gap = select(x.equals(y), 0, -abs(x - y))
        return maximum(x, y) + elementwise("log1p", elementwise(power, gap)) * scale

    @partials_of(add)
    def partials(result: Value, x: Value, y: Value) -> list[Operand]:
        difference = select(x.equals(y) & abs(x).equals(math.inf), 0, x - y) / scale
        return [logistic(difference), logistic(-difference)]

    return widened(add)


def _ignoring_nan(extreme: Callable[..., Value]) -> Callable[..., Value]:
    def choose(x: Value, y: Value) -> Value:
        return select(isnan(x), y, select(isnan(y), x, extreme(x, y)))

    return _by_kind(choose, extreme)


def _unsigned_abs(x: Value) -> Value:
    return abs(x).astype(dtypes.unsigned_like(x.dtype))


def _lcm(x: Value, y: Value) -> Value:
    divisor = _unsigned_abs(elementwise("gcd", x, y))
    return (_unsigned_abs(x) / divisor * _unsigned_abs(y)).astype(x.dtype)


def _bitwise_count(x: Value) -> Value:
    bits = _unsigned_abs(x)
    ones = int(dtypes.highest(bits.dtype))
    pairs = bits - ((bits >> 1) & ones // 3)
    nibbles = (pairs & ones // 5) + ((pairs >> 2) & ones // 5)
    octets = (nibbles + (nibbles >> 4)) & ones // 17
    return (octets * (ones // 255) >> 8 * x.dtype.itemsize - 8).astype(dtypes.UINT8)


def _comparison(name: str, *, swapped: bool = False) -> Callable[..., Value]:
    def compare(x: Value, y: Value) -> Value:
        if swapped:
            x, y = y, x
        if x.dtype == y.dtype:
            return elementwise(name, x, y)
        # int64 with uint64: a negative number is below every unsigned one.
        unsigned = elementwise(name, x.astype(UINT64), y.astype(UINT64))
        if x.dtype in UNSIGNED:
            return select(y < 0, name == "ne", unsigned)
        return select(x < 0, name != "eq", unsigned)

    return compare


def _logical(name: str) -> Callable[..., Value]:
    return lambda *operands: elementwise(name, *(x.astype(BOOL) for x in operands))


def _scaled(factor: Callable[[Any], Any]) -> Callable[..., Value]:
    return widened(lambda x: x * factor(x.dtype.type(math.pi)))


def _power(x: Value, y: Value) -> Value:
    power = elementwise("pow", x, y)
    if y.dtype not in dtypes.SIGNED:
        return power
    valid = (y >= 0).broadcast_to(power.shape)
    return require(valid, power, NEGATIVE_POWER)


def _integer_reciprocal(x: Value) -> Value:
    return (1 / x.astype(FLOAT64)).astype(x.dtype)


def _logit(x: Value) -> Value:
    # Near one half the quotient is close to 1, and its logarithm would lose digits.
    central = 2 * elementwise("atanh", 2 * x - 1)
    return select((x > 0.25) & (x < 0.75), central, log(x / (1 - x)))


def _expit(x: Value) -> Value:
    return 1 / (1 + exp(-x))


partials_of(_expit)(logistic_partials)


def _xlogy(x: Value, y: Value) -> Value:
    return select(x.equals(0) & ~isnan(y), 0, x * log(y))


@partials_of(_xlogy)
def _xlogy_partials(result: Value, x: Value, y: Value) -> list[Operand]:
    return [log(y), select(x.equals(0) & y.equals(0), 0, x / y)]


_SAME_NAME = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh hypot"
_INVERSES = "sin cos tan tan2 sinh cosh tanh"
_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: _primitive(name) for name in _SAME_NAME.split()},
    **{f"arc{name}": _primitive(f"a{name}") for name in _INVERSES.split()},
    **{name: _by_kind(_primitive(name), _identity) for name in ("floor", "ceil", "trunc")},
    **{f"bitwise_{name}": _primitive(name) for name in ("and", "or", "xor")},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("positive", "conjugate"), _identity),
    **dict.fromkeys(("power", "float_power"), _power),
    **dict.fromkeys(("deg2rad", "radians"), _scaled(lambda pi: pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), _scaled(lambda pi: 180 / pi)),
    "add": _by_kind(_primitive("add"), _primitive("add"), _primitive("or")),
    "multiply": _by_kind(_primitive("mul"), _primitive("mul"), _primitive("and")),
    "subtract": _primitive("sub"),
    "divide": _primitive("div"),
    "floor_divide": widened(floor_divide),
    "remainder": widened(remainder),
    "divmod": lambda x, y: (widened(floor_divide)(x, y), widened(remainder)(x, y)),
    "fmod": _primitive("rem"),
    "negative": _primitive("neg"),
    "absolute": _by_kind(abs, abs, _identity),
    "fabs": abs,
    "sign": _sign,
    "square": lambda x: x * x,
    "reciprocal": _by_kind(lambda x: 1 / x, _integer_reciprocal),
    "rint": _primitive("round"),
    "maximum": maximum,
    "minimum": minimum,
    "fmax": _ignoring_nan(maximum),
    "fmin": _ignoring_nan(minimum),
    "clip": clip,
    "invert": _primitive("not"),
    "left_shift": _primitive("shl"),
    "right_shift": _primitive("shr"),
    "bitwise_count": _bitwise_count,
    "gcd": _primitive("gcd"),
    "lcm": _lcm,
    "equal": _comparison("eq"),
    "not_equal": _comparison("ne"),
    "less": _comparison("lt"),
    "less_equal": _comparison("le"),
    "greater": _comparison("lt", swapped=True),
    "greater_equal": _comparison("le", swapped=True),
    "isnan": isnan,
    "isinf": _by_kind(lambda x: abs(x).equals(math.inf), _always(False)),
    "isfinite": _by_kind(lambda x: abs(x) < math.inf, _always(True)),
    "signbit": _signbit,
    "copysign": copysign,
    "heaviside": lambda x, y: select(isnan(x), x, select(x.equals(0), y, (x > 0).astype(x.dtype))),
    "logaddexp": _logaddexp("exp", 1.0),
    "logaddexp2": _logaddexp("exp2", 1 / math.log(2)),
    "nextafter": _nextafter,
    "spacing": _spacing,
    "modf": _modf,
    "frexp": _frexp,
    "ldexp": _ldexp,
}
_SCIPY: dict[str, Callable[..., Any]] = {
    **{name: _primitive(name) for name in ("erf", "cbrt", "exp2", "expm1", "log1p")},
    "expit": _expit,
    "log_expit": log_logistic,
    "logit": _logit,
    "xlogy": _xlogy,
}
UFUNCS.update({f"np.{name}": record for name, record in _NUMPY.items()})
UFUNCS.update({f"scipy.special.{name}": record for name, record in _SCIPY.items()})
