"""Living in a real process: start, fork, Ctrl-C and exit."""

import os
import signal
import threading
import time

import pytest

import fusion_mlir as fm
from fusion_mlir import targets
from fusion_mlir.codegen.iree import compile_module
from fusion_mlir.compiler.driver import lowered
from tests.runtime.helpers import bound, doubling, require, run_python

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
def test_a_gpu_after_fork_suggests_spawn():
    require("vulkan")
    bound(doubling(), "vulkan")
    source = """
double = bound(doubling(), "vulkan")
check(double)
kept = double([np.ones(5, np.float32)], {})
if (child := os.fork()) == 0:
    try:
        check(double)
    except fm.DeviceError as error:
        print(error)
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
check(double)
"""
    assert "'spawn'" in run_python(DOUBLE + source, PYTHONWARNINGS="ignore::DeprecationWarning")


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
