"""A transposed convolution without the zeros that its stride puts between the inputs.

With a stride of `s`, each output meets only every `s`-th tap of the kernel. So the `s` phases of
the output are ordinary convolutions of the input: one with `s` times the channels, interleaved.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.passes.rules.rewriter import Rewriter


class _PhasedAxis(NamedTuple):
    phases: int
    taps: int
    low: int
    high: int
    start: int  # Of the wanted outputs, among those of all phases.


class Phased(NamedTuple):
    conv: Operation  # It has no input dilation. Its channels are groups, phases and outputs.
    axes: list[_PhasedAxis]


def _axis(size: Size, kernel: int, low: int, high: int, stride: int) -> _PhasedAxis:
    taps, start = kernel // stride, stride - 1 - low % stride
    extra = sizes.ceildiv(start + low + high - kernel + 2 - stride, stride)
    assert isinstance(extra, int)
    if not sizes.is_less(0, size):  # An empty input spans 0, which is more than `1 - stride`.
        extra = max(extra + 1, 1)
    return _PhasedAxis(stride, taps, low // stride, extra + taps - 1 - low // stride, start)


def phased(rewriter: Rewriter, op: Operation, x: Value, weight: Value) -> Phased | None:
    """`x` has its channels first. None unless every phase has as many taps.

    Zeros in place of the missing ones would spread an infinite input to outputs that never meet it.
    """
    given, spatial = op.attributes, x.ndim - 2
    strides, kernel, groups = given["input_dilations"], weight.shape[2:], given["groups"]
    numbers: list[tuple[Any, ...]] = list(
        zip(kernel, given["low"], given["high"], strides, strict=True)
    )
    if (
        math.prod(strides) == 1
        or {*given["strides"], *given["dilations"]} != {1}
        or not all(isinstance(n, int) for each in numbers for n in each)
        or any(length % stride != 0 for length, *_, stride in numbers)
    ):
        return None
    axes = [_axis(size, *each) for size, each in zip(x.shape[2:], numbers, strict=True)]
    outputs, channels = weight.shape[:2]
    pairs = [n for axis in axes for n in (axis.taps, axis.phases)]
    split = rewriter.reshape(weight, (groups, outputs // groups, channels, *pairs))
    starts = (0, 0, 0, *(n for axis in axes for n in (0, axis.phases - 1)))
    steps = (1, 1, 1, *[1, -1] * spatial)
    split = rewriter.make("slice", split, starts=starts, shape=split.shape, steps=steps)
    split = rewriter.permute(split, (0, *range(4, split.ndim, 2), 1, 2, *range(3, split.ndim, 2)))
    shape = (outputs * math.prod(strides), channels, *(axis.taps for axis in axes))
    changed = {
        "low": tuple(axis.low for axis in axes),
        "high": tuple(axis.high for axis in axes),
        "input_dilations": (1,) * spatial,
        "channels_last": False,
    }
    result = rewriter.plain("conv", x, rewriter.reshape(split, shape), **{**given, **changed})
    assert result.defining_op is not None
    return Phased(result.defining_op, axes)


def interleaved(rewriter: Rewriter, y: Value, split: Phased, op: Operation) -> Value:
    """The result of `op`, from that of `split.conv`. Both have their channels last."""
    (batch, *counts, _), spatial, groups = y.shape, len(split.axes), op.attributes["groups"]
    phases, outputs = [axis.phases for axis in split.axes], op.inputs[1].shape[0]
    y = rewriter.reshape(y, (batch, *counts, groups, *phases, outputs // groups))
    paired = (axis for n in range(spatial) for axis in (1 + n, spatial + 2 + n))
    y = rewriter.permute(y, (0, *paired, spatial + 1, y.ndim - 1))
    lengths = (count * each for count, each in zip(counts, phases, strict=True))
    y = rewriter.reshape(y, (batch, *lengths, outputs))
    wanted = op.result_types[0].shape
    shape = wanted if op.attributes["channels_last"] else (batch, *wanted[2:], outputs)
    starts = (0, *(axis.start for axis in split.axes), 0)
    return rewriter.make("slice", y, starts=starts, shape=shape, steps=(1,) * y.ndim)
