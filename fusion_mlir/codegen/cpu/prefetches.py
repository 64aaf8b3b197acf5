"""Software prefetches, for what the hardware prefetchers would fetch too late."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen.cpu.tiling import Tiling
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.cpu_model import CACHED_BYTES, LINE_BYTES
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel, stride_of
from fusion_mlir.kernels.terms import Load, Lookup, Reduce

# The prefetch distance, and the longest row that is still cached by the time it is used.
_DISTANCE_BYTES = 2 << 10
_MAX_ROW_BYTES = 128 << 10
_STREAM_DISTANCE_BYTES = 512
_COLUMN_DISTANCE = 8


def is_large(load: Load) -> bool:
    return estimate(load.buffer.size) * load.dtype.itemsize > CACHED_BYTES


def prefetch_range(emitter: KernelEmitter, load: Load, address: Size, width: int) -> None:
    """Prefetches `width` elements of the load's buffer, from `address` on."""
    for offset in range(0, width, LINE_BYTES // load.dtype.itemsize):
        emitter.memory.prefetch(load.buffer, address + offset)


def prefetch_ahead(
    emitter: KernelEmitter, loads: Sequence[Load], point: Point, *, is_one_of_many: bool = False
) -> None:
    """Prefetches what lies some way past each load, for a loop that reads its buffers in order."""
    for load in loads:
        if is_large(load) and not load.lookups:
            distance = _STREAM_DISTANCE_BYTES if is_one_of_many else _DISTANCE_BYTES
            address = emitter.address(load, point) + distance // load.dtype.itemsize
            prefetch_range(emitter, load, address, point.width)


@attrs.frozen
class Prefetcher:
    """Prefetches what `loads` will read `distance` iterations ahead along `variable`."""

    loads: Sequence[Load] = ()
    variable: Symbol | None = None
    distance: int = 1

    def emit(self, emitter: KernelEmitter, point: Point) -> None:
        if not self.loads or self.variable is None or point.count is not None:
            return
        position = point.bindings[self.variable] + self.distance
        if any(load.lookups for load in self.loads):
            # The gather's indices are really loaded, so they must be in bounds.
            position = sizes.minimum(position, point.resolve(extent(self.variable)) - 1)
        bindings = {v: size for v, size in point.bindings.items() if not isinstance(v, Lookup)}
        later = Point({**bindings, self.variable: position}, {}, point.width)
        for load in self.loads:
            address = emitter.address(load, later)
            prefetch_range(emitter, load, address, point.width)
            if load.lookups:  # No later prefetch covers a gathered row's last line.
                emitter.memory.prefetch(load.buffer, address + point.width - 1)


def _streams(kernel: Kernel, vector_axis: Symbol) -> list[Load]:
    """One access to each large buffer that is read about once, with unit stride."""

    def is_stream(load: Load) -> bool:
        is_reread = estimate(kernel.points) > 2 * estimate(load.buffer.size) and not load.lookups
        return stride_of(load, vector_axis) == 1 and is_large(load) and not is_reread

    return list({load.buffer: load for load in filter(is_stream, kernel.accesses)}.values())


def row_prefetcher(kernel: Kernel, vector_axis: Symbol, tiling: Tiling) -> Prefetcher:
    """Prefetches the workgroup's later rows, if they are short enough to stay cached."""
    if not tiling.outer or tiling.rows_per_workgroup == 1:
        return Prefetcher()
    rows = tiling.outer[-1]
    # Where a later row may be shorter, its indices may not exist.
    rows_are_uniform = all(
        rows not in sizes.symbols_of(extent(v))
        for v in kernel.parallel_axes + kernel.reduction_axes
    )

    def is_predictable(load: Load) -> bool:
        needs_reduction = any(isinstance(term, Reduce) for term in terms.walk([load]))
        return rows in load.variables and (
            not load.lookups or (rows_are_uniform and not needs_reduction)
        )

    if not (loads := list(filter(is_predictable, _streams(kernel, vector_axis)))):
        return Prefetcher()
    row_bytes = (
        estimate(count(list({vector_axis, *kernel.reduction_axes}))) * loads[0].dtype.itemsize
    )
    return (
        Prefetcher()
        if row_bytes > _MAX_ROW_BYTES
        else Prefetcher(loads, rows, -(-_DISTANCE_BYTES // row_bytes))
    )


def column_prefetcher(kernel: Kernel, vector_axis: Symbol) -> Prefetcher:
    """Prefetches down columns, whose steps are too far apart for the hardware to follow."""
    variable = kernel.reduction_axes[-1]

    def is_far(load: Load) -> bool:
        stride = stride_of(load, variable) or 0
        return abs(estimate(stride)) * load.dtype.itemsize >= _DISTANCE_BYTES // 2

    return Prefetcher([*filter(is_far, _streams(kernel, vector_axis))], variable, _COLUMN_DISTANCE)


def stream_prefetcher(kernel: Kernel, vector_axis: Symbol) -> Prefetcher:
    """Prefetches along long rows, of which several are read at once."""
    loads = [load for load in _streams(kernel, vector_axis) if not load.lookups]
    return (
        Prefetcher(loads, vector_axis, _STREAM_DISTANCE_BYTES // loads[0].dtype.itemsize)
        if loads
        else Prefetcher()
    )
