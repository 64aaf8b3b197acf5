"""Groups equal kernels, and ranks the groups by their share of a call's time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import attrs

from fusion_mlir.inspection.formatting import format_list, format_places, format_primitives
from fusion_mlir.inspection.kernel_reports import KernelReport
from fusion_mlir.ir.primitives import PRIMITIVES, Family

_MAX_PRIMITIVES = 6
_MAX_TYPES = 3
# These set a kernel's schedule, so a description that is cut short names them first.
_LEADING = {name for name, each in PRIMITIVES.items() if each.family is Family.COLLECTIVE}


@attrs.frozen
class KernelGroup:
    """The calls that run the same code. `seconds` is the time of one, and `share` that of all."""

    calls: Sequence[KernelReport]
    runs: int  # Of all the calls, with each step of the loops around them.
    seconds: float
    share: float

    @property
    def kernel(self) -> KernelReport:
        return self.calls[0]

    @property
    def source_lines(self) -> list[str]:
        """Those of every call, each once."""
        leading = {op.location.place for op in self.kernel.body.operations if op.name in _LEADING}
        lines = dict.fromkeys(line for call in self.calls for line in call.source_lines)
        return sorted(lines, key=lambda line: line not in leading)

    def description(self) -> list[str]:
        """A line each for what it computes, its types, and its source if that is known."""
        kernel = self.kernel
        name = f"@{kernel.name}"
        if not kernel.name.startswith(kernel.schedule):
            name += f" ({kernel.schedule})"
        primitives = sorted(kernel.operations, key=lambda each: each not in _LEADING)
        computed = format_primitives(primitives, _MAX_PRIMITIVES)
        operands, results = (
            format_list([value.spec for value in values], _MAX_TYPES)
            for values in (kernel.call.inputs, kernel.call.outputs)
        )
        lines = [
            f"{name}{' in place' if kernel.in_place else ''}: {computed}",
            f"{operands or '()'} -> {results}",
            format_places(self.source_lines, brief=True),
        ]
        return list(filter(None, lines))


def group_equal(kernels: Iterable[KernelReport]) -> list[list[KernelReport]]:
    groups: dict[Hashable, list[KernelReport]] = {}
    for kernel in kernels:
        # A kernel that runs in place skips the copy of its base, and all copies have one name.
        key = kernel.name, kernel.aliases, kernel.call.result_types, kernel.launched
        groups.setdefault(key, []).append(kernel)
    return list(groups.values())


def rank(
    groups: Sequence[Sequence[KernelReport]],
    seconds_of: Callable[[KernelReport], float],
    symbols: Mapping[str, int],
    whole: float = 0,
) -> list[KernelGroup]:
    """The groups, slowest first. `seconds_of` is called once for each.

    The shares are of the groups' total time, or of `whole` if that is longer.
    """
    timed = [
        (calls, sum(call.runs_at(symbols) for call in calls), seconds_of(calls[0]))
        for calls in groups
    ]
    total = max(sum(runs * seconds for _, runs, seconds in timed), whole) or 1
    ranked = (KernelGroup(calls, runs, each, runs * each / total) for calls, runs, each in timed)
    return sorted(ranked, key=lambda group: -group.share)
