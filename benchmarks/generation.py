"""A step of SmolLM2-135M against ONNX Runtime on equal threads: `python -m benchmarks.generation`.

ONNX Runtime runs the model in its own fused operators, with one buffer for the past and the
present. We run examples/generate.py at each precision, and that same ONNX file.
"""

import functools
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import fusion_mlir as fm
from benchmarks import markdown, timing
from benchmarks.onnx_runtime import session_of
from benchmarks.quantised_models import made

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import generate
import language_models

CACHED = (32, 512, 2048)
PRECISIONS = ("float32", "int8", "int4")


def write_onnx(path):
    """As ONNX Runtime's model builder writes a Llama."""
    config, stored = language_models.load(generate.NAME)
    model, numbers, nodes, weights = language_models.Llama(config, {}), itertools.count(), [], []
    hidden, epsilon = config["hidden_size"], config["rms_norm_eps"]

    def weight(array):
        weights.append(numpy_helper.from_array(np.ascontiguousarray(array), f"w{next(numbers)}"))
        return weights[-1].name

    def node(operator, *inputs, outputs=None, **attributes):
        domain, _, name = operator.rpartition(".")
        outputs = outputs or [f"t{next(numbers)}"]
        nodes.append(helper.make_node(name, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def linear(x, *names, **options):
        matrix = np.concatenate([stored[f"{name}.weight"][0] for name in names])
        return node("MatMul", x, weight(matrix.T), **options)

    def norm(x, skip, name):
        gain, outputs = weight(*stored[f"{name}.weight"]), [f"{name}.y", "", "", f"{name}.sum"]
        if skip is None:
            return node("SimplifiedLayerNormalization", x, gain, epsilon=epsilon), x
        operator = "com.microsoft.SkipSimplifiedLayerNormalization"
        return node(operator, x, skip, gain, outputs=outputs, epsilon=epsilon), outputs[3]

    rates = config["rope_theta"] ** (np.arange(0, model.depth, 2) / -model.depth)
    angles = np.arange(model.max_tokens)[:, None] * rates
    tables = [weight(f(angles).astype(np.float32)) for f in (np.cos, np.sin)]
    x, residual = node("Gather", weight(*stored["embed_tokens.weight"]), "ids"), None
    for n in range(model.layers):
        y, residual = norm(x, residual, f"layers.{n}.input_layernorm")
        y = node(
            "com.microsoft.GroupQueryAttention",
            linear(y, *(f"layers.{n}.self_attn.{role}_proj" for role in "qkv")),
            *("", "", f"past.{n}.0", f"past.{n}.1", "last", "total", *tables),
            outputs=[f"attended.{n}", f"present.{n}.0", f"present.{n}.1"],
            num_heads=hidden // model.depth,
            kv_num_heads=model.shared_heads,
            do_rotary=1,
        )
        y = linear(y, f"layers.{n}.self_attn.o_proj")
        y, residual = norm(y, residual, f"layers.{n}.post_attention_layernorm")
        gate, up = (linear(y, f"layers.{n}.mlp.{role}_proj") for role in ("gate", "up"))
        y = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
        x = linear(y, f"layers.{n}.mlp.down_proj")
    linear(norm(x, residual, "norm")[0], "embed_tokens", outputs=["logits"])

    typed, kinds = helper.make_tensor_value_info, onnx.TensorProto
    parts = [f"{n}.{part}" for n in range(model.layers) for part in (0, 1)]
    cache = [1, model.shared_heads, "past", model.depth]
    inputs = [typed("ids", kinds.INT64, [1, "fresh"]), typed("last", kinds.INT32, [1])]
    inputs += [typed("total", kinds.INT32, [])]
    inputs += [typed(f"past.{part}", kinds.FLOAT, cache) for part in parts]
    outputs = [
        typed(name, kinds.FLOAT, None) for name in ("logits", *(f"present.{p}" for p in parts))
    ]
    graph = helper.make_graph(nodes, "llama", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def feeds_for(tokens, caches, cached, length):
    feeds = {"ids": tokens[None, cached : cached + 1], "last": np.array([cached], np.int32)}
    feeds["total"] = np.array(cached + 1, np.int32)
    for n, cache in enumerate(caches):
        feeds |= {f"past.{n}.{part}": cache[part][None, :, :length].copy() for part in (0, 1)}
    return feeds


def in_place(session, feeds):
    """A call that gives the logits, and updates the past where it is."""
    binding, values = session.io_binding(), {}
    binding.bind_output("logits")
    for name, array in feeds.items():
        values[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array)
        binding.bind_ortvalue_input(name, values[name])
        if name.startswith("past"):
            binding.bind_ortvalue_output(name.replace("past", "present"), values[name])

    def call(kept=(feeds, values)):
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy().ravel()

    return call


def main():
    path, steps = made("smollm2", write_onnx), {}
    session, ours = session_of(path), fm.compile(fm.load_graph(path), "cpu-host")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for precision in PRECISIONS:
            generate.build(generate.NAME, precision, "cpu", Path(folder, precision))
            steps[precision] = fm.load(Path(folder, precision))
    tokens = np.random.default_rng(0).integers(100, 40_000, max(CACHED) + 1)
    caches = generate.empty_caches(steps["float32"], len(tokens))
    steps["float32"](tokens[:0], tokens, caches)
    names = ["ONNX Runtime", *PRECISIONS, "ONNX Runtime, copying", "Ours, copying"]
    print(markdown.header("Cached tokens", *names))
    for cached in CACHED:
        copies = [cache.copy() for cache in caches]
        arguments = tokens[:cached], tokens[cached : cached + 1], copies
        growing = feeds_for(tokens, caches, cached, cached)
        calls = [
            in_place(session, feeds_for(tokens, caches, cached, len(tokens))),
            *(functools.partial(steps[precision], *arguments) for precision in PRECISIONS),
            lambda feeds=growing: session.run(None, feeds)[0].ravel(),
            lambda feeds=growing: ours.run(feeds)["logits"].ravel(),
        ]
        expected = calls[0]()
        for name, call in zip(names, calls, strict=True):
            if name in PRECISIONS[1:]:  # Quantised weights are another model.
                assert np.corrcoef(call(), expected)[0, 1] > 0.8, name
            else:
                timing.check(name, call(), [expected], 1e-3)
        seconds = timing.race(dict(zip(names, calls, strict=True)))
        print(markdown.row(cached, *map(markdown.milliseconds, seconds.values())))


if __name__ == "__main__":
    main()
