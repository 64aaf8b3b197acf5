"""The scan schedule. Vectors run along the scanned axis, or across adjacent scans."""

from __future__ import annotations

import attrs

from fusion_mlir.codegen import vectors
from fusion_mlir.codegen.combiners import combine
from fusion_mlir.codegen.cpu import reductions
from fusion_mlir.codegen.cpu.compression import LISTED, compress_width, list_points
from fusion_mlir.codegen.cpu.prefetches import Prefetcher, column_prefetcher
from fusion_mlir.codegen.cpu.tiling import Tiling, emit_masked_tail, fitted_width, for_each_vector
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import INT32
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import choice, cpu_model, nests, splitting, unfolding
from fusion_mlir.kernels.cpu_model import STREAMS
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import Scan
from fusion_mlir.targets import Target


def scan_launches(kernel: Kernel, target: Target, *, may_split: bool = True) -> list[Launch]:
    kernel, variable = nests.merge(kernel, kernel.reduction_axes)
    kernel = nests.coalesce(kernel)
    vector_axis = variable if _is_compaction(kernel) else choice.vector_axis(kernel, target)
    is_across = vector_axis != variable
    rows = count(kernel.parallel_axes)
    if is_across:
        rows = sizes.ceildiv(rows, _tiling(kernel, vector_axis, target).width)
    if (
        not may_split
        or not kernel.scans[0].is_reassociable
        or not cpu_model.lacks_workgroups(kernel, vector_axis, rows, target, rereads=True)
    ):
        return [_launch(kernel, vector_axis, target)]
    length = cpu_model.grain(kernel, vector_axis, target)
    length = max(length // estimate(extent(vector_axis)), STREAMS) if is_across else length
    if sizes.is_nonnegative(length - extent(variable)):
        return [_launch(kernel, vector_axis, target)]
    parts = splitting.split_scan(kernel, length, chunks_outermost=is_across)
    axes = [vector_axis if is_across else each.reduction_axes[0] for each in parts]
    return [
        reductions.reduction_launch(parts[0], axes[0], target),
        _launch(parts[1], axes[1], target),
        _launch(parts[2], axes[2], target),
    ]


def _is_compaction(kernel: Kernel) -> bool:
    """Whether it is a `nonzero` along the last axis, which stores consecutive elements."""
    place = kernel.stores[0].target
    found = (sizes.linear_in(place.address, rank) for rank in place.lookups)
    return any(parts and parts[0] == 1 for parts in found)


def _tiling(kernel: Kernel, vector_axis: Symbol, target: Target) -> Tiling:
    [variable], grain = kernel.reduction_axes, cpu_model.grain(kernel, vector_axis, target)
    weight = splitting.max_extent(extent(variable), kernel)
    if vector_axis == variable:
        return Tiling(kernel.parallel_axes, weight=weight, grain=grain)
    width = fitted_width(
        cpu_model.native_width(kernel, vector_axis, target), 8, extent(vector_axis)
    )
    return Tiling(kernel.parallel_axes[:-1], vector_axis, width, weight, grain=grain)


def _launch(kernel: Kernel, vector_axis: Symbol, target: Target) -> Launch:
    [variable], scan = kernel.reduction_axes, kernel.scans[0]
    tiling, width, prefetcher = _tiling(kernel, vector_axis, target), 1, Prefetcher()
    if vector_axis != variable:
        prefetcher = column_prefetcher(kernel, vector_axis)
    elif scan.is_reassociable:
        native = cpu_model.native_width(kernel, variable, target)
        width = fitted_width(min(native, 16), 1, extent(variable))

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        if _is_compaction(kernel):
            tiling.visit(emitter, workgroup, lambda row: _compact(emitter, kernel, row))
        else:
            scanner = _Scanner(emitter, kernel, scan, variable, width, prefetcher)
            tiling.visit(emitter, workgroup, scanner.emit)

    return Launch.of(kernel, tiling.workgroup_count, emit)


def _compact(emitter: KernelEmitter, kernel: Kernel, row: Point) -> None:
    """Lists the selected points of a block on the stack, and then stores for those."""
    [variable], [store] = kernel.reduction_axes, kernel.stores
    [rank], loops, mask = store.target.lookups, emitter.loops, store.condition
    width = compress_width(INT32, emitter.target)
    length = loops.named(row.resolve(extent(variable)))
    assert mask is not None

    def visit_block(block: Size, before: State) -> State:
        first = block * LISTED
        span = first, loops.named(sizes.minimum(length - first, LISTED))
        offsets, found = list_points(
            emitter, row, variable, span, lambda at: emitter.vector(mask, at)
        )

        def write(point: Point, offset: Size, state: State) -> State:
            chosen = emitter.memory.load(offsets, offset + vectors.lane(width), width)
            point = point.at({variable: first + emitter.indices.name(chosen)})
            emitter.write(store.target, emitter.vector(store.value, point), point)
            return state

        span = emitter.indices.name(before[0]), emitter.indices.name(found)
        for_each_vector(emitter, row, rank, width, span, (), write)
        return [before[0] + found]

    start = emitter.evaluate(kernel.scans[0].operands[1], row)
    loops.for_loop(0, sizes.ceildiv(length, LISTED), [start], visit_block)


@attrs.frozen
class _Scanner:
    """Scans one row, `stride` elements at a time."""

    emitter: KernelEmitter
    kernel: Kernel
    scan: Scan
    variable: Symbol
    stride: int
    prefetcher: Prefetcher

    def emit(self, point: Point) -> None:
        emitter, variable, stride = self.emitter, self.variable, self.stride
        start = emitter.splat(
            emitter.evaluate(self.scan.operands[1], point), max(stride, point.width)
        )

        def numbered(number: Size, state: State) -> State:
            if stride == 1:
                return self._step(point.at({variable: number}), state)
            return self._step(point.along(variable, number * stride, stride), state)

        state = emitter.loops.for_loop(
            0, point.resolve(extent(variable)) // stride, [start], numbered
        )
        if stride > 1:
            emit_masked_tail(emitter, point, variable, stride, state, self._step)

    def _step(self, point: Point, state: State) -> State:
        emitter, kind = self.emitter, self.scan.kind
        self.prefetcher.emit(emitter, point)
        local = self._within_vector(emitter.vector(self.scan.operands[0], point))
        point.known[self.scan] = running = combine(emitter, kind, state[0], local)
        for store in self.kernel.stores:
            emitter.store(store, point)
        if self.stride == 1:
            return [running]
        # Combining again keeps the shuffle off the loop's critical path.
        last = vectors.shuffle(local, local, [self.stride - 1] * self.stride)
        return [combine(emitter, kind, state[0], last)]

    def _within_vector(self, x: VectorValue) -> VectorValue:
        """A Sklansky scan: in each round, a run takes in the last lane of the run before it."""
        emitter, kind, width = self.emitter, self.scan.kind, self.stride
        run = 1
        while run < width:
            identity = emitter.splat(
                emitter.evaluate(unfolding.neutral(kind, x.dtype), Point()), width
            )
            mask = [i - i % run - 1 if i & run else width + i for i in range(width)]
            x = combine(emitter, kind, vectors.shuffle(x, identity, mask), x)
            run *= 2
        return x
