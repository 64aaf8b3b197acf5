"""Habits of scientific programs: loops over elements, old spellings, Python's own functions."""

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.lazy.cutting import cut
from tests.jit.helpers import Both, X, compiling_at_most


def eliminate(a, order):
    """Integer arithmetic keeps the comparison exact."""
    first_row = a[0].copy()
    for row in range(2, len(a)):
        for column in range(2, row):
            a[row, column] -= a[row, :column] @ a[order[:column], column] + row
    return a[-1] + first_row


def test_a_loop_over_a_triangle_compiles_its_statements_once():
    both, order = Both(eliminate), np.arange(24)[::-1].copy()
    a = np.arange(24 * 24).reshape(24, 24) % 7
    with compiling_at_most(4):
        both(a, order)
    before = a.copy()
    order[20] = 24
    with pytest.raises(IndexError, match="test_programs"):
        both.jitted(a, order)
    np.testing.assert_array_equal(a, before)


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
        with compiling_at_most(16):
            both(np.arange(70 * width).reshape(70, width) % 3, np.arange(width) % 4)


def test_samples_of_a_field_do_not_keep_its_versions_alive():
    def probe(u):
        samples = []
        for _ in range(600):
            u = u * 0.5 + 1
            samples.append(u[3])
        return np.array(samples)

    pieces, _ = cut(fm.record(probe, fm.TensorSpec((4096,), "float64")))
    for piece in pieces:
        assert sum(spec.shape == (4096,) for spec in piece.graph.outputs.values()) <= 3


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
    with pytest.raises(fm.TraceError, match=r"np\.where"):
        fm.jit(lambda x: max(x[0], 1))(X)


def test_a_complex_argument_is_refused_with_the_way_out():
    with pytest.raises(fm.TraceError, match=r"complex128.*real and imaginary"):
        fm.jit(lambda z: z * 2)(X * 1j)


def test_sorting_booleans_along_an_outer_axis():
    Both(lambda x: np.sort(x > 5, 0))(np.arange(504).reshape(6, 21, 4))
