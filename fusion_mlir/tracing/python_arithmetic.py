"""Python's operators and `math` on ints and floats that only the graph knows.

An int is an int64 and a float a float64. Where Python would raise an error or need more bits, the
graph checks. A bound on each int's magnitude leaves most of those checks out.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusion_mlir.frontends.numpy import ufuncs
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.dtypes import BOOL, FLOAT64, INT64
from fusion_mlir.ir.values import Value, constant, elementwise

# An int of this many bits stays so when it counts up in small steps: it would take years to wrap.
COUNTER_BITS, _SMALL_STEP = 52, 16
ANY_BITS = 64
TOO_WIDE = "a Python number does not fit in the integer that compiled code has for it"

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ROUNDINGS = {"int": "trunc", "trunc": "trunc", "floor": "floor", "ceil": "ceil", "round": "round"}
_TOTAL = {
    "atan": np.arctan, "atan2": np.arctan2, "asinh": np.arcsinh, "tanh": np.tanh, "cbrt": np.cbrt,
    "fabs": np.fabs, "copysign": np.copysign, "degrees": np.degrees, "radians": np.radians,
    "isnan": np.isnan, "isinf": np.isinf, "isfinite": np.isfinite, "hypot": np.hypot,
}  # fmt: skip
# A NaN or an infinity from these, for an argument that is none, is Python's "math domain error".
_PARTIAL = {
    "sqrt": np.sqrt, "log": np.log, "log2": np.log2, "log10": np.log10, "log1p": np.log1p,
    "sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos,
    "acosh": np.arccosh, "atanh": np.arctanh, "fmod": np.fmod,
}  # fmt: skip
_OVERFLOWING = {"exp": np.exp, "exp2": np.exp2, "expm1": np.expm1, "sinh": np.sinh, "cosh": np.cosh}


class Number(NamedTuple):
    value: Value  # A bool, an int64 or a float64.
    bits: int = ANY_BITS  # An int's magnitude is below `2**bits`.
    literal: int | float | None = None
    is_nonzero: bool = False

    @property
    def is_float(self) -> bool:
        return self.value.dtype == FLOAT64

    def widened(self, dtype: Any) -> Number:
        bits = 1 if self.value.dtype == BOOL else self.bits
        return self._replace(value=self.value.astype(dtype), bits=bits)


def of_literal(x: int | float) -> Number:
    dtype = np.dtype(type(x) if type(x) is not int or abs(x) >> 63 == 0 else float)
    if type(x) is int and dtype == FLOAT64:
        raise OverflowError(TOO_WIDE)
    return Number(constant(x, dtype), int(x).bit_length() if dtype != FLOAT64 else 0, x, x != 0)


def of_element(x: Value) -> Number:
    """An array's element as a Python number."""
    if x.dtype in dtypes.FLOATS:
        return Number(x.astype(FLOAT64))
    if x.dtype == dtypes.UINT64:
        x = _fitting(x, x >> 63 < 1)
    return Number(x if x.dtype == BOOL else x.astype(INT64), 8 * x.dtype.itemsize)


def _fitting(x: Value, holds: Value) -> Value:
    return build.check(x, holds, "OverflowError", TOO_WIDE)


def _finite(x: Value) -> Value:
    return abs(x) < math.inf


def apply(function: Callable[..., Any], *operands: Number) -> Number | None:
    """What the function gives, or None if the graph has no form for it."""
    name = getattr(function, "__name__", "").rstrip("_")
    first, is_single = operands[0], len(operands) == 1
    if is_single and name in _ROUNDINGS:
        return _rounded(first, _ROUNDINGS[name]) if first.is_float else first.widened(INT64)
    if name == "float" and is_single:
        return first.widened(FLOAT64)
    if getattr(math, name, None) is function:
        return _maths(name, [x.widened(FLOAT64) for x in operands])
    if getattr(operator, f"__{name}__", None) is not function:
        return None
    if name in ("and", "or", "xor") and all(x.value.dtype == BOOL for x in operands):
        return Number(function(*(x.value for x in operands)), 1)
    is_float = any(x.is_float for x in operands) or name == "truediv"
    is_float |= name == "pow" and (operands[1].literal or 0) < 0
    operands = tuple(x.widened(FLOAT64 if is_float else INT64) for x in operands)
    values = [x.value for x in operands]
    if name in _COMPARISONS:
        compare = {"eq": Value.equals, "ne": Value.differs}.get(name, function)
        return Number(compare(*values), 1)
    if name in ("truediv", "floordiv", "mod"):
        return _divided(name, *operands)
    if not is_float:
        return _of_integers(name, function, *operands)
    if name == "pow":
        return _power(*operands)
    if name in ("add", "sub", "mul", "neg", "abs", "pos"):
        return Number(values[0] if name == "pos" else function(*values))
    return None


def _rounded(x: Number, mode: str) -> Number:
    whole = build.check(x.value, x.value.equals(x.value), "ValueError", "NaN is not an integer")
    return Number(_fitting(elementwise(mode, whole), ~(abs(whole) >= 2.0**63)).astype(INT64), 63)


def _divided(name: str, x: Number, y: Number) -> Number:
    divisor = y.value
    if not y.is_nonzero:
        divisor = build.check(divisor, divisor.differs(0), "ZeroDivisionError", "division by zero")
    if name == "truediv":
        return Number(x.value / divisor)
    if name == "mod":
        return Number(ufuncs.apply(np.remainder, x.value, divisor), y.bits)
    quotient = ufuncs.apply(np.floor_divide, x.value, divisor)
    if not x.is_float and x.bits == ANY_BITS and y.literal in (None, -1):
        quotient = _fitting(quotient, x.value.differs(-(1 << 63)) | divisor.differs(-1))
    return Number(quotient, max(x.bits - (y.bits - 1 if y.literal else 0), 1))


def _power(x: Number, y: Number) -> Number:
    base = x.value
    if not x.is_nonzero and not (y.literal or -1) > 0:
        defined = base.differs(0) | ~(y.value < 0) | ~_finite(y.value)
        base = build.check(base, defined, "ZeroDivisionError", "zero to a negative power")
    result = (
        ufuncs.apply(np.power, base, y.value)
        if y.literal != 0.5
        else elementwise("pow", base, y.value)
    )
    holds = _finite(result) | ~(_finite(base) & _finite(y.value))
    message = "the power of a Python float is out of range, or complex"
    return Number(build.check(result, holds, "OverflowError", message))


def _of_integers(
    name: str, function: Callable[..., Any], x: Number, y: Number | None = None
) -> Number | None:
    a = x.value
    if y is None:
        if name not in ("neg", "abs", "pos", "invert"):
            return None
        if name in ("neg", "abs") and x.bits == ANY_BITS:
            a = _fitting(a, a.differs(-(1 << 63)))
        return Number(
            a if name == "pos" else function(a), min(x.bits + (name == "invert"), ANY_BITS)
        )
    b, widest = y.value, max(x.bits, y.bits)
    if name in ("add", "sub"):
        result, steps = function(a, b), (each.literal for each in (x, y))
        if widest == COUNTER_BITS and any(abs(n) <= _SMALL_STEP for n in steps if n is not None):
            return Number(result, widest)
        if widest < 63:
            return Number(result, widest + 1)
        wraps = (a ^ result) & (b ^ result if name == "add" else a ^ b)
        return Number(_fitting(result, wraps >= 0))
    if name == "pow" and y.literal is not None and 1 <= y.literal <= 4:
        return functools.reduce(lambda p, q: _product(p, q), [x] * int(y.literal))
    if name == "mul":
        return _product(x, y)
    if name == "pow":
        estimate = abs(elementwise("pow", a.astype(FLOAT64), b.astype(FLOAT64)))
        return Number(_fitting(elementwise("pow", a, b), (b >= 0) & (estimate < 2.0**62)), 63)
    if name in ("and", "or", "xor"):
        masks = [each.bits for each in (x, y) if name == "and" and (each.literal or -1) > 0]
        return Number(function(a, b), min([*masks, widest + 1, ANY_BITS]))
    if name not in ("lshift", "rshift"):
        return None
    if y.literal is None or y.literal < 0:
        b = build.check(b, b >= 0, "ValueError", "negative shift count")
    if name == "rshift":
        return Number(a >> b, x.bits)
    if y.literal is not None and x.bits + y.literal < ANY_BITS:
        return Number(a << b, x.bits + int(y.literal))
    return Number(_fitting(a << b, (a << b >> b).equals(a)))


def _product(x: Number, y: Number) -> Number:
    if x.bits + y.bits < ANY_BITS:
        return Number(x.value * y.value, x.bits + y.bits)
    estimate = abs(x.value.astype(FLOAT64) * y.value.astype(FLOAT64))
    return Number(_fitting(x.value * y.value, estimate < 2.0**63 - 2.0**13), 63)


def _maths(name: str, operands: list[Number]) -> Number | None:
    values = [x.value for x in operands]
    if name == "log" and len(operands) == 2:
        top, bottom = (_maths(name, [x]) for x in operands)
        return top and bottom and _divided("truediv", top, bottom)
    if name == "erf":
        return Number(elementwise("erf", *values))
    if name == "hypot":
        return Number(
            functools.reduce(functools.partial(ufuncs.apply, np.hypot), values[1:], abs(values[0]))
        )
    ufunc = np.power if name == "pow" else (_TOTAL | _PARTIAL | _OVERFLOWING).get(name)
    if ufunc is None or ufunc.nin != len(values):
        return None
    result = elementwise("pow", *values) if name == "pow" else ufuncs.apply(ufunc, *values)
    if name in _TOTAL:
        return Number(result, 1)
    if name == "sqrt":
        return Number(build.check(result, ~(values[0] < 0), "ValueError", "math domain error"))
    has_nan = functools.reduce(operator.or_, [x.differs(x) for x in values])
    all_finite = functools.reduce(operator.and_, map(_finite, values))
    is_infinite = abs(result).equals(math.inf) & all_finite
    if name not in _OVERFLOWING:
        is_pole = is_infinite & values[0].equals(0) if name == "pow" else is_infinite
        defined = (result.equals(result) | has_nan) & ~is_pole
        result = build.check(result, defined, "ValueError", "math domain error")
    if name not in _PARTIAL:
        result = build.check(result, ~is_infinite, "OverflowError", "math range error")
    return Number(result)
