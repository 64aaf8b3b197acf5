"""One line on a terminal that says what is being compiled, once that has taken a while."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from fusion_mlir.runtime import forks

DELAY_S = 2.0
_PERIOD_S = 0.2
_ERASE = "\x1b[K"

_lock = forks.Lock()
_tasks: list[str] = []


@contextlib.contextmanager
def task(label: str) -> Iterator[None]:
    """Names the work in the block. Nested and concurrent tasks share the first one's line."""
    if not _is_terminal(sys.stderr):
        yield
        return
    done = threading.Event()
    painter = threading.Thread(target=_paint, args=(sys.stderr, done), daemon=True)
    with _lock:
        is_first = not _tasks
        _tasks.append(label)
    try:
        if is_first:
            painter.start()
        yield
    finally:
        done.set()
        with _lock:
            _tasks.remove(label)
        if painter.is_alive():
            painter.join()


def _is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # Replaced by something simpler, or closed.
        return False


def _paint(stream: TextIO, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(DELAY_S):
        return
    with contextlib.suppress(OSError, ValueError):
        while not done.is_set():
            with _lock:
                line = f"[{time.monotonic() - start:.0f} s] {', '.join(_tasks)}"
            # A line that wraps could not be erased.
            width = (os.get_terminal_size(stream.fileno()).columns or 80) - 1
            print(f"{_ERASE}{line[:width]}", end="\r", file=stream, flush=True)
            done.wait(_PERIOD_S)
        print(_ERASE, end="", file=stream, flush=True)
