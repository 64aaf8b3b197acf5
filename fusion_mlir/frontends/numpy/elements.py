"""Element-wise functions that are not ufuncs."""

from __future__ import annotations

import functools
import math
from typing import Any

import ml_dtypes
import numpy as np

from fusion_mlir.autodiff.composites import partials_of
from fusion_mlir.errors import ArgumentError, DTypeError
from fusion_mlir.frontends.numpy import arguments, keys
from fusion_mlir.frontends.numpy.arguments import array, given
from fusion_mlir.frontends.numpy.arithmetic import isnan
from fusion_mlir.frontends.numpy.indexing import index
from fusion_mlir.frontends.numpy.reductions import reduce
from fusion_mlir.frontends.numpy.table import AliasedResult, Aliasing, implements
from fusion_mlir.frontends.numpy.ufuncs import apply, stored
from fusion_mlir.ir import bounds, build, dtypes, guards, sizes
from fusion_mlir.ir.dtypes import BOOL, FLOATS, INTEGERS
from fusion_mlir.ir.values import Value, elementwise, from_parts


@implements("where", aliasing=Aliasing.ARRAY, elementwise=True)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    mask = array(condition, BOOL)
    if x is None and y is None:
        return tuple(keys.nonzero(mask))
    if x is None or y is None:
        raise ArgumentError("either both or neither of x and y should be given")
    return build.select(mask, *_choices(x, y))


def _choices(*given: Any) -> list[Value]:
    """In their common dtype. Unlike in a ufunc, a Python integer that does not fit wraps."""
    choices = [arguments.operand(each) for each in given]
    dtype = arguments.result_type(*choices)
    return [array(x).astype(dtype) if dtype in INTEGERS else array(x, dtype) for x in choices]


@implements("select", aliasing=Aliasing.ARRAY)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Value:
    masks = [array(each) for each in condlist]
    *choices, result = _choices(*choicelist, default)
    if len(masks) != len(choices) or not masks:
        raise ArgumentError("select needs as many choices as conditions, and at least one")
    if any(mask.dtype != BOOL for mask in masks):
        raise DTypeError("every condition must be a boolean array")
    for mask, choice in zip(masks[::-1], choices[::-1], strict=True):
        result = build.select(mask, choice, result)
    return result


@implements("clip", elementwise=True)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    dtype: Any = None,
    casting: Any = "same_kind",
    where: Any = True,
) -> Value:
    x, low, high = array(a), a_min if given(a_min) else min, a_max if given(a_max) else max
    if x.dtype in INTEGERS:  # A Python integer beyond the dtype's range is no bound at all.
        if arguments.weak_type(low) is int and low <= dtypes.lowest(x.dtype):
            low = None
        if arguments.weak_type(high) is int and high >= dtypes.highest(x.dtype):
            high = None
    bounds = {name: bound for name, bound in (("max", low), ("min", high)) if given(bound)}
    x, *limits = arguments.promoted(x, *bounds.values())
    for name, limit in zip(bounds, limits, strict=True):
        x = apply(np.maximum if name == "max" else np.minimum, x, limit)
    if dtype is not None:
        arguments.check_cast(x.dtype, dtypes.as_dtype(dtype), casting)
    return stored(array(x, dtype), out, where, casting)


@implements("round", "around", elementwise=True)
def round_(a: Any, decimals: Any = 0, out: Any = None) -> Value:
    x, digits = array(a), arguments.integer(decimals)
    if x.dtype in INTEGERS and digits >= 0:
        return x
    if x.is_complex:
        return from_parts(round_(x.real, digits), round_(x.imag, digits))
    if digits == 0:
        return apply(np.rint, x)
    scale = 10.0 ** abs(digits) if abs(digits) <= 308 else math.inf
    there, back = (np.multiply, np.divide) if digits > 0 else (np.divide, np.multiply)
    return array(apply(back, apply(np.rint, apply(there, x, scale)), scale), x.dtype)


@implements("fix", elementwise=True)
def fix(x: Any, out: Any = None) -> Value:
    return apply(np.trunc, x)


@implements("nan_to_num", elementwise=True)
def nan_to_num(
    x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Value | AliasedResult:
    value = array(x)
    if value.is_complex:
        parts = (nan_to_num(part, True, nan, posinf, neginf) for part in (value.real, value.imag))
        value = from_parts(*map(array, parts))
    elif value.dtype in FLOATS:
        largest = float(ml_dtypes.finfo(value.dtype).max)
        fills = (
            (isnan(value), nan),
            (value.equals(math.inf), largest if posinf is None else posinf),
            (value.equals(-math.inf), -largest if neginf is None else neginf),
        )
        for mask, fill in fills:
            value = build.select(mask, array(fill, value.dtype), value)
    is_scalar = arguments.weak_type(x) or arguments.is_numpy_scalar(x)
    is_array = not (is_scalar or isinstance(x, list | tuple))
    if copy is False and not is_array:
        raise ArgumentError("only an array can be changed with copy=False")
    return AliasedResult(value, Aliasing.IN_PLACE) if is_array and not copy else value


def _signed(x: Any) -> Value:
    if (value := arguments.inexact(x)).is_complex:
        raise DTypeError("a complex infinity has no sign")
    return value


@implements("isposinf", elementwise=True)
def isposinf(x: Any, out: Any = None) -> Value:
    return _signed(x).equals(math.inf)


@implements("isneginf", elementwise=True)
def isneginf(x: Any, out: Any = None) -> Value:
    return _signed(x).equals(-math.inf)


@implements("isreal", elementwise=True)
def isreal(x: Any) -> Value:
    return array(x).imag.equals(0)


@implements("iscomplex", elementwise=True)
def iscomplex(x: Any) -> Value:
    return ~isreal(x)


@implements("sinc", elementwise=True)
def sinc(x: Any) -> Value:
    return _sin_over_angle(apply(np.multiply, array(x), math.pi))


def _sin_over_angle(angle: Value) -> Value:
    return build.select(angle.equals(0), 1, elementwise("sin", angle) / angle)


@partials_of(_sin_over_angle)
def _sin_over_angle_partials(result: Value, angle: Value) -> list[Value]:
    # Near 0 the closed form cancels. Nine terms of the Taylor series reach float64's precision.
    series, square = build.full(angle.shape, 0, angle.dtype), angle * angle
    for n in range(9, 0, -1):
        series = series * square + (-1) ** n * 2 * n / math.factorial(2 * n + 1)
    closed_form = (elementwise("cos", angle) - result) / angle
    return [build.select(abs(angle) < 1, series * angle, closed_form)]


@implements("isclose", elementwise=True)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Value:
    reference, rtol, atol = map(arguments.operand, (b, rtol, atol))
    if isinstance(reference, Value):
        reference = arguments.cast(reference, arguments.result_type(reference, 1.0))
        tolerance = apply(np.add, atol, apply(np.multiply, rtol, abs(reference)))
    else:
        reference = reference * 1.0
        if arguments.weak_type(rtol) and arguments.weak_type(atol):
            tolerance = atol + rtol * abs(reference)
        else:
            tolerance = apply(np.add, atol, apply(np.multiply, rtol, abs(reference)))
    near = apply(np.less_equal, abs(apply(np.subtract, a, reference)), tolerance)
    close = (near & apply(np.isfinite, reference)) | apply(np.equal, a, reference)
    return close | (isnan(array(a)) & isnan(array(b))) if equal_nan else close


@implements("allclose")
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Value:
    return reduce(np.logical_and, isclose(a, b, rtol, atol, equal_nan), None)


@implements("array_equal")
def array_equal(a1: Any, a2: Any, equal_nan: Any = False) -> Value | bool:
    x, y = array(a1), array(a2)
    pairs = zip(x.shape, y.shape, strict=False)
    if x.ndim != y.ndim or any(guards.decide(one, "==", other) is False for one, other in pairs):
        return False
    same_shape = None
    if bounds.from_data(*x.shape, *y.shape) and x.shape != y.shape:
        pairs = zip(x.shape, y.shape, strict=True)
        same_shape = functools.reduce(Value.__and__, (array(a).equals(array(b)) for a, b in pairs))
        shared = tuple(map(sizes.minimum, x.shape, y.shape))
        x, y = (build.slice_(each, [0] * x.ndim, shared) for each in (x, y))
    equal = apply(np.equal, x, y)
    found = reduce(np.logical_and, equal | (isnan(x) & isnan(y)) if equal_nan else equal, None)
    return found if same_shape is None else found & same_shape


@implements("polyval")
def polyval(p: Any, x: Any) -> Value:
    coefficients, point = array(p), array(x)
    terms = (
        index(coefficients, i)
        for i in range(arguments.static_size(coefficients.shape[0], "polyval"))
    )
    return functools.reduce(
        lambda total, term: apply(np.add, apply(np.multiply, total, point), term),
        terms,
        build.full(point.shape, 0, point.dtype),
    )
