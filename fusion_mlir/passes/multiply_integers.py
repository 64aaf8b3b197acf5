"""Rewrites products of quantised tensors as products of the 8-bit integers themselves."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import BYTES, INT32
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.module import Module, rewrite_graphs
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size, is_less, is_nonnegative, product
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.kernels.dot_products import MAX_GROUP, Form, form_for
from fusion_mlir.passes.rules.quantised import (
    Quantised,
    as_quantised,
    broadcasting,
    unbroadcast,
    with_signedness,
)
from fusion_mlir.passes.rules.rewriter import Rewriter, apply_rules
from fusion_mlir.targets import Options

# A deeper sum of such products might not fit in int32.
_MAX_DEPTH = (1 << 31) // 255**2
# Up to this depth, float32 holds it exactly.
_MAX_FLOAT_DEPTH = (1 << 24) // 255**2


def multiply_integers(module: Module, options: Options) -> None:
    """Takes the zero points and scales out of each matmul or convolution of quantised bytes.

    `(a - y) * s @ (b - z) * t` becomes `(a @ b - z * sum(a) - y * sum(b - z)) * s * t`, whose
    product the processor's dot-product instructions compute exactly. The rest is its epilogue.
    Neither a zero point nor a scale may vary along the sum.
    """
    form = form_for(options.target)
    rules = {"matmul": [functools.partial(_matmul, form)], "conv": [functools.partial(_conv, form)]}

    def rewritten(graph: Graph) -> Graph:
        if not any(op.name == "cast" and op.inputs[0].dtype in BYTES for op in graph.operations):
            return graph
        return apply_rules(graph, lambda op: rules.get(op.name, ()))

    if not options.portable:
        rewrite_graphs(module, rewritten)


def _operands(
    form: Form | None, rewriter: Rewriter, op: Operation, depth: Size
) -> tuple[Quantised, Quantised] | None:
    """The operands, in the dtypes that the target multiplies. None unless both are quantised."""
    left, right = (as_quantised(rewriter, x) for x in op.inputs)
    if left is None or right is None:
        return None
    is_wrapping = op.result_types[0].dtype == INT32
    if not is_wrapping and not is_less(depth, _MAX_DEPTH):
        return None
    if form is not None:
        left, right = (
            with_signedness(rewriter, left, form.left),
            with_signedness(rewriter, right, form.right),
        )
    return left, right


def _factor(rewriter: Rewriter, x: Value, form: Form | None = None) -> Value:
    """`x` as int32. A left factor has its `form`'s dtype just before that, which fusion stores."""
    small = unbroadcast(rewriter, x)
    if form is not None and form.left != small.dtype:
        # The bitcast fixes that dtype. Two plain casts would be simplified into one.
        bits = rewriter.cast(small, dtypes.unsigned_like(form.left))
        small = rewriter.make("bitcast", bits, dtype=form.left)
    return rewriter.broadcast(rewriter.cast(small, INT32), x.shape)


def _finished(rewriter: Rewriter, total: Value, scales: list[Value | None], op: Operation) -> Value:
    total = rewriter.cast(total, op.result_types[0].dtype)
    factors = [rewriter.cast(scale, total.dtype) for scale in scales if scale is not None]
    multiply = functools.partial(broadcasting, rewriter, "mul")
    return multiply(total, functools.reduce(multiply, factors)) if factors else total


def _matmul(form: Form | None, rewriter: Rewriter, op: Operation) -> Value | None:
    last = op.inputs[0].ndim - 1
    depth = op.inputs[0].shape[last]
    if (operands := _operands(form, rewriter, op, depth)) is None:
        return None
    left, right = operands
    if left.varies_along(last) or right.varies_along(last - 1):
        return None

    def summed(x: Value, axis: int) -> Value:
        small = unbroadcast(rewriter, x)
        whole = rewriter.broadcast(small, replace(small.shape, axis, depth))
        return rewriter.make("reduce", rewriter.cast(whole, INT32), axes=(axis,), kind="sum")

    a, b = left.integers, right.integers
    total = rewriter.plain("matmul", _factor(rewriter, a, form), _factor(rewriter, b))
    if right.zero is not None:
        total = _minus(rewriter, total, right.zero, summed(a, last))
    if left.zero is not None:
        columns = summed(b, last - 1)
        if right.zero is not None:
            count = rewriter.splat(
                rewriter.cast(rewriter.make("size", value=depth), INT32), (1,) * a.ndim
            )
            columns = _minus(rewriter, columns, right.zero, count)
        total = _minus(rewriter, total, left.zero, columns)
    return _finished(rewriter, total, [left.scale, right.scale], op)


def _conv(form: Form | None, rewriter: Rewriter, op: Operation) -> Value | None:
    given, (x, weight) = op.attributes, op.inputs
    rank, groups, depth = x.ndim, given["groups"], product(weight.shape[1:])
    is_depthwise = weight.shape[1] == 1 and groups > 1
    if is_depthwise and (x.dtype != dtypes.FLOAT32 or not is_less(depth, _MAX_FLOAT_DEPTH)):
        return None
    operands = _operands(None if is_depthwise else form, rewriter, op, depth)
    if operands is None or not all(map(is_nonnegative, given["low"] + given["high"])):
        return None
    left, right = operands
    if (
        left.varies_along(*range(rank))
        or right.varies_along(*range(1, rank))
        or not left.is_bounded
    ):
        return None
    channels = rank - 1 if given["channels_last"] else 1
    # More channels, with zero weights, make whole dot products.
    extra = -weight.shape[1] % MAX_GROUP if groups == 1 else 0
    a, b, none = _padded(rewriter, left, op, extra), right.integers, (0,) * (rank - 2)
    attributes = {**given, "low": none, "high": none, "input_dilations": (1,) * (rank - 2)}

    def convolved(filters: Value) -> Value:
        if extra:
            zero, zeros = rewriter.full((), 0, filters.dtype), (0,) * rank
            high = replace(zeros, 1, extra)
            filters = rewriter.make("pad", filters, zero, low=zeros, high=high, interior=zeros)
        factors = _factor(rewriter, a, form), _factor(rewriter, filters)
        return rewriter.plain("conv", *factors, **attributes)

    def per_channel(x: Value) -> Value:
        return rewriter.reshape(x, replace((1,) * rank, channels, x.shape[0]))

    filters = rewriter.cast(b, INT32)
    if right.zero is not None:
        filters = broadcasting(rewriter, "sub", filters, right.zero)
    if is_depthwise:  # No channels are summed, so it is a sum of floats, from bytes in memory.
        total = rewriter.plain(
            "conv", *(rewriter.cast(y, x.dtype) for y in (a, filters)), **attributes
        )
    else:
        total = convolved(b)
    if right.zero is not None and not is_depthwise:
        sums = convolved(rewriter.full((groups, *b.shape[1:]), 1, b.dtype))
        if groups > 1:
            sums = _repeated(rewriter, sums, channels, b.shape[0] // groups)
        total = _minus(rewriter, total, per_channel(right.zero), sums)
    if left.zero is not None:
        sums = rewriter.make("reduce", filters, axes=tuple(range(1, rank)), kind="sum")
        total = _minus(rewriter, total, left.zero, per_channel(sums))
    scale = None if right.scale is None else per_channel(right.scale)
    return _finished(rewriter, total, [left.scale, scale], op)


def _padded(rewriter: Rewriter, x: Quantised, conv: Operation, more_channels: Size) -> Value:
    """The integers, with the convolution's padding as their zero point."""
    given = conv.attributes

    def by_axis(amounts: Sequence[Size], channels: Size = 0) -> tuple[Size, ...]:
        return (0, *amounts, channels) if given["channels_last"] else (0, channels, *amounts)

    low, high = by_axis(given["low"]), by_axis(given["high"], more_channels)
    gaps = by_axis([dilation - 1 for dilation in given["input_dilations"]])
    if {*low, *high, *gaps} == {0}:
        return x.integers
    zero = rewriter.full((), 0, INT32) if x.zero is None else rewriter.reshape(x.zero, ())
    fill = rewriter.cast(zero, x.integers.dtype)
    return rewriter.make("pad", x.integers, fill, low=low, high=high, interior=gaps)


def _repeated(rewriter: Rewriter, x: Value, axis: int, times: Size) -> Value:
    single = rewriter.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
    repeated = rewriter.broadcast(single, replace(single.shape, axis + 1, times))
    return rewriter.reshape(repeated, replace(x.shape, axis, x.shape[axis] * times))


def _minus(rewriter: Rewriter, total: Value, zero: Value, sums: Value) -> Value:
    correction = rewriter.cast(broadcasting(rewriter, "mul", zero, sums), total.dtype)
    return broadcasting(rewriter, "sub", total, correction)
