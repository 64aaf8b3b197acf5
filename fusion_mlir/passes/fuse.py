"""Outlines each group of operations as a kernel function, and calls those in order."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import attrs
from iree.compiler import ir

from fusion_mlir.dialect.functions import CALL, Function, read_functions, write_function
from fusion_mlir.ir.descriptions import Attributes, Operation, TensorDescription
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import Location
from fusion_mlir.kernels import choice, gpu_choice, indices
from fusion_mlir.passes.dce import without_dead_operations
from fusion_mlir.passes.fusion.grouping import group_operations
from fusion_mlir.passes.fusion.groups import FusionGroup
from fusion_mlir.passes.fusion.outlining import kernels_of, operands_of, outlined
from fusion_mlir.targets import Options


def fuse(module: ir.Module, options: Options) -> None:
    """Groups operations into kernels by a cost model, and chooses each kernel's schedule.

    A kernel is a private function. Its attributes give its loop nest: the sizes of its `domain`,
    the axes of those that are `reduced`, and the axes along which each result is laid out.
    """
    functions = read_functions(module)
    kernels = _Kernels(options, taken=set(functions))
    for function in functions.values():
        if function.public and all(op.name != CALL for op in function.graph.operations):
            graph = _fused(function.graph, kernels, options)
            write_function(module, attrs.evolve(function, graph=graph))
    for kernel in kernels.functions.values():
        write_function(module, kernel)


def _fused(graph: Graph, kernels: _Kernels, options: Options) -> Graph:
    stored, reshapes = _with_distinct_results(graph)
    scalars = [op for op in stored.operations if op.name == "scalar"]
    calls = [kernels.call(group) for group in group_operations(stored, options)]
    results = tuple(
        (name, reshapes[tensor].outputs[0] if tensor in reshapes else tensor)
        for name, tensor in stored.results
    )
    return attrs.evolve(graph, operations=(*scalars, *calls, *reshapes.values()), results=results)


def _with_distinct_results(graph: Graph) -> tuple[Graph, dict[TensorDescription, Operation]]:
    """The graph with a computed tensor of its own behind each result, and their last reshapes.

    Those reshapes cost nothing. A result that is an input, or is returned twice, gets a copy.
    """
    producers = {tensor: op for op in graph.operations for tensor in op.outputs}
    tensors = [*producers, *(tensor for _, tensor in (*graph.parameters, *graph.weights))]
    ids = itertools.count(1 + max((tensor.id for tensor in tensors), default=0))

    def reshaped(source: TensorDescription, like: TensorDescription) -> Operation:
        location = producers[like].location if like in producers else Location("copy")
        result = TensorDescription(next(ids), like.spec)
        return Operation(
            "reshape", (source,), (result,), Attributes({"shape": like.shape}), location
        )

    copies, reshapes = [], {}
    results: dict[TensorDescription, str] = {}
    for name, tensor in graph.results:
        source = tensor
        while source in producers and producers[source].name == "reshape":
            [source] = producers[source].inputs
        if source in results or source not in producers or producers[source].name == "scalar":
            copies.append(reshaped(source, tensor))
            [source] = copies[-1].outputs
        elif source.shape != tensor.shape:
            reshapes[source] = reshaped(source, tensor)
        results[source] = name
    named = tuple((name, tensor) for tensor, name in results.items())
    stored = attrs.evolve(graph, operations=(*graph.operations, *copies), results=named)
    return without_dead_operations(stored), reshapes


class _Kernels:
    """The kernel functions made so far. Equal kernels share one."""

    def __init__(self, options: Options, taken: set[str]) -> None:
        self.functions: dict[tuple[Graph, Attributes], Function] = {}
        self._options, self._taken = options, taken

    def call(self, group: FusionGroup) -> Operation:
        operations = [op for _, op in sorted(group.members.items())]
        operands, results = operands_of(operations), tuple(group.stores)
        key = outlined(operations, operands, results), Attributes(_nest(group))
        if key not in self.functions:
            schedule = self._schedule(*key)
            names = (f"{schedule}{number}" for number in itertools.count(len(self.functions)))
            name = next(name for name in names if name not in self._taken)
            self.functions[key] = Function(name, key[0], {"schedule": schedule, **key[1]})
        places = dict.fromkeys(op.location.place for op in operations if op.location.place)
        callee = self.functions[key].name
        attributes = Attributes({"callee": callee, "boundary": group.boundary, "lines": (*places,)})
        return Operation(CALL, operands, results, attributes, operations[-1].location)

    def _schedule(self, graph: Graph, nest: Mapping[str, Any]) -> str:
        if self._options.portable:
            return choice.PORTABLE
        kernels = kernels_of(Function("", graph, nest), {}).kernels
        target = self._options.target
        chooser = choice if target.kind == "cpu" else gpu_choice
        return chooser.schedule_of(kernels[-1], target) if kernels else "map"


def _nest(group: FusionGroup) -> dict[str, Any]:
    axes = {variable: axis for axis, variable in enumerate(group.variables)}
    nest: dict[str, Any] = {
        "domain": tuple(map(indices.extent, group.variables)),
        "reduced": tuple(axes[variable] for variable in group.reduction_axes),
    }
    for number, order in enumerate(group.stores.values()):
        nest[f"layout{number}"] = tuple(axes[variable] for variable in order)
    if group.anchor == "update_slice":
        nest["in_place"] = True
    return nest
