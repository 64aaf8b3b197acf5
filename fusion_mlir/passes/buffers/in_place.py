"""Rewrites loop nests to store into one of their operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Symbol
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.kernel import Kernel, Store, scratch
from fusion_mlir.kernels.terms import Load, MemRef, Term


def copy_kernel(source: MemRef, target: MemRef) -> Kernel:
    variables = indices.variables_for((source.size,) * (source.size != 1))
    address = indices.position(variables)
    return Kernel(variables, (), (Store(terms.load(target, address), terms.load(source, address)),))


def updated_operand(kernels: Sequence[Kernel]) -> MemRef | None:
    """The operand that a pair of kernels copies unchanged, and then updates."""
    if len(kernels) != 2:
        return None
    [copy] = kernels[0].stores
    source, target = copy.value, copy.target
    if not isinstance(source, Load) or source.buffer.space == "scalar":
        return None
    same = (source.address, source.buffer.size) == (target.address, target.buffer.size)
    return source.buffer if same else None


def reads_only_where_it_stores(kernel: Kernel, operand: MemRef, result: MemRef) -> bool:
    """Whether no point reads an element of `operand` that another point stores in `result`."""
    [store] = [store for store in kernel.stores if store.target.buffer is result]
    loads = (load for load in kernel.accesses if load.buffer is operand)
    return store.kind is None and all(_is_safe(load, store.target) for load in loads)


def _is_safe(load: Load, target: Load) -> bool:
    if load.address == target.address:
        return True
    if load.maybe_out_of_bounds or load.lookups:
        return False
    other = {v: attrs.evolve(v, name=f"{v.name}'").expr for v in load.variables}
    address = sizes.substitute(load.address, other)
    return sizes.is_less(address, target.address) or sizes.is_less(target.address, address)


def redirected(kernel: Kernel, aliases: Mapping[MemRef, MemRef]) -> Kernel:
    """The kernel, storing into the operand that `aliases` gives for a result."""

    def moved(store: Store) -> Store:
        buffer = aliases.get(store.target.buffer, store.target.buffer)
        return attrs.evolve(store, target=attrs.evolve(store.target, buffer=buffer))

    return attrs.evolve(kernel, stores=tuple(map(moved, kernel.stores)))


def read_before_written(update: Kernel, base: MemRef) -> list[Kernel]:
    """Kernels that save whatever an update computes from `base`, then one that only stores it.

    Where only a row or a column of `base` is read from elsewhere, just that is saved.
    """
    [store] = update.stores
    axes = update.parallel_axes + update.reduction_axes
    roots = (*store.target.children, *store.roots[1:])
    parts = None if store.kind else _narrow_reads(roots, store.target, base, {*axes})
    saves, saved = [], dict[Term, Term]()
    for number, term in enumerate(roots if parts is None else parts):
        if term not in saved and _loads_from(term, base):
            # In the order of their names, which is that of the updates' own axes.
            variables = sorted(term.variables & {*axes}, key=lambda v: int(v.name[1:]))
            save, saved[term] = scratch(f"saved{number}", term, variables)
            saves.append(Kernel(tuple(variables), (), (save,)))
    return [*saves, update.rewritten(replaced=saved)]


def _loads_from(term: Term, base: MemRef) -> list[Load]:
    return [each for each in terms.walk([term]) if isinstance(each, Load) and each.buffer is base]


def _narrow_reads(
    roots: Sequence[Term], target: Load, base: MemRef, axes: set[Symbol]
) -> list[Term] | None:
    """The largest terms that lack an axis, if they hold every read that is not safe in place."""
    narrow = {term for term in terms.walk(roots) if not axes <= term.variables}
    wide = terms.walk(roots, narrow)
    if not all(_is_safe(x, target) for x in wide if isinstance(x, Load) and x.buffer is base):
        return None
    found = dict.fromkeys((*roots, *(child for term in wide for child in term.children)))
    unsafe = (t for t in found if not all(_is_safe(x, target) for x in _loads_from(t, base)))
    return [term for term in unsafe if term in narrow]
