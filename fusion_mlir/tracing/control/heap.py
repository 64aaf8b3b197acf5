"""Finds what a region has changed among Python's objects, by comparing all that it can reach."""

from __future__ import annotations

import collections
import enum
import functools
import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import numpy as np

from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import classes, containers, context, numbers, opaque, provenance
from fusion_mlir.tracing.container_mirrors import UNREAD, BufferedItems
from fusion_mlir.tracing.context import ABSENT, Tracer, is_a
from fusion_mlir.tracing.control.regions import Unrollable
from fusion_mlir.tracing.sequences import Indices

_CONTENTS = object()  # The key of everything in a list, a set or an ndarray.
DICT_VIEWS = tuple(map(type, (vars(object).keys(), vars(object).values(), vars(object).items())))
# These never change, but what they refer to may.
_WRAPPERS = (
    tuple, frozenset, slice, functools.partial, property, staticmethod, classmethod,
    types.MethodType, types.MappingProxyType, types.MethodWrapperType, BaseException,
    *DICT_VIEWS,
)  # fmt: skip
_UNCHANGING = (
    Tensor, numbers.Traced, Indices, context.StandIn, classes.LazyMember, enum.Enum, str, int,
    float, np.ufunc, np.errstate, types.ModuleType, types.TracebackType, types.GetSetDescriptorType,
    types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType,
    classes.TUPLE_FIELD,
)  # fmt: skip


class Items(tuple[Any, ...]):
    """What a list or a deque holds."""

    __slots__ = ()
    can_grow = False


class GrowingItems(Items):
    """Those of a list with hooks, which can also hold items that only the graph knows."""

    __slots__ = ()
    can_grow = True


@attrs.frozen
class Slot:
    """Somewhere that holds an object: a variable, an attribute, a dict's key, or a list's items."""

    holder: Any = attrs.field(eq=id)
    key: Any

    def get(self) -> Any:
        for mirror in () if self.key is _CONTENTS else context.mirrors_of(self.holder):
            mirror.load(self.key)
        return contents(self.holder).get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        holder, key = self.holder, self.key
        base: Any = next((each for each in containers.BASES if is_a(holder, each)), None)
        if key is _CONTENTS:
            _set_contents(holder, base, value)
        elif is_a(holder, dict):
            if value is not ABSENT:
                base.__setitem__(holder, key, value)
            elif dict.__contains__(holder, key):
                base.__delitem__(holder, key)
        else:
            owner: Any = type if is_a(holder, type) else object
            if value is not ABSENT:
                owner.__setattr__(holder, key, value)
            elif key in contents(holder):
                owner.__delattr__(holder, key)


def variable(cell: types.CellType) -> Slot:
    return Slot(cell, "cell_contents")


def _set_contents(holder: Any, base: Any, value: Any) -> None:
    if base is None:
        np.asarray(holder)[...] = np.frombuffer(value, np.asarray(holder).dtype).reshape(
            np.shape(holder)
        )
    elif base is collections.OrderedDict:
        for key in filter(holder.__contains__, value):
            base.move_to_end(holder, key)
    else:
        base.clear(holder)
        for mirror in containers.list_mirrors(holder):
            mirror.buffered = None if isinstance(value, Items) else value
        if isinstance(value, Items | frozenset):
            (base.update if base is set else base.extend)(holder, value)


def contents(holder: Any) -> dict[Any, Any]:
    """What can change in an object. It runs none of the user's code, and loads nothing."""
    if is_a(holder, type):
        return dict(context.class_dict(holder))
    if is_a(holder, np.ndarray | bytearray):
        return {_CONTENTS: np.asarray(holder).tobytes()}
    names = ["cell_contents"] if type(holder) is types.CellType else classes.slots(type(holder))
    found: dict[Any, Any] = {name: classes.stored_attribute(holder, name) for name in names}
    found = {name: value for name, value in found.items() if value is not ABSENT}
    if is_a(holder, dict):
        found.update(dict.items(holder))
        if is_a(holder, collections.OrderedDict):
            found[_CONTENTS] = Items(collections.OrderedDict.keys(holder))
    elif is_a(holder, set):
        found[_CONTENTS] = frozenset(set.__iter__(holder))
    elif is_a(holder, list | collections.deque):
        base: Any = list if is_a(holder, list) else collections.deque
        buffered = [
            mirror.buffered for mirror in containers.list_mirrors(holder) if mirror.buffered
        ]
        kind = GrowingItems if type(holder) is containers.LAZY[list] else Items
        found[_CONTENTS] = buffered[0] if buffered else kind(base.__iter__(holder))
    return found


def is_same(before: Any, now: Any) -> bool:
    if isinstance(before, Items) and isinstance(now, Items):
        return len(before) == len(now) and all(x is y for x, y in zip(before, now, strict=True))
    is_copy = type(before) is type(now) and type(before) in (bytes, frozenset)
    return before is now or (is_copy and before == now)


def _loaded(holder: Any) -> dict[Any, Any]:
    """What the trace has read from the caller's object of which this is a copy."""
    found: dict[Any, Any] = {}
    for mirror in context.mirrors_of(holder):
        loaded = getattr(mirror, "loaded", None)
        found |= loaded if isinstance(loaded, dict) else {_CONTENTS: loaded}
    return found


class Snapshot:
    """The state of the objects that `roots` reach, and of the copies of the caller's objects."""

    def __init__(self, trace: Tracer, roots: Iterable[Any]) -> None:
        self._trace = trace
        self._seen: dict[int, Any] = {}
        self._holders: dict[int, tuple[Any, dict[Any, Any], dict[Any, Any]]] = {}
        pending = [*roots, *self._copies()]
        while pending:
            if id(found := pending.pop()) not in self._seen and not opaque.is_constant(found):
                self._seen[id(found)] = found
                pending += self._visit(found)

    def _copies(self) -> Iterator[Any]:
        mirrors = (listed[0] for listed in self._trace.mirrors.values())
        return (mirror.copy for mirror in mirrors if mirror.real is not ABSENT)

    def _visit(self, found: Any) -> list[Any]:
        """Notes what the object holds, and gives the objects that it refers to."""
        kind = type(found)
        if is_a(found, type):
            if not (context.mirrors_of(found) or self._trace.has_made(found)):
                return []
        elif kind is types.FunctionType:
            if type(found.__globals__) is dict:  # It is not the program's.
                return []
            parts = found.__closure__, found.__defaults__, found.__kwdefaults__
            return [*parts, found.__dict__]
        elif kind is types.BuiltinFunctionType:
            return [found.__self__]
        elif is_a(found, _UNCHANGING) or (
            id(found) in self._trace.origins and not context.mirrors_of(found)
        ):
            return list(found) if kind is tuple else []
        elif is_a(found, _WRAPPERS):
            return gc.get_referents(found)
        elif not _is_transparent(kind):
            raise Unrollable(f"it can reach a {kind.__name__}, whose state is hidden")
        state = contents(found)
        self._holders[id(found)] = found, state, _loaded(found)
        if is_a(found, type):  # Its annotations and the like only describe it.
            return [x for name, x in state.items() if callable(x) or not name.startswith("__")]
        held = (x for x in state.values() if not isinstance(x, BufferedItems))
        keys = (key for key in state if key is not _CONTENTS)
        return [*held, *keys, classes.stored_attribute(found, "__dict__"), kind]

    def is_old(self, found: Any) -> bool:
        return id(found) in self._seen or id(found) in self._trace.origins

    def changes(self) -> dict[Slot, tuple[Any, Any]]:
        """For each slot that has changed, what it held and what it holds."""
        unseen = (x for x in self._copies() if id(x) not in self._seen)
        found = {}
        for holder, then, loaded in (*self._holders.values(), *((x, {}, {}) for x in unseen)):
            before, now = _with_loads(holder, then, loaded), contents(holder)
            for key in dict.fromkeys((*before, *now)):
                if not is_same(old := before.get(key, ABSENT), new := now.get(key, ABSENT)):
                    if old is UNREAD:
                        raise Unrollable(f"it overwrites {key!r} and then lists its container")
                    found[Slot(holder, key)] = old, new
        return found


def _with_loads(holder: Any, then: dict[Any, Any], loaded_then: dict[Any, Any]) -> dict[Any, Any]:
    """What the holder would have held, had the trace read from it before the snapshot."""
    before = dict(then)
    for key, value in _loaded(holder).items():
        if value is loaded_then.get(key, ABSENT) or (value is None and key is _CONTENTS):
            continue
        if key is _CONTENTS:
            now = contents(holder)[key]
            kind = type(now) if isinstance(now, Items | frozenset) else GrowingItems
            earlier = then.get(key, ())
            before[key] = (
                earlier if isinstance(earlier, BufferedItems) else kind((*value, *earlier))
            )
        elif then.get(key, ABSENT) is loaded_then.get(key, ABSENT):
            before[key] = value
    if not then and is_a(holder, collections.OrderedDict):
        before[_CONTENTS] = Items(key for key in before if key is not _CONTENTS)
    if not then and "maxlen" in (now := contents(holder)):
        before["maxlen"] = now["maxlen"]
    return before


def _is_transparent(kind: type) -> bool:
    known = (
        object,
        types.CellType,
        types.SimpleNamespace,
        np.ndarray,
        bytearray,
        *containers.BASES,
    )
    return classes.builtin_base(kind) in known or provenance.package(kind) == "_abc"


def restore(changes: dict[Slot, tuple[Any, Any]]) -> None:
    for slot, (before, _) in changes.items():
        slot.set(before)
