"""Writes any float as `n * pi/2 + r`, with `r` at most about `pi/4` and accurate to an ulp."""

from __future__ import annotations

import itertools
import math

from iree.compiler.dialects import arith

from fusion_mlir.codegen.lanes import VectorValue, select
from fusion_mlir.codegen.machine import Machine, if_any
from fusion_mlir.codegen.maths import coefficients, double_word
from fusion_mlir.codegen.maths.double_word import DoubleWord
from fusion_mlir.codegen.maths.floats import bias, fraction_bits, nearest
from fusion_mlir.ir.dtypes import FLOAT32, FLOAT64, INT32


def reduce(machine: Machine, magnitude: VectorValue) -> tuple[VectorValue, VectorValue]:
    """`r`, and an integer with the two low bits of `n`, for a `magnitude` that is not negative."""
    # Below this, three floats hold enough of pi/2 for the argument nearest to a multiple of it.
    limit = 2.0 ** (17 if magnitude.dtype == FLOAT32 else 40)
    huge = (magnitude > limit) & (magnitude < math.inf)
    r, n = if_any(huge, lambda: _payne_hanek(machine, magnitude), _cody_waite(machine, magnitude))
    return r, n


def _cody_waite(machine: Machine, magnitude: VectorValue) -> tuple[VectorValue, VectorValue]:
    """Cody-Waite reduction: subtracts the multiple of pi/2 in three parts."""
    n = nearest(machine, magnitude, 2 / math.pi)
    first, second, third = map(magnitude.like, coefficients.HALF_PI[magnitude.dtype])
    product = double_word.two_product(machine, n.value, -second)
    r = double_word.two_sum(
        machine, double_word.residual(machine, magnitude, n.value, first), product.high
    )
    return r.high + machine.pin(machine.fma(n.value, -third, r.low + product.low)), n.bits


def _payne_hanek(machine: Machine, magnitude: VectorValue) -> tuple[VectorValue, VectorValue]:
    """Payne-Hanek reduction: an integer product with only the bits of 2/pi that matter."""
    word, width, bits = 8 * magnitude.dtype.itemsize, fraction_bits(magnitude), magnitude.unsigned
    significand = (bits & ((1 << width) - 1)) | (1 << width)
    # Earlier bits add whole turns. From these on, the product's top two bits are n.
    first, second, third = _window((bits >> width) - (bias(magnitude) + width + 2 - word))
    low = significand * second
    carried = low + _high_product(significand, third)
    high = significand * first + _high_product(significand, second)
    high = high + (carried < low).convert(bits.dtype)

    # Read as signed, the rest is the distance to the nearest n. It is converted in exact pieces.
    n = (high + (1 << word - 3)) >> (word - 2)
    high = (high << 2) | (carried >> (word - 2))
    piece = 16 if word == 32 else 22
    turns = DoubleWord(magnitude.like(0), magnitude.like(0))
    for index, part in enumerate((high, carried << 2)):
        for start in range(0, word, piece):
            aligned = part << start
            digits = (aligned.bits if index == start == 0 else aligned) >> (word - piece)
            unit = 2.0 ** -(index * word + start + piece)
            term = digits.convert(INT32).convert(magnitude.dtype) * unit
            total = double_word.two_sum(machine, turns.high, term)
            turns = DoubleWord(total.high, turns.low + total.low)
    return double_word.multiply(
        machine, turns, DoubleWord.of(coefficients.HALF_PI, magnitude)
    ).rounded(), n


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
