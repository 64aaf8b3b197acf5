"""Finds the tiles of an attention's scores that its mask hides whole, or not at all.

The mask is evaluated and not analysed, so causal, windowed and padding masks all count, whether
they are computed or passed in.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import BOOL, INT32
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel, scratch
from fusion_mlir.kernels.online_softmax import OnlineAttention
from fusion_mlir.kernels.terms import Apply, Constant, Reduce, Term, TermRewriter, apply


@attrs.frozen
class TileMasks:
    """Conditions on the tile at `row_tile` and `key_tile`, from flags that `kernels` store."""

    kernels: Sequence[Kernel]
    row_tile: Symbol
    key_tile: Symbol
    is_needed: Term
    has_hidden: Term
    unmasked_logit: Term
    is_used: Size = 1  # Or 0, at sizes for which the kernels are not run.

    @property
    def buffers(self) -> list[terms.MemRef]:
        return [buffer for kernel in self.kernels for buffer in kernel.writes]


def tile_masks(online: OnlineAttention, height: int, tile_keys: int) -> TileMasks | None:
    conditions, unmasked = _without_masks(online.softmax.logit)
    if not conditions:
        return None
    qk, zero, one = online.qk, terms.constant(0, INT32), terms.constant(1, INT32)
    row_tile, row, any_row = _tiled(qk.row, height)
    key_tile, key, any_key = _tiled(qk.column, tile_keys)

    def flags(value: Term, within: Sequence[Symbol], *kinds: str) -> tuple[Kernel, Term]:
        value = TermRewriter({qk.row: any_row, qk.column: any_key})(value)
        axes = tuple(v for v in (*qk.batch, row_tile) if v in value.variables)
        first, *others = (Reduce(INT32, (value,), kind=kind) for kind in kinds)
        total = apply("add", first, *others) if others else first
        store, load = scratch("flags", total, (*axes, key_tile))
        return Kernel((*axes, key_tile), tuple(within), (store,)), load

    visible = one
    for hides in conditions:
        visible = apply("select", hides, zero, visible)
    if qk.column not in visible.variables:
        return None
    # 0 if all scores are hidden, 2 if none is, and else 1.
    masking, visibility = flags(
        visible, [row, key] if qk.row in visible.variables else [key], "max", "min"
    )
    # A weight of zero times an infinite value is NaN, so a tile with such a value is not skipped.
    infinity = terms.constant(math.inf, online.dtype)
    is_finite = apply("lt", apply("abs", online.value), infinity, dtype=BOOL)
    non_finite = apply("select", is_finite, zero, one)
    checking, has_non_finite = flags(non_finite, [key, online.pv.column], "max")
    is_needed = apply("lt", zero, apply("add", visibility, has_non_finite), dtype=BOOL)
    has_hidden = apply("lt", visibility, terms.constant(2, INT32), dtype=BOOL)
    return TileMasks([masking, checking], row_tile, key_tile, is_needed, has_hidden, unmasked)


def _tiled(axis: Symbol, length: int) -> tuple[Symbol, Symbol, Size]:
    """The tile, the place within it, and the position. A ragged tile repeats its last one."""
    tile = Symbol(f"{axis.name}t", sizes.ceildiv(extent(axis), length))
    within = Symbol(f"{axis.name}w", length)
    return tile, within, sizes.minimum(tile.expr * length + within.expr, extent(axis) - 1)


def _without_masks(logit: Term) -> tuple[list[Term], Term]:
    """Conditions of which each makes `logit` -inf whatever the score; and `logit` if none holds."""
    match logit:
        case Apply(name="select", operands=(condition, first, second)) if not _reads_score(
            condition
        ):
            for hides, fill, rest in (
                (condition, first, second),
                (apply("not", condition), second, first),
            ):
                if isinstance(fill, Constant) and fill.literal.number == -math.inf:
                    conditions, unmasked = _without_masks(rest)
                    return [hides, *conditions], unmasked
        case Apply(name="cast" | "mul" | "div", operands=(x, *scales)):
            if x.dtype in dtypes.FLOATS and all(map(_is_positive, scales)):
                conditions, unmasked = _without_masks(x)
                return conditions, attrs.evolve(logit, operands=(unmasked, *scales))
    return [], logit


def _reads_score(term: Term) -> bool:
    return any(isinstance(each, Reduce) for each in terms.walk([term]))


def _is_positive(term: Term) -> bool:
    return isinstance(term, Constant) and 0 < term.literal.number < math.inf
