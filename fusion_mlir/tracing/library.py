"""Calls from traced code into libraries.

NumPy records its work on tensors. A pure function of numbers is replayed on the host. Anything
else that gives a result, such as a random draw or the time, makes each call trace again.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.frontends.numpy import FUNCTIONS
from fusion_mlir.ir import build, dtypes, locations, pytree
from fusion_mlir.tensor import dispatch
from fusion_mlir.tensor.batches import UnknownValue
from fusion_mlir.tensor.masked import Masked
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import equivalents, numbers, provenance, proxies
from fusion_mlir.tracing.containers import opened, same_items
from fusion_mlir.tracing.proxies import ProxyHandler
from fusion_mlir.tracing.sequences import Indices, OpenList, OpenRange

if TYPE_CHECKING:
    from fusion_mlir.tracing.trace import Trace

# Recorded even without a tensor among their arguments, so that they fuse and take no memory.
_FILLS = (np.zeros, np.ones, np.empty, np.full)
_SEEDED = ("default_rng", "RandomState", "PCG64", "Philox", "SFC64", "MT19937", "Generator")
_MUTABLE = (list, dict)
MEMOISED = type(functools.cache(print))


def apparent_type(value: Any, trace: Trace) -> type:
    """The type that `value` would have in the undecorated function."""
    if isinstance(value, numbers.TracedNumber | Indices):
        return value.python_type
    if type(value) is Tensor:
        slots = (slot for slot in trace.arrays.slots if slot.tensor is value)
        if (slot := next(slots, None)) is not None:
            return type(slot.real)
        if not trace.has_tensor_arguments:
            return value.dtype.type if value._scalar else np.ndarray
    return type(
        trace.release(value) if isinstance(value, numbers.Traced) else proxies.unwrapped(value)
    )


class Library(ProxyHandler):
    """A library's module, function, class or object."""

    def attribute(self, name: str) -> Any:
        real = self.real
        if name == "dtype" and isinstance(real, type):
            return np.dtype(real)  # This is how NumPy makes a dtype of any object.
        if name.startswith("__") or not (provenance.is_pure(real) or _is_random_module(real)):
            return super().attribute(name)
        value = getattr(real, name)
        if isinstance(value, int | float | str | types.NoneType):
            return value
        is_scalar_type = isinstance(value, type) and issubclass(value, np.generic)
        if is_scalar_type and provenance.compares_identity(sys._getframe(2).f_code):
            return value  # For `x.dtype.type is np.float32`.
        if name not in self.reads:
            self.reads[name] = self.trace.adopt(value, f"{self.label}.{name}")
        return self.reads[name]

    def builtin_special(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        real, trace = self.real, self.trace
        if isinstance(real, type):
            if name != "__call__":
                return super().builtin_special(name, args, kwargs)
            if real is range:
                return _range(*args, **kwargs)
            if real is np.nditer:
                raise TraceError("np.nditer is not supported; loop over np.ndindex(a.shape)")
            if real is np.ndarray:
                return _blank_array(trace, *_plain(args), **_plain(kwargs))
            if len(args) == 1 and not kwargs and provenance.is_pure(real):
                return self._convert(args[0])
        if name == "__getitem__":
            args = numbers.concrete(args)
        if real is np.isscalar:
            return issubclass(apparent_type(args[0], trace), (np.generic, *np.ScalarType))
        function = real if name == "__call__" else getattr(real, name)
        if provenance.is_pure(real) or _is_seeded(real, args, kwargs):
            plain_args, plain_kwargs = _plain((args, kwargs))
            with self._refusing_lost_changes(args, plain_args):
                return _call_pure(trace, function, plain_args, plain_kwargs)
        if isinstance(real, MEMOISED):
            args, kwargs = numbers.concrete(_plain((args, kwargs)))
            return trace.adopt(function(*args, **kwargs), self.label)
        is_foreign = isinstance(real, types.FunctionType) and provenance.is_third_party(real)
        if is_foreign and _has(Tensor, (args, kwargs)):
            return trace.follow(real, self.label)(*args, **kwargs)
        return self._call_impure(function, args, kwargs)

    def _convert(self, value: Any) -> Any:
        """`type(x)`, `float(x)`, `np.float32(x)` and their like."""
        if self.real is type:
            kind = apparent_type(value, self.trace)
            return self.trace.adopt(kind, kind.__name__)
        if isinstance(value, numbers.Traced):
            return numbers.apply(self.real, value)
        if type(value) is Tensor and issubclass(self.real, np.generic):
            return value.astype(self.real)
        return _as_tensors(self.real(opened(value)), self.trace)

    def _call_impure(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trace, is_random = self.trace, provenance.is_random(self.real)
        if is_random and trace.frozen:
            raise TraceError(f"{self.label} would be drawn only once; use fm.random")
        # Tensors stay as they are: the library could write to the real array, unseen.
        released = pytree.map_leaves(
            lambda x, _: x if type(x) is Tensor else trace.release(x), opened((args, kwargs))
        )
        with self._refusing_lost_changes(args, released[0]):
            result = function(*released[0], **released[1])
        reason = f"{self.label} is called at {locations.caller('').place}"
        if is_random:
            trace.give_up_reuse(reason)
        result = trace.adopt(result, f"{self.label}()")
        trace.impure_calls.append((reason, result, getattr(function, "__self__", self.real)))
        return result

    @contextlib.contextmanager
    def _refusing_lost_changes(self, given: Any, passed: Any) -> Iterator[None]:
        """The library gets copies of containers that hold stand-ins, and must not change those."""
        pairs = zip(given, passed, strict=True)
        copies = [
            (new, new.copy()) for old, new in pairs if new is not old and type(new) in _MUTABLE
        ]
        yield
        if not all(same_items(*pair) for pair in copies):
            raise TraceError(f"{self.label} changes a container of traced values in place")


def _range(*ends: Any) -> Any:
    is_open = len(ends) < 3 and any(isinstance(end, numbers.TracedSize) for end in ends)
    whole = all(type(end) is int or isinstance(end, numbers.TracedSize) for end in ends)
    return OpenRange(*ends) if is_open and whole else range(*ends)


def _blank_array(trace: Trace, shape: Any, dtype: Any = float, *rest: Any, **options: Any) -> Any:
    """`np.ndarray(shape)`, which older programs write for `np.empty`."""
    if rest or options.keys() - {"order"}:
        raise TraceError("np.ndarray over a buffer is not supported; slice or reshape an array")
    return _call_pure(trace, np.empty, (shape, dtype), options)


def _is_random_module(thing: Any) -> bool:
    return isinstance(thing, types.ModuleType) and provenance.is_random(thing)


def _is_seeded(maker: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this makes a generator that draws the same numbers in every call."""
    seeds = [*args, *kwargs.values()]
    is_fixed = bool(seeds) and seeds[0] is not None and proxies.watched(seeds[0]) is None
    return is_fixed and provenance.is_random(maker) and getattr(maker, "__name__", "") in _SEEDED


def _has(kind: Any, value: Any) -> bool:
    return any(issubclass(type(leaf), kind) for leaf in pytree.leaves(value))


def _plain(value: Any) -> Any:
    """Arguments as a library expects them: real containers, and its own classes."""

    def leaf(item: Any, _: str) -> Any:
        real = proxies.unwrapped(item)
        return real if isinstance(proxies.watched(item), Library) and type(real) is type else item

    return pytree.map_leaves(leaf, opened(value))


def _call_pure(trace: Trace, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    everything = args, kwargs
    is_numeric = provenance.package(function) in ("numpy", "scipy", "math", "cmath")
    if not is_numeric or function is math.prod:
        result = function(*args, **kwargs)
        made_by_library = proxies.watched(result) is None and not trace.is_library(type(result))
        if made_by_library and provenance.package(function) in ("attr", "copy", "dataclasses"):
            return proxies.Made(trace, result, None, type(result).__name__).proxy
        return result
    if function in (np.array, np.asarray) and [*map(type, args)] == [OpenList] and not kwargs:
        return args[0].items_as_array.copy()
    has_tensor, has_traced = _has(Tensor | Masked, everything), _has(numbers.Traced, everything)
    is_recordable = function in FUNCTIONS
    if has_tensor:
        try:
            if is_recordable:
                return dispatch.call_function(function, args, kwargs, trace.arrays.device)
            if isinstance(ufunc := getattr(function, "__self__", function), np.ufunc):
                args = _with_lists_stacked(args, at=ufunc is not function and function == ufunc.at)
                return function(*args, **kwargs)
            return _call_unlisted(function, args, kwargs)
        except TraceError as error:
            everything = _evaluated(everything, error)
    elif is_recordable and (function in _FILLS or (has_traced and _makes_array(function, args))):
        try:
            return dispatch.call_function(function, args, kwargs, trace.arrays.device)
        except TypeError:
            pass  # NumPy may have what we lack, such as a dtype of strings.
    args, kwargs = everything
    result = numbers.apply(function, *args, **kwargs) if has_traced else function(*args, **kwargs)
    return _as_tensors(result, trace)


def _call_unlisted(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Some of these work on tensors as they are; others turn them into ndarrays first."""
    if (result := equivalents.call(function, args, kwargs)) is not NotImplemented:
        return result
    try:
        return function(*args, **kwargs)
    except UnknownValue:
        name = getattr(function, "__qualname__", type(function).__name__)
        raise TraceError(
            f"{provenance.package(function)}'s {name} needs the values of an array that depends "
            "on an argument; call it outside the jitted function, or write it with NumPy's "
            "array functions"
        ) from None


def _with_lists_stacked(args: tuple[Any, ...], *, at: bool) -> tuple[Any, ...]:
    """A ufunc does not look for tensors inside a list. The indices of `at` stay a tuple."""
    return tuple(
        dispatch.call_function(np.array, (x,), {})
        if isinstance(x, list | tuple) and _has(Tensor, x) and not (at and position == 1)
        else x
        for position, x in enumerate(args)
    )


def _makes_array(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    return function in (np.array, np.asarray, np.arange, np.linspace, np.eye, np.identity, np.tri)


def _evaluated(arguments: Any, error: TraceError) -> Any:
    """The arguments with their tensors computed, which works if they follow from literals alone."""

    def leaf(item: Any, _: str) -> Any:
        if type(item) is not Tensor:
            return item
        array = np.array(item)
        array.flags.writeable = False  # A write to this copy would be lost.
        return array

    try:
        return pytree.map_leaves(leaf, arguments)
    except TraceError:
        raise error from None


def _as_tensors(result: Any, trace: Trace) -> Any:
    """What NumPy computed while tracing, as tensors, so that the function may write to them."""

    def leaf(item: Any, _: str) -> Any:
        if type(item) is not np.ndarray or item.dtype not in dtypes.ALL:
            return item
        value, contiguous = build.weight(np.array(item)), item.flags.c_contiguous
        return Tensor._of(value, trace.arrays.device, scalar=False, contiguous=contiguous)

    return pytree.map_leaves(leaf, result)
