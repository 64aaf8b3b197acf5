"""Joins a matmul, a row reduction of its result and a matmul of that into one kernel."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.graph import Graph, users_of
from fusion_mlir.ir.module import Module, rewrite_graphs
from fusion_mlir.ir.values import CALL, Operation, Value
from fusion_mlir.kernels.attention import ATTENTION, as_attention
from fusion_mlir.kernels.gpu_choice import as_fused_attention
from fusion_mlir.passes.fusion.outlining import kernels_of, outline
from fusion_mlir.targets import Options, Target

# The scores, their softmax, and a packed copy of each of the other three operands.
_SCRATCH_BUFFERS = 8


def fuse_attention(module: Module, options: Options) -> None:
    """Runs matmul, softmax and matmul a few rows at a time, so that no scores are stored.

    Any row reduction may stand in the middle, with whatever scale or mask was fused into it. The
    new kernel's function calls the three that it replaces. Deep matmuls with large right sides,
    such as two layers around a norm, stay apart.
    """
    rewrite_graphs(module, _AttentionFuser(options.target).fused)


def _is_contraction(op: Operation) -> bool:
    return op.name == CALL and op.regions[0].attributes.get("schedule") == "contraction"


class _AttentionFuser:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._outlined: dict[Graph, tuple[str, Graph] | None] = {}

    def fused(self, graph: Graph) -> Graph:
        users, returned = users_of(graph.operations), set(graph.returned)

        def only_user(op: Operation) -> Operation | None:
            found = [user for value in op.outputs for user in users[value]]
            return found[0] if len(found) == 1 and returned.isdisjoint(op.outputs) else None

        chains: dict[Operation, tuple[Operation, ...]] = {}  # By their last call.
        for first in filter(_is_contraction, graph.operations):
            second = None if first in chains else only_user(first)
            third = only_user(second) if second and second.name == CALL else None
            if not (second and third and _is_contraction(third)) or {second, third} & chains.keys():
                continue
            if self._kernel((first, second, third))[1]:
                chains[third] = first, second, third
        if not chains:
            return graph
        copies: dict[Operation, Operation] = {}

        def joined(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
            copies[op] = op.with_inputs(inputs)
            if op not in chains:
                return copies[op].outputs
            return self._call([copies[each] for each in chains[op]]).outputs

        return graph.clone(joined, prune=True)

    def _call(self, chain: Sequence[Operation]) -> Operation:
        operands, found = self._kernel(chain)
        assert found is not None
        (name, kernel), last = found, chain[-1]
        lines = dict.fromkeys(line for op in chain for line in op.attributes.get("lines", ()))
        attributes = Attributes({**last.attributes, "callee": name, "lines": (*lines,)})
        return attrs.evolve(last, inputs=operands, attributes=attributes, regions=(kernel,))

    def _kernel(
        self, chain: Sequence[Operation]
    ) -> tuple[tuple[Value, ...], tuple[str, Graph] | None]:
        """The operands of the chain, and its named kernel if fusing is profitable."""

        def bare(call: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
            callee = Attributes({"callee": call.attributes["callee"]})
            return attrs.evolve(call, inputs=inputs, attributes=callee).outputs

        body = outline(chain, chain[-1].outputs, Attributes({"schedule": ATTENTION}))
        if (kernel := body.clone(bare)) not in self._outlined:
            name = f"{ATTENTION}{len(self._outlined)}"
            self._outlined[kernel] = (name, kernel) if self._is_profitable(kernel) else None
        return tuple(body.arguments), self._outlined[kernel]

    def _is_profitable(self, kernel: Graph) -> bool:
        buffers, target = len(kernel.parameters) + len(kernel.results), self._target
        fits = (
            buffers + _SCRATCH_BUFFERS <= target.max_bindings
            and 2 * (buffers + len(kernel.symbols)) <= target.max_constant_words
        )
        nests = kernels_of(kernel).kernels
        if not (found := fits and len(nests) == 3 and as_attention(nests, target)):
            return False
        if target.kind == "cpu":
            return found.saves_traffic and not found.starves_cores
        return bool(as_fused_attention(found, target))
