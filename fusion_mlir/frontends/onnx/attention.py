"""ONNX Runtime's attention operators and its rotary embedding.

Between the splitting and the merging of heads, tensors are `[batch, heads, sequence, features]`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict, Unpack

from fusion_mlir.errors import ArgumentError, ShapeError
from fusion_mlir.frontends.numpy import products
from fusion_mlir.frontends.onnx import known
from fusion_mlir.frontends.onnx.broadcasting import expanded
from fusion_mlir.frontends.onnx.shapes import split_into
from fusion_mlir.frontends.onnx.table import microsoft, one_of
from fusion_mlir.ir import build, dtypes, guards
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import checks
from fusion_mlir.ops.activations import softmax
from fusion_mlir.ops.common import along, fit_axis, merge_axes, split_axis, widened
from fusion_mlir.ops.movement import swap_dims

_MASK_FILTER_VALUE = -10000.0


def split_heads(x: Value, heads: int) -> Value:
    checks.rank(x, 3, "a query, key or value")
    features = known.static_size(x.shape[2], "the hidden size")
    if features % checks.whole(heads, "num_heads", 1):
        raise ShapeError(f"{features} features do not make {heads} heads")
    return swap_dims(split_axis(x, 2, heads, features // heads), 1, 2)


def merge_heads(x: Value) -> Value:
    return merge_axes(swap_dims(x, 1, 2), 2)


class Attended(NamedTuple):
    output: Value  # With its heads merged.
    scores: Value
    weights: Value


def attend(
    query: Value,
    key: Value,
    value: Value,
    *,
    scale: float,
    biases: Sequence[Value | None] = (),
    hidden: Value | None = None,
    softcap: float = 0.0,
    sinks: Value | None = None,
) -> Attended:
    """Attention, where several query heads may share a head of keys. A scale of 0 is the default.

    `biases` and `hidden` broadcast to the scores. Each of `sinks` is a head's extra score, which
    takes a share of the softmax and has no value.
    """
    checks.same_dtype(query, key, value)
    (batch, heads, queries, features), shared = query.shape, key.shape[1]
    key = checks.shaped(key, (batch, shared, key.shape[2], features), "the key")
    value = checks.shaped(value, (*key.shape[:3], value.shape[3]), "the value")
    shape = (batch, heads, queries, key.shape[2])

    def grouped(x: Value, group: Size = heads // shared) -> Value:
        return x if heads == shared else split_axis(x, 1, shared, group)

    def ungrouped(x: Value) -> Value:
        return x if heads == shared else merge_axes(x, 1)

    scores = build.matmul(grouped(widened(query)), grouped(swap_dims(widened(key), 2, 3), 1))
    scores = scores * (scale or 1 / math.sqrt(known.static_size(features, "the head size")))
    if softcap > 0:
        scores = elementwise("tanh", scores / softcap) * softcap
    for bias in biases:
        if bias is not None:
            scores = scores + grouped(expanded(bias.astype(scores.dtype), shape))
    if hidden is not None:
        scores = build.select(grouped(hidden.broadcast_to(shape)), -math.inf, scores)
    last = scores.ndim - 1
    if sinks is None:
        weights = softmax(scores, last)
    else:
        sinks = grouped(along(checks.shaped(sinks, (heads,), "head_sink"), 1, 4))
        peak = elementwise("max", build.reduce(scores, [last], "max"), sinks.astype(scores.dtype))
        powers = elementwise("exp", scores - peak)
        sunk = elementwise("exp", sinks.astype(scores.dtype) - peak)
        weights = powers / (build.reduce(powers, [last], "sum") + sunk)
    output = build.matmul(weights, grouped(widened(value), 1))
    output, scores, weights = (ungrouped(x).astype(query.dtype) for x in (output, scores, weights))
    return Attended(merge_heads(output), scores, weights)


def rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turns pairs of the first features by the angles of `positions`, `[batch or 1, sequence]`."""
    checks.same_dtype(x, cos, sin)
    checks.rank(cos, 2, "cos_cache")
    half, (*rows, features) = known.static_size(cos.shape[1], "the rotary size"), x.shape
    guards.require(2 * half, "<=", features, f"cos_cache {cos.shape} is too wide for {x.shape}")
    cos, sin = (
        split_axis(widened(build.take(table, positions, 0)), 0, positions.shape[0], 1)
        for table in (cos, checks.shaped(sin, cos.shape, "sin_cache"))
    )
    pair_axis = 4 if interleaved else 3
    cos, sin = (y.reshape((*y.shape[:pair_axis], 1, *y.shape[pair_axis:])) for y in (cos, sin))
    head = widened(build.narrow(x, 3, 0, 2 * half))
    pairs = split_axis(head, 3, *((half, 2) if interleaved else (2, half)))
    signs = along(build.iota(2, pairs.dtype) * 2 - 1, pair_axis, 5)
    turned = pairs * cos + build.narrow(pairs, pair_axis, 1, 2, -1) * (sin * signs)
    turned = turned.reshape((*rows, 2 * half)).astype(x.dtype)
    if features == 2 * half:
        return turned
    return build.concat([turned, build.narrow(x, 3, 2 * half, features - 2 * half)], 3)


def given_positions(ids: Value, batch: Size, length: Size) -> Value:
    """A position for each token, or one number, which is the first of them."""
    if checks.indices(ids).ndim < 2:
        return (known.scalar(ids, "position_ids") + build.iota(length, ids.dtype)).reshape(
            (1, length)
        )
    return expanded(ids, (batch, length))


@microsoft("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    one_of("scale", scale, 1.0)
    one_of("is_packed_batching", is_packed_batching, 0)
    checks.rank(cos, 2, "cos_cache")
    if rotary_embedding_dim:
        cos, sin = (build.narrow(y, 1, 0, rotary_embedding_dim // 2) for y in (cos, sin))
    heads = x
    if x.ndim != 4:
        checks.rank(x, 3, "the input")
        if rotary_embedding_dim and not num_heads:
            raise ArgumentError("rotary_embedding_dim needs num_heads")
        count = num_heads or known.static_size(x.shape[2] // (2 * cos.shape[1]), "the head size")
        heads = split_heads(x, count)
    positions = given_positions(position_ids, heads.shape[0], heads.shape[2])
    y = rotated(heads, positions, cos, sin, interleaved)
    return y if x.ndim == 4 else merge_heads(y)


def _is_padding(mask: Value, batch: Size, queries: Size, keys: Size) -> Value:
    """Which keys a mask in any of ONNX Runtime's forms hides; it broadcasts to the scores."""
    if checks.indices(mask).ndim == 1:
        places = along(build.iota(keys, mask.dtype), 3, 4)
        if mask.size == batch:
            return places >= along(mask, 0, 4)
        message = f"the mask {mask.shape} must hold {batch} ends, and then as many starts or none"
        guards.require((mask.size - batch) * (mask.size - 2 * batch), "==", 0, message)
        ends, starts = (along(fit_axis(mask, 0, first, batch), 0, 4) for first in (0, batch))
        return (places >= ends) | (places < starts)
    if mask.ndim == 2:
        return split_axis(mask.broadcast_to((batch, keys)), 0, batch, 1, 1) <= 0
    return split_axis(checks.shaped(mask, (batch, queries, keys), "the mask"), 0, batch, 1) <= 0


def _masked_attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    bias: Value | None,
    past_length: Size,
    *,
    causal: bool,
    scale: float,
    mask_filter_value: float,
) -> Attended:
    """Padding only lowers a score, so a row that is all padding still attends."""
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    padding = ahead = None
    if mask is not None:
        lowered = build.full((), mask_filter_value, widened(query).dtype)
        padding = build.select(_is_padding(mask, batch, queries, keys), lowered, 0)
    if causal and queries != 1:
        ahead = along(build.iota(keys), 3, 4) > along(build.iota(queries) + past_length, 2, 4)
        if keys != past_length + queries:  # ONNX Runtime hides nothing from a single query.
            ahead = ahead & (build.full((), queries, dtypes.INT64) > 1)
    return attend(query, key, value, scale=scale, biases=(padding, bias), hidden=ahead)


class AttentionAttributes(TypedDict, total=False):
    num_heads: int
    unidirectional: bool
    scale: float
    mask_filter_value: float
    qkv_hidden_sizes: Sequence[int]
    do_rotary: int
    rotary_embedding_dim: int
    past_present_share_buffer: int


def self_attention(
    projected: Value,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    **options: Unpack[AttentionAttributes],
) -> tuple[Value, ...]:
    """`Attention` after its projection and bias, `[batch, sequence, q + k + v]`.

    It gives the output and, if keys and values have one size, the present state.
    """
    one_of("do_rotary", options.get("do_rotary", 0), 0)
    one_of("past_present_share_buffer", options.get("past_present_share_buffer", 0), 0)
    checks.rank(projected, 3, "the input")
    thirds = [projected.shape[2] // 3] * 3
    widths: Sequence[Size] = options.get("qkv_hidden_sizes") or thirds
    query, key, value = (
        split_heads(part, options.get("num_heads", 0)) for part in split_into(projected, 2, widths)
    )
    if past is not None:
        checks.rank(past, 5, "past")
        old_key, old_value = (merge_axes(part, 0) for part in split_into(past, 0, [1, 1]))
        key, value = _appended(old_key, key), _appended(old_value, value)
    output = _masked_attention(
        query,
        key,
        value,
        mask,
        attention_bias,
        0 if past is None else past.shape[3],
        causal=options.get("unidirectional", False),
        scale=options.get("scale", 0.0),
        mask_filter_value=options.get("mask_filter_value", _MASK_FILTER_VALUE),
    ).output
    if key.shape != value.shape:
        return (output,)
    return output, build.concat([x.reshape((1, *x.shape)) for x in (key, value)], 0)


def _appended(past: Value, new: Value) -> Value:
    checks.same_dtype(past, new)
    checks.rank(past, 4, "the past")
    shape = (*new.shape[:2], past.shape[2], new.shape[3])
    return build.concat([checks.shaped(past, shape, "the past"), new], 2)


@microsoft("Attention")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    **options: Unpack[AttentionAttributes],
) -> tuple[Value, ...]:
    checks.same_dtype(x, weights, bias)
    projected = products.matmul(x, weights)
    if bias is not None:
        projected = projected + checks.shaped(bias, projected.shape[-1:], "the bias")
    return self_attention(projected, mask, past, attention_bias, **options)


def _unpacked(x: Value, count: int) -> list[Value]:
    """The parts of `[batch, sequence, heads, count, features]`, with their heads merged."""
    checks.rank(x, 5, "a packed input")
    return [merge_axes(merge_axes(part, 3), 2) for part in split_into(x, 3, [1] * count)]


@microsoft("MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    unidirectional: bool = False,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
) -> tuple[Value, Value, Value, Value]:
    if key is None:
        query, key, value = _unpacked(query, 3)
    elif value is None:
        key, value = _unpacked(key, 2)
    parts = [query, key, value]
    if bias is not None:
        widths = [x.shape[-1] * (num_heads if x.ndim == 4 else 1) for x in parts]
        # Keys and values that are already split into heads come from a cache, and have theirs.
        pairs = zip(parts, split_into(bias, 0, widths), strict=True)
        parts = [x if x.ndim == 4 else x + part for x, part in pairs]
    query, key, value = (x if x.ndim == 4 else split_heads(x, num_heads) for x in parts)
    if past_key is not None and past_value is not None:
        key, value = _appended(past_key, key), _appended(past_value, value)
    elif past_key is not None or past_value is not None:
        raise ArgumentError("past_key and past_value must be given together")
    attended = _masked_attention(
        query,
        key,
        value,
        mask,
        attention_bias,
        0 if past_key is None else past_key.shape[2],
        causal=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
    )
    return attended.output, key, value, attended.scores
