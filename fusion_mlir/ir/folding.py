"""Constant folding: the element-wise primitives, evaluated with NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import FLOATS, INTEGERS, DType

# NumPy computes these exactly as a kernel does.
_EXACT: dict[str, np.ufunc] = {
    "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "not": np.invert,
    "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint,
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "rem": np.fmod,
    "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "gcd": np.gcd, "shl": np.left_shift, "shr": np.right_shift,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
}  # fmt: skip
UFUNCS: dict[str, np.ufunc] = {**_EXACT, "pow": np.power, "exp": np.exp, "log": np.log}


def fold(name: str, operands: Sequence[Any], dtype: DType, *, exact: bool) -> Any:
    """A primitive on NumPy arrays or scalars, as an array of `dtype`; None if it is not folded.

    With `exact`, only a result that has the same bits as a kernel's is given.
    """
    with np.errstate(all="ignore"):
        result = _evaluate(name, operands, dtype, exact)
        return None if result is None else np.asarray(result).astype(dtype, copy=False)


def _evaluate(name: str, operands: Sequence[Any], dtype: DType, exact: bool) -> Any:
    match name, operands:
        case "bitcast", [x]:
            return np.asarray(x).view(dtype)
        case "cast", [x]:
            return _saturate(x, dtype) if x.dtype in FLOATS and dtype in INTEGERS else x
        case "div", [x, y] if dtype in INTEGERS:  # Truncates, where NumPy floors.
            return (x - np.fmod(x, y)) // y
        case "pow", [x, y] if dtype in INTEGERS:
            return np.power(x, y) if np.all(y >= 0) else None
        case "max" | "min", [x, y] if exact and dtype in FLOATS and np.any((x == 0) & (y == 0)):
            return None  # Targets differ in which of 0.0 and -0.0 wins.
    ufunc = (_EXACT if exact else UFUNCS).get(name)
    return None if ufunc is None else ufunc(*operands)


def _saturate(x: Any, dtype: DType) -> Any:
    """A float cast to an integer: clamped to its range, and 0 for NaN."""
    low, high = dtype.type(dtypes.lowest(dtype)), dtype.type(dtypes.highest(dtype))
    wide = np.nan_to_num(x.astype(np.float64))
    # `high` may round up as a float, so it cannot be a bound of `clip`.
    return np.where(wide >= float(high), high, np.maximum(wide, float(low)).astype(dtype))
