"""The work that is timed.

`formula(np, *arrays)` is NumPy code: we compile it, and NumPy and JAX run it. PyTorch gets its own
spelling, with its fused library call where it has one.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    inputs: Callable  # From a random generator to the arrays.
    formula: Callable
    torch: Callable  # Takes the torch module, then the tensors.
    flops: float = 0  # Zero where memory is the limit.
    tolerance: float = 1e-5  # Of the largest expected magnitude.


def normal(*shapes, dtype=numpy.float32):
    return lambda rng: [rng.standard_normal(shape, dtype) for shape in shapes]


def gelu(np, x):
    return 0.5 * x * (1 + np.erf(x * math.sqrt(0.5)))


def softmax(np, x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def layer_norm(np, x, gain, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5) * gain + bias


def torch_layer_norm(torch, x, gain, bias):
    return torch.nn.functional.layer_norm(x, gain.shape, gain, bias)


def adam(np, weights, gradient, first, second):
    first = 0.9 * first + 0.1 * gradient
    second = 0.999 * second + 0.001 * gradient * gradient
    return weights - 1e-3 * first / (np.sqrt(second) + 1e-8), first, second


def adam_inputs(rng):
    *others, second = normal(*[4_200_001] * 4)(rng)
    return [*others, second * second]


def black_scholes(np, spot, strike, years):
    rate, volatility = 0.02, 0.3
    spread = volatility * np.sqrt(years)
    upper = (np.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
    chances = [0.5 + 0.5 * np.erf(d * math.sqrt(0.5)) for d in (upper, upper - spread)]
    return spot * chances[0] - strike * np.exp(-rate * years) * chances[1]


def cross_entropy(np, logits, labels):
    shifted = logits - logits.max(axis=1, keepdims=True)
    chosen = np.take_along_axis(shifted, labels[:, None], axis=1)[:, 0]
    return (np.log(np.exp(shifted).sum(axis=1)) - chosen).mean()


def stencil(_, u):
    return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def distances(np, x, y):
    return np.sqrt(((x[:, None, :] - y[None, :, :]) ** 2).sum(-1))


def integer_hash(_, x):
    x = (x ^ (x >> 16)) * 0x45D9F3B
    x = (x ^ (x >> 16)) * 0x45D9F3B
    return x ^ (x >> 16)


def attention(np, query, key, value):
    return softmax(np, query @ key.swapaxes(-1, -2) * query.shape[-1] ** -0.5) @ value


def torch_attention(torch, *operands):
    return torch.nn.functional.scaled_dot_product_attention(*(x[None] for x in operands))[0]


def matmul(name, left, right, dtype=numpy.float32):
    def product(_, x, y):
        return x @ y

    flops = 2 * math.prod(left) * right[-1]
    return Workload(name, "arithmetic", normal(left, right, dtype=dtype), product, product, flops)


def convolution(name, shape, kernel, groups=1):
    options = {"padding": kernel[-1] // 2, "groups": groups}
    return Workload(
        name,
        "arithmetic",
        normal(shape, kernel),
        lambda np, x, w: np.maximum(np.conv2d(x, w, **options), 0),
        lambda torch, x, w: torch.nn.functional.conv2d(x, w, **options).relu_(),
        2 * math.prod(kernel) * math.prod(shape) // shape[1],
    )


basic = functools.partial(Workload, group="basic")
fusion = functools.partial(Workload, group="fusion")


def bias_gelu(kind, shape):
    return kind(
        name="bias + GELU",
        inputs=normal(shape, shape[-1]),
        formula=lambda np, x, bias: gelu(np, x + bias),
        torch=lambda torch, x, bias: torch.nn.functional.gelu(x + bias),
    )


def row_softmax(kind, shape):
    return kind(
        name="softmax", inputs=normal(shape), formula=softmax, torch=lambda _, x: x.softmax(-1)
    )


WORKLOADS = [
    bias_gelu(basic, (4096, 1024)),
    row_softmax(basic, (4096, 1024)),
    basic(
        name="layer norm",
        inputs=normal((4096, 1024), 1024, 1024),
        formula=layer_norm,
        torch=torch_layer_norm,
    ),
    basic(
        name="sum of squares",
        inputs=normal((4096, 1024)),
        formula=lambda _, x: (x * x).sum(),
        torch=lambda _, x: (x * x).sum(),
    ),
    bias_gelu(fusion, (3001, 1531)),
    fusion(name="Adam step", inputs=adam_inputs, formula=adam, torch=adam),
    fusion(
        name="Black-Scholes, float64",
        inputs=lambda rng: [rng.uniform(*span, 4_000_037) for span in [(5, 30), (1, 100), (1, 9)]],
        formula=black_scholes,
        torch=black_scholes,
        tolerance=1e-12,
    ),
    row_softmax(fusion, (8191, 777)),
    fusion(
        name="residual + layer norm",
        inputs=normal((6000, 768), (6000, 768), 768, 768),
        formula=lambda np, x, skip, *others: layer_norm(np, x + skip, *others),
        torch=lambda torch, x, skip, *others: torch_layer_norm(torch, x + skip, *others),
    ),
    fusion(
        name="cross-entropy",
        inputs=lambda rng: [*normal((4099, 1000))(rng), rng.integers(0, 1000, 4099)],
        formula=cross_entropy,
        torch=lambda torch, *arrays: torch.nn.functional.cross_entropy(*arrays),
    ),
    fusion(
        name="whole variance",
        inputs=normal(5_000_011),
        formula=lambda _, x: x.var(),
        torch=lambda _, x: x.var(correction=0),
    ),
    fusion(
        name="column mean and variance",
        inputs=normal((4100, 1030)),
        formula=lambda _, x: (x.mean(axis=0), x.var(axis=0)),
        torch=lambda _, x: (x.mean(0), x.var(0, correction=0)),
    ),
    fusion(
        name="transposed add",
        inputs=normal((2050, 2300), (2300, 2050)),
        formula=lambda _, x, y: x + y.T,
        torch=lambda _, x, y: x + y.T,
    ),
    fusion(name="5-point stencil", inputs=normal((2051, 2307)), formula=stencil, torch=stencil),
    fusion(
        name="cumsum",
        inputs=normal((2048, 2049)),
        formula=lambda _, x: x.cumsum(axis=1),
        torch=lambda _, x: x.cumsum(1),
    ),
    fusion(
        name="pairwise distances",
        inputs=normal((2100, 16), (2003, 16)),
        formula=distances,
        torch=distances,
        flops=3 * 2100 * 2003 * 16,
    ),
    fusion(
        name="embedding + sum",
        inputs=lambda rng: [*normal((50_000, 96))(rng), rng.integers(0, 50_000, (4096, 20))],
        formula=lambda _, table, ids: table[ids].sum(axis=1),
        torch=lambda torch, table, ids: torch.nn.functional.embedding_bag(ids, table, mode="sum"),
    ),
    fusion(
        name="argmax",
        inputs=normal((4096, 1111)),
        formula=lambda _, x: x.argmax(axis=1),
        torch=lambda _, x: x.argmax(1),
        tolerance=0,
    ),
    fusion(
        name="integer hash",
        inputs=lambda rng: [rng.integers(0, 1 << 31, 6_000_001, numpy.int32)],
        formula=integer_hash,
        torch=integer_hash,
        tolerance=0,
    ),
    matmul("matmul 1024³", (1024, 1024), (1024, 1024)),
    matmul("matmul 1024³, float64", (1024, 1024), (1024, 1024), numpy.float64),
    Workload(
        "matmul 512x384x1536 + bias + GELU",
        "arithmetic",
        normal((512, 384), (384, 1536), 1536),
        lambda np, x, w, bias: gelu(np, x @ w + bias),
        lambda torch, x, w, bias: torch.nn.functional.gelu(torch.addmm(bias, x, w)),
        2 * 512 * 384 * 1536,
    ),
    matmul("matmul 1x4096x4096", (1, 4096), (4096, 4096)),
    matmul("256 matmuls of 64³", (256, 64, 64), (256, 64, 64)),
    convolution("3x3 convolution + ReLU", (8, 64, 56, 56), (64, 64, 3, 3)),
    convolution("1x1 convolution + ReLU", (8, 256, 28, 28), (128, 256, 1, 1)),
    convolution("depthwise convolution + ReLU", (8, 128, 56, 56), (128, 1, 3, 3), groups=128),
    Workload(
        "attention 12x512x64",
        "arithmetic",
        normal(*[(12, 512, 64)] * 3),
        attention,
        torch_attention,
        4 * 12 * 512 * 512 * 64,
    ),
]
