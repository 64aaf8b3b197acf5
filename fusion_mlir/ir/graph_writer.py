"""Writes a graph: as the graph file, which docs/ir.md describes, and as a listing."""

from __future__ import annotations

import base64
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fusion_mlir.files import PathLike, replacing
from fusion_mlir.ir.dtypes import Literal
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.sizes import Expr
from fusion_mlir.ir.values import BIND_SIZE, CALL, CONTROL, IF, REGION_NAMES, Operation, Value

if TYPE_CHECKING:
    from fusion_mlir.ir.graph import Graph

FORMAT = "fusion-mlir graph"
VERSION = 2
_SINCE_2 = (CALL, *CONTROL, "store", "check")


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
    locations: dict[Location, int] = {}
    block = _write_block(graph, locations)
    stored = [{"name": name, **_write_value(w, graph.numbering)} for name, w in graph.weights]
    for entry in stored if weights else ():
        array = np.asarray(graph.constants[entry["name"]], order="C")
        entry["data"] = base64.b64encode(array.tobytes()).decode()
    # Each file has the lowest version that can hold it, so that older readers take what they can.
    is_plain = not (graph.writes or graph.padding)
    is_plain = is_plain and all(op.name not in _SINCE_2 for op in graph.operations)
    is_plain = is_plain and not any(value.is_complex for value in graph.numbering)
    return {
        "format": FORMAT,
        "version": 1 if is_plain else VERSION,
        **block,
        "structure": graph.structure,
        "origins": [[each.operation, each.file, each.line] for each in locations],
        "weights": stored,
    }


def _write_block(graph: Graph, locations: dict[Location, int]) -> dict[str, Any]:
    number = graph.numbering

    def operation(op: Operation) -> dict[str, Any]:
        # A call's source lines name folders, and its callee's locations say nearly as much.
        attributes = {name: value for name, value in op.attributes.items() if name != "lines"}
        regions = [_write_block(region, locations) for region in op.regions]
        return {
            "name": op.name,
            "inputs": [number[value] for value in op.inputs],
            "outputs": [_write_value(value, number) for value in op.outputs],
            "attributes": {name: _to_json(value) for name, value in attributes.items()},
            "origin": locations.setdefault(op.location.without_folder(), len(locations)),
            **({"regions": regions} if regions else {}),
        }

    optional = {
        "writes": [{"name": name, "id": number[value]} for name, value in graph.writes],
        "attributes": {name: _to_json(value) for name, value in graph.attributes.items()},
        "assumed_origins": {str(n): g.origin for n, g in enumerate(graph.assumed) if g.origin},
        **{name: _to_json(entries) for name, entries in graph.padding.fields().items()},
    }
    return {
        "inputs": [{"name": name, **_write_value(v, number)} for name, v in graph.parameters],
        "outputs": [{"name": name, "id": number[value]} for name, value in graph.results],
        **{key: value for key, value in optional.items() if value},
        "assumed": [_to_json((g.left, g.relation, g.right)) for g in graph.assumed],
        "operations": list(map(operation, graph.operations)),
    }


def _write_value(value: Value, number: Mapping[Value, int]) -> dict[str, Any]:
    return {"id": number[value], "shape": _to_json(value.shape), "dtype": value.dtype.name}


def _to_json(value: Any) -> Any:
    match value:
        case tuple():
            return [_to_json(item) for item in value]
        case Expr() | np.dtype():
            return str(value)
        case Literal(dtype=dtype, bits=bits, number=number):
            # As text, since JSON has no infinity, and many tools round 64-bit integers.
            text = hex(bits) if number != number else repr(number)
            return {"dtype": dtype.name, "value": text}
    return value


def listing(graph: Graph) -> Iterator[str]:
    """One line for each argument, operation and result. Regions are indented."""
    names = _Names()
    for role, named in (("input", graph.parameters), ("weight", graph.weights)):
        yield from (f"{role} {name!r} = {names.define([value])}" for name, value in named)
    yield from _block_lines(graph, names)
    yield from (f"output {name!r} = {names.of[value]}" for name, value in graph.results)
    for name, axis, length in graph.padding.lengths:
        yield f"trim {name!r} to {length!r} along axis {axis}"
    yield from (f"need {capacity!r} >= {need!r}" for capacity, need in graph.padding.needs)
    yield from (f"write {name!r} = {names.of[value]}" for name, value in graph.writes)


class _Names:
    def __init__(self) -> None:
        self.of: dict[Value, str] = {}
        self._numbers = itertools.count()

    def define(self, values: Sequence[Value]) -> str:
        self.of.update((value, f"%{next(self._numbers)}") for value in values)
        return ", ".join(f"{self.of[value]}: {value.spec}" for value in values)


def _block_lines(graph: Graph, names: _Names) -> Iterator[str]:
    yield from (f"assume {guard}" for guard in graph.assumed)
    for op in graph.operations:
        count = len(op.result_types)
        # A region reads what it captures under the name that the value has outside.
        shown = op.inputs[: count + (op.name in (IF, BIND_SIZE))] if op.is_control else op.inputs
        arguments = [names.of[value] for value in shown]
        arguments += [f"{name}={value}" for name, value in op.attributes.items()]
        yield f"{names.define(op.outputs)} = {op.name}({', '.join(arguments)})  # {op.location}"
        if not op.is_control:
            yield from (f"  {line}" for callee in op.regions for line in listing(callee))
        for role, region in zip(REGION_NAMES.get(op.name, ()), op.regions, strict=False):
            names.of.update(
                zip(region.arguments, map(names.of.__getitem__, op.inputs), strict=True)
            )
            yield f"  {role}({names.define(region.arguments[:count])}):"
            yield from (f"    {line}" for line in _block_lines(region, names))
            yield f"    yield {', '.join(names.of[value] for value in region.returned)}"
