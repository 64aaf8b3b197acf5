"""Burn's operations written out in NumPy, one output position at a time, in float64."""

import itertools
import math

import numpy as np

erf = np.vectorize(math.erf)


def adjoint(forward, shape, gradient):
    """The transpose of a linear map, applied to `gradient`, one basis vector at a time."""
    basis = np.eye(math.prod(shape)).reshape(-1, *shape)
    return np.array([np.vdot(forward(unit), gradient) for unit in basis]).reshape(shape)


def derivative(function, x, step=1e-5):
    return (function(x + step) - function(x - step)) / (2 * step)


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _each(option, x):
    return np.broadcast_to(option, x.ndim - 2)


def _cells(tap, count, stride, dilation):
    """The cells of the padded input that one tap meets."""
    axes = zip(np.multiply(tap, dilation), count, stride, strict=True)
    return (..., *(slice(start, start + (m - 1) * s + 1, s) for start, m, s in axes))


def conv(x, weight, bias=None, *, stride=1, padding=0, dilation=1, groups=1):
    stride, dilation = _each(stride, x), _each(dilation, x)
    pairs = padding if np.ndim(padding) == 2 else [(p, p) for p in _each(padding, x)]
    x = np.pad(x, [(0, 0), (0, 0), *pairs])
    count = (x.shape[2:] - dilation * (np.array(weight.shape[2:]) - 1) - 1) // stride + 1
    x, w = x.reshape(len(x), groups, -1, *x.shape[2:]), np.stack(np.split(weight, groups))
    out = sum(
        np.einsum("ngc...,goc->ngo...", x[_cells(tap, count, stride, dilation)], w[..., *tap])
        for tap in np.ndindex(weight.shape[2:])
    )
    return _biased(out.reshape(len(x), -1, *count), bias)


def conv_transpose(
    x, weight, bias=None, *, stride=1, padding=0, padding_out=0, dilation=1, groups=1
):
    stride, padding, dilation = (_each(option, x) for option in (stride, padding, dilation))
    count, kernel = np.array(x.shape[2:]), np.array(weight.shape[2:])
    full = (count - 1) * stride + dilation * (kernel - 1) + 1 + padding_out
    x, w = x.reshape(len(x), groups, -1, *count), np.stack(np.split(weight, groups))
    out = np.zeros((len(x), groups, weight.shape[1], *full))
    for tap in np.ndindex(*kernel):
        out[_cells(tap, count, stride, dilation)] += np.einsum(
            "ngc...,gco->ngo...", x, w[..., *tap]
        )
    cropped = out[..., *(slice(p, n - p) for p, n in zip(padding, full, strict=True))]
    return _biased(cropped.reshape(len(x), -1, *cropped.shape[3:]), bias)


def deform_conv(
    x, offset, weight, mask=None, bias=None, *, weight_groups=1, offset_groups=1, **how
):
    defaults = {"stride": 1, "padding": 0, "dilation": 1}
    stride, padding, dilation = (_each(how.get(name, n), x) for name, n in defaults.items())
    (batch, channels, *space), count, kernel = x.shape, offset.shape[2:], weight.shape[2:]
    offset = offset.reshape(batch, offset_groups, *kernel, 2, *count)
    columns = np.zeros((batch, offset_groups, channels // offset_groups, *kernel, *count))
    planes = x.reshape(*columns.shape[:3], *space)
    for n, g, i, j, row, column in np.ndindex(batch, offset_groups, *kernel, *count):
        at = (
            stride * (row, column)
            + dilation * (i, j)
            - padding
            + offset[n, g, i, j, :, row, column]
        )
        tents = [np.maximum(1 - abs(p - np.arange(s)), 0) for p, s in zip(at, space, strict=True)]
        columns[n, g, :, i, j, row, column] = planes[n, g] @ tents[1] @ tents[0]
    if mask is not None:
        columns = columns * mask.reshape(batch, offset_groups, 1, *kernel, *count)
    grouped = columns.reshape(batch, weight_groups, -1, *kernel, *count)
    out = np.einsum("ngcijhw,gocij->ngohw", grouped, np.stack(np.split(weight, weight_groups)))
    return _biased(out.reshape(batch, -1, *count), bias)


def ctc(log_probs, targets, input_lengths, target_lengths, blank=0):
    """The losses, and how likely each class is at each step, by listing every path."""
    losses, posterior = np.zeros(len(targets)), np.zeros(log_probs.shape)
    for n, steps in enumerate(input_lengths):
        for path in np.ndindex((log_probs.shape[2],) * steps):
            spelled = [label for label, _ in itertools.groupby(path) if label != blank]
            if spelled == targets[n, : target_lengths[n]].tolist():
                cells = np.arange(steps), n, np.array(path, int)
                losses[n] += (likelihood := np.exp(log_probs[cells].sum()))
                posterior[cells] += likelihood
    return -np.log(losses), posterior / losses[:, None]


def _biased(x, bias):
    return x if bias is None else x + bias.reshape(-1, *[1] * (x.ndim - 2))


def _windows(x, kernel_size, stride, padding, dilation, ceil_mode):
    """For each axis and window: the real cells, and how many cells lie in the padded input."""
    options = [_each(option, x) for option in (kernel_size, stride, padding, dilation)]
    axes = []
    for n, k, s, p, d in zip(x.shape[2:], *options, strict=True):
        count = (math.ceil if ceil_mode else math.floor)((n + 2 * p - d * (k - 1) - 1) / s) + 1
        cells = [np.arange(k) * d + i * s - p for i in range(count)]
        axes.append([(c[(c >= 0) & (c < n)], (c < n + p).sum()) for c in cells])
    return axes


def _per_window(x, axes, summary):
    results = [
        summary(x[..., *np.ix_(*(cells for cells, _ in window))].reshape(*x.shape[:2], -1), window)
        for window in itertools.product(*axes)
    ]
    return np.stack(results, -1).reshape(*x.shape[:2], *map(len, axes))


def avg_pool(x, kernel_size, stride, padding, count_include_pad, ceil_mode):
    def average(cells, window):
        count = math.prod(n for _, n in window) if count_include_pad else cells.shape[-1]
        return cells.sum(-1) / max(count, 1)

    return _per_window(x, _windows(x, kernel_size, stride, padding, 1, ceil_mode), average)


def max_pool(x, kernel_size, stride, padding, dilation, ceil_mode):
    places = np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:])

    def first(cells, window):
        named = places[np.ix_(*(real for real, _ in window))].ravel()
        return named[cells.argmax(-1)] if named.size else np.full(x.shape[:2], -1)

    axes = _windows(x, kernel_size, stride, padding, dilation, ceil_mode)
    peaks = _per_window(x, axes, lambda cells, _: cells.max(-1, initial=-np.inf))
    return peaks, _per_window(x, axes, first)


def picked(x, indices):
    """The cells of each plane at `indices`, and 0 for -1."""
    planes = np.pad(x.reshape(*x.shape[:2], -1), [(0, 0), (0, 0), (0, 1)])
    return np.take_along_axis(planes, indices.reshape(*x.shape[:2], -1), 2).reshape(indices.shape)


def _resampled(x, sizes, matrix):
    for axis, m in enumerate(sizes, 2):
        x = np.moveaxis(np.tensordot(matrix(x.shape[axis], m), x, (1, axis)), 0, axis)
    return x


def adaptive_avg_pool(x, output_size):
    def matrix(n, m):
        bins = np.array(
            [[i * n // m <= j < -(-(i + 1) * n // m) for j in range(n)] for i in range(m)]
        )
        return bins / bins.sum(1, keepdims=True)

    return _resampled(x, output_size, matrix)


def _cubic(t, a=-0.75):
    t = abs(t)
    return (a + 2) * t**3 - (a + 3) * t**2 + 1 if t < 1 else a * (t**3 - 5 * t**2 + 8 * t - 4)


def interpolate(x, output_size, mode, align_corners):
    def row(i, n, m):
        at = i * (n - 1) / max(m - 1, 1) if align_corners else (i + 0.5) * n / m - 0.5
        cell, weights = math.floor(at), np.zeros(n)
        if mode.startswith("Nearest"):
            weights[int(i * (n / m)) if mode == "Nearest" else int((i + 0.5) * n / m)] = 1
        elif mode == "Bilinear":
            weights = np.maximum(1 - abs(np.clip(at, 0, n - 1) - np.arange(n)), 0)
        elif mode == "Bicubic":
            for j in range(cell - 1, cell + 3):
                weights[min(max(j, 0), n - 1)] += _cubic(at - j)
        else:
            for j in range(max(cell - 2, 0), min(cell + 4, n)):
                weights[j] = np.sinc(at - j) * np.sinc((at - j) / 3)
        return weights / weights.sum()

    return _resampled(x, output_size, lambda n, m: np.array([row(i, n, m) for i in range(m)]))


def grid_sample(x, grid, mode, padding_mode, align_corners):
    def weights(coordinate, n):
        low, high = (0, n - 1) if align_corners else (-0.5, n - 0.5)
        at = low + (coordinate + 1) / 2 * (high - low)
        while padding_mode == "Reflection" and not low <= at <= high:
            at = 2 * (low if at < low else high) - at
        at = at if padding_mode == "Zeros" else np.clip(at, 0, n - 1)
        at = math.copysign(math.floor(abs(at) + 0.5), at) if mode == "Nearest" else at
        return np.maximum(1 - abs(at - np.arange(n)), 0)

    out = np.zeros((*x.shape[:2], *grid.shape[1:3]))
    for n, i, j in np.ndindex(grid.shape[:3]):
        across, down = grid[n, i, j]
        out[n, :, i, j] = weights(down, x.shape[2]) @ x[n] @ weights(across, x.shape[3])
    return out


def unfold4d(x, kernel_size, **options):
    taps = np.eye(x.shape[1] * math.prod(kernel_size)).reshape(-1, x.shape[1], *kernel_size)
    return conv(x, taps, **options).reshape(len(x), len(taps), -1)


def attention(q, k, v, mask=None, bias=None, *, scale=None, softcap=None, is_causal=False):
    scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    queries, keys = scores.shape[2:]
    visible = np.tri(queries, keys, keys - queries if is_causal else keys, bool)
    visible = visible if mask is None else visible & (mask == 0)
    weights = np.exp(scores + (0 if bias is None else bias)) * visible
    return weights / np.maximum(weights.sum(3, keepdims=True), 1e-30) @ v


def scatter(x, places, values, combine):
    out = x.copy()
    for position in np.ndindex(values.shape):
        place = places(position)
        out[place] = combine(out[place], values[position])
    return out
