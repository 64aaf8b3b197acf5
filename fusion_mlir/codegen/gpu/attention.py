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
from fusion_mlir.codegen.gpu.threads import SharedArray, clamped
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.online_softmax import OnlineAttention
from fusion_mlir.kernels.terms import EXP_NONPOSITIVE, Term
from fusion_mlir.targets import Target

# The keys per update of the running maximum, and per tile of shared memory.
_KEYS_PER_STEP, _KEYS_PER_TILE = 4, 32


def workgroup_count(online: OnlineAttention, height: int) -> Size:
    return count(online.qk.batch) * sizes.ceildiv(extent(online.qk.row), height)


def locate_rows(online: OnlineAttention, height: int, workgroup: Size) -> tuple[Point, Size]:
    """A workgroup's point in the batch, and its first query row."""
    down = Symbol("#down", sizes.ceildiv(extent(online.qk.row), height))
    point = Point().within([*online.qk.batch, down], workgroup)
    return point, point.resolve(down.expr) * height


def logits(
    emitter: KernelEmitter, online: OnlineAttention, row: Point, key: Size, scores: VectorValue
) -> list[VectorValue]:
    """The logits of consecutive keys from `key` on: -inf beyond the last key."""
    variable, width = online.qk.column, scores.width
    position = clamped(emitter, key // width, extent(variable) // width) * width
    point = row.along(variable, position, width)
    point.known[online.qk.reduction] = scores
    found = emitter.vector(online.softmax.logit, point).view(online.dtype)
    if sizes.is_less(key, extent(variable)):
        return threads.unpack_lanes(found)
    in_bounds = emitter.indices.nonnegative(extent(variable) - 1 - key, 1)
    return [lanes.select(in_bounds, x, -float("inf")) for x in threads.unpack_lanes(found)]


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


def attention_launch(online: OnlineAttention, target: Target) -> Launch:
    size = 64 if estimate(extent(online.qk.row)) <= 64 else 128
    width, tile_keys = ACCESS_BYTES // online.dtype.itemsize, _KEYS_PER_TILE
    if target.kind != "cuda" or any(length % width for length in online.head_sizes):
        width = 1
    bytes_per_key = sum(online.head_sizes) * online.dtype.itemsize
    while tile_keys * bytes_per_key > threads.max_shared_bytes(target):
        tile_keys //= 2

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        point, top = locate_rows(online, size, workgroup)
        thread = threads.thread_id(emitter, size)
        _QueryThread(emitter, online, point, thread, size, width, tile_keys).emit(top + thread)

    reads = online.reads([online.query, online.key, online.value])
    return Launch(workgroup_count(online, size), emit, reads, online.pv.kernel.writes, size)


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

    def emit(self, query_row: Size) -> None:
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

        def process_tile(tile: Size, state: State) -> State:
            threads.barrier(emitter)  # Other threads may still be reading the previous tile.
            self._stage(keys, online.key, online.depth, depth, tile * tile_keys)
            self._stage(values, online.value, pv.column, features, tile * tile_keys)
            threads.barrier(emitter)

            def process_step(step: Size, state: State) -> State:
                step_keys = [step * _KEYS_PER_STEP + n for n in range(_KEYS_PER_STEP)]
                step_logits = [
                    logits(emitter, online, row, tile * tile_keys + n, score(n))[0]
                    for n in step_keys
                ]
                return self._accumulate(state, step_logits, values, step_keys)

            return emitter.loops.for_loop(0, tile_keys // _KEYS_PER_STEP, state, process_step)

        start = [emitter.constant(n, online.dtype, 1) for n in (online.softmax.max_floor, 0)]
        start += [emitter.constant(0, online.dtype, width)] * (features // width)
        tiles = sizes.ceildiv(extent(qk.column), tile_keys)
        _, total, *sums = emitter.loops.for_loop(0, tiles, start, process_tile)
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
