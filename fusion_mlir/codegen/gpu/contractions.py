"""The contraction schedule: both sides go through shared memory, and the sums stay in registers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs

from fusion_mlir.codegen.combiners import Combiner
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import ptx, threads
from fusion_mlir.codegen.gpu.memory import ACCESS_BYTES
from fusion_mlir.codegen.gpu.threads import Shared, clamped, power_of_two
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
# Tiles are visited in bands of this many rows, so that those in flight share their operands.
_BAND = 8
_PADDING = 4
# Up to this depth, storing the result takes a good part of the time.
_SHALLOW = 128


@attrs.frozen
class _Side:
    """`threads` threads stand along a side of the tile, and each takes `share` of its elements."""

    threads: int
    share: int

    @property
    def length(self) -> int:
        return self.threads * self.share


def tile_count(contraction: Contraction, height: int, width: int) -> Size:
    down = sizes.ceildiv(extent(contraction.row), height)
    return count(contraction.batch) * down * sizes.ceildiv(extent(contraction.column), width)


def locate_tile(
    contraction: Contraction, height: int, width: int, workgroup: Size
) -> tuple[Point, Size, Size]:
    """A workgroup's place in the batch, and its tile's first row and column."""
    down = sizes.ceildiv(extent(contraction.row), height)
    band = _BAND if sizes.exact_quotient(down, _BAND) is not None else 1
    across = Symbol("#across", sizes.ceildiv(extent(contraction.column), width))
    bands, within = Symbol("#band", down // band), Symbol("#within", band)
    point = Point().within([*contraction.batch, bands, across, within], workgroup)
    top = point.resolve(bands.expr * band + within.expr) * height
    return point, top, point.resolve(across.expr) * width


def runs_along_depth(term: Term, variable: Symbol, depths: Sequence[Symbol]) -> bool:
    """Whether the loads of a side's term are more compact along the sum than along `variable`."""
    loads = [each for each in terms.walk([term]) if isinstance(each, Load)]
    along, across = (sum(gpu_choice.spread(x, v) for x in loads) for v in (depths[-1], variable))
    return along <= across


def _sides(contraction: Contraction, target: Target) -> tuple[_Side, _Side]:
    rows, columns = extent(contraction.row), extent(contraction.column)
    is_large = (
        contraction.reduction.dtype.itemsize <= 4
        and estimate(tile_count(contraction, 128, 128)) >= ENOUGH_TILES
    )
    across = _Side(power_of_two(sizes.ceildiv(columns, 4), 16), 4)
    room = min(16, threads.most_threads(target) // across.threads)
    down = _Side(power_of_two(sizes.ceildiv(rows, 4), room), 4)
    if is_large and estimate(rows) > down.length:
        down = _Side(down.threads, 8)
    if is_large and estimate(columns) > across.length and target.kind == "cuda":
        across = _Side(across.threads, 8)
        if down.length == 128 and estimate(count(contraction.kernel.reduction_axes)) > _SHALLOW:
            down = _Side(8, 16)  # Fewer loads from shared memory for each product.
    return down, across


def contraction_launch(contraction: Contraction, target: Target) -> Launch:
    down, across = _sides(contraction, target)
    staged = [
        (term, variable, side, runs_along_depth(term, variable, contraction.kernel.reduction_axes))
        for variable, side in ((contraction.row, down), (contraction.column, across))
        for term in contraction.side(variable)
    ]
    kernel, depth = nests.merge(contraction.kernel, contraction.kernel.reduction_axes)
    contraction = attrs.evolve(contraction, kernel=kernel)
    merged = [*contraction.side(contraction.row), *contraction.side(contraction.column)]
    itemsizes = [threads.carrier(term.dtype).itemsize for term in merged]
    layer = 2 * max(itemsizes) * sum(side.length + _PADDING for _, _, side, _ in staged)
    slab = power_of_two(extent(depth), 8 if across.share == 8 else 16)
    while slab * layer > threads.shared_bytes(target):
        slab //= 2
    size = down.threads * across.threads
    width = ACCESS_BYTES // max(itemsizes) if target.kind == "cuda" else 1
    # Vectors of a ragged row are stored one lane at a time, and then should not lie side by side.
    is_ragged = sizes.exact_quotient(extent(contraction.column), width) is None
    run = 1 if is_ragged and estimate(extent(depth)) <= _SHALLOW else width

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        thread = threads.thread_number(emitter, size)
        point, top, left = locate_tile(contraction, down.length, across.length, workgroup)
        corners = {contraction.row: top, contraction.column: left}
        stages = [
            _Stage(emitter, term, variable, depth, corners[variable], side.length, slab, along)
            for term, (_, variable, side, along) in zip(merged, staged, strict=True)
        ]
        for stage in stages:
            stage.divide(thread, size, target)
        tile = _ThreadTile(emitter, contraction, stages, down, across, width, run, thread, point)
        tile.finish(tile.sums(slab), top, left)

    return Launch.of(kernel, tile_count(contraction, down.length, across.length), emit, size)


class _Stage:
    """Brings `length` rows or columns of a term to shared memory, one slab of the depth at a time.

    There is room for two slabs, so one can be filled while the other is read.
    """

    def __init__(
        self,
        emitter: KernelEmitter,
        term: Term,
        variable: Symbol,
        depth: Symbol,
        first: Size,
        length: int,
        slab: int,
        along_depth: bool,
    ) -> None:
        self.term, self.variable = term, variable
        self._emitter, self._depth, self._first = emitter, depth, first
        self._length, self._slab, self._along_depth = length, slab, along_depth
        self._shared = Shared.of(emitter, term.dtype, 2 * slab * (length + _PADDING))
        self._width = 1
        self._items: list[tuple[Size, Size]] = []

    def divide(self, thread: Size, size: int, target: Target) -> None:
        """Gives the thread its vectors: the layer of each, and its place in that layer."""
        fast, run = (
            (self._depth, self._slab) if self._along_depth else (self.variable, self._length)
        )
        total = self._length * self._slab
        self._width = min(threads.exact_width([self.term], fast, target), 4, run)
        for first in range(0, total // self._width, size):
            start = (first + thread) * self._width % total
            pair = start % run, start // run
            self._items.append(pair if self._along_depth else (pair[1], pair[0]))

    def fetch(self, point: Point, number: Size) -> State:
        fast, found = self._depth if self._along_depth else self.variable, []
        for layer, place in self._items:
            wanted = {self._depth: number * self._slab + layer, self.variable: self._first + place}
            for variable, position in wanted.items():
                step = self._width if variable == fast else 1
                limit = point.resolve(extent(variable)) // step
                wanted[variable] = clamped(self._emitter, position // step, limit) * step
            at = point.at(wanted).along(fast, wanted[fast], self._width)
            found.append(self._emitter.vector(self.term, at))
        return found

    def _address(self, number: Size, layer: Size, place: Size) -> Size:
        return (number % 2 * self._slab + layer) * (self._length + _PADDING) + place

    def put(self, number: Size, fetched: Sequence[VectorValue]) -> None:
        for (layer, place), x in zip(self._items, fetched, strict=True):
            for lane, part in enumerate(threads.apart(x) if self._along_depth else [x]):
                self._shared.put(self._address(number, layer + lane, place), part)

    def get(self, number: Size, layer: Size, place: Size, width: int) -> VectorValue:
        return self._shared.get(self._address(number, layer, place), width)

    def __len__(self) -> int:
        return len(self._items)


@attrs.frozen
class _ThreadTile:
    """One thread's part of a tile: runs of `height` rows and `width` columns, among the others'."""

    emitter: KernelEmitter
    contraction: Contraction
    stages: Sequence[_Stage]
    down: _Side
    across: _Side
    height: int
    width: int
    thread: Size
    point: Point

    @property
    def _pair(self) -> int:
        """Threads take rows in pairs: shared memory serves neighbours that read alike at once."""
        return min(2, self.down.threads)

    def _row(self, number: Size) -> Size:
        pair, thread = self._pair, self.thread
        own = thread // (pair * self.across.threads) * pair + thread % pair
        run = number // self.height * self.down.threads + own
        return run * self.height + number % self.height

    @property
    def _columns(self) -> list[Size]:
        own = self.thread // self._pair % self.across.threads * self.width
        return [own + n for n in range(0, self.across.length, self.across.threads * self.width)]

    def sums(self, slab: int) -> State:
        emitter, [depth] = self.emitter, self.contraction.kernel.reduction_axes
        combiner = Combiner(emitter, self.contraction.reduction, self.width)
        zeros = [*combiner.start()] * (self.down.share * len(self._columns))
        length = self.point.resolve(extent(depth))

        def fetch(number: Size) -> State:
            return [x for stage in self.stages for x in stage.fetch(self.point, number)]

        def put(number: Size, fetched: State) -> None:
            left = iter(fetched)
            for stage in self.stages:
                stage.put(number, list(itertools.islice(left, len(stage))))
            threads.barrier(emitter)

        def add_layer(number: Size, layer: Size, sums: State) -> State:
            at = attrs.evolve(self.point.at({depth: number * slab + layer}), width=self.width)
            pairs = itertools.product(*self._operands(number, layer))
            return [
                combiner.step([total], attrs.evolve(at, known=row | column))[0]
                for total, (row, column) in zip(sums, pairs, strict=True)
            ]

        def add_layers(number: Size, layers: Size, sums: State) -> State:
            return emitter.loops.for_loop(
                0, layers, sums, lambda n, sums: add_layer(number, n, sums)
            )

        def add_slab(number: Size, state: State) -> State:
            sums = state[: len(zeros)]
            put(number, state[len(zeros) :])
            ahead = fetch(clamped(emitter, number + 1, sizes.ceildiv(length, slab)))
            if self.across.share < 8:
                return [*add_layers(number, slab, sums), *ahead]
            for layer in range(slab):  # Compilers leave a loop of this size as it is.
                sums = add_layer(number, layer, sums)
            return [*sums, *ahead]

        first = fetch(0)
        if emitter.arithmetic.machine.target.kind == "cuda":
            # Where every round's values are loads, LLVM moves them into the round that uses them.
            first = [ptx.opaque(x) if x.dtype in FLOATS else x for x in first]
        state = emitter.loops.for_loop(0, length // slab, [*zeros, *first], add_slab)
        if length % slab == 0:
            return state[: len(zeros)]
        put(length // slab, state[len(zeros) :])
        return add_layers(length // slab, length % slab, state[: len(zeros)])

    def _operands(self, number: Size, layer: Size) -> tuple[list[dict[Term, VectorValue]], ...]:
        """The staged terms in one layer, for each of the thread's rows and vectors of columns."""
        rows: list[dict[Term, VectorValue]] = [{} for _ in range(self.down.share)]
        columns: list[dict[Term, VectorValue]] = [{} for _ in self._columns]
        for stage in self.stages:
            if stage.variable == self.contraction.row:
                runs = map(self._row, range(0, self.down.share, self.height))
                wide = (stage.get(number, layer, run, self.height) for run in runs)
                read = [x for each in wide for x in threads.apart(each)]
            else:
                read = [stage.get(number, layer, run, self.width) for run in self._columns]
            side = rows if stage.variable == self.contraction.row else columns
            for known, x in zip(side, read, strict=True):
                known[stage.term] = x
        return rows, columns

    def finish(self, sums: State, top: Size, left: Size) -> None:
        """Runs the epilogue in a loop over rows, while the sums move up through their registers."""
        columns = self._columns

        def finish_row(number: Size, sums: State) -> State:
            for column, total in zip(columns, sums, strict=False):
                place = top + self._row(number), left + column
                finish_vector(self.emitter, self.contraction, self.point, *place, total)
            return [*sums[len(columns) :], *sums[-len(columns) :]]

        self.emitter.loops.for_loop(0, self.down.share, sums, finish_row)


def finish_vector(
    emitter: KernelEmitter,
    contraction: Contraction,
    point: Point,
    row: Size,
    column: Size,
    sums: VectorValue,
    *,
    down: bool = False,
) -> None:
    """Runs the epilogue on consecutive sums of a row, or `down` a column, within the result."""
    place = {contraction.row: row, contraction.column: column}
    left = {variable: extent(variable) - first for variable, first in place.items()}
    fast = contraction.row if down else contraction.column
    is_whole = sizes.exact_quotient(extent(fast), sums.width) is not None

    def finish() -> None:
        at = point.at(place).along(fast, place[fast], sums.width, None if is_whole else left[fast])
        at.known[contraction.reduction] = sums
        threads.store_if(emitter, [1], contraction.kernel.stores, at)

    emitter.loops.when_positive(sizes.minimum(*left.values()), finish)
