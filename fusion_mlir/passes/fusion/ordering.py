"""Orders operations for fusion: a read before what overwrites it, and a term near its use."""

from __future__ import annotations

import collections
import itertools
import sys

import attrs

from fusion_mlir.ir.graph import Graph, users_of
from fusion_mlir.ir.primitives import VIEWS, Family
from fusion_mlir.ir.values import Operation, Value

_NEVER = sys.maxsize
_IN_PLACE = ("store", "scatter", "reshape")
_WRITING = ("update_slice", "store", "scatter")
_MAX_TERM = 12  # In operations.


def _overwritten(graph: Graph) -> dict[Value, Value]:
    """For each version of a written input that is made in place, the version before it."""
    inputs, bases = dict(graph.parameters), dict[Value, Value]()
    for name, value in graph.writes:
        chain = {}
        while (op := value.defining_op) and (op.is_control or op.name in _IN_PLACE):
            chain[value] = op.inputs[value.index]
            value = chain[value]
        bases.update(chain if value is inputs[name] else ())
    return bases


def in_place_operations(graph: Graph) -> set[Operation]:
    """The operations that lead from each written input to its final value."""
    return {value.defining_op for value in _overwritten(graph) if value.defining_op}


class InPlaceOrder:
    """`operations` are the graph's, with each view ahead of the update that overwrites it."""

    def __init__(self, graph: Graph) -> None:
        self.in_place = in_place_operations(graph)
        self.operations = graph.operations
        self._overwriters: dict[Value, Operation] = {}  # Also of the views of a value.
        self._positions: dict[Operation, int] = {}
        if not self.in_place:
            return
        for version, base in _overwritten(graph).items():  # From the last version back.
            op = version.defining_op
            if op is not None and op.name != "reshape":
                self._overwriters[base] = op
            elif version in self._overwriters:
                self._overwriters[base] = self._overwriters[version]
        ranks = {op: 2 * position for position, op in enumerate(graph.operations)}
        for op in graph.operations:
            if op.name in VIEWS and (overwriter := self._overwriters.get(op.inputs[0])):
                self._overwriters[op.outputs[0]] = overwriter
                ranks[op] = min(ranks[op], ranks[overwriter] - 1)
        self.operations = tuple(sorted(graph.operations, key=ranks.__getitem__))
        self._positions = {op: position for position, op in enumerate(self.operations)}

    def deadline(self, position: int, op: Operation) -> int:
        """The position of the next update that overwrites an operand, by when `op` must have run.

        A view other than a slice has no deadline: storing it would save no copy.
        """
        if not self._overwriters or (op.name in VIEWS and op.name != "slice"):
            return _NEVER
        found = (self._overwriters[value] for value in op.inputs if value in self._overwriters)
        return min(
            (n for n in map(self._positions.__getitem__, found) if n > position), default=_NEVER
        )


def with_terms_sunk(graph: Graph) -> Graph:
    """Moves each small expression that has one, distant, element-wise user to just before that.

    `sum(terms)` records all the terms before any addition. In that order the additions alone would
    use up a kernel's buffers, and each term would become a kernel.
    """
    users = {value: set(found) for value, found in users_of(graph.operations).items()}
    positions = {op: position for position, op in enumerate(graph.operations)}
    # Nothing moves past an operation that may write memory.
    barriers = [*itertools.accumulate(bool(op.regions) or op.name in _WRITING for op in positions)]
    trees: dict[Operation, list[Operation]] = {}
    sunk: dict[Operation, list[Operation]] = collections.defaultdict(list)
    returned = set(graph.returned)
    for op in positions:
        if not _is_local(op) or len(users.get(op.outputs[0], ())) != 1 or op.outputs[0] in returned:
            continue
        parts = (trees.get(x.defining_op, ()) for x in dict.fromkeys(op.inputs) if x.defining_op)
        [user], tree = users[op.outputs[0]], [*itertools.chain(*parts), op]
        if len(tree) > _MAX_TERM or not _is_local(user) or op in sunk:
            continue
        if barriers[min(map(positions.__getitem__, tree))] == barriers[positions[user]]:
            if positions[user] - positions[op] > _MAX_TERM:
                sunk[user] += tree
            else:
                trees[op] = tree
    moved = {op for tree in sunk.values() for op in tree}
    order = (each for op in positions if op not in moved for each in (*sunk.get(op, ()), op))
    return attrs.evolve(graph, operations=tuple(order)) if moved else graph


def _is_local(op: Operation) -> bool:
    return op.name in VIEWS or op.family is Family.ELEMENTWISE
