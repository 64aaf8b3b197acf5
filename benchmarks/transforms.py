"""FFTs against the better of NumPy and SciPy, with JAX beside them.

`python -m benchmarks.transforms [PATTERN...]` prints Markdown for the cases whose group matches.
The lengths are drawn from `--seed`, and every result is checked against NumPy's.
"""

import argparse
import contextlib
import fnmatch
import functools
import itertools
import math

import numpy as np
import scipy.fft

import fusion_mlir as fm
from benchmarks import contestants, markdown, processes, timing

_BATCH_POINTS = 1 << 19
_KINDS = [("fft", "D"), ("rfft", "d"), ("ifft", "F"), ("irfft", "D"), ("rfft", "f")]


def _next_prime(n):
    return next(p for p in itertools.count(n) if all(p % d for d in range(2, math.isqrt(p) + 1)))


def _next_smooth(n):
    return next(m for m in itertools.count(n) if 210**20 % m == 0 and m & (m - 1))


def cases(seed):
    """The group, the function, the shape of the signal and the input's dtype of each."""
    rng, kinds = np.random.default_rng(seed), itertools.cycle(_KINDS)

    def lengths(low, high, count):
        """One from each of `count` equal ranges of the logarithm."""
        return [int(2 ** (low + (high - low) * (k + rng.random()) / count)) for k in range(count)]

    for bits in range(8, 21, 2):
        yield "powers", "fft", (1 << bits,), "D"
    for group, rounded in (("smooth", _next_smooth), ("prime", _next_prime)):
        for n, (name, dtype) in zip(lengths(8, 20, 6), kinds, strict=False):
            yield group, name, (rounded(n),), dtype
    roundings = itertools.cycle((lambda n: 1 << n.bit_length(), _next_smooth, _next_prime))
    for n, rounded, (name, dtype) in zip(lengths(8, 14, 6), roundings, kinds, strict=False):
        yield "batched", name, (_BATCH_POINTS // rounded(n), rounded(n)), dtype
    for n, rounded, (name, dtype) in zip(lengths(6, 10, 5), roundings, kinds, strict=False):
        yield "2-D", f"{name}2", (rounded(n), _next_smooth(n)), dtype


def _call_on(rng, name, shape, dtype):
    """The input, and the options of the call."""
    x = rng.normal(size=shape)
    if name.startswith("irfft"):
        size = {"s": shape} if name.endswith("2") else {"n": shape[-1]}
        return getattr(np.fft, name[1:])(x).astype(dtype), size
    return (x + 1j * rng.normal(size=shape) if dtype in "DF" else x).astype(dtype), {}


def measure(name, shape, dtype, with_jax):
    """Seconds for a warm call of each contestant, and for our first."""
    x, options = _call_on(np.random.default_rng(0), name, shape, dtype)

    def caller(function):
        return (lambda x: function(x, **options)) if options else lambda x: function(x)

    functions = {"NumPy": getattr(np.fft, name), "SciPy": getattr(scipy.fft, name)}
    calls = {peer: functools.partial(f, x, **options) for peer, f in functions.items()}
    calls["ours"] = functools.partial(fm.jit(caller(functions["NumPy"])), x)
    first = timing.seconds(calls["ours"])
    if with_jax:
        import jax

        calls["JAX"] = contestants.jax_call(caller(getattr(jax.numpy.fft, name)), [x])
    wanted = calls["NumPy"]()
    for peer, call in calls.items():
        error = np.linalg.norm(np.asarray(call()) - wanted) / np.linalg.norm(wanted)
        if not error < 10 * np.finfo(dtype).eps:
            raise AssertionError(f"{peer}'s {name} of {shape} is off by {error}")
    return timing.race(calls), first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", default=["*"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-jax", action="store_true")
    parser.add_argument("--cached", action="store_true", help="let first calls use the disk cache")
    options = parser.parse_args()
    columns = "NumPy, µs", "SciPy, µs", "JAX, µs", "Ours, µs", "Speed", "First, s"
    print(markdown.header("Group", "Transform", *columns, labels=2))
    ratios = []
    with contextlib.nullcontext() if options.cached else processes.empty_caches():
        for group, name, shape, dtype in cases(options.seed):
            if not any(fnmatch.fnmatch(group, pattern) for pattern in options.patterns):
                continue
            warm, first = measure(name, shape, dtype, not options.no_jax)
            ratios.append(min(warm["NumPy"], warm["SciPy"]) / warm["ours"])
            label = f"`{name}` {np.dtype(dtype)} {markdown.shape(shape)}"
            peers = "NumPy", "SciPy", "JAX", "ours"
            times = (f"{warm[x] * 1e6:,.1f}" if x in warm else "" for x in peers)
            print(
                markdown.row(group, label, *times, f"{ratios[-1]:.2f}", f"{first:.1f}"), flush=True
            )
    print(markdown.summary(ratios))


if __name__ == "__main__":
    main()
