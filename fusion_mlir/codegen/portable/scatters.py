"""Scatters, turned round: each element of the result finds the updates that are meant for it."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.combiners import combine
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.codegen.portable import sorts
from fusion_mlir.codegen.portable.scans import fold
from fusion_mlir.codegen.portable.sweeps import Sweep, element, storing
from fusion_mlir.codegen.searches import bisect
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT32, INT64
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, nests, terms, unfolding
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel, Store, scratch
from fusion_mlir.kernels.terms import Load, Lookup, Term, TermRewriter

# Up to this many updates in a row are all tried. More are sorted by the place that they go to.
_FEW = 32
# Sorted updates are also combined in blocks of this size, which keeps every loop short.
_BLOCK = 2048


def launches(copy: Kernel, update: Kernel) -> list[Sweep]:
    [initial] = copy.stores
    if initial.target.buffer.size == 0 or update.points == 0:
        return storing([initial])
    scatter = _Scatter.of(copy, update)
    result = Term(initial.value.dtype)
    if sizes.is_nonnegative(_FEW - extent(scatter.variable)):
        return storing([Store(initial.target, result)], [result], scatter.try_each)
    sweeps, ordered = _Ordered.of(scatter)
    return [*sweeps, *storing([Store(initial.target, result)], [result], ordered.search)]


def _scattered_axis(copy: Kernel, update: Kernel, lookup: Lookup) -> int:
    """But for this axis of the result, the two kernels run along the same axes in order."""
    index, shape = indices.index_of(update.parallel_axes), tuple(map(extent, copy.parallel_axes))
    places = ((*index[:axis], lookup.expr, *index[axis:]) for axis in range(len(shape)))
    return [indices.flatten(at, shape) for at in places].index(update.stores[0].target.address)


@attrs.frozen
class _Scatter:
    """At each point of `rows` and `variable`, `value` goes to `place` of its row, or to -1.

    `own` is the place of an element of the result, and `row` its value for each of `rows`.
    """

    kind: str
    initial: Term
    value: Term
    place: Term
    rows: Sequence[Symbol]
    variable: Symbol
    row: dict[Symbol, Size]
    own: Size

    @staticmethod
    def of(copy: Kernel, update: Kernel) -> _Scatter:
        variable = Symbol("#only", 1)
        if update.reduction_axes:
            update, variable = nests.merge(update, update.reduction_axes)
        [initial], [store] = copy.stores, update.stores
        assert store.kind is not None and store.condition is not None
        axes, here = list(update.parallel_axes), indices.index_of(copy.parallel_axes)
        own: Size = 0
        place = terms.constant(0, INT64)
        for lookup in store.target.lookups:
            axes.insert(_scattered_axis(copy, update, lookup), lookup)
            place, own = lookup.term, here[axes.index(lookup)]
        row = {
            axis: at for axis, at in zip(axes, here, strict=True) if axis in update.parallel_axes
        }
        place = terms.apply("select", store.condition, place, terms.constant(-1, INT64))
        return _Scatter(
            store.kind, initial.value, store.value, place, update.parallel_axes, variable, row, own
        )

    def combine(self, emitter: KernelEmitter, old: VectorValue, new: VectorValue) -> VectorValue:
        return new if self.kind == "assign" else combine(emitter, self.kind, old, new)

    def in_row(self, emitter: KernelEmitter, point: Point) -> tuple[Point, VectorValue]:
        """The row of the updates that belongs to an element of the result, and its place there."""
        row = Point({variable: point.resolve(size) for variable, size in self.row.items()})
        return row, emitter.indices.integers(point.resolve(self.own), 1, INT64)

    def try_each(self, emitter: KernelEmitter, point: Point) -> State:
        row, own = self.in_row(emitter, point)

        def step(number: Size, state: State) -> State:
            at = row.at({self.variable: number})
            updated = self.combine(emitter, state[0], emitter.evaluate(self.value, at))
            return [lanes.select(emitter.evaluate(self.place, at).equals(own), updated, state[0])]

        start = emitter.evaluate(self.initial, point)
        return emitter.loops.for_loop(0, extent(self.variable), [start], step)


@attrs.frozen
class _Ordered:
    """The updates of each row, in the order of their places, and the totals of their blocks."""

    scatter: _Scatter
    places: Load
    value: Term
    block: Symbol
    totals: Load | None

    @staticmethod
    def of(scatter: _Scatter) -> tuple[list[Sweep], _Ordered]:
        variable, length = scatter.variable, extent(scatter.variable)
        # Rows that share their indices share one sort.
        distinct = [row for row in scatter.rows if row in scatter.place.variables]
        key = terms.cast(scatter.place, dtypes.UINT64)
        sweeps, places, origins = sorts.in_order(key, distinct, variable)
        origin = Lookup("?origin", sizes.maximum(length, 1), term=terms.cast(origins, INT64))
        value = TermRewriter({variable: origin.expr})(scatter.value)
        block = Symbol(f"{variable.name}b", length // _BLOCK)
        if scatter.kind == "assign" or sizes.is_nonnegative(4 * _BLOCK - length):
            return sweeps, _Ordered(scatter, places, value, block, None)
        store, totals = scratch("totals", Term(value.dtype), (*scatter.rows, block))

        def total(emitter: KernelEmitter, point: Point) -> list[VectorValue]:
            start = emitter.evaluate(unfolding.neutral(scatter.kind, value.dtype), point)
            first = point.resolve(block.expr) * _BLOCK
            return [
                fold(emitter, scatter.kind, start, value, point, variable, first, first + _BLOCK)
            ]

        sweeps += storing([store], [store.value], total)
        return sweeps, _Ordered(scatter, places, value, block, totals)

    def search(self, emitter: KernelEmitter, point: Point) -> list[VectorValue]:
        scatter, variable = self.scatter, self.scatter.variable
        row, own = scatter.in_row(emitter, point)
        result = emitter.evaluate(scatter.initial, point)
        begin, end = (self._first_from(emitter, row, place) for place in (own, own + 1))
        if scatter.kind == "assign":
            last = emitter.indices.name(lanes.at_least(end - 1, 0), None)
            return [
                lanes.select(
                    begin < end, element(emitter, self.value, row, {variable: last}), result
                )
            ]
        first, stop = (emitter.indices.name(place, None) for place in (begin, end))
        if self.totals is not None:
            blocks = sizes.ceildiv(first, _BLOCK), stop // _BLOCK
            head = sizes.minimum(blocks[0] * _BLOCK, stop)
            result = fold(emitter, scatter.kind, result, self.value, row, variable, first, head)
            result = fold(emitter, scatter.kind, result, self.totals, row, self.block, *blocks)
            first = sizes.maximum(blocks[1] * _BLOCK, head)
        return [fold(emitter, scatter.kind, result, self.value, row, variable, first, stop)]

    def _first_from(self, emitter: KernelEmitter, row: Point, place: VectorValue) -> VectorValue:
        """The number of the first update that goes to `place` or beyond."""
        variable, length = self.scatter.variable, extent(self.scatter.variable)

        def is_before(number: VectorValue) -> VectorValue:
            return sorts.load_at(emitter, self.places, row, variable, number) < place.unsigned

        low, high = (emitter.indices.integers(size, 1, INT32) for size in (0, length))
        return bisect(emitter, low, high, sorts.bits_of(length), is_before)
