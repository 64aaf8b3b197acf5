"""Matmul, convolution and attention."""

import math

from benchmarks import workloads
from benchmarks.sweep.cases import Array, Case


def _times(x, y):
    """NumPy's product of two bfloat16 arrays is float32, and the peers' is not."""
    return (x @ y).astype(x.dtype)


def _product(arrays, **options):
    return Case(arrays, lambda _, x, y: _times(x, y), lambda _, x, y: x @ y, **options)


def _factors(dtype, rows, depth, columns, batch=()):
    return [
        Array((*batch, rows, depth), dtype),
        Array((*batch, depth, columns), dtype, depth**-0.5),
    ]


def general(draw):
    dtype = draw.choice([draw.layer_floats(), draw.floats()])
    depth, columns = draw.size(64, 8192), draw.size(64, 8192)
    rows = min(max(draw.products(dtype) // (depth * columns), 64), 1 << 15)
    return _product(_factors(dtype, rows, depth, columns), is_symbolic=draw.is_symbolic())


def double(draw):
    side = round(draw.products("float64") ** (1 / 3))
    return _product(_factors("float64", *(draw.size(side / 2, side * 2) for _ in range(3))))


def skinny(draw):
    longest = 16384 if draw.is_gpu else 4096
    rows, (depth, columns) = draw.size(1, 64), (draw.size(1024, longest) for _ in range(2))
    dtype = draw.layer_floats()
    arrays = [Array((rows, depth), dtype), Array((columns, depth), dtype, depth**-0.5)]
    return Case(arrays, lambda _, x, w: _times(x, w.T), lambda _, x, w: x @ w.T)


def gram(draw):
    rows, columns = draw.matrix(8, 512)
    arrays = [Array((rows, columns), draw.choice(["float32", "float64"]))]
    return Case(arrays, lambda _, x: x.T @ x, is_symbolic=draw.is_symbolic())


def batched(draw):
    dtype, sides = draw.layer_floats(), [draw.size(8, 256) for _ in range(3)]
    batch = max(draw.elements() // 4 // max(sides) ** 2, 2)
    return _product(_factors(dtype, *sides, (batch,)))


def gated_mlp(draw):
    def formula(np, x, gate, up, down):
        gates = _times(x, gate)
        return _times(gates / (1 + np.exp(-gates)) * _times(x, up), down)

    def with_torch(torch, x, gate, up, down):
        return (torch.nn.functional.silu(x @ gate) * (x @ up)) @ down

    dtype, width = draw.layer_floats(), 64 * draw.size(4, 64 if draw.is_gpu else 16)
    x, weights = _factors(dtype, max(draw.products(dtype) // (9 * width**2), 1), width, 3 * width)
    down = Array(weights.shape[::-1], dtype, weights.scale)
    return Case([x, weights, weights, down], formula, with_torch)


def convolution(side, *, stride=1, is_depthwise=False):
    def make(draw):
        dtype, pixels = draw.layer_floats(), draw.size(7, 128)
        channels, outputs = (8 * draw.size(2, 64) for _ in range(2))
        groups, outputs = (channels, channels) if is_depthwise else (1, outputs)
        kernel = (outputs, channels // groups, side, side)
        batch = draw.products(dtype) // 8 // (math.prod(kernel) * pixels**2)
        batch = min(batch, draw.elements() // (channels * pixels**2), 64)
        options = {"padding": side // 2, "stride": stride, "groups": groups}
        return Case(
            [
                Array((max(batch, 1), channels, pixels, pixels), dtype),
                Array(kernel, dtype, math.prod(kernel[1:]) ** -0.5),
            ],
            lambda np, x, w: np.maximum(np.conv2d(x, w, **options), 0),
            lambda torch, x, w: torch.conv2d(x, w, **options).relu_(),
        )

    return make


def _attention(np, query, key, value, *, is_causal):
    """Query heads that share a key head are neighbours."""
    batch, _, length, depth = query.shape
    grouped = query.reshape(batch, key.shape[1], -1, length, depth)
    number = query.dtype.type  # A Python float would widen bfloat16.
    scores = _times(grouped, key[:, :, None].swapaxes(-1, -2)) * number(depth**-0.5)
    if is_causal:
        places = np.arange(length)
        scores = np.where(places[:, None] >= places, scores, number(-math.inf))
    return _times(workloads.softmax(np, scores), value[:, :, None]).reshape(query.shape)


def attention(*, is_causal=False, is_grouped=False, is_decoding=False):
    def make(draw):
        dtype, depth = draw.layer_floats(), draw.choice([32, 64, 64, 80, 128, 128])
        keys = (
            draw.size(1024, 16384) if is_decoding else draw.size(64, 4096 if draw.is_gpu else 1024)
        )
        queries, sharing = 1 if is_decoding else keys, draw.choice([2, 4, 8]) if is_grouped else 1
        if is_decoding:
            rows = draw.elements() // (keys * depth)
        else:
            rows = min(draw.products(dtype) // (2 * keys * keys * depth), 1024) // sharing
        heads = min(max(rows, 1), draw.choice([4, 8, 12]))
        batch = max(rows // heads, 1)
        shapes = (batch, heads * sharing, queries, depth), *[(batch, heads, keys, depth)] * 2
        return Case(
            [Array(shape, dtype) for shape in shapes],
            lambda np, *arrays: _attention(np, *arrays, is_causal=is_causal),
            lambda torch, *tensors: torch.nn.functional.scaled_dot_product_attention(
                *tensors, is_causal=is_causal, enable_gqa=is_grouped
            ),
        )

    return make


FAMILIES = {
    "matmul": {
        "matmul": general,
        "double matmul": double,
        "skinny matmul": skinny,
        "x.T @ x": gram,
        "batched matmul": batched,
        "gated MLP": gated_mlp,
    },
    "convolution": {
        "3x3 convolution": convolution(3),
        "1x1 convolution": convolution(1),
        "strided convolution": convolution(3, stride=2),
        "depthwise convolution": convolution(3, is_depthwise=True),
    },
    "attention": {
        "attention": attention(),
        "causal attention": attention(is_causal=True),
        "grouped causal attention": attention(is_causal=True, is_grouped=True),
        "one query": attention(is_decoding=True),
        "one query, grouped": attention(is_decoding=True, is_grouped=True),
    },
}
