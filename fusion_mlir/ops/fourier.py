"""The Fourier transform of real signals whose length is a power of two, in O(n log n)."""

from __future__ import annotations

import math

from fusion_mlir.errors import ArgumentError
from fusion_mlir.ir import build
from fusion_mlir.ir.dtypes import FLOATS
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import along, fit_axis, reverse_axis, widened
from fusion_mlir.ops.movement import swap_dims
from fusion_mlir.ops.registry import operation


def _length(n: int | None, default: Size) -> int:
    length = default if n is None else checks.whole(n, "n", 1)
    if not isinstance(length, int) or length < 1 or length & (length - 1):
        raise ArgumentError(f"the length must be a fixed power of two, not {length}; give n")
    return length


def _transform(re: Value, im: Value, length: int) -> tuple[Value, Value]:
    """Stockham's algorithm along the last axis. Each stage is element-wise on views of the last.

    Before a stage, column `c` of `[bins, columns]` holds the transform of every `columns`-th
    sample from `c`. A butterfly combines columns `c` and `c + columns / 2`.
    """
    shape, bins = re.shape, 1
    signs = along(1 - 2 * build.iota(2, re.dtype), 1, 4)
    rows = re.size // length
    while bins < length:
        half = length // bins // 2
        re, im = (part.reshape((rows, 1, bins, 2 * half)) for part in (re, im))
        angles = along(build.iota(bins, re.dtype) * (-math.pi / bins), 2, 4)
        cos, sin = elementwise("cos", angles) * signs, elementwise("sin", angles) * signs
        even_re, even_im = (build.narrow(part, 3, 0, half) for part in (re, im))
        odd_re, odd_im = (build.narrow(part, 3, half, half) for part in (re, im))
        re, im = even_re + (odd_re * cos - odd_im * sin), even_im + (odd_re * sin + odd_im * cos)
        bins *= 2
    return re.reshape(shape), im.reshape(shape)


@operation(FLOATS)
def rfft(signal: Value, dim: int, n: int | None = None) -> tuple[Value, Value]:
    """The real and imaginary parts of `n / 2 + 1` bins. `n` cuts the signal, or adds zeros."""
    axis, last = checks.axis(signal, dim), signal.ndim - 1
    length = _length(n, signal.shape[axis])
    samples = fit_axis(swap_dims(widened(signal), axis, last), last, 0, length)
    re, im = (
        swap_dims(build.narrow(part, last, 0, length // 2 + 1), axis, last).astype(signal.dtype)
        for part in _transform(samples, build.full(samples.shape, 0, samples.dtype), length)
    )
    return re, im


@operation(FLOATS)
def irfft(input_re: Value, input_im: Value, dim: int, n: int | None = None) -> Value:
    """The inverse of `rfft`: `n` samples, by default `2 * (bins - 1)`."""
    checks.same_dtype(input_re, input_im)
    axis, last = checks.axis(input_re, dim), input_re.ndim - 1
    length = _length(n, 2 * (input_re.shape[axis] - 1))
    re, im = (
        fit_axis(swap_dims(widened(part), axis, last), last, 0, length // 2 + 1)
        for part in (input_re, checks.shaped(input_im, input_re.shape, "input_im"))
    )

    def mirrored(part: Value) -> Value:
        return reverse_axis(build.narrow(part, last, 1, (length - 1) // 2), last)

    # The forward transform of the conjugate spectrum is the conjugate of the inverse one.
    conjugate = build.concat([re, mirrored(re)], last), build.concat([-im, mirrored(im)], last)
    samples = _transform(*conjugate, length)[0] * (1 / length)
    return swap_dims(samples, axis, last).astype(input_re.dtype)
