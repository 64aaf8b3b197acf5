"""The nodes that some tensors need, the cuts between them, and a model of only those nodes."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import onnx

_GIVE_SEQUENCES = [
    "SequenceEmpty",
    "SequenceConstruct",
    "SequenceInsert",
    "SequenceErase",
    "SequenceMap",
    "SplitToSequence",
]


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs capture."""
    return [*node.input, *(x for each in node.attribute for x in captured_names(each.g))]


def captured_names(graph: onnx.GraphProto) -> list[str]:
    """What a subgraph reads from outside, leaving out its dead nodes."""
    producers = {name: node for node in graph.node for name in node.output}
    seen = {"", *(each.name for each in (*graph.input, *graph.initializer))}
    pending, captured = [each.name for each in graph.output], []
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        if (node := producers.get(name)) is None:
            captured.append(name)
        else:
            seen.update(node.output)
            pending += reads(node)
    return captured


def needed(graph: onnx.GraphProto, names: Sequence[str]) -> list[int]:
    """The positions of the nodes that these tensors depend on, in order."""
    producers = {name: n for n, node in enumerate(graph.node) for name in node.output if name}
    found, pending = set[int](), list(names)
    while pending:
        if (position := producers.get(pending.pop())) is not None and position not in found:
            found.add(position)
            pending += reads(graph.node[position])
    return sorted(found)


def crossing(nodes: Sequence[onnx.NodeProto], cut: int, outputs: Sequence[str]) -> list[str]:
    """The tensors that the nodes before `cut` give to the others, or as outputs."""
    sequences = set[str]()
    for node in nodes[:cut]:
        passes_on = node.op_type in ("Loop", "If", "Identity") and sequences & {*reads(node)}
        if passes_on or node.op_type in _GIVE_SEQUENCES:
            sequences.update(node.output)
    read = {*outputs, *(name for node in nodes[cut:] for name in reads(node))} - sequences - {""}
    return [name for node in nodes[:cut] for name in node.output if name in read]


def keep_only(graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
    """Makes these tensors the outputs, and deletes the nodes that they do not need."""
    kept = set(needed(graph, outputs))
    for position in reversed(range(len(graph.node))):
        if position not in kept:
            del graph.node[position]
    del graph.output[:], graph.value_info[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)


def appended(body: onnx.GraphProto) -> dict[int, int]:
    """The carried values that a Loop's body only appends to, by position, each with its axis."""
    uses = collections.Counter(name for node in body.node for name in reads(node))
    uses.update(each.name for each in body.output)
    nodes = [node for node in body.node if not node.domain and node.input and node.output]
    # PyTorch casts the operands of a Concat, even to the dtype that they have.
    sources = {
        node.output[0]: node.input[0]
        for node in nodes
        if node.op_type in ("Cast", "Identity") and uses[node.output[0]] == 1
    }
    axes = {
        (sources.get(node.input[0], node.input[0]), node.output[0]): each.i
        for node in nodes
        if node.op_type == "Concat"
        for each in node.attribute
        if each.name == "axis" and not each.ref_attr_name
    }
    carried = zip(body.input[2:], body.output[1:], strict=False)
    return {
        position: axes[old.name, new.name]
        for position, (old, new) in enumerate(carried)
        if (old.name, new.name) in axes and uses[old.name] == uses[new.name] == 1
    }
