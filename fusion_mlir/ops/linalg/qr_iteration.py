"""The implicit QR iteration, for small tridiagonal and bidiagonal matrices that are normalised.

A sweep always starts at the first row, and turns by no angle until it reaches the block that has
not converged. So every matrix of a stack takes the same steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from fusion_mlir.ir import build
from fusion_mlir.ir.build import select
from fusion_mlir.ir.dtypes import FLOAT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant, elementwise
from fusion_mlir.ops.linalg.matrix import (
    NEGLIGIBLE,
    Matrix,
    down,
    identity,
    loop,
    repeat_while,
    sqrt,
)

_ROUNDOFF = 2.0**-53
# An element below the floor counts as zero even beside smaller ones. The floor rises to the
# roundoff with each sweep, so graded matrices keep their small values if those converge soon.
_FIRST_FLOOR, _FLOOR_GROWTH = 2.0**-117, 2.0**8
_MAX_SWEEPS = 64  # For one value, which as a rule takes two or three.


class _Chase(NamedTuple):
    """What a sweep carries from row `i` to the next."""

    x: Value  # The next rotation clears `y` against `x`.
    y: Value
    above: Value  # The elements (i - 1, i) and (i - 1, i + 1).
    bulge: Value
    on: Value  # The elements (i, i) and (i, i + 1).
    beside: Value


class _Shift(NamedTuple):
    amount: Value
    is_zero: Value  # Whether to take Demmel and Kahan's sweep, which passes zeros on the diagonal.


# From the chase, the rotation and the next row's two elements: the final (i, i) and the next chase.
_Step: TypeAlias = Callable[[_Chase, Value, Value, Value, Value, Value], tuple[Value, _Chase]]


def _rotation(x: Value, y: Value) -> tuple[Value, Value]:
    square = x * x + y * y
    is_needed, scale = (square >= NEGLIGIBLE) & y.differs(0), 1 / sqrt(square)
    return select(is_needed, x * scale, 1), select(is_needed, y * scale, 0)


def _wilkinson(first: Value, coupling: Value, last: Value) -> Value:
    """The eigenvalue of a symmetric 2 by 2 matrix that is nearer to its last element."""
    gap, square = (first - last) * 0.5, coupling * coupling
    reach = abs(gap) + sqrt(gap * gap + square)
    return last - select(square > 0, square / select(gap < 0, -reach, reach), 0)


def _tridiagonal_step(
    chase: _Chase, c: Value, s: Value, on: Value, beside: Value, _: Value
) -> tuple[Value, _Chase]:
    turn = s * (on - chase.on) + 2 * c * chase.beside
    above, bulge = c * turn - chase.beside, s * beside
    return chase.on + s * turn, _Chase(above, bulge, above, bulge, on - s * turn, c * beside)


def _bidiagonal_step(
    chase: _Chase, c: Value, s: Value, on: Value, beside: Value, is_zero: Value
) -> tuple[Value, _Chase]:
    corner, below, on = c * chase.on + s * chase.beside, s * on, c * on
    right = select(is_zero, 0, c * chase.beside - s * chase.on)
    c, s = _rotation(corner, below)
    above, bulge = c * right + s * on, s * beside
    x, y = select(is_zero, on, above), select(is_zero, beside, bulge)
    return c * corner + s * below, _Chase(x, y, above, bulge, c * on - s * right, c * beside)


def _is_negligible(d: Matrix, e: Matrix, start: Size, stop: Size, floor: Value) -> Value:
    """For those rows, whether the element beside the diagonal is. NaN is, which ends the work."""
    near = abs(d[start:stop, :]) + abs(d[start + 1 : stop + 1, :])
    return ~(abs(e[start + 1 : stop + 1, :]) > near * _ROUNDOFF + floor)


def _shift(d: Matrix, e: Matrix, first: Value, last: Size, is_bidiagonal: bool) -> _Shift:
    before, coupling, end = d[last - 1, 0].re, e[last, 0].re, d[last, 0].re
    if not is_bidiagonal:
        return _Shift(_wilkinson(before, coupling, end), first < 0)
    is_inside, sizes = down(last + 1) >= first, abs(d[: last + 1, :])
    least = build.reduce(select(is_inside, sizes, 1), [0], "min")
    largest = build.reduce(select(is_inside, sizes + abs(e[: last + 1, :]), 0), [0], "max")
    is_zero = least <= largest * _ROUNDOFF
    amount = _wilkinson(before * before + coupling * coupling, coupling * end, end * end)
    return _Shift(amount, is_zero)


def _sweep(
    d: Matrix, e: Matrix, vectors: Matrix, last: Size, floor: Value, is_bidiagonal: bool
) -> Sequence[Matrix]:
    """One sweep over the block that ends in row `last`. `e[i]` is the element (i - 1, i)."""
    splits = select(_is_negligible(d, e, 0, last, floor), down(last) + 1, 0)
    first = build.reduce(splits, [0], "max")
    shift = _shift(d, e, first, last, is_bidiagonal)
    step: _Step = _bidiagonal_step if is_bidiagonal else _tridiagonal_step

    def row(i: Size, d: Matrix, e: Matrix, vectors: Matrix, *state: Matrix) -> Sequence[Matrix]:
        current, chase = state[0], _Chase(*(x.re for x in state[1:]))
        lost = shift.amount / chase.on if is_bidiagonal else shift.amount
        x = select(first.equals(i), chase.on - select(shift.is_zero, 0, lost), chase.x)
        y = select(first.equals(i), chase.beside, select(first < i, chase.y, 0))
        c, s = _rotation(x, y)
        is_zero = shift.is_zero & (first <= i)
        on, after = step(chase, c, s, d[i + 1, 0].re, e[i + 2, 0].re, is_zero)
        following = vectors[i + 1, :]
        return (
            d.updated(i, 0, Matrix(on)),
            e.updated(i, 0, Matrix(c * chase.above + s * chase.bulge)),
            vectors.updated(i, 0, current * c + following * s),
            following * c - current * s,
            *map(Matrix, after),
        )

    start = *[d.zeros(1, 1)] * 4, d[0, 0], e[1, 0]
    d, e, vectors, current, *rest = loop(last, row, d, e, vectors, vectors[0, :], *start)
    end = _Chase(*(x.re for x in rest))
    d, e = d.updated(last, 0, Matrix(end.on)), e.updated(last, 0, Matrix(end.above))
    return d, e, vectors.updated(last, 0, current)


def decompose(diagonal: Matrix, beside: Matrix, *, is_bidiagonal: bool) -> tuple[Matrix, Matrix]:
    """The eigenvalues or the singular values, as a row; and a row for each right vector."""
    n = diagonal.columns

    def converge(done: Size, *state: Matrix) -> Sequence[Matrix]:
        last = n - 1 - done

        def goes_on(floor: Matrix, d: Matrix, e: Matrix, _: Matrix) -> Value:
            return ~_is_negligible(d, e, last - 1, last, floor.re)

        def sweep(floor: Matrix, d: Matrix, e: Matrix, vectors: Matrix) -> Sequence[Matrix]:
            raised = Matrix(elementwise("min", floor.re * _FLOOR_GROWTH, _ROUNDOFF))
            return raised, *_sweep(d, e, vectors, last, floor.re, is_bidiagonal)

        floor = Matrix(constant(_FIRST_FLOOR, FLOAT64))
        return repeat_while(goes_on, _MAX_SWEEPS, sweep, floor, *state)[1:]

    e = beside.T.map(lambda x: build.pad(x, (1, 0), (0, 0)))
    d, _, vectors = loop(n - 1, converge, diagonal.T, e, identity(n, n, diagonal))
    return (Matrix(abs(d)) if is_bidiagonal else d).T, vectors
