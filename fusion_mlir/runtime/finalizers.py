"""Weak references whose callbacks run no Python code.

Python prints and drops an exception that is raised in a finaliser, and a signal handler can raise
in any Python function. So a `__del__` method, or a `weakref.WeakSet`, swallows Ctrl-C now and then.
Every finaliser of ours is therefore a method of a built-in container.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakSet(Generic[T]):
    """As `weakref.WeakSet`. Other threads may add to it during an iteration."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, item: T) -> None:
        self._references.add(weakref.ref(item, self._references.discard))

    def clear(self) -> None:
        self._references.clear()

    def __iter__(self) -> Iterator[T]:
        return iter([item for each in self._references.copy() if (item := each()) is not None])


class ReleaseQueue:
    """Keeps resources past their owner's death, until `release` frees them in a suitable thread."""

    def __init__(self) -> None:
        self._resources: dict[weakref.ref[object], list[object]] = {}
        self.dead_owners: list[weakref.ref[object]] = []

    def add(self, owner: object, resource: object) -> None:
        reference = weakref.ref(owner, self.dead_owners.append)
        self._resources.setdefault(reference, []).append(resource)

    def release(self) -> None:
        while self.dead_owners:
            try:
                owner = self.dead_owners.pop()
            except IndexError:  # Another thread took the last one.
                return
            del self._resources[owner]
