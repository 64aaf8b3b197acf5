"""Sort keys: unsigned integers that compare as the sorted values should."""

from __future__ import annotations

import numpy as np

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.terms import Term


def sort_key(value: Term, *, descending: bool) -> Term:
    """A key as wide as `value`. Both zeros share one key, and all NaNs share the largest."""
    dtype, unsigned = value.dtype, dtypes.unsigned_like(value.dtype)
    sign_bit = terms.constant(1 << (8 * dtype.itemsize - 1), unsigned)
    if dtype in dtypes.FLOATS:
        key = _float_key(terms.apply("bitcast", value, dtype=unsigned), dtype, sign_bit)
    else:
        key = terms.cast(value, unsigned)
        key = terms.apply("xor", key, sign_bit) if dtype in dtypes.SIGNED else key
    return terms.apply("not", key) if descending else key


def _float_key(bits: Term, dtype: DType, sign_bit: Term) -> Term:
    def less(left: Term, right: Term) -> Term:
        return terms.apply("lt", left, right, dtype=dtypes.BOOL)

    infinity = terms.constant(dtypes.Literal.of(np.inf, dtype).bits, bits.dtype)
    magnitude = terms.apply("and", bits, terms.apply("not", sign_bit))
    positive = terms.apply("add", sign_bit, magnitude)
    negative = terms.apply("sub", sign_bit, magnitude)
    number = terms.apply("select", less(bits, sign_bit), positive, negative)
    nan = terms.constant(dtypes.highest(bits.dtype), bits.dtype)
    return terms.apply("select", less(infinity, magnitude), nan, number)
