"""Converts the nodes of a graph, a subgraph or a function on demand, so dead nodes are skipped."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import onnx
from onnx import AttributeProto

from fusion_mlir.errors import FormatError, TraceError
from fusion_mlir.frontends.onnx import definitions, known, table, tensors
from fusion_mlir.frontends.onnx.definitions import Attributes, Functions, Opsets, Schema
from fusion_mlir.frontends.onnx.subgraphs import Subgraph
from fusion_mlir.ir import build, data_sizes, dtypes, sizes
from fusion_mlir.ir.graph import toposort
from fusion_mlir.ir.locations import AtLocation, Location
from fusion_mlir.ir.values import Value

# Functions and loops let a small file ask for any number of nodes.
_MAX_NODES = 200_000


@attrs.frozen
class Model:
    """What all the scopes of a model share."""

    file: Path | None
    functions: Functions
    inputs: dict[Value, str] = attrs.Factory(dict)
    weights: dict[Value, str] = attrs.Factory(dict)
    node_counter: Iterator[int] = attrs.Factory(itertools.count)


def _is_numeric_scalar(x: Any) -> bool:
    """Bools are left out, since folding a comparison may add a guard that nothing needs."""
    return isinstance(x, Value) and x.size == 1 and x.dtype != dtypes.BOOL


def _captured_names(graph: onnx.GraphProto) -> list[str]:
    """What a subgraph reads from outside, leaving out its dead nodes."""
    producers = {name: node for node in graph.node for name in node.output}
    seen = {"", *(each.name for each in (*graph.input, *graph.initializer))}
    pending, captured = [each.name for each in graph.output], []
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        if (node := producers.get(name)) is None:
            captured.append(name)
        else:
            seen.update(node.output)
            pending += [
                *node.input,
                *(x for each in node.attribute for x in _captured_names(each.g)),
            ]
    return captured


class Scope:
    """The named tensors of one graph or function body. A subgraph also sees its `outer` one."""

    def __init__(
        self,
        model: Model,
        body: onnx.GraphProto | onnx.FunctionProto,
        given: dict[str, Any],
        opsets: Opsets,
        outer: Scope | None = None,
        attributes: Attributes | None = None,
    ) -> None:
        self._model, self._opsets, self._outer = model, opsets, outer
        # The caller's attributes, which the nodes of a function refer to.
        self._attributes = attributes or {}
        self._values = dict(given)
        self._nodes = list(body.node)
        self._started: set[int] = set()
        self._initializers = {t.name: t for t in getattr(body, "initializer", ())}
        self._producers: dict[str, int] = {}
        for position, node in enumerate(self._nodes):
            for name in filter(None, node.output):
                if name in self:
                    raise FormatError(f"two tensors are named {name!r:.80}")
                self._producers[name] = position

    def __contains__(self, name: str) -> bool:
        return name in self._values or name in self._initializers or name in self._producers

    def nodes_for(self, names: Iterable[str]) -> list[onnx.NodeProto]:
        return [self._nodes[position] for position in self._needed(names, done=())]

    def results(self, names: Sequence[str]) -> list[Any]:
        for position in self._needed(names, self._started):
            if position not in self._started:
                self._run(position)
        return [self._read(name) for name in names]

    def _needed(self, names: Iterable[str], done: Iterable[int]) -> list[int]:
        needed: set[int] = set()
        pending = list(names)
        while pending:
            position = self._producers.get(pending.pop())
            if position is not None and position not in needed and position not in done:
                needed.add(position)
                pending += self._nodes[position].input
        return sorted(needed)

    def _read(self, name: str) -> Any:
        if name in self._values or not name:
            return self._values.get(name)
        if name in self._initializers:
            if nibbles := tensors.nibbles_of(self._initializers[name], self._model.file):
                return self._values.setdefault(name, nibbles)
            array = tensors.array_of(self._initializers[name], self._model.file)
            with AtLocation(Location("initializer", f"tensor {name!r}")):
                weight = build.weight(array)
            self._model.weights[weight] = name
            return self._values.setdefault(name, weight)
        if name in self._producers:
            if self._producers[name] in self._started:
                raise FormatError(f"the tensor {name!r:.80} depends on itself")
            return self.results([name])[0]
        if self._outer is None:
            raise FormatError(f"nothing gives the tensor {name!r:.80}")
        return self._outer._read(name)

    def _run(self, position: int) -> None:
        self._started.add(position)
        node = self._nodes[position]
        if next(self._model.node_counter) > _MAX_NODES:
            raise FormatError(f"the model expands to more than {_MAX_NODES} nodes")
        inputs = [self._read(name) for name in node.input]
        label = repr(node.name) if node.name else position
        try:
            results = self._record(node, inputs, f"node {label}")
            if any(node.output[len(results) :]):
                raise FormatError(f"only {len(results)} of its outputs are supported")
        # A damaged node can pass the schema's checks, and then raise any of these.
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            cause = str(error).partition("\n")[0] + self._advice(error, inputs)
            raise FormatError(f"node {label!s:.120} ({node.op_type!s:.60}): {cause}") from None
        self._values.update(pair for pair in zip(node.output, results, strict=False) if pair[0])

    def _advice(self, error: Exception, operands: Sequence[Any]) -> str:
        if isinstance(error, known.NotConstantError):
            needed = [error.value, *data_sizes.numbers_behind([error.value])]
        else:
            needed = data_sizes.numbers_behind(x for x in operands if isinstance(x, Value))
            if not (needed and isinstance(error, TraceError)):
                return ""
        operations, leaves = toposort(needed)
        if inputs := [repr(name) for x, name in self._model.inputs.items() if x in leaves]:
            return f", but depends on {', '.join(inputs)}; give that with constants= (--constant)"
        symbols = sizes.symbols_of(*(value.size for value in needed)).union(
            *(s.attributes.symbols for s in operations)
        )
        if symbols:
            listed = ", ".join(sorted(map(str, symbols)))
            return f", but depends on the size {listed}; fix that with shapes= (--shape)"
        return "; fold the model's constants first"

    def _record(self, node: onnx.NodeProto, inputs: list[Any], place: str) -> Sequence[Any]:
        given = {
            each.name: self._attributes[each.ref_attr_name] if each.ref_attr_name else each
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in self._attributes
        }
        if (function := definitions.local_function(node, self._model.functions)) is not None:
            defaults = {each.name: each for each in function.attribute_proto}
            return self._call(function, node, inputs, defaults | given)
        if isinstance(schema := definitions.schema_of(node, self._opsets), str):
            raise FormatError(f"the operator {schema} is not supported")
        definitions.check(node, given, schema)
        # The nodes of a subgraph keep their own locations.
        has_subgraph = any(each.type == AttributeProto.GRAPH for each in given.values())
        where = Location(node.op_type, place)
        with contextlib.nullcontext() if has_subgraph else AtLocation(where):
            attributes = {**definitions.defaults(schema), **given}
            operator = definitions.converter(node, self._opsets)
            has_nibbles = any(isinstance(x, tensors.Nibbles) for x in inputs)
            if has_nibbles and (operator is None or "Nibbles" not in str(operator.parameters)):
                raise FormatError("4-bit integers are supported only where they are dequantised")
            if operator is None:
                function = definitions.body(node, given, inputs, schema, self._opsets[""])
                return self._call(function, node, inputs, attributes)
            options = dict(self._options(operator, attributes, schema, where))
            if "outputs" in operator.parameters:
                options["outputs"] = len(node.output)
            results = operator.convert(*inputs[: schema.max_input], **options)
            # Scales and counts that are computed from shapes become literals.
            return [
                known.folded(x) if _is_numeric_scalar(x) else x
                for x in (results if isinstance(results, tuple) else [results])
            ]

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: list[Any],
        attributes: Attributes,
    ) -> list[Any]:
        if len(inputs) > len(function.input):
            raise FormatError(f"it cannot have {len(inputs)} inputs")
        given = dict(itertools.zip_longest(function.input, inputs))
        opsets = {**self._opsets, **definitions.opsets_of(function)}
        scope = Scope(self._model, function, given, opsets, attributes=attributes)
        pairs = zip(function.output, node.output, strict=False)
        return scope.results([formal if actual else "" for formal, actual in pairs])

    def _options(
        self, operator: table.Operator, attributes: Attributes, schema: Schema, where: Location
    ) -> Iterator[tuple[str, Any]]:
        for name, attribute in attributes.items():
            value = self._decoded(attribute, where)
            if name not in operator.parameters:
                default = definitions.defaults(schema).get(name)
                if default is None or value != self._decoded(default, where):
                    raise FormatError(f"the attribute {name}={value!r:.60} is not supported")
            elif operator.takes_flag(name):
                yield name, table.choose(name, value, {0: False, 1: True})
            else:
                yield name, value

    def _decoded(self, attribute: AttributeProto, where: Location) -> Any:
        match attribute.type:
            case AttributeProto.STRING:
                return attribute.s.decode()
            case AttributeProto.STRINGS:
                return [each.decode() for each in attribute.strings]
            case AttributeProto.TENSOR:
                return tensors.array_of(attribute.t, self._model.file)
            case AttributeProto.GRAPH:
                record = functools.partial(self._subgraph, attribute.g)
                captures = functools.partial(self._convert_captures, attribute.g)
                return Subgraph(record, captures, len(attribute.g.output), where)
        return onnx.helper.get_attribute_value(attribute)

    def _convert_captures(self, graph: onnx.GraphProto) -> None:
        for name in _captured_names(graph):
            self._read(name)

    def _subgraph(self, graph: onnx.GraphProto, *inputs: Any) -> list[Any]:
        if len(inputs) != len(graph.input):
            raise FormatError(f"its subgraph takes {len(graph.input)} inputs, not {len(inputs)}")
        given = {entry.name: x for entry, x in zip(graph.input, inputs, strict=True)}
        scope = Scope(self._model, graph, given, self._opsets, self, self._attributes)
        return scope.results([entry.name for entry in graph.output])
