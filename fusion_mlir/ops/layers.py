"""Matrix products, linear layers, normalisation and attention."""

from __future__ import annotations

import math

import numpy as np

from fusion_mlir.errors import ArgumentError, ShapeError
from fusion_mlir.ir import build, guards, sizes
from fusion_mlir.ir.dtypes import FLOATS, NUMBERS
from fusion_mlir.ir.values import Value, constant, elementwise
from fusion_mlir.ops import checks, reductions
from fusion_mlir.ops.activations import softmax
from fusion_mlir.ops.common import along, widened
from fusion_mlir.ops.movement import swap_dims
from fusion_mlir.ops.registry import operation


@operation(NUMBERS)
def matmul(lhs: Value, rhs: Value) -> Value:
    """`[..., m, k]` times `[..., k, n]`, of equal ranks; the leading axes broadcast."""
    return build.matmul(lhs, checks.operand(lhs, rhs))


@operation(NUMBERS)
def cross(lhs: Value, rhs: Value, dim: int) -> Value:
    """The cross product along `dim`, which has size 3; the other axes broadcast."""
    axis = checks.axis(lhs, dim)
    checks.rank(checks.operand(lhs, rhs), lhs.ndim, "rhs")
    for x in (lhs, rhs):
        guards.require(x.shape[axis], "==", 3, f"axis {axis} of {x.shape} must have size 3")
    a, b = ([build.narrow(widened(x), axis, n, 1) for n in range(3)] for x in (lhs, rhs))
    parts = [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return build.concat(parts, axis).astype(lhs.dtype)


def _rows(x: Value) -> Value:
    """`x` as a matrix, with its leading axes collapsed into the rows."""
    last = checks.axis(x, -1)
    return x.reshape((sizes.product(x.shape[:last]), x.shape[last]))


@operation(NUMBERS)
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """`x @ weight + bias`. The weight is `[in, out]`, the transpose of PyTorch's."""
    checks.same_dtype(x, weight, bias)
    checks.rank(weight, 2, "weight")
    product = build.matmul(_rows(x), weight)
    if bias is not None:
        product = product + checks.shaped(bias, weight.shape[1:], "bias")
    return product.reshape((*x.shape[:-1], weight.shape[1]))


@operation(NUMBERS)
def linear_x_backward(weight: Value, output_grad: Value) -> Value:
    """The gradient of `linear` for `x`."""
    checks.rank(weight, 2, "weight")
    return linear(output_grad, weight.permute((1, 0)))


@operation(NUMBERS)
def linear_weight_backward(x: Value, output_grad: Value) -> Value:
    """The gradient of `linear` for `weight`."""
    gradient = checks.shaped(output_grad, (*x.shape[:-1], *output_grad.shape[-1:]), "output_grad")
    return matmul(_rows(x).permute((1, 0)), _rows(gradient))


@operation(NUMBERS)
def linear_bias_backward(output_grad: Value) -> Value:
    """The gradient of `linear` for `bias`."""
    return build.reduce(_rows(output_grad), [0], "sum", keepdims=False)


def _per_feature(vector: Value, x: Value, axis: int, role: str) -> Value:
    checks.same_dtype(x, vector)
    return along(widened(checks.shaped(vector, (x.shape[axis],), role)), axis, x.ndim)


def _inverse_std(variance: Value, epsilon: float) -> Value:
    return 1 / elementwise("sqrt", variance + checks.real(epsilon, "epsilon"))


@operation(FLOATS)
def layer_norm(
    input: Value, gamma: Value, beta: Value | None = None, epsilon: float = 1e-5
) -> Value:
    """Normalises the last axis by its mean and biased variance, then scales and shifts it."""
    last, x = checks.axis(input, -1), widened(input)
    centred = x - reductions.mean(x, [last])
    normal = centred * _inverse_std(reductions.mean(centred * centred, [last]), epsilon)
    result = normal * _per_feature(gamma, input, last, "gamma")
    if beta is not None:
        result = result + _per_feature(beta, input, last, "beta")
    return result.astype(input.dtype)


@operation(FLOATS)
def batch_norm(
    x: Value, gamma: Value, beta: Value, mean: Value, variance: Value, epsilon: float = 1e-5
) -> Value:
    """Normalises axis 1 by the given statistics, then scales and shifts it."""
    axis = checks.axis(x, 1)
    inverse_std = _inverse_std(_per_feature(variance, x, axis, "variance"), epsilon)
    scale = inverse_std * _per_feature(gamma, x, axis, "gamma")
    centred = widened(x) - _per_feature(mean, x, axis, "mean")
    return (centred * scale + _per_feature(beta, x, axis, "beta")).astype(x.dtype)


@operation(FLOATS)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    attn_bias: Value | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    is_causal: bool = False,
) -> Value:
    """Attention on `[batch, heads, sequence, features]`. True in `mask` hides a key.

    The scores are scaled (by `1 / sqrt(features)` by default), capped, masked and biased, in that
    order. The causal mask is aligned at the bottom right. A row that is all hidden gives zeros.
    """
    checks.same_dtype(query, key, value, attn_bias)
    for role, x in (("query", query), ("key", key), ("value", value)):
        checks.rank(x, 4, role)
    scores = build.matmul(widened(query), swap_dims(widened(key), 2, 3))
    scores = _capped(scores * _scale(scale, widened(query)), softcap)
    queries, keys = scores.shape[2:]
    if mask is not None:
        scores = build.select(
            _broadcast_to_scores(scores, checks.mask(mask), "mask"), -math.inf, scores
        )
    if checks.flag(is_causal, "is_causal"):
        ahead = along(build.iota(keys), 3, 4) > along(build.iota(queries) + (keys - queries), 2, 4)
        scores = build.select(ahead, -math.inf, scores)
    if attn_bias is not None:
        scores = scores + _broadcast_to_scores(scores, widened(attn_bias), "attn_bias")
    early_rows = is_causal and not sizes.is_nonnegative(keys - queries)
    may_hide_rows = keys != 0 and (mask is not None or attn_bias is not None or early_rows)
    weights = _softmax_or_zeros(scores) if may_hide_rows else softmax(scores, 3)
    return build.matmul(weights, widened(value)).astype(query.dtype)


def _scale(scale: float | None, query: Value) -> Value:
    if scale is not None:
        return constant(checks.real(scale, "scale"), query.dtype)
    return 1 / elementwise("sqrt", constant(query.shape[3], query.dtype))


def _capped(scores: Value, softcap: float | None) -> Value:
    if softcap is None:
        return scores
    if checks.real(softcap, "softcap") <= 0:
        raise ArgumentError(f"softcap must be positive, got {softcap}")
    return elementwise("tanh", scores / softcap) * softcap


def _broadcast_to_scores(scores: Value, x: Value, role: str) -> Value:
    checks.same_rank(scores, x)
    try:
        return x.broadcast_to(scores.shape)
    except ShapeError:
        raise ShapeError(f"{role} {x.shape} does not broadcast to {scores.shape}") from None


def _softmax_or_zeros(scores: Value) -> Value:
    peak = elementwise("max", build.reduce(scores, [3], "max"), float(np.finfo(scores.dtype).min))
    weights = elementwise("exp", scores - peak)
    # A row with any visible key sums to at least 1.
    return weights / elementwise("max", build.reduce(weights, [3], "sum"), 1)
