"""ONNX Runtime's attention operators, against ONNX Runtime."""

import numpy as np
import pytest

from tests.onnx.oracle import Free, assert_node_agrees, normal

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
