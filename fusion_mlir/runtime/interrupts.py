"""Ends compiled loops at Ctrl-C.

Python runs a signal's handler only once the call has returned. It does write the signal's number to
a socket at once, so a thread that reads the socket sets a flag, which the loops poll.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

from fusion_mlir.runtime import forks
from fusion_mlir.runtime.device import Device, Mailbox

# The public function converts its result to an enum, which takes longer than a small call.
_handler: Callable[[int], Any] = getattr(signal, "_signal", signal).getsignal


class _SignalReader:
    """The main thread's mailbox on one device, and the thread that sets its flag."""

    def __init__(self, device: Device) -> None:
        self.mailbox = device.new_mailbox()
        self.forward_to = -1  # The descriptor that another library had set.
        reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self.descriptor = self._writer.fileno()
        threading.Thread(target=self._watch, args=(reader,), name="Ctrl-C", daemon=True).start()

    def _watch(self, reader: socket.socket) -> None:
        with reader:
            while signals := reader.recv(64):
                if signal.SIGINT in signals:
                    self.mailbox.words[0] = 1
                with contextlib.suppress(OSError):
                    os.write(self.forward_to, signals)

    def close(self) -> None:
        self._writer.close()


class _Mailboxes(threading.local):
    def __init__(self) -> None:
        self.unwatched: dict[Device, Mailbox] = {}
        self.watchers: dict[Device, _SignalReader] = {}
        self.is_main = threading.current_thread() is threading.main_thread()


class _AfterFork:
    def after_fork(self) -> None:
        _mailboxes.watchers.clear()
        _mailboxes.is_main = True


_mailboxes, _after_fork = _Mailboxes(), _AfterFork()
forks.watch(_after_fork)


def run_interruptibly(device: Device, launch: Callable[[Any], None]) -> None:
    """Calls `launch` with the handle of a mailbox, and waits for the device.

    The loops go on under a handler of the program's own, which may well return.
    """
    own = _mailboxes
    if not own.is_main or _handler(signal.SIGINT) is not signal.default_int_handler:
        mailbox = own.unwatched.get(device) or own.unwatched.setdefault(
            device, device.new_mailbox()
        )
        launch(mailbox.handle)
        device.wait()
        return
    watcher = own.watchers.get(device) or own.watchers.setdefault(device, _SignalReader(device))
    previous = -1
    try:
        watcher.forward_to = previous = signal.set_wakeup_fd(watcher.descriptor)
        launch(watcher.mailbox.handle)
        device.wait()
        if watcher.mailbox.words[0]:
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        # Its thread may be about to set the flag, which must not end a later call.
        watcher.mailbox.words[0] = 1
        signal.set_wakeup_fd(previous)
        own.watchers.pop(device).close()
        device.wait()
        raise
    finally:
        signal.set_wakeup_fd(previous)
