"""all-MiniLM-L6-v2, a BERT encoder for sentences, as plain array code."""

import json
import math
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import fusion_mlir as fm

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def find(model, file):
    """The path of one file of a model, which is a local folder or a name on Hugging Face."""
    if Path(model).is_dir():
        return Path(model) / file
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, file))


def load(model=NAME):
    """The model's configuration, and its weights as ndarrays."""
    config = json.loads(find(model, "config.json").read_text(encoding="utf-8"))
    return config, load_file(find(model, "model.safetensors"))


def encoder(config, weights, np=np, erf=None):
    """The function from token ids and their mask, both [batch, length], to unit vectors.

    For another array library, pass its `np` and its `erf`.
    """
    erf = erf or fm.ops.erf
    heads, epsilon = config["num_attention_heads"], config["layer_norm_eps"]
    dtype = weights["embeddings.LayerNorm.weight"].dtype
    huge = 1e30 if dtype.itemsize > 2 else 1e4

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def layer_norm(x, name):
        centred = x - x.mean(axis=-1, keepdims=True)
        scaled = centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + epsilon)
        return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def softmax(x):
        powers = np.exp(x - x.max(axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)

    def gelu(x):
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))

    def attention(x, padding, name):
        batch, length, width = x.shape
        depth = width // heads
        query, key, value = (
            linear(x, f"{name}.{role}").reshape(batch, length, heads, depth).swapaxes(1, 2)
            for role in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(2, 3) * (1 / math.sqrt(depth)) + padding
        return (softmax(scores) @ value).swapaxes(1, 2).reshape(batch, length, width)

    def layer(x, padding, name):
        attended = attention(x, padding, f"{name}.attention.self")
        x = x + linear(attended, f"{name}.attention.output.dense")
        x = layer_norm(x, f"{name}.attention.output.LayerNorm")
        hidden = gelu(linear(x, f"{name}.intermediate.dense"))
        return layer_norm(x + linear(hidden, f"{name}.output.dense"), f"{name}.output.LayerNorm")

    def encode(ids, mask):
        real = mask.astype(dtype)
        x = weights["embeddings.word_embeddings.weight"][ids]
        x = x + weights["embeddings.token_type_embeddings.weight"][0]
        x = x + weights["embeddings.position_embeddings.weight"][: ids.shape[1]]
        x = layer_norm(x, "embeddings.LayerNorm")
        padding = (real[:, None, None, :] - 1) * huge
        for number in range(config["num_hidden_layers"]):
            x = layer(x, padding, f"encoder.layer.{number}")
        mean = (x * real[:, :, None]).sum(axis=1) / real.sum(axis=1, keepdims=True)
        return mean / np.sqrt((mean * mean).sum(axis=1, keepdims=True))

    return encode


def compiled(config, weights, **options):
    """The encoder under `fm.jit`. As Tensors, its weights are packed once and then stay bound."""
    device = options.get("device")
    tensors = {name: fm.asarray(array, device=device) for name, array in weights.items()}
    return fm.jit(encoder(config, tensors), **options)
