"""Burn's quantisation schemes. In the graph, a quantised tensor is its value in float32."""

from __future__ import annotations

import math
import reprlib
from typing import Any

import attrs
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import FormatError
from fusion_mlir.ir import build, dtypes, guards, sizes
from fusion_mlir.ir.dtypes import FLOAT32, DType
from fusion_mlir.ir.sizes import Shape
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import checks, quantisation
from fusion_mlir.ops.common import clip

_INTEGER_RANGES = {
    "Q8F": (-128, 127), "Q8S": (-127, 127), "Q4F": (-8, 7), "Q4S": (-7, 7),
    "Q2F": (-2, 1), "Q2S": (-1, 1),
}  # fmt: skip
_FLOAT_VALUES: dict[str, Any] = {
    "E4M3": ml_dtypes.float8_e4m3fn, "E5M2": ml_dtypes.float8_e5m2, "E2M1": ml_dtypes.float4_e2m1fn,
}  # fmt: skip
_SCALES: dict[str, Any] = {
    "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16,
    "UE4M3": ml_dtypes.float8_e4m3fn, "UE8M0": ml_dtypes.float8_e8m0fnu,
}  # fmt: skip


@attrs.frozen
class Scheme:
    value: str
    bits: int
    # The bytes of a word that holds several values, or 0 if each value has a byte of its own.
    word: int
    scale_dtype: Any
    # The sides of a block on the last axes, or None if one scale serves the whole tensor.
    block: tuple[int, ...] | None
    has_global_scale: bool

    @staticmethod
    def read(data: Any) -> Scheme:
        match data:
            case {"value": str(value), "store": store, "mode": "Symmetric", "tensor": whole} if (
                value in _INTEGER_RANGES or value in _FLOAT_VALUES
            ):
                bits = {"E4M3": 8, "E5M2": 8, "E2M1": 4}.get(value) or int(value[1])
                scale, block = _read_block(data.get("block"), whole or "F32")
                is_two_level = block is not None and whole is not None
                return Scheme(value, bits, _read_word(store), scale, block, is_two_level)
        raise FormatError(f"{reprlib.repr(data)} is not a symmetric QFloat scheme of Burn 0.22")

    @property
    def limits(self) -> tuple[float, float]:
        if self.value in _INTEGER_RANGES:
            return _INTEGER_RANGES[self.value]
        highest = _highest(_FLOAT_VALUES[self.value])
        return -highest, highest

    def sides(self, rank: int) -> tuple[int, ...]:
        assert self.block is not None
        return ((1,) * rank + self.block)[len(self.block) :] if rank else ()

    def grid(self, shape: Shape) -> Shape:
        """The shape of the scales."""
        if self.block is None:
            return (1,) * len(shape)
        return tuple(map(sizes.ceildiv, shape, self.sides(len(shape))))

    def spread(self, scales: Value, x: Value) -> Value:
        """The scale of each element of `x`."""
        scales = scales.reshape(self.grid(x.shape))
        for axis, side in enumerate(self.sides(x.ndim) if self.block is not None else ()):
            scales = quantisation.per_block(scales, x, axis, side)
        return scales


def _read_word(store: Any) -> int:
    for known, word in (("Native", 0), ({"PackedNative": 0}, 1), ({"PackedU32": 0}, 4)):
        if store == known:
            return word
    if isinstance(store, dict) and store.keys() & {"PackedNative", "PackedU32"}:
        return -1  # Packed along another axis, which matters only for stored data.
    raise FormatError(f"unknown quantised store {reprlib.repr(store)}")


def _read_block(block: Any, whole: Any) -> tuple[Any, tuple[int, ...] | None]:
    match block:
        case None if isinstance(whole, str) and whole in _SCALES:
            return _SCALES[whole], None
        case {"size": {"storage": [*sides], "len": int(count)}, "dtype": str(name)} if (
            name in _SCALES and all(type(side) is int and 0 < side < 256 for side in sides)
        ):
            return _SCALES[name], tuple(sides[:count])
    raise FormatError(f"unknown quantised scales {reprlib.repr(block or whole)}")


@attrs.frozen(eq=False)
class QuantisedData:
    """Stored values, with their float32 scales."""

    scheme: Scheme
    values: NDArray[Any]
    scales: NDArray[Any]
    dtype: DType = FLOAT32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @staticmethod
    def read(content: bytes, shape: tuple[int, ...], scheme: Scheme) -> QuantisedData:
        """The bytes hold the values, then the scales of the blocks, then a global scale."""
        count = sizes.evaluate(sizes.product(scheme.grid(shape)), {})
        scales_end = len(content) - 4 * scheme.has_global_scale
        values_end = scales_end - count * np.dtype(scheme.scale_dtype).itemsize
        values = _unpacked(content[: max(values_end, 0)], shape, scheme)
        if values is None or values_end < 0:
            raise FormatError(f"{len(content)} bytes do not fit {scheme.value}{list(shape)}")
        scales = np.frombuffer(content[values_end:scales_end], scheme.scale_dtype).astype(FLOAT32)
        if scheme.has_global_scale:
            scales = scales * np.frombuffer(content[scales_end:], FLOAT32)
        return QuantisedData(scheme, values, scales)

    def dequantised(self) -> Value:
        values = build.weight(self.values)
        scales = self.scheme.spread(build.weight(self.scales), values)
        if values.dtype in dtypes.FLOATS:
            return values.astype(FLOAT32) * scales
        return quantisation.dequantize(values, scales)


def _unpacked(content: bytes, shape: tuple[int, ...], scheme: Scheme) -> NDArray[Any] | None:
    """The values as int8 or float16, or None if there are too many or too few bytes."""
    if scheme.word < 0:
        raise FormatError("quantised data must be packed along its last axis")
    codes, bits = np.frombuffer(content, np.uint8), scheme.bits
    *leading, length = shape or (1,)
    row = scheme.word and -(-length * bits // (8 * scheme.word)) * scheme.word
    if row and len(codes) == math.prod(leading) * row:
        fields = codes.reshape(-1, row, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        codes = fields.reshape(-1, row * 8 // bits)[:, :length]
    elif len(codes) != math.prod(shape):
        return None
    high: NDArray[np.uint8] = codes.reshape(shape) << np.uint8(8 - bits)
    if scheme.value in _FLOAT_VALUES:
        return np.array((high >> np.uint8(8 - bits)).view(_FLOAT_VALUES[scheme.value]), np.float16)
    signed: NDArray[np.int8] = high.view(np.int8) >> np.int8(8 - bits)
    return signed


def quantize(tensor: Value, scales: Value, global_scale: Value | None, scheme: Any) -> Value:
    """Burn's Quantize, with the arithmetic of its Flex back end."""
    return _quantised(tensor, scales, global_scale, Scheme.read(scheme))


def requantised(x: Value, scheme: Scheme) -> Value:
    """`x`, quantised by the largest magnitude of each block."""
    x = x.astype(FLOAT32)
    if scheme.block is None:
        peaks = build.reduce(abs(x), range(x.ndim), "max")
    else:
        pairs = list(zip(scheme.grid(x.shape), scheme.sides(x.ndim), strict=True))
        for size, (count, side) in zip(x.shape, pairs, strict=True):
            guards.require(size, "==", count * side, f"{x.shape} is no whole number of blocks")
        blocks = abs(x).reshape([size for pair in pairs for size in pair])
        peaks = build.reduce(blocks, range(1, blocks.ndim, 2), "max", keepdims=False)
    low, high = scheme.limits
    scales = peaks * 2 / (high - low)
    if not scheme.has_global_scale:
        return _quantised(x, scales, None, scheme)
    largest = build.reduce(scales, range(scales.ndim), "max").reshape((1,))
    overall = _storable(largest / _highest(scheme.scale_dtype), np.float32)
    return _quantised(x, scales / overall, overall, scheme)


def _quantised(tensor: Value, scales: Value, global_scale: Value | None, scheme: Scheme) -> Value:
    x = tensor.astype(FLOAT32)
    scales = _storable(scales.astype(FLOAT32), scheme.scale_dtype)
    if global_scale is not None:
        overall = checks.shaped(global_scale, (1,), "global").astype(FLOAT32)
        scales = scales * _storable(overall, np.float32)
    scales = scheme.spread(scales, x)
    steps = clip(x * (1 / scales), *scheme.limits)
    if scheme.value in _FLOAT_VALUES:
        spacing = _spacing(steps, _FLOAT_VALUES[scheme.value])
        return elementwise("round", steps / spacing) * spacing * scales
    whole = elementwise("trunc", steps)
    nearest = whole + elementwise("trunc", (steps - whole) * 2)  # Halves go away from zero.
    return quantisation.dequantize(nearest.astype(dtypes.INT8), scales)


def _storable(scales: Value, dtype: Any) -> Value:
    """Rounds up to a positive number of `dtype`, so that the largest magnitude is not clipped."""
    tiny = float(np.finfo(np.float32).tiny)
    if dtype is np.float32:
        return build.select((scales > 0) & (scales < math.inf), scales, tiny)
    scales = elementwise("min", build.select(scales > 0, scales, tiny), _highest(dtype))
    spacing = _spacing(scales, dtype)
    return elementwise("ceil", scales / spacing) * spacing


def _highest(dtype: Any) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def _spacing(x: Value, dtype: Any) -> Value:
    """The distance between the numbers of `dtype` around each float32."""
    limits, tiny = ml_dtypes.finfo(dtype), float(np.finfo(np.float32).tiny)
    power = (x.bitcast(dtypes.UINT32) & 0x7F800000).bitcast(FLOAT32)
    # Some devices flush subnormal float32 numbers to zero.
    smallest = max(float(limits.smallest_normal), tiny * 2**limits.nmant)
    return elementwise("max", power, smallest) * 2.0**-limits.nmant
