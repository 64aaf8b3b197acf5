"""The functions of `scipy.linalg`. They ignore `overwrite_a` and `overwrite_b`."""

from __future__ import annotations

import math
from typing import Any

from fusion_mlir.errors import ArgumentError, DTypeError
from fusion_mlir.frontends.numpy import linalg, matrices
from fusion_mlir.frontends.numpy.matrices import array_of, square
from fusion_mlir.frontends.numpy.table import Order, implements, refusal
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.values import Value
from fusion_mlir.ops.linalg import functions
from fusion_mlir.ops.linalg.matrix import Matrix, hermitian, offsets, where

_TRANSPOSITIONS = {0: "N", 1: "T", 2: "C", "N": "N", "T": "T", "C": "C"}
_NOT_FINITE = "array must not contain infs or NaNs"


def _operands(*given: Any, check_finite: Any) -> list[Matrix]:
    """Arrays in the precision of SciPy's result."""
    found = list(map(matrices.parts_of, given))
    is_single = all(x.re.dtype == dtypes.FLOAT32 or x.re.dtype.itemsize < 4 for x in found)
    found = [x.astype(dtypes.FLOAT32 if is_single else dtypes.FLOAT64) for x in found]
    if not check_finite:
        return found
    return [
        matrices.unless(~(x.largest_parts() < math.inf), x, _NOT_FINITE, ValueError) for x in found
    ]


def _triangular(t: Matrix, b: Matrix, lower: bool) -> Matrix:
    return linalg.solved(functions.solve_lower if lower else functions.solve_upper, t, b)


@implements("scipy.linalg.solve_triangular", order=Order.UNKNOWN)
def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: Any = False,
    unit_diagonal: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
) -> Value:
    t, sides = _operands(a, b, check_finite=check_finite)
    if (how := _TRANSPOSITIONS.get(trans if isinstance(trans, str) else int(trans))) is None:
        raise ArgumentError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    t = square(t)
    t = where(offsets(t).differs(0), t, 1) if unit_diagonal else t
    t = t if how == "N" else t.T if how == "T" else t.H
    return array_of(_triangular(t, sides, bool(lower) == (how == "N")))


@implements("scipy.linalg.cholesky", order=Order.UNKNOWN)
def cholesky(
    a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True
) -> Value:
    [x] = _operands(a, check_finite=check_finite)
    return array_of(linalg.cholesky_factor(x, upper=not lower))


@implements("scipy.linalg.cho_factor", order=Order.UNKNOWN)
def cho_factor(
    a: Any, lower: Any = False, overwrite_a: Any = False, check_finite: Any = True
) -> tuple[Value, bool]:
    x = square(*_operands(a, check_finite=check_finite))
    is_used = offsets(x) <= 0 if lower else offsets(x) >= 0
    return array_of(where(is_used, linalg.cholesky_factor(x, upper=not lower), x)), bool(lower)


def _with_factor(factor: Matrix, b: Matrix, lower: bool) -> Matrix:
    first, second = (factor, factor.H) if lower else (factor.H, factor)
    x = _triangular(second, _triangular(first, matrices.right_side(b, factor), True), False)
    return matrices.reshaped(x, x.shape[:-1]) if b.re.ndim == 1 else x


@implements("scipy.linalg.cho_solve", order=Order.UNKNOWN)
def cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: Any = False, check_finite: Any = True
) -> Value:
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2:
        raise DTypeError("cho_solve takes the pair that cho_factor gives")
    factor, sides = _operands(c_and_lower[0], b, check_finite=check_finite)
    return array_of(_with_factor(square(factor), sides, bool(c_and_lower[1])))


@implements("scipy.linalg.solve", order=Order.UNKNOWN)
def solve(
    a: Any,
    b: Any,
    lower: Any = False,
    overwrite_a: Any = False,
    overwrite_b: Any = False,
    check_finite: Any = True,
    assume_a: Any = None,
    transposed: Any = False,
) -> Value:
    x, sides = _operands(a, b, check_finite=check_finite)
    x = square(x)
    if assume_a in ("pos", "positive definite"):
        factor = linalg.cholesky_factor(x, upper=not lower)
        return array_of(_with_factor(factor.conj() if transposed else factor, sides, bool(lower)))
    if assume_a in ("sym", "symmetric"):
        x = where(offsets(x) <= 0 if lower else offsets(x) >= 0, x, x.T)
    elif assume_a in ("her", "hermitian"):
        x = hermitian(x if lower else x.H)
    elif assume_a not in (None, "gen", "general"):
        raise refusal(f"scipy.linalg.solve with assume_a={assume_a!r}", "leave it out")
    return array_of(linalg.solved(functions.solve, x.T if transposed else x, sides))


@implements("scipy.linalg.inv", order=Order.UNKNOWN)
def inv(a: Any, overwrite_a: Any = False, check_finite: Any = True) -> Value:
    return linalg.inv(array_of(*_operands(a, check_finite=check_finite)))
