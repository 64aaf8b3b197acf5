"""The element-wise primitives on single numbers, some of which are symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from fusion_mlir.graph import dtypes, guards, sizes
from fusion_mlir.graph.dtypes import DType
from fusion_mlir.graph.sizes import Expr, Size

# Floats of no more binary digits than this multiply sizes without rounding.
_FINEST = 1 << 8


class UnknownError(Exception):
    """The result is no size, or depends on what the symbols are."""


@attrs.frozen
class Ratio:
    """A float that exporters make of a size on the way to another, as in `int(height * 0.5)`."""

    above: Size
    below: Size = 1


def holds(left: Size, relation: str, right: Size) -> bool | None:
    """Whether a relation holds. If only empty inputs could change that, a guard rules them out."""
    if (verdict := guards.Guard(left, relation, right).verdict()) is not None:
        return verdict
    raised = {symbol: symbol.expr + 1 for symbol in sizes.symbols_of(left - right)}
    verdict = guards.Guard(sizes.substitute(left - right, raised), relation, 0).verdict()
    if verdict is not None:
        for symbol in sorted(raised, key=str):
            guards.require(1, "<=", symbol.expr, f"{symbol} must not be 0")
    return verdict


def smaller(x: Size, y: Size) -> Size:
    return x if holds(x, "<=", y) else y if holds(y, "<=", x) else sizes.minimum(x, y)


def larger(x: Size, y: Size) -> Size:
    return y if holds(x, "<=", y) else x if holds(y, "<=", x) else sizes.maximum(x, y)


def _decided(left: Size, relation: str, right: Size) -> bool:
    if (verdict := holds(left, relation, right)) is None:
        raise UnknownError
    return verdict


def _sign(x: Size) -> int:
    return 1 if holds(0, "<=", x) or not _decided(x, "<=", 0) else -1


def _quotient(x: Size, y: Size) -> Size:
    """Division toward zero."""
    if (exact := sizes.exact_quotient(x, y)) is not None:
        return exact
    if holds(0, "<=", x) is None and isinstance(y, int) and y > 0:
        return sizes.maximum(x, 0) // y - sizes.maximum(-x, 0) // y
    return sizes.floordiv(x * _sign(x), y * _sign(y)) * (_sign(x) * _sign(y))


def _power(x: Size, y: Size) -> Size:
    if not isinstance(y, int) or not 0 <= y <= 4:
        raise UnknownError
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
    "eq": lambda x, y: _decided(x, "==", y),
    "ne": lambda x, y: not _decided(x, "==", y),
    "le": lambda x, y: _decided(x, "<=", y),
    "lt": lambda x, y: not _decided(y, "<=", x),
}
_ROUNDINGS: dict[str, Callable[[Size, Size], Size]] = {
    "floor": sizes.floordiv,
    "ceil": sizes.ceildiv,
    "trunc": _quotient,
}


def exact_ratio(x: Any) -> Ratio:
    """`x` as a ratio that a float holds exactly."""
    if isinstance(x, int | Expr):
        return Ratio(x)
    if not isinstance(x, Ratio):
        if not (float(x) * _FINEST).is_integer():
            raise UnknownError
        x = Ratio(*float(x).as_integer_ratio())
    if not isinstance(x.below, int) or _FINEST % x.below:
        raise UnknownError
    return x


def _on_ratios(name: str, *operands: Any) -> Any:
    if name in _ROUNDINGS:
        x = operands[0] if isinstance(operands[0], Ratio) else exact_ratio(operands[0])
        return Ratio(_ROUNDINGS[name](x.above, x.below))
    match name, [exact_ratio(x) for x in operands]:
        case "neg" | "abs", [x]:
            return Ratio(_ON_SIZES[name](x.above), x.below)
        case "mul", [x, y]:
            return Ratio(x.above * y.above, x.below * y.below)
        case "div", [x, y] if y.above != 0:
            return Ratio(x.above * y.below * _sign(y.above), x.below * y.above * _sign(y.above))
        case "add" | "sub" | "min" | "max" | "eq" | "ne" | "le" | "lt", [x, y]:
            result = _ON_SIZES[name](x.above * y.below, y.above * x.below)
            return result if isinstance(result, bool) else Ratio(result, x.below * y.below)
    raise UnknownError


def _cast(x: Any, dtype: DType) -> Any:
    if dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        return x if isinstance(x, Ratio) else exact_ratio(x)
    if dtype in (dtypes.INT32, dtypes.INT64):
        return x if isinstance(x, int | Expr) else _on_ratios("trunc", x).above
    if dtype == dtypes.BOOL:
        return _on_ratios("ne", x, 0)
    raise UnknownError


def apply(name: str, source: DType, result: DType, *operands: Any) -> Any:
    """One element of a primitive's result."""
    if name == "cast":
        return _cast(operands[0], result)
    if source in dtypes.FLOATS:
        return _on_ratios(name, *operands)
    if name not in _ON_SIZES:
        raise UnknownError
    return _ON_SIZES[name](*operands)
