"""Which constant exponents turn `pow` into multiplications, divisions and square roots."""

from __future__ import annotations

_MAX_INTEGER = 16
_HALVES = (-1.5, -0.5, 0.5, 1.5)


def is_special(exponent: float) -> bool:
    """Whether a power by `exponent` may be expanded, so that it must stay a constant."""
    return exponent in _HALVES or (abs(exponent) <= _MAX_INTEGER and exponent % 1 == 0)


def needs_wider_float(exponent: float) -> bool:
    """Whether expanding a special power of a float in its own precision would exceed 4 ulp."""
    return not -2 <= exponent <= 4
