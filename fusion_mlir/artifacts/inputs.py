"""Converts the inputs of an artifact's call, and checks those that it writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion_mlir.errors import ArgumentError, DTypeError, RangeError
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime.device import Array
from fusion_mlir.runtime.overlaps import first_overlap
from fusion_mlir.runtime.signatures import NamedSpecs

_FLOAT16_MAX = 65504.0


def as_array(value: Any, name: str, spec: TensorSpec) -> Array:
    """Arrays keep their dtype. Python numbers and lists take the input's, if of their kind."""
    # Reading `np.ma` imports it, which takes time.
    if isinstance(value, np.ndarray) and isinstance(value, np.ma.MaskedArray):
        raise DTypeError(f"input {name!r} is a masked array; kernels would ignore its mask")
    kind = spec.dtype.kind
    try:
        if (type(value) is int and kind in "iu") or (
            type(value) is float and kind == "f" and abs(value) <= _FLOAT16_MAX
        ):
            return np.array(value, spec.dtype)  # The usual case, which cannot warn.
        array = np.asarray(value)
        if hasattr(value, "dtype"):
            return array
        others = "biuf" if spec.dtype in dtypes.FLOATS else "biu"
        kinds = {"b": "b", "c": "biufc"}.get(kind, others)
        if array.dtype.kind in kinds or not array.size or (type(value) is int and "i" in kinds):
            with np.errstate(over="ignore"):
                return np.asarray(value, spec.dtype)
    except OverflowError as error:
        raise RangeError(f"input {name!r}: {error}") from None
    except (TypeError, ValueError):
        pass
    raise DTypeError(f"input {name!r} must be {spec}, not {value!r:.60}")


def check_written(
    specs: NamedSpecs, values: Sequence[Any], inputs: Sequence[Any], written: Sequence[int]
) -> None:
    """Refuses a written input that is read-only, or that shares memory with another input.

    `values` are the caller's own objects, and `inputs` the same as ndarrays and Tensors.
    """
    for position in written:
        if isinstance(value := values[position], np.ndarray):
            is_writable = value.flags.writeable
        elif value is inputs[position]:
            from fusion_mlir.tensor import donation

            is_writable = donation.is_writable(value)
        else:
            raise DTypeError(
                f"input {specs[position][0]!r} is written, so it must be an ndarray or a Tensor, "
                f"not a {type(value).__name__}"
            )
        if not is_writable:
            name = specs[position][0]
            raise ArgumentError(f"input {name!r} is read-only, and the function writes to it")
    if found := first_overlap(inputs, written, _tensors_overlap):
        name, other = (specs[position][0] for position in found)
        raise ArgumentError(f"input {name!r} is written, and shares memory with {other!r}")


def _tensors_overlap(first: Any, second: Any) -> bool:
    from fusion_mlir.tensor import donation  # Only now, since importing it takes time.

    return donation.overlap(first, second)
