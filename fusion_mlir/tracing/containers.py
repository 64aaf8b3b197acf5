"""Copies of lists, dicts and sets. Only the items that the function reads are guarded."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Iterator
from typing import Any

from fusion_mlir.ir import pytree
from fusion_mlir.tracing import context
from fusion_mlir.tracing.container_mirrors import DictMirror, ListMirror, SetMirror, read_members
from fusion_mlir.tracing.context import ABSENT, REAL_CLASS, Mirror, Origin, Tracer

_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_UNHOOKED = ("__getattribute__", "__init__", "__sizeof__")


def _after_loading(base: Any, name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        context.load_all(self, *(arg for arg in args if context.is_a(arg, base)))
        return getattr(base, name)(self, *args, **kwargs) if name in vars(base) else NotImplemented

    return method


def _after_loading_key(name: str) -> Callable[..., Any]:
    def method(self: Any, key: Any, /, *rest: Any) -> Any:
        for mirror in context.mirrors_of(self):
            mirror.load(key)
        return getattr(dict, name)(self, key, *rest)

    return method


def mirror_of(copy: Any) -> Any:
    return context.mirrors_of(copy)[0]


def _dict_length(self: Any) -> int:
    """A debugger may ask for that of a frame's globals after the trace has ended."""
    length: int = mirror_of(self).length() if context.mirrors_of(self) else dict.__len__(self)
    return length


def _list_item(self: Any, key: Any) -> Any:
    if (item := mirror_of(self).item(key)) is not ABSENT:
        return item
    context.load_all(self)
    return real_type(self).__getitem__(self, key)


def _append(self: Any, item: Any) -> None:
    if (mirror := mirror_of(self)).buffered is None:
        real_type(self).append(self, context.current().keep_text(item))
    else:
        mirror.append_buffered(item)


def _pop(self: Any, *index: Any) -> Any:
    mirror = mirror_of(self)
    if mirror.buffered is not None and mirror.complete and index in ((), (-1,)):
        return mirror.pop_buffered()
    context.load_all(self)
    return list.pop(self, *index)


def _iterator(name: str) -> Callable[[Any], Iterator[Any]]:
    """Python's own would end early if a region moved the items to buffers meanwhile."""

    def reloading(self: Any, items: Iterator[Any]) -> Iterator[Any]:
        while True:
            if is_buffered(self):
                context.load_all(self)
            if (item := next(items, items)) is items:
                return
            yield item

    def method(self: Any) -> Iterator[Any]:
        context.load_all(self)
        return reloading(self, getattr(list, name)(self))

    return method


def _extend(self: Any, items: Any) -> None:
    for item in [*items]:
        _append(self, item) if is_buffered(self) else list.append(self, item)


def _extended(self: Any, items: Any) -> Any:
    _extend(self, items)
    return self


def _in_real_order(self: Any) -> Iterator[Any]:
    """Equal sets may list their members differently, and stand-ins hash differently too."""
    members, base = context.current().origins.get(id(self)), real_type(self)
    if members is None:
        return iter([*base.__iter__(self)])
    kept = [key for key in read_members(context.current(), members, base) if key in self]
    return iter(dict.fromkeys([*kept, *base.__iter__(self)]))


def real_type(copy: Any) -> Any:
    return context.real_class(type(copy))


def _lazy_class(base: type, **members: Any) -> Any:
    """A subclass whose methods read the real container first. `members` need less of it."""
    hooked = [name for name, member in vars(base).items() if isinstance(member, _METHODS)]
    hooked += ["__radd__"] if "__add__" in hooked else []
    return type(base.__name__, (base,), {
        **{name: _after_loading(base, name) for name in hooked if name not in _UNHOOKED},
        REAL_CLASS: base,
        "__slots__": (),
        "__class__": base,
        # What libraries make by `type(x)(...)` or `copy.copy(x)` is a plain container.
        "__new__": lambda _, *args, **kwargs: base(*args, **kwargs),
        "__reduce_ex__": lambda self, _: (base, (self.copy(),)),
        "__hash__": base.__hash__,
        **members,
    })  # fmt: skip


_GROWING = {
    "append": _append,
    "__getitem__": _list_item,
    "__bool__": lambda self: bool(mirror_of(self).length() > 0),
}
_Deque: Any = collections.deque
LAZY: dict[type, Any] = {
    dict: _lazy_class(
        dict,
        __setitem__=dict.__setitem__,
        __len__=_dict_length,
        **{name: _after_loading_key(name) for name in ("__getitem__", "__contains__", "get")},
    ),
    list: _lazy_class(
        list,
        extend=_extend,
        pop=_pop,
        __iadd__=_extended,
        **{name: _iterator(name) for name in ("__iter__", "__reversed__")},
        **_GROWING,
    ),
    _Deque: _lazy_class(_Deque, __reduce_ex__=_after_loading(_Deque, "__reduce_ex__"), **_GROWING),
    set: _lazy_class(set, __iter__=_in_real_order),
    frozenset: _lazy_class(frozenset, __iter__=_in_real_order),
}
# The classes whose instances hold items, each before its own bases.
BASES = (collections.OrderedDict, collections.defaultdict, dict, list, _Deque, set)


def fill(trace: Tracer, origin: Origin, copy: Any, base: Any, argument: bool) -> None:
    """Gives an empty copy its mirror. A subclass has no hooks, so it is read whole."""
    mirror: Mirror
    if base is _Deque:
        limit = origin.real.maxlen
        trace.program.guard(f"{origin.variable}.maxlen == {limit}", f"{origin.label} changed")
        base.__init__(copy, (), limit)
    if base is set:
        mirror = SetMirror(trace, origin, copy)
    else:
        kind = DictMirror if issubclass(base, dict) else ListMirror
        mirror = kind(trace, origin, copy, base, argument=argument)
    if type(origin.real) not in LAZY or base.__name__ in trace.options.eager:
        mirror.load_all()


def container(trace: Tracer, origin: Origin, argument: bool) -> Any:
    """The copy of a container of one of the types in LAZY."""
    base: Any = type(origin.real)
    if base is frozenset:
        return base.__new__(LAZY[base], read_members(trace, origin, base))
    copy = trace.remember(origin, base.__new__(LAZY[base]))
    fill(trace, origin, copy, base, argument)
    return copy


def local_list(items: list[Any]) -> Any:
    """A list that the function makes, with the hooks that let a loop append to it."""
    made = list.__new__(LAZY[list])
    list.extend(made, items)
    ListMirror(context.current(), Origin(ABSENT, "", "a list"), made, list).complete = True
    return made


def released(made: Any) -> list[Any]:
    """A local list that nothing else refers to, as a plain one."""
    del context.current().mirrors[id(made)]
    return list(list.__iter__(made))


def list_mirrors(found: Any) -> list[ListMirror]:
    return [mirror for mirror in context.mirrors_of(found) if isinstance(mirror, ListMirror)]


def is_buffered(found: Any) -> bool:
    return type(found) is LAZY[list] and any(mirror.buffered for mirror in list_mirrors(found))


def namespace(trace: Tracer, origin: Origin, prefix: str, copy: Any = None) -> Any:
    """The copy of a `__dict__`. Its owner calls `load`, so any dict can serve as `copy`."""
    if trace.known(origin.real) or type(origin.real) is not dict:
        return trace.read(origin.variable, origin.real, origin.label)
    copy = trace.remember(origin, dict.__new__(LAZY[dict]) if copy is None else copy)
    DictMirror(trace, origin, copy).prefix = prefix
    return copy


def opened(value: Any) -> Any:
    """`value` with plain lists and dicts in place of lazy ones, for code that tests exact types."""
    items = pytree.children(value)
    if items is None or not (type(value) in (list, tuple, dict) or real_type(value) in LAZY):
        return value
    rebuild = real_type(value)
    if isinstance(value, dict):
        return rebuild((key, opened(item)) for key, item in items)
    return rebuild(opened(item) for _, item in items)
