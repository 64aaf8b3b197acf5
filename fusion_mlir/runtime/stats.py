"""What this process has compiled, launched and allocated."""

from __future__ import annotations

import weakref
from typing import Any

import attrs


@attrs.define
class Stats:
    """Counts for this process.

    `compiles` and `disk_hits` count whole plans, and `launches` kernels. `live_bytes` is the size
    of the tensors, results and prepared weights that are in our memory and still in use.
    """

    compiles: int = 0
    disk_hits: int = 0
    launches: int = 0
    live_bytes: int = 0


# Updated without a lock: CPython does not switch threads within `+=` on an integer attribute.
counters = Stats()
live_allocations: dict[weakref.ref[Any], int] = {}  # The bytes in each.


def stats() -> Stats:
    """A snapshot of this process's `compiles`, `disk_hits`, `launches` and `live_bytes`."""
    return attrs.evolve(counters, live_bytes=sum(live_allocations.values()))
