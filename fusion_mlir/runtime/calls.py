"""Calls of an executable that is bound to its weights."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusion_mlir.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from fusion_mlir.ir import sizes
from fusion_mlir.runtime import arguments, cpu, random
from fusion_mlir.runtime.buffers import Buffer, Status, unreported
from fusion_mlir.runtime.device import Array
from fusion_mlir.runtime.executables import CallLayout, Executable
from fusion_mlir.runtime.pool import Allocation
from fusion_mlir.runtime.stats import counters

# The least work, in `Program.work`'s picoseconds, that goes to the worker threads. Handing it over
# takes tens of microseconds, and each kernel then ends in a barrier.
_MIN_PARALLEL_WORK = 100_000_000
_MIN_PARALLEL_WORK_PER_LAUNCH = 4_000_000

_MAX_LAYOUTS = 1024
_MAX_PENDING = 16

_address_of = ctypes.addressof
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer
BeforeLaunch: TypeAlias = Callable[[CallLayout, list[Allocation], list[Any]], None]


class BoundExecutable:
    """An executable with its weights. Any number of threads may call it at once."""

    def __init__(
        self, executable: Executable, weights: Sequence[Buffer], error_messages: Sequence[str]
    ) -> None:
        self.executable = executable
        self._weights = weights
        self._handles = executable.device.handle_list([weight.handle for weight in weights])
        self._error_messages = error_messages
        self.capacities: dict[str, int] = {}  # See `padded`.
        self.written = executable.program.main.written  # The positions of the inputs it updates.
        self._result_count = len(executable.program.dependencies) - len(self.written)

    def with_error_messages(self, error_messages: Sequence[str]) -> BoundExecutable:
        """A copy that reports the source lines of another graph with the same structure."""
        return type(self)(self.executable, self._weights, error_messages)

    def __call__(
        self, inputs: Sequence[Array | Buffer], scalars: Mapping[str, Any]
    ) -> list[Buffer]:
        """The results on the device. A failed check is left pending on those that depend on it."""
        results, status = self._wrap_results(*self._launch(inputs, scalars))
        self._propagate_errors(results, inputs, status)
        return results

    def _wrap_results(
        self, layout: CallLayout, allocations: Sequence[Allocation]
    ) -> tuple[list[Buffer], Status | None]:
        """The results, and the status of the checks unless all are known to have passed."""
        device = self.executable.device
        made = [Buffer(r.spec, device, m) for r, m in zip(layout.results, allocations, strict=True)]
        results, status_words = made[: self._result_count], made[self._result_count :]
        status = Status(status_words, self._error_messages) if status_words else None
        if status is None or (device.is_host and not status.failed()):
            return results, None
        unreported.add(status)
        return results, status

    def _propagate_errors(
        self, outputs: Sequence[Buffer], inputs: Sequence[Array | Buffer], status: Status | None
    ) -> None:
        """Marks each output with the checks that it depends on, in this call and before."""
        inherited = []
        for position, x in enumerate(inputs):
            if isinstance(x, Buffer) and x.pending:
                x.pending = tuple([each for each in x.pending if not each[0].has_passed])
                inherited += [(position, x.pending)] * bool(x.pending)
        if status is None and not inherited:
            return
        dependencies = self.executable.program.dependencies
        for output, (read, checks) in zip(outputs, dependencies, strict=False):
            pending = [each for n, errors in inherited if read >> n & 1 for each in errors]
            if status is not None and checks:
                pending.append((status, checks))
            pending = list(dict.fromkeys(pending))
            if len(pending) > _MAX_PENDING:
                pending = [(s, bits) for s, bits in pending if s.failed() & bits][:1]
            output.pending = tuple(pending)

    def arrays(self, inputs: Sequence[Array | Buffer], scalars: Mapping[str, Any]) -> list[Array]:
        """The results as fresh, writable arrays."""
        if not self.executable.device.is_host:
            return [result.numpy() for result in self(inputs, scalars)]
        layout, allocations = self._launch(inputs, scalars, True)
        made = []
        for result, allocation in zip(layout.results, allocations):  # noqa: B905 (it is slower)
            made.append(cpu.view(result.shape, result.dtype, allocation))
        if len(made) > self._result_count:
            made, status_words = made[: self._result_count], made[self._result_count :]
            if any(status_words):
                buffers = [Buffer.sharing(each, self.executable.device) for each in status_words]
                Status(buffers, self._error_messages).check()
        return made

    def _launch(
        self,
        inputs: Sequence[Any],
        scalars: Mapping[str, Any],
        check: bool = False,
        before: BeforeLaunch | None = None,
    ) -> tuple[CallLayout, list[Allocation]]:
        """The path of every warm call: plain loops, which are quicker here than comprehensions.

        `before` is called once every check and allocation has succeeded.
        """
        executable = self.executable
        device = executable.device
        on_host = device.is_host
        key: list[Any] = []
        operands: list[Any] = []
        copies = []
        for x, (dtype, misaligned) in zip(inputs, executable.inputs):  # noqa: B905
            handle: Any = None
            if type(x) is np.ndarray and x.dtype == dtype and on_host:
                try:
                    handle = _address_of(_first_byte(x))
                except (TypeError, ValueError, BufferError):  # Read-only, bfloat16, or unusable.
                    handle = x.ctypes.data if x.flags.c_contiguous and x.size else None
            elif type(x) is Buffer and x.device is device and x.dtype == dtype and not x.pending:
                handle = x.handle
            if handle is None or (on_host and handle & misaligned):
                x = self._convert_input(len(operands), x, check)
                copies.append(x)
                handle = x.handle
            key.append(x.shape)
            operands.append(handle)
        if len(inputs) != len(operands):
            key.append(None)
        for name in executable.free_symbols:
            key.append(scalars.get(name))
        layout = executable.layouts.get(tuple(key)) or self._compute_layout(
            tuple(key), inputs, scalars
        )

        operands += layout.symbols
        for scalar, pack in executable.scalars:
            try:
                operands.append(pack(random.next_key() if scalar is None else scalars[scalar]))
            except KeyError:
                raise ArgumentError(f"the scalar {scalar!r} was not given") from None
        allocations = []
        for result in layout.results:
            allocation = result.size_class.allocate(result.nbytes)
            allocations.append(allocation)
            operands.append(allocation.block.handle)
        scratch = executable.dummy if layout.scratch is None else layout.scratch.allocate(0)
        operands.append(scratch.block.handle)
        if before is not None:
            before(layout, allocations, operands)
        if executable.program.main.mailbox:
            executable.launch_loops(executable.function, self._handles, operands, layout.parallel)
            counters.launches += executable.program.launches
        elif executable.program.launches:
            device.launch(
                executable.contexts, executable.function, self._handles, operands, layout.parallel
            )
            counters.launches += executable.program.launches
        return layout, allocations

    def _convert_input(self, position: int, x: Array | Buffer, check: bool) -> Buffer:
        """The slow path for an input: validates it, and copies it if kernels cannot read it."""
        executable = self.executable
        device = executable.device
        dtype, misaligned = executable.inputs[position]
        if x.dtype != dtype and x.dtype.newbyteorder("=") != dtype:
            name, spec = executable.program.parameters[position]
            raise DTypeError(f"input {name!r} has dtype {x.dtype}, but {spec.dtype} is expected")
        if not isinstance(x, Buffer):
            return Buffer.sharing(x, device, misaligned + 1)
        if x.device is not device:
            raise DeviceError(f"a tensor on {x.device} cannot be used on {device}; move it first")
        if check:
            x.check()
        return (
            Buffer.copy_of(x.read_unchecked(), device)
            if device.is_host and x.handle & misaligned
            else x
        )

    def _compute_layout(
        self, key: tuple[Any, ...], inputs: Sequence[Any], scalars: Mapping[str, Any]
    ) -> CallLayout:
        executable = self.executable
        program = executable.program
        given = {name: int(scalars[name]) for name in executable.free_symbols if name in scalars}
        if any(value < 0 for value in given.values()):
            raise ShapeError(f"a size cannot be negative, got {given}")
        shapes = [x.shape for x in inputs]
        try:
            values = arguments.solve_symbols(program.parameters, program.guards, shapes, given)
            work = sizes.evaluate(program.work, values)
            threshold = max(_MIN_PARALLEL_WORK, _MIN_PARALLEL_WORK_PER_LAUNCH * program.launches)
            layout = executable.compute_layout(
                program.main, values, self._handles, work > threshold
            )
        except KeyError as error:
            raise ShapeError(f"the size {error} does not follow from any input's shape") from None
        if len(executable.layouts) >= _MAX_LAYOUTS:
            executable.layouts.clear()
        executable.layouts[key] = layout
        return layout
