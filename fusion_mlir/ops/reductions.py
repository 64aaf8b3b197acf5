"""Reductions, scans and sorting. A reduced axis stays with size 1, and reducing all gives `[1]`.

Integers are not widened. NaN propagates, and an index is that of the first NaN or the first tie.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from numpy.typing import DTypeLike

from fusion_mlir.errors import ArgumentError
from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.dtypes import ALL, BOOL, INT64, NUMBERS, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import widened
from fusion_mlir.ops.registry import operation


def mean(x: Value, axes: Sequence[int], least_count: int = 0) -> Value:
    """The mean along `axes`, which stay; that of integers is rounded toward zero."""
    total = build.reduce(widened(x), axes, "sum")
    if x.dtype in dtypes.INTEGERS:  # The count need not fit the dtype.
        total = total.astype(dtypes.UINT64 if x.dtype in dtypes.UNSIGNED else INT64)
    count = sizes.product(x.shape[axis] for axis in axes)
    return (total / (sizes.maximum(count, least_count) if least_count else count)).astype(x.dtype)


def _any(x: Value, axes: Sequence[int]) -> Value:
    truths = x.astype(BOOL)
    if all(sizes.is_less(0, x.shape[axis]) for axis in axes):
        return build.reduce(truths, axes, "max")
    return build.reduce(truths.astype(INT64), axes, "sum") > 0


def _define_reduction(
    name: str,
    allowed: tuple[DType, ...],
    summary: str,
    reduce: Callable[[Value, Sequence[int]], Value],
) -> None:
    def whole(input: Value) -> Value:
        return reduce(input, range(input.ndim)).reshape((1,))

    def along_axis(input: Value, axis: int) -> Value:
        return reduce(input, [checks.axis(input, axis)])

    whole.__doc__, along_axis.__doc__ = f"{summary}, with shape `[1]`.", f"{summary} along `axis`."
    operation(allowed, name)(whole)
    operation(allowed, f"{name}_dim")(along_axis)


_define_reduction("sum", NUMBERS, "The sum", functools.partial(build.reduce, kind="sum"))
_define_reduction("prod", NUMBERS, "The product", functools.partial(build.reduce, kind="prod"))
_define_reduction(
    "max", NUMBERS, "The largest element", functools.partial(build.reduce, kind="max")
)
_define_reduction(
    "min", NUMBERS, "The smallest element", functools.partial(build.reduce, kind="min")
)
_define_reduction("mean", NUMBERS, "The mean (of integers, rounded toward zero)", mean)
_define_reduction(
    "max_abs", NUMBERS, "The largest magnitude", lambda x, a: build.reduce(abs(x), a, "max")
)
_define_reduction("any", ALL, "Whether any element is not zero", _any)
_define_reduction("all", ALL, "Whether no element is zero", lambda x, a: ~_any(~x.astype(BOOL), a))


@operation(NUMBERS)
def sum_dims(input: Value, axes: Sequence[int]) -> Value:
    """The sum along each of `axes`."""
    chosen = sorted({checks.axis(input, axis) for axis in checks.listed(axes)})
    return build.reduce(input, chosen, "sum") if chosen else input


def _define_extremum(kind: str, superlative: str) -> None:
    def position(input: Value, axis: int, *, dtype: DTypeLike = "int64") -> Value:
        axis = checks.axis(input, axis)
        found = build.reduce(input, [axis], f"arg{kind}")
        return checks.as_indices(found, input.shape[axis], dtype)

    def both(tensor: Value, dim: int, *, dtype: DTypeLike = "int64") -> tuple[Value, Value]:
        values = build.reduce(tensor, [checks.axis(tensor, dim)], kind)
        return values, position(tensor, dim, dtype=dtype)

    position.__doc__ = f"The index of the first {superlative} element along `axis`."
    both.__doc__ = f"The {superlative} element along `dim`, and its first index."
    operation(NUMBERS, f"arg_{kind}", f"arg{kind}")(position)
    operation(NUMBERS, f"{kind}_dim_with_indices")(both)


_define_extremum("max", "largest")
_define_extremum("min", "smallest")


def _define_scan(kind: str, noun: str) -> None:
    def scan(input: Value, axis: int) -> Value:
        return build.scan(input, checks.axis(input, axis), kind)

    scan.__doc__ = f"The inclusive running {noun} along `axis`."
    operation(NUMBERS, f"cum_{kind}", f"cum{kind}")(scan)


_define_scan("sum", "sum")
_define_scan("prod", "product")
_define_scan("max", "maximum")
_define_scan("min", "minimum")


@operation(NUMBERS)
def sort_with_indices(
    input: Value, dim: int, descending: bool = False, *, dtype: DTypeLike = "int64"
) -> tuple[Value, Value]:
    """A stable sort along `dim`, and where each element came from. NaN counts as the largest."""
    axis = checks.axis(input, dim)
    values, order = build.sort(input, axis, descending=checks.flag(descending, "descending"))
    return values, checks.as_indices(order, input.shape[axis], dtype)


@operation(NUMBERS)
def sort(input: Value, dim: int, descending: bool = False) -> Value:
    """Sorts along `dim`. NaN counts as the largest."""
    return sort_with_indices(input, dim, descending)[0]


@operation(NUMBERS, "arg_sort", "argsort")
def arg_sort(
    input: Value, dim: int, descending: bool = False, *, dtype: DTypeLike = "int64"
) -> Value:
    """The indices of a stable sort along `dim`."""
    return sort_with_indices(input, dim, descending, dtype=dtype)[1]


@operation(NUMBERS)
def topk_with_indices(
    tensor: Value, dim: int, k: Size, *, dtype: DTypeLike = "int64"
) -> tuple[Value, Value]:
    """The `k` largest elements along `dim`, largest first, and their indices, lowest tie first."""
    axis, count = checks.axis(tensor, dim), checks.size(k, "k")
    size = tensor.shape[axis]
    guards.require(count, "<=", size, f"cannot take the top {count} of {size} elements")
    values, order = (
        build.narrow(y, axis, 0, count) for y in build.sort(tensor, axis, descending=True)
    )
    return values, checks.as_indices(order, size, dtype)


def _count(k: Size | None, accumulator_len: Size | None) -> Size:
    match k, accumulator_len:
        case (count, None) | (None, count) if count is not None:
            return count
    raise ArgumentError("give either k or accumulator_len, which is Burn's name for it")


@operation(NUMBERS)
def topk(
    input: Value, axis: int, k: Size | None = None, *, accumulator_len: Size | None = None
) -> Value:
    """The `k` largest elements along `axis`, largest first. Burn calls `k` `accumulator_len`."""
    return topk_with_indices(input, axis, _count(k, accumulator_len))[0]


@operation(NUMBERS, "arg_topk", "argtopk")
def arg_topk(
    input: Value,
    axis: int,
    k: Size | None = None,
    *,
    accumulator_len: Size | None = None,
    dtype: DTypeLike = "int64",
) -> Value:
    """The indices of `topk`."""
    return topk_with_indices(input, axis, _count(k, accumulator_len), dtype=dtype)[1]
