"""Linear quantisation: `real = (integer - zero) * scale`, and integers of fewer than 8 bits.

These are plain compositions. The passes keep such weights narrow, and multiply 8-bit integers as
they are.
"""

from __future__ import annotations

from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops.common import along, clip, merge_axes, repeat_each, split_axis, widened


def per_block(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point for each `block_size` elements of `x` along `axis`, repeated."""
    return build.narrow(repeat_each(parameter, axis, block_size), axis, 0, x.shape[axis])


def quantize(
    x: Value,
    scale: Value,
    zero: Value | None,
    dtype: DType,
    limits: tuple[int, int] | None = None,
) -> Value:
    """Rounds halves to even, and saturates at `limits` or those of `dtype`."""
    ratio = x * (1 / scale) if x.dtype == dtypes.FLOAT32 and _is_sum(x) else x / scale
    steps = elementwise("round", widened(ratio))
    if zero is not None:
        steps = steps + zero.astype(steps.dtype)
    return (steps if limits is None else clip(steps, *limits)).astype(dtype)


def _is_sum(x: Value, depth: int = 8) -> bool:
    """Whether `x` is the epilogue of a product, whose last bit no one can rely on.

    A division there would cost more than the rest of a narrow layer.
    """
    if (op := x.defining_op) is None or op.name in ("matmul", "conv"):
        return op is not None
    keeps_rounding = op.name in ("add", "max", "min", "reshape", "permute")
    return keeps_rounding and depth > 0 and any(_is_sum(each, depth - 1) for each in op.inputs)


def centred(x: Value, zero: Value | None) -> Value:
    """`x - zero`, in int32."""
    wide = x.astype(dtypes.INT32)
    return wide if zero is None else wide - zero.astype(dtypes.INT32)


def dequantize(x: Value, scale: Value, zero: Value | None = None) -> Value:
    """The real numbers, in the dtype of `scale`. A zero point may be a float."""
    factor = widened(scale)
    if zero is not None and zero.dtype in dtypes.FLOATS:
        steps = x.astype(factor.dtype) - zero.astype(factor.dtype)
    else:
        steps = centred(x, zero).astype(factor.dtype)
    return (steps * factor).astype(scale.dtype)


def unpack(words: Value, bits: int, axis: int) -> Value:
    """Splits each integer into fields of `bits`, lowest first, which lengthens `axis`.

    The fields have the dtype of `words`, and are sign-extended if that is signed.
    """
    width = 8 * words.dtype.itemsize
    if bits == width:
        return words
    single = split_axis(words, axis, words.shape[axis], 1)
    first_bits = along(build.iota(width // bits, words.dtype) * bits, axis + 1, single.ndim)
    if words.dtype in dtypes.SIGNED:
        return merge_axes((single << (width - bits - first_bits)) >> (width - bits), axis)
    return merge_axes((single >> first_bits) & ((1 << bits) - 1), axis)
