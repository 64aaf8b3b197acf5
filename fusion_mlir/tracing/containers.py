"""Copies of lists, dicts and sets. Only the items that the function reads are guarded."""

from __future__ import annotations

import collections
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from fusion_mlir.ir import pytree
from fusion_mlir.tracing import context, numbers
from fusion_mlir.tracing.attempts import SHORT_LIST, NotCompiled
from fusion_mlir.tracing.context import ABSENT, REAL_CLASS, Change, Mirror, Origin, Tracer

UNREAD = object()  # An item that exists, and that the function overwrote without reading it.
_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_UNHOOKED = ("__getattribute__", "__init__", "__sizeof__")


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return key is None or type(key) in (str, int, bool, bytes)


def _read_keys(trace: Tracer, expression: str, keys: list[Any], label: str) -> list[Any]:
    """The stand-ins for the keys of a dict or a set, which `expression` lists."""
    program, reason = trace.program, f"{label} holds other keys"
    listed = program.let(expression, keys)
    if all(type(key) is str for key in keys):
        program.guard(f"{listed} == {program.constant(keys)}", reason)
        return keys
    program.guard(f"len({listed}) == {len(keys)}", reason)
    read = (trace.read(f"{listed}[{n}]", key, f"a key of {label}") for n, key in enumerate(keys))
    return [numbers.concrete(key) for key in read]


class DictMirror(Mirror):
    """A dict, or the attributes of an object, or a module's globals. `base` has its methods."""

    def __init__(
        self, trace: Tracer, origin: Origin, copy: Any, base: Any = dict, *, argument: bool = False
    ) -> None:
        super().__init__(trace, origin, copy)
        self.base, self.argument, self.complete = base, argument, False
        self.loaded: dict[Any, Any] = {}  # What each key held when it was read.
        self.prefix: str | None = None  # If the keys are names: what precedes them in messages.

    def load(self, key: Any) -> None:
        context.note_handled_error()
        key = numbers.concrete(key)
        if not _is_plain_key(key):
            self.load_all()
        elif not (self.complete or key in self.loaded or dict.__contains__(self.copy, key)):
            if key in self.real:
                self.loaded[key] = self._read(key, self.real[key])
                dict.__setitem__(self.copy, key, self.loaded[key])
            else:
                self.loaded[key] = ABSENT
                absent = f"{self.program.literal(key)} not in {self.variable}"
                self.program.guard(absent, f"{self._label(key)} exists now")

    def length(self) -> int:
        """A large table's length needs no guard on each item, unless keys may have been added."""
        held = dict.keys(self.copy)
        if self.complete or any(self.loaded.get(key, ABSENT) is ABSENT for key in held):
            self.load_all()
            return len(held)
        same = f"len({self.variable}) == {len(self.real)}"
        self.program.guard(same, f"the length of {self.label} changed")
        return len(self.real)

    def _label(self, key: Any) -> str:
        if self.prefix is not None:
            return f"{self.prefix}{key}"
        return f"{self.label}[{key!r}]" if _is_plain_key(key) else f"an item of {self.label}"

    def _read(self, key: Any, value: Any, position: int = 0) -> Any:
        expression = f"{self.variable}[{self.program.literal(key)}]"
        if type(self.real) is not dict or not _is_plain_key(key):
            values = f"[*{self.program.call(self.base.values, self.variable)}]"
            expression = f"{self.program.let(values, None)}[{position}]"
        return self.trace.read(expression, value, self._label(key), argument=self.argument)

    def load_all(self) -> None:
        if self.complete:
            return
        self.complete, base = True, self.base
        listed = f"[*{self.variable}]"
        if type(self.real) is not dict:
            listed = f"[*{self.program.call(base.keys, self.variable)}]"
        keys = _read_keys(self.trace, listed, list(base.keys(self.real)), self.label)
        held, earlier, self.loaded = dict(base.items(self.copy)), self.loaded, {}
        base.clear(self.copy)
        for position, (key, value) in enumerate(zip(keys, base.values(self.real), strict=True)):
            if key not in held and key not in earlier:
                earlier[key] = held[key] = self._read(key, value, position)
            self.loaded[key] = earlier.get(key, UNREAD)
            if key in held:
                base.__setitem__(self.copy, key, held.pop(key))
        for key, value in held.items():
            base.__setitem__(self.copy, key, value)

    def changes(self) -> Iterator[Change]:
        now = dict(self.base.items(self.copy))
        now.pop("__warningregistry__", None)  # Python adds it to the globals of code that warns.
        before = {key: value for key, value in self.loaded.items() if value is not ABSENT}
        before.pop("__warningregistry__", None)
        kept = [key for key in before if key in now]
        if self.complete and list(now)[: len(kept)] != kept:
            yield (self.base.clear,)
            before = {}
        yield from ((self.base.__delitem__, key) for key in before if key not in now)
        store = operator.setitem if type(self.real) is dict else self.base.__setitem__
        yield from ((store, k, v) for k, v in now.items() if before.get(k, ABSENT) is not v)


@attrs.frozen(eq=False)
class Run:
    """A list's items as only the graph knows them: the first `count` rows of `buffers`."""

    count: Any  # A size; or a traced number, if it depends on the data.
    bound: Any  # A size that the count never exceeds, or None.
    item: Any  # The kind of each item, which has a buffer for each of its leaves.
    buffers: list[Any]
    capacity: Any

    @property
    def is_counted(self) -> bool:
        return isinstance(self.count, numbers.GraphNumber)


runs: Any = None  # `control.lists.RunOperations`, which needs this module.


class ListMirror(Mirror):
    """A list or a deque. Until it is read whole, the copy holds only what has been appended."""

    def __init__(
        self, trace: Tracer, origin: Origin, copy: Any, base: Any, *, argument: bool = False
    ) -> None:
        super().__init__(trace, origin, copy)
        self.base, self.argument, self.complete = base, argument, False
        self.loaded: list[Any] = []
        self.run: Run | None = None  # If there is one, it has taken all that the copy held.

    def length(self) -> Any:
        """A traced number, so that a list may grow from call to call."""
        if self.base is not list:
            return len(self.copy)
        held = list.__len__(self.copy) if self.run is None else runs.length(self.run)
        if self.complete:
            return held
        return self.trace.read(f"len({self.variable})", len(self.real), f"len({self.label})") + held

    def item(self, key: Any) -> Any:
        """`copy[key]`, if that can be told without reading the rest; else ABSENT."""
        if self.run is not None:
            item = runs.item(self.run, key, is_whole=self.complete)
            return self.trace.copies.watch(item, self.run)
        appended = self.base.__len__(self.copy)
        if self.complete or self.base is not list or not context.is_a(key, int | numbers.Replayed):
            return ABSENT
        if type(key) is int and -appended <= key < 0:
            return list.__getitem__(self.copy, key)
        if isinstance(key, numbers.Replayed) and not appended:
            index, text = key.example, key.variable
        else:
            index = operator.index(key)
            index += appended if index < 0 else 0
            text = str(index)
        if not (isinstance(index, int) and -len(self.real) <= index < len(self.real)):
            return ABSENT
        label = f"{self.label}[{getattr(key, 'label', index)}]"
        expression = f"{self.variable}[{text}]"
        return self.trace.read(expression, self.real[index], label, argument=self.argument)

    def load_all(self) -> None:
        if self.run is not None:
            taken = [self.trace.copies.watch(x, self.run) for x in runs.items(self.run)]
            list.extend(self.copy, taken)
            self.run = None
        if self.complete:
            return
        self.complete, base, variable = True, self.base, self.variable
        items = list(base.__iter__(self.real))
        if type(self.real) is not list:
            variable = self.program.let(f"[*{self.program.call(base.__iter__, variable)}]", items)
        self.loaded = read_items(self.trace, Origin(items, variable, self.label), self.argument)
        appended = list(base.__iter__(self.copy))
        base.clear(self.copy)
        base.extend(self.copy, self.loaded + appended)

    def changes(self) -> Iterator[Change]:
        if self.real is ABSENT:
            return
        if self.run is not None:
            if self.complete:
                raise NotCompiled(f"a loop both reads and lengthens {self.label}", "use an array")
            yield list.extend, self.run
        now, count = list(self.base.__iter__(self.copy)), len(self.loaded)
        if len(now) < count:
            yield (self.base.clear,)
            count = 0
        for position, (new, old) in enumerate(zip(now[:count], self.loaded, strict=False)):
            if new is not old:
                yield self.base.__setitem__, position, new
        yield from ((self.base.append, item) for item in now[count:])


class SetMirror(Mirror):
    """A set is read whole at once, as Python's C code reads it without calling any hook."""

    def __init__(self, trace: Tracer, origin: Origin, copy: Any) -> None:
        super().__init__(trace, origin, copy)
        self.loaded = read_members(trace, origin, set)
        set.update(copy, self.loaded)

    def changes(self) -> Iterator[Change]:
        before, now = set(self.loaded), set(self.copy)
        yield from ((set.discard, member) for member in before - now)
        yield from ((set.add, member) for member in now - before)


def read_members(trace: Tracer, origin: Origin, base: Any) -> list[Any]:
    listed = f"[*{trace.program.call(base.__iter__, origin.variable)}]"
    return _read_keys(trace, listed, list(base.__iter__(origin.real)), origin.label)


def read_items(trace: Tracer, origin: Origin, argument: bool) -> list[Any]:
    """The stand-ins for all items of a tuple or a list."""
    items, variable, label = origin
    if len(items) > SHORT_LIST and type(items[0]) in (int, float, tuple):
        trace.note_iteration(None)
    trace.program.guard(f"len({variable}) == {len(items)}", f"the length of {label} changed")
    return [
        trace.read(f"{variable}[{position}]", item, f"{label}[{position}]", argument=argument)
        for position, item in enumerate(items)
    ]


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
    if (mirror := mirror_of(self)).run is None:
        real_type(self).append(self, context.current().keep_text(item))
    else:
        mirror.run = runs.appended(mirror.run, item)
        mirror.trace.copies.watch(item, mirror.run)


def _extend(self: Any, items: Any) -> None:
    for item in [*items]:
        _append(self, item) if has_run(self) else list.append(self, item)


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
    list: _lazy_class(list, extend=_extend, __iadd__=_extended, **_GROWING),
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


def has_run(found: Any) -> bool:
    return type(found) is LAZY[list] and any(mirror.run for mirror in list_mirrors(found))


def as_array(found: Any) -> Any:
    """A list that has a run as an array, where it can be one."""
    mirror = mirror_of(found)
    array = runs.as_array(mirror.run) if mirror.complete else None
    return list(found) if array is None else array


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
