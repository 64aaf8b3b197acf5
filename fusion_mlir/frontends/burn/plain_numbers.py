"""Tells the numbers that people write as constants from those that a model has worked out."""

from __future__ import annotations

import math
from collections.abc import Set

_MOST_DIGITS = 6
_ERROR = 2e-7  # A few roundings to float32.
# Each stands for its reciprocal too. The second row is from GELU, SELU and the scaling of pixels.
_WELL_KNOWN = (
    1.25, 1.5, 2.5, 3, 4, 6, 0.75, 0.95, 0.99, 0.999, 0.9999, math.e, math.log(2), math.log(10),
    0.044715, 3 * 0.044715, 1.702, 1.6732632423543772, 1.0507009873554805, 1.7580993408473766,
    127, 127.5, 128, 255, 256, 32767, 32768, 65504, 65535, 3.4028234663852886e38,
    1.7976931348623157e308, math.pi / 180, math.log(2 * math.pi), math.log(2 * math.pi) / 2,
    *(x**p for x in (2, 3, math.pi, 2 * math.pi, math.pi / 2, math.pi / 4) for p in (1, 0.5)),
)  # fmt: skip


def digits(number: float) -> float:
    """The significant digits of a positive short decimal, or else infinity."""
    for count in range(1, _MOST_DIGITS + 1):
        # Any number lies near some longer decimal, so that one must match closely.
        error = _ERROR if count <= 4 else _ERROR / 3 if count == 5 else 1e-12
        if math.isclose(float(f"{number:.{count}g}"), number, rel_tol=error):
            return count
    return math.inf


def is_well_known(number: float) -> bool:
    """Powers of two far from 1 count, as the epsilons and the smallest floats."""
    fraction, exponent = math.frexp(number)
    is_near = (math.isclose(number, x, rel_tol=_ERROR) for c in _WELL_KNOWN for x in (c, 1 / c))
    return (fraction == 0.5 and abs(exponent) > 8) or any(is_near)


def follows_from(number: float, counts: Set[int]) -> bool:
    """Whether it is one of these sizes, one less, or the root of one, or a reciprocal of those."""
    for x in (number, 1 / number):
        for count in (x, x + 1, x * x):
            is_whole = count < 2**62 and math.isclose(count, round(count), rel_tol=3 * _ERROR)
            if is_whole and round(count) in counts:
                return True
    return False
