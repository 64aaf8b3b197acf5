"""Stand-ins for objects: each read through one leaves a guard, and each method is traced."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from fusion_mlir.errors import TraceError
from fusion_mlir.tracing import provenance

if TYPE_CHECKING:
    from fusion_mlir.tracing.trace import Trace

UNREAD = object()

_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_SPECIAL = (
    "call len iter reversed next contains getitem setitem delitem enter exit bool index int float "
    "neg pos abs invert lt le gt ge eq ne hash repr str"
)
_SPECIAL_NAMES = [
    *(f"__{name}__" for name in _SPECIAL.split()),
    *(f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r", "i")),
]
_FIELD_LISTS = ("__dataclass_fields__", "__attrs_attrs__")
_COPIERS = ("__copy__", "__deepcopy__", "__getstate__", "__reduce__", "__reduce_ex__")


@attrs.define(eq=False)
class Assignment:
    """`setter(owner, key, value)`, put off until the trace has succeeded."""

    setter: Callable[[Any, Any, Any], None]
    owner: ProxyHandler
    key: Any
    value: Any
    previous: Any  # What the function read there first, or UNREAD.


class Proxy:
    """What the traced function holds. It passes everything on to a `ProxyHandler`."""

    _fusion_watched: ProxyHandler

    def __getattribute__(self, name: str) -> Any:
        return _watched(self).attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        _watched(self).set_attribute(name, value)

    def __delattr__(self, name: str) -> None:
        raise TraceError(f"cannot delete {_watched(self).label}.{name} inside a traced function")

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, _watched(self).real)

    def __subclasscheck__(self, kind: Any) -> bool:
        return issubclass(unwrapped(kind), _watched(self).real)


def _watched(proxy: Proxy) -> ProxyHandler:
    found: ProxyHandler = object.__getattribute__(proxy, "_fusion_watched")
    return found


def watched(value: Any) -> ProxyHandler | None:
    return _watched(value) if issubclass(type(value), Proxy) else None


def unwrapped(value: Any) -> Any:
    return _watched(value).real if issubclass(type(value), Proxy) else value


@functools.lru_cache(1024)
def _proxy_class(kind: type) -> type[Proxy]:
    """A class with just the special methods that `kind` has, as Python looks for them there."""

    def forward(name: str) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: _watched(self).special(name, args, kwargs)

    members: dict[str, Any] = {
        name: forward(name) for name in _SPECIAL_NAMES if _lookup(kind, name) is not None
    }
    if issubclass(kind, type):
        members["__getitem__"] = forward("__getitem__")
    members |= {name: getattr(kind, name) for name in _FIELD_LISTS if hasattr(kind, name)}
    if issubclass(kind, list):
        members["__radd__"] = lambda self, other: other + list(self)
    made = type(kind.__name__, (Proxy,), members)
    for pattern in (Sequence, Mapping):  # For `match`.
        if issubclass(kind, pattern):
            pattern.register(made)
    return made


def _lookup(kind: type, name: str, after: type | None = None) -> Any:
    """The member of a class, not yet bound."""
    classes = kind.__mro__[kind.__mro__.index(after) + 1 :] if after else kind.__mro__
    return next((vars(each)[name] for each in classes if name in vars(each)), None)


def is_users_method(member: Any, trace: Trace) -> bool:
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if not isinstance(member, types.FunctionType):
        return hasattr(type(member), "around")
    generated = member.__globals__.get("__name__", "").startswith("namedtuple_")
    return not generated and not trace.is_library(inspect.unwrap(member))


class ProxyHandler:
    """A user's object, class or module. With no variable, the function made it itself."""

    def __init__(self, trace: Trace, real: Any, variable: str | None, label: str) -> None:
        self.trace, self.real, self.variable, self.label = trace, real, variable, label
        self.reads: dict[Any, Any] = {}  # By the attribute's name, or by `(key,)` for an item.
        trace.watchers.append(self)
        kind: Any = type(real)
        self.proxy: Any = object.__new__(_proxy_class(kind))
        object.__setattr__(self.proxy, "_fusion_watched", self)

    @property
    def is_passed(self) -> bool:
        """Whether a change to it is a write to an argument, and so no mere side effect."""
        return self.variable in self.trace.passed

    def attribute(self, name: str) -> Any:
        real = self.real
        if isinstance(real, type) and name == "__mro_entries__":
            return lambda bases: (real,)
        if name.startswith("__") and name.endswith("__") and name != "__dict__":
            member = _lookup(real if isinstance(real, type) else type(real), name)
            if not is_users_method(member, self.trace):
                return self._special_attribute(name)
        if (store := self.trace.stores.get((id(real), name))) is not None:
            return store.value
        member = _lookup(type(real), name)
        if isinstance(member, property) and is_users_method(member, self.trace):
            return self.bound(member, name)
        if self.variable is None:
            return self._own_attribute(name, member)
        if name not in self.reads:
            self.reads[name] = self._read_attribute(name)
        return self.reads[name]

    def _special_attribute(self, name: str) -> Any:
        """Python's own attributes are mostly fixed, and libraries need the real ones."""
        if name == "__class__":
            frame = sys._getframe(1)
            while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
                frame = frame.f_back
            is_spelt_out = provenance.is_at(frame, "LOAD_ATTR", "LOAD_METHOD")
            if is_spelt_out and type(frame.f_globals) is not dict:
                return self.class_proxy
        value = getattr(self.real, name)
        if name in _SPECIAL_NAMES and not isinstance(self.real, type):
            return lambda *args, **kwargs: self.special(name, args, kwargs)
        if name in _COPIERS and self.variable is not None:
            self.trace.give_up_reuse(f"{self.label} is copied")
        return value

    def _read_attribute(self, name: str) -> Any:
        program, label = self.trace.program, f"{self.label}.{name}"
        try:
            value = getattr(self.real, name)
        except AttributeError:
            absent = f"not hasattr({self.variable}, {program.constant(name)})"
            program.guard(absent, f"{label} exists now")
            raise
        expression = program.attribute(str(self.variable), name)
        return self.trace.read(expression, value, label, through=self.variable)

    def _own_attribute(self, name: str, member: Any) -> Any:
        """What an object made in this trace holds is a stand-in already; its class's is not."""
        if name in getattr(self.real, "__dict__", ()) or member is None:
            return getattr(self.real, name)
        if is_users_method(member, self.trace):
            return self.bound(member, name)
        if isinstance(member, functools.cached_property):
            value = self.real.__dict__[name] = self.trace.adopt(member.func, name)(self.proxy)
            return value
        if isinstance(member, types.FunctionType):
            return lambda *args, **kwargs: self.followed(member(self.real, *args, **kwargs))
        if hasattr(member, "__get__"):
            return getattr(self.real, name)
        return getattr(self.class_proxy, name)

    @property
    def class_proxy(self) -> Any:
        return self.trace.adopt(type(self.real), type(self.real).__name__)

    def bound(self, member: Any, name: str) -> Any:
        """A member of the class, with the proxy as `self`."""
        label = f"{type(self.real).__name__}.{name}"
        if isinstance(member, property):
            return self.trace.adopt(member.fget, label)(self.proxy)
        function = self.trace.adopt(getattr(member, "__func__", member), label)
        if isinstance(member, staticmethod):
            return function
        on_class = isinstance(member, classmethod) and not isinstance(self.real, type)
        return types.MethodType(function, self.class_proxy if on_class else self.proxy)

    def inherited(self, after: type, name: str) -> Any:
        """What `super().name` gives in a method of `after`."""
        member = _lookup(self.real if isinstance(self.real, type) else type(self.real), name, after)
        if is_users_method(member, self.trace):
            return self.bound(member, name)
        if name == "__setattr__":
            return functools.partial(self.store, object.__setattr__)
        if self.variable is not None:
            self.trace.give_up_reuse(f"{self.label} inherits {name} from a library")
        return getattr(super(after, self.real), name)

    def shows(self, store: Assignment) -> bool:
        """Whether this has read the place of a store that was made through another object."""
        other, mine = store.owner.real, self.real
        if isinstance(other, type) and other is not mine and store.key in self.reads:
            return issubclass(mine, other) if isinstance(mine, type) else isinstance(mine, other)
        if getattr(other, "__dict__", None) is mine:
            return (store.key,) in self.reads
        return getattr(mine, "__dict__", None) is other and store.key in self.reads

    def set_attribute(self, name: str, value: Any) -> None:
        member, hook = _lookup(type(self.real), name), _lookup(type(self.real), "__setattr__")
        if is_users_method(hook, self.trace):
            self.bound(hook, "__setattr__")(name, value)
        elif isinstance(member, property) and is_users_method(member.fset, self.trace):
            self.bound(member.fset, name)(value)
        else:
            self.store(setattr, name, value)

    def store(self, setter: Callable[[Any, Any, Any], None], key: Any, value: Any) -> None:
        if self.variable is None:
            setter(self.real, key, value)
            return
        slot = (key,) if setter is operator.setitem else key
        previous = self.reads.get(slot, UNREAD)
        self.trace.stores[id(self.real), slot] = Assignment(setter, self, key, value, previous)

    def special(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls one of the methods behind Python's operators."""
        member = _lookup(type(self.real), name)
        if is_users_method(member, self.trace):
            if self.variable is not None:
                self._guard_member(member, name)
            return self.bound(member, name)(*args, **kwargs)
        if name == "__hash__" or (name in ("__eq__", "__ne__") and _by_identity(self.real)):
            return self._identity_method(name, args)
        return self.builtin_special(name, args, kwargs)

    def _guard_member(self, member: Any, name: str) -> None:
        program = self.trace.program
        if isinstance(member, types.FunctionType):
            same = f"type({self.variable}).{name} is {program.constant(member)}"
            program.guard(same, f"{self.label}.{name} changed")

    def _identity_method(self, name: str, args: tuple[Any, ...]) -> Any:
        if self.variable is not None:
            same = f"{self.variable} is {self.trace.program.constant(self.real)}"
            self.trace.program.guard(same, f"{self.label} is another object")
        return getattr(operator, name, hash)(self.real, *map(unwrapped, args))

    def builtin_special(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`special`, for a method that is not the user's."""
        if isinstance(self.real, type):
            if name == "__call__":
                return self._construct(args, kwargs)
            if name == "__getitem__":
                return self.proxy
        if name == "__ne__":
            return not self.special("__eq__", args, kwargs)
        method = _lookup(type(self.real), name).__get__(self.real, type(self.real))
        if self.variable is None or isinstance(self.real, type) or name in ("__repr__", "__str__"):
            return method(*map(unwrapped, args), **kwargs)
        return self.trace.adopt(method, self.label)(*args, **kwargs)

    def _construct(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = self.real
        initialise = _lookup(kind, "__init__")
        if not is_users_method(initialise, self.trace):
            made = kind(*args, **kwargs)
            members = (member for each in kind.__mro__ for member in vars(each).values())
            has_methods = any(is_users_method(member, self.trace) for member in members)
            return made if isinstance(made, tuple) and not has_methods else self._own(made).proxy
        blank = kind.__new__ is object.__new__
        own = self._own(object.__new__(kind) if blank else kind.__new__(kind, *args, **kwargs))
        own.bound(initialise, "__init__")(*args, **kwargs)
        own.settle()
        return own.proxy

    def followed(self, result: Any) -> Any:
        """What an inherited method gave: `_replace` makes another instance of the user's class."""
        is_users = type(result) is type(self.real) and not self.trace.is_library(self.real)
        return self._own(result).proxy if is_users else result

    def _own(self, instance: Any) -> Made:
        return Made(self.trace, instance, None, self.label)


class Made(ProxyHandler):
    """An instance that the traced function made, of a class of the user's."""

    def attribute(self, name: str) -> Any:
        self.settle()
        return super().attribute(name)

    def settle(self) -> None:
        """Moves over the fields that `object.__setattr__` put on the proxy, in a frozen class."""
        fields = object.__getattribute__(self.proxy, "__dict__")
        for name in [name for name in fields if name != "_fusion_watched"]:
            object.__setattr__(self.real, name, fields.pop(name))


def _by_identity(value: Any) -> bool:
    return _lookup(type(value), "__eq__") is object.__eq__ or isinstance(value, type | np.ufunc)
