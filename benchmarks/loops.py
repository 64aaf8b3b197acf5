"""Loops against Numba and plain NumPy: `python -m benchmarks.loops [PROGRAM...]` prints Markdown.

A first call is timed with an empty disk cache, after both compilers have compiled something else.
"""

import argparse
import copy
import functools
import os
import statistics
import tempfile
import time
import warnings

import numba
import numpy as np

import fusion_mlir as fm
from benchmarks import timing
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


def _milliseconds(seconds):
    return np.format_float_positional(seconds * 1e3, 3, fractional=False, trim="-")


def _warm_up(x):
    for i in range(1, len(x)):
        x[i] += x[i - 1] + np.dot(x, x)
    return x


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=", ".join(PROGRAMS))
    names = parser.parse_args().programs or PROGRAMS
    warnings.simplefilter("error", fm.NotCompiledWarning)
    print("| Program | NumPy, ms | Numba, ms | Ours, ms | Over Numba | First call, s | Numba's |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    rows = []
    with tempfile.TemporaryDirectory() as os.environ["FUSION_MLIR_CACHE_DIR"]:
        for compiler in (fm.jit, numba.njit):
            compiler(_warm_up)(np.zeros(20))
        for name in names:
            function, arguments = PROGRAMS[name]
            rows.append(measure(function, arguments(np.random.default_rng(0), 1)))
            plain, ours, theirs, first, their_first = rows[-1]
            times = " | ".join(map(_milliseconds, (plain, theirs, ours)))
            firsts = f"{first:.2f} | {their_first:.2f}"
            print(f"| `{name}` | {times} | {theirs / ours:.2f} | {firsts} |", flush=True)
    print(
        f"\nGeometric mean over Numba: {statistics.geometric_mean(r[2] / r[1] for r in rows):.2f}"
    )
    print(f"Lowest over NumPy: {min(r[0] / r[1] for r in rows):.1f}")
    print(f"First call over Numba's, median: {statistics.median(r[3] / r[4] for r in rows):.2f}")


if __name__ == "__main__":
    main()
