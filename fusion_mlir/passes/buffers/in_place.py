"""Rewrites loop nests to store into one of their operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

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
    """Whether each point reads only the element of `operand` that it then stores in `result`."""
    [store] = [store for store in kernel.stores if store.target.buffer is result]
    loads = (load for load in kernel.accesses if load.buffer is operand)
    return store.kind is None and all(load.address == store.target.address for load in loads)


def redirected(kernel: Kernel, aliases: Mapping[MemRef, MemRef]) -> Kernel:
    """The kernel, storing into the operand that `aliases` gives for a result."""

    def moved(store: Store) -> Store:
        buffer = aliases.get(store.target.buffer, store.target.buffer)
        return attrs.evolve(store, target=attrs.evolve(store.target, buffer=buffer))

    return attrs.evolve(kernel, stores=tuple(map(moved, kernel.stores)))


def read_before_written(update: Kernel, base: MemRef) -> list[Kernel]:
    """Kernels that save whatever an update computes from `base`, then one that only stores it."""
    [store] = update.stores
    axes = update.parallel_axes + update.reduction_axes
    saves, saved = [], dict[Term, Term]()
    for number, term in enumerate((*store.target.children, *store.roots[1:])):
        loads = (each for each in terms.walk([term]) if isinstance(each, Load))
        if term not in saved and any(load.buffer is base for load in loads):
            # In the order of their names, which is that of the updates' own axes.
            variables = sorted(term.variables & {*axes}, key=lambda v: int(v.name[1:]))
            save, saved[term] = scratch(f"saved{number}", term, variables)
            saves.append(Kernel(tuple(variables), (), (save,)))
    return [*saves, update.rewritten(replaced=saved)]
