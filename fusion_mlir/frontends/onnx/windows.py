"""Convolutions and pools. Unlike Burn's, their padding may differ at the two ends of an axis."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from fusion_mlir.errors import ArgumentError, ShapeError
from fusion_mlir.frontends.numpy.shapes import need_rank
from fusion_mlir.frontends.onnx import symbolic
from fusion_mlir.frontends.onnx.reductions import norm, reduced
from fusion_mlir.frontends.onnx.shapes import cropped
from fusion_mlir.frontends.onnx.table import one_of, operator
from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operand, Value, constant, elementwise
from fusion_mlir.ops import checks, convolutions
from fusion_mlir.ops.common import along, clip, pad_axis, widened
from fusion_mlir.ops.reductions import mean

Ints = Sequence[int] | None


@attrs.frozen
class _Axis:
    """How windows slide along one spatial axis."""

    number: int
    size: Size
    kernel: Size
    stride: int
    dilation: int
    low: Size = 0
    high: Size = 0

    @property
    def span(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    def padded_by(self, total: Size, auto_pad: str) -> _Axis:
        low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return attrs.evolve(self, low=low, high=total - low)

    def count(self, ceil_mode: bool) -> Size:
        room = self.size + self.low + self.high - self.span + (self.stride - 1) * ceil_mode
        guards.require(0, "<=", room, f"the kernel spans {self.span}, more than the padded input")
        if not ceil_mode:
            return room // self.stride + 1
        # No window starts in the padding at the end.
        return symbolic.smaller(room, self.size + self.low - 1) // self.stride + 1


def _axes(
    x: Value, kernel: Sequence[Size], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> list[_Axis]:
    rank = need_rank(x, 3).ndim - 2
    one_of("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if pads and (len(pads) != 2 * rank or min(pads) < 0 or (auto_pad != "NOTSET" and any(pads))):
        raise ArgumentError(f"pads={pads} do not fit {rank} spatial axes and auto_pad={auto_pad}")
    margins = pads or [0] * (2 * rank)
    columns = zip(
        x.shape[2:],
        [
            checks.size(each, "kernel_shape", 1)
            for each in checks.each_axis(kernel, x, "the kernel")
        ],
        checks.per_axis(strides or 1, x, "strides", 1),
        checks.per_axis(dilations or 1, x, "dilations", 1),
        margins[:rank],
        margins[rank:],
        strict=True,
    )
    axes = [_Axis(number, *column) for number, column in enumerate(columns, 2)]
    if not auto_pad.startswith("SAME"):
        return axes
    reaches = [(sizes.ceildiv(a.size, a.stride) - 1) * a.stride + a.span for a in axes]
    return [
        axis.padded_by(symbolic.larger(reach - axis.size, 0), auto_pad)
        for axis, reach in zip(axes, reaches, strict=True)
    ]


def _kernel(weight: Value, kernel_shape: Ints) -> Sequence[Size]:
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise ShapeError(f"kernel_shape={kernel_shape} is not that of the weight {weight.shape}")
    return weight.shape[2:]


def _biased(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + along(checks.shaped(bias, x.shape[1:2], "B"), 1, x.ndim)


@operator("Conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Value:
    axes = _axes(x, _kernel(weight, kernel_shape), auto_pad, pads, strides, dilations)
    y = build.conv(
        build.conform(x, (x.shape[0], weight.shape[1] * group, *x.shape[2:])),
        weight,
        strides=[axis.stride for axis in axes],
        low=[axis.low for axis in axes],
        high=[axis.high for axis in axes],
        dilations=[axis.dilation for axis in axes],
        groups=group,
    )
    return _biased(y, bias)


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Value:
    axes = _axes(x, _kernel(weight, kernel_shape), auto_pad, pads, strides, dilations)
    extras = checks.per_axis(output_padding or 0, x, "output_padding", 0)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(axes) :] if output_shape else [a.size * a.stride for a in axes]
        for n, (axis, extra, size) in enumerate(zip(axes, extras, wanted, strict=True)):
            total = (axis.size - 1) * axis.stride + axis.span + extra - size
            # What the windows do not reach is added at the end.
            short = guards.decide(total, "<=", 0)
            axes[n] = (
                attrs.evolve(axis, low=0, high=total) if short else axis.padded_by(total, auto_pad)
            )
    shared = [
        axis.low if isinstance(axis.low, int) and axis.low == axis.high else 0 for axis in axes
    ]
    y = convolutions.conv_transpose(
        x,
        weight,
        stride=[axis.stride for axis in axes],
        padding=shared,
        padding_out=extras,
        dilation=[axis.dilation for axis in axes],
        groups=group,
    )
    for axis, done in zip(axes, shared, strict=True):
        low, high = done - axis.low, done - axis.high
        y = cropped(pad_axis(y, axis.number, 0, symbolic.larger(high, 0)), axis.number, low, high)
    return _biased(y, bias)


def _windows(x: Value, axes: Sequence[_Axis], ceil_mode: bool, fill: Operand) -> Value:
    """`[batch, channels, windows..., kernel...]`."""
    high = [axis.high + (axis.stride - 1) * ceil_mode for axis in axes]
    x = build.pad(x, [0, 0, *(axis.low for axis in axes)], [0, 0, *high], fill)
    for axis in axes:
        x = build.window(x, axis.number, axis.kernel, axis.stride, axis.dilation)
        x = build.narrow(x, axis.number, 0, axis.count(ceil_mode))
    return x


def _pooled(kind: str, axes: Sequence[_Axis], windows: Value) -> Value:
    return build.reduce(windows, range(len(axes) + 2, windows.ndim), kind, keepdims=False)


@operator("MaxPool")
def max_pool(
    x: Value,
    *,
    outputs: int,
    auto_pad: str,
    ceil_mode: bool,
    storage_order: bool,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> tuple[Value, ...]:
    axes = _axes(x, kernel_shape, auto_pad, pads, strides, dilations)
    windows = _windows(x, axes, ceil_mode, dtypes.lowest(x.dtype))
    peaks = _pooled("max", axes, windows)
    if outputs == 1:
        return (peaks,)
    # An argmax could choose padding that ties with the data.
    places = _windows(build.iota(x.size).reshape(x.shape), axes, ceil_mode, x.size)
    winning = windows.equals(peaks.reshape(peaks.shape + (1,) * len(axes))) | windows.differs(
        windows
    )
    first = _pooled("min", axes, build.select(winning, places, x.size))
    if storage_order:  # The same place, with the spatial axes numbered in reverse.
        within = constant(0, dtypes.INT64)
        for axis in reversed(axes):
            first, within = (
                first / axis.size,
                within * axis.size + elementwise("rem", first, axis.size),
            )
        first = first * sizes.product(x.shape[2:]) + within
    return peaks, first


def _cells(axis: _Axis, ceil_mode: bool, count_include_pad: bool, rank: int) -> Value:
    """How many cells of each window count. What overhangs the padding never does."""
    low, high = (-axis.low, axis.size + axis.high) if count_include_pad else (0, axis.size)
    count = axis.count(ceil_mode)
    if low == -axis.low and sizes.is_nonnegative(
        high - low - (count - 1) * axis.stride - axis.span
    ):
        return constant(axis.kernel, dtypes.INT64)
    starts = along(build.iota(count) * axis.stride - axis.low, axis.number, rank)

    def before(edge: Size) -> Value:
        return clip((edge + axis.dilation - 1 - starts) / axis.dilation, 0, axis.kernel)

    return before(high) - before(low)


@operator("AveragePool")
def average_pool(
    x: Value,
    *,
    auto_pad: str,
    ceil_mode: bool,
    count_include_pad: bool,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Value:
    axes = _axes(x, kernel_shape, auto_pad, pads, strides, dilations)
    sums = _pooled("sum", axes, _windows(widened(x), axes, ceil_mode, 0))
    cells = [_cells(axis, ceil_mode, count_include_pad, x.ndim) for axis in axes]
    divisor = elementwise("max", functools.reduce(Value.__mul__, cells), 1)
    return (sums / divisor.astype(sums.dtype)).astype(x.dtype)


@operator("LpPool")
def lp_pool(
    x: Value,
    *,
    p: int,
    auto_pad: str,
    kernel_shape: Sequence[int],
    ceil_mode: bool = False,
    pads: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
) -> Value:
    axes = _axes(x, kernel_shape, auto_pad, pads, strides, dilations)
    windows = _windows(x, axes, ceil_mode, 0)
    return norm(windows, p, functools.partial(_pooled, "sum", axes)).astype(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return mean(x, range(2, need_rank(x, 3).ndim))


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return reduced("max", x, range(2, need_rank(x, 3).ndim))


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int) -> Value:
    axes = range(2, need_rank(x, 3).ndim)
    return norm(x, p, lambda terms: reduced("sum", terms, axes)).astype(x.dtype)
