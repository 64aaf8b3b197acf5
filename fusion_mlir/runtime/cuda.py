"""What only CUDA devices have: a compute capability, and memory to share through DLPack."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

import numpy as np

from fusion_mlir import targets
from fusion_mlir.errors import DeviceError, DTypeError
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.device import iree
from fusion_mlir.runtime.gpu import Gpu
from fusion_mlir.runtime.pool import Allocation, MemoryBlock
from fusion_mlir.targets import Target

DLPACK_CUDA = 2
_CAPABILITY_ATTRIBUTES = (75, 76)
_LEGACY_STREAM = 1
_ALIGNMENT = 16  # Of our widest access.

_ELEMENT_TYPES = {
    dtypes.BOOL: "BOOL_8",
    dtypes.BFLOAT16: "BFLOAT_16",
    **{np.dtype(f"int{bits}"): f"SINT_{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"UINT_{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"float{bits}"): f"FLOAT_{bits}" for bits in (16, 32, 64)},
}


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DeviceError(f"cannot load NVIDIA's driver: {error}") from None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise DeviceError(f"the CUDA driver's {name} failed with error {status}")


def _first_address(capsule: Any) -> int:
    """The data pointer, with which a DLPack tensor starts."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_void_p.from_address(tensor).value or 0


class Cuda(Gpu):
    def __init__(self, number: int) -> None:
        self.number = number
        super().__init__("cuda", number)

    def _find_target(self) -> Target:
        major, minor = found = ctypes.c_int(), ctypes.c_int()
        for value, attribute in zip(found, _CAPABILITY_ATTRIBUTES, strict=True):
            _call("cuDeviceGetAttribute", ctypes.byref(value), attribute, self.number)
        if major.value < 8:
            raise DeviceError(
                f"{self.description} has compute capability {major.value}.{minor.value}, "
                "and 8.0 or later is needed"
            )
        return targets.HOPPER if (major.value, minor.value) == (9, 0) else targets.CUDA

    def _await_other_libraries(self) -> None:
        """They share the device's primary context with IREE."""
        context = ctypes.c_void_p()
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self.number)
        _call("cuCtxPushCurrent_v2", context)
        try:
            _call("cuStreamSynchronize", ctypes.c_void_p(_LEGACY_STREAM))
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(context))
            _call("cuDevicePrimaryCtxRelease_v2", self.number)

    def _outside_pool(self, buffer: Any, nbytes: int) -> Allocation:
        """A lease whose memory is never lent out again, because another library may hold it."""
        return self._new_pool(lambda _: MemoryBlock(buffer.ref, buffer)).lease(nbytes)

    def borrow(self, x: Any) -> Buffer:
        """Another library's array, without a copy if it is aligned."""
        try:
            capsule = x.__dlpack__(stream=_LEGACY_STREAM)
            address, view = _first_address(capsule), self._hal.from_dlpack_capsule(capsule)
        except (BufferError, RuntimeError, ValueError) as error:
            raise DTypeError(f"cannot share this array's memory: {error}") from None
        codes = {int(getattr(iree().HalElementType, n)): d for d, n in _ELEMENT_TYPES.items()}
        if (dtype := codes.get(int(view.element_type))) is None:
            raise DTypeError("cannot share this array's memory: its dtype is not supported")
        self._await_other_libraries()
        spec, nbytes = TensorSpec(view.shape, dtype), view.byte_length
        if nbytes and address % _ALIGNMENT == 0:
            return Buffer(spec, self, self._outside_pool(view.get_buffer(), nbytes)).share_forever()
        lease = self.pool.lease(nbytes)
        if nbytes:
            self._copy(view.get_buffer(), lease.block.owner, [(0, 0, nbytes)])
            self.wait()
        return Buffer(spec, self, lease)

    def lend(self, buffer: Buffer) -> Any:
        """A DLPack capsule of the buffer's own memory, once that is filled."""
        buffer.check()
        self.wait()
        lease = buffer.share_forever().memory
        assert isinstance(lease, Allocation)
        lease.size_class = self._new_pool(lambda _: lease.block).size_class(lease.nbytes)
        element = getattr(iree().HalElementType, _ELEMENT_TYPES[buffer.dtype])
        with self._calling("share a tensor"):
            view = iree().HalBufferView(lease.block.owner, list(buffer.shape), int(element))
            return self._hal.create_dlpack_capsule(view, DLPACK_CUDA, self.number)
