"""Conversions between dtypes, and between a dtype's forms in memory and in registers.

A 16-bit float is held in a float32 register. Where the target has no reliable conversion
instruction, integer arithmetic does the work.
"""

from __future__ import annotations

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from fusion_mlir.codegen.lanes import (
    VectorValue,
    at_least,
    at_most,
    constant,
    register_type,
    select,
    storage_type,
    times_sign,
    widened,
)
from fusion_mlir.codegen.machine import Machine, cuda_bfloat16
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT16,
    INT32,
    DType,
)

_EXPONENT = 0x7F80_0000  # Of a float32; also its infinity.
_DROPPED_BITS = 13  # A float32's fraction is this much longer than a float16's.
_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL = 2.0**-14  # Of float16.


def from_storage(machine: Machine, value: ir.Value, dtype: DType, width: int) -> VectorValue:
    """Converts a loaded value to its register form."""
    if dtype == BOOL:
        return VectorValue(value, dtypes.UINT8, width).differs(0)
    if dtype == BFLOAT16:
        return (VectorValue(value, dtypes.UINT16, width).convert(INT32) << 16).view(dtype)
    if dtype != FLOAT16:
        return VectorValue(value, dtype, width)
    if machine.converts_float16:
        return VectorValue(arith.extf(register_type(dtype, width), value), dtype, width)
    bits = VectorValue(arith.bitcast(register_type(INT16, width), value), INT16, width)
    return _decode_float16(bits.convert(INT32))


def to_storage(machine: Machine, x: VectorValue) -> ir.Value:
    """`x` in the form in which it is stored."""
    if x.dtype == BOOL:
        return x.convert(dtypes.UINT8).value
    if x.dtype == BFLOAT16:
        return (x.bits >> 16).convert(INT16).value
    if x.dtype != FLOAT16:
        return x.value
    stored = widened(storage_type(FLOAT16), x.width)
    if machine.converts_float16:
        return arith.truncf(stored, x.value)
    return arith.bitcast(stored, _encode_float16(x).convert(INT16).value)


def bitcast(machine: Machine, x: VectorValue, dtype: DType) -> VectorValue:
    """The stored bits of `x`, read as `dtype`."""
    value, wanted = to_storage(machine, x), widened(storage_type(dtype), x.width)
    if value.type != wanted:
        value = arith.bitcast(wanted, value)
    return from_storage(machine, value, dtype, x.width)


def cast(machine: Machine, x: VectorValue, dtype: DType) -> VectorValue:
    """NumPy's `astype`, except that a float saturates as an integer, and NaN gives 0."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return x.differs(0)
    if dtype not in FLOATS:
        return _saturate(x, dtype) if x.dtype in FLOATS else x.convert(dtype)
    if x.dtype == BOOL:
        return select(x, constant(1, dtype, x.width), 0)
    is_short = x.dtype in dtypes.INTEGERS and x.dtype.itemsize <= 2
    if is_short and dtype != FLOAT64 and machine.target.kind == "cuda":
        x = _short_to_float(x)
    if dtype not in HALVES:
        return x.convert(dtype)
    # NumPy rounds a float64 to float16 once, but ml_dtypes reaches bfloat16 through float32.
    if (x.dtype, dtype) == (FLOAT64, FLOAT16):
        x = _round_to_odd(x)
    return round_to_half(machine, x.convert(FLOAT32), dtype)


def _short_to_float(x: VectorValue) -> VectorValue:
    """By a float whose ulp is 1, since CUDA converts narrow integers slowly."""
    return (x.convert(INT32) + 0x4B40_0000).view(FLOAT32) - 1.5 * 2**23


def round_to_half(machine: Machine, x: VectorValue, dtype: DType) -> VectorValue:
    """A float32 rounded to the nearest float16 or bfloat16, ties to even."""
    if dtype == BFLOAT16 and machine.target.kind == "cuda" and not machine.portable:
        return cuda_bfloat16(x).view(dtype)
    if dtype == BFLOAT16:
        bits = x.bits
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x1_0000
        return select(x.is_nan(), 0x7FC0_0000, nearest).view(dtype)
    if machine.converts_float16:
        return from_storage(machine, to_storage(machine, x.view(dtype)), dtype, x.width)
    # Adding a power of two whose ulp is that of the float16 rounds away the bits below it.
    magnitude = abs(x)
    binade = at_most(at_least(magnitude, _SMALLEST_NORMAL), 2.0**16).bits & _EXPONENT
    shifter = (binade + (_DROPPED_BITS << 23)).view(FLOAT32)
    nearest = machine.pin(magnitude + shifter) - shifter
    return times_sign(select(nearest >= 2.0**16, np.inf, nearest), x).view(dtype)


def _decode_float16(half: VectorValue) -> VectorValue:
    """The float16 whose bits, sign-extended, are `half`."""
    magnitude = half & 0x7FFF
    shifted = magnitude << _DROPPED_BITS
    normal = select(magnitude >= 0x7C00, shifted | _EXPONENT, shifted + _REBIAS).view(FLOAT32)
    value = select(magnitude < 0x400, magnitude.convert(FLOAT32) * 2.0**-24, normal)
    return times_sign(value, half).view(FLOAT16)


def _encode_float16(x: VectorValue) -> VectorValue:
    """The bits of a value that a float16 holds exactly."""
    magnitude = abs(x.view(FLOAT32))
    bits = magnitude.bits
    normal = select(bits >= _EXPONENT, bits, bits - _REBIAS) >> _DROPPED_BITS
    subnormal = (magnitude + 0.5).bits & 0x3FF  # The ulp of 0.5 is the least float16.
    return select(magnitude < _SMALLEST_NORMAL, subnormal, normal & 0x7FFF) | (
        (x.bits >> 16) & 0x8000
    )


def _round_to_odd(x: VectorValue) -> VectorValue:
    """Truncates a float64 to float32's precision with a sticky bit, to avoid double rounding."""
    bits, dropped = x.bits, (1 << 29) - 1
    return ((bits | ((bits & dropped) + dropped)) & ~dropped).view(FLOAT64)


def _saturate(x: VectorValue, dtype: DType) -> VectorValue:
    x = x.view(dtypes.accumulator(x.dtype))
    low, high = int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))
    # For unsigned types the one comparison turns NaN into 0 too.
    raised = select(x > 0, x, 0) if low == 0 else select(x.is_nan(), 0, at_least(x, low))
    if high.bit_length() <= np.finfo(x.dtype).nmant:
        return at_most(raised, high).convert(dtype if dtype.itemsize >= 4 else INT32).convert(dtype)
    return select(x >= high + 1, high, raised.convert(dtype))
