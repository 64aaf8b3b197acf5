"""Ctrl-C ends a compiled loop, wherever that runs."""

import subprocess
import sys

import pytest

from fusion_mlir import settings

PROGRAM = """
import os, signal, sys, threading
import numpy as np
import fusion_mlir as fm

@fm.jit
def halve(x, limit):
    while x.max() > limit:
        x = x * 0.5
    return x

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
x = np.ones(int(sys.argv[1]))
halve(x, 0.1)
for _ in range(2):
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        halve(x, -1.0)
    except KeyboardInterrupt:
        print("interrupted", halve(x, 0.1)[0])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="a process cannot send itself Ctrl-C")
@pytest.mark.parametrize("size", [4, pytest.param(1 << 20, marks=pytest.mark.thorough)])
def test_an_endless_loop_ends_and_later_calls_work(size, tmp_path):
    (path := tmp_path / "endless.py").write_text(PROGRAM)
    done = subprocess.run([sys.executable, path, str(size)], capture_output=True, timeout=120)
    assert done.stdout.split() == [b"interrupted", b"0.0625"] * 2, (settings.default_device(), done)
