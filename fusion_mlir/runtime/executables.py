"""A program loaded on a device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusion_mlir.errors import ShapeError
from fusion_mlir.ir import sizes
from fusion_mlir.ir.build import RANDOM_KEY
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime import arguments, forks, interrupts
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.device import Array, Device, iree, vm_instance
from fusion_mlir.runtime.pool import SizeClass
from fusion_mlir.runtime.programs import Program
from fusion_mlir.runtime.signatures import ALIGNMENT, Signature

_LARGE_WEIGHTS = 1 << 22  # Bytes, from which `prepare` runs on the workers.


class ResultLayout(NamedTuple):
    size_class: SizeClass
    nbytes: int
    shape: Any
    dtype: DType
    spec: TensorSpec


class CallLayout(NamedTuple):
    """The symbol values and allocation sizes for one set of input shapes."""

    symbols: list[int]
    results: list[ResultLayout]
    scratch: SizeClass | None
    parallel: bool


class _Contexts(dict[bool, Any]):
    """The module's VM contexts, by whether they run on the CPU's workers."""

    def __init__(self, module: Any, device: Device) -> None:
        self._module, self._device = module, device
        forks.watch(self)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __missing__(self, on_workers: bool) -> Any:
        runtime, instance, hal = iree(), vm_instance(), self._device.hal(on_workers)

        def load() -> Any:
            modules = [runtime.create_hal_module(instance, hal), self._module]
            context = self.setdefault(on_workers, runtime.VmContext(instance, modules))
            self._device.release_with(self, context)
            return context

        return self._device.call("load the kernels", load)

    def after_fork(self) -> None:
        forks.immortal(list(self.values()))
        self.clear()


class Executable:
    """A program on a device. It holds no weights, so equal graphs share it."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program, self.device = program, device
        self._module = iree().VmModule.copy_buffer(vm_instance(), program.code)
        self.contexts = _Contexts(self._module, device)
        self.function = self.entry_point(program.main)
        self.layouts: dict[tuple[Any, ...], CallLayout] = {}
        self.dummy = device.pool.allocate(0)  # Passed for operands that are not accessed.

        # Symbols that no shape gives, such as slice offsets, come with the scalars.
        self.free_symbols = arguments.free_symbols(program)
        # Each launch draws its own random keys, unless a call may have to repeat it.
        draws = not program.capacities
        self.scalars = [
            (
                None if draws and name.startswith(RANDOM_KEY) else name,
                arguments.scalar_packer(dtype),
            )
            for name, dtype in program.main.scalars
        ]
        # For each input: its dtype, and the bits of its address that must be zero.
        self.inputs = [
            (spec.dtype, (spec.dtype.alignment if program.main.offsets else ALIGNMENT) - 1)
            for _, spec in program.parameters
        ]

    def entry_point(self, signature: Signature) -> Any:
        function = self._module.lookup_function(signature.name)
        return self.device.entry_point(function, self.program.code)

    def load_weights(self, weights: Mapping[str, Array | Buffer]) -> list[Buffer]:
        """The weights of `main` on the device, including those that `prepare` derives."""
        loaded: dict[str, Buffer] = {}

        def buffers(signature: Signature) -> list[Buffer]:
            for name, spec in signature.weights:
                if name not in loaded:
                    loaded[name] = self._load_weight(name, weights[name], spec)
            return [loaded[name] for name, _ in signature.weights]

        if (prepare := self.program.prepare) is not None:
            loaded |= self._prepare(prepare, buffers(prepare))
        return buffers(self.program.main)

    def _load_weight(self, name: str, weight: Array | Buffer, spec: TensorSpec) -> Buffer:
        if (found := TensorSpec(weight.shape, weight.dtype)) != spec:
            raise ShapeError(f"weight {name!r} is {found}, but {spec} is expected")
        if isinstance(weight, Buffer):
            weight.check()
            if weight.device is self.device and not isinstance(weight.memory, np.ndarray):
                return weight
            loaded = Buffer.sharing(weight.read_unchecked(), self.device, ALIGNMENT)
            loaded.is_borrowed = weight.is_borrowed and loaded.handle == weight.handle
            return loaded
        return Buffer.sharing(weight, self.device, ALIGNMENT)

    def _prepare(self, signature: Signature, weights: list[Buffer]) -> dict[str, Buffer]:
        device = self.device
        handles = device.handle_list([weight.handle for weight in weights])
        large = sum(sizes.evaluate(weight.spec.nbytes, {}) for weight in weights) > _LARGE_WEIGHTS
        symbols = dict.fromkeys(signature.symbols, 0)
        made = self.run(signature, symbols, handles, [0] * len(symbols), large)
        return dict(zip(dict(signature.results), made, strict=True))

    def run(
        self,
        signature: Signature,
        symbols: Mapping[str, int],
        weights: Any,
        operands: Sequence[Any],
        parallel: bool,
    ) -> list[Buffer]:
        """Calls an entry point other than `main`. `operands`: its inputs, symbols and scalars."""
        layout = self.compute_layout(signature, symbols, weights, parallel)
        allocations = [result.size_class.allocate(result.nbytes) for result in layout.results]
        scratch = self.dummy if layout.scratch is None else layout.scratch.allocate(0)
        operands = [*operands, *(allocation.block.handle for allocation in (*allocations, scratch))]
        function = self.entry_point(signature)
        if signature.mailbox:
            self.launch_loops(function, weights, operands, layout.parallel)
        else:
            self.device.launch(self.contexts, function, weights, operands, layout.parallel)
        return [
            Buffer(r.spec, self.device, m) for r, m in zip(layout.results, allocations, strict=True)
        ]

    def launch_loops(
        self, function: Any, weights: Any, operands: list[Any], parallel: bool
    ) -> None:
        """Calls an entry point that takes a mailbox, and waits for it."""

        def launch(mailbox: Any) -> None:
            operands.append(mailbox)
            self.device.launch(self.contexts, function, weights, operands, parallel)

        interrupts.run_interruptibly(self.device, launch)

    def compute_layout(
        self, signature: Signature, values: Mapping[str, int], weights: Any, parallel: bool
    ) -> CallLayout:
        pool, dummy = self.device.pool, self.dummy.block.handle
        symbols = [values[name] for name in signature.symbols]
        results = []
        for _, symbolic in signature.results:
            spec = TensorSpec([sizes.evaluate(n, values) for n in symbolic.shape], symbolic.dtype)
            nbytes = sizes.evaluate(spec.nbytes, values)
            results.append(
                ResultLayout(pool.size_class(nbytes), nbytes, spec.shape, spec.dtype, spec)
            )
        parallel = parallel and self.device.is_host
        scratch_bytes = sizes.evaluate(signature.scratch or 0, values)
        if sizer := self._module.lookup_function(f"{signature.name}_transients_size"):
            operands = [dummy] * len(signature.parameters) + symbols + [0] * len(signature.scalars)
            operands += [dummy] * (len(results) + 1 + signature.mailbox)
            scratch_bytes = self.device.query(self.contexts[False], sizer, weights, operands)
        scratch = pool.size_class(scratch_bytes) if scratch_bytes else None
        return CallLayout(symbols, results, scratch, parallel)
