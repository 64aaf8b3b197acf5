"""Scatters as gathers: each element of the result searches for the updates that target it."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.combiners import combine
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.codegen.portable import sorts
from fusion_mlir.codegen.portable.generics import ParallelGeneric, element, generics_for
from fusion_mlir.codegen.portable.scans import combine_range
from fusion_mlir.codegen.searches import bisect
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT32, INT64
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, nests, terms, unfolding
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel, Store, scratch
from fusion_mlir.kernels.terms import Load, Lookup, Term, TermRewriter

# Up to this many updates in a row are searched linearly. More are sorted by destination.
_MAX_LINEAR_SEARCH = 32
# Sorted updates are also combined in blocks of this size, which keeps every loop short.
_BLOCK = 2048


def launches(copy: Kernel, update: Kernel) -> list[ParallelGeneric]:
    [initial] = copy.stores
    if initial.target.buffer.size == 0 or update.points == 0:
        return generics_for([initial])
    scatter = _Scatter.of(copy, update)
    result = Term(initial.value.dtype)
    if sizes.is_nonnegative(_MAX_LINEAR_SEARCH - extent(scatter.variable)):
        return generics_for([Store(initial.target, result)], [result], scatter.linear_search)
    generics, updates = _SortedUpdates.of(scatter)
    return [*generics, *generics_for([Store(initial.target, result)], [result], updates.search)]


def _scattered_axis(copy: Kernel, update: Kernel, lookup: Lookup) -> int:
    """The axis of the result that `lookup` indexes. The two kernels share all other axes."""
    index, shape = indices.index_of(update.parallel_axes), tuple(map(extent, copy.parallel_axes))
    candidates = ((*index[:axis], lookup.expr, *index[axis:]) for axis in range(len(shape)))
    return [indices.flatten(at, shape) for at in candidates].index(update.stores[0].target.address)


@attrs.frozen
class _Scatter:
    """At each point of `rows` and `variable`, `value` goes to `destination`; -1 masks it.

    For an element of the result, `own_index` is its index along the scattered axis, and `row` maps
    each of `rows` to its index there.
    """

    kind: str
    initial: Term
    value: Term
    destination: Term
    rows: Sequence[Symbol]
    variable: Symbol
    row: dict[Symbol, Size]
    own_index: Size

    @staticmethod
    def of(copy: Kernel, update: Kernel) -> _Scatter:
        variable = Symbol("#only", 1)
        if update.reduction_axes:
            update, variable = nests.merge(update, update.reduction_axes)
        [initial], [store] = copy.stores, update.stores
        assert store.kind is not None and store.condition is not None
        axes, here = list(update.parallel_axes), indices.index_of(copy.parallel_axes)
        own_index: Size = 0
        destination = terms.constant(0, INT64)
        for lookup in store.target.lookups:
            axes.insert(_scattered_axis(copy, update, lookup), lookup)
            destination, own_index = lookup.term, here[axes.index(lookup)]
        row = {
            axis: at for axis, at in zip(axes, here, strict=True) if axis in update.parallel_axes
        }
        destination = terms.apply("select", store.condition, destination, terms.constant(-1, INT64))
        return _Scatter(
            store.kind,
            initial.value,
            store.value,
            destination,
            update.parallel_axes,
            variable,
            row,
            own_index,
        )

    def combine(self, emitter: KernelEmitter, old: VectorValue, new: VectorValue) -> VectorValue:
        return new if self.kind == "assign" else combine(emitter, self.kind, old, new)

    def in_row(self, emitter: KernelEmitter, point: Point) -> tuple[Point, VectorValue]:
        """The row of updates for an element of the result, and that element's index in it."""
        row = Point({variable: point.resolve(size) for variable, size in self.row.items()})
        return row, emitter.indices.integers(point.resolve(self.own_index), 1, INT64)

    def linear_search(self, emitter: KernelEmitter, point: Point) -> State:
        row, own_index = self.in_row(emitter, point)

        def step(number: Size, state: State) -> State:
            at = row.at({self.variable: number})
            updated = self.combine(emitter, state[0], emitter.evaluate(self.value, at))
            return [
                lanes.select(
                    emitter.evaluate(self.destination, at).equals(own_index), updated, state[0]
                )
            ]

        start = emitter.evaluate(self.initial, point)
        return emitter.loops.for_loop(0, extent(self.variable), [start], step)


@attrs.frozen
class _SortedUpdates:
    """The updates of each row, sorted by destination, and the totals of their blocks."""

    scatter: _Scatter
    destinations: Load
    value: Term
    block: Symbol
    totals: Load | None

    @staticmethod
    def of(scatter: _Scatter) -> tuple[list[ParallelGeneric], _SortedUpdates]:
        variable, length = scatter.variable, extent(scatter.variable)
        # Rows that share their indices share one sort.
        distinct = [row for row in scatter.rows if row in scatter.destination.variables]
        key = terms.cast(scatter.destination, dtypes.UINT64)
        generics, destinations, origins = sorts.merge_sort(key, distinct, variable)
        origin = Lookup("?origin", sizes.maximum(length, 1), term=terms.cast(origins, INT64))
        value = TermRewriter({variable: origin.expr})(scatter.value)
        block = Symbol(f"{variable.name}b", length // _BLOCK)
        if scatter.kind == "assign" or sizes.is_nonnegative(4 * _BLOCK - length):
            return generics, _SortedUpdates(scatter, destinations, value, block, None)
        store, totals = scratch("totals", Term(value.dtype), (*scatter.rows, block))

        def total(emitter: KernelEmitter, point: Point) -> list[VectorValue]:
            start = emitter.evaluate(unfolding.neutral(scatter.kind, value.dtype), point)
            first = point.resolve(block.expr) * _BLOCK
            return [
                combine_range(
                    emitter, scatter.kind, start, value, point, variable, first, first + _BLOCK
                )
            ]

        generics += generics_for([store], [store.value], total)
        return generics, _SortedUpdates(scatter, destinations, value, block, totals)

    def search(self, emitter: KernelEmitter, point: Point) -> list[VectorValue]:
        scatter, variable = self.scatter, self.scatter.variable
        row, own_index = scatter.in_row(emitter, point)
        result = emitter.evaluate(scatter.initial, point)
        begin, end = (
            self._lower_bound(emitter, row, destination)
            for destination in (own_index, own_index + 1)
        )
        if scatter.kind == "assign":
            last = emitter.indices.name(lanes.at_least(end - 1, 0))
            return [
                lanes.select(
                    begin < end, element(emitter, self.value, row, {variable: last}), result
                )
            ]
        first, stop = (emitter.indices.name(bound) for bound in (begin, end))
        if self.totals is not None:
            blocks = sizes.ceildiv(first, _BLOCK), stop // _BLOCK
            head = sizes.minimum(blocks[0] * _BLOCK, stop)
            result = combine_range(
                emitter, scatter.kind, result, self.value, row, variable, first, head
            )
            result = combine_range(
                emitter, scatter.kind, result, self.totals, row, self.block, *blocks
            )
            first = sizes.maximum(blocks[1] * _BLOCK, head)
        return [
            combine_range(emitter, scatter.kind, result, self.value, row, variable, first, stop)
        ]

    def _lower_bound(
        self, emitter: KernelEmitter, row: Point, destination: VectorValue
    ) -> VectorValue:
        """The position of the first update whose destination is at least `destination`."""
        variable, length = self.scatter.variable, extent(self.scatter.variable)

        def is_before(number: VectorValue) -> VectorValue:
            return (
                sorts.load_at(emitter, self.destinations, row, variable, number)
                < destination.unsigned
            )

        low, high = (emitter.indices.integers(size, 1, INT32) for size in (0, length))
        return bisect(emitter, low, high, sorts.bits_of(length), is_before)
