"""Keeps a forked child from waiting on threads that exist only in its parent."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from typing import Protocol, TypeVar

T = TypeVar("T")


class _Watcher(Protocol):
    def after_fork(self) -> None: ...


_watchers: weakref.WeakSet[_Watcher] = weakref.WeakSet()


def watch(watcher: _Watcher) -> None:
    """Has `watcher.after_fork()` called in every child that is forked while it lives."""
    _watchers.add(watcher)


def _notify() -> None:
    for watcher in list(_watchers):
        watcher.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_notify)


def immortal(thing: T) -> T:
    """`thing`, never to be destroyed: IREE's devices join their threads, and free their buffers."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


class Lock:
    """A re-entrant lock that is free in a forked child, whoever held it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._held: list[threading.RLock] = []
        watch(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        lock = self._lock
        lock.acquire()
        self._held.append(lock)

    def __exit__(self, *_: object) -> None:
        self._held.pop().release()
