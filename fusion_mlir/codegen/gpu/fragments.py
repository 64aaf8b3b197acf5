"""Products of tiles in shared memory on CUDA's tensor cores, by `mma.sync` or by `wgmma`.

A tile is a stack of lines of 64 16-bit floats. The eight 16-byte chunks of each line are permuted
by its number, so that no two of eight neighbouring lines keep a chunk in the same banks.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.gpu import ptx
from fusion_mlir.codegen.gpu.memory import gpu_memory
from fusion_mlir.codegen.gpu.threads import Shared
from fusion_mlir.codegen.lanes import VectorValue, register_type
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import FLOAT32, INT32, INT64, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import gpu_choice

LINE, CHUNK = 64, gpu_choice.CHUNK  # In elements.
LINE_BYTES = 2 * LINE
# The permutation repeats after this many bytes, so tiles start at multiples of it.
PERIOD = 8 * LINE_BYTES
STEP = 16  # The depth of one instruction.
WARPGROUP = 4 * ptx.WARP


@attrs.frozen
class SwizzledTile:
    """Rows or columns of an operand, `LINE` deep, from the byte address `start` on.

    If `along_depth`, each has a line. Else each layer has a line for every 64 of them.
    """

    start: Size
    along_depth: bool

    def line_and_chunk(self, place: Size, layer: Size) -> tuple[Size, Size]:
        if self.along_depth:
            return place, layer // CHUNK
        return place // LINE * LINE + layer, place % LINE // CHUNK

    def place_and_layer(self, line: Size, chunk: Size) -> tuple[Size, Size]:
        if self.along_depth:
            return line, chunk * CHUNK
        return line // LINE * LINE + chunk * CHUNK, line % LINE

    def address(self, emitter: KernelEmitter, line: Size, chunk: Size) -> ir.Value:
        sides = [emitter.loops.index(side) for side in (chunk, line % 8)]
        moved = emitter.loops.hoisted(sides, lambda: arith.xori(*sides), ("xor", *sides))
        place = self.start + line * LINE_BYTES + emitter.loops.name(moved, 8) * 16
        return emitter.indices.integers(place, 1, INT32).value


def type_name(dtype: DType) -> str:
    return "f16" if dtype == dtypes.FLOAT16 else "bf16"


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + n}" for n in range(count)) + "}"


def _sums(values: Sequence[ir.Value]) -> list[VectorValue]:
    return [VectorValue(value, FLOAT32, 1) for value in values]


def place_of_sum(number: int, lane: Size) -> tuple[Size, Size]:
    """The row and column of a thread's sum, in a strip of 16 rows that its warp holds."""
    return lane // 4 + number // 2 % 2 * 8, number // 4 * 8 + lane % 4 * 2 + number % 2


def load_square(
    emitter: KernelEmitter, tile: SwizzledTile, place: Size, layer: Size, lane: Size
) -> list[ir.Value]:
    """A warp's registers for 16 rows or columns by 16 layers."""
    line, chunk = tile.line_and_chunk(place + lane // 8 % 2 * 8, layer + lane // 16 * 8)
    turned = "" if tile.along_depth else ".trans"
    return ptx.assembly(
        f"ldmatrix.sync.aligned.m8n8.x4{turned}.shared.b16 {_registers(0, 4)}, [$4];",
        [tile.address(emitter, line + lane % 8, chunk)],
        results=[ir.IntegerType.get_signless(32)] * 4,
    )


def multiply_squares(
    sums: State, left: Sequence[ir.Value], right: Sequence[ir.Value], dtype: DType
) -> State:
    """Adds the product of two squares to the eight sums that a thread holds of it."""
    kind, own = type_name(dtype), _registers(0, 4)
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        f"{own}, {_registers(4, 4)}, {_registers(8, 2)}, {own};"
    )
    halves = (([*left, *right[n::2]], [x.value for x in sums[4 * n : 4 * n + 4]]) for n in (0, 1))
    return _sums([x for given, old in halves for x in ptx.assembly(text, given, updated=old)])


def _descriptor(emitter: KernelEmitter, tile: SwizzledTile, place: Size, layer: int) -> ir.Value:
    line, chunk = tile.line_and_chunk(place, layer)
    between_blocks, between_periods, is_permuted = LINE * LINE_BYTES // 16, PERIOD // 16, 1
    layout = between_blocks << 16 | between_periods << 32 | is_permuted << 62
    start = (tile.start + line * LINE_BYTES) // 16 + chunk
    # Widened last, the upper half is a constant.
    return (emitter.indices.integers(start, 1, dtypes.UINT32).convert(INT64) | layout).value


def start_product(
    emitter: KernelEmitter,
    sums: State | int,
    left: SwizzledTile | Sequence[ir.Value],
    top: Size,
    right: SwizzledTile,
    dtype: DType,
    depth: int = LINE,
) -> State:
    """A warpgroup starts to add 64 rows of `left`, times `right`, to its sums.

    Given only their number, the sums start at zero. `left` may be in registers, square by square.
    """
    fresh, old = (sums, []) if isinstance(sums, int) else (0, [x.value for x in sums])
    kind, count = type_name(dtype), fresh + len(old)
    tiles = [side for side in (left, right) if isinstance(side, SwizzledTile)]
    turned = ", ".join(str(int(not tile.along_depth)) for tile in tiles)
    text, operands = ["wgmma.fence.sync.aligned;"], list[ir.Value]()
    for step, layer in enumerate(range(0, depth, STEP)):
        first = count + len(operands)
        if isinstance(left, SwizzledTile):
            operands, rows = [*operands, _descriptor(emitter, left, top, layer)], f"${first}"
        else:
            operands, rows = [*operands, *left[4 * step : 4 * step + 4]], _registers(first, 4)
        text.append(
            f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind} "
            f"{_registers(0, count)}, {rows}, ${count + len(operands)}, "
            f"{int(step > 0 or not fresh)}, 1, 1, {turned};"
        )
        operands.append(_descriptor(emitter, right, 0, layer))
    text.append("wgmma.commit_group.sync.aligned;")
    results = [ir.F32Type.get()] * fresh
    return _sums(ptx.assembly(" ".join(text), operands, results=results, updated=old))


def await_products(sums: State, pending: int) -> State:
    """Waits for all but the last `pending` products."""
    text = f"wgmma.wait_group.sync.aligned {pending};"
    return _sums(ptx.assembly(text, updated=[x.value for x in sums]))


def as_factor(sums: State, dtype: DType) -> list[ir.Value]:
    """A strip of sums, rounded to `dtype`, as the registers of a left factor's squares."""
    text, word = f"cvt.rn.{type_name(dtype)}x2.f32 $0, $2, $1;", ir.IntegerType.get_signless(32)
    pairs = ([x.value, y.value] for x, y in zip(sums[::2], sums[1::2], strict=True))
    return [ptx.assembly(text, pair, results=[word], is_pure=True)[0] for pair in pairs]


def paired(x: VectorValue, y: VectorValue) -> VectorValue:
    """Two neighbouring sums as a vector."""
    return VectorValue(
        vector.from_elements(register_type(FLOAT32, 2), [x.value, y.value]), FLOAT32, 2
    )


def tile_space(emitter: KernelEmitter, size: int) -> tuple[Shared, Size]:
    """Shared memory with room for `size` bytes of tiles, and the address at which those start."""
    shared = Shared.of(emitter, FLOAT32, (size + PERIOD) // 4)
    start = gpu_memory(emitter.memory).byte_address(shared.buffer, 0)
    return shared, sizes.ceildiv(start, PERIOD) * PERIOD
