"""The interface that the CPU and the GPUs implement."""

from __future__ import annotations

import abc
import atexit
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from fusion_mlir.errors import DeviceError, FusionError
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime import forks
from fusion_mlir.runtime.pool import Allocation, Pool
from fusion_mlir.targets import Target

Array: TypeAlias = NDArray[Any]
T = TypeVar("T")

IREE_ERRORS = (RuntimeError, ValueError, IndexError, MemoryError)


@functools.cache
def iree() -> ModuleType:
    """IREE's runtime, imported when work first runs."""
    import iree.runtime

    iree.runtime._binding.disable_leak_checker()
    module: ModuleType = iree.runtime
    return module


def iree_version() -> str:
    from iree.runtime import version

    return str(version.VERSION)


_instance_lock = forks.Lock()
_instances: list[Any] = []


def vm_instance() -> Any:
    with _instance_lock:
        if not _instances:
            _instances.append(forks.immortal(iree().VmInstance()))
    return _instances[0]


def device_error(doing: str, error: Exception) -> DeviceError:
    """IREE's error, without its backtrace."""
    return DeviceError(f"{doing}: {str(error).partition(chr(10))[0][:300]}")


class Mailbox(NamedTuple):
    """Memory that the host and running kernels share."""

    handle: Any
    words: Array
    owner: object


class Device(abc.ABC):
    """A processor with its memory. There is one object for each, and `str` gives its name."""

    is_host = False
    is_lost = False  # Whether it was opened before a fork that it does not survive.

    def __init__(self, name: str, target: Target, pool: Pool) -> None:
        self.name = name
        self.target = target
        self.pool = pool
        self._active_calls = 0  # The threads that are inside IREE.
        self._is_closing = False
        forks.watch(self)
        atexit.register(self._close)

    def __repr__(self) -> str:
        return self.name

    def call(self, doing: str, function: Callable[..., T], *args: Any) -> T:
        """Calls into IREE. `doing` completes "could not ...". These calls must not nest."""
        try:
            self._active_calls += 1  # Python runs no signal handler between `try` and this.
            if self._is_closing or self.is_lost:
                self._check_open()
            return function(*args)
        except FusionError:
            raise
        except IREE_ERRORS as error:
            raise device_error(f"{self} could not {doing}", error) from None
        finally:
            self._active_calls -= 1

    def release_with(self, owner: object, resource: object) -> None:  # noqa: B027
        """Frees an IREE object after `owner` dies. Needed where freeing takes a context."""

    @abc.abstractmethod
    def hal(self, on_workers: bool) -> Any:
        """IREE's device. The CPU has one that runs on the calling thread, and one with workers."""

    @abc.abstractmethod
    def handle_list(self, handles: Sequence[Any]) -> Any:
        """Packs handles into one list argument of an entry point."""

    def entry_point(self, function: Any, code: bytes) -> Any:
        """Prepares a function of the module `code` for `launch`."""
        return function

    @abc.abstractmethod
    def launch(
        self,
        contexts: Mapping[bool, Any],
        function: Any,
        weights: Any,
        operands: list[Any],
        parallel: bool,
    ) -> None:
        """Calls an entry point. Work on one device happens in the order of these calls.

        `operands` is emptied at the moment from which Ctrl-C no longer stops the kernels.
        """

    @abc.abstractmethod
    def new_mailbox(self) -> Mailbox:
        """A mailbox of zeros, for an entry point with loops or branches."""

    @abc.abstractmethod
    def query(self, context: Any, function: Any, weights: Any, operands: Sequence[Any]) -> int:
        """Calls a function that takes an entry point's arguments and gives a number."""

    @abc.abstractmethod
    def write(self, allocation: Allocation, array: Array, spec: TensorSpec) -> None:
        """Copies an array of any layout into memory of this device."""

    @abc.abstractmethod
    def read(self, allocation: Allocation, spec: TensorSpec) -> Array:
        """The contents, once they are computed; on the host, not a copy."""

    def read_later(self, allocations: Sequence[Allocation], dtype: DType) -> Callable[[], Array]:
        """Starts to read one element from each. The function returned waits for just those."""
        elements = np.array([self.read(each, TensorSpec((), dtype)) for each in allocations])
        return lambda: elements

    @abc.abstractmethod
    def copy(self, source: Allocation, target: Allocation) -> None:
        """Copies between two allocations of one size."""

    @abc.abstractmethod
    def put(self, target: Allocation, addresses: Array, elements: Array) -> None:
        """Writes elements at sorted, distinct addresses. Other elements become undefined."""

    @abc.abstractmethod
    def take(self, source: Allocation, addresses: Array, dtype: DType) -> Array:
        """Reads the elements at sorted, distinct addresses."""

    def export(self, allocation: Allocation) -> int:
        """A GPU's address of the contents, once they are computed, for another library."""
        raise BufferError(f"memory on {self} cannot be shared")

    @abc.abstractmethod
    def wait(self) -> None:
        """Returns when all work launched so far is done."""

    def after_fork(self) -> None:
        self._active_calls = 0

    def _close(self) -> None:
        """Waits for calls at exit: ending a daemon thread inside IREE would abort the process."""
        self._is_closing = True
        while self._active_calls:
            time.sleep(0.001)

    def _check_open(self) -> None:
        if self.is_lost:
            raise DeviceError(
                f"{self} was opened before this process was forked; "
                "start workers with multiprocessing's 'spawn' method"
            )
        if threading.current_thread().daemon:  # The process is exiting: it goes no further.
            self._active_calls -= 1
            threading.Event().wait()
