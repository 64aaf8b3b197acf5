"""Scans as a tree: block totals are scanned, and each element starts from its block's prefix."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.codegen.combiners import combine
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.codegen.portable.generics import (
    MAX_LOOP_TRIPS,
    ParallelGeneric,
    element,
    generics_for,
)
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, nests, terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel, Store, scratch
from fusion_mlir.kernels.terms import Load, MemRef, Scan, Term, TermRewriter

_BLOCK = 32
# Three levels of blocks leave `MAX_LOOP_TRIPS` totals of a row of 2**30 elements.
_LEVELS = 3
_CHECKPOINT = 128


def launches(kernel: Kernel) -> list[ParallelGeneric]:
    kernel, variable = nests.merge(kernel, kernel.reduction_axes)
    scan = kernel.scans[0]
    lowering = _ScanLowering(kernel.parallel_axes, scan)
    value, found = scan.operands[0], lowering.generics
    if terms.cost(terms.walk([value])) > 1:  # Each element is read many times.
        store, value = scratch("scanned", value, (*kernel.parallel_axes, variable))
        found += generics_for([store])
    if scan.is_reassociable:
        lowering.tree(kernel.stores, scan, value, variable, _LEVELS)
    else:
        lowering.in_order(kernel.stores, scan, value, variable)
    return found


def combine_range(
    emitter: KernelEmitter,
    kind: str,
    start: VectorValue,
    value: Term,
    point: Point,
    variable: Symbol,
    *span: Size,
) -> VectorValue:
    """Combines `start`, in order, with `value` for `variable` in the range `span`."""

    def step(position: Size, state: State) -> State:
        return [
            combine(emitter, kind, state[0], element(emitter, value, point, {variable: position}))
        ]

    first, stop = span
    return emitter.loops.for_loop(first, stop, [start], step)[0]


class _ScanLowering:
    """Collects the dispatches for one scan."""

    def __init__(self, parallel_axes: Sequence[Symbol], scan: Scan) -> None:
        self.generics: list[ParallelGeneric] = []
        self._parallel_axes, self._kind, self._identity = parallel_axes, scan.kind, scan.operands[1]

    def tree(
        self, stores: Sequence[Store], result: Term, value: Term, variable: Symbol, levels: int
    ) -> None:
        """Emits `stores`, in which `result` stands for the scan of `value` along `variable`."""
        if levels == 0 or sizes.is_nonnegative(2 * _BLOCK - extent(variable)):
            self._store(stores, result, value, variable, self._identity, 0, variable.expr + 1)
            return
        block, before = self._carries(value, variable, _BLOCK, levels - 1)
        start = TermRewriter({block: variable.expr // _BLOCK})(before)
        first = variable.expr // _BLOCK * _BLOCK
        self._store(stores, result, value, variable, start, first, variable.expr + 1)

    def in_order(
        self, stores: Sequence[Store], result: Term, value: Term, variable: Symbol
    ) -> None:
        """Like `tree`, for products: a block's can overflow where the running one does not.

        Every element continues from a checkpoint, which is multiplied in order from the start of
        the row. Only rows that are too long for one loop are reassociated.
        """
        length, start = extent(variable), self._identity
        if sizes.is_nonnegative(2 * _CHECKPOINT - length):
            self._store(stores, result, value, variable, start, 0, variable.expr + 1)
            return
        checkpoint = Symbol(f"{variable.name}m", sizes.ceildiv(length, _CHECKPOINT))
        stop = checkpoint.expr * _CHECKPOINT
        if not sizes.is_nonnegative(MAX_LOOP_TRIPS - length):
            block, before = self._carries(value, variable, MAX_LOOP_TRIPS, 0)
            start = TermRewriter({block: stop // MAX_LOOP_TRIPS})(before)
        first = stop // MAX_LOOP_TRIPS * MAX_LOOP_TRIPS
        checkpoints = self._saved(checkpoint, value, variable, start, first, stop)
        start = TermRewriter({checkpoint: variable.expr // _CHECKPOINT})(checkpoints)
        first = variable.expr // _CHECKPOINT * _CHECKPOINT
        self._store(stores, result, value, variable, start, first, variable.expr + 1)

    def _carries(
        self, value: Term, variable: Symbol, size: int, levels: int
    ) -> tuple[Symbol, Term]:
        """An axis over blocks of this size, and the exclusive prefix of each block."""
        block = Symbol(f"{variable.name}b", sizes.ceildiv(extent(variable), size))
        first = block.expr * size
        stop = sizes.minimum(first + size, extent(variable))
        totals = self._saved(block, value, variable, self._identity, first, stop)
        store, running = self._scratch(block)
        self.tree([store], store.value, totals, block, levels)
        previous = TermRewriter({block: block.expr - 1}, maybe_out_of_bounds=True)(running)
        return block, terms.apply(
            "select", terms.inside([block.expr - 1]), previous, self._identity
        )

    def _scratch(self, along: Symbol) -> tuple[Store, Load]:
        nest, dtype = (*self._parallel_axes, along), self._identity.dtype
        load = terms.load(MemRef("partial", dtype, indices.count(nest)), indices.position(nest))
        return Store(load, Term(dtype)), load

    def _saved(
        self, along: Symbol, value: Term, variable: Symbol, start: Term, *span: Size
    ) -> Load:
        store, load = self._scratch(along)
        self._store([store], store.value, value, variable, start, *span)
        return load

    def _store(
        self,
        stores: Sequence[Store],
        result: Term,
        value: Term,
        variable: Symbol,
        start: Term,
        *span: Size,
    ) -> None:
        def compute(emitter: KernelEmitter, point: Point) -> list[VectorValue]:
            carried, ends = emitter.evaluate(start, point), map(point.resolve, span)
            return [combine_range(emitter, self._kind, carried, value, point, variable, *ends)]

        self.generics += generics_for(stores, [result], compute)
