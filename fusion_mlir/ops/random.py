"""Random numbers as a function of a key and of each element's position.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011). It needs only
32-bit additions, rotations and exclusive ors, so it fuses into any kernel and gives the same bits
on every device. A key is a uint64 of rank 0; parameters are numbers, or values that broadcast.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusion_mlir.errors import ArgumentError, DTypeError
from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operand, Value, constant, elementwise
from fusion_mlir.ops.checks import number_as

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_WORD = 1 << 32


def threefry(key: Value, first: Value, second: Value) -> tuple[Value, Value]:
    """Encrypts the counter made of two uint32 words."""
    keys = [key.astype(UINT32), (key >> 32).astype(UINT32)]
    keys.append(keys[0] ^ keys[1] ^ _KEY_PARITY)
    first, second = first + keys[0], second + keys[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            first = first + second
            second = ((second << rotation) | (second >> (32 - rotation))) ^ first
        first, second = first + keys[group % 3], second + (keys[(group + 1) % 3] + group)
    return first, second


def _words(key: Value, shape: Sequence[Size], stream: int = 0) -> tuple[Value, Value]:
    """Two random uint32 words for each element. Stream 1 gives two more."""
    count = sizes.product(shape)
    if isinstance(count, int) and count < _WORD:
        counter = build.iota(count, UINT32).reshape(shape)
        return threefry(key, counter, constant(stream << 31, UINT32))
    wide = build.iota(count, UINT64).reshape(shape)
    return threefry(key, wide.astype(UINT32), (wide >> 32).astype(UINT32) | (stream << 31))


def _join_words(first: Value, second: Value) -> Value:
    return (first.astype(UINT64) << 32) | second.astype(UINT64)


def _unit_uniform(dtype: DType, first: Value, second: Value) -> Value:
    """Uniform on [0, 1) with every bit of the significand random; float32 reads `first` only."""
    if dtype == FLOAT64:
        return (_join_words(first, second) >> 11).bitcast(INT64).astype(FLOAT64) * 2.0**-53
    return (first >> 8).bitcast(INT32).astype(FLOAT32) * 2.0**-24


def _check_dtype(distribution: str, dtype: DType, allowed: Sequence[DType], kind: str) -> None:
    if dtype not in allowed:
        raise DTypeError(f"{distribution} draws {kind}, not {dtype}")


def bits(key: Value, shape: Sequence[Size], dtype: DType = UINT32) -> Value:
    """Integers in which every bit is random."""
    _check_dtype("bits", dtype, dtypes.INTEGERS, "integers")
    first, second = _words(key, shape)
    return (_join_words(first, second) if dtype.itemsize == 8 else first).astype(dtype)


def uniform(
    key: Value, shape: Sequence[Size], dtype: DType, low: Operand = 0.0, high: Operand = 1.0
) -> Value:
    """Uniform on `[low, high)`."""
    _check_dtype("uniform", dtype, dtypes.FLOATS, "floats")
    wide = dtypes.accumulator(dtype)
    fraction = _unit_uniform(wide, *_words(key, shape))
    if (low, high, wide) == (0, 1, dtype):
        return fraction
    start, end = number_as(low, wide), number_as(high, wide)
    drawn = (start + fraction * (end - start)).astype(dtype)
    # Rounding can reach `high`, which is excluded.
    start, end = start.astype(dtype), end.astype(dtype)
    return elementwise("min", drawn, build.select(start < end, _next_down(end), start))


def _next_down(x: Value) -> Value:
    unsigned = dtypes.unsigned_like(x.dtype)
    below = build.select(x > 0, x.bitcast(unsigned) - 1, (-abs(x)).bitcast(unsigned) + 1)
    return below.bitcast(x.dtype)


def normal(
    key: Value, shape: Sequence[Size], dtype: DType, mean: Operand = 0.0, std: Operand = 1.0
) -> Value:
    """Normal, by the Box-Muller transform."""
    _check_dtype("normal", dtype, dtypes.FLOATS, "floats")
    wide = dtypes.accumulator(dtype)
    first, second = _words(key, shape)
    others = _words(key, shape, stream=1) if wide == FLOAT64 else (second, first)
    radius = elementwise("sqrt", -2 * elementwise("log", 1 - _unit_uniform(wide, first, second)))
    standard = radius * elementwise("cos", _unit_uniform(wide, *others) * math.tau)
    return (standard * number_as(std, wide) + number_as(mean, wide)).astype(dtype)


def integers(key: Value, shape: Sequence[Size], dtype: DType, low: Operand, high: Operand) -> Value:
    """Uniform on the integers of `[low, high)`, with a bias below 2**-32."""
    _check_dtype("integers", dtype, dtypes.INTEGERS, "integers")
    narrow = dtype.itemsize < 8
    if isinstance(low, int) and isinstance(high, int):
        if not int(dtypes.lowest(dtype)) <= low < high <= int(dtypes.highest(dtype)) + 1:
            raise ArgumentError(f"[{low}, {high}) is empty or does not fit {dtype}")
        if high - low == _WORD * _WORD:
            return bits(key, shape, dtype)
        narrow = high - low <= _WORD
    start, end = (number_as(x % _WORD**2 if isinstance(x, int) else x, UINT64) for x in (low, high))
    span = end - start
    digits = _words(key, shape) if narrow else (*_words(key, shape), _words(key, shape, 1)[0])
    # Long multiplication of `span` by a random fraction in base 2**32, keeping the whole part.
    offset = constant(0, UINT64)
    for digit in (word.astype(UINT64) for word in reversed(digits)):
        if narrow:
            offset = (digit * span + offset) >> 32
        else:
            carry = (digit * (span & (_WORD - 1)) + (offset & (_WORD - 1))) >> 32
            offset = digit * (span >> 32) + (offset >> 32) + carry
    return (start + offset).astype(dtype)


def bernoulli(key: Value, shape: Sequence[Size], dtype: DType, p: Operand) -> Value:
    """1 with probability `p`, else 0."""
    if isinstance(p, int | float) and not 0 <= p <= 1:
        raise ArgumentError(f"a probability lies in [0, 1], got {p}")
    wide = FLOAT64 if isinstance(p, Value) and p.dtype == FLOAT64 else FLOAT32
    return (_unit_uniform(wide, *_words(key, shape)) < number_as(p, wide)).astype(dtype)
