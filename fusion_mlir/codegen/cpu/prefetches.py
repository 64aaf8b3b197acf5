"""Asks for memory that the processor's own prefetchers would find too late."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel, stride_of
from fusion_mlir.kernels.terms import Load, Lookup, Reduce

_LINE_BYTES = 64
_CACHED_BYTES = 256 << 10
# How far ahead to ask, and the longest row that is still in the cache when its turn comes.
_LEAD_BYTES = 2 << 10
_LONGEST_ROW = 128 << 10
_STREAM_LEAD_BYTES = 512


def is_large(load: Load) -> bool:
    return estimate(load.buffer.size) * load.dtype.itemsize > _CACHED_BYTES


def request(emitter: KernelEmitter, load: Load, address: Size, width: int) -> None:
    """Asks for `width` elements of the load's buffer, from `address` on."""
    for offset in range(0, width, _LINE_BYTES // load.dtype.itemsize):
        emitter.memory.prefetch(load.buffer, address + offset)


@attrs.frozen
class Ahead:
    """Requests what `loads` will read `distance` steps further along `variable`."""

    loads: Sequence[Load] = ()
    variable: Symbol | None = None
    distance: int = 1

    def emit(self, emitter: KernelEmitter, point: Point) -> None:
        if not self.loads or self.variable is None or point.count is not None:
            return
        place = point.bindings[self.variable] + self.distance
        if any(load.lookups for load in self.loads):
            # Indices are really loaded for that place, so it has to exist.
            place = sizes.minimum(place, point.resolve(extent(self.variable)) - 1)
        bindings = {v: size for v, size in point.bindings.items() if not isinstance(v, Lookup)}
        later = Point({**bindings, self.variable: place}, {}, point.width)
        for load in self.loads:
            address = emitter.address(load, later)
            request(emitter, load, address, point.width)
            if load.lookups:  # No later request covers the line in which a gathered row ends.
                emitter.memory.prefetch(load.buffer, address + point.width - 1)


def _streams(kernel: Kernel, lanes: Symbol) -> list[Load]:
    """An access to each large buffer that is read about once, contiguously along `lanes`."""

    def suits(load: Load) -> bool:
        is_reread = estimate(kernel.points) > 2 * estimate(load.buffer.size) and not load.lookups
        return stride_of(load, lanes) == 1 and is_large(load) and not is_reread

    return list({load.buffer: load for load in filter(suits, kernel.accesses)}.values())


def next_rows(kernel: Kernel, lanes: Symbol, outer: Sequence[Symbol]) -> Ahead:
    """For rows that are the points of `outer`, and short enough to wait in the cache."""
    if not outer:
        return Ahead()
    rows = outer[-1]
    # Where a later row may be shorter, its indices may not exist.
    are_alike = all(
        rows not in sizes.symbols_of(extent(v))
        for v in kernel.parallel_axes + kernel.reduction_axes
    )

    def is_foreseen(load: Load) -> bool:
        is_late = any(isinstance(term, Reduce) for term in terms.walk([load]))
        return rows in load.variables and (not load.lookups or (are_alike and not is_late))

    if not (loads := list(filter(is_foreseen, _streams(kernel, lanes)))):
        return Ahead()
    row_bytes = estimate(count(list({lanes, *kernel.reduction_axes}))) * loads[0].dtype.itemsize
    return Ahead() if row_bytes > _LONGEST_ROW else Ahead(loads, rows, -(-_LEAD_BYTES // row_bytes))


def along_streams(kernel: Kernel, lanes: Symbol) -> Ahead:
    """For long rows that are read side by side."""
    loads = [load for load in _streams(kernel, lanes) if not load.lookups]
    return Ahead(loads, lanes, _STREAM_LEAD_BYTES // loads[0].dtype.itemsize) if loads else Ahead()
