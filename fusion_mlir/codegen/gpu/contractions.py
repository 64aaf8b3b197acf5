"""The contraction schedule: operand tiles in shared memory, accumulators in registers.

`k` is a position along the reduction axis, and `tile_k` of those are staged at a time.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs

from fusion_mlir.codegen.combiners import Combiner
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import ptx, threads
from fusion_mlir.codegen.gpu.memory import ACCESS_BYTES
from fusion_mlir.codegen.gpu.threads import SharedArray, clamped, next_power_of_two
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import FLOATS
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import gpu_choice, nests, terms
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.terms import Load, Term
from fusion_mlir.targets import Target

ENOUGH_TILES = 128
# Tiles are visited in bands of this many tile rows, so that those in flight share their operands.
_BAND_ROWS = 8
_PADDING = 4
# Up to this depth, storing the result takes a good part of the time.
_SHALLOW_DEPTH = 128


@attrs.frozen
class _TileAxis:
    """One axis of the output tile: `threads` threads with `per_thread` elements each."""

    threads: int
    per_thread: int

    @property
    def length(self) -> int:
        return self.threads * self.per_thread


def tile_count(contraction: Contraction, height: int, width: int) -> Size:
    down = sizes.ceildiv(extent(contraction.row), height)
    return count(contraction.batch) * down * sizes.ceildiv(extent(contraction.column), width)


def locate_tile(
    contraction: Contraction, height: int, width: int, workgroup: Size
) -> tuple[Point, Size, Size]:
    """A workgroup's point in the batch, and its tile's first row and column."""
    down = sizes.ceildiv(extent(contraction.row), height)
    band = _BAND_ROWS if sizes.exact_quotient(down, _BAND_ROWS) is not None else 1
    across = Symbol("#across", sizes.ceildiv(extent(contraction.column), width))
    bands, within = Symbol("#band", down // band), Symbol("#within", band)
    point = Point().within([*contraction.batch, bands, across, within], workgroup)
    top = point.resolve(bands.expr * band + within.expr) * height
    return point, top, point.resolve(across.expr) * width


def is_k_major(term: Term, variable: Symbol, depths: Sequence[Symbol]) -> bool:
    """Whether an operand's loads coalesce better along the reduction axis than `variable`."""
    loads = [each for each in terms.walk([term]) if isinstance(each, Load)]
    along, across = (
        sum(gpu_choice.coalescing_cost(x, v) for x in loads) for v in (depths[-1], variable)
    )
    return along <= across


def _tile_axes(contraction: Contraction, target: Target) -> tuple[_TileAxis, _TileAxis]:
    rows, columns = extent(contraction.row), extent(contraction.column)
    is_large = (
        contraction.reduction.dtype.itemsize <= 4
        and estimate(tile_count(contraction, 128, 128)) >= ENOUGH_TILES
    )
    across = _TileAxis(next_power_of_two(sizes.ceildiv(columns, 4), 16), 4)
    max_threads = min(16, threads.max_workgroup_size(target) // across.threads)
    down = _TileAxis(next_power_of_two(sizes.ceildiv(rows, 4), max_threads), 4)
    if is_large and estimate(rows) > down.length:
        down = _TileAxis(down.threads, 8)
    if is_large and estimate(columns) > across.length and target.kind == "cuda":
        across = _TileAxis(across.threads, 8)
        if (
            down.length == 128
            and estimate(count(contraction.kernel.reduction_axes)) > _SHALLOW_DEPTH
        ):
            down = _TileAxis(8, 16)  # Fewer loads from shared memory for each product.
    return down, across


def contraction_launch(contraction: Contraction, target: Target) -> Launch:
    down, across = _tile_axes(contraction, target)
    staged = [
        (term, variable, axis, is_k_major(term, variable, contraction.kernel.reduction_axes))
        for variable, axis in ((contraction.row, down), (contraction.column, across))
        for term in contraction.operand_terms(variable)
    ]
    kernel, depth = nests.merge(contraction.kernel, contraction.kernel.reduction_axes)
    contraction = attrs.evolve(contraction, kernel=kernel)
    merged = [
        *contraction.operand_terms(contraction.row),
        *contraction.operand_terms(contraction.column),
    ]
    itemsizes = [threads.exchange_dtype(term.dtype).itemsize for term in merged]
    bytes_per_k = 2 * max(itemsizes) * sum(axis.length + _PADDING for _, _, axis, _ in staged)
    tile_k = next_power_of_two(extent(depth), 8 if across.per_thread == 8 else 16)
    while tile_k * bytes_per_k > threads.max_shared_bytes(target):
        tile_k //= 2
    size = down.threads * across.threads
    width = ACCESS_BYTES // max(itemsizes) if target.kind == "cuda" else 1
    # Where the width does not divide a row, vectors are stored lane by lane, and scalars coalesce
    # better.
    is_ragged = sizes.exact_quotient(extent(contraction.column), width) is None
    store_width = 1 if is_ragged and estimate(extent(depth)) <= _SHALLOW_DEPTH else width

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        thread = threads.thread_id(emitter, size)
        point, top, left = locate_tile(contraction, down.length, across.length, workgroup)
        origins = {contraction.row: top, contraction.column: left}
        stages = [
            _StagedOperand(
                emitter, term, variable, depth, origins[variable], axis.length, tile_k, k_major
            )
            for term, (_, variable, axis, k_major) in zip(merged, staged, strict=True)
        ]
        for stage in stages:
            stage.assign_vectors(thread, size, target)
        tile = _ThreadTile(
            emitter, contraction, stages, down, across, width, store_width, thread, point
        )
        tile.finish(tile.sums(tile_k), top, left)

    return Launch.of(kernel, tile_count(contraction, down.length, across.length), emit, size)


class _StagedOperand:
    """Copies `length` rows or columns of an operand to shared memory, one K tile at a time.

    The copy is double-buffered: one tile is filled while the other is read.
    """

    def __init__(
        self,
        emitter: KernelEmitter,
        term: Term,
        variable: Symbol,
        depth: Symbol,
        first: Size,
        length: int,
        tile_k: int,
        k_major: bool,
    ) -> None:
        self.term, self.variable = term, variable
        self._emitter, self._depth, self._first = emitter, depth, first
        self._length, self._tile_k, self._k_major = length, tile_k, k_major
        self._shared = SharedArray.allocate(emitter, term.dtype, 2 * tile_k * (length + _PADDING))
        self._width = 1
        self._items: list[tuple[Size, Size]] = []

    def assign_vectors(self, thread: Size, size: int, target: Target) -> None:
        """Chooses the vectors that the thread copies: the `k` and the row or column of each."""
        minor, minor_length = (
            (self._depth, self._tile_k) if self._k_major else (self.variable, self._length)
        )
        total = self._length * self._tile_k
        self._width = min(threads.exact_width([self.term], minor, target), 4, minor_length)
        for first in range(0, total // self._width, size):
            start = (first + thread) * self._width % total
            pair = start % minor_length, start // minor_length
            self._items.append(pair if self._k_major else (pair[1], pair[0]))

    def fetch(self, point: Point, k_tile: Size) -> State:
        """Loads the thread's vectors of one K tile into registers."""
        minor, found = self._depth if self._k_major else self.variable, []
        for k, position in self._items:
            coordinates = {
                self._depth: k_tile * self._tile_k + k,
                self.variable: self._first + position,
            }
            for variable, coordinate in coordinates.items():
                step = self._width if variable == minor else 1
                limit = point.resolve(extent(variable)) // step
                coordinates[variable] = clamped(self._emitter, coordinate // step, limit) * step
            at = point.at(coordinates).along(minor, coordinates[minor], self._width)
            found.append(self._emitter.vector(self.term, at))
        return found

    def _address(self, k_tile: Size, k: Size, position: Size) -> Size:
        return (k_tile % 2 * self._tile_k + k) * (self._length + _PADDING) + position

    def put(self, k_tile: Size, fetched: Sequence[VectorValue]) -> None:
        for (k, position), x in zip(self._items, fetched, strict=True):
            for lane, part in enumerate(threads.unpack_lanes(x) if self._k_major else [x]):
                self._shared.store(self._address(k_tile, k + lane, position), part)

    def get(self, k_tile: Size, k: Size, position: Size, width: int) -> VectorValue:
        return self._shared.load(self._address(k_tile, k, position), width)

    def __len__(self) -> int:
        return len(self._items)


@attrs.frozen
class _ThreadTile:
    """One thread's accumulators, interleaved with the others' in `height` x `width` pieces."""

    emitter: KernelEmitter
    contraction: Contraction
    stages: Sequence[_StagedOperand]
    down: _TileAxis
    across: _TileAxis
    height: int
    width: int
    thread: Size
    point: Point

    @property
    def _row_pair(self) -> int:
        """Threads take rows in pairs: shared memory broadcasts to neighbours that read alike."""
        return min(2, self.down.threads)

    def _row(self, number: Size) -> Size:
        pair, thread = self._row_pair, self.thread
        own = thread // (pair * self.across.threads) * pair + thread % pair
        run = number // self.height * self.down.threads + own
        return run * self.height + number % self.height

    @property
    def _columns(self) -> list[Size]:
        own = self.thread // self._row_pair % self.across.threads * self.width
        return [own + n for n in range(0, self.across.length, self.across.threads * self.width)]

    def sums(self, tile_k: int) -> State:
        """The main loop. The loads of the next K tile are in flight while one is multiplied."""
        emitter, [depth] = self.emitter, self.contraction.kernel.reduction_axes
        combiner = Combiner(emitter, self.contraction.reduction, self.width)
        zeros = [*combiner.start()] * (self.down.per_thread * len(self._columns))
        length = self.point.resolve(extent(depth))

        def fetch(k_tile: Size) -> State:
            return [x for stage in self.stages for x in stage.fetch(self.point, k_tile)]

        def put(k_tile: Size, fetched: State) -> None:
            left = iter(fetched)
            for stage in self.stages:
                stage.put(k_tile, list(itertools.islice(left, len(stage))))
            threads.barrier(emitter)

        def accumulate_k(k_tile: Size, k: Size, sums: State) -> State:
            at = attrs.evolve(self.point.at({depth: k_tile * tile_k + k}), width=self.width)
            pairs = itertools.product(*self._operands(k_tile, k))
            return [
                combiner.step([total], attrs.evolve(at, known=row | column))[0]
                for total, (row, column) in zip(sums, pairs, strict=True)
            ]

        def accumulate_range(k_tile: Size, k_count: Size, sums: State) -> State:
            return emitter.loops.for_loop(
                0, k_count, sums, lambda n, sums: accumulate_k(k_tile, n, sums)
            )

        def accumulate_tile(k_tile: Size, state: State) -> State:
            sums = state[: len(zeros)]
            put(k_tile, state[len(zeros) :])
            prefetched = fetch(clamped(emitter, k_tile + 1, sizes.ceildiv(length, tile_k)))
            if self.across.per_thread < 8:
                return [*accumulate_range(k_tile, tile_k, sums), *prefetched]
            for k in range(tile_k):  # Compilers do not unroll a loop of this size.
                sums = accumulate_k(k_tile, k, sums)
            return [*sums, *prefetched]

        first = fetch(0)
        if emitter.arithmetic.machine.target.kind == "cuda":
            # If every incoming value of a loop-carried variable is a load, LLVM sinks the loads
            # into the iteration that uses them, which undoes the prefetch.
            first = [ptx.opaque(x) if x.dtype in FLOATS else x for x in first]
        state = emitter.loops.for_loop(0, length // tile_k, [*zeros, *first], accumulate_tile)
        if length % tile_k == 0:
            return state[: len(zeros)]
        put(length // tile_k, state[len(zeros) :])
        return accumulate_range(length // tile_k, length % tile_k, state[: len(zeros)])

    def _operands(self, k_tile: Size, k: Size) -> tuple[list[dict[Term, VectorValue]], ...]:
        """The operands at one `k`, for each of the thread's rows and column vectors."""
        rows: list[dict[Term, VectorValue]] = [{} for _ in range(self.down.per_thread)]
        columns: list[dict[Term, VectorValue]] = [{} for _ in self._columns]
        for stage in self.stages:
            if stage.variable == self.contraction.row:
                starts = map(self._row, range(0, self.down.per_thread, self.height))
                wide = (stage.get(k_tile, k, start, self.height) for start in starts)
                read = [x for each in wide for x in threads.unpack_lanes(each)]
            else:
                read = [stage.get(k_tile, k, start, self.width) for start in self._columns]
            side = rows if stage.variable == self.contraction.row else columns
            for known, x in zip(side, read, strict=True):
                known[stage.term] = x
        return rows, columns

    def finish(self, sums: State, top: Size, left: Size) -> None:
        """Runs the epilogue in a rolled loop over rows, shifting the accumulators each time."""
        columns = self._columns

        def finish_row(number: Size, sums: State) -> State:
            for column, total in zip(columns, sums, strict=False):
                position = top + self._row(number), left + column
                emit_epilogue(self.emitter, self.contraction, self.point, *position, total)
            return [*sums[len(columns) :], *sums[-len(columns) :]]

        self.emitter.loops.for_loop(0, self.down.per_thread, sums, finish_row)


def emit_epilogue(
    emitter: KernelEmitter,
    contraction: Contraction,
    point: Point,
    row: Size,
    column: Size,
    sums: VectorValue,
    *,
    down: bool = False,
) -> None:
    """Runs the epilogue on a vector of a row, or `down` a column, where it is in bounds."""
    first_element = {contraction.row: row, contraction.column: column}
    remaining = {variable: extent(variable) - first for variable, first in first_element.items()}
    minor = contraction.row if down else contraction.column
    is_full = sizes.exact_quotient(extent(minor), sums.width) is not None

    def finish() -> None:
        at = point.at(first_element).along(
            minor, first_element[minor], sums.width, None if is_full else remaining[minor]
        )
        at.known[contraction.reduction] = sums
        threads.store_if(emitter, [1], contraction.kernel.stores, at)

    emitter.loops.when_positive(sizes.minimum(*remaining.values()), finish)
