"""What Tensors need to know of traced numbers, which `tracing.numbers` implements."""

from __future__ import annotations

from typing import Any


class TracedScalar:
    """Stands for a number that may differ between calls of a traced function."""

    __slots__ = ()

    def as_exponent(self) -> Any:
        """The number itself, or its value if a power by that value has a special lowering."""
        return self


def exponent(number: Any) -> Any:
    return number.as_exponent() if isinstance(number, TracedScalar) else number
