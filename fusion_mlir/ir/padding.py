"""How a graph gives outputs whose size depends on the data. docs/ir.md describes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from fusion_mlir.errors import FormatError
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.specs import TensorSpec

# What a `check` raises when the capacity that its message names is too small.
CAPACITY_ERROR = "MemoryError"


@attrs.frozen
class Padding:
    """A padded result has its greatest shape, and starts with the output's elements in row order.

    The results that hold lengths and needs are int64 of rank 0, and come after the outputs.
    """

    # A padded result, one of its axes, and the result that holds the output's length there.
    lengths: tuple[tuple[str, int, str], ...] = ()
    # The symbol of a capacity, and the result that says how large it has to be.
    needs: tuple[tuple[str, str], ...] = ()

    @property
    def counts(self) -> set[str]:
        """The results that are not outputs."""
        return {name for _, _, name in self.lengths} | {name for _, name in self.needs}

    def __bool__(self) -> bool:
        return bool(self.lengths or self.needs)

    def outputs(self, results: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        """The types that a caller sees, in which each length is a symbol."""
        counts = self.counts
        shapes = {name: [*spec.shape] for name, spec in results.items() if name not in counts}
        for name, axis, length in self.lengths:
            shapes[name][axis] = sizes.symbol(length)
        return {name: TensorSpec(shape, results[name].dtype) for name, shape in shapes.items()}

    def check(self, results: Mapping[str, TensorSpec]) -> None:
        """Raises FormatError unless it fits these results."""
        counts = self.counts
        for name in counts:
            if results.get(name) != TensorSpec((), dtypes.INT64):
                raise FormatError(f"the length {name!r:.60} must be an int64 result of rank 0")
        if counts != set(list(results)[len(results) - len(counts) :]):
            raise FormatError("the results that hold lengths must come last")
        for name, axis, _ in self.lengths:
            if name not in results or not 0 <= axis < results[name].ndim:
                raise FormatError(f"there is no result {name!r:.60} with an axis {axis} to trim")

    def fields(self) -> dict[str, tuple[Any, ...]]:
        """Those that are not empty, by name."""
        return {name: entries for name, entries in attrs.asdict(self).items() if entries}

    @staticmethod
    def parse(lengths: Any = (), needs: Any = ()) -> Padding:
        return Padding(
            _entries(lengths, [str, int, str], "a length is [output, axis, result]"),
            _entries(needs, [str, str], "a need is [capacity, result]"),
        )


def _entries(listed: Any, types: list[type], form: str) -> tuple[Any, ...]:
    entries = listed if isinstance(listed, list | tuple) else [listed]
    if not all(isinstance(x, list | tuple) and [*map(type, x)] == types for x in entries):
        raise FormatError(form)
    return tuple(map(tuple, entries))
