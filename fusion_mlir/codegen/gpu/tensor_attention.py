"""Attention on CUDA's tensor cores: each warp takes 16 queries through all the keys.

A thread holds parts of two rows. The scores stay in its registers, where they become the left
operand of `P @ V`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import attrs
from iree.compiler import ir

from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import (
    async_copies,
    attention_tiling,
    fragments,
    ptx,
    threads,
)
from fusion_mlir.codegen.gpu.async_copies import AsyncOperand
from fusion_mlir.codegen.gpu.attention_tiling import AttentionTiling
from fusion_mlir.codegen.gpu.fragments import FRAGMENT, LINE, LINE_BYTES, SwizzledTile
from fusion_mlir.codegen.gpu.maps import map_launch
from fusion_mlir.codegen.gpu.tiles import emit_epilogue
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import FLOAT32, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import gpu_choice
from fusion_mlir.kernels.attention_masks import TileMasks
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.online_softmax import OnlineAttention
from fusion_mlir.kernels.terms import Term
from fusion_mlir.targets import Target

_SCORES = LINE // 2  # Per thread, for one tile of keys.


def tensor_attention_launches(
    online: OnlineAttention, halves: Sequence[Term], target: Target
) -> list[Launch]:
    qk = online.qk
    axes = [
        (qk.row, online.depth),
        (qk.column, online.depth),
        (online.pv.column, qk.column),
    ]
    prepared = [
        async_copies.async_operand(x, qk.batch, *pair) for x, pair in zip(halves, axes, strict=True)
    ]
    operands = [operand for _, operand in prepared]
    height = gpu_choice.attention_height(online, target)
    tiling = AttentionTiling.of(online, height, LINE, target)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        point, top = tiling.locate(emitter, workgroup)
        kind = _WgmmaAttention if target.architecture == "sm_90" else _MmaAttention
        matmul = kind(emitter, halves[0].dtype, threads.thread_id(emitter, 2 * height))
        _QueryBlock(emitter, online, matmul, point, top, height, tiling).emit(*operands)

    maps = [map_launch(each, target) for kernels, _ in prepared for each in kernels]
    reads, writes = online.reads([operand.load for operand in operands]), online.pv.kernel.writes
    per_sm = _workgroups_per_sm(online, height, target)
    main = Launch(tiling.workgroup_count, emit, reads, writes, 2 * height, per_sm)
    return [*maps, *tiling.launches(main, target)]


def _workgroups_per_sm(online: OnlineAttention, height: int, target: Target) -> int:
    """With `wgmma`, short heads fit 128 registers. One workgroup's softmax hides another's MMAs."""
    fits = target.architecture == "sm_90" and online.head_sizes[1] <= LINE
    return 256 // height if fits else 0


@attrs.frozen
class _MmaAttention:
    """`Q @ K^T` and `P @ V` by `mma.sync`."""

    emitter: KernelEmitter
    dtype: DType
    thread: Size

    @property
    def types(self) -> fragments.FactorTypes:
        return self.dtype, self.dtype

    def columns(self, features: int) -> int:
        """The accumulator's columns: `features`, rounded up to what the instruction needs."""
        return -(-features // FRAGMENT) * FRAGMENT

    def _add(self, sums: State, left: Sequence[ir.Value], right: SwizzledTile, k: int) -> State:
        lane, added = self.thread % ptx.WARP, list[VectorValue]()
        for first in range(0, len(sums), 8):
            fragment = fragments.load_fragment(self.emitter, right, 2 * first, k, lane)
            added += fragments.mma(sums[first : first + 8], left, fragment, self.types)
        return added

    def start_qk(
        self, queries: Sequence[SwizzledTile], keys: Sequence[SwizzledTile], depth: int
    ) -> State:
        sums: State = [self.emitter.constant(0, FLOAT32, 1)] * _SCORES
        top, lane = self.thread // ptx.WARP * FRAGMENT, self.thread % ptx.WARP
        for part, k in (divmod(first, LINE) for first in range(0, depth, FRAGMENT)):
            left = fragments.load_fragment(self.emitter, queries[part], top, k, lane)
            sums = self._add(sums, left, keys[part], k)
        return sums

    def start_pv(self, sums: State, weights: Sequence[ir.Value], values: SwizzledTile) -> State:
        for step in range(LINE // FRAGMENT):
            sums = self._add(sums, weights[4 * step : 4 * step + 4], values, step * FRAGMENT)
        return sums

    def complete(self, sums: State) -> State:
        return sums


class _WgmmaAttention(_MmaAttention):
    """`Q @ K^T` and `P @ V` by asynchronous `wgmma`."""

    def columns(self, features: int) -> int:
        return -(-features // LINE) * LINE

    def start_qk(
        self, queries: Sequence[SwizzledTile], keys: Sequence[SwizzledTile], depth: int
    ) -> State:
        sums: State = []
        top = self.thread // fragments.WARPGROUP * LINE
        for first, left, right in zip(range(0, depth, LINE), queries, keys, strict=True):
            tile_depth = min(LINE, depth - first)
            sums = fragments.start_wgmma(
                self.emitter, sums or _SCORES, left, top, right, self.types, tile_depth
            )
        return sums

    def start_pv(self, sums: State, weights: Sequence[ir.Value], values: SwizzledTile) -> State:
        return fragments.start_wgmma(self.emitter, sums, weights, 0, values, self.types)

    def complete(self, sums: State) -> State:
        return fragments.wait_for_wgmma(sums, 0)


def _row_of(number: int) -> int:
    """Which of a thread's two rows holds the accumulator of this number."""
    return number // 2 % 2


def _max(x: VectorValue, y: VectorValue) -> VectorValue:
    """Ignores NaN, which is safe: a NaN logit makes its row NaN through its own weight."""
    return ptx.instruction("max.f32 $0, $1, $2;", x, y)


def _weight(logit: VectorValue, row_max: VectorValue) -> VectorValue:
    """`exp(logit - row_max)`. The approximation errs far less than rounding to 16 bits."""
    return ptx.instruction("ex2.approx.ftz.f32 $0, $1;", (logit - row_max) * math.log2(math.e))


@attrs.frozen
class _QueryBlock:
    """One workgroup's `height` queries, from row `top` on."""

    emitter: KernelEmitter
    online: OnlineAttention
    matmul: _MmaAttention
    point: Point
    top: Size
    height: int
    tiling: AttentionTiling

    @property
    def masks(self) -> TileMasks | None:
        return self.tiling.masks

    def _coordinates(self, number: int) -> tuple[Size, Size]:
        thread = self.matmul.thread
        row, column = fragments.accumulator_coordinates(number, thread % ptx.WARP)
        return self.top + thread // ptx.WARP * FRAGMENT + row, column

    def _reduce_row(self, x: VectorValue, combine: threads.Combine) -> VectorValue:
        """An all-reduce over the four threads that hold a row."""
        for distance in (1, 2):
            x = combine(x, ptx.shuffle(x, distance))
        return x

    def emit(self, query: AsyncOperand, key: AsyncOperand, value: AsyncOperand) -> None:
        emitter, online, matmul = self.emitter, self.online, self.matmul
        depth, features = online.head_sizes
        k_starts, width = range(0, depth, LINE), -(-features // LINE) * LINE
        query_bytes, key_bytes = (len(k_starts) * n * LINE_BYTES for n in (self.height, LINE))
        stage_bytes = key_bytes + width * LINE_BYTES
        stages = 3 if max(depth, features) <= LINE else 2
        _, base = fragments.allocate_tiles(emitter, query_bytes + stages * stage_bytes)
        queries = [query.tile(base + k * self.height * 2) for k in k_starts]

        def tiles(key_tile: Size) -> tuple[list[SwizzledTile], SwizzledTile]:
            first = base + query_bytes + key_tile % stages * stage_bytes
            keys = [key.tile(first + k * LINE_BYTES) for k in k_starts]
            return keys, value.tile(first + key_bytes)

        def fill(
            operand: AsyncOperand, tile: SwizzledTile, origin: tuple[Size, Size], length: int
        ) -> None:
            operand.copy(
                emitter, self.point, tile.start, origin, length, matmul.thread, 2 * self.height
            )

        def copy(key_tile: Size) -> None:
            keys, values = tiles(key_tile)
            for k, tile in zip(k_starts, keys, strict=True):
                fill(key, tile, (key_tile * LINE, k), LINE)
            fill(value, values, (0, key_tile * LINE), width)
            async_copies.commit_copies()

        def step(key_tile: Size, state: State) -> State:
            keys, values = tiles(key_tile)
            # Loaded this early, the flag arrives while the scores are computed.
            has_hidden = self._has_hidden(key_tile)
            async_copies.wait_for_copies(stages - 2)
            async_copies.share_copies(emitter, with_wgmma=isinstance(matmul, _WgmmaAttention))
            scores = matmul.start_qk(queries, keys, depth)
            copy(key_tile + stages - 1)
            logits = self._masked_logits(key_tile * LINE, matmul.complete(scores), has_hidden)
            return self._accumulate(state, logits, values)

        for k, tile in zip(k_starts, queries, strict=True):
            fill(query, tile, (self.top, k), self.height)
        span = self.tiling.key_tiles(emitter, self.point, 2 * self.height)
        emitter.loops.for_each(0, stages - 1, lambda number: copy(span[0] + number))
        start = [emitter.constant(online.softmax.max_floor, FLOAT32, 1)] * 2
        start += [emitter.constant(0, FLOAT32, 1)] * (2 + matmul.columns(features) // 2)
        state = emitter.loops.for_loop(*span, start, step)
        async_copies.wait_for_copies(0)
        totals = [self._reduce_row(total, VectorValue.__add__) for total in state[2:4]]
        sums = state[4 : 4 + -(-features // 8) * 4]
        whole = functools.partial(self._finish, totals, sums)
        part = functools.partial(self._store_part, state[:2], totals, sums)
        self.tiling.finish(emitter, whole, part)

    def _has_hidden(self, key_tile: Size) -> VectorValue | None:
        if self.masks is None:
            return None
        tile = self.point.at({self.masks.key_tile: key_tile})
        is_unknown = self.emitter.indices.nonnegative(-self.masks.is_used, 1)
        return self.emitter.evaluate(self.masks.has_hidden, tile) | is_unknown

    def _masked_logits(self, first: Size, scores: State, has_hidden: VectorValue | None) -> State:
        """Only the tiles that need them pay for the mask, and for the end of the keys."""
        emitter, online = self.emitter, self.online
        with_mask = functools.partial(self._logits, online.softmax.logit, first)

        def up_to_end(logits: State) -> State:
            keys = (first + self._coordinates(n)[1] for n in range(len(logits)))
            hide = functools.partial(attention_tiling.hidden_beyond_end, emitter, online)
            return list(map(hide, keys, logits))

        if self.masks is None or has_hidden is None:
            logits = with_mask(scores)
        else:
            without_mask = functools.partial(self._logits, self.masks.unmasked_logit, first)
            logits = emitter.loops.if_then(has_hidden.value, scores, with_mask)
            logits = emitter.loops.if_then((~has_hidden).value, logits, without_mask)
        return emitter.loops.if_positive(first + LINE - extent(online.qk.column), logits, up_to_end)

    def _logits(self, logit: Term, first: Size, scores: State) -> State:
        emitter, qk, found = self.emitter, self.online.qk, []
        positions = (
            threads.clamped(emitter, self._coordinates(n)[0], extent(qk.row)) for n in (0, 2)
        )
        rows = [self.point.at({qk.row: position}) for position in positions]
        # 16-bit arithmetic takes two neighbours in one instruction.
        width = 1 if sizes.exact_quotient(extent(qk.column), 2) is None else 2
        for n in range(0, len(scores), width):
            run = scores[n] if width == 1 else threads.pack_lanes(scores[n : n + 2])
            key = first + self._coordinates(n)[1]
            found += attention_tiling.logits(
                emitter, self.online, logit, rows[_row_of(n)], key, run
            )
        return found

    def _accumulate(self, state: State, logits: State, values: SwizzledTile) -> State:
        """One online-softmax update of two row maxima, two partial row sums, and the output."""
        old_maxima, totals, sums = state[:2], state[2:4], state[4:]

        def by_row(numbers: State) -> list[State]:
            return [[x for n, x in enumerate(numbers) if _row_of(n) == row] for row in (0, 1)]

        maxima = [
            self._reduce_row(functools.reduce(_max, row, old), _max)
            for row, old in zip(by_row(logits), old_maxima, strict=True)
        ]
        rescales = list(map(_weight, old_maxima, maxima))
        weights = [_weight(x, maxima[_row_of(n)]) for n, x in enumerate(logits)]
        sums = [x * rescales[_row_of(n)] for n, x in enumerate(sums)]
        sums = self.matmul.start_pv(
            sums, fragments.as_left_fragments(weights, self.matmul.dtype), values
        )
        added = (functools.reduce(VectorValue.__add__, row) for row in by_row(weights))
        totals = list(map(self.emitter.arithmetic.multiply_add, totals, rescales, added))
        return [*maxima, *totals, *self.matmul.complete(sums)]

    def _store_part(self, maxima: State, totals: State, sums: State) -> None:
        for row, statistics in enumerate(zip(maxima, totals, strict=True)):
            outputs = [
                (self._coordinates(n)[1], x) for n, x in enumerate(sums) if _row_of(n) == row
            ]
            position = self._coordinates(2 * row)[0]
            self.tiling.store_part(self.emitter, self.point, position, statistics, outputs)

    def _finish(self, totals: State, sums: State) -> None:
        emitter, online = self.emitter, self.online
        scales = [
            1 / attention_tiling.softmax_denominator(emitter, online, total) for total in totals
        ]
        for n in range(0, len(sums), 2):
            pair = threads.pack_lanes([x * scales[_row_of(n)] for x in sums[n : n + 2]])
            emit_epilogue(emitter, online.pv, self.point, *self._coordinates(n), pair)
