"""The loop steps and branch arms that a trace is inside, and what each has done so far."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import checks, control, data_sizes, dtypes
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.sizes import LoopIndex
from fusion_mlir.ir.values import Operation, Value, constant, next_serial
from fusion_mlir.tensor.views import Storage
from fusion_mlir.tracing.attempts import NotCompiled, Place
from fusion_mlir.tracing.control.narrow_integers import MaybePythonInts

_ODD = 0x9E3779B97F4A7C15


class Unrollable(Exception):
    """Says why a region cannot stand for some code, as the end of "..., because"."""


def location_of(place: Place, statement: str) -> Location:
    return Location(statement, place[0], place[1])


@attrs.define(eq=False)
class Region:
    place: Place
    index: LoopIndex | None  # None for a branch.
    first_value: int  # Its first position in the trace's list of values.
    start: int = attrs.Factory(next_serial)
    scope: data_sizes.SizeScope = attrs.Factory(data_sizes.SizeScope)
    before: dict[Storage, Value] = attrs.Factory(dict)  # Of the older arrays that it has written.
    after: dict[Storage, Value] = attrs.Factory(dict)
    effects: list[Value] = attrs.Factory(list)
    draws: list[Any] = attrs.Factory(list)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the arrays hold what they did at its end."""
        for storage, value in self.after.items():
            storage.cell.value = value
        try:
            yield
        finally:
            for storage, value in self.before.items():
                storage.cell.value = value

    def arm(self, parameters: Sequence[Value], finals: Sequence[Value]) -> control.Arm:
        return control.Arm(self.start, parameters, *self.scope.close(finals, self.effects))


class ControlFlow:
    """The open regions of one trace. After an error they stay, and say where it happened."""

    def __init__(self, values: list[Value]) -> None:
        self.regions: list[Region] = []
        self.places: dict[Operation, Place] = {}  # Of each loop and branch that has been recorded.
        self.unrolled: dict[Place, str] = {}  # The reason for each loop that had to be.
        self.raises = False  # Whether a `raise` of the program's has become a check.
        self.has_python_numbers = False  # Whether the graph computes any, which may overflow.
        self.arrays_made = 0
        # Each container that a region has made anew for a `return`, then its items, by its id.
        self.rebuilt: dict[int, tuple[Any, ...]] = {}
        self.labels: dict[str | None, int] = {}  # The codes by which the graph holds them.
        # Each dtype that was widened to hold a Python number, and to what. The two may meet again.
        self.widened: set[tuple[dtypes.DType, dtypes.DType]] = set()
        self.maybe_python_ints = MaybePythonInts()
        self._values = values

    def open(self, place: Place, index: LoopIndex | None = None) -> Region:
        if len(self.regions) >= control.MAX_NESTING // 2:
            raise TraceError(
                f"loops and conditions on array values nest more than {len(self.regions)} deep, "
                "as a recursion does; write it as a loop"
            )
        self.regions.append(Region(place, index, len(self._values)))
        return self.regions[-1]

    def leave(self, region: Region) -> None:
        """Ends the region's recording, and undoes its writes."""
        self.require_innermost(region)
        self.regions.pop()
        region.scope.leave()
        recorded = control.recorded_since(region.start, self._values[region.first_value :])
        region.effects = [op.outputs[0] for op in recorded if checks.checks_in(op)]
        self.forget_values(region)
        for storage, value in region.before.items():
            region.after[storage], storage.cell.value = storage.cell.value, value

    def forget_values(self, region: Region) -> None:
        """They mean nothing outside the region. Merging its results makes more of them."""
        del self._values[region.first_value :]

    def require_innermost(self, region: Region | None) -> None:
        if (self.regions[-1] if self.regions else None) is not region:
            raise TraceError("an exception leaves a loop or a branch, and is caught outside it")

    def recorded(self, region: Region, results: Sequence[Value]) -> None:
        assert results[0].defining_op is not None
        self.places[results[0].defining_op] = region.place
        self.forget_values(region)
        self._values.append(results[0])

    def note_write(self, storage: Storage) -> None:
        if self.regions and storage.born < self.regions[-1].start:
            self.regions[-1].before.setdefault(storage, storage.cell.value)

    def refuse_effect(self, what: str) -> None:
        """Only Python can do it, and Python does not run at each step."""
        if self.regions:
            raise NotCompiled(
                f"it {what} in a loop or under a condition on array values",
                "collect the values in an array, and do that afterwards",
            )

    def key_for_step(self, key: Value) -> Value:
        """A random key that differs at each step of the open loops."""
        for index in (region.index for region in self.regions if region.index is not None):
            key = key * _ODD + constant(index.expr, dtypes.UINT64)
        return key
