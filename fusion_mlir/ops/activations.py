"""Activation functions and their gradients. In a backward operation `rhs` is the gradient."""

from __future__ import annotations

import math

from fusion_mlir.autodiff.composites import partials_of
from fusion_mlir.ir import build
from fusion_mlir.ir.dtypes import FLOATS, NUMBERS
from fusion_mlir.ir.values import Operand, Value, elementwise
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import clip, widened
from fusion_mlir.ops.registry import operation


@operation(NUMBERS)
def relu(input: Value) -> Value:
    """`max(input, 0)`; NaN passes."""
    # Unlike a maximum, which shares a tie, this has the derivative 0 at 0.
    zero = build.full(input.shape, 0, input.dtype)
    return build.select(input <= zero, zero, input)


@operation(NUMBERS)
def relu_backward(lhs: Value, rhs: Value) -> Value:
    """The gradient of `relu`, given its output `lhs`."""
    return build.select(lhs <= 0, 0, checks.operand(lhs, rhs))


@operation(FLOATS)
def leaky_relu(lhs: Value, rhs: Operand) -> Value:
    """`lhs`, times the slope `rhs` where it is negative."""
    return build.select(lhs < 0, lhs * checks.operand(lhs, rhs), lhs)


@operation(FLOATS, "prelu", "p_relu")
def prelu(lhs: Value, rhs: Value) -> Value:
    """`leaky_relu` with a tensor of slopes, which broadcasts."""
    return leaky_relu(lhs, rhs)


def _normal_cdf(x: Value) -> Value:
    return elementwise("erf", x * math.sqrt(0.5)) * 0.5 + 0.5


@operation(FLOATS)
def gelu(input: Value) -> Value:
    """`input` times the normal distribution function of it: the exact form, with `erf`."""
    x = widened(input)
    return (x * _normal_cdf(x)).astype(input.dtype)


@operation(FLOATS)
def gelu_backward(lhs: Value, rhs: Value) -> Value:
    """The gradient of `gelu`, given its input `lhs`."""
    x = widened(lhs)
    density = elementwise("exp", x * x * -0.5) * (1 / math.sqrt(math.tau))
    return _times_gradient(_normal_cdf(x) + x * density, lhs, rhs)


def _times_gradient(slope: Value, lhs: Value, rhs: Value) -> Value:
    return (slope * widened(checks.operand(lhs, rhs))).astype(lhs.dtype)


def logistic(x: Value) -> Value:
    # This exponential cannot overflow, so the far negative tail keeps its digits.
    small = elementwise("exp", -abs(x))
    return build.select(x < 0, small, 1) / (1 + small)


@partials_of(logistic)
def logistic_partials(result: Value, x: Value) -> list[Value]:
    return [result * logistic(-x)]


def log_logistic(x: Value) -> Value:
    excess = elementwise("log1p", elementwise("exp", -abs(x)))
    return elementwise("min", x, 0) - excess


@partials_of(log_logistic)
def _log_logistic_partials(result: Value, x: Value) -> list[Value]:
    return [logistic(-x)]


@operation(FLOATS)
def sigmoid(input: Value) -> Value:
    """`1 / (1 + exp(-input))`."""
    return logistic(widened(input)).astype(input.dtype)


@operation(FLOATS)
def sigmoid_backward(lhs: Value, rhs: Value) -> Value:
    """The gradient of `sigmoid`, given its output `lhs`."""
    y = widened(lhs)
    return _times_gradient(y * (1 - y), lhs, rhs)


@operation(FLOATS)
def hard_sigmoid(tensor: Value, alpha: Operand = 0.2, beta: Operand = 0.5) -> Value:
    """`alpha * tensor + beta`, limited to `[0, 1]`."""
    x = widened(tensor)
    line = x * checks.number_as(alpha, x.dtype) + checks.number_as(beta, x.dtype)
    return clip(line, 0, 1).astype(tensor.dtype)


@operation(FLOATS)
def log_sigmoid(input: Value) -> Value:
    """`log(sigmoid(input))`, without overflow."""
    return log_logistic(widened(input)).astype(input.dtype)


@operation(FLOATS)
def log_sigmoid_backward(lhs: Value, rhs: Value) -> Value:
    """The gradient of `log_sigmoid`, given its input `lhs`."""
    return _times_gradient(sigmoid(-widened(lhs)), lhs, rhs)


def _subtract_max(input: Value, axis: int) -> Value:
    x = widened(input)
    return x if x.shape[axis] == 0 else x - build.reduce(x, [axis], "max")


@operation(FLOATS)
def softmax(input: Value, axis: int) -> Value:
    """Exponentials, scaled to sum to 1 along `axis`."""
    axis = checks.axis(input, axis)
    weights = elementwise("exp", _subtract_max(input, axis))
    return (weights / build.reduce(weights, [axis], "sum")).astype(input.dtype)


@operation(FLOATS)
def log_softmax(input: Value, axis: int) -> Value:
    """`log(softmax(input, axis))`, without underflow."""
    axis = checks.axis(input, axis)
    shifted = _subtract_max(input, axis)
    total = build.reduce(elementwise("exp", shifted), [axis], "sum")
    return (shifted - elementwise("log", total)).astype(input.dtype)


@operation(FLOATS)
def softmin(input: Value, axis: int) -> Value:
    """`softmax(-input, axis)`."""
    return softmax(-input, axis)
