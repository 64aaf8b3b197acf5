"""What small values hold, where that follows from constants and shapes alone.

It is worked out from the recorded primitives, so any operator may take part in computing a shape.
An array with a symbolic size in it holds Python objects.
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
from fusion_mlir.frontends.onnx import symbolic
from fusion_mlir.frontends.onnx.symbolic import Ratio, UnknownError
from fusion_mlir.ir import build, dtypes, folding
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.primitives import PRIMITIVES, Family
from fusion_mlir.ir.sizes import Expr, Size
from fusion_mlir.ir.values import Operation, Value, constant

Array: TypeAlias = NDArray[Any]
# An input, or the attribute that it was in an earlier opset.
Listed: TypeAlias = Value | Sequence[int]

_MOST_ELEMENTS = 1 << 14
_contents: weakref.WeakKeyDictionary[Value, Array | None] = weakref.WeakKeyDictionary()

_COMBINING = {"sum": "add", "prod": "mul", "min": "min", "max": "max"}


class NotKnownError(ArgumentError):
    """A value that decides a shape, or which nodes run, is not known until the call."""

    def __init__(self, role: str, value: Value) -> None:
        super().__init__(f"{role} must be known at compile time")
        self.value = value


def contents(x: Value) -> Array | None:
    pending = [x]
    while pending:
        value = pending[-1]
        if value in _contents:
            pending.pop()
        elif not isinstance(value.size, int) or value.size > _MOST_ELEMENTS:
            _contents[value] = None
        elif (step := value.defining_op) is None:
            _contents[value] = value.data
        elif missing := [each for each in step.inputs if each not in _contents]:
            pending += missing
        else:
            _contents[value] = _result(step)
    return _contents[x]


def _result(step: Operation) -> Array | None:
    operands = [array for x in step.inputs if (array := _contents[x]) is not None]
    if len(operands) < len(step.inputs):
        return _foregone(step)
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(_evaluate(step, operands))
    except (UnknownError, OverflowError):
        return None
    if result.dtype == object and _is_symbolic(result):
        return result
    try:
        return result.astype(step.result_types[0].dtype)
    except OverflowError:
        return None


def _foregone(step: Operation) -> Array | None:
    """A result that an unknown operand cannot change, as in the sign tests of a floor division."""
    first, *others = (_contents[x] for x in step.inputs)
    if step.name == "select" and first is not None and first.all() == first.any():
        return others[0 if first.all() else 1]
    if step.name in ("and", "or") and step.result_types[0].dtype == dtypes.BOOL:
        given = (x for x in (first, *others) if x is not None)
        return next((x for x in given if (x == (step.name == "or")).all()), None)
    return None


def _is_symbolic(array: Array) -> bool:
    return array.dtype == object and any(isinstance(x, Expr | Ratio) for x in array.flat)


def _evaluate(step: Operation, operands: list[Array]) -> Any:
    [spec, *_], options = step.result_types, step.attributes
    shape: Any = spec.shape
    if not all(isinstance(size, int) for size in shape):
        raise UnknownError
    match step.name, operands:
        case "constant", []:
            return options["value"].scalar
        case "size", []:
            return np.array(options["value"], object)
        case "iota", []:
            return np.arange(shape[0])
        case "reshape", [x]:
            return x.reshape(shape)
        case "permute", [x]:
            return x.transpose(options["axes"])
        case "broadcast", [x]:
            return np.broadcast_to(x, shape)
        case "slice", [x] if not options.symbols:
            axes = zip(options["starts"], shape, options["steps"], strict=True)
            return x[np.ix_(*(start + np.arange(n) * stride for start, n, stride in axes))]
        case "concat", _:
            return np.concatenate(operands, options["axis"])
        case "pad", [x, fill] if not options.symbols and not any(options["interior"]):
            padded = np.full(shape, fill[()], np.result_type(x, fill))
            padded[tuple(slice(a, a + n) for a, n in zip(options["low"], x.shape, strict=True))] = x
            return padded
        case "gather", [x, indices] if _are_within(indices, x.shape[options["axis"]]):
            return np.take_along_axis(x, indices, options["axis"])
        case "select", _:
            return np.where(*operands)
        case "reduce", [x] if options["kind"] in _COMBINING and x.size:
            rows = np.moveaxis(x, options["axes"], range(len(options["axes"])))
            wide = dtypes.accumulator(spec.dtype)
            rows = rows.reshape(-1, math.prod(shape)).astype(object if x.dtype == object else wide)
            name = _COMBINING[options["kind"]]
            if x.dtype != object:  # Along contiguous rows, NumPy's sum is pairwise.
                return folding.UFUNCS[name].reduce(rows.T.copy(), 1).reshape(shape)
            combine = functools.partial(_elementwise, name, wide, wide)
            return functools.reduce(combine, rows).reshape(shape)
        case name, _ if PRIMITIVES[name].family is Family.ELEMENTWISE:
            return _elementwise(name, step.inputs[0].dtype, spec.dtype, *operands)
    raise UnknownError


def _are_within(indices: Array, size: int) -> bool:
    return indices.dtype != object and bool(((indices >= 0) & (indices < size)).all())


def _elementwise(name: str, source: DType, result: DType, *operands: Array) -> Any:
    if any(each.dtype == object for each in operands):
        rule = functools.partial(symbolic.apply, name, source, result)
        return np.frompyfunc(rule, len(operands), 1)(*(each.astype(object) for each in operands))
    if (array := folding.fold(name, operands, result, exact=False)) is None:
        raise UnknownError
    return array


def folded(x: Value) -> Value:
    """`x` as a weight, a literal or a size, if it is known to be one."""
    array = None if x.defining_op is None else contents(x)
    if array is None:
        return x
    if array.dtype != object:
        return build.weight(array)
    if x.size == 1 and isinstance(size := array.item(), Expr):
        return constant(size, x.dtype).reshape(x.shape)
    return x


def numbers(x: Value, role: str) -> list[Any]:
    """The elements of `x`, none of them symbolic."""
    array = contents(x)
    if array is None or array.dtype == object:
        raise NotKnownError(role, x)
    return list(array.ravel().tolist())


def sizes(x: Listed, role: str) -> list[Size]:
    """The whole numbers in `x`, which may be symbolic."""
    if not isinstance(x, Value):
        return list(x)
    if x.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"{role} must hold integers, not {x.dtype}")
    if (array := contents(x)) is None:
        raise NotKnownError(role, x)
    return list(array.ravel().tolist())


def integers(x: Listed, role: str) -> list[int]:
    sizes(x, role)
    return numbers(x, role) if isinstance(x, Value) else list(x)


def scalar(x: Value, role: str) -> Value:
    """Exporters write a vector of one element as often as a tensor of rank 0."""
    if x.size != 1:
        raise ShapeError(f"{role} must be one number, not of shape {x.shape}")
    return x.reshape(())


def number(x: Value, role: str) -> Any:
    return numbers(scalar(x, role), role)[0]


def size(x: Value, role: str) -> Size:
    return sizes(scalar(x, role), role)[0]


def fixed(length: Size, role: str) -> int:
    """A size that the structure of the recording depends on."""
    if not isinstance(length, int):
        raise NotKnownError(role, constant(length, dtypes.INT64))
    return length
