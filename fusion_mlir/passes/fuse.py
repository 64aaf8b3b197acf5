"""Outlines each group of operations as a kernel function, and calls those in order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.graph import Graph, toposort
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.module import Module
from fusion_mlir.ir.values import CALL, Operation, Value
from fusion_mlir.kernels import choice, gpu_choice, indices
from fusion_mlir.passes.fusion.grouping import group_operations
from fusion_mlir.passes.fusion.groups import FusionGroup
from fusion_mlir.passes.fusion.outlining import kernels_of, outline
from fusion_mlir.passes.rules.rewriter import defined_by
from fusion_mlir.targets import Options


def fuse(module: Module, options: Options) -> None:
    """Groups operations into kernels by a cost model, and chooses each kernel's schedule.

    A kernel is a private function. Its attributes give its loop nest: the sizes of its `domain`,
    the axes of those that are `reduced`, and the axes along which each result is laid out.
    """
    kernels = _KernelTable(options)
    for name, graph in module.items():
        if all(op.name != CALL for op in graph.operations):
            module[name] = _fused(graph, kernels, options)


def _fused(graph: Graph, kernels: _KernelTable, options: Options) -> Graph:
    stored = _with_distinct_results(graph)
    scalars = tuple(op for op in stored.operations if op.name == "scalar")
    values = {value: value for value in (*graph.arguments, *(op.outputs[0] for op in scalars))}
    operations = list(scalars)
    for group in group_operations(stored, options):
        operations.append(kernels.call(group, values))
        values.update(zip(group.stores, operations[-1].outputs, strict=True))
    results = []
    for (name, wanted), source in zip(graph.results, stored.returned, strict=True):
        result = values[source]
        if result.shape != wanted.shape:  # Outside a kernel, a reshape only renames a buffer.
            operations.append(_reshape(result, wanted))
            [result] = operations[-1].outputs
        results.append((name, result))
    return attrs.evolve(graph, operations=tuple(operations), results=tuple(results))


def _reshape(source: Value, like: Value) -> Operation:
    location = like.defining_op.location if like.defining_op else Location("copy")
    return Operation(
        "reshape", (source,), (like.spec,), Attributes({"shape": like.shape}), location
    )


def _with_distinct_results(graph: Graph) -> Graph:
    """Strips each result of its last reshapes, and makes it a tensor that some kernel stores.

    A result that is an argument, or is returned twice, gets a copy.
    """
    results: dict[Value, str] = {}
    for name, value in graph.results:
        source = value
        while op := defined_by(source, "reshape"):
            [source] = op.inputs
        if source in results or source.defining_op is None or defined_by(source, "scalar"):
            [source] = _reshape(source, value).outputs
        results[source] = name
    named = tuple((name, value) for value, name in results.items())
    return attrs.evolve(graph, operations=tuple(toposort(results)[0]), results=named)


class _KernelTable:
    """The kernel functions outlined so far, with their names. Equal kernels share one."""

    def __init__(self, options: Options) -> None:
        self._known: dict[Graph, tuple[str, Graph]] = {}
        self._options = options

    def call(self, group: FusionGroup, values: Mapping[Value, Value]) -> Operation:
        operations = [op for _, op in sorted(group.members.items())]
        body = outline(operations, list(group.stores), Attributes(_nest(group)))
        if (known := self._known.get(body)) is None:
            kernel = body.clone()
            schedule = self._schedule(kernel)
            attributes = Attributes({"schedule": schedule, **body.attributes})
            name = f"{schedule}{len(self._known)}"
            known = self._known[body] = name, attrs.evolve(kernel, attributes=attributes)
        name, kernel = known
        places = dict.fromkeys(
            each.place for each in dict.fromkeys(op.location for op in operations)
        )
        lines = tuple(filter(None, places))
        return Operation(
            CALL,
            tuple(values[value] for value in body.arguments),
            tuple(value.spec for value in group.stores),
            Attributes({"callee": name, "boundary": group.boundary, "lines": lines}),
            operations[-1].location,
            (kernel,),
        )

    def _schedule(self, kernel: Graph) -> str:
        if self._options.portable:
            return choice.PORTABLE
        nests, target = kernels_of(kernel).kernels, self._options.target
        chooser = choice if target.kind == "cpu" else gpu_choice
        return chooser.schedule_of(nests[-1], target) if nests else "map"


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
