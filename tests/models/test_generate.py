"""Text generation: tiny random models against their plain NumPy, and distilgpt2 as a command."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

import fusion_mlir as fm
from tests.tiers import thorough, tiered

CONFIG = {
    "model_type": "llama",
    "hidden_size": 192,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000,
}


def tiny_llama(precision):
    models, rng = importlib.import_module("language_models"), np.random.default_rng(0)
    shapes = {"embed_tokens": (401, 192), "norm": (192,)}
    for n in range(2):
        layer = {"input_layernorm": (192,), "post_attention_layernorm": (192,)}
        layer |= {f"self_attn.{r}_proj": (64 if r in "kv" else 192, 192) for r in "qkvo"}
        layer |= {"mlp.gate_proj": (352, 192), "mlp.up_proj": (352, 192)}
        layer["mlp.down_proj"] = (192, 352)
        shapes |= {f"layers.{n}.{name}": shape for name, shape in layer.items()}
    weights = {}
    for name, shape in shapes.items():
        x = rng.standard_normal(shape, np.float32)
        parts = models.compressed(x / shape[1] ** 0.5, precision) if x.ndim == 2 else (x,)
        weights[f"{name}.weight"] = parts
    return models.decoder(CONFIG, weights, precision)


@pytest.mark.parametrize(
    "precision", tiered(thorough=["int4"], exhaustive=["float32", "float16", "int8"])
)
def test_one_artifact_reads_the_prompt_and_makes_steps(precision):
    generate, decoder = (
        pytest.importorskip("generate", exc_type=ModuleNotFoundError),
        tiny_llama(precision),
    )
    step = fm.compile(generate.recorded(decoder))
    caches = generate.empty_caches(step, 300)
    expected = [np.zeros(decoder.cache_shape(300), decoder.dtype) for _ in caches]
    tokens, seen = np.random.default_rng(1).integers(401, size=301), 0
    tolerance = 2e-2 if precision == "float16" else 2e-4
    for count in (1, 19, 1, 2, 3, 270, 1, 3):
        arguments, seen = (tokens[:seen], tokens[seen : seen + count]), seen + count
        found, wanted = step(*arguments, caches), decoder.step(*arguments, expected)
        np.testing.assert_allclose(found, wanted, atol=tolerance)
    with pytest.raises(ValueError, match="capacity"):
        step(tokens[:300], tokens[300:], caches)
    np.testing.assert_allclose(np.array([*map(np.asarray, caches)]), expected, atol=tolerance)


def test_a_step_writes_only_its_own_part_of_the_cache():
    generate = pytest.importorskip("generate", exc_type=ModuleNotFoundError)
    text = fm.dump(generate.recorded(tiny_llama("float32")), stage="fused", target="cpu-avx2")
    stores = [line for line in text.splitlines() if "fusion.store" in line]
    assert stores and all('"fresh"' in line for line in stores)
    assert 'schedule = "attention"' in text


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_compressed_weights_are_within_a_step(precision):
    models = importlib.import_module("language_models")
    matrix = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    matrix[2] = 0
    error = np.abs(models.expanded(*models.compressed(matrix, precision)) - matrix).max()
    assert 0 < error <= np.abs(matrix).max() / (254 if precision == "int8" else 8)


@thorough
def test_distilgpt2_continues_a_prompt(examples):
    pytest.importorskip("tokenizers")
    command = [sys.executable, examples / "generate.py", "Monday, Tuesday, Wednesday,"]
    command += ["--model", "distilbert/distilgpt2", "--precision", "int8", "--tokens", "3"]
    done = subprocess.run(command, check=True, capture_output=True, text=True, timeout=600)
    assert done.stdout.startswith(" Thursday")
