"""Calls from traced code into pure libraries.

NumPy records its work on tensors, and a function of traced numbers is replayed on the host. The
standard library just runs, since all that it is given is a copy or a stand-in.
"""

from __future__ import annotations

import abc
import functools
import math
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.frontends.numpy import FUNCTIONS
from fusion_mlir.frontends.numpy.table import find_scipy_function
from fusion_mlir.ir import pytree
from fusion_mlir.tensor import dispatch
from fusion_mlir.tensor.batches import UnknownValue
from fusion_mlir.tensor.masked import Masked
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import containers, context, equivalents, numbers, opaque, provenance
from fusion_mlir.tracing.attempts import SHORT_LOOP, NotCompiled
from fusion_mlir.tracing.context import REAL_CLASS, StandIn, is_a
from fusion_mlir.tracing.host import HostProgram
from fusion_mlir.tracing.sequences import Indices, OpenList, OpenRange

# Recorded even without a tensor among their arguments, so that they fuse and take no memory.
_FILLS = (np.zeros, np.ones, np.empty, np.full)
_CONVERSIONS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)
_FROM_NUMBERS = (
    np.array, np.asarray, np.arange, np.linspace, np.eye, np.identity, np.tri,
    np.fft.fftfreq, np.fft.rfftfreq,
)  # fmt: skip
# What these give for a list, from the array of its items.
_JOINING: dict[Any, Callable[[Any], Any]] = {
    np.stack: lambda rows: rows,
    np.concatenate: lambda rows: rows.reshape(-1, *rows.shape[2:]) if rows.ndim > 1 else None,
    np.vstack: lambda rows: (
        rows.reshape(-1, *rows.shape[2:]) if rows.ndim > 2 else rows if rows.ndim == 2 else None
    ),
    np.column_stack: lambda rows: rows.T if rows.ndim == 2 else None,
}
QUIET_ERRORS = ("ignore", "warn")  # The modes of `np.errstate` that kernels can honour.
_NO_FLOAT_ERRORS = "np.errstate asks for floating-point errors, which kernels do not report"
_TEST_RESULTS = "test the result with np.isfinite instead"


def _reports_errors() -> bool:
    return any(mode not in QUIET_ERRORS for mode in np.geterr().values())


def guard_error_state(program: HostProgram) -> None:
    """Kernels serve only callers whose `np.errstate` neither raises nor calls anything."""
    if _reports_errors():
        program.guard(program.call(_reports_errors), "np.errstate changed")
        raise NotCompiled(_NO_FLOAT_ERRORS, _TEST_RESULTS)
    # `np.geterr` takes a microsecond, so NumPy's own variable is asked first where it is found.
    state = getattr(sys.modules.get("numpy._core._ufunc_config"), "_extobj_contextvar", None)
    same = (
        "" if state is None else f"{program.call(state.get)} is {program.constant(state.get())} or "
    )
    program.guard(f"{same}not {program.call(_reports_errors)}", "np.errstate changed")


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
    is_fixed = origin is not None and (isinstance(origin.real, type) or type(stand_in) is Function)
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


class Function(StandIn):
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


class _Converter(type):
    """The class of stand-ins for `float`, `type`, `np.float32` and others whose call we record."""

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
        if any(mode not in (None, *QUIET_ERRORS) for mode in kwargs.values()):
            raise NotCompiled(_NO_FLOAT_ERRORS, _TEST_RESULTS)
        return np.errstate(**kwargs)
    if kind is np.ndarray:  # Older programs write `np.ndarray(shape)` for `np.empty`.
        if len(args) > 2 or kwargs.keys() - {"shape", "dtype", "order"}:
            raise TraceError("np.ndarray over a buffer is not supported; slice or reshape an array")
        return call(np.empty, args, kwargs)
    if kind is np.dtype or (kind is type and len(args) == 3):
        args = containers.opened(args)  # Their C code reads containers without calling hooks.
    if kind is np.dtype:
        return kind(*pytree.map_leaves(lambda x, _: _for_numpy(x), args), **kwargs)
    if kind is complex and len(args) == 2 and _has(numbers.Traced | Tensor, args):
        if (made := _in_graph(kind, args, kwargs)) is not None:
            return made
        if _has(Tensor, args):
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


def class_stand_in(kind: type) -> Any:
    """What the function holds for a class. One that it has made itself stays as it is."""
    trace, real = context.current(), context.real_class(kind)
    is_local = any(map(context.mirrors_of, kind.__mro__)) or trace.has_made(kind)
    return kind if is_local else trace.adopt(real, real.__name__)


def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    trace, package = context.current(), provenance.package(function)
    if package not in (*provenance.NUMERIC_PACKAGES, "fusion_mlir") or function is math.prod:
        context.load_all(*args)  # C code such as `heapq` reads a list without calling its hooks.
        return function(*args, **kwargs)
    if function is np.isscalar:
        return is_instance(args[0], (np.generic, *np.ScalarType))
    if function is np.iterable and is_a(args[0], Tensor):
        return args[0].ndim > 0
    if package in ("math", "cmath") and (result := _in_graph(function, args, kwargs)) is not None:
        return result
    if (
        args
        and containers.has_run(args[0])
        and function in _JOINING
        and len(args) == 1
        and not kwargs
    ):
        rows = containers.as_array(args[0])
        if type(rows) is Tensor and (joined := _JOINING[function](rows)) is not None:
            return joined
    args = [containers.as_array(x) if containers.has_run(x) else x for x in args]
    args, kwargs = containers.opened((tuple(args), kwargs))
    if package == "fusion_mlir":
        return function(*args, **kwargs)
    args, kwargs = pytree.map_leaves(lambda x, _: _for_numpy(x), (args, kwargs))
    if function in _CONVERSIONS and args:
        if [*map(type, args)] == [OpenList] and not kwargs:
            return args[0].items_as_array.copy()
        dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
        keeps_class = kwargs.get("subok", function is np.asanyarray)
        if _converts_itself(args[0]):
            array, kwargs = _own_array(function, args[0], dtype, kwargs)
            args = array, *args[1:]
        elif not (keeps_class and issubclass(apparent_type(args[0]), np.ndarray)):
            copy = kwargs.get("copy") if type(args[0]) is opaque.Opaque else None
            read = pytree.map_leaves(lambda x, _: _read_array_like(x, dtype, copy), args[0])
            args = read, *args[1:]
    everything = args, kwargs
    has_traced, is_recordable = _has(numbers.Traced, everything), function in FUNCTIONS
    is_in_graph = is_recordable and any(map(numbers.is_step_dependent, pytree.leaves(everything)))
    if is_in_graph or _has(Tensor | Masked, everything):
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
    has_traced = _has(numbers.Traced, (args, kwargs))
    result = numbers.apply(function, *args, **kwargs) if has_traced else function(*args, **kwargs)
    return context.current().constant(result)


def _in_graph(function: Any, args: Any, kwargs: Any) -> Any:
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


def _for_numpy(value: Any) -> Any:
    return real_of(value) if is_a(value, _Converter) else value


def _read_array_like(value: Any, dtype: Any, copy: bool | None) -> Any:
    """`np.asarray(value)` as a tensor, if `value` has its own way to give an array."""
    trace = context.current()
    if type(value) is opaque.Opaque and opaque.is_array_like(real := context.origin(value).real):
        if isinstance(real, np.ndarray) and real.dtype.kind not in "biufc":
            return value
        expression, array = opaque.read_call(np.asarray, (value, dtype), {"copy": copy})
        label = context.origin(value).label
        if array.dtype.kind in "OUSMm":
            raise NotCompiled(f"{label} gives an array of {array.dtype}", "ask for a numeric dtype")
        return trace.read(trace.program.evaluate(expression, array), array, label, argument=True)
    return _own_array(np.asarray, value, dtype, {})[0] if _converts_itself(value) else value


def _converts_itself(value: Any) -> bool:
    ours = Tensor | Masked | numbers.Traced | Indices | np.ndarray | np.generic | StandIn
    return not is_a(value, ours) and hasattr(type(value), "__array__")


def _own_array(convert: Any, value: Any, dtype: Any, options: Any) -> tuple[Any, Any]:
    """What the user's `__array__` gives when NumPy calls it, and the options still to be met."""
    given, blank = [], np.empty(1, dtype)

    def method(*args: Any, **kwargs: Any) -> Any:
        given.append(value.__array__(*args, **kwargs))
        return blank

    asked = {"copy": options["copy"]} if "copy" in options else {}
    is_taken = convert(types.SimpleNamespace(__array__=method), dtype, **asked) is blank
    # NumPy trusts a method that accepts `copy=True` to have made the copy.
    has_copied = is_taken and options.get("copy", convert is np.array)
    return given[-1], options | {"copy": None} if has_copied else options


def _has(kind: Any, value: Any) -> bool:
    return any(is_a(leaf, kind) for leaf in pytree.leaves(value))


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
        if isinstance(x, list | tuple) and _has(Tensor, x) and not (at and position == 1)
        else x
        for position, x in enumerate(args)
    )


def _evaluated(arguments: Any, error: TraceError) -> Any:
    """The arguments with their tensors computed, which works if they follow from literals alone."""
    try:
        return pytree.map_leaves(lambda x, _: np.asarray(x) if type(x) is Tensor else x, arguments)
    except TraceError:
        raise error from None
