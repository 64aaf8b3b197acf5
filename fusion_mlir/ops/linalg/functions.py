"""The functions of linear algebra, on stacks. One that can fail also gives a flag that it has."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.ir import build, guards, sizes
from fusion_mlir.ir.dtypes import INT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops.linalg import elimination, householder, qr_iteration, secular
from fusion_mlir.ops.linalg.householder import Reflections
from fusion_mlir.ops.linalg.matrix import (
    Matrix,
    across,
    anywhere,
    hermitian,
    identity,
    is_small,
    normalised,
    offsets,
    transposed,
    where,
)
from fusion_mlir.ops.linalg.stacks import on_stacks

_TINY_PIVOT = 2.0**-60


def _has_zero_pivot(factor: Matrix) -> Matrix:
    return Matrix(anywhere(factor.diagonal().largest_parts().equals(0)))


@on_stacks("mm -> mr")
def solve(a: Matrix, b: Matrix) -> Sequence[Matrix]:
    factors, order = elimination.lu(a)
    return elimination.solve_factorised(factors, b.gather(order, 0)), _has_zero_pivot(factors)


def _inverse(factors: Matrix, order: Value) -> Matrix:
    permutation = Matrix(order.equals(across(factors.rows)).astype(factors.re.dtype))
    return elimination.solve_factorised(factors, permutation)


@on_stacks("m -> mr")
def inv(a: Matrix) -> Sequence[Matrix]:
    factors, order = elimination.lu(a)
    return _inverse(factors, order), _has_zero_pivot(factors)


@on_stacks("mm -> mr")
def solve_lower(t: Matrix, b: Matrix) -> Sequence[Matrix]:
    return elimination.solve_triangular(t, b, lower=True), _has_zero_pivot(t)


@on_stacks("mm -> mr")
def solve_upper(t: Matrix, b: Matrix) -> Sequence[Matrix]:
    return elimination.solve_triangular(t, b, lower=False), _has_zero_pivot(t)


@on_stacks("m -> mr")
def cholesky(a: Matrix) -> Sequence[Matrix]:
    """The lower factor, from the lower triangle."""
    factor = elimination.cholesky(a)
    return factor, _has_zero_pivot(factor)


def _determinant(pivots: Matrix, order: Value) -> Matrix:
    size = build.reduce(abs(pivots), [1], "prod")
    return elimination.sign_of_determinant(pivots, order) * size + 0  # The sum turns -0 into 0.


@on_stacks("m -> m")
def det(a: Matrix) -> Sequence[Matrix]:
    factors, order = elimination.lu(a)
    return [_determinant(factors.diagonal(), order)]


@on_stacks("m -> mr")
def slogdet(a: Matrix) -> Sequence[Matrix]:
    factors, order = elimination.lu(a)
    pivots = factors.diagonal()
    sign = where(~_has_zero_pivot(factors).re, elimination.sign_of_determinant(pivots, order), 0)
    return sign, Matrix(elementwise("log", abs(pivots))).sum(1)


@on_stacks("m -> m")
def adjugate(a: Matrix) -> Sequence[Matrix]:
    """`det(a) * inv(a)`. A small pivot cancels in that product, so one stands in for a zero."""
    factors, order = elimination.lu(a)
    is_zero = offsets(a).equals(0) & factors.largest_parts().equals(0)
    scale = normalised(a)[1]
    factors = where(~is_zero, factors, build.select(scale.equals(0), 1, scale) * _TINY_PIVOT)
    return [_inverse(factors, order) * _determinant(factors.diagonal(), order)]


def _triangle(reflections: Reflections, rows: Size) -> Matrix:
    """The first rows of R."""
    r = reflections.vectors[:, :rows].T
    return where(offsets(r) >= 0, r, 0)


@on_stacks("m -> mm")
def qr(a: Matrix, *, complete: bool = False) -> Sequence[Matrix]:
    reflections = householder.qr(a.T, shorter := guards.smaller(a.rows, a.columns))
    count = a.rows if complete else shorter
    q = reflections.apply(identity(count, a.rows, a), upper=True)
    return q.T, _triangle(reflections, count)


@on_stacks("m -> mm")
def reflections(a: Matrix) -> Sequence[Matrix]:
    """QR as LAPACK holds it."""
    return householder.qr(a.T, guards.smaller(a.rows, a.columns))[:2]


def _sorted_pairs(a: Matrix, *, is_hermitian: bool) -> tuple[Matrix, Matrix]:
    """The eigenvalues, ascending, or the singular values, descending; and the right vectors."""
    a, scale = normalised(a)
    diagonal, beside, reflections = householder.condense(a, is_hermitian=is_hermitian)
    decompose = qr_iteration.decompose if is_small(a.rows) else secular.decompose
    values, vectors = decompose(diagonal, beside, is_bidiagonal=not is_hermitian)
    order = secular.ascending(values if is_hermitian else -values)
    vectors = vectors.gather(order, 0) + (scale - scale)  # NaN unless the matrix is finite.
    return values.gather(transposed(order), 1) * scale + 0, reflections.apply(vectors)


@on_stacks("m -> rm")
def eigh(a: Matrix) -> Sequence[Matrix]:
    """From the lower triangle."""
    if a.rows == 0:
        return Matrix(a.re).zeros(1, 0), a
    values, vectors = _sorted_pairs(hermitian(a), is_hermitian=True)
    return values, vectors.T


def _square_svd(a: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """The vectors of both sides are rows.

    `a @ v` has orthogonal columns but for errors the size of the largest. Those are harmless in its
    QR factorisation, since the columns descend, and Q is orthogonal whatever the rank.
    """
    if a.rows == 0:
        return a, Matrix(a.re).zeros(1, 0), a
    values, right = _sorted_pairs(a, is_hermitian=False)
    reflections = householder.qr(right @ normalised(a)[0].T, a.rows)
    left = reflections.apply(identity(a.rows, a.rows, a), upper=True)
    return where(reflections.vectors.diagonal().T.re < 0, -left, left), values, right


def is_tall(a: Matrix) -> bool:
    """Whether it has no more columns than rows. If that is open, a guard requires it."""
    if a.rows != a.columns and sizes.is_nonnegative(a.columns - a.rows):
        return False
    if (verdict := guards.decide(a.columns, "<=", a.rows)) is None:
        guards.require(a.columns, "<=", a.rows, f"cannot tell whether {a.shape} is tall or wide")
    return verdict is not False


def _svd(a: Matrix, *, full: bool = False) -> tuple[Matrix, Matrix, Matrix]:
    """`u`, `s` as a row, and `vh`."""
    if not is_tall(a):
        v, values, uh = _svd(a.H, full=full)
        return uh.H, values, v.H
    if a.rows == a.columns:
        left, values, right = _square_svd(a)
        return left.T, values, right.conj()
    reflections = householder.qr(a.T, a.columns)
    left, values, right = _square_svd(_triangle(reflections, a.columns))
    left = identity(a.rows if full else a.columns, a.rows, a).updated(0, 0, left)
    return reflections.apply(left).T, values, right.conj()


@on_stacks("m -> mrm")
def svd(a: Matrix, *, full: bool = False) -> Sequence[Matrix]:
    return _svd(a, full=full)


def _inverted(values: Matrix, rcond: Matrix) -> tuple[Value, Matrix]:
    """The reciprocals of the singular values that count, and their number."""
    largest = where(across(values.columns).equals(0), values, 0).sum(1)
    counts = ~(values.re <= (largest * rcond).re)
    return build.select(counts, 1 / values.re, 0), Matrix(counts.astype(INT64)).sum(1)


@on_stacks("mr -> m")
def pinv(a: Matrix, rcond: Matrix) -> Sequence[Matrix]:
    u, values, vh = _svd(a)
    return [(vh.H * _inverted(values, rcond)[0]) @ u.H]


@on_stacks("mmr -> mrr")
def lstsq(a: Matrix, b: Matrix, rcond: Matrix) -> Sequence[Matrix]:
    """The solution of least norm, the singular values and the rank."""
    if a.rows != a.columns and is_tall(a):
        reflections = householder.qr(a.T, a.columns)
        a, b = _triangle(reflections, a.columns), reflections.apply(b.T, inverse=True).T
        b = b[: a.columns, :]
    u, values, vh = _svd(a)
    inverted, rank = _inverted(values, rcond)
    return vh.H @ ((u.H @ b) * transposed(inverted)), values, rank
