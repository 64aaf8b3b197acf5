"""A rough cost of a graph, from which the runtime decides whether to wake other cores."""

from __future__ import annotations

from fusion_mlir.ir import sizes
from fusion_mlir.ir.control import ENDLESS
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import MATHS, VIEWS, Family
from fusion_mlir.ir.sizes import LoopIndex, Size
from fusion_mlir.ir.updates import UPDATES, chain_of
from fusion_mlir.ir.values import BIND_SIZE, Operation, Value

# Picoseconds on one core: for each byte that enters or leaves, and each byte that is computed.
PER_BYTE_MOVED = 25
_PER_BYTE = {
    **dict.fromkeys(MATHS, 150),
    **dict.fromkeys(("div", "sqrt", "scan", "nonzero", "gather", "permute"), 60),
    "reduce": 15,
    "rem": 400,
    "gcd": 3000,
    "scatter": 250,
    "sort": 1000,
    "partition": 400,
}
_PER_BYTE_ELEMENTWISE = 8
_PER_BYTE_MULTIPLIED = 6
_PER_SCALAR = 200  # For each operation in a loop.
_STEPS_OF_WHILE = 32


def estimate_work(graph: Graph) -> Size:
    """About how many picoseconds one core needs for a call."""
    moved = sizes.total(value.spec.nbytes for value in _touched(graph))
    return sizes.total([moved * PER_BYTE_MOVED, *map(operation_cost, graph.operations)])


def _touched(graph: Graph) -> list[Value]:
    """The inputs and results. Of an input that is written, only the parts that are accessed."""
    written = dict(graph.writes)
    touched = [value for name, value in graph.parameters if name not in written]
    touched += [value for _, value in graph.results]
    for name, final in graph.writes:
        if (chain := chain_of(final, dict(graph.parameters)[name])) is None:
            touched += final, final
        else:
            touched += [op.inputs[1] for op in chain if op.name in UPDATES]
    return touched


def typical_count(index: LoopIndex) -> Size:
    return _STEPS_OF_WHILE if index.count == ENDLESS else index.count


def _control_cost(op: Operation) -> Size:
    inner = (each for region in op.regions for each in region.operations if each.name not in VIEWS)
    step = sizes.total(operation_cost(each) + _PER_SCALAR for each in inner)
    if (index := op.index) is None:
        return step
    count = typical_count(index)
    steps = 1 if op.name == BIND_SIZE else sizes.maximum(count, 0)
    return steps * sizes.substitute(step, {index: count // 2})


def operation_cost(op: Operation) -> Size:
    if op.is_control:
        return _control_cost(op)
    nbytes = op.outputs[0].spec.nbytes
    if op.name in ("matmul", "conv"):
        left, right = op.inputs
        depth = left.shape[-1] if op.name == "matmul" else sizes.product(right.shape[1:])
        return nbytes * depth * _PER_BYTE_MULTIPLIED + right.spec.nbytes * PER_BYTE_MOVED
    if op.name in ("reduce", "scatter", "partition"):
        nbytes = op.inputs[-1].spec.nbytes
    elementwise = op.family is Family.ELEMENTWISE
    return nbytes * _PER_BYTE.get(op.name, _PER_BYTE_ELEMENTWISE if elementwise else 0)
