"""Arguments that probe the maths functions, their true values, and the distance in ulp."""

import itertools

import mpmath
import numpy as np
import scipy.special
from ml_dtypes import finfo

from fusion_mlir.ir import dtypes

BINARY = ("pow", "atan2", "hypot", "rem")

_NUMPY_NAMES = {"pow": "power", "rem": "fmod"}


def special_values(dtype):
    """Zeros, infinities, NaN, the ends of each range, and small whole and half numbers."""
    info = finfo(dtype)
    tiny, eps, whole = float(info.tiny), float(info.eps), 2.0**info.nmant
    sizes = [0, tiny * eps, 3 * tiny * eps, tiny * (1 - eps), tiny, eps, 0.5 - eps / 4, 0.5]
    sizes += [1 - eps / 2, 1, 1 + eps, 1.5, 2, 2.5, 3, 4, 10, whole - 0.5, whole + 1, 2 * whole - 1]
    sizes += [2 * whole, float(info.max), np.inf, np.nan]
    return np.array([sign * size for size in sizes for sign in (1.0, -1.0)]).astype(dtype)


def random_bits(rng, dtype, count):
    """Every bit pattern is equally likely, and so every exponent."""
    return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)


def arguments(name, dtype, count, seed=0):
    """`count` values of each operand: special ones, the whole range, and the hard places."""
    rng = np.random.default_rng(seed)
    special = special_values(dtype)
    with np.errstate(all="ignore"):
        x = _spread(rng, dtype, count)
        if name not in BINARY:
            return [np.concatenate([special, _nearest_quarter_turns(dtype), x])[:count]]
        y = _spread(rng, dtype, count)
        if name == "pow":  # Most random pairs overflow, so aim at results across the range.
            reach = np.log(float(finfo(dtype).max)) * rng.uniform(-1.2, 1.02, count)
            aimed = reach / np.log(np.abs(x.astype(np.float64)))
            y = np.where(x < 0, np.round(aimed), aimed).astype(dtype)
            y[::8] = _spread(rng, dtype, count)[::8]
        else:
            y[::2] = (x.astype(np.float64) * rng.standard_normal(count)).astype(dtype)[::2]
    grid = np.array(list(itertools.product(special, special)), dtype).T
    return [np.concatenate(parts)[:count] for parts in zip(grid, (x, y), strict=True)]


def _spread(rng, dtype, count):
    info = finfo(dtype)
    part = count // 8 + 1
    signs = rng.choice([-1, 1], part)
    overflow = np.log(float(info.max))
    ranges = [
        rng.uniform(-1, 1, part),
        rng.uniform(-7, 7, part),
        rng.uniform(-1.6, 1.6, part) * overflow,
        signs * (overflow + rng.uniform(-1, 1, part)),
        signs * 2.0 ** rng.uniform(-info.nmant - 4, info.nmant + 4, part),
        signs * (1 + rng.standard_normal(part) * 2.0 ** -rng.uniform(1, info.nmant, part)),
        signs * np.round(2.0 ** rng.uniform(0, info.nmant, part)) * (np.pi / 2),
    ]
    values = np.concatenate([*(r.astype(dtype) for r in ranges), random_bits(rng, dtype, part)])
    return rng.permutation(values)[:count]


def _nearest_quarter_turns(dtype):
    """The floats known to lie closest to a multiple of pi/2."""
    if dtype == dtypes.FLOAT64:
        return np.array([6381956970095103 * 2.0**797, 6411027962775774 * 2.0**-47])
    return np.array([16367173 * 2.0**72, 16573937 * 2.0**-16]).astype(dtype)


def true_values(name, operands):
    """The results with at least 11 more bits than the operands have."""
    function = scipy.special.erf if name == "erf" else getattr(np, _NUMPY_NAMES.get(name, name))
    with np.errstate(all="ignore"):
        doubles = [x.astype(np.float64) for x in operands]
        if operands[0].dtype != dtypes.FLOAT64:
            return function(*doubles)
        if name != "erf":
            return function(*(x.astype(np.longdouble) for x in operands))
        result = function(*doubles).astype(np.longdouble)
    with mpmath.workprec(80):
        for i in np.flatnonzero((np.abs(doubles[0]) < 7) & (doubles[0] != 0)):
            fraction, exponent = mpmath.frexp(mpmath.erf(doubles[0][i]))
            high = float(fraction)
            result[i] = np.ldexp(np.longdouble(high) + float(fraction - high), exponent)
    return result


def ulp_errors(found, true):
    """The distances in last places of the true value. A wrong NaN or sign is infinitely far.

    Infinity counts as the number after the largest, but only an infinity matches an infinity.
    """
    info = finfo(found.dtype)
    with np.errstate(all="ignore"):
        found = found.astype(true.dtype)
        beyond = np.ldexp(true.dtype.type(1), int(info.maxexp))
        near, target = np.clip(found, -beyond, beyond), np.clip(true, -beyond, beyond)
        exponent = np.clip(np.frexp(target)[1], info.minexp + 1, info.maxexp)
        errors = np.ldexp(np.abs(near - target), info.nmant + 1 - exponent)
    wrong = np.isnan(found) | (np.signbit(found) != np.signbit(true))
    wrong |= (np.isinf(true) | (true == 0)) & (found != true)
    return np.where(
        np.isnan(true), np.where(np.isnan(found), 0, np.inf), np.where(wrong, np.inf, errors)
    )
