"""Tensors filled with one value."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import DTypeLike

from fusion_mlir.ir.dtypes import ALL, as_dtype
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.specs import as_shape
from fusion_mlir.ir.values import Operand, Value
from fusion_mlir.ops import checks
from fusion_mlir.ops.registry import operation


@operation(ALL)
def full(shape: Sequence[Size], value: Operand, dtype: DTypeLike = "float32") -> Value:
    """`value` everywhere."""
    return checks.number_as(value, as_dtype(dtype)).broadcast_to(as_shape(shape))


@operation(ALL)
def zeros(shape: Sequence[Size], dtype: DTypeLike = "float32") -> Value:
    """0 everywhere."""
    return full(shape, 0, dtype)


@operation(ALL)
def ones(shape: Sequence[Size], dtype: DTypeLike = "float32") -> Value:
    """1 everywhere."""
    return full(shape, 1, dtype)


@operation(ALL)
def empty(shape: Sequence[Size], dtype: DTypeLike = "float32") -> Value:
    """A tensor whose contents are unspecified."""
    return zeros(shape, dtype)
