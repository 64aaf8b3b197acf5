"""Recognises three kernels that can run a few rows at a time: scores, their softmax, and a mix."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, nests
from fusion_mlir.kernels.contractions import Contraction, as_contraction
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import Target

ATTENTION = "attention"
# Each strip reads both right sides whole. That beats storing the scores if those sides are
# no deeper than this together, or else small enough to stay in the cache.
_SHALLOW, _CACHED_BYTES = 512, 1 << 20


@attrs.frozen
class Attention:
    """Each row of `mixing` needs one row of `weighting`, which needs one row of `scoring`."""

    scoring: Contraction
    weighting: Kernel
    mixing: Contraction

    @property
    def scores(self) -> MemRef:
        return self.scoring.kernel.writes[0]

    @property
    def weights(self) -> MemRef:
        return self.weighting.writes[0]

    @property
    def saves_traffic(self) -> bool:
        depth = estimate(count(self.scoring.kernel.reduction_axes) + extent(self.mixing.column))
        sides = depth * estimate(extent(self.scoring.column)) * self.scores.dtype.itemsize
        return depth <= _SHALLOW or sides <= _CACHED_BYTES


def _goes_by_rows(
    kernel: Kernel, buffer: MemRef, rows: Sequence[Symbol], within: Sequence[Symbol], length: Size
) -> bool:
    """Whether the kernel touches `buffer` only at its own point, in rows of this length."""
    addresses = {access.address for access in kernel.accesses if access.buffer is buffer}
    whole = count(within) == length and count(rows) * length == buffer.size
    return whole and addresses == {indices.position([*rows, *within])}


def as_attention(kernels: Sequence[Kernel], target: Target) -> Attention | None:
    first, second, third = kernels
    scoring, mixing = as_contraction(first, target), as_contraction(third, target)
    if scoring is None or mixing is None or len(first.stores) != 1 or len(second.stores) != 1:
        return None
    weighting = nests.canonicalize_loops(second, reduced_only=True)
    found = Attention(scoring, weighting, mixing)
    length = extent(scoring.column)
    rows = [*scoring.batch, scoring.row], weighting.parallel_axes, [*mixing.batch, mixing.row]
    fits = (
        bool(weighting.reductions)
        and extent(scoring.row) == extent(mixing.row)
        and _goes_by_rows(scoring.kernel, found.scores, rows[0], [scoring.column], length)
        and _goes_by_rows(weighting, found.scores, rows[1], weighting.reduction_axes, length)
        and _goes_by_rows(weighting, found.weights, rows[1], weighting.reduction_axes, length)
        and _goes_by_rows(
            mixing.kernel, found.weights, rows[2], mixing.kernel.reduction_axes, length
        )
    )
    return found if fits else None
