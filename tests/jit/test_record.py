"""`fm.record`, and the kernels that everyday formulas become."""

import importlib
import math
import sys
import threading

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.ir import pytree
from tests.jit.helpers import X, assert_same
from tests.reference import evaluate

ROWS = fm.TensorSpec(("rows", 2), "float64")


def test_names_and_nesting():
    def function(x, layers, k, *, bias):
        return {"y": x * layers[0]["w"] * k + bias, "more": (x.sum(), None)}

    graph = fm.record(fm.jit(function), ROWS, [{"w": X}], 3.0, bias=X)
    assert list(graph.inputs) == ["x", "layers.0.w", "bias"]
    assert list(graph.outputs) == ["y", "more.0"]
    model, x = fm.compile(graph, targets=["cpu-host"]), np.ones((3, 2))
    expected = function(x, [{"w": 2 * X}], 3.0, bias=X)
    np.testing.assert_equal(model(x, [{"w": 2 * X}], 3.0, bias=X), expected)
    np.testing.assert_equal(model(x, [{"w": 2 * X}], bias=X), expected)
    with pytest.raises(fm.FusionError, match="k was recorded as the constant 3"):
        model(x, [{"w": X}], 4.0, bias=X)
    assert list(fm.record(lambda x: (x, [x + 1]), X).outputs) == ["out0", "out1.0"]


def test_captured_values_are_snapshots():
    array, tensor = X.copy(), fm.asarray(X)
    graph = fm.record(lambda x: x * array + tensor, X)
    array[:], tensor[:] = 0, 0
    assert_same(evaluate(graph, {"x": X})["out0"], X * X + X)


def test_numbers_made_from_symbolic_sizes():
    def function(x):
        n = len(x)
        return x.reshape(2 * n) * (1 / n) / math.sqrt(n) * np.log(n) * n**0.5

    x = np.ones((5, 2))
    np.testing.assert_allclose(evaluate(fm.record(function, ROWS), {"x": x})["out0"], function(x))


CAPTURED = np.zeros(2)


def write(x):
    CAPTURED[0] = x[0, 0]
    return x


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (write, "writes to CAPTURED"),
        (lambda x: x + np.random.rand(2), "fm.random"),
        (lambda x: x * len("-" * len(x)), "rows"),
        (lambda x: None, "no array"),
        (lambda x: (x, object()), "object"),
    ],
)
def test_refusals(function, words):
    with pytest.raises(fm.TraceError, match=words):
        fm.record(function, ROWS)


@pytest.mark.parametrize(
    "bad", [None, {}, {"arguments": [], "results": ["tensor", "y"]}, {"arguments": 1, "results": 2}]
)
def test_a_malformed_structure_is_a_format_error(bad):
    with pytest.raises(fm.FormatError):
        pytree.check(bad, ["x"], ["y"])


W, B = fm.asarray(np.ones((96, 80), np.float32)), fm.asarray(np.ones(80, np.float32))


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def layer_norm(x):
    return (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)


def dense_gelu(x):
    h = x @ W + B
    return 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h**3)))


@pytest.mark.parametrize("function", [softmax, layer_norm, dense_gelu])
def test_one_kernel_each(function):
    x = np.random.default_rng(0).standard_normal((70, 96), dtype=np.float32)
    jitted = fm.jit(function)
    jitted(x)
    before = fm.stats().launches
    found = jitted(x)
    assert fm.stats().launches == before + 1
    expected = evaluate(fm.record(function, x), {"x": x})["out0"]
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-5)


def test_options():
    x = np.float32([[1, 2, 3], [5, 8, 11]]).T

    def variance(t):
        m = t.mean(1, keepdims=True)
        return m, ((t - m) ** 2).mean(1)

    launches = []
    for options in ({}, {"fuse": False}, {"portable": True, "device": "cpu"}):
        before = fm.stats().launches
        assert_same(fm.jit(**options)(variance)(x), variance(x))
        launches.append(fm.stats().launches - before)
    assert launches[1] > launches[0]
    with pytest.raises(fm.DeviceError):
        fm.jit(variance, device="abacus")(x)


@pytest.mark.thorough
def test_the_device_follows_the_tensors():
    if "vulkan" not in fm.devices():
        pytest.skip("there is no Vulkan device")
    x = np.float32([1, 2])
    weight = fm.asarray(x, device="vulkan")

    def function(x):
        return x * weight + np.ones(2, np.float32) + fm.zeros(2, "float32", device=weight.device)

    assert_same(fm.jit(function)(x), x * x + 1)
    assert fm.jit(function)(weight).device == "vulkan"
    for jitted, argument in (
        (fm.jit(function), fm.asarray(x)),
        (fm.jit(function, device="cpu"), x),
    ):
        with pytest.raises(fm.DeviceError, match="weight is on vulkan"):
            jitted(argument)


def test_a_captured_tensor_is_shared_and_its_later_changes_are_not():
    weight = fm.asarray(np.ones((300, 300), np.float32))
    graph = fm.record(lambda x: x + weight, fm.TensorSpec((), "float32"))
    [constant] = graph.constants.values()
    assert np.shares_memory(constant, np.asarray(weight, copy=False))
    for step in range(3):
        weight += 1
        weight[step] = 7
        fm.sync(weight)
    np.testing.assert_array_equal(constant, 1)


LIBRARY = """
import threading
import numpy as np

lock = threading.Lock()

class Options:
    pass

def load(path):
    with lock:
        threading.local().options = Options()  # No trace can hand this over.
        return np.load(path)

def scaled(x, path):
    return x * np.load(path)

def draw():
    return np.random.rand(2)
"""


def test_what_an_installed_library_loads_is_a_constant(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "loaders.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "loaders", raising=False)
    loaders = importlib.import_module("loaders")
    np.save(path := str(tmp_path / "w.npy"), X)
    graph = fm.record(lambda x: loaders.scaled(x, path) + loaders.load(path), X)
    assert [array.tolist() for array in graph.constants.values()] == [X.tolist()] * 2
    with pytest.raises(FileNotFoundError):
        fm.record(lambda x: x + loaders.load(path + "z"), X)
    with pytest.raises(fm.TraceError, match="once"):
        fm.record(lambda x: x + loaders.draw(), X)


def test_an_error_leaves_a_with_block_as_itself_and_releases_it():
    lock = threading.Lock()

    def function(x):
        with lock:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fm.record(function, X)
    assert not lock.locked()
