"""Living in a real process: start, fork, threads, Ctrl-C and exit, on each device."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.codegen.iree import compile_module
from fusion_mlir.compiler.driver import lowered
from fusion_mlir.runtime.forks import Lock
from tests.runtime.helpers import bound, doubling, graph_of, on_each_device, require, run_python

DOUBLE = """
import os, threading
from tests.runtime.helpers import bound, doubling

def check(double):
    for size in (10, 2_000_000):
        assert (double.arrays([np.ones(size, np.float32)], {})[0] == 2).all()
"""


@pytest.fixture(autouse=True)
def warm_disk_cache():
    from fusion_mlir.compiler.cache import program_for

    program_for(doubling(), targets.Options(targets.host_cpu()))


def test_a_second_process_needs_no_compiler_and_survives_fork_and_exit():
    source = """
assert not any(name.startswith("iree") for name in sys.modules)
double = bound(doubling())
check(double)
assert (fm.stats().compiles, fm.stats().disk_hits) == (0, 1)
assert "iree.compiler" not in sys.modules

def forever():
    while True:
        check(double)

threading.Thread(target=forever, daemon=True).start()
kept = double.arrays([np.ones(5, np.float32)], {})
for _ in range(3):
    if (child := os.fork()) == 0:
        check(double)
        check(bound(doubling()))
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
print("done")
"""
    environment = {"FUSION_MLIR_THREADS": "2", "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert run_python(DOUBLE + source, **environment) == "done\n"


@pytest.mark.thorough
@pytest.mark.parametrize("device", ["vulkan", "cuda"])
def test_a_gpu_after_fork_suggests_spawn(device):
    require(device)
    bound(doubling(), device)
    source = """
double = bound(doubling(), sys.argv[1])
check(double)
kept = double([np.ones(5, np.float32)], {})
if (child := os.fork()) == 0:
    try:
        check(double)
    except fm.DeviceError as error:
        print(error, flush=True)
    del kept
    os._exit(0)  # As multiprocessing does. NVIDIA's exit handlers crash in a child.
assert os.waitpid(child, 0)[1] == 0
check(double)
"""
    quiet = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert "'spawn'" in run_python(DOUBLE + source, device, **quiet)


@on_each_device
def test_new_threads_load_allocate_copy_and_launch(device):
    require(device)
    triple = fm.jit(lambda x: x * 3, device=device)
    graph = graph_of(lambda x: [x * 29], (("n",), "int32"))

    def work(number):
        for step in range(20):
            x = np.full(1000 + 997 * (number + 8 * step), number, np.int32)  # New size classes.
            assert (bound(graph, device).arrays([x], {})[0] == 29 * number).all()
            tensor = fm.asarray(x[:100], device=device)
            assert ((triple(tensor) + 1).numpy() == 3 * number + 1).all()
        return tensor

    with ThreadPoolExecutor(8) as threads:
        assert [x.numpy()[0] for x in threads.map(work, range(8))] == list(range(8))


@on_each_device
def test_exit_with_threads_at_work_on_a_device_that_a_dead_thread_opened(device):
    require(device)
    bound(doubling(), device)
    source = """
made, busy = [], threading.Barrier(3)
opener = threading.Thread(target=lambda: made.append(bound(doubling(), sys.argv[1])))
opener.start()
opener.join()
check(double := made[0])

def forever():
    check(double)
    busy.wait()
    while True:
        check(double)

def after_the_main_thread():
    threading.main_thread().join()
    check(double)
    print("done")

for _ in range(2):
    threading.Thread(target=forever, daemon=True).start()
threading.Thread(target=after_the_main_thread).start()
busy.wait()
in_flight = [double([np.ones(1 << 18, np.float32)], {}) for _ in range(20)]
"""
    assert run_python(DOUBLE + source, device) == "done\n"


@on_each_device
@pytest.mark.parametrize("workers", ["1", pytest.param("2", marks=pytest.mark.thorough)])
def test_a_thread_with_a_small_stack(device, workers):
    require(device)
    source = """
import threading
x, argsort = np.random.rand(4096).astype("f4"), fm.jit(np.argsort, device=sys.argv[1])
threading.stack_size(128 << 10)
thread = threading.Thread(target=lambda: print((x[argsort(x)] == np.sort(x)).all()))
thread.start()
thread.join()
"""
    assert run_python(source, device, FUSION_MLIR_THREADS=workers) == "True\n"


@on_each_device
def test_ctrl_c_is_never_lost_and_breaks_nothing(device):
    """A timer interrupts warm work at random moments."""
    require(device)
    source = """
import contextvars, gc, os, random, signal, threading

device = sys.argv[1]
double, large = fm.jit(lambda x: x + x, device=device), np.ones(1 << 20, np.float32)
tally = fm.asarray(np.zeros((2, 64), np.int32), device=device)

def add_one():
    tally[:, 3] += 1

def work():
    kept = [double(large[:8]) for _ in range(5)]
    assert all(x[0] == 2 for x in kept)
    add_one()
    fm.sync(tally)
    if random.random() < 0.05:
        assert double(large)[-1] == 2

def check():
    "Both rows have had the same writes, and they still take one at a time."
    first, second = tally.numpy()[:, 3]
    add_one()
    assert first == second and tally.numpy()[0, 3] == first + 1
    return first + 1

random.seed(0)
for _ in range(100):
    work()
count, policy = check(), os.sched_getscheduler(0) if sys.platform == "linux" else None
gc.collect()
live = fm.stats().live_bytes
signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(400):
    started = 0
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            started += 1
            work()
        threading.Event().wait(5)
        sys.exit("an interrupt was lost")
    except KeyboardInterrupt:
        pass
    before, count = count, check()
    assert started - 1 <= count - before - 1 <= started

other = threading.Thread(target=work)  # It would wait for a lock that was left held.
other.start()
other.join()
gc.collect()
assert fm.stats().live_bytes <= live
assert policy is None or policy == os.sched_getscheduler(0)
assert not {"location", "importer"} & {each.name for each in contextvars.copy_context()}
print("done")
"""
    assert run_python(source, device) == "done\n"


def test_no_finaliser_runs_python_code():
    """Ctrl-C would be lost in it."""
    results = [bound(doubling()).arrays([np.ones(4, np.float32)], {}), fm.zeros(4) + 1, Lock()]
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    del results
    sys.setprofile(None)
    assert not calls


def test_ctrl_c_ends_the_compiler(tmp_path, monkeypatch):
    tool, note = tmp_path / "iree-compile", tmp_path / "pid"
    tool.write_text(f"#!/bin/sh\necho $$ > {note}.new; mv {note}.new {note}; exec sleep 60\n")
    tool.chmod(0o755)
    monkeypatch.setattr("fusion_mlir.codegen.iree.find_tool", lambda _: str(tool))
    options = targets.Options(targets.host_cpu())
    module = lowered(doubling(), options).module

    def interrupt():
        while not note.exists():
            time.sleep(0.02)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            compile_module(module, options.target)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    with pytest.raises(ProcessLookupError):
        os.kill(int(note.read_text()), 0)


def test_seeding_refuses_nonsense():
    for bad in (-1, 0.5, "7"):
        with pytest.raises(fm.FusionError):
            fm.random.seed(bad)
