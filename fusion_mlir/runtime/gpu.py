"""CUDA and Vulkan devices. All their work is ordered on one timeline, and only reads wait."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusion_mlir import targets
from fusion_mlir.errors import DeviceError
from fusion_mlir.graph.specs import TensorSpec
from fusion_mlir.runtime import forks
from fusion_mlir.runtime.device import Array, Device, failure, iree, vm_instance
from fusion_mlir.runtime.pool import Block, Lease, Pool

_MOST_IN_FLIGHT = 64
# Freeing and allocating stall a GPU, and its tensors are large.
_MOST_IDLE_BYTES = 8 << 30


class _GpuLease(Lease):
    def __init__(self, _place: object) -> None:
        """The shelf fills it in."""


@functools.cache
def discover(kind: str) -> tuple[Any, list[dict[str, Any]]]:
    """The driver for "cuda" or "vulkan", and its devices."""
    try:
        driver = forks.immortal(iree().get_driver(kind))
        return driver, list(driver.query_available_devices())
    except (RuntimeError, ValueError) as error:
        reason = str(error).rpartition("; ")[2].partition("\n")[0][:200]
        raise DeviceError(f"no {kind} driver is usable here: {reason}") from None


def _skip_library_teardown() -> None:
    """Ends the process, with its own status, as soon as Python has finished and C has flushed.

    NVIDIA's Vulkan driver would otherwise take itself apart under a thread of IREE's that is
    always waiting in it, and crash.
    """
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


class Gpu(Device):
    def __init__(self, kind: str, number: int) -> None:
        driver, found = discover(kind)
        name = f"{kind}:{number}" if number else kind
        if number >= len(found):
            raise DeviceError(f"there is no device {name}: found {len(found)} of that kind")
        try:
            self._hal = forks.immortal(driver.create_device(found[number]))
        except (RuntimeError, ValueError) as error:
            raise failure(f"could not open {name}", error) from None
        vm_instance()  # It registers the types without which a reference to a buffer is null.
        self.description = str(found[number]["name"])
        self._timeline = forks.immortal(self._hal.create_semaphore(0))
        self._time = 0
        self._lock = forks.Lock()
        self._inherited = False
        super().__init__(name, self._find_target(), self._new_pool(self._allocate))
        self.pool.limit = _MOST_IDLE_BYTES

    def _find_target(self) -> targets.Target:
        return targets.VULKAN

    @staticmethod
    def _new_pool(allocate: Callable[[int], Block]) -> Pool:
        return Pool(allocate, lambda _: _GpuLease)

    def after_fork(self) -> None:
        super().after_fork()
        self._inherited = True

    def _close(self) -> None:
        super()._close()
        with contextlib.suppress(DeviceError):
            self.wait()
            if self.target.kind == "vulkan" and "NVIDIA" in self.description:
                _skip_library_teardown()

    @contextlib.contextmanager
    def _calling(self, doing: str) -> Iterator[None]:
        if self._inherited:
            raise DeviceError(
                f"{self} was opened before this process was forked; "
                "start workers with multiprocessing's 'spawn' method"
            )
        self.calls.append(None)
        try:
            if self.closing:
                self.park_if_daemon()
            yield
        except (RuntimeError, ValueError, IndexError, MemoryError) as error:
            raise failure(f"{self} could not {doing}", error) from None
        finally:
            self.calls.pop()

    @contextlib.contextmanager
    def _next_in_order(self, doing: str) -> Iterator[tuple[Any, Any]]:
        """The fences that one piece of work waits for and signals."""
        fence_at = iree().HalFence.create_at
        with self._calling(doing), self._lock:
            now = self._time
            if now % _MOST_IN_FLIGHT == 0 and now:
                self._timeline.wait(now - _MOST_IN_FLIGHT)
            yield fence_at(self._timeline, now), fence_at(self._timeline, now + 1)
            self._time = now + 1

    def _allocate(self, capacity: int) -> Block:
        if self.target.kind == "vulkan" and capacity > targets.VULKAN_REACH:
            raise DeviceError(f"{self} could not allocate {capacity:,} bytes: the limit is 2 GiB")
        runtime = iree()
        with self._calling(f"allocate {capacity:,} bytes"):
            buffer = self._hal.allocator.allocate_buffer(
                runtime.MemoryType.DEVICE_LOCAL, runtime.BufferUsage.DEFAULT, capacity
            )
        return Block(buffer.ref, buffer)

    def hal(self, parallel: bool) -> Any:
        with self._calling("load a program"):
            return self._hal

    def place_list(self, places: Sequence[Any]) -> Any:
        listed = iree().VmVariantList(len(places))
        for place in places:
            listed.push_ref(place)
        return listed

    def _invoke(self, context: Any, function: Any, weights: Any, words: Sequence[Any]) -> Any:
        arguments, results = iree().VmVariantList(len(words) + 1), iree().VmVariantList(1)
        arguments.push_list(weights)
        for word in words:
            (arguments.push_int if isinstance(word, int) else arguments.push_ref)(word)
        context.invoke(function, arguments, results)
        return results

    def launch(self, context: Any, function: Any, weights: Any, words: Sequence[Any]) -> None:
        with self._next_in_order("run the kernels") as fences:
            self._invoke(context, function, weights, [*words, *fences])

    def query(self, context: Any, function: Any, weights: Any, words: Sequence[Any]) -> int:
        with self._calling("size its scratch memory"):
            fences = [iree().HalFence(0)] * 2
            return int(self._invoke(context, function, weights, [*words, *fences]).get_variant(0))

    def _staging(self, nbytes: int) -> Any:
        runtime = iree()
        with self._calling(f"allocate {nbytes:,} bytes on the host"):
            return self._hal.allocator.allocate_buffer(
                runtime.MemoryType.HOST_LOCAL | runtime.MemoryType.DEVICE_VISIBLE,
                runtime.BufferUsage.TRANSFER | runtime.BufferUsage.MAPPING_SCOPED,
                nbytes,
            )

    def _copy(self, source: Any, target: Any, nbytes: int) -> None:
        with self._next_in_order("copy a tensor") as (wait, signal):
            commands = iree().HalCommandBuffer(self._hal)
            commands.copy(source, target, length=nbytes, end=True)
            self._hal.queue_execute(commands, wait, signal)

    def write(self, lease: Lease, array: Array, spec: TensorSpec) -> None:
        if not lease.nbytes:
            return
        flat = np.ascontiguousarray(array, spec.dtype).reshape(-1).view(np.uint8)
        with self._calling("stage a tensor"):
            staging = self._hal.allocator.allocate_host_staging_buffer_copy(self._hal, flat)
        self._copy(staging, lease.block.owner, lease.nbytes)

    def read(self, lease: Lease, spec: TensorSpec) -> Array:
        shape: Any = spec.shape
        result: Array = np.empty(shape, spec.dtype)
        if lease.nbytes:
            staging = self._staging(lease.nbytes)
            self._copy(lease.block.owner, staging, lease.nbytes)
            self.wait()
            mapped = staging.map().asarray([lease.nbytes], np.dtype(np.uint8))
            result.reshape(-1).view(np.uint8)[:] = mapped
        return result

    def wait(self) -> None:
        with self._calling("finish its work"):
            self._timeline.wait(self._time)
