"""The special functions: their errors, their special values and their derivatives."""

import mpmath
import numpy as np
import pytest
import scipy.special

import fusion_mlir as fm
from tests.jit.interpreter import interpreting
from tests.numerics.special import TRUE, arguments, errors
from tests.tiers import tiered

# In ulp, as docs/numerics.md gives them.
BOUNDS = dict.fromkeys(TRUE, 8) | {"gammaln": 12, "betaln": 40}
EDGES = [0, 1e-300, 0.5, 1, 1.5, 2, 3, 8, 23, 30, 171.7, 200.5, 750, 1e20, 1e308, np.inf, np.nan]


def _jitted(name):
    function = getattr(scipy.special, name)
    return fm.jit(lambda *x: function(*x))


@pytest.mark.parametrize("name", tiered(["ndtr"], TRUE))
def test_errors(name):
    operands = arguments(name, 256)
    assert errors(name, operands, _jitted(name)(*operands)).max() <= BOUNDS[name]


@pytest.mark.parametrize("name", tiered(thorough=TRUE))
def test_special_values(name):
    edges = np.array([sign * x for x in EDGES for sign in (1.0, -1.0)])
    if name == "betaln":
        edges = np.array([-7, -3, -2.5, -1, -0.5, 0, 0.5, 1, 2, 3, 30, 1e20, np.nan])
    operands = np.meshgrid(edges, edges) if name == "betaln" else [edges]
    found, expected = _jitted(name)(*operands), getattr(scipy.special, name)(*operands)
    np.testing.assert_allclose(
        found, expected, rtol=1e-12, atol=1e-14 * (name == "betaln") + 3e-308
    )


def test_factorials_are_exact():
    with interpreting():
        found = _jitted("gamma")(np.arange(1, 24))
    assert [int(x) for x in found] == [int(mpmath.factorial(n)) for n in range(23)]


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64, np.float16])
def test_dtypes_are_scipys(dtype):
    x = np.arange(1, 9).astype(dtype)

    def program(x):
        return scipy.special.psi(x), scipy.special.betaln(x[:, None], x), np.i0(x)

    with interpreting():
        for found, expected in zip(fm.jit(program)(x), program(x), strict=True):
            tolerance = 30 * np.finfo(expected.dtype).eps
            np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)


def test_complex_arguments_are_refused():
    with pytest.raises(fm.TraceError, match="gamma of complex"):
        _jitted("gamma")(np.ones(2, complex))


def _points(name):
    if name in ("erfinv", "erfcinv", "ndtri"):
        return [0.001, 0.3, 0.5, 0.999, *{"erfinv": [0], "erfcinv": [1]}.get(name, [])]
    if "gamma" in name or name == "betaln":
        return [-2.3, -0.4, 0.01, 0.5, 1, 2, 7.5, 8, 30]
    far = {"log_ndtr": [-80], "erfcx": [80]}.get(name, [])
    return [-9, -1, 0.3, 8, 12] + [0] * (name not in ("i0e", "i1e")) + far


@pytest.mark.parametrize("name", tiered(["gammaln", "log_ndtr"], TRUE))
def test_two_derivatives(name):
    function, x = getattr(scipy.special, name), np.array(_points(name), float)
    others = [2.25] * (name == "betaln")
    slope = fm.grad(lambda x: function(x, *others).sum())
    with interpreting():
        found = fm.jit(lambda x: (slope(x), fm.grad(lambda x: slope(x).sum())(x)))(x)
    with mpmath.workprec(200):
        for order, derivative in enumerate(found, 1):
            true = [mpmath.diff(lambda t: TRUE[name](t, *others), t, order, h=1e-12) for t in x]
            np.testing.assert_allclose(derivative, np.array(true, float), 1e-9, 1e-15)
