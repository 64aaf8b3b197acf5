"""Converts the nodes of a graph, a subgraph or a function on demand, so dead nodes are skipped."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import onnx
from onnx import AttributeProto

from fusion_mlir.errors import FormatError, FusionError, TraceError
from fusion_mlir.frontends.onnx import definitions, known, old_opsets, parts, table, tensors
from fusion_mlir.frontends.onnx.definitions import Attributes, Functions, Opsets, Schema
from fusion_mlir.frontends.onnx.refusals import Refusals
from fusion_mlir.frontends.onnx.subgraphs import Subgraph
from fusion_mlir.frontends.onnx.table import UnsupportedError
from fusion_mlir.ir import build, data_sizes, dtypes, sizes
from fusion_mlir.ir.graph import toposort
from fusion_mlir.ir.locations import AtLocation, Location
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Value

# Functions and loops let a small file ask for any number of nodes.
_MAX_NODES = 200_000
_CAUSES = "; and "  # Separates those of one node.


@attrs.frozen
class Model:
    """What all the scopes of a model share."""

    file: Path | None
    functions: Functions
    inputs: dict[Value, str] = attrs.Factory(dict)
    weights: dict[Value, str] = attrs.Factory(dict)
    # If this is given, recording goes on past failed nodes, to find all that is not supported.
    refusals: Refusals | None = None
    node_counter: Iterator[int] = attrs.Factory(itertools.count)

    def refuse(self, place: str, cause: str) -> Value:
        """Raises the error; or notes it, and gives a value in place of the refused one."""
        if self.refusals is None:
            raise FormatError(f"{place}: {cause}")
        self.refusals.add(place, cause)
        self.refusals.has_guesses = True
        return _unknown()


def _unknown(spec: TensorSpec | None = None) -> Value:
    return build.placeholder(spec or TensorSpec((1,), dtypes.FLOAT32))


class _Missing(NamedTuple):
    """An output that a converter does not give. It refuses the model only if it is read."""

    place: str
    cause: str


def _is_numeric_scalar(x: Any) -> bool:
    """Bools are left out, since folding a comparison may add a guard that nothing needs."""
    return isinstance(x, Value) and x.size == 1 and x.dtype != dtypes.BOOL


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
        *,
        is_inlined: bool = False,
    ) -> None:
        # Whether it stands for one node, whose errors should not mention nodes of its own.
        self._is_inlined = is_inlined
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

    def results(self, names: Sequence[str]) -> list[Any]:
        for position in self._needed(names):
            if position not in self._started:
                self._run(position)
        return [self._read(name) for name in names]

    def _needed(self, names: Iterable[str]) -> list[int]:
        needed: set[int] = set()
        pending = list(names)
        while pending:
            position = self._producers.get(pending.pop())
            if position is not None and position not in needed and position not in self._started:
                needed.add(position)
                pending += self._nodes[position].input
        return sorted(needed)

    def _read(self, name: str) -> Any:
        if name in self._values or not name:
            found = self._values.get(name)
            return self._model.refuse(*found) if isinstance(found, _Missing) else found
        if name in self._initializers:
            try:
                return self._values.setdefault(name, self._weight(name))
            except UnsupportedError as error:
                return self._model.refuse(f"tensor {name!r:.80}", str(error))
        if name in self._producers:
            if self._producers[name] in self._started:
                raise FormatError(f"the tensor {name!r:.80} depends on itself")
            return self.results([name])[0]
        if self._outer is None:
            raise FormatError(f"nothing gives the tensor {name!r:.80}")
        return self._outer._read(name)

    def _weight(self, name: str) -> Any:
        if nibbles := tensors.nibbles_of(self._initializers[name], self._model.file):
            return nibbles
        array = tensors.array_of(self._initializers[name], self._model.file)
        with AtLocation(Location("initializer", f"tensor {name!r}")):
            weight = build.weight(array)
        self._model.weights[weight] = name
        return weight

    def _run(self, position: int) -> None:
        self._started.add(position)
        node = self._nodes[position]
        if next(self._model.node_counter) > _MAX_NODES:
            raise FormatError(f"the model expands to more than {_MAX_NODES} nodes")
        inputs = [self._read(name) for name in node.input]
        label = repr(node.name) if node.name else position
        place = f"node {label!s:.120} ({node.op_type!s:.60})"
        try:
            results = self._record(node, inputs, f"node {label}")
        # A damaged node can pass the schema's checks, and then raise any of these.
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
            cause = str(error).partition("\n")[0]
            if self._model.refusals is not None:
                results = self._survey(node, inputs, error, place)
            elif self._is_inlined:
                raise
            else:
                raise FormatError(f"{place}: {cause}{self._advice(error, inputs)}") from None
        missing = _Missing(place, f"only {len(results)} of its outputs are supported")
        given = itertools.chain(results, itertools.repeat(missing))
        self._values.update(pair for pair in zip(node.output, given, strict=False) if pair[0])

    def _survey(
        self, node: onnx.NodeProto, inputs: Sequence[Any], error: Exception, place: str
    ) -> list[Any]:
        """Notes what a failed node lacks, and guesses its outputs for the nodes that follow."""
        refusals = self._model.refusals
        assert refusals is not None
        is_local = definitions.local_function(node, self._model.functions) is not None
        if not is_local and isinstance(name := definitions.schema_of(node, self._opsets), str):
            refusals.add_operator(node.SerializeToString(), name)
        elif isinstance(error, UnsupportedError) and (
            not refusals.has_guesses or error.subject in ("", *(a.name for a in node.attribute))
        ):
            if self._is_inlined:
                raise error
            for cause in str(error).partition("\n")[0].split(_CAUSES):
                refusals.add(place, cause)
        refusals.has_guesses = True
        for graph in (each.g for each in node.attribute if each.type == AttributeProto.GRAPH):
            with contextlib.suppress(FusionError):
                self._subgraph(graph, *(_unknown() for _ in graph.input))
        like = next((x.spec for x in inputs if isinstance(x, Value)), None)
        return [_unknown(like) for _ in node.output]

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
            if definitions.needs_upgrade(schema, opset := self._opsets.get("", 0)):
                types = [definitions.type_of(x) for x in inputs]
                function = old_opsets.upgraded(node, given, types, opset)
                return self._call(function, node, inputs, {}, is_inlined=True)
            attributes = {**definitions.defaults(schema), **given}
            operator = definitions.converter(node, self._opsets)
            has_nibbles = any(isinstance(x, tensors.Nibbles) for x in inputs)
            if has_nibbles and not (operator and operator.takes_nibbles):
                raise UnsupportedError(
                    "4-bit integers are supported only where they are dequantised"
                )
            if operator is None:
                function = definitions.body(node, given, inputs, schema, opset)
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
        *,
        is_inlined: bool = False,
    ) -> list[Any]:
        if len(inputs) > len(function.input):
            raise FormatError(f"it cannot have {len(inputs)} inputs")
        given = dict(itertools.zip_longest(function.input, inputs))
        opsets = {**self._opsets, **definitions.opsets_of(function)}
        scope = Scope(
            self._model, function, given, opsets, attributes=attributes, is_inlined=is_inlined
        )
        pairs = zip(function.output, node.output, strict=False)
        return scope.results([formal if actual else "" for formal, actual in pairs])

    def _options(
        self, operator: table.Operator, attributes: Attributes, schema: Schema, where: Location
    ) -> Iterator[tuple[str, Any]]:
        lacking = []
        for name, attribute in attributes.items():
            value = self._decoded(attribute, where)
            if name not in operator.parameters:
                default = definitions.defaults(schema).get(name)
                if default is None or value != self._decoded(default, where):
                    lacking.append(f"the attribute {name}={value!r:.60} is not supported")
            elif operator.takes_flag(name):
                yield name, table.choose(name, value, {0: False, 1: True})
            else:
                yield name, value
        if lacking:
            raise UnsupportedError(_CAUSES.join(lacking))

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
                appended = parts.appended(attribute.g)
                return Subgraph(record, captures, len(attribute.g.output), where, appended)
        return onnx.helper.get_attribute_value(attribute)

    def _convert_captures(self, graph: onnx.GraphProto) -> None:
        for name in parts.captured_names(graph):
            self._read(name)

    def _subgraph(self, graph: onnx.GraphProto, *inputs: Any) -> list[Any]:
        if len(inputs) != len(graph.input):
            raise FormatError(f"its subgraph takes {len(graph.input)} inputs, not {len(inputs)}")
        given = {entry.name: x for entry, x in zip(graph.input, inputs, strict=True)}
        scope = Scope(self._model, graph, given, self._opsets, self, self._attributes)
        return scope.results([entry.name for entry in graph.output])
