"""Attention as one launch, against float64 on each GPU that is present."""

import numpy as np
import pytest

import fusion_mlir as fm
from benchmarks import gpu_minilm
from examples import minilm
from fusion_mlir import targets
from fusion_mlir.compiler.driver import lowered
from tests.codegen.graphs import compiled, device_or_skip, gpu_or_skip
from tests.tiers import thorough, tiered

on_each = pytest.mark.parametrize("name", ["vulkan", "cuda-sm_80", "cuda-sm_90"])

# In units of the largest value. The scores of these tests are exact in every dtype.
ERRORS = {"float64": 1e-14, "float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def attention(query, key, value, mask):
    return softmax(query @ key.swapaxes(1, 2) * 0.25 + mask[:, None, :]) @ value


def operands(batch, queries, keys, depth, features, dtype):
    rng = np.random.default_rng(0)
    query, key = (rng.integers(-1, 2, (batch, n, depth)) for n in (queries, keys))
    mask = np.where(rng.random((batch, keys)) < 0.3, -np.inf, rng.integers(-2, 3, (batch, keys)))
    mask[0, :-1], mask[:, -1] = -np.inf, 0
    return [
        x.astype(dtype) for x in (query, key, rng.uniform(-1, 1, (batch, keys, features)), mask)
    ]


def runner(name, function, *specs, is_streamed=True):
    device, target = gpu_or_skip(name)
    graph = fm.record(function, *specs)
    schedules = [kernel.schedule for kernel in fm.explain(graph, target=name).kernels]
    assert ("attention" in schedules) == is_streamed
    run = compiled(graph, device, target)
    return lambda *arrays: run(list(arrays), {})[0]


def assert_close(result, function, arrays):
    with np.errstate(invalid="ignore"):
        wanted = function(*(x.astype(float) if x.dtype != bool else x for x in arrays))
    error = ERRORS[result.dtype.name]
    np.testing.assert_allclose(result.astype(float), wanted, rtol=0, atol=error, strict=True)


@on_each
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    tiered(
        [((3, 37, 45, 6, 5), "float32")],
        [((40, 131, 203, 35, 21), "bfloat16")],
        [((2, 130, 70, 20, 12), "float64"), ((32, 256, 512, 64, 64), "float16")],
    ),
    ids=str,
)
def test_static_sizes(sizes, dtype, name):
    arrays = operands(*sizes, dtype)
    arrays[0][1, 3, 0], arrays[1][-1, 7, 1] = np.nan, 0
    assert_close(runner(name, attention, *arrays)(*arrays), attention, arrays)


@thorough
@pytest.mark.parametrize("name", ["cuda-sm_80", "cuda-sm_90"])
@pytest.mark.parametrize("sizes", [(2, 200, 330, 128, 128), (3, 40, 64, 96, 40)], ids=str)
def test_long_heads(sizes, name):
    arrays = operands(*sizes, "float16")
    assert_close(runner(name, attention, *arrays)(*arrays), attention, arrays)


@thorough
@pytest.mark.parametrize("name", ["cuda-sm_80", "cuda-sm_90"])
@pytest.mark.parametrize("sizes", [(6, 1, 3001, 64, 64), (2, 3, 700, 80, 36)], ids=str)
def test_few_queries_divide_the_keys(sizes, name):
    arrays = operands(*sizes, "float16")
    arrays[2][1, 600, 3] = np.nan
    assert_close(runner(name, attention, *arrays)(*arrays), attention, arrays)


@on_each
@pytest.mark.parametrize("dtype", tiered(thorough=["float32"], exhaustive=["float16"]))
def test_symbolic_sizes(dtype, name):
    shapes = ("b", "m", 16), ("b", "n", 16), ("b", "n", 8), ("b", "n")
    run = runner(name, attention, *(fm.TensorSpec(shape, dtype) for shape in shapes))
    for sizes in [(1, 1, 1), (2, 129, 65), (3, 5, 3001), (2, 0, 4)]:
        arrays = operands(*sizes, 16, 8, dtype)
        assert_close(run(*arrays), attention, arrays)
    arrays = operands(3, 20, 70, 16, 8, dtype)
    arrays[3][0], arrays[3][1, 40] = -np.inf, np.inf
    assert_close(run(*arrays), attention, arrays)


@on_each
@pytest.mark.parametrize("dtype", tiered(thorough=["float32"], exhaustive=["float16"]))
def test_the_operation_gives_zeros_for_a_hidden_row(dtype, name):
    def ours(query, key, value, hidden):
        return fm.ops.attention(query, key, value, hidden, scale=0.25, is_causal=True)

    def plain(query, key, value, hidden):
        hidden = hidden | ~np.tri(70, dtype=bool)
        scores = np.where(hidden, -np.inf, query @ key.swapaxes(2, 3) * 0.25)
        return np.nan_to_num(softmax(scores)) @ value

    hidden = np.random.default_rng(1).random((1, 2, 70, 70)) < 0.4
    hidden[:, :, 9] = True
    arrays = [*(x[None] for x in operands(2, 70, 70, 8, 8, dtype)[:3]), hidden]
    assert_close(runner(name, ours, *arrays)(*arrays), plain, arrays)


def masked(query, key, value, visible):
    number = query.dtype.type
    scores = np.where(visible, (query @ key.swapaxes(1, 2)).astype(number), number(-np.inf))
    return (softmax(scores * number(0.25)) @ value).astype(number)


def masks_for(queries, keys):
    """Causal from either corner, a sliding window, padding, blocks with holes, and none."""
    row, key = np.ogrid[:queries, :keys]
    ahead = key - row
    kinds = ahead <= 0, ahead <= keys - queries, abs(ahead) < 40, key < keys // 3, ahead == ahead
    return np.stack(np.broadcast_arrays(*kinds, (row // 70 + key // 130) % 3 == 0))


@on_each
@pytest.mark.parametrize(
    ("dtype", "head"),
    tiered(thorough=[("float32", 8)], exhaustive=[("float16", 32), ("bfloat16", 128)]),
)
def test_hidden_tiles_are_skipped_without_a_trace(dtype, head, name):
    if name == "vulkan" and head > 64:
        pytest.skip("only tensor cores take heads of this size in one launch")
    shapes = ("b", "m", head), ("b", "n", head), ("b", "n", head)
    specs = [*(fm.TensorSpec(s, dtype) for s in shapes), fm.TensorSpec(("b", "m", "n"), "bool")]
    run = runner(name, masked, *specs)
    for queries, keys in [(1, 1), (3, 700), (256, 256), (301, 433), (270, 65)]:
        arrays = [*operands(6, queries, keys, head, head, dtype)[:3], masks_for(queries, keys)]
        assert_close(run(*arrays), masked, arrays)
        # Under the mask, these keys have no effect. These values have: zero times them is NaN.
        arrays[1][0, -1], arrays[2][3, -1, 1], arrays[2][2, 0, 2] = np.nan, np.inf, np.nan
        assert_close(run(*arrays), masked, arrays)


@thorough
@pytest.mark.parametrize("name", ["cuda-sm_80", "cuda-sm_90"])
@pytest.mark.parametrize("sizes", [(2048, 64), (1111, 128)], ids=str)
def test_long_causal_attention_with_shared_keys(sizes, name):
    def causal(query, key, value):
        return masked(query, key, value, np.tri(sizes[0], dtype=bool))

    length, head = sizes
    query, key, value, _ = operands(12, length, length, head, head, "float16")
    arrays = query, key[:1], value[:1]
    assert_close(runner(name, causal, *arrays)(*arrays), causal, arrays)


@pytest.mark.parametrize(("length", "launches"), [(4096, 3), (100, 1)])
def test_only_long_attention_looks_for_hidden_tiles(length, launches):
    specs = [fm.TensorSpec((600, length, 16), "float32")] * 3
    graph = fm.record(masked, *specs, fm.TensorSpec((length, length), "bool"))
    assert lowered(graph, targets.Options(targets.CUDA)).launches == launches


@thorough
@pytest.mark.parametrize("name", ["vulkan", "cuda-sm_80"])
def test_other_weightings_are_not_taken_for_a_softmax(name):
    def normalised(query, key, value, mask):
        scores = query @ key.swapaxes(1, 2) * 0.25
        powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return powers / (powers + 1).sum(axis=-1, keepdims=True) @ value

    arrays = operands(2, 20, 30, 8, 8, "float32")
    assert_close(runner(name, normalised, *arrays, is_streamed=False)(*arrays), normalised, arrays)


@thorough
@pytest.mark.parametrize("name", ["vulkan", "cuda"])
def test_one_encoder_artifact_serves_every_batch_and_length(name, tmp_path):
    if "llvmpipe" in device_or_skip(name).description:
        pytest.skip("a whole model is too slow on a software device")
    config = gpu_minilm.CONFIG
    weights = gpu_minilm.random_weights(config, np.float32)
    tokens = fm.TensorSpec(("batch", "length"), "int64")
    graph = fm.record(minilm.encoder(config, weights), tokens, tokens)
    fm.compile(graph, targets=[name]).save(tmp_path / "encoder.fusion")
    model, compiles = fm.load(tmp_path / "encoder.fusion", device=name), fm.stats().compiles
    shapes = (32, 256), (5, 67), (2, 9), (1, 200), (7, 1), (1, 1)
    batches = [gpu_minilm.random_tokens(config, *shape) for shape in shapes]
    results = [model(*batch) for batch in batches]
    assert fm.stats().compiles == compiles
    jitted = minilm.compiled(config, weights, device=name)
    erf = pytest.importorskip("scipy.special").erf
    for batch, result in zip(batches, results, strict=True):
        np.testing.assert_allclose(result, jitted(*batch), rtol=0, atol=2e-6)
        wanted = minilm.encoder(config, weights, erf=erf)(*(x[:2] for x in batch))
        np.testing.assert_allclose(result[:2], wanted, rtol=0, atol=2e-6)
