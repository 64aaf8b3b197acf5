"""Llama and GPT-2 decoders with a cache of keys and values, as plain NumPy."""

import json
import math

import ml_dtypes  # noqa: F401 (It teaches NumPy the bfloat16 of many checkpoints.)
import numpy as np
from minilm import find
from safetensors import safe_open

PRECISIONS = ("float32", "float16", "int8", "int4")
BLOCK = 32  # So many 4-bit weights share a scale.


def compressed(matrix, precision):
    """The arrays that stand for a float32 matrix `[outputs, inputs]`."""
    if precision == "int8":
        scales = np.abs(matrix).max(axis=1, keepdims=True) / 127
        return np.rint(matrix / np.where(scales, scales, 1)).astype(np.int8), scales
    if precision == "int4":
        blocks = matrix.reshape(len(matrix), -1, BLOCK)
        largest = np.abs(blocks).argmax(axis=2, keepdims=True)
        scales = np.take_along_axis(blocks, largest, axis=2) / -8
        steps = np.clip(np.rint(blocks / np.where(scales, scales, 1)) + 8, 0, 15).astype(np.uint8)
        return steps[:, :, 0::2] | steps[:, :, 1::2] << 4, scales
    return (matrix.astype(precision, copy=False),)


def expanded(numbers, scales=None):
    """The matrix again. Compiled, it is never stored: each product widens it in registers."""
    if scales is None:
        return numbers
    if numbers.dtype == np.int8:
        return numbers.astype(np.float32) * scales
    steps = np.stack([numbers & 15, numbers >> 4], axis=3).reshape(len(numbers), -1, BLOCK)
    return ((steps.astype(np.float32) - 8) * scales).reshape(len(numbers), -1)


def load(model, precision="float32", hold=np.asarray):
    """The configuration and the weights of a folder, or of a name on Hugging Face.

    Each weight is a tuple of arrays, which pass through `hold` one by one as they are read.
    """
    config = json.loads(find(model, "config.json").read_text(encoding="utf-8"))
    if config["model_type"] not in MODELS or config.get("rope_scaling"):
        raise ValueError(f"{model} is neither a GPT-2 nor a Llama without rope scaling")
    weights = {}
    with safe_open(find(model, "model.safetensors"), "numpy") as file:
        for key in file.keys():  # noqa: SIM118 (It is no dict.)
            name = key.removeprefix("model.").removeprefix("transformer.")
            if len(file.get_slice(key).get_shape()) > 2:  # GPT-2's stored causal mask.
                continue
            array = file.get_tensor(key).astype(np.float32, copy=False)
            if array.ndim == 2 and ".c_" in name:  # GPT-2 stores these `[inputs, outputs]`.
                array = array.T
            is_matrix = array.ndim == 2 and name != "wpe.weight"
            parts = compressed(array, precision) if is_matrix else (array,)
            weights[name] = tuple(hold(np.ascontiguousarray(part)) for part in parts)
    return config, weights


class Decoder:
    """Subclasses give the sizes, `embed`, `layer` and `logits`."""

    def __init__(self, config, weights, precision="float32"):
        self.config, self.weights = config, weights
        self.dtype = np.dtype(np.float16 if precision == "float16" else np.float32)

    def cache_shape(self, capacity):
        """Of one layer's keys and values."""
        return 2, self.shared_heads, capacity, self.depth

    def step(self, seen, tokens, caches):
        """The logits of what follows `tokens`, whose keys and values it writes to `caches`.

        Those already hold the ones of the tokens in `seen`. Either array may have any length.
        """
        x = self.embed(tokens, len(seen))
        for number, cache in enumerate(caches):
            x = self.layer(x, number, len(seen), cache)
        return self.logits(x[-1:])[0]

    def weight(self, name):
        return expanded(*self.weights[name])

    def linear(self, x, name):
        y = (x.astype(self.dtype) @ self.weight(f"{name}.weight").T).astype(np.float32)
        return y + self.weight(f"{name}.bias") if f"{name}.bias" in self.weights else y

    def attention(self, query, key, value, start, cache):
        """Of `[tokens, heads, depth]`. Several heads of queries may share one of keys."""
        count, stop = len(query), start + len(query)
        cache[0, :, start:stop] = key.swapaxes(0, 1)
        cache[1, :, start:stop] = value.swapaxes(0, 1)
        keys, values = cache[0, :, None, :stop], cache[1, :, None, :stop]
        query = query.swapaxes(0, 1).reshape(self.shared_heads, -1, count, self.depth)
        scores = query.astype(self.dtype) @ keys.swapaxes(2, 3)
        scores = scores.astype(np.float32) / math.sqrt(self.depth)
        scores = np.where(np.arange(stop) <= np.arange(start, stop)[:, None], scores, -np.inf)
        powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
        shares = powers / powers.sum(axis=-1, keepdims=True)
        mixed = (shares.astype(self.dtype) @ values).reshape(-1, count, self.depth)
        return mixed.swapaxes(0, 1).reshape(count, -1)


class Llama(Decoder):
    def __init__(self, config, weights, precision="float32"):
        super().__init__(config, weights, precision)
        self.layers, self.shared_heads = config["num_hidden_layers"], config["num_key_value_heads"]
        self.depth = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
        self.max_tokens = config["max_position_embeddings"]

    def norm(self, x, name):
        spread = np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.config["rms_norm_eps"])
        return x / spread * self.weight(f"{name}.weight")

    def rotated(self, x, start):
        rates = self.config["rope_theta"] ** (np.arange(0, self.depth, 2) / -self.depth)
        positions = np.arange(start, start + len(x)).astype(np.float32)
        angles = positions[:, None, None] * rates.astype(np.float32)
        cos, sin = np.cos(angles), np.sin(angles)
        first, second = np.split(x, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def embed(self, tokens, start):
        return self.weight("embed_tokens.weight")[tokens].astype(np.float32)

    def layer(self, x, number, start, cache):
        name = f"layers.{number}"
        y = self.norm(x, f"{name}.input_layernorm")
        query, key, value = (
            self.linear(y, f"{name}.self_attn.{role}_proj").reshape(len(x), -1, self.depth)
            for role in "qkv"
        )
        query, key = self.rotated(query, start), self.rotated(key, start)
        y = self.attention(query, key, value, start, cache)
        x = x + self.linear(y, f"{name}.self_attn.o_proj")
        y = self.norm(x, f"{name}.post_attention_layernorm")
        gate = self.linear(y, f"{name}.mlp.gate_proj")
        y = gate / (1 + np.exp(-gate)) * self.linear(y, f"{name}.mlp.up_proj")
        return x + self.linear(y, f"{name}.mlp.down_proj")

    def logits(self, x):
        head = "lm_head" if "lm_head.weight" in self.weights else "embed_tokens"
        return self.linear(self.norm(x, "norm"), head)


class Gpt2(Decoder):
    def __init__(self, config, weights, precision="float32"):
        super().__init__(config, weights, precision)
        self.layers, self.shared_heads = config["n_layer"], config["n_head"]
        self.depth, self.max_tokens = config["n_embd"] // config["n_head"], config["n_positions"]

    def norm(self, x, name):
        x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + self.config["layer_norm_epsilon"])
        return x * self.weight(f"{name}.weight") + self.weight(f"{name}.bias")

    def embed(self, tokens, start):
        positions = self.weight("wpe.weight")[start : start + len(tokens)]
        return self.weight("wte.weight")[tokens] + positions

    def layer(self, x, number, start, cache):
        name = f"h.{number}"
        y = self.linear(self.norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
        query, key, value = np.split(y.reshape(len(x), -1, self.depth), 3, axis=1)
        y = self.attention(query, key, value, start, cache)
        x = x + self.linear(y, f"{name}.attn.c_proj")
        y = self.linear(self.norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
        y = 0.5 * y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))
        return x + self.linear(y, f"{name}.mlp.c_proj")

    def logits(self, x):
        return self.linear(self.norm(x, "ln_f"), "wte")


MODELS = {"llama": Llama, "gpt2": Gpt2}


def decoder(config, weights, precision="float32"):
    return MODELS[config["model_type"]](config, weights, precision)
