"""Householder reflections: QR, and the reductions to tridiagonal and bidiagonal form.

Vectors are rows throughout, so every matrix here is the transpose of the textbook's. A reflection
is `I - tau v vᴴ`, with LAPACK's signs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusion_mlir.ir import build, sizes
from fusion_mlir.ir.dtypes import INT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ops.linalg.elimination import substitute
from fusion_mlir.ops.linalg.matrix import (
    NEGLIGIBLE,
    Matrix,
    across,
    in_blocks,
    is_small,
    joined,
    loop,
    normalised,
    offsets,
    sqrt,
    where,
)


class Reflections(NamedTuple):
    """Row `j` of `vectors` holds a vector, right of the 1 that it has in column `skipped + j`."""

    vectors: Matrix
    taus: Matrix  # A column.
    skipped: Size = 0

    def apply(self, x: Matrix, *, inverse: bool = False, upper: bool = False) -> Matrix:
        """Their product times each row of `x`. With `upper`, `x` is zero below its diagonal."""
        count, taus = self.taus.rows, self.taus.conj() if inverse else self.taus

        def one(step: Size, x: Matrix) -> Sequence[Matrix]:
            j = step if inverse else count - 1 - step
            top, left = j if upper else 0, self.skipped + j
            v, tau = _with_ones(self.vectors[j, left:]), taus[j, 0]
            return [x.updated(top, left, _reflected(x[top:, left:], v, tau))]

        def block(start: Size, stop: Size, x: Matrix) -> Sequence[Matrix]:
            top, left = start if upper else 0, self.skipped + start
            part = Reflections(self.vectors[start:stop, left:], self.taus[start:stop, :])
            return [x.updated(top, left, part.apply_at_once(x[top:, left:], inverse=inverse))]

        if is_small(self.skipped + count):
            return loop(count, one, x.like(self.vectors))[0]
        return in_blocks(count, block, x.like(self.vectors), backwards=not inverse)[0]

    def apply_at_once(self, x: Matrix, *, inverse: bool) -> Matrix:
        """`apply` as two matrix products, through the compact WY form."""
        v, taus = _with_ones(self.vectors), self.taus.conj() if inverse else self.taus
        w = substitute(taus * (v @ v.H), taus * v, lower=not inverse, unit=True)
        return x - (x @ v.H) @ w


def _with_ones(vectors: Matrix) -> Matrix:
    places = offsets(vectors)
    return where(places > 0, vectors, places.equals(0).astype(vectors.re.dtype))


def _reflected(x: Matrix, v: Matrix, tau: Matrix) -> Matrix:
    return x - (x * v.conj()).sum(1) * tau * v


def _reflection(x: Matrix, position: Size) -> tuple[Matrix, Matrix, Matrix]:
    """The `v` and `tau` that clear a row right of `position`, and the real number left there."""
    places = across(x.columns) - position
    alpha = x[0, 0] if position == 0 else where(places.equals(0), x, 0).sum(1)
    tail = build.reduce(build.select(places > 0, x.squares(), 0), [1], "sum")
    total = alpha.squares() + tail
    is_clear = tail.equals(0) if alpha.im is None else tail.equals(0) & alpha.im.equals(0)
    is_needed = ~(is_clear | (total < NEGLIGIBLE))
    beta = build.select(alpha.re.bitcast(INT64) < 0, sqrt(total), -sqrt(total))
    tau = where(is_needed, (Matrix(beta) - alpha) / beta, 0)
    factor = where(is_needed, Matrix(build.full((), 1, beta.dtype)) / (alpha - beta), 0)
    v = where(places > 0, x * factor, places.equals(0).astype(beta.dtype))
    return v, tau, Matrix(build.select(is_needed, beta, alpha.re))


def _qr_panel(panel: Matrix, count: Size) -> Sequence[Matrix]:
    def column(j: Size, panel: Matrix, taus: Matrix) -> Sequence[Matrix]:
        v, tau, beta = _reflection(panel[j, j:], 0)
        panel = panel.updated(j, j, where(across(v.columns) > 0, v, beta))
        taus = taus.updated(j, 0, tau)
        rest = _reflected(panel[j + 1 :, j:], _with_ones(panel[j, j:]), taus[j, 0].conj())
        return panel.updated(j + 1, j, rest), taus

    return loop(count, column, panel, panel.zeros(count, 1))


def qr(columns: Matrix, count: Size) -> Reflections:
    """`count` is the shorter side. The vectors have the transpose of R on their left."""

    def block(start: Size, stop: Size, a: Matrix, taus: Matrix) -> Sequence[Matrix]:
        vectors, own = _qr_panel(a[start:stop, start:], stop - start)
        part = Reflections(vectors, own)
        a = a.updated(start, start, part.vectors)
        a = a.updated(stop, start, part.apply_at_once(a[stop:, start:], inverse=True))
        return a, taus.updated(start, 0, part.taus)

    scaled, scales = normalised(columns, [1])
    if is_small(count):
        packed, taus = _qr_panel(scaled, count)
    else:
        packed, taus = in_blocks(count, block, scaled, scaled.zeros(count, 1))
    return Reflections(where(offsets(packed) > 0, packed, packed * scales), taus)


class _Deferred(NamedTuple):
    """`matrix - left.T @ right.conj()`: a matrix whose updates wait for the end of a block."""

    matrix: Matrix
    left: Matrix
    right: Matrix

    def column(self, j: Size) -> Matrix:
        return self.matrix[:, j].T - (self.right[:, j].conj() * self.left).sum(0)

    def adjoint_column(self, j: Size) -> Matrix:
        return self.matrix[j, :].conj() - (self.left[:, j].conj() * self.right).sum(0)

    def times(self, v: Matrix) -> Matrix:
        return (self.matrix * v).sum(1).T - ((self.right.conj() * v).sum(1) * self.left).sum(0)

    def adjoint_times(self, v: Matrix) -> Matrix:
        pending = ((self.left.conj() * v).sum(1) * self.right).sum(0)
        return (self.matrix.conj() * v.T).sum(0) - pending


def _condense(a: Matrix, is_hermitian: bool) -> Sequence[Matrix]:
    """The vectors; and for each row the element on the diagonal, the one beside it, and `tau`."""

    def step(j: Size, a: Matrix, numbers: Matrix) -> Sequence[Matrix]:
        on = Matrix(a[j, j].re)
        if not is_hermitian:
            u, tau, on = _reflection(a[j:, j].T, 0)
            a = a.updated(j, j, u.T)
            a = a.updated(j, j + 1, _reflected(a[j:, j + 1 :].T, a[j:, j].T, tau.conj()).T)
        v, tau, beside = _reflection(a[j, j:].conj(), 1)
        numbers = numbers.updated(j, 0, joined(joined(on, beside, 1), tau, 1))
        a, rest, tau = a.updated(j, j, v), slice(j + 1, None), numbers[j, 2]
        a = a.updated(j + 1, j + 1, _reflected(a[rest, rest], a[j, rest].conj(), tau))
        if is_hermitian:
            a = a.updated(j + 1, j + 1, _reflected(a[rest, rest].T, a[j, rest], tau.conj()).T)
        return a, numbers

    return loop(a.rows, step, a, a.zeros(a.rows, 3))


def _condense_in_blocks(a: Matrix, is_hermitian: bool) -> Sequence[Matrix]:
    """`_condense`, which reads the rest of the matrix at each step, and writes it once a block."""
    n = a.rows

    def block(start: Size, stop: Size, a: Matrix, *state: Matrix) -> Sequence[Matrix]:
        width = stop - start

        def step(j: Size, left: Matrix, right: Matrix, *state: Matrix) -> Sequence[Matrix]:
            def current(count: Size) -> _Deferred:
                return _Deferred(a[start:, start:], left[:count, :], right[:count, :])

            if is_hermitian:
                column = current(2 * j).adjoint_column(j)
                (v, tau, beside), on = _reflection(column, j + 1), Matrix(column[0, j].re)
                left, right = left.updated(2 * j + 1, 0, v), right.updated(2 * j, 0, v)
                p = current(2 * j).times(v := right[2 * j, :]) * tau
                w = p - v * ((p.conj() * v).sum(1) * tau * 0.5)
                left, right = left.updated(2 * j, 0, w), right.updated(2 * j + 1, 0, w)
            else:
                u, tau, on = _reflection(current(2 * j).column(j), j)
                left = left.updated(2 * j, 0, u)
                right = right.updated(2 * j, 0, current(2 * j).adjoint_times(left[2 * j, :]) * tau)
                v, tau, beside = _reflection(current(2 * j + 1).adjoint_column(j), j + 1)
                right = right.updated(2 * j + 1, 0, v)
                product = current(2 * j + 1).times(right[2 * j + 1, :])
                left = left.updated(2 * j + 1, 0, product * tau)
            numbers = joined(joined(on, beside, 1), tau, 1)
            return left, right, state[0].updated(start + j, 0, numbers)

        empty = a.zeros(2 * width, n - start)
        left, right, numbers = loop(width, step, empty, empty, *state)
        rest = a[stop:, stop:] - left[:, width:].T @ right[:, width:].conj()
        vectors = right.map(lambda x: build.narrow(x, 0, 0 if is_hermitian else 1, width, 2))
        return a.updated(stop, stop, rest).updated(start, start, vectors), numbers

    return in_blocks(n, block, a, a.zeros(n, 3))


def condense(a: Matrix, *, is_hermitian: bool) -> tuple[Matrix, Matrix, Reflections]:
    """Reduces a square matrix to a real one: tridiagonal if it is Hermitian, else bidiagonal.

    Gives the diagonal and what is right of it, as rows of equal length, and the reflections on the
    right.
    """
    vectors, numbers = (_condense if is_small(a.rows) else _condense_in_blocks)(a, is_hermitian)
    first = sizes.minimum(a.rows, 1)
    reflections = Reflections(vectors, numbers[: a.rows - first, 2], first)
    return Matrix(numbers.re)[:, 0].T, Matrix(numbers.re)[:, 1].T, reflections
