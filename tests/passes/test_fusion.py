"""Which kernels everyday code becomes, and that the largest cases still give NumPy's values."""

import numpy as np
import pytest

import fusion_mlir as fm


def spec(*shape):
    return fm.TensorSpec(shape, "float32")


def schedules(function, *specs, **options):
    return [kernel.schedule for kernel in fm.explain(function, *specs, **options).kernels]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def shared_value(x):
    shared = np.exp(x)
    return shared + 1, shared * 2


def norm_with_statistics(x):
    mean = x.mean(-1, keepdims=True)
    scale = 1 / np.sqrt(((x - mean) ** 2).mean(-1, keepdims=True))
    return (x - mean) * scale, mean, scale


def attention(query, key, value):
    hidden = np.tri(query.shape[-2], dtype=bool)
    return softmax(np.where(hidden, query @ key.swapaxes(-1, -2) / 8, -np.inf)) @ value


def attention_with_its_weights(query, key, value):
    weights = softmax(query @ key.swapaxes(-1, -2))
    return weights @ value, weights


def stencils(x, steps):
    for _ in range(steps):
        x = (x[1:] + x[:-1]) * 0.5
    return x


MATRIX, HEADS = spec(512, 512), [spec(2, 4, 100, 32)] * 3
CASES = {
    "several outputs": (shared_value, [MATRIX], ["map"]),
    "siblings": (lambda x: (x + 1, x.sum(1), x.max(1)), [MATRIX], ["row_reduction"]),
    "views": (lambda x: np.pad(x[::2, 1:], 1).reshape(-1) * 2, [MATRIX], ["map"]),
    "concat": (lambda x: np.concatenate([x * 2, x + 1]).sum(1), [MATRIX], ["row_reduction"]),
    "random numbers": (lambda x: x * fm.random.normal(size=x.shape), [MATRIX], ["map"]),
    "transposing": (lambda x: x + x.T, [MATRIX], ["transpose"]),
    "prologue and epilogue": (lambda x: np.sqrt((x * x).sum(0)), [MATRIX], ["column_reduction"]),
    "whole variance": (np.var, [MATRIX], ["whole_reduction"]),
    "dependent rows": (norm_with_statistics, [spec("rows", "columns")], ["row_reduction"]),
    "short rows": (softmax, [spec(4096, 3)], ["column_reduction"]),
    "broadcast, then reduce": (
        lambda x: np.sqrt(((x[:, None] - x[None]) ** 2).sum(-1)),
        [spec(512, 16)],
        ["contraction"],
    ),
    "matmul": (lambda x: np.tanh((x * 2) @ np.abs(x) + 1), [MATRIX], ["contraction"]),
    "attention": (attention, HEADS, ["attention"]),
    "symbolic attention": (
        lambda x: softmax(x @ x.mT) @ x,
        [spec("batch", "length", 32)],
        ["attention"],
    ),
    # These must not fuse.
    "scores that are needed": (
        attention_with_its_weights,
        HEADS,
        ["contraction", "row_reduction", "contraction"],
    ),
    "large layers around a reduction": (
        lambda x, w, v: softmax(x @ w) @ v,
        [spec("rows", 3072), spec(3072, 768), spec(768, 5000)],
        ["contraction", "row_reduction", "contraction"],
    ),
    "other rows": (
        lambda x: (x - x.max(0)).sum(1),
        [MATRIX],
        ["column_reduction", "row_reduction"],
    ),
    "two matmuls": (lambda x: np.tanh(x @ x) @ x, [MATRIX], ["contraction", "contraction"]),
    "costly broadcast": (lambda x, y: x * np.exp(y), [spec(4096, 512), spec(512)], ["map", "map"]),
    "a reshape across a matmul's rows": (
        lambda x, w: (x @ w).reshape(-1, 96) + 1,
        [spec(768, 512), MATRIX],
        ["contraction", "map"],
    ),
    "after a scan": (lambda x: x.cumsum(1)[:, ::-1] + 1, [MATRIX], ["scan", "map"]),
}


@pytest.mark.parametrize("name", CASES)
def test_kernels(name):
    function, specs, expected = CASES[name]
    assert schedules(function, *specs) == expected


BATCHES = [spec(4, 300, 200), spec(4, 200, 100)]
IMAGES, FILTERS = spec(8, 64, 28, 28), spec(64, 64, 3, 3)


@pytest.mark.parametrize("target", ["cpu-host", "cuda"])
@pytest.mark.parametrize("shape", [(-1,), (4, -1), (-1, 100)], ids=str)
@pytest.mark.parametrize("rows", [300, "rows"])
def test_a_reshaped_matmul_is_still_a_contraction(shape, rows, target):
    def function(x, w):
        product = (x @ w).reshape(shape)
        return product + np.arange(product.shape[-1], dtype=np.float32)

    assert schedules(function, spec(4, rows, 200), BATCHES[1], target=target) == ["contraction"]


def layers(x, w):
    return np.maximum(fm.ops.conv2d(np.maximum(fm.ops.conv2d(x, w, padding=1), 0), w, padding=1), 0)


GPU_CASES = {
    "transposed matmul": (lambda x, w: (x @ w).mT + 1, BATCHES, ["contraction"]),
    "merged and transposed": (lambda x, w: (x @ w).reshape(-1, 100).T, BATCHES, ["contraction"]),
    "split and transposed": (
        lambda x, w: (x @ w).reshape(12, 4, 48, 3).transpose(3, 2, 0, 1) + 1,
        [spec(96, 256), spec(256, 72)],
        ["contraction"],
    ),
    "padding and layout": (layers, [IMAGES, FILTERS], ["transpose", "contraction", "contraction"]),
    "cheap broadcast": (lambda x, y: x * (y + 1), [spec(4096, 512), spec(512)], ["map"]),
    # These must not fuse.
    "costly broadcast": CASES["costly broadcast"],
    "a reshape across the rows, transposed": (
        lambda x, w: (x @ w).reshape(-1, 96).T,
        [spec(768, 512), MATRIX],
        ["contraction", "transpose"],
    ),
    "padding within a vector": (
        lambda x, w: fm.ops.conv1d(x, w, padding=124, stride=8),
        [spec(32, 1, 16000), spec(64, 1, 256)],
        ["map", "contraction"],
    ),
    "a cheap outer sum": (
        lambda x, b, c: ((x[:, None, None] - (b[:, None] + c)) ** 2).sum(-1),
        [MATRIX, MATRIX, spec(3, 512)],
        ["map", "contraction"],
    ),
    "a cheap transpose": (
        lambda x, y: (x * (y.T + 1)).sum(-1),
        [spec(64, 512, 512), MATRIX],
        ["transpose", "row_reduction"],
    ),
    "few rows, transposed": (
        lambda x, w: (x @ w).T,
        [spec(8, 512), MATRIX],
        ["contraction", "transpose"],
    ),
    "transposed attention": (
        lambda *heads: attention(*heads).mT,
        [spec(8, 4, 128, 64)] * 3,
        ["attention", "transpose"],
    ),
}


@pytest.mark.parametrize("target", ["cuda", "vulkan"])
@pytest.mark.parametrize("name", GPU_CASES)
def test_kernels_on_a_gpu(name, target):
    function, specs, expected = GPU_CASES[name]
    assert schedules(function, *specs, target=target) == expected


def test_a_long_sum_is_cut_along_its_length_only():
    def stencil(u, weights):
        taps = [(i, j) for i in range(15) for j in range(15)]
        return sum(u[i : i + 300, j : j + 300] * weights[i, j] for i, j in taps)

    graph = fm.record(stencil, *(fm.TensorSpec((n, n), "float32") for n in (314, 15)))
    assert len(fm.explain(graph).kernels) == 3


def test_without_fusion_each_primitive_is_a_kernel():
    assert schedules(lambda x: np.exp(x).T + x, MATRIX, fuse=False) == ["map", "transpose", "map"]


def test_stencil_chains_are_not_recomputed_without_end():
    report = fm.explain(lambda x: stencils(x, 40), spec(1 << 20))
    assert 5 <= len(report.kernels) <= 40
    x = np.random.default_rng(0).random(3000, np.float32)
    np.testing.assert_array_equal(fm.jit(stencils)(x, 40), stencils(x, 40))


def test_a_long_chain_repeats_one_kernel():
    def chain(x):
        for _ in iter(range(1000)):  # An iterator keeps the loop unrolled.
            x = x * 0.5 + 1
        return x

    kernels = fm.explain(chain, spec(100)).kernels
    assert len(kernels) > 10
    assert len({kernel.name for kernel in kernels}) <= 3


def test_kernels_stay_within_the_limits_on_buffers_and_constants():
    def weighted(arrays, gains):
        return sum(array * gain for array, gain in zip(arrays, gains, strict=True))

    rng = np.random.default_rng(0)
    arrays, gains = list(rng.random((70, 9))), rng.random(70).tolist()
    np.testing.assert_array_equal(fm.jit(weighted)(arrays, gains), weighted(arrays, gains))


def test_work_on_weights_is_done_once():
    weight = fm.asarray(np.ones((64, 64), np.float32))
    report = fm.explain(lambda x: x @ np.tanh(weight).T + np.sqrt(weight[0]), spec(8, 64))
    [kernel] = report.kernels
    assert not {"tanh", "sqrt"} & set(kernel.operations)
    assert {"tanh", "sqrt"} <= {name for each in report.preparation for name in each.operations}


def test_convolutions_keep_their_layout_from_layer_to_layer():
    weight = fm.asarray(np.ones((16, 16, 3, 3), np.float32))

    def layers(x):
        for _ in range(3):
            x = fm.ops.max_pool2d(fm.ops.relu(fm.ops.conv2d(x, weight, padding=1)), 2, stride=2)
        return x.mean((2, 3))

    found = schedules(layers, spec(2, 16, 64, 64))
    assert (found.count("contraction"), found.count("transpose")) == (3, 1)
