"""Moves the work that depends on weights alone into a function that runs once, at load."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import attrs

from fusion_mlir.ir import control, dtypes
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.dtypes import Literal
from fusion_mlir.ir.graph import Graph, toposort
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.module import Module
from fusion_mlir.ir.primitives import PRIMITIVES, VIEWS
from fusion_mlir.ir.values import Operation, Value, next_serial
from fusion_mlir.kernels import contractions
from fusion_mlir.kernels.indices import estimate
from fusion_mlir.passes.rules.rewriter import keeping_guards
from fusion_mlir.targets import Options, Target

# A prepared weight may be this many times as large as the weights that it is made from.
_MAX_GROWTH = 2


def prepare_weights(module: Module, options: Options) -> None:
    """Computes what follows from weights alone in `@prepare`, and packs matmuls' weights there.

    `@prepare` runs once, when the weights are bound. Its results are weights of `@main`. The same
    goes for the work inside loops and branches.
    """
    graph = module.get("main")
    if graph is None or "prepare" in module or not graph.weights:
        return
    packs = options.target.kind == "cpu" and not options.portable
    main, prepare = _Splitter(graph, options.target if packs else None).graphs()
    if prepare.results:
        module.update(main=keeping_guards(graph, main), prepare=prepare)


class _Splitter:
    """Partitions operations between `@prepare` and `@main`. Views may be in both."""

    def __init__(self, graph: Graph, packing_for: Target | None) -> None:
        self._graph, self._target = graph, packing_for
        # For each value that is known at load, the number of weight elements that it comes from.
        self._source_elements = {value: estimate(value.size) for _, value in graph.weights}
        self._at_load: list[Operation] = []
        self._per_call: list[Operation] = []
        self._panels: dict[Value, Value] = {}

    def graphs(self) -> tuple[Graph, Graph]:
        graph = self._graph.clone(self._place, self._graph.arguments)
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
        """It captures the prepared weights themselves, and makes its own views of them."""
        placed = region.inline(arguments, self._place)
        finals = [placed[value] for value in region.returned]
        outside = [*(x for x in arguments if x not in self._source_elements), *self._prepared()]
        start, copies = next_serial(), dict[Value, Value]()
        for op in toposort(finals, outside)[0]:
            copy = op.with_inputs(tuple([copies.get(value, value) for value in op.inputs]))
            copies.update(zip(op.outputs, copy.outputs, strict=True))
        return control.Arm(start, arguments[: len(finals)], [copies.get(x, x) for x in finals])

    def _place(self, op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if op.name == "scalar" or not self._source_elements.keys() >= set(inputs) or op.symbols:
            if op.is_control:
                return control.reopen(op, inputs, self._region)
            if op.name == "matmul":
                inputs = inputs[0], self._packed(inputs[1], op.location)
            self._per_call.append(op.with_inputs(inputs))
            return self._per_call[-1].outputs
        op = op.with_inputs(inputs)
        source_elements = sum(self._source_elements[value] for value in set(op.inputs))
        is_small = estimate(op.outputs[0].spec.size) <= _MAX_GROWTH * source_elements
        # Views cost nothing where they are read, except that a permute makes the loads strided.
        is_free = not source_elements or (
            op.name in VIEWS and not (op.name == "permute" and is_small)
        )
        if is_free or is_small:
            self._at_load.append(op)
            self._source_elements.update(dict.fromkeys(op.outputs, source_elements))
        if is_free or not is_small:
            self._per_call.append(op)
        return op.outputs

    def _packed(self, right: Value, location: Location) -> Value:
        """A matmul's right operand, as a view of packed panels if it is a weight."""
        matrices = right
        if (view := right.defining_op) is not None and view.name == "broadcast":
            matrices = view.inputs[0]
        if self._target is None or matrices.shape[-2:] != right.shape[-2:]:
            return right
        size = estimate(matrices.spec.size)
        columns = estimate(matrices.shape[-1])
        if (
            size > _MAX_GROWTH * self._source_elements.get(matrices, 0)
            or columns < contractions.MIN_COLUMNS
        ):
            return right
        if matrices not in self._panels:
            wide = dtypes.accumulator(right.dtype)
            width = contractions.register_tile(self._target, wide, columns).columns
            self._panels[matrices] = self._pack_panels(matrices, width, location)
        unpacked = self._panels[matrices]
        if unpacked.shape != right.shape:
            unpacked = self._add(
                self._per_call, location, "broadcast", [unpacked], shape=right.shape
            )
        return unpacked

    def _pack_panels(self, x: Value, width: int, location: Location) -> Value:
        """`x`, as a view of a copy in which each panel of `width` columns is contiguous."""
        shape, rank = x.shape, len(x.shape)
        panels = -(-estimate(shape[-1]) // width)
        zeros, swap = (0,) * rank, (*range(rank - 2), rank - 1, rank - 2, rank)
        high = (*zeros[1:], panels * width - shape[-1])
        if high != zeros:
            zero = self._add(self._at_load, location, "constant", [], value=Literal.of(0, x.dtype))
            x = self._add(
                self._at_load, location, "pad", [x, zero], low=zeros, high=high, interior=zeros
            )
        padded = x.shape
        x = self._add(self._at_load, location, "reshape", [x], shape=(*shape[:-1], panels, width))
        x = self._add(self._at_load, location, "permute", [x], axes=swap)
        x = self._add(self._per_call, location, "permute", [x], axes=swap)
        x = self._add(self._per_call, location, "reshape", [x], shape=padded)
        if padded == shape:
            return x
        return self._add(
            self._per_call, location, "slice", [x], starts=zeros, shape=shape, steps=(1,) * rank
        )

    def _add(
        self,
        operations: list[Operation],
        location: Location,
        name: str,
        inputs: Sequence[Value],
        **attributes: Any,
    ) -> Value:
        [spec] = PRIMITIVES[name].infer([value.spec for value in inputs], attributes)
        operations.append(Operation(name, tuple(inputs), (spec,), Attributes(attributes), location))
        return operations[-1].outputs[0]
