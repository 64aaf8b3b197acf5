"""What NumPy raises because of the data is raised too, and only then."""

import contextlib

import numpy as np
import pytest

import fusion_mlir as fm
from tests.arrays import harness
from tests.jit.interpreter import interpreting

KINDS = (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError)
NAN, INF = np.nan, np.inf
# A case, then values of `x` on both sides of what NumPy accepts.
CASES = {
    "n ** x": ([0, 1, 2], [1, -1, 2]),
    "2 ** x, np.power.reduce(x)": ([2, 1, 0], [2, -1, 0]),
    "n[:0, None] ** x": ([1, -1, 2],),
    "np.power(n, x, out=n.copy(), where=x > -2)": ([1, -2, 2], [1, -1, 2]),
    "keep = x > -2; (n[keep] ** x[keep]).sum()": ([1, -2, 2], [1, -1, 2]),
    "np.power.at(n, [0, 0, 1], x); n": ([1, 2, 2], [1, -1, 2]),
    "np.histogram(v, x)": ([0.0, 2, 2], [0.0, 3, 2]),
    "np.histogram(x, 4)": ([0.0, 1, 2], [0, NAN, 2], [0, INF, 2], [1, 1, 1 + 2e-16]),
    "np.histogram(v, 2, (x[0], x[1]))": ([0.0, 4], [1.0, 1], [4.0, 0], [0, INF]),
    "np.histogram2d(v, v, [x, 2])": ([0.0, 2, 2], [0.0, 3, 2]),
    "np.histogram2d(x, v, 4)": ([1, 1, 1 + 2e-16], [0, NAN, 2]),
    "np.digitize(v, x)": ([0.0, 2, 2], [3.0, 3, 1], [0.0, 3, 2], [2.0, 3, 1], [1.0, 3, 1]),
    "np.bincount(x, minlength=4)": ([0, 3, 3], [0, -1, 3]),
    "np.nanargmax(x, 1), np.nanargmin(x, 1)": ([[NAN, 1], [2, 1]], [[NAN, NAN], [2, 1]]),
    "x[x > 0].max()": ([-1.0, 2], [-1.0, -2]),
    "np.quantile(v, x), np.nanpercentile(v, 100 * x)": ([0.0, 1], [0, 1.5], [NAN, 1]),
    "np.choose(x, [v, -v])": ([0, 1, 1], [0, 2, 1], [-1, 0, 0]),
    "np.unravel_index(x, (2, 3))": ([0, 5], [0, 6], [-1, 0]),
    "np.ravel_multi_index((x, x), (2, 3))": ([0, 1], [0, 2]),
    "np.searchsorted(v, v, sorter=x)": ([0, 1, 2], [0, 1, 3], [-1, 1, 2]),
    "np.interp(v, v, v, period=x)": (4.0, 0.0),
    "np.average(v, weights=x)": ([1.0, -2, 2], [1.0, -2, 1]),
    "np.cov(v, fweights=x)": ([1.0, 2, 0], [1, 2.5, 1], [1.0, -2, 3]),
    "np.cov(v, aweights=x)": ([1.0, 2, 0], [1.0, -2, 3], [0.0, 0, 0]),
    "np.compress(x, v).sum()": ([True, False, True, False], [True, False, True, True]),
    "np.place(v, x, v[:0]); v": ([False] * 3, [False, True, False]),
    "b = n.astype('i1'); b[0] = x.sum(); b": ([127.9], [-128.9], [128.0], [NAN], [INF], [200], [5]),
    "b = n.astype('i1'); b[:] = x; b[[0]] = x.sum(); b": ([300.0], [300]),
    "b = n.astype('u1'); b[0] = x.sum(); b": ([300.0], [-1]),
    "n[0] = x.sum(); n": ([-(2.0**63)], [2.0**63], [2**63], [2**63 - 1]),
    "np.array([x[0], x[1]], 'i2')": ([1, 2**15 - 1], [1, 2**15]),
    "np.insert(v, x, 9)": ([3, -3], [0, 4]),
    "np.geomspace(x, 2, 2)": (1.0, 0.0),
    "v[x]": ([0, -3], [0, 3]),
}


def data_for(x):
    return {"x": np.array(x), "n": np.array([1, 2, 3]), "v": np.array([0.5, 1.5, 2.5])}


def outcome(case, data):
    """A context that expects what NumPy raises for the case, if it raises."""
    try:
        harness.expected(case, data)
    except KINDS as error:
        return pytest.raises(next(kind for kind in KINDS if isinstance(error, kind)))
    return contextlib.nullcontext()


@pytest.mark.parametrize("sizes", ["static", "examples"])
@pytest.mark.parametrize("case", CASES)
def test_the_same_data_is_refused(case, sizes):
    for x in CASES[case]:
        graph, data = harness.record([case], data_for(x), sizes), data_for(x)
        with outcome(case, data) as refusal:
            results = harness.interpreted(graph, data)
        if refusal is None:
            for found, wanted in zip(results.values(), harness.expected(case, data), strict=True):
                harness.assert_same(found, wanted, ulps=8, floor=1, label=case)


def mixed(x, weights, n):
    return np.average(x[n], weights=weights), n ** (n - 1)


def test_each_check_of_a_compiled_graph_has_its_own_error(tmp_path):
    x, ones, n = np.arange(3.0), np.ones(2), np.array([1, 2])
    fm.compile(fm.record(mixed, x, ones, n)).save(tmp_path / "mixed.fusion")
    for run in (fm.jit(mixed), fm.load(tmp_path / "mixed.fusion")):
        mean, powers = run(x, ones, n)
        assert (mean, powers.tolist()) == (1.5, [1, 2])
        with pytest.raises(IndexError, match="out of range"):
            run(x, ones, n + 1)
        with pytest.raises(ZeroDivisionError, match=r"^the weights sum to zero\n.*np.average at"):
            run(x, 0 * ones, n)
        with pytest.raises(ValueError, match="negative integer powers"):
            run(x, ones, n - 1)


def test_only_the_tensors_that_depend_on_a_failed_check_raise():
    n = fm.asarray([1, -2])
    bad, good = n**n + 1, n * 2
    assert good.tolist() == [2, -4]
    with pytest.raises(ValueError, match="test_data_errors"):
        bad.numpy()


def test_a_gradient_keeps_the_checks_of_its_function():
    graph = fm.record(fm.grad(lambda x, w: np.average(x, weights=w)), np.ones(2), np.ones(2))
    with pytest.raises(ZeroDivisionError):
        harness.interpreted(graph, dict.fromkeys(graph.inputs, np.zeros(2)))


def test_a_shape_too_large_to_address():
    with pytest.raises(ValueError, match="above the limit"):
        fm.TensorSpec((2**40, 2**40), "float32")
    with pytest.raises(ValueError, match="above the limit"):
        fm.record(lambda x: x[:, None] * x, fm.TensorSpec((2**31,), "float32"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, order: np.unravel_index(x, (3, 4), order),
        lambda x, order: np.ravel_multi_index((x % 3, x % 4), (3, 4), order=order),
        lambda x, order: x.reshape(3, 2, order=order),
        lambda x, order: np.copy(x, order),
    ],
)
def test_an_order_is_read_as_numpy_reads_it(function):
    x = np.array([[0, 5, 7], [2, 11, 3]])
    with interpreting():
        for order in "cfCF":
            np.testing.assert_array_equal(fm.jit(function)(x, order), function(x, order))
        with pytest.raises(ValueError, match="order must be one of"):
            fm.jit(function)(x, "x")
