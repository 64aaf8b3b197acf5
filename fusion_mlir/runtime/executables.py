"""A program loaded on a device, and calls of it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion_mlir.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from fusion_mlir.ir import sizes
from fusion_mlir.ir.build import RANDOM_KEY
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime import arguments, cpu, forks, random
from fusion_mlir.runtime.buffers import Buffer, Status
from fusion_mlir.runtime.device import Array, Device, failure, iree, vm_instance
from fusion_mlir.runtime.pool import Allocation, SizeClass
from fusion_mlir.runtime.programs import Program
from fusion_mlir.runtime.signatures import ALIGNMENT, Signature
from fusion_mlir.runtime.stats import counters

# Waking the workers and being woken by them takes tens of microseconds, and each kernel then ends
# in a barrier. In `Program.work`'s picoseconds:
_LEAST_SHARED_WORK = 100_000_000
_LEAST_SHARED_WORK_PER_LAUNCH = 4_000_000
_LARGE_WEIGHTS = 1 << 22  # Bytes, from which their preparation is shared too.

_MOST_LAYOUTS = 1024
_MOST_PENDING = 16

_address_of = ctypes.addressof
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


class _Result(NamedTuple):
    size_class: SizeClass
    nbytes: int
    shape: Any
    dtype: DType
    spec: TensorSpec


class _Layout(NamedTuple):
    """What follows from the sizes of one call."""

    symbols: list[int]
    results: list[_Result]
    scratch: SizeClass | None
    parallel: bool


class _Contexts(dict[bool, Any]):
    """The module's state on IREE's device for small work, and on that for large."""

    def __init__(self, module: Any, device: Device) -> None:
        self._module, self._device = module, device
        forks.watch(self)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __missing__(self, parallel: bool) -> Any:
        runtime, hal = iree(), self._device.hal(parallel)
        try:
            modules = [runtime.create_hal_module(vm_instance(), hal), self._module]
            return self.setdefault(parallel, runtime.VmContext(vm_instance(), modules))
        except (RuntimeError, ValueError, IndexError) as error:
            raise failure(f"{self._device} could not load the kernels", error) from None

    def after_fork(self) -> None:
        forks.immortal(list(self.values()))
        self.clear()


class Executable:
    """A program on a device. It holds no weights, so equal graphs share it."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program, self.device = program, device
        self._module = iree().VmModule.copy_buffer(vm_instance(), program.code)
        self.contexts = _Contexts(self._module, device)
        self.function = self._entry_point(program.main)
        self.layouts: dict[tuple[Any, ...], _Layout] = {}
        self.nowhere = device.pool.lease(0)  # The place of empty tensors and of unused scratch.

        # Symbols that no shape gives, such as slice offsets, come with the scalars.
        self.free_symbols = arguments.free_symbols(program)
        self.scalars = [
            (None if name.startswith(RANDOM_KEY) else name, arguments.scalar_packer(dtype))
            for name, dtype in program.main.scalars
        ]
        # For each input: its dtype, and the bits of its address that must be zero.
        self.inputs = [
            (spec.dtype, (spec.dtype.itemsize if program.main.offsets else ALIGNMENT) - 1)
            for _, spec in program.parameters
        ]

    def _entry_point(self, signature: Signature) -> Any:
        function = self._module.lookup_function(signature.name)
        return self.device.entry_point(function, self.program.code)

    def bind(
        self, weights: Mapping[str, Array | Buffer], error_messages: Sequence[str] = ()
    ) -> Bound:
        """Runs the work on constants. `error_messages` has a message for each index check."""
        placed: dict[str, Buffer] = {}

        def buffers(signature: Signature) -> list[Buffer]:
            for name, spec in signature.weights:
                if name not in placed:
                    placed[name] = self._place_weight(name, weights[name], spec)
            return [placed[name] for name, _ in signature.weights]

        if (prepare := self.program.prepare) is not None:
            placed |= self._prepare(prepare, buffers(prepare))
        return Bound(self, buffers(self.program.main), error_messages)

    def _place_weight(self, name: str, weight: Array | Buffer, spec: TensorSpec) -> Buffer:
        if (found := TensorSpec(weight.shape, weight.dtype)) != spec:
            raise ShapeError(f"weight {name!r} is {found}, but {spec} is expected")
        if isinstance(weight, Buffer):
            weight.check()
            if weight.device is self.device and not isinstance(weight.memory, np.ndarray):
                return weight
            weight = weight.contents()
        return Buffer.sharing(weight, self.device, ALIGNMENT)

    def _prepare(self, signature: Signature, weights: list[Buffer]) -> dict[str, Buffer]:
        device = self.device
        places = device.place_list([weight.place for weight in weights])
        large = sum(sizes.evaluate(weight.spec.nbytes, {}) for weight in weights) > _LARGE_WEIGHTS
        layout = self.lay_out(signature, dict.fromkeys(signature.symbols, 0), places, large)
        leases = [result.size_class.lease(result.nbytes) for result in layout.results]
        scratch = self.nowhere if layout.scratch is None else layout.scratch.lease(0)
        words = [*layout.symbols, *(lease.block.place for lease in (*leases, scratch))]
        function = self._entry_point(signature)
        device.launch(self.contexts[layout.parallel], function, places, words)
        made = zip(signature.results, leases, strict=True)
        return {name: Buffer(spec, device, lease) for (name, spec), lease in made}

    def lay_out(
        self, signature: Signature, values: Mapping[str, int], weights: Any, parallel: bool
    ) -> _Layout:
        pool, nowhere = self.device.pool, self.nowhere.block.place
        symbols = [values[name] for name in signature.symbols]
        results = []
        for _, symbolic in signature.results:
            spec = TensorSpec([sizes.evaluate(n, values) for n in symbolic.shape], symbolic.dtype)
            nbytes = sizes.evaluate(spec.nbytes, values)
            results.append(_Result(pool.size_class(nbytes), nbytes, spec.shape, spec.dtype, spec))
        parallel = parallel and self.device.is_host
        scratch_bytes = 0
        if sizer := self._module.lookup_function(f"{signature.name}_transients_size"):
            # A copy of an input includes its offset, so this asks about the largest.
            worst = nowhere + ALIGNMENT - 1 if self.device.is_host else nowhere
            words = [worst] * len(signature.parameters) + symbols + [0] * len(signature.scalars)
            words += [nowhere] * (len(results) + 1)
            scratch_bytes = self.device.query(self.contexts[parallel], sizer, weights, words)
        scratch = pool.size_class(scratch_bytes) if scratch_bytes else None
        return _Layout(symbols, results, scratch, parallel)


class Bound:
    """An executable with its weights. Any number of threads may call it at once."""

    def __init__(
        self, executable: Executable, weights: Sequence[Buffer], error_messages: Sequence[str]
    ) -> None:
        self.executable = executable
        self._weights = weights
        self._places = executable.device.place_list([weight.place for weight in weights])
        self._error_messages = error_messages
        self._count = len(executable.program.dependencies)

    def blaming(self, error_messages: Sequence[str]) -> Bound:
        """The same, with the error messages of another graph of this structure."""
        return Bound(self.executable, self._weights, error_messages)

    def __call__(
        self, inputs: Sequence[Array | Buffer], scalars: Mapping[str, Any]
    ) -> list[Buffer]:
        """The results on the device. An index error is left pending on those that it spoils."""
        layout, leases = self._launch(inputs, scalars)
        device = self.executable.device
        made = [Buffer(r.spec, device, m) for r, m in zip(layout.results, leases, strict=True)]
        results, words = made[: self._count], made[self._count :]
        status = Status(words, self._error_messages) if words else None
        if status is not None and device.is_host and not status.failed():
            status = None
        inherited = [
            (position, x.pending)
            for position, x in enumerate(inputs)
            if isinstance(x, Buffer) and x.pending
        ]
        if status is not None or inherited:
            dependencies = self.executable.program.dependencies
            for result, (read, checks) in zip(results, dependencies, strict=True):
                pending = [each for n, held in inherited if read >> n & 1 for each in held]
                if status is not None and checks:
                    pending.append((status, checks))
                pending = list(dict.fromkeys(pending))
                if len(pending) > _MOST_PENDING:
                    pending = [(s, bits) for s, bits in pending if s.failed() & bits][:1]
                result.pending = tuple(pending)
        return results

    def arrays(self, inputs: Sequence[Array | Buffer], scalars: Mapping[str, Any]) -> list[Array]:
        """The results as fresh, writable arrays."""
        if not self.executable.device.is_host:
            return [result.numpy() for result in self(inputs, scalars)]
        layout, leases = self._launch(inputs, scalars, True)
        made = []
        for result, lease in zip(layout.results, leases):  # noqa: B905 (a keyword is slow)
            made.append(cpu.view(result.shape, result.dtype, lease))
        if len(made) > self._count:
            made, words = made[: self._count], made[self._count :]
            if any(words):
                device = self.executable.device
                Status([Buffer.sharing(w, device) for w in words], self._error_messages).check()
        return made

    def _launch(
        self, inputs: Sequence[Any], scalars: Mapping[str, Any], check: bool = False
    ) -> tuple[_Layout, list[Allocation]]:
        """The path of every warm call: plain loops, which are quicker here than comprehensions."""
        executable = self.executable
        device = executable.device
        on_host = device.is_host
        key: list[Any] = []
        words: list[Any] = []
        copies = []
        for x, (dtype, misaligned) in zip(inputs, executable.inputs):  # noqa: B905
            place: Any = None
            if type(x) is np.ndarray and x.dtype == dtype and on_host:
                try:
                    place = _address_of(_first_byte(x))
                except (TypeError, ValueError, BufferError):  # Read-only, bfloat16, or unusable.
                    place = x.ctypes.data if x.flags.c_contiguous and x.size else None
            elif type(x) is Buffer and x.device is device and x.dtype == dtype and not x.pending:
                place = x.place
            if place is None or (on_host and place & misaligned):
                x = self._place_input(len(words), x, check)
                copies.append(x)
                place = x.place
            key.append(x.shape)
            words.append(place)
        if len(inputs) != len(words):
            key.append(None)
        for name in executable.free_symbols:
            key.append(scalars.get(name))
        layout = executable.layouts.get(tuple(key)) or self._lay_out(tuple(key), inputs, scalars)

        words += layout.symbols
        for scalar, pack in executable.scalars:
            try:
                words.append(pack(random.next_key() if scalar is None else scalars[scalar]))
            except KeyError:
                raise ArgumentError(f"the scalar {scalar!r} was not given") from None
        leases = []
        for result in layout.results:
            lease = result.size_class.lease(result.nbytes)
            leases.append(lease)
            words.append(lease.block.place)
        scratch = executable.nowhere if layout.scratch is None else layout.scratch.lease(0)
        words.append(scratch.block.place)
        if leases:
            context = executable.contexts[layout.parallel]
            if layout.parallel:
                with cpu.waking_gently():
                    device.launch(context, executable.function, self._places, words)
            else:
                device.launch(context, executable.function, self._places, words)
            counters.launches += executable.program.launches
        return layout, leases

    def _place_input(self, position: int, x: Array | Buffer, check: bool) -> Buffer:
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
            Buffer.copy_of(x.contents(), device) if device.is_host and x.place & misaligned else x
        )

    def _lay_out(
        self, key: tuple[Any, ...], inputs: Sequence[Any], scalars: Mapping[str, Any]
    ) -> _Layout:
        executable = self.executable
        program = executable.program
        given = {name: int(scalars[name]) for name in executable.free_symbols if name in scalars}
        if any(value < 0 for value in given.values()):
            raise ShapeError(f"a size cannot be negative, got {given}")
        shapes = [x.shape for x in inputs]
        try:
            values = arguments.solve_symbols(program.parameters, program.guards, shapes, given)
            work = sizes.evaluate(program.work, values)
            least = max(_LEAST_SHARED_WORK, _LEAST_SHARED_WORK_PER_LAUNCH * program.launches)
            layout = executable.lay_out(program.main, values, self._places, work > least)
        except KeyError as error:
            raise ShapeError(f"the size {error} does not follow from any input's shape") from None
        if len(executable.layouts) >= _MOST_LAYOUTS:
            executable.layouts.clear()
        executable.layouts[key] = layout
        return layout
