"""Turns one kernel into several, where it lacks parallelism or its sums would be too long."""

from __future__ import annotations

import attrs

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel, Store, scratch
from fusion_mlir.kernels.terms import Reduce, Scan, Term, TermRewriter
from fusion_mlir.kernels.unfolding import neutral


def separate_phases(kernel: Kernel) -> list[Kernel]:
    """Kernels of which none reads a reduction's result within a row, nor reduces twice."""
    first = [reduction for reduction in kernel.reductions if kernel.phases[reduction] == 1]
    wide = [store for store in kernel.stores if kernel.varies_along_reduction(store)]
    narrow = [store for store in kernel.stores if store not in wide]
    if not first:
        maps = [
            Kernel(_in_stored_order(kernel, wide[0]), (), tuple(wide)) if wide else None,
            Kernel(kernel.parallel_axes, (), tuple(narrow)) if narrow else None,
        ]
        return [each for each in maps if each is not None]
    now = [s for s in kernel.stores if kernel.phases[s.value] <= (0 if s in wide else 1)]
    later = [store for store in kernel.stores if store not in now]
    if not later:
        return [kernel]
    needed = set(terms.walk(store.value for store in later))
    saved = {r: scratch("phase", r, kernel.parallel_axes) for r in first if r in needed}
    head = attrs.evolve(kernel, stores=(*now, *(store for store, _ in saved.values())))
    rest = attrs.evolve(kernel, stores=tuple(later))
    return [head, *separate_phases(rest.rewritten(replaced={r: s[1] for r, s in saved.items()}))]


def _in_stored_order(kernel: Kernel, store: Store) -> tuple[Symbol, ...]:
    shape = (store.target.buffer.size,)
    return (
        indices.layout(store.target.indices, shape) or kernel.parallel_axes + kernel.reduction_axes
    )


def _chunks(variable: Symbol, length: Size) -> Symbol:
    return Symbol(f"{variable.name}c", sizes.ceildiv(extent(variable), length))


def _within(variable: Symbol, chunk: Symbol, length: Size) -> Symbol:
    """The place within a chunk. Its extent depends on the chunk, if the last one is shorter."""
    if sizes.exact_quotient(extent(variable), length) is None:
        length = sizes.minimum(length, extent(variable) - chunk.expr * length)
    return Symbol(f"{variable.name}w", length)


def max_extent(length: Size, kernel: Kernel) -> Size:
    """The length of the first row: only the last chunk of a split row is shorter."""
    return sizes.substitute(length, dict.fromkeys(kernel.parallel_axes, 0))


def split_reduction(kernel: Kernel, length: Size, *, padded: bool = False) -> tuple[Kernel, Kernel]:
    """Partial results for chunks of the outermost reduced variable, and a kernel that ends them.

    The kernel has one phase. With `padded` every chunk has the full length, and what lies beyond
    the end counts as the identity; the kernel then may store nothing within a row.
    """
    variable, *inner = kernel.reduction_axes
    chunk = _chunks(variable, length)
    within = Symbol(f"{variable.name}w", length) if padded else _within(variable, chunk, length)
    place = chunk.expr * length + within.expr
    rewrite = TermRewriter({variable: place}, maybe_out_of_bounds=padded)
    real = terms.inside([extent(variable) - 1 - place] if padded else [])
    parallel_axes = (chunk, *kernel.parallel_axes)
    stores = [s.rewritten(rewrite) for s in kernel.stores if kernel.varies_along_reduction(s)]
    endings: dict[Term, Term] = {}
    for reduction in kernel.reductions:
        value, *where = map(rewrite, reduction.operands)
        filler = terms.constant(dtypes.identity(reduction.kind, value.dtype), value.dtype)
        value = terms.apply("select", real, value, filler)
        partials = [Reduce(value.dtype, (value,), kind=reduction.kind.removeprefix("arg"))]
        partials += [attrs.evolve(reduction, operands=(value, *where))] if where else []
        saved = [scratch("partial", partial, parallel_axes) for partial in partials]
        stores += [store for store, _ in saved]
        endings[reduction] = attrs.evolve(reduction, operands=tuple(load for _, load in saved))
    narrow = tuple(store for store in kernel.stores if not kernel.varies_along_reduction(store))
    final = Kernel(kernel.parallel_axes, (chunk,), narrow).rewritten(replaced=endings)
    return Kernel(parallel_axes, (within, *inner), tuple(stores)), final


def split_scan(kernel: Kernel, length: int) -> tuple[Kernel, Kernel, Kernel]:
    """The total of each chunk; the scan of those; and each chunk's scan, from the total before."""
    [variable] = kernel.reduction_axes
    [scan] = [term for term in kernel.terms if isinstance(term, Scan)]
    chunk = _chunks(variable, length)
    within = _within(variable, chunk, length)
    rewrite = TermRewriter({variable: chunk.expr * length + within.expr})
    value, start = rewrite(scan.operands[0]), neutral(scan.kind, scan.dtype)
    parallel_axes = (*kernel.parallel_axes, chunk)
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
