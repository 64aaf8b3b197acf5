"""The plan cache: one executable for all graphs of the same structure."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import attrs

from fusion_mlir.compiler import cache, checks
from fusion_mlir.ir.graph import Graph
from fusion_mlir.runtime import forks
from fusion_mlir.runtime.calls import BoundExecutable
from fusion_mlir.runtime.device import Device
from fusion_mlir.runtime.executables import Executable
from fusion_mlir.runtime.in_place import bind
from fusion_mlir.targets import Options

MAX_PLANS = 512


@attrs.frozen(eq=False)
class Plan:
    """The executable that equal graphs share, with one graph's own error messages."""

    shared: Executable
    error_messages: list[str]

    def bind(self, constants: Mapping[str, Any]) -> BoundExecutable:
        """Binds the weights, as ndarrays or Buffers, and runs `@prepare` on them."""
        return bind(self.shared, constants, self.error_messages)


class _Entry:
    def __init__(self) -> None:
        self.lock = forks.Lock()
        self.executable: Executable | None = None


_lock = forks.Lock()
_recent: collections.OrderedDict[Any, _Entry] = collections.OrderedDict()


def plan_for(
    graph: Graph,
    device: Device,
    *,
    fuse: bool = True,
    portable: bool = False,
    guard_writes: bool = True,
    reason: str = "",
) -> Plan:
    """The plan for `graph`, from memory, the disk or the compiler. `reason` is for the log."""
    options = Options(device.target, fuse, portable, guard_writes)
    return Plan(_executable(graph, device, options, reason), checks.error_messages(graph))


def _executable(graph: Graph, device: Device, options: Options, reason: str) -> Executable:
    key = graph.key, device, options
    with _lock:
        entry = _recent.get(key) or _recent.setdefault(key, _Entry())
        _recent.move_to_end(key)
        if len(_recent) > MAX_PLANS:
            _recent.popitem(last=False)
    with entry.lock:  # Threads that want the same plan wait for one compile.
        if entry.executable is None:
            entry.executable = Executable(cache.program_for(graph, options, reason), device)
        return entry.executable
