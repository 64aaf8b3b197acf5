"""Splits one kernel into several, to gain parallelism or to keep sums short and accurate."""

from __future__ import annotations

import math
from collections.abc import Iterable

import attrs

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel, Store, scratch
from fusion_mlir.kernels.terms import Reduce, Term, TermRewriter
from fusion_mlir.kernels.unfolding import neutral

# A term that costs more than this is stored between the passes over a row, not recomputed.
_MIN_SPILL_COST = 12


def costliest_shared(
    kernel: Kernel, earlier: Iterable[Term], later: Iterable[Term], dtype: DType
) -> tuple[Term | None, int]:
    """The term of `dtype` under both sets of roots that is best stored in between, and its cost."""
    reductions = set(kernel.reductions)
    known, best, saving = set(terms.walk(earlier, reductions)), None, _MIN_SPILL_COST
    users = (term for term in terms.walk(later, reductions) if term not in known)
    for term in dict.fromkeys(child for user in users for child in user.children):
        if term in known and term.dtype == dtype:
            below = terms.walk([term], reductions)
            cost = terms.cost(t for t in below if not t.variables.isdisjoint(kernel.reduction_axes))
            if cost > saving:
                best, saving = term, cost
    return best, saving


def separate_phases(kernel: Kernel, *, spills: bool = False) -> list[Kernel]:
    """Splits a kernel so that none of the parts needs more than one pass over a row.

    With `spills`, the last pass may find a costly term of the one before it in its result's place.
    """
    first = [reduction for reduction in kernel.reductions if kernel.phases[reduction] == 1]
    per_element, per_row = kernel.point_stores, kernel.row_stores
    if not first:
        maps = [Kernel(kernel.parallel_axes, (), tuple(per_row))] if per_row else []
        if per_element:
            maps.insert(0, Kernel(_in_stored_order(kernel, per_element[0]), (), tuple(per_element)))
        return maps
    now = [s for s in kernel.stores if kernel.phases[s.value] <= (0 if s in per_element else 1)]
    later = [store for store in kernel.stores if store not in now]
    if not later:
        return [kernel]
    needed = set(terms.walk(store.value for store in later))
    saved: dict[Term, tuple[Store, Term]] = {
        r: scratch("phase", r, kernel.parallel_axes) for r in first if r in needed
    }
    if spills and first == kernel.reductions and later == per_element[-1:]:
        target, operands = later[0].target, (x for r in first for x in r.operands)
        shared, _ = costliest_shared(kernel, operands, [later[0].value], target.dtype)
        if shared is not None:
            saved[shared] = Store(target, shared), attrs.evolve(target)
    head = attrs.evolve(kernel, stores=(*now, *(store for store, _ in saved.values())))
    rest = attrs.evolve(kernel, stores=tuple(later))
    rest = rest.rewritten(replaced={term: load for term, (_, load) in saved.items()})
    return [head, *separate_phases(rest, spills=spills)]


def _in_stored_order(kernel: Kernel, store: Store) -> tuple[Symbol, ...]:
    shape = (store.target.buffer.size,)
    return (
        indices.layout(store.target.indices, shape) or kernel.parallel_axes + kernel.reduction_axes
    )


def _chunk_axis(variable: Symbol, length: Size) -> Symbol:
    return Symbol(f"{variable.name}c", sizes.ceildiv(extent(variable), length))


def _axis_within_chunk(variable: Symbol, chunk: Symbol, length: Size) -> Symbol:
    """The axis within a chunk. Its extent depends on the chunk if the last one is shorter."""
    if sizes.exact_quotient(extent(variable), length) is None:
        # With their common factor outside the minimum, vectors can be proved to divide it.
        sides = length, extent(variable) - chunk.expr * length
        unit = math.gcd(*(scale for side in sides for _, scale in sizes.terms_of(side)))
        length = unit * sizes.minimum(*(side // unit for side in sides))
    return Symbol(f"{variable.name}w", length)


def max_extent(length: Size, kernel: Kernel) -> Size:
    """The greatest value of `length`, which is in the first chunk: only the last is shorter."""
    return sizes.substitute(length, dict.fromkeys(kernel.parallel_axes, 0))


def split_reduction(kernel: Kernel, length: Size, *, padded: bool = False) -> tuple[Kernel, Kernel]:
    """Splits the outermost reduction axis into chunks. Returns the partial and final kernels.

    The kernel must have one phase. With `padded`, every chunk has the full length and elements past
    the end count as the identity; the kernel must then store only once per row.
    """
    variable, *inner = kernel.reduction_axes
    chunk = _chunk_axis(variable, length)
    within = (
        Symbol(f"{variable.name}w", length)
        if padded
        else _axis_within_chunk(variable, chunk, length)
    )
    position = chunk.expr * length + within.expr
    rewrite = TermRewriter({variable: position}, maybe_out_of_bounds=padded)
    in_bounds = terms.inside([extent(variable) - 1 - position] if padded else [])
    parallel_axes = (chunk, *kernel.parallel_axes)
    stores = [store.rewritten(rewrite) for store in kernel.point_stores]
    finals: dict[Term, Term] = {}
    for reduction in kernel.reductions:
        value, *where = map(rewrite, reduction.operands)
        identity = terms.constant(dtypes.identity(reduction.kind, value.dtype), value.dtype)
        value = terms.apply("select", in_bounds, value, identity)
        partials = [Reduce(value.dtype, (value,), kind=reduction.kind.removeprefix("arg"))]
        partials += [attrs.evolve(reduction, operands=(value, *where))] if where else []
        saved = [scratch("partial", partial, parallel_axes) for partial in partials]
        stores += [store for store, _ in saved]
        finals[reduction] = attrs.evolve(reduction, operands=tuple(load for _, load in saved))
    per_row = tuple(kernel.row_stores)
    final = Kernel(kernel.parallel_axes, (chunk,), per_row).rewritten(replaced=finals)
    return Kernel(parallel_axes, (within, *inner), tuple(stores)), final


def split_scan(
    kernel: Kernel, length: int, *, chunks_outermost: bool = False
) -> tuple[Kernel, Kernel, Kernel]:
    """Reduce-then-scan: each chunk's total, the scan of those, and each chunk's own scan."""
    [variable], [scan] = kernel.reduction_axes, kernel.scans
    chunk = _chunk_axis(variable, length)
    within = _axis_within_chunk(variable, chunk, length)
    rewrite = TermRewriter({variable: chunk.expr * length + within.expr})
    value, start = rewrite(scan.operands[0]), neutral(scan.kind, scan.dtype)
    parallel_axes = (
        (chunk, *kernel.parallel_axes) if chunks_outermost else (*kernel.parallel_axes, chunk)
    )
    store_total, total = scratch(
        "totals", Reduce(scan.dtype, (value,), kind=scan.kind), parallel_axes
    )
    store_running, running = scratch(
        "running", attrs.evolve(scan, operands=(total, start)), parallel_axes
    )
    before = TermRewriter({chunk: chunk.expr - 1}, maybe_out_of_bounds=True)(running)
    carried = terms.apply("select", terms.inside([chunk.expr - 1]), before, start)
    last = kernel.rewritten(
        {variable: chunk.expr * length + within.expr},
        {scan: attrs.evolve(scan, operands=(value, carried))},
        parallel_axes=parallel_axes,
        reduction_axes=[within],
    )
    return (
        Kernel(parallel_axes, (within,), (store_total,)),
        Kernel(kernel.parallel_axes, (chunk,), (store_running,)),
        last,
    )
