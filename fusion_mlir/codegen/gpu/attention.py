"""The attention schedule: one query per thread, with keys and values in shared memory.

It uses an online softmax: when a row's maximum rises, the accumulators are rescaled.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import contractions, threads
from fusion_mlir.codegen.gpu.memory import ACCESS_BYTES
from fusion_mlir.codegen.gpu.reductions import reduction_launches
from fusion_mlir.codegen.gpu.threads import SharedArray, TeamLayout, TeamMember, clamped
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import INT32
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import gpu_choice
from fusion_mlir.kernels.attention_masks import TileMasks, tile_masks
from fusion_mlir.kernels.gpu_model import assumed, model_of
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.online_softmax import OnlineAttention
from fusion_mlir.kernels.terms import EXP_NONPOSITIVE, Term
from fusion_mlir.targets import Target

# The keys per update of the running maximum, and per tile of shared memory.
_KEYS_PER_STEP, _KEYS_PER_TILE = 4, 32
# Finding the hidden tiles takes two launches. It pays with this many keys, and this many times a
# launch's overhead in work.
_MIN_KEYS_TO_SKIP, _MIN_LAUNCHES_TO_SKIP = 256, 6


def workgroup_count(online: OnlineAttention, height: int) -> Size:
    return count(online.qk.batch) * sizes.ceildiv(extent(online.qk.row), height)


def locate_rows(online: OnlineAttention, height: int, workgroup: Size) -> tuple[Point, Size]:
    """A workgroup's point in the batch, and its first query row.

    The last rows come first, since under a causal mask they have the most work.
    """
    down = Symbol("#down", sizes.ceildiv(extent(online.qk.row), height))
    point = Point().within([*online.qk.batch, down], workgroup)
    return point, point.resolve(extent(down) - 1 - down.expr) * height


def useful_masks(
    online: OnlineAttention, height: int, tile_keys: int, target: Target
) -> tuple[list[Launch], TileMasks | None]:
    """The launches that find the hidden tiles, if skipping those is likely to gain."""
    overhead = _MIN_LAUNCHES_TO_SKIP * model_of(target).launch_us
    if (
        assumed(extent(online.qk.column)) < _MIN_KEYS_TO_SKIP
        or gpu_choice.fused_attention_time(online, height, target) < overhead
        or (masks := tile_masks(online, height, tile_keys)) is None
    ):
        return [], None
    each = (reduction_launches(kernel, target, may_split=False) for kernel in masks.kernels)
    return [launch for launches in each for launch in launches], masks


def needed_tiles(
    emitter: KernelEmitter, masks: TileMasks, rows: Point, size: int
) -> tuple[Size, Size]:
    """The first tile of keys that `rows` need, and the one after the last."""
    teams, tiles = TeamLayout(size, 1, along_rows=True), extent(masks.key_tile)
    member = TeamMember(emitter, teams, emitter.arithmetic.machine.target)

    def widest(first: State, second: State) -> State:
        return [lanes.at_most(first[0], second[0]), lanes.at_least(first[1], second[1])]

    def look(number: Size, span: State) -> State:
        tile = clamped(emitter, number * size + member.rank, tiles)
        is_needed = emitter.evaluate(masks.is_needed, rows.at({masks.key_tile: tile}))
        own = emitter.indices.integers(tile, 1, INT32)
        wider = widest(span, [own, own + 1])
        return [lanes.select(is_needed, *pair) for pair in zip(wider, span, strict=True)]

    empty = [emitter.indices.integers(n, 1, INT32) for n in (tiles, 0)]
    span = emitter.loops.for_loop(0, sizes.ceildiv(tiles, size), empty, look)
    first, stop = (emitter.indices.name(x, tiles + 1) for x in member.reduce(span, widest))
    return first, stop


def logits(
    emitter: KernelEmitter,
    online: OnlineAttention,
    logit: Term,
    row: Point,
    key: Size,
    scores: VectorValue,
) -> list[VectorValue]:
    """`logit` for consecutive keys from `key` on. Beyond the last key it means nothing."""
    variable, width = online.qk.column, scores.width
    position = clamped(emitter, key // width, extent(variable) // width) * width
    point = row.along(variable, position, width)
    point.known[online.qk.reduction] = scores
    return threads.unpack_lanes(emitter.vector(logit, point).view(online.dtype))


def hidden_beyond_end(
    emitter: KernelEmitter, online: OnlineAttention, key: Size, logit: VectorValue
) -> VectorValue:
    if sizes.is_less(key, keys := extent(online.qk.column)):
        return logit
    return lanes.select(emitter.indices.nonnegative(keys - 1 - key, 1), logit, -float("inf"))


def softmax_denominator(
    emitter: KernelEmitter, online: OnlineAttention, total: VectorValue
) -> VectorValue:
    """The row's sum, clamped to its floor; or 1 if there are no keys."""
    if online.softmax.sum_floor > 0:
        total = lanes.at_least(total, online.softmax.sum_floor)
    keys = extent(online.qk.column)
    if sizes.is_less(0, keys):
        return total
    return lanes.select(emitter.indices.nonnegative(keys - 1, 1), total, 1)


def attention_launches(online: OnlineAttention, target: Target) -> list[Launch]:
    size = gpu_choice.attention_height(online, target)
    width, tile_keys = ACCESS_BYTES // online.dtype.itemsize, _KEYS_PER_TILE
    if target.kind != "cuda" or any(length % width for length in online.head_sizes):
        width = 1
    bytes_per_key = sum(online.head_sizes) * online.dtype.itemsize
    # The rest is for the exchange in `needed_tiles`.
    while tile_keys * bytes_per_key > threads.max_shared_bytes(target) - 8 * size:
        tile_keys //= 2
    finding, masks = useful_masks(online, size, tile_keys, target)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        point, top = locate_rows(online, size, workgroup)
        thread = threads.thread_id(emitter, size)
        span: tuple[Size, Size] = 0, sizes.ceildiv(extent(online.qk.column), tile_keys)
        if masks:
            span = needed_tiles(emitter, masks, point.at({masks.row_tile: top // size}), size)
        query = _QueryThread(emitter, online, point, thread, size, width, tile_keys)
        query.emit(top + thread, *span)

    reads = online.reads([online.query, online.key, online.value]) + (
        masks.buffers if masks else []
    )
    return [
        *finding,
        Launch(workgroup_count(online, size), emit, reads, online.pv.kernel.writes, size),
    ]


@attrs.frozen
class _QueryThread:
    """One of `size` threads. It holds its query and its output as vectors of `width` lanes."""

    emitter: KernelEmitter
    online: OnlineAttention
    point: Point
    thread: Size
    size: int
    width: int
    tile_keys: int

    def emit(self, query_row: Size, first_tile: Size, stop_tile: Size) -> None:
        emitter, online, width, tile_keys = self.emitter, self.online, self.width, self.tile_keys
        qk, pv, (depth, features) = online.qk, online.pv, online.head_sizes
        row = self.point.at({qk.row: clamped(emitter, query_row, extent(qk.row))})
        offsets = range(0, depth, width)
        query = [emitter.vector(online.query, row.along(online.depth, n, width)) for n in offsets]
        keys, values = (
            SharedArray.allocate(emitter, online.dtype, tile_keys * n) for n in (depth, features)
        )

        def score(key: Size) -> VectorValue:
            parts = [keys.load(key * depth + n, width) for n in offsets]
            return functools.reduce(
                VectorValue.__add__, threads.unpack_lanes(self._dot(query, parts))
            )

        def logit(key: Size, score: VectorValue) -> VectorValue:
            [found] = logits(emitter, online, online.softmax.logit, row, key, score)
            return hidden_beyond_end(emitter, online, key, found)

        def process_tile(tile: Size, state: State) -> State:
            threads.barrier(emitter)  # Other threads may still be reading the previous tile.
            self._stage(keys, online.key, online.depth, depth, tile * tile_keys)
            self._stage(values, online.value, pv.column, features, tile * tile_keys)
            threads.barrier(emitter)

            def process_step(step: Size, state: State) -> State:
                step_keys = [step * _KEYS_PER_STEP + n for n in range(_KEYS_PER_STEP)]
                step_logits = [logit(tile * tile_keys + n, score(n)) for n in step_keys]
                return self._accumulate(state, step_logits, values, step_keys)

            return emitter.loops.for_loop(0, tile_keys // _KEYS_PER_STEP, state, process_step)

        start = [emitter.constant(n, online.dtype, 1) for n in (online.softmax.max_floor, 0)]
        start += [emitter.constant(0, online.dtype, width)] * (features // width)
        _, total, *sums = emitter.loops.for_loop(first_tile, stop_tile, start, process_tile)
        total = emitter.splat(softmax_denominator(emitter, online, total), width)

        def finish(vector: Size, sums: State) -> State:
            output = emitter.apply("div", sums[0], total)
            contractions.emit_epilogue(emitter, pv, self.point, query_row, vector * width, output)
            return [*sums[1:], sums[-1]]

        emitter.loops.for_loop(0, len(sums), sums, finish)

    def _dot(self, left: Sequence[VectorValue], right: Sequence[VectorValue]) -> VectorValue:
        total = left[0] * right[0]
        for x, y in zip(left[1:], right[1:], strict=True):
            total = self.emitter.arithmetic.multiply_add(x, y, total)
        return total

    def _stage(
        self, shared: SharedArray, term: Term, inner: Symbol, length: int, first: Size
    ) -> None:
        """Copies a tile of keys or values to shared memory, with zeros beyond the last key."""
        emitter, variable, found = self.emitter, self.online.qk.column, {}
        for start in range(0, self.tile_keys * length, self.size):
            position = (start + self.thread) % (self.tile_keys * length)
            key = first + position // length
            at = {variable: clamped(emitter, key, extent(variable)), inner: position % length}
            in_bounds = emitter.indices.nonnegative(extent(variable) - 1 - key, 1)
            found[position] = lanes.select(in_bounds, emitter.evaluate(term, self.point.at(at)), 0)
        for position, x in found.items():
            shared.store(position, x)

    def _accumulate(
        self, state: State, step_logits: State, values: SharedArray, keys: Sequence[Size]
    ) -> State:
        """One online-softmax update. The state is the row's maximum, its sum, and the output."""
        emitter, width, (_, features) = self.emitter, self.width, self.online.head_sizes
        old_max, total, *sums = state
        row_max = functools.reduce(lanes.at_least, step_logits, old_max)
        rescale, *weights = (
            emitter.apply(EXP_NONPOSITIVE, emitter.apply("sub", x, row_max))
            for x in (old_max, *step_logits)
        )
        add = emitter.arithmetic.multiply_add
        total = add(total, rescale, functools.reduce(VectorValue.__add__, weights))
        rescale, *weights = (lanes.splat(x, width) for x in (rescale, *weights))
        parts = (
            self._dot(weights, [values.load(key * features + n, width) for key in keys])
            for n in range(0, features, width)
        )
        return [
            row_max,
            total,
            *(add(x, rescale, part) for x, part in zip(sums, parts, strict=True)),
        ]
