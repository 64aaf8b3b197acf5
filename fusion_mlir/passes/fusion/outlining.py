"""Operations as a kernel function, and a kernel function as loop nests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from fusion_mlir.dialect.functions import CALL, Function
from fusion_mlir.ir import sizes
from fusion_mlir.ir.descriptions import Operation, TensorDescription
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.sizes import Symbol
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.kernels.unfolding import unfold


def operands_of(operations: Sequence[Operation]) -> tuple[TensorDescription, ...]:
    made = {tensor for op in operations for tensor in op.outputs}
    return tuple(dict.fromkeys(t for op in operations for t in op.inputs if t not in made))


def outlined(
    operations: Sequence[Operation],
    operands: Sequence[TensorDescription],
    results: Sequence[TensorDescription],
) -> Graph:
    """The operations as a graph of their own, numbered so that equal kernels are equal."""
    tensors = [*operands, *(tensor for op in operations for tensor in op.outputs)]
    local = {tensor: TensorDescription(n, tensor.spec) for n, tensor in enumerate(tensors)}
    body = tuple(
        attrs.evolve(
            op,
            inputs=tuple(local[tensor] for tensor in op.inputs),
            outputs=tuple(local[tensor] for tensor in op.outputs),
        )
        for op in operations
    )
    parameters = tuple((f"in{n}", local[tensor]) for n, tensor in enumerate(operands))
    return Graph(parameters, (), body, tuple((f"out{n}", local[t]) for n, t in enumerate(results)))


def symbols_of(function: Function, functions: Mapping[str, Function]) -> list[Symbol]:
    """The symbolic sizes that a function and those it calls need, ordered by name."""
    found = {*function.graph.symbols, *sizes.symbols_of(*function.attributes.get("domain", ()))}
    for name in {op.attributes["callee"] for op in function.graph.operations if op.name == CALL}:
        found.update(symbols_of(functions[name], functions))
    return sorted(found, key=lambda symbol: symbol.name)


@attrs.frozen
class Unfolded:
    operands: Sequence[MemRef]
    results: Sequence[MemRef]
    kernels: Sequence[Kernel]
    symbols: Sequence[Symbol]


def kernels_of(
    function: Function, functions: Mapping[str, Function], scalars: Sequence[int] = ()
) -> Unfolded:
    """`scalars` are the positions of the operands that come as launch constants."""
    graph = function.graph
    buffers = {
        tensor: MemRef(name, tensor.dtype, tensor.spec.size, "scalar" if n in scalars else "device")
        for n, (name, tensor) in enumerate(graph.parameters)
    }
    operands = list(buffers.values())
    calls = [op for op in graph.operations if op.name == CALL]
    for tensor in (*(t for op in calls for t in op.outputs), *(t for _, t in graph.results)):
        buffers.setdefault(tensor, MemRef(f"out{tensor.id}", tensor.dtype, tensor.spec.size))
    results = [buffers[tensor] for _, tensor in graph.results]
    kernels = [] if calls else unfold(graph, function.attributes, operands, results)
    for call in calls:
        callee = functions[call.attributes["callee"]]
        sides = ([buffers[tensor] for tensor in side] for side in (call.inputs, call.outputs))
        kernels += unfold(callee.graph, callee.attributes, *sides)
    return Unfolded(operands, results, kernels, symbols_of(function, functions))
