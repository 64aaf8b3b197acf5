"""Splits variances and covariances into chunks that are each read once, and merges their moments.

A chunk of `n` elements sums the deviations `d` from its own centre. If that lies `e` above the
overall mean, the chunk contributes `sum(d * d) + e * (2 * sum(d) + n * e)`, in which nothing large
cancels. The product of two variables' deviations expands in the same way.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import attrs

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.kernels import indices, splitting, terms
from fusion_mlir.kernels.kernel import Kernel, scratch
from fusion_mlir.kernels.terms import Apply, Load, Reduce, Term, apply

# Not for 16-bit floats: the rounding of their deviations visibly affects the result.
_SUPPORTED = (dtypes.FLOAT32, dtypes.FLOAT64)


def _uncast(term: Term) -> Term:
    is_cast = isinstance(term, Apply) and term.name == "cast" and term.dtype in _SUPPORTED
    return term.operands[0] if is_cast else term


def _is_deviation(kernel: Kernel, term: Term) -> bool:
    """Whether it is `x - mean(x)`."""
    if not isinstance(term, Apply) or term.name != "sub" or term.dtype not in _SUPPORTED:
        return False
    x, mean = term.operands
    # A count that float32 cannot hold divides in float64, and a power of two becomes a factor.
    match _uncast(mean):
        case Apply(name="div" | "mul", operands=(dividend, count)):
            total = _uncast(dividend)
            is_sum = isinstance(total, Reduce) and total.kind == "sum" and total.operands[0] is x
            return is_sum and not count.variables and kernel.phases[count] == kernel.phases[x] == 0
    return False


def _deviations(kernel: Kernel, reduction: Reduce) -> tuple[Term, ...]:
    """The two factors, if it sums a product of deviations."""
    match reduction.kind, reduction.operands[0]:
        case "sum", Apply(name="mul", operands=pair) if all(_is_deviation(kernel, x) for x in pair):
            return pair
    return ()


class _Moments(NamedTuple):
    """Of one variable in a chunk. The first is for the partial kernel, the others for the final."""

    deviation: Term
    linear: Term  # The sum of the deviations.
    offset: Term  # Of the chunk's centre from the mean.


def split_variance(kernel: Kernel, length: int, max_buffers: int) -> tuple[Kernel, Kernel] | None:
    """The partial and final kernels, if the kernel's second phase is variances and covariances."""
    later = {x: _deviations(kernel, x) for x in kernel.reductions if kernel.phases[x] > 1}
    if not all(later.values()) or kernel.point_stores:
        return None
    first = [each for each in kernel.reductions if each not in later]
    stores = tuple(scratch("first", each, kernel.parallel_axes)[0] for each in first)
    partial, final = splitting.split_reduction(attrs.evolve(kernel, stores=stores), length)
    finals = dict[Term, Term](zip(first, (store.value for store in final.stores), strict=True))
    [chunk], within, saved = final.reduction_axes, partial.reduction_axes[0], list(partial.stores)
    in_chunk = terms.TermRewriter({kernel.reduction_axes[0]: chunk.expr * length + within.expr})

    def count(dtype: DType) -> Term:
        elements = indices.count(partial.reduction_axes)
        return terms.cast(terms.Position(dtypes.INT64, indices=(elements,)), dtype)

    def save(x: Term) -> Load:
        store, load = scratch("moment", x, partial.parallel_axes)
        saved.append(store)
        return load

    @functools.cache
    def moments(deviation: Term) -> _Moments:
        x = in_chunk(deviation.operands[0])
        mean = terms.TermRewriter(terms=finals)(deviation.operands[1])
        # Scaling first keeps the centre finite where the plain sum overflows.
        centre = _sum(apply("mul", x, apply("div", terms.constant(1, x.dtype), count(x.dtype))))
        own = apply("sub", x, centre)
        return _Moments(own, save(_sum(own)), apply("sub", save(centre), mean))

    for reduction, pair in later.items():
        x, y = map(moments, pair)
        product = save(_sum(apply("mul", x.deviation, y.deviation)))
        finals[reduction] = _sum(_contribution(product, x, y, count(product.dtype)))
    parts = (
        attrs.evolve(partial, stores=tuple(saved)),
        kernel.rewritten(replaced=finals, reduction_axes=[chunk]),
    )
    return parts if all(len({*x.reads, *x.writes}) <= max_buffers for x in parts) else None


def _sum(x: Term) -> Term:
    return Reduce(x.dtype, (x,), kind="sum")


def _contribution(product: Term, x: _Moments, y: _Moments, count: Term) -> Term:
    # As a product of two sums, so that an infinite mean gives infinity and not NaN.
    drift = apply("div", x.linear, count)
    shifts = apply("add", x.offset, drift), apply("add", y.linear, apply("mul", count, y.offset))
    centred = apply("sub", product, apply("mul", drift, y.linear))
    contribution = apply("add", centred, apply("mul", *shifts))
    zero, infinity = (terms.constant(number, product.dtype) for number in (0, math.inf))
    has_overflowed = apply("eq", apply("abs", product), infinity, dtype=dtypes.BOOL)
    is_empty = apply("eq", count, zero, dtype=dtypes.BOOL)
    contribution = apply("max", contribution, zero) if x is y else contribution
    return apply("select", apply("or", has_overflowed, is_empty), product, contribution)
