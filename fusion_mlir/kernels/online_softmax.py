"""Recognises attention whose softmax can be taken a few keys at a time, with a running maximum.

No scores are then stored, however many keys there are.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, nests, terms
from fusion_mlir.kernels.attention import Attention
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.terms import Apply, Constant, Load, MemRef, Reduce, Term, TermRewriter


@attrs.frozen
class Softmax:
    """`exp(logit - peak) / total`, where the row's peak and total may have lower bounds."""

    logit: Term
    least_peak: float
    least_total: float


@attrs.frozen
class OnlineAttention:
    """Both contractions over the same batch and rows. `mixing` sums over `scoring`'s columns."""

    scoring: Contraction
    softmax: Softmax
    mixing: Contraction
    weights_dtype: DType

    @property
    def dtype(self) -> DType:
        """Of the sums."""
        return self.mixing.reduction.dtype

    @property
    def query(self) -> Term:
        return self.scoring.side(self.scoring.row)[0]

    @property
    def key(self) -> Term:
        return self.scoring.side(self.scoring.column)[0]

    @property
    def value(self) -> Term:
        return self.mixing.side(self.mixing.column)[0]

    @property
    def depth(self) -> Symbol:
        return self.scoring.kernel.reduction_axes[0]

    @property
    def head_sizes(self) -> tuple[int, int]:
        """The length of a key, and that of a value."""
        depth, features = extent(self.depth), extent(self.mixing.column)
        assert isinstance(depth, int) and isinstance(features, int)
        return depth, features

    def reads(self, factors: Sequence[Term]) -> list[MemRef]:
        """What the logits and the epilogue read, if the sums come from `factors`."""
        roots = [*factors, self.softmax.logit, *(s.value for s in self.mixing.kernel.stores)]
        found = terms.walk(roots, {self.scoring.reduction, self.mixing.reduction})
        return list(dict.fromkeys(term.buffer for term in found if isinstance(term, Load)))


def as_online_attention(attention: Attention) -> OnlineAttention | None:
    kernel, depth = nests.merge(attention.scoring.kernel, attention.scoring.kernel.reduction_axes)
    scoring, weighting = attrs.evolve(attention.scoring, kernel=kernel), attention.weighting
    mixing, softmax = attention.mixing, _as_softmax(weighting.stores[0].value)
    if softmax is None or not _is_product(scoring) or not _is_product(mixing):
        return None
    weights = _uncast(mixing.side(mixing.row)[0])
    fits = (
        isinstance(weights, Load)
        and [x for x in mixing.kernel.accesses if x.buffer is attention.weights] == [weights]
        and scoring.reduction.dtype == mixing.reduction.dtype
        and dtypes.accumulator(softmax.logit.dtype) == mixing.reduction.dtype
        and isinstance(extent(depth), int)
        and isinstance(extent(mixing.column), int)
    )
    if not fits:
        return None
    rows, keys = [*scoring.batch, scoring.row], [scoring.column]
    scores = [x for x in weighting.accesses if x.buffer is attention.scores]
    logit = TermRewriter(
        _in_terms_of(weighting.parallel_axes, rows) | _in_terms_of(weighting.reduction_axes, keys),
        dict.fromkeys(scores, kernel.stores[0].value),
    )(softmax.logit)
    feature = Symbol("#feature", extent(mixing.column))
    moved = _in_terms_of(mixing.batch, scoring.batch) | _in_terms_of(
        mixing.kernel.reduction_axes, keys
    )
    moved |= {mixing.row: scoring.row.expr, mixing.column: feature.expr}
    kernel = mixing.kernel.rewritten(moved, parallel_axes=[*rows, feature], reduction_axes=keys)
    mixing = Contraction(kernel, scoring.batch, scoring.row, feature, mixing.tile)
    return OnlineAttention(
        scoring, attrs.evolve(softmax, logit=logit), mixing, attention.weights.dtype
    )


def _in_terms_of(old: Sequence[Symbol], new: Sequence[Symbol]) -> dict[Symbol, Size]:
    index = indices.unflatten(indices.position(new), tuple(map(extent, old)))
    return dict(zip(old, index, strict=True))


def _is_product(contraction: Contraction) -> bool:
    summand = contraction.reduction.operands[0]
    left, right = contraction.side(contraction.row), contraction.side(contraction.column)
    is_product = isinstance(summand, Apply) and summand.name == "mul"
    return is_product and len(left) == len(right) == 1 and {*left, *right} == {*summand.operands}


def _uncast(term: Term) -> Term:
    """Without a conversion between a 16-bit float and the float32 in which it is summed."""
    match term:
        case Apply(name="cast", operands=(x,)):
            if dtypes.accumulator(x.dtype) == dtypes.accumulator(term.dtype):
                return x
    return term


def _bounded(term: Term, kind: str) -> tuple[Term, float] | None:
    """What a reduction of this kind takes in, and the least that its result is allowed to be."""
    least = -np.inf
    match term:
        case Apply(name="max", operands=(x, Constant() as bound)):
            term, least = x, float(bound.literal.number)
    match _uncast(term):
        case Reduce(operands=(x,)) as reduction if reduction.kind == kind and least < np.inf:
            return x, least
    return None


def _as_softmax(weight: Term) -> Softmax | None:
    match _uncast(weight):
        case Apply(
            name="div",
            operands=(
                Apply(
                    name="exp" | terms.EXP_NONPOSITIVE,
                    operands=(Apply(name="sub", operands=(logit, peak)),),
                ) as power,
                total,
            ),
        ):
            highest, summed = _bounded(peak, "max"), _bounded(total, "sum")
        case _:
            return None
    if highest is None or summed is None or any(isinstance(t, Reduce) for t in terms.walk([logit])):
        return None
    for (taken, _), wanted in ((highest, logit), (summed, power)):
        if taken is not wanted and (wanted.dtype == taken.dtype or _uncast(taken) is not wanted):
            return None
    # With a finite peak, a stretch of hidden keys gives zeros and not NaNs.
    lowest = float(np.finfo(dtypes.accumulator(logit.dtype)).min)
    return Softmax(logit, max(highest[1], lowest), summed[1])
