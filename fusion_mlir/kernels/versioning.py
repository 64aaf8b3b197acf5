"""Simpler copies of a kernel for the large parts of its domain, such as the interior of a pad.

Pads, concats and slice updates choose between sources at every point. Wherever a whole vector makes
the same choices, the kernel needs neither those nor the care for loads that stray.
"""

from __future__ import annotations

import collections
import random
from collections.abc import Mapping

import attrs

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.indices import TYPICAL_SIZE, estimate, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import Apply, Inside, Load, Term

_SAMPLES = 256
_RARE = 4  # A case that fewer samples fall into is left to the general kernel.
_FEWEST_POINTS = 1 << 13
_MOST_GROWTH = 2  # The cases' terms, over those of the kernel.


@attrs.frozen
class Case:
    """`kernel` gives the same results as the original wherever no margin is negative."""

    margins: tuple[Size, ...]
    kernel: Kernel


def common_cases(kernel: Kernel, lanes: Symbol) -> list[Case]:
    """The commonest first. Every margin is linear in `lanes`, with a constant slope."""
    if estimate(kernel.points) < _FEWEST_POINTS or not any(
        isinstance(t, Inside) for t in kernel.terms
    ):
        return []
    decider, generator = _Decider(kernel, lanes), random.Random(0)
    counts = collections.Counter(
        tuple(
            decider.choices(
                {v.name: generator.randrange(estimate(extent(v))) for v in kernel.parallel_axes}
            )
        )
        for _ in range(_SAMPLES)
    )
    cases, budget = [], _MOST_GROWTH * len(kernel.terms)
    for choices, count in counts.most_common():
        if count < _RARE or not choices or budget < 0:
            break
        margins = dict.fromkeys(margin for _, _, each in choices for margin in each)
        decided = {test: terms.constant(holds, dtypes.BOOL) for test, holds, _ in choices}
        cases.append(Case(tuple(margins), _unguarded(kernel.rewritten(replaced=decided))))
        budget -= len(cases[-1].kernel.terms)
    return cases


def _unguarded(kernel: Kernel) -> Kernel:
    """With no choice left every load's value is used, so only a looked-up one can stray."""
    if any(isinstance(term, Inside) or term.lookups for term in kernel.terms):
        return kernel
    strays = (term for term in kernel.terms if isinstance(term, Load) and term.maybe_out_of_bounds)
    return kernel.rewritten(
        replaced={load: attrs.evolve(load, maybe_out_of_bounds=False) for load in strays}
    )


class _Decider:
    def __init__(self, kernel: Kernel, lanes: Symbol) -> None:
        self._kernel, self._lanes = kernel, lanes
        # For each test, its outcomes, each with the margins that make sure of it.
        self._outcomes: dict[Term, list[tuple[bool, tuple[Size, ...]]]] = {}
        for test in (
            term for term in kernel.terms if isinstance(term, Inside) and not term.lookups
        ):
            ways = [(True, test.indices), *((False, (-1 - margin,)) for margin in test.indices)]
            least = [(holds, [self._least(margin) for margin in each]) for holds, each in ways]
            self._outcomes[test] = [
                (holds, tuple(margin for margin in each if margin is not None))
                for holds, each in least
                if None not in each
            ]

    def _least(self, margin: Size) -> Size | None:
        """The margin's least value over a row, if it is regular enough to tell."""
        for variable in (self._lanes, *self._kernel.reduction_axes):
            parts = sizes.linear_in(margin, variable)
            if (
                parts is None
                or not isinstance(parts[0], int)
                or variable in sizes.symbols_of(parts[1])
            ):
                return None
            if variable != self._lanes:
                margin = parts[1] + min(parts[0], 0) * (extent(variable) - 1)
        return margin

    def choices(self, sample: Mapping[str, int]) -> list[tuple[Term, bool, tuple[Size, ...]]]:
        """The outcome of each test that matters at one point, where it is sure."""
        values = collections.defaultdict(lambda: TYPICAL_SIZE, sample)
        found, seen = [], set[Term]()
        pending = [store.value for store in self._kernel.stores]
        while pending:
            if (term := pending.pop()) in seen:
                continue
            seen.add(term)
            children = term.children
            if isinstance(term, Apply) and term.name == "select":
                for holds, margins in self._outcomes.get(children[0], ()):
                    if all(sizes.evaluate(margin, values) >= 0 for margin in margins):
                        found.append((children[0], holds, margins))
                        children = (children[1 if holds else 2],)
                        break
            pending.extend(children)
        return found
