"""Splits a graph at given positions into segments: graphs that run one after another."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import attrs

from fusion_mlir.ir import sizes
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import PRIMITIVES, VIEWS, Family
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.values import Operation, Value

_FREE = {*VIEWS, *(name for name, each in PRIMITIVES.items() if each.family is Family.SOURCE)}
_TYPICAL_SIZE = 1024
_SMALL_PART = 4  # A slice is small if its base is this many times as large.


class HostUpdate(NamedTuple):
    """A slice update that the host applies after a segment, which computes only its `part`."""

    base: Value
    part: Value
    result: Value
    starts: Shape
    steps: tuple[int, ...]


class Segment(NamedTuple):
    """A call of a graph that other segments may share. Its values are the whole graph's."""

    graph: Graph
    inputs: list[Value]
    weights: dict[str, str]  # From this graph's names to the whole graph's, as for `scalars`.
    scalars: dict[str, str]
    lifted: Mapping[str, Size]
    outputs: list[Value]
    checks: int  # How many of its operations check their indices.
    host_updates: Sequence[HostUpdate] = ()

    @property
    def reads(self) -> list[Value]:
        return [
            *self.inputs,
            *(value for update in self.host_updates for value in (update.base, update.part)),
        ]


def is_rematerialisable(op: Operation) -> bool:
    """Whether it is rematerialised in each segment that needs it, instead of being stored."""
    return op.name in _FREE


def typical_bytes(value: Value) -> int:
    nbytes = value.spec.nbytes
    if isinstance(nbytes, int):
        return nbytes
    return sizes.evaluate(nbytes, collections.defaultdict(lambda: _TYPICAL_SIZE))


def last_uses(graph: Graph) -> dict[Value, int]:
    """The position of the last operation that needs each value, directly or through a view."""
    last = {value: len(graph.operations) for _, value in graph.results}
    for position, op in reversed(list(enumerate(graph.operations))):
        until = last.get(op.outputs[0], position) if is_rematerialisable(op) else position
        for value in op.inputs:
            last[value] = max(until, last.get(value, 0))
    return last


def split_graph(
    graph: Graph, cuts: Sequence[int], is_host_update: Callable[[Operation], bool]
) -> tuple[list[Segment], list[Value]]:
    """The segments that begin at `cuts`, and the value that holds each result.

    `is_host_update` says which slice updates are better made outside the kernels.
    """
    stored_slices = _stored_slices(graph, cuts)

    def is_rematerialised(op: Operation) -> bool:
        return is_rematerialisable(op) and op.outputs[0] not in stored_slices

    # Each result must be fresh memory. Those that no segment stores, the last segment copies.
    stored: set[Value] = set()
    results, copies = [], {}
    for _, value in graph.results:
        if value.defining_op and not is_rematerialised(value.defining_op) and value not in stored:
            stored.add(value)
            results.append(value)
        else:
            results.append(Value(value.spec))
            copies[results[-1]] = value

    weights = {value: name for name, value in graph.weights}

    def find_host_updates(own: Sequence[Operation], wanted: Iterable[Value]) -> list[Operation]:
        """The slice updates of earlier segments' values, whose results no kernel here reads."""
        read = set(wanted)
        candidates = []
        for op in reversed(_with_operands(own, wanted, is_rematerialised)):
            is_candidate = (
                op.name == "update_slice" and op.outputs[0] not in read and is_host_update(op)
            )
            if is_candidate:
                candidates.append(op)
            read.update(value for value in op.inputs[int(is_candidate) :])
        computed = {value for op in own for value in op.outputs}
        writes = []
        for op in reversed(candidates):
            base = op.inputs[0]
            if (
                base not in computed
                and base not in weights
                and not (base.defining_op and is_rematerialised(base.defining_op))
            ):
                writes.append(op)
                computed.remove(op.outputs[0])
        return writes

    segments = []
    for start, end in reversed(list(itertools.pairwise([0, *cuts, len(graph.operations)]))):
        own = [op for op in graph.operations[start:end] if not is_rematerialised(op)]
        writes = (
            find_host_updates(own, copies.values())
            if any(op.name == "update_slice" for op in own)
            else []
        )
        own = [op for op in own if not any(op is write for write in writes)]
        outputs = {v: v for op in own for v in op.outputs if v in stored} | copies
        host_updates = []
        for write in writes:
            (base, part), attributes = write.inputs, write.attributes
            host_updates.append(
                HostUpdate(
                    base,
                    Value(part.spec),
                    write.outputs[0],
                    attributes["starts"],
                    attributes["steps"],
                )
            )
            outputs[host_updates[-1].part] = part
        if outputs:
            operations = _with_operands(own, outputs.values(), is_rematerialised)
            segments.append(
                _extract(graph, operations, outputs, weights)._replace(host_updates=host_updates)
            )
            stored.update(segments[-1].reads)
        copies = {}
    return segments[::-1], results


def _stored_slices(graph: Graph, cuts: Sequence[int]) -> set[Value]:
    """Small slices that a later segment reads, like `trace.append(u[0])` in a loop.

    They are stored, since rematerialising them would keep every version of `u` live.
    """
    last = last_uses(graph)
    return {
        op.outputs[0]
        for position, op in enumerate(graph.operations)
        if op.name == "slice" and op.inputs[0].defining_op
        if bisect.bisect(cuts, last[op.outputs[0]]) > bisect.bisect(cuts, position)
        if _SMALL_PART * typical_bytes(op.outputs[0]) <= typical_bytes(op.inputs[0])
    }


def _with_operands(
    own: Sequence[Operation],
    wanted: Iterable[Value],
    is_rematerialised: Callable[[Operation], bool],
) -> list[Operation]:
    found = {id(op): op for op in own}
    pending = [*wanted, *(value for op in own for value in op.inputs)]
    while pending:
        op = pending.pop().defining_op
        if op is not None and id(op) not in found and is_rematerialised(op):
            found[id(op)] = op
            pending += op.inputs
    return sorted(found.values(), key=lambda op: op.serial)


def _extract(
    whole: Graph,
    operations: Sequence[Operation],
    outputs: Mapping[Value, Value],
    weight_names: Mapping[Value, str],
) -> Segment:
    """The operations as a graph of their own, with names in order of appearance."""
    defined = {value for op in operations for value in op.outputs}
    read = (*(value for op in operations for value in op.inputs), *outputs.values())
    leaves = dict.fromkeys(value for value in read if value not in defined)
    scalars: dict[str, str] = {}

    def renamed(op: Operation, operands: tuple[Value, ...]) -> Sequence[Value]:
        if op.name != "scalar":
            return op.with_inputs(operands).outputs
        name = scalars.setdefault(op.attributes["name"], f"scalar.{len(scalars)}")
        return attrs.evolve(op, attributes=Attributes({**op.attributes, "name": name})).outputs

    inputs = [value for value in leaves if value not in weight_names]
    weights = {f"weight{n}": value for n, value in enumerate(leaves) if value in weight_names}
    graph = Graph(
        parameters=tuple((f"in{n}", value) for n, value in enumerate(inputs)),
        weights=tuple(weights.items()),
        operations=tuple(operations),
        results=tuple((f"out{n}", value) for n, value in enumerate(outputs.values())),
        assumed=whole.assumed,
    )
    return Segment(
        graph.clone(renamed),
        inputs,
        weights={name: weight_names[value] for name, value in weights.items()},
        scalars={own: outer for outer, own in scalars.items()},
        lifted={},
        outputs=list(outputs),
        checks=sum(bool(op.attributes.get("checked")) for op in operations),
    )
