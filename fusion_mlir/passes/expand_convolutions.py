"""A convolution is a contraction whose operand is read through windows."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import Literal
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.module import Module, rewrite_graphs
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.passes.rules.permutes import Layouts, permuted
from fusion_mlir.passes.rules.rewriter import Rewriter, apply_rules, defined_by
from fusion_mlir.targets import Options

_SHORT_ROW = 32


def expand_convolutions(module: Module, options: Options) -> None:
    """Rewrites each convolution as views of its input and a matmul, or if depthwise a sum.

    The views fold into the kernel's addresses, so no matrix of patches is stored. The matmul makes
    its result with the channels last, and the permute back sinks through the operations that
    follow, until it cancels against the next convolution's.
    """

    def expanded(graph: Graph) -> Graph:
        if all(op.name != "conv" for op in graph.operations):
            return graph
        layouts = Layouts()
        expand = functools.partial(_expand, layouts)
        return apply_rules(graph, lambda s: [expand] if s.name == "conv" else layouts.rules_for(s))

    rewrite_graphs(module, expanded)


def _expand(layouts: Layouts, rewriter: Rewriter, op: Operation) -> Value:
    x, weight = op.inputs
    given, spatial = op.attributes, x.ndim - 2
    to_first, to_last = (0, x.ndim - 1, *range(1, x.ndim - 1)), (0, *range(2, x.ndim), 1)
    first = permuted(rewriter, x, to_first) if given["channels_last"] else x
    is_depthwise = weight.shape[1] == 1 and given["groups"] > 1
    if is_depthwise and not _suits_channels_last(first):
        result = _depthwise(rewriter, _windows(rewriter, first, op, 2), weight, 1)
    elif _is_pointwise(op) and not defined_by(first, "permute"):
        result = _pointwise(rewriter, first, weight)
    else:
        windows = _windows(rewriter, permuted(rewriter, first, to_last), op, 1)
        if is_depthwise:
            taps = range(x.ndim, x.ndim + spatial)
            windows = permuted(rewriter, windows, (*range(spatial + 1), *taps, spatial + 1))
            result = _depthwise(rewriter, windows, weight, windows.ndim - 1)
        else:
            result = _dense(rewriter, windows, weight, given["groups"], spatial)
        result = layouts.carried(rewriter, result, to_first)
    return permuted(rewriter, result, to_last) if given["channels_last"] else result


def _suits_channels_last(x: Value) -> bool:
    """Whether they are stored last already, or would fill vectors that the rows would not."""
    if (permute := defined_by(x, "permute")) and permute.attributes["axes"][1] == x.ndim - 1:
        return True
    return sizes.is_less(x.shape[-1], _SHORT_ROW) and sizes.is_less(_SHORT_ROW, x.shape[1] + 1)


def _is_pointwise(op: Operation) -> bool:
    given = op.attributes
    ones = (
        *op.inputs[1].shape[2:],
        *given["strides"],
        *given["input_dilations"],
        given["groups"],
    )
    return set(ones) == {1} and {*given["low"], *given["high"]} == {0}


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
    given, kernel = op.attributes, op.inputs[1].shape[2:]

    def spread(amounts: Sequence[Size]) -> tuple[Size, ...]:
        return (*[0] * first, *amounts, *[0] * (x.ndim - first - len(amounts)))

    low, high = spread(given["low"]), spread(given["high"])
    added = [tuple(sizes.maximum(amount, 0) for amount in side) for side in (low, high)]
    gaps = spread([dilation - 1 for dilation in given["input_dilations"]])
    if any(amount != 0 for amount in (*added[0], *added[1], *gaps)):
        zero = rewriter.make("constant", value=Literal.of(0, x.dtype))
        x = rewriter.make("pad", x, zero, low=added[0], high=added[1], interior=gaps)
    starts, ends = (
        tuple(plus - amount for plus, amount in zip(*pair, strict=True))
        for pair in ((added[0], low), (added[1], high))
    )
    if any(amount != 0 for amount in (*starts, *ends)):
        shape = tuple(n - a - b for n, a, b in zip(x.shape, starts, ends, strict=True))
        x = rewriter.make("slice", x, starts=starts, shape=shape, steps=(1,) * x.ndim)
    for axis, size in enumerate(kernel):
        stride, dilation = given["strides"][axis], given["dilations"][axis]
        x = rewriter.make("window", x, axis=first + axis, size=size, step=stride, dilation=dilation)
    # The convolution requires that a window fits, so the counts need no lower bound.
    last = given["channels_last"]
    counts = op.result_types[0].shape[1:-1] if last else op.result_types[0].shape[2:]
    return rewriter.broadcast(x, (*x.shape[:first], *counts, *x.shape[first + len(kernel) :]))


def _dense(rewriter: Rewriter, windows: Value, weight: Value, groups: int, spatial: int) -> Value:
    """From `[batch, space..., channels, kernel...]` to `[batch, space..., out]`."""
    pixels, kernel = windows.shape[: spatial + 1], weight.shape[2:]
    outputs, channels = weight.shape[0] // groups, weight.shape[1]
    depth, taps = sizes.product(weight.shape[1:]), range(spatial + 3, 2 * spatial + 3)
    patches = rewriter.reshape(windows, (*pixels, groups, channels, *kernel))
    patches = permuted(rewriter, patches, (spatial + 1, *range(spatial + 1), *taps, spatial + 2))
    patches = rewriter.reshape(patches, (groups, sizes.product(pixels), depth))
    filters = rewriter.reshape(weight, (groups, outputs, channels, *kernel))
    filters = permuted(rewriter, filters, (0, *range(3, 3 + spatial), 2, 1))
    product = rewriter.make("matmul", patches, rewriter.reshape(filters, (groups, depth, outputs)))
    if groups > 1:
        product = permuted(rewriter, product, (1, 0, 2))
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
        filters = permuted(rewriter, weight, (*range(1, weight.ndim), 0))
        filters = rewriter.reshape(filters, (1, *ones, *kernel, outputs))
    else:
        filters = rewriter.reshape(weight, (1, outputs, *ones, *kernel))
    factors = [rewriter.reshape(windows, shape), rewriter.broadcast(filters, shape)]
    if (wide := dtypes.accumulator(dtype)) != dtype:
        factors = [rewriter.make("cast", factor, dtype=wide) for factor in factors]
    end = len(shape) - is_last
    taps = tuple(range(end - len(kernel), end))
    total = rewriter.make("reduce", rewriter.make("mul", *factors), axes=taps, kind="sum")
    total = rewriter.reshape(total, (*shape[: taps[0]], *shape[end:]))
    return total if wide == dtype else rewriter.make("cast", total, dtype=dtype)
