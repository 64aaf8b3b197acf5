"""A status line on a terminal, shown once compiling has taken a while."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from fusion_mlir.runtime import forks

DELAY_S = 2.0

_lock = forks.Lock()
_tasks: list[str] = []


@contextlib.contextmanager
def task(label: str) -> Iterator[None]:
    """Names the work in the block. Nested and concurrent tasks share the first one's line."""
    if not _is_terminal(sys.stderr):
        yield
        return
    done = threading.Event()
    display = threading.Thread(target=_display, args=(sys.stderr, done), daemon=True)
    with _lock:
        is_first = not _tasks
        _tasks.append(label)
    try:
        if is_first:
            display.start()
        yield
    finally:
        done.set()
        with _lock:
            _tasks.remove(label)
        if display.is_alive():
            display.join()


def _is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty()
    except (AttributeError, ValueError):  # Replaced by something simpler, or closed.
        return False


def _display(stream: TextIO, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(DELAY_S):
        return
    # Imported only now, so that short work does not pay for it.
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    def line() -> Text:
        with _lock:
            text = f"[{time.monotonic() - start:.0f} s] {', '.join(_tasks)}"
        return Text(text, no_wrap=True, overflow="crop")

    live = Live(
        get_renderable=line,
        console=Console(file=stream),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    with contextlib.suppress(OSError, ValueError), live:
        live.refresh()
        done.wait()
