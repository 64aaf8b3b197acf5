"""Vector loads and stores. The address decides: contiguous, broadcast, shuffled or gathered."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, memref, scf, vector
from numpy.typing import NDArray

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.elementwise import Arithmetic
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import Loops
from fusion_mlir.codegen.vectors import LaneIndices
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import BOOL, INT32, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels.terms import MemRef

# Lanes that lie within this many vectors of each other are loaded whole and then shuffled.
_SHUFFLE_REACH = 4
# With fewer lanes than this in each contiguous run, a gather is as fast.
_LANES_PER_RUN = 6


@attrs.frozen
class _BoundBuffer:
    reference: ir.Value
    offset: Size
    written: bool


class Memory:
    """A kernel's buffers. In every access, `count` is the number of active lanes; None is all."""

    def __init__(self, loops: Loops, indices: LaneIndices, arithmetic: Arithmetic) -> None:
        self._loops, self._indices, self._arithmetic = loops, indices, arithmetic
        self._bindings: dict[MemRef, _BoundBuffer] = {}
        self._allocated = collections.Counter[ir.Type]()

    def free_stack(self) -> None:
        """Lets `allocate` give the same memory again."""
        self._allocated.clear()

    def bind(self, buffer: MemRef, reference: ir.Value, offset: Size, *, written: bool) -> None:
        self._bindings[buffer] = _BoundBuffer(reference, offset, written)

    def allocate(self, name: str, dtype: DType, size: int) -> MemRef:
        """Allocates on the workgroup's stack."""
        buffer = MemRef(name, dtype, size, "stack")
        type_ = ir.MemRefType.get([size], lanes.storage_type(dtype))
        key = type_, self._allocated[type_]
        self._allocated[type_] += 1
        reference = self._loops.hoisted((), lambda: memref.alloca(type_, [], [], alignment=64), key)
        self.bind(buffer, reference, 0, written=True)
        return buffer

    def allocate_private(self, buffer: MemRef) -> None:
        """Gives a small buffer of fixed size memory of the thread's own, often just registers."""
        is_vulkan = self._arithmetic.machine.is_vulkan
        space = ir.Attribute.parse("#spirv.storage_class<Function>") if is_vulkan else None
        shape, element = [sizes.maximum(buffer.size, 1)], lanes.storage_type(buffer.dtype)
        type_ = ir.MemRefType.get(shape, element, memory_space=space)
        reference = self._loops.hoisted((), lambda: memref.alloca(type_, [], []))
        self.bind(buffer, reference, 0, written=True)

    def constant_table(self, name: str, numbers: NDArray[Any]) -> MemRef:
        """Read-only data of a CPU executable. Tables of one `name` must be equal."""
        buffer = MemRef(name, numbers.dtype, len(numbers))
        element = lanes.storage_type(buffer.dtype)
        type_ = ir.MemRefType.get([len(numbers)], element)

        def emit() -> ir.Value:
            module = ir.InsertionPoint.current.block.owner.operation
            while module.name != "builtin.module":
                module = module.parent
            data = ir.DenseElementsAttr.get(numbers, type=element)
            with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
                options = {"initial_value": data, "constant": True, "alignment": 64}
                memref.global_(name, type_, sym_visibility="private", **options)
            return memref.get_global(type_, name)

        self.bind(buffer, self._loops.hoisted((), emit, name), 0, written=False)
        return buffer

    def either(self, condition: ir.Value, stack: MemRef, other: MemRef) -> MemRef:
        """A buffer that is `stack` if `condition` holds, and otherwise `other`."""
        buffer, binding = attrs.evolve(other), self._bindings[other]
        first = memref.cast(binding.reference.type, self._bindings[stack].reference)
        offsets = map(self._loops.index, (self._bindings[stack].offset, binding.offset))
        offset = self._loops.name(arith.select(condition, *offsets))
        self.bind(buffer, arith.select(condition, first, binding.reference), offset, written=True)
        return buffer

    def assume_distinct(self, buffers: Sequence[MemRef]) -> None:
        """Tells LLVM that a store to one of the buffers changes none of the others."""
        references = [self._bindings[each].reference for each in buffers]
        types = [each.type for each in references]
        distinct = ir.Operation.create("memref.distinct_objects", types, references).results
        for buffer, reference in zip(buffers, distinct, strict=True):
            self._bindings[buffer] = attrs.evolve(self._bindings[buffer], reference=reference)

    def load_volatile(self, buffer: MemRef) -> ir.Value:
        """The first element, read from memory each time: another thread may have changed it."""
        start = memref.extract_aligned_pointer_as_index(self._bindings[buffer].reference)
        address = arith.index_castui(ir.IntegerType.get_signless(64), start)
        pointer = llvm.inttoptr(ir.Type.parse("!llvm.ptr"), address)
        return llvm.load(lanes.storage_type(buffer.dtype), pointer, volatile_=True)

    def alias(self, buffer: MemRef, other: MemRef, offset: Size, *, written: bool = True) -> None:
        """Redirects later accesses to `buffer` into `other`, shifted by `offset`."""
        binding = self._bindings[other]
        self.bind(buffer, binding.reference, binding.offset + offset, written=written)

    def _place(self, buffer: MemRef, address: Size) -> tuple[ir.Value, list[ir.Value]]:
        binding = self._bindings[buffer]
        return binding.reference, [self._loops.index(address + binding.offset)]

    def load(
        self,
        buffer: MemRef,
        address: Size,
        width: int = 1,
        count: Size | None = None,
        *,
        maybe_out_of_bounds: bool = False,
    ) -> VectorValue:
        """The result has width 1 if all lanes read the same element."""
        if buffer.words_of is not None:
            return self._load_words(*buffer.words_of, address, width, count, maybe_out_of_bounds)
        uniform, varying = self._indices.split(address)
        if varying == 0:
            if maybe_out_of_bounds:
                uniform = sizes.maximum(sizes.minimum(uniform, buffer.size - 1), 0)
            return self._load_run(buffer, uniform, 1, None)
        offsets = vectors.lane_offsets(varying, width)
        if offsets == list(range(width)) and not maybe_out_of_bounds:
            return self._load_run(buffer, uniform, width, count)
        bounded = maybe_out_of_bounds or count is not None
        if offsets is not None and not bounded and _is_part_of_pairs(buffer, uniform, offsets):
            # The loads of both parts then share their two vectors.
            first = uniform - uniform % 2 + min(offsets)
            halves = (self._load_run(buffer, first + n * width, width, None) for n in range(2))
            places = [offset - min(offsets) + (uniform % 2 == 1) for offset in offsets]
            return self._shuffle(next(halves), next(halves), places)
        runs = [] if offsets is None else _contiguous_runs(offsets, width)
        if offsets is None or len(runs) > max(1, width // _LANES_PER_RUN):
            return self._gather(buffer, address, width, bounded)
        loaded = None
        for first, last in runs:
            run = self._load_run(buffer, uniform + first, last - first + 1, None, bounded=bounded)
            inside = [first <= offset <= last for offset in offsets]
            shuffle_mask = [
                offset - first if taken else 0
                for offset, taken in zip(offsets, inside, strict=True)
            ]
            if run.width == 1:
                run = self._loops.hoisted([run.value], functools.partial(lanes.splat, run, width))
            elif shuffle_mask != list(range(run.width)):
                run = self._shuffle(run, run, shuffle_mask)
            blend = [number + width * taken for number, taken in enumerate(inside)]
            loaded = run if loaded is None else self._shuffle(loaded, run, blend)
        assert loaded is not None
        return loaded

    def _load_words(
        self,
        buffer: MemRef,
        group: int,
        address: Size,
        width: int,
        count: Size | None,
        bounded: bool,
    ) -> VectorValue:
        uniform, varying = self._indices.split(address)
        field = np.dtype(f"i{4 // group}")
        if varying in (0, vectors.lane(width)):
            width, count = (1, None) if varying == 0 else (width, count)
            active = None if count is None else group * count
            run = self._load_run(buffer, group * uniform, group * width, active, bounded=bounded)
            words = vector.bitcast(
                ir.VectorType.get([width], lanes.storage_type(INT32)), run.convert(field).value
            )
            return VectorValue(words if width > 1 else vector.extract(words, [], [0]), INT32, width)
        fields = (
            self.load(buffer, group * address + n, width, count, maybe_out_of_bounds=bounded)
            .convert(field)
            .unsigned.convert(INT32)
            << n * (32 // group)
            for n in range(group)
        )
        return functools.reduce(VectorValue.__or__, fields)

    def _shuffle(
        self, first: VectorValue, second: VectorValue, shuffle_mask: list[int]
    ) -> VectorValue:
        operands = first.value, second.value
        return self._loops.hoisted(operands, lambda: vectors.shuffle(first, second, shuffle_mask))

    def _load_run(
        self, buffer: MemRef, start: Size, width: int, count: Size | None, *, bounded: bool = False
    ) -> VectorValue:
        """Loads `width` consecutive elements. With `bounded`, masks those outside the buffer."""
        if bounded and width == 1:
            return self.load(buffer, start, maybe_out_of_bounds=True)
        place = self._place(buffer, start)
        type_ = lanes.widened(lanes.storage_type(buffer.dtype), width)
        mask = None if count is None else self._indices.prefix_mask(count, width).value
        limits = [self._loops.index(size) for size in (start, buffer.size)] if bounded else []

        def emit() -> VectorValue:
            if width == 1:
                value = memref.load(*place)
            elif bounded:
                value = _load_in_bounds(type_, place, *limits)
            elif mask is not None:
                value = vector.maskedload(type_, *place, mask, _zeros(type_))
            else:
                value = vector.load(type_, *place)
            return self._arithmetic.from_storage(value, buffer.dtype, width)

        if self._bindings[buffer].written:
            return emit()
        return self._loops.hoisted(
            [*place[1], *limits, *([mask] if mask else [])], emit, is_load=True
        )

    def _gather(self, buffer: MemRef, address: Size, width: int, bounded: bool) -> VectorValue:
        uniform, varying = self._indices.split(address)
        if bounded:
            uniform, varying = 0, sizes.maximum(sizes.minimum(address, buffer.size - 1), 0)
        place = self._place(buffer, uniform)
        offsets = self._indices.integers(varying, width)
        type_ = lanes.widened(lanes.storage_type(buffer.dtype), width)

        def emit() -> VectorValue:
            all_lanes = lanes.constant(True, BOOL, width).value
            value = vector.gather(type_, *place, offsets.value, all_lanes, _zeros(type_))
            return self._arithmetic.from_storage(value, buffer.dtype, width)

        if self._bindings[buffer].written:
            return emit()
        return self._loops.hoisted([*place[1], offsets.value], emit, is_load=True)

    def store(
        self,
        buffer: MemRef,
        address: Size,
        x: VectorValue,
        width: int = 1,
        count: Size | None = None,
    ) -> None:
        """Stores `x`. The lanes' addresses must be distinct."""
        uniform, varying = self._indices.split(address)
        place = self._place(buffer, uniform)
        value = self._arithmetic.to_storage(lanes.splat(x, width))
        if width == 1:
            memref.store(value, *place)
            return
        if varying == vectors.lane(width) and count is None:
            vector.store(value, *place)
            return
        mask = self._indices.prefix_mask(width if count is None else count, width)
        self._store_lanes(place, varying, value, mask)

    def masked_store(
        self, buffer: MemRef, address: Size, x: VectorValue, mask: VectorValue, count: Size | None
    ) -> None:
        """Stores the lanes of `x` where `mask` holds, and does not touch the others' memory."""
        uniform, varying = self._indices.split(address)
        value = self._arithmetic.to_storage(lanes.splat(x, mask.width))
        if count is not None:
            mask = mask & self._indices.prefix_mask(count, mask.width)
        self._store_lanes(self._place(buffer, uniform), varying, value, mask)

    def _store_lanes(
        self,
        place: tuple[ir.Value, list[ir.Value]],
        offsets: Size,
        value: ir.Value,
        mask: VectorValue,
    ) -> None:
        if offsets == vectors.lane(mask.width):
            vector.maskedstore(*place, mask.value, value)
        else:
            offset_vector = self._indices.integers(offsets, mask.width).value
            vector.scatter(None, *place, offset_vector, mask.value, value)

    def prefetch(self, buffer: MemRef, address: Size, *, soon: bool = True) -> None:
        """Prefetches the first lane's cache line, which may lie outside the buffer."""
        if buffer.words_of is not None:
            address, buffer = address * buffer.words_of[1], buffer.base
        memref.prefetch(
            *self._place(buffer, self._indices.split(address)[0]), False, 2 + soon, True
        )


def _is_part_of_pairs(buffer: MemRef, start: Size, offsets: list[int]) -> bool:
    """Whether the lanes read the same half of consecutive pairs, all of which exist."""
    is_alternate = sorted(offsets) == list(range(min(offsets), min(offsets) + 2 * len(offsets), 2))
    return is_alternate and offsets[0] == 0 and buffer.size % 2 == 0 and isinstance(start % 2, int)


def _contiguous_runs(offsets: list[int], width: int) -> list[list[int]]:
    """The first and last offset of each run that is worth loading whole."""
    runs: list[list[int]] = []
    for offset in sorted(offsets):
        if runs and offset - runs[-1][0] < _SHUFFLE_REACH * width and offset - runs[-1][1] <= width:
            runs[-1][1] = offset
        else:
            runs.append([offset, offset])
    return runs


def _zeros(type_: ir.Type) -> ir.Value:
    element = ir.VectorType(type_).element_type
    is_integer = isinstance(element, ir.IntegerType)
    zero = ir.IntegerAttr.get(element, 0) if is_integer else ir.FloatAttr.get(element, 0.0)
    return arith.ConstantOp(type_, ir.DenseElementsAttr.get_splat(type_, zero)).result


def _load_in_bounds(
    type_: ir.Type, place: tuple[ir.Value, list[ir.Value]], start: ir.Value, size: ir.Value
) -> ir.Value:
    """Only a run at either end of the buffer needs a mask, so the branch is well predicted."""
    [width] = ir.VectorType(type_).shape
    mask_type = lanes.register_type(BOOL, width)
    zero, length = (arith.constant(start.type, number) for number in (0, width))
    room = arith.subi(size, start)
    inside = arith.andi(
        arith.cmpi(arith.CmpIPredicate.sge, start, zero),
        arith.cmpi(arith.CmpIPredicate.sge, room, length),
    )
    branch = scf.IfOp(inside, [type_], has_else=True)
    with ir.InsertionPoint(branch.then_block):
        scf.yield_([vector.load(type_, *place)])
    with ir.InsertionPoint(branch.else_block):
        before, within = (
            VectorValue(
                vector.create_mask(mask_type, [arith.minsi(arith.maxsi(n, zero), length)]),
                BOOL,
                width,
            )
            for n in (arith.subi(zero, start), room)
        )
        scf.yield_([vector.maskedload(type_, *place, (within & ~before).value, _zeros(type_))])
    return branch.results[0]
