"""Keeps a forked child from waiting on threads that exist only in its parent."""

from __future__ import annotations

import _thread
import ctypes
import os
from typing import Protocol, TypeVar

from fusion_mlir.runtime.finalizers import WeakSet

T = TypeVar("T")


class _Watcher(Protocol):
    def after_fork(self) -> None: ...


_watchers: WeakSet[_Watcher] = WeakSet()


def watch(watcher: _Watcher) -> None:
    """Has `watcher.after_fork()` called in every child that is forked while it lives."""
    _watchers.add(watcher)


def _notify() -> None:
    for watcher in _watchers:
        watcher.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_notify)


def immortal(thing: T) -> T:
    """Leaks `thing`: destroying an IREE device joins its threads and frees its buffers."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that no other thread holds in a forked child.

    `with` runs no Python code of the lock's, so Ctrl-C cannot leave it held.
    """

    def __init__(self) -> None:
        watch(self)

    def after_fork(self) -> None:
        if self.acquire(blocking=False):
            self.release()
        else:
            self._at_fork_reinit()  # type: ignore[attr-defined]
