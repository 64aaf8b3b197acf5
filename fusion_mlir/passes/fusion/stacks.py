"""Stacks: trees of `concat` whose leaves have size 1 along the axis, which a map unrolls."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Sequence

from fusion_mlir.ir import sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import VIEWS, Family
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.kernels import indices, nests
from fusion_mlir.kernels.indices import estimate
from fusion_mlir.kernels.stacks import MAX_COPIED_COST, MAX_STORES
from fusion_mlir.kernels.terms import arithmetic_cost
from fusion_mlir.passes.fusion.ordering import InPlaceOrder
from fusion_mlir.passes.fusion.reads import Read

# Going back from more leaves than this, a kernel seems for a while to need too many buffers.
_FEW_LEAVES = 4
_MAX_PER_LEAF = 60  # Operations.
_MAX_BUFFERS = 4


class Stacks:
    """With an `order`, it also finds the work that goes wherever a wide stack does."""

    def __init__(self, graph: Graph, order: InPlaceOrder | None) -> None:
        self.inseparable: set[Operation] = set()
        self._graph, self._deadlines = graph, dict[Operation, int]()
        self._axes: dict[Value, int] = {}
        self._inner: set[Value] = set()
        for op in (op for op in graph.operations if op.name == "concat"):
            [value], axis = op.outputs, op.attributes["axis"]
            inner = [x for x in op.inputs if x.shape[axis] != 1]
            if all(self._axes.get(x) == axis for x in inner) and self.leaves(op) <= MAX_STORES:
                self._axes[value] = axis
                self._inner.update(inner)
        for position, op in enumerate(graph.operations if self._axes else ()):
            if order is not None and self.is_root(op) and self.leaves(op) > _FEW_LEAVES:
                self._claim(position, order)

    @functools.cached_property
    def _uses(self) -> Counter[Value]:
        read = (value for op in self._graph.operations for value in op.inputs)
        return Counter([*read, *self._graph.returned])

    def _claim(self, position: int, order: InPlaceOrder) -> None:
        """Claims the element-wise work that only this stack needs, if one kernel can hold it."""
        root = self._graph.operations[position]
        size, limit = root.outputs[0].size // self.leaves(root), self.leaves(root) * _MAX_PER_LEAF
        members, reads = {root: position}, Counter(root.inputs)
        for place in reversed(range(max(position - 2 * limit, 0), position)):
            op = self._graph.operations[place]
            value = op.outputs[0]
            if op.regions or not op.inputs or not 0 < reads[value] == self._uses[value]:
                continue
            is_work = op.name in VIEWS or op.family is Family.ELEMENTWISE
            if value in self._inner or (is_work and value.size == size):
                members[op] = place
                reads.update(op.inputs)
        buffers = {self._buffer_of(x) for x in reads if x.defining_op not in members} - {None}
        deadline = min(order.deadline(place, op) for op, place in members.items())
        if len(members) <= limit and len(buffers) <= _MAX_BUFFERS and deadline >= position:
            self.inseparable |= members.keys() - {root}
            self._deadlines[root] = deadline

    @functools.cached_property
    def _stored(self) -> set[Value]:
        calls = (op for op in self._graph.operations if op.regions)
        return {*self._graph.returned, *(value for op in calls for value in op.inputs)}

    def _buffer_of(self, value: Value) -> Value | None:
        while (op := value.defining_op) is not None and value not in self._stored:
            if op.name not in VIEWS:
                return None if op.name == "constant" else value
            [value] = op.inputs
        return value

    def deadline(self, op: Operation) -> int:
        """The last position at which the inseparable work of a stack may run."""
        return self._deadlines.get(op, sys.maxsize)

    def leaves(self, op: Operation) -> int:
        return estimate(op.outputs[0].shape[op.attributes["axis"]])

    def __contains__(self, op: Operation) -> bool:
        return op.outputs[0] in self._axes

    def is_root(self, op: Operation) -> bool:
        return op in self and op.outputs[0] not in self._inner

    def is_unrolled(self, op: Operation, reads: Sequence[Read]) -> bool:
        """Whether one map reads the stack, and will compute all of its leaves at once."""
        [value], [(group, first), *_] = op.outputs, reads
        axis = self._axes[value]
        rest = replace(first, axis, 0)
        if group.anchor is not None or any(
            (reader, replace(index, axis, 0)) != (group, rest) for reader, index in reads
        ):
            return False
        variables = group.parallel_axes
        if not sizes.symbols_of(*first).issuperset(variables) and len(reads) == 1:
            return False
        if estimate(indices.count(variables)) > estimate(value.size):
            return False
        members = (each for each in group.members.values() if each.name not in VIEWS)
        copied = sum(arithmetic_cost(each.name) for each in members if each.inputs)
        return copied * estimate(value.shape[axis]) <= MAX_COPIED_COST and all(
            nests.are_separable([index[axis], indices.flatten(rest, value.shape)], variables)
            for _, index in reads
        )
