"""Constant folding of element-wise primitives on scalars that may be symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from fusion_mlir.ir import bounds, dtypes, guards, sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Expr, Size

# A float that is a multiple of 1/256 multiplies a size without rounding.
_MAX_DENOMINATOR = 1 << 8


class NotFoldableError(Exception):
    """The result cannot be written as a size, or depends on the symbols' values."""


@attrs.frozen
class Ratio:
    """A float computed from sizes, held exactly. Exporters write them in `int(height * 0.5)`."""

    numerator: Size
    denominator: Size = 1


def assume_at_most(lesser: Size, greater: Size) -> bool:
    """Whether `lesser <= greater` is provable or guarded, if need be by a guard that no size is 0.

    One that depends on the data may well be 0.
    """
    if guards.is_assumed(lesser, greater):
        return True
    symbols = sizes.symbols_of(greater - lesser)
    nonzero = {each: each.expr + 1 for each in symbols if not bounds.from_data(each.expr)}
    if not (
        sizes.is_nonnegative(greater - lesser)
        or sizes.is_nonnegative(sizes.substitute(greater - lesser, nonzero))
    ):
        return False
    guards.require(lesser, "<=", greater, f"{lesser} is above {greater}")
    return True


def _ordered(x: Size, y: Size) -> tuple[Size, Size] | None:
    if sizes.is_nonnegative(x - y):
        return y, x
    return (x, y) if assume_at_most(x, y) else (y, x) if assume_at_most(y, x) else None


def smaller(x: Size, y: Size) -> Size:
    return pair[0] if (pair := _ordered(x, y)) else sizes.minimum(x, y)


def larger(x: Size, y: Size) -> Size:
    return pair[1] if (pair := _ordered(x, y)) else sizes.maximum(x, y)


def _at_most(x: Size, y: Size) -> bool:
    if assume_at_most(x, y):
        return True
    if assume_at_most(y + 1, x):
        return False
    raise NotFoldableError


def _equal(x: Size, y: Size) -> bool:
    if x != y and not (assume_at_most(x + 1, y) or assume_at_most(y + 1, x)):
        raise NotFoldableError
    return x == y


def _sign(x: Size) -> int:
    return 1 if assume_at_most(0, x) or not _at_most(x, 0) else -1


def _quotient(x: Size, y: Size) -> Size:
    """Division toward zero."""
    if (exact := sizes.exact_quotient(x, y)) is not None:
        return exact
    if isinstance(y, int) and y > 0 and not assume_at_most(0, x):
        return sizes.maximum(x, 0) // y - sizes.maximum(-x, 0) // y
    return sizes.floordiv(x * _sign(x), y * _sign(y)) * (_sign(x) * _sign(y))


def _power(x: Size, y: Size) -> Size:
    if not isinstance(y, int) or not 0 <= y <= 4:
        raise NotFoldableError
    return sizes.product([x] * y)


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "neg": lambda x: -x,
    "abs": lambda x: x * _sign(x),
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": _quotient,
    "rem": lambda x, y: x - y * _quotient(x, y),
    "pow": _power,
    "min": smaller,
    "max": larger,
    "eq": _equal,
    "ne": lambda x, y: not _equal(x, y),
    "le": _at_most,
    "lt": lambda x, y: not _at_most(y, x),
}
_ROUNDINGS: dict[str, Callable[[Size, Size], Size]] = {
    "floor": sizes.floordiv,
    "ceil": sizes.ceildiv,
    "trunc": _quotient,
}


def _exact_ratio(x: Any) -> Ratio:
    """`x` as a ratio that a float holds exactly."""
    if isinstance(x, int | Expr):
        return Ratio(x)
    if isinstance(x, Ratio):
        if isinstance(x.denominator, int) and _MAX_DENOMINATOR % x.denominator == 0:
            return x
    elif (float(x) * _MAX_DENOMINATOR).is_integer():
        return Ratio(*float(x).as_integer_ratio())
    raise NotFoldableError


def _on_ratios(name: str, *operands: Any) -> Any:
    if name in _ROUNDINGS:
        x = operands[0] if isinstance(operands[0], Ratio) else _exact_ratio(operands[0])
        return Ratio(_ROUNDINGS[name](x.numerator, x.denominator))
    match name, [_exact_ratio(x) for x in operands]:
        case "neg" | "abs", [x]:
            return Ratio(_ON_SIZES[name](x.numerator), x.denominator)
        case "mul", [x, y]:
            return Ratio(x.numerator * y.numerator, x.denominator * y.denominator)
        case "div", [x, y] if y.numerator != 0:
            return Ratio(
                x.numerator * y.denominator * _sign(y.numerator),
                x.denominator * y.numerator * _sign(y.numerator),
            )
        case "add" | "sub" | "min" | "max" | "eq" | "ne" | "le" | "lt", [x, y]:
            result = _ON_SIZES[name](x.numerator * y.denominator, y.numerator * x.denominator)
            return (
                result if isinstance(result, bool) else Ratio(result, x.denominator * y.denominator)
            )
    raise NotFoldableError


def _cast(x: Any, dtype: DType) -> Any:
    if dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        return x if isinstance(x, Ratio) else _exact_ratio(x)
    if dtype in (dtypes.INT32, dtypes.INT64):
        return x if isinstance(x, int | Expr) else _on_ratios("trunc", x).numerator
    if dtype == dtypes.BOOL:
        return _on_ratios("ne", x, 0)
    raise NotFoldableError


def apply(name: str, source: DType, result: DType, *operands: Any) -> Any:
    """One element of a primitive's result."""
    if name == "cast":
        return _cast(operands[0], result)
    if source in dtypes.FLOATS:
        return _on_ratios(name, *operands)
    if name not in _ON_SIZES:
        raise NotFoldableError
    return _ON_SIZES[name](*operands)
