"""One kernel of a report as a graph of its own, so that it can be compiled and timed alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fusion_mlir.inspection.kernel_reports import KernelReport
from fusion_mlir.ir import sizes
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.folding import fold
from fusion_mlir.ir.graph import Graph, collect
from fusion_mlir.ir.primitives import VIEWS
from fusion_mlir.ir.values import Operation, Value, record


def isolated(kernel: KernelReport) -> Graph:
    """A graph that calls the kernel, with its schedule, and in place wherever the whole does.

    Operand `n` is the input or the scalar `in<n>`.
    """
    inputs: dict[str, Value] = {}
    operands = []
    for number, value in enumerate(kernel.call.inputs):
        name = f"in{number}"
        if value.defining_op is not None and value.defining_op.name == "scalar":
            operands.append(record("scalar", name=name, dtype=value.dtype))
        else:
            operands.append(inputs.setdefault(name, Value(value.spec)))
    results = dict(enumerate(_unchecked(kernel.call, tuple(operands))))
    writes = {
        f"in{operand}": results.pop(result).reshape(operands[operand].shape)
        for result, operand in kernel.aliases
    }
    return collect(inputs, {f"out{n}": value for n, value in results.items()}, writes=writes)


def _unchecked(op: Operation, operands: tuple[Value, ...]) -> Sequence[Value]:
    """The whole graph checks its indices in kernels of their own."""
    held = {name: False if name == "checked" else value for name, value in op.attributes.items()}
    regions = tuple(region.clone(_unchecked) for region in op.regions)
    return attrs.evolve(op, inputs=operands, attributes=Attributes(held), regions=regions).outputs


def values_at_zero(
    graph: Graph, symbols: Mapping[str, int], arguments: Sequence[Any] | None = None
) -> dict[Value, Any]:
    """A number for each value, taking arguments, reductions and whatever does not fold to be 0.

    Index checks then pass. A store is masked by their flags, so on random flags it might not run.
    """
    if arguments is None:
        arguments = [value.dtype.type(0) for value in graph.arguments]
    known = dict(zip(graph.arguments, arguments, strict=True))
    for op in graph.operations:
        operands, outputs = [known[value] for value in op.inputs], op.outputs
        if op.is_control:
            at_start = {**symbols, op.index.name: 0} if op.index else symbols
            for region in op.regions:
                known |= values_at_zero(region, at_start, operands)
            known.update(zip(outputs, operands, strict=False))
            continue
        if op.regions:
            inner = values_at_zero(op.regions[0], symbols, operands)
            known.update(zip(outputs, map(inner.__getitem__, op.regions[0].returned), strict=True))
            continue
        if op.name == "constant":
            number = op.attributes["value"].scalar
        elif op.name == "size":
            number = sizes.evaluate(op.attributes["value"], symbols)
        elif op.name in VIEWS:
            [number] = operands
        else:
            number = fold(op.name, operands, outputs[0].dtype, exact=False)
        known.update(
            (value, value.dtype.type(0 if number is None else number)) for value in outputs
        )
    return known
