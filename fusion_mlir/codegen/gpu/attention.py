"""The attention schedule: one query per thread, with keys and values in shared memory.

Whenever a row's peak rises, what has been summed under the old one is scaled down.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import contractions, threads
from fusion_mlir.codegen.gpu.memory import ACCESS_BYTES
from fusion_mlir.codegen.gpu.threads import Shared, clamped
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.online_softmax import OnlineAttention
from fusion_mlir.kernels.terms import EXP_NONPOSITIVE, Term
from fusion_mlir.targets import Target

# The keys that are weighed under one peak, and those that are shared at once.
_STEP, _SLAB = 4, 32


def workgroup_count(online: OnlineAttention, height: int) -> Size:
    return count(online.scoring.batch) * sizes.ceildiv(extent(online.scoring.row), height)


def locate_rows(online: OnlineAttention, height: int, workgroup: Size) -> tuple[Point, Size]:
    """A workgroup's place in the batch, and its first row."""
    down = Symbol("#down", sizes.ceildiv(extent(online.scoring.row), height))
    point = Point().within([*online.scoring.batch, down], workgroup)
    return point, point.resolve(down.expr) * height


def logits(
    emitter: KernelEmitter, online: OnlineAttention, row: Point, key: Size, scores: VectorValue
) -> list[VectorValue]:
    """The logits of consecutive keys. Beyond the last key they have no weight."""
    variable, width = online.scoring.column, scores.width
    place = clamped(emitter, key // width, extent(variable) // width) * width
    point = row.along(variable, place, width)
    point.known[online.scoring.reduction] = scores
    found = emitter.vector(online.softmax.logit, point).view(online.dtype)
    if sizes.is_less(key, extent(variable)):
        return threads.apart(found)
    real = emitter.indices.nonnegative(extent(variable) - 1 - key, 1)
    return [lanes.select(real, x, -float("inf")) for x in threads.apart(found)]


def divisor(emitter: KernelEmitter, online: OnlineAttention, total: VectorValue) -> VectorValue:
    if online.softmax.least_total > 0:
        total = lanes.at_least(total, online.softmax.least_total)
    keys = extent(online.scoring.column)
    if sizes.is_less(0, keys):
        return total
    return lanes.select(emitter.indices.nonnegative(keys - 1, 1), total, 1)


def attention_launch(online: OnlineAttention, target: Target) -> Launch:
    size = 64 if estimate(extent(online.scoring.row)) <= 64 else 128
    width, slab = ACCESS_BYTES // online.dtype.itemsize, _SLAB
    if target.kind != "cuda" or any(length % width for length in online.head_sizes):
        width = 1
    while slab * sum(online.head_sizes) * online.dtype.itemsize > threads.shared_bytes(target):
        slab //= 2

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        point, top = locate_rows(online, size, workgroup)
        thread = threads.thread_number(emitter, size)
        _Query(emitter, online, point, thread, size, width, slab).emit(top + thread)

    reads = online.reads([online.query, online.key, online.value])
    return Launch(workgroup_count(online, size), emit, reads, online.mixing.kernel.writes, size)


@attrs.frozen
class _Query:
    """One of `size` threads. It holds its vectors in runs of `width` elements."""

    emitter: KernelEmitter
    online: OnlineAttention
    point: Point
    thread: Size
    size: int
    width: int
    slab: int

    def emit(self, number: Size) -> None:
        emitter, online, width, slab = self.emitter, self.online, self.width, self.slab
        scoring, mixing, (depth, features) = online.scoring, online.mixing, online.head_sizes
        row = self.point.at({scoring.row: clamped(emitter, number, extent(scoring.row))})
        runs = range(0, depth, width)
        query = [emitter.vector(online.query, row.along(online.depth, n, width)) for n in runs]
        keys, values = (Shared.of(emitter, online.dtype, slab * n) for n in (depth, features))

        def score(key: Size) -> VectorValue:
            parts = [keys.get(key * depth + n, width) for n in runs]
            return functools.reduce(VectorValue.__add__, threads.apart(self._dot(query, parts)))

        def take_slab(counter: Size, state: State) -> State:
            threads.barrier(emitter)  # The last slab may still be read.
            self._share(keys, online.key, online.depth, depth, counter * slab)
            self._share(values, online.value, mixing.column, features, counter * slab)
            threads.barrier(emitter)

            def take_step(step: Size, state: State) -> State:
                own = [step * _STEP + n for n in range(_STEP)]
                found = [logits(emitter, online, row, counter * slab + n, score(n))[0] for n in own]
                return self._mix(state, found, values, own)

            return emitter.loops.for_loop(0, slab // _STEP, state, take_step)

        start = [emitter.constant(n, online.dtype, 1) for n in (online.softmax.least_peak, 0)]
        start += [emitter.constant(0, online.dtype, width)] * (features // width)
        slabs = sizes.ceildiv(extent(scoring.column), slab)
        _, total, *sums = emitter.loops.for_loop(0, slabs, start, take_slab)
        total = emitter.splat(divisor(emitter, online, total), width)

        def finish(run: Size, sums: State) -> State:
            mixed = emitter.apply("div", sums[0], total)
            contractions.finish_vector(emitter, mixing, self.point, number, run * width, mixed)
            return [*sums[1:], sums[-1]]

        emitter.loops.for_loop(0, len(sums), sums, finish)

    def _dot(self, left: Sequence[VectorValue], right: Sequence[VectorValue]) -> VectorValue:
        total = left[0] * right[0]
        for x, y in zip(left[1:], right[1:], strict=True):
            total = self.emitter.arithmetic.multiply_add(x, y, total)
        return total

    def _share(self, shared: Shared, term: Term, inner: Symbol, length: int, first: Size) -> None:
        """Brings a slab of keys or values to shared memory, with zeros beyond the last."""
        emitter, variable, found = self.emitter, self.online.scoring.column, {}
        for start in range(0, self.slab * length, self.size):
            place = (start + self.thread) % (self.slab * length)
            key = first + place // length
            at = {variable: clamped(emitter, key, extent(variable)), inner: place % length}
            real = emitter.indices.nonnegative(extent(variable) - 1 - key, 1)
            found[place] = lanes.select(real, emitter.evaluate(term, self.point.at(at)), 0)
        for place, x in found.items():
            shared.put(place, x)

    def _mix(self, state: State, found: State, values: Shared, keys: Sequence[Size]) -> State:
        emitter, width, (_, features) = self.emitter, self.width, self.online.head_sizes
        old_peak, total, *sums = state
        peak = functools.reduce(lanes.at_least, found, old_peak)
        shrink, *weights = (
            emitter.apply(EXP_NONPOSITIVE, emitter.apply("sub", x, peak))
            for x in (old_peak, *found)
        )
        add = emitter.arithmetic.multiply_add
        total = add(total, shrink, functools.reduce(VectorValue.__add__, weights))
        shrink, *weights = (lanes.splat(x, width) for x in (shrink, *weights))
        parts = (
            self._dot(weights, [values.get(key * features + n, width) for key in keys])
            for n in range(0, features, width)
        )
        return [peak, total, *(add(x, shrink, part) for x, part in zip(sums, parts, strict=True))]
