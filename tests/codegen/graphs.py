"""Runs graphs of primitives through the compiler, and compares them with the NumPy interpreter."""

import numpy as np
import pytest

from fusion_mlir.compiler.checks import error_messages
from fusion_mlir.compiler.driver import build_program
from fusion_mlir.errors import DeviceError
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.graph import collect
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime.devices import get_device
from fusion_mlir.runtime.executables import Executable
from fusion_mlir.runtime.in_place import bind
from fusion_mlir.targets import BY_NAME, CUDA, Options
from tests.reference import evaluate


def device_or_skip(name):
    try:
        return get_device(name)
    except DeviceError as error:
        pytest.skip(str(error))


def gpu_or_skip(name):
    """The device and the target for a target's name. On Vulkan that is the device's own."""
    target = BY_NAME[name]
    device = device_or_skip(target.kind)
    if target.kind == "cuda" and target not in (device.target, CUDA):
        pytest.skip(f"{device.description} cannot run {name}")
    return device, target if target.kind == "cuda" else device.target


def graph_of(function, *specs):
    """Each spec is a shape and a dtype; a string in a shape is a symbolic size."""
    inputs = {f"x{n}": build.placeholder(TensorSpec(*spec)) for n, spec in enumerate(specs)}
    results = function(*inputs.values())
    return collect(inputs, {f"y{n}": result for n, result in enumerate(results)})


def compiled(graph, device, target=None, *, portable=False):
    program = build_program(graph, Options(target or device.target, portable=portable))
    return bind(Executable(program, device), graph.constants, error_messages(graph)).arrays


def assert_exact(graph, run, *arrays, scalars=None):
    """The results equal the interpreter's, and the arguments are as they were."""
    before = [array.copy() for array in arrays]
    results = run(list(arrays), scalars or {})
    expected = evaluate(graph, dict(zip(graph.inputs, before, strict=True)), scalars)
    for result, (name, wanted) in zip(results, expected.items(), strict=True):
        label = f"{name} for shapes {[array.shape for array in arrays]}"
        np.testing.assert_array_equal(_widened(result), _widened(wanted), label, strict=True)
    assert [array.tobytes() for array in arrays] == [array.tobytes() for array in before]
    return results, list(expected.values())


def _widened(array):
    return array.astype(np.float32) if array.dtype == dtypes.BFLOAT16 else array


def whole_numbers(shape, dtype, seed=0, low=-4, high=5):
    """So small that every order of summation is exact."""
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def awkward_numbers(shape, dtype, seed=0):
    """Every bit pattern, and many repeats of the values that order in special ways."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype == dtypes.BOOL:
        return rng.random(shape) < 0.5
    size = int(np.prod(shape))
    anything = np.frombuffer(rng.bytes(size * dtype.itemsize), dtype).reshape(shape)
    special = [0, 1, dtypes.lowest(dtype), dtypes.highest(dtype)]
    special += [-0.0, np.nan, -np.nan] if dtype in dtypes.FLOATS else []
    repeats = np.array(special, dtype)[rng.integers(len(special), size=shape)]
    return np.where(rng.random(shape) < 0.4, repeats, anything)
