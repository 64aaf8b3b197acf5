"""Decides which numbers of a lazy graph are arguments, so that one plan serves many runs.

A number is a constant's value or a slice's start. Lifting all of them would spend the kernels'
few argument words on things like the coefficients of GELU, and hide the offsets of a stencil from
fusion. So a few that look like the user's are lifted at once, and the others once they have varied.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import attrs

from fusion_mlir.graph.dtypes import DType

_MOST_EAGER_CONSTANTS = 32
_MOST_EAGER_STARTS = 6
# After this many plans, numbers stop sharing arguments; after twice as many, all are lifted.
_PATIENCE = 3


class Site(NamedTuple):
    """Where a number stands."""

    dtype: DType | None  # None for a slice's start.
    likely_users: bool
    always_varies: bool = False


class Slot(NamedTuple):
    """The number is `arguments[argument] + shift`, or with no argument just `shift`."""

    argument: int | None
    shift: int


@attrs.frozen
class Lifting:
    """How the numbers of one structure follow from the arguments. Constants are given as bits."""

    slots: tuple[Slot, ...]
    history: tuple[Sequence[int], ...]

    def arguments(self, numbers: Sequence[int]) -> dict[int, int] | None:
        """The arguments that give `numbers`, if there are any."""
        found: dict[int, int] = {}
        for (argument, shift), number in zip(self.slots, numbers, strict=True):
            value = number - shift
            if value < 0 or value != (0 if argument is None else found.setdefault(argument, value)):
                return None
        return found


def lift(sites: Sequence[Site], history: Sequence[Sequence[int]]) -> Lifting:
    """A lifting that fits every list of numbers in `history`.

    Constants that have always been equal share an argument, and so do starts that move together.
    """
    constants = sum(site.likely_users and site.dtype is not None for site in sites)
    starts = sum(site.likely_users and site.dtype is None for site in sites)
    groups: dict[Hashable, list[int]] = {}
    for position, site in enumerate(sites):
        seen = [numbers[position] for numbers in history]
        is_start = site.dtype is None
        few = starts <= _MOST_EAGER_STARTS if is_start else constants <= _MOST_EAGER_CONSTANTS
        varied = len(set(seen)) > 1
        if (
            site.always_varies
            or (site.likely_users and few)
            or len(history) > (_PATIENCE if varied else 2 * _PATIENCE)
        ):
            groups[position] = [position]
        elif varied:
            course = tuple(number - seen[0] * is_start for number in seen)
            groups.setdefault((str(site.dtype), course), []).append(position)
    latest = history[-1]
    slots = [Slot(None, number) for number in latest]
    for argument, positions in enumerate(groups.values()):
        least = min(latest[position] for position in positions)
        for position in positions:
            slots[position] = Slot(argument, latest[position] - least)
    return Lifting(tuple(slots), tuple(history))
