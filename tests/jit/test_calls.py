"""Arguments, results, writes, errors, threads and pickling."""

import collections
import concurrent.futures
import gc
import math
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.api.jit import MOST_TRACES
from tests.jit.helpers import Both, X, assert_same, compiling_at_most

Pair = collections.namedtuple("Pair", "left right")


@fm.jit
def scale(x, k=2.0):
    return x * k


def test_nested_arguments_and_results():
    def function(data, *rest, mode="sum", **options):
        total = data["pair"].left + data["list"][0] * options["k"] + rest[0]
        return {
            "pair": Pair(total, total.sum()),
            "as is": [None, mode, rest[1], (data["list"][0],)],
        }

    both, data = Both(function), {"pair": Pair(X, None), "list": [2 * X]}
    both(data, 3 * X, 1, k=2.0)
    result = both(data, 3 * X, 2, mode="other", k=3.0)
    assert result["as is"][3][0] is data["list"][0]


def test_results_are_fresh_and_never_change():
    results = [scale(X * n, 2.0) for n in range(3)]
    fed = [X]
    for _ in range(3):
        fed.append(scale(fed[-1], 2.0))
    results[0][...] = -1
    assert_same(results[1:] + fed, [2 * X, 4 * X, X, 2 * X, 4 * X, 8 * X])


def test_any_layout_and_byte_order():
    both, wide = Both(lambda x: x + 1), np.arange(24.0).reshape(3, 8)
    x = wide[:, :4].copy()
    with compiling_at_most(1):
        for layout in (
            x,
            np.asfortranarray(x),
            wide[:, ::2],
            x[::-1],
            np.broadcast_to(x[0], (3, 4)),
            x.astype(">f8"),
        ):
            assert both(layout).flags.c_contiguous


def test_tensors_in_give_tensors_out():
    result = scale(fm.asarray(X), 3.0)
    assert isinstance(result, fm.Tensor)
    assert_same(scale(result, 2.0).numpy(), 6 * X)
    assert_same(scale(fm.asarray(np.arange(4.0))[::2], 2.0).numpy(), np.array([0.0, 4.0]))


def test_arrays_made_inside():
    def function(x):
        out = np.zeros(len(x) + 1)
        out[1:] = x
        ramp = np.linspace(0, 1, 3)
        ramp += np.maximum.reduce([out, ramp])
        return ramp @ np.linalg.inv(np.array([[2.0, 0, 0], [0, 4, 0], [0, 0, 1]])), np.asarray(x)

    Both(function)(X)


def bump(x, y):
    x += y[::-1]


def test_writes_reach_the_arguments():
    both = Both(bump)
    both(np.arange(4.0), np.ones(4))
    matrix = np.arange(8.0).reshape(4, 2)
    both.jitted(matrix[:, 0], matrix[:, 1])
    assert matrix[:, 0].tolist() == [7, 7, 7, 7]
    tensor = fm.asarray(np.arange(4.0))
    both.jitted(tensor, np.ones(4))
    assert tensor.numpy().tolist() == [1, 2, 3, 4]


def test_aliased_arguments_are_right_and_overlapping_ones_run_plain():
    jitted, x = fm.jit(bump), np.arange(5.0)
    jitted(np.zeros(4), np.zeros(4))
    with pytest.warns(fm.NotCompiledWarning, match="y shares memory with x"):
        jitted(x[1:], x[:-1])
    assert x.tolist() == [0, 4, 4, 4, 4]
    same = np.arange(4.0)
    jitted(same, same)
    assert same.tolist() == [3, 3, 3, 3]


def test_an_overlap_is_found_among_many_written_arrays():
    def add(caches, x):
        for cache in caches:
            cache += x

    jitted, rows = fm.jit(add), np.zeros((3, 4))
    jitted([*np.zeros((2, 4)), np.zeros(4)], np.ones(4))
    jitted(list(rows), np.ones(4))
    with pytest.warns(fm.NotCompiledWarning, match=r"x shares memory with caches\[1\]"):
        jitted(list(rows), np.asarray(rows[1].data))
    assert rows[:, 0].tolist() == [2, 2, 3]


def test_a_read_only_argument_is_not_written():
    jitted, x = fm.jit(bump), np.zeros(4)
    jitted(x, np.ones(4))
    x.flags.writeable = False
    with pytest.raises(ValueError, match="x is read-only"):
        jitted(x, np.ones(4))


def test_an_index_error_leaves_the_arguments_unwritten():
    @fm.jit
    def put(t, i):
        t[i] = 0

    t = np.array([10, 20, 30])
    put(t, np.array([-1]))
    for index in (3, -4):
        with pytest.raises(IndexError):
            put(t, np.array([index]))
    assert t.tolist() == [10, 20, 0]


def test_changes_to_a_list_or_dict_argument():
    def update(state, log, k):
        state["x"] = state["x"] * k
        log.append(k)

    both, state, log = Both(update), {"x": X, "kept": X}, []
    both(state, log, 2.0)
    both(state, [], 3.0)
    assert state["kept"] is X


def test_inner_jitted_calls_are_inlined():
    outer = fm.jit(lambda x: scale(scale(x), fm.jit(lambda k: k + 1)(2.0)))
    outer(X)
    before = fm.stats().launches
    assert_same(outer(X), 6 * X)
    assert fm.stats().launches == before + 1


def test_a_failed_trace_leaves_nothing():
    broken = [True]

    @fm.jit
    def function(x, k):
        y = x * k
        if broken[0]:
            raise ValueError("halfway")
        return y

    for _ in range(2):
        with pytest.raises(ValueError, match="halfway"):
            function(X, 2.0)
    broken[0] = False
    assert_same(function(X, 2.0), 2 * X)


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: x if x.sum() > 0 else [x], fm.TraceError, "np.where"),
        (lambda x: {1: x}[int(x[0])], fm.TraceError, "depends on an argument"),
        (lambda x: math.lgamma(x[0]), fm.TraceError, "lgamma"),
        (lambda x: x[:: x.argmax()], fm.TraceError, "argument"),
        (lambda x: x[x > 0].squeeze(), fm.TraceError, "depends on the data"),
        (lambda x: np.poly(x), fm.TraceError, "poly"),
        (lambda x: np.ones((2, 3)) + np.ones(4) * x[0], ValueError, r"\(2, 3\) and \(4,\)"),
    ],
)
def test_errors_name_the_line_and_the_cause(function, error, words):
    with pytest.raises(error, match=words) as caught:
        fm.jit(function)(X)
    assert isinstance(caught.value, fm.FusionError)
    assert f"test_calls.py:{function.__code__.co_firstlineno}" in str(caught.value)
    assert str(caught.value).count("\n") < 4


def test_arrays_that_cannot_be_traced():
    for array in (np.array([object()]), np.ma.masked_array(X)):
        with pytest.raises(TypeError, match=r"object|MaskedArray") as caught:
            scale(array)
        assert isinstance(caught.value, fm.FusionError)


def test_a_refusal_cannot_be_caught():
    def swallow(x):
        try:
            return x if x[0] > 0 else [x]
        except BaseException:
            return x

    with pytest.raises(fm.TraceError, match=r"test_calls\.py"):
        fm.jit(swallow)(X)


def test_eight_threads_share_one_cold_function():
    double = fm.jit(lambda x: x * 2 + 0.125)

    def work(n):
        return all((double(X + n) == (X + n) * 2 + 0.125).all() for _ in range(1000))

    with compiling_at_most(1), concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_traces_are_bounded_and_keep_no_argument():
    labelled = fm.jit(lambda x, k, label: x * k)
    for n in range(2 * MOST_TRACES):
        x = X.copy()
        labelled(x, 2.0, str(n))
    assert len(labelled._replays) <= MOST_TRACES + 1
    argument = weakref.ref(x)
    del x
    assert argument() is None


def test_pickling():
    for function in (scale, fm.jit(np.multiply)):
        assert_same(pickle.loads(pickle.dumps(function))(X, 3.0), 3 * X)


def test_the_log_says_why(monkeypatch, capsys):
    monkeypatch.setenv("FUSION_MLIR_LOG", "compiles")
    shift = fm.jit(lambda x: x + 0.4375)
    shift(X)
    shift(np.float32(X))
    first, second = capsys.readouterr().err.splitlines()
    assert "first call" in first
    assert "the dtype of x changed" in second


def test_a_second_process_compiles_nothing_and_sees_its_own_captures():
    script = (
        "import sys, numpy as np, fusion_mlir as fm\n"
        "gain = float(sys.argv[1])\n"
        "y = fm.jit(lambda x: x * gain - 0.5)(np.array([1.0, 2.0]))\n"
        "print(y.tolist(), fm.stats().compiles, 'iree.compiler' in sys.modules)"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", script, gain], text=True) for gain in "25"
    )
    assert first.startswith("[1.5, 3.5] 1")
    assert second == "[4.5, 9.5] 0 False\n"


class Simulation:
    def __init__(self):
        self.old, self.new, self.clock, self.log = X.copy(), X.copy(), {"steps": 0}, []

    def step(self, k):
        self.new[:] = self.old * k
        self.old, self.new = self.new, self.old
        self.clock["steps"] += 1

    def logged_step(self, k):
        self.step(k)
        self.log.append(k)


@pytest.mark.parametrize("method", [Simulation.step, Simulation.logged_step])
def test_changes_to_self_are_writes_to_an_argument(method):
    plain, passed, bound = Simulation(), Simulation(), Simulation()
    on_passed, on_bound = fm.jit(method), fm.jit(method.__get__(bound))
    for k in (2.0, 3.0, 4.0):
        method(plain, k)
        on_passed(passed, k)
        on_bound(k)
        assert_same([vars(passed), vars(bound)], [vars(plain)] * 2)


def test_results_outlive_their_function_and_memory_stays_flat():
    kept = fm.jit(lambda x, k: x * k)(X, 2.0)
    gc.collect()
    scale(X, 1.0)
    blocks, live = sys.getallocatedblocks(), fm.stats().live_bytes
    for step in range(10_000):
        scale(X, step / 3)
    assert sys.getallocatedblocks() < blocks + 100
    assert fm.stats().live_bytes <= live
    assert_same(kept, 2 * X)


@pytest.mark.thorough
def test_long_chains():
    def steps(x, count):
        for _ in range(count):
            x = x * 0.5 + 1
        return x

    def sums(x):
        for _ in range(40):
            x = x[1:] + x[:-1]
        return x

    for count in (100, 10_000):
        Both(steps)(X, count)
    Both(sums)(np.arange(100.0))
    Both(sum)([X + n for n in range(300)])


def test_a_lazy_selection_is_an_argument_like_any_tensor():
    tensor = fm.asarray(np.arange(4.0))
    for mask, expected in ((tensor > 1, [4.0, 6.0]), (tensor < 2, [0.0, 2.0])):
        assert scale(tensor[mask], 2.0).tolist() == expected
    assert fm.record(scale, tensor[tensor > 1]).inputs["x"].shape == (2,)


def test_the_constructor_of_tensor_names_the_way_to_make_one():
    with pytest.raises(TypeError, match=r"fm\.asarray"):
        fm.Tensor(X)
