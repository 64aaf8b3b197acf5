"""What is known about each loop and branch: where it runs, and about how often."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from fusion_mlir.compiler.work import typical_count
from fusion_mlir.inspection.formatting import format_places
from fusion_mlir.ir import sizes
from fusion_mlir.ir.control import ENDLESS
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.sizes import LoopIndex, Size
from fusion_mlir.ir.values import FOR, WHILE

PLACEMENTS = {
    "kernel": "inside one kernel",
    "parallel": "in parallel, inside one kernel",
    "chunks": "as launches of many steps each",
    "host": "on the host, around launches",
}
KERNEL, PARALLEL, CHUNKS, HOST = PLACEMENTS

Margins: TypeAlias = tuple[Size, ...]  # A case applies if none of these is negative.


def applies(margins: Margins, symbols: Mapping[str, int]) -> bool:
    return all(sizes.evaluate(margin, symbols) >= 0 for margin in margins)


class Case(NamedTuple):
    placement: str
    margins: Margins


@attrs.frozen(eq=False)
class ControlReport:
    """One `for`, `while`, `if` or `bind_size`."""

    name: str
    index: LoopIndex | None
    location: Location
    enclosing: tuple[ControlReport, ...] = attrs.field(repr=False)  # Outermost first.
    cases: Sequence[Case] = attrs.field(repr=False)

    @property
    def count(self) -> Size | None:
        """The most steps that a loop takes, if there is a limit."""
        if self.index is None or self.name not in (FOR, WHILE) or self.index.count == ENDLESS:
            return None
        return self.index.count

    @property
    def placements(self) -> tuple[str, ...]:
        """Keys of `PLACEMENTS`. Where there are several, each call chooses by its sizes."""
        return tuple(dict.fromkeys(case.placement for case in self.cases))

    def placement_at(self, symbols: Mapping[str, int]) -> str:
        symbols = midway((*self.enclosing, self), symbols)
        return next(case.placement for case in self.cases if applies(case.margins, symbols))

    @property
    def title(self) -> str:
        return self.name if self.count is None else f"{self.name} {self.index} < {self.count}"

    def description(self, symbols: Mapping[str, int]) -> str:
        """Its header and its line, and how it runs at these sizes."""
        place = format_places([self.location.place])
        text = f"{self.title}{f' at {place}' if place else ''}: "
        text += PLACEMENTS[chosen := self.placement_at(symbols)]
        others = " or ".join(PLACEMENTS[each] for each in self.placements if each != chosen)
        return "  " * len(self.enclosing) + text + (f" (other sizes: {others})" if others else "")

    def as_json(self) -> dict[str, Any]:
        count = self.count
        return {
            "name": self.name,
            "index": None if self.index is None else self.index.name,
            "count": count if count is None or isinstance(count, int) else str(count),
            "source_line": self.location.place,
            "depth": len(self.enclosing),
            "placements": list(self.placements),
        }


def midway(controls: Iterable[ControlReport], symbols: Mapping[str, int]) -> Mapping[str, int]:
    """`symbols`, with the index of each of these nested operations at the middle of its range."""
    indices: dict[str, int] = {}
    values = collections.ChainMap(indices, symbols)  # type: ignore[arg-type]
    for index in (each.index for each in controls if each.index):
        indices[index.name] = _steps(index, values) // 2
    return values


def repeats(controls: Sequence[ControlReport], symbols: Mapping[str, int]) -> int:
    """About how often the innermost region runs in one call. Each branch counts as taken."""
    values, total = midway(controls, symbols), 1
    for each in controls:
        total *= _steps(each.index, values) if each.index and each.name in (FOR, WHILE) else 1
    return total


def _steps(index: LoopIndex, symbols: Mapping[str, int]) -> int:
    return max(sizes.evaluate(typical_count(index), symbols), 0)
