"""The derivatives of the functions of linear algebra, in terms of the same functions.

Each takes the operands, the results, and the results' cotangents, of which an unused one is None.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TypeAlias

from fusion_mlir.errors import TraceError
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ops.linalg import functions, gaps
from fusion_mlir.ops.linalg.matrix import Matrix, hermitian, joined, offsets, where

_Cotangent: TypeAlias = Matrix | None
_Pulled: TypeAlias = Sequence[_Cotangent]


def _or_zero(g: _Cotangent, like: Matrix) -> Matrix:
    return like.zeros(like.rows, like.columns) if g is None else g


def _sum(*terms: _Cotangent) -> Matrix:
    total: Matrix = functools.reduce(operator.add, [term for term in terms if term is not None])
    return total


def _onto_lower(g: Matrix) -> Matrix:
    """The cotangent of a lower triangle, from that of the Hermitian matrix that it stands for."""
    return where(offsets(g) < 0, g + g.H, where(offsets(g).equals(0), Matrix(g.re), 0))


@functions.solve.derivative
def _solve(a: Matrix, b: Matrix, x: Matrix, _: Matrix, g: Matrix, __: None) -> _Pulled:
    pulled = functions.solve(a.H, g)[0]
    return -(pulled @ x.H), pulled


@functions.solve_lower.derivative
def _solve_lower(t: Matrix, b: Matrix, x: Matrix, _: Matrix, g: Matrix, __: None) -> _Pulled:
    pulled = functions.solve_upper(t.H, g)[0]
    return where(offsets(t) <= 0, -(pulled @ x.H), 0), pulled


@functions.solve_upper.derivative
def _solve_upper(t: Matrix, b: Matrix, x: Matrix, _: Matrix, g: Matrix, __: None) -> _Pulled:
    pulled = functions.solve_lower(t.H, g)[0]
    return where(offsets(t) >= 0, -(pulled @ x.H), 0), pulled


@functions.inv.derivative
def _inv(a: Matrix, inverse: Matrix, _: Matrix, g: Matrix, __: None) -> _Pulled:
    return [-(inverse.H @ g @ inverse.H)]


@functions.cholesky.derivative
def _cholesky(a: Matrix, factor: Matrix, _: Matrix, g: Matrix, __: None) -> _Pulled:
    inner = hermitian(factor.H @ where(offsets(g) <= 0, g, 0)) * 0.5
    halfway = functions.solve_upper(factor.H, inner)[0]
    return [_onto_lower(functions.solve_upper(factor.H, halfway.H)[0])]


@functions.det.derivative
def _det(a: Matrix, _: Matrix, g: Matrix) -> _Pulled:
    return [functions.adjugate(a)[0].H * g]


@functions.adjugate.derivative
def _adjugate(a: Matrix, adjugate: Matrix, g: Matrix) -> _Pulled:
    inverse = functions.inv(a)[0].H
    return [inverse * (adjugate.conj() * g).sum(1).sum(0) - adjugate.H @ g @ inverse]


@functions.slogdet.derivative
def _slogdet(a: Matrix, sign: Matrix, size: Matrix, g_sign: _Cotangent, g: _Cotangent) -> _Pulled:
    turn = None if g_sign is None else (sign.conj() * g_sign).im
    return [functions.inv(a)[0].H * Matrix(_or_zero(g, size).re, turn)]


def _through_complement(basis: Matrix, g: Matrix, count: Size) -> tuple[Matrix, Matrix]:
    """The first columns of a unitary matrix, and their cotangent with that of the others in it.

    The others are taken to turn only as far as they must to stay orthogonal to the first.
    """
    first, others = basis[:, :count], basis[:, count:]
    if basis.columns == count:
        return basis, g
    return first, g[:, :count] - others @ (g[:, count:].H @ first)


@functions.qr.derivative
def _qr(a: Matrix, q: Matrix, r: Matrix, g_q: _Cotangent, g_r: _Cotangent) -> _Pulled:
    count = a.columns if functions.is_tall(a) else a.rows
    q, g_q = _through_complement(q, _or_zero(g_q, q), count)
    g_r = where(offsets(r) >= 0, _or_zero(g_r, r), 0)[:count, :]
    square, g_square, g_rest = r[:count, :count], g_r[:, :count], g_r[:, count:]
    if a.columns != count:  # The rest of R is `q.H` times the rest of `a`.
        g_q = g_q + a[:, count:] @ g_rest.H
    scaled = g_q + q @ hermitian(square @ g_square.H - g_q.H @ q)
    pulled = functions.solve_upper(square, scaled.H)[0].H
    return [pulled if a.columns == count else joined(pulled, q @ g_rest, 1)]


@functions.reflections.derivative
def _reflections(*_: _Cotangent) -> _Pulled:
    raise TraceError('grad cannot differentiate np.linalg.qr with mode="raw"; use another mode')


def _skew(x: Matrix) -> Matrix:
    return (x - x.H) * 0.5


@functions.eigh.derivative
def _eigh(a: Matrix, values: Matrix, v: Matrix, g: _Cotangent, g_v: _Cotangent) -> _Pulled:
    def fractions(w: Matrix, g_v: Matrix) -> list[tuple[Matrix, Matrix]]:
        return [(_skew(v.H @ g_v), w - w.T)]

    turned = None
    if g_v is not None:
        [inner] = gaps.quotients(fractions, values, [g_v], uses_values=g is not None)
        turned = v @ inner
    return [_onto_lower(_sum(None if g is None else v * g, turned) @ v.H)]


@functions.svd.derivative
def _svd(
    a: Matrix, u: Matrix, s: Matrix, vh: Matrix, g_u: _Cotangent, g: _Cotangent, g_vh: _Cotangent
) -> _Pulled:
    count = s.columns
    stretched = None if g is None else (u[:, :count] * g) @ vh[:count, :]
    if g_u is None and g_vh is None:
        return [stretched]
    u, g_u = _through_complement(u, _or_zero(g_u, u), count)
    v, g_v = _through_complement(vh.H, _or_zero(g_vh, vh).H, count)

    def fractions(s: Matrix, g_u: Matrix, g_v: Matrix) -> list[tuple[Matrix, Matrix]]:
        left, right = u.H @ g_u, v.H @ g_v
        found = [(_skew(left + right), s - s.T), (_skew(left - right), s + s.T)]
        found += [] if a.rows == count else [(g_u - u @ left, s)]
        return found + ([] if a.columns == count else [(g_v - v @ right, s)])

    together, apart, *beyond = gaps.quotients(fractions, s, [g_u, g_v], uses_values=g is not None)
    return [
        _sum(
            stretched,
            u @ (together + apart) @ v.H,
            None if a.rows == count else beyond[0] @ v.H,
            None if a.columns == count else u @ beyond[-1].H,
        )
    ]


@functions.pinv.derivative
def _pinv(a: Matrix, _: Matrix, p: Matrix, g: Matrix) -> _Pulled:
    """After Golub and Pereyra, for changes that keep the rank."""
    left = (g.H - a @ (p @ g.H)) @ (p @ p.H)
    right = p.H @ (p @ (g.H - (g.H @ p) @ a))
    return left + right - p.H @ (g @ p.H), None


@functions.lstsq.derivative
def _lstsq(
    a: Matrix,
    b: Matrix,
    rcond: Matrix,
    x: Matrix,
    _: Matrix,
    __: Matrix,
    g: _Cotangent,
    g_values: _Cotangent,
    ___: None,
) -> _Pulled:
    stretched = None
    if g_values is not None:
        u, _, vh = functions.svd(a)
        stretched = (u * g_values) @ vh
    if g is None:
        return stretched, None, None
    [p] = functions.pinv(a, rcond)
    pulled = p.H @ g
    moved = (b - a @ x) @ (p @ pulled).H + (p.H @ x) @ (g - p @ (a @ g)).H - pulled @ x.H
    return _sum(stretched, moved), pulled, None
