"""Converts the inputs of an artifact's call, and checks those that it writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion_mlir.errors import ArgumentError, DTypeError, RangeError
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime.device import Array
from fusion_mlir.runtime.pool import Allocation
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
    owners = set(map(_owner, inputs))
    if len(owners) < len(inputs) or None in owners:
        _check_overlaps(specs, inputs, written)


def _owner(x: Any) -> int | None:
    """The id of what holds the memory of an ndarray or a Tensor; None if it is not known."""
    if type(x) is not np.ndarray:
        return id(x._cell)
    while isinstance(base := x.base, np.ndarray):
        x = base
    return id(x) if x.flags.owndata else id(base) if isinstance(base, Allocation) else None


def _check_overlaps(specs: NamedSpecs, inputs: Sequence[Any], written: Sequence[int]) -> None:
    """Compares only the inputs that may have one owner, since all pairs would be slow."""
    owners = list(map(_owner, inputs))
    by_owner: dict[int | None, list[int]] = {None: []}
    for position, owner in enumerate(owners):
        by_owner.setdefault(owner, []).append(position)
    for position in written:
        owner = owners[position]
        for other in range(len(inputs)) if owner is None else by_owner[owner] + by_owner[None]:
            if other != position and _overlap(inputs[position], inputs[other]):
                raise ArgumentError(
                    f"input {specs[position][0]!r} is written, and shares memory with "
                    f"{specs[other][0]!r}"
                )


def _overlap(first: Any, second: Any) -> bool:
    if type(first) is type(second) is np.ndarray:
        return np.may_share_memory(first, second) and np.shares_memory(first, second)
    from fusion_mlir.tensor import donation  # Only now, since importing it takes time.

    return donation.overlap(first, second)
