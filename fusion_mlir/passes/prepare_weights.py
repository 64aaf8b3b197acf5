"""Moves the work that depends on weights alone into a function that runs once, at load."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
from iree.compiler import ir

from fusion_mlir.dialect.functions import CALL, Function, read_functions, write_function
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.descriptions import Attributes, Operation, TensorDescription
from fusion_mlir.ir.dtypes import Literal
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.primitives import PRIMITIVES, VIEWS
from fusion_mlir.kernels import contractions
from fusion_mlir.kernels.indices import estimate
from fusion_mlir.passes.dce import without_dead_operations
from fusion_mlir.passes.rules.rewriter import keeping_guards
from fusion_mlir.targets import Options, Target

# A prepared weight may be this much larger than the weights that it is made from.
_MAX_GROWTH = 2


def prepare_weights(module: ir.Module, options: Options) -> None:
    """Computes what follows from weights alone in `@prepare`, and packs matmuls' weights there.

    `@prepare` runs once, when the weights are bound. Its results are weights of `@main`.
    """
    functions = read_functions(module)
    if "prepare" in functions or "main" not in functions:
        return
    graph = functions["main"].graph
    if not graph.weights or any(op.name == CALL for op in graph.operations):
        return
    packs = options.target.kind == "cpu" and not options.portable
    splitter = _Splitter(graph, options.target if packs else None)
    main, prepare = splitter.graphs()
    if prepare.results:
        write_function(module, attrs.evolve(functions["main"], graph=keeping_guards(graph, main)))
        write_function(module, Function("prepare", prepare, public=True))


class _Splitter:
    def __init__(self, graph: Graph, packing_for: Target | None) -> None:
        self._graph, self._target = graph, packing_for
        made = [tensor for op in graph.operations for tensor in op.outputs]
        given = [tensor for _, tensor in (*graph.parameters, *graph.weights)]
        self._ids = itertools.count(1 + max(tensor.id for tensor in (*given, *made)))
        self._producers = {tensor: op for op in graph.operations for tensor in op.outputs}
        # For each tensor that is known at load, the number of weight elements behind it.
        self._known = {tensor: estimate(tensor.spec.size) for _, tensor in graph.weights}
        self._early: list[Operation] = []
        self._late: list[Operation] = []
        self._panels: dict[TensorDescription, TensorDescription] = {}

    def graphs(self) -> tuple[Graph, Graph]:
        graph = self._graph
        for op in graph.operations:
            self._place(op)
        main = without_dead_operations(attrs.evolve(graph, operations=tuple(self._late)))
        read = {t for op in main.operations for t in op.inputs} | {t for _, t in main.results}
        read -= {tensor for op in main.operations for tensor in op.outputs}
        taken = {name for name, _ in (*graph.parameters, *graph.weights)}
        names = (name for n in itertools.count() if (name := f"prepared{n}") not in taken)
        results = tuple((next(names), t) for op in self._early for t in op.outputs if t in read)
        prepare = without_dead_operations(Graph((), graph.weights, tuple(self._early), results))
        needed = {tensor for op in prepare.operations for tensor in op.inputs}
        return (
            attrs.evolve(main, weights=(*(w for w in graph.weights if w[1] in read), *results)),
            attrs.evolve(prepare, weights=tuple(w for w in graph.weights if w[1] in needed)),
        )

    def _place(self, op: Operation) -> None:
        if op.name == "scalar" or op.attributes.symbols or not self._known.keys() >= set(op.inputs):
            self._late.append(self._with_packed_operand(op) if op.name == "matmul" else op)
            return
        behind = sum(self._known[tensor] for tensor in set(op.inputs))
        is_small = estimate(op.outputs[0].spec.size) <= _MAX_GROWTH * behind
        # Views cost nothing where they are read, except that a permute scatters the reads.
        is_free = not behind or (op.name in VIEWS and not (op.name == "permute" and is_small))
        if is_free or is_small:
            self._early.append(op)
            self._known.update(dict.fromkeys(op.outputs, behind))
        if is_free or not is_small:
            self._late.append(op)

    def _with_packed_operand(self, op: Operation) -> Operation:
        left, right = op.inputs
        matrices = right
        if (view := self._producers.get(right)) is not None and view.name == "broadcast":
            matrices = view.inputs[0]
        if self._target is None or matrices.shape[-2:] != right.shape[-2:]:
            return op
        size = estimate(matrices.spec.size)
        columns = estimate(matrices.shape[-1])
        if size > _MAX_GROWTH * self._known.get(matrices, 0) or columns < contractions.MIN_COLUMNS:
            return op
        if matrices not in self._panels:
            wide = dtypes.accumulator(right.dtype)
            width = contractions.register_tile(self._target, wide, columns).columns
            self._panels[matrices] = self._through_panels(matrices, width, op.location)
        unpacked = self._panels[matrices]
        if unpacked.shape != right.shape:
            unpacked = self._add(
                self._late, op.location, "broadcast", [unpacked], shape=right.shape
            )
        return attrs.evolve(op, inputs=(left, unpacked))

    def _through_panels(
        self, x: TensorDescription, width: int, location: Location
    ) -> TensorDescription:
        """`x`, as a view of a copy in which each panel of `width` columns is contiguous."""
        shape, rank = x.shape, len(x.shape)
        panels = -(-estimate(shape[-1]) // width)
        zeros, swap = (0,) * rank, (*range(rank - 2), rank - 1, rank - 2, rank)
        high = (*zeros[1:], panels * width - shape[-1])
        if high != zeros:
            zero = self._add(self._early, location, "constant", [], value=Literal.of(0, x.dtype))
            x = self._add(
                self._early, location, "pad", [x, zero], low=zeros, high=high, interior=zeros
            )
        padded = x.shape
        x = self._add(self._early, location, "reshape", [x], shape=(*shape[:-1], panels, width))
        x = self._add(self._early, location, "permute", [x], axes=swap)
        x = self._add(self._late, location, "permute", [x], axes=swap)
        x = self._add(self._late, location, "reshape", [x], shape=padded)
        if padded == shape:
            return x
        return self._add(
            self._late, location, "slice", [x], starts=zeros, shape=shape, steps=(1,) * rank
        )

    def _add(
        self,
        operations: list[Operation],
        location: Location,
        name: str,
        inputs: Sequence[TensorDescription],
        **attributes: Any,
    ) -> TensorDescription:
        [spec] = PRIMITIVES[name].infer([tensor.spec for tensor in inputs], attributes)
        result = TensorDescription(next(self._ids), spec)
        operations.append(
            Operation(name, tuple(inputs), (result,), Attributes(attributes), location)
        )
        return result
