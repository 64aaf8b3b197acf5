"""Lazy streams: what runs, when, and with which plan."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.compiler.lifting import Immediate, lift
from fusion_mlir.ir import build, dtypes
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.tensor import stream
from tests.tiers import thorough


@pytest.fixture(autouse=True)
def empty_stream():
    gc.collect()
    with contextlib.suppress(fm.FusionError):
        fm.sync()


@contextlib.contextmanager
def new_plans(most):
    before = fm.stats()
    yield
    after = fm.stats()
    assert after.compiles + after.disk_hits - before.compiles - before.disk_hits <= most


def test_one_plan_serves_other_ids_scalars_and_offsets():
    x = np.arange(50, dtype=np.float32)
    with new_plans(1):
        for n in range(20):
            y = fm.asarray(x)[n : n + 7] * (n - 3.0) + 1
            np.testing.assert_array_equal(y.numpy(), x[n : n + 7] * (n - 3.0) + 1)


@thorough
def test_special_exponents_stay_exact():
    x = np.float32([-np.inf, 3.3, -0.0])
    with np.errstate(invalid="ignore"):
        for exponent in (0.5, 2):
            np.testing.assert_array_equal((fm.asarray(x) ** exponent).numpy(), x**exponent)


@thorough
def test_many_constants_are_lifted_once_they_vary():
    def polynomial(x, last):
        y = x
        for n in range(40):
            y = y * x + (last if n > 36 else n)
        return y

    x = np.arange(-4, 5, dtype=np.int32)
    with new_plans(2):
        for last in range(100, 110):
            np.testing.assert_array_equal(polynomial(fm.asarray(x), last), polynomial(x, last))


def test_numbers_that_move_together_share_an_argument():
    immediates = [Immediate(n, dtypes.INT8 if n < 3 else None) for n in range(6)]
    lifting = lift(immediates, [[1, 1, 5, 0, 2, 9], [2, 2, 5, 10, 12, 9]], "a")
    assert lifting.arguments([7, 7, 5, 3, 5, 9]) == {"a.0": 7, "a.1": 3}
    for other in ([7, 8, 5, 3, 5, 9], [7, 7, 6, 3, 5, 9], [7, 7, 5, 3, 6, 9], [7, 7, 5, 3, 5, 8]):
        assert lifting.arguments(other) is None


def test_only_values_with_a_handle_are_stored_and_a_last_use_frees():
    idle = fm.stats()
    x = fm.asarray(np.ones(1000, np.float32))
    h = x + x
    y = (h * h - h) * h
    dropped = np.sqrt(y)
    del x, dropped
    assert (fm.stats().launches, fm.stats().live_bytes) == (idle.launches, idle.live_bytes + 4000)
    assert y.numpy()[0] == 4 and h.numpy()[0] == 2
    assert fm.stats().launches == idle.launches + 1
    assert fm.stats().live_bytes == idle.live_bytes + 8000


def test_sync_of_one_tensor_leaves_unrelated_work_pending():
    x = fm.asarray(np.ones(1000, np.float32))
    first, second = x + x, x + x
    idle = fm.stats().live_bytes
    fm.sync(first)
    assert fm.stats().live_bytes == idle + 4000
    fm.sync()
    assert fm.stats().live_bytes == idle + 8000 and second.numpy()[0] == 2


@pytest.mark.parametrize("steps", [500, pytest.param(100_000, marks=thorough)])
def test_a_long_loop_is_bounded_and_reuses_its_pieces(steps):
    def count(total):
        for step in range(steps):
            total = total + 3
            total = total - 1
            total = total - 1
            if step == steps // 2:
                objects = len(gc.get_objects())
        assert len(gc.get_objects()) < objects + 20 * stream.CUT_LENGTH
        return total

    with new_plans(4):
        assert count(fm.zeros((), np.float64)).item() == steps


def test_a_loop_does_not_hoard_its_inputs(monkeypatch):
    monkeypatch.setattr(stream, "_MANY_BYTES", 10_000)
    idle = fm.stats().live_bytes
    total = fm.asarray(np.zeros(1000, np.float32))
    for _ in range(70):
        total = total + fm.asarray(np.ones(1000, np.float32))
        assert fm.stats().live_bytes <= idle + 10 * 4000
    assert total.numpy()[0] == 70


def test_a_failed_run_loses_nothing(monkeypatch):
    def fail(*_, **__):
        raise failure

    x = fm.asarray(np.int16([1, 2]))
    y, z = x * x, x * x * x
    for failure in (fm.CompileError("no luck"), KeyboardInterrupt()):
        with monkeypatch.context() as patch, pytest.raises(type(failure)):
            patch.setattr("fusion_mlir.compiler.plans.plan_for", fail)
            y.numpy()
    assert z.numpy().tolist() == [1, 8] and y.numpy().tolist() == [1, 4]


def test_a_value_that_cannot_run_does_not_hold_up_the_others():
    cpu = get_device("cpu")
    leaked = stream.Cell(-build.placeholder(fm.TensorSpec((2,), "float32")), cpu)
    x = fm.asarray(np.ones(1000, np.float32))
    assert (x + x).numpy()[0] == 2
    with pytest.raises(fm.TraceError):
        stream.realise(leaked)


def test_index_errors_wait_for_a_dependent_read_or_sync():
    table = fm.asarray(np.int32([10, 20, 30]))
    bad, good = table[fm.asarray([3])], table[fm.asarray([-1])]
    assert good.numpy().tolist() == [30]
    with pytest.raises(IndexError, match=r"test_streams\.py:\d+"):
        fm.sync()
    fm.sync()
    with pytest.raises(IndexError):
        (bad + bad).numpy()


def test_draws_are_fresh_repeatable_and_share_a_plan():
    def draws():
        fm.random.seed(5)
        return [fm.random.uniform(size=8).numpy().tolist() for _ in range(3)]

    with new_plans(1):
        first = draws()
        assert first == draws() and first[0] != first[1] != first[2]


def test_threads_read_a_tensor_that_another_keeps_replacing():
    shared = [fm.asarray(np.zeros(1000, np.float32))]
    one = fm.asarray(np.ones(1000, np.float32))
    done = threading.Event()

    def read(_):
        last = 0
        while not done.wait(0.0005):
            seen = shared[0].numpy()
            assert seen.min() == seen.max() >= last
            last = seen[0]

    with ThreadPoolExecutor(3) as threads:
        readers = threads.map(read, range(3))
        try:
            for _ in range(200):
                shared[0] = shared[0] + one
                done.wait(0.0002)
                fm.sync()
        finally:
            done.set()
        list(readers)
        assert threads.submit(lambda: shared[0] + one).result().numpy()[0] == 201
