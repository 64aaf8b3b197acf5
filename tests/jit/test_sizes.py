"""An axis becomes symbolic once it has varied."""

import math

import numpy as np
import pytest

import fusion_mlir as fm
from tests.jit.helpers import Both, compiling_at_most


def ramp(*shape):
    return np.arange(math.prod(shape), dtype=np.float64).reshape(shape)


def test_sizes_that_are_equal_by_chance_are_not_tied():
    both = Both(lambda x: (x * 2).sum(axis=1))
    with compiling_at_most(4):
        for shape in ((4, 4), (4, 7), (1, 7), (5, 5), *((rows, 7) for rows in range(2, 202))):
            both(ramp(*shape))


def test_a_size_of_one_still_broadcasts_and_a_mismatch_is_an_error():
    both = Both(lambda x, y: x + y)
    for first, second in ((2, 2), (3, 3), (4, 4), (4, 1), (0, 0)):
        both(ramp(first), ramp(second))
    with pytest.raises(ValueError, match=r"\(4,\) and \(5,\)"):
        both.jitted(ramp(4), ramp(5))


def test_sizes_serve_as_numbers_and_in_shapes():
    def function(x):
        n = len(x)
        out = np.zeros(2 * n)
        out[n:] = x / n * math.sqrt(n) + np.arange(n)
        return out.reshape(n, 2)[: n // 2], x[-1] * np.sqrt(x.size), n, x.shape

    both = Both(function)
    with compiling_at_most(2):
        for n in (4, 5, 6, 9, 30):
            both(ramp(n))


def test_branches_and_loops_on_a_size():
    both = Both(lambda x: ("long" if len(x) > 4 else "short", sum(range(x.shape[0]))))
    for n in (2, 3, 5, 4, 8, 3):
        both(ramp(n))


def test_slices_that_clamp_at_some_sizes():
    both = Both(lambda x: x[2:5] + 1)
    for n in (8, 9, 4, 3, 20):
        both(ramp(n))


@pytest.mark.thorough
def test_windows_with_varying_sizes():
    kernel = ramp(2, 1, 3, 3)

    def function(x):
        return fm.ops.max_pool2d(fm.ops.conv2d(x, kernel, padding=1, stride=2), 2)

    jitted = fm.jit(function)
    for shape in ((2, 1, 8, 8), (3, 1, 9, 11), (4, 1, 12, 7)):
        np.testing.assert_array_equal(jitted(ramp(*shape)), np.asarray(function(ramp(*shape))))


def test_windows_and_convolutions_on_sizes_that_vary():
    weight = np.arange(8, dtype=np.float32).reshape(2, 2, 2)

    def smoothed(x):
        wide = fm.ops.conv_transpose1d(fm.ops.conv1d(x, weight), weight, stride=2)
        return np.lib.stride_tricks.sliding_window_view(wide, 3, axis=2).sum(-1)

    jitted = fm.jit(smoothed)
    for length in (9, 12, 31, 3):
        x = np.arange(2 * length, dtype=np.float32).reshape(1, 2, length)
        np.testing.assert_array_equal(jitted(x), fm.jit(smoothed, fuse=False)(x))
