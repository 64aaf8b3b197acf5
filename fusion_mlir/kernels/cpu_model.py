"""The cost model of a CPU, from which its schedules take their widths, splits and workgroups.

Times are in cycles of one core. Nothing here depends on the number of cores, so no result does.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.indices import estimate, extent
from fusion_mlir.kernels.kernel import Kernel, stride_of
from fusion_mlir.kernels.terms import Load, Term
from fusion_mlir.targets import Target

LINE_BYTES = 64
# What a core keeps in its own caches, and how many rows its prefetchers follow at once.
CACHED_BYTES = 256 << 10
STREAMS = 16
# The workgroups that a launch of a millisecond should have.
ENOUGH_WORKGROUPS = 32
# The multiply-adds of a contraction's workgroup: from a few microseconds to a tenth of a
# millisecond. An idle worker soon sleeps and is slow to wake, so a short launch needs short tails.
MIN_WORK, MAX_WORK = 1 << 18, 1 << 22
# From about a quarter of a millisecond, a launch is divided for many cores even at some cost.
LONG_LAUNCH = 1 << 24

_INSTRUCTIONS_PER_CYCLE = 2
_BYTES_PER_CYCLE = 8  # From beyond the core's own caches.
_HORIZONTAL_INSTRUCTIONS = 12  # To reduce the lanes of one vector.
_LOOP_STEP = 2  # Its counter and addresses take as long as this many loads.
_WORKGROUP_CYCLES = 24_000  # A hundred times what it costs to claim one.
_MILLISECOND = 2_500_000
_ROWS_PER_LOAD = 16  # Loading a weight from memory takes as long as multiplying so many rows by it.
# Split-K: the depth of a chunk, and the most results whose partial sums stay cached.
_CHUNK_DEPTH, _SMALL_RESULT = 256, 1 << 15


def native_width(kernel: Kernel, variable: Symbol, target: Target) -> int:
    """How many lanes of the widest type that varies with `variable` fill a register."""
    varying = (t.dtype.itemsize for t in kernel.terms if variable in t.variables)
    widest = max((*varying, *(r.operands[0].dtype.itemsize for r in kernel.reductions)), default=4)
    return target.vector_bytes // widest


def _access_instructions(access: Load, variable: Symbol, width: int, *, is_store: bool) -> float:
    """A strided load is put together by shuffles, and a strided store goes lane by lane."""
    if variable not in access.variables:
        return 0.5
    stride = stride_of(access, variable)
    if not isinstance(stride, int) or (is_store and stride != 1):
        return 2 * width
    return min(2 * abs(stride) - 1, 2 * width)


def instructions(kernel: Kernel, variable: Symbol, target: Target) -> float:
    """For each point of the kernel, if its vectors run along `variable`."""
    width, length = native_width(kernel, variable, target), estimate(extent(variable))
    in_row = [t for t in kernel.terms if not t.variables.isdisjoint(kernel.reduction_axes)]
    per_row = [t for t in kernel.terms if t.variables.isdisjoint(kernel.reduction_axes)]
    targets = {store.target for store in kernel.stores}

    def work(part: Sequence[Term]) -> float:
        accesses = (
            _access_instructions(term, variable, width, is_store=term in targets)
            for term in part
            if isinstance(term, Load)
        )
        return 1 + terms.cost(part) + sum(accesses)

    vectors_per_element = -(-length // width) / length
    row_length = estimate(sizes.product(map(extent, kernel.reduction_axes)))
    if variable in kernel.parallel_axes:
        return vectors_per_element * (work(in_row) + work(per_row) / row_length)
    once = work(per_row) + _HORIZONTAL_INSTRUCTIONS * len(kernel.reductions)
    return vectors_per_element * work(in_row) + once / row_length


def _bytes_moved(kernel: Kernel) -> float:
    """For each point, given that each buffer is read or written at most once."""
    points, buffers = estimate(kernel.points), {access.buffer for access in kernel.accesses}
    return sum(each.dtype.itemsize * min(estimate(each.size) / points, 1) for each in buffers)


def cycles(kernel: Kernel, variable: Symbol, target: Target) -> float:
    """For each point: the arithmetic or the memory traffic, whichever takes longer."""
    arithmetic = instructions(kernel, variable, target) / _INSTRUCTIONS_PER_CYCLE
    return max(arithmetic, _bytes_moved(kernel) / _BYTES_PER_CYCLE)


def grain(kernel: Kernel, variable: Symbol, target: Target) -> int:
    """The points of one workgroup: a power of two."""
    points = max(round(1.4 * _WORKGROUP_CYCLES / cycles(kernel, variable, target)), 256)
    return 1 << points.bit_length() - 1


def lacks_workgroups(
    kernel: Kernel, variable: Symbol, workgroups: Size, target: Target, *, rereads: bool
) -> bool:
    """Whether to split the kernel's rows, which would otherwise make so many `workgroups`.

    If the split `rereads` the data, it has to leave cores idle for longer to be worth that.
    """
    if not sizes.is_less(workgroups, ENOUGH_WORKGROUPS if rereads else 2 * ENOUGH_WORKGROUPS):
        return False
    least = 4 * _WORKGROUP_CYCLES
    if rereads:
        least = 4 * least if estimate(workgroups) == 1 else _MILLISECOND
    return not sizes.is_less(kernel.points, round(least / cycles(kernel, variable, target)))


def cached_depth(rows: int, outputs: int, depth: int) -> int:
    """How much of its depth a contraction of unpacked operands gives to one workgroup."""
    if outputs > _SMALL_RESULT or depth < 4 * _CHUNK_DEPTH or outputs * depth < MAX_WORK:
        return depth
    # A single row is read in its whole width, so chunks are the only parallelism.
    return _CHUNK_DEPTH // 2 if rows == 1 else _CHUNK_DEPTH


def depth_chunks(rows: int, outputs: int, depth: int, workgroups: int) -> int:
    """Into how many chunks to split a contraction whose tiles make so many `workgroups`."""
    if depth * max(outputs, outputs // rows * _ROWS_PER_LOAD) < LONG_LAUNCH:
        return 1
    return min(-(-ENOUGH_WORKGROUPS // workgroups), depth // _CHUNK_DEPTH)


def walks_down_columns(kernel: Kernel) -> bool:
    """Whether each step of a reduction is in new cache lines, unlike a sliding window's."""
    strides = (stride_of(x, axis) for x in kernel.accesses for axis in kernel.reduction_axes)
    return any(stride is not None and abs(estimate(stride)) > STREAMS for stride in strides)


def map_unroll(kernel: Kernel) -> int:
    """Registers per vector. Several hide latency, but a costly body must stay small."""
    cost = terms.cost(kernel.terms)
    return 2 if cost < 12 else 4 if cost < 300 else 2 if cost < 600 else 1


def column_width(native: int, unroll: int, length: int) -> int:
    """The width of the overlapping vectors that cover a row. Each has a loop down all the rows."""
    widths = (native << n for n in range(unroll.bit_length()) if native << n <= length)
    return min(widths, key=lambda width: -(-length // width) * (width // native + _LOOP_STEP))


def reduction_unroll(body: Sequence[Term], reductions: int, target: Target) -> int:
    """Registers per vector. Several hide latency, as long as no accumulator spills."""
    has_register_pressure = terms.cost(body) > 100 or reductions * 12 > target.vector_registers + 8
    return 2 if has_register_pressure else 4
