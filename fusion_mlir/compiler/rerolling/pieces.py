"""Takes a graph apart at given places, into graphs that run one after another."""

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


class Patch(NamedTuple):
    """A slice update that follows a piece's kernels, which give only its `part`."""

    base: Value
    part: Value
    result: Value
    starts: Shape
    steps: tuple[int, ...]


class Piece(NamedTuple):
    """A use of a graph that other pieces may share. It reads and defines values of the whole."""

    graph: Graph
    inputs: list[Value]
    weights: dict[str, str]  # The whole graph's names, by this one's; so too the scalars.
    scalars: dict[str, str]
    lifted: Mapping[str, Size]
    outputs: list[Value]
    checks: int  # How many of its operations check their indices.
    patches: Sequence[Patch] = ()

    @property
    def reads(self) -> list[Value]:
        return [
            *self.inputs,
            *(value for patch in self.patches for value in (patch.base, patch.part)),
        ]


def is_free(op: Operation) -> bool:
    """Such an operation can be repeated in each piece that needs it, and need not be stored."""
    return op.name in _FREE


def typical_bytes(tensor: Value) -> int:
    nbytes = tensor.spec.nbytes
    if isinstance(nbytes, int):
        return nbytes
    return sizes.evaluate(nbytes, collections.defaultdict(lambda: _TYPICAL_SIZE))


def last_uses(graph: Graph) -> dict[Value, int]:
    """The position of the last operation that needs each tensor, itself or through a view."""
    last = {tensor: len(graph.operations) for _, tensor in graph.results}
    for position, op in reversed(list(enumerate(graph.operations))):
        until = last.get(op.outputs[0], position) if is_free(op) else position
        for tensor in op.inputs:
            last[tensor] = max(until, last.get(tensor, 0))
    return last


def take_apart(
    graph: Graph, places: Sequence[int], is_patch: Callable[[Operation], bool]
) -> tuple[list[Piece], list[Value]]:
    """The pieces that begin at `places`, and the value under which each result is given.

    `is_patch` says which slice updates are better made outside the kernels.
    """
    samples = _samples(graph, places)

    def is_repeated(op: Operation) -> bool:
        return is_free(op) and op.outputs[0] not in samples

    # Each result must be fresh memory. Those that no piece stores, the last piece copies.
    stored: set[Value] = set()
    results, copies = [], {}
    for _, tensor in graph.results:
        if tensor.defining_op and not is_repeated(tensor.defining_op) and tensor not in stored:
            stored.add(tensor)
            results.append(tensor)
        else:
            results.append(Value(tensor.spec))
            copies[results[-1]] = tensor

    weights = {tensor: name for name, tensor in graph.weights}

    def patchable(own: Sequence[Operation], wanted: Iterable[Value]) -> list[Operation]:
        """The slice updates of earlier pieces' tensors, whose results no kernel here reads."""
        read = set(wanted)
        candidates = []
        for op in reversed(_with_operands(own, wanted, is_repeated)):
            is_candidate = op.name == "update_slice" and op.outputs[0] not in read and is_patch(op)
            if is_candidate:
                candidates.append(op)
            read.update(tensor for tensor in op.inputs[int(is_candidate) :])
        computed = {tensor for op in own for tensor in op.outputs}
        writes = []
        for op in reversed(candidates):
            base = op.inputs[0]
            if (
                base not in computed
                and base not in weights
                and not (base.defining_op and is_repeated(base.defining_op))
            ):
                writes.append(op)
                computed.remove(op.outputs[0])
        return writes

    pieces = []
    for start, end in reversed(list(itertools.pairwise([0, *places, len(graph.operations)]))):
        own = [op for op in graph.operations[start:end] if not is_repeated(op)]
        writes = (
            patchable(own, copies.values()) if any(op.name == "update_slice" for op in own) else []
        )
        own = [op for op in own if not any(op is write for write in writes)]
        outputs = {t: t for op in own for t in op.outputs if t in stored} | copies
        patches = []
        for write in writes:
            (base, part), given = write.inputs, write.attributes
            patches.append(
                Patch(base, Value(part.spec), write.outputs[0], given["starts"], given["steps"])
            )
            outputs[patches[-1].part] = part
        if outputs:
            operations = _with_operands(own, outputs.values(), is_repeated)
            pieces.append(_extract(graph, operations, outputs, weights)._replace(patches=patches))
            stored.update(pieces[-1].reads)
        copies = {}
    return pieces[::-1], results


def _samples(graph: Graph, places: Sequence[int]) -> set[Value]:
    """Small slices that a later piece reads, like `trace.append(u[0])` in a loop.

    They are stored, since repeating them would keep every version of `u` alive.
    """
    last = last_uses(graph)
    return {
        op.outputs[0]
        for position, op in enumerate(graph.operations)
        if op.name == "slice" and op.inputs[0].defining_op
        if bisect.bisect(places, last[op.outputs[0]]) > bisect.bisect(places, position)
        if _SMALL_PART * typical_bytes(op.outputs[0]) <= typical_bytes(op.inputs[0])
    }


def _with_operands(
    own: Sequence[Operation],
    wanted: Iterable[Value],
    is_repeated: Callable[[Operation], bool],
) -> list[Operation]:
    found = {id(op): op for op in own}
    pending = [*wanted, *(tensor for op in own for tensor in op.inputs)]
    while pending:
        op = pending.pop().defining_op
        if op is not None and id(op) not in found and is_repeated(op):
            found[id(op)] = op
            pending += op.inputs
    return sorted(found.values(), key=lambda op: op.serial)


def _extract(
    whole: Graph,
    operations: Sequence[Operation],
    outputs: Mapping[Value, Value],
    weight_names: Mapping[Value, str],
) -> Piece:
    """The operations as a graph of their own, with names in order of appearance."""
    made = {tensor for op in operations for tensor in op.outputs}
    read = (*(tensor for op in operations for tensor in op.inputs), *outputs.values())
    leaves = dict.fromkeys(tensor for tensor in read if tensor not in made)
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
    return Piece(
        graph.clone(renamed),
        inputs,
        weights={name: weight_names[value] for name, value in weights.items()},
        scalars={own: outer for outer, own in scalars.items()},
        lifted={},
        outputs=list(outputs),
        checks=sum(bool(op.attributes.get("checked")) for op in operations),
    )
