"""CUDA and Vulkan devices. One timeline semaphore orders their work, and only reads wait."""

from __future__ import annotations

import abc
import collections
import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusion_mlir import targets
from fusion_mlir.errors import DeviceError
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime import forks
from fusion_mlir.runtime.device import (
    IREE_ERRORS,
    Array,
    Device,
    Mailbox,
    device_error,
    iree,
    vm_instance,
)
from fusion_mlir.runtime.pool import ALLOCATION_SLOTS, Allocation, MemoryBlock, Pool
from fusion_mlir.runtime.signatures import ALIGNMENT

_MAX_IN_FLIGHT = 64
# Freeing and allocating stall a GPU, and its tensors are large.
_MAX_IDLE_BYTES = 8 << 30
_MAX_GAP = 1 << 16  # Copying this many bytes takes no longer than one more command.

Range: TypeAlias = tuple[int, int, int]  # A source offset, a target offset and a length, in bytes.


class GpuAllocation(Allocation):
    __slots__ = ALLOCATION_SLOTS

    def __init__(self, _handle: object) -> None:
        """The caller fills it in."""


class _EntryPoint(NamedTuple):
    function: Any
    submits_once: bool


@functools.cache
def discover(kind: str) -> tuple[Any, list[dict[str, Any]]]:
    """The driver for "cuda" or "vulkan", and its devices."""
    try:
        driver = forks.immortal(iree().get_driver(kind))
        return driver, list(driver.query_available_devices())
    except (RuntimeError, ValueError) as error:
        reason = str(error).rpartition("; ")[2].partition("\n")[0][:200]
        raise DeviceError(f"no {kind} driver is usable here: {reason}") from None


def _coalesced(addresses: Array, itemsize: int) -> tuple[list[Range], Array]:
    """Copy ranges from a packed buffer that cover the addresses, and their positions in it."""
    is_first = np.r_[True, np.diff(addresses) * itemsize > _MAX_GAP]
    firsts = addresses[is_first]
    lengths = addresses[np.r_[is_first[1:], True]] + 1 - firsts
    starts = np.cumsum(lengths) - lengths
    ranges = zip(*((each * itemsize).tolist() for each in (starts, firsts, lengths)), strict=True)
    return list(ranges), addresses + (starts - firsts)[np.cumsum(is_first) - 1]


class Gpu(Device):
    def __init__(self, kind: str, number: int) -> None:
        driver, found = discover(kind)
        name = f"{kind}:{number}" if number else kind
        if number >= len(found):
            raise DeviceError(f"there is no device {name}: found {len(found)} of that kind")
        try:
            self._hal = forks.immortal(driver.create_device(found[number]))
        except (RuntimeError, ValueError) as error:
            raise device_error(f"could not open {name}", error) from None
        vm_instance()  # It registers the types without which a reference to a buffer is null.
        self.description = str(found[number]["name"])
        self._timeline = forks.immortal(self._hal.create_semaphore(0))
        self._time = 0
        self._fence_at, self._no_fence = iree().HalFence.create_at, iree().HalFence(0)
        self._new_list = iree().VmVariantList
        self._staged: collections.deque[tuple[int, Allocation]] = collections.deque()
        self._staging = self._new_pool(self._allocate_staging)
        self._lock = forks.Lock()
        super().__init__(name, self._find_target(), self._new_pool(self._allocate))
        self.pool.limit = _MAX_IDLE_BYTES

    @abc.abstractmethod
    def _find_target(self) -> targets.Target:
        """The compilation target, from the device's properties."""

    @staticmethod
    def _new_pool(allocate: Callable[[int], MemoryBlock]) -> Pool:
        return Pool(allocate, lambda _: GpuAllocation)

    def after_fork(self) -> None:
        super().after_fork()
        self.is_lost = True

    def _close(self) -> None:
        super()._close()
        with contextlib.suppress(DeviceError):
            self.wait()

    def _next_fences(self, submits_once: bool) -> tuple[Any, Any]:
        """What the next piece of work waits for, and what it signals. The lock must be held."""
        now, timeline = self._time, self._timeline
        if now % _MAX_IN_FLIGHT == 0 and now:
            self._wait_until(now - _MAX_IN_FLIGHT)
        wait = (
            self._no_fence if self._stays_in_order(submits_once) else self._fence_at(timeline, now)
        )
        return wait, self._fence_at(timeline, now + 1)

    def _wait_until(self, time: int) -> None:
        self._timeline.wait(time)

    def _submit(
        self, submit: Callable[..., None], *args: Any, operands: list[Any] | None = None
    ) -> None:
        """Submits work, and advances the timeline with it even if Ctrl-C arrives meanwhile."""
        is_submitted = True
        try:
            if operands:
                del operands[:]
            submit(*args)
        except IREE_ERRORS:
            is_submitted = False
            raise
        finally:
            self._time += is_submitted

    def _stays_in_order(self, submits_once: bool) -> bool:
        """Whether the next work needs no fence to run after the rest.

        On CUDA it always needs one: two of IREE's threads submit to the one stream, and can
        reorder the work.
        """
        return False

    def _allocate(self, capacity: int) -> MemoryBlock:
        runtime = iree()
        kind = runtime.MemoryType.DEVICE_LOCAL, runtime.BufferUsage.DEFAULT
        allocate = self._hal.allocator.allocate_buffer
        buffer = self.call(f"allocate {capacity:,} bytes", allocate, *kind, capacity)
        self.release_with(block := MemoryBlock(buffer.ref, buffer), buffer)
        return block

    def hal(self, on_workers: bool) -> Any:
        return self._hal

    def handle_list(self, handles: Sequence[Any]) -> Any:
        listed = iree().VmVariantList(len(handles))
        for handle in handles:
            listed.push_ref(handle)
        return listed

    def entry_point(self, function: Any, code: bytes) -> _EntryPoint:
        # A module orders several submissions by fences of its own, which it has to import.
        return _EntryPoint(function, b"hal.fence.create" not in code)

    def _arguments(self, weights: Any, operands: Sequence[Any], fences: Sequence[Any]) -> Any:
        arguments = self._new_list(len(operands) + 3)
        arguments.push_list(weights)
        for operand in (*operands, *fences):
            if isinstance(operand, int):
                arguments.push_int(operand)
            else:
                arguments.push_ref(operand)
        return arguments

    def launch(
        self,
        contexts: Mapping[bool, Any],
        function: Any,
        weights: Any,
        operands: list[Any],
        parallel: bool,
    ) -> None:
        self.call("run the kernels", self._launch, contexts[False], function, weights, operands)

    def _launch(self, context: Any, entry: _EntryPoint, weights: Any, operands: list[Any]) -> None:
        with self._lock:
            arguments = self._arguments(weights, operands, self._next_fences(entry.submits_once))
            self._submit(
                context.invoke, entry.function, arguments, self._new_list(0), operands=operands
            )

    def new_mailbox(self) -> Mailbox:
        block = self._allocate_staging(ALIGNMENT, for_kernels=True)
        words = block.owner[0].view(np.int64)
        words[:] = 0
        return Mailbox(block.handle.ref, words, block)

    def query(self, context: Any, function: Any, weights: Any, operands: Sequence[Any]) -> int:
        arguments = self._arguments(weights, operands, [self._no_fence] * 2)
        results = self._new_list(1)
        self.call("size its scratch memory", context.invoke, function, arguments, results)
        return int(results.get_variant(0))

    def _allocate_staging(self, capacity: int, *, for_kernels: bool = False) -> MemoryBlock:
        """Host memory that the device can reach: IREE's buffer, and its bytes as an array."""
        runtime = iree()

        def allocate() -> tuple[Any, Any]:
            usage = runtime.BufferUsage.TRANSFER | runtime.BufferUsage.MAPPING_SCOPED
            buffer = self._hal.allocator.allocate_buffer(
                runtime.MemoryType.HOST_LOCAL | runtime.MemoryType.DEVICE_VISIBLE,
                int(usage) | (int(runtime.BufferUsage.DISPATCH_STORAGE) if for_kernels else 0),
                capacity,
            )
            return buffer, buffer.map().asarray([capacity], np.dtype(np.uint8))

        buffer, mapped = self.call(f"allocate {capacity:,} bytes on the host", allocate)
        # IREE's view is read-only.
        writable: Any = (ctypes.c_uint8 * capacity).from_address(mapped.ctypes.data)
        block = MemoryBlock(buffer, (np.frombuffer(writable, np.uint8), mapped))
        self.release_with(block, buffer)
        return block

    def _stage(self, nbytes: int) -> tuple[Allocation, Array]:
        self.call("copy a tensor", self._release_staged)
        allocation = self._staging.size_class(nbytes).allocate(0)  # Not counted in `live_bytes`.
        return allocation, allocation.block.owner[0][:nbytes]

    def _release_staged(self) -> None:
        with self._lock:
            while self._staged and self._staged[0][0] <= self._timeline.query():
                self._staged.popleft()

    def _copy(
        self, source: Any, target: Any, ranges: Iterable[Range], staged: Allocation | None = None
    ) -> None:
        self._copy_all([(source, target, *each) for each in ranges], staged)

    def _copy_all(self, copies: Sequence[tuple[Any, ...]], staged: Allocation | None) -> int:
        """Returns the time at which the copies are done. Until then `staged` is not reused."""

        def submit() -> int:
            commands = iree().HalCommandBuffer(self._hal)
            for each in copies:
                commands.copy(*each)
            commands.end()
            with self._lock:
                if staged is not None:
                    self._staged.append((self._time + 1, staged))
                # Vulkan may put a copy on another queue than the kernels.
                self._submit(self._hal.queue_execute, commands, *self._next_fences(False))
                return self._time

        return self.call("copy a tensor", submit)

    def write(self, allocation: Allocation, array: Array, spec: TensorSpec) -> None:
        if allocation.nbytes:
            staged, staging = self._stage(allocation.nbytes)
            staging.view(spec.dtype).reshape(array.shape)[...] = array
            self._copy(
                staged.block.handle, allocation.block.owner, [(0, 0, allocation.nbytes)], staged
            )

    def read(self, allocation: Allocation, spec: TensorSpec) -> Array:
        shape: Any = spec.shape
        result: Array = np.empty(shape, spec.dtype)
        if allocation.nbytes:
            staged, staging = self._stage(allocation.nbytes)
            self._copy(
                allocation.block.owner, staged.block.handle, [(0, 0, allocation.nbytes)], staged
            )
            self.wait()
            result.reshape(-1).view(np.uint8)[:] = staging
        return result

    def read_later(self, allocations: Sequence[Allocation], dtype: DType) -> Callable[[], Array]:
        size = dtype.itemsize
        staged, staging = self._stage(len(allocations) * size)
        copies = [
            (each.block.owner, staged.block.handle, 0, n * size, size)
            for n, each in enumerate(allocations)
        ]
        done = self._copy_all(copies, staged)

        @functools.cache
        def read(_kept: Allocation = staged) -> Array:
            self.call("finish its work", self._wait_until, done)
            return staging.view(dtype).copy()

        return read

    def copy(self, source: Allocation, target: Allocation) -> None:
        if source.nbytes:
            self._copy(source.block.owner, target.block.owner, [(0, 0, source.nbytes)])

    def put(self, target: Allocation, addresses: Array, elements: Array) -> None:
        ranges, packed = _coalesced(addresses, elements.itemsize)
        staged, staging = self._stage(sum(length for _, _, length in ranges))
        staging.view(elements.dtype)[packed] = elements
        self._copy(staged.block.handle, target.block.owner, ranges, staged)

    def take(self, source: Allocation, addresses: Array, dtype: DType) -> Array:
        ranges, packed = _coalesced(addresses, dtype.itemsize)
        staged, staging = self._stage(sum(length for _, _, length in ranges))
        reverse = [(offset, packed_offset, n) for packed_offset, offset, n in ranges]
        self._copy(source.block.owner, staged.block.handle, reverse, staged)
        self.wait()
        return staging.view(dtype)[packed]

    def wait(self) -> None:
        self.call("finish its work", self._wait_until, self._time)
        if self._staged:
            self.call("finish its work", self._release_staged)
