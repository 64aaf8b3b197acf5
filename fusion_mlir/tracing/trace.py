"""One run of a function on stand-ins."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import dtypes, pytree
from fusion_mlir.runtime import devices
from fusion_mlir.tensor import stream
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import host, numbers, provenance, proxies
from fusion_mlir.tracing.arrays import Arrays, TraceOptions
from fusion_mlir.tracing.containers import CONTAINERS, ContainerProxy
from fusion_mlir.tracing.history import ShapeProfile
from fusion_mlir.tracing.host import HostProgram
from fusion_mlir.tracing.library import MEMOISED, Library
from fusion_mlir.tracing.proxies import Assignment, ProxyHandler
from fusion_mlir.tracing.scopes import FunctionProxy, GlobalsProxy

# These cannot change, and stand for themselves.
CONSTANTS = (
    types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range, frozenset,
    np.dtype, np.generic, enum.Enum,
)  # fmt: skip


class Transformed:
    """A function that `jit` or `grad` wrapped. Tracing it traces what it wraps."""

    __wrapped__: Callable[..., Any]

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What this does to `function`, in the middle of a trace."""
        raise NotImplementedError


@attrs.frozen
class Known:
    real: Any
    variable: str
    stand_in: Any


@attrs.define
class Trace:
    """Gives a stand-in for each value that the function reaches, and guards what it relied on."""

    program: HostProgram
    arrays: Arrays
    package: str  # That of the traced function.
    frozen: bool = False  # Whether captured values are constants, as in `record`.
    # Why the trace holds for this call alone, if it does.
    volatile: str | None = None
    stores: dict[tuple[int, Any], Assignment] = attrs.Factory(dict)
    scopes: dict[int, GlobalsProxy] = attrs.Factory(dict)
    functions: list[FunctionProxy] = attrs.Factory(list)
    watchers: list[ProxyHandler] = attrs.Factory(list)
    # The calls that cannot be replayed: why each matters, what it gave, and what it was called on.
    impure_calls: list[tuple[str, Any, Any]] = attrs.Factory(list)
    known: dict[int, Known] = attrs.Factory(dict)
    # The lists and dicts among the arguments, each with the items that it came with.
    containers: list[tuple[Known, Any]] = attrs.Factory(list)
    has_tensor_arguments: bool = False
    # The variables that hold an argument, `self`, or something reached through those.
    passed: set[str] = attrs.Factory(set)
    _read: dict[str, Any] = attrs.Factory(dict)

    @staticmethod
    def start(
        function: Callable[..., Any],
        attempt: TraceOptions,
        history: ShapeProfile,
        *,
        frozen: bool = False,
    ) -> Trace:
        program = HostProgram()
        arrays = Arrays(program, attempt, history)
        return Trace(program, arrays, provenance.package(inspect.unwrap(function)), frozen)

    def callable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The stand-in for a function, which may be one already."""
        is_ours = proxies.watched(function) or isinstance(
            getattr(function, "__globals__", 0), GlobalsProxy
        )
        return function if is_ours else self.adopt(function, getattr(function, "__name__", "f"))

    def read(
        self,
        expression: str,
        value: Any,
        label: str,
        *,
        argument: bool = False,
        through: str | None = None,
    ) -> Any:
        """The stand-in for `value`, which `expression` gives afresh at each call."""
        if expression not in self._read:
            variable = self.program.let(expression, value)
            if argument or through in self.passed:
                self.passed.add(variable)
            self._read[expression] = self._stand_in(value, variable, label, argument)
        return self._read[expression]

    def adopt(self, value: Any, label: str) -> Any:
        """The stand-in for this very object."""
        return self.read(self.program.constant(value), value, label)

    def follow(self, function: types.FunctionType, label: str) -> Any:
        """Traces a function as if it were the user's."""
        variable = self.program.let(self.program.constant(function), function)
        return FunctionProxy(self, function, variable, label).proxy

    def is_library(self, thing: Any) -> bool:
        return provenance.is_library(thing, self.package)

    def give_up_reuse(self, reason: str) -> None:
        """Notes a dependence that no guard can check, so that the next call traces again."""
        self.volatile = self.volatile or reason

    def _stand_in(self, value: Any, variable: str, label: str, argument: bool) -> Any:
        if isinstance(value, numbers.Traced) or proxies.watched(value):
            raise TraceError(f"{label} is left over from another trace")
        if _is_run_time_number(value) and not self.frozen:
            self._guard_type(value, variable, label)
            size = self.arrays.open_integer(value, variable, label) if type(value) is int else None
            if size is not None:
                return size
            return numbers.replayed(self.program, variable, label, frozenset([variable]))
        if isinstance(value, CONSTANTS):
            self.program.guard_equal(variable, value, f"{label} changed")
            return value
        if type(value) is slice or _is_plain_tuple(value, self):
            return self._copy(value, variable, label, argument)
        self.has_tensor_arguments |= argument and isinstance(value, Tensor)
        if (known := self.known.get(id(value))) is not None:
            reason = f"{label} is no longer the same object as another"
            self.program.guard(f"{variable} is {known.variable}", reason)
            return known.stand_in
        stand_in = self._first_stand_in(value, variable, label, argument)
        known = self.known[id(value)] = Known(value, variable, stand_in)
        if type(stand_in) in (list, dict):
            self.containers.append((known, stand_in.copy()))
        return stand_in

    def _first_stand_in(self, value: Any, variable: str, label: str, argument: bool) -> Any:
        if isinstance(value, np.ndarray | Tensor):
            if type(value) not in (np.ndarray, np.memmap, Tensor):
                kind = type(value).__name__
                raise TraceError(f"{label} is a {kind}; only plain arrays can be traced")
            if self.frozen:
                return self.arrays.frozen(value, variable, label)
            return self.arrays.stand_in(value, variable, label, argument=argument)
        if argument and type(value) in (list, dict):
            opened = self.arrays.open_list(value, variable, label) if type(value) is list else None
            return self._copy(value, variable, label, argument) if opened is None else opened

        def part(name: str) -> Any:
            return self.read(f"{variable}.{name}", getattr(value, name), label)

        if isinstance(value, Transformed):
            self._guard_same(value, variable, label)
            return value.around(part("__wrapped__"))
        if type(value) is functools.partial:
            self._guard_type(value, variable, label)
            return functools.partial(part("func"), *part("args"), **part("keywords"))
        if isinstance(value, types.MethodType) and proxies.is_users_method(value.__func__, self):
            self.passed.add(self.program.let(f"{variable}.__self__", value.__self__))
            return types.MethodType(part("__func__"), part("__self__"))
        return self._proxy(value, variable, label)

    def _proxy(self, value: Any, variable: str, label: str) -> Any:
        if isinstance(value, types.FunctionType) and not self._is_library_function(value):
            return FunctionProxy(self, value, variable, label).proxy
        if isinstance(value, types.MethodType | types.BuiltinMethodType):
            self.program.guard(f"{variable} == {self.program.constant(value)}", f"{label} changed")
        elif isinstance(value, type | types.ModuleType) or _has_only_identity(value, self):
            self._guard_same(value, variable, label)
        else:
            self._guard_type(value, variable, label)
        if type(value) is object or _is_inert_class(value, self):
            return value
        if isinstance(value, CONTAINERS):
            return ContainerProxy(self, value, variable, label).proxy
        is_library = self.is_library(value) or type(value) is MEMOISED
        is_library &= not isinstance(value, types.SimpleNamespace)
        return (Library if is_library else ProxyHandler)(self, value, variable, label).proxy

    def _is_library_function(self, function: types.FunctionType) -> bool:
        """A library's decorator is followed, to reach the user's function inside."""
        inner = function.__dict__.get("__wrapped__")
        return self.is_library(function) and (inner is None or self.is_library(inner))

    def _copy(self, value: Any, variable: str, label: str, argument: bool) -> Any:
        """A real tuple, list, dict or slice, of stand-ins."""
        self._guard_type(value, variable, label)
        if type(value) is slice:
            names = ("start", "stop", "step")
            return slice(*(self.read(f"{variable}.{n}", getattr(value, n), label) for n in names))
        keys = list(value) if type(value) is dict else range(len(value))
        if type(value) is dict:
            condition = f"list({variable}) == {self.program.constant(keys)}"
        else:
            condition = f"len({variable}) == {len(value)}"
        self.program.guard(condition, f"{label} holds other items")
        items = [
            self.read(
                f"{variable}[{self.program.literal(key)}]",
                value[key],
                f"{label}[{key!r}]",
                argument=argument,
                through=variable,
            )
            for key in keys
        ]
        if type(value) is dict:
            return dict(zip(keys, items, strict=True))
        return value._make(items) if hasattr(value, "_fields") else type(value)(items)

    def _guard_type(self, value: Any, variable: str, label: str) -> None:
        kind = self.program.constant(type(value))
        self.program.guard(f"type({variable}) is {kind}", f"the type of {label} changed")

    def _guard_same(self, value: Any, variable: str, label: str) -> None:
        self.program.guard(f"{variable} is {self.program.constant(value)}", f"{label} changed")

    def release(self, value: Any) -> Any:
        """What `value` stands for in the traced call, with no guard. New tensors stay."""

        def released(leaf: Any, _: str) -> Any:
            if isinstance(leaf, numbers.Traced):
                number = leaf.on_host()
                return leaf if number is None else number.example
            if (watched := proxies.watched(leaf)) is not None:
                return watched.real
            if isinstance(leaf, Tensor):
                slots = (s for s in self.arrays.slots if s.tensor is leaf and not s.is_written)
                return next((slot.real for slot in slots), leaf)
            return leaf

        return pytree.map_leaves(released, value)

    def finish_stores(self) -> list[Assignment]:
        """Every assignment to captured state that changes something."""
        for scope in self.scopes.values():
            scope.note_stores()
        for function in self.functions:
            function.note_stores()
        stores = [store for store in self.stores.values() if store.value is not store.previous]
        for store in stores:
            if other := next((w for w in self.watchers if w.shows(store)), None):
                raise TraceError(
                    f"{store.key} is assigned through {store.owner.label} and read through "
                    f"{other.label}; use one of the two for both"
                )
        return stores

    def depends_on(self, stand_in: Any) -> bool:
        """Whether what the function gives may depend on something that it read."""
        if isinstance(stand_in, numbers.Replayed):
            return not stand_in.roots.isdisjoint(self.program.needed)
        return stand_in is not proxies.UNREAD

    def review_impure_calls(self) -> None:
        """One whose result went unused, on an object that was not read, is just a side effect."""
        read = {id(w.real) for w in self.watchers if not all(map(callable, w.reads.values()))}
        for reason, result, owner in self.impure_calls:
            if (result is not None and self.depends_on(result)) or id(owner) in read:
                self.give_up_reuse(reason)

    def close(self) -> None:
        """Lets go of the caller's data, which cycles would otherwise keep until a collection."""
        for watched in self.watchers:
            watched.proxy = None
            watched.reads.clear()
        for held in (self.stores, self.scopes, self.known, self._read):
            held.clear()
        for listed in (self.functions, self.watchers, self.impure_calls, self.containers):
            listed.clear()
        self.arrays.slots.clear()
        self.program.close()

    def guard_distinct(self) -> None:
        """Objects that were different stay so, where a store or an `is` could tell."""
        if not self.stores and not any(f.compares_identity for f in self.functions):
            return
        fixed = type | types.ModuleType | np.ufunc
        others = (k for k in self.known.values() if not isinstance(k.real, fixed))
        variables = [k.variable for k in others if not inspect.isroutine(k.real)]
        if len(variables) > 1:
            identities = ", ".join(f"id({variable})" for variable in variables)
            self.program.guard(f"len({{{identities}}}) == {len(variables)}", "two objects are one")


active: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


@contextlib.contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    """Makes `trace` the one in progress on this thread."""
    program = None if trace.frozen else trace.program
    with contextlib.ExitStack() as stack:
        stack.callback(active.reset, active.set(trace))
        stack.callback(host.current.reset, host.current.set(program))
        stack.callback(devices.traced.reset, devices.traced.set(trace.arrays.device))
        stack.enter_context(stream.tracing())
        yield


def _is_run_time_number(value: Any) -> bool:
    return type(value) in (int, float) or (
        isinstance(value, np.generic) and value.dtype in dtypes.NUMBERS
    )


def _is_plain_tuple(value: Any, trace: Trace) -> bool:
    """A tuple, or a named one with no method of the user's."""
    if type(value) is tuple:
        return True
    if not isinstance(value, tuple) or not hasattr(value, "_fields"):
        return False
    members = (member for kind in type(value).__mro__ for member in vars(kind).values())
    return not any(proxies.is_users_method(member, trace) for member in members)


def _has_only_identity(value: Any, trace: Trace) -> bool:
    return type(value) is object or (callable(value) and trace.is_library(value))


def _is_inert_class(value: Any, trace: Trace) -> bool:
    """A class that needs no watching, or that `except` and `match` must see as it is."""
    if not isinstance(value, type):
        return False
    if issubclass(value, BaseException | enum.Enum):
        return True
    converts = value in (int, float, type, range, np.ndarray, np.nditer) or issubclass(
        value, np.generic
    )
    return trace.is_library(value) and provenance.is_pure(value) and not converts
