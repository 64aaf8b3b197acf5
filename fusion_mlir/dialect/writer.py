"""Writes the typed IR as an MLIR module. Each region becomes a private function."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Mapping
from typing import Any

from iree.compiler import ir

from fusion_mlir.dialect import encoding
from fusion_mlir.ir.graph import Graph, Named
from fusion_mlir.ir.module import Module
from fusion_mlir.ir.values import CALL, REGION_NAMES, Operation


def serialise(graph: Graph) -> ir.Module:
    """The graph as the function `@main` of a module."""
    return write_module({"main": graph})


def write_module(functions: Module) -> ir.Module:
    """A module with a context of its own."""
    with encoding.new_context(), ir.Location.unknown():
        module = ir.Module.create()
        writer = _ModuleWriter(functions)
        with ir.InsertionPoint(module.body):
            for name, graph in functions.items():
                writer.function(name, graph, public="sym_visibility" not in graph.attributes)
            while writer.callees:
                writer.function(*writer.callees.popleft(), public=False)
    return module


class _ModuleWriter:
    def __init__(self, functions: Module) -> None:
        self.callees: collections.deque[tuple[str, Graph]] = collections.deque()  # Not yet written.
        self._functions, self._numbers = dict(functions), itertools.count()
        # A long graph repeats few types, locations and attributes.
        self._type = functools.cache(encoding.tensor_type)
        self._location = functools.cache(encoding.location)
        self._attributes = functools.cache(_write_attributes)

    def function(self, name: str, graph: Graph, *, public: bool) -> None:
        argument_types = [self._type(value.spec) for value in graph.arguments]
        result_types = [self._type(value.spec) for value in graph.returned]
        header = _header(name, graph, ir.FunctionType.get(argument_types, result_types), public)
        function = ir.Operation.create("func.func", attributes=header, regions=1)
        block = function.regions[0].blocks.append(*argument_types)
        values = dict(zip(graph.arguments, block.arguments, strict=True))
        end = ir.InsertionPoint(block)
        for op in graph.operations:
            attributes = self._attributes(op.attributes) if op.attributes else None
            if op.name == CALL:
                attributes = {**(attributes or {}), "callee": self._callee(op)}
            elif op.is_control:
                attributes = {**(attributes or {}), encoding.REGIONS: self._regions(op)}
            results = ir.Operation.create(
                encoding.MLIR_NAMES[op.name],
                [self._type(spec) for spec in op.result_types],
                [values[value] for value in op.inputs],
                attributes,
                loc=self._location(op.location),
                ip=end,
            ).results
            for position, value in enumerate(op.outputs):
                values[value] = results[position]
        ir.Operation.create("func.return", operands=[values[v] for v in graph.returned], ip=end)

    def _regions(self, op: Operation) -> ir.Attribute:
        names = []
        for role, region in zip(REGION_NAMES[op.name], op.regions, strict=True):
            names.append(
                next(x for n in self._numbers if (x := f"{role}{n}") not in self._functions)
            )
            self._functions[names[-1]] = region
            self.callees.append((names[-1], region))
        return ir.ArrayAttr.get([ir.FlatSymbolRefAttr.get(name) for name in names])

    def _callee(self, call: Operation) -> ir.Attribute:
        [callee], name = call.regions, call.attributes["callee"]
        while self._functions.get(name, callee) != callee:
            name += "_"
        if name not in self._functions:
            self._functions[name] = callee
            self.callees.append((name, callee))
        return ir.FlatSymbolRefAttr.get(name)


def _write_attributes(attributes: Mapping[str, Any]) -> dict[str, ir.Attribute]:
    return {name: encoding.attribute(value) for name, value in attributes.items()}


def _header(
    name: str, graph: Graph, signature: ir.FunctionType, public: bool
) -> dict[str, ir.Attribute]:
    def labels(role: str, named: Named, stem: str | None = None) -> list[ir.Attribute]:
        # A kernel's arguments and results go unlabelled where reading gives their names anyway.
        return [
            ir.DictAttr.get(
                {}
                if not public and stem and label == f"{stem}{position}"
                else {role: ir.StringAttr.get(label)}
            )
            for position, (label, _) in enumerate(named)
        ]

    values = {**graph.attributes, "sym_name": name}
    if not public:
        values["sym_visibility"] = "private"
    if graph.assumed:
        values[encoding.ASSUMED] = tuple((g.left, g.relation, g.right) for g in graph.assumed)
    values |= {f"{encoding.NAMESPACE}.{key}": x for key, x in graph.padding.fields().items()}
    arguments = labels(encoding.INPUT, graph.parameters, "in")
    arguments += labels(encoding.WEIGHT, graph.weights)
    return {
        **_write_attributes(values),
        "function_type": ir.TypeAttr.get(signature),
        "arg_attrs": ir.ArrayAttr.get(arguments),
        "res_attrs": ir.ArrayAttr.get(
            labels(encoding.OUTPUT, graph.results, "out") + labels(encoding.WRITES, graph.writes)
        ),
    }
