"""Outlines operations as a kernel function, and unfolds such a function into loop nests."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import attrs

from fusion_mlir.ir.attributes import NO_ATTRIBUTES, Attributes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.values import CALL, Operation, Value
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.kernels.unfolding import unfold


def outline(
    operations: Sequence[Operation],
    results: Sequence[Value],
    attributes: Attributes = NO_ATTRIBUTES,
) -> Graph:
    """The operations as a function, whose arguments are the values that they read from outside.

    It still shares its values with the caller: clone it before it becomes a region.
    """
    defined = {value for op in operations for value in op.outputs}
    operands = dict.fromkeys(v for op in operations for v in op.inputs if v not in defined)
    parameters = tuple((f"in{n}", value) for n, value in enumerate(operands))
    named = tuple((f"out{n}", value) for n, value in enumerate(results))
    return Graph(parameters, (), tuple(operations), named, attributes=attributes)


@attrs.frozen
class Unfolded:
    """A kernel function as loop nests over flat memory."""

    operands: Sequence[MemRef]
    results: Sequence[MemRef]
    kernels: Sequence[Kernel]


def kernels_of(function: Graph, scalars: Collection[int] = ()) -> Unfolded:
    """`scalars` are the positions of the operands that come as launch constants."""
    memrefs = {
        value: MemRef(f"in{n}", value.dtype, value.size, "scalar" if n in scalars else "device")
        for n, value in enumerate(function.arguments)
    }
    operands = list(memrefs.values())
    calls = [op for op in function.operations if op.name == CALL]
    results = [MemRef(f"out{n}", v.dtype, v.size) for n, v in enumerate(function.returned)]
    memrefs.update(zip(function.returned, results, strict=True))
    for value in (value for op in calls for value in op.outputs if value not in memrefs):
        memrefs[value] = MemRef(f"stage{len(memrefs)}", value.dtype, value.size)
    kernels = [] if calls else unfold(function, operands, results)
    for call in calls:
        sides = ([memrefs[value] for value in side] for side in (call.inputs, call.outputs))
        kernels += unfold(call.regions[0], *sides)
    return Unfolded(operands, results, kernels)
