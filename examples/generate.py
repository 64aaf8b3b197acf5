"""Streams text from a language model: `python examples/generate.py "Why is the sky blue?"`.

The model is the NumPy of language_models.py. One artifact reads the prompt and makes each step.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import language_models
import numpy as np
from minilm import find
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import fusion_mlir as fm

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def recorded(decoder):
    """The graph of a step, for any numbers of tokens and any capacity of the cache."""
    seen, tokens = (fm.TensorSpec((name,), "int64") for name in ("seen", "fresh"))
    cache = fm.TensorSpec(decoder.cache_shape("capacity"), decoder.dtype)
    return fm.record(decoder.step, seen, tokens, [cache] * decoder.layers)


def build(model, precision, device, path):
    """Writes the artifact. When that is loaded, only the packed weights stay in memory."""
    config, weights = language_models.load(model, precision, lambda x: fm.asarray(x, device="cpu"))
    graph = recorded(language_models.decoder(config, weights, precision))
    fm.compile(graph, "cpu-host" if device == "cpu" else device.partition(":")[0]).save(path)


def empty_caches(step, capacity):
    """The system gives an array of zeros its pages only as they are written."""
    specs = [step.inputs[name] for name in step.writes]
    shape = [size if isinstance(size, int) else capacity for size in specs[0].shape]
    zeros = [np.zeros(shape, spec.dtype) for spec in specs]
    return zeros if step.device == "cpu" else [fm.asarray(x, device=step.device) for x in zeros]


def generate(step, prompt, count, temperature=0.0, seed=0):
    """Yields up to `count` tokens that follow those of `prompt`."""
    rng, caches = np.random.default_rng(seed), empty_caches(step, len(prompt) + count)
    tokens = np.array([*prompt, *[0] * count])
    seen = 0
    for total in range(len(prompt), len(tokens)):
        logits = np.asarray(step(tokens[:seen], tokens[seen:total], caches))
        if temperature:
            logits = logits + temperature * rng.gumbel(size=len(logits))
        seen, tokens[total] = total, logits.argmax()
        yield int(tokens[total])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=NAME, help="a folder, or a name on Hugging Face")
    parser.add_argument("--precision", choices=language_models.PRECISIONS, default="float32")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or vulkan")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--save", type=Path, help="keeps the artifact in this file")
    parser.add_argument("--load", type=Path, help="runs an artifact that was kept")
    options = parser.parse_args()

    config = json.loads(find(options.model, "config.json").read_text(encoding="utf-8"))
    tokenizer = Tokenizer.from_file(str(find(options.model, "tokenizer.json")))
    is_chat = tokenizer.token_to_id("<|im_start|>") is not None
    prompt = tokenizer.encode(CHAT.format(options.prompt) if is_chat else options.prompt).ids
    limit = language_models.decoder(config, {}).max_tokens
    if not 0 < len(prompt) < limit:
        parser.error(f"the prompt has {len(prompt)} tokens; it needs from 1 to {limit - 1}")

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = options.load or options.save or Path(folder, "step.fusion")
        if not options.load:
            build(options.model, options.precision, options.device, path)
        step = fm.load(path, options.device)
        count, ends = min(options.tokens, limit - len(prompt)), np.ravel(config["eos_token_id"])
        stream, times = DecodeStream(skip_special_tokens=True), []
        for token in generate(step, prompt, count, options.temperature, options.seed):
            times.append(time.perf_counter())
            if token in ends:
                break
            print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s", file=sys.stderr)


if __name__ == "__main__":
    main()
