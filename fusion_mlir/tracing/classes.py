"""Copies of the user's classes and of their instances.

The copy of a class is a real class, so Python itself resolves properties, `super()`, `__getattr__`
and the rest. Its members, and the attributes of its instances, are read when they are first used.
"""

from __future__ import annotations

import abc
import collections
import enum
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from fusion_mlir.tracing import bytecode, containers, context, numbers, provenance
from fusion_mlir.tracing.attempts import NotCompiled
from fusion_mlir.tracing.container_mirrors import read_items
from fusion_mlir.tracing.context import (
    ABSENT,
    REAL_CLASS,
    Change,
    Mirror,
    Origin,
    Tracer,
    class_dict,
)

_VALUE_BASES = (tuple, int, float, str)
# Plain holders of attributes in the standard library. Their copy is a subclass with the hooks.
_NAMESPACES = ("types.SimpleNamespace", "argparse.Namespace", "collections.UserDict",
               "collections.UserList", "collections.ChainMap")  # fmt: skip
DICTS = (collections.OrderedDict, collections.defaultdict, collections.Counter)
# Whoever asks for one of these is about to see every attribute.
_REVEALING = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__")
_NOT_COPIED = ("__dict__", "__weakref__", "__slotnames__", "_abc_impl")
_DECLARED = ("__module__", "__slots__", "__orig_bases__")  # Needed when the class is made.
# The members that only describe the class, and that libraries need as they are.
_DESCRIPTIONS = ("__abstractmethods__", "__annotat", "__attrs_attrs__", "__attrs_props__",
                 "__dataclass_", "__doc__", "__match_args__", "__parameters__")  # fmt: skip
TUPLE_FIELD = type(vars(collections.namedtuple("Example", "field"))["field"])


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_namespace(kind: type) -> bool:
    return f"{kind.__module__}.{kind.__name__}" in _NAMESPACES


def builtin_base(kind: type) -> Any:
    """The class written in C that lays out the instances of `kind`."""
    while provenance.is_python_class(kind) and kind.__base__ is not None:
        kind = kind.__base__
    return kind


def slots(kind: type) -> dict[str, Any]:
    """The descriptors of the attributes that an instance keeps outside its `__dict__`."""
    members = (pair for each in kind.__mro__[::-1] for pair in class_dict(each).items())
    return {
        name: member
        for name, member in members
        if type(member) is types.MemberDescriptorType and not _is_dunder(name)
    }


def is_copied(kind: type, package: str) -> bool:
    """Whether a trace can copy the class. It needs nothing from a library that holds state."""
    if _is_namespace(kind):
        return True
    if not provenance.is_users(kind, package) or not provenance.is_pure(type(kind)):
        return False
    # A copy would run a finaliser at the wrong time, and could not hold an extension's fields.
    if "__del__" in vars(kind) or type(vars(kind).get("__new__")) is types.BuiltinFunctionType:
        return False
    base = builtin_base(kind)
    known = (object, types.SimpleNamespace, *_VALUE_BASES, *containers.BASES)
    return (base in known or issubclass(base, BaseException)) and all(
        is_copied(each, package) or (provenance.is_pure(each) and each.__module__ != "numpy")
        for each in kind.__bases__
    )


def has_copied_instances(kind: type, package: str) -> bool:
    return kind in DICTS or (is_copied(kind, package) and not issubclass(kind, BaseException))


def is_plain_enum(kind: type) -> bool:
    """Whether an enum has nothing but constants, so that it can stand for itself."""
    if not issubclass(kind, enum.Enum):
        return False
    names = (name for holder in (kind, *kind) for name in vars(holder))
    if any(name not in kind.__members__ and not name[0] == name[-1] == "_" for name in names):
        return False
    members = (pair for each in kind.__mro__ for pair in vars(each).items())
    functions = (getattr(m, "__func__", getattr(m, "fget", m)) for _, m in members)
    if any(type(f) is types.FunctionType and not provenance.is_standard(f) for f in functions):
        return False
    values = (each.value if type(each.value) is tuple else [each.value] for each in kind)
    return all(isinstance(item, int | float | str | None) for value in values for item in value)


class LazyMember:
    """Holds the place of a class's member until it is used."""

    def __init__(self, mirror: ClassMirror, name: str) -> None:
        self.load = functools.partial(mirror.member, name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        member = self.load()
        bind = getattr(type(member), "__get__", None)
        return member if bind is None else bind(member, instance, owner)


class _DataMember(LazyMember):
    def __set__(self, instance: Any, value: Any) -> None:
        type(member := self.load()).__set__(member, instance, value)

    def __delete__(self, instance: Any) -> None:
        type(member := self.load()).__delete__(member, instance)


class ClassMirror(Mirror):
    def __init__(self, trace: Tracer, origin: Origin) -> None:
        real = origin.real
        self.members = {} if _is_namespace(real) else vars(real)
        bases = [trace.adopt(base, base.__name__) for base in real.__bases__]
        bases = [real] if _is_namespace(real) else [_as_base(base) for base in bases]
        declared = {name: self.members[name] for name in _DECLARED if name in self.members}
        declared |= {REAL_CLASS: real, "__qualname__": real.__qualname__}
        make: Any = abc.ABCMeta.__new__ if isinstance(real, abc.ABCMeta) else type.__new__
        metaclass: Any = type(real)
        copy = make(_metaclass(metaclass), real.__name__, tuple(bases), declared)
        super().__init__(trace, origin, copy)
        # Special methods are looked up without a hook, so this guards against new ones.
        self._members = self.program.constant(self.members)
        if self.members:
            same_count = f"len({self._members}) == {len(self.members)}"
            same_bases = f"{origin.variable}.__bases__ is {self.program.constant(real.__bases__)}"
            reason = f"the class {real.__name__} has other members"
            self.program.guard(f"{same_count} and {same_bases}", reason)
        placeholders = {name: self._placeholder(name) for name in self.members}
        for name, member in (placeholders | _hooks(self)).items():
            if member is not ABSENT:
                type.__setattr__(copy, name, member)
        self.loaded = dict(class_dict(copy))

    def _placeholder(self, name: str) -> Any:
        member = self.members[name]
        if name in _NOT_COPIED or type(member) is types.MemberDescriptorType:
            return ABSENT
        is_declaration = name in _DECLARED or name.startswith(_DESCRIPTIONS)
        if is_declaration or (name == "__hash__" and member is None) or type(member) is TUPLE_FIELD:
            return member
        return (_DataMember if hasattr(type(member), "__set__") else LazyMember)(self, name)

    def member(self, name: str) -> Any:
        real, label = self.members[name], f"{self.real.__name__}.{name}"
        member = self.trace.read(f"{self._members}[{self.program.literal(name)}]", real, label)
        if hasattr(type(real), "__get__") and not hasattr(type(member), "__get__"):
            raise NotCompiled(f"it uses {label}, a {type(real).__name__}")
        return member

    def load(self, key: Any) -> None:
        if self.members and key not in self.members:
            absent = f"{self.program.literal(key)} not in {self._members}"
            self.program.guard(absent, f"{self.real.__name__}.{key} exists now")

    def load_all(self) -> None:
        for name, member in list(class_dict(self.copy).items()):
            if context.is_a(member, LazyMember) and not _is_dunder(name):
                self.loaded[name] = member.load()
                type.__setattr__(self.copy, name, self.loaded[name])

    def changes(self) -> Iterator[Change]:
        now = class_dict(self.copy)
        yield from ((delattr, name) for name in self.loaded if name not in now)
        for name, member in now.items():
            if member is not self.loaded.get(name, ABSENT) and name not in _NOT_COPIED:
                yield setattr, name, member


def _as_base(stand_in: Any) -> Any:
    return stand_in if context.mirrors_of(stand_in) else context.real_class(stand_in)


def _guard_lookup(kind: type, name: str) -> None:
    """Guards that the classes which a search for `name` passes over do not gain it."""
    for each in type.__getattribute__(kind, "__mro__"):
        if name in class_dict(each):
            return
        for mirror in context.mirrors_of(each):
            mirror.load(name)


@functools.cache
def _metaclass(real: Any) -> type:
    def get(kind: type, name: str) -> Any:
        if name == "__dict__" and bytecode.is_traced(bytecode.caller()):
            context.load_all(kind)
        elif name == "__subclasses__" and bytecode.is_traced(bytecode.caller()):
            raise NotCompiled("it lists the subclasses of a class")
        elif not _is_dunder(name):
            _guard_lookup(kind, name)
        return type.__getattribute__(kind, name)

    bases = (_metaclass(base) for base in real.__bases__ if issubclass(base, type))
    return type(real.__name__, (real, *bases), {"__getattribute__": get, REAL_CLASS: real})


def _load_attribute(instance: Any, name: str) -> None:
    mirrors = context.mirrors_of(instance)
    if name in _REVEALING:
        context.load_all(instance)
    elif name != "__class__":
        for mirror in mirrors:
            if isinstance(mirror, InstanceMirror) and mirror.holds(name):
                return
        _guard_lookup(type(instance), name)


def _hooks(mirror: ClassMirror) -> dict[str, Any]:
    """The methods that read the real instance before Python, or the user's own hook, looks."""
    copy, real = mirror.copy, mirror.real

    def hook(name: str, before: Callable[..., None]) -> Any:
        def method(self: Any, /, *args: Any) -> Any:
            before(self, *args)
            if name in mirror.members:
                return mirror.member(name)(self, *args)
            return getattr(super(copy, self), name)(*args)

        return method

    def refuse_subclass(kind: type, /, **_: Any) -> None:
        if REAL_CLASS not in class_dict(kind):
            raise NotCompiled(f"it derives a class from {real.__name__}")

    def refuse_address(instance: Any) -> None:
        if context.real_class(type(instance)).__repr__ is object.__repr__:
            raise NotCompiled(f"it formats the address of a {real.__name__}")

    hooks = {
        "__getattribute__": hook("__getattribute__", _load_attribute),
        "__delattr__": hook("__delattr__", lambda instance, _: context.load_all(instance)),
    }
    if real is types.SimpleNamespace:
        hooks |= {name: hook(name, context.load_all) for name in ("__repr__", "__eq__", "__ne__")}
    elif real.__repr__ is object.__repr__:
        hooks["__repr__"] = hook("__repr__", refuse_address)
    if "__init_subclass__" in mirror.members:
        hooks["__init_subclass__"] = classmethod(refuse_subclass)
    return hooks


def stored_attribute(owner: Any, name: str) -> Any:
    """What a slot, a cell or `__dict__` holds, or ABSENT. No code of the user's runs."""
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return ABSENT


class SlotMirror(Mirror):
    """The named slots of an object, such as the contents of a cell."""

    def __init__(self, trace: Tracer, origin: Origin, copy: Any, labels: dict[str, str]) -> None:
        super().__init__(trace, origin, copy)
        self.labels, self.loaded = labels, dict[str, Any]()

    def load(self, key: Any) -> None:
        if key not in self.labels or key in self.loaded:
            return
        value, program = stored_attribute(self.real, key), self.program
        expression = program.call(stored_attribute, self.variable, program.literal(key))
        if value is ABSENT:
            program.guard(f"{expression} is {program.constant(ABSENT)}", f"{key} exists now")
        else:
            if type(self.real) is types.CellType:
                expression = f"{self.variable}.{key}"
            value = self.trace.read(expression, value, self.labels[key])
            if stored_attribute(self.copy, key) is ABSENT or key == "default_factory":
                object.__setattr__(self.copy, key, value)
        self.loaded[key] = value

    def load_all(self) -> None:
        for name in self.labels:
            self.load(name)

    def changes(self) -> Iterator[Change]:
        for name in self.labels:
            now = stored_attribute(self.copy, name)
            if now is not self.loaded.get(name, ABSENT):
                yield (
                    (object.__delattr__, name) if now is ABSENT else (object.__setattr__, name, now)
                )


class InstanceMirror(SlotMirror):
    """An instance: its slots, and its `__dict__`, which has a mirror of its own."""

    def __init__(self, trace: Tracer, origin: Origin, copy: Any) -> None:
        real, variable, label = origin
        names = [name for name in slots(type(real)) if name != "maxlen"]
        super().__init__(trace, origin, copy, {name: f"{label}.{name}" for name in names})
        self.kind, self.attributes = type(copy), stored_attribute(copy, "__dict__")
        if (held := stored_attribute(real, "__dict__")) is ABSENT:
            return
        expression = f"{variable}.__dict__"
        if type(type(real).__getattribute__) is types.FunctionType:
            expression = self.program.call(stored_attribute, variable, "'__dict__'")
        place = Origin(held, self.program.let(expression, held), f"vars({label})")
        # A SimpleNamespace cannot be given another dict.
        fixed = self.attributes if isinstance(real, types.SimpleNamespace) else None
        self.attributes = containers.namespace(trace, place, f"{label}.", fixed)
        if self.attributes is not fixed:
            object.__setattr__(copy, "__dict__", self.attributes)

    def holds(self, name: str) -> bool:
        """Reads one attribute, and says whether the instance itself has it."""
        self.load(name)
        if self.attributes is ABSENT or name in self.labels:
            return name in self.labels
        for mirror in context.mirrors_of(self.attributes):
            mirror.load(name)
        return dict.__contains__(self.attributes, name)

    def load_all(self) -> None:
        super().load_all()
        if self.attributes is not self.copy:
            context.load_all(self.attributes)

    def changes(self) -> Iterator[Change]:
        same_dict = stored_attribute(self.copy, "__dict__") is self.attributes
        if not same_dict or type(self.copy) is not self.kind:
            raise NotCompiled(f"it replaces the class or the __dict__ of {self.label}")
        return super().changes()


def instance(trace: Tracer, origin: Origin, argument: bool) -> Any:
    """The copy of an object for whose class `has_copied_instances` holds."""
    real, variable, label = origin
    kind, base = trace.adopt(type(real), type(real).__name__), builtin_base(type(real))
    parts = []
    if base in _VALUE_BASES:
        [value] = base.__getnewargs__(real)
        if base is tuple and type(real).__getitem__ is tuple.__getitem__:
            parts = [read_items(trace, Origin(value, variable, label), argument)]
        else:
            expression = f"{trace.program.call(base.__getnewargs__, variable)}[0]"
            value = trace.read(expression, value, label, argument=argument)
            parts = [value if base is tuple else numbers.concrete(value)]
    copy = trace.remember(origin, base.__new__(kind, *parts))
    mirror = InstanceMirror(trace, origin, copy)
    if base in containers.BASES:
        containers.fill(trace, origin, copy, base, argument)
    if kind in DICTS or base is collections.defaultdict or "object" in trace.options.eager:
        mirror.load_all()
    return copy
