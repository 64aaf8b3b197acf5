"""Attention on CUDA's tensor cores: each warp takes a strip of queries through all the keys.

A thread holds parts of two rows. The scores stay in its registers, where they become the left
factor of the second product.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import attrs
from iree.compiler import ir

from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import attention, contractions, feeds, fragments, ptx, threads
from fusion_mlir.codegen.gpu.feeds import Feed
from fusion_mlir.codegen.gpu.fragments import LINE, LINE_BYTES, STEP, SwizzledTile
from fusion_mlir.codegen.gpu.maps import map_launch
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import FLOAT32, INT32, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels.indices import estimate, extent
from fusion_mlir.kernels.online_softmax import OnlineAttention
from fusion_mlir.kernels.terms import Term
from fusion_mlir.targets import Target

_HEIGHT = 128
_SCORES = LINE // 2  # Of a thread, for one slab of keys.


def tensor_attention_launches(
    online: OnlineAttention, halves: Sequence[Term], target: Target
) -> list[Launch]:
    scoring = online.scoring
    axes = [
        (scoring.row, online.depth),
        (scoring.column, online.depth),
        (online.mixing.column, scoring.column),
    ]
    fed = [feeds.feed_for(x, scoring.batch, *pair) for x, pair in zip(halves, axes, strict=True)]
    sides = [feed for _, feed in fed]
    height = LINE if estimate(extent(scoring.row)) <= LINE else _HEIGHT

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        point, top = attention.locate_rows(online, height, workgroup)
        kind = _WgmmaAttention if target.architecture == "sm_90" else _MmaAttention
        cores = kind(emitter, halves[0].dtype, threads.thread_number(emitter, 2 * height))
        _Strip(emitter, online, cores, point, top, height).emit(*sides)

    maps = [map_launch(each, target) for kernels, _ in fed for each in kernels]
    reads, writes = online.reads([feed.load for feed in sides]), online.mixing.kernel.writes
    return [
        *maps,
        Launch(attention.workgroup_count(online, height), emit, reads, writes, 2 * height),
    ]


@attrs.frozen
class _MmaAttention:
    """The two products by `mma.sync`."""

    emitter: KernelEmitter
    dtype: DType
    thread: Size

    def columns(self, features: int) -> int:
        """How many are summed, for a result of this width."""
        return -(-features // STEP) * STEP

    def publish(self) -> None:
        threads.barrier(self.emitter)

    def _add(self, sums: State, left: Sequence[ir.Value], right: SwizzledTile, layer: int) -> State:
        lane, added = self.thread % ptx.WARP, list[VectorValue]()
        for first in range(0, len(sums), 8):
            square = fragments.load_square(self.emitter, right, 2 * first, layer, lane)
            added += fragments.multiply_squares(sums[first : first + 8], left, square, self.dtype)
        return added

    def start_scores(
        self, queries: Sequence[SwizzledTile], keys: Sequence[SwizzledTile], depth: int
    ) -> State:
        sums: State = [self.emitter.constant(0, FLOAT32, 1)] * _SCORES
        top, lane = self.thread // ptx.WARP * STEP, self.thread % ptx.WARP
        for part, layer in (divmod(first, LINE) for first in range(0, depth, STEP)):
            left = fragments.load_square(self.emitter, queries[part], top, layer, lane)
            sums = self._add(sums, left, keys[part], layer)
        return sums

    def start_mix(self, sums: State, weights: Sequence[ir.Value], values: SwizzledTile) -> State:
        for step in range(LINE // STEP):
            sums = self._add(sums, weights[4 * step : 4 * step + 4], values, step * STEP)
        return sums

    def complete(self, sums: State) -> State:
        return sums


class _WgmmaAttention(_MmaAttention):
    """The two products by `wgmma`."""

    def columns(self, features: int) -> int:
        return -(-features // LINE) * LINE

    def publish(self) -> None:
        ptx.assembly("fence.proxy.async.shared::cta;")
        threads.barrier(self.emitter)

    def start_scores(
        self, queries: Sequence[SwizzledTile], keys: Sequence[SwizzledTile], depth: int
    ) -> State:
        sums: State = []
        top = self.thread // fragments.WARPGROUP * LINE
        for first, left, right in zip(range(0, depth, LINE), queries, keys, strict=True):
            layers = min(LINE, depth - first)
            sums = fragments.start_product(
                self.emitter, sums or _SCORES, left, top, right, self.dtype, layers
            )
        return sums

    def start_mix(self, sums: State, weights: Sequence[ir.Value], values: SwizzledTile) -> State:
        return fragments.start_product(self.emitter, sums, weights, 0, values, self.dtype)

    def complete(self, sums: State) -> State:
        return fragments.await_products(sums, 0)


def _row_of(number: int) -> int:
    """In which of a thread's two rows one of its sums lies."""
    return number // 2 % 2


def _larger(x: VectorValue, y: VectorValue) -> VectorValue:
    """A NaN need not become the peak: its own weight spoils the row."""
    return ptx.instruction("max.f32 $0, $1, $2;", x, y)


def _weight(logit: VectorValue, peak: VectorValue) -> VectorValue:
    """The instruction's error is far below that of rounding the weight to 16 bits."""
    return ptx.instruction("ex2.approx.ftz.f32 $0, $1;", (logit - peak) * math.log2(math.e))


@attrs.frozen
class _Strip:
    emitter: KernelEmitter
    online: OnlineAttention
    cores: _MmaAttention
    point: Point
    top: Size
    height: int

    def _place(self, number: int) -> tuple[Size, Size]:
        thread = self.cores.thread
        row, column = fragments.place_of_sum(number, thread % ptx.WARP)
        return self.top + thread // ptx.WARP * STEP + row, column

    def _across_row(self, x: VectorValue, join: threads.Join) -> VectorValue:
        for distance in (1, 2):
            x = join(x, ptx.shuffle(x, "bfly", self.emitter.constant(distance, INT32, 1), ptx.WARP))
        return x

    def emit(self, query: Feed, key: Feed, value: Feed) -> None:
        emitter, online, cores = self.emitter, self.online, self.cores
        depth, features = online.head_sizes
        layers, width = range(0, depth, LINE), -(-features // LINE) * LINE
        query_bytes, key_bytes = (len(layers) * n * LINE_BYTES for n in (self.height, LINE))
        stage_bytes = key_bytes + width * LINE_BYTES
        stages = 3 if max(depth, features) <= LINE else 2
        _, base = fragments.tile_space(emitter, query_bytes + stages * stage_bytes)
        queries = [query.tile(base + layer * self.height * 2) for layer in layers]

        def tiles(slab: Size) -> tuple[list[SwizzledTile], SwizzledTile]:
            first = base + query_bytes + slab % stages * stage_bytes
            return [key.tile(first + n * LINE_BYTES) for n in layers], value.tile(first + key_bytes)

        def fill(feed: Feed, tile: SwizzledTile, corner: tuple[Size, Size], length: int) -> None:
            feed.copy(
                emitter, self.point, tile.start, corner, length, cores.thread, 2 * self.height
            )

        def copy(slab: Size) -> None:
            keys, values = tiles(slab)
            for layer, tile in zip(layers, keys, strict=True):
                fill(key, tile, (slab * LINE, layer), LINE)
            fill(value, values, (0, slab * LINE), width)
            feeds.end_copies()

        def step(slab: Size, state: State) -> State:
            keys, values = tiles(slab)
            feeds.await_copies(stages - 2)
            cores.publish()
            scores = cores.start_scores(queries, keys, depth)
            copy(slab + stages - 1)
            return self._mix(state, self._logits(slab * LINE, cores.complete(scores)), values)

        for layer, tile in zip(layers, queries, strict=True):
            fill(query, tile, (self.top, layer), self.height)
        emitter.loops.for_each(0, stages - 1, copy)
        start = [emitter.constant(online.softmax.least_peak, FLOAT32, 1)] * 2
        start += [emitter.constant(0, FLOAT32, 1)] * (2 + cores.columns(features) // 2)
        state = emitter.loops.for_loop(
            0, sizes.ceildiv(extent(online.scoring.column), LINE), start, step
        )
        feeds.await_copies(0)
        self._finish(state[2:4], state[4 : 4 + -(-features // 8) * 4])

    def _logits(self, first: Size, scores: State) -> State:
        emitter, scoring, found = self.emitter, self.online.scoring, []
        places = (threads.clamped(emitter, self._place(n)[0], extent(scoring.row)) for n in (0, 2))
        rows = [self.point.at({scoring.row: place}) for place in places]
        # 16-bit arithmetic takes two neighbours in one instruction.
        width = 1 if sizes.exact_quotient(extent(scoring.column), 2) is None else 2
        for n in range(0, len(scores), width):
            run = scores[n] if width == 1 else fragments.paired(*scores[n : n + 2])
            key = first + self._place(n)[1]
            found += attention.logits(emitter, self.online, rows[_row_of(n)], key, run)
        return found

    def _mix(self, state: State, logits: State, values: SwizzledTile) -> State:
        """The state is the peak of each row, the thread's share of each total, and the sums."""
        old_peaks, totals, sums = state[:2], state[2:4], state[4:]

        def by_row(numbers: State) -> list[State]:
            return [[x for n, x in enumerate(numbers) if _row_of(n) == row] for row in (0, 1)]

        peaks = [
            self._across_row(functools.reduce(_larger, row, old), _larger)
            for row, old in zip(by_row(logits), old_peaks, strict=True)
        ]
        shrinks = list(map(_weight, old_peaks, peaks))
        weights = [_weight(x, peaks[_row_of(n)]) for n, x in enumerate(logits)]
        sums = [x * shrinks[_row_of(n)] for n, x in enumerate(sums)]
        sums = self.cores.start_mix(sums, fragments.as_factor(weights, self.cores.dtype), values)
        added = (functools.reduce(VectorValue.__add__, row) for row in by_row(weights))
        totals = list(map(self.emitter.arithmetic.multiply_add, totals, shrinks, added))
        return [*peaks, *totals, *self.cores.complete(sums)]

    def _finish(self, totals: State, sums: State) -> None:
        emitter, online = self.emitter, self.online
        whole = (self._across_row(total, VectorValue.__add__) for total in totals)
        scales = [1 / attention.divisor(emitter, online, total) for total in whole]
        for n in range(0, len(sums), 2):
            pair = fragments.paired(*(x * scales[_row_of(n)] for x in sums[n : n + 2]))
            contractions.finish_vector(emitter, online.mixing, self.point, *self._place(n), pair)
