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
from fusion_mlir.runtime import arguments, forks
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.device import Array, Device, iree, vm_instance
from fusion_mlir.runtime.pool import SizeClass
from fusion_mlir.runtime.programs import Program
from fusion_mlir.runtime.signatures import ALIGNMENT, Signature

_LARGE_WEIGHTS = 1 << 22  # Bytes, from which the workers share their preparation.


class ResultLayout(NamedTuple):
    size_class: SizeClass
    nbytes: int
    shape: Any
    dtype: DType
    spec: TensorSpec


class CallLayout(NamedTuple):
    """What follows from the sizes of one call."""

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

    def entry_point(self, signature: Signature) -> Any:
        function = self._module.lookup_function(signature.name)
        return self.device.entry_point(function, self.program.code)

    def place_weights(self, weights: Mapping[str, Array | Buffer]) -> list[Buffer]:
        """The weights of `main` on the device, once `prepare` has derived its own."""
        placed: dict[str, Buffer] = {}

        def buffers(signature: Signature) -> list[Buffer]:
            for name, spec in signature.weights:
                if name not in placed:
                    placed[name] = self._place_weight(name, weights[name], spec)
            return [placed[name] for name, _ in signature.weights]

        if (prepare := self.program.prepare) is not None:
            placed |= self._prepare(prepare, buffers(prepare))
        return buffers(self.program.main)

    def _place_weight(self, name: str, weight: Array | Buffer, spec: TensorSpec) -> Buffer:
        if (found := TensorSpec(weight.shape, weight.dtype)) != spec:
            raise ShapeError(f"weight {name!r} is {found}, but {spec} is expected")
        if isinstance(weight, Buffer):
            weight.check()
            if weight.device is self.device and not isinstance(weight.memory, np.ndarray):
                return weight
            placed = Buffer.sharing(weight.contents(), self.device, ALIGNMENT)
            placed.is_borrowed = weight.is_borrowed and placed.place == weight.place
            return placed
        return Buffer.sharing(weight, self.device, ALIGNMENT)

    def _prepare(self, signature: Signature, weights: list[Buffer]) -> dict[str, Buffer]:
        device = self.device
        places = device.place_list([weight.place for weight in weights])
        large = sum(sizes.evaluate(weight.spec.nbytes, {}) for weight in weights) > _LARGE_WEIGHTS
        symbols = dict.fromkeys(signature.symbols, 0)
        made = self.run(signature, symbols, places, [0] * len(symbols), large)
        return dict(zip(dict(signature.results), made, strict=True))

    def run(
        self,
        signature: Signature,
        symbols: Mapping[str, int],
        weights: Any,
        words: Sequence[Any],
        parallel: bool,
    ) -> list[Buffer]:
        """Calls an entry point other than `main`. `words` are its inputs, symbols and scalars."""
        layout = self.lay_out(signature, symbols, weights, parallel)
        leases = [result.size_class.lease(result.nbytes) for result in layout.results]
        scratch = self.nowhere if layout.scratch is None else layout.scratch.lease(0)
        words = [*words, *(lease.block.place for lease in (*leases, scratch))]
        function = self.entry_point(signature)
        self.device.launch(self.contexts, function, weights, words, layout.parallel)
        return [Buffer(r.spec, self.device, m) for r, m in zip(layout.results, leases, strict=True)]

    def lay_out(
        self, signature: Signature, values: Mapping[str, int], weights: Any, parallel: bool
    ) -> CallLayout:
        pool, nowhere = self.device.pool, self.nowhere.block.place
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
            words = [nowhere] * len(signature.parameters) + symbols + [0] * len(signature.scalars)
            words += [nowhere] * (len(results) + 1)
            scratch_bytes = self.device.query(self.contexts[False], sizer, weights, words)
        scratch = pool.size_class(scratch_bytes) if scratch_bytes else None
        return CallLayout(symbols, results, scratch, parallel)
