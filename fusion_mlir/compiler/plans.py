"""The plan cache: one executable for all graphs of the same structure."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from fusion_mlir.compiler import cache, checks
from fusion_mlir.compiler.rerolling import cutting
from fusion_mlir.compiler.rerolling.chains import BoundChain, Chain
from fusion_mlir.ir.graph import Graph
from fusion_mlir.runtime import forks
from fusion_mlir.runtime.calls import Bound
from fusion_mlir.runtime.device import Device
from fusion_mlir.runtime.executables import Executable
from fusion_mlir.runtime.in_place import bind
from fusion_mlir.targets import Options

MOST_PLANS = 512

Runner: TypeAlias = Bound | BoundChain


@attrs.frozen(eq=False)
class Plan:
    """What equal graphs share, with the error messages of the graph that asked for it."""

    shared: Executable | Chain
    error_messages: list[str]

    def bind(self, constants: Mapping[str, Any]) -> Runner:
        """Gives the plan its weights, as ndarrays or Buffers, and does the work on those."""
        if isinstance(self.shared, Chain):
            return self.shared.bind(constants, self.error_messages)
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

    def executable_for(whole: Graph) -> Executable:
        return _executable(
            whole, device, Options(device.target, fuse, portable, guard_writes), reason
        )

    functional = attrs.evolve(graph, results=graph.results + graph.writes, writes=())
    # Pieces cannot take a lazy Tensor's buffer over, and a stream is short anyway.
    cuts = cutting.cut(functional, patching=device.is_host) if guard_writes else None
    shared: Executable | Chain
    if cuts is None:
        shared = executable_for(graph)
    else:
        written = tuple(list(graph.inputs).index(name) for name, _ in graph.writes)
        shared = Chain(functional, *cuts, device, executable_for, written)
    return Plan(shared, checks.error_messages(graph))


def _executable(graph: Graph, device: Device, options: Options, reason: str) -> Executable:
    key = graph.key, device, options
    with _lock:
        entry = _recent.get(key) or _recent.setdefault(key, _Entry())
        _recent.move_to_end(key)
        if len(_recent) > MOST_PLANS:
            _recent.popitem(last=False)
    with entry.lock:  # Threads that want the same plan wait for one compile.
        if entry.executable is None:
            entry.executable = Executable(cache.program_for(graph, options, reason), device)
        return entry.executable


def forget_plans() -> None:
    """Empties the cache in memory."""
    with _lock:
        _recent.clear()
