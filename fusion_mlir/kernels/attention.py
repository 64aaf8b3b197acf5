"""Recognises attention: three kernels, `Q @ K^T`, a row softmax and `P @ V`, that fuse by rows."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.ir.sizes import Size, Symbol, is_less
from fusion_mlir.kernels import indices, nests
from fusion_mlir.kernels.contractions import Contraction, as_contraction
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import Target

ATTENTION = "attention"
# The fused kernel rereads all of K and V for each strip of queries. That beats storing the scores
# if the two head sizes together are at most the first limit, or if K and V stay in the cache.
_MAX_HEAD_SIZES, _CACHED_BYTES = 512, 1 << 20
_FEW_QUERIES, _FEW_HEADS, _LONG_KEYS = 8, 32, 512


@attrs.frozen
class Attention:
    """`qk` writes the scores, `softmax_kernel` turns them into weights, and `pv` reads those.

    Each stage needs only the same row of the one before. Any kernel that reduces along the rows may
    stand for the softmax.
    """

    qk: Contraction
    softmax_kernel: Kernel
    pv: Contraction

    @property
    def scores(self) -> MemRef:
        return self.qk.kernel.writes[0]

    @property
    def weights(self) -> MemRef:
        return self.softmax_kernel.writes[0]

    @property
    def saves_traffic(self) -> bool:
        """Whether fusing moves fewer bytes than storing the scores."""
        head_sizes = estimate(count(self.qk.kernel.reduction_axes) + extent(self.pv.column))
        kv_bytes = head_sizes * estimate(extent(self.qk.column)) * self.scores.dtype.itemsize
        return head_sizes <= _MAX_HEAD_SIZES or kv_bytes <= _CACHED_BYTES

    @property
    def starves_cores(self) -> bool:
        """Whether the queries are too few for the cores. Unfused kernels divide the keys too."""
        rows, keys = extent(self.qk.row), extent(self.qk.column)
        is_few = is_less(rows, _FEW_QUERIES + 1) and is_less(count(self.qk.batch), _FEW_HEADS)
        return is_few and estimate(keys) >= _LONG_KEYS


def _is_accessed_by_rows(
    kernel: Kernel, buffer: MemRef, rows: Sequence[Symbol], columns: Sequence[Symbol], length: Size
) -> bool:
    """Whether every access to `buffer` is to element `[rows, columns]`, in rows of `length`."""
    addresses = {access.address for access in kernel.accesses if access.buffer is buffer}
    covers_buffer = count(columns) == length and count(rows) * length == buffer.size
    return covers_buffer and addresses == {indices.position([*rows, *columns])}


def as_attention(kernels: Sequence[Kernel], target: Target) -> Attention | None:
    """Matches three consecutive kernels, or returns None."""
    first, second, third = kernels
    qk, pv = as_contraction(first, target), as_contraction(third, target)
    if qk is None or pv is None or len(first.stores) != 1 or len(second.stores) != 1:
        return None
    softmax_kernel = nests.canonicalize_loops(second, reduced_only=True)
    found = Attention(qk, softmax_kernel, pv)
    softmax_axes = softmax_kernel.parallel_axes, softmax_kernel.reduction_axes
    accesses = (
        (qk.kernel, found.scores, (*qk.batch, qk.row), (qk.column,)),
        (softmax_kernel, found.scores, *softmax_axes),
        (softmax_kernel, found.weights, *softmax_axes),
        (pv.kernel, found.weights, (*pv.batch, pv.row), pv.kernel.reduction_axes),
    )
    fits = (
        bool(softmax_kernel.reductions)
        and extent(qk.row) == extent(pv.row)
        and all(_is_accessed_by_rows(*access, extent(qk.column)) for access in accesses)
    )
    return found if fits else None
