"""Recognises contractions, and packs their operands.

A contraction is a sum whose left operand varies with the result's row and whose right operand
varies with its column: matmul, convolution, pairwise distances. Its *depth* is the reduction axes.
A *strip* is the rows of one register tile (a GEMM's MR), and a *panel* is its columns (NR).
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, nests, terms
from fusion_mlir.kernels.indices import estimate, extent
from fusion_mlir.kernels.kernel import Kernel, Store, scratch, stride_of
from fusion_mlir.kernels.terms import Apply, Load, MemRef, Reduce, Term, TermRewriter
from fusion_mlir.targets import Target

MIN_COLUMNS = 4
_FEW_ROWS = 9
_FEW_STRIPS = 6
_WIDE = 256
# A right operand of up to this many bytes stays in the cache in any layout.
_CACHED_BYTES = 32 << 10


@attrs.frozen
class RegisterTile:
    """The part of the result whose accumulators are in registers: MR by NR."""

    rows: int
    columns: int


def register_tile(target: Target, dtype: DType, columns: Size) -> RegisterTile:
    lanes = target.vector_bytes // dtype.itemsize
    vectors = target.vector_registers // 8
    while vectors > 1 and sizes.is_nonnegative(vectors // 2 * lanes - columns):
        vectors //= 2
    # Beside the accumulators, registers hold one row of a panel and what it is multiplied by.
    spare = vectors + (2 if target.has_fma else 4)
    return RegisterTile(
        min(8 if vectors < 4 else 6, (target.vector_registers - spare) // vectors), vectors * lanes
    )


@attrs.frozen
class Contraction:
    """A kernel with one sum, whose parallel axes are `batch`, `row` and `column`."""

    kernel: Kernel
    batch: tuple[Symbol, ...]
    row: Symbol
    column: Symbol
    tile: RegisterTile

    @property
    def reduction(self) -> Reduce:
        return self.kernel.reductions[0]

    def operand_terms(self, variable: Symbol) -> list[Term]:
        """The largest subterms of the summand that vary with only the row, or only the column."""
        both = {self.row, self.column}
        summand = self.reduction.operands[0]
        mixed = [term for term in terms.walk([summand]) if both <= term.variables]
        if not mixed:  # There is a single row.
            mixed = [summand] if isinstance(summand, Apply) else [self.reduction]
        parts = dict.fromkeys(operand for term in mixed for operand in term.operands)
        return [part for part in parts if part.variables & both == {variable}]


def as_contraction(kernel: Kernel, target: Target) -> Contraction | None:
    if len(kernel.reductions) != 1 or not kernel.parallel_axes:
        return None
    [reduction] = kernel.reductions
    if reduction.kind != "sum" or any(map(kernel.varies_along_reduction, kernel.stores)):
        return None
    found = _classify_axes(kernel, target)
    if found is None or estimate(extent(found.row)) < _FEW_ROWS:
        # After a reshape, one axis may span both the rows and the columns or the batch.
        refined = nests.refine(kernel)
        if refined.parallel_axes != kernel.parallel_axes:
            return _classify_axes(refined, target) or found
    return found


def _classify_axes(kernel: Kernel, target: Target) -> Contraction | None:
    """Sorts the parallel axes into batch, rows and columns, by the operands that use them."""
    [reduction] = kernel.reductions
    leaves = [t for t in terms.walk(reduction.operands) if t.indices and t.variables]
    right = [leaf for leaf in leaves if kernel.parallel_axes[-1] in leaf.variables]
    left = [leaf for leaf in leaves if leaf not in right]
    if not right or all(leaf.variables.isdisjoint(kernel.reduction_axes) for leaf in left):
        return None
    columns = [v for v in kernel.parallel_axes if all(v not in leaf.variables for leaf in left)]
    rows = [v for v in kernel.parallel_axes if all(v not in leaf.variables for leaf in right)]
    columns = [variable for variable in columns if variable not in rows]
    if estimate(indices.count(columns)) < MIN_COLUMNS:
        return None
    batch = tuple(v for v in kernel.parallel_axes if v not in rows and v not in columns)
    tile = register_tile(target, reduction.dtype, indices.count(columns))
    kernel, column = nests.merge(kernel, columns)
    kernel, row = nests.merge(kernel, rows) if rows else (kernel, Symbol("#row", 1))
    found = Contraction(
        nests.canonicalize_loops(kernel, reduced_only=True), batch, row, column, tile
    )
    if has_panels(found):
        return found
    # With a few rows, packing costs more than it saves: a reduction reads the columns directly.
    few = target.kind == "cpu" and sizes.is_less(extent(row), _FEW_ROWS)
    k_major = all(_is_k_major(found, part) for part in found.operand_terms(column))
    if rows:
        return None if few and k_major else found
    is_direct = all(_panel_stride(found, part) is not None for part in found.operand_terms(column))
    return found if few and is_direct and is_streamed(found) else None


def oriented(contraction: Contraction, target: Target) -> Contraction:
    """Swaps rows and columns, if a few rows are then packed instead of a large right operand."""
    row, column = contraction.row, contraction.column
    has_few_rows = sizes.is_less(MIN_COLUMNS, extent(row)) and sizes.is_less(
        extent(row), _WIDE // 2
    )
    is_large = (
        min(estimate(extent(column)), estimate(indices.count(contraction.kernel.reduction_axes)))
        > _WIDE
    )
    if (
        has_few_rows
        and is_large
        and all(_is_k_major(contraction, t) for t in contraction.operand_terms(column))
    ):
        tile = register_tile(target, contraction.reduction.dtype, extent(row))
        return attrs.evolve(contraction, row=column, column=row, tile=tile)
    return contraction


def _is_k_major(contraction: Contraction, term: Term) -> bool:
    load = as_load(term)
    return load is not None and stride_of(load, contraction.kernel.reduction_axes[-1]) == 1


def as_load(term: Term) -> Load | None:
    """`term` as an in-bounds load, looking through one cast."""
    inner = term.operands[0] if isinstance(term, Apply) and term.name == "cast" else term
    return inner if isinstance(inner, Load) and not inner.maybe_out_of_bounds else None


def _panel_stride(contraction: Contraction, term: Term) -> Size | None:
    """The stride between the rows of a panel, if each of those is one contiguous load."""
    if (load := as_load(term)) is None or any(
        contraction.column in lookup.term.variables for lookup in load.lookups
    ):
        return None
    width = contraction.tile.columns
    lane = Symbol("#lane", sizes.minimum(width, extent(contraction.column)))
    panel = 0 if lane.extent == extent(contraction.column) else Symbol("#panel").expr
    moved = TermRewriter({contraction.column: panel * width + lane.expr})(load)
    return (
        stride_of(moved, contraction.kernel.reduction_axes[-1])
        if stride_of(moved, lane) == 1
        else None
    )


def _is_packed(contraction: Contraction, term: Term) -> bool:
    return _panel_stride(contraction, term) == contraction.tile.columns


def has_panels(contraction: Contraction) -> bool:
    """Whether the whole right operand is already laid out in packed panels."""
    return all(
        _is_packed(contraction, part) for part in contraction.operand_terms(contraction.column)
    )


def _has_few_strips(contraction: Contraction) -> bool:
    rows = extent(contraction.row)
    return isinstance(rows, int) and rows <= _FEW_STRIPS * contraction.tile.rows


def is_streamed(contraction: Contraction) -> bool:
    """Whether a few rows meet a wide, unpacked right operand, so that reading it dominates."""
    wide = estimate(extent(contraction.column)) > _WIDE
    return wide and _has_few_strips(contraction) and not has_panels(contraction)


def _is_cache_unfriendly(contraction: Contraction, term: Term) -> bool:
    """Whether `term` is unpacked, and too large to stay in the cache."""
    matrix = (
        indices.count([*contraction.kernel.reduction_axes, contraction.column])
        * term.dtype.itemsize
    )
    return estimate(matrix) > _CACHED_BYTES and not _is_packed(contraction, term)


def _needs_panel_packing(contraction: Contraction, term: Term, in_chunks: bool) -> bool:
    if _panel_stride(contraction, term) is None:
        return True
    return not (_has_few_strips(contraction) or in_chunks) and _is_cache_unfriendly(
        contraction, term
    )


def _needs_row_packing(contraction: Contraction, term: Term, in_chunks: bool) -> bool:
    if not isinstance(term, Load) or term.maybe_out_of_bounds:
        return True
    stride = stride_of(term, contraction.kernel.reduction_axes[-1])
    if stride is None:
        return True
    matrix = estimate(term.buffer.size) * term.dtype.itemsize
    return abs(estimate(stride)) > 16 and matrix > _CACHED_BYTES and not in_chunks


def _used(term: Term, variables: Sequence[Symbol]) -> list[Symbol]:
    return [variable for variable in variables if variable in term.variables]


def pack(
    contraction: Contraction, *, in_place: MemRef | None = None, in_chunks: bool = False
) -> tuple[list[Kernel], Contraction]:
    """Maps that pack what the inner loop cannot load well, and the contraction that reads them.

    A left operand that is read from `in_place` is not packed. If the sum will be split `in_chunks`,
    each chunk fits the cache in any layout.
    """
    kernel, row, column = contraction.kernel, contraction.row, contraction.column
    maps, packed = [], dict[Term, Term]()
    for term in contraction.operand_terms(row):
        sources = [each.buffer for each in terms.walk([term]) if isinstance(each, Load)]
        if _needs_row_packing(contraction, term, in_chunks) and in_place not in sources:
            nest = _used(term, (*contraction.batch, row, *kernel.reduction_axes))
            store, packed[term] = scratch("rows", term, nest)
            maps.append(Kernel(tuple(nest), (), (store,)))
    width = contraction.tile.columns
    panel, lane = Symbol("#panel", sizes.ceildiv(extent(column), width)), Symbol("#lane", width)
    ragged = sizes.exact_quotient(extent(column), width) is None
    for term in contraction.operand_terms(column):
        if _needs_panel_packing(contraction, term, in_chunks):
            batch, depth = _used(term, contraction.batch), _used(term, kernel.reduction_axes)
            layout = (*batch, panel, *depth, lane)
            buffer = MemRef("panels", term.dtype, indices.count(layout))
            target = terms.load(buffer, indices.position(layout))
            position = indices.position([panel, lane])
            value = TermRewriter({column: position}, maybe_out_of_bounds=ragged)(term)
            in_bounds = terms.inside([extent(column) - 1 - position] if ragged else [])
            value = terms.apply("select", in_bounds, value, terms.constant(0, value.dtype))
            nest = [v for v in (*batch, *depth, panel, lane) if v.extent != 1]
            maps.append(Kernel(tuple(nest), (), (Store(target, value),)))
            packed[term] = TermRewriter({panel: column.expr // width, lane: column.expr % width})(
                target
            )
    return maps, attrs.evolve(contraction, kernel=kernel.rewritten(replaced=packed))


def is_padded(contraction: Contraction, term: Term) -> bool:
    """Whether whole panels of `term` can be loaded, even beyond the last column."""
    load, width = as_load(term), contraction.tile.columns
    if load is None or not _is_packed(contraction, term):
        return False
    whole = Symbol("#whole", sizes.ceildiv(extent(contraction.column), width) * width)
    return sizes.is_less(
        sizes.substitute(load.address, {contraction.column: whole.expr}), load.buffer.size
    )
