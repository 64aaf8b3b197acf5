"""A kernel: a loop nest and the stores in it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import attrs

from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.terms import Load, MemRef, Reduce, Scan, Sorted, Term, TermRewriter


@attrs.frozen(eq=False)
class Store:
    """Writes `value` to `target`.

    In a scatter, `kind` says how it combines with the old element, and `condition` masks it.
    """

    target: Load
    value: Term
    kind: str | None = None
    condition: Term | None = None

    @property
    def roots(self) -> tuple[Term, ...]:
        return (self.target, self.value, *([self.condition] if self.condition else []))

    def rewritten(self, rewrite: TermRewriter) -> Store:
        target = rewrite(self.target)
        assert isinstance(target, Load)
        condition = rewrite(self.condition) if self.condition else None
        return Store(target, rewrite(self.value), self.kind, condition)


@attrs.frozen(eq=False)
class Kernel:
    """A loop nest that is parallel in `parallel_axes` and reduces, scans or sorts the rest.

    A *row* is all the points that share one value of the parallel axes.
    """

    parallel_axes: tuple[Symbol, ...]
    reduction_axes: tuple[Symbol, ...]
    stores: tuple[Store, ...]

    @functools.cached_property
    def terms(self) -> list[Term]:
        return terms.walk(self.roots)

    @property
    def roots(self) -> list[Term]:
        return [root for store in self.stores for root in store.roots]

    @property
    def values(self) -> list[Term]:
        """What the stores write."""
        return [store.value for store in self.stores]

    @property
    def accesses(self) -> list[Load]:
        """Every load, and every store's target."""
        return [term for term in self.terms if isinstance(term, Load)]

    @property
    def writes(self) -> list[MemRef]:
        return list(dict.fromkeys(store.target.buffer for store in self.stores))

    @property
    def reads(self) -> list[MemRef]:
        targets = {store.target for store in self.stores if store.kind is None}
        loads = (load for load in self.accesses if load not in targets)
        return list(dict.fromkeys(load.buffer.base for load in loads))

    @property
    def points(self) -> Size:
        """The number of iterations of the whole nest."""
        return indices.count(self.parallel_axes + self.reduction_axes)

    @functools.cached_property
    def phases(self) -> dict[Term, int]:
        """For each term, how many passes over the reduction axes must finish before it is known."""
        phases: dict[Term, int] = {}
        for term in self.terms:
            before = max((phases[child] for child in term.children), default=0)
            phases[term] = before + isinstance(term, Reduce)
        return phases

    @property
    def reductions(self) -> list[Reduce]:
        return [term for term in self.terms if isinstance(term, Reduce)]

    @property
    def scans(self) -> list[Scan]:
        return [term for term in self.terms if isinstance(term, Scan)]

    @property
    def sorts(self) -> list[Sorted]:
        """The sorted values, their indices, or both."""
        return [term for term in self.terms if isinstance(term, Sorted)]

    @property
    def row_stores(self) -> list[Store]:
        """The stores that write once for each row."""
        return [s for s in self.stores if s.target.variables.isdisjoint(self.reduction_axes)]

    @property
    def point_stores(self) -> list[Store]:
        """The stores that write at every point of a row."""
        return [s for s in self.stores if not s.target.variables.isdisjoint(self.reduction_axes)]

    @property
    def passes(self) -> list[tuple[list[Reduce], list[Store]]]:
        """For each pass over a row, the reductions that it computes and its `point_stores`."""
        phases = self.phases
        found = (
            (
                [reduction for reduction in self.reductions if phases[reduction] == phase + 1],
                [store for store in self.point_stores if phases[store.value] == phase],
            )
            for phase in range(max(phases.values()) + 1)
        )
        return [(reductions, stores) for reductions, stores in found if reductions or stores]

    def rewritten(
        self,
        variables: Mapping[Symbol, Size] | None = None,
        replaced: Mapping[Term, Term] | None = None,
        *,
        parallel_axes: Sequence[Symbol] | None = None,
        reduction_axes: Sequence[Symbol] | None = None,
    ) -> Kernel:
        """A copy with `variables` substituted and the terms in `replaced` swapped."""
        rewrite = TermRewriter(variables, replaced)
        return Kernel(
            self.parallel_axes if parallel_axes is None else tuple(parallel_axes),
            self.reduction_axes if reduction_axes is None else tuple(reduction_axes),
            tuple(store.rewritten(rewrite) for store in self.stores),
        )


def stride_of(term: Term, variable: Symbol) -> Size | None:
    """The stride of the term's first index along `variable`, or None if it is not affine."""
    if any(variable in lookup.term.variables for lookup in term.lookups):
        return None
    parts = sizes.linear_in(term.indices[0], variable)
    return None if parts is None or variable in sizes.symbols_of(*parts) else parts[0]


def scratch(name: str, value: Term, variables: Sequence[Symbol]) -> tuple[Store, Load]:
    """A store of `value` to a new temporary indexed by `variables`, and the matching load."""
    buffer = MemRef(name, value.dtype, indices.count(variables))
    address = indices.position(variables)
    return Store(terms.load(buffer, address), value), terms.load(buffer, address)
