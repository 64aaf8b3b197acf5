"""Lowers each convolution to an implicit GEMM: a matmul that reads its input through views."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.module import Module, rewrite_graphs
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.passes.rules import phases
from fusion_mlir.passes.rules.permutes import LayoutPropagation
from fusion_mlir.passes.rules.rewriter import Rewriter, apply_rules, defined_by
from fusion_mlir.targets import Options, Target

_SHORT_ROW = 32
_NARROW = (*dtypes.BYTES, dtypes.INT16)


def expand_convolutions(module: Module, options: Options) -> None:
    """Rewrites each convolution as views of its input and a matmul, or if depthwise a sum.

    The views fold into the kernel's addresses, so no im2col matrix is stored. The matmul computes
    its result with the channels last, and the permute back sinks through the operations that
    follow, until it cancels against the next convolution's.
    """

    def expanded(graph: Graph) -> Graph:
        if all(op.name != "conv" for op in graph.operations):
            return graph
        layouts = LayoutPropagation()
        expand = functools.partial(_expand, layouts, options.target)
        return apply_rules(
            graph, lambda op: [expand] if op.name == "conv" else layouts.rules_for(op)
        )

    rewrite_graphs(module, expanded)


def _expand(layouts: LayoutPropagation, target: Target, rewriter: Rewriter, op: Operation) -> Value:
    x, weight = op.inputs
    attributes, spatial = op.attributes, x.ndim - 2
    is_depthwise = weight.shape[1] == 1 and attributes["groups"] > 1
    is_narrow = not is_depthwise and all(map(_is_widened_integer, op.inputs))
    if is_narrow:  # They are widened after the views.
        x, weight = (_narrowed(rewriter, each) for each in op.inputs)
    to_first, to_last = (0, x.ndim - 1, *range(1, x.ndim - 1)), (0, *range(2, x.ndim), 1)
    first = rewriter.permute(x, to_first) if attributes["channels_last"] else x
    if is_depthwise and not _suits_channels_last(first, target):
        result = _depthwise(rewriter, _windows(rewriter, first, op, 2), weight, 1)
    elif _is_pointwise(op) and not defined_by(first, "permute") and not is_narrow:
        result = _pointwise(rewriter, first, weight)
    elif not (is_depthwise or is_narrow) and (split := phases.phased(rewriter, op, first, weight)):
        windows = _windows(rewriter, rewriter.permute(first, to_last), split.conv, 1)
        result = _dense(rewriter, windows, split.conv.inputs[1], split.conv)
        result = phases.interleaved(rewriter, result, split, op)
        result = layouts.sinking_permute(rewriter, result, to_first)
    else:
        windows = _windows(rewriter, rewriter.permute(first, to_last), op, 1)
        if is_depthwise:
            taps = range(x.ndim, x.ndim + spatial)
            windows = rewriter.permute(windows, (*range(spatial + 1), *taps, spatial + 1))
            result = _depthwise(rewriter, windows, weight, windows.ndim - 1)
        else:
            result = _dense(rewriter, windows, weight, op)
        result = layouts.sinking_permute(rewriter, result, to_first)
    return rewriter.permute(result, to_last) if attributes["channels_last"] else result


def _is_widened_integer(x: Value) -> bool:
    if permute := defined_by(x, "permute"):
        [x] = permute.inputs
    cast = defined_by(x, "cast")
    return cast is not None and x.dtype == dtypes.INT32 and cast.inputs[0].dtype in _NARROW


def _narrowed(rewriter: Rewriter, x: Value) -> Value:
    op = x.defining_op
    assert op is not None
    if op.name == "permute":
        return rewriter.permute(_narrowed(rewriter, op.inputs[0]), op.attributes["axes"])
    return op.inputs[0]


def _suits_channels_last(x: Value, target: Target) -> bool:
    """Whether the channels are last in memory, or would fill a CPU's vector and a row would not."""
    if (permute := defined_by(x, "permute")) and permute.attributes["axes"][1] == x.ndim - 1:
        return True
    is_short = target.kind == "cpu" and sizes.is_less(x.shape[-1], _SHORT_ROW)
    return is_short and sizes.is_less(_SHORT_ROW, x.shape[1] + 1)


def _is_pointwise(op: Operation) -> bool:
    attributes = op.attributes
    ones = (
        *op.inputs[1].shape[2:],
        *attributes["strides"],
        *attributes["input_dilations"],
        attributes["groups"],
    )
    return set(ones) == {1} and {*attributes["low"], *attributes["high"]} == {0}


def _pointwise(rewriter: Rewriter, x: Value, weight: Value) -> Value:
    """With a kernel of one element the channels can stay first."""
    batch, channels, *space = x.shape
    filters = rewriter.reshape(weight, (1, *weight.shape[:2]))
    filters = rewriter.broadcast(filters, (batch, *weight.shape[:2]))
    pixels = rewriter.reshape(x, (batch, channels, sizes.product(space)))
    product = rewriter.make("matmul", filters, pixels)
    return rewriter.reshape(product, (batch, weight.shape[0], *space))


def _windows(rewriter: Rewriter, x: Value, op: Operation, first: int) -> Value:
    """Pads the spatial axes, which start at `first`, and appends an axis for each kernel axis."""
    attributes, kernel = op.attributes, op.inputs[1].shape[2:]

    def per_axis(amounts: Sequence[Size]) -> tuple[Size, ...]:
        return (*[0] * first, *amounts, *[0] * (x.ndim - first - len(amounts)))

    low, high = per_axis(attributes["low"]), per_axis(attributes["high"])
    added = [tuple(sizes.maximum(amount, 0) for amount in side) for side in (low, high)]
    gaps = per_axis([dilation - 1 for dilation in attributes["input_dilations"]])
    if any(amount != 0 for amount in (*added[0], *added[1], *gaps)):
        zero = rewriter.full((), 0, x.dtype)
        x = rewriter.make("pad", x, zero, low=added[0], high=added[1], interior=gaps)
    starts, ends = (
        tuple(plus - amount for plus, amount in zip(*pair, strict=True))
        for pair in ((added[0], low), (added[1], high))
    )
    if any(amount != 0 for amount in (*starts, *ends)):
        shape = tuple(n - a - b for n, a, b in zip(x.shape, starts, ends, strict=True))
        x = rewriter.make("slice", x, starts=starts, shape=shape, steps=(1,) * x.ndim)
    for axis, size in enumerate(kernel):
        stride, dilation = attributes["strides"][axis], attributes["dilations"][axis]
        x = rewriter.make("window", x, axis=first + axis, size=size, step=stride, dilation=dilation)
    # The convolution requires that a window fits, so the counts need no lower bound.
    last = attributes["channels_last"]
    counts = op.result_types[0].shape[1:-1] if last else op.result_types[0].shape[2:]
    return rewriter.broadcast(x, (*x.shape[:first], *counts, *x.shape[first + len(kernel) :]))


def _dense(rewriter: Rewriter, windows: Value, weight: Value, op: Operation) -> Value:
    """From `[batch, space..., channels, kernel...]` to `[batch, space..., out]`."""
    groups, spatial, dtype = op.attributes["groups"], weight.ndim - 2, op.result_types[0].dtype
    pixels, kernel = windows.shape[: spatial + 1], weight.shape[2:]
    outputs, channels = weight.shape[0] // groups, weight.shape[1]
    depth, taps = sizes.product(weight.shape[1:]), range(spatial + 3, 2 * spatial + 3)
    im2col = rewriter.reshape(windows, (*pixels, groups, channels, *kernel))
    im2col = rewriter.permute(im2col, (spatial + 1, *range(spatial + 1), *taps, spatial + 2))
    im2col = rewriter.reshape(im2col, (groups, sizes.product(pixels), depth))
    filters = rewriter.reshape(weight, (groups, outputs, channels, *kernel))
    filters = rewriter.permute(filters, (0, *range(3, 3 + spatial), 2, 1))
    factors = im2col, rewriter.reshape(filters, (groups, depth, outputs))
    product = rewriter.make("matmul", *(rewriter.cast(x, dtype) for x in factors))
    if groups > 1:
        product = rewriter.permute(product, (1, 0, 2))
    return rewriter.reshape(product, (*pixels, weight.shape[0]))


def _depthwise(rewriter: Rewriter, windows: Value, weight: Value, axis: int) -> Value:
    """Sums `[batch, space..., kernel...]` over the kernel; the channels are second, or last."""
    outputs, _, *kernel = weight.shape
    dtype, is_last = weight.dtype, axis > 1
    before, channels, after = windows.shape[:axis], windows.shape[axis], windows.shape[axis + 1 :]
    if outputs != channels:
        windows = rewriter.reshape(windows, (*before, channels, 1, *after))
        windows = rewriter.broadcast(windows, (*before, channels, outputs // channels, *after))
    shape, ones = (*before, outputs, *after), [1] * len(kernel)
    if is_last:
        filters = rewriter.permute(weight, (*range(1, weight.ndim), 0))
        filters = rewriter.reshape(filters, (1, *ones, *kernel, outputs))
    else:
        filters = rewriter.reshape(weight, (1, outputs, *ones, *kernel))
    factors = [rewriter.reshape(windows, shape), rewriter.broadcast(filters, shape)]
    factors = [rewriter.cast(factor, dtypes.accumulator(dtype)) for factor in factors]
    end = len(shape) - is_last
    taps = tuple(range(end - len(kernel), end))
    total = rewriter.make("reduce", rewriter.make("mul", *factors), axes=taps, kind="sum")
    total = rewriter.reshape(total, (*shape[: taps[0]], *shape[end:]))
    return rewriter.cast(total, dtype)
