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
from fusion_mlir.passes.fusion.groups import Read, reduced_count
from fusion_mlir.passes.fusion.stacks import Stacks
from fusion_mlir.passes.widening import widened_values
from fusion_mlir.targets import Options

_LOAD = 1
_STORE_AND_RELOAD_PER_BYTE = 3
_LAUNCH = 100_000
# Code outside the innermost loop is not vectorised.
_SCALAR_PENALTY = 8
# The elements of a CPU's unrolled vector, and how much slower that is with bounds checks.
_VECTOR_ELEMENTS, _CHECKED_PENALTY = 64, 64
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
        self._recompute_cost = {v: _LOAD for _, v in (*graph.parameters, *graph.weights)}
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
            if not op.regions and op.outputs[0] in (
                self._narrow if op.name in VIEWS else self._widened
            ):
                self._narrow.update(op.inputs)
        for op in graph.operations:
            self._visit(op)

    def _visit(self, op: Operation) -> None:
        collective = bool(op.regions) or op.family is Family.COLLECTIVE
        own = 0 if op.name in VIEWS or not op.inputs else arithmetic_cost(op.name)
        cost = _LOAD if collective else own + sum(self._recompute_cost[v] for v in set(op.inputs))
        for value in op.outputs:
            # A single number is computed once, outside every loop.
            self._recompute_cost[value] = min(cost, _LOAD if value.spec.size == 1 else _LAUNCH)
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
            same_size = [v for v in op.inputs if v.spec.size == value.spec.size]
            if producers := [self._epilogue_of[v] for v in same_size if v in self._epilogue_of]:
                self._epilogue_of[value] = max(producers, key=lambda each: each.serial)

    def row_length(self, value: Value) -> Size | None:
        """The length of the rows, if the value is in the epilogue of a reduction over them."""
        op = self._epilogue_of.get(value)
        return reduced_count(op) if op is not None and op.name == "reduce" else None

    def reason_to_store(self, op: Operation, reads: Sequence[Read]) -> str | None:
        [value] = op.outputs
        if self._widens_half(op) and any(map(_feeds_matmul, reads)):
            return None
        if _widens_integers(op) and any(map(_feeds_matmul, reads)):
            return None
        if value in self._generated and self._recompute_cost[value] <= _FOLDED:
            return None
        if _converts_bytes(op) and not any(map(_feeds_matmul, reads)) and len(reads) == 1:
            return None
        if self._ends_epilogue(op, reads):
            return "it is the last of a matmul's epilogue, which its reader cannot compute"
        if self._rounds_computed_value(op) and any(map(_is_left_factor, reads)):
            return "tensor cores read their operands from memory"
        if value in self._widened:  # A contraction's loader computes it.
            reads = [read for read in reads if not _is_right_factor(read)]
        elif _is_narrow_integer(value) and any(map(_is_left_factor, reads)):
            return "a matmul reads its integers several at a time"
        kernels = {group for group, _ in reads}
        if value in self._epilogue_of and len(kernels) > 1:
            return f"{len(kernels)} kernels read its result"
        if len(reads) == 1 and self._fuses_into_rows(value, reads[0]):
            return None
        size, cost = estimate(value.spec.size), self._recompute_cost[value]
        if value in self._costly_stacks and reads:
            is_fused = not self._stacks.is_root(op) or self._stacks.is_unrolled(op, reads)
            return None if is_fused else "the values that it stacks are best computed together"
        # A butterfly reads each element once, in as many places as it has points.
        is_spread = len(kernels) == 1 and 2 < len(reads) <= reads[0][0].unrolled
        budget = MAX_COPIED_COST if is_spread else _MAX_DUPLICATED_COST
        if len(reads) > 1 and len(reads) * max(cost, 1) > budget:
            return f"its result is read in {len(reads)} places, too many to compute it in each"
        if any(_feeds_matmul(read) for read in reads):
            if len(reads) == 1 and self._is_masked_copy(op):
                return None
            if len(reads) > 1 or _distinct_indices(reads[0]) > size or value in self._epilogue_of:
                return "a matmul reads each element of its result many times"
            if cost > _MAX_DUPLICATED_COST and any(map(_is_left_factor, reads)):
                return "it takes too much work to compute while a matmul loads it"
            return None
        if self._is_cpu and len(reads) == 1 and self._is_thin_border(op, reads[0]):
            return None
        is_index = self._is_cpu and value.dtype not in dtypes.FLOATS
        evaluations = sum(_evaluations(read, is_index=is_index) for read in reads)
        storing = size * value.dtype.itemsize * _STORE_AND_RELOAD_PER_BYTE + _LAUNCH
        if self._has_gpu_schedules and evaluations <= 2 * size and cost <= _TWICE_ON_GPUS:
            return None
        if (evaluations - size) * cost > storing and not self._is_latency_hidden(value):
            return f"each element of its result is read about {round(evaluations / size)} times"
        return None

    def _ends_epilogue(self, op: Operation, reads: Sequence[Read]) -> bool:
        """Whether it is better to store this than the bare product: it is narrower, or reread."""
        [value], product = op.outputs, self._epilogue_of.get(op.outputs[0])
        if product is None or product.name != "matmul" or len(reads) != 1:
            return False
        size = estimate(value.size)
        is_narrower = _is_narrow_integer(value) and not _is_narrow_integer(product.outputs[0])
        is_better = is_narrower or (_distinct_indices(reads[0]) >= 2 * size and len(op.inputs) > 1)
        return is_better and indices.layout(reads[0][1], value.shape) is None

    def reason_to_reorder(self, view: Operation, reads: Sequence[Read]) -> str | None:
        """Why to store a permute: fused, it makes a matmul or a reduction gather every load."""
        if view.name == "permute" and view.attributes["axes"][-1] != len(view.inputs[0].shape) - 1:
            size = estimate(view.outputs[0].spec.size)
            if view.outputs[0] in self._narrow and not any(map(_is_left_factor, reads)):
                return None
            if any(_feeds_matmul(read) and _distinct_indices(read) > size for read in reads):
                return "a matmul reads overlapping windows of it, so it is stored in that order"
            if any(_is_reread_in_order(read, size) for read in reads):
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

    def _is_latency_hidden(self, value: Value) -> bool:
        """Whether a GPU computes it as fast as it would load it, and so saves a launch."""
        is_plain = value not in self._rearranged and value not in self._epilogue_of
        return (
            self._has_gpu_schedules and is_plain and self._recompute_cost[value] <= _HIDDEN_ON_GPUS
        )

    def _widens_half(self, op: Operation) -> bool:
        """Tensor cores take 16-bit operands, so on a GPU those are what should be stored."""
        if not self._has_gpu_schedules or op.name != "cast":
            return False
        return op.inputs[0].dtype in dtypes.HALVES and op.outputs[0].dtype == dtypes.FLOAT32

    def _rounds_computed_value(self, op: Operation) -> bool:
        if not self._has_gpu_schedules or op.name != "cast":
            return False
        return op.outputs[0].dtype in dtypes.HALVES and self._recompute_cost[op.inputs[0]] > _FOLDED

    def _is_masked_copy(self, op: Operation) -> bool:
        """A GPU pads with zeros as it copies a matmul's operand, but only by whole vectors."""
        if not self._has_gpu_schedules or op.name != "pad" or op.inputs[1] not in self._zeros:
            return False
        length = op.inputs[0].shape[-1]
        is_whole = sizes.exact_quotient(length, gpu_choice.CHUNK) is not None
        return is_whole and op.outputs[0].shape[-1] == length

    def _is_thin_border(self, op: Operation, read: Read) -> bool:
        """A window's pad is free but near the ends of rows: loop versioning drops its checks."""
        if op.name != "pad" or read[0].anchor != "reduce" or any(op.attributes["interior"]):
            return False
        [x, _], padded = op.inputs, op.outputs[0]
        border = estimate(padded.size) - estimate(x.size)
        border += _VECTOR_ELEMENTS * estimate(sizes.product(x.shape[:-1]))
        is_plain = self._recompute_cost[x] <= _LOAD
        return is_plain and border * _CHECKED_PENALTY < estimate(x.size)

    def _fuses_into_rows(self, value: Value, read: Read) -> bool:
        group, index = read
        length, order = self.row_length(value), None
        if length is not None:
            order = indices.layout(index, value.shape)
        return length is not None and order is not None and group.can_reduce(order, length)


def _rearranges(op: Operation) -> bool:
    is_repeated = op.name == "broadcast" and op.inputs[0].spec.size != 1
    return is_repeated or op.name in ("permute", "window", "gather")


def _variables(index: indices.Index) -> list[sizes.Symbol]:
    return [symbol for symbol in sizes.symbols_of(*index) if symbol.extent is not None]


def _distinct_indices(read: Read) -> int:
    return estimate(indices.count(_variables(read[1])))


def _feeds_matmul(read: Read) -> bool:
    group, index = read
    return group.anchor == "matmul" and not set(group.reduction_axes).isdisjoint(_variables(index))


def _is_right_factor(read: Read) -> bool:
    group, index = read
    return _feeds_matmul(read) and not set(group.parallel_axes[-1:]).isdisjoint(_variables(index))


def _is_left_factor(read: Read) -> bool:
    return _feeds_matmul(read) and not _is_right_factor(read)


def _is_narrow_integer(value: Value) -> bool:
    return value.dtype in dtypes.INTEGERS and value.dtype.itemsize < 4


def _converts_bytes(op: Operation) -> bool:
    """A load does that by the way, and the bytes are a quarter of the traffic."""
    is_byte = op.name == "cast" and op.inputs[0].dtype in dtypes.BYTES
    return is_byte and op.result_types[0].dtype == dtypes.FLOAT32


def _widens_integers(op: Operation) -> bool:
    is_wide = op.result_types[0].dtype == dtypes.INT32
    return op.name == "cast" and is_wide and _is_narrow_integer(op.inputs[0])


def _is_reread_in_order(read: Read, size: int) -> bool:
    """Whether a reduction's vectors run along the last axis, and pass over it again and again."""
    group, index = read
    is_along = (
        group.anchor == "reduce"
        and group.parallel_axes
        and index[-1] == group.parallel_axes[-1].expr
    )
    return bool(is_along) and estimate(indices.count(group.variables)) >= 2 * size


def _evaluations(read: Read, *, is_index: bool) -> int:
    """How often a kernel computes what it reads at an index, given that invariants are hoisted."""
    group, index = read
    used, nest = set(_variables(index)), [*group.parallel_axes, *group.reduction_axes]
    if group.anchor in ("scatter", "store", "update_slice") and used.isdisjoint(nest):
        return estimate(indices.count(list(used)))
    if not used <= set(nest):
        return estimate(indices.count(nest))
    unused = [variable for variable in nest if variable not in used]
    if is_index and used and unused and unused == group.parallel_axes[-1:]:
        # As the index of a row, it is one scalar for a vector, and computed beside that.
        vectors = -(-estimate(indices.count(unused)) // _VECTOR_ELEMENTS)
        return estimate(indices.count(list(used))) * vectors
    if used.isdisjoint(group.reduction_axes) and group.anchor in ("reduce", "matmul"):
        nest = group.parallel_axes
    deepest = max((depth + 1 for depth, variable in enumerate(nest) if variable in used), default=0)
    everywhere = estimate(indices.count(nest)) // (group.unrolled if group.anchor is None else 1)
    return min(everywhere, estimate(indices.count(nest[:deepest])) * _SCALAR_PENALTY)
