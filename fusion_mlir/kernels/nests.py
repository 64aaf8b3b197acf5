"""Splits and merges a kernel's loops so that its addresses become affine where they can."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Call, Expr, Size, Symbol
from fusion_mlir.kernels import indices
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel


def _replaced(
    variables: Sequence[Symbol], old: Sequence[Symbol], new: Sequence[Symbol]
) -> list[Symbol]:
    """`variables` with `new` in the place of the last of `old`, and without the rest of `old`."""
    swapped: list[Symbol] = []
    for variable in variables:
        if variable not in old:
            swapped.append(variable)
        elif variable == old[-1]:
            swapped.extend(new)
    return swapped


def _renest(kernel: Kernel, old: Sequence[Symbol], new: Sequence[Symbol]) -> Kernel:
    return kernel.rewritten(
        indices.in_terms_of(old, new),
        parallel_axes=_replaced(kernel.parallel_axes, old, new),
        reduction_axes=_replaced(kernel.reduction_axes, old, new),
    )


def _merged_axis(variables: Sequence[Symbol]) -> Symbol:
    return Symbol("".join(variable.name for variable in variables), indices.count(variables))


def merge(kernel: Kernel, variables: Sequence[Symbol]) -> tuple[Kernel, Symbol]:
    """Collapses `variables` into one loop, which takes the place of the last of them."""
    if len(variables) == 1:
        return kernel, variables[0]
    merged_axis = _merged_axis(variables)
    return _renest(kernel, variables, [merged_axis]), merged_axis


def _divisions(expressions: Sequence[Size]) -> Iterator[Call]:
    for expression in expressions:
        for atom in expression.atoms if isinstance(expression, Expr) else ():
            if isinstance(atom, Call):
                yield from _divisions([atom.left, atom.right])
                if atom.function == "floordiv":
                    yield atom


def _expressions(kernel: Kernel) -> list[Size]:
    return list(dict.fromkeys(index for term in kernel.terms for index in term.indices))


def _next_split(
    expressions: Sequence[Size], candidates: Collection[Symbol]
) -> tuple[list[Symbol], list[Symbol]] | None:
    """An axis that some index divides by a factor of its extent, and the two that replace it."""
    for division in _divisions(expressions):
        variable = sizes.as_symbol(division.left)
        if variable is None or variable not in candidates:
            continue
        count = sizes.exact_quotient(extent(variable), division.right)
        if count is not None and count != 1:
            name = variable.name
            return [variable], [Symbol(f"{name}o", count), Symbol(f"{name}i", division.right)]
    return None


def refine(kernel: Kernel, *, reduced_only: bool = False) -> Kernel:
    """Splits each axis that an address divides by a factor of its extent."""
    candidates = (
        kernel.reduction_axes if reduced_only else kernel.parallel_axes + kernel.reduction_axes
    )
    split = _next_split(_expressions(kernel), candidates)
    return refine(_renest(kernel, *split), reduced_only=reduced_only) if split else kernel


def are_separable(parts: Sequence[Size], variables: Sequence[Symbol]) -> bool:
    """Whether no two `parts` share one of `variables`, once those are split as by `refine`."""
    if split := _next_split(parts, variables):
        values = indices.in_terms_of(*split)
        parts = [sizes.substitute(part, values) for part in parts]
        return are_separable(parts, _replaced(variables, *split))
    return all(sum(v in sizes.symbols_of(part) for part in parts) <= 1 for v in variables)


def coalesce(kernel: Kernel, *, reduced_only: bool = False) -> Kernel:
    """Merges adjacent axes wherever that adds no division to any address."""
    expressions = _expressions(kernel)
    for axes in (
        (kernel.reduction_axes,) if reduced_only else (kernel.parallel_axes, kernel.reduction_axes)
    ):
        for pair in reversed(list(itertools.pairwise(axes))):
            merged_axis = _merged_axis(pair)
            values = indices.in_terms_of(pair, [merged_axis])
            merged = [sizes.substitute(expression, values) for expression in expressions]
            if not any(merged_axis in division.symbols for division in _divisions(merged)):
                return coalesce(merge(kernel, pair)[0], reduced_only=reduced_only)
    return kernel


def canonicalize_loops(kernel: Kernel, *, reduced_only: bool = False) -> Kernel:
    return coalesce(refine(kernel, reduced_only=reduced_only), reduced_only=reduced_only)
