"""Unrolls the short axis along which a map stacks several values.

The parts of a complex number and the results of a butterfly are stacked so. They share most of
their work, which a loop over that axis would repeat for each, only to select one.
"""

from __future__ import annotations

import attrs

from fusion_mlir.ir.sizes import Symbol
from fusion_mlir.kernels import nests, terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel, Store
from fusion_mlir.kernels.terms import Apply, Constant, Inside, Load, Term, TermRewriter

MAX_STORES = 64
# The most instructions that the copies of what follows the stack may add.
MAX_COPIED_COST = 600


def map_loops(kernel: Kernel) -> Kernel:
    """`canonicalize_loops`, with the stacks of a map unrolled."""
    return nests.canonicalize_loops(unroll_stacks(kernel))


def unroll_stacks(kernel: Kernel) -> Kernel:
    """The kernel itself, unless it is a map with a stack that is worth unrolling."""
    is_map = not kernel.reduction_axes and all(store.kind is None for store in kernel.stores)
    if not is_map or not any(isinstance(term, Inside) for term in kernel.terms):
        return kernel
    refined = nests.refine(kernel)
    while (axis := _stacked_axis(refined)) is not None:
        shared = {term: term for term in refined.terms if axis not in term.variables}
        copies = [TermRewriter({axis: position}, shared) for position in range(_length(axis))]
        stores = tuple(_copied(store, copy) for store in refined.stores for copy in copies)
        kernel = refined = Kernel(tuple(v for v in refined.parallel_axes if v != axis), (), stores)
    return kernel


def _copied(store: Store, copy: TermRewriter) -> Store:
    """It first follows the choices that the position decides, to spare copying the others."""
    value = store.value
    while _is_choice(value) and isinstance(test := copy(value.operands[0]), Constant):
        value = value.operands[1 if test.literal.number else 2]
    return attrs.evolve(store, value=value).rewritten(copy)


def _is_choice(term: Term) -> bool:
    return (
        isinstance(term, Apply) and term.name == "select" and isinstance(term.operands[0], Inside)
    )


def _length(axis: Symbol) -> int:
    length = extent(axis)
    return length if isinstance(length, int) else MAX_STORES + 1


def _cost(term: Term) -> int:
    if not isinstance(term, Apply):
        return int(isinstance(term, Load))
    return 0 if _is_choice(term) else terms.arithmetic_cost(term.name)


def _stacked_axis(kernel: Kernel) -> Symbol | None:
    short = [v for v in kernel.parallel_axes if 0 < _length(v) * len(kernel.stores) <= MAX_STORES]
    tests = (t for t in kernel.terms if isinstance(t, Inside) and t.variables.issubset(short))
    tested = {axis for test in tests for axis in test.variables}
    computed = terms.walk(kernel.values) if tested else []
    for axis in (axis for axis in reversed(short) if axis in tested):
        own = sum(_cost(term) for term in computed if axis in term.variables)
        shared = sum(map(_cost, computed)) - own
        if shared >= max(own, _length(axis)) and own * _length(axis) <= MAX_COPIED_COST:
            return axis
    return None
