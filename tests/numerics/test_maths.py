"""The maths functions: within 4 ulp everywhere, and exact where users count on it."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.dtypes import FLOAT32, FLOAT64
from fusion_mlir.ir.primitives import MATHS
from fusion_mlir.ir.values import elementwise
from tests.numerics.accuracy import arguments, true_values, ulp_errors
from tests.numerics.variants import (
    HOST,
    Cases,
    any_subnormal,
    each_variant,
    each_variant_exhaustively,
)
from tests.tiers import thorough

COUNT = 20_003

# NumPy's longdouble is the oracle for float64.
needs_long_double = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="no oracle")
each_wide_float = pytest.mark.parametrize(
    "dtype", [FLOAT32, pytest.param(FLOAT64, marks=[needs_long_double, thorough])], ids=str
)


def maths_cases(dtype):
    cases = Cases()
    for name in MATHS:
        cases.add(name, functools.partial(elementwise, name), *sample(name, dtype))
    return cases


def sample(name, dtype):
    return _sample(name if name in ("pow", "atan2", "hypot") else "exp", dtype)


@functools.cache
def _sample(name, dtype):
    if dtype in dtypes.HALVES and name == "exp":
        return [np.arange(2**16, dtype=np.uint16).view(dtype)]
    return arguments(name, dtype, 2**16 if dtype in dtypes.HALVES else COUNT)


@functools.cache
def truth(name, dtype):
    return true_values(name, sample(name, dtype))


def worst(label, found, true, arrays, variant, bound):
    """A line about the largest error, if it is beyond `bound`."""
    errors = ulp_errors(found, true)
    if variant.may_flush:
        errors[any_subnormal(found.dtype, true, *arrays)] = 0
    i = errors.argmax()
    line = f"{label}{[x[i] for x in arrays]} gave {found[i]}, {errors[i]:.2f} ulp from {true[i]}"
    return [line] if errors[i] > bound else []


def check_errors(variant, dtype, bound):
    cases, faults = maths_cases(dtype), []
    for name, found in variant.run(cases.graph, cases.inputs).items():
        faults += worst(name, found, truth(name, dtype), cases.operands[name], variant, bound)
    assert not faults, "\n".join(faults)


@each_variant
@each_wide_float
def test_error_is_within_four_ulp(variant, dtype):
    check_errors(variant, dtype, 4)


@thorough
@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=str)
def test_every_16_bit_float_is_nearly_correctly_rounded(dtype):
    check_errors(HOST, dtype, 0.501)


@thorough
@each_variant_exhaustively
@each_wide_float
def test_constant_powers(variant, dtype):
    [x] = sample("exp", dtype)
    cases, exponents = Cases(), (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4, 5, 1.5)
    for exponent in exponents:
        cases.add(f"pow {exponent}", lambda x, y=exponent: elementwise("pow", x, y), x)
    results, faults = variant.run(cases.graph, cases.inputs), []
    for exponent, (label, found) in zip(exponents, results.items(), strict=True):
        true = true_values("pow", [x, np.full_like(x, exponent)])
        faults += worst(label, found, true, [x], variant, 4)
    assert not faults, "\n".join(faults)


@thorough
@each_variant_exhaustively
@each_wide_float
def test_results_that_users_expect_exactly(variant, dtype):
    n = np.arange(1, 241)
    digits, side = n % 11, n - 120
    expectations = {
        "exp": ([0 * n], 1),
        "exp2": ([side], 2.0**side),
        "log2": ([2.0**side], side),
        "log10": ([10**digits], digits),
        "cbrt": ([side**3], side),
        "pow": ([side // 8, n % 7], (side // 8) ** (n % 7)),
        "hypot": ([3 * n, -4 * n], 5 * n),
        "cos": ([0 * n], 1),
        "cosh": ([0 * n], 1),
        "erf": ([(-1) ** n * (5 + n)], (-1) ** n),
        "tanh": ([(-1) ** n * (19 + n)], (-1) ** n),
    }
    cases = Cases()
    for name, (arrays, _) in expectations.items():
        cases.add(name, functools.partial(elementwise, name), *(x.astype(dtype) for x in arrays))
    for name, found in variant.run(cases.graph, cases.inputs).items():
        np.testing.assert_array_equal(found, expectations[name][1], err_msg=name)


@thorough
@each_wide_float
def test_exp_after_subtracting_the_maximum_has_the_same_bits(dtype):
    """The compiler knows that this argument is not positive, and takes a shorter way."""
    x = -abs(sample("exp", dtype)[0])
    rows = np.stack([x, np.zeros_like(x)], axis=1)
    cases = Cases()
    cases.add("plain", lambda x: elementwise("exp", x), x)
    cases.add("shifted", lambda x: elementwise("exp", x - build.reduce(x, [1], "max")), rows)
    results = HOST.run(cases.graph, cases.inputs)
    np.testing.assert_array_equal(results["shifted"][:, 0], results["plain"])


@thorough
@each_wide_float
def test_bounded_functions_never_pass_one(dtype):
    x = np.linspace(-20, 20, 2_000_001, dtype=dtype)
    cases = Cases()
    for name in ("erf", "tanh", "sin", "cos"):
        cases.add(name, functools.partial(elementwise, name), x)
    for name, found in HOST.run(cases.graph, cases.inputs).items():
        assert abs(found).max() <= 1, name


@thorough
def test_coefficients_are_current():
    script = Path(__file__).parents[2] / "tools/derive_coefficients.py"
    subprocess.run([sys.executable, script, "--check"], check=True)
