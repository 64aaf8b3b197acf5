"""What is sorted in place of the elements: signed integers that order as the elements should.

Where indices are wanted, an item holds its element's position below the key, which makes the sort
stable. Otherwise it holds only the value, from which the element is recovered bit for bit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import ml_dtypes

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.cpu.compression import compress, compress_width, count_lanes
from fusion_mlir.codegen.cpu.sorts.networks import SortItems
from fusion_mlir.codegen.cpu.sorts.runs import ItemRun
from fusion_mlir.codegen.cpu.tiling import for_each_vector
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import BOOL, INT32, INT64, UINT64, DType
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import nests, terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.keys import sort_key
from fusion_mlir.kernels.terms import Lookup, MemRef, Ranks, Term, TermRewriter
from fusion_mlir.targets import Target


@attrs.frozen
class Ties:
    """The floats that are equal but have different bits, and so different items: zeros and NaNs.

    `may_occur` holds for -0.0 and NaN. Each of `keys` is shared by one of the two kinds.
    """

    may_occur: Term
    key: Term
    keys: Sequence[Term]


@attrs.frozen
class SortPlan:
    """`parts` compute an element's item. `sorted_parts` stand for the sorted one in `kernel`."""

    kernel: Kernel
    variable: Symbol
    parts: Sequence[Term]
    sorted_parts: Sequence[Term]
    ranks: Ranks | None
    ties: Ties | None
    reads: Sequence[MemRef]
    width: int

    @staticmethod
    def of(kernel: Kernel, target: Target) -> SortPlan:
        kernel, variable = nests.merge(kernel, kernel.reduction_axes)
        kernel = nests.coalesce(kernel)
        results = kernel.sorts
        [value], descending, ranks = results[0].operands, results[0].descending, results[0].ranks
        ties = None
        if any(result.gives_indices for result in results):
            key = sort_key(value, descending=descending)
            parts, items, origin = _with_position(key, variable)
            # The lanes beyond the end of a row hold anything, and are loaded too.
            length = sizes.maximum(extent(variable), 1)
            last = terms.Position(UINT64, indices=(length - 1,))
            inside = terms.cast(terms.apply("min", terms.cast(origin, UINT64), last), INT64)
            values = TermRewriter({variable: Lookup("?origin", length, term=inside).expr})(value)
            replaced: dict[Term, Term] = {r: origin if r.gives_indices else values for r in results}
        else:
            parts = [_encoded(value, descending)]
            items = [Term(parts[0].dtype)]
            replaced = dict.fromkeys(results, _decoded(items[0], value.dtype, descending))
            if value.dtype in dtypes.FLOATS and not (ranks and ranks.whole):
                ties = _ties(value, descending)
        width = compress_width(parts[0].dtype, target)
        rewritten = kernel.rewritten(replaced=replaced)
        return SortPlan(rewritten, variable, parts, items, ranks, ties, kernel.reads, width)

    @property
    def length(self) -> Size:
        return extent(self.variable)

    @property
    def dtype(self) -> DType:
        return self.parts[0].dtype

    def in_memory(self, emitter: KernelEmitter, buffer: MemRef) -> ItemRun:
        """The items that fill `buffer`."""
        return ItemRun(emitter, buffer, len(self.parts), buffer.size // len(self.parts), self.width)

    def _for_each_vector(
        self,
        emitter: KernelEmitter,
        row: Point,
        span: tuple[Size, Size],
        state: State,
        step: Callable[[Point, Size, State], State],
    ) -> State:
        return for_each_vector(emitter, row, self.variable, self.width, span, state, step)

    def read(self, row: Point, first: Size, length: Size, target: ItemRun) -> VectorValue:
        """Stores the items of a part of a row. Gives a count that is 0 only if there is no tie."""
        emitter = target.emitter

        def step(point: Point, offset: Size, state: State) -> State:
            target.store(offset, [emitter.vector(part, point) for part in self.parts])
            if self.ties is None:
                return state
            return [lanes.select(emitter.vector(self.ties.may_occur, point), 1, state[0])]

        zeros = emitter.constant(0, self.dtype, self.width)
        [marks] = self._for_each_vector(emitter, row, (first, length), [zeros], step)
        return count_lanes(marks.differs(0))

    def write(
        self,
        emitter: KernelEmitter,
        row: Point,
        span: tuple[Size, Size],
        load: Callable[[Size], SortItems],
    ) -> None:
        """Stores the results for the kept ranks of the `span`. `load` takes an offset in it."""
        first, length = span
        start = first
        if (ranks := self.ranks) is not None and not ranks.whole:
            start = emitter.loops.named(sizes.maximum(first, ranks.start))
            stop = sizes.minimum(first + length, ranks.start + ranks.count)
            length = emitter.loops.named(sizes.maximum(stop - start, 0))

        def step(point: Point, offset: Size, state: State) -> State:
            self._assume(point, load(start - first + offset))
            for store in self.kernel.stores:
                emitter.store(attrs.evolve(store, condition=None), point)
            return state

        self._for_each_vector(emitter, row, (start, length), (), step)

    def _assume(self, point: Point, items: SortItems) -> None:
        point.known.update(zip(self.sorted_parts, items, strict=True))

    def _compared(self, emitter: KernelEmitter, name: str, point: Point) -> list[VectorValue]:
        """Which of the active lanes are below, or equal to, each kind of tie."""
        assert self.ties is not None
        tests = (terms.apply(name, self.ties.key, key, dtype=BOOL) for key in self.ties.keys)
        masks = [emitter.vector(test, point) for test in tests]
        if point.count is None:
            return masks
        return [mask & emitter.indices.prefix_mask(point.count, point.width) for mask in masks]

    def count_ties(
        self, emitter: KernelEmitter, row: Point, span: tuple[Size, Size], *relations: str
    ) -> State:
        """How many elements of the `span` are in each relation to the zeros, and to the NaNs."""

        def step(point: Point, _: Size, counts: State) -> State:
            masks = (mask for name in relations for mask in self._compared(emitter, name, point))
            return [count + count_lanes(mask) for count, mask in zip(counts, masks, strict=True)]

        zeros = [emitter.constant(0, INT64, 1)] * 2 * len(relations)
        return self._for_each_vector(emitter, row, span, zeros, step)

    def restore_ties(
        self, emitter: KernelEmitter, row: Point, span: tuple[Size, Size], ranks: State
    ) -> None:
        """Stores the span's zeros and NaNs in order from `ranks` on, to make the sort stable."""

        def restore(tied: VectorValue, items: SortItems, rank: VectorValue) -> VectorValue:
            found = count_lanes(tied)
            first, length = (emitter.indices.name(x) for x in (rank, found))

            def store_all() -> None:
                point = row.along(self.variable, first, self.width, length)
                self._assume(point, compress(emitter, tied, items))
                for store in self.kernel.stores:
                    emitter.store(store, point)

            emitter.loops.when_positive(length, store_all)
            return rank + found

        def step(point: Point, _: Size, ranks: State) -> State:
            items = [emitter.vector(self.parts[0], point)]
            pairs = zip(self._compared(emitter, "eq", point), ranks, strict=True)
            return [restore(tied, items, rank) for tied, rank in pairs]

        self._for_each_vector(emitter, row, span, ranks, step)


def _signed(key: Term, dtype: DType) -> Term:
    """An unsigned key as a signed one in the same order, which every CPU can compare."""
    return terms.apply("xor", terms.cast(key, dtype), terms.constant(dtypes.lowest(dtype), dtype))


def _with_position(key: Term, variable: Symbol) -> tuple[list[Term], list[Term], Term]:
    """An item's parts, placeholders for the sorted parts, and the position read from those."""
    bits = 8 * key.dtype.itemsize
    fits_32_bits = bits < 32 and sizes.is_less(extent(variable), 1 << (32 - bits))
    dtype = INT32 if fits_32_bits else INT64
    position = terms.Position(dtype, indices=(variable.expr,))
    if bits == 64:
        items = [Term(dtype), Term(dtype)]
        return [_signed(key, dtype), position], items, items[1]
    item, room = Term(dtype), 8 * dtype.itemsize - bits
    shifted = terms.apply("shl", terms.cast(key, dtype), terms.constant(room, dtype))
    origin = terms.apply("and", item, terms.constant((1 << room) - 1, dtype))
    return [_signed(terms.apply("or", shifted, position), dtype)], [item], terms.cast(origin, INT64)


def _negatives_reversed(bits: Term) -> Term:
    """Turns a float's sign and magnitude into an order of signed integers, and back."""
    dtype = bits.dtype
    sign = terms.apply("shr", bits, terms.constant(8 * dtype.itemsize - 1, dtype))
    magnitude = terms.constant(dtypes.highest(dtype), dtype)
    return terms.apply("xor", bits, terms.apply("and", sign, magnitude))


def _negative_nans(dtype: DType) -> Term:
    """How many there are. Subtracting that wraps them from the bottom of the order to its top."""
    return terms.constant((1 << ml_dtypes.finfo(dtype).nmant) - 1, dtypes.signed_like(dtype))


def _encoded(value: Term, descending: bool) -> Term:
    dtype = INT32 if value.dtype.itemsize <= 4 else INT64
    if value.dtype in dtypes.FLOATS:
        bits = terms.apply("bitcast", value, dtype=dtypes.signed_like(value.dtype))
        value = terms.apply("sub", _negatives_reversed(bits), _negative_nans(value.dtype))
    item = _signed(value, dtype) if value.dtype in dtypes.UNSIGNED else terms.cast(value, dtype)
    return terms.apply("not", item) if descending else item


def _decoded(item: Term, dtype: DType, descending: bool) -> Term:
    item = terms.apply("not", item) if descending else item
    if dtype not in dtypes.FLOATS:
        return terms.cast(_signed(item, item.dtype) if dtype in dtypes.UNSIGNED else item, dtype)
    bits = terms.apply("add", terms.cast(item, dtypes.signed_like(dtype)), _negative_nans(dtype))
    return terms.apply("bitcast", _negatives_reversed(bits), dtype=dtype)


def _ties(value: Term, descending: bool) -> Ties:
    bits = terms.apply("bitcast", value, dtype=dtypes.signed_like(value.dtype))
    negative_zero = terms.constant(dtypes.lowest(bits.dtype), bits.dtype)
    may_occur = terms.apply(
        "or",
        terms.apply("eq", bits, negative_zero, dtype=BOOL),
        terms.apply("ne", value, value, dtype=BOOL),
    )
    tied = (terms.constant(number, value.dtype) for number in (0.0, float("nan")))
    key, *keys = (sort_key(each, descending=descending) for each in (value, *tied))
    return Ties(may_occur, key, keys)
