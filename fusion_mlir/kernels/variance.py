"""Splits a variance into chunks that are each read once, and then merges their moments.

A chunk of `n` elements sums the deviations `d` from its own centre. If that lies `e` above the
overall mean, the chunk contributes `sum(d * d) + e * (2 * sum(d) + n * e)`, in which nothing large
cancels.
"""

from __future__ import annotations

import math

import attrs

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.sizes import Symbol
from fusion_mlir.kernels import splitting, terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel, Store, scratch
from fusion_mlir.kernels.terms import Apply, Load, Reduce, Term, apply

# Not for 16-bit floats: the rounding of their deviations visibly affects the result.
_SUPPORTED = (dtypes.FLOAT32, dtypes.FLOAT64)


def _uncast(term: Term) -> Term:
    is_cast = isinstance(term, Apply) and term.name == "cast" and term.dtype in _SUPPORTED
    return term.operands[0] if is_cast else term


def _match_variance(kernel: Kernel, squares: Reduce) -> tuple[Reduce, Term] | None:
    """If `squares` sums squared deviations from a mean, the sum in that mean and the mean."""
    match squares.kind, squares.operands[0]:
        case "sum", Apply(name="mul", operands=(Apply(name="sub") as deviation, again)):
            x, mean = deviation.operands
        case _:
            return None
    # A count that float32 cannot hold divides in float64.
    match _uncast(mean):
        case Apply(name="div", operands=(dividend, count)) if again is deviation:
            total = _uncast(dividend)
        case _:
            return None
    if not isinstance(total, Reduce) or total.kind != "sum" or total.operands[0] is not x:
        return None
    is_count = not count.variables and kernel.phases[count] == 0
    return (total, mean) if is_count and x.dtype in _SUPPORTED else None


def split_variance(kernel: Kernel, length: int) -> tuple[Kernel, Kernel] | None:
    """The partial and final kernels, if the kernel's second phase is a variance."""
    later = [each for each in kernel.reductions if kernel.phases[each] > 1]
    if len(later) != 1 or any(map(kernel.varies_along_reduction, kernel.stores)):
        return None
    [squares] = later
    if kernel.phases[squares] != 2 or (found := _match_variance(kernel, squares)) is None:
        return None
    total, mean = found
    first = [total, *(each for each in kernel.reductions if each not in (total, squares))]
    stores = tuple(scratch("first", each, kernel.parallel_axes)[0] for each in first)
    partial, final = splitting.split_reduction(attrs.evolve(kernel, stores=stores), length)
    finals = dict[Term, Term](zip(first, (store.value for store in final.stores), strict=True))
    [within] = partial.reduction_axes
    count = terms.cast(terms.Position(dtypes.INT64, indices=(extent(within),)), squares.dtype)
    moments, loads = _moments(partial.stores[0].value.operands[0], partial.parallel_axes, count)
    finals[squares] = _merge_moments(loads, count, terms.TermRewriter(terms=finals)(mean))
    return (
        attrs.evolve(partial, stores=(*partial.stores, *moments)),
        kernel.rewritten(replaced=finals, reduction_axes=final.reduction_axes),
    )


def _sum(x: Term) -> Term:
    return Reduce(x.dtype, (x,), kind="sum")


def _moments(
    x: Term, parallel_axes: tuple[Symbol, ...], count: Term
) -> tuple[list[Store], list[Load]]:
    """Each chunk's centre, and the sums of its deviations and of their squares."""
    # Scaling first keeps the centre finite where the plain sum overflows.
    centre = _sum(apply("mul", x, apply("div", terms.constant(1, x.dtype), count)))
    deviation = apply("sub", x, centre)
    parts = centre, _sum(deviation), _sum(apply("mul", deviation, deviation))
    saved = [scratch("moment", part, parallel_axes) for part in parts]
    return [store for store, _ in saved], [load for _, load in saved]


def _merge_moments(moments: list[Load], count: Term, mean: Term) -> Term:
    centre, linear, square = moments
    offset = apply("sub", centre, mean)
    correction = apply("add", apply("add", linear, linear), apply("mul", count, offset))
    contribution = apply("add", square, apply("mul", offset, correction))
    zero, infinity = (terms.constant(number, mean.dtype) for number in (0, math.inf))
    has_overflowed = apply("eq", square, infinity, dtype=dtypes.BOOL)
    return _sum(apply("select", has_overflowed, infinity, apply("max", contribution, zero)))
