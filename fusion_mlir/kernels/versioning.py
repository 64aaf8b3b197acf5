"""Loop versioning: copies of a kernel without bounds checks, as for the interior of a pad.

Pads, concats and slice updates select a source at every point. Where all lanes of a vector select
alike, a copy needs neither the selects nor clamped loads. Sampling finds the common outcomes.
"""

from __future__ import annotations

import collections
import random
from collections.abc import Mapping

import attrs

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.bounds import TYPICAL_SIZE
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.indices import estimate, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import Apply, Inside, Load, Term

_SAMPLES = 256
_MIN_SAMPLES = 4  # Rarer outcomes are left to the general kernel.
_MIN_POINTS = 1 << 13
_MAX_GROWTH = 2  # The terms of all versions, as a multiple of the kernel's.


@attrs.frozen
class KernelVersion:
    """A simplified `kernel` that equals the original wherever no margin is negative."""

    margins: tuple[Size, ...]
    kernel: Kernel


def common_versions(kernel: Kernel, vector_axis: Symbol) -> list[KernelVersion]:
    """The most frequent first. Every margin has a constant stride along `vector_axis`."""
    if estimate(kernel.points) < _MIN_POINTS or not any(
        isinstance(t, Inside) for t in kernel.terms
    ):
        return []
    checks, generator = _BoundsChecks(kernel, vector_axis), random.Random(0)
    counts = collections.Counter(
        tuple(
            checks.outcomes_at(
                {v.name: generator.randrange(estimate(extent(v))) for v in kernel.parallel_axes}
            )
        )
        for _ in range(_SAMPLES)
    )
    versions, budget = [], _MAX_GROWTH * len(kernel.terms)
    for outcomes, count in counts.most_common():
        if count < _MIN_SAMPLES or not outcomes or budget < 0:
            break
        margins = dict.fromkeys(margin for _, _, each in outcomes for margin in each)
        decided = {test: terms.constant(holds, dtypes.BOOL) for test, holds, _ in outcomes}
        versions.append(
            KernelVersion(tuple(margins), _unguarded(kernel.rewritten(replaced=decided)))
        )
        budget -= len(versions[-1].kernel.terms)
    return versions


def _unguarded(kernel: Kernel) -> Kernel:
    """With no bounds check or lookup left, every load is in bounds and needs no clamp."""
    if any(isinstance(term, Inside) or term.lookups for term in kernel.terms):
        return kernel
    clamped = (term for term in kernel.terms if isinstance(term, Load) and term.maybe_out_of_bounds)
    return kernel.rewritten(
        replaced={load: attrs.evolve(load, maybe_out_of_bounds=False) for load in clamped}
    )


class _BoundsChecks:
    """Evaluates a kernel's bounds checks at sample points."""

    def __init__(self, kernel: Kernel, vector_axis: Symbol) -> None:
        self._kernel, self._vector_axis = kernel, vector_axis
        # For each check, its outcomes, each with the margins that guarantee it.
        self._outcomes: dict[Term, list[tuple[bool, tuple[Size, ...]]]] = {}
        for test in (
            term for term in kernel.terms if isinstance(term, Inside) and not term.lookups
        ):
            outcomes = [(True, test.indices), *((False, (-1 - margin,)) for margin in test.indices)]
            least = [
                (holds, [self._minimum(margin) for margin in each]) for holds, each in outcomes
            ]
            self._outcomes[test] = [
                (holds, tuple(margin for margin in each if margin is not None))
                for holds, each in least
                if None not in each
            ]

    def _minimum(self, margin: Size) -> Size | None:
        """The margin's minimum over a row, if it is affine with constant strides."""
        for variable in (self._vector_axis, *self._kernel.reduction_axes):
            parts = sizes.linear_in(margin, variable)
            if (
                parts is None
                or not isinstance(parts[0], int)
                or variable in sizes.symbols_of(parts[1])
            ):
                return None
            if variable != self._vector_axis:
                margin = parts[1] + min(parts[0], 0) * (extent(variable) - 1)
        return margin

    def outcomes_at(self, sample: Mapping[str, int]) -> list[tuple[Term, bool, tuple[Size, ...]]]:
        """The outcome of each check that the stores reach at `sample`, where it is certain."""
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
