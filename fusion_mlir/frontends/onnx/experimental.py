"""Operators that the standard dropped after opset 9, which published models of that time use."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from fusion_mlir.errors import ArgumentError
from fusion_mlir.frontends.onnx import named_activations, shapes
from fusion_mlir.frontends.onnx.table import operator
from fusion_mlir.ir import build
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import along

operator("DynamicSlice")(shapes.slice_)


def _activation(
    name: str, x: Value, *, alpha: float | None = None, beta: float | None = None
) -> Value:
    return named_activations.activation(name, {"alpha": alpha, "beta": beta}.get)(x)


for _name in ("Affine", "ScaledTanh", "ParametricSoftplus"):
    operator(_name)(functools.partial(_activation, _name))


@operator("Scale")
def scale_(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@operator("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    checks.rank(x, 4, "the input")
    if not bias:
        return x * scale
    offsets = checks.shaped(build.weight(np.array(bias, x.dtype)), x.shape[1:2], "bias")
    return x * scale + along(offsets, 1, 4)


@operator("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`scale` is the result's height and width, in place of the bottom and right borders."""
    checks.rank(x, 4, "the input")
    if len(border) != 4 or len(scale) not in (0, 2):
        raise ArgumentError("it needs four borders, and two sizes or none")
    left, top, right, bottom = border
    size = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return build.slice_(x, (0, 0, top, left), (*x.shape[:2], *size))
