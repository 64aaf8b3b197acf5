"""Tensors in a device's memory, and the failed checks that may be pending on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusion_mlir.errors import failed_check
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime.device import Array, Device
from fusion_mlir.runtime.pool import Allocation

STATUS_BITS = 31  # Of each int32 status word, one for each checked operation.


class Status:
    """Which of one call's run-time checks failed. On a GPU, asking waits."""

    def __init__(self, words: Sequence[Buffer], error_messages: Sequence[str]) -> None:
        self._words = words
        self._error_messages = error_messages
        self._failed: int | None = None
        self.reported = False

    def failed(self) -> int:
        """A bit for each operation."""
        if self._failed is None:
            words = (int(word.numpy()) for word in self._words)
            self._failed = sum(word << n * STATUS_BITS for n, word in enumerate(words))
        return self._failed

    def check(self, operations: int = -1) -> None:
        """Raises the error of the first that failed among `operations`, given as bits."""
        if failed := self.failed() & operations:
            self.reported = True
            raise failed_check(self._error_messages[(failed & -failed).bit_length() - 1])


class Buffer:
    """A tensor of known sizes on a device. It does not change once it is filled."""

    __slots__ = ("__weakref__", "device", "dtype", "memory", "pending", "place", "shape", "spec")

    def __init__(self, spec: TensorSpec, device: Device, memory: Allocation | Array) -> None:
        self.spec = spec
        self.shape: Any = spec.shape
        self.dtype = spec.dtype
        self.device = device
        self.memory = memory  # An array is the caller's own memory, in C order, on the host.
        self.place: Any = (
            memory.ctypes.data if isinstance(memory, np.ndarray) else memory.block.place
        )
        # The statuses, each with the operations in it, that these contents depend on.
        self.pending: tuple[tuple[Status, int], ...] = ()

    @staticmethod
    def copy_of(array: Array, device: Device) -> Buffer:
        spec = TensorSpec(array.shape, array.dtype)
        lease = device.pool.lease(array.nbytes)
        device.write(lease, array, spec)
        return Buffer(spec, device, lease)

    @staticmethod
    def sharing(array: Array, device: Device, alignment: int = 1) -> Buffer:
        """The array's own memory, where kernels can read that; else a copy."""
        flags = array.flags
        usable = flags.c_contiguous and flags.aligned and array.dtype.isnative and array.size
        if device.is_host and usable and array.ctypes.data % alignment == 0:
            return Buffer(TensorSpec(array.shape, array.dtype), device, array)
        return Buffer.copy_of(array, device)

    def check(self) -> None:
        """Raises the error of a check that failed on the way to these contents."""
        for status, operations in self.pending:
            status.check(operations)
        self.pending = ()

    def contents(self) -> Array:
        """Like `numpy`, but unchecked and writable. On the CPU a write changes the buffer."""
        if isinstance(self.memory, np.ndarray):
            return self.memory.view(np.ndarray)
        return self.device.read(self.memory, self.spec)

    def numpy(self) -> Array:
        """The contents. On the CPU they are not copied, and so are read-only."""
        self.check()
        array = self.contents()
        if self.device.is_host:
            array.flags.writeable = False
        return array

    def snapshot(self) -> Array:
        """Contents that stay as they are. Only borrowed memory has to be copied for that."""
        return np.array(self.numpy(), copy=isinstance(self.memory, np.ndarray))

    def __repr__(self) -> str:
        return f"Buffer({self.spec}, {self.device})"


def host_array(data: Array | Buffer) -> Array:
    """A graph's constant as an ndarray in native byte order."""
    if isinstance(data, Buffer):
        return data.numpy()
    return data if data.dtype.isnative else data.astype(data.dtype.newbyteorder("="))
