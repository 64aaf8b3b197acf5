"""Writes a graph: as the graph file, which docs/ir.md describes, and as a listing."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fusion_mlir.files import PathLike, replacing
from fusion_mlir.ir.dtypes import Literal
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.sizes import Expr
from fusion_mlir.ir.values import Value

if TYPE_CHECKING:
    from fusion_mlir.ir.graph import Graph

FORMAT = "fusion-mlir graph"
VERSION = 1


def save_graph(graph: Graph, path: PathLike) -> None:
    """Writes the graph with its weights, one operation to a line."""
    with replacing(path) as file:
        file.writelines(line.encode() for line in _lines(to_document(graph)))


def _lines(document: Mapping[str, Any]) -> Iterator[str]:
    for position, (key, value) in enumerate(document.items()):
        yield f'{"," if position else "{"}\n "{key}": '
        if isinstance(value, list) and value:
            for n, item in enumerate(value):
                yield f"{',' if n else '['}\n  {json.dumps(item)}"
            yield "\n ]"
        else:
            yield json.dumps(value)
    yield "\n}\n"


def to_document(graph: Graph, *, weights: bool = True) -> dict[str, Any]:
    """The graph as JSON data. With `weights=False` it gives their types, and not their data."""
    origins: dict[Location, int] = {}
    number = graph.numbering
    operations = [
        {
            "name": op.name,
            "inputs": [number[tensor] for tensor in op.inputs],
            "outputs": [_write_tensor(tensor, number) for tensor in op.outputs],
            "attributes": {name: _write(value) for name, value in op.attributes.items()},
            "origin": origins.setdefault(op.location.without_folder(), len(origins)),
        }
        for op in graph.operations
    ]
    stored = [{"name": name, **_write_tensor(tensor, number)} for name, tensor in graph.weights]
    for entry in stored if weights else ():
        array = np.asarray(graph.constants[entry["name"]], order="C")
        entry["data"] = base64.b64encode(array.tobytes()).decode()
    return {
        "format": FORMAT,
        "version": VERSION,
        "inputs": [
            {"name": name, **_write_tensor(tensor, number)} for name, tensor in graph.parameters
        ],
        "outputs": [{"name": name, "id": number[tensor]} for name, tensor in graph.results],
        "structure": graph.structure,
        "assumed": [_write((g.left, g.relation, g.right)) for g in graph.assumed],
        "operations": operations,
        "origins": [[location.operation, location.file, location.line] for location in origins],
        "weights": stored,
    }


def _write_tensor(tensor: Value, number: Mapping[Value, int]) -> dict[str, Any]:
    return {"id": number[tensor], "shape": _write(tensor.shape), "dtype": tensor.dtype.name}


def _write(value: Any) -> Any:
    match value:
        case tuple():
            return [_write(item) for item in value]
        case Expr() | np.dtype():
            return str(value)
        case Literal(dtype=dtype, bits=bits, number=number):
            # As text, since JSON has no infinity, and many tools round 64-bit integers.
            text = hex(bits) if number != number else repr(number)
            return {"dtype": dtype.name, "value": text}
    return value


def listing(graph: Graph) -> Iterator[str]:
    """One line for each argument, operation and result. Regions are indented."""
    number = graph.numbering
    for role, named in (("input", graph.parameters), ("weight", graph.weights)):
        yield from (f"{role} {name!r} = %{number[value]}: {value.spec}" for name, value in named)
    yield from (f"assume {guard}" for guard in graph.assumed)
    for op in graph.operations:
        defined = ", ".join(f"%{number[value]}: {value.spec}" for value in op.outputs)
        arguments = [f"%{number[value]}" for value in op.inputs]
        arguments += [f"{name}={value}" for name, value in op.attributes.items()]
        yield f"{defined} = {op.name}({', '.join(arguments)})  # {op.location}"
        yield from (f"  {line}" for region in op.regions for line in listing(region))
    yield from (f"output {name!r} = %{number[value]}" for name, value in graph.results)
