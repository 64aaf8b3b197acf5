"""The contraction schedule: operand tiles in shared memory, accumulators in registers.

`k` is a position along the reduction axis, and `tile_k` of those are staged at a time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.combiners import Combiner, combine
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import fragments, ptx, threads
from fusion_mlir.codegen.gpu.memory import ACCESS_BYTES
from fusion_mlir.codegen.gpu.staging import PADDING, StagedOperand
from fusion_mlir.codegen.gpu.threads import (
    TeamLayout,
    TeamMember,
    clamped,
    next_power_of_two,
)
from fusion_mlir.codegen.gpu.tiles import emit_epilogue, locate_tile, tile_count
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import FLOAT64, FLOATS
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import gpu_choice, splitting
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.gpu_model import WorkgroupCost, assumed
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.terms import Term
from fusion_mlir.targets import Target

# Up to this depth, storing the result takes a good part of the time.
_SHALLOW_DEPTH = 128
_MMA_DEPTH = 4  # Of one float64 tensor-core instruction.


@attrs.frozen
class _TileAxis:
    """One axis of the output tile: `threads` threads with `per_thread` elements each."""

    threads: int
    per_thread: int

    @property
    def length(self) -> int:
        return self.threads * self.per_thread


@attrs.frozen
class ThreadTiling:
    """With `uses_mma`, the products are float64 and a warp's threads stand 8 down and 4 across.

    `slices` consecutive threads share their results, and take the `k` in turn (sliced-K). A small
    tile then fills a workgroup, so a small result fills the device without a second launch.
    """

    down: _TileAxis
    across: _TileAxis
    tile_k: int
    uses_mma: bool = False
    slices: int = 1

    @property
    def height(self) -> int:
        return self.down.length

    @property
    def width(self) -> int:
        return self.across.length

    @property
    def threads(self) -> int:
        return self.down.threads * self.across.threads * self.slices

    def shared_bytes(self, contraction: Contraction) -> int:
        staged = [
            (threads.exchange_dtype(term.dtype).itemsize, length + PADDING)
            for variable, length in (
                (contraction.row, self.height),
                (contraction.column, self.width),
            )
            for term in contraction.operand_terms(variable)
        ]
        return 2 * self.tile_k * sum(itemsize * length for itemsize, length in staged)

    def cost(self, contraction: Contraction, target: Target) -> WorkgroupCost:
        """Fitted to measurements on sm_90."""
        words = max(contraction.reduction.dtype.itemsize // 4, 1)
        rows, columns = self.down.per_thread, self.across.per_thread
        fetched = -(-self.tile_k * (self.height + self.width) // self.threads)
        products, loads = rows * columns * words, (rows + columns) * words
        per_k = 0.3 * products + 0.5 * loads if self.uses_mma else products + loads
        # By one warp in a step.
        issued = self.tile_k // self.slices * per_k + 13 * fetched * words
        # Slices read different elements of shared memory, so fewer reads are broadcasts.
        per_cycle = 5 if self.slices == 1 else 3.6
        shuffles = products * (self.slices.bit_length() - 1)
        return WorkgroupCost(
            self.threads,
            registers=min(255, 40 + products + loads + fetched * words),
            shared_bytes=self.shared_bytes(contraction),
            busy_per_step=-(-self.threads // ptx.WARP) * issued / per_cycle,
            latency_per_step=600 + issued / 2,
            busy_once=self.height * self.width * words / 6 + shuffles * self.threads / ptx.WARP,
            latency_once=5000 + 3 * products,
        )

    def launches(self, contraction: Contraction, target: Target) -> list[Launch]:
        return [_launch(contraction, self, target)]


# The threads down and across a tile, and the rows and columns of each.
_SHAPES = [(8, 16, 4, 4), (8, 8, 4, 4), (16, 16, 4, 4), (8, 16, 8, 4)]
_LARGE_SHAPES = [(8, 16, 8, 8), (16, 8, 8, 8), (8, 8, 8, 8), (8, 16, 16, 8)]
# A shallow contraction mostly stores, for which it needs many threads with few results each.
_SHALLOW_SHAPES = [(16, 16, 8, 4), (16, 16, 8, 8), (8, 16, 8, 8)]
_SLICED_SHAPES = [(4, 4, 4, 4), (4, 8, 4, 4)]
_MMA_SHAPES = [(8, 4, 2, 4), (8, 12, 6, 4), (16, 8, 4, 8), (32, 8, 4, 8), (16, 16, 8, 8)]


def _axis(length: int, max_threads: int, per_thread: int) -> _TileAxis:
    return _TileAxis(next_power_of_two(-(-length // per_thread), max_threads), per_thread)


def tilings(contraction: Contraction, target: Target) -> list[ThreadTiling]:
    """The shapes that the target allows, with no more threads than the result can occupy."""
    is_cuda, dtype = target.kind == "cuda", contraction.reduction.dtype
    depth, found = assumed(count(contraction.kernel.reduction_axes)), []
    height, width = assumed(extent(contraction.row)), assumed(extent(contraction.column))
    has_all_shapes = is_cuda and dtype.itemsize <= 4
    large = _LARGE_SHAPES
    if depth <= _SHALLOW_DEPTH:
        large = [each for each in _SHALLOW_SHAPES if each[3] == 4 or 2 * width > each[1] * each[3]]
    for down, across, rows, columns in _SHAPES + large * has_all_shapes:
        axes = _axis(height, down, rows), _axis(width, across, columns)
        found.append(ThreadTiling(*axes, next_power_of_two(depth, 8 if columns == 8 else 16)))
    for down, across, rows, columns in _SLICED_SHAPES * has_all_shapes:
        axes = _axis(height, down, rows), _axis(width, across, columns)
        room = threads.max_workgroup_size(target) // (axes[0].threads * axes[1].threads)
        if (slices := next_power_of_two(depth // 8, min(room, ptx.WARP))) > 1:
            found.append(ThreadTiling(*axes, next_power_of_two(depth, 16 * slices), slices=slices))
    if is_cuda and dtype == FLOAT64 and contraction.factors and depth >= _MMA_DEPTH:
        found += [
            ThreadTiling(_TileAxis(down, rows), _TileAxis(across, columns), 16, uses_mma=True)
            for down, across, rows, columns in _MMA_SHAPES
        ]

    def fitted(tiling: ThreadTiling) -> ThreadTiling:
        fits = tiling.shared_bytes(contraction) <= threads.max_shared_bytes(target)
        return tiling if fits else fitted(attrs.evolve(tiling, tile_k=tiling.tile_k // 2))

    allowed = (each for each in found if each.threads <= threads.max_workgroup_size(target))
    return [each for each in dict.fromkeys(map(fitted, allowed)) if each.slices <= each.tile_k]


def _launch(contraction: Contraction, tiling: ThreadTiling, target: Target) -> Launch:
    down, across, tile_k, size = tiling.down, tiling.across, tiling.tile_k, tiling.threads
    depths = contraction.kernel.reduction_axes
    staged = [
        (variable, axis, gpu_choice.coalesces_along_depth(term, variable, depths))
        for variable, axis in ((contraction.row, down), (contraction.column, across))
        for term in contraction.operand_terms(variable)
    ]
    contraction, depth = contraction.with_merged_depth()
    kernel = contraction.kernel
    merged = [
        *contraction.operand_terms(contraction.row),
        *contraction.operand_terms(contraction.column),
    ]
    itemsizes = [threads.exchange_dtype(term.dtype).itemsize for term in merged]
    width = ACCESS_BYTES // max(itemsizes) if target.kind == "cuda" else 1
    # Where the width does not divide a row, vectors are stored lane by lane, and scalars coalesce
    # better.
    is_ragged = sizes.exact_quotient(extent(contraction.column), width) is None
    is_shallow = assumed(splitting.max_extent(extent(depth), kernel)) <= _SHALLOW_DEPTH
    store_width = 1 if is_ragged and is_shallow and not tiling.uses_mma else width
    kind = _WarpTile if tiling.uses_mma else _ThreadTile

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        thread = threads.thread_id(emitter, size)
        point, top, left = locate_tile(contraction, down.length, across.length, workgroup)
        origins = {contraction.row: top, contraction.column: left}
        stages = [
            StagedOperand(
                emitter, term, variable, depth, origins[variable], axis.length, tile_k, k_major
            )
            for term, (variable, axis, k_major) in zip(merged, staged, strict=True)
        ]
        for stage in stages:
            stage.assign_vectors(thread, size, target)
        place = thread // tiling.slices, thread % tiling.slices
        tile = kind(emitter, contraction, stages, tiling, width, store_width, *place, point)
        tile.finish(tile.sums(), top, left)

    return Launch.of(kernel, tile_count(contraction, down.length, across.length), emit, size)


@attrs.frozen
class _ThreadTile:
    """One thread's accumulators, interleaved with the others' in `height` x `width` pieces."""

    emitter: KernelEmitter
    contraction: Contraction
    stages: Sequence[StagedOperand]
    tiling: ThreadTiling
    height: int
    width: int
    thread: Size  # Among those of its slice.
    k_slice: Size
    point: Point

    @property
    def down(self) -> _TileAxis:
        return self.tiling.down

    @property
    def across(self) -> _TileAxis:
        return self.tiling.across

    @property
    def tile_k(self) -> int:
        return self.tiling.tile_k

    @property
    def _row_pair(self) -> int:
        """Threads take rows in pairs: shared memory broadcasts to neighbours that read alike."""
        return min(2, self.down.threads)

    def _row(self, number: Size) -> Size:
        pair, thread = self._row_pair, self.thread
        own = thread // (pair * self.across.threads) * pair + thread % pair
        run = number // self.height * self.down.threads + own
        return run * self.height + number % self.height

    @property
    def _columns(self) -> list[Size]:
        own = self.thread // self._row_pair % self.across.threads * self.width
        return [own + n for n in range(0, self.across.length, self.across.threads * self.width)]

    def sums(self) -> State:
        """The main loop. The loads of the next K tile are in flight while one is multiplied."""
        emitter, [depth] = self.emitter, self.contraction.kernel.reduction_axes
        combiner = Combiner(emitter, self.contraction.reduction, self.width)
        zeros = [*combiner.start()] * (self.down.per_thread * len(self._columns))
        length, tile_k = self.point.resolve(extent(depth)), self.tile_k

        def fetch(k_tile: Size) -> State:
            return [x for stage in self.stages for x in stage.fetch(self.point, k_tile)]

        def put(k_tile: Size, fetched: State) -> None:
            left = iter(fetched)
            for stage in self.stages:
                stage.put(k_tile, list(itertools.islice(left, len(stage))))
            threads.barrier(emitter)

        def accumulate_tile(k_tile: Size, state: State) -> State:
            sums = state[: len(zeros)]
            put(k_tile, state[len(zeros) :])
            prefetched = fetch(clamped(emitter, k_tile + 1, sizes.ceildiv(length, tile_k)))
            return [*self._accumulate_tile(k_tile, sums), *prefetched]

        first = fetch(0)
        if emitter.target.kind == "cuda":
            # If every incoming value of a loop-carried variable is a load, LLVM sinks the loads
            # into the iteration that uses them, which undoes the prefetch.
            first = [ptx.opaque(x) if x.dtype in FLOATS else x for x in first]
        state = emitter.loops.for_loop(0, length // tile_k, [*zeros, *first], accumulate_tile)
        if length % tile_k == 0:
            return state[: len(zeros)]
        put(length // tile_k, state[len(zeros) :])
        return self._accumulate_part(length // tile_k, length % tile_k, state[: len(zeros)])

    def _accumulate(self, k_tile: Size, turn: Size, sums: State) -> State:
        [depth] = self.contraction.kernel.reduction_axes
        k = turn * self.tiling.slices + self.k_slice
        combiner = Combiner(self.emitter, self.contraction.reduction, self.width)
        at = attrs.evolve(self.point.at({depth: k_tile * self.tile_k + k}), width=self.width)
        pairs = itertools.product(*self._operands(k_tile, k))
        return [
            combiner.step([total], attrs.evolve(at, known=row | column))[0]
            for total, (row, column) in zip(sums, pairs, strict=True)
        ]

    def _accumulate_tile(self, k_tile: Size, sums: State) -> State:
        # Compilers do not unroll a loop with so many accumulators by themselves.
        step, is_large = functools.partial(self._accumulate, k_tile), self.across.per_thread >= 8
        turns = self.tile_k // self.tiling.slices
        return self.emitter.loops.for_loop(0, turns, sums, step, unrolled=is_large)

    def _accumulate_part(self, k_tile: Size, k_count: Size, sums: State) -> State:
        step = functools.partial(self._accumulate, k_tile)
        turns = sizes.ceildiv(k_count - self.k_slice, self.tiling.slices)
        return self.emitter.loops.for_loop(0, turns, sums, step)

    def _operands(self, k_tile: Size, k: Size) -> tuple[list[dict[Term, VectorValue]], ...]:
        """The operands at one `k`, for each of the thread's rows and column vectors."""
        rows: list[dict[Term, VectorValue]] = [{} for _ in range(self.down.per_thread)]
        columns: list[dict[Term, VectorValue]] = [{} for _ in self._columns]
        for stage in self.stages:
            if stage.variable == self.contraction.row:
                starts = map(self._row, range(0, self.down.per_thread, self.height))
                wide = (stage.get(k_tile, k, start, self.height) for start in starts)
                read = [x for each in wide for x in threads.unpack_lanes(each)]
            else:
                read = [stage.get(k_tile, k, start, self.width) for start in self._columns]
            side = rows if stage.variable == self.contraction.row else columns
            for known, x in zip(side, read, strict=True):
                known[stage.term] = x
        return rows, columns

    def finish(self, sums: State, top: Size, left: Size) -> None:
        """Runs the epilogue in a rolled loop over rows, shifting the accumulators each time."""
        emitter, columns, rows = self.emitter, self._columns, self.down.per_thread
        sharing = min(self.tiling.slices, rows)
        if sharing > 1:
            sums = self._own_rows(self._totals(sums), sharing)

        def finish_row(turn: Size, sums: State) -> State:
            row = top + self._row(turn * sharing + self.k_slice % sharing)
            for column, total in zip(columns, sums, strict=False):
                emit_epilogue(emitter, self.contraction, self.point, row, left + column, total)
            return [*sums[len(columns) :], *sums[-len(columns) :]]

        def finish_rows() -> None:
            emitter.loops.for_loop(0, rows // sharing, sums, finish_row)

        emitter.loops.when_positive(sharing - self.k_slice, finish_rows)

    def _totals(self, sums: State) -> State:
        """The sums over all slices."""
        emitter, slices = self.emitter, self.tiling.slices
        teams = TeamLayout(slices, self.tiling.threads // slices, along_rows=True)

        def added(first: State, second: State) -> State:
            return [combine(emitter, "sum", *pair) for pair in zip(first, second, strict=True)]

        return TeamMember(emitter, teams).reduce(sums, added)

    def _own_rows(self, sums: State, sharing: int) -> State:
        """Deals the rows out to the first `sharing` slices."""
        per_row = len(self._columns)
        own = [x for n, x in enumerate(sums) if n // per_row % sharing == 0]
        for rank in range(1, sharing):
            is_later = self.emitter.indices.nonnegative(self.k_slice - rank, self.width)
            theirs = (x for n, x in enumerate(sums) if n // per_row % sharing == rank)
            own = lanes.select_all(is_later, theirs, own)
        return own


class _WarpTile(_ThreadTile):
    """A thread's share of its warp's float64 accumulators, in fragments of 8 x 8."""

    @property
    def _lane(self) -> Size:
        return self.thread % ptx.WARP

    @property
    def _corner(self) -> tuple[Size, Size]:
        """The warp's first row and column."""
        warp, warps_across = self.thread // ptx.WARP, self.across.threads // 4
        top = warp // warps_across * 8 * self.down.per_thread
        return top, warp % warps_across * 4 * self.across.per_thread

    def _row(self, number: Size) -> Size:
        return self._corner[0] + 8 * number + self._lane // 4

    @property
    def _columns(self) -> list[Size]:
        first = self._corner[1] + self._lane % 4 * 2
        return [first + n for n in range(0, 4 * self.across.per_thread, 8)]

    def _multiply(self, k_tile: Size, k_count: Size, step: Size, sums: State) -> State:
        (left, right), k = self.stages, step * _MMA_DEPTH + self._lane % 4

        def element(stage: StagedOperand, position: Size) -> VectorValue:
            x = stage.get(k_tile, k, position, 1)
            if sizes.is_less(k, k_count):
                return x
            return lanes.select(self.emitter.indices.nonnegative(k_count - 1 - k, 1), x, 0)

        per_row, first = len(self._columns), self._corner[1] + self._lane // 4
        rows = [element(left, self._row(n)) for n in range(self.down.per_thread)]
        columns = [element(right, first + 8 * n) for n in range(per_row)]
        at_once = 2 if self.emitter.target.architecture == "sm_90" else 1
        added = list(sums)
        for top, (n, column) in itertools.product(range(0, len(rows), at_once), enumerate(columns)):
            held = slice(top * per_row + n, (top + at_once) * per_row, per_row)
            added[held] = fragments.mma_float64(added[held], rows[top : top + at_once], column)
        return added

    def _accumulate_tile(self, k_tile: Size, sums: State) -> State:
        step = functools.partial(self._multiply, k_tile, self.tile_k)
        return self.emitter.loops.for_loop(0, self.tile_k // _MMA_DEPTH, sums, step, unrolled=True)

    def _accumulate_part(self, k_tile: Size, k_count: Size, sums: State) -> State:
        step = functools.partial(self._multiply, k_tile, k_count)
        return self.emitter.loops.for_loop(0, sizes.ceildiv(k_count, _MMA_DEPTH), sums, step)
