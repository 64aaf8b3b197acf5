"""DLPack capsules, made and read by NumPy, and edited for what it lacks: bfloat16 and CUDA."""

from __future__ import annotations

import ctypes
from typing import Any, TypeAlias

import numpy as np

from fusion_mlir.ir import dtypes
from fusion_mlir.runtime.device import Array

DeviceId: TypeAlias = tuple[int, int]  # A device type, and a number.

CUDA = 2
HOST: DeviceId = (1, 0)
_UINT, _BFLOAT = 1, 4
_IS_COPIED = 2


class DLTensor(ctypes.Structure):
    """Its leading fields."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", DLTensor),
    )


_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _versioned(capsule: Any) -> _DLManagedTensorVersioned | None:
    try:
        return _DLManagedTensorVersioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    except ValueError:  # It has another name.
        return None


def header(capsule: Any) -> DLTensor:
    """The description in an unused capsule, valid while that lives."""
    managed = _versioned(capsule)
    return managed.dl_tensor if managed else DLTensor.from_address(_pointer(capsule, b"dltensor"))


def to_capsule(array: Array, device: DeviceId, max_version: Any, *, is_copy: bool) -> Any:
    """A capsule that keeps `array` alive. Its elements are not read, and may be on a GPU."""
    is_bfloat16 = array.dtype == dtypes.BFLOAT16
    capsule = (array.view(np.uint16) if is_bfloat16 else array).__dlpack__(max_version=max_version)
    header(capsule).device[:] = device
    if is_bfloat16:
        header(capsule).code = _BFLOAT
    if is_copy and (managed := _versioned(capsule)):
        managed.flags |= _IS_COPIED
    return capsule


class _AsUnsigned:
    """Passes a producer's bfloat16 elements off as uint16."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.is_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        tensor = header(capsule := self._producer.__dlpack__(**options))
        if (tensor.code, tensor.bits) == (_BFLOAT, 16):
            tensor.code, self.is_bfloat16 = _UINT, True
        return capsule


def to_array(producer: Any) -> Array:
    """An array on a producer's host memory."""
    array: Array = np.from_dlpack(adapter := _AsUnsigned(producer))
    return array.view(dtypes.BFLOAT16) if adapter.is_bfloat16 else array
