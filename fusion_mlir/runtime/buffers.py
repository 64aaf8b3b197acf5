"""Tensors in a device's memory, and the failed checks that may be pending on them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusion_mlir.errors import failed_check
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime.device import Array, Device
from fusion_mlir.runtime.pool import Allocation

STATUS_BITS = 31  # Of each int32 status word, one for each checked operation.
_MAX_UNREPORTED = 64


class Status:
    """Which of one call's run-time checks failed. On a GPU, asking waits."""

    def __init__(self, words: Sequence[Buffer], error_messages: Sequence[str]) -> None:
        self._words = words
        self._error_messages = error_messages
        self._failed: int | None = None
        self._prefetched: tuple[Callable[[], Array], slice] | None = None
        self.reported = False

    @staticmethod
    def prefetch(statuses: Sequence[Status]) -> None:
        """Starts one transfer of their words for each device, in place of a wait for each."""
        unread = [status for status in statuses if status._failed is None]
        for device in {status._words[0].device for status in unread}:
            local = [status for status in unread if status._words[0].device is device]
            words: list[Any] = [word.memory for status in local for word in status._words]
            read, start = device.read_later(words, np.dtype(np.int32)), 0
            for status in local:
                status._prefetched = read, slice(start, start := start + len(status._words))

    def failed(self) -> int:
        """A bit mask of the checked operations that failed."""
        if self._failed is None:
            if self._prefetched is None:
                words = [int(word.numpy()) for word in self._words]
            else:
                read, own = self._prefetched
                words = read()[own].tolist()
            self._failed = sum(word << n * STATUS_BITS for n, word in enumerate(words))
        return self._failed

    @property
    def has_passed(self) -> bool:
        """Whether it is known, without waiting, that no check failed."""
        return self._failed == 0

    def check(self, operations: int = -1) -> None:
        """Raises the error of the first that failed among `operations`, given as bits."""
        if failed := self.failed() & operations:
            self.reported = True
            raise failed_check(self._error_messages[(failed & -failed).bit_length() - 1])


class SkippedWrite(Status):
    """The status left on an input that a failed call did not write. It raises only once."""

    def __init__(self, status: Status) -> None:
        self._status = status

    @property
    def has_passed(self) -> bool:
        return self._status.has_passed

    def failed(self) -> int:
        return 0 if self._status.reported else self._status.failed()

    def check(self, operations: int = -1) -> None:
        if not self._status.reported:
            self._status.check(operations)


class _UnreportedErrors(threading.local):
    """This thread's statuses that no read has raised yet."""

    def __init__(self) -> None:
        self._recent: list[Status] = []
        self._earlier: list[Status] = []  # Those that failed, or are on their way to the host.

    def add(self, status: Status) -> None:
        self._recent.append(status)
        if len(self._recent) == _MAX_UNREPORTED:
            failed = [each for each in self._earlier if not each.reported and each.failed()]
            self._earlier, self._recent = failed[:_MAX_UNREPORTED] + self._recent, []
            Status.prefetch(self._earlier[-_MAX_UNREPORTED:])

    def check(self) -> None:
        Status.prefetch(self._recent)
        statuses, self._earlier, self._recent = self._earlier + self._recent, [], []
        for status in statuses:
            if not status.reported:
                status.check()


unreported = _UnreportedErrors()


class _Export:
    """The base of the arrays that DLPack consumers hold. It keeps the memory alive."""

    def __init__(self, buffer: Buffer, address: int) -> None:
        self._memory = memory = buffer.memory
        self.__array_interface__ = {
            "version": 3,
            "shape": buffer.shape,
            "typestr": "<u2" if buffer.dtype == dtypes.BFLOAT16 else buffer.dtype.str,
            "data": (address, isinstance(memory, np.ndarray) and not memory.flags.writeable),
        }


class Buffer:
    """A tensor of known sizes on a device. It changes only after it has been donated."""

    __slots__ = (
        "__weakref__",
        "_export",
        "_view",
        "device",
        "dtype",
        "handle",
        "is_borrowed",
        "memory",
        "pending",
        "shape",
        "spec",
    )

    def __init__(self, spec: TensorSpec, device: Device, memory: Allocation | Array) -> None:
        self.spec = spec
        self.shape: Any = spec.shape
        self.dtype = spec.dtype
        self.device = device
        self.memory = memory  # An array is the caller's own memory, in C order, on the host.
        self.handle: Any = (
            memory.ctypes.data if isinstance(memory, np.ndarray) else memory.block.handle
        )
        # The checks that the contents depend on: each a status, with a mask of its operations.
        self.pending: tuple[tuple[Status, int], ...] = ()
        self.is_borrowed = False  # Whether the memory came from another library, through DLPack.
        self._view: weakref.ref[Array] | None = None  # The base of all arrays on the memory.
        self._export: weakref.ref[_Export] | None = None

    @staticmethod
    def copy_of(array: Array, device: Device) -> Buffer:
        spec = TensorSpec(array.shape, array.dtype)
        allocation = device.pool.allocate(array.nbytes)
        device.write(allocation, array, spec)
        return Buffer(spec, device, allocation)

    @staticmethod
    def sharing(array: Array, device: Device, alignment: int = 1) -> Buffer:
        """A buffer on the array's own memory if kernels can read that, and otherwise a copy."""
        flags = array.flags
        usable = flags.c_contiguous and flags.aligned and array.dtype.isnative and array.size
        if device.is_host and usable and array.ctypes.data % alignment == 0:
            return Buffer(TensorSpec(array.shape, array.dtype), device, array)
        return Buffer.copy_of(array, device)

    def check(self) -> None:
        """Raises the error of a failed check that the contents depend on."""
        for status, operations in self.pending:
            status.check(operations)
        self.pending = ()

    def read_unchecked(self) -> Array:
        """Like `numpy`, but writable, and raises no pending error.

        On the CPU it is a view of the buffer.
        """
        if isinstance(self.memory, np.ndarray):
            return self.memory.view(np.ndarray)
        if not self.device.is_host:
            return self.device.read(self.memory, self.spec)
        # Every array on the memory is a view of this one, and so keeps it alive.
        if self._view is None or (shared := self._view()) is None:
            self._view = weakref.ref(shared := self.device.read(self.memory, self.spec))
        view: Array = shared.view()
        return view

    def export(self) -> Array:
        """A writable array on the memory, for DLPack. On a GPU it only describes the memory."""
        self.check()
        address = self.handle if self.device.is_host else self.device.export(self._allocation)
        if self._export is None or (export := self._export()) is None:
            self._export = weakref.ref(export := _Export(self, address))
        return np.asarray(export).view(self.dtype)

    @property
    def _allocation(self) -> Allocation:
        assert isinstance(self.memory, Allocation)
        return self.memory

    @property
    def is_exported(self) -> bool:
        """Whether a DLPack consumer holds the memory, and so may write it at any time."""
        return self._export is not None and self._export() is not None

    @property
    def is_shared(self) -> bool:
        """Whether anything but a Buffer can reach the memory."""
        is_viewed = self._view is not None and self._view() is not None
        is_external = self.is_borrowed or isinstance(self.memory, np.ndarray)
        return is_viewed or is_external or self.is_exported

    def alias(self) -> Buffer:
        """Another Buffer on the same memory."""
        other = Buffer(self.spec, self.device, self.memory)
        other.pending = self.pending
        return other

    def copy(self) -> Buffer:
        if isinstance(self.memory, np.ndarray):
            other = Buffer.copy_of(self.memory, self.device)
        else:
            other = Buffer(self.spec, self.device, self.device.pool.allocate(self.memory.nbytes))
            other.assign(self)
        other.pending = self.pending
        return other

    def assign(self, source: Buffer) -> None:
        """Overwrites the contents with those of an equal buffer on the same device."""
        self.device.copy(source._allocation, self._allocation)

    def numpy(self) -> Array:
        """The contents. On the CPU they are not copied, and so are read-only."""
        self.check()
        array = self.read_unchecked()
        if self.device.is_host:
            array.flags.writeable = False
        return array

    def snapshot(self) -> Array:
        """An immutable array of the contents. It is a copy if others may write the memory."""
        is_volatile = isinstance(self.memory, np.ndarray) or self.is_exported
        return np.array(self.numpy(), copy=is_volatile)

    def __repr__(self) -> str:
        return f"Buffer({self.spec}, {self.device})"


def host_array(data: Array | Buffer) -> Array:
    """A graph's constant as an ndarray in native byte order."""
    if isinstance(data, Buffer):
        return data.numpy()
    return data if data.dtype.isnative else data.astype(data.dtype.newbyteorder("="))
