"""Captured lists, dicts and sets. Only the items that the function reads are guarded."""

from __future__ import annotations

import collections
import operator
from typing import Any

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import pytree
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import numbers, proxies
from fusion_mlir.tracing.proxies import ProxyHandler

CONTAINERS = (list, tuple, dict, set, collections.deque)

_MUTATORS = frozenset((
    "add", "append", "appendleft", "clear", "difference_update", "discard", "extend", "extendleft",
    "insert", "intersection_update", "move_to_end", "pop", "popitem", "popleft", "remove",
    "reverse", "rotate", "setdefault", "sort", "symmetric_difference_update", "update",
    "__delitem__", "__setitem__", "__iadd__", "__imul__", "__ior__", "__iand__", "__isub__",
    "__ixor__",
))  # fmt: skip


class ContainerProxy(ProxyHandler):
    """A change other than to one item is a side effect, unless the contents are read as well."""

    was_read = False
    was_changed = False
    keys: list[Any] | None = None

    def attribute(self, name: str) -> Any:
        member = getattr(type(self.real), name, None)
        is_method = callable(member) and name != "__class__"
        if is_method and not proxies.is_users_method(member, self.trace):
            return lambda *args, **kwargs: self.builtin_special(name, args, kwargs)
        return super().attribute(name)

    def builtin_special(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_dict = isinstance(self.real, dict)
        one_item = bool(args) and (is_dict or not isinstance(args[0], slice))
        if name == "__getitem__" and one_item:
            return self.item(self._key(args[0]))
        if name == "__setitem__" and one_item:
            return self.store(operator.setitem, self._key(args[0]), args[1])
        if name == "__contains__" and isinstance(self.real, dict | set):
            return self._has(self._key(args[0]))
        if name == "get" and is_dict:
            key = self._key(args[0])
            return self.item(key) if self._has(key) else (*args, None)[1]
        if name == "__len__":
            return len(self._keys())
        if name in _MUTATORS:
            return self._change(name, args, kwargs)
        return self.followed(getattr(self.snapshot(), name)(*map(opened, args), **kwargs))

    def snapshot(self) -> Any:
        """A real container of stand-ins."""
        keys = self._keys()
        if isinstance(self.real, set):
            return set(keys)
        if isinstance(self.real, dict):
            return {key: self.item(key) for key in keys}
        plain = tuple if isinstance(self.real, tuple) else list
        return getattr(self.real, "_make", plain)(map(self.item, keys))

    def item(self, key: Any) -> Any:
        if (store := self.trace.stores.get((id(self.real), (key,)))) is not None:
            return store.value
        self._note(read=True)
        label = self.item_label(key)
        if self.was_changed:
            return self.trace.adopt(self.real[key], label)
        if (key,) not in self.reads:
            try:
                value = self.real[key]
            except LookupError:
                self._has(key) if isinstance(self.real, dict) else self._keys()
                raise
            expression = f"{self.variable}[{self.trace.program.literal(key)}]"
            self.reads[key,] = self.trace.read(expression, value, label, through=self.variable)
        return self.reads[key,]

    def item_label(self, key: Any) -> str:
        return f"{self.label}[{key!r}]"

    def _key(self, key: Any) -> Any:
        if isinstance(self.real, dict | set):
            hash(key)  # It guards the identity of a proxy.
            return pytree.map_leaves(lambda x, _: proxies.unwrapped(x), numbers.concrete(key))
        index = operator.index(key)
        return self._keys()[index] if index < 0 else index

    def _has(self, key: Any) -> bool:
        if (id(self.real), (key,)) in self.trace.stores:
            return True
        self._note(read=True)
        found, program = key in self.real, self.trace.program
        condition = f"{program.literal(key)} {'in' if found else 'not in'} {self.variable}"
        program.guard(condition, f"{self.label} holds other keys")
        return found

    def _keys(self) -> Any:
        self._note(read=True)
        program, reason = self.trace.program, f"{self.label} holds other items"
        if not isinstance(self.real, dict | set):
            program.guard(f"len({self.variable}) == {len(self.real)}", reason)
            return range(len(self.real))
        if self.keys is None or self.was_changed:
            self.keys = list(self.real)
            program.guard(f"list({self.variable}) == {program.constant(self.keys)}", reason)
        return list(dict.fromkeys([*self.keys, *(s.key for s in self._item_stores())]))

    def _item_stores(self) -> list[proxies.Assignment]:
        stores = self.trace.stores.values()
        return [s for s in stores if s.owner is self and s.setter is operator.setitem]

    def _change(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._item_stores():
            raise TraceError(f"cannot both assign items of {self.label} and call its {name}")
        args, kwargs = self.trace.release((args, kwargs))
        if self.is_passed:
            if any(type(leaf) is Tensor for leaf in pytree.leaves((args, kwargs))):
                raise TraceError(f"{self.label}.{name} cannot take a traced array; return that")
            self.trace.give_up_reuse(f"{self.label}.{name} is called")
        result = getattr(self.real, name)(*args, **kwargs)
        self._note(changed=True, read=result is not None and result is not self.real)
        return self.trace.adopt(result, self.label)

    def _note(self, *, read: bool = False, changed: bool = False) -> None:
        self.was_read |= read
        self.was_changed |= changed
        if self.was_read and self.was_changed:
            self.trace.give_up_reuse(f"{self.label} is both read and changed")


def opened(value: Any) -> Any:
    """`value` with captured containers made real, for code that cannot work with a proxy."""

    def leaf(item: Any, _: str) -> Any:
        watched = proxies.watched(item)
        return opened(watched.snapshot()) if isinstance(watched, ContainerProxy) else item

    return pytree.map_leaves(leaf, value)


def same_items(now: Any, before: Any) -> bool:
    if isinstance(now, dict):
        return list(now) == list(before) and same_items(list(now.values()), list(before.values()))
    return len(now) == len(before) and all(map(operator.is_, now, before))
