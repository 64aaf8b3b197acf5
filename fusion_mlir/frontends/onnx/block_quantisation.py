"""ONNX Runtime's operators on weights of 2, 4 or 8 bits, with a scale for each block."""

from __future__ import annotations

from fusion_mlir.errors import DTypeError
from fusion_mlir.frontends.numpy import products
from fusion_mlir.frontends.onnx import indexing
from fusion_mlir.frontends.onnx.quantisation import integers
from fusion_mlir.frontends.onnx.table import microsoft, one_of
from fusion_mlir.frontends.onnx.tensors import Nibbles
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.values import Value, constant
from fusion_mlir.ops import checks
from fusion_mlir.ops.quantisation import dequantize, per_block, unpack


def _fields(words: Value, bits: int, axis: int, count: int) -> Value:
    if words.dtype != dtypes.UINT8:
        raise DTypeError(f"packed integers must be uint8, not {words.dtype}")
    return build.narrow(unpack(words, one_of("bits", bits, 2, 4, 8), axis), axis, 0, count)


def _middle(bits: int) -> Value:
    """The default zero point of unsigned fields."""
    return constant(1 << (bits - 1), dtypes.UINT8)


@microsoft("MatMulNBits")
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` only permits rounding `a`, which we do not."""
    one_of("weight_prepacked", weight_prepacked, 0)
    blocks = -(-checks.whole(K, "K", 1) // checks.whole(block_size, "block_size", 1))
    columns = checks.whole(N, "N", 1)
    weight = _fields(b.reshape((columns, blocks * block_size * bits // 8)), bits, 1, K)

    def repeated(parameter: Value) -> Value:
        parameter = parameter.reshape((columns, parameter.size // columns))
        if parameter.dtype == dtypes.UINT8:
            parameter = _fields(parameter, bits, 1, blocks)
        parameter = checks.shaped(parameter, (columns, blocks), "a scale or a zero point")
        if groups is None:
            return per_block(parameter, weight, 1, block_size)
        return build.take(parameter, build.narrow(checks.indices(groups), 0, 0, K), 1)

    zero = _middle(bits) if zeros is None else repeated(zeros)
    product = products.matmul(a, dequantize(weight, repeated(scales), zero).permute((1, 0)))
    return product if bias is None else product + bias


@microsoft("GatherBlockQuantized")
def gather_block_quantized(
    data: Value | Nibbles,
    indices: Value,
    scales: Value,
    zeros: Value | Nibbles | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    axis, is_typed = checks.axis(scales, quantize_axis), isinstance(data, Nibbles)

    def unpacked(x: Value | Nibbles) -> Value:
        return integers(x, axis) if isinstance(x, Nibbles) else unpack(x, bits, x.ndim - 1)

    one_of("bits", bits, 2, 4, 8)
    table, zero = unpacked(data), None if is_typed else _middle(bits)
    if zeros is not None:
        zero = per_block(unpacked(zeros), table, axis, block_size)
    real = dequantize(table, per_block(scales, table, axis, block_size), zero)
    return indexing.gather(real, indices, axis=gather_axis)
