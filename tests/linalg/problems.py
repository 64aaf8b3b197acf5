"""Matrices that are hard in different ways, and what LAPACK's own tests ask of a result.

A check takes the operands and the results, as stacks, and asserts that the residuals are within a
few rounding errors for each row.
"""

import numpy as np

# In rounding errors per row. LAPACK's tests allow 30.
LIMIT = 8


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def normal(rng, shape, dtype=float):
    x = rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def unitary(rng, n, dtype):
    return np.linalg.qr(normal(rng, (n, n), np.result_type(dtype, float)))[0]


def _reach(dtype):
    """The digits of the dtype, and a power of ten near the end of its range."""
    return (6, 1e30) if np.finfo(dtype).bits == 32 else (14, 1e290)


def _spectra(rng, count, dtype, singular):
    digits, _ = _reach(dtype)
    yield rng.uniform(1, 2, count)
    yield np.logspace(0, -digits, count)
    yield np.ones(count)
    yield 1 + np.arange(count) // 3
    yield 1 + 10.0**-digits * rng.uniform(size=count)
    yield np.where(np.arange(count) == 0, 1, 10.0**-digits)
    if singular:
        yield np.arange(count) % 2
        yield np.logspace(0, -40, count)


def _with_scales(found, dtype):
    far = _reach(dtype)[1]
    return np.array([*found, found[0] * far, found[0] / far]).astype(dtype)


def general(rng, rows, columns, dtype=float, singular=True):
    """A stack of every kind."""
    count, shape = min(rows, columns), (rows, columns)
    u, v = unitary(rng, rows, dtype)[:, :count], unitary(rng, columns, dtype)[:count]
    found = [(u * values) @ v for values in _spectra(rng, count, dtype, singular)]
    plain, eye = normal(rng, shape, dtype), np.eye(*shape)
    found += [plain, eye, eye[::-1], eye - np.eye(*shape, 1)]
    found += [plain * np.logspace(-8, 8, columns), plain * np.logspace(-8, 8, rows)[:, None]]
    if singular:
        found += [
            np.zeros(shape),
            np.ones(shape),
            np.eye(*shape, 1),
            plain * (np.arange(columns) % 2),
        ]
    return _with_scales(found, dtype)


def hermitian(rng, n, dtype=float, definite=False):
    u = unitary(rng, n, dtype)
    found = [(u * values) @ adjoint(u) for values in _spectra(rng, n, dtype, not definite)]
    grades, beside = np.logspace(-6, 6, n), np.eye(n, k=1) + np.eye(n, k=-1)
    found += [found[0] * grades * grades[:, None], np.diag(grades), 2 * np.eye(n) - beside]
    if not definite:
        wilkinson = np.diag(abs(np.arange(n) - n // 2)) + beside
        found += [normal(rng, (n, n), dtype), np.zeros((n, n)), np.ones((n, n)), wilkinson, beside]
    return _with_scales([(a + adjoint(a)) / 2 for a in found], dtype)


def _wide(x):
    return np.asarray(x).astype(np.result_type(x, np.longdouble))


def size(x):
    """The Frobenius norm of each matrix, where squares cannot overflow."""
    return np.sqrt((abs(_wide(x)) ** 2).sum((-2, -1)))


def assert_small(error, scale, a):
    allowed = LIMIT * max(*a.shape[-2:], 1) * np.finfo(a.dtype).eps * scale
    assert np.all(size(error) <= allowed), np.round(LIMIT * size(error) / allowed, 1).astype(float)


def assert_orthonormal(q, a):
    assert_small(adjoint(_wide(q)) @ q - np.eye(q.shape[-1]), 1, a)


def check_solve(a, b, x):
    assert_small(_wide(a) @ x - b, size(a) * size(x), a)


def check_inv(a, inverse):
    check_solve(a, np.eye(a.shape[-1]), inverse)


def check_cholesky(a, factor):
    np.testing.assert_array_equal(np.triu(factor, 1), 0)
    assert_small(_wide(factor) @ adjoint(factor) - a, size(a), a)


def check_qr(a, q, r):
    np.testing.assert_array_equal(np.tril(r, -1), 0)
    assert_orthonormal(q, a)
    assert_small(_wide(q) @ r - a, size(a), a)


def check_eigh(a, values, vectors):
    assert np.all(values[..., 1:] >= values[..., :-1])
    assert_orthonormal(vectors, a)
    assert_small(_wide(a) @ vectors - vectors * values[..., None, :], size(a), a)


def check_svd(a, u, values, vh):
    count = values.shape[-1]
    assert np.all(values[..., 1:] <= values[..., :-1]) and np.all(values >= 0)
    assert_orthonormal(u, a)
    assert_orthonormal(adjoint(vh), a)
    product = (_wide(u[..., :count]) * values[..., None, :]) @ vh[..., :count, :]
    assert_small(product - a, size(a), a)
