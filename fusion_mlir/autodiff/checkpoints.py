"""Chooses which values of a region are saved for its backward pass. The others are recomputed."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection, Hashable

from fusion_mlir.ir.graph import toposort
from fusion_mlir.ir.values import Value

_SOURCE, _SINK = "source", "sink"


def cheapest_cut(
    lost: Collection[Value], needed: Collection[Value], cost: Callable[[Value], float]
) -> list[Value]:
    """The values of least total cost from which `needed` follow without the `lost` parameters.

    It is a minimum cut, by Edmonds and Karp's method; of equal ones, that nearest to `lost`.
    """
    room = collections.defaultdict[Hashable, dict[Hashable, float]](dict)

    def connect(start: Hashable, end: Hashable, capacity: float = math.inf) -> None:
        room[start][end] = capacity
        room[end].setdefault(start, 0)

    # Saving a value cuts the edge from what defines it.
    makers: dict[Value, Hashable] = dict.fromkeys(lost, _SOURCE)
    for op in toposort(needed)[0]:
        for value in filter(makers.__contains__, op.inputs):
            connect(value, op)
            makers.update(dict.fromkeys(op.outputs, op))
    for value, maker in makers.items():
        connect(maker, value, cost(value))
        if value in needed:
            connect(value, _SINK)
    while _SINK in (parents := _reachable(room)):
        path, node = list[tuple[Hashable, Hashable]](), _SINK
        while node != _SOURCE:
            path.append((parents[node], node))
            node = parents[node]  # type: ignore[assignment]
        flow = min(room[start][end] for start, end in path)
        for start, end in path:
            room[start][end] -= flow
            room[end][start] += flow
    return [value for value, maker in makers.items() if maker in parents and value not in parents]


def _reachable(room: dict[Hashable, dict[Hashable, float]]) -> dict[Hashable, Hashable]:
    """The parent of each node in a breadth-first search along the edges that have room."""
    parents: dict[Hashable, Hashable] = {_SOURCE: _SOURCE}
    pending = collections.deque[Hashable]([_SOURCE])
    while pending:
        for end, capacity in room[start := pending.popleft()].items():
            if capacity > 0 and end not in parents:
                parents[end] = start
                pending.append(end)
    return parents
