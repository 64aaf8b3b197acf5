"""Copies a contraction's operands to shared memory, through registers, for its threads to read."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.threads import (
    SharedArray,
    clamped,
)
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.terms import Term
from fusion_mlir.targets import Target

PADDING = 4  # After each row of a tile, against bank conflicts.
# Consecutive threads copy this many `k` of a row. More would meet in one bank of shared memory.
_K_RUN = 16


class StagedOperand:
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
        self._shared = SharedArray.allocate(emitter, term.dtype, 2 * tile_k * (length + PADDING))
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
            if self._k_major:
                run = min(_K_RUN, self._tile_k)
                k = start // (run * self._length) * run + start % run
                self._items.append((k, start // run % self._length))
            else:
                self._items.append((start // self._length, start % self._length))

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
        return (k_tile % 2 * self._tile_k + k) * (self._length + PADDING) + position

    def put(self, k_tile: Size, fetched: Sequence[VectorValue]) -> None:
        for (k, position), x in zip(self._items, fetched, strict=True):
            for lane, part in enumerate(threads.unpack_lanes(x) if self._k_major else [x]):
                self._shared.store(self._address(k_tile, k + lane, position), part)

    def get(self, k_tile: Size, k: Size, position: Size, width: int) -> VectorValue:
        return self._shared.load(self._address(k_tile, k, position), width)

    def __len__(self) -> int:
        return len(self._items)
