"""Recognises a contraction with a symmetric result, such as `x @ x.T`: BLAS's `syrk`.

Only its upper triangle need be computed, and the rest is a copy of that.
"""

from __future__ import annotations

import attrs

from fusion_mlir.ir import sizes
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel, Store
from fusion_mlir.kernels.terms import Apply, Term, TermRewriter

# In shallower sums the copy takes about as long as the work that it saves.
_MIN_DEPTH = 128


def mirror_kernel(contraction: Contraction) -> Kernel | None:
    """The kernel that fills in the lower triangle, if the result is symmetric and that pays."""
    kernel, row, column = contraction.kernel, contraction.row, contraction.column
    is_large = not sizes.is_less(extent(column), 2 * contraction.tile.columns + 1)
    is_deep = estimate(count(kernel.reduction_axes)) >= _MIN_DEPTH
    if extent(row) != extent(column) or not is_large or not is_deep:
        return None
    swapped = TermRewriter({row: column.expr, column: row.expr})
    match contraction.reduction.operands[0]:
        case Apply(name="mul", operands=(left, right)) if _are_equal(swapped(left), right):
            epilogue = terms.walk(kernel.values, {contraction.reduction})
        case _:
            return None
    if not all(term.variables.isdisjoint((row, column)) for term in epilogue):
        return None
    is_lower = terms.inside([row.expr - column.expr - 1])
    copies = (Store(s.target, swapped(s.target), condition=is_lower) for s in kernel.stores)
    return Kernel((*contraction.batch, row, column), (), tuple(copies))


def _are_equal(first: Term, second: Term) -> bool:
    """Whether two terms are the same expression."""

    def fields(term: Term) -> tuple[object, ...]:
        names = (field.name for field in attrs.fields(type(term)) if field.name != "operands")
        return type(term), *(getattr(term, name) for name in names)

    pairs, seen = [(first, second)], set[tuple[Term, Term]]()
    while pairs:
        if (pair := pairs.pop()) not in seen:
            seen.add(pair)
            if fields(pair[0]) != fields(pair[1]):
                return False
            pairs += zip(pair[0].operands, pair[1].operands, strict=True)
    return True
