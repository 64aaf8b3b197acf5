"""Turns one kernel into several, where it lacks parallelism or its sums would be too long."""

from __future__ import annotations

import attrs

from fusion_mlir.graph import dtypes, sizes
from fusion_mlir.graph.sizes import Size, Symbol
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel, Store, scratch
from fusion_mlir.kernels.terms import Reduce, Rewriter, Scan, Term
from fusion_mlir.kernels.unfolding import neutral


def separate_phases(kernel: Kernel) -> list[Kernel]:
    """Kernels of which none reads a reduction's result within a row, nor reduces twice."""
    first = [reduction for reduction in kernel.reductions if kernel.phases[reduction] == 1]
    wide = [store for store in kernel.stores if kernel.varies_within_row(store)]
    narrow = [store for store in kernel.stores if store not in wide]
    if not first:
        maps = [
            Kernel(_in_stored_order(kernel, wide[0]), (), tuple(wide)) if wide else None,
            Kernel(kernel.kept, (), tuple(narrow)) if narrow else None,
        ]
        return [each for each in maps if each is not None]
    now = [s for s in kernel.stores if kernel.phases[s.value] <= (0 if s in wide else 1)]
    later = [store for store in kernel.stores if store not in now]
    if not later:
        return [kernel]
    needed = set(terms.walk(store.value for store in later))
    saved = {r: scratch("phase", r, kernel.kept) for r in first if r in needed}
    head = attrs.evolve(kernel, stores=(*now, *(store for store, _ in saved.values())))
    rest = attrs.evolve(kernel, stores=tuple(later))
    return [head, *separate_phases(rest.rewritten(replaced={r: s[1] for r, s in saved.items()}))]


def _in_stored_order(kernel: Kernel, store: Store) -> tuple[Symbol, ...]:
    shape = (store.target.buffer.size,)
    return indices.layout(store.target.indices, shape) or kernel.kept + kernel.reduced


def _chunks(variable: Symbol, length: Size) -> Symbol:
    return Symbol(f"{variable.name}c", sizes.ceildiv(extent(variable), length))


def _within(variable: Symbol, chunk: Symbol, length: Size) -> Symbol:
    """The place within a chunk. Its extent depends on the chunk, if the last one is shorter."""
    if sizes.exact_quotient(extent(variable), length) is None:
        length = sizes.minimum(length, extent(variable) - chunk.expr * length)
    return Symbol(f"{variable.name}w", length)


def longest(length: Size, kernel: Kernel) -> Size:
    """The length of the first row: only the last chunk of a split row is shorter."""
    return sizes.substitute(length, dict.fromkeys(kernel.kept, 0))


def split_reduction(kernel: Kernel, length: Size, *, padded: bool = False) -> tuple[Kernel, Kernel]:
    """Partial results for chunks of the outermost reduced variable, and a kernel that ends them.

    The kernel has one phase. With `padded` every chunk has the full length, and what lies beyond
    the end counts as the identity; the kernel then may store nothing within a row.
    """
    variable, *inner = kernel.reduced
    chunk = _chunks(variable, length)
    within = Symbol(f"{variable.name}w", length) if padded else _within(variable, chunk, length)
    place = chunk.expr * length + within.expr
    rewrite = Rewriter({variable: place}, may_stray=padded)
    real = terms.inside([extent(variable) - 1 - place] if padded else [])
    kept = (chunk, *kernel.kept)
    stores = [s.rewritten(rewrite) for s in kernel.stores if kernel.varies_within_row(s)]
    endings: dict[Term, Term] = {}
    for reduction in kernel.reductions:
        value, *where = map(rewrite, reduction.operands)
        filler = terms.constant(dtypes.identity(reduction.kind, value.dtype), value.dtype)
        value = terms.apply("select", real, value, filler)
        partials = [Reduce(value.dtype, (value,), kind=reduction.kind.removeprefix("arg"))]
        partials += [attrs.evolve(reduction, operands=(value, *where))] if where else []
        saved = [scratch("partial", partial, kept) for partial in partials]
        stores += [store for store, _ in saved]
        endings[reduction] = attrs.evolve(reduction, operands=tuple(load for _, load in saved))
    narrow = tuple(store for store in kernel.stores if not kernel.varies_within_row(store))
    ending = Kernel(kernel.kept, (chunk,), narrow).rewritten(replaced=endings)
    return Kernel(kept, (within, *inner), tuple(stores)), ending


def split_scan(kernel: Kernel, length: int) -> tuple[Kernel, Kernel, Kernel]:
    """The total of each chunk; the scan of those; and each chunk's scan, from the total before."""
    [variable] = kernel.reduced
    [scan] = [term for term in kernel.terms if isinstance(term, Scan)]
    chunk = _chunks(variable, length)
    within = _within(variable, chunk, length)
    rewrite = Rewriter({variable: chunk.expr * length + within.expr})
    value, start = rewrite(scan.operands[0]), neutral(scan.kind, scan.dtype)
    kept = (*kernel.kept, chunk)
    store_total, total = scratch("totals", Reduce(scan.dtype, (value,), kind=scan.kind), kept)
    store_running, running = scratch("running", attrs.evolve(scan, operands=(total, start)), kept)
    before = Rewriter({chunk: chunk.expr - 1}, may_stray=True)(running)
    carried = terms.apply("select", terms.inside([chunk.expr - 1]), before, start)
    last = kernel.rewritten(
        {variable: chunk.expr * length + within.expr},
        {scan: attrs.evolve(scan, operands=(value, carried))},
        kept=kept,
        reduced=[within],
    )
    return (
        Kernel(kept, (within,), (store_total,)),
        Kernel(kernel.kept, (chunk,), (store_running,)),
        last,
    )
