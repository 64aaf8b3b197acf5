"""Recognises attention that can use an online softmax, as FlashAttention does.

Keys are taken a block at a time under a running maximum, so the scores are never stored.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.attention import Attention
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import extent, in_terms_of
from fusion_mlir.kernels.kernel import Kernel, scratch
from fusion_mlir.kernels.terms import Apply, Constant, Load, MemRef, Reduce, Term, TermRewriter


@attrs.frozen
class Softmax:
    """`exp(logit - row_max) / row_sum`, with `row_max` and `row_sum` clamped to their floors."""

    logit: Term
    max_floor: float
    sum_floor: float


@attrs.frozen
class OnlineAttention:
    """Attention as one loop nest: `qk` and `pv` share batch and row axes.

    The reduction axis of `pv` is the column axis of `qk`, which runs over the keys.
    """

    qk: Contraction
    softmax: Softmax
    pv: Contraction
    weights_dtype: DType

    @property
    def dtype(self) -> DType:
        """The accumulator type."""
        return self.pv.reduction.dtype

    @property
    def query(self) -> Term:
        return self.qk.factors[0]

    @property
    def key(self) -> Term:
        return self.qk.factors[1]

    @property
    def value(self) -> Term:
        return self.pv.factors[1]

    @property
    def depth(self) -> Symbol:
        """The reduction axis of `qk`: the position within a query or key."""
        return self.qk.kernel.reduction_axes[0]

    @property
    def head_sizes(self) -> tuple[int, int]:
        """The length of a key vector, and that of a value vector."""
        depth, features = extent(self.depth), extent(self.pv.column)
        assert isinstance(depth, int) and isinstance(features, int)
        return depth, features

    def reads(self, operands: Sequence[Term]) -> list[MemRef]:
        """The buffers that `operands` (Q, K and V), the logits and the epilogue read."""
        roots = [*operands, self.softmax.logit, *self.pv.kernel.values]
        found = terms.loads(roots, {self.qk.reduction, self.pv.reduction})
        return list(dict.fromkeys(load.buffer for load in found))


def as_online_attention(attention: Attention) -> OnlineAttention | None:
    """Rewrites the three stages onto shared axes, if they are two matmuls and a softmax."""
    (qk, depth), softmax_kernel = attention.qk.with_merged_depth(), attention.softmax_kernel
    pv, softmax = attention.pv, _as_softmax(softmax_kernel.stores[0].value)
    if softmax is None or not qk.factors or not pv.factors:
        return None
    weights = _uncast(pv.factors[0])
    fits = (
        isinstance(weights, Load)
        and [x for x in pv.kernel.accesses if x.buffer is attention.weights] == [weights]
        and qk.reduction.dtype == pv.reduction.dtype
        and dtypes.accumulator(softmax.logit.dtype) == pv.reduction.dtype
        and isinstance(extent(depth), int)
        and isinstance(extent(pv.column), int)
    )
    if not fits:
        return None
    rows, keys = [*qk.batch, qk.row], [qk.column]
    scores = [x for x in softmax_kernel.accesses if x.buffer is attention.scores]
    logit = TermRewriter(
        in_terms_of(softmax_kernel.parallel_axes, rows)
        | in_terms_of(softmax_kernel.reduction_axes, keys),
        dict.fromkeys(scores, qk.kernel.stores[0].value),
    )(softmax.logit)
    feature = Symbol("#feature", extent(pv.column))
    substitution = in_terms_of(pv.batch, qk.batch) | in_terms_of(pv.kernel.reduction_axes, keys)
    substitution |= {pv.row: qk.row.expr, pv.column: feature.expr}
    kernel = pv.kernel.rewritten(substitution, parallel_axes=[*rows, feature], reduction_axes=keys)
    pv = Contraction(kernel, qk.batch, qk.row, feature, pv.tile)
    return OnlineAttention(qk, attrs.evolve(softmax, logit=logit), pv, attention.weights.dtype)


@attrs.frozen
class KeyParts:
    """Where each `part` of the keys leaves its online softmax, and the kernel that merges those."""

    part: Symbol
    row_max: Load
    row_sum: Load
    output: Load  # Not yet divided by the sum.
    merge: Kernel

    @property
    def buffers(self) -> list[MemRef]:
        return [self.row_max.buffer, self.row_sum.buffer, self.output.buffer]


def split_keys(online: OnlineAttention, parts: Size) -> KeyParts:
    part, pv, dtype = Symbol("#part", parts), online.pv, online.dtype
    rows = part, *pv.batch, pv.row
    row_max, row_sum, output = (
        scratch("parts", Term(dtype), axes)[1] for axes in (rows, rows, (*rows, pv.column))
    )
    excess = terms.apply("sub", row_max, Reduce(dtype, (row_max,), kind="max"))
    weight = terms.apply(terms.EXP_NONPOSITIVE, excess)
    total, weighted = (
        Reduce(dtype, (terms.apply("mul", weight, x),), kind="sum") for x in (row_sum, output)
    )
    floor = terms.constant(online.softmax.sum_floor, dtype)
    result = terms.apply("div", weighted, terms.apply("max", total, floor))
    merge = pv.kernel.rewritten(replaced={pv.reduction: result}, reduction_axes=[part])
    return KeyParts(part, row_max, row_sum, output, merge)


def _uncast(term: Term) -> Term:
    """Strips a cast between a 16-bit float and its float32 accumulator type."""
    match term:
        case Apply(name="cast", operands=(x,)):
            if dtypes.accumulator(x.dtype) == dtypes.accumulator(term.dtype):
                return x
    return term


def _clamped_reduction(term: Term, kind: str) -> tuple[Term, float] | None:
    """Matches `max(reduce(x), floor)` or a bare `reduce(x)`. Returns `x` and the floor."""
    floor = -np.inf
    match term:
        case Apply(name="max", operands=(x, Constant() as bound)):
            term, floor = x, float(bound.literal.number)
    match _uncast(term):
        case Reduce(operands=(x,)) as reduction if reduction.kind == kind and floor < np.inf:
            return x, floor
    return None


def _as_softmax(weight: Term) -> Softmax | None:
    match _uncast(weight):
        case Apply(
            name="div",
            operands=(
                Apply(
                    name="exp" | terms.EXP_NONPOSITIVE,
                    operands=(Apply(name="sub", operands=(logit, row_max)),),
                ) as exponential,
                row_sum,
            ),
        ):
            max_match = _clamped_reduction(row_max, "max")
            sum_match = _clamped_reduction(row_sum, "sum")
        case _:
            return None
    if (
        max_match is None
        or sum_match is None
        or any(isinstance(t, Reduce) for t in terms.walk([logit]))
    ):
        return None
    for (operand, _), expected in ((max_match, logit), (sum_match, exponential)):
        if operand is not expected and (
            expected.dtype == operand.dtype or _uncast(operand) is not expected
        ):
            return None
    # With a finite maximum, a block of masked keys gives zeros and not NaNs.
    lowest = float(np.finfo(dtypes.accumulator(logit.dtype)).min)
    return Softmax(logit, max(max_match[1], lowest), sum_match[1])
