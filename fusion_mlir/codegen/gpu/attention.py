"""The attention schedule: a thread holds one query and its result, and the group shares the keys.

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
from fusion_mlir.kernels.online_softmax import Stream
from fusion_mlir.kernels.terms import EXP_NONPOSITIVE, Term
from fusion_mlir.targets import Target

# The keys that are weighed under one peak, and those that are shared at once.
_STEP, _SLAB = 4, 32


def group_count(stream: Stream, height: int) -> Size:
    return count(stream.scoring.batch) * sizes.ceildiv(extent(stream.scoring.row), height)


def locate_rows(stream: Stream, height: int, group: Size) -> tuple[Point, Size]:
    """A group's place in the batch, and its first row."""
    down = Symbol("#down", sizes.ceildiv(extent(stream.scoring.row), height))
    point = Point().within([*stream.scoring.batch, down], group)
    return point, point.resolve(down.expr) * height


def logits(
    body: KernelEmitter, stream: Stream, row: Point, key: Size, scores: VectorValue
) -> list[VectorValue]:
    """The logits of consecutive keys. Beyond the last key they have no weight."""
    variable, width = stream.scoring.column, scores.width
    place = clamped(body, key // width, extent(variable) // width) * width
    point = row.along(variable, place, width)
    point.known[stream.scoring.reduction] = scores
    found = body.vector(stream.softmax.logit, point).view(stream.dtype)
    if sizes.is_less(key, extent(variable)):
        return threads.apart(found)
    real = body.indices.nonnegative(extent(variable) - 1 - key, 1)
    return [lanes.select(real, x, -float("inf")) for x in threads.apart(found)]


def divisor(body: KernelEmitter, stream: Stream, total: VectorValue) -> VectorValue:
    if stream.softmax.least_total > 0:
        total = lanes.at_least(total, stream.softmax.least_total)
    keys = extent(stream.scoring.column)
    if sizes.is_less(0, keys):
        return total
    return lanes.select(body.indices.nonnegative(keys - 1, 1), total, 1)


def attention_launch(stream: Stream, target: Target) -> Launch:
    size = 64 if estimate(extent(stream.scoring.row)) <= 64 else 128
    width, slab = ACCESS_BYTES // stream.dtype.itemsize, _SLAB
    if target.kind != "cuda" or any(length % width for length in stream.head_sizes):
        width = 1
    while slab * sum(stream.head_sizes) * stream.dtype.itemsize > threads.shared_bytes(target):
        slab //= 2

    def emit(body: KernelEmitter, group: Size) -> None:
        point, top = locate_rows(stream, size, group)
        thread = threads.thread_number(body, size)
        _Query(body, stream, point, thread, size, width, slab).emit(top + thread)

    reads = stream.reads([stream.query, stream.key, stream.value])
    return Launch(group_count(stream, size), emit, reads, stream.mixing.kernel.writes, size)


@attrs.frozen
class _Query:
    """One of `size` threads. It holds its vectors in runs of `width` elements."""

    body: KernelEmitter
    stream: Stream
    point: Point
    thread: Size
    size: int
    width: int
    slab: int

    def emit(self, number: Size) -> None:
        body, stream, width, slab = self.body, self.stream, self.width, self.slab
        scoring, mixing, (depth, features) = stream.scoring, stream.mixing, stream.head_sizes
        row = self.point.at({scoring.row: clamped(body, number, extent(scoring.row))})
        runs = range(0, depth, width)
        query = [body.vector(stream.query, row.along(stream.depth, n, width)) for n in runs]
        keys, values = (Shared.of(body, stream.dtype, slab * n) for n in (depth, features))

        def score(key: Size) -> VectorValue:
            parts = [keys.get(key * depth + n, width) for n in runs]
            return functools.reduce(VectorValue.__add__, threads.apart(self._dot(query, parts)))

        def take_slab(counter: Size, state: State) -> State:
            threads.barrier(body)  # The last slab may still be read.
            self._share(keys, stream.key, stream.depth, depth, counter * slab)
            self._share(values, stream.value, mixing.column, features, counter * slab)
            threads.barrier(body)

            def take_step(step: Size, state: State) -> State:
                own = [step * _STEP + n for n in range(_STEP)]
                found = [logits(body, stream, row, counter * slab + n, score(n))[0] for n in own]
                return self._mix(state, found, values, own)

            return body.loops.fold(0, slab // _STEP, state, take_step)

        start = [body.constant(n, stream.dtype, 1) for n in (stream.softmax.least_peak, 0)]
        start += [body.constant(0, stream.dtype, width)] * (features // width)
        slabs = sizes.ceildiv(extent(scoring.column), slab)
        _, total, *sums = body.loops.fold(0, slabs, start, take_slab)
        total = body.splat(divisor(body, stream, total), width)

        def finish(run: Size, sums: State) -> State:
            mixed = body.apply("div", sums[0], total)
            contractions.finish_vector(body, mixing, self.point, number, run * width, mixed)
            return [*sums[1:], sums[-1]]

        body.loops.fold(0, len(sums), sums, finish)

    def _dot(self, left: Sequence[VectorValue], right: Sequence[VectorValue]) -> VectorValue:
        total = left[0] * right[0]
        for x, y in zip(left[1:], right[1:], strict=True):
            total = self.body.arithmetic.multiply_add(x, y, total)
        return total

    def _share(self, shared: Shared, term: Term, inner: Symbol, length: int, first: Size) -> None:
        """Brings a slab of keys or values to shared memory, with zeros beyond the last."""
        body, variable, found = self.body, self.stream.scoring.column, {}
        for start in range(0, self.slab * length, self.size):
            place = (start + self.thread) % (self.slab * length)
            key = first + place // length
            at = {variable: clamped(body, key, extent(variable)), inner: place % length}
            real = body.indices.nonnegative(extent(variable) - 1 - key, 1)
            found[place] = lanes.select(real, body.evaluate(term, self.point.at(at)), 0)
        for place, x in found.items():
            shared.put(place, x)

    def _mix(self, state: State, found: State, values: Shared, keys: Sequence[Size]) -> State:
        body, width, (_, features) = self.body, self.width, self.stream.head_sizes
        old_peak, total, *sums = state
        peak = functools.reduce(lanes.at_least, found, old_peak)
        shrink, *weights = (
            body.apply(EXP_NONPOSITIVE, body.apply("sub", x, peak)) for x in (old_peak, *found)
        )
        add = body.arithmetic.multiply_add
        total = add(total, shrink, functools.reduce(VectorValue.__add__, weights))
        shrink, *weights = (lanes.splat(x, width) for x in (shrink, *weights))
        parts = (
            self._dot(weights, [values.get(key * features + n, width) for key in keys])
            for n in range(0, features, width)
        )
        return [peak, total, *(add(x, shrink, part) for x, part in zip(sums, parts, strict=True))]
