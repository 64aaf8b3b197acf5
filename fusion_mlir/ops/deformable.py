"""Deformable convolution, in which each tap of the kernel reads at an offset of its own."""

from __future__ import annotations

import functools
import itertools

from fusion_mlir.autodiff import derivatives
from fusion_mlir.errors import ShapeError
from fusion_mlir.ir import build, guards, sizes
from fusion_mlir.ir.dtypes import FLOATS
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import checks, filters
from fusion_mlir.ops.checks import PerAxis
from fusion_mlir.ops.common import along, widened
from fusion_mlir.ops.convolutions import biased
from fusion_mlir.ops.registry import operation
from fusion_mlir.ops.windows import WindowAxis


@operation(FLOATS)
def deform_conv2d(
    x: Value,
    offset: Value,
    weight: Value,
    mask: Value | None = None,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    weight_groups: int = 1,
    offset_groups: int = 1,
) -> Value:
    """A convolution whose taps are moved by `offset`, sampled bilinearly and scaled by `mask`.

    The channels of `offset` are `[offset_groups, kernel..., (down, across)]`, and those of `mask`
    are `[offset_groups, kernel...]`.
    """
    checks.same_dtype(x, offset, weight, mask, bias)
    checks.rank(x, 4, "x")
    checks.rank(weight, 4, "weight")
    (batch, channels, *space), (features, depth, *kernel) = x.shape, weight.shape
    groups = checks.whole(weight_groups, "weight_groups", 1)
    shared = checks.whole(offset_groups, "offset_groups", 1)
    guards.require(channels, "==", depth * groups, f"{x.shape} does not fit {weight.shape}")
    if None in (sizes.exact_quotient(features, groups), sizes.exact_quotient(channels, shared)):
        raise ShapeError(f"the channels of {x.shape} and {weight.shape} do not fit the groups")
    strides = checks.per_axis(stride, x, "stride", 1)
    dilations = checks.per_axis(dilation, x, "dilation", 1)
    axes = [
        WindowAxis(n, space[n], kernel[n], strides[n], dilations[n], margin, margin)
        for n, margin in enumerate(checks.per_axis(padding, x, "padding", 0))
    ]
    counts = [each.count() for each in axes]
    taps, points = sizes.product(kernel), sizes.product(counts)

    offset = widened(checks.shaped(offset, (batch, shared * taps * 2, *counts), "offset"))
    offset = offset.reshape((batch, shared, *kernel, 2, *counts))
    positions = []
    for n, each in enumerate(axes):
        tap = along(build.iota(each.kernel) * each.dilation, 2 + n, 7)
        start = along(build.iota(counts[n]) * each.stride - each.low, 5 + n, 7)
        moved = (start + tap).astype(offset.dtype) + build.narrow(offset, 4, n, 1)
        positions.append(moved.reshape((batch, shared, 1, taps * points)))
    image = widened(x).reshape((batch, shared, channels // shared, *space))
    columns = _sampled(image, *positions)
    if mask is not None:
        mask = widened(checks.shaped(mask, (batch, shared * taps, *counts), "mask"))
        columns = columns * mask.reshape(positions[0].shape)

    y = build.matmul(
        widened(weight).reshape((1, groups, features // groups, depth * taps)),
        columns.reshape((batch, groups, depth * taps, points)),
    ).reshape((batch, features, *counts))
    return biased(y, None if bias is None else widened(bias)).astype(x.dtype)


def _sampled(image: Value, down: Value, across: Value) -> Value:
    """`[..., height, width]` at positions `[..., 1, count]`, with zeros around it."""
    *leading, height, width = image.shape
    planes = image.reshape((*leading, height * width))
    # A whole pixel outside the image, Burn gives no slope either.
    outside = (down <= -1) | (down >= height) | (across <= -1) | (across >= width)
    taps = []
    for position in (down, across):
        position = build.select(outside, -2, position)
        floor = elementwise("floor", position)
        taps.append(filters.taps(filters.as_index(floor), position - floor, filters.linear))
    terms = []
    for (row, row_weight), (column, column_weight) in itertools.product(*taps):
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        flat = build.select(inside, row * width + column, -1)
        read = build.gather(planes, flat.broadcast_to((*leading, down.shape[3])), 3, checked=False)
        terms.append(read * (row_weight * column_weight))
    return functools.reduce(Value.__add__, terms)


@operation(FLOATS)
def deform_conv2d_backward(
    x: Value,
    offset: Value,
    weight: Value,
    mask: Value | None,
    bias: Value | None,
    out_grad: Value,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    weight_groups: int = 1,
    offset_groups: int = 1,
) -> tuple[Value, ...]:
    """The gradients of `deform_conv2d` for those of its five tensors that are given."""
    checks.same_dtype(x, offset, weight, mask, bias, out_grad)
    required = [derivatives.variable(widened(each)) for each in (x, offset, weight)]
    optional = [None if v is None else derivatives.variable(widened(v)) for v in (mask, bias)]
    y = deform_conv2d(
        required[0],
        required[1],
        required[2],
        *optional,
        stride=stride,
        padding=padding,
        dilation=dilation,
        weight_groups=weight_groups,
        offset_groups=offset_groups,
    )
    weighted = y * widened(checks.shaped(out_grad, y.shape, "out_grad"))
    total = build.reduce(weighted, range(4), "sum", keepdims=False)
    variables = [each for each in (*required, *optional) if each is not None]
    return tuple(each.astype(x.dtype) for each in derivatives.gradients(total, variables))
