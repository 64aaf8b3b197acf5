"""The elements of a written input that a program may touch, as data that the host can evaluate."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fusion_mlir.ir import sizes
from fusion_mlir.ir.size_text import parse_size
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.runtime.device import Array

# Gathering an element by its address takes about this many times as long as copying it in order.
SPARSE = 8


@attrs.frozen
class AccessPattern:
    """The row-major `address` for each point of a loop nest."""

    address: Size
    loops: tuple[tuple[str, Size], ...]  # Each induction variable, with its trip count.
    # The symbols that come from data: each is a result of `@indices`, over some of the loops.
    lookups: tuple[tuple[str, int, tuple[str, ...]], ...] = ()

    def addresses(self, symbols: Mapping[str, int], indices: Sequence[Array]) -> Array:
        counts = {name: sizes.evaluate(count, symbols) for name, count in self.loops}
        grid = np.ix_(*map(np.arange, counts.values()))
        values: dict[str, Any] = {**symbols, **dict(zip(counts, grid, strict=True))}
        for name, result, loops in self.lookups:
            values[name] = indices[result].reshape(
                [n if v in loops else 1 for v, n in counts.items()]
            )
        return np.ravel(_evaluate(self.address, values)) if all(counts.values()) else _NO_ADDRESSES


@attrs.frozen
class Footprint:
    """How a program updates its parameter number `position`."""

    position: int
    patterns: tuple[AccessPattern, ...] | None = None  # None if it may touch any element.
    overwrites: bool = False  # Whether it replaces every element.

    def is_sparse(self, symbols: Mapping[str, int], size: int) -> bool:
        if self.patterns is None:
            return False
        counts = ([sizes.evaluate(n, symbols) for _, n in each.loops] for each in self.patterns)
        return SPARSE * sum(map(math.prod, counts)) <= size

    def to_json(self) -> list[Any]:
        patterns = self.patterns and [
            [str(each.address), [[name, str(count)] for name, count in each.loops], each.lookups]
            for each in self.patterns
        ]
        return [self.position, patterns, self.overwrites]

    @staticmethod
    def from_json(data: Any) -> Footprint:
        def pattern(address: str, loops: Any, lookups: Any) -> AccessPattern:
            return AccessPattern(
                parse_size(address),
                tuple((name, parse_size(count)) for name, count in loops),
                tuple((name, int(result), tuple(over)) for name, result, over in lookups),
            )

        position, patterns, overwrites = data
        listed = None if patterns is None else tuple(pattern(*each) for each in patterns)
        return Footprint(int(position), listed, bool(overwrites))


_NO_ADDRESSES = np.empty(0, np.int64)
_FUNCTIONS: dict[str, Any] = {
    "floordiv": lambda x, y: x // np.maximum(y, 1),
    "min": np.minimum,
    "max": np.maximum,
}


def _evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    """`sizes.evaluate`, on arrays that broadcast."""

    def atom(each: sizes.Atom) -> Any:
        if isinstance(each, Symbol):
            return values[each.name]
        return _FUNCTIONS[each.function](
            _evaluate(each.left, values), _evaluate(each.right, values)
        )

    return sum(
        functools.reduce(np.multiply, map(atom, atoms), scale)
        for atoms, scale in sizes.terms_of(size)
    )
