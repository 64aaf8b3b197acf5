"""Checks and times several calls that do the same work."""

import statistics
import time

import numpy as np

ROUNDS = 5
_SECONDS_PER_ROUND = 0.06
# Thread pools spin for a while after a call; the next contestant waits that out.
_PAUSE = 0.05


def arrays_of(result):
    return [np.asarray(part) for part in (result if isinstance(result, tuple | list) else [result])]


def check(name, result, expected, tolerance):
    for got, wanted in zip(arrays_of(result), expected, strict=True):
        if got.shape != wanted.shape:
            raise AssertionError(f"{name} gave shape {got.shape}, not {wanted.shape}")
        error = np.abs(got.astype(np.float64) - wanted).max()
        if not error <= tolerance * np.abs(wanted).max():
            raise AssertionError(f"{name} is off by {error}")


def _round(call):
    time.sleep(_PAUSE)
    times, end = [], time.perf_counter() + _SECONDS_PER_ROUND
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(calls):
    """Seconds per call: the best, over rounds in which all take turns, of a round's median."""
    best = {name: _round(call) for name, call in calls.items()}
    for _ in range(ROUNDS - 1):
        # Five times behind, a contestant's exact time no longer matters.
        close = [name for name in calls if best[name] < 5 * min(best.values())]
        best.update({name: min(best[name], _round(calls[name])) for name in close})
    return best
