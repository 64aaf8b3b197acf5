"""The fusion cost model: whether to recompute a value in each consumer, or store it once.

Costs count vector instructions per element, so that work, bytes moved and launches compare.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import VIEWS, Family
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.kernels import gpu_choice, indices
from fusion_mlir.kernels.indices import estimate
from fusion_mlir.kernels.stacks import MAX_COPIED_COST
from fusion_mlir.kernels.terms import arithmetic_cost
from fusion_mlir.passes.fusion.groups import reduced_count
from fusion_mlir.passes.fusion.reads import VECTOR_ELEMENTS, Read
from fusion_mlir.passes.fusion.stacks import Stacks
from fusion_mlir.passes.widening import widened_values
from fusion_mlir.targets import Options

_LOAD = 1
_STORE_AND_RELOAD_PER_BYTE = 3
_LAUNCH = 100_000
# How much slower a CPU's vector is with bounds checks.
_CHECKED_PENALTY = 64
# The most code that copies of one expression may add, which keeps stencil chains from exploding.
_MAX_DUPLICATED_COST = 64
# Up to this cost, a function of positions alone mostly folds into constants.
_FOLDED = 4
# A GPU computes this much for each element while it waits for memory.
_HIDDEN_ON_GPUS = 8
# It computes this much a second time sooner than it stores and reloads the result.
_TWICE_ON_GPUS = 96
# A GPU's tiles are about square, so a matmul this large each way fills them either way round.
_MIN_SQUARE_EXTENT = 64


class Costs:
    """One pass over the graph finds what each value would cost to recompute."""

    def __init__(self, graph: Graph, options: Options, stacks: Stacks) -> None:
        self._has_gpu_schedules = options.target.kind != "cpu" and not options.portable
        self._is_cpu = options.target.kind == "cpu" and not options.portable
        self._stacks = stacks
        self._costly_stacks: set[Value] = set()
        self._zeros = {
            op.outputs[0]
            for op in graph.operations
            if op.name == "constant" and op.attributes["value"].bits == 0
        }
        # The cost of computing an element from stored values, with no common subexpressions.
        self._recompute_cost = dict.fromkeys(graph.arguments, _LOAD)
        # For each value in the element-wise epilogue of a reduce or matmul, that operation.
        self._epilogue_of: dict[Value, Operation] = {}
        # The values that depend on a load which is not contiguous in their own index.
        self._rearranged: set[Value] = set()
        # The values that follow from positions and constants, and depend on no load.
        self._generated: set[Value] = set()
        self._widened = widened_values(graph.operations, graph.arguments)
        # Those, and the views that they are computed from.
        self._narrow = set(self._widened)
        for op in reversed(graph.operations):
            members = self._narrow if op.name in VIEWS else self._widened
            if not op.regions and op.outputs[0] in members:
                self._narrow.update(op.inputs)
        for op in graph.operations:
            self._visit(op)

    def _visit(self, op: Operation) -> None:
        collective = bool(op.regions) or op.family is Family.COLLECTIVE
        own = 0 if op.name in VIEWS or not op.inputs else arithmetic_cost(op.name)
        cost = _LOAD if collective else own + sum(self._recompute_cost[v] for v in set(op.inputs))
        for value in op.outputs:
            # A single number is computed once, outside every loop.
            self._recompute_cost[value] = min(cost, _LOAD if value.size == 1 else _LAUNCH)
        [value, *_] = op.outputs
        if op in self._stacks and cost > _MAX_DUPLICATED_COST:
            self._costly_stacks.add(value)
            if self._stacks.is_root(op):  # It is computed in one place, or else stored.
                self._recompute_cost[value] = _LOAD
        if not collective and self._generated.issuperset(op.inputs):
            self._generated.add(value)
        elif not collective and (_rearranges(op) or any(v in self._rearranged for v in op.inputs)):
            self._rearranged.add(value)
        if op.name in ("reduce", "matmul"):
            self._epilogue_of[value] = op
        elif not collective:
            same_size = [v for v in op.inputs if v.size == value.size]
            if producers := [self._epilogue_of[v] for v in same_size if v in self._epilogue_of]:
                self._epilogue_of[value] = max(producers, key=lambda each: each.serial)

    def row_length(self, value: Value) -> Size | None:
        """The length of the rows, if the value is in the epilogue of a reduction over them."""
        op = self._epilogue_of.get(value)
        return reduced_count(op) if op is not None and op.name == "reduce" else None

    def reason_to_store(self, op: Operation, reads: Sequence[Read]) -> str | None:
        """Why not to compute an element-wise or movement operation at each of its reads."""
        [value] = op.outputs
        if self._is_free(op, reads):
            return None
        if reason := self._reason_to_prefer_memory(op, reads):
            return reason
        if value in self._widened:  # A contraction's loader computes it.
            reads = [read for read in reads if not read.is_right_factor]
        if value in self._epilogue_of:  # It goes where its reduction does, which is one kernel.
            if (kernels := len({read.group for read in reads})) > 1:
                return f"{kernels} kernels read its result"
            if len(reads) == 1 and self._fuses_into_rows(value, reads[0]):
                return None
        if value in self._costly_stacks and reads:
            is_fused = not self._stacks.is_root(op) or self._stacks.is_unrolled(op, reads)
            return None if is_fused else "the values that it stacks are best computed together"
        if self._is_too_much_code(value, reads):
            return f"its result is read in {len(reads)} places, too many to compute it in each"
        if any(read.is_factor for read in reads):
            return self._reason_to_store_factor(op, reads)
        return self._reason_not_to_repeat(op, reads)

    def _is_free(self, op: Operation, reads: Sequence[Read]) -> bool:
        """Whether it folds into constants, or is a cast that its reader makes as it loads."""
        [value] = op.outputs
        if value in self._generated and self._recompute_cost[value] <= _FOLDED:
            return True
        if op.name != "cast":
            return False
        [x], is_float32 = op.inputs, value.dtype == dtypes.FLOAT32
        if not any(read.is_factor for read in reads):
            return is_float32 and x.dtype in dtypes.BYTES and len(reads) == 1
        if self._has_gpu_schedules and is_float32 and x.dtype in dtypes.HALVES:
            return True  # Tensor cores take 16-bit operands.
        return value.dtype == dtypes.INT32 and _is_narrow_integer(x)  # For dot products.

    def _reason_to_prefer_memory(self, op: Operation, reads: Sequence[Read]) -> str | None:
        """Why a matmul should write or read this very value, however cheap it is."""
        [value] = op.outputs
        if self._ends_epilogue(op, reads):
            return "it is the last of a matmul's epilogue, which its reader cannot compute"
        if not any(read.is_left_factor for read in reads):
            return None
        is_rounded = self._has_gpu_schedules and op.name == "cast" and value.dtype in dtypes.HALVES
        if is_rounded and self._recompute_cost[op.inputs[0]] > _FOLDED:
            return "tensor cores read their operands from memory"
        if _is_narrow_integer(value) and value not in self._widened:
            return "a matmul reads its integers several at a time"
        return None

    def _is_too_much_code(self, value: Value, reads: Sequence[Read]) -> bool:
        # A butterfly reads each element once, in as many places as it has points.
        kernels = {read.group for read in reads}
        is_butterfly = len(kernels) == 1 and 2 < len(reads) <= reads[0].group.unrolled
        budget = MAX_COPIED_COST if is_butterfly else _MAX_DUPLICATED_COST
        return len(reads) > 1 and len(reads) * max(self._recompute_cost[value], 1) > budget

    def _reason_to_store_factor(self, op: Operation, reads: Sequence[Read]) -> str | None:
        [value], [read, *others] = op.outputs, reads
        if not others and self._is_masked_copy(op):
            return None
        if others or read.distinct_indices > estimate(value.size) or value in self._epilogue_of:
            return "a matmul reads each element of its result many times"
        if read.is_left_factor and self._recompute_cost[value] > _MAX_DUPLICATED_COST:
            return "it takes too much work to compute while a matmul loads it"
        return None

    def _reason_not_to_repeat(self, op: Operation, reads: Sequence[Read]) -> str | None:
        """Weighs the repeated work against a store, a reload and a launch."""
        [value] = op.outputs
        if self._is_cpu and len(reads) == 1 and self._is_thin_border(op, reads[0]):
            return None
        size, cost = estimate(value.size), self._recompute_cost[value]
        is_index = self._is_cpu and value.dtype not in dtypes.FLOATS
        evaluations = sum(read.evaluations(is_index=is_index) for read in reads)
        if self._has_gpu_schedules and self._is_latency_hidden(value, evaluations <= 2 * size):
            return None
        storing = size * value.dtype.itemsize * _STORE_AND_RELOAD_PER_BYTE + _LAUNCH
        if (evaluations - size) * cost <= storing:
            return None
        return f"each element of its result is read about {round(evaluations / size)} times"

    def _ends_epilogue(self, op: Operation, reads: Sequence[Read]) -> bool:
        """Whether it is better to store this than the bare product: it is narrower, or reread."""
        [value], product = op.outputs, self._epilogue_of.get(op.outputs[0])
        if product is None or product.name != "matmul" or len(reads) != 1:
            return False
        size = estimate(value.size)
        is_narrower = _is_narrow_integer(value) and not _is_narrow_integer(product.outputs[0])
        is_better = is_narrower or (reads[0].distinct_indices >= 2 * size and len(op.inputs) > 1)
        return is_better and indices.layout(reads[0].at, value.shape) is None

    def reason_to_reorder(self, view: Operation, reads: Sequence[Read]) -> str | None:
        """Why to store a permute: fused, it makes a matmul or a reduction gather every load."""
        if view.name == "permute" and view.attributes["axes"][-1] != len(view.inputs[0].shape) - 1:
            size = estimate(view.outputs[0].size)
            if view.outputs[0] in self._narrow and not any(read.is_left_factor for read in reads):
                return None
            if any(read.is_factor and read.distinct_indices > size for read in reads):
                return "a matmul reads overlapping windows of it, so it is stored in that order"
            if any(read.is_repeated_in_order(size) for read in reads):
                return "a reduction reads each element many times, so it is stored in that order"
        return None

    def may_transpose(self, op: Operation) -> bool:
        """Whether a matmul is as fast with its operands exchanged, which transposes its result.

        Not if its left operand is an epilogue: it may be the second matmul of an attention.
        """
        if not self._has_gpu_schedules or op.name != "matmul":
            return False
        is_square = min(map(estimate, op.outputs[0].shape[-2:])) >= _MIN_SQUARE_EXTENT
        return is_square and op.inputs[0] not in self._epilogue_of

    def _is_latency_hidden(self, value: Value, at_most_twice: bool) -> bool:
        """Whether a GPU computes it as fast as it would load it, and so saves a launch."""
        is_plain = value not in self._rearranged and value not in self._epilogue_of
        cost = self._recompute_cost[value]
        return (at_most_twice and cost <= _TWICE_ON_GPUS) or (is_plain and cost <= _HIDDEN_ON_GPUS)

    def _is_masked_copy(self, op: Operation) -> bool:
        """A GPU pads with zeros as it copies a matmul's operand, but only by whole vectors."""
        if not self._has_gpu_schedules or op.name != "pad" or op.inputs[1] not in self._zeros:
            return False
        length = op.inputs[0].shape[-1]
        is_whole = sizes.exact_quotient(length, gpu_choice.CHUNK) is not None
        return is_whole and op.outputs[0].shape[-1] == length

    def _is_thin_border(self, op: Operation, read: Read) -> bool:
        """A window's pad is free but near the ends of rows: loop versioning drops its checks."""
        if op.name != "pad" or read.group.anchor != "reduce" or any(op.attributes["interior"]):
            return False
        [x, _], padded = op.inputs, op.outputs[0]
        border = estimate(padded.size) - estimate(x.size)
        border += VECTOR_ELEMENTS * estimate(sizes.product(x.shape[:-1]))
        is_plain = self._recompute_cost[x] <= _LOAD
        return is_plain and border * _CHECKED_PENALTY < estimate(x.size)

    def _fuses_into_rows(self, value: Value, read: Read) -> bool:
        if (length := self.row_length(value)) is None:
            return False
        order = indices.layout(read.at, value.shape)
        return order is not None and read.group.can_reduce(order, length)


def _rearranges(op: Operation) -> bool:
    is_repeated = op.name == "broadcast" and op.inputs[0].size != 1
    return is_repeated or op.name in ("permute", "window", "gather")


def _is_narrow_integer(value: Value) -> bool:
    return value.dtype in dtypes.INTEGERS and value.dtype.itemsize < 4
