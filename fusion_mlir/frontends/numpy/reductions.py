"""Reductions and scans: the ufuncs' `reduce` and `accumulate`, and the functions built on them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.errors import ArgumentError, DTypeError, ShapeError
from fusion_mlir.frontends.numpy import arguments, arithmetic, ufuncs
from fusion_mlir.frontends.numpy.arguments import array, given
from fusion_mlir.frontends.numpy.indexing import section
from fusion_mlir.frontends.numpy.table import implements
from fusion_mlir.frontends.numpy.validation import require
from fusion_mlir.ir import build, control, dtypes, guards
from fusion_mlir.ir.dtypes import BOOL, DType
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operand, Value, constant
from fusion_mlir.ops.common import pad_axis

COMBINERS: dict[np.ufunc, str] = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.fmax: "max",
    np.fmin: "min",
    np.logical_or: "max",
    np.logical_and: "min",
}
_BOOL_COMBINERS: dict[np.ufunc, str] = {
    **dict.fromkeys((np.add, np.bitwise_or), "max"),
    **dict.fromkeys((np.multiply, np.bitwise_and), "min"),
}
# Associative and commutative, so that they can be combined as a tree.
REORDERABLE: set[np.ufunc] = {np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.gcd, np.hypot}
REORDERABLE |= {np.logaddexp, np.logaddexp2, np.logical_xor, np.fmax, np.fmin}
# Other ufuncs are applied to one element after another: unrolled up to this many, else in a loop.
_MAX_UNROLLED = 256


def combiner_of(ufunc: np.ufunc, dtype: DType) -> str | None:
    """The `kind` of reduce, scan or scatter that combines as this ufunc does, if any."""
    if dtype in dtypes.COMPLEX and ufunc is not np.add:
        return None
    return (_BOOL_COMBINERS.get(ufunc) if dtype == BOOL else None) or COMBINERS.get(ufunc)


@functools.lru_cache(1024)
def _accumulator_dtype(
    ufunc: np.ufunc, source: DType, dtype: DType | None, out: DType | None
) -> DType:
    if dtype is None and out is not None and ufunc in COMBINERS and ufunc.__name__[:7] != "logical":
        return dtypes.as_dtype(np.result_type(source, out))
    return dtypes.as_dtype(arguments.checked(ufunc.reduce, np.ones(1, source), dtype=dtype).dtype)


def as_accumulator(ufunc: np.ufunc, x: Value, dtype: Any, out: Any) -> Value:
    wanted = None if dtype is None else dtypes.as_dtype(dtype)
    return array(x, _accumulator_dtype(ufunc, x.dtype, wanted, None if out is None else out.dtype))


def reduced_axes(axis: Any, x: Value) -> tuple[int, ...]:
    if x.ndim == 0 and axis in (0, -1):
        return ()
    if isinstance(axis, list):
        raise DTypeError("axis must be an integer or a tuple of integers, not a list")
    return arguments.axes(axis, x.ndim)


def squeezed(x: Value, axes: tuple[int, ...], keepdims: Any) -> Value:
    if given(keepdims) and keepdims:
        return x
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


def reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = None,
    where: Any = True,
) -> Value:
    x = as_accumulator(ufunc, array(a), dtype, out)
    axes = reduced_axes(axis, x)
    start = array(initial, x.dtype) if given(initial) else None
    identity = identity_of(ufunc, x.dtype)
    has_default = start is not None or ufunc.identity is not None
    if given(where) and where is not True:
        if identity is None or not has_default:
            raise ArgumentError(f"{ufunc.__name__} has no identity, so `where` needs `initial`")
        x = build.select(ufuncs.condition(where).broadcast_to(x.shape), x, identity)
    for each in axes:
        if not has_default:
            message = f"zero-size array to reduction {ufunc.__name__}, which has no identity"
            guards.require(1, "<=", x.shape[each], message)
        elif identity is not None and combiner_of(ufunc, x.dtype) not in ("sum", "prod"):
            x = _pad_if_empty(x, each, identity)
    if identity is None:
        if len(axes) > 1:
            raise ArgumentError(f"{ufunc.__name__} is not reorderable, so it takes one axis")
        if not axes:
            return x if start is None else ufuncs.apply(ufunc, start, x)
        return squeezed(_fold(ufunc, x, axes[0], start), axes, keepdims)
    if ufunc is np.multiply and start is not None and x.dtype in dtypes.FLOATS:
        return squeezed(_product_from(start, x, axes), axes, keepdims)
    result = _with_primitive(ufunc, x, lambda y, kind: build.reduce(y, axes, kind) if axes else y)
    if result is None:
        result = _reduce_as_tree(ufunc, x, axes, identity)
    return squeezed(result if start is None else ufuncs.apply(ufunc, start, result), axes, keepdims)


def _product_from(start: Value, x: Value, axes: tuple[int, ...]) -> Value:
    """`start` counts among the factors, as the product of the others may be out of range."""
    last = (rows := arguments.as_rows(x, axes)).ndim - 1
    product = build.reduce(pad_axis(rows, last, 1, 0, start), [last], "prod")
    return product.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def identity_of(ufunc: np.ufunc, dtype: DType) -> Value | None:
    """The identity element of a reorderable ufunc; None for any other."""
    if ufunc in (np.fmax, np.fmin) and dtype in dtypes.INEXACT:
        return constant(math.nan * (1 + 1j if dtype in dtypes.COMPLEX else 1), dtype)
    if dtype in dtypes.COMPLEX and ufunc in COMBINERS:
        part = float(dtypes.identity(COMBINERS[ufunc], dtypes.real_of(dtype)))
        return constant(complex(part, part if math.isinf(part) else 0), dtype)
    if kind := combiner_of(ufunc, dtype):
        return constant(dtypes.identity(kind, dtype), dtype)
    if ufunc in REORDERABLE:
        return build.weight(np.array(ufunc.identity).astype(dtype))
    return None


def _pad_if_empty(x: Value, axis: int, fill: Operand) -> Value:
    return pad_axis(x, axis, 0, guards.larger(1 - x.shape[axis], 0), fill)


def _with_primitive(
    ufunc: np.ufunc, x: Value, primitive: Callable[[Value, str], Value]
) -> Value | None:
    """The reduction or scan in terms of `primitive`; None if no combiner expresses it."""
    kind = combiner_of(ufunc, x.dtype)
    if kind is None:
        if x.dtype == BOOL and ufunc in (np.logical_xor, np.bitwise_xor):
            return (primitive(x.astype(dtypes.UINT8), "sum") & 1).astype(BOOL)
        return None
    if ufunc in (np.fmax, np.fmin) and x.dtype in dtypes.FLOATS:
        absent = arithmetic.isnan(x)
        extreme = primitive(build.select(absent, dtypes.identity(kind, x.dtype), x), kind)
        return build.select(primitive(absent, "min"), math.nan, extreme)
    return primitive(x, kind)


def _reduce_as_tree(ufunc: np.ufunc, x: Value, axes: tuple[int, ...], identity: Value) -> Value:
    for axis in axes:
        if (length := guards.fixed(x.shape[axis])) is None:
            x, length = _fold(ufunc, x, axis, None), 1
        while length > 1:
            x, length = pad_axis(x, axis, 0, length % 2, identity), (length + 1) // 2
            x = ufuncs.apply(ufunc, *(build.narrow(x, axis, at, length) for at in (0, length)))
    return ufuncs.apply(ufunc, identity, x)


def in_order(count: Size, initial: Value, step: Callable[[Size, Value], Value]) -> Value:
    """Repeats `value = step(index, value)`."""
    if isinstance(count, int) and count <= _MAX_UNROLLED:
        return functools.reduce(lambda value, index: step(index, value), range(count), initial)
    return control.for_loop(count, [initial], lambda index, value: [step(index, value)])[0]


def _fold(ufunc: np.ufunc, x: Value, axis: int, start: Value | None) -> Value:
    """A left fold, from `start` or else from the first element."""
    if start is None:
        x = _pad_if_empty(x, axis, 0)  # A size from data may be 0 until its check has failed.
        start, x = build.narrow(x, axis, 0, 1), build.narrow(x, axis, 1, x.shape[axis] - 1)
    return in_order(
        x.shape[axis],
        start.broadcast_to(replace(x.shape, axis, 1)),
        lambda index, total: ufuncs.apply(ufunc, total, build.narrow(x, axis, index, 1)),
    )


def _running_fold(ufunc: np.ufunc, x: Value, axis: int) -> Value:
    combine, length = functools.partial(ufuncs.apply, ufunc), x.shape[axis]
    if isinstance(length, int) and length <= _MAX_UNROLLED:
        items = (build.narrow(x, axis, index, 1) for index in range(length))
        return build.concat([*itertools.accumulate(items, combine)], axis)

    def step(index: Size, totals: Value) -> Value:
        total = combine(build.narrow(totals, axis, index, 1), build.narrow(x, axis, index + 1, 1))
        return build.update_slice(totals, total, replace((0,) * x.ndim, axis, index + 1))

    return in_order(length - 1, x, step)


def accumulate(ufunc: np.ufunc, a: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Value:
    x = as_accumulator(ufunc, array(a), dtype, out)
    if x.ndim == 0:
        raise DTypeError("cannot accumulate on a scalar")
    axis = arguments.axis(axis, x.ndim)
    result = _with_primitive(ufunc, x, lambda y, kind: build.scan(y, axis, kind))
    if result is not None or x.shape[axis] == 0:
        return x if result is None else result
    is_reorderable = ufunc in REORDERABLE or ufunc in COMBINERS
    if not is_reorderable or (length := guards.fixed(x.shape[axis])) is None:
        return _running_fold(ufunc, x, axis)
    stride = 1  # A Hillis-Steele scan: each round doubles the stride.
    while stride < length:
        joined = ufuncs.apply(ufunc, section(x, axis, 0, -stride), section(x, axis, stride, None))
        x, stride = build.concat([section(x, axis, 0, stride), joined], axis), 2 * stride
    return x


def _without_nan(a: Any, fill: dtypes.Number) -> Value:
    x = array(a)
    return build.select(arithmetic.isnan(x), fill, x) if x.dtype in dtypes.INEXACT else x


def _register_total(name: str, ufunc: np.ufunc, prepare: Callable[[Any], Value]) -> None:
    @implements(name)
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = True,
    ) -> Value:
        return reduce(ufunc, prepare(a), axis, dtype, out, keepdims, initial, where)

    @implements(name.replace("sum", "cumsum").replace("prod", "cumprod"))
    def running(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Value:
        return accumulate(ufunc, *arguments.array_and_axis(prepare(a), axis), dtype, out)


def _register_cumulative(name: str, ufunc: np.ufunc) -> None:
    @implements(name)
    def running(
        x: Any,
        *,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        include_initial: Any = False,
    ) -> Value:
        value = array(x)
        if axis is None and value.ndim > 1:
            raise ArgumentError("an array of more than one dimension needs `axis`")
        value, axis = arguments.array_and_axis(value, axis)
        totals = accumulate(ufunc, value, axis, dtype, out)
        return pad_axis(totals, axis, int(bool(include_initial)), 0, ufunc.identity)


def _register_extreme(ufunc: np.ufunc, *names: str) -> None:
    @implements(*names)
    def extreme(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = True,
    ) -> Value:
        return reduce(ufunc, a, axis, None, None, keepdims, initial, where)


def _register_truth(name: str, ufunc: np.ufunc) -> None:
    @implements(name)
    def truth(
        a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
    ) -> Value:
        return reduce(ufunc, a, axis, BOOL, None, keepdims, None, where)


def _position_of(x: Value, axes: tuple[int, ...], kind: str) -> Value:
    if not x.is_complex:
        return build.reduce(x, axes, kind)
    extreme = reduce(np.maximum if kind == "argmax" else np.minimum, x, axes, keepdims=True)
    return build.reduce(x.equals(extreme) | arithmetic.isnan(x), axes, "argmax")


def _register_position(name: str, kind: str) -> None:
    @implements(name)
    def position(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Value:
        x = array(a)
        axes = reduced_axes(axis if axis is None else arguments.integer(axis), x)
        if not axes:
            return constant(0, dtypes.INT64)
        if any(x.shape[each] == 0 for each in axes):
            raise ShapeError(f"attempt to get {kind} of an empty sequence")
        if name == kind or x.dtype not in dtypes.INEXACT:
            return squeezed(_position_of(x, axes, kind), axes, keepdims)
        last = dtypes.identity(kind, dtypes.real_of(x.dtype))
        found = _position_of(_without_nan(x, last), axes, kind)
        present = build.reduce(~arithmetic.isnan(x), axes, "max")
        return squeezed(require(present, found, "All-NaN slice encountered"), axes, keepdims)


@implements("count_nonzero")
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Value:
    return reduce(np.add, array(a, BOOL), axis, keepdims=keepdims)


@implements("ptp")
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Value:
    x = array(a)
    ends = (reduce(ufunc, x, axis, keepdims=keepdims) for ufunc in (np.maximum, np.minimum))
    return ufuncs.apply(np.subtract, *ends)


_register_total("sum", np.add, array)
_register_total("prod", np.multiply, array)
_register_total("nansum", np.add, lambda a: _without_nan(a, 0))
_register_total("nanprod", np.multiply, lambda a: _without_nan(a, 1))
_register_cumulative("cumulative_sum", np.add)
_register_cumulative("cumulative_prod", np.multiply)
_register_extreme(np.maximum, "max", "amax")
_register_extreme(np.minimum, "min", "amin")
_register_extreme(np.fmax, "nanmax")
_register_extreme(np.fmin, "nanmin")
_register_truth("any", np.logical_or)
_register_truth("all", np.logical_and)
for _kind in ("argmax", "argmin"):
    _register_position(_kind, _kind)
    _register_position(f"nan{_kind}", _kind)
