"""The machine's measured limits, on as many threads as the contestants have."""

import ctypes
import functools
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fusion_mlir import settings


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        built, source = Path(folder) / "peaks.so", Path(__file__).with_suffix(".c")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    library.multiply_add.restype = library.read_memory.restype = ctypes.c_double
    return library


def _best_rate(work):
    threads, rates = settings.threads(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(7):
            start = time.perf_counter()
            done = sum(pool.map(work, range(threads)))
            rates.append(done / (time.perf_counter() - start))
    return max(rates)


@functools.cache
def arithmetic():
    """float32 operations per second."""
    steps = ctypes.c_long(20_000_000)
    return _best_rate(lambda _: _library().multiply_add(steps, (ctypes.c_float * 2)(0.5)))


def memory(size):
    """Bytes per second in reading `size` bytes again and again, so that caches help as they can."""
    parts = np.array_split(np.ones(size // 4, np.float32), settings.threads())
    repeats = ctypes.c_long(max(1, 1_000_000_000 // size))

    def read(number):
        span = ctypes.c_void_p(parts[number].ctypes.data), ctypes.c_size_t(parts[number].nbytes)
        return _library().read_memory(*span, repeats, (ctypes.c_float * 2)())

    return _best_rate(read)
