"""The table from what an object is to what stands for it in a trace."""

from __future__ import annotations

import contextlib
import enum
import fractions
import functools
import operator
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from fusion_mlir.ir import dtypes
from fusion_mlir.tensor.masked import Masked
from fusion_mlir.tensor.tensor import Tensor, as_tensor
from fusion_mlir.tracing import (
    builtins,
    classes,
    containers,
    context,
    converters,
    draws,
    error_state,
    functions,
    library,
    memoised,
    messages,
    opaque,
    provenance,
)
from fusion_mlir.tracing.apparent_types import apparent_type
from fusion_mlir.tracing.container_mirrors import read_items
from fusion_mlir.tracing.context import Origin, Tracer

_METHODS = (types.MethodType, types.BuiltinMethodType)
# Objects that only wrap others, and the attributes that their constructors take.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
# Objects that never change, and hold nothing that does.
_IMMUTABLE = (
    object, fractions.Fraction, re.Pattern, np.finfo, np.iinfo, operator.attrgetter,
    operator.itemgetter, types.CodeType, types.GenericAlias, types.UnionType, enum.property,
    types.MethodWrapperType, type(sys.float_info), type(sys.version_info),
)  # fmt: skip
_DECLARING_PACKAGES = ("typing", "dataclasses", "attr")
_INDEX_TRICKS = (np.r_, np.c_, np.s_, np.index_exp, np.mgrid, np.ogrid)
# These read containers or traced numbers in C, and so are called through `library.call`.
_WRAPPED_PACKAGES = (*provenance.NUMERIC_PACKAGES, "fusion_mlir", "_bisect", "_heapq", "_operator")


class Transformed:
    """A function that `jit` or `grad` wrapped. Tracing it traces what it wraps."""

    __wrapped__: Callable[..., Any]

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What this does to `function`, in the middle of a trace."""
        raise NotImplementedError


def make(trace: Tracer, origin: Origin, argument: bool) -> Any:
    """The stand-in for an object that is met for the first time, and the guards that it needs."""
    (real, variable, label), program = origin, trace.program
    kind = type(real)
    if kind is Tensor or (kind in (np.ndarray, np.memmap) and _is_supported(real.dtype)):
        if trace.options.frozen:
            return trace.arrays.frozen(real, variable, label)
        return trace.arrays.stand_in(real, variable, label, argument=argument)
    if kind is Masked:  # A lazy `t[mask]`, whose length is found before the call.
        program.guard_type(variable, real, label)
        tensor = trace.outside(as_tensor, real)
        return trace.read(program.call(as_tensor, variable), tensor, label, argument=argument)
    tokens = trace.arrays.open_list(real, variable, label) if kind is list and argument else None
    if tokens is not None:
        return tokens
    if isinstance(real, type):
        return _class(trace, origin._replace(variable=program.guard_same(variable, real, label)))
    if isinstance(real, types.ModuleType):
        program.guard_same(variable, real, label)
        return functions.ModuleStandIn()
    if kind in _METHODS and not isinstance(real.__self__, types.ModuleType | None):
        return _method(trace, origin)
    for family in (messages, draws):
        if (stand_in := family.stand_in(trace, origin)) is not None:
            return stand_in
    if kind is types.FunctionType and (stand_in := _function(trace, origin)) is not None:
        return stand_in
    if isinstance(real, Transformed):
        program.guard_same(variable, real, label)
        return functions.calling(real.around(_part(trace, origin, "__wrapped__")))
    if (stand_in := _immutable(trace, real)) is not None:
        program.guard_same(variable, real, label)
        return stand_in
    program.guard_type(variable, real, label)
    if kind is tuple:
        return tuple(read_items(trace, origin, argument))
    if kind in containers.LAZY:
        return containers.container(trace, origin, argument)
    if classes.has_copied_instances(kind, trace.package):
        return classes.instance(trace, origin, argument)
    return _wrapper(trace, origin)


def _is_supported(dtype: Any) -> bool:
    return dtype.newbyteorder("=") in dtypes.SUPPORTED


def _part(trace: Tracer, origin: Origin, name: str) -> Any:
    return trace.read(f"{origin.variable}.{name}", getattr(origin.real, name), origin.label)


def _class(trace: Tracer, origin: Origin) -> Any:
    kind = origin.real
    if converters.is_converter(kind):
        keeps = trace.options.real_scalar_types and issubclass(kind, np.generic)
        return kind if keeps else converters.converter(kind)
    if classes.is_plain_enum(kind):
        return kind
    if classes.is_copied(kind, trace.package):
        return classes.ClassMirror(trace, origin).copy
    if provenance.is_pure(kind) or issubclass(kind, BaseException) or kind is Tensor:
        return kind
    constructor = draws.stand_in(trace, origin)
    return opaque.Opaque() if constructor is None else constructor


def _method(trace: Tracer, origin: Origin) -> Any:
    (real, variable, label), program = origin, trace.program
    function = getattr(real, "__func__", None)
    if isinstance(function, Transformed | memoised.KIND) or (
        type(function) is types.FunctionType and provenance.is_followed(function)
    ):
        owner = _part(trace, origin, "__self__")
        return types.MethodType(_part(trace, origin, "__func__"), owner)
    program.guard(f"{variable} == {program.constant(real)}", f"{label} changed")
    owner = trace.adopt(real.__self__, label.rpartition(".")[0] or label)
    return opaque.Opaque() if type(owner) is opaque.Opaque else getattr(owner, real.__name__)


def _function(trace: Tracer, origin: Origin) -> Any:
    """The stand-in for a Python function that is followed, or that wraps one for a library."""
    real, module = origin.real, provenance.module_name(origin.real)
    if real in trace.options.unfollowed:
        return opaque.Opaque()
    if module == "functools" and hasattr(real, "dispatch"):
        trace.program.guard_same(origin.variable, real, origin.label)
        return functions.calling(functools.partial(_dispatch, origin))
    if module in ("dataclasses", "reprlib") and hasattr(real, "__wrapped__"):
        # It only keeps a `__repr__` from recursing.
        return functions.calling(_part(trace, origin, "__wrapped__"))
    if provenance.package(real) == "numpy" and hasattr(real, "__wrapped__") and real.__closure__:
        states = [c.cell_contents for c in real.__closure__ if type(c.cell_contents) is np.errstate]
        modes = states[0](np.geterr)().values() if states else ["raise"]
        trace.program.guard_same(origin.variable, real, origin.label)
        if error_state.are_quiet(modes):
            return functions.calling(_part(trace, origin, "__wrapped__"))
        return opaque.Opaque() if states else None
    return functions.function(trace, origin) if provenance.is_followed(real) else None


def _dispatch(origin: Origin, /, *args: Any, **kwargs: Any) -> Any:
    """A call of a `functools.singledispatch` function."""
    trace, kind = context.current(), context.real_class(apparent_type(args[0]))
    expression = f"{origin.variable}.dispatch({trace.program.constant(kind)})"
    return trace.read(expression, origin.real.dispatch(kind), origin.label)(*args, **kwargs)


def _immutable(trace: Tracer, real: Any) -> Any:
    """The stand-in for an object that only its identity has to be guarded for, or None."""
    kind = type(real)
    if any(real is each for each in _INDEX_TRICKS):
        return library.Function(real)
    if kind in _IMMUTABLE or classes.is_plain_enum(kind):
        return real
    if provenance.package(kind) in _DECLARING_PACKAGES or real is np._NoValue:
        return real
    if kind in (memoised.KIND, staticmethod, functools.partial) or classes.is_copied(
        kind, trace.package
    ):
        return None
    if not (provenance.is_routine(real) or kind is np.ufunc):
        return None
    if not provenance.is_pure(real):
        return opaque.Opaque()
    if provenance.package(real) in _WRAPPED_PACKAGES or kind is np.ufunc:
        return library.Function(real)
    return builtins.REPLACEMENTS.get(real, real)


def _wrapper(trace: Tracer, origin: Origin) -> Any:
    """The stand-in for an object of the standard library that wraps the user's; else Opaque."""
    real, kind = origin.real, type(origin.real)
    part = functools.partial(_part, trace, origin)
    if kind in _WRAPPERS:
        return kind(*map(part, _WRAPPERS[kind]))
    if kind is functools.partial or kind is functools.partialmethod:
        return kind(part("func"), *part("args"), **part("keywords"))
    if kind is functools.cached_property:
        copy = functools.cached_property(part("func"))
        copy.attrname = real.attrname
        return copy
    if kind is memoised.KIND:
        return memoised.Memoised()
    if kind is contextlib.nullcontext:
        return kind(part("enter_result"))
    return opaque.Opaque()
