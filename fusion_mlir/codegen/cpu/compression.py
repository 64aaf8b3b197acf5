"""Moves the lanes that a mask selects to the front of a vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, math

from fusion_mlir.codegen import lanes, vectors
from fusion_mlir.codegen.cpu.tiling import for_each_vector
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir.dtypes import INT32, INT64, UINT8, DType
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import Target

LISTED = 1024


def compress_width(dtype: DType, target: Target) -> int:
    """The lanes that `compress` takes, for a dtype of four or eight bytes."""
    widest = 64 if "avx512f" in target.features else 32 if "avx2" in target.features else 16
    return min(target.vector_bytes, widest) // dtype.itemsize


def _as_bits(mask: VectorValue) -> VectorValue:
    if mask.width == 1:
        return mask.convert(INT64)
    packed = llvm.bitcast(ir.IntegerType.get_signless(mask.width), mask.value)
    return VectorValue(arith.extui(lanes.register_type(INT64, 1), packed), INT64, 1)


def count_lanes(mask: VectorValue) -> VectorValue:
    """How many lanes are true, as an int64."""
    return _as_bits(mask).map(math.ctpop)


def compress(
    emitter: KernelEmitter, mask: VectorValue, values: Sequence[VectorValue]
) -> Sequence[VectorValue]:
    """The selected lanes of each integer vector in order, and then its others in reverse."""
    width, dtype = mask.width, values[0].dtype
    if width == 1:
        return values
    if width == 16:  # A table would have 65,536 entries.
        return [_by_instruction(mask, x) for x in values]
    name, unit = _variable_shuffle(width * dtype.itemsize, emitter.target)
    units = width * dtype.itemsize // unit.itemsize
    table = emitter.memory.constant_table(f"compress_{width}_{units}", _shuffles(width, units))
    entry = emitter.indices.name(_as_bits(mask), 1 << width)
    order = emitter.memory.load(table, entry * units + vectors.lane(units), units).convert(unit)
    type_ = order.value.type

    def shuffle(value: ir.Value) -> ir.Value:
        moved = llvm.call_intrinsic(type_, name, [llvm.bitcast(type_, value), order.value], [], [])
        return llvm.bitcast(value.type, moved)

    return [x.map(shuffle) for x in values]


def list_points(
    emitter: KernelEmitter,
    row: Point,
    variable: Symbol,
    span: tuple[Size, Size],
    test: Callable[[Point], VectorValue],
) -> tuple[MemRef, VectorValue]:
    """The offsets in a `span` of at most `LISTED` points where `test` holds, and their number."""
    width = compress_width(INT32, emitter.target)
    listed = emitter.memory.allocate("listed", INT32, LISTED + width)

    def step(point: Point, offset: Size, state: State) -> State:
        holds = test(point)
        if point.count is not None:
            holds = holds & emitter.indices.prefix_mask(point.count, width)
        offsets = emitter.indices.integers(offset + vectors.lane(width), width, INT32)
        end = emitter.indices.name(state[0]) + vectors.lane(width)
        emitter.memory.store(listed, end, compress(emitter, holds, [offsets])[0], width)
        return [state[0] + count_lanes(holds)]

    zero = emitter.constant(0, INT64, 1)
    return listed, for_each_vector(emitter, row, variable, width, span, [zero], step)[0]


def _by_instruction(mask: VectorValue, x: VectorValue) -> VectorValue:
    def packed(selected: VectorValue, rest: VectorValue) -> VectorValue:
        name, operands = "llvm.x86.avx512.mask.compress", [x.value, rest.value, selected.value]
        return x.map(lambda value: llvm.call_intrinsic(value.type, name, operands, [], []))

    others = packed(~mask, x.like(0))
    return packed(mask, vectors.shuffle(others, others, range(x.width - 1, -1, -1)))


def _variable_shuffle(register_bytes: int, target: Target) -> tuple[str, DType]:
    """The intrinsic that shuffles by a vector of indices, and what an index counts."""
    if target.architecture == "aarch64":
        return "llvm.aarch64.neon.tbl1", UINT8
    return {
        16: ("llvm.x86.ssse3.pshuf.b.128", UINT8),
        32: ("llvm.x86.avx2.permd", INT32),
        64: ("llvm.x86.avx512.permvar.di.512", INT64),
    }[register_bytes]


def _shuffles(width: int, units: int) -> np.ndarray[tuple[int, ...], np.dtype[np.uint8]]:
    """For each mask, the source of each of the `units` parts of the result."""
    numbers, per_lane = np.arange(width), units // width
    selected = np.arange(1 << width)[:, None] >> numbers & 1
    sources = np.where(selected, numbers, 2 * width - numbers).argsort()
    return (sources[..., None] * per_lane + np.arange(per_lane)).astype(np.uint8).ravel()
