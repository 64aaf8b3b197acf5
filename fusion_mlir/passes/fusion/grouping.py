"""Decides which operations share a kernel, in one sweep from the outputs back to the inputs.

An operation is visited after its consumers, so it is known which kernels read it, and at which
indices. It is then either fused into those kernels, or stored.
Kernels run in the order of their last operations, which rules out cycles.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from fusion_mlir import targets
from fusion_mlir.errors import FormatError
from fusion_mlir.ir import sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import VIEWS, Family
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Symbol
from fusion_mlir.ir.updates import is_small_part
from fusion_mlir.ir.values import CALL, Operation, Value
from fusion_mlir.kernels import indices
from fusion_mlir.kernels.indices import Index
from fusion_mlir.passes.fusion.costs import Costs
from fusion_mlir.passes.fusion.groups import ROOT_ONLY, FusionGroup, Resources
from fusion_mlir.passes.fusion.ordering import InPlaceOrder, with_terms_sunk
from fusion_mlir.passes.fusion.reads import Read
from fusion_mlir.passes.fusion.stacks import Stacks
from fusion_mlir.passes.rules.rewriter import defined_by
from fusion_mlir.targets import Options

# The longest chain in one kernel. It bounds compile time, and cuts a loop into equal kernels.
MAX_DEPTH = 96
_SIDE_DEPTH = 16  # How much longer a term that joins that chain may make it.


def group_operations(graph: Graph, options: Options) -> list[FusionGroup]:
    """The kernels of `graph`, in the order in which they run. All that it returns is stored.

    A call, a loop, a branch, and a reshape that only renames a buffer, are each a group of their
    own, with the anchor `CALL`.
    """
    return _Grouper(graph, options).run()


def loop_nest_of(function: Graph) -> dict[str, Any]:
    """The attributes of the loop nest that computes all of `function`. Raises FormatError."""
    unlimited = attrs.evolve(targets.X86_64, max_bindings=1 << 30, max_constant_words=1 << 30)
    if any(value.defining_op is None for value in function.returned):
        raise FormatError("a kernel that returns its own argument needs a domain and a layout")
    first, *others = _Grouper(function, Options(unlimited), ignore_costs=True).run()
    if others:
        raise FormatError(f"these operations cannot be one kernel: {first.boundary}")
    return first.nest(function.returned)


class _Grouper:
    def __init__(self, graph: Graph, options: Options, *, ignore_costs: bool = False) -> None:
        self._order = InPlaceOrder(with_terms_sunk(graph))
        self._graph = graph = attrs.evolve(graph, operations=self._order.operations)
        self._fuse, self._ignore_costs = options.fuse, ignore_costs
        self._updates_in_place = options.fuse and not options.portable and not ignore_costs
        self._stacks = Stacks(graph, self._order if options.fuse else None)
        self._costs = Costs(graph, options, self._stacks)
        self._resources = Resources(graph, options, self._stacks.inseparable)
        self._results = set(graph.returned)
        self._call_operands: set[Value] = set()  # These must be stored.
        self._groups: dict[int, FusionGroup] = {}  # By position.
        # For each value, its reads, each with the depth of the chain of consumers in that kernel.
        self._reads: dict[Value, dict[Read, int]] = collections.defaultdict(dict)
        self._heights: dict[Operation | None, int] = {}  # The longest chain that ends in each.
        for op in graph.operations:
            before = (self._heights.get(value.defining_op, 0) for value in op.inputs)
            self._heights[op] = 1 + max(before, default=0)

    def run(self) -> list[FusionGroup]:
        for position, op in reversed(list(enumerate(self._graph.operations))):
            if op.name != "scalar":
                self._place(position, op)
        for value in self._graph.arguments:
            self._merge_readers(value)
        groups = [group for group in self._groups.values() if group.merged_into is None]
        return sorted(groups, key=lambda group: group.position)

    def _merge_readers(self, value: Value) -> dict[Read, int]:
        """The reads of `value`, after merging the sibling kernels that read it at one index."""
        by_index = collections.defaultdict(list)
        for group, index in self._current_reads(value):
            # The two parts of a complex number lie side by side, so one pass should read both.
            is_part = value.shape[-1:] == (2,) and index[-1:] in ((0,), (1,))
            by_index[index[:-1] if is_part else index].append(group)
        for groups in by_index.values() if self._fuse and value.size != 1 else ():
            later, *others = sorted(groups, key=lambda group: -group.position)
            for earlier in others:
                earlier, later = earlier.find(), later.find()
                if not (later.can_absorb(earlier) and self._resources.merge(later, earlier)):
                    later = earlier
        return self._current_reads(value)

    def _current_reads(self, value: Value) -> dict[Read, int]:
        reads: dict[Read, int] = {}
        for (group, index), depth in self._reads[value].items():
            read = Read(group.find(), index)
            reads[read] = max(depth, reads.get(read, 0))
        return reads

    def _place(self, position: int, op: Operation) -> None:
        if op.regions or self._is_renaming(op):
            group = self._groups[position] = FusionGroup(position, "", [], anchor=CALL)
            group.members[position] = op
            self._call_operands.update(op.inputs)
            for operand in op.inputs:
                self._reads[operand][Read(group, ())] = 0
            return
        if op.name in ROOT_ONLY:
            self._start_group(position, op, f"a {op.name} ends its kernel")
            return
        if self._updates_in_place and _is_small_update(op):
            self._start_group(
                position, op, "a small part of a large tensor is updated", in_place=True
            )
            return
        [value] = op.outputs
        if op in self._stacks.inseparable:
            for read, depth in self._current_reads(value).items():
                read.group.inseparable += 1
                self._add(position, op, read, depth)
            return
        is_shared = op.family is not Family.SOURCE and op.name not in VIEWS
        reads = self._merge_readers(value) if is_shared else self._current_reads(value)
        deadline = min(self._order.deadline(position, op), self._stacks.deadline(op))
        reason = self._reason_to_store(op, reads)
        if reason is None and any(group.position > deadline for group, _ in reads):
            reason = "it reads an input that is overwritten before its result is used"
        if reason is None:
            for read, depth in reads.items():
                self._add(position, op, read, depth)
        elif (first := self._storing_consumer(op, reads)) and first.group.position <= deadline:
            self._add(position, op, first, reads[first])
            self._store(first.group, value, indices.layout(first.at, value.shape) or ())
        else:
            self._start_group(position, op, reason)

    def _is_renaming(self, op: Operation) -> bool:
        if op.name != "reshape" or defined_by(op.inputs[0], "scalar"):
            return False
        return op.outputs[0] in self._call_operands or op in self._order.in_place

    def _reason_to_store(self, op: Operation, reads: dict[Read, int]) -> str | None:
        [value] = op.outputs
        if value in self._results:
            return "its result is an output"
        if value in self._call_operands:
            return "its result is an operand of a loop, a branch, or a kernel that was given"
        if not op.inputs and (self._fuse or not value.shape):
            return None
        if not self._fuse:
            return "fusion is turned off"
        if any(self._is_too_deep(op, group, depth) for (group, _), depth in reads.items()):
            return "the chain of operations has reached the length limit of a kernel"
        if self._ignore_costs and op.family is not Family.COLLECTIVE:
            return None
        if op.name in VIEWS:
            return self._costs.reason_to_reorder(op, list(reads))
        if not all(self._resources.admits(group, op) for group, _ in reads):
            return "the kernel that reads it has reached the target's limit on buffers or constants"
        if op.family is not Family.COLLECTIVE:
            return self._costs.reason_to_store(op, list(reads))
        if len(reads) != 1:
            return f"the {op.name} is read in {len(reads)} places, and is not computed twice"
        [read] = reads
        return self._reason_to_refuse(op, read)

    def _is_too_deep(self, op: Operation, group: FusionGroup, depth: int) -> bool:
        """Only the longest chain is cut at the limit, and not each term that joins it there."""
        root = group.members[group.position]
        is_longest = self._heights[op] + depth >= self._heights[root]
        return depth >= MAX_DEPTH + (0 if is_longest else _SIDE_DEPTH)

    def _reason_to_refuse(self, op: Operation, read: Read) -> str | None:
        return read.group.reason_to_refuse(op, read.at, may_transpose=self._costs.may_transpose(op))

    def _storing_consumer(self, op: Operation, reads: dict[Read, int]) -> Read | None:
        """The first kernel that reads the result, if that can store it for the others."""
        if not reads or not self._fuse:
            return None
        first = min((group for group, _ in reads), key=lambda group: group.position)
        if first.anchor == CALL:
            return None
        [read, *more] = [read for read in reads if read.group is first]
        if more or reads[read] >= MAX_DEPTH or not self._resources.admits(first, op, stored=True):
            return None
        if op.family is Family.COLLECTIVE:
            return read if self._reason_to_refuse(op, read) is None else None
        [value] = op.outputs
        order = indices.layout(read.at, value.shape)
        if order is None:
            return None
        if (row := self._costs.row_length(value)) is not None and first.can_reduce(order, row):
            first.adopt_rows(order)
        return read if first.can_store(order) else None

    def _store(self, group: FusionGroup, value: Value, order: Sequence[Symbol]) -> None:
        group.stores[value] = tuple(order)
        group.readers += [reader for reader, _ in self._current_reads(value) if reader is not group]

    def _start_group(
        self, position: int, op: Operation, reason: str, in_place: bool = False
    ) -> None:
        group, index = FusionGroup.around(position, op, reason, in_place)
        self._groups[position] = group
        for value in op.outputs:
            if self._reads[value] or value in self._results:
                self._store(group, value, _used_by(index, group.variables))
        self._add(position, op, Read(group, index), 0)

    def _add(self, position: int, op: Operation, read: Read, depth: int) -> None:
        group, index = read
        group.members[position] = op
        self._resources.add(group, op)
        if group.anchor is None and self._stacks.is_root(op):
            group.unrolled = max(group.unrolled, self._stacks.leaves(op))
        # Merging must not delay the group until after what it reads has been overwritten.
        next_write = self._groups.get(self._order.deadline(position, op))
        if next_write is not None and next_write is not group:
            group.readers.append(next_write)
        for operand, at in _operand_reads(position, op, group, index):
            reads, read = self._reads[operand], Read(group, at)
            reads[read] = max(depth + 1, reads.get(read, 0))


def _is_small_update(op: Operation) -> bool:
    """Whether writing the update in place beats a select over all of the base."""
    return op.name == "update_slice" and is_small_part(op.inputs[1].size, op.inputs[0].size)


def _used_by(index: Index, variables: Iterable[Symbol]) -> list[Symbol]:
    used = sizes.symbols_of(*index)
    return [variable for variable in variables if variable in used]


def _unread(op: Operation, operand: Value, index: Index) -> Index:
    """The leaves of a stack are all read at one index, so that they can share their work."""
    if op.name == "concat" and 0 not in operand.shape:
        return replace(index, op.attributes["axis"], 0)
    return (0,) * operand.ndim


def _operand_reads(
    position: int, op: Operation, group: FusionGroup, index: Index
) -> Iterable[tuple[Value, Index]]:
    match op.name, op.family:
        case "reduce", _:
            along = group.add_reduction(op, index)
            [x] = op.inputs
            return [(x, indices.spread(index, x.shape, op.attributes["axes"], along))]
        case "matmul", _:
            depth = indices.position(group.add_reduction(op, index))
            return zip(op.inputs, indices.factor_indices(index, depth), strict=True)
        case ("scatter" | "store" | "update_slice", _) if (
            group.anchor == op.name and group.position == position
        ):
            base, *others = op.inputs
            everywhere = indices.index_of(indices.variables_for(base.shape, len(index)))
            return [(base, everywhere), *((other, index) for other in others)]
        case "gather", _:
            x, axis = op.inputs[0], op.attributes["axis"]
            looked_up = Symbol(f"?{position}", sizes.maximum(x.shape[axis], 1)).expr
            at = replace(index, axis, 0 if x.shape[axis] == 1 else looked_up)
            return [(x, at), (op.inputs[1], index)]
        case _, Family.MOVEMENT:
            found = {source.operand: source.index for source in indices.sources(op, index)}
            # An operand that is never chosen here must still exist, for the function to be valid.
            return [(x, found.get(n, _unread(op, x, index))) for n, x in enumerate(op.inputs)]
    return [(operand, index) for operand in op.inputs]
