"""Emits a kernel's terms as MLIR. Schedules choose the loops, and call this for their bodies."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.elementwise import Arithmetic
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import Loops
from fusion_mlir.codegen.memory import Memory
from fusion_mlir.codegen.vectors import LaneIndices
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.kernel import Store
from fusion_mlir.kernels.terms import MemRef, Term


@attrs.frozen
class Point:
    """An iteration of a kernel's loop nest, in `width` lanes. `count` of them, or all, are active.

    `bindings` gives each induction variable in terms of the emitted loops. `known` caches the terms
    evaluated here, so a point is valid only in the block for which it was made.
    """

    bindings: dict[Symbol, Size] = attrs.Factory(dict)
    known: dict[Term, VectorValue] = attrs.Factory(dict)
    width: int = 1
    count: Size | None = None

    def at(self, bindings: Mapping[Symbol, Size]) -> Point:
        """A copy with more variables bound."""
        return Point({**self.bindings, **bindings}, dict(self.known), self.width, self.count)

    def within(self, variables: Sequence[Symbol], position: Size) -> Point:
        """A copy at the row-major `position` of the nest over `variables`."""
        shape = tuple(self.resolve(indices.extent(variable)) for variable in variables)
        return self.at(dict(zip(variables, indices.unflatten(position, shape), strict=True)))

    def along(self, variable: Symbol, first: Size, width: int, count: Size | None = None) -> Point:
        """A copy that is vectorised along `variable`, from `first` on."""
        moved = self.at({variable: first + vectors.lane(width)})
        return attrs.evolve(moved, width=width, count=count)

    def resolve(self, size: Size) -> Size:
        return sizes.substitute(size, self.bindings)


class KernelEmitter:
    """Emits at the current insertion point. A value that is uniform across lanes has width 1."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic, self.target = arithmetic, arithmetic.machine.target
        self.loops = Loops()
        self.indices = LaneIndices(self.loops)
        self.memory = Memory(self.loops, self.indices, arithmetic)
        self._scalars: dict[MemRef, VectorValue] = {}

    def bind_scalar(self, buffer: MemRef, bits: ir.Value) -> None:
        """Gives a scalar operand its value, from the launch constant that carries its bits."""

        def emit() -> VectorValue:
            narrow = ir.IntegerType.get_signless(8 * buffer.dtype.itemsize)
            value = bits if bits.type == narrow else arith.trunci(narrow, bits)
            stored = lanes.storage_type(buffer.dtype)
            value = value if stored == narrow else arith.bitcast(stored, value)
            return self.arithmetic.from_storage(value, buffer.dtype, 1)

        self._scalars[buffer] = self.loops.hoisted((), emit)

    def bind_operand(self, formal: MemRef, actual: MemRef, *, written: bool) -> None:
        """Makes an operand of a kernel that is emitted inline stand for its caller's memory."""
        if actual in self._scalars:
            self._scalars[formal] = self._scalars[actual]
        else:
            self.memory.alias(formal, actual, 0, written=written)

    def constant(
        self, number: dtypes.Number | dtypes.Literal, dtype: DType, width: int
    ) -> VectorValue:
        return self.loops.hoisted((), lambda: lanes.constant(number, dtype, width))

    def splat(self, x: VectorValue, width: int) -> VectorValue:
        return self.loops.hoisted([x.value], lambda: lanes.splat(x, width))

    def apply(self, name: str, *operands: VectorValue, dtype: DType | None = None) -> VectorValue:
        """An element-wise primitive, with scalar operands broadcast."""
        width = max(x.width for x in operands)
        wide = [self.splat(x, width) for x in operands]
        result = operands[-1].dtype if dtype is None else dtype
        values = [x.value for x in wide]
        return self.loops.hoisted(values, lambda: self.arithmetic.apply(name, wide, result))

    def evaluate(self, root: Term, point: Point) -> VectorValue:
        """Emits `root` and whatever it needs that `point` does not yet know."""
        for term in terms.walk([root], point.known):
            point.known[term] = self._emit(term, point)
        return point.known[root]

    def vector(self, root: Term, point: Point) -> VectorValue:
        """`evaluate`, broadcast to the width of the point."""
        return self.splat(self.evaluate(root, point), point.width)

    def address(self, term: Term, point: Point) -> Size:
        """The address of a load, in terms of the emitted loops."""
        self.look_up(term, point)
        return point.resolve(term.indices[0])

    def store(self, store: Store, point: Point) -> None:
        value = self.evaluate(store.value, point)
        if store.condition is None:
            self.write(store.target, value, point)
            return
        mask, address = self.evaluate(store.condition, point), self.address(store.target, point)

        if mask.width > 1:
            self.memory.masked_store(store.target.buffer, address, value, mask, point.count)
        else:
            self.loops.when(mask.value, lambda: self.write(store.target, value, point))

    def write(self, target: terms.Load, value: VectorValue, point: Point) -> None:
        address = self.address(target, point)
        self.memory.store(target.buffer, address, value, point.width, point.count)

    def look_up(self, term: Term, point: Point) -> None:
        """Evaluates the term's indices that come from data, and binds them at `point`."""
        for lookup in term.lookups:
            if lookup in point.bindings:
                continue
            # Unpinned, an index made from a bool becomes a cast that IREE cannot put in SPIR-V.
            found = self.arithmetic.machine.pin(self.evaluate(lookup.term, point))
            point.bindings[lookup] = self.indices.name(found, lookup.extent)

    def _emit(self, term: Term, point: Point) -> VectorValue:
        self.look_up(term, point)
        resolved = [point.resolve(index) for index in term.indices]
        match term:
            case terms.Constant():
                return self.constant(term.literal, term.dtype, 1)
            case terms.Apply():
                operands = (point.known[operand] for operand in term.operands)
                return self.apply(term.name, *operands, dtype=term.dtype)
            case terms.Load() if term.buffer in self._scalars:
                return self._scalars[term.buffer]
            case terms.Load():
                return self.memory.load(
                    term.buffer,
                    resolved[0],
                    point.width,
                    point.count,
                    maybe_out_of_bounds=term.maybe_out_of_bounds,
                )
            case terms.Position():
                width = 1 if self.indices.split(resolved[0])[1] == 0 else point.width
                position = self.indices.integers(resolved[0], width)
                return self.loops.hoisted([position.value], lambda: position.convert(term.dtype))
            case terms.Inside():
                tests = (self.indices.nonnegative(margin, point.width) for margin in resolved)
                return functools.reduce(functools.partial(self.apply, "and"), tests)
        raise AssertionError(f"the schedule gave no value for a {type(term).__name__}")
