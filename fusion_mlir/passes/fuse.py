"""Outlines each group of operations as a kernel function, and calls those in order."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import attrs

from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.graph import Graph, Named
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.module import Module, rewrite_graphs
from fusion_mlir.ir.primitives import PRIMITIVES, Family
from fusion_mlir.ir.values import CALL, Operation, Value
from fusion_mlir.kernels import choice, schedules
from fusion_mlir.passes.fusion.grouping import group_operations
from fusion_mlir.passes.fusion.groups import FusionGroup
from fusion_mlir.passes.fusion.ordering import in_place_operations
from fusion_mlir.passes.fusion.outlining import kernels_of, outline
from fusion_mlir.passes.rules.rewriter import defined_by
from fusion_mlir.targets import Options

# The primitives that read memory in the order of their results.
_IN_ORDER = {"broadcast"} | {
    name for name, each in PRIMITIVES.items() if each.family in (Family.SOURCE, Family.ELEMENTWISE)
}


def fuse(module: Module, options: Options) -> None:
    """Groups operations into kernels by a cost model, and chooses each kernel's schedule.

    A kernel is a private function. Its attributes give its loop nest: the sizes of its `domain`,
    the axes of those that are `reduced`, and the axes along which each result is laid out. Calls
    that are in the input module are left alone.
    """
    calls = (op for graph in module.values() for op in graph.walk() if op.name == CALL)
    kernels = _KernelTable(options, taken={op.attributes["callee"] for op in calls})
    rewrite_graphs(module, lambda graph: _fused(graph, kernels, options))


def _fused(graph: Graph, kernels: _KernelTable, options: Options) -> Graph:
    stored = _with_distinct_results(graph)
    scalars = tuple(op for op in stored.operations if op.name == "scalar")
    values = {value: value for value in (*graph.arguments, *(op.outputs[0] for op in scalars))}
    operations, in_place = list(scalars), in_place_operations(stored)
    for group in group_operations(stored, options):
        last = group.members[group.position]
        if group.anchor == CALL:
            operations.append(last.with_inputs(tuple(values[value] for value in last.inputs)))
        else:
            # IREE's own kernels cannot update anything in place.
            portable = options.portable and last not in in_place and last.name != "store"
            operations.append(kernels.call(group, values, portable))
        values.update(zip(group.stores or last.outputs, operations[-1].outputs, strict=True))

    def reshaped(wanted: Named, found: Named) -> Named:
        named = []
        for (name, value), (_, source) in zip(wanted, found, strict=True):
            result = values[source]
            if result.shape != value.shape:  # Outside a kernel, a reshape only renames a buffer.
                operations.append(_reshape(result, value))
                [result] = operations[-1].outputs
            named.append((name, result))
        return tuple(named)

    results, writes = reshaped(graph.results, stored.results), reshaped(graph.writes, stored.writes)
    return attrs.evolve(graph, operations=tuple(operations), results=results, writes=writes)


def _reshape(source: Value, like: Value) -> Operation:
    location = like.defining_op.location if like.defining_op else Location("copy")
    return Operation(
        "reshape", (source,), (like.spec,), Attributes({"shape": like.shape}), location
    )


def _with_distinct_results(graph: Graph) -> Graph:
    """Strips each result of its trailing reshapes, and makes it a value that a kernel stores.

    A result that is an argument, or is returned twice, gets a copy.
    """
    taken: set[Value] = set()

    def stored(value: Value, unchanged: Value | None = None) -> Value:
        source = value
        while op := defined_by(source, "reshape"):
            [source] = op.inputs
        is_computed = source.defining_op is not None and not defined_by(source, "scalar")
        # Buffer assignment copies the results of calls and loops, and inputs written unchanged.
        if source is unchanged or (source.defining_op and source.defining_op.regions):
            return source
        if source in taken or not is_computed:
            [source] = _reshape(source, value).outputs
        taken.add(source)
        return source

    inputs = dict(graph.parameters)
    writes = tuple((name, stored(value, inputs[name])) for name, value in graph.writes)
    results = tuple((name, stored(value)) for name, value in graph.results)
    return attrs.evolve(graph, results=results, writes=writes).pruned()


class _KernelTable:
    """The kernel functions outlined so far, with their names. Equal kernels share one."""

    def __init__(self, options: Options, taken: set[str]) -> None:
        self._taken = taken
        self._outlined: dict[tuple[Graph, bool], tuple[str, Graph]] = {}
        self._options = options

    def call(self, group: FusionGroup, values: Mapping[Value, Value], portable: bool) -> Operation:
        operations = [op for _, op in sorted(group.members.items())]
        body = outline(operations, list(group.stores), Attributes(group.nest(group.stores)))
        if (body, portable) not in self._outlined:
            kernel = body.clone()
            schedule = choice.PORTABLE if portable else self._schedule(kernel)
            attributes = Attributes({"schedule": schedule, **body.attributes})
            names = (f"{schedule}{number}" for number in itertools.count(len(self._outlined)))
            name = next(name for name in names if name not in self._taken)
            self._taken.add(name)
            self._outlined[body, portable] = name, attrs.evolve(kernel, attributes=attributes)
        name, kernel = self._outlined[body, portable]
        lines = tuple(filter(None, dict.fromkeys(op.location.place for op in operations)))
        return Operation(
            CALL,
            tuple(values[value] for value in body.arguments),
            tuple(value.spec for value in group.stores),
            Attributes({"callee": name, "boundary": group.boundary, "lines": lines}),
            operations[-1].location,
            (kernel,),
        )

    def _schedule(self, kernel: Graph) -> str:
        if all(op.name in _IN_ORDER for op in kernel.operations):
            return "map"  # The commonest kernel need not be unfolded to see that.
        nests = kernels_of(kernel).kernels
        return schedules.best(nests[-1], self._options.target) if nests else "map"
