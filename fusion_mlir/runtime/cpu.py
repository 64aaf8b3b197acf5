"""The CPU. Its memory is NumPy's, and entry points take plain addresses."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusion_mlir import settings, targets
from fusion_mlir.errors import DeviceError
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime import forks
from fusion_mlir.runtime.device import IREE_ERRORS, Array, Device, Mailbox, device_error, iree
from fusion_mlir.runtime.pool import ALLOCATION_SLOTS, Allocation, MemoryBlock, Pool
from fusion_mlir.runtime.signatures import ALIGNMENT
from fusion_mlir.runtime.stacks import this_thread

_PAGE = 4096
_WORKER_STACK_BYTES = 2 << 20

_colours = itertools.cycle(range(0, _PAGE, 512))


def _allocate(capacity: int) -> MemoryBlock:
    # Cache colouring: large blocks start at different page offsets. Otherwise a loop's operands
    # compete for the same cache sets, and loads wait for unrelated stores.
    period, colour = (_PAGE, next(_colours)) if capacity >= 16 * _PAGE else (ALIGNMENT, 0)
    try:
        memory = np.empty(capacity + period, np.uint8)
    except (MemoryError, ValueError):
        raise DeviceError(f"cpu is out of memory: {capacity:,} bytes were needed") from None
    start = memory.ctypes.data
    return MemoryBlock(start + (colour - start) % period, memory)


def _allocation_maker(capacity: int) -> Callable[[int], Allocation]:
    """Host allocations are ctypes arrays, so that an ndarray can have one as its base."""
    if capacity >> 62:
        raise DeviceError(f"cpu is out of memory: {capacity:,} bytes were needed")
    fields = {"_type_": ctypes.c_char, "_length_": capacity}
    slots = {"__slots__": ALLOCATION_SLOTS, "__hash__": object.__hash__}
    metaclass: Any = type(ctypes.Array)
    allocation_type = metaclass("HostAllocation", (ctypes.Array, Allocation), fields | slots)
    maker: Callable[[int], Allocation] = allocation_type.from_address
    return maker


# `view(shape, dtype, allocation)` is an array that keeps the allocation alive.
view: Callable[[Any, Any, Allocation], Array] = np.ndarray  # type: ignore[assignment]


def _without_preempting(invoke: Callable[..., None], *args: Any) -> None:
    """Calls `invoke` under SCHED_BATCH, so as not to preempt the worker that wakes it.

    IREE would then spin until that worker runs again, which takes a time slice: milliseconds.
    """
    if sys.platform != "linux":
        return invoke(*args)
    priority, is_batch = os.sched_param(0), False
    try:
        try:
            if is_batch := os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, priority)
        except OSError:  # A sandbox may forbid it.
            is_batch = False
        return invoke(*args)
    finally:
        if is_batch:
            os.sched_setscheduler(0, os.SCHED_OTHER, priority)


def _invoke_on_workers(context: Any, operands: list[int], *args: Any) -> None:
    del operands[:]
    context.invoke(*args)


class Cpu(Device):
    """Runs small work on the calling thread (`local-sync`), and large on workers (`local-task`)."""

    is_host = True

    def __init__(self) -> None:
        super().__init__("cpu", targets.host_cpu(), Pool(_allocate, _allocation_maker))
        self._lock = forks.Lock()
        self._drivers: dict[str, Any] = {}
        self._workers = settings.threads()

    def after_fork(self) -> None:
        super().after_fork()
        # The parent's workers are not here, and once it has had any, new ones would hang.
        if "local-task" in self._drivers:
            self._workers = 0
        self._drivers = {}

    def hal(self, on_workers: bool) -> Any:
        if on_workers and not self._workers:
            raise DeviceError(
                "this thread's stack is too small for kernels, and a forked process has no "
                "workers to run them; give it 1 MiB with threading.stack_size"
            )
        name = "local-task" if on_workers else "local-sync"
        with self._lock:
            if name not in self._drivers:
                self._drivers[name] = self._open(name)
            return self._drivers[name]

    def _open(self, name: str) -> Any:
        runtime = iree()
        if name == "local-task":
            runtime.flags.parse_flags(
                f"--task_topology_group_count={self._workers}",
                f"--task_worker_stack_size={_WORKER_STACK_BYTES}",
            )
        try:
            driver = forks.immortal(runtime._binding.create_hal_driver(name))
            device = forks.immortal(driver.create_default_device())
        except (RuntimeError, ValueError) as error:
            raise device_error("could not start the CPU's workers", error) from None
        if not self._drivers:
            address_space = (ctypes.c_char * (1 << 62)).from_address(ALIGNMENT)
            memory = device.allocator.import_host_allocation(
                address_space,
                int(runtime.MemoryType.DEVICE_LOCAL | runtime.MemoryType.HOST_VISIBLE),
                int(runtime.BufferUsage.DEFAULT | runtime.BufferUsage.MAPPING),
            )
            self._memory = forks.immortal(memory).ref
            self._new_list = runtime.VmVariantList
            self._no_results = runtime.VmVariantList(0)
        return device

    def handle_list(self, handles: Sequence[int]) -> Any:
        listed = iree().VmVariantList(len(handles))
        for handle in handles:
            listed.push_int(handle)
        return listed

    def launch(
        self,
        contexts: Mapping[bool, Any],
        function: Any,
        weights: Any,
        operands: list[int],
        parallel: bool,
    ) -> None:
        on_workers = (parallel and self._workers > 1) or this_thread.has_small_stack
        context = contexts[on_workers]
        arguments, results = self._arguments(weights, operands), self._no_results
        if on_workers:
            invocation = (_invoke_on_workers, context, operands, function, arguments, results)
            return self.call("run the kernels", _without_preempting, *invocation)
        # This is `call`, inlined for the sake of small work.
        try:
            self._active_calls += 1
            if self._is_closing:
                self._check_open()
            del operands[:]
            context.invoke(function, arguments, results)
        except IREE_ERRORS as error:
            raise device_error("cpu could not run the kernels", error) from None
        finally:
            self._active_calls -= 1
        return None

    def _arguments(self, weights: Any, operands: Sequence[int]) -> Any:
        arguments = self._new_list(len(operands) + 2)
        arguments.push_ref(self._memory)
        arguments.push_list(weights)
        push = arguments.push_int
        for operand in operands:
            push(operand)
        return arguments

    def new_mailbox(self) -> Mailbox:
        words = np.zeros(2 * ALIGNMENT // 8, np.int64)
        words = words[-words.ctypes.data % ALIGNMENT // 8 :]
        return Mailbox(words.ctypes.data, words, None)

    def query(self, context: Any, function: Any, weights: Any, operands: Sequence[int]) -> int:
        arguments, results = self._arguments(weights, operands), self._new_list(1)
        self.call("size its scratch memory", context.invoke, function, arguments, results)
        return int(results.get_variant(0))

    def write(self, allocation: Allocation, array: Array, spec: TensorSpec) -> None:
        np.copyto(view(spec.shape, spec.dtype, allocation), array, casting="equiv")

    def read(self, allocation: Allocation, spec: TensorSpec) -> Array:
        return view(spec.shape, spec.dtype, allocation)

    def copy(self, source: Allocation, target: Allocation) -> None:
        ctypes.memmove(target.block.handle, source.block.handle, source.nbytes)

    def put(self, target: Allocation, addresses: Array, elements: Array) -> None:
        view(target.nbytes // elements.itemsize, elements.dtype, target)[addresses] = elements

    def take(self, source: Allocation, addresses: Array, dtype: DType) -> Array:
        return view(source.nbytes // dtype.itemsize, dtype, source)[addresses]

    def wait(self) -> None:
        """Launches on the CPU return when they are done."""
