"""Python's operators and `math` on numbers that only the graph knows.

An int is an int64, a float a float64 and a complex a complex128. Where Python would raise an error
or need more bits, the graph checks. A bound on each int's magnitude leaves most checks out.
"""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusion_mlir.frontends.numpy import ufuncs
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.dtypes import BOOL, COMPLEX128, FLOAT64, INT64
from fusion_mlir.ir.values import Value, constant, elementwise, from_parts
from fusion_mlir.tracing import wide_integers

# An int of this many bits stays so when it counts up in small steps: it would take years to wrap.
COUNTER_BITS, _SMALL_STEP = 52, 16
ANY_BITS = 64
TOO_WIDE = "a Python number does not fit in the type that compiled code has for it"

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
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
    value: Value  # A bool, an int64, a float64 or a complex128.
    bits: int = ANY_BITS  # An int's magnitude is below `2**bits`.
    literal: int | float | None = None
    is_nonzero: bool = False

    @property
    def is_float(self) -> bool:
        return self.value.dtype == FLOAT64

    @property
    def is_wide(self) -> bool:
        """Whether it is an int that may change as it becomes a float."""
        if self.literal is not None:
            return float(self.literal) != self.literal and not self.is_float
        return self.value.dtype == INT64 and self.bits > wide_integers.FLOAT_BITS

    def widened(self, dtype: Any) -> Number:
        bits = 1 if self.value.dtype == BOOL else self.bits
        return self._replace(value=self.value.astype(dtype), bits=bits)


def of_literal(x: int | float | complex) -> Number:
    if isinstance(x, complex):
        return Number(constant(x, COMPLEX128), is_nonzero=x != 0)
    dtype = np.dtype(type(x) if type(x) is not int or abs(x) >> 63 == 0 else float)
    if type(x) is int and dtype == FLOAT64:
        raise OverflowError(TOO_WIDE)
    return Number(constant(x, dtype), int(x).bit_length() if dtype != FLOAT64 else 0, x, x != 0)


def of_element(x: Value) -> Number:
    """An array's element as a Python number."""
    if x.dtype in dtypes.INEXACT:
        return Number(x.astype(COMPLEX128 if x.is_complex else FLOAT64))
    if x.dtype == dtypes.UINT64:
        x = _fitting(x, x >> 63 < 1)
    return Number(x if x.dtype == BOOL else x.astype(INT64), 8 * x.dtype.itemsize)


def _fitting(x: Value, holds: Value) -> Value:
    return build.check(x, holds, "OverflowError", TOO_WIDE)


def held_by_float(x: Value) -> Value:
    """An int64 that a variable is to hold as a float, where Python would keep the int."""
    return _fitting(x, Value.equals(*wide_integers.comparable(x, x.astype(FLOAT64))))


def _finite(x: Value) -> Value:
    return abs(x) < math.inf


def apply(function: Callable[..., Any], *operands: Number) -> Number | None:
    """What the function gives, or None if the graph has no form for it."""
    name = getattr(function, "__name__", "").rstrip("_")
    first, is_single = operands[0], len(operands) == 1
    is_complex = function is complex or getattr(cmath, name, None) is function
    if is_complex or any(x.value.is_complex for x in operands):
        return _of_complex(name, function, *operands)
    if function in (real, conjugate, imag):
        whole = first.widened(FLOAT64 if first.is_float else INT64)
        return Number(whole.value.imag, 0) if function is imag else whole
    if is_single and name in _ROUNDINGS:
        return _rounded(first, _ROUNDINGS[name]) if first.is_float else first.widened(INT64)
    if name == "float" and is_single:
        return first.widened(FLOAT64)
    if function in (math.gcd, math.lcm, math.isqrt):
        function(*(1.0 if x.is_float else 1 for x in operands))  # Raises Python's TypeError.
        return _integer_maths(name, [x.widened(INT64) for x in operands])
    if function is isclose:
        return _are_close(*(x.value.astype(FLOAT64) for x in operands))
    if getattr(math, name, None) is function:
        return _maths(name, [x.widened(FLOAT64) for x in operands])
    if getattr(operator, f"__{name}__", None) is not function:
        return None
    if name in ("and", "or", "xor") and all(x.value.dtype == BOOL for x in operands):
        return Number(function(*(x.value for x in operands)), 1)
    if name in COMPARISONS:
        compare = {"eq": Value.equals, "ne": Value.differs}.get(name, function)
        return Number(compare(*_comparable(*operands)), 1)
    is_float = any(x.is_float for x in operands)
    is_float |= name == "truediv" and not _needs_exact_quotient(*operands)
    is_float |= name == "pow" and (operands[1].literal or 0) < 0
    operands = tuple(x.widened(FLOAT64 if is_float else INT64) for x in operands)
    values = [x.value for x in operands]
    if name in ("truediv", "floordiv", "mod"):
        return _divided(name, *operands)
    if not is_float:
        return _of_integers(name, function, *operands)
    if name == "pow":
        return _power(*operands)
    if name in ("add", "sub", "mul", "neg", "abs", "pos"):
        return Number(values[0] if name == "pos" else function(*values))
    return None


def _comparable(x: Number, y: Number) -> tuple[Value, ...]:
    if x.is_float and y.is_wide:
        return _comparable(y, x)[::-1]
    is_small = y.literal is not None and abs(y.literal) < 2**wide_integers.FLOAT_BITS
    if x.is_wide and y.is_float and not is_small:
        return wide_integers.comparable(x.value, y.value)
    return tuple(
        each.value.astype(FLOAT64 if x.is_float or y.is_float else INT64) for each in (x, y)
    )


def _needs_exact_quotient(x: Number, y: Number) -> bool:
    only_scales = isinstance(y.literal, int) and y.literal.bit_count() == 1
    return (x.is_wide or y.is_wide) and not only_scales


def real(x: Any) -> Any:
    return x.real


def imag(x: Any) -> Any:
    return x.imag


def conjugate(x: Any) -> Any:
    return x.conjugate()


def isclose(a: Any, b: Any, rel_tol: Any, abs_tol: Any) -> bool:
    return math.isclose(a, b, rel_tol=rel_tol, abs_tol=abs_tol)


def _are_close(a: Value, b: Value, relative: Value, absolute: Value) -> Number:
    is_valid, gap = ~((relative < 0) | (absolute < 0)), abs(b - a)
    near = (gap <= abs(relative * a)) | (gap <= abs(relative * b)) | (gap <= absolute)
    close = a.equals(b) | (near & _finite(a) & _finite(b))
    return Number(build.check(close, is_valid, "ValueError", "tolerances must be non-negative"), 1)


def _integer_maths(name: str, operands: list[Number]) -> Number:
    def combine(x: Number, y: Number) -> Number:
        divisor = ufuncs.apply(np.gcd, x.value, y.value)
        if name == "gcd":
            return Number(divisor, max(x.bits, y.bits))
        share = ufuncs.apply(np.floor_divide, x.value, divisor)  # It is 0 where both are.
        return _product(Number(share, x.bits), y)

    if name != "isqrt":
        sizes = (_of_integers("abs", operator.abs, x) for x in operands)
        return functools.reduce(combine, filter(None, sizes))
    n = operands[0].value
    n = build.check(n, n >= 0, "ValueError", "isqrt() argument must be nonnegative")
    # Rounding never makes the root of an int64 too small, and at most one too large.
    root = elementwise("sqrt", build.select(n < 0, n - n, n).astype(FLOAT64)).astype(INT64)
    return Number(root - (root * root > n).astype(INT64), 32)


def _of_complex(name: str, function: Callable[..., Any], *operands: Number) -> Number | None:
    """Division and powers take NumPy's steps, so their last bits may not be Python's."""
    z, *others = values = [x.value.astype(COMPLEX128) for x in operands]
    if function is complex:
        if not others:
            return Number(z)
        [w] = others
        re = z.real - w.imag if operands[1].value.is_complex else z.real
        return Number(from_parts(re, w.real + z.imag if operands[0].value.is_complex else w.real))
    if getattr(cmath, name, None) is function:
        return _of_cmath(name, values)
    if function in (real, imag, conjugate):
        return Number(z.conj() if function is conjugate else function(z))
    if getattr(operator, f"__{name}__", None) is not function:
        if getattr(math, name, None) is function or name in (*_ROUNDINGS, "float"):
            function(*[1j] * len(operands))  # Raises Python's TypeError.
        return None
    function(*[1j] * len(operands))  # Likewise for an operator that complex numbers lack.
    if name in ("eq", "ne"):
        parts = (x._replace(value=x.value.real) if x.value.is_complex else x for x in operands)
        same = Value.equals(*_comparable(*parts)) & z.imag.equals(values[1].imag)
        return Number(same if name == "eq" else ~same, 1)
    if name == "truediv":
        return _divided(name, Number(z), operands[1]._replace(value=values[1]))
    if name == "pow":
        w, literal = values[1], operands[1].literal
        defined = z.differs(0) | (w.imag.equals(0) & ~(w.real < 0))
        z = build.check(z, defined, "ZeroDivisionError", "zero to a negative or complex power")
        result = ufuncs.apply(np.power, z, w if literal is None else literal)
        return Number(_in_range(result, values))
    return Number(
        _in_range(abs(z), [z]) if name == "abs" else z if name == "pos" else function(*values)
    )


def _in_range(result: Value, operands: list[Value]) -> Value:
    all_finite = functools.reduce(operator.and_, (ufuncs.apply(np.isfinite, x) for x in operands))
    overflows = ufuncs.apply(np.isinf, result) & all_finite
    return build.check(result, ~overflows, "OverflowError", "math range error")


def _of_cmath(name: str, values: list[Value]) -> Number | None:
    z = values[0]
    if name == "rect":
        radius, angle = (x.real for x in values)
        return Number(from_parts(*(radius * elementwise(f, angle) for f in ("cos", "sin"))))
    if name == "phase":
        return Number(elementwise("atan2", z.imag, z.real))
    ufunc = (_TOTAL | _PARTIAL | _OVERFLOWING).get(name)
    if ufunc is None or len(values) > 1:
        return None
    result = ufuncs.apply(ufunc, z)
    if name in ("log", "log10", "atan", "atanh"):
        is_pole = ufuncs.apply(np.isinf, result) & ufuncs.apply(np.isfinite, z)
        return Number(build.check(result, ~is_pole, "ValueError", "math domain error"))
    return Number(_in_range(result, values) if result.is_complex else result, 1)


def _rounded(x: Number, mode: str) -> Number:
    whole = build.check(x.value, x.value.equals(x.value), "ValueError", "NaN is not an integer")
    return Number(_fitting(elementwise(mode, whole), ~(abs(whole) >= 2.0**63)).astype(INT64), 63)


def _divided(name: str, x: Number, y: Number) -> Number:
    divisor = y.value
    if not y.is_nonzero:
        divisor = build.check(divisor, divisor.differs(0), "ZeroDivisionError", "division by zero")
    if name == "truediv":
        is_whole = divisor.dtype == INT64
        return Number(wide_integers.quotient(x.value, divisor) if is_whole else x.value / divisor)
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
