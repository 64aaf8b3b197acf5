"""The attention schedule: one query per thread, with keys and values in shared memory.

It uses an online softmax: when a row's maximum rises, the accumulators are rescaled.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.attention_tiling import (
    AttentionTiling,
    hidden_beyond_end,
    logits,
    softmax_denominator,
)
from fusion_mlir.codegen.gpu.memory import ACCESS_BYTES
from fusion_mlir.codegen.gpu.threads import SharedArray, clamped
from fusion_mlir.codegen.gpu.tiles import emit_epilogue
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import gpu_choice
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.online_softmax import OnlineAttention
from fusion_mlir.kernels.terms import EXP_NONPOSITIVE, Term
from fusion_mlir.targets import Target

# The keys per update of the running maximum, and per tile of shared memory.
_KEYS_PER_STEP, _KEYS_PER_TILE = 4, 32


def attention_launches(online: OnlineAttention, target: Target) -> list[Launch]:
    size = gpu_choice.attention_height(online, target)
    width, tile_keys = ACCESS_BYTES // online.dtype.itemsize, _KEYS_PER_TILE
    if target.kind != "cuda" or any(length % width for length in online.head_sizes):
        width = 1
    bytes_per_key = sum(online.head_sizes) * online.dtype.itemsize
    # The rest is for the threads' search for the tiles that they need.
    while tile_keys * bytes_per_key > threads.max_shared_bytes(target) - 8 * size:
        tile_keys //= 2
    tiling = AttentionTiling.of(online, size, tile_keys, target)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        point, top = tiling.locate(emitter, workgroup)
        thread = threads.thread_id(emitter, size)
        query = _QueryThread(emitter, tiling, point, thread, width)
        query.emit(top + thread, *tiling.key_tiles(emitter, point, size))

    reads, writes = online.reads([online.query, online.key, online.value]), online.pv.kernel.writes
    return tiling.launches(Launch(tiling.workgroup_count, emit, reads, writes, size), target)


@attrs.frozen
class _QueryThread:
    """A thread holds its query and its output as vectors of `width` lanes."""

    emitter: KernelEmitter
    tiling: AttentionTiling
    point: Point
    thread: Size
    width: int

    def emit(self, query_row: Size, first_tile: Size, stop_tile: Size) -> None:
        emitter, width = self.emitter, self.width
        online, tile_keys = self.tiling.online, self.tiling.tile_keys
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
        row_max, total, *sums = emitter.loops.for_loop(first_tile, stop_tile, start, process_tile)

        def finish_whole() -> None:
            denominator = emitter.splat(softmax_denominator(emitter, online, total), width)

            def finish(vector: Size, sums: State) -> State:
                output = emitter.apply("div", sums[0], denominator)
                column = vector * width
                emit_epilogue(emitter, pv, self.point, query_row, column, output)
                return [*sums[1:], sums[-1]]

            emitter.loops.for_loop(0, len(sums), sums, finish)

        def finish_part() -> None:
            outputs = list(enumerate(x for each in sums for x in threads.unpack_lanes(each)))
            self.tiling.store_part(emitter, self.point, query_row, [row_max, total], outputs)

        self.tiling.finish(emitter, finish_whole, finish_part)

    def _dot(self, left: Sequence[VectorValue], right: Sequence[VectorValue]) -> VectorValue:
        total = left[0] * right[0]
        for x, y in zip(left[1:], right[1:], strict=True):
            total = self.emitter.arithmetic.multiply_add(x, y, total)
        return total

    def _stage(
        self, shared: SharedArray, term: Term, inner: Symbol, length: int, first: Size
    ) -> None:
        """Copies a tile of keys or values to shared memory, with zeros beyond the last key."""
        emitter, variable, found = self.emitter, self.tiling.online.qk.column, {}
        elements = self.tiling.tile_keys * length
        for start in range(0, elements, self.tiling.height):
            position = (start + self.thread) % elements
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
        emitter, width, (_, features) = self.emitter, self.width, self.tiling.online.head_sizes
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
