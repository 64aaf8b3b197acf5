"""Arguments that probe the special functions, and their errors against mpmath."""

import mpmath
import numpy as np
import scipy.special
from mpmath import mp

from tests.numerics.accuracy import ulp_errors


def _from_erfc(rest, guess):
    """The x with `erfc(x) == rest`, by Newton's method on the logarithm."""
    if rest > 1:
        return -_from_erfc(2 - rest, -guess)
    x = mp.mpf(guess)
    for _ in range(3):
        x += mp.log(mp.erfc(x) / rest) * mp.erfc(x) * mp.exp(x * x) * mp.sqrt(mp.pi) / 2
    return x


def _erfcinv(y):
    return _from_erfc(y, scipy.special.erfcinv(float(y)))


def _log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


TRUE = {
    "gamma": mp.gamma,
    "gammaln": lambda x: mp.re(mp.loggamma(x)),
    "digamma": mp.digamma,
    "betaln": lambda a, b: mp.re(mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)),
    "erfc": mp.erfc,
    "erfcx": lambda x: mp.erfc(x) * mp.exp(x * x),
    "erfinv": lambda y: mp.erfinv(y) if abs(y) < 1e-3 else _erfcinv(1 - y),
    "erfcinv": _erfcinv,
    "ndtr": mp.ncdf,
    "log_ndtr": _log_ndtr,
    "ndtri": lambda p: -mp.sqrt(2) * _erfcinv(2 * p),
    "i0": lambda x: mp.besseli(0, x),
    "i1": lambda x: mp.besseli(1, x),
    "i0e": lambda x: mp.besseli(0, x) * mp.exp(-abs(x)),
    "i1e": lambda x: mp.besseli(1, x) * mp.exp(-abs(x)),
}


def arguments(name, count, seed=0):
    """Equal shares of each range in which a function works differently, or is hard."""
    rng = np.random.default_rng(seed)

    def even(low, high):
        return rng.uniform(low, high, count)

    def powers(low, high):
        return 10 ** even(low, high)

    signs = rng.choice([-1, 1], count)
    if name in ("erfinv", "erfcinv", "ndtri"):
        top = 2 if name == "erfcinv" else 1
        ranges = [even(0, top), powers(-300, 0), powers(-6, 0), top - powers(-15, 0)]
        ranges = [each * signs for each in ranges] if name == "erfinv" else ranges
    elif name == "betaln":
        ranges = [even(0, 3), even(0, 20), powers(-8, 12)]
    elif "gamma" in name:
        roots = rng.choice([1, 2, 1.4616321449683623], count) + signs * powers(-14, -1)
        ranges = [even(0, 3), even(0, 30), even(-30, 0), even(-170, 171), roots]
        ranges += [signs * powers(-300, 0), *[powers(0, 300)] * (name != "gamma")]
    elif name.startswith("i"):
        ranges = [even(-10, 10), even(-30, 30), even(-713, 713), signs * powers(-20, 0)]
    else:
        reach = 37 if "ndtr" in name else 26
        ranges = [even(-1, 1), even(-6, 6), even(-reach, reach), signs * powers(-20, 0)]
        ranges += {"erfcx": [powers(0, 20)], "log_ndtr": [-powers(0, 20)]}.get(name, [])
    pool = np.concatenate(ranges)
    return [rng.choice(pool, count, replace=False) for _ in range(1 + (name == "betaln"))]


def errors(name, operands, *results):
    """A row for each result, in ulp. Where terms cancel at a root, in ulp of their size."""
    found, true = np.array(results), np.empty(len(operands[0]), np.longdouble)
    with mpmath.workprec(160):
        for i, point in enumerate(zip(*operands, strict=True)):
            fraction, exponent = mp.frexp(TRUE[name](*(mp.mpf(float(x)) for x in point)))
            high = float(fraction)
            true[i] = np.ldexp(np.longdouble(high) + float(fraction - high), exponent)
    cancels = (name == "betaln") | (name in ("gammaln", "digamma")) & (operands[0] < 0)
    unit = np.maximum(abs(true), np.log(np.e + abs(operands[0])) if name == "digamma" else 1)
    loose = abs(found - true) / np.spacing(unit.astype(found.dtype))
    return np.where(cancels, loose, ulp_errors(found, true))
