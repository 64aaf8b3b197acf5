import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.compiler.plans import plan_for
from fusion_mlir.ir import build
from fusion_mlir.ir.graph import collect
from fusion_mlir.runtime.devices import get_device


def graph_of(function, *specs):
    inputs = {f"x{n}": build.placeholder(fm.TensorSpec(*spec)) for n, spec in enumerate(specs)}
    results = function(*inputs.values())
    return collect(inputs, {f"y{n}": value for n, value in enumerate(results)})


def bound(graph, device="cpu", **options):
    return plan_for(graph, get_device(device), **options).bind(graph.constants)


def doubling():
    """One plan for any length, which many tests and their subprocesses share."""
    return graph_of(lambda x: [x + x], (("n",), "float32"))


def require(device):
    if device not in fm.devices():
        pytest.skip(f"no {device} device")


on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("vulkan", marks=pytest.mark.thorough), "cuda"]
)


def placed(array, misalignment):
    """A copy of `array` that starts this many bytes after a multiple of 64."""
    memory = np.empty(array.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + misalignment
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def start_python(source, *arguments, **environment):
    prelude = "import sys, numpy as np, fusion_mlir as fm\n"
    return subprocess.Popen(
        [sys.executable, "-c", prelude + textwrap.dedent(source), *map(str, arguments)],
        env={**os.environ, **environment},
        cwd=os.path.dirname(os.path.dirname(os.path.dirname(__file__))),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What the process printed. It must end by itself, with success and no complaint."""
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, ""), errors
    return output


def run_python(source, *arguments, **environment):
    return finish(start_python(source, *arguments, **environment))
