"""Matrix, tensor and vector products, and norms."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion_mlir.errors import ArgumentError, MatrixError, ShapeError
from fusion_mlir.frontends.numpy import (
    arguments,
    arithmetic,
    creation,
    linalg,
    matrices,
    shapes,
    ufuncs,
)
from fusion_mlir.frontends.numpy.arguments import array
from fusion_mlir.frontends.numpy.indexing import index
from fusion_mlir.frontends.numpy.reductions import reduce, squeezed
from fusion_mlir.frontends.numpy.table import UFUNCS, Aliasing, Order, implements
from fusion_mlir.ir import bounds, build, dtypes, guards, sizes
from fusion_mlir.ir.values import Value
from fusion_mlir.ops.linalg import functions


def _common(*operands: Any) -> list[Value]:
    """Products take Python numbers as arrays of the default dtypes, not as weak scalars."""
    return arguments.promoted(*map(array, operands))


def batched_matmul(x: Value, y: Value) -> Value:
    """`build.matmul`, for bool too. A dot product is recorded as a reduction, which fuses."""
    if x.dtype == dtypes.BOOL:
        return batched_matmul(x.astype(dtypes.FLOAT32), y.astype(dtypes.FLOAT32)) > 0
    if x.shape[-2] == 1 and y.shape[-1] == 1:
        return _sum_of_products(x, shapes.swapaxes(y, -1, -2), -1, True)
    if x.ndim > 2 and y.ndim == 2:
        rows = x.reshape((sizes.product(x.shape[:-1]), x.shape[-1]))
        _require_aligned(x, y, -1, 0)
        return build.matmul(rows, y).reshape((*x.shape[:-1], y.shape[-1]))
    return build.matmul(x, y)


def _require_aligned(x: Value, y: Value, first: int, second: int) -> None:
    message = f"shapes {x.shape} and {y.shape} are not aligned for a product"
    guards.require(x.shape[first], "==", y.shape[second], message)


def matmul(x: Value, y: Value) -> Value:
    if x.ndim == 0 or y.ndim == 0:
        raise ShapeError("matmul does not take scalars; use `*`")
    _require_aligned(x, y, -1, -min(y.ndim, 2))
    product = batched_matmul(shapes.at_least(x, 2), y if y.ndim > 1 else y.reshape((y.size, 1)))
    rows, columns = product.shape[-2:]
    return product.reshape(product.shape[:-2] + (rows,) * (x.ndim > 1) + (columns,) * (y.ndim > 1))


def vecdot(x: Value, y: Value, axis: Any = -1, keepdims: Any = False) -> Value:
    return _sum_of_products(x.conj(), y, axis, keepdims)


def _sum_of_products(x: Value, y: Value, axis: Any, keepdims: Any) -> Value:
    left, right = (shapes.moveaxis(shapes.need_rank(each, 1), axis, -1) for each in (x, y))
    _require_aligned(left, right, -1, -1)
    accumulator = dtypes.accumulator(x.dtype)
    terms = ufuncs.apply(np.multiply, left.astype(accumulator), right.astype(accumulator))
    total = reduce(np.add, terms, -1, accumulator).astype(x.dtype)
    return shapes.expand_dims(total, axis) if keepdims else total


def _matvec(x: Value, y: Value) -> Value:
    column = shapes.expand_dims(shapes.need_rank(y, 1), -1)
    return shapes.squeeze(matmul(shapes.need_rank(x, 2), column), -1)


def _vecmat(x: Value, y: Value) -> Value:
    row = shapes.expand_dims(shapes.need_rank(x.conj(), 1), -2)
    return shapes.squeeze(matmul(row, shapes.need_rank(y, 2)), -2)


UFUNCS.update({"np.matmul": matmul, "np.vecdot": vecdot})
UFUNCS.update({"np.matvec": _matvec, "np.vecmat": _vecmat})


def contract(x: Value, y: Value, left: Sequence[int], right: Sequence[int]) -> Value:
    """Sums products over pairs of axes. The other axes of `x`, then those of `y`, remain."""
    if len(left) != len(right):
        raise ShapeError("each array must have as many axes to sum over")
    for pair in zip(left, right, strict=True):
        _require_aligned(x, y, *pair)
    if not left:
        return ufuncs.apply(np.multiply, x.reshape((*x.shape, *[1] * y.ndim)), y)
    x, y = arguments.move_axes(x, left, x.ndim - len(left)), arguments.move_axes(y, right, 0)
    rows, columns = x.shape[: -len(left)], y.shape[len(right) :]
    first = x.reshape((sizes.product(rows), sizes.product(x.shape[len(rows) :])))
    second = y.reshape((sizes.product(y.shape[: len(right)]), sizes.product(columns)))
    return batched_matmul(first, second).reshape((*rows, *columns))


@implements("tensordot", "linalg.tensordot", order=Order.ROWS)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    x, y = _common(a, b)
    if not arguments.is_sequence(axes):
        axes = range(-arguments.integer(axes), 0), range(arguments.integer(axes))
    return contract(x, y, arguments.axes(axes[0], x.ndim), arguments.axes(axes[1], y.ndim))


@implements("dot", order=Order.ROWS)
def dot(a: Any, b: Any, out: Any = None) -> Value:
    x, y = _common(a, b)
    if x.ndim == 0 or y.ndim == 0:
        return ufuncs.apply(np.multiply, x, y)
    return contract(x, y, [x.ndim - 1], [max(y.ndim - 2, 0)])


@implements("inner", order=Order.ROWS)
def inner(a: Any, b: Any) -> Value:
    x, y = _common(a, b)
    return contract(x, y, [x.ndim - 1], [y.ndim - 1]) if x.ndim and y.ndim else dot(x, y)


@implements("vdot")
def vdot(a: Any, b: Any) -> Value:
    x, y = _common(a, b)
    return vecdot(arguments.flattened(x), arguments.flattened(y))


@implements("outer", order=Order.ROWS)
def outer(a: Any, b: Any, out: Any = None) -> Value:
    x, y = _common(a, b)
    return contract(arguments.flattened(x), arguments.flattened(y), (), ())


@implements("linalg.outer", order=Order.ROWS)
def linalg_outer(x1: Any, x2: Any) -> Value:
    x, y = _common(x1, x2)
    if x.ndim != 1 or y.ndim != 1:
        raise ShapeError(f"both arrays must be one-dimensional, not {x.shape} and {y.shape}")
    return outer(x, y)


@implements("linalg.matmul")
def linalg_matmul(x1: Any, x2: Any) -> Value:
    return ufuncs.apply(np.matmul, x1, x2)


@implements("linalg.vecdot")
def linalg_vecdot(x1: Any, x2: Any, *, axis: Any = -1) -> Value:
    x, y = _common(x1, x2)
    return vecdot(x, y, axis)


@implements("linalg.multi_dot", order=Order.ROWS)
def multi_dot(arrays: Any, *, out: Any = None) -> Value:
    values = _common(*arrays)
    if len(values) < 2:
        raise ArgumentError("expecting at least two arrays")
    for x in values:
        shapes.need_rank(x, 1)
    # The cheapest order, by dynamic programming. A vector at either end is a row or a column.
    rows = [1 if values[0].ndim == 1 else values[0].shape[0], *(x.shape[0] for x in values[1:])]
    sides = [*map(bounds.typical, (*rows, 1 if values[-1].ndim == 1 else values[-1].shape[-1]))]

    @functools.cache
    def best(first: int, stop: int) -> tuple[int, int]:
        """The multiplications for `values[first:stop]`, and where the last product splits them."""
        costs = (
            (best(first, n)[0] + best(n, stop)[0] + sides[first] * sides[n] * sides[stop], n)
            for n in range(first + 1, stop)
        )
        return min(costs, default=(0, first))

    def product(first: int, stop: int) -> Value:
        split = best(first, stop)[1]
        return values[first] if split == first else dot(product(first, split), product(split, stop))

    return product(0, len(values))


@implements("linalg.matrix_power", aliasing=Aliasing.UNKNOWN)
def matrix_power(a: Any, n: Any) -> Value:
    x, count = shapes.need_rank(array(a), 2), arguments.integer(n)
    _require_aligned(x, x, -1, -2)
    if count < 0:
        x, count = linalg.inv(x), -count
    if count == 0:
        return creation.eye(x.shape[-1], dtype=x.dtype).broadcast_to(x.shape)
    if count == 1:
        return x
    root = matrix_power(x, count // 2)
    return matmul(matmul(root, root), x) if count % 2 else matmul(root, root)


@implements("kron")
def kron(a: Any, b: Any) -> Value:
    x, y = _common(a, b)
    x, y = shapes.at_least(x, y.ndim), shapes.at_least(y, x.ndim)
    left = x.reshape([each for size in x.shape for each in (size, 1)])
    right = y.reshape([each for size in y.shape for each in (1, size)])
    shape = [first * second for first, second in zip(x.shape, y.shape, strict=True)]
    return ufuncs.apply(np.multiply, left, right).reshape(shape)


@implements("cross", "linalg.cross", order=Order.UNKNOWN)
def cross(
    a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None
) -> Value:
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = _common(a, b)
    x, y = shapes.moveaxis(x, axisa, -1), shapes.moveaxis(y, axisb, -1)
    lengths = {arguments.static_size(each.shape[-1], "np.cross") for each in (x, y)}
    if lengths not in ({2}, {3}):
        raise ShapeError(
            f"a cross product needs vectors of 3, or of 2, not {x.shape} and {y.shape}"
        )

    def minor(i: int, j: int) -> Value:
        return index(x, ..., i) * index(y, ..., j) - index(x, ..., j) * index(y, ..., i)

    if lengths == {2}:
        return minor(0, 1)
    parts = [shapes.expand_dims(minor(*pair), -1) for pair in ((1, 2), (2, 0), (0, 1))]
    return shapes.moveaxis(build.concat(parts, parts[0].ndim - 1), -1, axisc)


@implements("trace")
def trace(
    a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None
) -> Value:
    return reduce(np.add, shapes.diagonal(a, offset, axis1, axis2), -1, dtype, out)


@implements("linalg.trace")
def linalg_trace(x: Any, *, offset: Any = 0, dtype: Any = None) -> Value:
    return trace(x, offset, -2, -1, dtype)


def _vector_norm(x: Value, order: Any, axes: tuple[int, ...]) -> Value:
    def total(terms: Value) -> Value:
        return build.reduce(terms, axes, "sum")

    if isinstance(order, str):
        raise ArgumentError(f"invalid norm order {order!r} for vectors")
    order = 2 if order is None else float(order)
    if order == 2 and x.is_complex:
        return arithmetic.sqrt(total(x.real * x.real + x.imag * x.imag))
    x = abs(x) if x.is_complex else x
    if order == 2:
        wide = x.astype(dtypes.accumulator(x.dtype))
        return arithmetic.sqrt(total(wide * wide)).astype(x.dtype)
    if order == math.inf:
        return reduce(np.maximum, abs(x), axes, keepdims=True, initial=0)
    if order == -math.inf:
        return reduce(np.minimum, abs(x), axes, keepdims=True)
    if order == 0:
        return total(x.differs(0).astype(x.dtype))
    return ufuncs.apply(np.power, total(ufuncs.apply(np.power, abs(x), order)), 1 / order)


@implements("linalg.norm")
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Value:
    value = arguments.inexact(x)
    axes = arguments.axes(axis, value.ndim)
    if len(axes) == 1 or (ord is None and (axis is None or len(axes) == 2)):
        return squeezed(_vector_norm(value, ord, axes), axes, keepdims)
    if len(axes) != 2:
        raise ArgumentError("improper number of dimensions to norm")
    if ord in ("fro", "f"):
        return norm(value, None, axes, keepdims)
    if ord in (2, -2, "nuc"):
        kept = [1 if each in axes else size for each, size in enumerate(value.shape)]
        return squeezed(linalg.singular_norm(value, ord, axes).reshape(kept), axes, keepdims)
    if ord not in (1, -1, math.inf, -math.inf):
        raise ArgumentError(f"invalid norm order {ord!r} for matrices")
    summed, compared = axes if ord in (1, -1) else axes[::-1]
    sums = _vector_norm(value, 1, (summed,))
    return squeezed(_vector_norm(sums, math.copysign(math.inf, ord), (compared,)), axes, keepdims)


@implements("linalg.vector_norm")
def vector_norm(x: Any, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Value:
    value = arguments.inexact(x)
    axes = arguments.axes(axis, value.ndim)
    return squeezed(_vector_norm(value, ord, axes), axes, keepdims)


@implements("linalg.matrix_norm")
def matrix_norm(x: Any, *, keepdims: Any = False, ord: Any = "fro") -> Value:
    return norm(x, ord, (-2, -1), keepdims)


@implements("linalg.cond")
def cond(x: Any, p: Any = None) -> Value:
    a = matrices.stack(*matrices.operands(x))
    guards.require(1, "<=", a.rows * a.columns, "cond is not defined on empty arrays", MatrixError)
    value = matrices.array_of(a)
    if p is None or p in (2, -2):
        values = linalg.svdvals(value)
        largest, least = index(values, ..., 0), index(values, ..., -1)
        ratio = least / largest if p == -2 else largest / least
    else:
        inverse, is_singular = functions.inv(matrices.square(a))
        ratio = matrix_norm(value, ord=p) * matrix_norm(matrices.array_of(inverse), ord=p)
        ratio = build.select(matrices.numbers(is_singular), math.nan, ratio)
    peak = build.reduce(a.largest_parts(), [value.ndim - 2, value.ndim - 1], "max", keepdims=False)
    return build.select(arithmetic.isnan(ratio) & ~arithmetic.isnan(peak), math.inf, ratio)
