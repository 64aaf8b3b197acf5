"""Run-time errors. Kernels mask a bad index and ignore a `check`; status results report both."""

from __future__ import annotations

import functools
import operator

import attrs

from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.graph import Graph, toposort
from fusion_mlir.ir.locations import AtLocation, Location
from fusion_mlir.ir.sizes import Size, is_less
from fusion_mlir.ir.values import Operation, Value, constant
from fusion_mlir.runtime.buffers import STATUS_BITS


def checked_operations(graph: Graph) -> list[Operation]:
    return [op for op in graph.operations if op.attributes.get("checked")]


def error_message(op: Operation, location: Location | None = None) -> str:
    where = f"\n  in {location or op.location}"
    if op.name == "check":
        return f"{op.attributes['error']}: {op.attributes['message']}{where}"
    size = op.inputs[0].shape[op.attributes["axis"]]
    return f"an index is out of range for an axis of size {size}{where}"


def error_messages(graph: Graph) -> list[str]:
    """The message for each checked operation, which names this graph's source lines."""
    return [error_message(op) for op in checked_operations(graph)]


def dependencies(graph: Graph) -> tuple[tuple[int, int], ...]:
    """For each result, as bits: the inputs and the checked operations that it depends on."""
    inputs = {tensor: 1 << n for n, (_, tensor) in enumerate(graph.parameters)}
    checks = {op.outputs[0]: 1 << n for n, op in enumerate(checked_operations(graph))}
    for op in graph.operations:
        for bits in (inputs, checks):
            read = functools.reduce(operator.or_, (bits.get(t, 0) for t in op.inputs), 0)
            bits.update((t, bits.get(t, 0) | read) for t in op.outputs)
    return tuple((inputs.get(t, 0), checks.get(t, 0)) for _, t in graph.results)


def with_status(graph: Graph) -> Graph:
    """The graph with int32 results added, in which each checked operation has a bit."""
    checked = checked_operations(graph)
    if not checked:
        return graph
    words: dict[str, Value] = {}
    prefix = "status"
    while any(name.startswith(prefix) for name in graph.outputs):
        prefix += "_"
    for number, op in enumerate(checked):
        with AtLocation(op.location):
            bad = _any(_violations(op))
            if not is_less(0, op.inputs[1].spec.size):
                # An operand that is repeated zero times is not used.
                bad = bad & (constant(op.inputs[1].spec.size, dtypes.INT64) > 0)
            word, bit = divmod(number, STATUS_BITS)
            flag = bad.astype(dtypes.INT32) << bit
            name = f"{prefix}{word}"
            words[name] = words[name] | flag if bit else flag
    added, _ = toposort(words.values(), graph.numbering)
    return attrs.evolve(
        graph, operations=(*graph.operations, *added), results=(*graph.results, *words.items())
    )


def _before_repetition(indices: Value) -> Value:
    while (op := indices.defining_op) and op.name in ("broadcast", "reshape", "permute"):
        indices = op.inputs[0]
    return indices


def _violations(op: Operation) -> Value:
    """Which elements of the condition, or which indices, are bad, as a vector."""
    tested = _before_repetition(op.inputs[1])
    if op.name == "check":
        return ~tested.reshape([tested.size])
    wide = tested.astype(dtypes.INT64).reshape([tested.size])
    size: Size = op.inputs[0].shape[op.attributes["axis"]]
    return (wide < 0) | (wide >= size)


def _any(flags: Value) -> Value:
    if not is_less(0, flags.size):
        flags = build.pad(flags, [0], [1], False)  # A maximum needs an element.
    return build.reduce(flags.astype(dtypes.INT32), [0], "max", keepdims=False) > 0
