"""Discrete Fourier transforms of any length in O(n log n), on real and imaginary parts.

A length with small prime factors takes Stockham's algorithm, and any other Bluestein's. Inside,
a signal has the shape `[outer, length, inner]`, so that no axis has to be moved.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import ArgumentError
from fusion_mlir.ir import build, guards, pairs, sizes
from fusion_mlir.ir.dtypes import FLOATS, DType
from fusion_mlir.ir.pairs import Pair
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import fit_axis, pad_axis, reverse_axis, widened
from fusion_mlir.ops.registry import operation

# The most points of a butterfly that is written out, and of one that is a matrix product.
_MAX_RADIX = 16
_MAX_DENSE_RADIX = 128


def fft(
    re: Value, im: Value | None, dim: int, n: int | None = None, *, inverse: bool = False
) -> Pair:
    """The parts of the transform along `dim`, not normalised in either direction.

    `n` cuts the signal, or adds zeros. `im` is None for a real signal.
    """
    axis = checks.axis(re, dim)
    length = _length(n, re.shape[axis])
    im = build.full(re.shape, 0, re.dtype) if im is None else checks.shaped(im, re.shape, "im")
    signal = Pair(re, im).map(lambda part: _folded(part, axis, length))
    spectrum = _backward(signal) if inverse else _forward(signal)
    return spectrum.map(lambda part: _unfolded(part, re, axis))


@operation(FLOATS)
def rfft(signal: Value, dim: int, n: int | None = None) -> tuple[Value, Value]:
    """The real and imaginary parts of `n // 2 + 1` bins. `n` cuts the signal, or adds zeros."""
    axis = checks.axis(signal, dim)
    spectrum = _real_forward(_folded(signal, axis, _length(n, signal.shape[axis])))
    return _unfolded(spectrum.re, signal, axis), _unfolded(spectrum.im, signal, axis)


@operation(FLOATS)
def irfft(input_re: Value, input_im: Value, dim: int, n: int | None = None) -> Value:
    """The inverse of `rfft`: `n` samples, by default `2 * (bins - 1)`."""
    checks.same_dtype(input_re, input_im)
    axis = checks.axis(input_re, dim)
    length = _length(n, 2 * (input_re.shape[axis] - 1))
    spectrum = Pair(input_re, checks.shaped(input_im, input_re.shape, "input_im")).map(widened)
    return (real_samples(spectrum, axis, length) * (1 / length)).astype(input_re.dtype)


def real_samples(spectrum: Pair, axis: int, length: int) -> Value:
    """The inverse of `rfft`, not normalised."""
    bins = spectrum.map(lambda part: _folded(part, axis, length // 2 + 1))
    return _unfolded(_real_backward(bins, length), spectrum.re, axis)


def _length(n: int | None, default: sizes.Size) -> int:
    length = guards.fixed(default) if n is None else checks.whole(n, "n", 1)
    if length is None:
        raise ArgumentError(f"a transform needs a fixed length, not {default}; give n")
    if length < 1:
        raise ArgumentError(f"a transform needs at least one point, not {length}")
    return length


def _folded(x: Value, axis: int, length: int) -> Value:
    outer, inner = sizes.product(x.shape[:axis]), sizes.product(x.shape[axis + 1 :])
    return fit_axis(widened(x), axis, 0, length).reshape((outer, length, inner))


def _unfolded(x: Value, like: Value, axis: int) -> Value:
    return x.reshape(replace(like.shape, axis, x.shape[1])).astype(like.dtype)


def _points(x: Value) -> int:
    length = x.shape[1]
    assert isinstance(length, int)
    return length


def _roots(powers: NDArray[np.int64], n: int) -> NDArray[np.complex128]:
    """`exp(-2πi powers / n)`. The angle is reduced in integers, so it is rounded only once."""
    quarters = (8 * powers + n) // (2 * n)
    angle = (4 * powers - quarters * n) * (math.pi / (2 * n))
    turns = np.array([1, -1j, -1, 1j])[quarters % 4]
    return np.asarray((np.cos(angle) - 1j * np.sin(angle)) * turns)


def _table(numbers: NDArray[Any], dtype: DType) -> Pair:
    """Complex constants, with a last axis that broadcasts along `inner`."""
    parts = np.stack([numbers.real, numbers.imag])[..., None]
    return pairs.unstacked(build.weight(parts.astype(dtype)), 0)


def _prime_factors(n: int) -> list[int]:
    factors, prime = [], 2
    while prime * prime <= n:
        if n % prime:
            prime += 1
        else:
            factors.append(prime)
            n //= prime
    return [*factors, n] if n > 1 else factors


@functools.cache
def _radices(n: int) -> tuple[int, ...]:
    """The fewest and smallest butterflies for a length. Powers of two come first: after them
    every run in memory is a whole number of vectors.
    """
    if n == 1:
        return ()
    largest = _prime_factors(n)[-1]
    choices = [r for r in range(largest, _MAX_RADIX + 1, largest) if n % r == 0] or [largest]
    best = min(((r, *_radices(n // r)) for r in choices), key=lambda each: (len(each), sum(each)))
    return tuple(sorted(best, key=lambda radix: (-(radix & -radix), radix)))


def _forward(z: Pair) -> Pair:
    radices = _radices(_points(z.re))
    if max(radices, default=1) > _MAX_DENSE_RADIX:
        return _bluestein(z)
    bins = 1
    for radix in radices:
        z = _stage(z, radix, bins)
        bins *= radix
    return z


def _backward(z: Pair) -> Pair:
    return _forward(z.swapped()).swapped()


def _stage(z: Pair, radix: int, bins: int) -> Pair:
    """One pass of Stockham's algorithm, from transforms of `bins` points to `radix` times more.

    Row `c` of `[rows, bins]` holds the transform of every `rows`-th sample from `c`.
    """
    outer, _, inner = shape = z.re.shape
    rows = _points(z.re) // (radix * bins)
    z = z.map(lambda part: part.reshape((outer, radix, rows, bins, inner)))
    powers = np.outer(np.arange(radix), np.arange(bins))[:, None]
    if radix > _MAX_RADIX:
        z = z * _table(_roots(powers, radix * bins), z.re.dtype) if bins > 1 else z
        return _dense(z).map(lambda part: part.permute((0, 2, 1, 3, 4)).reshape(shape))
    points = [_entry(z, 1, k) for k in range(radix)]
    if bins > 1:
        twiddles = _table(_roots(powers[1:], radix * bins), z.re.dtype)
        points[1:] = [x * _entry(twiddles, 0, k) for k, x in enumerate(points[1:])]
    results = _butterfly(points)
    parts = [*(y.re for y in results), *(y.im for y in results)]
    joined = build.concat([part.reshape((outer, rows, 1, bins, inner)) for part in parts], 2)
    halves = pairs.unstacked(joined.reshape((outer, rows, 2, radix * bins, inner)), 2)
    return halves.map(lambda part: part.reshape(shape))


def _entry(z: Pair, axis: int, position: int) -> Pair:
    return z.map(lambda part: build.narrow(part, axis, position, 1))


def _butterfly(x: Sequence[Pair]) -> list[Pair]:
    """The transform of a few points, written out."""
    n = len(x)
    if n == 2:
        return [x[0] + x[1], x[0] - x[1]]
    first = _prime_factors(n)[0]
    if first == n:
        return _prime_butterfly(x)
    first = 4 if n % 16 == 0 else first
    columns = [_butterfly(x[k::first]) for k in range(first)]
    rows = [
        _butterfly([_rotated(column[j], j * k, n) for k, column in enumerate(columns)])
        for j in range(n // first)
    ]
    return [row[k] for k in range(first) for row in rows]


def _rotated(z: Pair, power: int, n: int) -> Pair:
    """`z * exp(-2πi power / n)`, with fewer products at multiples of 45°."""
    eighths, rest = divmod(8 * power, n)
    if rest:
        root = complex(_roots(np.array(power), n))
        return z.scaled(root.real) + z.scaled(root.imag).times_i()
    if eighths % 2:
        z = Pair(z.re + z.im, z.im - z.re).scaled(math.sqrt(0.5))
    for _ in range(eighths // 2):
        z = z.over_i()
    return z


def _prime_butterfly(x: Sequence[Pair]) -> list[Pair]:
    """Bins `k` and `n - k` share their products, as do the points."""
    n, half = len(x), range(1, len(x) // 2 + 1)
    sums, differences = [x[j] + x[n - j] for j in half], [x[j] - x[n - j] for j in half]
    y = [sum(sums, x[0])] * n
    for k in half:
        roots = _roots(np.array(half) * k, n).tolist()
        even = sum((s.scaled(w.real) for s, w in zip(sums, roots, strict=True)), x[0])
        odd, *more = (d.scaled(w.imag) for d, w in zip(differences, roots, strict=True))
        turned = sum(more, odd).times_i()
        y[k], y[n - k] = even + turned, even - turned
    return y


def _dense(z: Pair) -> Pair:
    """The transform along axis 1, as one real matrix product."""
    outer, _, *rest = shape = z.re.shape
    radix, columns = _points(z.re), sizes.product(rest)
    roots = _roots(np.outer(np.arange(radix), np.arange(radix)), radix)
    matrix = np.block([[roots.real, roots.imag], [-roots.imag, roots.real]]).astype(z.re.dtype)
    rows = z.map(lambda part: part.reshape((outer, radix, columns)).permute((0, 2, 1)))
    left = pairs.stacked(rows, 2).reshape((outer * columns, 2 * radix))
    product = build.matmul(left, build.weight(matrix)).reshape((outer, columns, 2, radix))
    return pairs.unstacked(product, 2).map(lambda part: part.permute((0, 2, 1)).reshape(shape))


def _bluestein(z: Pair) -> Pair:
    """The transform as a convolution with a chirp, through transforms of a smooth length."""
    n, dtype = _points(z.re), z.re.dtype
    padded = _smooth_length(2 * n - 1)
    chirp = _roots(np.arange(n) ** 2 % (2 * n), 2 * n)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * n + 1), chirp[:0:-1]]).conj()
    weights = _table(chirp, dtype)
    spectrum = _forward((z * weights).map(lambda part: fit_axis(part, 1, 0, padded)))
    convolved = _backward(spectrum * _table(np.fft.fft(kernel, norm="forward"), dtype))
    return convolved.map(lambda part: build.narrow(part, 1, 0, n)) * weights


def _smooth_length(least: int) -> int:
    """A length from `least` up that takes few passes."""
    lengths = (odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7, 9, 15))
    return min(lengths, key=lambda length: length * len(_radices(length)))


def _mirrored(z: Pair, start: int, count: int) -> Pair:
    return z.map(lambda part: reverse_axis(build.narrow(part, 1, start, count), 1))


def _real_forward(x: Value) -> Pair:
    """An even length is packed into a complex signal of half the length."""
    outer, _, inner = x.shape
    n, half = _points(x), _points(x) // 2
    if n % 2:
        spectrum = _forward(Pair(x, build.full(x.shape, 0, x.dtype)))
        spectrum = spectrum.map(lambda part: build.narrow(part, 1, 0, half + 1))
        return Pair(spectrum.re, _without_ends(spectrum.im, n))
    z = _forward(pairs.unstacked(x.reshape((outer, half, 2, inner)), 2))
    (even, odd), opposite = _entry(z, 1, 0), _mirrored(z, 1, half - 1).conjugate()
    z = z.map(lambda part: build.narrow(part, 1, 1, half - 1))
    twiddles = _table(-1j * _roots(np.arange(1, half), n), x.dtype)
    re, im = ((z + opposite) + (z - opposite) * twiddles).scaled(0.5)
    return Pair(build.concat([even + odd, re, even - odd], 1), pad_axis(im, 1, 1, 1))


def _real_backward(z: Pair, n: int) -> Value:
    outer, _, inner = z.re.shape
    half = n // 2
    z = Pair(z.re, _without_ends(z.im, n))
    if n % 2:
        rest = _mirrored(z, 1, half).conjugate()
        return _backward(Pair(*(build.concat(parts, 1) for parts in zip(z, rest, strict=True)))).re
    opposite = _mirrored(z, 1, half).conjugate()
    z = z.map(lambda part: build.narrow(part, 1, 0, half))
    twiddles = _table(1j * _roots(-np.arange(half), n), z.re.dtype)
    packed = _backward((z + opposite) + (z - opposite) * twiddles)
    return pairs.stacked(packed, 2).reshape((outer, n, inner))


def _without_ends(im: Value, n: int) -> Value:
    """Zero at the bins that are real for every real signal: 0, and `n / 2` if `n` is even."""
    position = build.iota(im.shape[1]).reshape((1, im.shape[1], 1))
    return build.select((position > 0) & (position < (n + 1) // 2), im, 0)
