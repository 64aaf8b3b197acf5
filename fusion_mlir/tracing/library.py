"""Calls from traced code into pure libraries.

NumPy records its work on tensors, and a function of traced numbers is replayed on the host. The
standard library just runs, since all that it is given is a copy or a stand-in.
"""

from __future__ import annotations

import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.frontends.numpy import FUNCTIONS
from fusion_mlir.frontends.numpy.table import find_scipy_function
from fusion_mlir.ir import pytree
from fusion_mlir.tensor import dispatch
from fusion_mlir.tensor.batches import UnknownValue
from fusion_mlir.tensor.masked import Masked
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import (
    array_likes,
    containers,
    context,
    equivalents,
    numbers,
    provenance,
    python_arithmetic,
)
from fusion_mlir.tracing.apparent_types import PureStandIn, is_instance
from fusion_mlir.tracing.context import has_leaf, is_a
from fusion_mlir.tracing.control import lists
from fusion_mlir.tracing.sequences import OpenList

# Recorded even without a tensor among their arguments, so that they fuse and take no memory.
_FILLS = (np.zeros, np.ones, np.empty, np.full)
_CONVERSIONS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)
_FROM_NUMBERS = (
    np.array, np.asarray, np.arange, np.linspace, np.eye, np.identity, np.tri,
    np.fft.fftfreq, np.fft.rfftfreq,
)  # fmt: skip
_TOLERANCES = {"rel_tol": 1e-9, "abs_tol": 0.0}  # Those of `math.isclose`.
# What these give for a list, from the array of its items.
_JOINING: dict[Any, Callable[[Any], Any]] = {
    np.stack: lambda rows: rows,
    np.concatenate: lambda rows: rows.reshape(-1, *rows.shape[2:]) if rows.ndim > 1 else None,
    np.vstack: lambda rows: (
        rows.reshape(-1, *rows.shape[2:]) if rows.ndim > 2 else rows if rows.ndim == 2 else None
    ),
    np.column_stack: lambda rows: rows.T if rows.ndim == 2 else None,
}


class Function(PureStandIn):
    """A pure function of a library, or an object such as `np.r_`."""

    __slots__ = ("_real",)

    def __init__(self, real: Any) -> None:
        self._real = real

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call(self._real, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return call(self._real.__getitem__, (numbers.concrete(key),), {})

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        return Function(value) if isinstance(value, types.BuiltinMethodType) else value


def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    trace, package = context.current(), provenance.package(function)
    if package not in (*provenance.NUMERIC_PACKAGES, "fusion_mlir") or function is math.prod:
        context.load_all(*args)  # C code such as `heapq` reads a list without calling its hooks.
        return function(*args, **kwargs)
    if function is np.isscalar:
        return is_instance(args[0], (np.generic, *np.ScalarType))
    if function is np.iterable and is_a(args[0], Tensor):
        return args[0].ndim > 0
    if function is math.isclose and len(args) == 2 and kwargs.keys() <= _TOLERANCES.keys():
        operands = *args, *(_TOLERANCES | kwargs).values()
        if (result := in_graph(python_arithmetic.isclose, operands, {})) is not None:
            return result
        if any(map(numbers.is_graph_only, operands)):
            return numbers.apply(python_arithmetic.isclose, *operands)
    if package in ("math", "cmath") and (result := in_graph(function, args, kwargs)) is not None:
        return result
    if len(args) == 1 and not kwargs and containers.is_buffered(args[0]) and function in _JOINING:
        rows = lists.as_array(args[0])
        if type(rows) is Tensor and (joined := _JOINING[function](rows)) is not None:
            numbers.require(rows.shape[0] > 0, ValueError, "need at least one array to join")
            return joined
    args = [lists.as_array(x) if containers.is_buffered(x) else x for x in args]
    args, kwargs = containers.opened((tuple(args), kwargs))
    if package == "fusion_mlir":
        return function(*args, **kwargs)
    args, kwargs = with_real_classes((args, kwargs))
    if function in _CONVERSIONS and args:
        if [*map(type, args)] == [OpenList] and not kwargs:
            return args[0].items_as_array.copy()
        args, kwargs = array_likes.read(function, args, kwargs)
    everything = args, kwargs
    has_traced, is_recordable = has_leaf(numbers.Traced, everything), function in FUNCTIONS
    is_in_graph = is_recordable and any(map(numbers.is_step_dependent, pytree.leaves(everything)))
    if is_in_graph or has_leaf(Tensor | Masked, everything):
        try:
            if is_recordable:
                return dispatch.call_function(function, args, kwargs, trace.arrays.device)
            if isinstance(ufunc := getattr(function, "__self__", function), np.ufunc):
                args = _with_lists_stacked(args, at=ufunc is not function and function == ufunc.at)
                return function(*args, **kwargs)
            return _call_unlisted(function, args, kwargs)
        except TraceError as error:
            return _call_on_values(function, *_evaluated(everything, error))
    if is_recordable and (function in _FILLS or (has_traced and function in _FROM_NUMBERS)):
        try:
            return dispatch.call_function(function, args, kwargs, trace.arrays.device)
        except TypeError:
            pass  # NumPy may have what we lack, such as a dtype of strings.
    return _call_on_values(function, args, kwargs)


def _call_on_values(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    has_traced = has_leaf(numbers.Traced, (args, kwargs))
    result = numbers.apply(function, *args, **kwargs) if has_traced else function(*args, **kwargs)
    return context.current().constant(result)


def in_graph(function: Any, args: Any, kwargs: Any) -> Any:
    """A function of `math` on an array's element, if the graph has to work it out."""
    elements = [x for x in args if type(x) is Tensor and not x._spec.shape]
    if not elements or kwargs or not context.current().options.control:
        return None
    operands = [
        numbers.of_element(x) if type(x) is Tensor and not x._spec.shape else x for x in args
    ]
    try:
        return numbers.apply(function, *operands) if all(map(numbers.is_number, operands)) else None
    except numbers.NeededValue:
        return None


def with_real_classes(arguments: Any) -> Any:
    """NumPy has to get `np.float32` itself, not its converter."""
    return pytree.map_leaves(
        lambda x, _: x if context.mirrors_of(x) else context.real_class(x), arguments
    )


def _call_unlisted(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Some of these work on tensors as they are; others turn them into ndarrays first."""
    if (entry := find_scipy_function(function)) is not None:
        return dispatch.call_entry(entry, args, kwargs, context.current().arrays.device)
    if (result := equivalents.call(function, args, kwargs)) is not NotImplemented:
        return result
    try:
        return function(*args, **kwargs)
    except UnknownValue:
        name = getattr(function, "__qualname__", type(function).__name__)
        package = provenance.package(function)
        advice = "call it outside the jitted function, or write it with NumPy's array functions"
        if package == "math":
            advice = f"use np.{name}" if hasattr(np, name) else "use NumPy's functions"
        raise TraceError(
            f"{package}'s {name} needs the values of an array that depends on an argument; {advice}"
        ) from None


def _with_lists_stacked(args: tuple[Any, ...], *, at: bool) -> tuple[Any, ...]:
    """A ufunc does not look for tensors inside a list. The indices of `at` stay a tuple."""
    return tuple(
        dispatch.call_function(np.array, (x,), {})
        if isinstance(x, list | tuple) and has_leaf(Tensor, x) and not (at and position == 1)
        else x
        for position, x in enumerate(args)
    )


def _evaluated(arguments: Any, error: TraceError) -> Any:
    """The arguments with their tensors computed, which works if they follow from literals alone."""
    try:
        return pytree.map_leaves(lambda x, _: np.asarray(x) if type(x) is Tensor else x, arguments)
    except TraceError:
        raise error from None
