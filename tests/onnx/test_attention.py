"""ONNX Runtime's attention operators, against ONNX Runtime."""

import numpy as np
import pytest

import fusion_mlir as fm
from tests.onnx.models import load
from tests.onnx.oracle import Free, assert_agrees, assert_node_agrees, expected, node_model, normal
from tests.reference import evaluate
from tests.tiers import thorough

BATCH, HEADS, FEATURES = 2, 3, 8
HIDDEN = HEADS * FEATURES


def masks(queries, keys):
    raw = (np.arange(keys) < [[keys], [keys - 2]]).astype(np.int32)
    return {
        "none": None,
        "ends": Free(np.int32([keys, keys - 2]), "b"),
        "ends and starts": Free(np.int32([keys, keys - 1, 0, 0])),
        "raw": Free(raw, "b", "t"),
        "all padding": Free(raw * np.int32([[0], [1]]), "b", "t"),
        "square": Free(raw[:, None].repeat(queries, 1), "b", "s", "t"),
    }


@pytest.mark.parametrize("mask", masks(1, 3))
@pytest.mark.parametrize(("causal", "past"), [(0, 0), (1, 0), (1, 3), (0, 3)])
def test_attention(mask, causal, past):
    assert_node_agrees(
        "com.microsoft.Attention",
        Free(normal(BATCH, 4, 10), "b", "s"),
        normal(10, 3 * HIDDEN) / 3,
        normal(3 * HIDDEN),
        masks(4, 4 + past)[mask],
        Free(normal(2, BATCH, HEADS, past, FEATURES), None, "b", None, "p") if past else None,
        outputs=2 if past else 1,
        num_heads=HEADS,
        unidirectional=causal,
        mask_filter_value=-8.0,
    )


def test_attention_with_a_bias_a_scale_and_narrower_values():
    x, bias = Free(normal(BATCH, 4, 10), "b", "s"), Free(normal(1, HEADS, 4, 4), 0, 0, "s", "s")
    inputs = x, normal(10, 60) / 3, normal(60), None, None, bias
    options = {"num_heads": HEADS, "qkv_hidden_sizes": [24, 24, 12], "scale": 0.2}
    assert_node_agrees("com.microsoft.Attention", *inputs, **options)


@pytest.mark.parametrize("mask", ["none", "ends", "raw", "square"])
@pytest.mark.parametrize(("causal", "keys", "past"), [(0, 5, 0), (1, 4, 0), (1, 4, 3)])
def test_multi_head_attention(mask, causal, keys, past):
    cache = [Free(normal(BATCH, HEADS, past, FEATURES), "b", None, "p") for _ in range(2)]
    assert_node_agrees(
        "com.microsoft.MultiHeadAttention",
        Free(normal(BATCH, 4, HIDDEN), "b", "s"),
        *(Free(normal(BATCH, keys, HIDDEN), "b", "k") for _ in range(2)),
        normal(3 * HIDDEN),
        masks(4, keys + past)[mask],
        Free(normal(BATCH, 1, 4, keys + past), "b", None, "s", "t"),
        *(cache if past else ()),
        outputs=3,
        num_heads=HEADS,
        unidirectional=causal,
    )


def test_multi_head_attention_to_cached_keys():
    cache = [Free(normal(BATCH, HEADS, 5, FEATURES), "b", None, "k") for _ in range(2)]
    query, bias = Free(normal(BATCH, 2, HIDDEN), "b", "s"), normal(3 * HIDDEN)
    assert_node_agrees("com.microsoft.MultiHeadAttention", query, *cache, bias, num_heads=HEADS)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("ids", [[3], [[0, 1, 2, 7], [4, 4, 5, 1]]])
def test_rotary_embedding(interleaved, ids):
    for x, half, options in (
        (Free(normal(BATCH, 4, HIDDEN), "b", "s"), 4, {}),
        (Free(normal(BATCH, HEADS, 4, FEATURES), "b", None, "s"), 4, {}),
        (Free(normal(BATCH, 4, HIDDEN), "b"), 2, {"num_heads": HEADS, "rotary_embedding_dim": 4}),
    ):
        inputs = x, Free(np.int64(ids)), normal(9, half), normal(9, half)
        assert_node_agrees(
            "com.microsoft.RotaryEmbedding", *inputs, interleaved=interleaved, **options
        )


def grouped(length, past, ends, *more, room=None, packed=False, fixed=True, **options):
    """A model and its feeds, for sequences that hold `ends` tokens after this step."""
    batch, total = len(ends), np.int32(past + length)
    parts = [normal(batch, length, heads * 16) for heads in (4, 2, 2)]
    parts = [np.concatenate(parts, 2)] if packed else parts
    new = [*(Free(x, "b", "s") for x in parts), None, None][:3]
    cache = [Free(normal(batch, 2, room or past, 16), "b", None, "p") for _ in range(2)]
    lengths = Free(np.int32(ends) - 1, "b"), total if fixed else Free(total)
    name = "com.microsoft.GroupQueryAttention"
    options |= {"num_heads": 4, "kv_num_heads": 2}
    return node_model(name, *new, *cache, *lengths, *more, outputs=3, **options)


STEPS = {"prompt": (5, 0, [5, 5]), "step": (1, 6, [7, 4]), "later prompt": (3, 4, [7])}
TABLES = normal(12, 8), normal(12, 8)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("more", "options"),
    [
        ((), {}),
        ((), {"packed": True, "scale": 0.1, "fixed": False}),
        ((), {"local_window_size": 3, "softcap": 1.5}),
        ((), {"smooth_softmax": 1, "room": 9}),
        ((), {"causal": 0}),
        (TABLES, {"do_rotary": 1}),
        (TABLES, {"do_rotary": 1, "rotary_interleaved": 1, "packed": True}),
        ((None, None, None, None, normal(4)), {}),
    ],
)
def test_group_query_attention(step, more, options):
    assert_agrees(*grouped(*STEPS[step], *more, **options))


@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention_with_positions_and_a_bias(step):
    length, past, ends = STEPS[step]
    positions = Free(np.arange(len(ends) * length).reshape(-1, length) + 1, "b", "s")
    bias = Free(normal(len(ends), 1, length, past + length), "b", None, "s", "t")
    assert_agrees(*grouped(length, past, ends, *TABLES, positions, bias, do_rotary=1))


def test_a_prompt_may_end_in_padding():
    model, feeds = grouped(5, 0, [5, 2], local_window_size=2)
    found, wanted = evaluate(load(model), feeds)["y0"], expected(model, feeds)[0]
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found[:, :2], wanted[:, :2], 1e-5, 1e-5)


def test_lengths_beyond_the_cache_are_refused():
    model, feeds = grouped(1, 6, [7, 8])
    with pytest.raises(ValueError, match="seqlens_k does not fit"):
        evaluate(load(model), feeds)


def test_queries_and_keys_may_be_normalised_by_head():
    """ONNX Runtime does this only on GPUs, so here it is given the normalised inputs."""
    weights = normal(16), normal(16)
    fused, feeds = grouped(1, 6, [7, 4], *TABLES, *[None] * 5, *weights, do_rotary=1)
    plain, normalised = grouped(1, 6, [7, 4], *TABLES, do_rotary=1)[0], dict(feeds)
    for name, weight in zip(("x0", "x1"), weights, strict=True):
        x = feeds[name].reshape(2, 1, -1, 16)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight
        normalised[name] = x.reshape(feeds[name].shape)
    found = evaluate(load(fused), feeds)["y0"]
    np.testing.assert_allclose(found, expected(plain, normalised)[0], 1e-4, 1e-5)


@thorough
def test_one_artifact_reads_a_prompt_and_takes_steps():
    model, feeds = grouped(5, 0, [5, 5], *TABLES, fixed=False, do_rotary=1)
    artifact = fm.compile(load(model), "cpu-host")
    for past in 5, 6, None:
        found = list(artifact.run(feeds).values())
        for got, wanted in zip(found, expected(model, feeds), strict=True):
            np.testing.assert_allclose(got, wanted, 1e-4, 1e-5, strict=True)
        if past:
            feeds = grouped(1, past, [past + 1] * 2, fixed=False)[1]
            feeds |= {"x3": found[1], "x4": found[2]}
