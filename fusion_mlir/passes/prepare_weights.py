"""Moves the work that depends on weights alone into a function that runs once, at load."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

import attrs

from fusion_mlir.ir import control
from fusion_mlir.ir.graph import Graph, ancestors, copy_operations, toposort, users_of
from fusion_mlir.ir.module import Module
from fusion_mlir.ir.primitives import VIEWS
from fusion_mlir.ir.values import Operation, Value, next_serial
from fusion_mlir.kernels.indices import estimate
from fusion_mlir.passes.panels import Packer
from fusion_mlir.passes.rules.rewriter import keeping_guards
from fusion_mlir.passes.widening import is_widening
from fusion_mlir.targets import Options, Target

# A prepared weight may be this many times as large as the weights that it is made from.
_MAX_GROWTH = 2


def prepare_weights(module: Module, options: Options) -> None:
    """Computes what follows from weights alone in `@prepare`, and packs matmuls' weights there.

    `@prepare` runs once, when the weights are bound. Its results are weights of `@main`. The same
    goes for the work inside loops and branches. Large, narrow weights are not widened there.
    """
    graph = module.get("main")
    if graph is None or "prepare" in module or not graph.weights:
        return
    packs = options.target.kind != "vulkan" and not options.portable
    main, prepare = _Splitter(graph, options.target if packs else None).graphs()
    if prepare.results:
        module.update(main=keeping_guards(graph, main), prepare=prepare)


class _Splitter:
    """Partitions operations between `@prepare` and `@main`. Views may be in both."""

    def __init__(self, graph: Graph, packing_for: Target | None) -> None:
        self._graph = graph
        # For each value that is known at load, the number of weight elements that it comes from.
        self._source_elements = {value: estimate(value.size) for _, value in graph.weights}
        self._at_load: list[Operation] = []
        self._per_call: list[Operation] = []
        self._widened: set[Value] = set()
        self._packer = packing_for and Packer(
            packing_for, self._at_load, self._per_call, self._is_stored, self._widened
        )

    def graphs(self) -> tuple[Graph, Graph]:
        graph = self._graph.clone(self._place, self._graph.arguments)
        if self._packer:
            graph = self._gathering_from_panels(graph, self._packer.views)
        prepared = self._prepared()
        operations, _ = toposort(graph.returned, prepared)
        read = {*graph.returned, *(value for op in operations for value in op.inputs)}
        taken = dict(graph.parameters + graph.weights)
        names = (name for n in itertools.count() if (name := f"prepared{n}") not in taken)
        results = tuple((next(names), value) for value in prepared if value in read)
        at_load, needed = toposort(value for _, value in results)
        weights = tuple(named for named in graph.weights if named[1] in read)
        main = attrs.evolve(graph, weights=weights + results, operations=tuple(operations))
        read = set(needed)
        weights = tuple(named for named in graph.weights if named[1] in read)
        return main.clone(), Graph((), weights, tuple(at_load), results).clone()

    def _prepared(self) -> list[Value]:
        per_call = {value for op in self._per_call for value in op.outputs}
        return [value for op in self._at_load for value in op.outputs if value not in per_call]

    def _region(self, region: Graph, arguments: list[Value]) -> control.Arm:
        """A region captures the prepared weights themselves, and makes its own views of them."""
        finals = region.apply(arguments, functools.partial(self._place, surely_runs=False))
        outside = [*(x for x in arguments if x not in self._source_elements), *self._prepared()]
        start, copies = next_serial(), dict[Value, Value]()
        copy_operations(ancestors(finals, inputs=outside), copies)
        return control.Arm(start, arguments[: len(finals)], [copies.get(x, x) for x in finals])

    def _place(
        self, op: Operation, inputs: tuple[Value, ...], surely_runs: bool = True
    ) -> Sequence[Value]:
        is_known = op.name != "scalar" and self._source_elements.keys() >= set(inputs)
        if not is_known or op.symbols or (not surely_runs and control.may_not_end(op)):
            if op.is_control:
                return control.reopen(op, inputs, self._region)
            if op.name == "matmul" and self._packer:
                inputs = inputs[0], self._packer.packed(inputs[0], inputs[1], op.location)
            self._per_call.append(op.with_inputs(inputs))
            return self._per_call[-1].outputs
        op = op.with_inputs(inputs)
        source_elements = sum(self._source_elements[value] for value in set(op.inputs))
        is_small = estimate(op.outputs[0].spec.size) <= _MAX_GROWTH * source_elements
        if is_widening(op, self._widened):
            self._widened.update(op.outputs)
        # Views cost nothing where they are read, except that a permute makes the loads strided.
        is_view = op.name in VIEWS and not (op.name == "permute" and is_small)
        is_free = not source_elements or is_view or op.outputs[0] in self._widened
        if is_free or is_small:
            self._at_load.append(op)
            self._source_elements.update(dict.fromkeys(op.outputs, source_elements))
        if is_free or not is_small:
            self._per_call.append(op)
        return op.outputs

    def _is_stored(self, value: Value) -> bool:
        return estimate(value.size) <= _MAX_GROWTH * self._source_elements.get(value, 0)

    def _gathering_from_panels(self, graph: Graph, views: Mapping[Value, Value]) -> Graph:
        """Gathers from a table's panels, so that a tied embedding is not kept twice."""
        operations = ancestors(graph.returned, inputs=self._prepared())
        users = users_of(operations)

        def is_only_gathered(value: Value) -> bool:
            return value not in graph.returned and all(
                is_only_gathered(op.outputs[0])
                if op.name in VIEWS or op.outputs[0] in self._widened
                else op.name == "gather" and op.inputs[1] is not value
                for op in users[value]
            )

        copies = {x: view for x, view in views.items() if users[x] and is_only_gathered(x)}
        if not copies:
            return graph
        unpacking = set(ancestors(views.values(), inputs=self._prepared()))
        copy_operations((op for op in operations if op not in unpacking), copies)
        results, writes = (
            tuple((name, copies.get(value, value)) for name, value in named)
            for named in (graph.results, graph.writes)
        )
        return attrs.evolve(graph, results=results, writes=writes)
