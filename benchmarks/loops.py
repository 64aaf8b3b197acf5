"""Loops against Numba and plain NumPy: `python -m benchmarks.loops [PROGRAM...]` prints Markdown.

A first call is timed with an empty disk cache, after both compilers have compiled something else.
"""

import argparse
import copy
import functools
import statistics
import time

import numba
import numpy as np

import fusion_mlir as fm
from benchmarks import markdown, processes, timing
from benchmarks.loop_programs import PROGRAMS


def _first_call(function, arguments):
    arguments, start = copy.deepcopy(arguments), time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def measure(function, arguments):
    """Seconds for plain Python, for a warm call of each compiler, and for their first calls."""
    plain, expected = _first_call(function, arguments)
    calls, firsts = {"ours": fm.jit(function), "Numba": numba.njit(function)}, {}
    for name, compiled in calls.items():
        firsts[name], result = _first_call(compiled, arguments)
        timing.check(name, result, timing.arrays_of(expected), 1e-6)
    if plain < 0.05:
        calls["NumPy"] = function
    warm = timing.race({name: functools.partial(f, *arguments) for name, f in calls.items()})
    return warm.get("NumPy", plain), warm["ours"], warm["Numba"], firsts["ours"], firsts["Numba"]


def _warm_up(x):
    for i in range(1, len(x)):
        x[i] += x[i - 1] + np.dot(x, x)
    return x


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=", ".join(PROGRAMS))
    names = parser.parse_args().programs or PROGRAMS
    columns = "NumPy, ms", "Numba, ms", "Ours, ms", "Over Numba", "First call, s", "Numba's"
    print(markdown.header("Program", *columns))
    rows = []
    with processes.empty_caches():
        for compiler in (fm.jit, numba.njit):
            compiler(_warm_up)(np.zeros(20))
        for name in names:
            function, arguments = PROGRAMS[name]
            rows.append(measure(function, arguments(np.random.default_rng(0), 1)))
            plain, ours, theirs, first, their_first = rows[-1]
            times = map(markdown.milliseconds, (plain, theirs, ours))
            others = (f"{each:.2f}" for each in (theirs / ours, first, their_first))
            print(markdown.row(f"`{name}`", *times, *others), flush=True)
    print(markdown.summary([r[2] / r[1] for r in rows]))
    print(f"Lowest over NumPy: {min(r[0] / r[1] for r in rows):.1f}")
    print(f"First call over Numba's, median: {statistics.median(r[3] / r[4] for r in rows):.2f}")


if __name__ == "__main__":
    main()
