"""The types that values would have without the trace, and `isinstance` by those."""

from __future__ import annotations

import abc
import types
import typing
from typing import Any, cast

import numpy as np

from fusion_mlir.tensor.masked import Masked
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import context, numbers, opaque, provenance
from fusion_mlir.tracing.attempts import NotCompiled
from fusion_mlir.tracing.context import StandIn, is_a
from fusion_mlir.tracing.sequences import Indices


class PureStandIn(StandIn):
    """Stands for one function of a library, whose identity is guarded."""

    __slots__ = ()


def apparent_type(value: Any) -> type:
    """The type that `value` would have in the undecorated function."""
    trace = context.current()
    if (origin := trace.origins.get(id(value))) is not None:
        return type(origin.real)
    if is_a(value, numbers.TracedNumber | Indices):
        kind: type = value.python_type
        return kind
    if is_a(value, numbers.HostScalar):
        return type(value.example)
    if is_a(value, Tensor | Masked) and not trace.has_tensor_arguments:
        kind = value.dtype.type if value._scalar else np.ndarray
        return kind
    return type(value)


def real_of(stand_in: Any) -> Any:
    """The class, or the library's function, that something stands for; else itself."""
    origin = context.current().origins.get(id(stand_in))
    is_fixed = origin is not None and (isinstance(origin.real, type) or is_a(stand_in, PureStandIn))
    return origin.real if origin is not None and is_fixed else context.real_class(stand_in)


def _derives(kind: Any, base: Any) -> bool:
    """`issubclass` of real classes, with a guard where the answer may change."""
    trace = context.current()
    if _has_own_test(base):
        raise NotCompiled(f"the metaclass of {base.__name__} decides what belongs to it")
    if issubclass(kind, base):
        return True
    if is_a(base, abc.ABCMeta) and not trace.has_made(kind) and not trace.has_made(base):
        test = trace.program.call(issubclass, *map(trace.program.constant, (kind, base)))
        trace.program.guard(f"not {test}", f"{kind.__name__} is registered with {base.__name__}")
    return False


def _has_own_test(kind: Any) -> bool:
    """Whether `isinstance` would run code that may read anything."""
    tests = (getattr(type(kind), name, None) for name in ("__instancecheck__", "__subclasscheck__"))
    return any(type(test) is types.FunctionType and provenance.is_users(test, "") for test in tests)


def is_subclass(kind: Any, kinds: Any) -> bool:
    if type(kinds) is tuple or type(kinds) is types.UnionType:
        return any(is_subclass(kind, each) for each in typing.get_args(kinds) or cast(Any, kinds))
    if _derives(real_of(kind), real_of(kinds)):
        return True
    # A class that the function has made derives from copies.
    return is_a(kind, type) and bool(context.mirrors_of(kinds)) and issubclass(kind, kinds)


def is_instance(value: Any, kinds: Any) -> bool:
    origin, real = context.current().origins.get(id(value)), real_of(kinds)
    is_opaque = origin is not None and type(value) is opaque.Opaque
    if origin is not None and is_opaque and is_a(real, type) and not _has_own_test(real):
        return isinstance(origin.real, real)  # A library's class may have a test of its own.
    return is_subclass(apparent_type(value), kinds)


def class_stand_in(kind: type) -> Any:
    """What the function holds for a class. One that it has made itself stays as it is."""
    trace, real = context.current(), context.real_class(kind)
    is_local = any(map(context.mirrors_of, kind.__mro__)) or trace.has_made(kind)
    return kind if is_local else trace.adopt(real, real.__name__)
