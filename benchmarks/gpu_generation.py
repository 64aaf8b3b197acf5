"""A step of examples/generate.py on CUDA against PyTorch: `python -m benchmarks.gpu_generation`.

The weights are random, in SmolLM2-135M's shapes. PyTorch replays a CUDA graph that was captured for
each length of the cache. We run one artifact, and our cache grows by a token with each step. Both
wait for each step's logits.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

import fusion_mlir as fm
from benchmarks import markdown

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import generate
import language_models

CACHED = (32, 512, 2048)
ROUNDS, REPEATS = 5, 16
HIDDEN, HEADS, SHARED_HEADS, DEPTH, WIDE, LAYERS, WORDS = 576, 9, 3, 64, 1536, 30, 49_152
CONFIG = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": SHARED_HEADS,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e5,
}
_LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (SHARED_HEADS * DEPTH, HIDDEN),
    "self_attn.v_proj": (SHARED_HEADS * DEPTH, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (WIDE, HIDDEN),
    "mlp.up_proj": (WIDE, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDE),
}


def random_weights():
    rng, shapes = np.random.default_rng(0), {"embed_tokens": (WORDS, HIDDEN), "norm": (HIDDEN,)}
    shapes |= {f"layers.{n}.{name}": s for n in range(LAYERS) for name, s in _LAYER.items()}
    return {
        name: rng.standard_normal(shape, np.float32) * 0.02 + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def our_step(weights, precision):
    held = {
        f"{name}.weight": tuple(
            fm.asarray(part, device="cpu")
            for part in (language_models.compressed(x, precision) if x.ndim == 2 else [x])
        )
        for name, x in weights.items()
    }
    graph = generate.recorded(language_models.decoder(CONFIG, held, precision))
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    return fm.compile(graph, "cuda-sm_90" if on_hopper else "cuda")


def torch_step(weights, caches, token, cached):
    """The rotation's table is made ahead, so that the graph holds only what a step needs."""
    rates = CONFIG["rope_theta"] ** (torch.arange(0, DEPTH, 2).to(token.device) / -DEPTH)
    cos, sin = (cached * rates).cos(), (cached * rates).sin()
    cos, sin = (torch.cat(pair).to(caches[0].dtype) for pair in ((cos, cos), (-sin, sin)))

    def norm(x, name):
        return functional.rms_norm(x, (HIDDEN,), weights[name], CONFIG["rms_norm_eps"])

    def layer(x, name, cache):
        def linear(x, part):
            return functional.linear(x, weights[f"{name}.{part}_proj"])

        y = norm(x, f"{name}.input_layernorm")
        query, key, value = (linear(y, f"self_attn.{role}").view(-1, DEPTH) for role in "qkv")
        query, key = (torch.addcmul(z * cos, z.roll(DEPTH // 2, 1), sin) for z in (query, key))
        cache[0, :, cached], cache[1, :, cached] = key, value
        y = functional.scaled_dot_product_attention(
            query[None, :, None], *cache[:, None, :, : cached + 1], enable_gqa=True
        )
        x = x + linear(y.reshape(1, HIDDEN), "self_attn.o")
        y = norm(x, f"{name}.post_attention_layernorm")
        return x + linear(functional.silu(linear(y, "mlp.gate")) * linear(y, "mlp.up"), "mlp.down")

    def step():
        x = weights["embed_tokens"][token]
        for number, cache in enumerate(caches):
            x = layer(x, f"layers.{number}", cache)
        return functional.linear(norm(x, "norm"), weights["embed_tokens"])[0]

    return step


def as_cuda_graph(step):
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step()

    def replay(kept=step):
        graph.replay()
        torch.cuda.synchronize()
        return logits

    return replay


def waited(step, *arguments):
    fm.sync(logits := step(*arguments))
    return logits


def stepping(step, tokens, caches, cached):
    """A call for each next step. The first is made at exactly `cached` tokens."""
    inputs = [
        [fm.asarray(x, device="cuda") for x in (tokens[:n], tokens[n : n + 1])]
        for n in reversed(range(cached, cached + ROUNDS * REPEATS + 1))
    ]
    fm.sync()
    return lambda: waited(step, *inputs.pop(), caches)


def race(calls):
    def seconds(call):
        start = time.perf_counter()
        for _ in range(REPEATS):
            call()
        return (time.perf_counter() - start) / REPEATS

    times = [list(map(seconds, calls)) for _ in range(ROUNDS)]
    return list(map(statistics.median, zip(*times, strict=True)))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_generation", description=__doc__)
    parser.add_argument(
        "--precisions", nargs="+", default=["float16"], choices=language_models.PRECISIONS
    )
    precisions, weights = parser.parse_args().precisions, random_weights()
    steps = {precision: our_step(weights, precision) for precision in precisions}
    halves = {name: torch.from_numpy(x).cuda().half() for name, x in weights.items()}
    tokens = np.random.default_rng(1).integers(WORDS, size=max(CACHED) + ROUNDS * REPEATS + 1)
    caches = {name: generate.empty_caches(step, len(tokens)) for name, step in steps.items()}
    for name, step in steps.items():
        waited(step, *(fm.asarray(x, device="cuda") for x in (tokens[:0], tokens)), caches[name])
    print(markdown.header("Cached tokens", "PyTorch", *steps))
    for cached in CACHED:
        theirs = [torch.from_numpy(x.numpy()).cuda().half() for x in caches[precisions[0]]]
        token = torch.from_numpy(tokens[cached:][:1]).cuda()
        calls = [as_cuda_graph(torch_step(halves, theirs, token, cached))]
        calls += [stepping(steps[name], tokens, caches[name], cached) for name in steps]
        expected = calls[0]().float().cpu().numpy()
        for name, call in zip(steps, calls[1:], strict=True):
            # Quantised weights are another model.
            least = 0.999 if name.startswith("float") else 0.8
            if not (found := np.corrcoef(call().numpy(), expected)[0, 1]) > least:
                raise AssertionError(f"{name} has a correlation of {found} with PyTorch")
        print(markdown.row(cached, *map(markdown.milliseconds, race(calls))))


if __name__ == "__main__":
    main()
