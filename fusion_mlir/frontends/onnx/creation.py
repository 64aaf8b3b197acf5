"""Operators that create tensors: constants, ranges, masks and random numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import ArgumentError
from fusion_mlir.frontends.numpy import creation, extents, shapes
from fusion_mlir.frontends.onnx import known, symbolic
from fusion_mlir.frontends.onnx.table import operator
from fusion_mlir.frontends.onnx.tensors import dtype_of
from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.specs import as_shape
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks, random
from fusion_mlir.ops.common import along, widened


@operator("Constant")
def constant(
    *,
    value: NDArray[Any] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
) -> Value:
    forms = (
        (value, None),
        (value_int, "i8"),
        (value_ints, "i8"),
        (value_float, "f4"),
        (value_floats, "f4"),
    )
    given = [np.asarray(data, dtype) for data, dtype in forms if data is not None]
    if len(given) != 1:
        raise ArgumentError(f"it needs one value, not {len(given)}")
    return build.weight(given[0])


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: NDArray[Any] | None = None) -> Value:
    fill = build.weight(np.zeros((), np.float32) if value is None else value)
    return known.scalar(fill, "value").broadcast_to(as_shape(known.lengths(shape, "the shape")))


def _range_length(start: Value, limit: Value, delta: Value) -> Size:
    step = known.number(delta, "delta")
    if step == 0:
        raise ArgumentError("delta cannot be 0")
    if start.dtype in dtypes.INTEGERS:
        span = known.size(limit, "limit") - known.size(start, "start")
        return sizes.ceildiv(symbolic.larger(span if step > 0 else -span, 0), abs(step))
    first, last = (x.astype(dtypes.FLOAT64) for x in (start, limit))
    steps = ((last - first) / step).astype(dtypes.FLOAT64)
    if (array := known.constant_value(steps)) is not None and isinstance(
        ratio := array.item(), symbolic.Ratio
    ):
        return symbolic.larger(sizes.ceildiv(ratio.numerator, ratio.denominator), 0)
    return max(math.ceil(known.number(steps, "the length")), 0)


def _length_from_data(start: Value, limit: Value, delta: Value) -> Size:
    if start.dtype in dtypes.INTEGERS:
        return extents.steps_between(*map(extents.as_int64, (start, limit, delta)))
    # ONNX Runtime subtracts in the operands' own precision.
    span, step = (x.astype(dtypes.FLOAT64) for x in (limit - start, delta))
    return extents.steps_between(build.full((), 0, dtypes.FLOAT64), span, step)


@operator("Range")
def range_(start: Value, limit: Value, delta: Value) -> Value:
    checks.same_dtype(start, limit, delta)
    first, step = widened(known.scalar(start, "start")), widened(known.scalar(delta, "delta"))
    try:
        length = _range_length(start, limit, delta)
    except known.NotConstantError:
        length = _length_from_data(first, widened(known.scalar(limit, "limit")), step)
    positions = build.iota(length, first.dtype)
    return (positions * step + first).astype(start.dtype)


@operator("EyeLike")
def eye_like(x: Value, *, k: int, dtype: int | None = None) -> Value:
    checks.rank(x, 2, "the input")
    return creation.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else dtype_of(dtype))


@operator("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: bool) -> Value:
    diagonals = creation.offsets(*shapes.need_rank(x, 2).shape[-2:])
    edge = 0 if k is None else known.scalar(k, "k")
    return build.select(diagonals >= edge if upper else diagonals <= edge, x, 0)


@operator("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    [count] = known.lengths(known.scalar(depth, "depth").astype(dtypes.INT64), "depth")
    wanted_class = shapes.expand_dims(indices.astype(dtypes.INT64), axis)
    classes = along(build.iota(count), axis % wanted_class.ndim, wanted_class.ndim)
    off, on = (build.narrow(checks.shaped(values, (2,), "values"), 0, n, 1) for n in (0, 1))
    return build.select(
        classes.equals(build.select(wanted_class < 0, wanted_class + count, wanted_class)), on, off
    )


@operator("RandomUniform")
def random_uniform(*, shape: Sequence[Size], dtype: int, low: float, high: float) -> Value:
    return random.uniform(build.random_key(), as_shape(shape), dtype_of(dtype), low, high)


@operator("RandomNormal")
def random_normal(*, shape: Sequence[Size], dtype: int, mean: float, scale: float) -> Value:
    return random.normal(build.random_key(), as_shape(shape), dtype_of(dtype), mean, scale)


def _like(draw: Callable[..., Value], x: Value, dtype: int | None, *parameters: float) -> Value:
    wanted = x.dtype if dtype is None else dtype_of(dtype)
    return draw(build.random_key(), x.shape, wanted, *parameters)


@operator("RandomUniformLike")
def random_uniform_like(x: Value, *, low: float, high: float, dtype: int | None = None) -> Value:
    return _like(random.uniform, x, dtype, low, high)


@operator("RandomNormalLike")
def random_normal_like(x: Value, *, mean: float, scale: float, dtype: int | None = None) -> Value:
    return _like(random.normal, x, dtype, mean, scale)


@operator("Bernoulli")
def bernoulli(p: Value, *, dtype: int | None = None) -> Value:
    wanted = p.dtype if dtype is None else dtype_of(dtype)
    return random.bernoulli(build.random_key(), p.shape, wanted, p)
