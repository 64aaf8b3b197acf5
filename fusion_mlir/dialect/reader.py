"""Reads an MLIR module into the typed IR. Private functions become regions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs
from iree.compiler import ir

from fusion_mlir.dialect import encoding
from fusion_mlir.errors import FormatError, FusionError
from fusion_mlir.ir import control
from fusion_mlir.ir.attributes import NO_ATTRIBUTES, Attributes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.module import Module
from fusion_mlir.ir.padding import Padding
from fusion_mlir.ir.sizes import Expr
from fusion_mlir.ir.values import CALL, CONTROL, Operation, Value

_BUILT_IN = ("sym_name", "sym_visibility", "function_type", "arg_attrs", "res_attrs")
_OUR_NAMES = {theirs: ours for ours, theirs in encoding.MLIR_NAMES.items()}


def read_module(module: ir.Module, path: str = encoding.PARSED_TEXT) -> Module:
    """`path` names the text, for operations that have no other location. Raises FormatError."""
    with module.context:
        return _ModuleReader(module, path).module()


def read_graph(functions: Module) -> Graph:
    """`@main` as one graph, with the work of `@prepare` at its start."""
    if (main := functions.get("main")) is None:
        raise FormatError("the module has no function @main")
    if (prepare := functions.get("prepare")) is None:
        return main
    if prepare.parameters:
        raise FormatError("@prepare takes only weights")
    derived = dict(prepare.results)
    stored = {name: value for name, value in main.weights if name not in derived}
    available = stored | dict(prepare.weights) | derived
    for name, value in main.weights:
        if (found := available[name].spec) != value.spec:
            raise FormatError(f"weight {name!r} is {value.spec} in @main, {found} in @prepare")
    parameters = [value for _, value in main.parameters]
    main = main.clone(arguments=[*parameters, *(available[name] for name, _ in main.weights)])
    return attrs.evolve(
        main,
        weights=tuple((stored | dict(prepare.weights)).items()),
        assumed=tuple(dict.fromkeys(main.assumed + prepare.assumed)),
    )


class _LocatedError(FormatError):
    """It already names its operation, so the callers of that function add nothing."""


class _ModuleReader:
    def __init__(self, module: ir.Module, path: str) -> None:
        self._path = path
        self._functions = [view.operation for view in module.body.operations]
        self._symbols = ir.SymbolTable(module.operation)
        self._graphs: dict[str, Graph] = {}
        self._called: set[str] = set()
        self._heights: dict[int, int] = {}  # How deep the calls nest below each graph, by its id.
        self._spec = functools.cache(encoding.read_spec)
        self._location = functools.cache(self._read_location)
        self._attribute = functools.cache(encoding.read_attribute)

    def module(self) -> Module:
        graphs = [self._function(function, 0) for function in self._functions]
        functions = {}
        for function, graph in zip(self._functions, graphs, strict=True):
            name = function.attributes["sym_name"].value
            if _is_public(function):
                functions[name] = graph
            elif name not in self._called:
                private = Attributes({**graph.attributes, "sym_visibility": "private"})
                functions[name] = attrs.evolve(graph, attributes=private)
        return functions

    def _read_location(self, found: ir.Location) -> Location:
        location = encoding.read_location(found)
        is_text = location.file == encoding.PARSED_TEXT
        return attrs.evolve(location, file=self._path) if is_text else location

    def _function(self, function: ir.Operation, depth: int) -> Graph:
        current = function
        try:
            if function.name != "func.func" or len(function.regions[0].blocks) != 1:
                raise FormatError("a module holds only functions, each with one block")
            if (name := function.attributes["sym_name"].value) in self._graphs:
                return self._graphs[name]
            arguments = function.regions[0].blocks[0].arguments
            values = {each: Value(self._spec(each.type)) for each in _listed(arguments)}
            formal = list(values.values())
            _, *body, last = _walk(function)
            operations = []
            for current in body:
                operations.append(self._operation(current, values, depth))
            current = last
            if last.name != "func.return":
                raise FormatError("a function ends with `return`")
            results = [values[each] for each in _listed(last.operands)]
            current = function
            graph = self._graphs[name] = self._assemble(function, formal, operations, results)
            below = (self._heights[id(region)] for op in operations for region in op.regions)
            self._heights[id(graph)] = 1 + max(below, default=0)
            _check_depth(self._heights[id(graph)])
            return graph
        except _LocatedError:
            raise
        except (FusionError, TypeError) as error:
            # The bindings raise TypeError for the few kinds of attribute that they cannot wrap.
            known = isinstance(error, FusionError)
            cause = error if known else "an attribute is of an unknown kind"
            place = self._location(current.location).place
            raise _LocatedError(f"{cause}\n  in {Location(current.name, place)}") from None

    def _operation(
        self, found: ir.Operation, values: dict[ir.Value, Value], depth: int
    ) -> Operation:
        if (name := _OUR_NAMES.get(found.name)) is None:
            raise FormatError("this is not an operation of the fusion dialect")
        if len(found.regions):
            raise FormatError("an operation has no regions")
        location = self._location(found.location)
        if not location.operation:
            location = attrs.evolve(location, operation=name)
        given = found.attributes
        skipped = [encoding.REGIONS] * (name in CONTROL)
        attributes = Attributes(self._attributes(given, skipped)) if len(given) else NO_ATTRIBUTES
        regions: tuple[Graph, ...] = ()
        if name in CONTROL:
            regions = self._regions(given, depth)
        elif name == CALL:
            _check_depth(depth)
            self._called.add(callee := attributes["callee"])
            graph = self._graphs.get(callee)
            regions = (graph or self._function(self._symbols[callee].operation, depth + 1),)
        inputs = tuple([values[each] for each in _listed(found.operands)])
        results = _listed(found.results)
        types = tuple([self._spec(each.type) for each in results])
        op = Operation(name, inputs, types, attributes, location, regions)
        if op.is_control:
            heights = [self._heights[id(region)] for region in regions]
            op = control.with_index_bound(op)
            self._heights.update(zip(map(id, op.regions), heights, strict=True))
        values.update(zip(results, op.outputs, strict=True))
        return op

    def _regions(self, given: ir.OpAttributeMap, depth: int) -> tuple[Graph, ...]:
        _check_depth(depth)
        listed = given[encoding.REGIONS] if encoding.REGIONS in given else None  # noqa: SIM401
        if not isinstance(listed, ir.ArrayAttr):
            raise FormatError(f"{encoding.REGIONS} must list functions, as in [@step0]")
        regions = []
        for each in listed:
            name = each.value if isinstance(each, ir.FlatSymbolRefAttr) else ""
            if name not in self._symbols or name in self._called:
                raise FormatError(f"the region {each} must be a function that nothing else uses")
            if _is_public(self._symbols[name].operation):
                raise FormatError(f"the region {each} must be a private function")
            self._called.add(name)
            regions.append(self._function(self._symbols[name].operation, depth + 1))
        return tuple(regions)

    def _attributes(self, found: ir.OpAttributeMap, skipped: Sequence[str] = ()) -> dict[str, Any]:
        return {
            name: value.value if isinstance(value, ir.FlatSymbolRefAttr) else self._attribute(value)
            for name, value in found.items()
            if name not in skipped
        }

    def _assemble(
        self,
        function: ir.Operation,
        arguments: Sequence[Value],
        operations: Sequence[Operation],
        returned: Sequence[Value],
    ) -> Graph:
        header = function.attributes
        parameters, weights, results, writes = [], [], [], []
        for position, value in enumerate(arguments):
            if (name := _label(header, "arg_attrs", position, encoding.WEIGHT)) is not None:
                weights.append((name, value))
                continue
            if weights and not _is_public(function):
                raise FormatError("a private function takes its inputs before its weights")
            name = _label(header, "arg_attrs", position, encoding.INPUT)
            parameters.append((f"in{position}" if name is None else name, value))
        for position, value in enumerate(returned):
            if (name := _label(header, "res_attrs", position, encoding.WRITES)) is not None:
                writes.append((name, value))
                continue
            name = _label(header, "res_attrs", position, encoding.OUTPUT)
            results.append((f"out{position}" if name is None else name, value))
        attributes = self._attributes(header, _BUILT_IN)
        assumed = _read_guards(attributes.pop(encoding.ASSUMED, ()))
        padding = Padding.parse(
            *(attributes.pop(x, ()) for x in (encoding.LENGTHS, encoding.NEEDS))
        )
        name = f"@{header['sym_name'].value}"
        return Graph(
            tuple(parameters),
            tuple(weights),
            tuple(operations),
            tuple(results),
            assumed,
            writes=tuple(writes),
            attributes=Attributes(attributes),
            padding=padding,
            location=attrs.evolve(self._location(function.location), operation=name),
        )


def _check_depth(depth: int) -> None:
    if depth > encoding.MAX_NESTING:
        raise FormatError(f"calls are recursive, or nest deeper than {encoding.MAX_NESTING}")


def _is_public(function: ir.Operation) -> bool:
    header = function.attributes
    return "sym_visibility" not in header or bool(header["sym_visibility"].value == "public")


def _listed(values: Sequence[ir.Value]) -> list[ir.Value]:
    """Iterating would end in a slow C++ exception."""
    return [values[position] for position in range(len(values))]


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
        raise FormatError(f'{encoding.ASSUMED} lists relations such as [size, "<=", size]')

    return tuple(map(guard, relations if isinstance(relations, tuple) else [relations]))
