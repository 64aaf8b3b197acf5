"""A kernel while fusion builds it, and the target's limits on it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import attrs

from fusion_mlir.ir import sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.primitives import VIEWS
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.ir.values import CALL, Operation, Value
from fusion_mlir.kernels import indices, nests
from fusion_mlir.kernels.indices import Index
from fusion_mlir.targets import Options

Read: TypeAlias = tuple["FusionGroup", Index]

_MAX_OPERATIONS = 600
_SCRATCH_PER_COLLECTIVE = 3
# For the lengths of a portable launch's result and scratch, and for its opaque zero.
_PORTABLE_WORDS = 7


def reduced_count(op: Operation) -> Size:
    """How many elements go into each result of a reduce or matmul."""
    shape = op.inputs[0].shape
    return (
        shape[-1] if op.name == "matmul" else sizes.product(shape[a] for a in op.attributes["axes"])
    )


def _is_by_columns(reduce: Operation) -> bool:
    """Whether the last axis is kept, so that vectors do best to run along it."""
    shape = reduce.inputs[0].shape
    return shape[-1] != 1 and len(shape) - 1 not in reduce.attributes["axes"]


@attrs.define(eq=False)
class FusionGroup:
    """A loop nest over `variables`. `anchor` names the collective that it is built around."""

    position: int
    boundary: str
    variables: list[Symbol]
    reduction_axes: list[Symbol] = attrs.Factory(list)
    anchor: str | None = None
    members: dict[int, Operation] = attrs.Factory(dict)
    # Each stored tensor, and the variables along which it is laid out.
    stores: dict[Value, tuple[Symbol, ...]] = attrs.Factory(dict)
    readers: list[FusionGroup] = attrs.Factory(list)
    # The tensors that it must be given, and the symbolic sizes that it uses.
    needs: set[Value] = attrs.Factory(set)
    symbols: set[Symbol] = attrs.Factory(set)
    collectives: int = 0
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
        elif op.name in ("scan", "sort", "scatter"):
            shape, axes = op.inputs[-1].shape, [op.attributes["axis"]]
        elif in_place or op.name == "store":
            shape = op.inputs[-1].shape
        variables = indices.variables_for(shape)
        group = FusionGroup(position, boundary, list(variables), [variables[axis] for axis in axes])
        index = indices.index_of(variables)
        if in_place or op.name in ("reduce", "scan", "sort", "scatter", "store"):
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
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        return group

    @property
    def parallel_axes(self) -> list[Symbol]:
        return [v for v in self.variables if v not in self.reduction_axes and v.extent != 1]

    def _rest(self, order: Sequence[Symbol]) -> list[Symbol] | None:
        parallel_axes = self.parallel_axes
        return (
            [v for v in parallel_axes if v not in order]
            if set(order) <= set(parallel_axes)
            else None
        )

    def can_reduce(self, order: Sequence[Symbol], length: Size) -> bool:
        """Whether its rows are, or can become, the points of `order`, each of this length."""
        rest = self._rest(order)
        if self.anchor == "reduce":
            return rest == [] and indices.count(self.reduction_axes) == length
        return (
            self.anchor is None and rest is not None and (not rest or indices.count(rest) == length)
        )

    def adopt_rows(self, order: Sequence[Symbol]) -> None:
        if self.anchor is None and (rest := self._rest(order)):
            self.anchor, self.reduction_axes = "reduce", rest

    def reason_to_refuse(self, op: Operation, index: Index, *, may_transpose: bool) -> str | None:
        """Why a reduce or matmul, which is read at `index`, cannot be computed in this kernel."""
        order = indices.layout(index, op.outputs[0].shape)
        if self.anchor not in ((None, "reduce") if op.name == "reduce" else (None,)):
            return f"the kernel that reads this {op.name} is already built around a {self.anchor}"
        if op.name == "reduce":
            if (
                order
                and self._rest(order) == []
                and order[-1] != self.parallel_axes[-1]
                and _is_by_columns(op)
            ):
                return "the reduction's result is read transposed"
            fits = order is not None and self.can_reduce(order, reduced_count(op))
            return None if fits else "the kernel that reads this reduction has other rows"
        is_by_rows = may_transpose and not sizes.symbols_of(index[-2]).isdisjoint(
            self.parallel_axes[-1:]
        )
        if order is None or self._rest(order) != []:
            return "the matmul's result is read repeatedly or in part"
        if list(order[-1:]) != self.parallel_axes[-1:] and not is_by_rows:
            return "the matmul's result is read transposed"
        batch = indices.flatten(index[:-2], op.outputs[0].shape[:-2])
        if not nests.are_separable([batch, *index[-2:]], self.parallel_axes):
            return "a reshape cuts across the matmul's rows"
        return None

    def take_reduction(self, op: Operation, index: Index) -> list[Symbol]:
        """Makes room for a reduce or matmul, and gives the reduced variables."""
        self.collectives += 1
        if self.anchor is None and op.name == "reduce":
            self.adopt_rows(indices.layout(index, op.outputs[0].shape) or ())
        if self.anchor is None:
            shape = op.inputs[0].shape
            axes = op.attributes["axes"] if op.name == "reduce" else [-1]
            added = indices.variables_for(tuple(shape[axis] for axis in axes), len(self.variables))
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
        """Whether `earlier` can wait, and share this kernel's pass over the data."""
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

    def __init__(self, graph: Graph, options: Options) -> None:
        self._target = options.target
        self._may_be_portable = options.portable or options.target.kind != "cpu"
        self._lengths: dict[Value, Size] = {}
        self._scalars = {op.outputs[0] for op in graph.operations if op.name == "scalar"}
        # What a kernel that reads a tensor needs for it, given that views always fold in.
        self._needs: dict[Value, frozenset[Value]] = {}
        self._symbols: dict[Value, frozenset[Symbol]] = {}
        for _, tensor in (*graph.parameters, *graph.weights):
            self._define(tensor)
        for op in graph.operations:
            for tensor in op.outputs:
                self._define(tensor)
            if op.name in VIEWS or (not op.inputs and op.name not in ("scalar", CALL)):
                needs, symbols = self._operands(op)
                self._needs[op.outputs[0]], self._symbols[op.outputs[0]] = needs, symbols

    def _define(self, tensor: Value) -> None:
        self._needs[tensor] = frozenset([tensor])
        self._lengths[tensor] = tensor.spec.size
        self._symbols[tensor] = sizes.symbols_of(*tensor.shape)

    def _operands(self, op: Operation) -> tuple[frozenset[Value], frozenset[Symbol]]:
        needs = frozenset[Value]().union(*(self._needs[tensor] for tensor in op.inputs))
        return needs, op.attributes.symbols.union(*(self._symbols[t] for t in op.inputs))

    def _fit(self, needs: set[Value], symbols: set[Symbol], written: int, operations: int) -> bool:
        scalars = len(needs & self._scalars)
        buffers = len(needs) - scalars
        # Each buffer may come with an offset; a scalar or a size takes up to two words.
        words = buffers + 2 * (scalars + len(symbols))
        if self._may_be_portable and symbols:
            # IREE's own kernels are also given each buffer's symbolic length.
            lengths = {self._lengths[value] for value in needs}
            dynamic = sum(not isinstance(length, int) for length in lengths)
            words = max(words, 2 * (scalars + len(symbols) + dynamic) + _PORTABLE_WORDS)
        return (
            buffers + written <= self._target.max_bindings
            and words <= self._target.max_constant_words
            and operations <= _MAX_OPERATIONS
        )

    @staticmethod
    def _written(group: FusionGroup) -> int:
        return len(group.stores) + _SCRATCH_PER_COLLECTIVE * (group.collectives + 1)

    def admits(self, group: FusionGroup, op: Operation, *, stored: bool = False) -> bool:
        needs, symbols = self._operands(op)
        after = (group.needs - {op.outputs[0]}) | needs
        written = self._written(group) + stored
        return self._fit(after, group.symbols | symbols, written, len(group.members))

    def add(self, group: FusionGroup, op: Operation) -> None:
        needs, symbols = self._operands(op)
        group.needs.discard(op.outputs[0])
        group.needs |= needs
        group.symbols |= symbols

    def merge(self, later: FusionGroup, earlier: FusionGroup) -> bool:
        """Moves `earlier` into `later`, unless that would pass a limit."""
        needs, symbols = later.needs | earlier.needs, later.symbols | earlier.symbols
        members = earlier.members | later.members
        if not self._fit(
            needs, symbols, self._written(later) + self._written(earlier), len(members)
        ):
            return False
        later.needs, later.symbols, later.members = needs, symbols, members
        later.stores |= earlier.stores
        later.readers += earlier.readers
        later.collectives += earlier.collectives
        if earlier.anchor is not None:
            later.anchor, later.reduction_axes = earlier.anchor, earlier.reduction_axes
        earlier.merged_into = later
        return True
