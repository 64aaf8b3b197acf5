"""The subgraph of an If, a Loop or a Scan, and its recording as a region."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from fusion_mlir.errors import DTypeError
from fusion_mlir.ir import control, guards
from fusion_mlir.ir.data_sizes import SizeScope
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.values import Value, next_serial


@attrs.frozen
class Subgraph:
    record: Callable[..., list[Any]]  # From its inputs to its outputs.
    # Converts what it reads from outside, which would otherwise be recorded in its region.
    convert_captures: Callable[[], None]
    output_count: int
    location: Location  # Of its node.
    # In a Loop's body, the carried values that it only appends to: their positions and the axes.
    appended: Mapping[int, int] = attrs.Factory(dict)


class Recorded(NamedTuple):
    """A subgraph's outputs, before they are closed into a region."""

    start: int
    outputs: list[Value]
    scope: SizeScope
    guards: list[Guard]  # They are not in force until `arm` is called.

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """For recording more in the region, where its sizes from data exist."""
        guards.data_scope.set(self.scope)
        with self.scope:
            yield

    def arm(self, parameters: Sequence[Value], finals: Sequence[Value]) -> control.Arm:
        for guard in self.guards:
            guards.require(guard.left, guard.relation, guard.right, f"its subgraph needs {guard}")
        return control.Arm(self.start, parameters, *self.scope.close(finals))


def record(subgraph: Subgraph, inputs: Callable[[], Sequence[Value]] = tuple) -> Recorded:
    """Records the subgraph once. What `inputs` records is a part of the region too."""
    subgraph.convert_captures()
    start = next_serial()
    with guards.assuming() as assumed, SizeScope() as scope:
        outputs = subgraph.record(*inputs())
    if not all(isinstance(each, Value) for each in outputs):
        raise DTypeError("its subgraph gives something other than a tensor")
    return Recorded(start, outputs, scope, list(assumed.guards))


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
