"""Checks and times several calls that do the same work."""

import ctypes
import statistics
import time
from typing import NamedTuple

import numpy as np

ROUNDS = 5
# From <malloc.h>.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Effort(NamedTuple):
    rounds: int
    seconds_per_round: float
    # Thread pools spin for a while after a call; the next contestant waits that out.
    pause: float


FULL = Effort(ROUNDS, 0.06, 0.05)
BRIEF = Effort(2, 0.025, 0.02)


def keep_freed_pages():
    """Has glibc keep the pages that the peers free, as our pool keeps ours."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def arrays_of(result):
    return [np.asarray(part) for part in (result if isinstance(result, tuple | list) else [result])]


def check(name, result, expected, tolerance):
    for got, wanted in zip(arrays_of(result), expected, strict=True):
        if got.shape != wanted.shape:
            raise AssertionError(f"{name} gave shape {got.shape}, not {wanted.shape}")
        error = np.abs(got.astype(np.float64) - wanted).max()
        if not error <= tolerance * np.abs(wanted).max():
            raise AssertionError(f"{name} is off by {error}")


def _round(call, effort):
    time.sleep(effort.pause)
    times, end = [], time.perf_counter() + effort.seconds_per_round
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(calls, effort=FULL):
    """Seconds per call: the best, over rounds in which all take turns, of a round's median."""
    best = {name: _round(call, effort) for name, call in calls.items()}
    for _ in range(effort.rounds - 1):
        # Five times behind, a contestant's exact time no longer matters.
        close = [name for name in calls if best[name] < 5 * min(best.values())]
        best.update({name: min(best[name], _round(calls[name], effort)) for name in close})
    return best
