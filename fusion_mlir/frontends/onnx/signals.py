"""Fourier transforms. A last axis of 2 holds complex numbers, and one of 1 real ones."""

from __future__ import annotations

import numpy as np

from fusion_mlir.errors import AxisError, ShapeError
from fusion_mlir.frontends.numpy.shapes import expand_dims, moveaxis, need_rank
from fusion_mlir.frontends.onnx import known
from fusion_mlir.frontends.onnx.table import one_of, operator
from fusion_mlir.ir import build, dtypes, guards, pairs, sizes
from fusion_mlir.ir.pairs import Pair
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks, fourier
from fusion_mlir.ops.common import along, fit_axis, repeat_each, widened
from fusion_mlir.ops.movement import swap_dims

# Up to this length a transform is one matrix product, which beats the passes of an FFT.
_MAX_DENSE_LENGTH = 64


def _signal(x: Value) -> Value:
    one_of("the dtype of a signal", x.dtype, *dtypes.FLOATS)
    if known.static_size(need_rank(x, 2).shape[-1], "whether the signal is complex") not in (1, 2):
        raise ShapeError(f"the last axis of a signal must have size 1 or 2, got {x.shape}")
    return widened(x)


def _transform(
    x: Value, axis: int, length: int, window: Value | None = None, *, inverse: bool, onesided: bool
) -> Value:
    if checks.whole(length, "the length of a transform", 1) <= _MAX_DENSE_LENGTH:
        return _dense(x, axis, length, window, inverse, onesided)
    x = x if window is None else x * along(window, axis, x.ndim)
    last = x.ndim - 1
    re, im = (x.reshape(x.shape[:-1]), None) if x.shape[-1] == 1 else pairs.unstacked(x, last)
    if inverse and onesided:
        im = build.full(re.shape, 0, re.dtype) if im is None else im
        return expand_dims(fourier.irfft(re, im, axis, length), last)
    if inverse:
        signal = fourier.fft(re, im, axis, length, inverse=True)
        return pairs.stacked(signal.scaled(1 / length), last)
    if onesided and im is None:
        return pairs.stacked(Pair(*fourier.rfft(re, axis, length)), last)
    whole = pairs.stacked(fourier.fft(re, im, axis, length), last)
    return build.narrow(whole, axis, 0, length // 2 + 1) if onesided else whole


def _dense(
    x: Value, axis: int, length: int, window: Value | None, inverse: bool, onesided: bool
) -> Value:
    """Each row of the matrix is the transform of one part of one sample."""
    bins, parts = length // 2 + 1 if onesided else length, known.static_size(x.shape[-1], "parts")
    count = bins if inverse else length
    impulses = np.kron(np.eye(count), np.array([[1], [1j]])[:parts])
    if inverse and onesided:
        matrix = np.fft.irfft(impulses, length, norm="forward")[..., None]
    else:
        spectra = (
            np.fft.ifft(impulses, norm="forward") if inverse else np.fft.fft(impulses)[:, :bins]
        )
        matrix = np.stack([spectra.real, spectra.imag], -1)
    matrix[abs(matrix) < 1e-12] = 0  # As the imaginary part of a real signal's mean should be.
    samples = moveaxis(fit_axis(x, axis, 0, count), axis, -2)
    rows = samples.reshape((sizes.product(samples.shape[:-2]), count * parts))
    weights = build.weight(matrix.reshape(count * parts, -1).astype(x.dtype))
    if window is not None:
        weights = weights * along(repeat_each(window, 0, parts), 0, 2)
    product = build.matmul(rows, weights)
    product = product / length if inverse else product  # The matrix keeps its exact ones.
    return moveaxis(product.reshape((*samples.shape[:-2], *matrix.shape[1:])), -2, axis)


@operator("DFT")
def dft(
    x: Value,
    dft_length: Value | None = None,
    axis: Value | int | None = None,
    *,
    inverse: bool,
    onesided: bool,
) -> Value:
    signal = _signal(x)
    number = known.number(axis, "the axis") if isinstance(axis, Value) else axis
    chosen = checks.axis(x, -2 if number is None else number)
    if chosen == x.ndim - 1:
        raise AxisError("the last axis holds the parts of a number, and cannot be transformed")
    default = 2 * (x.shape[chosen] - 1) if inverse and onesided else x.shape[chosen]
    wanted = default if dft_length is None else known.size(dft_length, "dft_length")
    length = known.static_size(wanted, "the length of a transform")
    return _transform(signal, chosen, length, inverse=inverse, onesided=onesided).astype(x.dtype)


@operator("STFT")
def stft(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: bool,
) -> Value:
    """PyTorch's exporter leaves out the last axis of a real signal."""
    checks.same_dtype(signal, window)
    signal = signal.reshape((*signal.shape, 1)) if signal.ndim == 2 else signal
    checks.rank(signal, 3, "the signal")
    step = checks.whole(known.number(frame_step, "frame_step"), "frame_step", 1)
    default = signal.shape[1] if window is None else window.size
    wanted = default if frame_length is None else known.size(frame_length, "frame_length")
    length = known.static_size(wanted, "the length of a frame")
    message = f"a signal of {signal.shape[1]} samples is shorter than a frame of {length}"
    guards.require(length, "<=", signal.shape[1], message)
    frames = swap_dims(build.window(_signal(signal), 1, length, step), 2, 3)
    window = None if window is None else widened(checks.shaped(window, [length], "window"))
    spectra = _transform(frames, 2, length, window, inverse=False, onesided=onesided)
    return spectra.astype(signal.dtype)
