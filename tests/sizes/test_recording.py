"""What is recorded for sizes from data, run on the tests' interpreter."""

import itertools
import re

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.ir import pytree
from fusion_mlir.ir.values import BIND_SIZE
from tests.jit.helpers import Both
from tests.jit.interpreter import interpreting
from tests.reference import evaluate
from tests.sizes.programs import PROGRAMS, recorded, samples

X, K = np.arange(5.0), np.array([0, 1])


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (ValueError, IndexError, ZeroDivisionError) as error:
        return next(k for k in (ValueError, IndexError, ZeroDivisionError) if isinstance(error, k))


def agrees(function, pairs):
    """For `function(x, k)` with each pair as `k`, in values or in the kind of its error."""
    graph = fm.record(function, fm.TensorSpec(("n",), "f8"), K)
    for k in map(np.array, pairs):
        found = outcome(evaluate, graph, {"x": X, "k": k})
        wanted = outcome(function, X.copy(), k)
        if isinstance(wanted, type) or isinstance(found, type):
            assert found is wanted, k
            continue
        for name, each in zip(graph.outputs, pytree.leaves(wanted), strict=True):
            np.testing.assert_array_equal(found[name], each, err_msg=str(k), strict=np.ndim(each))


def regions(graph):
    return sum(op.name == BIND_SIZE for op in graph.walk())


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_graph_means_what_numpy_does(program):
    graph = recorded(program)
    for arguments in itertools.chain(samples(9), samples(20)):
        found = evaluate(graph, dict(zip("xmka", arguments, strict=True)))
        results = pytree.rebuild(graph.structure, found), program(*arguments)
        for ours, wanted in zip(*map(pytree.leaves, results), strict=True):
            np.testing.assert_array_equal(ours, wanted, strict=np.ndim(wanted) > 0)
        for name, _ in graph.writes:
            np.testing.assert_array_equal(found[name], arguments["xmka".index(name)])


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_slices_follow_pythons_rules(step):
    def cut(x, k):
        written = x.copy()
        written[k[0] : k[1] : step] = -1
        return x[k[0] : k[1] : step], x[k[0] :: step], x[-2 : k[1] : step], written

    agrees(cut, itertools.product([*range(-7, 8), 2**63 - 1, -(2**63)], repeat=2))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_fixed_slices_of_any_length(step):
    for start in (None, -4, -1, 0, 1, 3):
        cuts = [slice(start, stop, step) for stop in (None, -3, -1, 0, 2)]
        agrees(lambda x, k, cuts=cuts: [x[: k[0]][c] for c in cuts], ((n, 0) for n in range(6)))


def assigned(x, k):
    x = x.copy()
    x[x < k[0]] = x[: k[1]] + 9
    return x


def largest_if_any(x, k):
    kept = x[k[0] : k[1]]
    return kept.max() if len(kept) > 0 else x[0] - 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x[: k[0]] + x[: k[1]],
        lambda x, k: x[x < k[0]] * np.ones(3),
        lambda x, k: x[: k[0]] @ x[: k[1]],
        lambda x, k: np.stack([x[: k[0]], x[: k[1]]]),
        lambda x, k: (x[k[0] : k[1]].max(), x[x < k[0]].argmin()),
        lambda x, k: (x[x < k[0]][-2], x[len(x[x < k[1]])]),
        lambda x, k: x[: k[0]].reshape(-1, 2),
        lambda x, k: x[:4].reshape(k[0], k[1]),
        lambda x, k: x[int(k[0]) : int(k[1]) + 1],
        lambda x, k: np.zeros((k[0], k[1])),
        lambda x, k: np.repeat(x[:2], k),
        lambda x, k: np.bincount(k),
        lambda x, k: np.arange(9, k[0], k[1] * 2 + 1),
        lambda x, k: len(x[: k[0]]) // len(x[: k[1]]),
        lambda x, k: np.array_equal(x[: k[0]] * 0, x[: k[1]] * 0),
        lambda x, k: np.histogram(x[: k[0]], 2),
        lambda x, k: np.pad(x[: k[0]], (2, 1), "edge"),
        lambda x, k: [np.convolve(x[: k[0]], x[k[1] :], mode) for mode in ("same", "valid")],
        lambda x, k: [np.correlate(x[: k[0]], x[k[1] :], mode) for mode in ("same", "full")],
        assigned,
        largest_if_any,
    ],
)
def test_sizes_that_may_not_fit(function):
    agrees(function, itertools.product(range(-1, 6), repeat=2))


def test_a_selection_may_be_written_through_its_aliases():
    def aliased(x, k):
        kept = x[x < k[0]]
        kept.astype("f8", copy=False)[:1] = np.nan
        other = np.where(x < 2, np.nan, x)[x < k[1]]
        np.nan_to_num(other, copy=False)
        return kept, other

    agrees(aliased, itertools.product(range(4), repeat=2))


def test_work_that_needs_no_length_binds_none():
    def fused(x, k):
        x[x < 0] = np.sqrt(-x[x < 0])
        x[x > 1] = x[:2]
        return x[x > 0].mean(), np.unique(k).sum()

    assert regions(fm.record(fused, X, K)) == 0


def test_equal_masks_and_bounds_share_their_sizes():
    graph = fm.record(lambda x, y: (x[y > 0], y[y > 0]), fm.TensorSpec(("a",), "f8"), X)
    assert regions(graph) == 1
    assert [str(spec) for spec in graph.outputs.values()] == ["float64[length0]"] * 2
    graph = fm.record(lambda x, i, k: x[k[0] : k[1]] @ x[i[k[0] : k[1]]], X, np.arange(5), K)
    assert regions(graph) == 2
    assert not any(op.name == "check" for op in graph.walk())


def test_sizes_that_are_used_in_turn_do_not_nest():
    thresholds = [n / 2 for n in range(-20, 10)]

    def tails(x, k):
        return [np.sort(x[x > k[0] + each]) for each in thresholds]

    agrees(tails, [(0, 0)])
    with pytest.raises(fm.TraceError, match="in use at once"):
        fm.record(lambda x, k: np.concatenate(tails(x, k)), X, K)


def test_an_array_that_shrinks_in_a_while_is_refused():
    def clipped(x, k):
        while x.max() > k[0]:
            x = x[x < x.max()]
        return x

    with pytest.raises(fm.TraceError, match=r"test_recording\.py"):
        fm.record(clipped, X, K)


@pytest.mark.parametrize("part", [slice(1, None), slice(-3, None), slice(2, -1)], ids=str)
def test_the_outer_product_of_a_slice_of_a_selection(part):
    def outer(x, m, k, a):
        kept = x[m][part]
        return kept[:, None] * kept

    both = Both(outer)
    with interpreting():
        for arguments in samples():
            both(*arguments)


@pytest.mark.parametrize("select", [lambda x, m: x[m], lambda x, m: x[:, m], lambda x, m: x[m, 0]])
def test_a_returned_selection_computes_only_its_own_elements(select):
    text = fm.dump(select, np.ones((300, 300)), np.ones(300, bool), stage="kernels")
    # The kernel that gathers them runs over a multiple of the selection's length.
    assert re.search(r"parallel \w+ < (300\*)?i0\n", text)
