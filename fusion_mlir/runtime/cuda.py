"""What only CUDA devices have: a context, a compute capability, and memory to share."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fusion_mlir import targets
from fusion_mlir.errors import DeviceError, DTypeError
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime import dlpack, forks
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.device import iree
from fusion_mlir.runtime.finalizers import ReleaseQueue
from fusion_mlir.runtime.gpu import Gpu, GpuAllocation
from fusion_mlir.runtime.pool import Allocation, MemoryBlock
from fusion_mlir.targets import Target

T = TypeVar("T")

_CAPABILITY_ATTRIBUTES = (75, 76)
_LEGACY_STREAM = 1
_ALIGNMENT = 16  # Of our widest access.

_ELEMENT_TYPES = {
    dtypes.BOOL: "BOOL_8",
    dtypes.BFLOAT16: "BFLOAT_16",
    **{np.dtype(f"int{bits}"): f"SINT_{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"UINT_{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"float{bits}"): f"FLOAT_{bits}" for bits in (16, 32, 64)},
    **{np.dtype(f"complex{bits}"): f"COMPLEX_{bits}" for bits in (64, 128)},
}


@functools.cache
def _driver(kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """As a `PyDLL` it keeps the GIL, which suits calls that never wait."""
    try:
        return kind("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DeviceError(f"cannot load NVIDIA's driver: {error}") from None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise DeviceError(f"the CUDA driver's {name} failed with error {status}")


class Cuda(Gpu):
    """IREE uses the primary context, but makes it current only in the thread that opens it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._releases = ReleaseQueue()
        super().__init__("cuda", number)
        self._signalled = forks.immortal(self._hal.create_semaphore(0))
        self._context = ctypes.c_void_p()
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), number)
        self._push_context = _driver(ctypes.PyDLL).cuCtxPushCurrent_v2
        self._pop_context = _driver(ctypes.PyDLL).cuCtxPopCurrent_v2
        self._popped = ctypes.byref(ctypes.c_void_p())

    def call(self, doing: str, function: Callable[..., T], *args: Any) -> T:
        result: T = super().call(doing, self._in_context, function, args)
        return result

    def _in_context(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        """Restores the thread's own context, which is another library's choice of GPU."""
        status = 0
        try:
            if status := self._push_context(self._context):
                raise DeviceError(f"{self} could not be made current: CUDA error {status}")
            if self._releases.dead_owners:
                self._releases.release()
            return function(*args)
        finally:
            if not status:
                self._pop_context(self._popped)

    def _wait_until(self, time: int) -> None:
        """Waits for a second semaphore too, which is signalled already.

        IREE's queue takes each waiter's record for one of its own, which is longer. After a lone
        record it reads leftovers on the waiter's stack, and may crash. After this one it reads 0.
        """
        if self._timeline.query() < time:
            fence = iree().HalFence(2)
            fence.insert(self._timeline, time)
            fence.insert(self._signalled, 0)
            fence.wait()

    def release_with(self, owner: object, resource: object) -> None:
        """The owner may die in a thread without a context, so the next `call` frees it."""
        self._releases.add(owner, resource)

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

    def _wrap_external(self, buffer: Any, nbytes: int) -> Allocation:
        """An allocation of another library's memory, which is never cached."""
        self.release_with(block := MemoryBlock(buffer.ref, buffer), buffer)
        allocation = GpuAllocation(block.handle)
        allocation.block, allocation.nbytes = block, nbytes
        allocation.detach()
        return allocation

    def borrow(self, x: Any) -> Buffer:
        """Another library's array, without a copy if it is aligned."""
        try:
            capsule = x.__dlpack__(stream=_LEGACY_STREAM)
            address, view = dlpack.header(capsule).data, self._hal.from_dlpack_capsule(capsule)
        except (BufferError, RuntimeError, ValueError) as error:
            raise DTypeError(f"cannot share this array's memory: {error}") from None
        codes = {int(getattr(iree().HalElementType, n)): d for d, n in _ELEMENT_TYPES.items()}
        if (dtype := codes.get(int(view.element_type))) is None:
            raise DTypeError("cannot share this array's memory: its dtype is not supported")
        self.call("wait", _call, "cuStreamSynchronize", ctypes.c_void_p(_LEGACY_STREAM))
        spec, nbytes = TensorSpec(view.shape, dtype), view.byte_length
        if nbytes and address % _ALIGNMENT == 0:
            return Buffer(spec, self, self._wrap_external(view.get_buffer(), nbytes))
        allocation = self.pool.allocate(nbytes)
        if nbytes:
            self._copy(view.get_buffer(), allocation.block.owner, [(0, 0, nbytes)])
            self.wait()
        return Buffer(spec, self, allocation)

    def export(self, allocation: Allocation) -> int:
        self.wait()
        allocation.detach()  # The consumer's kernels may outlast it; only freeing awaits them.

        def address() -> int:
            element = int(iree().HalElementType.UINT_8)
            view = iree().HalBufferView(allocation.block.owner, [allocation.nbytes], element)
            capsule = self._hal.create_dlpack_capsule(view, dlpack.CUDA, self.number)
            return int(dlpack.header(capsule).data)

        return self.call("share a tensor", address)
