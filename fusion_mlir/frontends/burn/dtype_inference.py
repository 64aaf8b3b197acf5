"""Infers dtypes for Burn v0.13, which records none, from the operations that use each tensor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fusion_mlir.errors import FormatError
from fusion_mlir.frontends.burn import wire
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import DType

# Burn lists these under BaseInt for any dtype, so their group is only a last resort.
_ALWAYS_BASE_INT = ("Permute", "Flip")
_RESULT_KINDS = {"ArgMax": "Int", "ArgMin": "Int", "IntoInt": "Int", "IntoFloat": "Float"}
_FIELD_KINDS = {"indices": "Int", "out_indices": "Int", "mask": "Bool"}
_COMPARISONS = ("Equal", "Greater", "Lower")


def infer(operations: Iterable[Any], float_dtype: DType, int_dtype: DType) -> dict[int, DType]:
    """The dtype of each tensor. Malformed records are skipped, for the loader to report."""
    kinds: dict[int, str] = {}
    sources: dict[int, int] = {}  # From the result of a Permute or Flip to its first source.
    for data in operations:
        try:
            record = wire.record(data)
            if record.variant in _ALWAYS_BASE_INT and record.group == "BaseInt":
                source, result = (_id(wire.field(record.fields, name)) for name in ("input", "out"))
                sources[result] = sources.get(source, source)
            elif record.variant not in ("Init", "Drop", "ToDevice"):
                for name, tensor in wire.mentions(record):
                    number = _id(tensor)
                    kinds.setdefault(sources.get(number, number), _kind(record, name))
        except FormatError:
            continue
    for result, source in sources.items():
        kinds[result] = kinds.setdefault(source, "Int")
    widths = {"Float": float_dtype, "Int": int_dtype, "Bool": dtypes.BOOL}
    return {number: widths[kind] for number, kind in kinds.items()}


def _id(tensor: Any) -> int:
    return wire.tensor_id(wire.field(tensor, "id"))


def _kind(record: wire.Record, field: str) -> str:
    if field == "out" and record.variant.startswith(_COMPARISONS):
        return "Bool"
    if field == "out" and record.variant in _RESULT_KINDS:
        return _RESULT_KINDS[record.variant]
    of_group = next((kind for kind in ("Int", "Bool") if record.group.endswith(kind)), "Float")
    return _FIELD_KINDS.get(field, of_group)
