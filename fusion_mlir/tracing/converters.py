"""Stand-ins for `float`, `range`, `np.float32` and the other classes whose calls are recorded."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import (
    containers,
    context,
    error_state,
    library,
    numbers,
)
from fusion_mlir.tracing.apparent_types import apparent_type, class_stand_in, is_instance, real_of
from fusion_mlir.tracing.attempts import SHORT_LOOP
from fusion_mlir.tracing.context import REAL_CLASS, has_leaf, is_a
from fusion_mlir.tracing.sequences import OpenRange


class _Converter(type):
    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        real = context.real_class(cls)
        return super().__call__(*args, **kwargs) if real is cls else _construct(real, args, kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return is_instance(value, cls) if cls is not real_of(cls) else cls in type(value).__mro__

    def __getattr__(cls, name: str) -> Any:
        real = context.real_class(cls)
        if real is cls:
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")
        return np.dtype(real) if name == "dtype" else getattr(real, name)

    def __eq__(cls, other: Any) -> Any:
        return context.real_class(cls) is context.real_class(other) or NotImplemented

    def __hash__(cls) -> int:
        return type.__hash__(context.real_class(cls))

    def __repr__(cls) -> str:
        return type.__repr__(context.real_class(cls))


def is_converter(kind: type) -> bool:
    is_scalar = issubclass(kind, np.number | np.bool_) or kind.__module__ == "ml_dtypes"
    is_scalar = is_scalar and kind in np.sctypeDict.values()
    others = int, float, complex, type, range, np.dtype, np.ndarray, np.nditer, np.errstate
    return is_scalar or kind in others


@functools.cache
def converter(kind: type) -> type:
    """It derives from `kind` where it can, so that `match` and `class` accept it."""
    members = {REAL_CLASS: kind, "__module__": kind.__module__, "__slots__": ()}
    can_derive = kind.__flags__ & 1 << 10 and kind not in (type, np.dtype, np.nditer)
    return _Converter(kind.__name__, (kind,) if can_derive else (), members)


def _construct(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    trace = context.current()
    if kind is range:
        return _range(args, kwargs)
    if kind is np.nditer:
        raise TraceError("np.nditer is not supported; loop over np.ndindex(a.shape)")
    if kind is np.errstate:
        error_state.require_quiet(kwargs.values())
        return np.errstate(**kwargs)
    if kind is np.ndarray:  # Older programs write `np.ndarray(shape)` for `np.empty`.
        if len(args) > 2 or kwargs.keys() - {"shape", "dtype", "order"}:
            raise TraceError("np.ndarray over a buffer is not supported; slice or reshape an array")
        return library.call(np.empty, args, kwargs)
    if kind is np.dtype or (kind is type and len(args) == 3):
        args = containers.opened(args)  # Their C code reads containers without calling hooks.
    if kind is np.dtype:
        return kind(*library.with_real_classes(args), **kwargs)
    if kind is complex and len(args) == 2 and has_leaf(numbers.Traced | Tensor, args):
        if (made := library.in_graph(kind, args, kwargs)) is not None:
            return made
        if has_leaf(Tensor, args):
            return trace.defer(kind, kind, *args)
        return numbers.apply(kind, *args)
    if len(args) != 1 or kwargs:
        return kind(*args, **kwargs)
    [value] = args
    if kind is type:
        return class_stand_in(apparent_type(value))
    if is_a(value, numbers.Traced):
        return numbers.apply(kind, value)
    if type(value) is Tensor and kind in numbers.KINDS and value.ndim == 0:
        return value._to_python(kind, kind)
    if type(value) is Tensor and issubclass(kind, np.generic):
        return value.astype(kind, copy=False) if value.ndim else value.astype(kind)[()]
    return trace.constant(kind(containers.opened(value)))


def _range(ends: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    trace = context.current()
    is_traced = [is_a(end, numbers.Traced | Tensor) for end in ends]
    # Python checks the number and the types of the arguments, and a step of zero.
    shown = (np.ones((), _kind_of(x))[()] if y else x for x, y in zip(ends, is_traced, strict=True))
    made = range(*shown, **kwargs)
    trace.note_iteration(None if any(is_traced) else len(made[: SHORT_LOOP + 1]))
    if len(ends) == 3 and is_a(ends[2], numbers.Replayed):
        ends = *ends[:2], range(0, 0, ends[2]).step
    return OpenRange(*ends) if any(is_traced) else made


def _kind_of(number: Any) -> Any:
    return number.python_type if is_a(number, numbers.TracedNumber) else number.dtype
