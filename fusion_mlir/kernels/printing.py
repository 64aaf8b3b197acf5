"""Kernels as text: their loops, and the terms of their bodies in SSA form."""

from __future__ import annotations

from collections.abc import Iterator

from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import Term


def kernel_lines(kernel: Kernel) -> Iterator[str]:
    """Parallel axes are named `i0`, `i1`, ..., and reduction axes `r0`, `r1`, ...

    A name that a size or a loop's index already has gains an underscore.
    """
    used = (index for term in kernel.terms for index in term.indices)
    taken = {symbol.name for symbol in sizes.symbols_of(kernel.points, *used)}

    def fresh(name: str) -> Size:
        return fresh(f"{name}_") if name in taken else sizes.symbol(name)

    names: dict[Symbol, Size] = {}
    for stem, kind, axes in (
        ("i", "parallel", kernel.parallel_axes),
        ("r", "reduction", kernel.reduction_axes),
    ):
        for position, axis in enumerate(axes):
            names[axis] = fresh(f"{stem}{position}")
            yield f"{kind} {names[axis]} < {extent(axis)}"
    # A store's target is an address, not a value that is loaded.
    roots = (root for store in kernel.stores for root in (*store.target.children, *store.roots[1:]))
    number = {term: n for n, term in enumerate(terms.walk(roots))}

    def index(term: Term, size: Size) -> str:
        loaded: dict[Symbol, Size] = {
            each: sizes.symbol(f"t{number[each.term]}") for each in term.lookups
        }
        return str(sizes.substitute(size, {**names, **loaded}))

    def expression(term: Term) -> str:
        arguments = [f"t{number[operand]}" for operand in term.operands]
        arguments += [index(term, size) for size in term.indices]
        match term:
            case terms.Constant():
                return repr(term.literal.number)
            case terms.Load():
                return term.buffer.name + (
                    "" if term.buffer.space == "scalar" else f"[{arguments[0]}]"
                )
            case terms.Apply():
                name = term.name
            case terms.Reduce() | terms.Scan():
                name = f"{type(term).__name__.lower()}.{term.kind}"
            case terms.Sorted():
                name = (
                    "argsort" if term.gives_indices else "sort"
                ) + ".descending" * term.descending
            case _:
                name = type(term).__name__.lower()
        return f"{name}({', '.join(arguments)})"

    yield from (f"  t{n}: {term.dtype} = {expression(term)}" for term, n in number.items())
    for store in kernel.stores:
        target = f"{store.target.buffer.name}[{index(store.target, store.target.address)}]"
        operator = "=" if store.kind in (None, "assign") else f"{store.kind}="
        condition = f" if t{number[store.condition]}" if store.condition else ""
        yield f"  {target} {operator} t{number[store.value]}{condition}"
