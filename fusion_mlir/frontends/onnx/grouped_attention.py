"""`GroupQueryAttention`: a language model's attention, with its cache of keys and values."""

from __future__ import annotations

from fusion_mlir.errors import ArgumentError
from fusion_mlir.frontends.onnx import attention, fused, known
from fusion_mlir.frontends.onnx.shapes import split_into
from fusion_mlir.frontends.onnx.table import choose, microsoft, one_of
from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import along, fit_axis, pad_axis


def _heads(
    query: Value, key: Value | None, value: Value | None, heads: int, shared: int
) -> list[Value]:
    if checks.whole(heads, "num_heads", 1) % checks.whole(shared, "kv_num_heads", 1):
        raise ArgumentError(f"{heads} heads cannot share {shared} heads of keys")
    counts = [heads, shared, shared]
    if key is None and value is None:
        return split_into(attention.split_heads(query, sum(counts)), 1, counts)
    if key is None or value is None:
        raise ArgumentError("key and value must be given together")
    parts = [
        checks.shaped(x, (*query.shape[:2], x.shape[-1]), "key and value") for x in (key, value)
    ]
    return list(map(attention.split_heads, (query, *parts), counts))


def _normalised(x: Value, weight: Value | None, epsilon: float) -> Value:
    if weight is None:
        return x
    return fused.simplified_layer_normalization(x, weight, epsilon=epsilon)[0].astype(x.dtype)


def _past_lengths(last: Value, is_prompt: Value, length: Size, total: Size, cached: Size) -> Value:
    """How many tokens each sequence had before, given the position of its last one.

    A first prompt, which is as long as the total, starts at 0 even if it ends in padding.
    """
    lengths = build.select(is_prompt, 0, last + 1 - length)
    fits = (last >= 0) & (last < total) & (lengths >= 0) & (lengths <= cached)
    message = "seqlens_k does not fit the total length, the new tokens and the cache"
    return build.check(lengths, fits, "ValueError", message)


def _present(past: Value | None, new: Value, starts: Value, capacity: Size) -> Value:
    """The cache with each sequence's new tokens at its start, and zeros after them."""
    (batch, heads, length, features), shape = new.shape, (*new.shape[:2], capacity, new.shape[3])
    offsets = along(build.iota(capacity), 2, 4) - along(starts, 0, 4)
    moved = build.gather(new, offsets.broadcast_to(shape), 2, checked=False)
    present = build.select(offsets < length, moved, 0)
    if past is None:
        return present
    checks.same_dtype(past, new)
    past = checks.shaped(past, (batch, heads, past.shape[2], features), "the past")
    return build.select(offsets < 0, pad_axis(past, 2, 0, capacity - past.shape[2]), present)


@microsoft("GroupQueryAttention")
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: bool = True,
    local_window_size: int = -1,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
) -> tuple[Value, ...]:
    """The cache either grows, or has room for more than `total_sequence_length` tokens.

    The scales and the bit width concern only a quantised cache, which is refused.
    """
    one_of("sliding_window_cache", sliding_window_cache, 0)
    one_of("k_quant_type", k_quant_type, "NONE")
    one_of("v_quant_type", v_quant_type, "NONE")
    if (past_key is None) != (past_value is None):
        raise ArgumentError("past_key and past_value must be given together")
    query, key, value = _heads(query, key, value, num_heads, kv_num_heads)
    query = _normalised(query, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    key = _normalised(key, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    batch, _, length, _ = query.shape
    [total] = known.lengths(known.scalar(total_sequence_length, "the total length"), "the length")
    guards.require(1, "<=", total, "total_sequence_length must be positive")
    total = sizes.maximum(total, 1)  # Provably so, for the softmax to need no empty case.
    cached = 0 if past_key is None else past_key.shape[2]
    last = checks.shaped(seqlens_k.reshape([seqlens_k.size]), [batch], "seqlens_k")
    last = checks.indices(last).astype(dtypes.INT64)
    is_prompt = constant(total, dtypes.INT64).equals(length)
    starts = _past_lengths(last, is_prompt, length, total, cached)
    places = along(starts, 0, 2) + along(build.iota(length), 1, 2)
    if do_rotary:
        if cos is None or sin is None:
            raise ArgumentError("do_rotary needs cos_cache and sin_cache")
        positions = places
        if position_ids is not None:
            given = attention.given_positions(position_ids, batch, length)
            first = build.slice_(given, (0, 0), (1, 1))  # A prompt reads only this one.
            positions = build.select(is_prompt, first + build.iota(length, first.dtype), given)
        query, key = (
            attention.rotated(x, positions, cos, sin, rotary_interleaved) for x in (query, key)
        )
    capacity = sizes.maximum(total, cached)
    presents = [
        _present(*pair, starts, capacity) for pair in ((past_key, key), (past_value, value))
    ]
    keys = along(build.iota(total), 3, 4)
    distances = places.reshape((batch, 1, length, 1)) - keys
    hidden = keys > along(last, 0, 4)
    if causal:
        hidden = hidden | (distances < 0)
    if local_window_size >= 0:
        # Padding at the end of a prompt keeps the last real key, so that it stays finite.
        hidden = hidden | ((distances >= local_window_size) & (keys < along(last, 0, 4)))
    if head_sink is None and smooth_softmax == 1:
        head_sink = build.full((num_heads,), 0, query.dtype)
    attended = attention.attend(
        query,
        *(build.narrow(x, 2, 0, total) for x in presents),
        scale=scale,
        biases=[None if attention_bias is None else fit_axis(attention_bias, 3, 0, total)],
        hidden=hidden,
        softcap=softcap,
        sinks=head_sink,
    )
    extra = choose("qk_output", qk_output, {0: (), 2: (attended.weights,)})
    return attended.output, *presents, *extra
