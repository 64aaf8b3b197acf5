"""Edges at which fusing compilers have gone wrong, through `fm.jit` and lazy tensors."""

import numpy as np
import pytest

import fusion_mlir as fm
from tests.jit.helpers import Both, assert_same
from tests.runtime.helpers import run_python


def test_a_nan_wins_at_every_position_of_every_short_length():
    both = Both(lambda x: (x.max(), x.min(), x.argmax()))
    for length in range(1, 34):
        for position in range(length):
            both(np.where(np.arange(length) == position, np.nan, np.arange(length) % 5))


def test_empty_reductions_and_slices():
    def function(z, x):
        return z.sum(1), z.prod(1), z.mean(1), np.pad(x[3:1], 1)

    found = fm.jit(function)(np.zeros((3, 0)), np.arange(5))
    assert_same(found, (np.zeros(3), np.ones(3), np.full(3, np.nan), np.zeros(2, int)))
    with pytest.raises(ValueError, match="test_edges"):
        fm.jit(lambda z: z.max(1))(np.zeros((3, 0)))


def test_a_value_is_used_inside_and_after_a_fusion():
    h = fm.asarray([1, 2]) + 1
    y = h * h
    assert (y.tolist(), h.tolist()) == ([4, 9], [2, 3])


def test_draws_are_neither_merged_nor_repeated():
    def function():
        a, b = fm.random.uniform(size=1000), fm.random.uniform(size=1000)
        return a - b, a - a, a[:, None] + np.zeros((1000, 4))

    apart, same, spread = fm.jit(function)()
    assert apart.any() and not same.any()
    assert (spread == spread[:, :1]).all() and len(np.unique(spread)) > 900


def test_the_import_loads_nothing_heavy():
    source = (
        "print([m for m in ('iree', 'scipy', 'torch', 'onnx', 'ml_dtypes') if m in sys.modules])"
    )
    assert run_python(source) == "[]\n"
