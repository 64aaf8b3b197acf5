"""The element types. A dtype is NumPy's own object; bfloat16 comes from ml_dtypes."""

from __future__ import annotations

import functools
import math
from typing import Any, TypeAlias

import attrs
import ml_dtypes
import numpy as np

from fusion_mlir.errors import DTypeError, RangeError

DType: TypeAlias = np.dtype[Any]
Number: TypeAlias = bool | int | float | np.generic

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

SIGNED = (INT8, INT16, INT32, INT64)
UNSIGNED = (UINT8, UINT16, UINT32, UINT64)
INTEGERS = (*SIGNED, *UNSIGNED)
HALVES = (FLOAT16, BFLOAT16)
BYTES = (INT8, UINT8)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
NUMBERS = (*INTEGERS, *FLOATS)
BITS = (BOOL, *INTEGERS)
ALL = (BOOL, *NUMBERS)  # Those of the dialect and the kernels.
# A graph may hold these too. The compiler's first step makes them pairs of floats.
COMPLEX = (COMPLEX64, COMPLEX128)
INEXACT = (*FLOATS, *COMPLEX)
SUPPORTED = (*ALL, *COMPLEX)

_BY_NAME = {dtype.name: dtype for dtype in SUPPORTED}
_CANONICAL = {dtype: dtype for dtype in SUPPORTED}


def as_dtype(dtype: Any) -> DType:
    """The supported dtype, in native byte order, that `dtype` names."""
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise DTypeError(f"{dtype!r} is not a dtype") from None
    supported = _CANONICAL.get(found)
    if supported is None:
        supported = _BY_NAME.get(found.name)
    if supported is None:
        raise DTypeError(f"dtype {found} is not supported; use one of {', '.join(_BY_NAME)}")
    return supported


def unsigned_like(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def signed_like(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def real_of(dtype: DType) -> DType:
    """The dtype of a complex number's parts; any other dtype itself."""
    return FLOAT32 if dtype == COMPLEX64 else FLOAT64 if dtype == COMPLEX128 else dtype


def complex_of(dtype: DType) -> DType:
    """The narrowest complex dtype that holds `dtype`."""
    return COMPLEX64 if dtype in HALVES else np.result_type(dtype, COMPLEX64)


def accumulator(dtype: DType) -> DType:
    """The type in which sums, products and contractions of `dtype` are accumulated."""
    return FLOAT32 if dtype in HALVES else dtype


def lowest(dtype: DType) -> Number:
    if dtype in FLOATS:
        return -math.inf
    return False if dtype == BOOL else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> Number:
    if dtype in FLOATS:
        return math.inf
    return True if dtype == BOOL else int(np.iinfo(dtype).max)


def identity(kind: str, dtype: DType) -> Number:
    """The identity element of a reduction of this kind."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    return lowest(dtype) if kind in ("max", "argmax") else highest(dtype)


@attrs.frozen(cache_hash=True)
class Literal:
    """A number of a known dtype, held as bits so that -0.0 is not 0.0 and a NaN equals itself."""

    dtype: DType
    bits: int

    @staticmethod
    def of(number: Number, dtype: DType) -> Literal:
        try:
            with np.errstate(all="ignore"):
                wide = float(number) if dtype in FLOATS and isinstance(number, int) else number
                array = np.array(wide, dtype)
        except (OverflowError, ValueError):
            raise RangeError(f"{number!r} is out of range for {dtype}") from None
        return Literal(dtype, int(array.view(unsigned_like(dtype))))

    @property
    def scalar(self) -> Any:
        """The value as a NumPy scalar."""
        return np.array(self.bits, unsigned_like(self.dtype)).view(self.dtype)[()]

    @functools.cached_property
    def number(self) -> bool | int | float:
        """The value as a Python number, which holds every dtype exactly."""
        number: bool | int | float = self.scalar.item()
        return number

    def __repr__(self) -> str:
        return str(self.scalar)
