"""Runs one NumPy function with and without `fm.jit`, for the scientific examples."""

import copy
import time

import numpy as np

import fusion_mlir as fm


def compare(function, arguments, steps):
    """Calls `function` in a loop, both ways, and checks what it wrote to its arguments."""
    fast = fm.jit(function)
    fast(*copy.deepcopy(arguments))  # The first call compiles.
    states, seconds = [], []
    for version in (function, fast):
        states.append(copy.deepcopy(arguments))
        start = time.perf_counter()
        for _ in range(steps):
            result = version(*states[-1])
        seconds.append((time.perf_counter() - start) / steps)
    for expected, found in zip(*states, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
    print(f"{function.__name__}: NumPy {seconds[0] * 1e3:.1f} ms, fm.jit {seconds[1] * 1e3:.1f} ms")
    return result
