"""The derivatives of linear algebra, against central differences of NumPy's own functions."""

import numpy as np
import pytest
import scipy.linalg
from numpy import linalg

import fusion_mlir as fm
from tests.complex.lowered import interpreting
from tests.linalg.problems import adjoint, normal, unitary
from tests.tiers import thorough, tiered


def shifted(a):
    return a + 6 * np.eye(a.shape[-1])


def of_eigh(a, triangle="L"):
    values, vectors = linalg.eigh(a, triangle)
    return values, abs(vectors) ** 2, vectors * np.exp(values)[..., None, :] @ adjoint(vectors)


def of_svd(a, full=False):
    u, values, vh = linalg.svd(a, full)
    count = values.shape[-1]
    rest = u[:, count:] @ adjoint(u[:, count:]), adjoint(vh[count:]) @ vh[count:]
    return values, abs(u[:, :count]) ** 2, u[:, :count] @ vh[:count], *rest


def of_complete_qr(a):
    q, r = linalg.qr(a, "complete")
    return q[:, :2], q[:, 2:] @ adjoint(q[:, 2:]), r


CASES = {
    "solve": (lambda a: linalg.solve(a[:, :, :3], a[0, :, 3]), (2, 3, 4)),
    "solve with itself": (lambda a: linalg.solve(a, a.T), (3, 3)),
    "inv": (linalg.inv, (2, 3, 3)),
    "det": (linalg.det, (2, 3, 3)),
    "slogdet": (linalg.slogdet, (3, 3)),
    "cholesky": (lambda a: linalg.cholesky(shifted(a)), (2, 3, 3)),
    "cho_solve": (lambda a: scipy.linalg.cho_solve(scipy.linalg.cho_factor(shifted(a)), a), (3, 3)),
    "unit triangle": (lambda a: scipy.linalg.solve_triangular(a, a, "C", True, True), (3, 3)),
    "qr tall": (linalg.qr, (4, 2)),
    "qr wide": (linalg.qr, (2, 3)),
    "qr complete": (of_complete_qr, (4, 2)),
    "eigh": (of_eigh, (3, 3)),
    "eigh upper": (lambda a: of_eigh(a, "U"), (2, 2, 2)),
    "svd": (of_svd, (2, 2)),
    "svd tall": (of_svd, (3, 2)),
    "svd full": (lambda a: of_svd(a, True), (2, 4)),
    "nuclear norm": (lambda a: linalg.norm(a, "nuc"), (3, 2)),
    "pinv": (linalg.pinv, (3, 2)),
    "pinv deficient": (lambda a: linalg.pinv(a[:, :1] @ a[:1], 1e-9), (3, 2)),
    "lstsq tall": (lambda a: linalg.lstsq(a[:, :2], a[:, 2])[::3], (4, 3)),
    "lstsq residuals": (lambda a: linalg.lstsq(a[:, :2], a[:, 2])[1].sum(), (4, 3)),
    "lstsq wide": (lambda a: linalg.lstsq(a[:, :3], a[:, 3:])[0], (2, 5)),
    "polyfit": (lambda a: np.polyfit(a[0], a[1], 1), (2, 5)),
}


def loss_of(function):
    def loss(a):
        results, total = function(a), 0
        for x in results if isinstance(results, tuple) else [results]:
            weights = np.cos(np.arange(1, x.size + 1)).reshape(x.shape)
            total = total + (weights * (x.real + np.sin(x.imag))).sum()
        return total

    return loss


def differences(function, a, step=1e-6):
    found = np.zeros_like(a)
    for index in np.ndindex(a.shape):
        for direction in (1, 1j) if a.dtype.kind == "c" else (1,):
            change = np.zeros_like(a)
            change[index] = step * direction
            found[index] += direction * (function(a + change) - function(a - change)) / (2 * step)
    return found


def assert_gradient(loss, a):
    with interpreting():
        found = fm.jit(fm.grad(loss))(a)
    np.testing.assert_allclose(found, differences(loss, a), 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("name", "dtype"),
    tiered(
        [("solve", float), ("cholesky", float)],
        [(name, dtype) for name in CASES for dtype in (float, complex)],
    ),
)
def test_first_derivatives(name, dtype):
    function, shape = CASES[name]
    assert_gradient(loss_of(function), normal(np.random.default_rng(2), shape, dtype))


@pytest.mark.parametrize(
    "name", tiered(thorough=["solve", "det", "cholesky", "qr tall", "eigh"], exhaustive=CASES)
)
def test_second_derivatives(name):
    (function, shape), rng = CASES[name], np.random.default_rng(2)
    a, direction, slope = normal(rng, shape), normal(rng, shape), fm.grad(loss_of(function))
    with interpreting():
        found = fm.jit(fm.grad(lambda a: (slope(a) * direction).sum()))(a)
        ahead, behind = map(fm.jit(slope), (a + 1e-6 * direction, a - 1e-6 * direction))
    np.testing.assert_allclose(found, (ahead - behind) / 2e-6, 1e-5, 1e-6)


@thorough
@pytest.mark.parametrize(
    ("function", "a"),
    [
        (linalg.det, np.array([[1.0, 2, 3], [2, 4, 6], [0, 1, 5]])),
        (linalg.det, np.zeros((1, 1))),
        (linalg.det, np.ones((3, 3))),
        (linalg.pinv, np.eye(3, 2)),
        (lambda a: linalg.lstsq(a, np.arange(3.0))[0], np.eye(3, 2)),
        (lambda a: np.exp(linalg.eigvalsh(a)).sum(), np.eye(3)),
        (lambda a: linalg.norm(a, "nuc"), np.eye(2)),
    ],
)
def test_singular_matrices_and_repeated_values(function, a):
    assert_gradient(loss_of(function), a)


def spectral(f, a):
    values, vectors = linalg.eigh(a)
    return vectors * f(values)[..., None, :] @ adjoint(vectors)


def singular(f, a):
    u, values, vh = linalg.svd(a, full_matrices=False)
    return u * f(values)[..., None, :] @ vh


def from_two_calls(a):
    values, vectors = linalg.eigvalsh(a + a.T), linalg.eigh(a + a.T)[1]
    return (vectors * np.log(values) @ vectors.T)[1, 0]


def values_then_full_svd(a):
    values, (u, _, vh) = linalg.svdvals(a), linalg.svd(a)
    return (u[:, :2] * np.log(values) @ vh)[1, 0]


def leading(a):
    values, vectors = linalg.eigh(a)
    return values[-1] * abs(vectors[:, -1] @ np.arange(1.0, 4)) ** 2


def rotated(values, dtype=float):
    """A matrix whose eigenvalues repeat only to within rounding."""
    u = unitary(np.random.default_rng(1), len(values), dtype)
    return u * values @ adjoint(u)


REPEATED = {
    "stationary": (lambda a: spectral(np.log, a)[1, 0], np.eye(3)),
    "two calls": (from_two_calls, np.eye(3)),
    "values, then a full svd": (values_then_full_svd, np.eye(3, 2)),
    "rank deficient": (lambda a: singular(np.sin, a), np.eye(3, 2) * [1, 0]),
    "zero": (lambda a: singular(np.tanh, a), np.zeros((2, 3), complex)),
    "stack": (lambda a: spectral(np.exp, a), np.array([np.eye(3), np.diag([1.0, 2, 3])])),
    "to rounding": (lambda a: spectral(np.sqrt, a) ** 2, rotated([1, 1, 1, 3, 3])),
    "complex": (lambda a: spectral(np.exp, a), rotated([0, 0, 2], complex)),
    "close": (lambda a: spectral(np.exp, a), rotated([1, 1 + 1e-12, 1 + 1e-7])),
    "then inverted": (lambda a: linalg.inv(spectral(np.exp, a)), np.eye(2)),
    "singular values": (lambda a: singular(np.log, a), np.eye(3)),
    "unused": (leading, np.diag([1.0, 1, 3])),
    "polar": (lambda a: singular(np.ones_like, a), np.eye(3)),
    "polar to rounding": (lambda a: singular(np.ones_like, a), rotated([1, 1, -1, -1])),
}


@pytest.mark.parametrize("name", tiered(["stationary", "rank deficient", "two calls"], REPEATED))
def test_matrix_functions_at_repeated_values(name):
    function, a = REPEATED[name]
    assert_gradient(loss_of(function), a)


@thorough
def test_repeated_values_compiled_in_float32():
    loss = loss_of(lambda a: spectral(np.log, a))
    a = np.array([np.eye(3), rotated([2, 2, 3]), rotated([1, 2, 3])])
    slope = fm.jit(fm.grad(loss))
    for stack in (a, a[[2, 2, 2]]):
        found = slope(stack.astype(np.float32))
        np.testing.assert_allclose(found, differences(loss, stack), atol=2e-5)


def in_a_loop(a):
    total = 0.0
    for step in range(12):
        total += step * spectral(np.log, a)[1, 0]
    return total


@thorough
@pytest.mark.parametrize(
    "loss",
    [
        leading,
        lambda a: linalg.eigh(a)[1][0, 1],
        in_a_loop,
        lambda a: spectral(np.exp, spectral(np.log, a))[1, 0],
        lambda a: fm.grad(lambda a: spectral(np.log, a)[1, 0])(a)[2, 1],
    ],
)
def test_a_limit_that_is_unknown_or_absent_is_nan(loss):
    with interpreting():
        assert np.isnan(fm.jit(fm.grad(loss))(np.eye(3))).any()


@thorough
def test_through_a_loop():
    def loss(a):
        x, total = np.ones(2), 0.0
        for step in range(12):
            spread = a @ a.T + (step + 1) * np.eye(2)
            x = linalg.solve(spread, x) + 1
            total += linalg.slogdet(spread).logabsdet * x[0]
        return total

    a = normal(np.random.default_rng(0), (2, 2))
    np.testing.assert_allclose(fm.jit(fm.grad(loss))(a), differences(loss, a), 1e-6)


@thorough
def test_two_calls_in_a_loop():
    def loss(a):
        total = 0.0
        for step in range(12):
            total += values_then_full_svd(a + step)
        return total

    assert_gradient(loss, np.random.default_rng(0).normal(size=(3, 2)))


def test_raw_reflections_are_refused():
    with pytest.raises(fm.TraceError, match="raw"):
        fm.jit(fm.grad(lambda a: linalg.qr(a, "raw")[1].sum()))(np.eye(2))
