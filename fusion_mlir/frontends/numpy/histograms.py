"""Histograms and `bincount`."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusion_mlir.errors import ArgumentError, DTypeError
from fusion_mlir.frontends.numpy import arguments, arithmetic, creation, ordering, signals
from fusion_mlir.frontends.numpy.arguments import array, flattened
from fusion_mlir.frontends.numpy.indexing import index
from fusion_mlir.frontends.numpy.reductions import reduce
from fusion_mlir.frontends.numpy.table import implements, refusal
from fusion_mlir.frontends.numpy.validation import require
from fusion_mlir.ir import bounds, build, data_sizes, dtypes, guards, sizes
from fusion_mlir.ir.build import select
from fusion_mlir.ir.dtypes import FLOAT64, INT64
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value
from fusion_mlir.ops.common import clip


def _accumulate_bins(
    indices: Value, weights: Value | None, length: Size, *, checked: bool
) -> Value:
    updates = build.full(indices.shape, 1, INT64) if weights is None else weights
    empty = build.full((length,), 0, updates.dtype)
    return build.put(empty, indices, updates, 0, "sum", checked=checked)


@implements("bincount")
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Value:
    indices, [length] = ordering.vector(x, "x"), arguments.shape(minlength)
    if indices.dtype in dtypes.FLOATS:
        raise DTypeError(f"bincount counts integers, not {indices.dtype}")
    factors = None if weights is None else array(weights, FLOAT64)
    if indices.dtype in dtypes.SIGNED:
        indices = require(
            indices >= 0, indices, "bincount's argument must have no negative elements"
        )
    indices = indices.astype(INT64)
    if length != 0:
        return _accumulate_bins(indices, factors, length, checked=True)
    largest = build.reduce(build.pad(indices, [0], [1], -1), [0], "max", keepdims=False)
    needed = arithmetic.minimum(largest, int(dtypes.highest(INT64)) - 1) + 1
    known = arguments.importer.get().elements_of(needed)
    length = data_sizes.unbounded(needed) if known is None else int(known)
    return _accumulate_bins(indices, factors, length, checked=False)


def _even_edges(x: Value, bins: Any, limits: Any) -> Value:
    [count] = arguments.shape(bins)
    guards.require(1, "<=", count, "the number of bins must be positive")
    if limits is not None:
        if arguments.is_data(limits) and not -np.inf < limits[0] <= limits[1] < np.inf:
            raise ArgumentError(f"the range {limits} must be finite and must not fall")
        ends = [arguments.operand(end) for end in limits]
    elif x.size == 0:
        ends = [0, 1]
    elif bounds.from_data(x.size):
        missing = sizes.maximum(1 - x.size, 0)
        ends = [
            reduce(extreme, build.pad(x, [0], [missing], end))
            for extreme, end in ((np.minimum, 0), (np.maximum, 1))
        ]
    else:
        ends = [reduce(extreme, x) for extreme in (np.minimum, np.maximum)]
    dtype = arguments.result_type(x, *ends)
    low, high, _ = arguments.promoted(*ends, 0.0)
    if limits is None or not arguments.is_data(limits):
        valid = (low > -np.inf) & (low <= high) & (high < np.inf)
        low = require(valid, low, "the range of the histogram must be finite and must not fall")
    margin = low.equals(high).astype(low.dtype) * 0.5
    edges: Value = creation.linspace(low - margin, high + margin, count + 1)
    return edges.astype(dtype if dtype in dtypes.FLOATS else FLOAT64)


@implements("histogram_bin_edges")
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Value:
    edges = _edges(a, bins, range)
    if arguments.is_sequence(bins):
        return edges
    left, right = ordering.neighbours(edges)
    return require(left < right, edges, "too many bins for the data's range")


def _edges(a: Any, bins: Any, limits: Any) -> Value:
    if isinstance(bins, str):
        raise refusal(f"bins={bins!r}, whose count depends on the data,", "give a number of bins")
    if arguments.is_sequence(bins):
        edges, message = ordering.vector(bins, "bins"), "bins must increase monotonically"
        if not arguments.is_data(bins):
            left, right = ordering.neighbours(edges)
            return require(~(right < left), edges, message)
        if np.greater(bins[:-1], bins[1:]).any():
            raise ArgumentError(message)
        return edges
    return _even_edges(flattened(array(a)), bins, limits)


def _bin_index(x: Value, edges: Value, *, even: bool) -> Value:
    """The bin of each element, or -1. The last bin includes its right edge."""
    x, edges = arguments.promoted(x, edges)
    first, last, count = index(edges, 0), index(edges, -1), edges.size - 1
    if even:
        # A guess, which rounding may put one bin off.
        wide = dtypes.accumulator(x.dtype)
        share = (x.astype(wide) - first.astype(wide)) / (last.astype(wide) - first.astype(wide))
        guess = clip((share * count).astype(INT64), 0, count - 1)
        low, high = (build.take(edges, at, 0, checked=False) for at in (guess, guess + 1))
        found = guess - (x < low).astype(INT64) + (x >= high).astype(INT64)
    else:
        found = ordering.insertion_index(edges, x, right=True) - 1
    return select((x >= first) & (x <= last), arithmetic.minimum(found, count - 1), -1)


def _bin_counts(indices: Value, weights: Any, length: Size) -> Value:
    if weights is None:
        return _accumulate_bins(indices, None, length, checked=False)
    factors = flattened(array(weights))
    wide = factors.astype(FLOAT64 if factors.dtype in dtypes.FLOATS else INT64)
    return _accumulate_bins(indices, wide, length, checked=False).astype(factors.dtype)


@implements("histogram")
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Value, Value]:
    x = flattened(array(a))
    weights = None if weights is None else build.conform(array(weights), array(a).shape)
    edges = histogram_bin_edges(x, bins, range)
    indices = _bin_index(x, edges, even=not arguments.is_sequence(bins))
    counts = _bin_counts(indices, weights, edges.size - 1)
    if density:
        widths = signals.diff(edges).astype(FLOAT64)
        counts = counts.astype(FLOAT64) / widths / reduce(np.add, counts).astype(FLOAT64)
    return counts, edges


@implements("histogram2d")
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Value, ...]:
    samples = arguments.promoted(ordering.vector(x, "x"), ordering.vector(y, "y"))
    choices = bins if arguments.is_sequence(bins) and len(bins) == 2 else (bins, bins)
    edges, indices = [], []
    for sample, choice, limits in zip(
        samples, choices, (None, None) if range is None else range, strict=True
    ):
        edges.append(_edges(sample if limits is None else 0.0, choice, limits))
        # Here NumPy allows bins so narrow that edges coincide, and only a search finds those.
        indices.append(_bin_index(sample, edges[-1], even=False))
    rows, columns = (each.size - 1 for each in edges)
    flat = select((indices[0] < 0) | (indices[1] < 0), -1, indices[0] * columns + indices[1])
    factors = None if weights is None else array(weights, FLOAT64)
    counts = _bin_counts(flat, factors, rows * columns).astype(FLOAT64).reshape((rows, columns))
    if density:
        heights, widths = (signals.diff(each).astype(FLOAT64) for each in edges)
        counts = counts / heights.reshape((rows, 1)) / widths / reduce(np.add, counts, None)
    return counts, *edges
