"""Python numbers and NumPy scalars are run-time arguments, until their value is needed."""

import math

import numpy as np
import pytest

import fusion_mlir as fm
from tests.jit.helpers import Both, X, assert_same, compiling_at_most, tracing_exactly


def test_equal_numbers_of_different_types_are_told_apart():
    scale = Both(lambda x, k: x * k)
    for k in (2, 2.0, 1, 1.0, True, 2, np.float32(2), np.int8(2)):
        scale(np.int8([100, 50]), k)


def test_the_square_of_booleans_has_the_dtype_of_a_literal_power():
    power = Both(lambda x, k: (x > 0) ** k)
    for k in (3, 2, 20):
        power(X, k)


def test_a_thousand_floats_compile_once():
    update = fm.jit(lambda w, g, rate, decay: w - (rate * decay) * g)
    with compiling_at_most(1), tracing_exactly(1):
        for step in range(1000):
            assert_same(update(X, X, step / 7, 0.9), X - (step / 7 * 0.9) * X)


@pytest.mark.parametrize(
    "formula",
    [
        lambda k: math.sqrt(k) + math.pi * math.sin(k),
        lambda k: float(int(k) // 2 + round(k) % 3),
        lambda k: max(k, 0.1) ** 2 + abs(-k),
        lambda k: divmod(k, 0.3)[1] + math.floor(k),
        lambda k: np.exp(-k) * np.float32(k),
        lambda k: np.clip(k, 2, 3) + np.sum([k, k]),
        lambda k: np.float64(tuple(k * n for n in range(3))[2]),
        lambda k: k if isinstance(k, float) and type(k) is float else None,
    ],
)
def test_arithmetic_among_numbers_is_replayed(formula):
    both = Both(lambda x, k: x * formula(k))
    with tracing_exactly(1):
        for k in (1.5, 2.25, 7.75):
            both(X, k)


def test_a_branch_guards_only_its_outcome():
    both = Both(lambda x, k: x * (k if k > 0 else -2 * k))
    with tracing_exactly(2):
        for k in (1.0, 2.0, -1.0, -3.0, 5.0):
            both(X, k)


def test_a_needed_value_joins_the_key():
    pick = Both(lambda x, n, k: (x * [k, 2 * k, 3 * k][n], f"{k}", list(range(n))))
    for n, k in ((0, 0.0), (0, -0.0), (2, 1.0), (0, 0.0), (np.int64(1), 1.0), (1, math.inf)):
        pick(X, n, k)


def test_errors_among_numbers_are_pythons():
    def scale(x, k):
        try:
            return x * (1 / k)
        except ZeroDivisionError:
            return x * k

    both = Both(scale)
    for k in (2.0, 0.0, 4.0, 0.0):
        both(X, k)
    unused = fm.jit(lambda x, k: (math.log(k), x * k)[1])
    unused(X, 1.0)
    with pytest.raises(ValueError, match=r"math domain|expected a positive"):
        unused(X, -1.0)


def test_a_result_may_change_type():
    power = Both(lambda k, n: k**n)
    for k, n in ((2, 2), (2, -1), (-8.0, 0.5), (4.0, 0.5)):
        power(k, n)


def test_an_integer_out_of_range_overflows():
    scale = fm.jit(lambda x, k: x * k)
    scale(np.int8([100, 50]), 2)
    with pytest.raises(OverflowError):
        scale(np.int8([100, 50]), 300)


def test_special_exponents_keep_numpys_results():
    x = np.array([-np.inf, -0.0, 4.0])
    power = Both(lambda x, p: x**p)
    power(x, 0.5)
    power(x, 2)
    with compiling_at_most(1):
        for p in (0.3, 0.7, 1.3):
            np.testing.assert_allclose(power.jitted(x[2:], p), x[2:] ** p, rtol=1e-15)
    assert np.isnan(power(x, 0.5)[0])


def test_float64_is_not_demoted():
    assert fm.jit(lambda x: (x + 2.0**-40) - 1)(np.ones(1))[0] == 2.0**-40
