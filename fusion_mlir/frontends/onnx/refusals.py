"""Everything in a model that is not supported, for one message."""

from __future__ import annotations

import collections
from collections.abc import Hashable

_MAX_LISTED = 30


class Refusals:
    """A node counts once, however often a loop or a function's callers record it."""

    def __init__(self) -> None:
        self._operators: dict[Hashable, str] = {}
        self._places: dict[str, dict[str, None]] = {}
        # After a failure tensors are guessed, so their dtypes and shapes prove nothing.
        self.has_guesses = False

    def __bool__(self) -> bool:
        return bool(self._operators or self._places)

    def add_operator(self, node: Hashable, name: str) -> None:
        self._operators[node] = name

    def add(self, place: str, cause: str) -> None:
        self._places.setdefault(cause, {})[place] = None

    def __str__(self) -> str:
        counts = collections.Counter(self._operators.values())
        names = sorted(f"{name} x{n}" if n > 1 else name for name, n in counts.items())
        lines = [f"unsupported operators: {', '.join(names)}"] if names else []
        for cause, (first, *others) in self._places.items():
            lines.append(first + (f" and {len(others)} more" if others else "") + f": {cause}")
        if len(lines) > _MAX_LISTED:
            lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more"]
        return "\n  ".join(lines)
