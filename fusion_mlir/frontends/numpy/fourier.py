"""`np.fft`, and the same transforms in `scipy.fft`."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion_mlir.errors import ArgumentError, AxisError, DTypeError
from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.frontends.numpy.arguments import array
from fusion_mlir.frontends.numpy.table import Aliasing, Order, implements, refusal
from fusion_mlir.frontends.numpy.ufuncs import apply
from fusion_mlir.frontends.numpy.validation import require
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.pairs import Pair
from fusion_mlir.ir.values import Value, from_parts
from fusion_mlir.ops import fourier


class _Real(enum.Enum):
    """Which side of a transform is real. The other then holds half of the last axis's bins."""

    NEITHER = enum.auto()
    INPUT = enum.auto()
    OUTPUT = enum.auto()


# For each transform: its real side, and whether it is an inverse one.
_TRANSFORMS = {
    "fft": (_Real.NEITHER, False),
    "ifft": (_Real.NEITHER, True),
    "rfft": (_Real.INPUT, False),
    "irfft": (_Real.OUTPUT, True),
    "hfft": (_Real.OUTPUT, False),
    "ihfft": (_Real.INPUT, True),
}


def _length(x: Value, axis: int, n: Any, *, of_half: bool) -> int:
    default = 2 * (x.shape[axis] - 1) if of_half else x.shape[axis]
    length = arguments.static_size(default if n is None else arguments.size(n), "an FFT")
    if length < 1:
        raise ArgumentError(f"invalid number of FFT data points ({length}) specified")
    return length


def _factor(norm: Any, points: int, inverse: bool) -> float:
    if norm not in (None, "backward", "ortho", "forward"):
        raise ArgumentError(f'norm must be "backward", "ortho" or "forward", not {norm!r}')
    if norm == "ortho":
        return 1 / math.sqrt(points)
    return 1 / points if inverse != (norm == "forward") else 1


def _transform(name: str, x: Value, axes: Sequence[int], counts: Sequence[Any], norm: Any) -> Value:
    """Along each of `axes`, with that many points; None stands for the default."""
    real, inverse = _TRANSFORMS[name]
    if real is _Real.INPUT and x.is_complex:
        raise DTypeError(f"{name} takes a real array, not {x.dtype}")
    if not axes:
        if real is not _Real.NEITHER:
            raise AxisError(f"{name} needs at least one axis")
        return x
    steps = [
        (axis, _length(x, axis, n, of_half=real is _Real.OUTPUT and number == len(axes)))
        for number, (axis, n) in enumerate(zip(axes, counts, strict=True), 1)
    ]
    factor = _factor(norm, math.prod(length for _, length in steps), inverse)
    x = arguments.inexact(x)
    x = x.astype(dtypes.accumulator(x.dtype))
    z, last = Pair(x.real, x.imag), steps.pop()
    if real is _Real.INPUT:
        z = Pair(*fourier.rfft(x, *last))
        z = z.conjugate() if inverse else z
    elif real is _Real.NEITHER:
        steps.append(last)
    for axis, length in steps if real is _Real.OUTPUT else reversed(steps):
        z = fourier.fft(*z, axis, length, inverse=inverse)
    if real is _Real.OUTPUT:
        return fourier.real_samples(z if inverse else z.conjugate(), *last) * factor
    return from_parts(*z.scaled(factor))


def _axes_and_counts(x: Value, s: Any, axes: Any) -> tuple[list[int], list[Any]]:
    counts = None if s is None else arguments.listed(s)
    if axes is None:
        axes = range(-(x.ndim if counts is None else len(counts)), 0)
    positions = [arguments.axis(axis, x.ndim) for axis in arguments.listed(axes)]
    if counts is None:
        return positions, [None] * len(positions)
    if len(counts) != len(positions):
        raise ArgumentError("s and axes have different lengths")
    pairs = zip(positions, counts, strict=True)
    return positions, [x.shape[axis] if n is not None and n == -1 else n for axis, n in pairs]


def _register(name: str, suffix: str, default_axes: Any) -> None:
    def by_numpy(a: Any, s: Any, axes: Any, norm: Any, out: Any) -> Value:
        x = array(a)
        if suffix:
            result = _transform(name, x, *_axes_and_counts(x, s, axes), norm)
        else:
            result = _transform(name, x, [arguments.axis(axes, x.ndim)], [s], norm)
        if out is not None:
            arguments.check_cast(result.dtype, out.dtype, "same_kind")
        keeps_half = x.dtype == dtypes.FLOAT16 and not result.is_complex
        is_one_step = not suffix or len(_axes_and_counts(x, s, axes)[0]) == 1
        return result.astype(x.dtype) if keeps_half and is_one_step else result

    def by_scipy(x: Any, s: Any, axes: Any, norm: Any, plan: Any) -> Value:
        if plan is not None:
            raise refusal("a precomputed plan", "leave it out")
        value = array(x)
        if not suffix:
            return _transform(name, value, [arguments.axis(axes, value.ndim)], [s], norm)
        positions, counts = _axes_and_counts(value, s, axes)
        return _transform(name, value, arguments.axes(positions, value.ndim), counts, norm)

    def numpy_1d(a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None) -> Value:
        return by_numpy(a, n, axis, norm, out)

    def numpy_nd(
        a: Any, s: Any = None, axes: Any = default_axes, norm: Any = None, out: Any = None
    ) -> Value:
        return by_numpy(a, s, axes, norm, out)

    def scipy_1d(
        x: Any, n: Any = None, axis: Any = -1, norm: Any = None, overwrite_x: Any = False,
        workers: Any = None, *, plan: Any = None,
    ) -> Value:  # fmt: skip
        return by_scipy(x, n, axis, norm, plan)

    def scipy_nd(
        x: Any, s: Any = None, axes: Any = default_axes, norm: Any = None,
        overwrite_x: Any = False, workers: Any = None, *, plan: Any = None,
    ) -> Value:  # fmt: skip
        return by_scipy(x, s, axes, norm, plan)

    implements(f"fft.{name}{suffix}")(numpy_nd if suffix else numpy_1d)
    implements(f"scipy.fft.{name}{suffix}", order=Order.ROWS)(scipy_nd if suffix else scipy_1d)


for _name in _TRANSFORMS:
    for _suffix, _axes in (("", None), ("2", (-2, -1)), ("n", None)):
        _register(_name, _suffix, _axes)


def _shifted(x: Any, axes: Any, sign: int) -> Value:
    value = array(x)
    for axis in range(value.ndim) if axes is None else arguments.listed(axes):
        axis = arguments.axis(axis, value.ndim)
        length = value.shape[axis]
        cut = length // 2 if sign < 0 else length - length // 2
        halves = build.narrow(value, axis, cut, length - cut), build.narrow(value, axis, 0, cut)
        value = build.conform(build.concat(halves, axis), value.shape)
    return value


@implements("fft.fftshift", "scipy.fft.fftshift", aliasing=Aliasing.ARRAY)
def fftshift(x: Any, axes: Any = None) -> Value:
    return _shifted(x, axes, 1)


@implements("fft.ifftshift", "scipy.fft.ifftshift", aliasing=Aliasing.ARRAY)
def ifftshift(x: Any, axes: Any = None) -> Value:
    return _shifted(x, axes, -1)


def _frequencies(n: Any, d: Any, *, is_real: bool) -> Value:
    if arguments.weak_type(n) in (float, complex):
        raise ArgumentError("n should be an integer")
    [count] = arguments.shape(n)
    bins = build.iota(count // 2 + 1 if is_real else count)
    bins = bins if is_real else build.select(bins < (count + 1) // 2, bins, bins - count)
    span = apply(np.multiply, count, d)
    if arguments.weak_type(d):
        span = require(span.differs(0), span, "float division by zero", ZeroDivisionError)
    return apply(np.multiply, bins, apply(np.divide, 1.0, span))


@implements("fft.fftfreq", "scipy.fft.fftfreq")
def fftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Value:
    return _frequencies(n, d, is_real=False)


@implements("fft.rfftfreq", "scipy.fft.rfftfreq")
def rfftfreq(n: Any, d: Any = 1.0, device: Any = None) -> Value:
    return _frequencies(n, d, is_real=True)
