"""Weighted minimax polynomials whose coefficients are floats, by Remez's exchange algorithm."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby

from mpmath import mp, mpf

Function = Callable[[mpf], mpf]

_POINTS_PER_COEFFICIENT = 24


def rounded(x: mpf, bits: int) -> mpf:
    """`x` to so many significant bits."""
    with mp.workprec(bits):
        return +x


def minimax(
    function: Function,
    weight: Function,
    interval: tuple[float, float],
    degree: int,
    bits: int,
    leading: Sequence[float] = (),
    refit: bool = True,
) -> tuple[list[float], float]:
    """The coefficients, lowest first, that minimise the largest weighted error; and that error.

    The first coefficients are `leading`. The others are rounded to `bits` one at a time, and those
    that remain are fitted again, so that they make up for the rounding. That may not converge
    for a high degree on an interval around zero; without `refit`, all come from one fit.
    """
    count = 2 * (_POINTS_PER_COEFFICIENT * (degree + 1) // 2)  # Even, to miss a central zero.
    middle, radius = (mpf(interval[0]) + interval[1]) / 2, (mpf(interval[1]) - interval[0]) / 2
    points = [middle - radius * mp.cospi(mpf(2 * i + 1) / (2 * count)) for i in range(count)]
    values, weights = [function(x) for x in points], [abs(weight(x)) for x in points]
    coefficients: list[float] = []
    unrounded: list[mpf] = []
    for power in range(degree + 1):
        if power < len(leading):
            coefficient = mpf(leading[power])
        else:
            if refit or not unrounded:
                unrounded = _exchange(points, values, weights, degree - power)
            coefficient = rounded(unrounded.pop(0), bits)
        coefficients.append(float(coefficient))
        values = [(value - coefficient) / x for value, x in zip(values, points, strict=True)]
        weights = [w * abs(x) for w, x in zip(weights, points, strict=True)]
    return coefficients, float(max(abs(v) * w for v, w in zip(values, weights, strict=True)))


def _exchange(points: list[mpf], values: list[mpf], weights: list[mpf], degree: int) -> list[mpf]:
    """Levels the error on `degree + 2` of the points, and moves those to its peaks, until done."""
    reference = [(2 * i + 1) * len(points) // (2 * degree + 4) for i in range(degree + 2)]
    for _ in range(60):
        xs = [points[i] for i in reference]
        smooth = _divided_differences(xs, [values[i] for i in reference])
        ripple = _divided_differences(xs, [(-1) ** k / weights[i] for k, i in enumerate(reference)])
        level = smooth[-1] / ripple[-1]  # Cancels the term of degree + 1.
        highest_first: list[mpf] = []
        for x, a, b in list(zip(xs, smooth, ripple, strict=True))[-2::-1]:
            shifted = zip([*highest_first, a - level * b], [0, *highest_first], strict=True)
            highest_first = [c - x * previous for c, previous in shifted]
        errors = [
            (value - mp.polyval(highest_first, x)) * w
            for x, value, w in zip(points, values, weights, strict=True)
        ]
        if max(map(abs, errors)) <= abs(level) * 1.01:
            return highest_first[::-1]
        reference = _alternating_peaks(errors, abs(level) * 0.999, degree + 2)
    raise ArithmeticError("the exchange did not converge")


def _divided_differences(xs: list[mpf], ys: list[mpf]) -> list[mpf]:
    """The coefficients of the interpolating polynomial in Newton's form."""
    table = list(ys)
    for order in range(1, len(xs)):
        for i in range(len(xs) - 1, order - 1, -1):
            table[i] = (table[i] - table[i - 1]) / (xs[i] - xs[i - order])
    return table


def _alternating_peaks(errors: list[mpf], least: mpf, count: int) -> list[int]:
    def height(i: int) -> mpf:
        return abs(errors[i])

    high = (i for i in range(len(errors)) if height(i) >= least)
    runs = groupby(high, key=lambda i: errors[i] > 0)
    peaks = [max(run, key=height) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if height(peaks[0]) < height(peaks[-1]) else -1)
    return peaks
