"""Edits the signature of a finished graph: its names, outputs, constants and sizes."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fusion_mlir.errors import ArgumentError, DTypeError, FormatError, ShapeError
from fusion_mlir.ir import control, sizes
from fusion_mlir.ir.build import conform, random_key
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.graph import Graph, Named, draws_key
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.sizes import Shape, Size, Symbol
from fusion_mlir.ir.substitution import substitute_guard, substitute_sizes
from fusion_mlir.ir.values import Operation, Value, next_serial, record_all
from fusion_mlir.ir.verifier import check_operations

_MAX_LISTED = 12


def check_known(option: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raises ArgumentError for an unknown name. Of many known ones, it lists the most similar."""
    for name in given:
        if name not in known:
            shown = list(known)
            if len(shown) > _MAX_LISTED:
                shown = [*difflib.get_close_matches(str(name), shown, _MAX_LISTED, cutoff=0), "..."]
            listed = ", ".join(shown) or "nothing"
            raise ArgumentError(f"{option}: there is no {name!r} among {listed}")


def renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    """The graph with other names for some inputs, weights and outputs."""
    check_known("names", names, {**graph.inputs, **graph.outputs, **dict(graph.weights)})

    def rename(named: Named) -> Named:
        return tuple((names.get(name, name), value) for name, value in named)

    for named in (rename(graph.parameters + graph.weights), rename(graph.results)):
        if len(dict(named)) < len(named):
            raise ArgumentError("names: two tensors would have the same name")
    lengths = ((names.get(name, name), axis, n) for name, axis, n in graph.padding.lengths)
    return attrs.evolve(
        graph,
        parameters=rename(graph.parameters),
        weights=rename(graph.weights),
        results=rename(graph.results),
        padding=attrs.evolve(graph.padding, lengths=tuple(lengths)),
        writes=rename(graph.writes),
        constants={names.get(name, name): data for name, data in graph.constants.items()},
        structure=None,
    )


def with_outputs(graph: Graph, outputs: Sequence[str]) -> Graph:
    """The graph with only these of its outputs, in this order."""
    results = dict(graph.results)
    check_known("outputs", outputs, graph.outputs)
    lengths = tuple(entry for entry in graph.padding.lengths if entry[0] in outputs)
    padding = attrs.evolve(graph.padding, lengths=lengths)
    names = [*dict.fromkeys(outputs), *(name for name in results if name in padding.counts)]
    kept = tuple((name, results[name]) for name in names)
    return attrs.evolve(graph, results=kept, padding=padding, structure=None)


def with_constants(graph: Graph, constants: Mapping[str, Any]) -> Graph:
    """The graph with this data for its weights. An input that is named becomes a weight."""
    known = dict(graph.parameters + graph.weights)
    check_known("constants", constants, known)
    if written := sorted(constants.keys() & dict(graph.writes)):
        raise ArgumentError(f"constants: the graph writes to {written[0]!r}, so it stays an input")
    arrays = {name: snapshot(name, data, known[name].dtype) for name, data in constants.items()}
    graph = with_shapes(graph, {name: array.shape for name, array in arrays.items()})
    fixed = tuple((name, value) for name, value in graph.parameters if name in arrays)
    return attrs.evolve(
        graph,
        parameters=tuple((name, value) for name, value in graph.parameters if name not in arrays),
        weights=fixed + graph.weights,
        constants={**graph.constants, **arrays},
        structure=None if fixed else graph.structure,
    )


def snapshot(name: str, data: Any, dtype: DType) -> Any:
    """A copy of a constant. Arrays must have the dtype; Python numbers and lists take it."""
    if hasattr(data, "dtype") and (found := np.asarray(data).dtype).name != dtype.name:
        raise DTypeError(f"constants: {name!r} must be {dtype}, not {found}")
    try:
        return np.array(data, dtype, order="C")
    except (TypeError, ValueError, OverflowError):
        raise DTypeError(f"constants: {name!r} is not an array of {dtype}") from None


def with_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """The graph with the symbolic sizes of these arguments fixed, or renamed."""
    known = dict(graph.parameters + graph.weights)
    check_known("shapes", shapes, known)
    values: dict[Symbol, Size] = {}
    for name, shape in shapes.items():
        for old, new in zip(known[name].shape, shape, strict=False):
            if symbol := sizes.as_symbol(old):
                values.setdefault(symbol, new)
    for name, shape in shapes.items():
        if tuple(sizes.substitute(size, values) for size in known[name].shape) != shape:
            raise ShapeError(
                f"{name!r} is {known[name].spec}, and cannot have the shape {shape}: "
                "only a symbolic size can change, and in the same way wherever it appears"
            )
    return _substituted(graph, values) if values else graph


def _substituted(graph: Graph, values: Mapping[Symbol, Size]) -> Graph:
    for guard in graph.guards:
        if substitute_guard(guard, values).verdict() is False:
            raise ShapeError(f"the graph needs {guard}, which these shapes do not satisfy")
    graph = substitute_sizes(graph, values)
    try:
        check_operations(graph.operations)
    except FormatError as error:
        raise ShapeError(str(error)) from None
    return graph


def replay(
    graph: Graph, inputs: Sequence[Value], values: Mapping[Symbol, Size] | None = None
) -> dict[Value, Value]:
    """Records the graph again on `inputs`, inferring each type anew with `values` for symbols."""
    weights = [Value(w.spec, data=graph.constants.get(name, name)) for name, w in graph.weights]
    return _replayed(graph, [*inputs, *weights], values or {}, {})


def _replayed(
    graph: Graph, arguments: Sequence[Value], values: Mapping[Symbol, Size], keys: dict[str, Value]
) -> dict[Value, Value]:
    def recorded(op: Operation, operands: tuple[Value, ...]) -> Sequence[Value]:
        if op.is_control:
            return _replayed_control(op, operands, values, keys)
        with AtLocation(op.location):
            if draws_key(op):
                return [keys.setdefault(op.attributes["name"], random_key())]
            attributes = op.attributes.substitute(values) if values else op.attributes
            return record_all(op.name, *operands, **attributes)

    return graph.inline(arguments, recorded)


def _replayed_control(
    op: Operation, operands: Sequence[Value], values: Mapping[Symbol, Size], keys: dict[str, Value]
) -> Sequence[Value]:
    index = op.index and control.new_index(sizes.substitute(op.index.count, values))
    inner = {**values, op.index: index.expr} if op.index and index else values

    def body(region: Graph, arguments: list[Value]) -> control.Arm:
        start, mapping = next_serial(), _replayed(region, arguments, inner, keys)
        pairs = zip(region.returned, arguments, strict=False)
        finals = [conform(mapping[value], first.shape) for value, first in pairs]
        return control.Arm(start, arguments[: len(finals)], finals, list(mapping.values()))

    return control.reopen(op, operands, body, index=index)
