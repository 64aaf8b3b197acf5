"""Writes any float as `n * pi/2 + r`, with `r` at most about `pi/4` and right to its last place."""

from __future__ import annotations

import itertools
import math

from iree.compiler.dialects import arith

from fusion_mlir.codegen.lanes import VectorValue, select
from fusion_mlir.codegen.machine import Machine, if_any
from fusion_mlir.codegen.maths import coefficients, pairs
from fusion_mlir.codegen.maths.floats import bias, fraction_bits, nearest
from fusion_mlir.codegen.maths.pairs import Pair
from fusion_mlir.ir.dtypes import FLOAT32, FLOAT64, INT32


def reduce(machine: Machine, size: VectorValue) -> tuple[VectorValue, VectorValue]:
    """`r`, and an integer with the two low bits of `n`, for a `size` that is not negative."""
    # Below this, three floats hold enough of pi/2 for the argument nearest to a multiple of it.
    limit = 2.0 ** (17 if size.dtype == FLOAT32 else 40)
    huge = (size > limit) & (size < math.inf)
    r, n = if_any(huge, lambda: _reduce_huge(machine, size), _reduce_moderate(machine, size))
    return r, n


def _reduce_moderate(machine: Machine, size: VectorValue) -> tuple[VectorValue, VectorValue]:
    """Cody and Waite's way: subtracts the multiple of pi/2 piece by piece."""
    n = nearest(machine, size, 2 / math.pi)
    first, second, third = map(size.like, coefficients.HALF_PI[size.dtype])
    product = pairs.exact_product(machine, n.value, -second)
    r = pairs.exact_sum(machine, pairs.residual(machine, size, n.value, first), product.high)
    return r.high + machine.pin(machine.fma(n.value, -third, r.low + product.low)), n.bits


def _reduce_huge(machine: Machine, size: VectorValue) -> tuple[VectorValue, VectorValue]:
    """Payne and Hanek's way: multiplies, in integers, by only the bits of 2/pi that matter."""
    word, width, bits = 8 * size.dtype.itemsize, fraction_bits(size), size.unsigned
    significand = (bits & ((1 << width) - 1)) | (1 << width)
    # Earlier bits add whole turns. From these on, the product's top two bits are n.
    first, second, third = _window((bits >> width) - (bias(size) + width + 2 - word))
    low = significand * second
    carried = low + _high_product(significand, third)
    high = significand * first + _high_product(significand, second)
    high = high + (carried < low).convert(bits.dtype)

    # Read as signed, the rest is the distance to the nearest n. Floats take it in exact pieces.
    n = (high + (1 << word - 3)) >> (word - 2)
    high = (high << 2) | (carried >> (word - 2))
    piece = 16 if word == 32 else 22
    turns = Pair(size.like(0), size.like(0))
    for index, part in enumerate((high, carried << 2)):
        for start in range(0, word, piece):
            aligned = part << start
            digits = (aligned.bits if index == start == 0 else aligned) >> (word - piece)
            term = digits.convert(INT32).convert(size.dtype) * 2.0 ** -(
                index * word + start + piece
            )
            total = pairs.exact_sum(machine, turns.high, term)
            turns = Pair(total.high, turns.low + total.low)
    return pairs.multiply(machine, turns, Pair.of(coefficients.HALF_PI, size)).rounded(), n


def _window(position: VectorValue) -> list[VectorValue]:
    """Three words of 2/pi from bit `position` on. A tree of selects needs no table in memory."""
    word = 8 * position.dtype.itemsize
    table = coefficients.TWO_OVER_PI[FLOAT32 if word == 32 else FLOAT64]
    words = [position.like(digits) for digits in table]
    for level in reversed(range((len(table) - 4).bit_length())):
        step = 1 << level
        skips = (position & (step * word)).differs(0)
        words = [
            select(skips, words[i + step], words[i]) if i + step < len(words) else words[i]
            for i in range(step + 3)
        ]
    shift = position & (word - 1)
    return [(a << shift) | (b >> 1 >> (word - 1 - shift)) for a, b in itertools.pairwise(words)]


def _high_product(a: VectorValue, b: VectorValue) -> VectorValue:
    return a.map(lambda x, y: arith.MulUIExtendedOp(x, y).high, b)
