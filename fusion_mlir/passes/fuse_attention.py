"""Joins a matmul, a row reduction of its result and a matmul of that into one kernel."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence

import attrs
from iree.compiler import ir

from fusion_mlir.dialect.functions import CALL, Function, read_functions, write_function
from fusion_mlir.ir.descriptions import Attributes, Operation, TensorDescription
from fusion_mlir.ir.graph import Graph
from fusion_mlir.kernels.attention import ATTENTION, as_attention
from fusion_mlir.kernels.gpu_choice import as_fused_attention
from fusion_mlir.passes.fusion.outlining import kernels_of, operands_of, outlined
from fusion_mlir.targets import Options

# The scores, their weights, and a packed copy of each of the other three operands.
_SCRATCH_BUFFERS = 8


def fuse_attention(module: ir.Module, options: Options) -> None:
    """Runs matmul, softmax and matmul a few rows at a time, so that no scores are stored.

    Any row reduction may stand in the middle, with whatever scale or mask was fused into it. The
    new kernel's function calls the three that it replaces. Deep matmuls with large right sides,
    such as two layers around a norm, stay apart.
    """
    functions = read_functions(module)
    joiner = _Joiner(functions, options)
    for function in list(functions.values()):
        if function.public and (graph := joiner.joined(function.graph)) is not None:
            write_function(module, attrs.evolve(function, graph=graph))
    for function in filter(None, joiner.made.values()):
        write_function(module, function)


class _Joiner:
    def __init__(self, functions: Mapping[str, Function], options: Options) -> None:
        self.made: dict[Graph, Function | None] = {}
        self._functions, self._target = functions, options.target

    def _schedule(self, op: Operation) -> str:
        callee = self._functions[op.attributes["callee"]] if op.name == CALL else None
        return "" if callee is None else str(callee.attributes.get("schedule"))

    def joined(self, graph: Graph) -> Graph | None:
        readers: dict[TensorDescription, list[Operation | None]] = collections.defaultdict(list)
        for op in graph.operations:
            for tensor in op.inputs:
                readers[tensor].append(op)
        for _, tensor in graph.results:
            readers[tensor].append(None)

        def only_reader(op: Operation) -> Operation | None:
            found = [reader for tensor in op.outputs for reader in readers[tensor]]
            return found[0] if len(found) == 1 else None

        replaced: dict[Operation, Operation | None] = {}
        for first in graph.operations:
            if self._schedule(first) != "contraction" or (second := only_reader(first)) is None:
                continue
            if (third := only_reader(second)) is None or self._schedule(third) != "contraction":
                continue
            chain = first, second, third
            if (
                second.name == CALL
                and replaced.keys().isdisjoint(chain)
                and (call := self._call(chain))
            ):
                replaced.update({first: None, second: None, third: call})
        kept = (replaced.get(op, op) for op in graph.operations)
        return attrs.evolve(graph, operations=tuple(filter(None, kept))) if replaced else None

    def _call(self, chain: Sequence[Operation]) -> Operation | None:
        bare = [
            attrs.evolve(op, attributes=Attributes({"callee": op.attributes["callee"]}))
            for op in chain
        ]
        last, operands = chain[-1], operands_of(chain)
        graph = outlined(bare, operands, last.outputs)
        if graph not in self.made:
            self.made[graph] = self._function(graph)
        if (function := self.made[graph]) is None:
            return None
        lines = dict.fromkeys(line for op in chain for line in op.attributes.get("lines", ()))
        attributes = Attributes({**last.attributes, "callee": function.name, "lines": (*lines,)})
        return attrs.evolve(last, inputs=operands, attributes=attributes)

    def _function(self, graph: Graph) -> Function | None:
        names = (f"{ATTENTION}{number}" for number in itertools.count(len(self.made)))
        name = next(name for name in names if name not in self._functions)
        function = Function(name, graph, {"schedule": ATTENTION})
        unfolded = kernels_of(function, self._functions)
        buffers, target = len(graph.parameters) + len(graph.results), self._target
        fits = (
            buffers + _SCRATCH_BUFFERS <= target.max_bindings
            and 2 * (buffers + len(unfolded.symbols)) <= target.max_constant_words
        )
        found = fits and len(unfolded.kernels) == 3 and as_attention(unfolded.kernels, target)
        if not found:
            return None
        pays = found.saves_traffic if target.kind == "cpu" else as_fused_attention(found, target)
        return function if pays else None
