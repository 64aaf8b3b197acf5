"""Pretrained models, with each peer given its usual implementation and constant weights."""

import functools
import io
import types

import numpy as np

from benchmarks import contestants, libraries
from benchmarks.onnx_runtime import session_of
from examples import minilm, resnet

TOLERANCE = 1e-4


def _onnx_runtime(model, feeds, finish=lambda output: output):
    session = session_of(model)
    return lambda: finish(session.run(None, feeds)[0])


def _torch(function, arrays, *, compiled):
    import torch
    import torch._inductor.config

    tensors = [torch.from_numpy(array) for array in arrays]
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False, options={"freezing": True})

    def call():
        with torch.no_grad():
            return function(*tensors)

    return call


def _torch_module(weights, forward):
    """The weights as parameters, which lets `torch.compile` fold and pack them."""
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.held = torch.nn.ParameterDict(
                {
                    name.replace(".", "/"): torch.nn.Parameter(torch.tensor(array), False)
                    for name, array in weights.items()
                }
            )

        def forward(self, *inputs):
            return forward({name: self.held[name.replace(".", "/")] for name in weights}, *inputs)

    return Model().eval()


def torch_minilm(config, weights, ids, mask):
    from torch.nn import functional

    def linear(x, name):
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x, name):
        parts = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return functional.layer_norm(x, x.shape[-1:], *parts, config["layer_norm_eps"])

    x = weights["embeddings.word_embeddings.weight"][ids]
    x = x + weights["embeddings.token_type_embeddings.weight"][0]
    x = norm(x + weights["embeddings.position_embeddings.weight"][: ids.shape[1]], "embeddings")
    heads = (*ids.shape, config["num_attention_heads"], -1)
    for number in range(config["num_hidden_layers"]):
        name = f"encoder.layer.{number}"
        roles = (f"{name}.attention.self.{role}" for role in ("query", "key", "value"))
        parts = [linear(x, role).view(heads).transpose(1, 2) for role in roles]
        attended = functional.scaled_dot_product_attention(*parts, mask[:, None, None, :] > 0)
        attended = linear(attended.transpose(1, 2).flatten(2), f"{name}.attention.output.dense")
        x = norm(x + attended, f"{name}.attention.output")
        hidden = functional.gelu(linear(x, f"{name}.intermediate.dense"))
        x = norm(x + linear(hidden, f"{name}.output.dense"), f"{name}.output")
    return functional.normalize((x * mask[:, :, None]).sum(1))


def minilm_calls(batch, length):
    """For each contestant, a function that makes its call."""
    config, weights = minilm.load()
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    arrays = ids, np.ones_like(ids)

    def pooled(hidden):
        total = hidden.sum(axis=1)
        return total / np.linalg.norm(total, axis=1, keepdims=True)

    def with_jax():
        import jax

        def encode(weights, *arrays):
            return minilm.encoder(config, weights, jax.numpy, jax.scipy.special.erf)(*arrays)

        return contestants.jax_call(encode, [weights, *arrays])

    def with_numpy():
        encode = minilm.encoder(config, weights, erf=libraries.for_numpy().erf)
        return functools.partial(encode, *arrays)

    def with_torch(compiled):
        module = _torch_module(weights, functools.partial(torch_minilm, config))
        return _torch(module, arrays, compiled=compiled)

    def with_onnx_runtime():
        feeds = {"input_ids": ids, "attention_mask": arrays[1], "token_type_ids": 0 * ids}
        return _onnx_runtime(
            minilm.find("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds, pooled
        )

    return {
        contestants.OURS: lambda: functools.partial(minilm.compiled(config, weights), *arrays),
        "NumPy": with_numpy,
        "PyTorch": functools.partial(with_torch, False),
        "torch.compile": functools.partial(with_torch, True),
        "jax.jit": with_jax,
        "ONNX Runtime": with_onnx_runtime,
    }


def _torch_resnet(weights, images):
    from torch.nn import functional

    ops = types.SimpleNamespace(
        conv2d=functional.conv2d,
        batch_norm=lambda x, gain, bias, *moments: functional.batch_norm(x, *moments, gain, bias),
        relu=functional.relu,
        max_pool2d=functional.max_pool2d,
    )
    return resnet.classifier(weights, ops)(images)


def _jax_resnet(weights, images):
    import jax

    def batch_norm(x, *parts):
        gain, bias, mean, variance = (part[:, None, None] for part in parts)
        return (x - mean) * (gain * jax.lax.rsqrt(variance + 1e-5)) + bias

    def max_pool2d(x, kernel_size, stride, padding):
        window, steps = (1, 1, kernel_size, kernel_size), (1, 1, stride, stride)
        pads = [(0, 0), (0, 0), (padding, padding), (padding, padding)]
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, steps, pads)

    ops = types.SimpleNamespace(
        conv2d=libraries.jax_conv2d, batch_norm=batch_norm, relu=jax.nn.relu, max_pool2d=max_pool2d
    )
    return resnet.classifier(weights, ops)(images)


def resnet_calls(batch):
    weights = {name: array for name, array in resnet.load().items() if array.ndim}
    images = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)

    def with_torch(compiled):
        return _torch(_torch_module(weights, _torch_resnet), [images], compiled=compiled)

    def with_onnx_runtime():
        import torch

        module, exported = _torch_module(weights, _torch_resnet), io.BytesIO()
        torch.onnx.export(
            module, torch.from_numpy(images), exported, input_names=["x"], dynamo=False
        )
        return _onnx_runtime(exported.getvalue(), {"x": images})

    return {
        contestants.OURS: lambda: functools.partial(resnet.compiled(weights), images),
        "PyTorch": functools.partial(with_torch, False),
        "torch.compile": functools.partial(with_torch, True),
        "jax.jit": lambda: contestants.jax_call(_jax_resnet, [weights, images]),
        "ONNX Runtime": with_onnx_runtime,
    }


# Each model's calls, the arithmetic operations of one call, and the bytes of weights that it reads.
MODELS = {
    "MiniLM 1x16": (functools.partial(minilm_calls, 1, 16), 16 * 21.4e6, 42_500_000),
    "MiniLM 8x128": (functools.partial(minilm_calls, 8, 128), 1024 * 22.4e6, 42_500_000),
    "ResNet-18, batch 1": (functools.partial(resnet_calls, 1), 3.63e9, 46_800_000),
    "ResNet-18, batch 8": (functools.partial(resnet_calls, 8), 8 * 3.63e9, 46_800_000),
}
