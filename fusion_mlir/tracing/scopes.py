"""Copies of the user's functions, whose globals, cells, defaults and built-ins are watched."""

from __future__ import annotations

import builtins
import functools
import numbers as abstract
import operator
import sys
import types
from typing import TYPE_CHECKING, Any

import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import provenance, proxies
from fusion_mlir.tracing.containers import ContainerProxy
from fusion_mlir.tracing.library import apparent_type
from fusion_mlir.tracing.numbers import HostScalar
from fusion_mlir.tracing.proxies import ProxyHandler
from fusion_mlir.tracing.sequences import Indices

if TYPE_CHECKING:
    from fusion_mlir.tracing.trace import Trace


class _GlobalsView(ContainerProxy):
    def item_label(self, key: Any) -> str:
        return str(key)


class GlobalsProxy(dict[str, Any]):
    """The globals of the copies. Python asks it for each name; it holds only what they assign."""

    def __init__(self, trace: Trace, real: dict[str, Any]) -> None:
        self.trace = trace
        self.globals = _GlobalsView(trace, real, trace.program.constant(real), "the globals")
        self.fixed = {name: real.get(name) for name in ("__name__", "__package__", "__spec__")}
        self.fixed["__builtins__"] = {**vars(builtins), **_watching_builtins(trace)}
        super().__init__(self.fixed)

    def __missing__(self, name: str) -> Any:
        if name not in self.globals.real:
            raise KeyError(name)
        return self.globals.item(name)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.globals.proxy

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def note_stores(self) -> None:
        for name in self.keys() - self.fixed.keys() - {"__warningregistry__"}:
            self.globals.store(operator.setitem, name, self[name])


class FunctionProxy(ProxyHandler):
    """A function of the user's. Any other with the same code and globals may take its place."""

    def __init__(self, trace: Trace, real: types.FunctionType, variable: str, label: str) -> None:
        super().__init__(trace, real, variable, label)
        code, home = trace.program.constant(real.__code__), trace.program.constant(real.__globals__)
        same = f"{variable}.__code__ is {code} and {variable}.__globals__ is {home}"
        trace.program.guard(same, f"{label} is another function")
        self.compares_identity = provenance.compares_identity(real.__code__)
        self.cells: list[tuple[ProxyHandler, types.CellType]] = []
        trace.functions.append(self)

    def builtin_special(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "__call__":
            return self.copy(*args, **kwargs)
        return super().builtin_special(name, args, kwargs)

    @functools.cached_property
    def copy(self) -> types.FunctionType:
        real, scopes = self.real, self.trace.scopes
        if provenance.uses(real.__code__, "MATCH_CLASS"):
            place = f"{real.__code__.co_filename}:{real.__code__.co_firstlineno}"
            raise TraceError(
                f"a class pattern in `match` cannot be traced; use isinstance\n  at {place}"
            )
        if id(real.__globals__) not in scopes:
            scopes[id(real.__globals__)] = GlobalsProxy(self.trace, real.__globals__)
        closure = tuple(map(self._cell, range(len(real.__closure__ or ()))))
        copy = types.FunctionType(real.__code__, scopes[id(real.__globals__)], closure=closure)
        if real.__defaults__:
            copy.__defaults__ = tuple(self._defaults("__defaults__").values())
        if real.__kwdefaults__:
            copy.__kwdefaults__ = self._defaults("__kwdefaults__")
        return copy

    def _defaults(self, name: str) -> dict[Any, Any]:
        """Numbers among the defaults count as literals."""
        program, held = self.trace.program, getattr(self.real, name)
        variable = program.let(f"{self.variable}.{name}", held)
        program.guard(f"len({variable}) == {len(held)}", f"a default of {self.label} changed")
        defaults = dict(held.items() if isinstance(held, dict) else enumerate(held))
        for key, value in defaults.items():
            expression, label = (
                f"{variable}[{program.literal(key)}]",
                f"{self.label}'s default {key}",
            )
            if isinstance(value, abstract.Number) and not _is_closure(self.real):
                program.guard(f"{expression} is {program.constant(value)}", f"{label} changed")
            else:
                defaults[key] = self.trace.read(expression, value, label)
        return defaults

    def _cell(self, position: int) -> types.CellType:
        real, name = self.real.__closure__[position], self.real.__code__.co_freevars[position]
        if name == "__class__":
            return types.CellType(real.cell_contents)
        variable = self.trace.program.let(f"{self.variable}.__closure__[{position}]", real)
        for function in self.trace.functions:
            for known, copy in function.cells:
                if known.real is real:
                    same = f"{variable} is {known.variable}"
                    self.trace.program.guard(same, f"{name} is another variable")
                    return copy
        watched, copy = ProxyHandler(self.trace, real, variable, name), types.CellType()
        self.cells.append((watched, copy))
        if _contents(real) is proxies.UNREAD:
            self.trace.give_up_reuse(f"{name} has no value yet")
        else:
            value = self.trace.read(f"{variable}.cell_contents", real.cell_contents, name)
            copy.cell_contents = watched.reads["cell_contents"] = value
        return copy

    def note_stores(self) -> None:
        for watched, copy in self.cells:
            if _contents(copy) is not watched.reads.get("cell_contents", proxies.UNREAD):
                watched.store(setattr, "cell_contents", _contents(copy))


def _is_closure(function: types.FunctionType) -> bool:
    """A nested function may be made anew for each call, with other defaults."""
    return "<" in function.__qualname__


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return proxies.UNREAD


class _Super:
    """`super()` for a proxy."""

    def __init__(self, watched: ProxyHandler, after: type) -> None:
        self.lookup = functools.partial(watched.inherited, after)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "lookup")(name)


def _super(*args: Any) -> Any:
    if not args:
        frame = sys._getframe(1)
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    after, watched = proxies.unwrapped(args[0]), proxies.watched(args[-1])
    return super(after, *args[1:]) if watched is None else _Super(watched, after)


def _extreme(builtin: Any, beats: Any, /, *args: Any, **options: Any) -> Any:
    """`max` or `min`. Among scalars of one dtype, which of them wins need not be known."""
    if options or not args:
        return builtin(*args, **options)
    items = list(args[0] if len(args) == 1 else args)
    tensors = [item for item in items if type(item) is Tensor and item._scalar]
    others = [item for item in items if issubclass(type(item), np.generic | HostScalar)]
    scalars = [*tensors, *others]
    if not tensors or len(scalars) < len(items) or len({item.dtype for item in scalars}) > 1:
        return builtin(items)
    best, *rest = items
    for item in rest:
        best = np.where(beats(item, best), item, best)[()]
    return best


def _watching_builtins(trace: Trace) -> dict[str, Any]:
    """The built-ins that would see through a stand-in, or fix a number without need."""

    def is_instance(value: Any, kinds: Any) -> bool:
        return is_subclass(apparent_type(value, trace), kinds)

    def is_subclass(kind: Any, kinds: Any) -> bool:
        if type(kinds) is tuple:
            return any(is_subclass(kind, each) for each in kinds)
        return issubclass(proxies.unwrapped(kind), proxies.unwrapped(kinds))

    def length(value: Any) -> Any:
        if issubclass(type(value), Indices):
            return value.length()
        return value.shape[0] if type(value) is Tensor and value.ndim else len(value)

    def show(*args: Any, **kwargs: Any) -> None:
        print(
            *(x if type(x) is Tensor else trace.release(x) for x in args), **trace.release(kwargs)
        )

    def load(name: str, *args: Any, **kwargs: Any) -> Any:
        module = __import__(name, *args, **kwargs)
        # NumPy's own C code imports its helpers through the built-ins of the running frame.
        from_statement = provenance.is_at(sys._getframe(1), "IMPORT_NAME")
        return trace.adopt(module, module.__name__) if from_statement else module

    return {
        "isinstance": is_instance,
        "issubclass": is_subclass,
        "len": length,
        "max": functools.partial(_extreme, max, operator.gt),
        "min": functools.partial(_extreme, min, operator.lt),
        "print": show,
        "super": _super,
        "__import__": load,
        **{
            kind.__name__: trace.adopt(kind, kind.__name__)
            for kind in (float, int, type, range, open, input)
        },
    }
