"""The contraction schedule: strips of rows against panels of columns, summed in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from fusion_mlir.codegen import vectors
from fusion_mlir.codegen.body import Body, Point
from fusion_mlir.codegen.combiners import Combiner
from fusion_mlir.codegen.cpu.division import fitted_width
from fusion_mlir.codegen.cpu.maps import map_launch
from fusion_mlir.codegen.cpu.reductions import longest, reduction_launches
from fusion_mlir.codegen.launches import Launch
from fusion_mlir.codegen.loops import State
from fusion_mlir.graph import sizes
from fusion_mlir.graph.sizes import Size, Symbol
from fusion_mlir.kernels import choice, contractions, splitting
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.terms import Buffer
from fusion_mlir.targets import Target

# The panels of one group stay in the second-level cache while its strips go by.
_PANEL_BYTES = 192 << 10
_MAX_COLUMNS = 256
# The multiply-adds of one group: about a tenth of a millisecond.
_GROUP_WORK = 1 << 22
_MIN_STRIPS = 8
# The sums in registers are added to the strip's totals this often, which bounds rounding errors.
_DEPTH_BLOCK = 512
# A right side that is read where it lies is read this many long rows at a time.
_STREAMS = 8
_STREAM_COLUMNS = 1024
_SMALL_RESULT = 1 << 15
_CHUNK_DEPTH = 256


def contraction_launches(contraction: Contraction, target: Target) -> list[Launch]:
    length = _chunk_length(contraction)
    maps, packed = contractions.pack(contraction, in_chunks=length is not None)
    launches = [map_launch(each, target) for each in maps]
    if length is None:
        return [*launches, _launch(packed, target)]
    partial, ending = splitting.split_reduction(packed.kernel, length)
    chunked = attrs.evolve(packed, kernel=partial, batch=(partial.kept[0], *packed.batch))
    return [*launches, _launch(chunked, target), *reduction_launches(ending, target)]


def _chunk_length(contraction: Contraction) -> int | None:
    """A deep sum with a small result is divided among the groups along its depth."""
    kept, (outermost, *inner) = count(contraction.kernel.kept), contraction.kernel.reduced
    depth = count(contraction.kernel.reduced)
    if (
        not isinstance(kept, int)
        or not isinstance(depth, int)
        or contractions.has_panels(contraction)
    ):
        return None
    if kept > _SMALL_RESULT or depth < 4 * _CHUNK_DEPTH or kept * depth < _GROUP_WORK:
        return None
    length = max(1, _CHUNK_DEPTH // estimate(count(inner)))
    return length if sizes.is_less(length, extent(outermost)) else None


def even_share(total: Size, most: int) -> int:
    """At most `most`, and no more than it takes to divide `total` into as few parts."""
    return -(-total // -(-total // most)) if isinstance(total, int) else most


def _streams(contraction: Contraction) -> bool:
    """Whether few rows meet a wide matrix that was not packed, so that reading it is the work."""
    few = estimate(extent(contraction.row)) <= 2 * contraction.tile.rows
    wide = estimate(extent(contraction.column)) > _MAX_COLUMNS
    return few and wide and not contractions.has_panels(contraction)


def _launch(contraction: Contraction, target: Target) -> Launch:
    tile, kernel = contraction.tile, contraction.kernel
    rows, columns = extent(contraction.row), extent(contraction.column)
    depth = estimate(longest(count(kernel.reduced), kernel))
    panel_bytes = depth * tile.columns * contraction.reduction.dtype.itemsize
    most = min(_PANEL_BYTES // panel_bytes, _MAX_COLUMNS // tile.columns)
    most = min(
        most, _GROUP_WORK // (depth * tile.columns * min(estimate(rows), _MIN_STRIPS * tile.rows))
    )
    most = _STREAM_COLUMNS // tile.columns if _streams(contraction) else most
    panels, strips = sizes.ceildiv(columns, tile.columns), sizes.ceildiv(rows, tile.rows)
    width = even_share(panels, max(1, most)) * tile.columns
    height = even_share(strips, max(_MIN_STRIPS, _GROUP_WORK // (depth * width * tile.rows)))
    across = Symbol("#across", sizes.ceildiv(columns, width))
    down = Symbol("#down", sizes.ceildiv(strips, height))
    nest = [*contraction.batch, across, down]

    def emit(body: Body, group: Size) -> None:
        point = Point().within(nest, group)
        left, part = point.resolve(across.expr) * width, point.resolve(down.expr)
        strip = Strip.of(body, contraction, width, target)
        each_strip(
            body, rows, tile.rows, part, height, lambda top, n: strip.emit(point, top, n, left)
        )

    return Launch.of(kernel, count(nest), emit)


def each_strip(
    body: Body, rows: Size, height: int, part: Size, share: int, visit: Callable[[Size, int], None]
) -> None:
    """Visits, by first row and height, the strips of one part; each part has `share` of them.

    A static number of rows ends in a lower strip. A symbolic one ends in a strip that overhangs.
    """
    whole = rows // height if isinstance(rows, int) else sizes.ceildiv(rows, height)
    stop = sizes.minimum((part + 1) * share, whole)
    body.loops.each(part * share, stop, lambda number: visit(number * height, height))
    if isinstance(rows, int) and (rest := rows % height):
        body.loops.when_positive((part + 1) * share - whole, lambda: visit(rows - rest, rest))


@attrs.frozen
class Strip:
    """Sums a few rows of up to `width` columns into `totals`, then runs the epilogue on them."""

    body: Body
    contraction: Contraction
    width: int
    totals: Buffer
    target: Target

    @staticmethod
    def of(body: Body, contraction: Contraction, width: int, target: Target) -> Strip:
        size = contraction.tile.rows * width
        totals = body.memory.allocate("totals", contraction.reduction.dtype, size)
        return Strip(body, contraction, width, totals, target)

    def emit(self, point: Point, top: Size, height: int, left: Size) -> None:
        """If the number of rows is symbolic, the strip may reach beyond the last one."""
        loops, contraction = self.body.loops, self.contraction
        rows, columns = extent(contraction.row), extent(contraction.column)
        step = contraction.tile.columns
        places = [top + number for number in range(height)]
        real: Size = height
        if not isinstance(rows, int):
            places = [sizes.minimum(place, rows - 1) for place in places]
            real = sizes.minimum(height, rows - top)
        length = (
            self.width if columns % self.width == 0 else sizes.minimum(self.width, columns - left)
        )
        padded = all(
            contractions.is_padded(contraction, t) for t in contraction.side(contraction.column)
        )

        def sum_panels(start: Size, stop: Size, *, adding: bool) -> None:
            def sum_panel(number: Size, active: Size | None = None) -> None:
                at = point.along(contraction.column, left + number * step, step, active)
                for row, total in enumerate(self._sum_tile(at, places, start, stop)):
                    address = row * self.width + number * step + vectors.lane(step)
                    if adding:
                        total += self.body.memory.load(self.totals, address, step)
                    self.body.memory.store(self.totals, address, total, step)

            loops.each(0, sizes.ceildiv(length, step) if padded else length // step, sum_panel)
            if not padded and columns % step != 0:
                loops.when_positive(length % step, lambda: sum_panel(length // step, length % step))

        outermost, *inner = contraction.kernel.reduced
        depth, most = (
            point.resolve(extent(outermost)),
            longest(extent(outermost), contraction.kernel),
        )
        block = max(
            1, (_STREAMS if _streams(contraction) else _DEPTH_BLOCK) // estimate(count(inner))
        )
        if sizes.is_nonnegative(2 * block - most):
            sum_panels(0, depth, adding=False)
        else:
            block = even_share(most, block)
            self._clear(height)

            def sum_block(number: Size) -> None:
                stop = (number + 1) * block
                stop = stop if depth % block == 0 else sizes.minimum(stop, depth)
                sum_panels(number * block, stop, adding=True)

            loops.each(0, sizes.ceildiv(depth, block), sum_block)
        loops.each(
            0,
            real,
            lambda n: self._finish_row(point.at({contraction.row: top + n}), n, left, length),
        )

    def _clear(self, height: int) -> None:
        body, step = self.body, self.contraction.tile.columns
        zeros = body.constant(0, self.totals.dtype, step)

        def clear(number: Size) -> None:
            body.memory.store(self.totals, number * step + vectors.lane(step), zeros, step)

        body.loops.each(0, height * self.width // step, clear)

    def _sum_tile(self, point: Point, rows: Sequence[Size], start: Size, stop: Size) -> State:
        """Each row's sum, in registers, over part of the outermost reduced variable."""
        body, contraction = self.body, self.contraction
        combiner = Combiner(body, contraction.reduction, point.width)
        right = contraction.side(contraction.column)

        def step(at: Point, sums: State) -> State:
            for term in right:
                body.evaluate(term, at)
            pairs = zip(rows, sums, strict=True)
            return [
                combiner.step([total], at.at({contraction.row: row}))[0] for row, total in pairs
            ]

        def sum_over(nest: Sequence[Symbol], at: Point, sums: State, *span: Size) -> State:
            if not nest:
                return step(at, sums)
            first, *rest = nest
            low, high = span or (0, extent(first))
            return body.loops.fold(
                low, high, sums, lambda n, s: sum_over(rest, at.at({first: n}), s)
            )

        zeros = [*combiner.start()] * len(rows)
        return sum_over(contraction.kernel.reduced, point, zeros, start, stop)

    def _finish_row(self, point: Point, row: Size, left: Size, length: Size) -> None:
        body, contraction = self.body, self.contraction
        kernel, column = contraction.kernel, contraction.column
        native = choice.native_width(kernel, column, self.target)
        width = min(fitted_width(native, 2, extent(column)), contraction.tile.columns)

        def finish(first: Size, active: Size | None) -> None:
            at = point.along(column, left + first, width, active)
            address = row * self.width + at.bindings[column] - left
            at.known[contraction.reduction] = body.memory.load(self.totals, address, width)
            for store in kernel.stores:
                body.store(store, at)

        body.loops.each(0, length // width, lambda number: finish(number * width, None))
        if extent(column) % width != 0:
            rest = length % width
            body.loops.when_positive(rest, lambda: finish(length // width * width, rest))
