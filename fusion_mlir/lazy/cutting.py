"""Cuts a long graph where it repeats, so that an unrolled loop becomes a few small graphs."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from fusion_mlir.graph import sizes
from fusion_mlir.graph.descriptions import Attributes, Operation, TensorDescription
from fusion_mlir.graph.graph import Graph
from fusion_mlir.graph.primitives import PRIMITIVES, VIEWS, Family
from fusion_mlir.lazy.lifting import Split, lift, split

# In operations. A cut ends fusion and costs a call, so shorter graphs and pieces are left whole.
LONG_GRAPH = 2000
_SHORTEST_PIECE = 200
_LONGEST_PIECE = 4000
_CONTEXT = 12  # Two places are alike if this many operations that follow them are.
_TYPICAL_SIZE = 1024


class Piece(NamedTuple):
    """A use of a graph that other pieces may share. Tensors are given by their ids in the whole."""

    graph: Graph
    inputs: list[int]
    weights: dict[str, str]  # The whole graph's names, by this one's; so too the scalars.
    scalars: dict[str, str]
    lifted: Mapping[str, int]
    outputs: list[int]
    checks: int  # How many of its operations check their indices.


def _is_free(op: Operation) -> bool:
    """Such an operation is repeated in each piece that needs it, and never stored."""
    return op.name in VIEWS or PRIMITIVES[op.name].family is Family.SOURCE


def cut(graph: Graph) -> tuple[list[Piece], list[int]] | None:
    """The pieces of a long graph that repeats, and the id under which each result is given."""
    if len(graph.operations) < LONG_GRAPH or len(places := _places(graph)) < 2:
        return None
    makers = {tensor.id: op for op in graph.operations for tensor in op.outputs}
    # Each result must be fresh memory. Those that no piece stores, the last piece copies.
    spare_ids = itertools.count(-1, -1)
    stored: set[int] = set()
    results, copies = [], {}
    for _, tensor in graph.results:
        if tensor.id in makers and not _is_free(makers[tensor.id]) and tensor.id not in stored:
            stored.add(tensor.id)
            results.append(tensor.id)
        else:
            results.append(next(spare_ids))
            copies[results[-1]] = tensor

    order = {id(op): position for position, op in enumerate(graph.operations)}
    weights = {tensor.id: name for name, tensor in graph.weights}
    pieces = []
    for start, end in reversed(list(itertools.pairwise([0, *places, len(graph.operations)]))):
        own = [op for op in graph.operations[start:end] if not _is_free(op)]
        outputs = {t.id: t for op in own for t in op.outputs if t.id in stored} | copies
        operations = _with_free_operands(own, copies.values(), makers)
        operations.sort(key=lambda op: order[id(op)])
        if outputs:
            pieces.append(_extract(graph, operations, outputs, weights))
            stored.update(pieces[-1].inputs)
        copies = {}
    shared = _share(pieces[::-1])
    distinct = {id(piece.graph): len(piece.graph.operations) for piece in shared}
    return (shared, results) if 2 * sum(distinct.values()) < len(graph.operations) else None


def _places(graph: Graph) -> list[int]:
    """Where to cut: at a place like that of the last cut, or else where little is alive."""
    tokens = [
        hash((op.name, op.origin, op.outputs[0].spec, tuple(t.spec for t in op.inputs)))
        for op in graph.operations
    ]
    looks = [hash(tuple(tokens[n : n + _CONTEXT])) for n in range(len(tokens))]
    counts = collections.Counter(looks)
    live = _live_bytes(graph)
    places = [0]
    while (earliest := places[-1] + _SHORTEST_PIECE) < len(looks):
        window = range(earliest, min(places[-1] + _LONGEST_PIECE, len(looks)))
        alike = (n for n in window if looks[n] == looks[places[-1]])
        if len(places) == 1 or (place := next(alike, None)) is None:
            repeated = [n for n in window if counts[looks[n]] > 2]
            place = min(repeated, key=live.__getitem__, default=window.stop)
        places.append(place)
    return [place for place in places[1:] if place < len(looks)]


def _live_bytes(graph: Graph) -> list[int]:
    """For each operation, about how much would have to be stored if a piece began with it."""
    last_uses = {tensor.id: len(graph.operations) for _, tensor in graph.results}
    for position, op in reversed(list(enumerate(graph.operations))):
        until = last_uses.get(op.outputs[0].id, position) if _is_free(op) else position
        for tensor in op.inputs:
            last_uses[tensor.id] = max(until, last_uses.get(tensor.id, 0))
    typical = collections.defaultdict[str, int](lambda: _TYPICAL_SIZE)
    changes = [0] * (len(graph.operations) + 2)
    for position, op in enumerate(graph.operations):
        for tensor in () if _is_free(op) else op.outputs:
            nbytes = sizes.evaluate(tensor.spec.nbytes, typical)
            changes[position + 1] += nbytes
            changes[last_uses.get(tensor.id, position) + 1] -= nbytes
    return list(itertools.accumulate(changes))


def _with_free_operands(
    own: Sequence[Operation], wanted: Iterable[TensorDescription], makers: Mapping[int, Operation]
) -> list[Operation]:
    found = {id(op): op for op in own}
    pending = [*wanted, *(tensor for op in own for tensor in op.inputs)]
    while pending:
        op = makers.get(pending.pop().id)
        if op is not None and id(op) not in found and _is_free(op):
            found[id(op)] = op
            pending += op.inputs
    return list(found.values())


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
        return Operation(op.name, inputs, results, attributes, op.origin)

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


def _share(pieces: Sequence[Piece]) -> list[Piece]:
    """Gives pieces that differ only in their numbers one graph, with those as arguments."""
    groups: dict[Any, list[tuple[int, Split]]] = {}
    for position, (graph, *_) in enumerate(pieces):
        makers = {tensor: op for op in graph.operations for tensor in op.outputs}
        parts = split(graph.operations, makers.get)
        wiring = tuple((op.inputs, op.outputs) for op in graph.operations)
        key = graph.parameters, graph.weights, graph.results, wiring, parts.forms
        groups.setdefault(key, []).append((position, parts))
    shared = list(pieces)
    for members in groups.values():
        last, parts = members[-1]
        lifting = lift(parts.sites, [each.numbers for _, each in members], "lifted")
        graph = pieces[last].graph
        graph = attrs.evolve(graph, operations=tuple(lifting.apply(graph.operations)))
        for position, each in members:
            lifted = lifting.arguments(each.numbers) or {}
            shared[position] = pieces[position]._replace(graph=graph, lifted=lifted)
    return shared
