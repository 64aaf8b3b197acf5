"""Checks of arguments that many operations share. Each returns its argument normalised."""

from __future__ import annotations

import math
import operator
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fusion_mlir.errors import ArgumentError, AxisError, DTypeError, RangeError, ShapeError
from fusion_mlir.ir import build, dtypes, guards
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Expr, Size
from fusion_mlir.ir.values import Operand, Value, constant

T = TypeVar("T")
# One number for all spatial axes, or one for each.
PerAxis: TypeAlias = int | Sequence[int]


def whole(number: Any, role: str, least: int | None = 0) -> int:
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise DTypeError(f"{role} must be a whole number, not {reprlib.repr(number)}")
    checked = operator.index(number)
    if checked.bit_length() > 64:
        raise RangeError(f"{role} does not fit in 64 bits")
    if least is not None and checked < least:
        raise ArgumentError(f"{role} must be at least {least}, got {checked}")
    return checked


def size(number: Any, role: str, least: int | None = 0) -> Size:
    """A whole number that may be symbolic."""
    if not isinstance(number, Expr):
        return whole(number, role, least)
    if least is not None:
        guards.require(least, "<=", number, f"{role} must be at least {least}, got {number}")
    return number


def real(number: Any, role: str) -> float:
    if isinstance(number, bool) or not isinstance(number, int | float | np.number):
        raise DTypeError(f"{role} must be a number, not {reprlib.repr(number)}")
    checked = float(whole(number, role, None) if isinstance(number, int) else number)
    if math.isnan(checked):
        raise ArgumentError(f"{role} cannot be NaN")
    return checked


def flag(value: Any, role: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise DTypeError(f"{role} must be true or false, not {reprlib.repr(value)}")
    return bool(value)


def listed(items: Any) -> Sequence[Any]:
    """A sequence as it is, and anything else as a sequence of one."""
    if isinstance(items, np.ndarray):
        items = items.tolist()
    return items if isinstance(items, list | tuple | range) else [items]


def each_axis(numbers: Any, x: Value, role: str) -> Sequence[Any]:
    """One entry for each spatial axis of `x`."""
    count, given = x.ndim - 2, listed(numbers)
    if not isinstance(numbers, list | tuple | range) and len(given) == 1:
        return [given[0]] * count
    if len(given) != count:
        raise ArgumentError(
            f"{role} needs {count} number(s), one per spatial axis, not {len(given)}"
        )
    return given


def per_axis(numbers: PerAxis, x: Value, role: str, least: int) -> tuple[int, ...]:
    return tuple(whole(number, role, least) for number in each_axis(numbers, x, role))


def margins(amounts: Any, role: str) -> tuple[Size, Size]:
    """Padding before and after an axis, given as that pair or as one size for both."""
    pair = amounts if isinstance(amounts, list | tuple) else (amounts, amounts)
    if len(pair) != 2:
        raise ArgumentError(f"{role} takes pairs (before, after), not {reprlib.repr(amounts)}")
    return size(pair[0], role), size(pair[1], role)


def choice(name: Any, meanings: Mapping[str, T], role: str) -> T:
    """Looks up one of Burn's names, however it is cased: `NearestExact` or `nearest_exact`."""
    plain = name.replace("_", "").replace("-", "").lower() if isinstance(name, str) else None
    for known, meaning in meanings.items():
        if known.lower() == plain:
            return meaning
    raise ArgumentError(f"{role} must be one of {', '.join(meanings)}, not {reprlib.repr(name)}")


def axis(x: Value, number: Any) -> int:
    checked = whole(number, "an axis", None)
    if not -x.ndim <= checked < x.ndim:
        raise AxisError(f"axis {checked} is out of range for shape {x.shape}")
    return checked % x.ndim


def rank(x: Value, wanted: int, role: str) -> None:
    if x.ndim != wanted:
        raise ShapeError(f"{role} must have rank {wanted}, got shape {x.shape}")


def same_dtype(x: Value, *others: Value | None) -> None:
    for other in others:
        if other is not None and other.dtype != x.dtype:
            raise DTypeError(
                f"the tensors need one dtype, got {x.dtype} and {other.dtype}; cast one"
            )


def same_rank(*operands: Value) -> None:
    """Burn broadcasts only between equal ranks. Rank 0 is a scalar, and fits any."""
    if len({x.ndim for x in operands} - {0}) > 1:
        shapes = " and ".join(str(x.shape) for x in operands)
        raise ShapeError(f"shapes {shapes} need equal ranks to broadcast; add axes with reshape")


def shaped(x: Value, shape: Sequence[Size], role: str) -> Value:
    try:
        return build.conform(x, shape)
    except ShapeError:
        raise ShapeError(f"{role} must have shape {tuple(shape)}, got {x.shape}") from None


def number_as(number: Operand, dtype: DType) -> Value:
    """A scalar converted to `dtype`; a value is cast."""
    if isinstance(number, Value):
        return number.astype(dtype)
    plain = number.item() if isinstance(number, np.generic) else number
    if not isinstance(plain, int | float | Expr):
        raise DTypeError(f"expected a tensor or a number, got {reprlib.repr(number)}")
    return constant(plain, dtype)


def operand(x: Value, other: Operand) -> Value:
    """A tensor that fits `x`, or a scalar converted to its dtype."""
    if not isinstance(other, Value):
        return number_as(other, x.dtype)
    if other.spec is not x.spec:
        same_dtype(x, other)
        same_rank(x, other)
    return other


def mask(x: Value) -> Value:
    if x.dtype != dtypes.BOOL:
        raise DTypeError(f"mask must be bool, not {x.dtype}")
    return x


def indices(x: Value) -> Value:
    if x.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"indices must be integers, not {x.dtype}")
    return x


def as_indices(positions: Value, count: Size, dtype: Any) -> Value:
    """Positions below `count` in the dtype asked for, which must be able to hold them."""
    wanted = dtypes.as_dtype(dtype)
    if wanted not in dtypes.INTEGERS:
        raise DTypeError(f"indices must be integers, not {wanted}")
    if wanted.itemsize < 8:
        message = f"{wanted} cannot hold indices into {count} elements; use a wider dtype"
        room = int(dtypes.highest(wanted)) + 1
        if isinstance(count, int) and count > room:
            raise RangeError(message)
        guards.require(count, "<=", room, message)
    return positions.astype(wanted)
