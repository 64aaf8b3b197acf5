"""Recognises contractions, and packs their operands.

A contraction is a sum whose left operand varies with the result's row and whose right operand
varies with its column: matmul, convolution, pairwise distances. Its *depth* is the reduction axes.
A *strip* is the rows of one register tile (a GEMM's MR), and a *panel* is its columns (NR).
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import HALVES, DType
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import dot_products, indices, nests, terms
from fusion_mlir.kernels.indices import estimate, extent
from fusion_mlir.kernels.kernel import Kernel, Store, scratch, stride_of
from fusion_mlir.kernels.terms import Apply, Load, MemRef, Reduce, Term, TermRewriter
from fusion_mlir.targets import Target

MIN_COLUMNS = 4
_FEW_ROWS = 9
_FEW_STRIPS = 6
_WIDE = 256
# With 32 registers: the vectors across a tile, and the relative time of a multiply-add.
_TILE_COSTS = {4: 1.0, 3: 1.04, 5: 1.04, 2: 1.12}
# The depth of a block whose panels are staged on the stack.
STAGED_DEPTH = 256
# A right operand of up to this many bytes stays in the cache in any layout.
_L1_BYTES = 32 << 10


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
    if vectors == 4 and isinstance(columns, int):
        # Another width may fit the columns better. The fewer vectors, the more loads for each.
        vectors = min(_TILE_COSTS, key=lambda n: -(-columns // (n * lanes)) * n * _TILE_COSTS[n])
    # Beside the accumulators, registers hold one row of a panel and what it is multiplied by.
    spare = vectors + (2 if target.has_fma else 4)
    return RegisterTile(min(8, (target.vector_registers - spare) // vectors), vectors * lanes)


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

    @property
    def factors(self) -> tuple[Term, ...]:
        """The left and the right operand if the summand is their product, and otherwise none."""
        match self.reduction.operands[0]:
            case Apply(name="mul", operands=pair):
                for left, right in (pair, pair[::-1]):
                    if self.column not in left.variables and self.column in right.variables:
                        return () if self.row in right.variables else (left, right)
        return ()

    def with_merged_depth(self) -> tuple[Contraction, Symbol]:
        """The same with a single reduction axis, and that axis."""
        kernel, depth = nests.merge(self.kernel, self.kernel.reduction_axes)
        return attrs.evolve(self, kernel=kernel), depth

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
    if reduction.kind != "sum" or kernel.point_stores:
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
    kernel = nests.canonicalize_loops(kernel, reduced_only=True)
    found = Contraction(dot_products.regrouped(kernel, column, target), batch, row, column, tile)
    if has_panels(found):
        return found
    # With a few rows, packing costs more than it saves: a reduction reads the columns directly.
    few = target.kind == "cpu" and sizes.is_less(extent(row), _FEW_ROWS)
    k_major = all(_is_k_major(found, part) for part in found.operand_terms(column))
    if rows or target.kind == "cuda":
        return None if few and k_major else found
    is_direct = all(panel_loads(found, part) for part in found.operand_terms(column))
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
        and all(
            as_load(t) and _is_k_major(contraction, t) for t in contraction.operand_terms(column)
        )
    ):
        tile = register_tile(target, contraction.reduction.dtype, extent(row))
        return attrs.evolve(contraction, row=column, column=row, tile=tile)
    return contraction


def _is_k_major(contraction: Contraction, term: Term) -> bool:
    """Whether the largest load of a right operand runs along the depth."""
    loads = _loads(contraction, term)
    if loads is None:
        return False
    axes = [axis for axis in contraction.kernel.reduction_axes if axis in loads[0].variables]
    return bool(axes) and stride_of(loads[0], axes[-1]) == 1


def as_load(term: Term) -> Load | None:
    """`term` as an in-bounds load, looking through one cast."""
    inner = term.operands[0] if isinstance(term, Apply) and term.name == "cast" else term
    return inner if isinstance(inner, Load) and not inner.maybe_out_of_bounds else None


def _loads(contraction: Contraction, term: Term) -> list[Load] | None:
    """What a right operand loads for each column, largest first, if it only widens that."""
    if (load := as_load(term)) is not None:
        return [load]
    loads = [load for load in terms.loads([term]) if contraction.column in load.variables]
    loads.sort(key=lambda load: -estimate(load.buffer.size))
    # A word may hold the fields of several steps.
    if loads and (
        loads[0].dtype.itemsize < term.dtype.itemsize or loads[0].dtype.kind != term.dtype.kind
    ):
        return loads
    return None


def _by_lanes(contraction: Contraction, load: Load) -> tuple[Term, Symbol, Symbol]:
    """The load in terms of a panel and a lane in it, and those two."""
    width = contraction.tile.columns
    panel = Symbol("#panel")
    lane = Symbol("#lane", sizes.minimum(width, extent(contraction.column)))
    first = 0 if lane.extent == extent(contraction.column) else panel.expr * width
    return TermRewriter({contraction.column: first + lane.expr})(load), panel, lane


def panel_loads(contraction: Contraction, term: Term) -> list[Load] | None:
    """The loads of a right operand, if the largest reads a row of a panel contiguously."""
    loads = _loads(contraction, term)
    for number, load in enumerate(loads or ()):
        moved, _, lane = _by_lanes(contraction, load)
        is_gathered = any(contraction.column in lookup.term.variables for lookup in load.lookups)
        if is_gathered or (number == 0 and stride_of(moved, lane) != 1):
            return None
    return loads


def _is_packed(contraction: Contraction, term: Term) -> bool:
    """Whether the largest load has a panel's rows together, apart from the other panels'."""
    if (loads := panel_loads(contraction, term)) is None:
        return False
    moved, panel, _ = _by_lanes(contraction, loads[0])
    width = contraction.tile.columns
    if stride_of(moved, panel) not in (None, 0, width):
        return True
    return any(stride_of(moved, axis) == width for axis in contraction.kernel.reduction_axes)


def is_widened(contraction: Contraction, term: Term) -> bool:
    """Whether the loader computes a right operand from narrow loads, by more than one step."""
    is_plain = (load := as_load(term)) is not None and (load is term or load.dtype in HALVES)
    return not is_plain and panel_loads(contraction, term) is not None


def _can_transpose(contraction: Contraction, term: Term) -> bool:
    """Whether a right operand's panels can be transposed as they are needed."""
    is_simple = len(contraction.kernel.reduction_axes) == 1 and as_load(term) is not None
    return is_simple and _is_k_major(contraction, term) and term.dtype.itemsize >= 4


def staged_terms(contraction: Contraction) -> list[Term]:
    """The right operands that are copied to the stack, a block of a panel at a time."""
    inner = indices.count(contraction.kernel.reduction_axes[1:])
    fits = sizes.is_less(inner, STAGED_DEPTH + 1)
    return [
        term
        for term in contraction.operand_terms(contraction.column)
        if panel_loads(contraction, term) is None or (fits and is_widened(contraction, term))
    ]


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
    right = contraction.operand_terms(contraction.column)
    is_direct = all(panel_loads(contraction, term) for term in right)
    return wide and is_direct and _has_few_strips(contraction) and not has_panels(contraction)


def _is_cache_unfriendly(contraction: Contraction, term: Term) -> bool:
    """Whether `term` is unpacked, and too large to stay in the cache."""
    matrix = (
        indices.count([*contraction.kernel.reduction_axes, contraction.column])
        * term.dtype.itemsize
    )
    return estimate(matrix) > _L1_BYTES and not _is_packed(contraction, term)


def _needs_panel_packing(
    contraction: Contraction, term: Term, in_chunks: bool, has_few_rows: bool
) -> bool:
    if panel_loads(contraction, term) is None:
        return not (has_few_rows and _can_transpose(contraction, term))
    if has_few_rows or is_widened(contraction, term):
        return False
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
    return abs(estimate(stride)) > 16 and matrix > _L1_BYTES and not in_chunks


def _used(term: Term, variables: Sequence[Symbol]) -> list[Symbol]:
    return [variable for variable in variables if variable in term.variables]


def pack(
    contraction: Contraction,
    *,
    in_place: MemRef | None = None,
    in_chunks: bool = False,
    has_few_rows: bool = False,
) -> tuple[list[Kernel], Contraction]:
    """Maps that pack what the inner loop cannot load well, and the contraction that reads them.

    A left operand that is read from `in_place` is not packed. If the sum will be split `in_chunks`,
    each chunk fits the cache in any layout. If it `has_few_rows`, a packed right operand would be
    read too few times to pay.
    """
    kernel, row, column = contraction.kernel, contraction.row, contraction.column
    maps, packed = [], dict[Term, Term]()
    for term in contraction.operand_terms(row):
        sources = [load.buffer for load in terms.loads([term])]
        if _needs_row_packing(contraction, term, in_chunks) and in_place not in sources:
            nest = _used(term, (*contraction.batch, row, *kernel.reduction_axes))
            store, packed[term] = scratch("rows", term, nest)
            maps.append(Kernel(tuple(nest), (), (store,)))
    width = contraction.tile.columns
    panel, lane = Symbol("#panel", sizes.ceildiv(extent(column), width)), Symbol("#lane", width)
    ragged = sizes.exact_quotient(extent(column), width) is None
    for term in contraction.operand_terms(column):
        if _needs_panel_packing(contraction, term, in_chunks, has_few_rows):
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
    loads, width = panel_loads(contraction, term), contraction.tile.columns
    if loads is None:
        return True  # Transposing repeats the last column.
    whole = Symbol("#whole", sizes.ceildiv(extent(contraction.column), width) * width)
    return _is_packed(contraction, term) and all(
        sizes.is_less(
            sizes.substitute(load.address, {contraction.column: whole.expr}), load.buffer.size
        )
        for load in loads
    )
