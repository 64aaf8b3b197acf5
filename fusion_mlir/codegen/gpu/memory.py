"""Loads and stores on a GPU: one access for an aligned vector, otherwise one per lane."""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, memref, vector

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.elementwise import Arithmetic
from fusion_mlir.codegen.gpu import ptx
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import Loops
from fusion_mlir.codegen.memory import Memory
from fusion_mlir.codegen.vectors import LaneIndices
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT32, INT64, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels.terms import MemRef

ACCESS_BYTES = 16


def is_aligned_vector(address: Size, width: int) -> bool:
    """Whether the lanes of `address` are consecutive and start at a multiple of `width`."""
    first = address - vectors.lane(width)
    same_in_all = sizes.symbols_of(first).isdisjoint(sizes.symbols_of(vectors.lane(width)))
    return same_in_all and sizes.exact_quotient(first, width) is not None


def aligned_run(address: Size, width: int) -> tuple[Size, list[int]] | None:
    """The start of an aligned vector that the lanes read whole, and each lane's place in it."""
    lane = sizes.symbols_of(vectors.lane(width))
    start = sizes.substitute(address, dict.fromkeys(lane, 0))
    if (offsets := vectors.lane_offsets(address - start, width)) is None:
        return None
    length = len(set(offsets))
    is_whole = set(offsets) == set(range(length)) and length.bit_count() == 1
    is_aligned = sizes.exact_quotient(start, length) is not None
    return (start, offsets) if is_whole and is_aligned else None


class GpuMemory(Memory):
    """Hoists no access out of its block, since a branch may be what keeps it in bounds."""

    def __init__(self, loops: Loops, indices: LaneIndices, arithmetic: Arithmetic) -> None:
        super().__init__(loops, indices, arithmetic)
        self._arena: ir.Value | None = None
        self._arena_used = 0
        self._arena_offsets: dict[MemRef, int] = {}

    def _allocate_shared(self, dtype: DType, size: int) -> ir.Value:
        type_ = _shared_type(dtype, size)
        return self._loops.hoisted((), lambda: memref.alloc(type_, [], [], alignment=ACCESS_BYTES))

    def reuse_shared(self) -> None:
        """On CUDA, lays what is allocated from now on over what was since the last such call."""
        self._arena_used = 0
        if self._arena is None:
            self._arena = self._allocate_shared(dtypes.UINT8, ACCESS_BYTES)

    def allocate(self, name: str, dtype: DType, size: int) -> MemRef:
        """Allocates shared memory."""
        buffer, arena = MemRef(name, dtype, size, "stack"), self._arena
        if arena is None:
            reference = self._allocate_shared(dtype, size)
        else:
            self._arena_offsets[buffer] = self._arena_used
            start = self._loops.index(self._arena_used)
            self._arena_used += -(-size * dtype.itemsize // ACCESS_BYTES) * ACCESS_BYTES
            arena.set_type(_shared_type(dtypes.UINT8, max(self._arena_used, *arena.type.shape)))
            type_ = _shared_type(dtype, size)
            reference = self._loops.hoisted((), lambda: memref.view(type_, arena, start, []))
        self.bind(buffer, reference, 0, written=True)
        return buffer

    def byte_address(self, buffer: MemRef, address: Size) -> Size:
        """The address of an element in bytes, for instructions that take a pointer."""
        offset = self._arena_offsets.get(buffer)
        reference = self._bindings[buffer].reference if offset is None else self._arena
        start = self._loops.hoisted(
            (), lambda: memref.extract_aligned_pointer_as_index(reference), ("pointer", reference)
        )
        return self._loops.name(start) + (offset or 0) + address * buffer.dtype.itemsize

    def load_shared(self, buffer: MemRef, address: Size, width: int) -> VectorValue:
        """Loads an aligned vector on CUDA, by bytes so that a constant offset is an immediate."""
        byte_address = self.byte_address(buffer, address)
        offset = dict(sizes.terms_of(byte_address)).get((), 0)
        pointer = ir.Type.parse("!llvm.ptr<3>")
        base = llvm.inttoptr(
            pointer, self._indices.integers(byte_address - offset, 1, dtypes.INT32).value
        )
        byte = ir.IntegerType.get_signless(8)
        element = llvm.getelementptr(pointer, base, [], [offset], byte, llvm.GEPNoWrapFlags.none)
        type_ = lanes.register_type(buffer.dtype, width)
        value = llvm.load(type_, element, alignment=_alignment(buffer, width))
        return VectorValue(value, buffer.dtype, width)

    def _is_single_access(self, address: Size, width: int, count: Size | None) -> bool:
        regular = self._indices.split(address)[1] == vectors.lane(width)
        return count is None and regular and is_aligned_vector(address, width)

    def _lane_addresses(self, address: Size, width: int) -> list[Size]:
        uniform, varying = self._indices.split(address)
        if (offsets := vectors.lane_offsets(varying, width)) is not None:
            return [uniform + offset for offset in offsets]
        # An out-of-bounds address may be negative, but a named size must not be.
        addresses = self._indices.integers(sizes.maximum(address, 0), width)
        return [
            self._indices.name(vectors.shuffle(addresses, addresses, [n])) for n in range(width)
        ]

    def load(
        self,
        buffer: MemRef,
        address: Size,
        width: int = 1,
        count: Size | None = None,
        *,
        maybe_out_of_bounds: bool = False,
    ) -> VectorValue:
        uniform, varying = self._indices.split(address)
        type_ = lanes.widened(lanes.storage_type(buffer.dtype), width)
        run = aligned_run(address, width) if count is None and width > 1 else None
        if run and 1 < (length := max(run[1]) + 1) < width:  # As when several share a byte.
            whole = run[0] + vectors.lane(length)
            x = self.load(buffer, whole, length, maybe_out_of_bounds=maybe_out_of_bounds)
            return vectors.shuffle(x, x, run[1])

        def place(at: Size, length: int, bounded: bool) -> tuple[ir.Value, list[ir.Value]]:
            if not bounded:
                return self._place(buffer, at)
            reference, [index] = self._place(buffer, at)
            # As an unsigned number, a negative address is too large as well.
            _, [last] = self._place(buffer, sizes.maximum(buffer.size - length, 0))
            return reference, [arith.minui(index, last)]

        clampable = isinstance(buffer.size, int) and buffer.size > 0 and buffer.size % width == 0
        if varying == 0:
            value, width = memref.load(*place(uniform, 1, maybe_out_of_bounds)), 1
        elif self._is_single_access(address, width, count) and (
            clampable or not maybe_out_of_bounds
        ):
            alignment = _alignment(buffer, width)
            value = vector.load(
                type_, *place(uniform, width, maybe_out_of_bounds), alignment=alignment
            )
        else:
            bounded = maybe_out_of_bounds or count is not None
            places = [place(at, 1, bounded) for at in self._lane_addresses(address, width)]
            value = vector.from_elements(type_, [memref.load(*each) for each in places])
        return self._arithmetic.from_storage(value, buffer.dtype, width)

    def store(
        self,
        buffer: MemRef,
        address: Size,
        x: VectorValue,
        width: int = 1,
        count: Size | None = None,
    ) -> None:
        value = self._arithmetic.to_storage(lanes.splat(x, width))
        if width == 1:
            memref.store(value, *self._place(buffer, address))
        elif self._is_single_access(address, width, count):
            place = self._place(buffer, address - vectors.lane(width))
            vector.store(value, *place, alignment=_alignment(buffer, width))
        else:
            for lane, at in enumerate(self._lane_addresses(address, width)):

                def store_lane(lane: int = lane, at: Size = at) -> None:
                    memref.store(vector.extract(value, [], [lane]), *self._place(buffer, at))

                self._loops.when_positive(1 if count is None else count - lane, store_lane)

    def combine_atomically(self, buffer: MemRef, address: Size, kind: str, x: VectorValue) -> None:
        sign = "f" if x.dtype in dtypes.FLOATS else "s" if x.dtype in dtypes.SIGNED else "u"

        def generic() -> None:
            name = kind + sign if kind != "sum" else "addf" if sign == "f" else "addi"
            memref.atomic_rmw(arith.AtomicRMWKind[name], x.value, *self._place(buffer, address))

        def relaxed() -> None:
            """MLIR's atomics order other accesses too, for which CUDA puts fences around them."""
            space, word = ("shared", INT32) if buffer.space == "stack" else ("global", INT64)
            name = f"add.{sign.replace('s', 'u')}" if kind == "sum" else f"{kind}.{sign}"
            pointer = self._indices.integers(self.byte_address(buffer, address), 1, word)
            text = f"red.{space}.{name}{8 * x.dtype.itemsize} [$0], $1;"
            ptx.assembly(text, [pointer.value, x.value])

        if self._arithmetic.machine.is_vulkan:
            generic()
        elif x.dtype == dtypes.FLOAT32 and buffer.space != "stack":
            # `red.global.add.f32` flushes subnormals, which is harmless unless the addend is tiny.
            self._loops.if_else((abs(x) < 2.0**-100).value, generic, relaxed)
        else:
            relaxed()


def _shared_type(dtype: DType, size: int) -> ir.Type:
    space = ir.Attribute.parse("#gpu.address_space<workgroup>")
    return ir.MemRefType.get([size], lanes.storage_type(dtype), memory_space=space)


def _alignment(buffer: MemRef, width: int) -> int:
    return min(ACCESS_BYTES, width * buffer.dtype.itemsize)


def gpu_memory(memory: Memory) -> GpuMemory:
    assert isinstance(memory, GpuMemory)
    return memory
