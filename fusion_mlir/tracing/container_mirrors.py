"""Fill the copies of lists, dicts and sets as they are read, and find what has changed in them."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import attrs

from fusion_mlir.tensor.tensor import public_size
from fusion_mlir.tracing import context, numbers
from fusion_mlir.tracing.attempts import SHORT_LIST, NotCompiled
from fusion_mlir.tracing.context import ABSENT, Change, Mirror, Origin, Tracer

UNREAD = object()  # An item that exists, and that the function overwrote without reading it.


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
class BufferedItems:
    """A list's items as only the graph knows them: the first `count` rows of `buffers`."""

    count: Any  # A size; or a traced number, if it depends on the data.
    bound: Any  # A size that the count never exceeds, or None.
    item: Any  # The kind of each item, which has a buffer for each of its leaves.
    buffers: list[Any]
    capacity: Any

    @property
    def is_counted(self) -> bool:
        return isinstance(self.count, numbers.GraphNumber)

    @property
    def length(self) -> Any:
        """What `len` gives."""
        return self.count if self.is_counted else public_size(self.count)


buffered_lists: Any = None  # The module `control.lists`, which imports this one.


class ListMirror(Mirror):
    """A list or a deque. Until it is read whole, the copy holds only what has been appended."""

    def __init__(
        self, trace: Tracer, origin: Origin, copy: Any, base: Any, *, argument: bool = False
    ) -> None:
        super().__init__(trace, origin, copy)
        self.base, self.argument, self.complete = base, argument, False
        self.loaded: list[Any] = []
        self.buffered: BufferedItems | None = None  # Where set, the copy itself is empty.

    def length(self) -> Any:
        """A traced number, so that a list may grow from call to call."""
        if self.base is not list:
            return len(self.copy)
        held = list.__len__(self.copy) if self.buffered is None else self.buffered.length
        if self.complete:
            return held
        return self.trace.read(f"len({self.variable})", len(self.real), f"len({self.label})") + held

    def item(self, key: Any) -> Any:
        """`copy[key]`, if that can be told without reading the rest; else ABSENT."""
        if self.buffered is not None:
            item = buffered_lists.indexed(self.buffered, key, is_whole=self.complete)
            return self.trace.copies.watch(item, self.buffered)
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

    def append_buffered(self, item: Any) -> None:
        self.buffered = buffered_lists.appended(self.buffered, item)
        self.trace.copies.watch(item, self.buffered)

    def pop_buffered(self) -> Any:
        self.buffered, item = buffered_lists.popped(self.buffered)
        return self.trace.copies.watch(item, self.buffered)

    def load_all(self) -> None:
        if self.buffered is not None:
            taken = [
                self.trace.copies.watch(x, self.buffered)
                for x in buffered_lists.expanded(self.buffered)
            ]
            list.extend(self.copy, taken)
            self.buffered = None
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
        if self.buffered is not None:
            if self.complete:
                raise NotCompiled(f"a loop both reads and lengthens {self.label}", "use an array")
            yield list.extend, self.buffered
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
