"""Gathers and scatters. A negative index counts from the end."""

from __future__ import annotations

import numpy as np

from fusion_mlir.errors import AxisError, ShapeError
from fusion_mlir.frontends.numpy import arithmetic
from fusion_mlir.frontends.numpy.indexing import AxisIndices, wrapped
from fusion_mlir.frontends.onnx import known
from fusion_mlir.frontends.onnx.table import choose, one_of, operator
from fusion_mlir.ir import bounds, build, dtypes, guards, sizes
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, constant
from fusion_mlir.ops import checks
from fusion_mlir.ops.arithmetic import remainder
from fusion_mlir.ops.common import along, widened

_REDUCTIONS = {"none": "assign", "add": "sum", "mul": "prod", "min": "min", "max": "max"}


def _normalised(indices: Value, size: Size) -> AxisIndices:
    """Wraps negative indices. Constant ones are bounds-checked here, rather than at each call."""
    array = known.constant_value(checks.indices(indices))
    return wrapped(indices if array is None or array.dtype == object else array, size)


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int) -> Value:
    axis = checks.axis(x, axis)
    array, size = known.constant_value(checks.indices(indices)), x.shape[axis]
    if array is not None and array.size and (array.size == 1 or _is_contiguous_range(array)):
        [first] = array.ravel()[:1].tolist()
        start = first + size if guards.decide(first, "<=", -1) else first
        run = build.narrow(x, axis, start, array.size)
        return run.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    positions = _normalised(indices, size)
    return build.take(x, positions.indices, axis, checked=positions.checked)


def _is_contiguous_range(array: known.Array) -> bool:
    return array.dtype != object and array.min() >= 0 and bool((np.diff(array.ravel()) == 1).all())


def _cropped_to_indices(x: Value, indices: Value, axis: int) -> Value:
    """The indices may cover only a part of the other axes."""
    checks.rank(indices, x.ndim, "indices")
    pairs = zip(replace(indices.shape, axis, x.shape[axis]), x.shape, strict=True)
    shape = [sizes.minimum(*pair) if bounds.from_data(*pair) else pair[0] for pair in pairs]
    return build.slice_(x, (0,) * x.ndim, shape)


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    axis = checks.axis(x, axis)
    positions = _normalised(indices, x.shape[axis])
    return build.gather(
        _cropped_to_indices(x, indices, axis), positions.indices, axis, checked=positions.checked
    )


def _scatter(x: Value, positions: AxisIndices, updates: Value, axis: int, reduction: str) -> Value:
    def combined(into: Value, values: Value, kind: str) -> Value:
        return build.scatter(into, positions.indices, values, axis, kind, checked=positions.checked)

    checks.same_dtype(x, updates)
    kind = choose("reduction", reduction, _REDUCTIONS | {"mean": "sum"})
    if x.dtype == dtypes.BOOL:
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    if reduction != "mean":
        return combined(widened(x), widened(updates), kind).astype(x.dtype)
    one_of("the dtype of a mean", x.dtype, *dtypes.NUMBERS)
    if x.dtype in dtypes.FLOATS:
        wide, divide = dtypes.FLOAT64, Value.__truediv__
    else:
        wide = dtypes.UINT64 if x.dtype in dtypes.UNSIGNED else dtypes.INT64
        divide = arithmetic.floor_divide  # type: ignore[assignment]
    counts = combined(build.full(x.shape, 1, wide), build.full(updates.shape, 1, wide), kind)
    return divide(combined(x.astype(wide), updates.astype(wide), kind), counts).astype(x.dtype)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    axis = checks.axis(x, axis)
    positions = _normalised(indices, x.shape[axis])
    cropped = _scatter(_cropped_to_indices(x, indices, axis), positions, updates, axis, reduction)
    return cropped if cropped.shape == x.shape else build.update_slice(x, cropped, (0,) * x.ndim)


def _flattened(x: Value, indices: Value, batch_dims: int) -> tuple[Value, Value, sizes.Shape]:
    """`x` as `[batch, rows, rest]`, each result element's row, and the result's shape."""
    depth = indices.shape[-1] if checks.indices(indices).ndim else None
    if not isinstance(depth, int) or not 0 <= batch_dims <= min(x.ndim - depth, indices.ndim - 1):
        raise ShapeError(f"indices of shape {indices.shape} do not fit {x.shape}")
    end = batch_dims + depth
    indices = build.conform(indices, x.shape[:batch_dims] + indices.shape[batch_dims:])
    shape = (*indices.shape[:-1], 1)
    rows, valid = build.full(shape, 0, dtypes.INT64), build.full(shape, True, dtypes.BOOL)
    for position, size in enumerate(x.shape[batch_dims:end]):
        index = wrapped(known.component(indices, position), size).indices.astype(dtypes.INT64)
        rows, valid = rows * size + index, valid & (index >= 0) & (index < size)
    batch, rest = sizes.product(x.shape[:batch_dims]), sizes.product(x.shape[end:])
    count = sizes.product(indices.shape[batch_dims:-1])
    # One bad coordinate could otherwise land in another row.
    rows = build.select(valid, rows, -1).reshape((batch, count, 1))
    merged = x.reshape((batch, sizes.product(x.shape[batch_dims:end]), rest))
    return merged, rows.broadcast_to((batch, count, rest)), indices.shape[:-1] + x.shape[end:]


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    merged, rows, shape = _flattened(x, indices, batch_dims)
    return build.gather(merged, rows, 1).reshape(shape)


@operator("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    merged, rows, shape = _flattened(x, indices, 0)
    updates = checks.shaped(updates, shape, "updates").reshape(rows.shape)
    return _scatter(merged, AxisIndices(rows, checked=True), updates, 1, reduction).reshape(x.shape)


def sequence_lengths(lengths: Value, batch: Size, longest: Size) -> Value:
    """The length of each sequence in a batch, checked at each call."""
    lengths = checks.shaped(checks.indices(lengths), (batch,), "sequence_lens")
    fits = (lengths >= 0) & (lengths <= longest)
    message = "sequence_lens must lie between 0 and the length of the input"
    return build.check(lengths, fits, "ValueError", message)


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    one_of("batch_axis", batch_axis, 1 - one_of("time_axis", time_axis, 0, 1))
    lengths = sequence_lengths(lengths, x.shape[batch_axis], x.shape[time_axis])
    ends = along(lengths, batch_axis, x.ndim)
    times = along(build.iota(x.shape[time_axis], ends.dtype), time_axis, x.ndim)
    sources = build.select(times < ends, ends - 1 - times, times)
    return build.gather(x, sources.broadcast_to(x.shape), time_axis, checked=False)


@operator("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Value:
    axis = checks.axis(cache, axis)
    if axis == 0:
        raise AxisError("the sequence axis cannot be the batch axis")
    update = checks.shaped(update, replace(cache.shape, axis, update.shape[axis]), "the update")
    places = along(build.iota(update.shape[axis]), axis, cache.ndim)
    if starts is not None:
        starts = checks.shaped(checks.indices(starts), cache.shape[:1], "write_indices")
        places = places + along(starts.astype(dtypes.INT64), 0, cache.ndim)
    if one_of("mode", mode, "linear", "circular") == "circular":
        places = remainder(places, constant(cache.shape[axis], dtypes.INT64))
    return build.scatter(cache, places.broadcast_to(update.shape), update, axis, "assign")
