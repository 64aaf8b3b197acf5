"""CUDA's tensor-core instructions, `mma.sync` and `wgmma`, on tiles in shared memory.

A tile is a stack of lines of 64 16-bit floats, with the 128-byte swizzle: the eight 16-byte chunks
of a line are permuted by an XOR with its number, which avoids bank conflicts. With 8-bit integers,
each pair along the depth takes the place of one such float.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.gpu import ptx
from fusion_mlir.codegen.gpu.memory import gpu_memory
from fusion_mlir.codegen.gpu.threads import SharedArray, pack_lanes, unpack_lanes
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import FLOAT32, INT32, INT64, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import gpu_choice

FactorTypes: TypeAlias = tuple[DType, DType]

LINE, CHUNK = 64, gpu_choice.CHUNK  # In elements.
LINE_BYTES = 2 * LINE
# The swizzle repeats after this many bytes, so tiles start at multiples of it.
SWIZZLE_BYTES = 8 * LINE_BYTES
FRAGMENT = 16  # The rows, and the depth, of a warp's operand in one instruction.
WARPGROUP = 4 * ptx.WARP


@attrs.frozen
class SwizzledTile:
    """Rows (or columns) of an operand, `LINE` deep, from the byte address `start` on.

    If `k_major`, each row is a line. Otherwise each `k` has a line for every 64 rows.
    """

    start: Size
    k_major: bool

    def line_and_chunk(self, row: Size, k: Size) -> tuple[Size, Size]:
        if self.k_major:
            return row, k // CHUNK
        return row // LINE * LINE + k, row % LINE // CHUNK

    def row_and_k(self, line: Size, chunk: Size) -> tuple[Size, Size]:
        if self.k_major:
            return line, chunk * CHUNK
        return line // LINE * LINE + chunk * CHUNK, line % LINE

    def address(self, emitter: KernelEmitter, line: Size, chunk: Size) -> ir.Value:
        operands = [emitter.loops.index(size) for size in (chunk, line % 8)]
        swizzled = emitter.loops.hoisted(
            operands, lambda: arith.xori(*operands), ("xor", *operands)
        )
        address = self.start + line * LINE_BYTES + emitter.loops.name(swizzled, 8) * 16
        return emitter.indices.integers(address, 1, INT32).value


def type_name(dtype: DType) -> str:
    names = {dtypes.FLOAT16: "f16", dtypes.BFLOAT16: "bf16", dtypes.INT8: "s8", dtypes.UINT8: "u8"}
    return names[dtype]


def _depth_and_types(types: FactorTypes, layouts: str = "") -> tuple[str, str]:
    """The part of an instruction's name that its factors decide, and its accumulator's type."""
    total = "f32" if types[0] in dtypes.HALVES else "s32"
    depth = 2 * FRAGMENT // types[0].itemsize
    return f"k{depth}{layouts}.{total}.{type_name(types[0])}.{type_name(types[1])}", total


def registers(emitter: KernelEmitter, elements: State) -> list[ir.Value]:
    """Packs narrow numbers into an even count of 32-bit registers, with zeros after them."""
    dtype, word = elements[0].dtype, ir.IntegerType.get_signless(32)
    per_register = 4 // dtype.itemsize
    padded = [*elements, *[emitter.constant(0, dtype, 1)] * (-len(elements) % (2 * per_register))]
    stored = emitter.arithmetic.to_storage(pack_lanes(padded))
    count = len(padded) // per_register
    words = vector.bitcast(ir.VectorType.get([count], word), stored)
    return [vector.extract(words, [], [n]) for n in range(count)]


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + n}" for n in range(count)) + "}"


def _accumulators(values: Sequence[ir.Value]) -> list[VectorValue]:
    return [VectorValue(x, FLOAT32 if isinstance(x.type, ir.F32Type) else INT32, 1) for x in values]


def accumulator_coordinates(number: int, lane: Size) -> tuple[Size, Size]:
    """The row and column of a thread's accumulator, in the 16 rows that its warp holds."""
    return lane // 4 + number // 2 % 2 * 8, number // 4 * 8 + lane % 4 * 2 + number % 2


def load_fragment(
    emitter: KernelEmitter, tile: SwizzledTile, row: Size, k: Size, lane: Size
) -> list[ir.Value]:
    """Loads a warp's 16 x 16 fragment with `ldmatrix`."""
    line, chunk = tile.line_and_chunk(row + lane // 8 % 2 * 8, k + lane // 16 * 8)
    transposed = "" if tile.k_major else ".trans"
    return ptx.assembly(
        f"ldmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16 {_registers(0, 4)}, [$4];",
        [tile.address(emitter, line + lane % 8, chunk)],
        results=[ir.IntegerType.get_signless(32)] * 4,
    )


def mma_half(
    sums: State, left: Sequence[ir.Value], right: Sequence[ir.Value], types: FactorTypes
) -> State:
    """Adds the product of 16 rows and 8 columns to the thread's four accumulators."""
    (kind, total), accumulators = _depth_and_types(types, ".row.col"), _registers(0, 4)
    text = (
        f"mma.sync.aligned.m16n8{kind}.{total} "
        f"{accumulators}, {_registers(4, 4)}, {_registers(8, 2)}, {accumulators};"
    )
    found = ptx.assembly(text, [*left, *right], updated=[x.value for x in sums])
    return [attrs.evolve(x, value=value) for x, value in zip(sums, found, strict=True)]


def mma(
    sums: State, left: Sequence[ir.Value], right: Sequence[ir.Value], types: FactorTypes
) -> State:
    """Adds the product of two 16 x 16 fragments to the thread's eight accumulators."""
    return [x for n in (0, 1) for x in mma_half(sums[4 * n : 4 * n + 4], left, right[n::2], types)]


def mma_float64(sums: State, left: State, right: VectorValue) -> State:
    """Adds four terms to a warp's 8 columns of 8 rows, or on sm_90 of 16.

    For each 8 rows, a thread has a pair of accumulators and one element of `left`.
    """
    count = 2 * len(sums)
    accumulators = _registers(0, count)
    text = (
        f"mma.sync.aligned.m{8 * len(sums)}n8k4.row.col.f64.f64.f64.f64 {accumulators}, "
        f"{_registers(count, len(left))}, {_registers(count + len(left), 1)}, {accumulators};"
    )
    old = [x.value for pair in sums for x in unpack_lanes(pair)]
    new = ptx.assembly(text, [x.value for x in (*left, right)], updated=old)
    scalars = [VectorValue(value, right.dtype, 1) for value in new]
    return [pack_lanes(scalars[n : n + 2]) for n in range(0, count, 2)]


def _descriptor(emitter: KernelEmitter, tile: SwizzledTile, row: Size, k: int) -> ir.Value:
    """The shared-memory matrix descriptor that `wgmma` takes."""
    line, chunk = tile.line_and_chunk(row, k)
    leading_offset, stride_offset, swizzle_mode = LINE * LINE_BYTES // 16, SWIZZLE_BYTES // 16, 1
    layout = leading_offset << 16 | stride_offset << 32 | swizzle_mode << 62
    start = (tile.start + line * LINE_BYTES) // 16 + chunk
    # Widening last lets the upper half fold to a constant.
    return (emitter.indices.integers(start, 1, dtypes.UINT32).convert(INT64) | layout).value


def start_wgmma(
    emitter: KernelEmitter,
    sums: State | int,
    left: SwizzledTile | Sequence[ir.Value],
    top: Size,
    right: SwizzledTile,
    types: FactorTypes,
    depth: int = LINE,
) -> State:
    """Starts a warpgroup's asynchronous `sums += left[top : top + 64] @ right`.

    If `sums` is a count, that many accumulators start at zero. `left` may be fragments in
    registers.
    """
    new_count, old = (sums, []) if isinstance(sums, int) else (0, [x.value for x in sums])
    (kind, total), count = _depth_and_types(types), new_count + len(old)
    tiles = [side for side in (left, right) if isinstance(side, SwizzledTile)]
    transposed = ", ".join(str(int(not tile.k_major)) for tile in tiles)
    options = f", 1, 1, {transposed}" if total == "f32" else ""
    text, operands = ["wgmma.fence.sync.aligned;"], list[ir.Value]()
    for step, k in enumerate(range(0, depth, FRAGMENT)):
        first = count + len(operands)
        if isinstance(left, SwizzledTile):
            operands, rows = [*operands, _descriptor(emitter, left, top, k)], f"${first}"
        else:
            operands, rows = [*operands, *left[4 * step : 4 * step + 4]], _registers(first, 4)
        text.append(
            f"wgmma.mma_async.sync.aligned.m64n{2 * count}{kind} "
            f"{_registers(0, count)}, {rows}, ${count + len(operands)}, "
            f"{int(step > 0 or not new_count)}{options};"
        )
        operands.append(_descriptor(emitter, right, 0, k))
    text.append("wgmma.commit_group.sync.aligned;")
    results = [ir.F32Type.get()] * new_count
    return _accumulators(ptx.assembly(" ".join(text), operands, results=results, updated=old))


def wait_for_wgmma(sums: State, pending: int) -> State:
    """Waits for all but the last `pending` groups of `wgmma`."""
    text = f"wgmma.wait_group.sync.aligned {pending};"
    return _accumulators(ptx.assembly(text, updated=[x.value for x in sums]))


def as_left_fragments(sums: State, dtype: DType) -> list[ir.Value]:
    """Rounds accumulators to `dtype` and packs them as fragments of a left operand."""
    text, word = f"cvt.rn.{type_name(dtype)}x2.f32 $0, $2, $1;", ir.IntegerType.get_signless(32)
    pairs = ([x.value, y.value] for x, y in zip(sums[::2], sums[1::2], strict=True))
    return [ptx.assembly(text, pair, results=[word], is_pure=True)[0] for pair in pairs]


def allocate_tiles(emitter: KernelEmitter, size: int) -> tuple[SharedArray, Size]:
    """Allocates `size` bytes of shared memory. Also returns the aligned start address."""
    shared = SharedArray.allocate(emitter, FLOAT32, (size + SWIZZLE_BYTES) // 4)
    start = gpu_memory(emitter.memory).byte_address(shared.buffer, 0)
    return shared, sizes.ceildiv(start, SWIZZLE_BYTES) * SWIZZLE_BYTES
