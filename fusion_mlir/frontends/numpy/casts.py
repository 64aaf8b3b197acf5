"""NumPy's conversions to integers, where they differ from the saturating `cast` primitive."""

from __future__ import annotations

import numpy as np

from fusion_mlir.frontends.numpy.validation import require
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.dtypes import FLOATS, INT32, INT64, INTEGERS, UINT64, DType
from fusion_mlir.ir.values import Value, elementwise


def astype(x: Value, dtype: DType) -> Value:
    """`ndarray.astype`. A float goes through a signed integer of 32 or 64 bits, and then wraps.

    NumPy warns of a float beyond that integer's range, and leaves its value to the processor.
    """
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return x.astype(dtype)
    if dtype == UINT64:
        return build.select(x < 0, x.astype(INT64).astype(UINT64), x.astype(UINT64))
    return x.astype(INT64 if dtype in (dtypes.UINT32, INT64) else INT32).astype(dtype)


def scalar_as(x: Value, dtype: DType) -> Value:
    """A scalar that NumPy converts through Python's `int`, so that it must fit an integer dtype."""
    if dtype not in INTEGERS or x.is_complex or np.can_cast(x.dtype, dtype):
        return x.astype(dtype)
    low, high = int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))
    if x.dtype in FLOATS:
        x = require(x.equals(x), x, "cannot convert float NaN to integer")
        whole = elementwise("trunc", x.astype(dtypes.accumulator(x.dtype)))
        fits = (whole >= low) & (whole < high + 1)
    else:
        least, most = int(dtypes.lowest(x.dtype)), int(dtypes.highest(x.dtype))
        fits = (x >= max(low, least)) & (x <= min(high, most))
    return require(fits, x, f"a scalar is out of bounds for {dtype}", OverflowError).astype(dtype)
