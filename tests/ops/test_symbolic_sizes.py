"""One compile with symbolic sizes serves every size that fits, and refuses the others."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fusion_mlir as fm
from tests.runtime.helpers import require

pytestmark = [pytest.mark.thorough, pytest.mark.parametrize("device", ["cpu", "vulkan", "cuda"])]

KERNEL = np.arange(54, dtype=np.float32).reshape(3, 2, 3, 3) % 5 - 2


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(0).integers(-8, 8, shape).astype(np.float32)


def compiled(device, function, *shapes):
    require(device)
    graph = fm.record(function, *(fm.TensorSpec(shape, "float32") for shape in shapes))
    return fm.compile(graph, "cpu-host" if device == "cpu" else device)


def assert_same(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def rearranged(x, y):
    both = np.concatenate([x, y])
    return (
        both.reshape(-1, 2) + 1,
        both[1:, ::-1][::2],
        both[-2:, 1:-1] * 2,
        np.pad(x, 1).T,
        both.sum(axis=0),
        np.cumsum(y, axis=1),
        x @ y.T,
    )


def test_views_joins_and_sums(device):
    model = compiled(device, rearranged, ("m", "k"), ("n", "k"))
    for m, n, k in [(0, 0, 0), (0, 2, 1), (1, 1, 1), (1, 0, 2), (3, 2, 0), (4, 2, 3), (67, 33, 70)]:
        x, y = whole_numbers(m, k), whole_numbers(n, k)[::-1]
        assert_same(model(x, y), rearranged(x, y))
    with pytest.raises(ValueError, match=r"do not fit: .* k = 3, m = 1, n = 2"):
        model(whole_numbers(1, 3), whole_numbers(2, 3))
    with pytest.raises(ValueError, match=r"'y' has shape \(2, 4\), but \(n, k\) is expected"):
        model(whole_numbers(2, 2), whole_numbers(2, 4))


def test_convolution_and_pooling(device):
    def filtered(x):
        y = fm.ops.conv2d(x, KERNEL, stride=(1, 2), padding=1)
        return y, fm.ops.max_pool2d(y, (2, 1), 1), fm.ops.avg_pool2d(x, (2, 1))

    def expected(x):
        windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
        y = np.einsum("nchwij,ocij->nohw", windows[:, :, :, ::2], KERNEL)
        return y, np.maximum(y[:, :, 1:], y[:, :, :-1]), (x[:, :, :-1:2] + x[:, :, 1::2]) / 2

    model = compiled(device, filtered, ("batch", 2, "height", "width"))
    for batch, height, width in [(0, 4, 4), (1, 2, 1), (2, 3, 2), (1, 9, 33), (3, 40, 71)]:
        x = whole_numbers(batch, 2, height, width)
        assert_same(model(x), expected(x))
    for height, width in [(1, 4), (4, 0)]:
        with pytest.raises(ValueError, match="do not fit"):
            model(whole_numbers(1, 2, height, width))
