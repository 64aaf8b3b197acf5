"""Element-wise arithmetic, comparisons, logic and maths functions.

`rhs` is a tensor of the dtype and rank of `lhs`, or a scalar, which is converted to that dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from numpy.typing import DTypeLike

from fusion_mlir.autodiff.composites import partials_of
from fusion_mlir.errors import ArgumentError, DTypeError
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.dtypes import ALL, BITS, BOOL, FLOATS, INTEGERS, NUMBERS, DType
from fusion_mlir.ir.values import Operand, Value, constant, elementwise
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import clip, widened
from fusion_mlir.ops.registry import operation


def _unary(allowed: tuple[DType, ...], primitive: str, summary: str, *names: str) -> None:
    def function(input: Value) -> Value:
        return elementwise(primitive, input)

    _register(function, allowed, summary, names or [primitive])


def _binary(
    allowed: tuple[DType, ...], primitive: str, summary: str, *names: str, swapped: bool = False
) -> None:
    def function(lhs: Value, rhs: Operand) -> Value:
        other = checks.operand(lhs, rhs)
        return elementwise(primitive, *((other, lhs) if swapped else (lhs, other)))

    _register(function, allowed, summary, names or [primitive])


def _register(
    function: Callable[..., Value],
    allowed: tuple[DType, ...],
    summary: str,
    names: tuple[str, ...] | list[str],
) -> None:
    function.__doc__ = summary
    operation(allowed, *names)(function)


_binary(NUMBERS, "add", "`lhs + rhs`; integers wrap.")
_binary(NUMBERS, "sub", "`lhs - rhs`; integers wrap.")
_binary(NUMBERS, "mul", "`lhs * rhs`; integers wrap.")
_binary(NUMBERS, "div", "`lhs / rhs`. Integers round toward zero, and give 0 for a zero divisor.")
_unary(NUMBERS, "neg", "`-input`; integers wrap.")
_unary(NUMBERS, "abs", "The magnitude; the lowest integer wraps to itself.")
_binary(NUMBERS, "max", "Raises what is below `rhs` to it; NaN passes.", "clamp_min")
_binary(NUMBERS, "min", "Lowers what is above `rhs` to it; NaN passes.", "clamp_max")

_binary(ALL, "eq", "`lhs == rhs`; NaN equals nothing.", "equal")
_binary(ALL, "ne", "`lhs != rhs`.", "not_equal")
_binary(NUMBERS, "lt", "`lhs < rhs`.", "lower")
_binary(NUMBERS, "le", "`lhs <= rhs`.", "lower_equal")
_binary(NUMBERS, "lt", "`lhs > rhs`.", "greater", swapped=True)
_binary(NUMBERS, "le", "`lhs >= rhs`.", "greater_equal", swapped=True)

_unary((BOOL,), "not", "Logical not.", "not_", "logical_not")
_binary((BOOL,), "and", "Logical and.", "and_", "logical_and")
_binary((BOOL,), "or", "Logical or.", "or_", "logical_or")
_binary((BOOL,), "xor", "Logical exclusive or.", "xor", "logical_xor")
_unary(BITS, "not", "Flips every bit.", "bitwise_not")
_binary(BITS, "and", "Bitwise and.", "bitwise_and")
_binary(BITS, "or", "Bitwise or.", "bitwise_or")
_binary(BITS, "xor", "Bitwise exclusive or.", "bitwise_xor")
_binary(INTEGERS, "shl", "`lhs << rhs`; 0 from the dtype's width on.", "bitwise_left_shift")
_binary(INTEGERS, "shr", "`lhs >> rhs`, arithmetic if signed.", "bitwise_right_shift")

_unary(FLOATS, "exp", "The exponential.")
_unary(FLOATS, "log", "The natural logarithm.")
_unary(FLOATS, "log1p", "`log(1 + input)`, accurate near zero.")
_unary(FLOATS, "sqrt", "The square root.")
_unary(FLOATS, "erf", "The error function.")
for _name, _meaning in {"sin": "sine", "cos": "cosine", "tan": "tangent"}.items():
    for _short, _long in ((_name, _meaning), (f"{_name}h", f"hyperbolic {_meaning}")):
        _unary(FLOATS, _short, f"The {_long}.")
        _unary(FLOATS, f"a{_short}", f"The inverse {_long}.", f"arc_{_short}", f"arc{_short}")
_binary(FLOATS, "atan2", "The angle of the point `(rhs, lhs)`.", "arc_tan2", "arctan2")
_binary(FLOATS, "hypot", "`sqrt(lhs² + rhs²)` without overflow.")
_binary(FLOATS, "pow", "C's `pow`: a negative base needs a whole exponent.", "powf")
_unary(FLOATS, "round", "The nearest whole number; halves go to the even one.")
_unary(FLOATS, "floor", "Rounds down.")
_unary(FLOATS, "ceil", "Rounds up.")
_unary(FLOATS, "trunc", "Rounds toward zero.")


@operation(NUMBERS)
def rem(lhs: Value, rhs: Operand) -> Value:
    """The remainder with the sign of `rhs`, as NumPy's; it does not pair with `div`."""
    return remainder(lhs, checks.operand(lhs, rhs))


def truncation_rounded_up(rest: Value, y: Value) -> Value:
    """Whether the truncated quotient, whose remainder is `rest`, is above the floored one."""
    return rest.differs(0) & ((rest < 0) ^ (y < 0))


def remainder(x: Value, y: Value) -> Value:
    """That of the floored quotient."""
    rest = elementwise("rem", x, y)
    if x.dtype in dtypes.UNSIGNED:
        return rest
    moved = build.select(truncation_rounded_up(rest, y), rest + y, rest)
    if x.dtype not in FLOATS:
        return moved
    zero = constant(0, x.dtype)
    return build.select(rest.equals(0), build.select(y < 0, -zero, zero), moved)


@partials_of(remainder)
def _remainder_partials(result: Value, x: Value, y: Value) -> list[Operand]:
    return [1, -elementwise("round", (x - result) / y)]


@operation(NUMBERS)
def powi(lhs: Value, rhs: Operand) -> Value:
    """`lhs` to a whole power. Integers wrap, and `0 ** 0` is 1. Floats take integer `rhs` too."""
    if lhs.dtype not in FLOATS:
        return elementwise("pow", lhs, checks.operand(lhs, rhs))
    # 16-bit floats cannot tell an odd exponent from an even one beyond 256 or 2048.
    base = widened(lhs)
    if isinstance(rhs, Value) and rhs.dtype not in INTEGERS:
        checks.same_dtype(lhs, rhs)
    exponent = checks.operand(base, checks.number_as(rhs, base.dtype))
    return elementwise("pow", base, exponent).astype(lhs.dtype)


@operation(FLOATS)
def recip(input: Value) -> Value:
    """`1 / input`."""
    return 1 / input


@operation(NUMBERS)
def sign(input: Value) -> Value:
    """-1, 0 or 1; NaN passes."""
    signs = (input > 0).astype(input.dtype) - (input < 0).astype(input.dtype)
    return build.select(is_nan(input), input, signs) if input.dtype in FLOATS else signs


@operation(NUMBERS)
def clamp(tensor: Value, min: Operand, max: Operand) -> Value:
    """Limits each element to `[min, max]`; NaN passes."""
    if isinstance(min, int | float) and isinstance(max, int | float) and min > max:
        raise ArgumentError(f"min, {min}, is above max, {max}")
    return clip(tensor, checks.operand(tensor, min), checks.operand(tensor, max))


@operation(FLOATS)
def is_nan(input: Value) -> Value:
    """Whether each element is NaN."""
    return input.differs(input)


@operation(FLOATS)
def is_inf(input: Value) -> Value:
    """Whether each element is infinite, of either sign."""
    return abs(input).equals(math.inf)


@operation(ALL)
def mask_where(tensor: Value, mask: Value, value: Operand) -> Value:
    """`value` where `mask` is true, else `tensor`. All three broadcast."""
    chosen = checks.operand(tensor, value)
    checks.same_rank(tensor, checks.mask(mask), chosen)
    return build.select(mask, chosen, tensor)


@operation(ALL)
def mask_fill(tensor: Value, mask: Value, value: Operand) -> Value:
    """The scalar `value` where `mask` is true, else `tensor`."""
    return mask_where(tensor, mask, value)


@operation(ALL)
def cast(input: Value, dtype: DTypeLike) -> Value:
    """Converts to `dtype`. Integers wrap; a float saturates as an integer, and NaN gives 0."""
    return input.astype(dtypes.as_dtype(dtype))


@operation(ALL)
def into_float(input: Value, dtype: DTypeLike = "float32") -> Value:
    """The nearest float."""
    if dtypes.as_dtype(dtype) not in FLOATS:
        raise DTypeError(f"into_float gives floats, not {dtype}")
    return cast(input, dtype)


@operation(ALL)
def into_int(input: Value, dtype: DTypeLike = "int32") -> Value:
    """Rounds toward zero and saturates; NaN gives 0."""
    if dtypes.as_dtype(dtype) not in INTEGERS:
        raise DTypeError(f"into_int gives integers, not {dtype}")
    return cast(input, dtype)
