"""What both attention schedules share: a workgroup's queries and keys, and their masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.reductions import reduction_launches
from fusion_mlir.codegen.gpu.threads import TeamLayout, TeamMember, clamped
from fusion_mlir.codegen.host.launches import Launch, only_if
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import INT32
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import gpu_choice
from fusion_mlir.kernels.attention_masks import TileMasks, tile_masks
from fusion_mlir.kernels.gpu_model import assumed, model_of
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.online_softmax import KeyParts, OnlineAttention, split_keys
from fusion_mlir.kernels.terms import Load, Term
from fusion_mlir.targets import Target

# Finding the hidden tiles takes two launches. It pays with this many keys, and this many times a
# launch's overhead in work.
_MIN_KEYS_TO_SKIP, _MIN_LAUNCHES_TO_SKIP = 256, 6


@attrs.frozen
class AttentionTiling:
    """A workgroup takes `height` queries, and one of `parts` of the keys that they need."""

    online: OnlineAttention
    height: int
    tile_keys: int
    masks: TileMasks | None
    parts: Size
    split: KeyParts | None

    @staticmethod
    def of(online: OnlineAttention, height: int, tile_keys: int, target: Target) -> AttentionTiling:
        masks = _useful_masks(online, height, tile_keys, target)
        parts = gpu_choice.key_parts(online, height, target)
        split = None if parts == 1 else split_keys(online, parts * sizes.is_above(parts, 1))
        return AttentionTiling(online, height, tile_keys, masks, parts, split)

    def launches(self, main: Launch, target: Target) -> list[Launch]:
        """`main`, after the launches that find hidden tiles and before that which merges parts."""
        masks, split = self.masks, self.split

        def reducing(kernel: Kernel, is_needed: Size) -> list[Launch]:
            return only_if(is_needed, reduction_launches(kernel, target, may_split=False))

        before = (
            [x for each in masks.kernels for x in reducing(each, masks.is_used)] if masks else []
        )
        after = reducing(split.merge, sizes.is_above(self.parts, 1)) if split else []
        reads = [*main.reads, *(masks.buffers if masks else ())]
        writes = [*main.writes, *(split.buffers if split else ())]
        return [*before, attrs.evolve(main, reads=reads, writes=writes), *after]

    @property
    def workgroup_count(self) -> Size:
        return self.parts * gpu_choice.attention_workgroups(self.online, self.height)

    def locate(self, emitter: KernelEmitter, workgroup: Size) -> tuple[Point, Size]:
        """A workgroup's point in the batch, and its first query row.

        The last rows come first, since under a causal mask they have the most work.
        """
        qk, point = self.online.qk, Point()
        down = Symbol("#down", sizes.ceildiv(extent(qk.row), self.height))
        if self.split:
            loops, each = emitter.loops, gpu_choice.attention_workgroups(self.online, self.height)
            point = point.at({self.split.part: loops.named(workgroup // each)})
            workgroup = loops.name(loops.index(workgroup % each), each)
        point = point.within([*qk.batch, down], workgroup)
        tile = point.resolve(extent(down) - 1 - down.expr)
        return point.at({self.masks.row_tile: tile} if self.masks else {}), tile * self.height

    def key_tiles(self, emitter: KernelEmitter, point: Point, size: int) -> tuple[Size, Size]:
        """The first tile of keys for a workgroup of `size` threads, and the one after its last."""
        tiles = sizes.ceildiv(extent(self.online.qk.column), self.tile_keys)
        first, stop = _needed_tiles(emitter, self.masks, point, size) if self.masks else (0, tiles)
        if self.split is None:
            return first, stop
        loops = emitter.loops
        length, parts = loops.named(sizes.maximum(stop - first, 0)), loops.named(self.parts)
        part = point.bindings[self.split.part]
        first, stop = (loops.index(first + (part + n) * length // parts) for n in (0, 1))
        return loops.name(first, tiles + 1), loops.name(stop, tiles + 1)

    def finish(
        self, emitter: KernelEmitter, whole: Callable[[], None], part: Callable[[], None]
    ) -> None:
        emitter.loops.when_positive(2 - self.parts, whole)
        emitter.loops.when_positive(self.parts - 1, part)

    def store_part(
        self,
        emitter: KernelEmitter,
        point: Point,
        row: Size,
        statistics: State,
        outputs: Sequence[tuple[Size, VectorValue]],
    ) -> None:
        """Stores a row's maximum and sum, and elements of its output, each with its column."""
        split, pv = self.split, self.online.pv
        assert split is not None

        def store(target: Load, column: Size, x: VectorValue) -> None:
            at = point.at({pv.row: row, pv.column: column})
            emitter.loops.when_positive(
                extent(pv.column) - column, lambda: emitter.write(target, x, at)
            )

        def store_all() -> None:
            for target, x in zip((split.row_max, split.row_sum), statistics, strict=True):
                store(target, 0, x)
            for column, x in outputs:
                store(split.output, column, x)

        emitter.loops.when_positive(extent(pv.row) - row, store_all)


def _useful_masks(
    online: OnlineAttention, height: int, tile_keys: int, target: Target
) -> TileMasks | None:
    """The hidden tiles, if skipping those is likely to gain. With a few queries it does not."""
    overhead = _MIN_LAUNCHES_TO_SKIP * model_of(target).launch_us
    is_used = sizes.is_above(extent(online.qk.row), gpu_choice.SKINNY_ROWS)
    if (
        is_used == 0
        or assumed(extent(online.qk.column)) < _MIN_KEYS_TO_SKIP
        or gpu_choice.fused_attention_time(online, height, target) < overhead
        or (masks := tile_masks(online, height, tile_keys)) is None
    ):
        return None
    return attrs.evolve(masks, is_used=is_used)


def _needed_tiles(
    emitter: KernelEmitter, masks: TileMasks, rows: Point, size: int
) -> tuple[Size, Size]:
    """The first tile of keys that `rows` need, and the one after the last."""
    teams, tiles = TeamLayout(size, 1, along_rows=True), extent(masks.key_tile)
    member = TeamMember(emitter, teams)

    def widest(first: State, second: State) -> State:
        return [lanes.at_most(first[0], second[0]), lanes.at_least(first[1], second[1])]

    def look(number: Size, span: State) -> State:
        tile = clamped(emitter, number * size + member.rank, tiles)
        is_needed = emitter.evaluate(masks.is_needed, rows.at({masks.key_tile: tile}))
        own = emitter.indices.integers(tile, 1, INT32)
        wider = widest(span, [own, own + 1])
        return lanes.select_all(is_needed, wider, span)

    flagged = tiles * masks.is_used
    start = [emitter.indices.integers(n, 1, INT32) for n in (flagged, tiles - flagged)]
    span = emitter.loops.for_loop(0, sizes.ceildiv(flagged, size), start, look)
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
