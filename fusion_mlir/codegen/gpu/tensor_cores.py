"""The contraction schedule for 16-bit floats and 8-bit integers on CUDA, with 32-bit sums."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import async_copies, fragments, ptx, threads
from fusion_mlir.codegen.gpu.async_copies import AsyncOperand
from fusion_mlir.codegen.gpu.fragments import CHUNK, FRAGMENT, LINE, LINE_BYTES, SwizzledTile
from fusion_mlir.codegen.gpu.maps import map_launch
from fusion_mlir.codegen.gpu.threads import SharedArray
from fusion_mlir.codegen.gpu.tiles import emit_epilogue, locate_tile, tile_count
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import FLOAT32, HALVES, INT32
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import gpu_choice, terms
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.gpu_model import WorkgroupCost, assumed
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.targets import Target

_PADDING = 8
_EPILOGUE_BATCH = 4


@attrs.frozen
class TensorCoreTiling:
    """A tile's sides, the K tiles that shared memory holds, and how many are in flight."""

    height: int
    width: int
    stages: int
    prefetch_distance: int
    tile_k: int

    @property
    def threads(self) -> int:
        return 2 * self.height

    @property
    def workgroups_per_sm(self) -> int:
        """Widths up to 128 leave room for a second workgroup, whose MMAs hide the epilogue."""
        return 2 if self.width <= 128 else 1

    @property
    def stage_bytes(self) -> int:
        return (self.height + self.width) * LINE_BYTES

    def cost(self, contraction: Contraction, target: Target) -> WorkgroupCost:
        """Fitted to measurements on sm_90."""
        area = self.height * self.width
        products = area * LINE / (4096 if target.architecture == "sm_90" else 1024)
        return WorkgroupCost(
            self.threads,
            registers=self.width // 2 + 64,
            shared_bytes=self.stages * self.stage_bytes,
            busy_per_step=0.43 * products + self.stage_bytes / 61,
            latency_per_step=1.66 * products + 150,
            busy_once=area / 3,
            latency_once=3800 + 7 * self.width,
        )

    def launches(self, contraction: Contraction, target: Target) -> list[Launch]:
        return _launches(contraction, self, target)


def tilings(contraction: Contraction, target: Target) -> list[TensorCoreTiling]:
    shapes = [(128, 128, 3, 2), (128, 64, 4, 3), (64, 128, 4, 3), (64, 64, 4, 3), (64, 64, 6, 4)]
    shapes += [(128, 256, 4, 2), (128, 128, 5, 3)] * (target.architecture == "sm_90")
    factors = gpu_choice.narrow_factors(contraction)
    assert factors is not None
    return [TensorCoreTiling(*shape, LINE_BYTES // factors[0].dtype.itemsize) for shape in shapes]


def suits(contraction: Contraction, target: Target) -> bool:
    """Whether the contraction can run on tensor cores, and is large enough to gain."""
    lengths = extent(contraction.column), count(contraction.kernel.reduction_axes)
    is_large = min(map(assumed, lengths)) >= FRAGMENT
    return target.kind == "cuda" and is_large and gpu_choice.narrow_factors(contraction) is not None


def _launches(contraction: Contraction, tiling: TensorCoreTiling, target: Target) -> list[Launch]:
    contraction, depth = contraction.with_merged_depth()
    kernel = contraction.kernel
    factors = gpu_choice.narrow_factors(contraction)
    assert factors is not None
    left_maps, left = async_copies.async_operand(
        factors[0], contraction.batch, contraction.row, depth
    )
    right_maps, right = async_copies.async_operand(
        factors[1], contraction.batch, contraction.column, depth
    )

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        thread = threads.thread_id(emitter, tiling.threads)
        point, top, first = locate_tile(contraction, tiling.height, tiling.width, workgroup)
        types = factors[0].dtype, factors[1].dtype
        # A `wgmma` of a signed and an unsigned factor would need a newer driver.
        has_wgmma = target.architecture == "sm_90" and types[0] == types[1]
        matmul = (_WgmmaMatmul if has_wgmma else _MmaMatmul)(emitter, tiling, types, thread)
        shared, base = fragments.allocate_tiles(emitter, tiling.stages * tiling.stage_bytes)
        sums = _main_loop(matmul, base, point, (left, right), (top, first))
        _epilogue(matmul, shared, contraction, point, (top, first), sums)

    total = contraction.reduction
    epilogue = kernel.rewritten(replaced={total: terms.constant(0, total.dtype)})
    reads = [*dict.fromkeys([left.load.buffer, right.load.buffer, *epilogue.reads])]
    workgroup_count = tile_count(contraction, tiling.height, tiling.width)
    maps = [map_launch(each, target) for each in (*left_maps, *right_maps)]
    return [
        *maps,
        Launch(
            workgroup_count, emit, reads, kernel.writes, tiling.threads, tiling.workgroups_per_sm
        ),
    ]


@attrs.frozen
class _MmaMatmul:
    """The tile product by `mma.sync`: each warp takes 32 rows and half of the columns.

    The main loop calls `start` and `complete` for each K tile, and `drain` at the end.
    """

    emitter: KernelEmitter
    tiling: TensorCoreTiling
    types: fragments.FactorTypes
    thread: Size

    def _warp_rows(self) -> tuple[list[Size], Size, int]:
        """The first row of each of the warp's fragments, its first column, and its width."""
        warp, width = self.thread // ptx.WARP, self.tiling.width // 2
        return [warp // 2 * 32, warp // 2 * 32 + FRAGMENT], warp % 2 * width, width

    def coordinates(self) -> list[tuple[Size, Size]]:
        """The row and column in the tile of each of the thread's accumulators."""
        tops, left, width = self._warp_rows()
        within = [
            fragments.accumulator_coordinates(n, self.thread % ptx.WARP) for n in range(width // 2)
        ]
        return [(top + row, left + column) for top in tops for row, column in within]

    def start(self, sums: State, left: SwizzledTile, right: SwizzledTile) -> State:
        return sums

    def complete(self, sums: State, left: SwizzledTile, right: SwizzledTile) -> State:
        (tops, first, width), lane = self._warp_rows(), self.thread % ptx.WARP
        for k in range(0, LINE, FRAGMENT):
            rows = [fragments.load_fragment(self.emitter, left, top, k, lane) for top in tops]
            starts = range(0, width, FRAGMENT)
            columns = [
                fragments.load_fragment(self.emitter, right, first + n, k, lane) for n in starts
            ]
            pairs = enumerate((a, b) for a in rows for b in columns)
            sums = [
                x
                for n, pair in pairs
                for x in fragments.mma(sums[8 * n : 8 * n + 8], *pair, self.types)
            ]
        return sums

    def drain(self, sums: State) -> State:
        return sums


class _WgmmaMatmul(_MmaMatmul):
    """The tile product by asynchronous `wgmma`: each warp takes 16 rows and all columns."""

    def _warp_rows(self) -> tuple[list[Size], Size, int]:
        return [self.thread // ptx.WARP * FRAGMENT], 0, self.tiling.width

    def start(self, sums: State, left: SwizzledTile, right: SwizzledTile) -> State:
        top = self.thread // fragments.WARPGROUP * LINE
        return fragments.start_wgmma(self.emitter, sums, left, top, right, self.types)

    def complete(self, sums: State, left: SwizzledTile, right: SwizzledTile) -> State:
        return fragments.wait_for_wgmma(
            sums, self.tiling.stages - self.tiling.prefetch_distance - 1
        )

    def drain(self, sums: State) -> State:
        return fragments.wait_for_wgmma(sums, 0)


def _main_loop(
    matmul: _MmaMatmul,
    base: Size,
    point: Point,
    operands: Sequence[AsyncOperand],
    origin: Sequence[Size],
) -> State:
    emitter, tiling = matmul.emitter, matmul.tiling

    def starts(k_tile: Size) -> tuple[Size, Size]:
        first = base + k_tile % tiling.stages * tiling.stage_bytes
        return first, first + tiling.height * LINE_BYTES

    def copy(k_tile: Size) -> None:
        parts = zip(operands, starts(k_tile), origin, (tiling.height, tiling.width), strict=True)
        k = k_tile * tiling.tile_k
        for operand, start, first, length in parts:
            operand.copy(emitter, point, start, (first, k), length, matmul.thread, tiling.threads)
        async_copies.commit_copies()

    def step(k_tile: Size, sums: State) -> State:
        tiles = [
            operand.tile(start) for operand, start in zip(operands, starts(k_tile), strict=True)
        ]
        async_copies.wait_for_copies(tiling.prefetch_distance - 1)
        async_copies.share_copies(emitter, with_wgmma=isinstance(matmul, _WgmmaMatmul))
        sums = matmul.start(sums, *tiles)
        copy(k_tile + tiling.prefetch_distance)
        return matmul.complete(sums, *tiles)

    emitter.loops.for_each(0, tiling.prefetch_distance, copy)
    k_tiles = sizes.ceildiv(point.resolve(extent(operands[0].depth)), tiling.tile_k)
    dtype = FLOAT32 if matmul.types[0] in HALVES else INT32
    zeros = [emitter.constant(0, dtype, 1)] * len(matmul.coordinates())
    return matmul.drain(emitter.loops.for_loop(0, k_tiles, zeros, step))


def _epilogue(
    matmul: _MmaMatmul,
    shared: SharedArray,
    contraction: Contraction,
    point: Point,
    origin: tuple[Size, Size],
    sums: State,
) -> None:
    """Passes the accumulators through shared memory, so the epilogue runs on whole vectors."""
    emitter, tiling, width = matmul.emitter, matmul.tiling, matmul.tiling.width
    stride, axes = width + _PADDING, (contraction.row, contraction.column)
    async_copies.wait_for_copies(0)
    threads.barrier(emitter)
    for (row, column), x, y in zip(matmul.coordinates()[::2], sums[::2], sums[1::2], strict=True):
        shared.store(row * stride + column, threads.pack_lanes([x, y]).view(FLOAT32))
    threads.barrier(emitter)

    # Unaligned vectors are stored lane by lane, so they run down a column and consecutive threads
    # coalesce along the row.
    is_along_row = _stores_whole_chunks(contraction)
    per_row = width // CHUNK if is_along_row else width

    def vector(iteration: Size) -> tuple[Size, Size, VectorValue]:
        number = iteration * tiling.threads + matmul.thread
        row, column = number // per_row, number % per_row
        row, column = (row, column * CHUNK) if is_along_row else (row * CHUNK, column)
        found = shared.load(row * stride + column, CHUNK, 1 if is_along_row else stride)
        return origin[0] + row, origin[1] + column, found.view(contraction.reduction.dtype)

    # What differs from row to row, such as a residual, is loaded for several vectors at once.
    loads = terms.loads(contraction.kernel.values, [contraction.reduction])
    streamed = [x for x in loads if {*axes} <= x.variables]
    batch = _EPILOGUE_BATCH if streamed and is_along_row else 1

    def finish(number: Size) -> None:
        found = [vector(number * batch + n) for n in range(batch)]
        points = [point.at({}) for _ in found]
        for (row, column, _), own in zip(found, points, strict=True) if batch > 1 else ():
            first = threads.clamped(emitter, column // CHUNK, extent(axes[1]) // CHUNK) * CHUNK
            at = point.at({axes[0]: threads.clamped(emitter, row, extent(axes[0]))})
            at = at.along(axes[1], first, CHUNK)
            own.known.update({x: emitter.evaluate(x, at) for x in streamed})
        for each, own in zip(found, points, strict=True):
            emit_epilogue(emitter, contraction, own, *each, down=not is_along_row)

    emitter.loops.for_each(0, tiling.height * width // (tiling.threads * CHUNK * batch), finish)


def _stores_whole_chunks(contraction: Contraction) -> bool:
    targets = [store.target for store in contraction.kernel.stores]
    return all(async_copies.is_chunk_aligned(each, contraction.column, CHUNK) for each in targets)
