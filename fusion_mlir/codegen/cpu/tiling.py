"""Tiles a loop nest into workgroups, and its innermost loop into vectors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import attrs

from fusion_mlir.codegen import vectors
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel, stride_of
from fusion_mlir.kernels.versioning import KernelVersion, common_versions

# The elements per workgroup of a plain map. `cpu_model.grain` gives those of any kernel.
GRAIN = 1 << 14


def fitted_width(native: int, unroll: int, length: Size) -> int:
    """A width of up to `unroll` registers of `native` lanes; less if `length` wastes them."""
    width = native * unroll
    if isinstance(length, int):
        while width > native and length % width and length < 8 * width:
            width //= 2
        while width > 1 and width // 2 >= length:
            width //= 2
    return width


def balanced_tile_size(total: Size, limit: int) -> int:
    """The smallest tile size that covers `total` in as few tiles as `limit` does."""
    return -(-total // -(-total // limit)) if isinstance(total, int) else limit


def clipped(side: int, start: Size, length: Size) -> Size:
    """The part of the tile at `start` that lies within `length`."""
    return side if length % side == 0 else sizes.minimum(side, length - start)


def can_overlap(kernel: Kernel, variable: Symbol) -> bool:
    """Whether vectors may start anywhere along `variable`, and recompute some elements."""
    regular = all(stride_of(access, variable) is not None for access in kernel.accesses)
    return regular and set(kernel.reads).isdisjoint(kernel.writes)


def _version_applies(emitter: KernelEmitter, version: KernelVersion, point: Point) -> VectorValue:
    tests = []
    for margin in version.margins:
        uniform, varying = emitter.indices.split(point.resolve(margin))
        least = uniform + min(vectors.lane_offsets(varying, point.width) or [0])
        tests.append(emitter.indices.nonnegative(least, 1))
    return functools.reduce(functools.partial(emitter.apply, "and"), tests)


def emit_masked_tail(
    emitter: KernelEmitter,
    point: Point,
    variable: Symbol,
    width: int,
    state: State,
    step: Callable[[Point, State], State],
) -> State:
    """Emits `step` for the last, partial vector along `variable`, if there is one."""
    length = point.resolve(extent(variable))
    remainder = length % width
    tail = point.along(variable, length // width * width, width, remainder)
    return emitter.loops.if_positive(remainder, state, lambda state: step(tail, state))


def for_each_vector(
    emitter: KernelEmitter,
    point: Point,
    variable: Symbol,
    width: int,
    span: tuple[Size, Size],
    state: State,
    step: Callable[[Point, Size, State], State],
) -> State:
    """Steps over the `span`, a start and a count, of `variable`. `step` gets the offset in it."""
    first, length = span

    def vector(number: Size, state: State, count: Size | None = None) -> State:
        at = point.along(variable, first + number * width, width, count)
        return step(at, number * width, state)

    whole, odd = length // width, emitter.loops.named(length % width)
    state = emitter.loops.for_loop(0, whole, state, vector)
    return emitter.loops.if_positive(odd, state, lambda state: vector(whole, state, odd))


@attrs.frozen
class Tiling:
    """Gives each workgroup several rows (points of `outer`), or a piece of one long row.

    A row runs along `inner` in vectors. `weight` is the elements of work for each point. With
    `overlap`, a row's last vector overlaps the one before instead of being masked.
    """

    outer: Sequence[Symbol]
    inner: Symbol | None = None
    width: int = 1
    weight: Size = 1
    overlap: bool = False
    grain: int = GRAIN

    @property
    def _length(self) -> Size:
        return 1 if self.inner is None else extent(self.inner)

    @property
    def _vectors(self) -> Size:
        return sizes.ceildiv(self._length, self.width)

    @property
    def _vectors_per_workgroup(self) -> Size:
        return sizes.maximum(self.grain // sizes.maximum(self.weight * self.width, 1), 1)

    @property
    def _pieces(self) -> Size:
        return sizes.ceildiv(self._vectors, self._vectors_per_workgroup)

    @property
    def rows_per_workgroup(self) -> Size:
        return sizes.maximum(self._vectors_per_workgroup // sizes.maximum(self._vectors, 1), 1)

    @property
    def workgroup_count(self) -> Size:
        return sizes.ceildiv(indices.count(self.outer), self.rows_per_workgroup) * self._pieces

    def visit(
        self, emitter: KernelEmitter, workgroup: Size, visit: Callable[[Point], object]
    ) -> None:
        """Emits the loops of one workgroup, and calls `visit` for each vector."""
        named = emitter.loops.named
        rows = indices.count(self.outer)
        pieces = named(self._pieces)
        per_workgroup = named(self.rows_per_workgroup)
        first = workgroup // pieces * per_workgroup
        piece = workgroup % pieces
        stop = first + 1 if per_workgroup == 1 else sizes.minimum(first + per_workgroup, rows)

        def visit_row(row: Size) -> None:
            point = Point().within(self.outer, row)
            if self.inner is None:
                visit(point)
            else:
                self._visit_piece(emitter, point, self.inner, piece, pieces, visit)

        emitter.loops.for_each(first, stop, visit_row)

    def visit_versions(
        self,
        emitter: KernelEmitter,
        workgroup: Size,
        kernel: Kernel,
        visit: Callable[[Kernel, Point], object],
    ) -> None:
        """Like `visit`, with the first version of the kernel that holds in all lanes."""

        def visit_first(versions: Sequence[KernelVersion], point: Point) -> None:
            if not versions or point.count is not None:
                visit(kernel, point)
                return
            emitter.loops.if_else(
                _version_applies(emitter, versions[0], point).value,
                lambda: visit(versions[0].kernel, point.at({})),
                lambda: visit_first(versions[1:], point),
            )

        versions = [] if self.inner is None else common_versions(kernel, self.inner)
        self.visit(emitter, workgroup, functools.partial(visit_first, versions))

    def _visit_piece(
        self,
        emitter: KernelEmitter,
        point: Point,
        inner: Symbol,
        piece: Size,
        pieces: Size,
        visit: Callable[[Point], object],
    ) -> None:
        width, length = self.width, self._length
        overlap = self.overlap and sizes.is_less(width, length) and length % width != 0
        whole = self._vectors if overlap else length // width
        per_workgroup = self._vectors if pieces == 1 else sizes.ceildiv(self._vectors, pieces)

        def visit_vector(number: Size) -> None:
            first = sizes.minimum(number * width, length - width) if overlap else number * width
            visit(point.along(inner, first, width))

        def visit_tail(tail: Point, state: State) -> State:
            visit(tail)
            return state

        emitter.loops.for_each(
            piece * per_workgroup, sizes.minimum((piece + 1) * per_workgroup, whole), visit_vector
        )
        if not overlap and length % width != 0:
            is_last = piece - pieces + 2
            emitter.loops.when_positive(
                is_last, lambda: emit_masked_tail(emitter, point, inner, width, (), visit_tail)
            )
