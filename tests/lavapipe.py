"""Keeps an idle software Vulkan device from taking the processor away from the tests.

From the moment a device opens, two of IREE's threads wait for any of several semaphores, which
Mesa's lavapipe implements by spinning. At normal priority they triple the time of all that follows.
"""

import contextlib
import os
import time
from pathlib import Path

_TASKS = Path("/proc/self/task")
_LOWEST_PRIORITY = 19


def thread_ids():
    return {int(path.name) for path in _TASKS.glob("*")}


def deprioritise_spinning(threads):
    """Of `threads`, which have no work yet, those that keep running get only spare time."""
    running = dict.fromkeys(threads, 0)
    samples = 10
    for _ in range(samples):
        time.sleep(0.02)
        for thread in threads:
            running[thread] += _is_running(thread)
    for thread in threads:
        if running[thread] > samples // 2:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, thread, _LOWEST_PRIORITY)


def _is_running(thread):
    try:
        return (_TASKS / f"{thread}/stat").read_text().rpartition(")")[2].split()[0] == "R"
    except OSError:
        return False
