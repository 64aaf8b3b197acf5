"""Stand-ins for functions and modules. A function runs as a copy whose globals are a lazy dict."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

from fusion_mlir.errors import TraceError
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import bytecode, containers, context, numbers, provenance
from fusion_mlir.tracing.attempts import NotCompiled
from fusion_mlir.tracing.classes import SlotMirror
from fusion_mlir.tracing.context import ABSENT, Origin, StandIn, Tracer
from fusion_mlir.tracing.control import rewriting

_NAMES = ("__name__", "__qualname__", "__module__", "__doc__")


class _HasAttributes(StandIn):
    """An object whose attributes are the items of its `__dict__`."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return context.current().class_of(self)
        attributes = _attributes(self)
        if name == "__dict__":
            return attributes
        value = attributes.get(name, ABSENT)
        return type(self).missing(self, name) if value is ABSENT else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__"):
            raise NotCompiled(f"it sets {context.origin(self).label}.{name}")
        _attributes(self)[name] = value

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        del _attributes(self)[name]

    def missing(self, name: str) -> Any:
        raise NotImplementedError


def _attributes(stand_in: StandIn) -> Any:
    trace, (real, variable, label) = context.current(), context.origin(stand_in)
    is_module = isinstance(real, types.ModuleType)
    held = trace.program.constant(vars(real)) if is_module else f"{variable}.__dict__"
    place = Origin(vars(real), trace.program.let(held, vars(real)), f"vars({label})")
    return containers.namespace(trace, place, f"{label}.")


class ModuleStandIn(_HasAttributes):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        real, variable, label = context.origin(self)
        trace = context.current()
        if not provenance.is_users(real, trace.package):
            trace.outside(getattr, real, name)  # A library may import it only now.
        value = vars(real).get(name)
        # A literal, not a run-time scalar, as `np.pi` never changes.
        if type(value) in (int, float) and provenance.is_standard(real):
            trace.program.guard_same(
                trace.program.attribute(variable, name), value, f"{label}.{name}"
            )
            return value
        return super().__getattribute__(name)

    def missing(self, name: str) -> Any:
        trace, (real, variable, label) = context.current(), context.origin(self)
        if provenance.is_users(real, trace.package):
            if (hook := _attributes(self).get("__getattr__")) is None:
                raise AttributeError(f"module {real.__name__!r} has no attribute {name!r}")
            return hook(name)
        value = trace.outside(getattr, real, name)
        return trace.read(trace.program.attribute(variable, name), value, f"{label}.{name}")


class FunctionStandIn(_HasAttributes):
    """A function that the trace follows. Any other with its code and globals may take its place."""

    __slots__ = ("copy",)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        context.note_handled_error()
        try:
            copy = object.__getattribute__(self, "copy")
        except AttributeError:
            copy = _copy(context.current(), context.origin(self))
            object.__setattr__(self, "copy", copy)
        try:
            return copy(*args, **kwargs)
        except (NotCompiled, Exception) as error:
            if not isinstance(error, TraceError):  # Such as a draw that would become a constant.
                _note_failure(self, (args, kwargs))
            raise

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def missing(self, name: str) -> Any:
        real, variable, label = context.origin(self)
        if name in ("__call__", "__get__", "__copy__", "__deepcopy__"):
            return object.__getattribute__(self, name)
        if not hasattr(types.FunctionType, name) and name not in _NAMES:
            raise AttributeError(f"'function' object has no attribute {name!r}")
        return context.current().read(f"{variable}.{name}", getattr(real, name), f"{label}.{name}")


def _note_failure(stand_in: FunctionStandIn, arguments: Any) -> None:
    """What a library gives for constants is a constant to `record`, which need not follow it."""
    trace, real = context.current(), context.origin(stand_in).real
    if not trace.options.frozen or type(real) is not types.FunctionType or _has_traced(arguments):
        return
    inner = inspect.unwrap(real)
    if not provenance.is_standard(inner) and not provenance.is_users(inner, trace.package):
        trace.failed_library_call = real


def _has_traced(values: Any) -> bool:
    return context.has_leaf(Tensor | numbers.Traced, values)


def function(trace: Tracer, origin: Origin) -> FunctionStandIn:
    (real, variable, label), constant = origin, trace.program.constant
    same = f"{variable}.__code__ is {constant(real.__code__)}"
    if not trace.program.is_constant(variable):
        same += f" and {variable}.__globals__ is {constant(real.__globals__)}"
    trace.program.guard(same, f"{label} is another function")
    return FunctionStandIn()


def calling(action: Callable[..., Any]) -> FunctionStandIn:
    """The stand-in for a wrapper that has attributes of its own, and whose call means `action`."""
    stand_in = FunctionStandIn()
    object.__setattr__(stand_in, "copy", action)
    return stand_in


def _copy(trace: Tracer, origin: Origin) -> types.FunctionType:
    real, variable, label = origin
    program, code = trace.program, real.__code__
    trace.enter(code)
    home = program.let(program.constant(real.__globals__), real.__globals__)
    scope = containers.namespace(trace, Origin(real.__globals__, home, "globals()"), "")
    mirror: Any = context.mirrors_of(scope)[0]
    # Python reads these without calling a hook.
    for name, value in (
        ("__builtins__", trace.builtins),
        ("__name__", mirror.real.get("__name__")),
    ):
        scope[name] = mirror.loaded[name] = value
    for name in bytecode.features(code).raw_globals:
        mirror.load(name)
    closure = tuple(
        _cell(trace, Origin(cell, program.let(f"{variable}.__closure__[{n}]", cell), name))
        for n, (name, cell) in enumerate(zip(code.co_freevars, real.__closure__ or (), strict=True))
    )
    if trace.options.control:
        code = rewriting.rewritten(code, real.__globals__, trace.options.lazy)
    copy = types.FunctionType(_with_templates(code), scope, closure=closure)
    if defaults := real.__defaults__:
        expression = f"{variable}.__defaults__"
        # Numbers count as literals, unless the function may be made anew for each call.
        if "<" not in real.__qualname__ and all(map(numbers.is_number, defaults)):
            program.guard_same(expression, defaults, f"a default of {label}")
        else:
            defaults = trace.read(expression, defaults, f"the defaults of {label}")
        copy.__defaults__ = defaults
    if real.__kwdefaults__:
        named = trace.read(f"{variable}.__kwdefaults__", real.__kwdefaults__, f"{label}'s defaults")
        copy.__kwdefaults__ = named.copy()
    return copy


def _cell(trace: Tracer, origin: Origin) -> Any:
    if trace.known(origin.real):
        return trace.read(origin.variable, origin.real, origin.label)
    copy = trace.remember(origin, types.CellType())
    SlotMirror(trace, origin, copy, {"cell_contents": origin.label}).load_all()
    return copy


class Template(str):
    """A literal such as `"%.3f"`, whose `%` would otherwise ask a traced value for its float."""

    __slots__ = ()
    __fusion_class__ = str

    def __mod__(self, values: Any) -> str:
        is_traced = _has_traced(values)
        text = context.current().text(operator.mod, str(self), values) if is_traced else None
        return text or str(self) % values


# Code objects compare such constants by identity, and a restart must find its code equal.
_template = functools.cache(Template)


@functools.lru_cache(1024)
def _has_modulo(code: types.CodeType) -> bool:
    return any(each.argrepr == "%" for each in bytecode.instructions(code))


def _with_templates(code: types.CodeType) -> types.CodeType:
    def replaced(constant: Any) -> Any:
        if isinstance(constant, types.CodeType):
            return _with_templates(constant)
        is_template = type(constant) is str and "%" in constant and _has_modulo(code)
        return _template(constant) if is_template else constant

    constants = tuple(map(replaced, code.co_consts))
    unchanged = all(map(operator.is_, constants, code.co_consts))
    return code if unchanged else code.replace(co_consts=constants)
