"""A complex value as its real and imaginary parts, with the arithmetic that needs no care."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fusion_mlir.ir import build
from fusion_mlir.ir.values import Operand, Value


class Pair(NamedTuple):
    re: Value
    im: Value

    def map(self, function: Callable[[Value], Value]) -> Pair:
        return Pair(function(self.re), function(self.im))

    def __add__(self, other: Pair) -> Pair:  # type: ignore[override]
        return Pair(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Pair) -> Pair:  # type: ignore[override]
        (a, b), (c, d) = self, other
        return Pair(a * c - b * d, a * d + b * c)

    def __neg__(self) -> Pair:
        return Pair(-self.re, -self.im)

    def scaled(self, factor: Operand) -> Pair:
        if not isinstance(factor, Value):
            factor = build.full(self.re.shape, factor, self.re.dtype)
        return Pair(self.re * factor, self.im * factor)

    def conjugate(self) -> Pair:
        return Pair(self.re, -self.im)

    def swapped(self) -> Pair:
        """`i * conj(z)`."""
        return Pair(self.im, self.re)

    def times_i(self) -> Pair:
        return Pair(-self.im, self.re)

    def over_i(self) -> Pair:
        return Pair(self.im, -self.re)


def select(condition: Value, x: Pair, y: Pair) -> Pair:
    return Pair(build.select(condition, x.re, y.re), build.select(condition, x.im, y.im))


def stacked(z: Pair, axis: int) -> Value:
    """Both parts in one value, along a new axis of size 2."""
    shape = (*z.re.shape[:axis], 1, *z.re.shape[axis:])
    return build.concat([part.reshape(shape) for part in z], axis)


def unstacked(x: Value, axis: int) -> Pair:
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return Pair(*(build.narrow(x, axis, part, 1).reshape(shape) for part in range(2)))
