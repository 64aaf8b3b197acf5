"""Python's loops and branches, unchanged, against plain Python."""

import copy
import math
import re

import numpy as np
import pytest

import fusion_mlir as fm
from benchmarks.loop_programs import PROGRAMS
from fusion_mlir.ir import pytree
from tests.jit.helpers import Both, compiling_at_most, tracing_exactly
from tests.jit.interpreter import interpreting
from tests.loops import generator, habits
from tests.runtime.helpers import require

X = np.random.default_rng(0).standard_normal(24)


def assert_agrees(function, jitted, *arguments):
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    found, expected = (jitted(*ours), ours), (function(*theirs), theirs)
    for got, wanted in zip(pytree.leaves(found), pytree.leaves(expected), strict=True):
        if isinstance(wanted, np.random.Generator):
            assert got.random() == wanted.random()
        elif wanted is None or type(wanted) in (str, int):
            assert (type(got), got) == (type(wanted), wanted)
        else:
            assert type(got) is type(wanted)
            np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-9, strict=True)


def habit_arguments(seed):
    rng = np.random.default_rng(seed)
    return rng.standard_normal(24), rng.integers(0, 10, 24)


def name_of(function):
    return function.__name__


@pytest.mark.thorough
@pytest.mark.parametrize("habit", habits.ROLLED + habits.UNROLLED, ids=name_of)
def test_a_habit_compiles_and_agrees(habit, monkeypatch, capsys):
    monkeypatch.setenv("FUSION_MLIR_LOG", "compiles")
    jitted = fm.jit(habit)
    for seed in range(4):
        assert_agrees(habit, jitted, *habit_arguments(seed))
    is_unrolled = "is unrolled, because" in capsys.readouterr().err
    assert is_unrolled == (habit in habits.UNROLLED and habit is not habits.numbers_alone)


@pytest.mark.thorough
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_scientific_program(name):
    function, arguments = PROGRAMS[name]
    assert_agrees(function, fm.jit(function), *arguments(np.random.default_rng(0), 0.002))


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_generated_programs_agree_rolled_unrolled_and_plain(first):
    outcomes = [generator.check(seed) for seed in range(first, first + 10)]
    assert outcomes.count("compiled") >= 7


@pytest.mark.thorough
@pytest.mark.parametrize("first", range(100, 130, 10))
def test_generated_programs_compile(first):
    outcomes = [generator.check(seed, "cpu") for seed in range(first, first + 10)]
    assert outcomes.count("compiled") >= 7


def decay(x, steps):
    for i in range(steps):
        x[i % 24] += x[(i - 1) % 24] * 0.5 - x[i % 24]
    return x.sum()


def test_a_trip_count_is_an_argument():
    jitted = fm.jit(decay)
    with compiling_at_most(1), tracing_exactly(1):
        for steps in (10, 3, 5000, 1):
            assert_agrees(decay, jitted, X, steps)
    assert_agrees(decay, jitted, X, 0)
    assert_agrees(decay, jitted, X, -4)


def test_an_index_out_of_range_names_its_line_and_stops_the_writes():
    def spread(x, k):
        for i in range(len(k)):
            x[i] = 1
            x[k[i]] += 1
            x[i] = 2

    jitted, k = fm.jit(spread), np.arange(12)
    k[5] = 24
    padded = np.zeros(26)
    line = spread.__code__.co_firstlineno + 3
    with pytest.raises(IndexError, match=rf"test_capture\.py:{line}"):
        jitted(padded[1:-1], k)
    np.testing.assert_array_equal(padded[7:], 0)
    assert padded[0] == 0 and padded[6] != 2


def test_an_element_as_a_key_is_explained():
    with pytest.warns(fm.NotCompiledWarning, match="element as a key of a dict"):
        assert fm.jit(lambda k: {k[0]: 1})(np.arange(3)) == {0: 1}


@pytest.mark.parametrize("wrap", [enumerate, iter, lambda items: (x for x in items)])
def test_an_iterator_never_misses_what_a_branch_appends(wrap):
    def count(x):
        queue, steps = [0], 0
        for _ in wrap(queue):
            steps += 1
            if x[steps] > 0:
                queue.append(steps)
        return steps

    with pytest.raises(fm.TraceError, match="list"):
        fm.jit(count)(np.array([0.0, 1.0, 1.0, -1.0]))


class Diverged(Exception):
    pass


def iterate(x, limit):
    assert limit > 0, "the limit must be positive"
    for step in range(100):
        x *= 1.5
        if x.max() > limit:
            raise Diverged(f"at step {step}")
        assert x.min() > -1e6, "too low"
    return x[0]


def test_raise_and_assert_give_pythons_own_errors_and_writes():
    jitted = fm.jit(iterate)
    assert_agrees(iterate, jitted, np.zeros(3), 1.0)
    for start, error, words in ((1.0, Diverged, "at step 5$"), (-1.0, AssertionError, "too low")):
        ours, theirs = np.full(3, start), np.full(3, start)
        for function, x in ((jitted, ours), (iterate, theirs)):
            with pytest.raises(error, match=words):
                function(x, 10.0)
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.thorough
def test_a_recorded_raise_is_a_check():
    model = fm.compile(fm.record(iterate, np.zeros(3), 10.0), "cpu-host")
    assert model(np.zeros(3), 10.0) == 0
    with pytest.raises(RuntimeError, match=r"(?s)Diverged.*test_capture\.py"):
        model(np.ones(3), 10.0)
    with pytest.raises(AssertionError, match="too low"):
        model(-np.ones(3), 10.0)


def test_pythons_numbers_keep_their_errors_and_their_width():
    def function(x, k):
        total, product = 0.0, 1
        for i in range(len(k)):
            total += math.sqrt(x[i]) / int(k[i])
            product *= int(k[i])
            if k[i] > 1000:
                found = i
        return total, product, found

    jitted, k = fm.jit(function), np.array([1001] + [2] * 11)
    assert_agrees(function, jitted, np.ones(12), k)
    with pytest.warns(fm.NotCompiledWarning, match=r"does not fit.*test_capture\.py"):
        assert jitted(np.ones(12), k * 1000)[1] == 1001 * 2**11 * 1000**12
    for x, counts, error in (
        (-np.ones(12), k, ValueError),
        (np.ones(12), k - 2, ZeroDivisionError),
        (np.ones(12), k - 1, UnboundLocalError),
    ):
        with pytest.raises(error):
            jitted(x, counts)


def walk(rng, x, steps):
    legacy = np.random.RandomState(3)
    for i in range(steps):
        x[0] += rng.normal(x[1], 0.5) + rng.uniform(-1, 1, 3).sum()
        for _ in range(10):
            x[rng.integers(len(x))] *= rng.random()
        x[1] = i
    for _ in range(20):
        x += legacy.randn(len(x)) + legacy.normal(2, 3)
    for _ in range(steps):
        x[2] += rng.integers(5) - rng.integers(5)
    for _ in range(steps):
        x[3] += rng.random(dtype=np.float32) + legacy.uniform(1, 0)
    return x + rng.random()


def test_draws_in_counted_loops_keep_numpys_stream():
    jitted = fm.jit(walk)
    with interpreting():
        for steps in (12, 30):
            assert_agrees(walk, jitted, np.random.default_rng(steps), X, steps)


@pytest.mark.parametrize(("width", "error"), [(-1, ValueError), (np.inf, OverflowError)])
def test_a_draw_in_a_loop_checks_its_range(width, error):
    def total(rng, widths):
        return sum(rng.uniform(0, each) for each in widths)

    jitted, widths = fm.jit(total), np.ones(12)
    with interpreting():
        assert_agrees(total, jitted, np.random.default_rng(0), widths)
        widths[7] = width
        with pytest.raises(error):
            jitted(np.random.default_rng(0), widths)


def test_our_own_draws_differ_from_step_to_step():
    def draws(x):
        for i in range(len(x)):
            for j in range(len(x)):
                x[i, j] = fm.random.uniform()

    x = np.zeros((10, 10))
    with interpreting():
        fm.jit(draws)(x)
    assert len(np.unique(x)) == x.size


def test_a_loop_appends_to_the_callers_list_and_changes_its_attributes():
    class Simulation:
        def __init__(self):
            self.time, self.state, self.history = 0.0, np.ones(2), [-1.0]

    def run(simulation):
        for _ in range(50):
            simulation.time += 0.25
            simulation.state = simulation.state * 0.5 + 1
            simulation.history.append(simulation.state[0])

    ours, theirs, jitted = Simulation(), Simulation(), fm.jit(run)
    with interpreting():
        for _ in range(2):
            jitted(ours), run(theirs)
    assert (ours.time, ours.history) == (theirs.time, theirs.history)
    np.testing.assert_array_equal(ours.state, theirs.state)


def test_a_short_loop_that_prints_is_unrolled_and_a_long_one_runs_plain(capsys):
    def noisy(x, steps):
        for step in range(steps):
            x = x * 0.5
            if step % 10 == 0:
                print(step)
        return x

    with interpreting():
        Both(noisy)(X, 25)
    assert capsys.readouterr().out.split() == ["0", "10", "20"] * 2
    with pytest.warns(fm.NotCompiledWarning, match=r"unrolls into.*test_capture\.py.*: "):
        fm.jit(noisy)(X, 10**5)
    assert len(capsys.readouterr().out.split()) == 10**4


def test_formatted_text_does_not_keep_a_loop_from_compiling(capsys):
    def halved(x):
        for step in range(12):
            x = x * 0.5
            if step % 5 == 0:
                print(f"step {step}: {x.sum():.3f}")
        return x

    def reported(x):
        print(f"from {x[0]:.2f} to", halved(x)[0])

    reported(X)
    expected = capsys.readouterr().out
    with interpreting():
        fm.jit(reported)(X)
    assert capsys.readouterr().out == expected


def test_a_conditional_expression_may_give_none_or_a_string():
    def signed(x):
        sign = "positive" if x[0] > 0 else "negative" if x[0] < 0 else None
        return sign, x * 2

    with interpreting():
        for function in map(Both, (signed, lambda x: None if x[0] > 0 else x + 1)):
            for x in (X, -X, 0 * X):
                function(x)


def test_without_source_a_loop_is_unrolled_and_a_condition_is_refused():
    scope = {}
    exec("def f(x):\n for i in range(20): x = x + i\n return x", scope)
    exec("def g(x):\n return x if x[0] > 0 else -x", scope)
    with interpreting():
        Both(scope["f"])(X)
    with pytest.raises(fm.TraceError, match=r"np\.where"):
        fm.jit(scope["g"])(X)


def test_a_source_file_that_has_changed_is_not_used(tmp_path):
    path, scope = tmp_path / "edited.py", {}
    path.write_text("def f(x):\n    for i in range(20):\n        x = x + i\n    return x\n")
    exec(compile(path.read_text(), path, "exec"), scope)
    path.write_text(path.read_text().replace("x + i", "x - i"))
    with interpreting():
        Both(scope["f"])(X)


def test_what_a_condition_cannot_merge_is_refused_with_its_name():
    def grow(x):
        while x.sum() < 100:
            x = np.append(x, 1)
        return x

    def factorial(n):
        return 1 if n < 2 else n * factorial(n - 1)

    with pytest.raises(fm.TraceError, match=r"(?s)`x` is either an array.*test_capture\.py"):
        fm.jit(grow)(X)
    with pytest.raises(fm.TraceError, match="recursion"):
        fm.jit(factorial)(np.array(5))


@pytest.mark.thorough
def test_a_solver_with_a_tolerance_is_one_artifact_for_any_size(tmp_path):
    solve, arguments = PROGRAMS["conjugate_gradients"]
    specs = (fm.TensorSpec(shape, "float64") for shape in (("n", "n"), ("n",), ()))
    fm.compile(fm.record(solve, *specs), "cpu-host").save(tmp_path / "solver.fusion")
    model = fm.load(tmp_path / "solver.fusion")
    for scale in (0.001, 0.1, 2):
        a, b, tolerance = arguments(np.random.default_rng(0), scale)
        np.testing.assert_allclose(a @ model(a, b, tolerance), b, atol=1e-9)


def test_bool_of_an_array_can_be_returned():
    with interpreting():
        Both(lambda x: bool(x.any()))(X)


def test_a_vulkan_kernel_that_reads_what_it_wrote_declares_no_buffer_read_only():
    """NVIDIA's driver would give it stale values."""

    def smooth(x, y):
        for i in range(1, len(x)):
            x[i] = (x[i - 1] + y[i]) / 2

    def spirv(function):
        return fm.dump(function, X.copy(), X, stage="asm", target="vulkan")

    assert "non_writable" not in spirv(smooth)
    assert "non_writable" in spirv(np.add)


@pytest.mark.thorough
@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_portable_loops_write_to_their_arguments(device):
    require(device)
    outcomes = [generator.check(seed, device, portable=True) for seed in (3006, 3009, 3033)]
    assert outcomes == ["compiled"] * 3
    assert fm.explain(iterate, X, 1.0, portable=True).kernels[-1].writes == ("x",)


def test_a_long_list_of_numbers_is_read_at_each_call():
    def visit(x, places):
        for place in places:
            x[place % 24] += 1
        return place

    jitted = fm.jit(visit)
    with interpreting():
        for places in ([3] * 150, [-5] * 150, [1 << 70] * 150, [*range(170)], [True] * 140):
            assert_agrees(visit, jitted, X, places)


def test_no_spirv_branch_has_one_target_twice():
    jitted = fm.jit(habits.a_short_loop_that_ends_early)
    spirv = fm.dump(jitted, *habit_arguments(0), stage="asm", target="vulkan")
    targets = re.findall(r"BranchConditional %\w+, (\^bb\d+).*, (\^bb\d+)", spirv)
    assert targets and all(first != second for first, second in targets)


@pytest.mark.parametrize("side", [3, 9])
def test_a_window_whose_width_is_an_argument(side):
    def window(u, w, side):
        rows, columns = (n - side + 1 for n in u.shape)
        taps = [(i, j) for i in range(side) for j in range(side)]
        return sum(u[i : i + rows, j : j + columns] * w[i, j] for i, j in taps)

    Both(window)(np.outer(X, X), np.outer(X[:side], X[:side]), side)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_a_python_int_does_not_wrap_for_sharing_a_variable_with_a_narrow_one(dtype):
    def total(k):
        count = 0
        for v in k:
            count += (v if v > 120 else 100) // 2
        return int(count), int(-(k[0] if k[0] > 120 else 100) * 100 * 100 * 100 * 100)

    jitted = fm.jit(total)
    with interpreting(), pytest.warns(fm.NotCompiledWarning, match="does not fit"):
        for k in (np.zeros(12, dtype), np.full(12, 127, dtype)):
            assert jitted(k) == total(k)


def test_integers_that_outgrow_int64_after_writes():
    def factorials(x, k):
        factorial = 1
        for i in range(len(x)):
            factorial *= i + 1
            x[i] += factorial % 1009

    with interpreting(), pytest.warns(fm.NotCompiledWarning, match="does not fit"):
        assert_agrees(factorials, fm.jit(factorials), *habit_arguments(0))


@pytest.mark.parametrize("join", [np.stack, np.concatenate, np.vstack, np.column_stack])
def test_joining_a_list_that_stays_empty_is_an_error(join):
    jitted = fm.jit(lambda rows: join([row for row in rows if row[0] > 0]))
    rows = np.ones((20, 3))
    assert np.array_equal(jitted(rows), join(list(rows)))
    with pytest.raises(ValueError, match="at least one array"):
        jitted(-rows)
