"""One MiniLM file for every batch and length, on each kind of device."""

import importlib

import numpy as np
import pytest

import fusion_mlir as fm
from tests.runtime.helpers import require

pytestmark = pytest.mark.thorough

SHAPES = [(1, 1), (3, 17), (8, 128), (32, 256)]


def tokens(batch, length):
    generator = np.random.default_rng(0)
    lengths = generator.integers(1, length + 1, (batch, 1))
    lengths[0] = length
    return generator.integers(30522, size=(batch, length)), (np.arange(length) < lengths) * 1


def recorded(encode):
    spec = fm.TensorSpec(("batch", "length"), "int64")
    return fm.record(encode, spec, spec)


@pytest.fixture(scope="module")
def minilm():
    pytest.importorskip("huggingface_hub")
    return importlib.import_module("examples.minilm")


@pytest.fixture(scope="module")
def jitted(minilm):
    return minilm.compiled(*minilm.load(), device="cpu")


@pytest.fixture(scope="module")
def saved(jitted, tmp_path_factory):
    path = tmp_path_factory.mktemp("minilm") / "minilm.fusion"
    gpus = [name for name in ("cuda", "vulkan") if name in fm.devices()]
    fm.compile(recorded(jitted), ["cpu-host", *gpus]).save(path)
    return path


@pytest.mark.parametrize("device", ["cpu", "vulkan", "cuda"])
def test_it_gives_the_answers_of_the_jit_without_compiling(saved, jitted, device, pytestconfig):
    require(device)
    # Vulkan is usually emulated, at seconds for each 64 tokens; `--device vulkan` runs them all.
    is_brief = device == "vulkan" and pytestconfig.getoption("--device") != device
    answers = {shape: jitted(*tokens(*shape)) for shape in (SHAPES[:2] if is_brief else SHAPES)}
    before = fm.stats()
    encode = fm.load(saved, device)
    for shape, expected in answers.items():
        np.testing.assert_allclose(encode(*tokens(*shape)), expected, rtol=0, atol=2e-6)
    assert (fm.stats().compiles, fm.stats().disk_hits) == (before.compiles, before.disk_hits)
    with pytest.raises(ValueError, match="length = 513"):
        encode(*tokens(1, 513))


def test_one_narrow_layer_takes_the_largest_batch_on_vulkan(minilm):
    require("vulkan")
    config, weights = minilm.load()
    widths = config["hidden_size"], config["intermediate_size"]
    narrow = {
        name: array[tuple(slice(16 if size in widths else None) for size in array.shape)]
        for name, array in weights.items()
    }
    encode = minilm.encoder({**config, "num_hidden_layers": 1, "num_attention_heads": 1}, narrow)
    found = fm.compile(recorded(encode), "vulkan")(*tokens(32, 256))
    np.testing.assert_allclose(found, fm.jit(encode)(*tokens(32, 256)), rtol=0, atol=2e-6)


def test_it_is_little_more_than_its_weights(saved):
    weights = sum(array.nbytes for array in fm.load(saved).graph.constants.values())
    assert weights < saved.stat().st_size < 1.1 * weights
