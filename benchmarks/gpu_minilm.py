"""A model of MiniLM's shape, with seeded random weights, for the GPU's benchmark and tests."""

import numpy as np

CONFIG = {
    "vocab_size": 30522,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "max_position_embeddings": 512,
    "num_attention_heads": 12,
    "num_hidden_layers": 6,
    "layer_norm_eps": 1e-12,
}


def weight_shapes(config):
    width, hidden = config["hidden_size"], config["intermediate_size"]
    tables = {
        "word": config["vocab_size"],
        "position": config["max_position_embeddings"],
        "token_type": 2,
    }
    layers = {"embeddings.LayerNorm": (width,)}
    for layer in (f"encoder.layer.{n}" for n in range(config["num_hidden_layers"])):
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            layers[f"{layer}.attention.{part}"] = width, width
        layers[f"{layer}.intermediate.dense"] = hidden, width
        layers[f"{layer}.output.dense"] = width, hidden
        for part in ("attention.output", "output"):
            layers[f"{layer}.{part}.LayerNorm"] = (width,)
    shapes = {f"embeddings.{name}_embeddings.weight": (n, width) for name, n in tables.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def random_weights(config, dtype):
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(float(name.endswith("LayerNorm.weight")), 0.05, shape).astype(dtype)
        for name, shape in weight_shapes(config).items()
    }


def random_tokens(config, batch, length):
    """Ids and their mask. The first sentence has the full length, and the others any."""
    rng = np.random.default_rng(1)
    lengths = np.append(length, rng.integers(1, length + 1, batch - 1))
    mask = np.arange(length) < lengths[:, None]
    return rng.integers(config["vocab_size"], size=(batch, length)), mask.astype(np.int64)
