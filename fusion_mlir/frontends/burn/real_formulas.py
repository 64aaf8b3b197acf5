"""Fits a formula in the free sizes to a float that a recording has at several of their values."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant, elementwise

# A product of sizes, each to the power of 1 or -1.
Ratio: TypeAlias = tuple[tuple[Size, int], ...]

_POWERS = (1, -1, 2, -2)
# Over a narrower range than this, any smooth function passes for a straight line.
_LEAST_VARIATION = 0.01


@attrs.frozen
class Formula:
    """`sign * (slope * x + offset) ** (1 / power)`, where `x` is the ratio or its logarithm."""

    ratio: Ratio
    is_logarithm: bool
    slope: float
    offset: float
    power: int
    sign: int
    # Whether the model worked it out in float32, which shows even on a float64 tensor.
    is_single: bool

    def value(self, dtype: DType) -> Value:
        wide = dtypes.FLOAT32 if self.is_single else dtypes.accumulator(dtype)
        above, below = (
            constant(sizes.product(size for size, power in self.ratio if power == side), wide)
            for side in (1, -1)
        )
        if self.is_logarithm:
            result = elementwise("log", above / below) * self.slope
        else:
            result = above * self.slope / below
        result = result + self.offset if self.offset else result
        result = elementwise("sqrt", result) if abs(self.power) == 2 else result
        return (self.sign / result if self.power < 0 else result * self.sign).astype(dtype)


def fit(
    numbers: Sequence[float], ratios: Sequence[Ratio], evaluate: Callable[[Size], tuple[int, ...]]
) -> Formula | None:
    """The simplest formula that gives every number, to the precision that they have."""
    column = functools.cache(lambda size: np.array(evaluate(size), float))
    with np.errstate(all="ignore"):
        given = np.array(numbers, float)
        is_single = (given.astype(np.float32) == given).all()
        error = 3 * float(np.finfo(np.float32 if is_single else np.float64).eps)
        sign = -1 if (given <= 0).all() else 1
        rows = [np.prod([column(s) ** power for s, power in each], axis=0) for each in ratios]
        table = np.array([np.broadcast_to(row, given.shape) for row in rows])
        for has_offset, is_logarithm, power in itertools.product((0, 1), (False, True), _POWERS):
            target = (sign * given) ** power
            is_flat = np.ptp(target) < _LEAST_VARIATION * np.abs(target).max()
            if abs(power) == 2 and (sign * given < 0).any():
                continue
            inputs = np.log(table) if is_logarithm else table
            for n, slope, offset in _lines(inputs, target, error * abs(power), bool(has_offset)):
                if not (has_offset and is_flat) or (slope.is_integer() and offset.is_integer()):
                    is_rounded = not np.allclose(slope * inputs[n] + offset, target, 1e-14, 0)
                    parts = ratios[n], is_logarithm, slope, offset, power, sign
                    return Formula(*parts, is_single=bool(is_single) and is_rounded)
    return None


def _lines(
    inputs: NDArray[Any], target: NDArray[Any], error: float, has_offset: bool
) -> Iterator[tuple[int, float, float]]:
    """The rows `x` of `inputs` for which `slope * x + offset` is `target`, with those two."""

    def fits(x: Any, slope: Any, offset: Any) -> Any:
        slack = error * (np.abs(target) + np.abs(offset))
        return (np.abs(slope * x + offset - target) <= slack).all(axis=-1)

    if not np.isfinite(target).all():
        return
    if has_offset:
        low, high = target.argmin(), target.argmax()
        slopes = (target[high] - target[low]) / (inputs[:, high] - inputs[:, low])
        offsets = target[low] - slopes * inputs[:, low]
    else:
        high = np.abs(target).argmax()
        slopes, offsets = target[high] / inputs[:, high], np.zeros(len(inputs))
    is_finite = np.isfinite(slopes) & np.isfinite(offsets)
    for n in np.flatnonzero(is_finite & fits(inputs, slopes[:, None], offsets[:, None])):
        found = float(slopes[n]), float(offsets[n])
        # The numbers were rounded, so a simple fraction nearby is more likely the truth.
        slope, offset = (float(Fraction(x).limit_denominator(1000)) for x in found)
        yield int(n), *((slope, offset) if fits(inputs[n], slope, offset) else found)
