"""Element-wise arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math

from fusion_mlir.frontends.onnx import known, symbolic
from fusion_mlir.frontends.onnx.broadcasting import together
from fusion_mlir.frontends.onnx.table import choose, one_of, operator
from fusion_mlir.frontends.onnx.tensors import dtype_of
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import arithmetic
from fusion_mlir.ops.common import widened

_SAME_NAME = (
    "Abs Neg Sqrt Floor Ceil Round Exp Expm1 Log Log1p Erf Not And Or Xor Add Sub Mul Div "
    "Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
)
_PRIMITIVES = {
    **{name: name.lower() for name in _SAME_NAME.split()},
    **{f"Bitwise{name}": name.lower() for name in ("Not", "And", "Or", "Xor")},
    **{"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Where": "select"},
}


def _elementwise(primitive: str, *operands: Value) -> Value:
    return elementwise(primitive, *together(*operands))


def _swapped(primitive: str, x: Value, y: Value) -> Value:
    return _elementwise(primitive, y, x)


for _name, _primitive in _PRIMITIVES.items():
    operator(_name)(functools.partial(_elementwise, _primitive))

operator("Greater")(functools.partial(_swapped, "lt"))
operator("GreaterOrEqual")(functools.partial(_swapped, "le"))
operator("Reciprocal")(arithmetic.recip)
operator("Sign")(arithmetic.sign)
operator("IsNaN")(arithmetic.is_nan)


def _variadic(primitive: str, *operands: Value) -> Value:
    return functools.reduce(functools.partial(_elementwise, primitive), operands)


for _name, _primitive in {"Sum": "add", "Min": "min", "Max": "max"}.items():
    operator(_name)(functools.partial(_variadic, _primitive))


@operator("Mean")
def mean(*operands: Value) -> Value:
    return (_variadic("add", *map(widened, operands)) / len(operands)).astype(operands[0].dtype)


@operator("Pow")
def power(base: Value, exponent: Value) -> Value:
    wide = base.dtype
    if exponent.dtype != base.dtype:
        mixed = base.dtype not in dtypes.FLOATS and exponent.dtype in dtypes.FLOATS
        wide = dtypes.FLOAT64 if mixed else dtypes.accumulator(base.dtype)
    return _elementwise("pow", base.astype(wide), exponent.astype(wide)).astype(base.dtype)


@operator("Mod")
def mod(x: Value, y: Value, *, fmod: bool) -> Value:
    x, y = together(x, y)
    if fmod:
        return elementwise("rem", x, y)
    if x.dtype == dtypes.INT64 and (size := _size_remainder(x, y)) is not None:
        return size
    rank = max(x.ndim, y.ndim)
    return arithmetic.rem(*(z.reshape((1,) * (rank - z.ndim) + z.shape) for z in (x, y)))


def _size_remainder(x: Value, y: Value) -> Value | None:
    """`Mod` of sizes. The general form compares with zero, which cannot be folded on a symbol."""
    if (
        x.size != 1
        or y.size != 1
        or known.constant_value(x) is None
        or known.constant_value(y) is None
    ):
        return None
    dividend, divisor = known.size(x, "A"), known.size(y, "B")
    if not symbolic.assume_at_most(1, divisor):
        return None
    return build.full(max(x.shape, y.shape), dividend % divisor, x.dtype)


@operator("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    return _elementwise(choose("direction", direction, {"LEFT": "shl", "RIGHT": "shr"}), x, y)


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: bool, detect_positive: bool) -> Value:
    return (x.equals(-math.inf) & detect_negative) | (x.equals(math.inf) & detect_positive)


@operator("Clip")
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    for primitive, bound in (("max", low), ("min", high)):
        if bound is not None:
            x = elementwise(primitive, x, known.scalar(bound, "a bound"))
    return x


@operator("Cast")
def cast(x: Value, *, to: int, saturate: bool = True, round_mode: str = "up") -> Value:
    """The two options concern only floats of 8 bits, which are refused."""
    one_of("round_mode", round_mode, "up", "down", "nearest")
    return x.astype(dtype_of(to))


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: bool = True) -> Value:
    return x.astype(like.dtype)


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    return (x.astype(dtypes.UINT8) if x.dtype == dtypes.BOOL else x).bitcast(dtype_of(to))
