"""Sort keys: unsigned integers whose order is the order in which a sort puts its elements."""

from __future__ import annotations

import numpy as np

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.kernels import terms
from fusion_mlir.kernels.terms import Term


def sort_key(value: Term, *, descending: bool) -> Term:
    """As wide as `value`. Both zeros get one key, and so do all NaNs, which are the largest."""
    dtype, unsigned = value.dtype, dtypes.unsigned_like(value.dtype)
    top = terms.constant(1 << (8 * dtype.itemsize - 1), unsigned)
    if dtype in dtypes.FLOATS:
        key = _float_key(terms.apply("bitcast", value, dtype=unsigned), dtype, top)
    else:
        key = terms.cast(value, unsigned)
        key = terms.apply("xor", key, top) if dtype in dtypes.SIGNED else key
    return terms.apply("not", key) if descending else key


def _float_key(bits: Term, dtype: DType, top: Term) -> Term:
    def less(left: Term, right: Term) -> Term:
        return terms.apply("lt", left, right, dtype=dtypes.BOOL)

    infinity = terms.constant(dtypes.Literal.of(np.inf, dtype).bits, bits.dtype)
    size = terms.apply("and", bits, terms.apply("not", top))
    above, below = terms.apply("add", top, size), terms.apply("sub", top, size)
    number = terms.apply("select", less(bits, top), above, below)
    nan = terms.constant(dtypes.highest(bits.dtype), bits.dtype)
    return terms.apply("select", less(infinity, size), nan, number)
