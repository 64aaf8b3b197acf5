"""Reductions, scans and top-k."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from fusion_mlir.frontends.numpy import arguments, ufuncs
from fusion_mlir.frontends.numpy.reductions import squeezed
from fusion_mlir.frontends.onnx import known
from fusion_mlir.frontends.onnx.known import Ints
from fusion_mlir.frontends.onnx.shapes import axes_of
from fusion_mlir.frontends.onnx.table import operator
from fusion_mlir.ir import bounds, build, data_sizes, dtypes, guards
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import checks, reductions
from fusion_mlir.ops.common import pad_axis, reverse_axis, widened

Reduction = Callable[[Value, Sequence[int]], Value]


def reduced(kind: str, x: Value, axes: Sequence[int]) -> Value:
    """Unlike NumPy's, an empty reduction gives the identity for min and max too."""
    if any(x.shape[axis] == 0 for axis in axes):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return build.full(shape, dtypes.identity(kind, x.dtype), x.dtype)
    return build.reduce(x, axes, kind) if axes else x


def _as_float(x: Value) -> Value:
    return widened(x) if x.dtype in dtypes.FLOATS else x.astype(dtypes.FLOAT64)


def norm(x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    """The `p`-norm, in a dtype wide enough for it, where `total` takes the sum."""
    wide = _as_float(x)
    if checks.whole(p, "p", 1) == 1:
        return total(abs(wide))
    if p == 2:
        return elementwise("sqrt", total(wide * wide))
    return elementwise("pow", total(elementwise("pow", abs(wide), p)), 1 / p)


def _mean(x: Value, axes: Sequence[int]) -> Value:
    """That of no elements is 0, as in ONNX Runtime. An exported `EmbeddingBag` relies on it."""
    return reductions.mean(x, axes, least_count=1) if axes else x


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    x = _as_float(x)
    maximum = reduced("max", x, axes)
    shift = build.select(abs(maximum) < math.inf, maximum, 0)
    return elementwise("log", reduced("sum", elementwise("exp", x - shift), axes)) + shift


_REDUCTIONS: dict[str, Reduction] = {
    **{kind.title(): functools.partial(reduced, kind) for kind in ("sum", "prod", "min", "max")},
    "Mean": _mean,
    "SumSquare": lambda x, axes: reduced("sum", widened(x) * widened(x), axes),
    "L1": lambda x, axes: reduced("sum", abs(x), axes),
    "L2": lambda x, axes: norm(x, 2, lambda terms: reduced("sum", terms, axes)),
    "LogSum": lambda x, axes: elementwise("log", reduced("sum", _as_float(x), axes)),
    "LogSumExp": _log_sum_exp,
}


def _reduce(
    reduction: Reduction,
    x: Value,
    axes: Ints | None = None,
    *,
    keepdims: bool,
    noop_with_empty_axes: bool = False,
) -> Value:
    chosen = () if axes is None or getattr(axes, "size", None) == 0 else axes_of(x, axes)
    if not chosen and not noop_with_empty_axes:
        chosen = tuple(range(x.ndim))
    return squeezed(reduction(x, chosen), chosen, keepdims).astype(x.dtype)


for _name, _reduction in _REDUCTIONS.items():
    operator(f"Reduce{_name}")(functools.partial(_reduce, _reduction))


def _arg_reduce(
    kind: str, x: Value, *, axis: int, keepdims: bool, select_last_index: bool = False
) -> Value:
    axis = checks.axis(x, axis)
    if select_last_index:
        found = (x.shape[axis] - 1) - build.reduce(reverse_axis(x, axis), [axis], kind)
    else:
        found = build.reduce(x, [axis], kind)
    return squeezed(found, (axis,), keepdims)


def _scan(kind: str, x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    along = checks.axis(x, known.number(axis, "the axis"))
    x = reverse_axis(x, along) if reverse else x
    if exclusive:
        shifted = pad_axis(x, along, 1, 0, dtypes.identity(kind, x.dtype))
        x = build.narrow(shifted, along, 0, x.shape[along])
    totals = build.scan(x, along, kind)
    return reverse_axis(totals, along) if reverse else totals


operator("ArgMax")(functools.partial(_arg_reduce, "argmax"))
operator("ArgMin")(functools.partial(_arg_reduce, "argmin"))
operator("CumSum")(functools.partial(_scan, "sum"))
operator("CumProd")(functools.partial(_scan, "prod"))


@operator("LogCumSumExp")
def log_cum_sum_exp(x: Value, *, axis: int) -> Value:
    """A Hillis-Steele scan. Subtracting the row's maximum would lose its early, small terms."""
    axis, totals = checks.axis(x, axis), widened(x)
    length = known.static_size(x.shape[axis], "the length of the axis")
    for level in range(max(length - 1, 0).bit_length()):
        earlier = build.narrow(pad_axis(totals, axis, 1 << level, 0, -math.inf), axis, 0, length)
        totals = ufuncs.apply(np.logaddexp, earlier, totals)
    return totals.astype(x.dtype)


@operator("TopK")
def top_k(x: Value, k: Value, *, axis: int, largest: bool, sorted: bool) -> tuple[Value, ...]:
    """The result is always sorted, which is one of the orders that `sorted=0` allows."""
    axis, count = checks.axis(x, axis), known.size_or_value(k, "K")
    if isinstance(count, Value) or bounds.from_data(count, x.shape[axis]):
        number, size = arguments.array(count, dtypes.INT64), x.shape[axis]
        fits = (number >= 0) & (number <= size)
        count = data_sizes.bind(build.check(number, fits, "ValueError", "K is out of range"), size)
    guards.require(count, "<=", x.shape[axis], f"cannot take {count} of {x.shape[axis]} elements")
    return tuple(build.narrow(y, axis, 0, count) for y in build.sort(x, axis, descending=largest))
