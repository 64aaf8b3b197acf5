"""Divide and conquer for tridiagonal and bidiagonal matrices, after Cuppen, Gu and Eisenstat.

A tridiagonal matrix, like `BᵀB` for a bidiagonal `B`, is a diagonal plus a term of rank one for
each pair of neighbours. Each level adds the terms that join its blocks in pairs. The new values are
the roots of the secular equation `1 + sum(z² / (poles - root)) = 0`.

Nothing is deflated, so no shape depends on the data. Instead, far below the rounding errors, each
weight is kept from zero and each pole is moved up by its rank. The matrices must be normalised.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusion_mlir.ir import build, control, sizes
from fusion_mlir.ir.dtypes import FLOAT64, INT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant, elementwise
from fusion_mlir.ops.linalg.matrix import (
    Matrix,
    across,
    down,
    identity,
    loop,
    repeat_while,
    sqrt,
    transposed,
)
from fusion_mlir.ops.linalg.stacks import for_each

_LEAST_WEIGHT, _SEPARATION = 2.0**-70, 2.0**-80
# No root is nearer to its pole. Bisection halves the floats in between, of which there are 2**61.
_LEAST_OFFSET, _BISECTIONS = 2.0**-400, 61


def decompose(diagonal: Matrix, beside: Matrix, *, is_bidiagonal: bool) -> tuple[Matrix, Matrix]:
    """The eigenvalues or the singular values, as a row; and a row for each right vector."""
    places = across(diagonal.columns)
    if is_bidiagonal:
        values = Matrix(build.select(places.equals(diagonal.columns - 1), abs(diagonal), 0))
        return _conquer(values, diagonal, beside, squared=True)
    size, root = Matrix(abs(beside)), sqrt(abs(beside))
    values, signed = (
        diagonal - size - size.gather(places - 1, 1),
        build.select(beside.re < 0, -root, root),
    )
    return _conquer(values, Matrix(root), Matrix(signed), squared=False)


def _conquer(values: Matrix, left: Matrix, right: Matrix, squared: bool) -> tuple[Matrix, Matrix]:
    """Term `i` is of the vector that has `left[i]` at `i`, and `right[i]` at `i + 1`."""
    n = values.columns

    def level(half: Matrix, values: Matrix, vectors: Matrix) -> Sequence[Matrix]:
        starts = down(n) & -(2 * half.re)
        middles = starts + half.re
        is_left = down(n) < middles
        ends = vectors.gather(middles - is_left.astype(INT64), 1).re
        terms = build.select(is_left, _at(left.T.re, middles - 1), _at(right.T.re, middles - 1))
        weights = build.select(middles < n, ends * terms, 0)

        def merge(last: Size, values: Value, vectors: Value) -> Sequence[Value]:
            values, mixing = _merge(values, weights, starts, last + 1, squared)
            return values, _mixed(Matrix(mixing), Matrix(vectors)).re

        last = (2 * half.re - 1).reshape(())
        merged = control.bind_size(last, sizes.maximum(n - 1, 0), [values.re, vectors.re], merge)
        return half * 2, *map(Matrix, merged)

    start = Matrix(constant(1, INT64)), values.T, identity(n, n, values)
    _, values, vectors = repeat_while(lambda half, *_: half.re < n, 62, level, *start)
    return values.T, vectors


def _at(column: Value, indices: Value) -> Value:
    return Matrix(column).gather(indices, 0).re


def _total(x: Value) -> Value:
    return build.reduce(x, [1], "sum")


class _Poles(NamedTuple):
    values: Value
    ranks: Value  # Within a block, as floats.

    def at(self, indices: Value) -> _Poles:
        return _Poles(_at(self.values, indices), _at(self.ranks, indices))

    def moved(self) -> Value:
        return self.values + (self.ranks + 1) * _SEPARATION

    def minus(self, other: _Poles, squared: bool) -> Value:
        """Both terms have one sign, so this is accurate however close the poles are."""
        gap = (self.values - other.values) + (self.ranks - other.ranks) * _SEPARATION
        return gap * (self.moved() + other.moved()) if squared else gap


def _merge(
    values: Value, weights: Value, starts: Value, width: Size, squared: bool
) -> tuple[Value, Value]:
    """The roots of each block, and for each root its vector in the basis of the block's old ones.

    Each pole or root has a row, and the columns run over the others of its block.
    """
    n = values.shape[0]
    numbers, peers = down(n), starts + across(width)
    exists, others = peers < n, _at(values, peers)
    is_below = exists & ((others < values) | (others.equals(values) & (peers < numbers)))
    poles = _Poles(values, _total(is_below.astype(FLOAT64)))
    order = Matrix(numbers).scatter(starts + poles.ranks.astype(INT64), Matrix(numbers), 0).re
    squares = elementwise("max", weights * weights, _LEAST_WEIGHT**2)
    squares = build.select(exists, _at(squares, peers), 0)

    # A root lies between two poles, and is held as an offset from the nearer.
    is_last = (numbers + 1).equals(elementwise("min", starts + width, n))
    above = _at(order, numbers + 1)
    lower, upper = poles.at(order), poles.at(above)
    reach = build.select(is_last, 2 * _total(squares), upper.minus(lower, squared) * 0.5)
    midway = squares / (poles.at(peers).minus(lower, squared) - reach)
    is_upper = ~is_last & (_total(build.select(exists, midway, 0)) < -1)
    origins = poles.at(build.select(is_upper, above, order))
    sides = 1 - 2 * is_upper.astype(FLOAT64)
    gaps = build.select(exists, poles.at(peers).minus(origins, squared) * sides, -1)
    rows = (Matrix(x.reshape((n, 1, x.shape[1]))) for x in (gaps, squares, sides, reach))
    [found] = for_each(_bisect, list(rows))
    shifts = found.re.reshape((n, 1)) * sides

    # Löwner's weights, for which the computed roots are exact, make the vectors orthogonal.
    to_roots = origins.at(peers).minus(poles, squared) + _at(shifts, peers)
    is_own = poles.ranks.equals(across(width).astype(FLOAT64))
    to_poles = build.select(is_own, 1, lower.at(peers).minus(poles, squared))
    exact = sqrt(build.reduce(build.select(exists, to_roots / to_poles, 1), [1], "prod"))
    exact = build.select(weights < 0, -exact, exact)
    mixing = _at(exact, peers) / (gaps * sides - shifts)
    mixing = mixing * (1 / sqrt(_total(mixing * mixing)))
    if not squared:
        return origins.values + shifts, mixing
    return sqrt(origins.moved() * origins.moved() + shifts), mixing


def _bisect(gaps: Matrix, squares: Matrix, side: Matrix, reach: Matrix) -> Sequence[Matrix]:
    """The distance of one root from its pole. It halves the interval between bit patterns."""

    def halve(_: Size, low: Matrix, high: Matrix) -> Sequence[Matrix]:
        middle = low.re + ((high.re - low.re + 1) >> 1)
        is_short = ((squares / (gaps - middle.bitcast(FLOAT64))).sum(1) + side).re < 0
        ends = build.select(is_short, middle, low.re), build.select(is_short, high.re, middle)
        return list(map(Matrix, ends))

    ends = build.full((1, 1), _LEAST_OFFSET, FLOAT64), reach.re
    _, high = loop(_BISECTIONS, halve, *(Matrix(x.bitcast(INT64)) for x in ends))
    return [Matrix(high.re.bitcast(FLOAT64))]


def _mixed(mixing: Matrix, vectors: Matrix) -> Matrix:
    n, width = mixing.shape

    def block(index: Size, vectors: Matrix) -> Sequence[Matrix]:
        start = sizes.minimum(index * width, n)
        count = sizes.minimum(width, n - start)
        own = slice(start, start + count)
        return [vectors.updated(start, start, mixing[own, :count] @ vectors[own, own])]

    return loop(sizes.ceildiv(n, width), block, vectors)[0]


def ascending(values: Matrix) -> Value:
    """The order that sorts a row, as a column. Counting needs no sort, so it suits vector lanes."""
    row, column, count = values.re, transposed(values.re), values.columns
    is_below = (row < column) | (row.equals(column) & (across(count) < down(count)))
    ranks = transposed(_total(is_below.astype(INT64)))
    return _total(build.select(ranks.equals(down(count)), across(count), 0))
