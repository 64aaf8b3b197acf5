"""The solvers and factorisations of `np.linalg`, and `np.polyfit`."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from fusion_mlir.errors import ArgumentError, DTypeError, MatrixError
from fusion_mlir.frontends.numpy import arguments, creation, matrices
from fusion_mlir.frontends.numpy.matrices import (
    array_of,
    numbers,
    operands,
    oriented,
    reshaped,
    square,
    stack,
    unless,
    vectors,
)
from fusion_mlir.frontends.numpy.table import Order, implements
from fusion_mlir.ir import build, guards, sizes
from fusion_mlir.ir.dtypes import FLOAT64, INT32, INT64, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant
from fusion_mlir.ops.linalg import functions
from fusion_mlir.ops.linalg.matrix import Matrix, hermitian, offsets, sqrt, where
from fusion_mlir.ops.linalg.stacks import StackFunction

SINGULAR, INDEFINITE = "Singular matrix", "Matrix is not positive definite"
_NUMPY = importlib.import_module("numpy.linalg._linalg")  # It has the classes of the results.


def solved(solver: StackFunction, a: Matrix, b: Matrix) -> Matrix:
    """`solver(a, b)` by NumPy's rules: `b` is a vector only if it has one axis."""
    sides = matrices.right_side(b, a)
    if a.re.ndim == 2 and sides.re.ndim > 2:  # One factorisation serves all.
        columns = reshaped(sides.T, (sizes.product(sides.T.shape[:-1]), a.rows)).T
        return reshaped(solved(solver, a, columns).T, sides.T.shape).T
    x, is_singular = solver(a, sides)
    x = unless(is_singular.re, x, SINGULAR)
    return reshaped(x, x.shape[:-1]) if b.re.ndim == 1 else x


@implements("linalg.solve", order=Order.ROWS)
def solve(a: Any, b: Any) -> Value:
    matrix, sides = operands(a, b)
    return array_of(solved(functions.solve, square(matrix), sides))


def _inverse(a: Matrix) -> Matrix:
    inverse, is_singular = functions.inv(square(a))
    return unless(is_singular.re, inverse, SINGULAR)


@implements("linalg.inv", order=Order.ROWS)
def inv(a: Any) -> Value:
    return array_of(_inverse(*operands(a)))


@implements("linalg.tensorsolve", order=Order.ROWS)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Value:
    x, y = operands(a, b)
    if axes is not None:
        last = arguments.axes(axes, x.re.ndim)
        x = x.map(lambda part: arguments.move_axes(part, last, part.ndim))
    shape = x.shape[y.re.ndim :]
    matrix = square(reshaped(x, (sizes.product(x.shape[: y.re.ndim]), sizes.product(shape))))
    return array_of(reshaped(solved(functions.solve, matrix, reshaped(y, (y.re.size,))), shape))


@implements("linalg.tensorinv", order=Order.ROWS)
def tensorinv(a: Any, ind: Any = 2) -> Value:
    [x], count = operands(a), arguments.integer(ind)
    if count <= 0:
        raise ArgumentError(f"ind must be positive, not {count}")
    first, rest = x.shape[:count], x.shape[count:]
    inverse = _inverse(reshaped(x, (sizes.product(first), sizes.product(rest))))
    return array_of(reshaped(inverse, (*rest, *first)))


def cholesky_factor(a: Matrix, *, upper: bool) -> Matrix:
    """From the same triangle of `a`."""
    factor, is_indefinite = functions.cholesky(square(a).T if upper else square(a))
    return unless(is_indefinite.re, factor.T if upper else factor, INDEFINITE)


@implements("linalg.cholesky", order=Order.ROWS)
def cholesky(a: Any, /, *, upper: Any = False) -> Value:
    return array_of(cholesky_factor(*operands(a), upper=bool(upper)))


@implements("linalg.det")
def det(a: Any) -> Value:
    return numbers(*functions.det(square(*operands(a))))


@implements("linalg.slogdet")
def slogdet(a: Any) -> Any:
    return _NUMPY.SlogdetResult(*map(numbers, functions.slogdet(square(*operands(a)))))


@implements("linalg.qr", order=Order.UNKNOWN)
def qr(a: Any, mode: Any = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r", "raw"):
        raise ArgumentError(f"unrecognized mode {mode!r}")
    x = stack(*operands(a))
    if mode == "raw":
        packed, taus = functions.reflections(x)
        return array_of(packed), vectors(taus)
    q, r = map(array_of, functions.qr(x, complete=mode == "complete"))
    return r if mode == "r" else _NUMPY.QRResult(q, r)


def _is_nan(x: Matrix) -> Value:
    sizes_ = x.largest_parts()
    return sizes_.differs(sizes_)


def _eigenpairs(a: Any, triangle: Any) -> tuple[Matrix, Matrix]:
    if not isinstance(triangle, str) or triangle.upper() not in ("L", "U"):
        raise ArgumentError("UPLO argument must be 'L' or 'U'")
    x = matrices.fixed_if_stacked(square(*operands(a)))
    x = x if triangle.upper() == "L" else x.H
    values, columns = functions.eigh(x)
    if sizes.is_less(x.rows, 3):  # LAPACK does not iterate on these, so it cannot fail.
        return values, columns
    failed, message = _is_nan(x) & (offsets(x) <= 0), "Eigenvalues did not converge"
    return unless(failed, values, message), unless(failed, columns, message)


@implements("linalg.eigh", order=Order.ROWS)
def eigh(a: Any, UPLO: Any = "L") -> Any:
    values, columns = _eigenpairs(a, UPLO)
    return _NUMPY.EighResult(vectors(values), array_of(columns))


@implements("linalg.eigvalsh", order=Order.ROWS)
def eigvalsh(a: Any, UPLO: Any = "L") -> Value:
    return vectors(_eigenpairs(a, UPLO)[0])


def _for_svd(x: Matrix, is_hermitian: Any = False) -> Matrix:
    x = matrices.fixed_if_stacked(hermitian(square(x)) if is_hermitian else stack(x))
    return unless(_is_nan(x), x, "SVD did not converge")


@implements("linalg.svd", order=Order.ROWS)
def svd(a: Any, full_matrices: Any = True, compute_uv: Any = True, hermitian: Any = False) -> Any:
    x = _for_svd(operands(a)[0], hermitian)
    count, is_full = guards.smaller(x.rows, x.columns), bool(full_matrices and compute_uv)
    u, values, vh = functions.svd(oriented(x), full=is_full)
    u, values = u[: x.rows, : x.rows if is_full else count], values[:, :count]
    vh = vh[: x.columns if is_full else count, : x.columns]
    return (
        _NUMPY.SVDResult(array_of(u), vectors(values), array_of(vh))
        if compute_uv
        else vectors(values)
    )


@implements("linalg.svdvals", order=Order.ROWS)
def svdvals(x: Any, /) -> Value:
    values: Value = svd(x, compute_uv=False)
    return values


def _rounding_error(count: Size, dtype: DType) -> Value:
    return constant(count, FLOAT64) * float(np.finfo(dtype).eps)


@implements("linalg.pinv", order=Order.ROWS)
def pinv(a: Any, rcond: Any = None, hermitian: Any = False, *, rtol: Any = ...) -> Value:
    x = _for_svd(operands(a)[0], hermitian)
    is_default = rtol is not None and (rtol is ... or not arguments.given(rtol))
    if rcond is not None and not is_default:
        raise ArgumentError("`rtol` and `rcond` can't be both set")
    if rcond is None:
        rcond = 1e-15 if is_default else rtol
    if rcond is None:
        rcond = _rounding_error(sizes.maximum(x.rows, x.columns), x.re.dtype)
    [inverse] = functions.pinv(oriented(x), matrices.per_matrix(rcond, x.re.dtype))
    return array_of(inverse[: x.columns, : x.rows])


@implements("linalg.matrix_rank")
def matrix_rank(A: Any, tol: Any = None, hermitian: Any = False, *, rtol: Any = None) -> Value:
    if tol is not None and rtol is not None:
        raise ArgumentError("`tol` and `rtol` can't be both set")
    if (given := matrices.parts_of(A)).re.ndim < 2:
        nonzero = arguments.flattened(given.largest_parts().differs(0)).astype(INT64)
        return (build.reduce(nonzero, [0], "sum", keepdims=False) > 0).astype(INT64)
    x = _for_svd(operands(A)[0], hermitian)
    values = functions.svd(oriented(x))[1][:, : guards.smaller(x.rows, x.columns)]
    if tol is None and rtol is None:
        rtol = _rounding_error(sizes.maximum(x.rows, x.columns), x.re.dtype)
    limit = matrices.per_matrix(rtol if tol is None else tol, FLOAT64)
    if tol is None:
        limit = limit * values[:, : sizes.minimum(values.columns, 1)].sum(1).astype(FLOAT64)
    return numbers(Matrix((values.re.astype(FLOAT64) > limit.re).astype(INT64)).sum(1))


def _least_squares(a: Matrix, b: Matrix, rcond: Any) -> tuple[Matrix, Matrix, Matrix, Matrix]:
    """The solution, the squared residuals as a row, the rank and the singular values."""
    limit = matrices.per_matrix(rcond, a.re.dtype)
    limit = where(~((limit.re <= 0) | (limit.re >= 1)), limit, 2.0**-53)  # As LAPACK does.
    whole = oriented(_for_svd(a))
    x, values, rank = functions.lstsq(whole, matrices.padded(b, whole.rows, b.columns), limit)
    x, values = x[: a.columns, :], values[:, : guards.smaller(a.rows, a.columns)]
    wide = [each.astype(FLOAT64) for each in (a, x, b)]
    residuals = Matrix((wide[2] - wide[0] @ wide[1]).squares()).sum(0)
    return x, residuals.astype(a.re.dtype), rank.astype(INT32), values


def _reported(residuals: Matrix, rank: Matrix, a: Matrix) -> Value:
    """NumPy gives the residuals only of a tall matrix of full rank."""
    if sizes.is_nonnegative(a.columns - a.rows):
        return vectors(residuals[:, :0])
    is_tall = constant(a.columns, INT64) < a.rows
    count = arguments.extent((numbers(rank).equals(a.columns) & is_tall).astype(INT64))
    return vectors(residuals.map(lambda x: x.broadcast_to((count, x.size))))


@implements("linalg.lstsq", order=Order.ROWS)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Value, ...]:
    matrix, given = operands(a, b)
    if matrix.re.ndim != 2 or given.re.ndim not in (1, 2):
        raise MatrixError(
            f"lstsq needs a matrix and its right side, not {matrix.shape} and {given.shape}"
        )
    matrix = stack(matrix)
    if rcond is None:
        rcond = _rounding_error(sizes.maximum(matrix.rows, matrix.columns), FLOAT64)
    x, residuals, rank, values = _least_squares(matrix, matrices.right_side(given, matrix), rcond)
    solution = vectors(x) if given.re.ndim == 1 else array_of(x)
    return solution, _reported(residuals, rank, matrix), numbers(rank), vectors(values)


def _samples(x: Any, role: str, ranks: tuple[int, ...], count: Size | None) -> Matrix:
    """An argument of `polyfit`, with a row for each sample."""
    [found] = operands(x)
    if found.re.ndim not in ranks:
        raise DTypeError(f"{role} must have {' or '.join(map(str, ranks))} dimension(s)")
    count = found.shape[0] if count is None else count
    guards.require(1, "<=", count, "expected a non-empty vector for x", DTypeError)
    guards.require(count, "==", found.shape[0], f"x and {role} must have one length", DTypeError)
    shape = (count, *found.shape[1:])
    return found.map(lambda part: build.conform(part, shape).reshape((*shape, 1)[:2]))


@implements("polyfit", order=Order.UNKNOWN)
def polyfit(
    x: Any, y: Any, deg: Any, rcond: Any = None, full: Any = False, w: Any = None, cov: Any = False
) -> Any:
    if (order := int(deg) + 1) < 1:
        raise ArgumentError("expected deg >= 0")
    points = _samples(x, "x", (1,), None)
    sides = _samples(y, "y", (1, 2), points.rows)
    precision, sides = sides.re.dtype, sides.astype(FLOAT64)
    if rcond is None:
        rcond = _rounding_error(points.rows, points.re.dtype).astype(points.re.dtype)
    powers = matrices.parts_of(creation.vander(vectors(points), order)).astype(FLOAT64)
    if w is not None:
        weights = _samples(w, "w", (1,), points.rows).astype(FLOAT64)
        powers, sides = powers * weights, (sides * weights).astype(precision).astype(FLOAT64)
    scales = Matrix(sqrt(abs((powers * powers).sum(0))))
    powers = stack(powers / scales)
    c, residuals, rank, values = _least_squares(powers, matrices.right_side(sides, powers), rcond)
    is_single = matrices.parts_of(y).re.ndim == 1
    coefficients = (vectors if is_single else array_of)(c / scales.T)
    if full:
        return (
            coefficients,
            _reported(residuals, rank, powers),
            numbers(rank),
            vectors(values),
            rcond,
        )
    if not cov:
        return coefficients
    covariance = reshaped(_inverse(powers.T @ powers) / (scales * scales.T), (order, order, 1))
    if cov == "unscaled":
        residuals = Matrix(constant(1, FLOAT64))
    else:
        message = "the number of data points must exceed order to scale the covariance matrix"
        guards.require(order + 1, "<=", points.rows, message, ArgumentError)
        residuals = residuals / constant(points.rows - order, FLOAT64)
    covariance = covariance * residuals
    return coefficients, array_of(reshaped(covariance, (order, order)) if is_single else covariance)


def singular_norm(x: Value, order: Any, axes: tuple[int, ...]) -> Value:
    """The matrix norm 2, -2 or "nuc", without its axes."""
    values = svdvals(arguments.move_axes(x, axes, x.ndim - 2))
    last = values.ndim - 1
    if order == "nuc":
        return build.reduce(values, [last], "sum", keepdims=False)
    if order == 2:
        values = build.pad(values, [0] * values.ndim, [0] * last + [1])
    return build.reduce(values, [last], "max" if order == 2 else "min", keepdims=False)
