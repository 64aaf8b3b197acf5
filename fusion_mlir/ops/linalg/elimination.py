"""Triangular systems, Cholesky's factorisation, and LU with partial pivoting.

A large matrix is done in blocks that look left: one deep product brings a panel up to date, and the
algorithm for small matrices factorises it. A panel is transposed, so that vectors run down columns.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.ir import build
from fusion_mlir.ir.dtypes import FLOAT64, INT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant, elementwise
from fusion_mlir.ops.linalg.matrix import (
    Matrix,
    across,
    down,
    in_blocks,
    is_small,
    joined,
    loop,
    offsets,
    sqrt,
    transposed,
    where,
)


def substitute(t: Matrix, b: Matrix, *, lower: bool, unit: bool = False) -> Matrix:
    """Solves `t @ x = b` row by row. It reads one triangle, and the diagonal unless `unit`."""

    def row(step: Size, x: Matrix) -> Sequence[Matrix]:
        i = step if lower else t.rows - 1 - step
        solved = slice(0, i) if lower else slice(i + 1, None)
        rest = x[i, :] - (t[i, solved].T * x[solved, :]).sum(0)
        return [x.updated(i, 0, rest if unit else rest / t[i, i])]

    return loop(t.rows, row, b.like(t))[0]


def solve_triangular(t: Matrix, b: Matrix, *, lower: bool, unit: bool = False) -> Matrix:
    if is_small(t.rows):
        return substitute(t, b, lower=lower, unit=unit)

    def block(start: Size, stop: Size, x: Matrix) -> Sequence[Matrix]:
        rows, solved = slice(start, stop), slice(0, start) if lower else slice(stop, None)
        known = t[rows, solved] @ x[solved, :]
        part = substitute(t[rows, rows], x[rows, :] - known, lower=lower, unit=unit)
        return [x.updated(start, 0, part)]

    return in_blocks(t.rows, block, b.like(t), backwards=not lower)[0]


def _cholesky_panel(panel: Matrix) -> Matrix:
    def column(j: Size, panel: Matrix) -> Sequence[Matrix]:
        rest = panel[j, j:] - (panel[:j, j].conj() * panel[:j, j:]).sum(0)
        root = sqrt(elementwise("max", rest[0, 0].re, 0))
        scaled = where(across(rest.columns) > 0, rest * (1 / root), root)
        return [panel.updated(j, j, scaled)]

    [panel] = loop(panel.rows, column, panel)
    return where(offsets(panel) >= 0, panel, 0)


def cholesky(a: Matrix) -> Matrix:
    """The lower factor, from the lower triangle. A 0 on its diagonal shows that there is none."""
    if is_small(a.rows):
        return _cholesky_panel(a.T).T

    def block(start: Size, stop: Size, factor: Matrix) -> Sequence[Matrix]:
        panel = a[start:, start:stop] - factor[start:, :start] @ factor[start:stop, :start].H
        return [factor.updated(start, start, _cholesky_panel(panel.T).T)]

    return in_blocks(a.rows, block, a.zeros(a.rows, a.rows))[0]


def _lu_panel(panel: Matrix) -> tuple[Matrix, Value]:
    """The factors of a transposed panel, and the order into which its rows have been exchanged."""
    width = panel.rows

    def column(j: Size, panel: Matrix) -> Sequence[Matrix]:
        best = build.reduce(panel[j, j:].largest_parts(), [1], "argmax") + j
        chosen = panel.gather(best, 1)
        panel = panel.scatter(best, panel[:, j], 1).updated(0, j, chosen)
        pivot = panel[j, j]
        multipliers = panel[j, j + 1 :] / where(pivot.largest_parts().differs(0), pivot, 1)
        panel = panel.updated(j, j + 1, multipliers)
        rest = panel[j + 1 : width, j + 1 :] - panel[j + 1 : width, j] * panel[j, j + 1 :]
        return [panel.updated(j + 1, j + 1, rest)]

    # The row numbers are one more column, so that the same exchange moves them.
    numbers = Matrix(across(panel.columns).astype(FLOAT64))
    [panel] = loop(width, column, joined(panel, numbers, 0))
    return panel[:width, :], transposed(panel[width, :].re).astype(INT64)


def lu(a: Matrix) -> tuple[Matrix, Value]:
    """Both factors of `a[order]` in one matrix, without the lower one's diagonal; and `order`."""
    if is_small(a.rows):
        panel, order = _lu_panel(a.T)
        return panel.T, order

    def block(start: Size, stop: Size, a: Matrix, order: Matrix) -> Sequence[Matrix]:
        rows, width = slice(start, stop), stop - start
        panel, sources = _lu_panel((a[start:, rows] - a[start:, :start] @ a[:start, rows]).T)
        # Only the block's own rows move, and those that have been brought into it.
        moved = build.concat([down(width), Matrix(sources)[:width, :].re], 0)
        first = constant(start, INT64)
        old, new = Matrix(sources).gather(moved, 0).re + first, moved + first
        a, order = (x.scatter(new, x.gather(old, 0), 0) for x in (a, order))
        a = a.updated(start, start, panel.T)
        right = a[rows, stop:] - a[rows, :start] @ a[:start, stop:]
        right = substitute(panel[:, :width].T, right, lower=True, unit=True)
        return a.updated(start, stop, right), order

    factors, numbers = in_blocks(a.rows, block, a, Matrix(down(a.rows)))
    return factors, numbers.re


def solve_factorised(factors: Matrix, permuted: Matrix) -> Matrix:
    """Solves with the result of `lu`, for a right side whose rows are in its order."""
    halfway = solve_triangular(factors, permuted, lower=True, unit=True)
    return solve_triangular(factors, halfway, lower=False)


def sign_of_determinant(pivots: Matrix, order: Value) -> Matrix:
    """It has magnitude 1, even if a pivot is 0."""
    count = order.shape[0]
    inversions = (down(count) < across(count)) & (order > transposed(order))
    flips = build.reduce(inversions.astype(INT64), [0, 1], "sum")
    if pivots.im is None:
        flips = flips + build.reduce((pivots.re < 0).astype(INT64), [1], "sum")
    sign = Matrix((1 - 2 * (flips & 1)).astype(FLOAT64)).like(pivots)
    if pivots.im is None:
        return sign
    phases = where(abs(pivots).differs(0), pivots / abs(pivots), 1)
    return loop(count, lambda i, sign: [sign * phases[0, i]], sign)[0]
