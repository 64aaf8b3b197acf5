"""The contraction schedule for float16 and bfloat16 on CUDA, whose sums are float32."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import contractions, feeds, fragments, ptx, threads
from fusion_mlir.codegen.gpu.feeds import Feed
from fusion_mlir.codegen.gpu.fragments import CHUNK, LINE, LINE_BYTES, STEP, SwizzledTile
from fusion_mlir.codegen.gpu.maps import map_launch
from fusion_mlir.codegen.gpu.threads import Shared
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import FLOAT32, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import nests, terms
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.targets import Target

_HEIGHT, _THREADS = 128, 256
_PADDING = 8


@attrs.frozen
class _Pipeline:
    """A tile's width; how many slabs shared memory holds, and how many of them are being copied."""

    width: int
    stages: int
    ahead: int

    @property
    def workgroups_per_sm(self) -> int:
        """How many workgroups share a multiprocessor."""
        return 2 if self.width <= 128 else 1

    @property
    def stage_bytes(self) -> int:
        return (_HEIGHT + self.width) * LINE_BYTES


def _pipeline(contraction: Contraction, target: Target) -> _Pipeline:
    """The first two leave room for a second workgroup, whose sums hide the other's epilogue."""
    columns = estimate(extent(contraction.column))
    tiles = estimate(contractions.tile_count(contraction, _HEIGHT, 128))
    if columns <= 64 or tiles < contractions.ENOUGH_TILES:
        return _Pipeline(64, 4, 3)
    is_deep = estimate(count(contraction.kernel.reduction_axes)) >= 2048
    if target.architecture == "sm_90" and is_deep and tiles >= 4 * contractions.ENOUGH_TILES:
        return _Pipeline(256, 4, 2)
    return _Pipeline(128, 3, 2)


def suits(contraction: Contraction, target: Target) -> bool:
    lengths = extent(contraction.column), count(contraction.kernel.reduction_axes)
    is_large = min(map(estimate, lengths)) >= STEP
    return target.kind == "cuda" and is_large and feeds.half_factors(contraction) is not None


def tensor_core_launches(contraction: Contraction, target: Target) -> list[Launch]:
    kernel, depth = nests.merge(contraction.kernel, contraction.kernel.reduction_axes)
    contraction = attrs.evolve(contraction, kernel=kernel)
    factors = feeds.half_factors(contraction)
    assert factors is not None
    left_maps, left = feeds.feed_for(factors[0], contraction.batch, contraction.row, depth)
    right_maps, right = feeds.feed_for(factors[1], contraction.batch, contraction.column, depth)
    pipeline = _pipeline(contraction, target)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        thread = threads.thread_number(emitter, _THREADS)
        point, top, first = contractions.locate_tile(
            contraction, _HEIGHT, pipeline.width, workgroup
        )
        kind = _WgmmaMatmul if target.architecture == "sm_90" else _MmaMatmul
        cores = kind(emitter, pipeline, factors[0].dtype, thread)
        shared, base = fragments.tile_space(emitter, pipeline.stages * pipeline.stage_bytes)
        sums = _sums(cores, base, point, (left, right), (top, first))
        _finish(cores, shared, contraction, point, (top, first), sums)

    epilogue = kernel.rewritten(replaced={contraction.reduction: terms.constant(0, FLOAT32)})
    reads = [*dict.fromkeys([left.load.buffer, right.load.buffer, *epilogue.reads])]
    workgroup_count = contractions.tile_count(contraction, _HEIGHT, pipeline.width)
    maps = [map_launch(each, target) for each in (*left_maps, *right_maps)]
    return [
        *maps,
        Launch(workgroup_count, emit, reads, kernel.writes, _THREADS, pipeline.workgroups_per_sm),
    ]


@attrs.frozen
class _MmaMatmul:
    """`mma.sync`: each warp sums two strips of 16 rows, across half of the tile."""

    emitter: KernelEmitter
    pipeline: _Pipeline
    dtype: DType
    thread: Size

    def _strips(self) -> tuple[list[Size], Size, int]:
        """The first row of each of the warp's strips, their first column, and their width."""
        warp, width = self.thread // ptx.WARP, self.pipeline.width // 2
        return [warp // 2 * 32, warp // 2 * 32 + STEP], warp % 2 * width, width

    def places(self) -> list[tuple[Size, Size]]:
        """The row and column in the tile of each of the thread's sums."""
        tops, left, width = self._strips()
        within = [fragments.place_of_sum(n, self.thread % ptx.WARP) for n in range(width // 2)]
        return [(top + row, left + column) for top in tops for row, column in within]

    def publish(self) -> None:
        threads.barrier(self.emitter)

    def start(self, sums: State, left: SwizzledTile, right: SwizzledTile) -> State:
        return sums

    def complete(self, sums: State, left: SwizzledTile, right: SwizzledTile) -> State:
        (tops, first, width), lane = self._strips(), self.thread % ptx.WARP
        for layer in range(0, LINE, STEP):
            rows = [fragments.load_square(self.emitter, left, top, layer, lane) for top in tops]
            starts = range(0, width, STEP)
            columns = [
                fragments.load_square(self.emitter, right, first + n, layer, lane) for n in starts
            ]
            squares = enumerate((a, b) for a in rows for b in columns)
            sums = [
                x
                for n, pair in squares
                for x in fragments.multiply_squares(sums[8 * n : 8 * n + 8], *pair, self.dtype)
            ]
        return sums

    def drain(self, sums: State) -> State:
        return sums


class _WgmmaMatmul(_MmaMatmul):
    """`wgmma`: four warps together sum a strip each, across the tile, while they go on copying."""

    def _strips(self) -> tuple[list[Size], Size, int]:
        return [self.thread // ptx.WARP * STEP], 0, self.pipeline.width

    def publish(self) -> None:
        ptx.assembly("fence.proxy.async.shared::cta;")
        threads.barrier(self.emitter)

    def start(self, sums: State, left: SwizzledTile, right: SwizzledTile) -> State:
        top = self.thread // fragments.WARPGROUP * LINE
        return fragments.start_product(self.emitter, sums, left, top, right, self.dtype)

    def complete(self, sums: State, left: SwizzledTile, right: SwizzledTile) -> State:
        return fragments.await_products(sums, self.pipeline.stages - self.pipeline.ahead - 1)

    def drain(self, sums: State) -> State:
        return fragments.await_products(sums, 0)


def _sums(
    cores: _MmaMatmul, base: Size, point: Point, sides: Sequence[Feed], corner: Sequence[Size]
) -> State:
    emitter, pipeline = cores.emitter, cores.pipeline

    def starts(slab: Size) -> tuple[Size, Size]:
        first = base + slab % pipeline.stages * pipeline.stage_bytes
        return first, first + _HEIGHT * LINE_BYTES

    def copy(slab: Size) -> None:
        parts = zip(sides, starts(slab), corner, (_HEIGHT, pipeline.width), strict=True)
        for feed, start, first, length in parts:
            feed.copy(emitter, point, start, (first, slab * LINE), length, cores.thread, _THREADS)
        feeds.end_copies()

    def step(slab: Size, sums: State) -> State:
        tiles = [feed.tile(start) for feed, start in zip(sides, starts(slab), strict=True)]
        feeds.await_copies(pipeline.ahead - 1)
        cores.publish()
        sums = cores.start(sums, *tiles)
        copy(slab + pipeline.ahead)
        return cores.complete(sums, *tiles)

    emitter.loops.for_each(0, pipeline.ahead, copy)
    slabs = sizes.ceildiv(point.resolve(extent(sides[0].depth)), LINE)
    zeros = [emitter.constant(0, FLOAT32, 1)] * len(cores.places())
    return cores.drain(emitter.loops.for_loop(0, slabs, zeros, step))


def _finish(
    cores: _MmaMatmul,
    shared: Shared,
    contraction: Contraction,
    point: Point,
    corner: tuple[Size, Size],
    sums: State,
) -> None:
    """The sums go through shared memory, so that the epilogue runs on whole vectors."""
    emitter, width = cores.emitter, cores.pipeline.width
    stride = width + _PADDING
    feeds.await_copies(0)
    threads.barrier(emitter)
    for (row, column), x, y in zip(cores.places()[::2], sums[::2], sums[1::2], strict=True):
        shared.put(row * stride + column, fragments.paired(x, y))
    threads.barrier(emitter)

    # Unaligned vectors are stored lane by lane, and then neighbours should be in the same row.
    is_along_row = _stores_whole_chunks(contraction)
    per_row = width // CHUNK if is_along_row else width

    def finish(turn: Size) -> None:
        number = turn * _THREADS + cores.thread
        row, column = number // per_row, number % per_row
        row, column = (row, column * CHUNK) if is_along_row else (row * CHUNK, column)
        found = shared.get(row * stride + column, CHUNK, 1 if is_along_row else stride)
        place = corner[0] + row, corner[1] + column
        contractions.finish_vector(
            emitter, contraction, point, *place, found, down=not is_along_row
        )

    emitter.loops.for_each(0, _HEIGHT * width // (_THREADS * CHUNK), finish)


def _stores_whole_chunks(contraction: Contraction) -> bool:
    targets = [store.target for store in contraction.kernel.stores]
    return all(feeds.is_in_chunks(target, contraction.column) for target in targets)
