"""Division by the gaps between eigenvalues or singular values, in the derivatives of their vectors.

If a function such as `V f(w) Vᴴ` has a derivative at a repeated value, the numerator vanishes with
the gap. L'Hôpital's rule gives the quotient there, from the slope of the vectors' cotangents as the
values move apart.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from fusion_mlir.autodiff import derivatives
from fusion_mlir.ir import build, control
from fusion_mlir.ir.dtypes import FLOAT64
from fusion_mlir.ir.values import Value
from fusion_mlir.ops.linalg.matrix import Matrix, across, flattened, regrouped, sqrt, where

# From the values and the vectors' cotangents, numerators and their gaps. Both are linear in those.
Fractions: TypeAlias = Callable[..., Sequence[tuple[Matrix, Matrix]]]

_NOISE = 16  # The rounding errors in a numerator, relative to the norms of its cotangents.


def quotients(
    fractions: Fractions, values: Matrix, cotangents: Sequence[Matrix], *, uses_values: bool
) -> list[Matrix]:
    """Each fraction, or its limit. NaN where a gap is closed and no limit is known."""
    eps = float(np.finfo(values.re.dtype).eps)
    pairs = fractions(values, *cotangents)
    direction = Matrix((across(values.columns) + 1).astype(values.re.dtype))
    rates = [gaps.re for _, gaps in fractions(direction, *cotangents)]  # Zero only for `w - w`.
    magnitudes = Matrix(abs(values))
    reach = magnitudes.sum(1).re * math.sqrt(eps) / values.columns
    near = [(abs(g) <= reach) & rate.differs(0) for (_, g), rate in zip(pairs, rates, strict=True)]

    def filled(number: float) -> list[Matrix]:
        return [x.map(lambda part: build.full(x.shape, number, part.dtype)) for x, _ in pairs]  # noqa: B023

    def by_slopes() -> list[Value]:
        slopes = derivatives.tangents(flattened(cotangents), values.re, direction.re)
        moving = fractions(direction, *regrouped(slopes, cotangents))
        return flattened(_over(*pair) for pair in moving)

    limits = filled(0)
    if uses_values and _has_slopes(values, cotangents):
        counts = (build.reduce(x.astype(FLOAT64), range(3), "sum", keepdims=False) for x in near)
        is_needed = functools.reduce(operator.add, counts) > 0
        limits = regrouped(control.if_else(is_needed, by_slopes, lambda: flattened(limits)), limits)
    elif uses_values:
        limits = filled(math.nan)

    squares = functools.reduce(operator.add, [Matrix(g.squares()).sum(0) for g in cotangents])
    norms, whole = squares.map(sqrt), sqrt(squares.sum(1).re)
    found = []
    for (x, gaps), limit, rate, is_near in zip(pairs, limits, rates, near, strict=True):
        scale, noise = (y.re if gaps.rows == 1 else (y + y.T).re for y in (magnitudes, norms))
        noise, is_closed = noise * (_NOISE * eps), gaps.re.equals(0)
        allowed = build.select(is_closed, whole * math.sqrt(eps), noise)
        agrees = is_near & (abs(x - limit * gaps) <= allowed)
        is_noise = (abs(x) < noise) & (abs(gaps) <= scale * (4 * eps))
        plain = _over(x, gaps)
        known = where(~((is_closed | is_noise) & rate.differs(0)), plain, math.nan)
        # A limit has only the right value, so higher derivatives stay those of the quotient.
        slope = plain - plain.map(derivatives.detached)
        found.append(where(agrees, limit.map(derivatives.detached) + slope, known))
    return found


def _over(x: Matrix, gaps: Matrix) -> Matrix:
    """The quotient, or 0 where the gap is."""
    is_open = gaps.re.differs(0)
    return where(is_open, x / build.select(is_open, gaps.re, 1), 0)


def _has_slopes(values: Matrix, cotangents: Sequence[Matrix]) -> bool:
    """Not through a loop, nor through more vectors: each such layer would multiply the graph."""
    path = derivatives.operations_between(values.re, flattened(cotangents))
    if path is None:
        return False
    names = [op.attributes.get("function", "") for op in path if op.is_control]
    return not {name.removeprefix("complex_") for name in names} & {"", "eigh", "svd"}
