"""The fused layers that ONNX Runtime's optimisers write, as the compositions that they replace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from fusion_mlir.errors import ShapeError
from fusion_mlir.frontends.numpy.shapes import moveaxis, need_rank
from fusion_mlir.frontends.onnx import (
    broadcasting,
    creation,
    indexing,
    layers,
    named_activations,
    shapes,
    windows,
)
from fusion_mlir.frontends.onnx.table import microsoft, operator
from fusion_mlir.frontends.onnx.windows import WindowAttributes
from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import activations, checks
from fusion_mlir.ops.common import along, widened
from fusion_mlir.ops.movement import swap_dims
from fusion_mlir.ops.reductions import mean

BERT_EPSILON = 1e-12


def _plus_bias(x: Value, bias: Value | None) -> Value:
    """The sum stays wide, so that 16-bit floats are rounded once."""
    if bias is None:
        return widened(x)
    return widened(x) + checks.shaped(bias, x.shape[-1:], "the bias").astype(widened(x).dtype)


@microsoft("Gelu", "BiasGelu")
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return activations.gelu(_plus_bias(x, bias)).astype(x.dtype)


@microsoft("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return layers.gelu(_plus_bias(x, bias), approximate="tanh").astype(x.dtype)


@microsoft("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    wide = widened(x)
    return (wide * activations.sigmoid(wide * alpha)).astype(x.dtype)


@microsoft("GemmFastGelu")
def gemm_fast_gelu(x: Value, weight: Value, bias: Value | None = None) -> Value:
    return fast_gelu(broadcasting.matmul(x, weight), bias)


@microsoft("BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    left, right = shapes.split_into(_plus_bias(x, bias), x.ndim - 1, [x.shape[-1] // 2] * 2)
    return (left * activations.gelu(right)).astype(x.dtype)


@microsoft("BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return (_plus_bias(x, bias) + widened(checks.shaped(skip, x.shape, "skip"))).astype(x.dtype)


@microsoft("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    def arranged(x: Value, transposed: bool, rows_first: bool) -> Value:
        x = moveaxis(need_rank(x, 3), 0, -2) if rows_first else x
        return swap_dims(x, -1, -2) if transposed and x.ndim > 1 else x

    product = broadcasting.matmul(
        arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)
    )
    return product if alpha == 1 else (widened(product) * alpha).astype(product.dtype)


@microsoft("FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    function = named_activations.activation(activation, given.get)
    return function(layers.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB))


@microsoft("FusedConv")
def fused_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    group: int = 1,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Unpack[WindowAttributes],
) -> Value:
    given = iter(activation_params)
    function = activation and named_activations.activation(activation, lambda _: next(given, None))
    y = windows.conv(x, weight, bias, group=group, **window)
    if addend is not None:
        y = y + checks.shaped(addend, y.shape, "Z")
    return function(y) if function else y


@microsoft("NhwcConv", "NhwcFusedConv")
def channels_last_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    group: int = 1,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Unpack[WindowAttributes],
) -> Value:
    x, weight = (moveaxis(need_rank(y, 3), -1, 1) for y in (x, weight))
    addend = None if addend is None else moveaxis(addend, -1, 1)
    options: dict[str, Any] = {"activation": activation, "activation_params": activation_params}
    return moveaxis(fused_conv(x, weight, bias, addend, group=group, **options, **window), 1, -1)


@microsoft("NhwcMaxPool")
def channels_last_max_pool(x: Value, **window: Unpack[WindowAttributes]) -> Value:
    y = windows.max_pool(moveaxis(x, -1, 1), outputs=1, storage_order=False, **window)
    return moveaxis(y, 1, -1)


def _rms_normalised(x: Value, scale: Value, axis: int, epsilon: float) -> tuple[Value, Value]:
    """The result, and the inverse of the root mean square."""
    inverse = 1 / elementwise("sqrt", mean(x * x, range(checks.axis(x, axis), x.ndim)) + epsilon)
    return x * inverse * broadcasting.expanded(scale.astype(x.dtype), x.shape), inverse


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    y, inverse = _rms_normalised(layers.to_stash_type(x, stash_type), scale, axis, epsilon)
    return y.astype(scale.dtype), inverse


def _layer_normalised(
    x: Value, gamma: Value, beta: Value | None, epsilon: float
) -> tuple[Value, Value, Value]:
    gamma, beta = gamma.astype(x.dtype), None if beta is None else beta.astype(x.dtype)
    return layers.layer_normalization(x, gamma, beta, axis=-1, epsilon=epsilon, stash_type=1)


def _skip_sum(x: Value, skip: Value, bias: Value | None) -> Value:
    checks.same_dtype(x, skip)
    return _plus_bias(widened(x) + broadcasting.expanded(widened(skip), x.shape), bias)


@microsoft("SkipLayerNormalization")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = BERT_EPSILON,
) -> tuple[Value, ...]:
    total = _skip_sum(x, skip, bias)
    y, centre, inverse = _layer_normalised(total, gamma, beta, epsilon)
    return y.astype(x.dtype), centre, inverse, total.astype(x.dtype)


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = BERT_EPSILON,
) -> tuple[Value, ...]:
    total = _skip_sum(x, skip, bias)
    y, inverse = _rms_normalised(total, gamma, -1, epsilon)
    no_mean = build.full(inverse.shape, 0, inverse.dtype)
    return y.astype(x.dtype), no_mean, inverse, total.astype(x.dtype)


@microsoft("EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = BERT_EPSILON,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    """Its second output is the number of tokens that the mask keeps in each row."""
    checks.rank(checks.indices(ids), 2, "input_ids")
    checks.same_dtype(words, positions, segments)
    total = widened(build.take(words, ids, 0))
    if position_ids is None:
        message = f"{ids.shape[1]} tokens need more than the {positions.shape[0]} positions"
        guards.require(ids.shape[1], "<=", positions.shape[0], message)
        total = total + widened(build.narrow(positions, 0, 0, ids.shape[1]))
    else:
        places = broadcasting.expanded(position_ids, ids.shape)
        total = total + widened(build.take(positions, places, 0))
    if segment_ids is not None and segments is not None:
        kinds = checks.shaped(segment_ids, ids.shape, "segment_ids")
        total = total + widened(build.take(segments, kinds, 0))
    lengths = build.full(ids.shape[:1], 0, dtypes.INT32)
    if mask is not None:
        is_kept = checks.shaped(mask, ids.shape, "the mask").equals(1)
        lengths = build.reduce(is_kept.astype(dtypes.INT32), [1], "sum", keepdims=False)
    y = _layer_normalised(total, gamma, beta, epsilon)[0]
    return y.astype(words.dtype), lengths, total.astype(words.dtype)


@microsoft("GroupNorm", "SkipGroupNorm")
def group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    activation: bool,
    channels_last: bool = True,
    epsilon: float = 1e-5,
) -> tuple[Value, Value]:
    """The activation is SiLU. A `skip` of rank 2 has one number for each image and channel."""
    checks.rank(x, 4, "the input")
    axis, total = 3 if channels_last else 1, widened(x)
    if skip is not None:
        if skip.ndim == 2:
            skip = moveaxis(skip.reshape((*skip.shape, 1, 1)), 1, axis)
        total = total + broadcasting.expanded(widened(skip), x.shape)
    if bias is not None:
        total = total + along(widened(checks.shaped(bias, [x.shape[axis]], "the bias")), axis, 4)
    y = layers.group_normalization(
        moveaxis(total, axis, 1), gamma, beta, num_groups=groups, epsilon=epsilon
    )
    y = moveaxis(y * activations.sigmoid(y) if activation else y, 1, axis)
    return y.astype(x.dtype), total.astype(x.dtype)


@microsoft("BiasSoftmax")
def bias_softmax(x: Value, bias: Value, *, is_inner_broadcast: bool, axis: int = 1) -> Value:
    """The rows of the bias serve runs of consecutive rows of `x`, or else repeat in turn."""
    axis = checks.axis(x, axis)
    length = sizes.product(x.shape[axis:])
    count, repeats = (sizes.exact_quotient(*p) for p in ((bias.size, length), (x.size, bias.size)))
    if count is None or repeats is None:
        raise ShapeError(f"the bias {bias.shape} does not broadcast to {x.shape}")
    rows, given = (
        ((count, repeats), (count, 1)) if is_inner_broadcast else ((repeats, count), (1, count))
    )
    scores = widened(x).reshape((*rows, length)) + widened(bias).reshape((*given, length))
    return activations.softmax(scores, 2).reshape(x.shape).astype(x.dtype)


# These were in ONNX Runtime's domain before the standard had them.
microsoft("GatherND")(indexing.gather_nd)
microsoft("ExpandDims")(shapes.unsqueeze)


@microsoft("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: bool = True) -> Value:
    return creation.trilu(x, k, upper=upper)


@microsoft("Range")
def range_(start: Value, limit: Value, delta: Value | None = None) -> Value:
    return creation.range_(start, limit, build.full((), 1, start.dtype) if delta is None else delta)
