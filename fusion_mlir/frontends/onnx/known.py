"""Constant propagation: the values of small tensors that depend only on constants and shapes.

It evaluates the recorded primitives, so any operator may take part in computing a shape. An array
that holds a symbolic size has the dtype `object`.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import ArgumentError, DTypeError, ShapeError
from fusion_mlir.frontends.numpy import extents
from fusion_mlir.frontends.onnx import symbolic
from fusion_mlir.frontends.onnx.symbolic import NotFoldableError, Ratio
from fusion_mlir.ir import build, dtypes, folding
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.primitives import PRIMITIVES, Family
from fusion_mlir.ir.sizes import Expr, Size
from fusion_mlir.ir.values import Operation, Value, constant

Array: TypeAlias = NDArray[Any]
# A list of integers: an input in later opsets, and an attribute in earlier ones.
Ints: TypeAlias = Value | Sequence[int]

# Exporters write "to the end" or "all" as the largest integer of 32 or 64 bits, or one near it.
NO_LIMIT = (1 << 31) - 2

_MAX_ELEMENTS = 1 << 14
_cache: weakref.WeakKeyDictionary[Value, Array | None] = weakref.WeakKeyDictionary()

_COMBINERS = {"sum": "add", "prod": "mul", "min": "min", "max": "max"}


class NotConstantError(ArgumentError):
    """A value that decides a shape, or which nodes run, is not known until the call."""

    def __init__(self, role: str, value: Value) -> None:
        super().__init__(f"{role} must be known at compile time")
        self.role, self.value = role, value


def constant_value(x: Value) -> Array | None:
    """The elements of `x`, or None if they are not known at compile time."""
    pending = [x]
    while pending:
        value = pending[-1]
        if value in _cache:
            pending.pop()
        elif not isinstance(value.size, int) or value.size > _MAX_ELEMENTS:
            _cache[value] = None
        elif (op := value.defining_op) is None:
            _cache[value] = value.data
        elif op.is_control:
            _cache[value] = None
        elif missing := [each for each in op.inputs if each not in _cache]:
            pending += missing
        else:
            _cache[value] = _result(op)
    return _cache[x]


def _result(op: Operation) -> Array | None:
    operands = [array for x in op.inputs if (array := _cache[x]) is not None]
    if len(operands) < len(op.inputs):
        return _short_circuit(op)
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(_evaluate(op, operands))
    except (NotFoldableError, OverflowError):
        return None
    if result.dtype == object and _is_symbolic(result):
        return result
    try:
        return result.astype(op.result_types[0].dtype)
    except OverflowError:
        return None


def _short_circuit(op: Operation) -> Array | None:
    """A result that an unknown operand cannot change, as in the sign tests of a floor division."""
    first, *others = (_cache[x] for x in op.inputs)
    if op.name == "select" and first is not None and first.all() == first.any():
        return others[0 if first.all() else 1]
    if op.name in ("and", "or") and op.result_types[0].dtype == dtypes.BOOL:
        given = (x for x in (first, *others) if x is not None)
        return next((x for x in given if (x == (op.name == "or")).all()), None)
    return None


def _is_symbolic(array: Array) -> bool:
    return array.dtype == object and any(isinstance(x, Expr | Ratio) for x in array.flat)


def _evaluate(op: Operation, operands: list[Array]) -> Any:
    [spec, *_], attributes = op.result_types, op.attributes
    shape: Any = spec.shape
    if not all(isinstance(size, int) for size in shape):
        raise NotFoldableError
    match op.name, operands:
        case "constant", []:
            return attributes["value"].scalar
        case "size", []:
            return np.array(attributes["value"], object)
        case "iota", []:
            return np.arange(shape[0])
        case "reshape", [x]:
            return x.reshape(shape)
        case "permute", [x]:
            return x.transpose(attributes["axes"])
        case "broadcast", [x]:
            return np.broadcast_to(x, shape)
        case "slice", [x] if not attributes.symbols:
            axes = zip(attributes["starts"], shape, attributes["steps"], strict=True)
            return x[np.ix_(*(start + np.arange(n) * stride for start, n, stride in axes))]
        case "concat", _:
            return np.concatenate(operands, attributes["axis"])
        case "pad", [x, fill] if not attributes.symbols and not any(attributes["interior"]):
            padded = np.full(shape, fill[()], np.result_type(x, fill))
            padded[
                tuple(slice(a, a + n) for a, n in zip(attributes["low"], x.shape, strict=True))
            ] = x
            return padded
        case "gather", [x, indices] if _are_in_bounds(indices, x.shape[attributes["axis"]]):
            return np.take_along_axis(x, indices, attributes["axis"])
        case "select", _:
            return np.where(*operands)
        case "reduce", [x] if attributes["kind"] in _COMBINERS and x.size:
            rows = np.moveaxis(x, attributes["axes"], range(len(attributes["axes"])))
            wide = dtypes.accumulator(spec.dtype)
            rows = rows.reshape(-1, math.prod(shape)).astype(object if x.dtype == object else wide)
            name = _COMBINERS[attributes["kind"]]
            if x.dtype != object:  # Along contiguous rows, NumPy's sum is pairwise.
                return folding.UFUNCS[name].reduce(rows.T.copy(), 1).reshape(shape)
            combine = functools.partial(_elementwise, name, wide, wide)
            return functools.reduce(combine, rows).reshape(shape)
        case name, _ if PRIMITIVES[name].family is Family.ELEMENTWISE:
            return _elementwise(name, op.inputs[0].dtype, spec.dtype, *operands)
    raise NotFoldableError


def _are_in_bounds(indices: Array, size: int) -> bool:
    return indices.dtype != object and bool(((indices >= 0) & (indices < size)).all())


def _elementwise(name: str, source: DType, result: DType, *operands: Array) -> Any:
    if any(each.dtype == object for each in operands):
        rule = functools.partial(symbolic.apply, name, source, result)
        return np.frompyfunc(rule, len(operands), 1)(*(each.astype(object) for each in operands))
    if (array := folding.fold(name, operands, result, exact=False)) is None:
        raise NotFoldableError
    return array


def hidden(x: Value) -> Value:
    """`x`, which from now on counts as unknown."""
    _cache[x] = None
    return x


def folded(x: Value) -> Value:
    """`x` as a weight, a literal or a size, if it is known to be one."""
    array = None if x.defining_op is None else constant_value(x)
    if array is None:
        return x
    if array.dtype != object:
        return build.weight(array)
    if x.size == 1 and isinstance(size := array.item(), Expr):
        return constant(size, x.dtype).reshape(x.shape)
    return x


def numbers(x: Value, role: str) -> list[Any]:
    """The elements of `x`, none of them symbolic."""
    array = constant_value(x)
    if array is None or array.dtype == object:
        raise NotConstantError(role, x)
    return list(array.ravel().tolist())


def sizes(x: Ints, role: str) -> list[Size]:
    """The whole numbers in `x`, which may be symbolic."""
    if not isinstance(x, Value):
        return list(x)
    if x.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"{role} must hold integers, not {x.dtype}")
    if (array := constant_value(x)) is None:
        raise NotConstantError(role, x)
    return list(array.ravel().tolist())


def sizes_or_values(x: Ints, role: str) -> list[Size | Value]:
    """`sizes`, with an int64 of rank 0 for each that is not known until the call."""
    if not isinstance(x, Value) or x.dtype not in dtypes.INTEGERS or constant_value(x) is not None:
        return [*sizes(x, role)]
    count = static_size(x.size, f"the length of {role}")
    elements = [x] if count == 1 else [component(x.reshape([count]), n) for n in range(count)]
    return [
        extents.as_int64(each) if constant_value(each) is None else sizes(each, role)[0]
        for each in elements
    ]


def component(x: Value, position: int) -> Value:
    """`x[..., position, None]`. It looks through a concat, whose other parts may be unknown."""
    last = x.ndim - 1
    while (op := x.defining_op) and op.name == "concat" and op.attributes["axis"] == last:
        first, second = op.inputs
        if not isinstance(count := first.shape[last], int):
            break
        x, position = (first, position) if position < count else (second, position - count)
    return x if x.shape[last] == 1 else build.narrow(x, last, position, 1)


def size_or_value(x: Value, role: str) -> Size | Value:
    return sizes_or_values(scalar(x, role), role)[0]


def lengths(x: Ints, role: str) -> list[Size]:
    """`sizes`, which may come from the data, and are then checked not to be negative."""
    message = f"{role} cannot be negative"
    found = sizes_or_values(x, role)
    return [extents.as_size(each, message) if isinstance(each, Value) else each for each in found]


def integers(x: Ints, role: str) -> list[int]:
    sizes(x, role)
    return numbers(x, role) if isinstance(x, Value) else list(x)


def scalar(x: Value, role: str) -> Value:
    """`x` with rank 0. Exporters often write a scalar as a vector of one element."""
    if x.size != 1:
        raise ShapeError(f"{role} must be one number, not of shape {x.shape}")
    return x.reshape(())


def number(x: Value, role: str) -> Any:
    return numbers(scalar(x, role), role)[0]


def size(x: Value, role: str) -> Size:
    return sizes(scalar(x, role), role)[0]


def static_size(length: Size, role: str) -> int:
    """A size that must not be symbolic, because the graph's structure depends on it."""
    if not isinstance(length, int):
        raise NotConstantError(role, constant(length, dtypes.INT64))
    return length
