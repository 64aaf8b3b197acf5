"""Takes a graph apart at given places, into graphs that run one after another."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fusion_mlir.ir import sizes
from fusion_mlir.ir.descriptions import Attributes, Operation, TensorDescription
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import PRIMITIVES, VIEWS, Family
from fusion_mlir.ir.sizes import Shape, Size

_FREE = {*VIEWS, *(name for name, each in PRIMITIVES.items() if each.family is Family.SOURCE)}
_TYPICAL_SIZE = 1024
_SMALL_PART = 4  # A slice is small if its base is this many times as large.


class Patch(NamedTuple):
    """A slice update that follows a piece's kernels, which give only its `part`."""

    base: int
    part: int
    result: int
    starts: Shape
    steps: tuple[int, ...]


class Piece(NamedTuple):
    """A use of a graph that other pieces may share. Tensors are given by their ids in the whole."""

    graph: Graph
    inputs: list[int]
    weights: dict[str, str]  # The whole graph's names, by this one's; so too the scalars.
    scalars: dict[str, str]
    lifted: Mapping[str, Size]
    outputs: list[int]
    checks: int  # How many of its operations check their indices.
    patches: Sequence[Patch] = ()

    @property
    def reads(self) -> list[int]:
        return [*self.inputs, *(id_ for patch in self.patches for id_ in (patch.base, patch.part))]


def is_free(op: Operation) -> bool:
    """Such an operation can be repeated in each piece that needs it, and need not be stored."""
    return op.name in _FREE


def typical_bytes(tensor: TensorDescription) -> int:
    nbytes = tensor.spec.nbytes
    if isinstance(nbytes, int):
        return nbytes
    return sizes.evaluate(nbytes, collections.defaultdict(lambda: _TYPICAL_SIZE))


def last_uses(graph: Graph) -> dict[int, int]:
    """The position of the last operation that needs each tensor, itself or through a view."""
    last = {tensor.id: len(graph.operations) for _, tensor in graph.results}
    for position, op in reversed(list(enumerate(graph.operations))):
        until = last.get(op.outputs[0].id, position) if is_free(op) else position
        for tensor in op.inputs:
            last[tensor.id] = max(until, last.get(tensor.id, 0))
    return last


def take_apart(
    graph: Graph, places: Sequence[int], is_patch: Callable[[Operation], bool]
) -> tuple[list[Piece], list[int]]:
    """The pieces that begin at `places`, and the id under which each result is given.

    `is_patch` says which slice updates are better made outside the kernels.
    """
    makers = {tensor.id: op for op in graph.operations for tensor in op.outputs}
    samples = _samples(graph, places, makers)

    def is_repeated(op: Operation) -> bool:
        return is_free(op) and op.outputs[0].id not in samples

    # Each result must be fresh memory. Those that no piece stores, the last piece copies.
    spare_ids = itertools.count(-1, -1)
    stored: set[int] = set()
    results, copies = [], {}
    for _, tensor in graph.results:
        if tensor.id in makers and not is_repeated(makers[tensor.id]) and tensor.id not in stored:
            stored.add(tensor.id)
            results.append(tensor.id)
        else:
            results.append(next(spare_ids))
            copies[results[-1]] = tensor

    order = {id(op): position for position, op in enumerate(graph.operations)}
    weights = {tensor.id: name for name, tensor in graph.weights}

    def patchable(own: Sequence[Operation], wanted: Iterable[TensorDescription]) -> list[Operation]:
        """The slice updates of earlier pieces' tensors, whose results no kernel here reads."""
        read = {tensor.id for tensor in wanted}
        candidates = []
        for op in reversed(_with_operands(own, wanted, makers, is_repeated, order)):
            is_candidate = (
                op.name == "update_slice" and op.outputs[0].id not in read and is_patch(op)
            )
            if is_candidate:
                candidates.append(op)
            read.update(tensor.id for tensor in op.inputs[int(is_candidate) :])
        computed = {tensor.id for op in own for tensor in op.outputs}
        writes = []
        for op in reversed(candidates):
            base = op.inputs[0].id
            if (
                base not in computed
                and base not in weights
                and not (base in makers and is_repeated(makers[base]))
            ):
                writes.append(op)
                computed.remove(op.outputs[0].id)
        return writes

    pieces = []
    for start, end in reversed(list(itertools.pairwise([0, *places, len(graph.operations)]))):
        own = [op for op in graph.operations[start:end] if not is_repeated(op)]
        writes = (
            patchable(own, copies.values()) if any(op.name == "update_slice" for op in own) else []
        )
        own = [op for op in own if not any(op is write for write in writes)]
        outputs = {t.id: t for op in own for t in op.outputs if t.id in stored} | copies
        patches = []
        for write in writes:
            (base, part), given = write.inputs, write.attributes
            patches.append(
                Patch(
                    base.id, next(spare_ids), write.outputs[0].id, given["starts"], given["steps"]
                )
            )
            outputs[patches[-1].part] = part
        if outputs:
            operations = _with_operands(own, outputs.values(), makers, is_repeated, order)
            pieces.append(_extract(graph, operations, outputs, weights)._replace(patches=patches))
            stored.update(pieces[-1].reads)
        copies = {}
    return pieces[::-1], results


def _samples(graph: Graph, places: Sequence[int], makers: Mapping[int, Operation]) -> set[int]:
    """Small slices that a later piece reads, like `trace.append(u[0])` in a loop.

    They are stored, since repeating them would keep every version of `u` alive.
    """
    last = last_uses(graph)
    return {
        op.outputs[0].id
        for position, op in enumerate(graph.operations)
        if op.name == "slice" and op.inputs[0].id in makers
        if bisect.bisect(places, last[op.outputs[0].id]) > bisect.bisect(places, position)
        if _SMALL_PART * typical_bytes(op.outputs[0]) <= typical_bytes(op.inputs[0])
    }


def _with_operands(
    own: Sequence[Operation],
    wanted: Iterable[TensorDescription],
    makers: Mapping[int, Operation],
    is_repeated: Callable[[Operation], bool],
    order: Mapping[int, int],
) -> list[Operation]:
    found = {id(op): op for op in own}
    pending = [*wanted, *(tensor for op in own for tensor in op.inputs)]
    while pending:
        op = makers.get(pending.pop().id)
        if op is not None and id(op) not in found and is_repeated(op):
            found[id(op)] = op
            pending += op.inputs
    return sorted(found.values(), key=lambda op: order[id(op)])


def _extract(
    whole: Graph,
    operations: Sequence[Operation],
    outputs: Mapping[int, TensorDescription],
    weight_names: Mapping[int, str],
) -> Piece:
    """The operations as a graph of their own, with ids and names in order of appearance."""
    made = {tensor.id: tensor for op in operations for tensor in op.outputs}
    read = (*(tensor for op in operations for tensor in op.inputs), *outputs.values())
    leaves = {tensor.id: tensor for tensor in read if tensor.id not in made}
    new = {t.id: TensorDescription(n, t.spec) for n, t in enumerate((leaves | made).values())}
    scalars: dict[str, str] = {}

    def renumbered(op: Operation) -> Operation:
        attributes = op.attributes
        if op.name == "scalar":
            name = scalars.setdefault(attributes["name"], f"scalar.{len(scalars)}")
            attributes = Attributes({**attributes, "name": name})
        inputs, results = (tuple(new[t.id] for t in each) for each in (op.inputs, op.outputs))
        return Operation(op.name, inputs, results, attributes, op.location)

    inputs = [id_ for id_ in leaves if id_ not in weight_names]
    weights = {f"weight{new[id_].id}": id_ for id_ in leaves if id_ in weight_names}
    graph = Graph(
        parameters=tuple((f"in{n}", new[id_]) for n, id_ in enumerate(inputs)),
        weights=tuple((name, new[id_]) for name, id_ in weights.items()),
        operations=tuple(map(renumbered, operations)),
        results=tuple((f"out{n}", new[tensor.id]) for n, tensor in enumerate(outputs.values())),
        assumed=whole.assumed,
    )
    return Piece(
        graph,
        inputs,
        weights={name: weight_names[id_] for name, id_ in weights.items()},
        scalars={own: outer for outer, own in scalars.items()},
        lifted={},
        outputs=list(outputs),
        checks=sum(bool(op.attributes.get("checked")) for op in operations),
    )
