"""Convolutions and pools. Unlike Burn's, their padding may differ at the two ends of an axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypedDict, Unpack

import attrs

from fusion_mlir.errors import ArgumentError, ShapeError
from fusion_mlir.frontends.numpy.shapes import need_rank, transpose
from fusion_mlir.frontends.onnx import known, symbolic
from fusion_mlir.frontends.onnx.reductions import norm, reduced
from fusion_mlir.frontends.onnx.shapes import cropped
from fusion_mlir.frontends.onnx.table import one_of, operator
from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks, convolutions, deformable, windows
from fusion_mlir.ops.common import pad_axis, widened
from fusion_mlir.ops.reductions import mean
from fusion_mlir.ops.windows import WindowAxis


class WindowAttributes(TypedDict, total=False):
    auto_pad: str
    ceil_mode: bool
    kernel_shape: Sequence[int]
    pads: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]


def _axes(x: Value, window: WindowAttributes, weight: Value | None = None) -> list[WindowAxis]:
    rank, pads = need_rank(x, 3).ndim - 2, window.get("pads")
    auto_pad = window.get("auto_pad", "NOTSET")
    one_of("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if pads and (len(pads) != 2 * rank or min(pads) < 0 or (auto_pad != "NOTSET" and any(pads))):
        raise ArgumentError(f"pads={pads} do not fit {rank} spatial axes and auto_pad={auto_pad}")
    kernel, pads = window.get("kernel_shape", ()), pads or [0] * (2 * rank)
    if weight is not None and kernel and tuple(kernel) != weight.shape[2:]:
        raise ShapeError(f"kernel_shape={kernel} is not that of the weight {weight.shape}")
    kernel = checks.each_axis(kernel if weight is None else weight.shape[2:], x, "the kernel")
    strides = checks.per_axis(window.get("strides") or 1, x, "strides", 1)
    dilations = checks.per_axis(window.get("dilations") or 1, x, "dilations", 1)
    axes = []
    for n, size in enumerate(x.shape[2:]):
        length = checks.size(kernel[n], "kernel_shape", 1)
        axis = WindowAxis(n + 2, size, length, strides[n], dilations[n], pads[n], pads[n + rank])
        if auto_pad.startswith("SAME"):
            missing = axis.end(sizes.ceildiv(size, axis.stride)) - size
            axis = _padded(axis, symbolic.larger(missing, 0), auto_pad)
        if window.get("ceil_mode"):  # Unlike in Burn, no window starts after the data.
            overhang = sizes.minimum(axis.stride, axis.span - axis.high) - 1
            axis = attrs.evolve(axis, overhang=overhang)
        axes.append(axis)
    return axes


def _padded(axis: WindowAxis, total: Size, auto_pad: str) -> WindowAxis:
    low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return attrs.evolve(axis, low=low, high=total - low)


def _symmetric_padding(axes: Sequence[WindowAxis]) -> list[int]:
    """`ops` pads both ends alike. Where they differ, its caller pads or crops instead."""
    return [axis.low if isinstance(axis.low, int) and axis.low == axis.high else 0 for axis in axes]


@operator("Conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int,
    **window: Unpack[WindowAttributes],
) -> Value:
    axes = _axes(x, window, weight)
    y = build.conv(
        build.conform(x, (x.shape[0], weight.shape[1] * group, *x.shape[2:])),
        weight,
        strides=[axis.stride for axis in axes],
        low=[axis.low for axis in axes],
        high=[axis.high for axis in axes],
        dilations=[axis.dilation for axis in axes],
        groups=group,
    )
    return convolutions.biased(y, bias)


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **window: Unpack[WindowAttributes],
) -> Value:
    axes, auto_pad = _axes(x, window, weight), window["auto_pad"]
    output_pads = checks.per_axis(output_padding or 0, x, "output_padding", 0)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(axes) :] if output_shape else [a.size * a.stride for a in axes]
        for n, (axis, output_pad, size) in enumerate(zip(axes, output_pads, wanted, strict=True)):
            total = (axis.size - 1) * axis.stride + axis.span + output_pad - size
            # An output beyond the windows' reach is filled with zeros at its end.
            is_short = guards.decide(total, "<=", 0)
            axes[n] = (
                attrs.evolve(axis, low=0, high=total)
                if is_short
                else _padded(axis, total, auto_pad)
            )
    symmetric = _symmetric_padding(axes)
    y = convolutions.conv_transpose(
        x,
        weight,
        stride=[axis.stride for axis in axes],
        padding=symmetric,
        padding_out=output_pads,
        dilation=[axis.dilation for axis in axes],
        groups=group,
    )
    for axis, applied in zip(axes, symmetric, strict=True):
        low, high = applied - axis.low, applied - axis.high
        y = cropped(pad_axis(y, axis.axis, 0, symbolic.larger(high, 0)), axis.axis, low, high)
    return convolutions.biased(y, bias)


@operator("DeformConv")
def deform_conv(
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    **window: Unpack[WindowAttributes],
) -> Value:
    axes = _axes(x, window, weight)
    one_of("the number of spatial axes", len(axes), 2)
    symmetric = _symmetric_padding(axes)
    for axis, applied in zip(axes, symmetric, strict=True):
        x = pad_axis(x, axis.axis, axis.low - applied, axis.high - applied)
    return deformable.deform_conv2d(
        x,
        offset,
        weight,
        mask,
        bias,
        stride=[axis.stride for axis in axes],
        padding=symmetric,
        dilation=[axis.dilation for axis in axes],
        weight_groups=group,
        offset_groups=offset_group,
    )


@operator("MaxPool")
def max_pool(
    x: Value, *, outputs: int, storage_order: bool, **window: Unpack[WindowAttributes]
) -> Value | tuple[Value, Value]:
    if outputs == 1:
        return windows.maximum(x, _axes(x, window))
    maxima, indices = windows.maximum_with_indices(x, _axes(x, window))
    (batch, channels, *space), area = x.shape, sizes.product(x.shape[2:])
    if storage_order:
        column_major = transpose(build.iota(area).reshape(space[::-1])).reshape((area,))
        indices = build.take(column_major, indices, 0, checked=False)
    # ONNX's indices count through the batch and the channels too.
    planes = build.iota(batch * channels).reshape((batch, channels, *(1 for _ in space)))
    return maxima, planes * area + indices


@operator("AveragePool")
def average_pool(x: Value, *, count_include_pad: bool, **window: Unpack[WindowAttributes]) -> Value:
    return windows.average(x, _axes(x, window), count_include_pad)


@operator("LpPool")
def lp_pool(x: Value, *, p: int, **window: Unpack[WindowAttributes]) -> Value:
    elements = windows.extract(x, _axes(x, window), 0)
    return norm(elements, p, lambda terms: windows.reduce(terms, "sum")).astype(x.dtype)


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


@operator("Col2Im")
def col_to_image(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    """Adds each element to the pixel from which a window would have read it."""
    checks.rank(x, 3, "the input")
    image, block = (
        known.lengths(image_shape, "image_shape"),
        known.integers(block_shape, "block_shape"),
    )
    area, taps = sizes.product(image), math.prod(block)
    pixels = build.iota(area).reshape((1, 1, *image))
    window = WindowAttributes(kernel_shape=block, dilations=dilations, pads=pads, strides=strides)
    read = windows.extract(pixels, _axes(pixels, window), -1)
    count = sizes.product(read.shape[2 : 2 + len(image)])
    batch, channels = x.shape[0], x.shape[1] // taps
    columns = widened(checks.shaped(x, (batch, channels * taps, count), "the input"))
    sums = build.put(
        build.full((batch, channels, area), 0, columns.dtype),
        read.reshape((count, taps)).permute((1, 0)),
        columns.reshape((batch, channels, taps, count)),
        2,
        "max" if x.dtype == dtypes.BOOL else "sum",
        checked=False,
    )
    return sums.reshape((batch, channels, *image)).astype(x.dtype)
