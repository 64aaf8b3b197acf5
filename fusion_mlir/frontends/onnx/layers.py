"""Matrix products, activations and normalisations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from fusion_mlir.frontends.numpy import einsum
from fusion_mlir.frontends.onnx import broadcasting, known, named_activations
from fusion_mlir.frontends.onnx.broadcasting import expanded
from fusion_mlir.frontends.onnx.reductions import norm, reduced
from fusion_mlir.frontends.onnx.table import one_of, operator
from fusion_mlir.frontends.onnx.tensors import dtype_of
from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import activations, checks, layers, random
from fusion_mlir.ops.common import along, pad_axis, repeat_each, widened
from fusion_mlir.ops.movement import swap_dims
from fusion_mlir.ops.reductions import mean

operator("MatMul")(broadcasting.matmul)
operator("Relu")(activations.relu)
operator("Sigmoid")(activations.sigmoid)
operator("HardSigmoid")(activations.hard_sigmoid)
operator("Softplus")(named_activations.softplus)


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: bool,
    transB: bool,
) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        if x.dtype not in dtypes.FLOATS and not factor.is_integer():
            x = x.astype(dtypes.FLOAT64)
        return x if factor == 1 else x * factor

    checks.rank(b, 2, "B")
    checks.same_dtype(a, b, c)
    a = swap_dims(a, -1, -2) if transA and a.ndim > 1 else a
    product = scaled(widened(layers.linear(a, b.permute((1, 0)) if transB else b)), alpha)
    if c is not None and beta != 0:
        addend = expanded(scaled(widened(c), beta), product.shape)
        wide = product.dtype if product.dtype == addend.dtype else dtypes.FLOAT64
        product = product.astype(wide) + addend.astype(wide)
    return product.astype(a.dtype)


@operator("Einsum")
def einstein_sum(*operands: Value, equation: str) -> Value:
    checks.same_dtype(*operands)
    equation = equation.replace(" ", "")
    terms = equation.partition("->")[0].split(",")
    result = einsum.einsum(equation, *broadcasting.by_labels(operands, terms))
    return result if isinstance(result, Value) else result.value


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float) -> Value:
    return activations.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return activations.prelu(x, expanded(slope, x.shape))


@operator("Gelu")
def gelu(x: Value, *, approximate: str) -> Value:
    if one_of("approximate", approximate, "none", "tanh") == "none":
        return activations.gelu(x)
    wide = widened(x)
    # `(1 + tanh(t)) / 2` is `sigmoid(2 * t)`, which does not cancel in the negative tail.
    inner = (wide + wide * wide * wide * 0.044715) * math.sqrt(8 / math.pi)
    return (wide * activations.sigmoid(inner)).astype(x.dtype)


def _log_softmax(x: Value, axis: int) -> Value:
    """Unlike Burn's, it keeps the digits of a result near 0: the maximum's 1 goes into log1p."""
    shifted = widened(x) - reduced("max", widened(x), [axis])
    is_maximum = shifted.equals(0)
    ties = reduced("sum", is_maximum.astype(shifted.dtype), [axis]) - 1
    rest = reduced("sum", build.select(is_maximum, 0, elementwise("exp", shifted)), [axis])
    return (shifted - elementwise("log1p", ties + rest)).astype(x.dtype)


def _hardmax(x: Value, axis: int) -> Value:
    positions = along(build.iota(x.shape[axis]), axis, x.ndim)
    return positions.equals(build.reduce(x, [axis], "argmax")).astype(x.dtype)


def _along_axis(function: Callable[[Value, int], Value], x: Value, *, axis: int) -> Value:
    return function(x, checks.axis(x, axis))


def on_flattened_rows(function: Callable[[Value, int], Value], x: Value, *, axis: int) -> Value:
    """Before opset 13, a row is all the axes from `axis` on."""
    axis = checks.axis(x, axis)
    rows = x.reshape((*x.shape[:axis], sizes.product(x.shape[axis:])))
    return function(rows, axis).reshape(x.shape)


_ROW_FUNCTIONS: dict[str, Callable[[Value, int], Value]] = {
    "Softmax": activations.softmax,
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}
for _name, _function in _ROW_FUNCTIONS.items():
    operator(_name)(functools.partial(on_flattened_rows, _function))
    operator(_name, since=13)(functools.partial(_along_axis, _function))


@operator("Dropout")
def dropout(
    x: Value, ratio: Value | float | None = None, training: Value | None = None, *, seed: int = 0
) -> tuple[Value, Value]:
    """`seed` is ignored: ONNX prescribes no generator, so no seed gives another runtime's mask."""
    if training is None or not known.number(training, "training_mode"):
        return x, build.full(x.shape, True, dtypes.BOOL)
    keep_probability = 1 - checks.number_as(0.5 if ratio is None else ratio, widened(x).dtype)
    kept = random.bernoulli(build.random_key(), x.shape, dtypes.BOOL, keep_probability)
    return build.select(kept, widened(x) / keep_probability, 0).astype(x.dtype), kept


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, `x` minus it, and the variance. The standard's one-pass formula cancels."""
    centre = mean(x, axes)
    centred = x - centre
    return centre, centred, mean(centred * centred, axes)


def to_stash_type(x: Value, stash_type: int) -> Value:
    """`x` in the dtype for its statistics, which is never narrower than its own."""
    one_of("stash_type", dtype_of(stash_type), *dtypes.FLOATS)
    return x.astype(dtypes.FLOAT64) if dtype_of(stash_type) == dtypes.FLOAT64 else widened(x)


@operator("LayerNormalization")
def layer_normalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Value, Value, Value]:
    checks.same_dtype(x, scale, bias)
    axes = range(checks.axis(x, axis), x.ndim)
    centre, centred, variance = _moments(to_stash_type(x, stash_type), axes)
    inverse = 1 / elementwise("sqrt", variance + epsilon)
    y = centred * inverse * expanded(scale.astype(centred.dtype), x.shape)
    if bias is not None:
        y = y + expanded(bias.astype(y.dtype), x.shape)
    stash = dtype_of(stash_type)
    return y.astype(x.dtype), centre.astype(stash), inverse.astype(stash)


@operator("GroupNormalization", since=21)
def group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float, stash_type: int = 1
) -> Value:
    channels, groups = x.shape[checks.axis(x, 1)], checks.whole(num_groups, "num_groups", 1)
    grouped = to_stash_type(x, stash_type).reshape(
        (x.shape[0], groups, channels // groups, *x.shape[2:])
    )
    _, centred, variance = _moments(grouped, range(2, grouped.ndim))
    normal = (centred * (1 / elementwise("sqrt", variance + epsilon))).reshape(x.shape)
    scale, bias = (
        along(checks.shaped(y, (channels,), "scale and bias").astype(normal.dtype), 1, x.ndim)
        for y in (scale, bias)
    )
    return (normal * scale + bias).astype(x.dtype)


@operator("GroupNormalization")
def per_group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float
) -> Value:
    """Before opset 21, the scale and the bias have one element for each group."""
    scale, bias = (repeat_each(y, 0, x.shape[1] // num_groups) for y in (scale, bias))
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@operator("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    channels = known.static_size(x.shape[checks.axis(x, 1)], "the number of channels")
    return group_normalization(x, scale, bias, num_groups=channels, epsilon=epsilon)


@operator("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    centre: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    training_mode: bool = False,
) -> tuple[Value, ...]:
    wide = widened(x.reshape((x.size, 1)) if x.ndim == 1 else x)  # A vector is one channel.
    running = [centre, variance]
    statistics, updated = [y.astype(wide.dtype) for y in running], []
    if training_mode:
        statistics = [y.reshape((y.size,)) for y in _moments(wide, [0, *range(2, x.ndim)])[::2]]
        for old, new in zip(running, statistics, strict=True):
            blend = old.astype(new.dtype) * momentum + new * (1 - momentum)
            updated.append(blend.astype(old.dtype))
    scale, bias = scale.astype(wide.dtype), bias.astype(wide.dtype)
    y = layers.batch_norm(wide, scale, bias, statistics[0], statistics[1], epsilon)
    return y.reshape(x.shape).astype(x.dtype), *updated


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int, p: int) -> Value:
    total = functools.partial(build.reduce, axes=[checks.axis(x, axis)], kind="sum")
    length = norm(x, one_of("p", p, 1, 2), total)
    return build.select(length.equals(0), 0, widened(x) / length).astype(x.dtype)


@operator("LRN")
def local_response(x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    wide = widened(x)
    squares = pad_axis(wide * wide, 1, (checks.whole(size, "size", 1) - 1) // 2, size // 2)
    sums = build.reduce(build.window(squares, 1, size), [x.ndim], "sum", keepdims=False)
    return (wide / elementwise("pow", sums * (alpha / size) + bias, beta)).astype(x.dtype)
