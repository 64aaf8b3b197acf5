"""Gathers and scatters at run-time indices. A negative index is out of range, as in Burn."""

from __future__ import annotations

from collections.abc import Callable

from fusion_mlir.errors import ShapeError
from fusion_mlir.ir import build, sizes
from fusion_mlir.ir.dtypes import ALL, BOOL, INT64, NUMBERS
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import widened
from fusion_mlir.ops.registry import operation

_UPDATES = {"Assign": "assign", "Add": "sum", "Mul": "prod", "Min": "min", "Max": "max"}
_ON_BOOL = {"sum": "max", "prod": "min"}


def _combine(
    write: Callable[..., Value], tensor: Value, indices: Value, value: Value, axis: int, how: str
) -> Value:
    checks.same_dtype(tensor, value)
    kind = checks.choice(how, _UPDATES, "the update")
    if kind not in _ON_BOOL:
        return write(tensor, checks.indices(indices), value, axis, kind)
    kind = _ON_BOOL[kind] if tensor.dtype == BOOL else kind
    combined = write(widened(tensor), checks.indices(indices), widened(value), axis, kind)
    return combined.astype(tensor.dtype)


@operation(ALL)
def select(tensor: Value, dim: int, indices: Value) -> Value:
    """The slices along `dim` that the vector `indices` names."""
    checks.rank(indices, 1, "indices")
    return build.take(tensor, checks.indices(indices), checks.axis(tensor, dim))


@operation(ALL)
def select_add(
    tensor: Value, dim: int, indices: Value, value: Value, *, update: str = "Add"
) -> Value:
    """Adds `value` where `select` would read. Duplicates accumulate; bool is or-ed."""
    checks.rank(indices, 1, "indices")
    return _combine(build.put, tensor, indices, value, checks.axis(tensor, dim), update)


@operation(ALL)
def gather(tensor: Value, dim: int, indices: Value) -> Value:
    """Reads along `dim` at `indices`, whose shape equals the tensor's on every other axis."""
    return build.gather(tensor, checks.indices(indices), checks.axis(tensor, dim))


@operation(ALL)
def scatter_add(
    tensor: Value, dim: int, indices: Value, value: Value, *, update: str = "Add"
) -> Value:
    """Adds `value` where `gather` would read. Duplicates accumulate; bool is or-ed."""
    return _combine(build.scatter, tensor, indices, value, checks.axis(tensor, dim), update)


def _as_rows(data: Value, indices: Value) -> tuple[Value, Value]:
    """`data` with its indexed axes merged into one, and the row that each index tuple names."""
    depth = indices.shape[-1] if checks.indices(indices).ndim else None
    if not isinstance(depth, int) or depth > data.ndim:
        raise ShapeError(
            f"the last axis of indices {indices.shape} must be at most the rank of {data.shape}"
        )
    shape = indices.shape[:-1]
    rows, valid = build.full(shape, 0, INT64), build.full(shape, True, BOOL)
    for axis, size in enumerate(data.shape[:depth]):
        index = build.narrow(indices, indices.ndim - 1, axis, 1).reshape(shape).astype(INT64)
        rows, valid = rows * size + index, valid & (index >= 0) & (index < size)
    merged = data.reshape((sizes.product(data.shape[:depth]), *data.shape[depth:]))
    # One bad coordinate could otherwise land in another row.
    return merged, build.select(valid, rows, -1)


@operation(ALL)
def gather_nd(data: Value, indices: Value) -> Value:
    """The slices of `data` whose leading coordinates lie along the last axis of `indices`."""
    return build.take(*_as_rows(data, indices), 0)


@operation(ALL)
def scatter_nd(data: Value, indices: Value, values: Value, reduction: str = "Assign") -> Value:
    """Combines `values`, in order, where `gather_nd` would read: Assign, Add, Mul, Min or Max."""
    merged, rows = _as_rows(data, indices)
    return _combine(build.put, merged, rows, values, 0, reduction).reshape(data.shape)


@operation(ALL)
def embedding(weights: Value, indices: Value) -> Value:
    """The row of `weights` for each index."""
    checks.rank(weights, 2, "weights")
    return build.take(weights, checks.indices(indices), 0)


@operation(NUMBERS)
def embedding_backward(weights: Value, out_grad: Value, indices: Value) -> Value:
    """The gradient of `embedding` for `weights`."""
    checks.rank(weights, 2, "weights")
    zeros = build.full(weights.shape, 0, weights.dtype)
    return _combine(build.put, zeros, indices, out_grad, 0, "Add")
