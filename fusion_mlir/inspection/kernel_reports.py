"""What is known about each kernel before any code is emitted: its work, buffers and launches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from fusion_mlir.inspection import costs
from fusion_mlir.inspection.control_reports import ControlReport, Margins, applies, midway, repeats
from fusion_mlir.inspection.formatting import format_primitives
from fusion_mlir.ir import sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operation


class LaunchSize(NamedTuple):
    workgroups: Size | None  # None where IREE chooses, as it does for the portable schedule.
    bound_bytes: Size  # The size of the buffers that the launch reads and writes.


@attrs.frozen
class KernelReport:
    """One call of a kernel. Sizes are expressions where the graph has symbolic ones."""

    name: str
    schedule: str
    operations: tuple[str, ...]  # Its primitives, in order.
    source_lines: tuple[str, ...]  # Each as "file:line", or as the name of a model's node.
    bytes_moved: Size
    flops: Size
    boundary: str  # Why it was not fused further.
    writes: tuple[str, ...]  # The graph's inputs that it stores into.
    # For each result that is stored into an operand's buffer, the positions of the two.
    aliases: tuple[tuple[int, int], ...] = attrs.field(repr=False)
    launch_sizes: tuple[LaunchSize, ...] = attrs.field(repr=False)
    enclosing: tuple[ControlReport, ...] = attrs.field(repr=False)  # Outermost first.
    # The sizes at which it has launches of its own. At others it is a part of its loop's kernel.
    launched: tuple[Margins, ...] = attrs.field(repr=False)
    call: Operation = attrs.field(repr=False)
    body: Graph = attrs.field(repr=False)

    @property
    def in_place(self) -> bool:
        """Whether it stores a result into the buffer of an operand."""
        return bool(self.aliases)

    @property
    def launches(self) -> int:
        return len(self.launch_sizes)

    @property
    def workgroups_per_launch(self) -> tuple[Size | None, ...]:
        return tuple(launch.workgroups for launch in self.launch_sizes)

    @property
    def workgroups(self) -> Size | None:
        """The workgroups of its main launch: the one whose buffers are largest."""
        return self._main_launch(costs.typical_sizes()).workgroups

    def workgroups_at(self, symbols: Mapping[str, int]) -> int | None:
        """`workgroups`, for these values of the symbolic sizes."""
        count = self._main_launch(symbols).workgroups if self.is_launched_at(symbols) else None
        return None if count is None else self.evaluate(count, symbols)

    def is_launched_at(self, symbols: Mapping[str, int]) -> bool:
        return any(applies(each, midway(self.enclosing, symbols)) for each in self.launched)

    def runs_at(self, symbols: Mapping[str, int]) -> int:
        """About how often the loops around it run it."""
        return repeats(self.enclosing, symbols)

    def evaluate(self, size: Size, symbols: Mapping[str, int]) -> int:
        """One of its sizes, midway through the loops around it."""
        return sizes.evaluate(size, midway(self.enclosing, symbols))

    def _main_launch(self, symbols: Mapping[str, int]) -> LaunchSize:
        def weight(launch: LaunchSize) -> int:
            # With symbolic sizes, a schedule may have launches that only some sizes need.
            is_idle = self.evaluate(launch.workgroups or 0, symbols) == 0
            return 0 if is_idle else self.evaluate(launch.bound_bytes, symbols)

        return max(self.launch_sizes, key=weight, default=LaunchSize(None, 0))

    @property
    def summary(self) -> str:
        """The primitives that compute something, with their counts."""
        return format_primitives(self.operations)

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "schedule": self.schedule,
            "operations": list(self.operations),
            "source_lines": list(self.source_lines),
            "bytes_moved": _json_size(self.bytes_moved),
            "flops": _json_size(self.flops),
            "boundary": self.boundary,
            "inputs": [str(value.spec) for value in self.call.inputs],
            "outputs": [str(value.spec) for value in self.call.outputs],
            "launches": self.launches,
            "workgroups": _json_size(self.workgroups),
            "workgroups_per_launch": list(map(_json_size, self.workgroups_per_launch)),
            "in_place": self.in_place,
            "writes": list(self.writes),
            "inside": [each.title for each in self.enclosing],
        }


def _json_size(size: Size | None) -> int | str | None:
    return size if size is None or isinstance(size, int) else str(size)
