"""Habits of scientific programs: loops over elements, old spellings, Python's own functions."""

import numpy as np
import pytest

import fusion_mlir as fm
from tests.jit.helpers import Both, X, compiling_at_most


def eliminate(a, order):
    """Integer arithmetic keeps the comparison exact."""
    first_row = a[0].copy()
    for row in range(2, len(a)):
        for column in range(2, row):
            a[row, column] -= a[row, :column] @ a[order[:column], column] % 11 + row
    return a[-1] + first_row


def test_a_loop_over_a_triangle_compiles_once():
    both, order = Both(eliminate), np.arange(24)[::-1].copy()
    a = np.arange(24 * 24).reshape(24, 24) % 7
    with compiling_at_most(1):
        both(a, order)
    expected = a.copy()
    order[20] = 24
    with pytest.raises(IndexError):
        eliminate(expected, order)
    with pytest.raises(IndexError, match="test_programs"):
        both.jitted(a, order)
    np.testing.assert_array_equal(a, expected)


@pytest.mark.thorough
def test_statements_with_joins_strides_and_sizes_that_vary():
    def sweep(a, b):
        older = []
        for k in range(2, 70):
            joined = np.concatenate([a[k, :k], b[k:]]).cumsum()
            older.append(a.copy() if k % 30 == 0 else a[k - 1, 0])
            a[k, k::-1] = joined[: k + 1] % 5 + np.outer(b[:k], b[:k]).ravel()[1::2].sum()
        return older

    both = Both(sweep)
    for width in (72, 75):
        with compiling_at_most(1):
            both(np.arange(70 * width).reshape(70, width) % 3, np.arange(width) % 4)


def test_samples_of_a_field_do_not_keep_its_versions_alive():
    def probe(u):
        samples = []
        for _ in range(600):
            u = u * 0.5 + 1
            samples.append(u[3])
        return np.array(samples)

    graph = fm.record(probe, fm.TensorSpec((4096,), "float64"))
    assert max(spec.size for op in graph.walk() for spec in op.result_types) == 4096
    assert sum(1 for _ in graph.walk()) < 40


def test_ndarray_serves_as_a_constructor_and_as_a_class():
    def doubled(x):
        def is_array(value: np.ndarray | None) -> bool:
            return isinstance(value, np.ndarray | list) and type(value) is np.ndarray

        out = np.ndarray(len(x), dtype=np.float64)
        out[0], out[1:] = x[0] * 2, x[1:] * 2
        return out, is_array(out), is_array(1.0)

    Both(doubled)(X)


def test_a_write_into_an_array_that_is_not_followed_is_refused():
    def function(x):
        out = np.zeros(2, np.longdouble)
        out[0] = x[0]

    with pytest.raises(fm.TraceError, match="test_programs"):
        fm.jit(function)(X)


def test_pythons_max_and_min_of_scalars():
    both = Both(lambda x: (max(x[0], x[1]), min(x), max(v * 2 for v in x), max(1, 2), min("ba")))
    for x in ([1.0, 2.0], [2.0, 1.0], [np.nan, 1.0], [1.0, np.nan]):
        both(np.array(x))


def test_sorting_booleans_along_an_outer_axis():
    Both(lambda x: np.sort(x > 5, 0))(np.arange(504).reshape(6, 21, 4))


@pytest.mark.thorough
def test_what_a_loop_records_is_written_step_by_step():
    def simulate(u):
        frames, totals, edges = np.zeros((400, len(u)), u.dtype), [u[0]], []
        for step in range(400):
            u = (u * 3 + step) % 101
            frames[step] = u
            totals.append(u.sum())
            edges.append(u[:2])
        return frames, np.array(totals), np.stack(edges[::-1], axis=1), edges[7]

    with compiling_at_most(1):
        Both(simulate)(np.arange(512))


def test_columns_of_masked_rows_and_a_mask_made_of_literals():
    def bounce(cells, wall):
        cells[wall] = cells[wall][:, [2, 0, 1]]
        cells[np.arange(4) % 2 == 0] = cells[:2] * 2

    Both(bounce)(np.arange(12.0).reshape(4, 3), np.array([True, False, True, True]))


def test_functions_that_numpy_does_not_hand_to_a_tensor():
    def function(x):
        steps = np.piecewise(x, [x < 1, x > 2], [-1, lambda part: part * 2, 7])
        return np.r_[0, x, [x[0], 5]], np.r_[x[0], 0.5], np.c_[x, np.outer(x, x)], steps

    Both(function)(np.arange(4, dtype=np.float32))


def test_scipys_normalised_exponentials():
    special = pytest.importorskip("scipy.special")

    def function(x):
        totals = special.logsumexp(x, axis=1), special.logsumexp(x[0])
        return special.softmax(x, axis=1), special.log_softmax(x, 1), *totals

    x = np.array([[0, -50, -60], [700, 700, 1], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, 0, 1]])
    with np.errstate(all="ignore"):
        expected = function(x)
    for found, wanted in zip(fm.jit(function)(x), expected, strict=True):
        assert type(found) is type(wanted)
        np.testing.assert_allclose(found, wanted, rtol=1e-14, strict=True)


def test_a_library_that_needs_values_is_named_with_the_users_line():
    image = pytest.importorskip("scipy.ndimage")
    with pytest.raises(fm.TraceError, match=r"(?s)scipy's laplace .*outside.*test_programs"):
        fm.jit(lambda x: image.laplace(x))(X)
    with pytest.raises(fm.TraceError, match=r"(?s)np\.nditer.*test_programs"):
        fm.jit(lambda x: list(np.nditer(x)))(X)
