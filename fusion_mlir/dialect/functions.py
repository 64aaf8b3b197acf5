"""The functions of a module, each read and written as a Graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
from iree.compiler import ir

from fusion_mlir.dialect import encoding
from fusion_mlir.errors import FormatError, FusionError
from fusion_mlir.ir.descriptions import Attributes, Operation, TensorDescription
from fusion_mlir.ir.graph import Graph, Named
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.primitives import PRIMITIVES
from fusion_mlir.ir.sizes import Expr

CALL = "call"

_INPUT, _WEIGHT, _OUTPUT = "fusion.input", "fusion.weight", "fusion.output"
_ASSUMED = "fusion.assumed"
_BUILT_IN = ("sym_name", "sym_visibility", "function_type", "arg_attrs", "res_attrs")
_MLIR_NAMES = {CALL: "func.call"} | {name: f"{encoding.NAMESPACE}.{name}" for name in PRIMITIVES}
_OUR_NAMES = {theirs: ours for ours, theirs in _MLIR_NAMES.items()}
_NO_ATTRIBUTES = Attributes({})


@attrs.frozen
class Function:
    """A `func.func`. In its graph a `func.call` is an operation named `call`, with a `callee`.

    The arguments are the graph's parameters, then its weights. An attribute is a str, int, bool or
    Size, or a tuple of those.
    """

    name: str
    graph: Graph
    attributes: Mapping[str, Any] = attrs.field(factory=dict)
    public: bool = False


def read_functions(module: ir.Module) -> dict[str, Function]:
    """Every function by name, with tensors numbered in order. Raises FormatError."""
    with module.context:
        reader = _Reader()
        functions = [reader.function(view.operation) for view in module.body.operations]
    return {function.name: function for function in functions}


def write_function(module: ir.Module, function: Function) -> None:
    """Appends the function, or replaces the one of that name."""
    symbols = ir.SymbolTable(module.operation)
    with module.context, ir.Location.unknown():
        written = _Writer().function(function)
    if function.name in symbols:
        old = symbols[function.name].operation
        ir.InsertionPoint(old).insert(written)
        old.erase()
    else:
        module.body.append(written)


def erase_function(module: ir.Module, name: str) -> None:
    ir.SymbolTable(module.operation)[name].operation.erase()


def rewrite_graphs(module: ir.Module, rewrite: Callable[[Graph], Graph]) -> None:
    """Replaces the body of each function by `rewrite` of it, where that differs."""
    for function in read_functions(module).values():
        rewritten = rewrite(function.graph)
        if rewritten is not function.graph:
            write_function(module, attrs.evolve(function, graph=rewritten))


class _Writer:
    """Remembers what it has converted, since a long graph repeats few types and attributes."""

    def __init__(self) -> None:
        self._type = functools.cache(encoding.tensor_type)
        self._location = functools.cache(encoding.location)
        self._attributes = functools.cache(_write_attributes)

    def function(self, function: Function) -> ir.Operation:
        graph = function.graph
        arguments = [tensor for _, tensor in (*graph.parameters, *graph.weights)]
        argument_types = [self._type(tensor.spec) for tensor in arguments]
        result_types = [self._type(tensor.spec) for _, tensor in graph.results]
        attributes = _header(function, ir.FunctionType.get(argument_types, result_types))
        written = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=False)
        block = written.regions[0].blocks.append(*argument_types)
        values = {
            tensor.id: value for tensor, value in zip(arguments, block.arguments, strict=True)
        }
        end = ir.InsertionPoint(block)
        for op in graph.operations:
            results = ir.Operation.create(
                _MLIR_NAMES[op.name],
                [self._type(tensor.spec) for tensor in op.outputs],
                [values[tensor.id] for tensor in op.inputs],
                self._attributes(op.name, op.attributes) if op.attributes else None,
                loc=self._location(op.location),
                ip=end,
            ).results
            for position, tensor in enumerate(op.outputs):
                values[tensor.id] = results[position]
        returned = [values[tensor.id] for _, tensor in graph.results]
        ir.Operation.create("func.return", operands=returned, ip=end)
        return written


def _write_attributes(operation: str, attributes: Mapping[str, Any]) -> dict[str, ir.Attribute]:
    written = {name: encoding.attribute(value) for name, value in attributes.items()}
    if operation == CALL:
        written["callee"] = ir.FlatSymbolRefAttr.get(attributes["callee"])
    return written


def _header(function: Function, signature: ir.FunctionType) -> dict[str, ir.Attribute]:
    graph = function.graph

    def labels(role: str, named: Named, stem: str | None) -> list[ir.Attribute]:
        # A kernel's arguments and results go unlabelled where reading gives their names anyway.
        return [
            ir.DictAttr.get(
                {}
                if not function.public and stem and name == f"{stem}{position}"
                else {role: ir.StringAttr.get(name)}
            )
            for position, (name, _) in enumerate(named)
        ]

    values = {**function.attributes, "sym_name": function.name}
    if not function.public:
        values["sym_visibility"] = "private"
    if graph.assumed:
        values[_ASSUMED] = tuple((g.left, g.relation, g.right) for g in graph.assumed)
    arguments = labels(_INPUT, graph.parameters, "in") + labels(_WEIGHT, graph.weights, None)
    return {
        **{name: encoding.attribute(value) for name, value in values.items()},
        "function_type": ir.TypeAttr.get(signature),
        "arg_attrs": ir.ArrayAttr.get(arguments),
        "res_attrs": ir.ArrayAttr.get(labels(_OUTPUT, graph.results, "out")),
    }


class _Reader:
    def __init__(self) -> None:
        self._spec = functools.cache(encoding.read_spec)
        self._location = functools.cache(encoding.read_origin)
        self._attribute = functools.cache(encoding.read_attribute)
        self._tensors: dict[ir.Value, TensorDescription] = {}

    def function(self, function: ir.Operation) -> Function:
        current = function
        try:
            if function.name != "func.func" or len(function.regions[0].blocks) != 1:
                raise FormatError("a module holds only functions, each with one block")
            block = function.regions[0].blocks[0]
            self._tensors = {}
            arguments = self._define(block.arguments)
            _, *body, last = _walk(function)
            operations = []
            for current in body:
                operations.append(self._operation(current))
            current = last
            if last.name != "func.return":
                raise FormatError("a function ends with `return`")
            results = self._operands(last)
            current = function
            return self._assemble(function, arguments, tuple(operations), results)
        except (FusionError, TypeError) as error:
            # The bindings raise TypeError for the few kinds of attribute that they cannot wrap.
            cause = (
                error if isinstance(error, FusionError) else "an attribute is of an unknown kind"
            )
            place = encoding.read_origin(current.location).place
            raise FormatError(f"{cause}\n  in {Location(current.name, place)}") from None

    def _define(self, values: Sequence[ir.Value]) -> tuple[TensorDescription, ...]:
        defined = []
        for position in range(len(values)):  # Iterating would end in a slow C++ exception.
            value = values[position]
            tensor = TensorDescription(len(self._tensors), self._spec(value.type))
            self._tensors[value] = tensor
            defined.append(tensor)
        return tuple(defined)

    def _operands(self, op: ir.Operation) -> tuple[TensorDescription, ...]:
        operands = op.operands
        return tuple([self._tensors[operands[position]] for position in range(len(operands))])

    def _operation(self, op: ir.Operation) -> Operation:
        if (name := _OUR_NAMES.get(op.name)) is None:
            raise FormatError("this is not an operation of the fusion dialect")
        if len(op.regions):
            raise FormatError("an operation has no regions")
        location = self._location(op.location)
        if not location.operation:
            location = Location(name, location.file, location.line)
        attributes = _NO_ATTRIBUTES
        if len(found := op.attributes):
            attributes = Attributes(self._attributes(found))
        return Operation(name, self._operands(op), self._define(op.results), attributes, location)

    def _attributes(self, found: ir.OpAttributeMap, skipped: Sequence[str] = ()) -> dict[str, Any]:
        return {
            name: value.value if isinstance(value, ir.FlatSymbolRefAttr) else self._attribute(value)
            for name, value in found.items()
            if name not in skipped
        }

    def _assemble(
        self,
        function: ir.Operation,
        arguments: Sequence[TensorDescription],
        operations: tuple[Operation, ...],
        results: Sequence[TensorDescription],
    ) -> Function:
        header = function.attributes
        public = "sym_visibility" not in header or header["sym_visibility"].value == "public"
        parameters, weights = [], []
        for position, tensor in enumerate(arguments):
            if (name := _label(header, "arg_attrs", position, _WEIGHT)) is not None:
                weights.append((name, tensor))
                continue
            if weights and not public:
                raise FormatError("a private function takes its inputs before its weights")
            name = _label(header, "arg_attrs", position, _INPUT)
            parameters.append((f"in{position}" if name is None else name, tensor))
        outputs = []
        for position, tensor in enumerate(results):
            name = _label(header, "res_attrs", position, _OUTPUT)
            outputs.append((f"out{position}" if name is None else name, tensor))
        attributes = self._attributes(header, _BUILT_IN)
        assumed = _read_guards(attributes.pop(_ASSUMED, ()))
        graph = Graph(tuple(parameters), tuple(weights), operations, tuple(outputs), assumed)
        return Function(header["sym_name"].value, graph, attributes, public)


def _walk(root: ir.Operation) -> list[ir.Operation]:
    """Iterating over a block is five times slower: each step tries to import `fusion` bindings."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def _label(header: ir.OpAttributeMap, listing: str, position: int, role: str) -> str | None:
    if listing not in header or role not in (labels := header[listing][position]):
        return None
    if not isinstance(labels[role], ir.StringAttr):
        raise FormatError(f"{role} must be a string")
    return str(labels[role].value)


def _read_guards(relations: object) -> tuple[Guard, ...]:
    def guard(relation: object) -> Guard:
        match relation:
            case (int() | Expr() as left, "==" | "<=" as sign, int() | Expr() as right):
                return Guard(left, sign, right)
        raise FormatError(f'{_ASSUMED} lists relations such as [size, "<=", size]')

    return tuple(map(guard, relations if isinstance(relations, tuple) else [relations]))
