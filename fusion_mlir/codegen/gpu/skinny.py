"""The contraction schedule for a few rows on CUDA, where reading the right operand takes the time.

Each element of that operand goes from memory to one thread's registers, and is widened there. No
tile is staged. The order of the depth and of the columns is free, so a thread takes whatever loads
well, and tensor cores are fed in that order too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs
from iree.compiler import ir
from iree.compiler.dialects import vector

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import fragments, ptx, threads
from fusion_mlir.codegen.gpu.memory import ACCESS_BYTES, aligned_run
from fusion_mlir.codegen.gpu.threads import SharedArray, clamped
from fusion_mlir.codegen.gpu.tiles import emit_epilogue, locate_tile, tile_count
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import BYTES, UINT8, UINT32
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import gpu_choice, terms
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.gpu_model import WorkgroupCost, assumed
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.terms import Apply, Load, Term, TermRewriter
from fusion_mlir.targets import Target

# For each of a thread's rows or columns, the operand at some consecutive positions of its depth.
_Block: TypeAlias = list[list[VectorValue]]

_WARPS = 8
_MAX_VECTOR = 32
_MAX_ACCUMULATORS = 64
# What a thread loads of the right operand before it uses any: in bytes, and in elements.
_BYTES_IN_FLIGHT, _MAX_IN_FLIGHT = 128, 128
_MMA_ROWS = 8
# A symbolic count of rows is taken in tiles this high, so that a single row wastes little.
_SYMBOLIC_HEIGHT = 4


def _largest_load(term: Term) -> Load | None:
    loads = terms.loads([term])
    return max(loads, key=lambda x: estimate(x.buffer.size) * x.dtype.itemsize, default=None)


def _vector(term: Term, variable: Symbol) -> tuple[int, int]:
    """The most elements along `variable` that one access of `term` gives, and its bytes."""
    load, width = _largest_load(term), _MAX_VECTOR
    while load is not None and not load.lookups and width > 1:
        position = Symbol("#vector").expr * width + vectors.lane(width)
        run = aligned_run(sizes.substitute(load.address, {variable: position}), width)
        nbytes = (max(run[1]) + 1) * load.dtype.itemsize if run else 0
        if 0 < nbytes <= ACCESS_BYTES and sizes.exact_quotient(extent(variable), width) is not None:
            return width, nbytes
        width //= 2
    return 1, 4 if load is None else load.dtype.itemsize


def _scalars(x: VectorValue) -> list[VectorValue]:
    """Bytes come out of words by shifts, since CUDA has no cheap operations on vectors of them."""
    if x.dtype not in BYTES or x.width % 4:
        return threads.unpack_lanes(x)
    type_ = ir.VectorType.get([x.width // 4], lanes.register_type(UINT32, 1))
    packed = vector.bitcast(type_, x.value)
    words = (VectorValue(vector.extract(packed, [], [n]), UINT32, 1) for n in range(x.width // 4))
    return [(word >> shift).convert(x.dtype) for word in words for shift in range(0, 32, 8)]


def _in_words(term: Term) -> Term:
    """Unpacks bit fields in 32 bits, since a byte would be extracted and masked at each step."""

    def widened(x: Term) -> Term:
        if isinstance(x, Apply) and x.name in ("and", "or", "shr"):
            return terms.apply(x.name, *map(widened, x.operands))
        return terms.cast(x, UINT32)

    casts = (x for x in terms.walk([term]) if isinstance(x, Apply) and x.name == "cast")
    fields = {x: y for x in casts for y in x.operands if isinstance(y, Apply) and y.dtype == UINT8}
    return TermRewriter(terms={x: terms.cast(widened(y), x.dtype) for x, y in fields.items()})(term)


def _merged(contraction: Contraction) -> tuple[Contraction, Symbol, Term, Term]:
    """With one axis of depth; that axis; and the factors, narrow if tensor cores take them."""
    contraction, depth = contraction.with_merged_depth()
    left, right = gpu_choice.narrow_factors(contraction) or contraction.factors
    return contraction, depth, left, _in_words(right)


@attrs.frozen
class SkinnyTiling:
    """`k_lanes` lanes of a warp, and `slices` warps, share their columns and divide the depth.

    In a step a thread takes `runs` runs of `run` consecutive `k`, for each of its `columns`. Its
    vectors have `vector` elements, along the depth if `k_major`.
    """

    height: int
    columns: int
    k_lanes: int
    slices: int
    run: int
    runs: int
    vector: int
    k_major: bool
    uses_mma: bool

    @property
    def width(self) -> int:
        return _WARPS // self.slices * ptx.WARP // self.k_lanes * self.columns

    @property
    def tile_k(self) -> int:
        return self.slices * self.k_lanes * self.run * self.runs

    def cost(self, contraction: Contraction, target: Target) -> WorkgroupCost:
        """Fitted to measurements on sm_90."""
        words = max(contraction.reduction.dtype.itemsize // 4, 1)
        right = contraction.factors[1]
        depths, widening = self.run * self.runs, terms.cost(terms.walk([right]))
        rows = -(-self.height // _MMA_ROWS) if self.uses_mma else self.height
        per_element = widening + 12 / self.vector + rows * words
        issued = depths * (self.columns * per_element + 2 * rows * words)
        shuffles = 0 if self.uses_mma else self.k_lanes.bit_length() - 1
        ending = rows * self.columns * words * (4 + 4 * shuffles) + 100
        return WorkgroupCost(
            _WARPS * ptx.WARP,
            registers=min(255, 56 + 3 * rows * self.columns * words),
            shared_bytes=4 * words * self.slices * self.height * self.width,
            busy_per_step=_WARPS * issued / 4,
            latency_per_step=1500 + 2 * issued + 20 * rows * self.runs,
            busy_once=_WARPS * ending / 4,
            latency_once=1500 + 2 * ending,
        )

    def launches(self, contraction: Contraction, target: Target) -> list[Launch]:
        contraction, depth, left, right = _merged(contraction)
        size = _WARPS * ptx.WARP

        def emit(emitter: KernelEmitter, workgroup: Size) -> None:
            origin = locate_tile(contraction, self.height, self.width, workgroup)
            kind = _MmaThread if self.uses_mma else _Thread
            thread = threads.thread_id(emitter, size)
            kind(emitter, contraction, self, depth, left, right, thread, *origin).emit()

        tiles = tile_count(contraction, self.height, self.width)
        return [Launch.of(contraction.kernel, tiles, emit, size)]


def tilings(contraction: Contraction, target: Target) -> Iterator[SkinnyTiling]:
    axes, column = contraction.kernel.reduction_axes, contraction.column
    uses_mma = gpu_choice.narrow_factors(contraction) is not None
    load = _largest_load(contraction.factors[1])
    k_major = load is None or gpu_choice.coalesces_along_depth(load, column, axes)
    contraction, depth, _, right = _merged(contraction)
    widest, nbytes = _vector(right, depth if k_major else column)
    height, is_plain = extent(contraction.row), isinstance(right, Load)
    if not isinstance(height, int):
        height = _MMA_ROWS if uses_mma else _SYMBOLIC_HEIGHT
    # One instruction takes two registers of each column from each of four lanes.
    unit = 8 // right.dtype.itemsize if uses_mma else 1
    words = max(contraction.reduction.dtype.itemsize // 4, 1)
    most = min(_BYTES_IN_FLIGHT * widest // nbytes, _MAX_IN_FLIGHT, 32 * widest)
    if not uses_mma:  # Each row adds its own instructions and loads.
        widest, most = min(widest, max(32 // height, 4)), min(most, max(512 // height, 32))

    def divides_depth(length: int) -> bool:
        return sizes.exact_quotient(extent(depth), length) is not None

    for columns, slices in itertools.product((1, 2, 4, 8), (1, 2, 4, 8)):
        width = widest if k_major else min(widest, columns)
        if k_major:
            run, k_lanes = width, 8 if width > 1 else ptx.WARP
            if uses_mma and is_plain and width > 1 and divides_depth(2 * run):
                run *= 2  # Four lanes then take a whole cache line.
        else:
            aligned = (n for n in (8, 4) if divides_depth(n))
            run, k_lanes = min(next(aligned, 1), max(unit, 4)), 4 if width > 1 else 2
        runs = max(most // (columns * run), -(-unit // run))
        tiling = SkinnyTiling(
            height,
            columns,
            4 if uses_mma else k_lanes,
            slices,
            run,
            runs,
            width,
            k_major,
            uses_mma,
        )
        fits = columns > 1 if uses_mma else height * columns * words <= _MAX_ACCUMULATORS
        # With fewer columns, the loads of several rows take longer than the products.
        fits = fits and (uses_mma or height * words <= 2 or columns * words >= 4)
        is_busy = slices == 1 or slices * tiling.k_lanes * run <= assumed(count(axes))
        if fits and is_busy and (columns < 8 or not k_major):
            yield tiling


@attrs.frozen
class _Thread:
    """One thread's part of a tile, with an accumulator for each row and each of its columns."""

    emitter: KernelEmitter
    contraction: Contraction
    tiling: SkinnyTiling
    depth: Symbol
    left: Term
    right: Term
    thread: Size
    point: Point
    top: Size
    first_column: Size

    @property
    def _lanes(self) -> tuple[Size, Size]:
        """The thread's place in its warp: along the depth, and along the columns."""
        lane, k_lanes = self.thread % ptx.WARP, self.tiling.k_lanes
        if self.tiling.k_major or self.tiling.uses_mma:
            return lane % k_lanes, lane // k_lanes
        return lane // (ptx.WARP // k_lanes), lane % (ptx.WARP // k_lanes)

    @property
    def _slice(self) -> Size:
        return self.thread // ptx.WARP % self.tiling.slices

    @property
    def _columns(self) -> list[Size]:
        tiling, across = self.tiling, ptx.WARP // self.tiling.k_lanes
        first = self.thread // ptx.WARP // tiling.slices * across * tiling.columns
        width = 1 if tiling.k_major else tiling.vector
        starts = (n // width * across + self._lanes[1] for n in range(tiling.columns))
        return [first + start * width + n % width for n, start in enumerate(starts)]

    @property
    def _rows(self) -> Sequence[Size]:
        """Those of the left operand that the thread loads."""
        return range(self.tiling.height)

    def _at(self, k: Size, variable: Symbol, position: Size, *, across: bool = False) -> Point:
        """A run along the depth, or a vector `across` columns. `k` must be in bounds."""
        width = self.tiling.vector if across else 1
        inside = clamped(self.emitter, position // width, extent(variable) // width) * width
        point = self.point.at({self.depth: k, variable: inside})
        if across:
            return point.along(variable, inside, width)
        return point.along(self.depth, k, self.tiling.run)

    def _right_points(self, k: Size) -> list[Point]:
        tiling, column = self.tiling, self.contraction.column
        columns = [self.first_column + each for each in self._columns]
        if tiling.k_major:
            return [self._at(k, column, each) for each in columns]
        return [
            self._at(k + n, column, each, across=True)
            for each in columns[:: tiling.vector]
            for n in range(tiling.run)
        ]

    def _loaded(self, load: Load, point: Point) -> list[VectorValue]:
        """The element of each lane."""
        x = self.emitter.evaluate(load, point)
        run = aligned_run(self.emitter.address(load, point), point.width)
        if x.width == 1 or run is None:
            return _scalars(x) * (point.width // x.width)
        distinct = _scalars(vectors.shuffle(x, x, [run[1].index(n) for n in sorted({*run[1]})]))
        return [distinct[n] for n in run[1]]

    def _elements(self, term: Term, point: Point) -> list[VectorValue]:
        """Loads vectors but computes on scalars, so that the shifts which unpack fields fold."""
        emitter, lane = self.emitter, sizes.symbols_of(vectors.lane(point.width))
        loads = terms.loads([term])
        loaded = {each: self._loaded(each, point) for each in loads}

        def element(number: int) -> VectorValue:
            own = dict.fromkeys(lane, number)
            bindings = {axis: sizes.substitute(x, own) for axis, x in point.bindings.items()}
            known: dict[Term, VectorValue] = {x: y[number] for x, y in loaded.items()}
            return emitter.evaluate(term, Point(bindings, known))

        return list(map(element, range(point.width)))

    def _blocks(self, k: Size, remaining: Size, points: Sequence[Point]) -> tuple[_Block, _Block]:
        """Both operands for the run from `k` on, or zeros unless `remaining` is positive."""
        run, rows = self.tiling.run, (self.top + row for row in self._rows)
        left = [self._elements(self.left, self._at(k, self.contraction.row, row)) for row in rows]
        right = [self._elements(self.right, point) for point in points]
        if not self.tiling.k_major:
            squares = (right[n : n + run] for n in range(0, len(right), run))
            right = [list(column) for each in squares for column in zip(*each, strict=True)]
        if sizes.is_less(0, remaining):
            return left, right
        exists = self.emitter.indices.nonnegative(remaining - 1, 1)
        left, right = ([[lanes.select(exists, x, 0) for x in y] for y in z] for z in (left, right))
        return left, right

    def _step(self, length: Size, step: Size, sums: State) -> State:
        """Takes the first `length` terms of a step's, at most."""
        tiling, run = self.tiling, self.tiling.run
        stride, total = tiling.tile_k // tiling.runs, self.point.resolve(extent(self.depth))
        own = (self._slice * tiling.k_lanes + self._lanes[0]) * run
        starts: list[tuple[Size, Size]] = []
        for first in range(0, length if isinstance(length, int) else tiling.tile_k, stride):
            k = step * tiling.tile_k + first + own
            if sizes.is_nonnegative(length - first - stride):
                starts.append((k, 1))
            else:
                starts.append((clamped(self.emitter, k // run, total // run) * run, total - k))
        points = [self._right_points(k) for k, _ in starts]
        threads.issue_loads(self.emitter, [self.right], [x for each in points for x in each])
        return self._multiply(sums, map(self._blocks, *zip(*starts, strict=True), points))

    def _multiply(self, sums: State, blocks: Iterator[tuple[_Block, _Block]]) -> State:
        multiply_add, added = self.emitter.arithmetic.multiply_add, list(sums)
        for left, right in blocks:
            for n, (row, column) in enumerate(itertools.product(left, right)):
                for x, y in zip(row, column, strict=True):
                    added[n] = multiply_add(x, y, added[n])
        return added

    def _coordinates(self) -> list[tuple[Size, Size]]:
        """The row and column in the tile of each accumulator."""
        return list(itertools.product(self._rows, self._columns))

    def _warp_totals(self, sums: State) -> tuple[State, Size]:
        """The warp's sums, and a number that is positive in the lanes that store them."""
        tiling = self.tiling
        stride = 1 if tiling.k_major else ptx.WARP // tiling.k_lanes
        for level in range(tiling.k_lanes.bit_length() - 1):
            sums = [x + ptx.shuffle(x, stride << level) for x in sums]
        return sums, 1 - self._lanes[0]

    def emit(self) -> None:
        emitter, tiling, loops = self.emitter, self.tiling, self.emitter.loops
        length, dtype = self.point.resolve(extent(self.depth)), self.contraction.reduction.dtype
        zeros = [emitter.constant(0, dtype, 1)] * len(self._coordinates())
        steps, rest = length // tiling.tile_k, length % tiling.tile_k
        sums = loops.for_loop(0, steps, zeros, functools.partial(self._step, tiling.tile_k))
        self._finish(loops.if_positive(rest, sums, functools.partial(self._step, rest, steps)))

    def _finish(self, sums: State) -> None:
        """Adds the slices in shared memory, and runs the epilogue."""
        emitter, tiling, size = self.emitter, self.tiling, _WARPS * ptx.WARP
        area = tiling.height * tiling.width
        shared = SharedArray.allocate(emitter, sums[0].dtype, tiling.slices * area)
        totals, is_first = self._warp_totals(sums)
        for (row, column), x in zip(self._coordinates(), totals, strict=True):
            slot = self._slice * area + row * tiling.width + column
            store = functools.partial(shared.store, slot, x)
            emitter.loops.when_positive(sizes.minimum(is_first, tiling.height - row), store)
        threads.barrier(emitter)

        def finish(slot: Size) -> None:
            parts = (shared.load(n * area + slot) for n in range(tiling.slices))
            position = self.top + slot // tiling.width, self.first_column + slot % tiling.width
            total = functools.reduce(VectorValue.__add__, parts)
            emit_epilogue(emitter, self.contraction, self.point, *position, total)

        def turn(number: Size) -> None:
            slot = number * size + self.thread
            emitter.loops.when_positive(area - slot, functools.partial(finish, slot))

        emitter.loops.for_each(0, -(-area // size), turn)


class _MmaThread(_Thread):
    """The instruction takes the product transposed: 16 columns of the result by 8 rows."""

    @property
    def _rows(self) -> Sequence[Size]:
        return [n + self._lanes[1] for n in range(0, self.tiling.height, _MMA_ROWS)]

    def _coordinates(self) -> list[tuple[Size, Size]]:
        columns = self._columns
        return [
            (top + 2 * self._lanes[0] + n % 2, columns[pair + n // 2])
            for top in range(0, self.tiling.height, _MMA_ROWS)
            for pair in range(0, len(columns), 2)
            for n in range(4)
        ]

    def _multiply(self, sums: State, blocks: Iterator[tuple[_Block, _Block]]) -> State:
        left, right = (
            [
                fragments.registers(self.emitter, [*itertools.chain(*runs)])
                for runs in zip(*side, strict=True)
            ]
            for side in zip(*blocks, strict=True)
        )
        added, types = list(sums), (self.right.dtype, self.left.dtype)
        for k in range(0, len(left[0]), 2):
            for n, (row, pair) in enumerate(itertools.product(left, range(0, len(right), 2))):
                columns = [right[pair + i % 2][k + i // 2] for i in range(4)]
                held = slice(4 * n, 4 * n + 4)
                added[held] = fragments.mma_half(added[held], columns, row[k : k + 2], types)
        return added

    def _warp_totals(self, sums: State) -> tuple[State, Size]:
        return sums, 1
