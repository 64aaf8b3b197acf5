"""Asks for memory that the processor's own prefetchers would find too late."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen.body import Body, Point
from fusion_mlir.graph import sizes
from fusion_mlir.graph.sizes import Size, Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel, slope
from fusion_mlir.kernels.terms import Load, Lookup, Reduce

LINE_BYTES = 64
_CACHED_BYTES = 256 << 10
# How far ahead to ask, and the longest row that is still in the cache when its turn comes.
_LEAD_BYTES = 2 << 10
_LONGEST_ROW = 64 << 10


def is_large(load: Load) -> bool:
    return estimate(load.buffer.size) * load.dtype.itemsize > _CACHED_BYTES


def request(body: Body, load: Load, address: Size, width: int) -> None:
    """Asks for `width` elements of the load's buffer, from `address` on."""
    for offset in range(0, width, LINE_BYTES // load.dtype.itemsize):
        body.memory.prefetch(load.buffer, address + offset)


@attrs.frozen
class Ahead:
    """Requests what `loads` will read `distance` steps further along `variable`."""

    loads: Sequence[Load] = ()
    variable: Symbol | None = None
    distance: int = 1

    def emit(self, body: Body, point: Point) -> None:
        if not self.loads or self.variable is None or point.count is not None:
            return
        # Indices are really loaded for that place, so it has to exist.
        last = point.resolve(extent(self.variable)) - 1
        place = sizes.minimum(point.bindings[self.variable] + self.distance, last)
        bindings = {v: size for v, size in point.bindings.items() if not isinstance(v, Lookup)}
        later = Point({**bindings, self.variable: place}, {}, point.width)
        for load in self.loads:
            request(body, load, body.address(load, later), point.width)


def next_rows(kernel: Kernel, lanes: Symbol, rows: Symbol, *, only_gathered: bool) -> Ahead:
    """For the large buffers that are contiguous along `lanes`, and move on with `rows`."""
    # Where a later row may be shorter, its indices may not exist.
    are_alike = all(rows not in sizes.symbols_of(extent(v)) for v in kernel.kept + kernel.reduced)

    def suits(load: Load) -> bool:
        if rows not in load.variables or slope(load, lanes) != 1 or not is_large(load):
            return False
        if not load.lookups:
            return not only_gathered
        return are_alike and not any(isinstance(term, Reduce) for term in terms.walk([load]))

    if not (loads := list(filter(suits, kernel.accesses))):
        return Ahead()
    row_bytes = estimate(count(list({lanes, *kernel.reduced}))) * loads[0].dtype.itemsize
    if row_bytes > _LONGEST_ROW:
        return Ahead()
    return Ahead(loads, rows, -(-_LEAD_BYTES // row_bytes))
