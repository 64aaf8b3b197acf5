"""NumPy's conversions to integers, where they differ from the saturating `cast` primitive."""

from __future__ import annotations

from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.dtypes import FLOATS, INT32, INT64, INTEGERS, UINT64, DType
from fusion_mlir.ir.values import Value


def astype(x: Value, dtype: DType) -> Value:
    """`ndarray.astype`. A float goes through a signed integer of 32 or 64 bits, and then wraps.

    NumPy warns of a float beyond that integer's range, and leaves its value to the processor.
    """
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return x.astype(dtype)
    if dtype == UINT64:
        return build.select(x < 0, x.astype(INT64).astype(UINT64), x.astype(UINT64))
    return x.astype(INT64 if dtype in (dtypes.UINT32, INT64) else INT32).astype(dtype)
