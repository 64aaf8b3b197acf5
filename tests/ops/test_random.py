"""The generator against published answers, and the distributions statistically."""

import numpy as np
import pytest
from scipy import stats

import fusion_mlir as fm
from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.graph import collect
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import constant
from fusion_mlir.ops import random
from tests.ops.running import run_together
from tests.reference import evaluate

COUNT = 50_000
UNLIKELY = 1e-4


def draw(distribution, dtype, *parameters, key=7):
    value = distribution(constant(key, dtypes.UINT64), [COUNT], np.dtype(dtype), *parameters)
    drawn = evaluate(collect({}, {"y": value}), {})["y"]
    assert drawn.dtype == dtype
    return drawn


@pytest.mark.parametrize(
    ("key", "counter", "answer"),
    [  # The known answers of Random123.
        (0, (0, 0), (0x6B200159, 0x99BA4EFE)),
        (2**64 - 1, (2**32 - 1, 2**32 - 1), (0x1CB996FC, 0xBB002BE7)),
        (0x03707344_13198A2E, (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry(key, counter, answer):
    words = (constant(word, dtypes.UINT32) for word in counter)
    first, second = random.threefry(constant(key, dtypes.UINT64), *words)
    assert tuple(evaluate(collect({}, {"a": first, "b": second}), {}).values()) == answer


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_floats(dtype):
    uniform = draw(random.uniform, dtype, -1.0, 0.5).astype(float)
    assert -1 <= uniform.min() <= uniform.max() < 0.5
    assert stats.kstest(uniform, stats.uniform(-1, 1.5).cdf).pvalue > UNLIKELY
    normal = draw(random.normal, dtype, 1.0, 3.0).astype(float)
    assert stats.kstest(normal, stats.norm(1, 3).cdf).pvalue > UNLIKELY


def test_the_upper_bound_is_excluded_despite_rounding():
    assert set(draw(random.uniform, "float32", 2.0**24, 2.0**24 + 4)) == {2**24, 2**24 + 2}
    assert set(draw(random.uniform, "float32", 3.0, 3.0)) == {3}


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("int8", -128, 128),
        ("int32", -3, 13),
        ("uint32", 0, 3 << 30),
        ("int64", -(1 << 62), 1 << 63),
        ("uint64", 0, 1 << 64),
    ],
)
def test_integers(dtype, low, high):
    offsets = draw(random.integers, dtype, low, high).astype(object) - low
    assert 0 <= offsets.min() <= offsets.max() < high - low
    for buckets in (offsets * 16 // (high - low), offsets % 16):
        assert stats.chisquare(np.bincount(buckets.astype(int), minlength=16)).pvalue > UNLIKELY


def test_bernoulli():
    assert stats.binomtest(draw(random.bernoulli, "bool", 0.3).sum(), COUNT, 0.3).pvalue > UNLIKELY
    assert draw(random.bernoulli, "int8", 1.0).all()
    assert not draw(random.bernoulli, "float32", 0.0).any()


def test_neighbours_and_neighbouring_keys_are_independent():
    first, second = (draw(random.uniform, "float64", key=key) for key in (0, 1))
    assert stats.pearsonr(first, second).pvalue > UNLIKELY
    assert stats.pearsonr(first[1:], first[:-1]).pvalue > UNLIKELY


@pytest.mark.parametrize(
    ("distribution", "arguments"),
    [
        (random.uniform, ["int32"]),
        (random.integers, ["int8", 0, 129]),
        (random.integers, ["int8", 3, 3]),
        (random.bernoulli, ["bool", 1.5]),
    ],
)
def test_refused(distribution, arguments):
    with pytest.raises(fm.FusionError):
        draw(distribution, *arguments)


def test_compiled_bits_are_the_same_for_fixed_and_symbolic_sizes():
    key = build.placeholder(TensorSpec((), "uint64"))
    like = build.placeholder(TensorSpec("n", "bool"))
    outputs = {"fixed": random.bits(key, [COUNT]), "free": random.bits(key, [sizes.symbol("n")])}
    inputs = {"key": np.array(7, np.uint64), "like": np.zeros(COUNT, bool)}
    [results] = run_together([(collect({"key": key, "like": like}, outputs), inputs)], "fused")
    for result in results.values():
        np.testing.assert_array_equal(result, draw(random.bits, "uint32"))
