"""Fusion groups, each of which becomes a kernel, and the target's limits on them."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any

import attrs

from fusion_mlir.ir import sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import SORTS, VIEWS
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.ir.values import CALL, Operation, Value
from fusion_mlir.kernels import indices, nests
from fusion_mlir.kernels.indices import Index
from fusion_mlir.targets import Options

# The primitives that always end their kernel.
ROOT_ONLY = ("scan", "nonzero", "scatter", "store", *SORTS)
_MAX_OPERATIONS = 600
# A reduction that is split keeps its partial results and its total; an argmax, the places too.
_SCRATCH_PER_REDUCTION, _SPARE_SCRATCH, _MIN_SCRATCH = 2, 2, 6
# For the lengths of a portable launch's result and scratch, and for its opaque zero.
_PORTABLE_WORDS = 7


def reduced_count(op: Operation) -> Size:
    """How many elements go into each result of a reduce or matmul."""
    shape = op.inputs[0].shape
    return sizes.product(shape[axis] for axis in _reduced_axes(op))


def _reduced_axes(op: Operation) -> Sequence[int]:
    return [-1] if op.name == "matmul" else op.attributes["axes"]


def _is_by_columns(reduce: Operation) -> bool:
    """Whether the innermost axis is parallel, and so is the best one to vectorise."""
    shape = reduce.inputs[0].shape
    return shape[-1] != 1 and len(shape) - 1 not in reduce.attributes["axes"]


@attrs.define(eq=False)
class FusionGroup:
    """A loop nest over `variables`. `anchor` names the collective that sets its schedule."""

    position: int  # Of its root, the last operation, in the graph.
    boundary: str  # Why the root was not fused into its consumers.
    variables: list[Symbol]
    reduction_axes: list[Symbol] = attrs.Factory(list)
    anchor: str | None = None
    members: dict[int, Operation] = attrs.Factory(dict)
    # Each stored value, and the variables along which it is laid out.
    stores: dict[Value, tuple[Symbol, ...]] = attrs.Factory(dict)
    readers: list[FusionGroup] = attrs.Factory(list)
    # The values that it reads from outside, and the symbolic sizes that it uses.
    operands: set[Value] = attrs.Factory(set)
    symbols: set[Symbol] = attrs.Factory(set)
    scratch: int = 0  # The buffers that schedules may add for its reductions.
    # How many points of the nest one iteration covers, once its stacks are unrolled.
    unrolled: int = 1
    inseparable: int = 0  # The members that came with a stack, and do not count against its size.
    merged_into: FusionGroup | None = None

    @staticmethod
    def around(
        position: int, op: Operation, boundary: str, in_place: bool
    ) -> tuple[FusionGroup, Index]:
        """A kernel that ends with `op`, and the index at which it computes that."""
        shape = op.outputs[0].shape
        axes: Sequence[int] = ()
        if op.name == "reduce":
            shape, axes = op.inputs[0].shape, op.attributes["axes"]
        elif in_place or op.name in ROOT_ONLY:
            shape = op.inputs[-1].shape
            axes = [op.attributes["axis"]] if "axis" in op.attributes else []
        variables = indices.variables_for(shape)
        group = FusionGroup(position, boundary, list(variables), [variables[axis] for axis in axes])
        index = indices.index_of(variables)
        if in_place or op.name in ("reduce", *ROOT_ONLY):
            group.anchor = op.name
        if op.name == "reduce":
            index = tuple(0 if axis in axes else i for axis, i in enumerate(index))
        return group, index

    def nest(self, results: Iterable[Value]) -> dict[str, Any]:
        """The attributes of its kernel function that give the loop nest."""
        axes = {variable: axis for axis, variable in enumerate(self.variables)}
        nest: dict[str, Any] = {
            "domain": tuple(map(indices.extent, self.variables)),
            "reduced": tuple(axes[variable] for variable in self.reduction_axes),
        }
        for number, value in enumerate(results):
            nest[f"layout{number}"] = tuple(axes[variable] for variable in self.stores[value])
        if self.anchor == "update_slice":
            nest["in_place"] = True
        return nest

    def find(self) -> FusionGroup:
        """The group that this one has been merged into, as in union-find."""
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        return group

    @property
    def parallel_axes(self) -> list[Symbol]:
        return [v for v in self.variables if v not in self.reduction_axes and v.extent != 1]

    def _other_parallel_axes(self, order: Sequence[Symbol]) -> list[Symbol] | None:
        parallel_axes = self.parallel_axes
        is_subset = set(order) <= set(parallel_axes)
        return [v for v in parallel_axes if v not in order] if is_subset else None

    def can_reduce(self, order: Sequence[Symbol], length: Size) -> bool:
        """Whether it can reduce `length` elements with `order` as its only parallel axes."""
        rest = self._other_parallel_axes(order)
        if self.anchor == "reduce":
            return rest == [] and indices.count(self.reduction_axes) == length
        return (
            self.anchor is None and rest is not None and (not rest or indices.count(rest) == length)
        )

    def adopt_rows(self, order: Sequence[Symbol]) -> None:
        if self.anchor is None and (rest := self._other_parallel_axes(order)):
            self.anchor, self.reduction_axes = "reduce", rest

    def reason_to_refuse(self, op: Operation, index: Index, *, may_transpose: bool) -> str | None:
        """Why a reduce or matmul, which is read at `index`, cannot be computed in this kernel."""
        order = indices.layout(index, op.outputs[0].shape)
        if self.anchor not in ((None, "reduce") if op.name == "reduce" else (None,)):
            return f"the kernel that reads this {op.name} is already built around a {self.anchor}"
        if op.name == "reduce":
            if (
                order
                and self._other_parallel_axes(order) == []
                and order[-1] != self.parallel_axes[-1]
                and _is_by_columns(op)
            ):
                return "the reduction's result is read transposed"
            fits = order is not None and self.can_reduce(order, reduced_count(op))
            return None if fits else "the kernel that reads this reduction has other rows"
        is_by_rows = may_transpose and not sizes.symbols_of(index[-2]).isdisjoint(
            self.parallel_axes[-1:]
        )
        if order is None or self._other_parallel_axes(order) != []:
            return "the matmul's result is read repeatedly or in part"
        if list(order[-1:]) != self.parallel_axes[-1:] and not is_by_rows:
            return "the matmul's result is read transposed"
        batch = indices.flatten(index[:-2], op.outputs[0].shape[:-2])
        if not nests.are_separable([batch, *index[-2:]], self.parallel_axes):
            return "a reshape cuts across the matmul's rows"
        return None

    def add_reduction(self, op: Operation, index: Index) -> list[Symbol]:
        """Adds the loops that a reduce or matmul needs, and returns the reduction axes."""
        self.scratch += _SCRATCH_PER_REDUCTION + op.attributes.get("kind", "").startswith("arg")
        if self.anchor is None and op.name == "reduce":
            self.adopt_rows(indices.layout(index, op.outputs[0].shape) or ())
        if self.anchor is None:
            lengths = tuple(op.inputs[0].shape[axis] for axis in _reduced_axes(op))
            added = indices.variables_for(lengths, len(self.variables))
            self.anchor, self.reduction_axes = op.name, list(added)
            self.variables += added
        return self.reduction_axes

    def can_store(self, order: Sequence[Symbol]) -> bool:
        """Whether a value laid out along `order` is computed here exactly once, and in order."""
        if self.anchor not in (None, "reduce", "matmul"):
            return False
        everything = [variable for variable in self.variables if variable.extent != 1]
        if self.anchor == "reduce" and set(order) == set(everything):
            return True
        return list(order) == self.parallel_axes

    def can_absorb(self, earlier: FusionGroup) -> bool:
        """Whether `earlier` can be delayed, and merged into this kernel's loop nest."""
        anchors = {self.anchor, earlier.anchor}
        if (
            earlier is self
            or self.variables != earlier.variables
            or not anchors <= {None, "reduce"}
        ):
            return False
        if anchors == {"reduce"} and self.reduction_axes != earlier.reduction_axes:
            return False
        return all(reader.find().position > self.position for reader in earlier.readers)


class Resources:
    """Counts each kernel's buffers and launch constants, against the target's limits."""

    def __init__(self, graph: Graph, options: Options, inseparable: Container[Operation]) -> None:
        self._target = options.target
        self._may_be_portable = options.portable or options.target.kind != "cpu"
        self._lengths: dict[Value, Size] = {}
        self._scalars = {op.outputs[0] for op in graph.operations if op.name == "scalar"}
        # The stored values behind each value, given that views are fused unless they are kept.
        kept = {*graph.returned, *(x for op in graph.operations if op.regions for x in op.inputs)}
        self._buffers_of: dict[Value, frozenset[Value]] = {}
        self._symbols: dict[Value, frozenset[Symbol]] = {}
        for value in graph.arguments:
            self._define(value)
        for op in graph.operations:
            for value in op.outputs:
                self._define(value)
            is_fused_view = op.name in VIEWS and op.outputs[0] not in kept
            if (
                op in inseparable
                or is_fused_view
                or (not op.inputs and op.name not in ("scalar", CALL))
            ):
                operands, symbols = self._requirements(op)
                self._buffers_of[op.outputs[0]], self._symbols[op.outputs[0]] = operands, symbols

    def _define(self, value: Value) -> None:
        self._buffers_of[value] = frozenset([value])
        self._lengths[value] = value.size
        self._symbols[value] = sizes.symbols_of(*value.shape)

    def _requirements(self, op: Operation) -> tuple[frozenset[Value], frozenset[Symbol]]:
        operands = frozenset[Value]().union(*(self._buffers_of[value] for value in op.inputs))
        return operands, op.attributes.symbols.union(*(self._symbols[v] for v in op.inputs))

    def _fit(
        self, operands: set[Value], symbols: set[Symbol], written: int, operations: int
    ) -> bool:
        scalars = len(operands & self._scalars)
        buffers = len(operands) - scalars
        # Each buffer may come with an offset; a size takes two words, and so does a wide scalar.
        wide = sum(value.dtype.itemsize > 4 for value in operands & self._scalars)
        words = buffers + scalars + wide + 2 * len(symbols)
        if self._may_be_portable and symbols:
            # IREE's own kernels are also given each buffer's symbolic length.
            lengths = {self._lengths[value] for value in operands}
            dynamic = sum(not isinstance(length, int) for length in lengths)
            words = max(words, 2 * (scalars + len(symbols) + dynamic) + _PORTABLE_WORDS)
        return (
            buffers + written <= self._target.max_bindings
            and words <= self._target.max_constant_words
            and operations <= _MAX_OPERATIONS
        )

    @staticmethod
    def _written(group: FusionGroup) -> int:
        least = _MIN_SCRATCH if group.scratch else _MIN_SCRATCH // 2
        return len(group.stores) + max(group.scratch + _SPARE_SCRATCH, least)

    def admits(self, group: FusionGroup, op: Operation, *, stored: bool = False) -> bool:
        operands, symbols = self._requirements(op)
        after = (group.operands - {op.outputs[0]}) | operands
        written = self._written(group) + stored
        operations = len(group.members) - group.inseparable
        return self._fit(after, group.symbols | symbols, written, operations)

    def add(self, group: FusionGroup, op: Operation) -> None:
        operands, symbols = self._requirements(op)
        group.operands.discard(op.outputs[0])
        group.operands |= operands
        group.symbols |= symbols

    def merge(self, later: FusionGroup, earlier: FusionGroup) -> bool:
        """Moves `earlier` into `later`, unless that would exceed a limit."""
        operands, symbols = later.operands | earlier.operands, later.symbols | earlier.symbols
        members = earlier.members | later.members
        written = self._written(later) + self._written(earlier)
        if not self._fit(operands, symbols, written, len(members)):
            return False
        later.operands, later.symbols, later.members = operands, symbols, members
        later.stores |= earlier.stores
        later.readers += earlier.readers
        later.scratch += earlier.scratch
        if earlier.anchor is not None:
            later.anchor, later.reduction_axes = earlier.anchor, earlier.reduction_axes
        earlier.merged_into = later
        return True
