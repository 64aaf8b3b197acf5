"""Per-lane index arithmetic, and shuffles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import Loops
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import BOOL, INT32, INT64, DType
from fusion_mlir.ir.sizes import Atom, Call, Expr, Size, Symbol

_LANE = "%lane"


def lane(width: int) -> Size:
    """The lane id, as a symbol for use in size expressions."""
    return Symbol(_LANE, width).expr if width > 1 else 0


def lane_offsets(size: Size, width: int) -> list[int] | None:
    """The value of `size` in each lane, if it depends on nothing but the lane id."""
    if any(symbol.name != _LANE for symbol in sizes.symbols_of(size)):
        return None
    return [sizes.evaluate(size, {_LANE: number}) for number in range(width)]


def shuffle(first: VectorValue, second: VectorValue, mask: Sequence[int]) -> VectorValue:
    """`vector.shuffle`: `mask` indexes the concatenation of `first` and `second`."""
    if len(mask) == 1:
        source, position = (
            (first, mask[0]) if mask[0] < first.width else (second, mask[0] - first.width)
        )
        return VectorValue(vector.extract(source.value, [], [position]), first.dtype, 1)
    return VectorValue(
        vector.shuffle(first.value, second.value, list(mask)), first.dtype, len(mask)
    )


def transposed(rows: Sequence[VectorValue]) -> list[VectorValue]:
    """Transposes a square matrix of vectors, by shuffles that mostly stay within 16 bytes."""
    width = len(rows)
    piece = min(width, max(2, 16 // max(rows[0].dtype.itemsize, 4)))
    rows = list(rows)
    for start in range(0, width, piece):
        square = rows[start : start + piece]
        for _ in range(piece.bit_length() - 1):
            square = [
                shuffle(square[row], square[row + piece // 2], _interleaving(width, piece, half))
                for row in range(piece // 2)
                for half in (0, 1)
            ]
        rows[start : start + piece] = square
    distance = piece
    while distance < width:
        for row in (row for row in range(width) if not row & distance):
            pair = rows[row], rows[row + distance]
            low = [i + width - distance if i & distance else i for i in range(width)]
            rows[row] = shuffle(*pair, low)
            rows[row + distance] = shuffle(*pair, [i + distance for i in low])
        distance *= 2
    return rows


def _interleaving(width: int, piece: int, half: int) -> list[int]:
    first = half * piece // 2
    return [i - i % piece + first + i % piece // 2 + i % 2 * width for i in range(width)]


def _fits_32_bits(size: Size) -> bool:
    calls = [a for a in (size.atoms if isinstance(size, Expr) else ()) if isinstance(a, Call)]
    sides = [side for call in calls for side in (call.left, call.right)]
    bounded = sizes.is_less(size, 1 << 30) and sizes.is_less(-(1 << 30), size)
    return bounded and all(map(_fits_32_bits, sides))


class LaneIndices:
    """Evaluates size expressions that contain the lane id, or a vector of gathered indices."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._vectors: dict[Symbol, VectorValue] = {}

    def name(self, indices: VectorValue, extent: Size | None = None) -> Size:
        """Wraps indices that come from data as a symbol, for use in size expressions."""
        if indices.width > 1:
            symbol = self._loops.fresh(extent)
            self._vectors[symbol] = indices
            return symbol.expr
        value = indices.value
        index = self._loops.hoisted([value], lambda: arith.index_cast(ir.IndexType.get(), value))
        return self._loops.name(index, extent)

    def _varies(self, atom: Atom) -> bool:
        return any(symbol.name == _LANE or symbol in self._vectors for symbol in atom.symbols)

    def split(self, size: Size) -> tuple[Size, Size]:
        """Splits `size` into the part that is uniform across lanes and the part that varies."""
        varying = sizes.from_terms(t for t in sizes.terms_of(size) if any(map(self._varies, t[0])))
        return size - varying, varying

    def _map(self, emit: Callable[..., VectorValue], *operands: VectorValue) -> VectorValue:
        return self._loops.hoisted([x.value for x in operands], lambda: emit(*operands))

    def integers(self, size: Size, width: int, dtype: DType | None = None) -> VectorValue:
        """`size` in each lane; as int32 if that is safe, unless `dtype` is given."""
        if dtype is None:
            dtype = INT32 if _fits_32_bits(size) else INT64
        uniform, varying = self.split(size)
        if varying == 0:
            return self._uniform(uniform, width, dtype)
        if (offsets := lane_offsets(varying, width)) is not None:
            parts = [self._table(offsets, dtype)]
        else:
            parts = [self._product(*term, width, dtype) for term in sizes.terms_of(varying)]
        if uniform != 0:
            parts.append(self._uniform(uniform, width, dtype))
        return functools.reduce(functools.partial(self._map, VectorValue.__add__), parts)

    def _uniform(self, size: Size, width: int, dtype: DType) -> VectorValue:
        index = self._loops.index(size)

        def emit() -> VectorValue:
            scalar = VectorValue(arith.index_cast(lanes.register_type(dtype, 1), index), dtype, 1)
            return lanes.splat(scalar, width)

        return self._loops.hoisted([index], emit, (index, dtype, width))

    def _table(self, numbers: Sequence[int], dtype: DType) -> VectorValue:
        type_ = lanes.register_type(dtype, len(numbers))

        def emit() -> VectorValue:
            attribute = ir.DenseElementsAttr.get(np.array(numbers).astype(dtype), type=type_)
            return VectorValue(arith.ConstantOp(type_, attribute).result, dtype, len(numbers))

        return self._loops.hoisted((), emit, (tuple(numbers), dtype))

    def _product(
        self, monomial: Sequence[Atom], scale: int, width: int, dtype: DType
    ) -> VectorValue:
        uniform = scale * sizes.product(a.expr for a in monomial if not self._varies(a))
        factors = [self._atom(atom, width, dtype) for atom in monomial if self._varies(atom)]
        if uniform != 1:
            factors.append(self._uniform(uniform, width, dtype))
        return functools.reduce(functools.partial(self._map, VectorValue.__mul__), factors)

    def _atom(self, atom: Atom, width: int, dtype: DType) -> VectorValue:
        if isinstance(atom, Symbol):
            if atom in self._vectors:
                return self._map(lambda x: x.convert(dtype), self._vectors[atom])
            return self._table(range(width), dtype)
        right = sizes.maximum(atom.right, 1) if atom.function == "floordiv" else atom.right
        sides = self.integers(atom.left, width, dtype), self.integers(right, width, dtype)
        divide = arith.divui if sizes.is_nonnegative(atom.left) else arith.floordivsi
        emit = {"min": arith.minsi, "max": arith.maxsi, "floordiv": divide}[atom.function]
        return self._map(lambda left, right: left.map(emit, right), *sides)

    def nonnegative(self, size: Size, width: int) -> VectorValue:
        """Whether `size >= 0`: one bool if all lanes agree, else one for each."""
        uniform, varying = self.split(size)
        if varying == 0:
            return VectorValue(self._loops.compare("sge", uniform, 0), BOOL, 1)
        if _fits_32_bits(varying):
            # Clamping changes no answer, and lets the lanes compare in 32 bits.
            bound = sizes.minimum(sizes.maximum(-uniform, -(1 << 30)), 1 << 30)
            sides = self.integers(varying, width, INT32), self._uniform(bound, width, INT32)
            return self._map(VectorValue.__ge__, *sides)
        return self._map(lambda x: x >= 0, self.integers(size, width))

    def prefix_mask(self, count: Size, width: int) -> VectorValue:
        """A mask of the first `count` lanes."""
        return self.nonnegative(count - 1 - lane(width), width)
