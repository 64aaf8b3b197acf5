"""Keeps the partial results of a float product in range, whatever order a schedule takes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fusion_mlir.ir import build, dtypes, sizes
from fusion_mlir.ir.build import select
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.module import Module
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Operation, Value, elementwise
from fusion_mlir.passes.rules.rewriter import Rewriter, Rule, rewrite_by_rules
from fusion_mlir.targets import Options

# A tree for a symbolic length is deep enough for this many factors.
_MAX_SYMBOLIC_LENGTH = 1 << 31
# No tensor in memory reaches this. The cap keeps a schedule's divisors from merging with the
# tree's into one that is too large for Vulkan's 32-bit indices.
_MAX_LAST_BLOCKS = 1 << 20
_VECTOR = 16


def scale_products(module: Module, options: Options) -> None:
    """Rewrites a product of floats as a product of significands and a sum of exponents.

    Vector lanes and threads each take a share of the factors, and a share can overflow or underflow
    where the running product does not. Significands lie within a factor of √2 of 1, so a block of
    them stays in range, and longer products are a tree of blocks. Scaling by a power of two is
    exact, so it adds no rounding error.
    """
    rewrite_by_rules(module, _rules_for)


def _rules_for(op: Operation) -> Sequence[Rule]:
    is_product = op.name == "reduce" and op.attributes["kind"] == "prod"
    return (_scaled_product,) if is_product and op.inputs[0].dtype in dtypes.FLOATS else ()


def _scaled_product(_: Rewriter, op: Operation) -> Value | None:
    [x], [result], axes = op.inputs, op.result_types, op.attributes["axes"]
    length = sizes.product(x.shape[axis] for axis in axes)
    if sizes.is_less(length, 3):
        return None
    with AtLocation(op.location):
        # The reduced axes become one, in the place of the first.
        axis = axes[0]
        after = [each for each in range(axis, x.ndim) if each not in axes]
        x = x.astype(dtypes.accumulator(x.dtype)).permute([*range(axis), *axes, *after])
        x = x.reshape((*x.shape[:axis], length, *x.shape[axis + len(axes) :]))
        significand, exponent = _frexp(x)
        block = 2 * int(np.finfo(x.dtype).maxexp) - _VECTOR
        bound = length if isinstance(length, int) else _MAX_SYMBOLIC_LENGTH
        while bound > block:
            bound, count = -(-bound // block), sizes.ceildiv(significand.shape[axis], block)
            if bound <= block:
                count = sizes.minimum(count, _MAX_LAST_BLOCKS)
            significand, carry = _frexp(_reduce_blocks(significand, axis, count, block, "prod"))
            exponent = _reduce_blocks(exponent, axis, count, block, "sum").astype(dtypes.INT64)
            exponent = exponent + carry.astype(dtypes.INT64)
        product = _ldexp(
            build.reduce(significand, [axis], "prod"), build.reduce(exponent, [axis], "sum")
        )
        return product.astype(result.dtype).reshape(result.shape)


def _reduce_blocks(x: Value, axis: int, count: Size, block: int, kind: str) -> Value:
    length = x.shape[axis]
    if isinstance(length, int):
        width = sizes.ceildiv(sizes.ceildiv(length, count), _VECTOR) * _VECTOR
    else:
        width = sizes.minimum(length, block)
    none: tuple[Size, ...] = (0,) * x.ndim
    x = build.pad(x, none, replace(none, axis, count * width - length), int(kind == "prod"))
    blocks = x.reshape((*x.shape[:axis], count, width, *x.shape[axis + 1 :]))
    return build.reduce(blocks, [axis + 1], kind, keepdims=False)


def _frexp(x: Value) -> tuple[Value, Value]:
    """`x` as a significand in [√½, √2) and an exponent, which is 0 for 0, infinity and NaN."""
    info, integer = np.finfo(x.dtype), dtypes.signed_like(x.dtype)
    is_subnormal = abs(x) < float(info.smallest_normal)
    x = select(is_subnormal, x * 2.0**info.nmant, x)
    lowest_significand = int(np.array(math.sqrt(0.5), x.dtype).view(integer))
    exponent = (abs(x).bitcast(integer) - lowest_significand) >> info.nmant
    exponent = select(x.differs(0) & (abs(x) < math.inf), exponent, 0)
    significand = (x.bitcast(integer) - (exponent << info.nmant)).bitcast(x.dtype)
    return significand, select(is_subnormal, exponent - info.nmant, exponent)


def _ldexp(x: Value, exponent: Value) -> Value:
    """`x * 2**exponent`, in two steps of which only the second can round."""
    info, (significand, own) = np.finfo(x.dtype), _frexp(x)
    total, limit = exponent + own.astype(exponent.dtype), -2 * info.minexp
    total = elementwise("min", elementwise("max", total, -limit), limit).astype(own.dtype)
    for part in (total >> 1, total - (total >> 1)):
        significand = significand * ((part + (info.maxexp - 1)) << info.nmant).bitcast(x.dtype)
    return significand
