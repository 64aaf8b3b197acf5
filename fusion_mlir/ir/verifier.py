"""Checks on a graph that was read from a file, and so was not checked while being recorded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from fusion_mlir.errors import FormatError, FusionError
from fusion_mlir.ir.descriptions import Operation
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import PRIMITIVES


def check_operations(operations: Iterable[Operation]) -> None:
    """Raises FormatError unless each operation gives the types that it declares."""
    scalars: dict[str, object] = {}
    for position, op in enumerate(operations):
        try:
            inferred = PRIMITIVES[op.name].infer([t.spec for t in op.inputs], op.attributes)
            declared = [tensor.spec for tensor in op.outputs]
            if inferred != declared:
                gives, says = (", ".join(map(str, specs)) for specs in (inferred, declared))
                raise FormatError(f"{op.name} gives {gives} here, not {says or 'nothing'}")
            if op.name == "scalar":
                name, dtype = op.attributes["name"], op.attributes["dtype"]
                if scalars.setdefault(name, dtype) != dtype:
                    raise FormatError(f"scalar {name!r} is both {scalars[name]} and {dtype}")
        except FusionError as error:
            raise FormatError(f"{error}\n  in operation {position}, {op.location}") from None


def check_names(graph: Graph) -> None:
    """Raises FormatError if two inputs or weights, or two outputs, share a name."""
    for kind, named in (("input", graph.parameters + graph.weights), ("output", graph.results)):
        for name, count in Counter(name for name, _ in named).items():
            if count > 1:
                raise FormatError(f"there are {count} {kind}s named {name!r}")
