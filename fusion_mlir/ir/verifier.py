"""Verifies a graph that was read from a file. A recorded one is checked as it is built."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from fusion_mlir.errors import FormatError, FusionError
from fusion_mlir.ir import control
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import PRIMITIVES
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import CALL, Operation


def check_graph(graph: Graph) -> None:
    """Raises FormatError unless the graph is well formed."""
    check_operations(graph.operations)
    _check_names(graph)
    _check_steps(graph)


def check_operations(operations: Iterable[Operation], checked: set[int] | None = None) -> None:
    """Raises FormatError unless each operation gives the types that it declares."""
    scalars: dict[str, object] = {}
    checked = set() if checked is None else checked  # Ids of the callees verified so far.
    for position, op in enumerate(operations):
        try:
            inferred, declared = _infer(op, checked), list(op.result_types)
            if inferred != declared:
                gives, says = (", ".join(map(str, specs)) for specs in (inferred, declared))
                raise FormatError(f"{op.name} gives {gives} here, not {says or 'nothing'}")
            if op.name == "scalar":
                name, dtype = op.attributes["name"], op.attributes["dtype"]
                if scalars.setdefault(name, dtype) != dtype:
                    raise FormatError(f"scalar {name!r} is both {scalars[name]} and {dtype}")
        except FusionError as error:
            raise FormatError(f"{error}\n  in operation {position}, {op.location}") from None


def _infer(op: Operation, checked: set[int]) -> list[TensorSpec]:
    operands = [value.spec for value in op.inputs]
    if op.is_control:
        for region in op.regions:
            check_operations(region.operations, checked)
        return control.infer(op)
    if op.name != CALL:
        return PRIMITIVES[op.name].infer(operands, op.attributes)
    [callee] = op.regions
    if callee.writes or control.has_control(callee):
        raise FormatError("a called function neither writes to its inputs nor has loops")
    if operands != [value.spec for value in callee.arguments]:
        raise FormatError("the operands of this call are not of its callee's types")
    if id(callee) not in checked:
        checked.add(id(callee))
        check_operations(callee.operations, checked)
    return [value.spec for value in callee.returned]


def _check_names(graph: Graph) -> None:
    """Raises FormatError for a repeated name, or a write that matches no input."""
    for kind, named in (("input", graph.parameters + graph.weights), ("output", graph.results)):
        for name, count in Counter(name for name, _ in named).items():
            if count > 1:
                raise FormatError(f"there are {count} {kind}s named {name!r}")
    graph.padding.check({name: value.spec for name, value in graph.results})
    _check_indices(graph, {symbol.name for symbol in graph.symbols}, 0)
    if len(graph.scalars) < len({op.attributes for op in graph.walk() if op.name == "scalar"}):
        raise FormatError("a scalar has two dtypes")
    unwritten = dict(graph.inputs)
    for name, value in graph.writes:
        if unwritten.pop(name, None) != value.spec:
            raise FormatError(f"{name!r} is written as {value.spec}, but there is no such input")


def _check_steps(graph: Graph) -> None:
    """Raises FormatError if some step of a loop is out of bounds, whatever the sizes are."""
    for op in (op for op in graph.operations if op.is_control):
        needed = (x for region in op.regions for y in region.guards for x in y.at_every_step())
        if any(guard.verdict() is False for guard in needed):
            raise FormatError(
                f"what a step of this {op.name} needs of its sizes can never hold for every index"
                f"\n  in {op.location}"
            )


def _check_indices(graph: Graph, taken: set[str], depth: int) -> None:
    for op in (op for op in graph.operations if op.is_control):
        if depth >= control.MAX_NESTING:
            raise FormatError(f"loops and branches nest deeper than {control.MAX_NESTING}")
        if (name := op.attributes.get("index", "")) in taken:
            raise FormatError(f"the index {name!r} is also used outside its loop, {op.location}")
        for region in op.regions:
            _check_indices(region, taken | ({name} - {""}), depth + 1)
