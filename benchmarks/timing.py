"""Checks and times several calls that do the same work."""

import ctypes
import functools
import statistics
import time
from typing import NamedTuple

import numpy as np

# From <malloc.h>.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Effort(NamedTuple):
    rounds: int
    seconds_per_round: float
    # Thread pools spin for a while after a call; the next contestant waits that out.
    pause: float


FULL = Effort(5, 0.06, 0.05)
BRIEF = Effort(2, 0.025, 0.02)


def _keep_freed_pages():
    """Has glibc keep the pages that the peers free, as our pool keeps ours."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def parts(result):
    return result if isinstance(result, tuple | list) else [result]


def arrays_of(result):
    return [np.asarray(part) for part in parts(result)]


def check(name, result, expected, tolerance):
    for got, wanted in zip(arrays_of(result), expected, strict=True):
        if got.shape != wanted.shape:
            raise AssertionError(f"{name} gave shape {got.shape}, not {wanted.shape}")
        error = np.abs(got.astype(np.float64) - wanted).max()
        if not error <= tolerance * np.abs(wanted).max():
            raise AssertionError(f"{name} is off by {error}")


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _round(call, effort):
    time.sleep(effort.pause)
    times, end = [], time.perf_counter() + effort.seconds_per_round
    while len(times) < 3 or time.perf_counter() < end:
        times.append(seconds(call))
    return statistics.median(times)


def race(calls, effort=FULL):
    """Seconds per call: the best, over rounds in which all take turns, of a round's median."""
    _keep_freed_pages()
    best = {name: _round(call, effort) for name, call in calls.items()}
    for _ in range(effort.rounds - 1):
        # Five times behind, a contestant's exact time no longer matters.
        close = [name for name in calls if best[name] < 5 * min(best.values())]
        best.update({name: min(best[name], _round(calls[name], effort)) for name in close})
    return best


def queued_seconds(call, wait, count=1):
    """Seconds per call, of `count` calls and one wait for the last result."""
    start = time.perf_counter()
    for _ in range(count):
        result = call()
    wait(result)
    return (time.perf_counter() - start) / count


def race_queued(calls, rounds, seconds_per_round):
    """For pairs of a call and a wait, as on a GPU: the median of rounds in which all take turns."""
    timers = {}
    for name, (call, wait) in calls.items():
        queued_seconds(call, wait, 3)
        count = max(3, int(seconds_per_round / queued_seconds(call, wait, 3)))
        timers[name] = functools.partial(queued_seconds, call, wait, count)
    # The first round lets the allocators grow to what many calls in flight need.
    times = [{name: timer() for name, timer in timers.items()} for _ in range(1 + rounds)]
    return {name: statistics.median(each[name] for each in times[1:]) for name in timers}
