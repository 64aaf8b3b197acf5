"""Calls of a program that writes to its inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusion_mlir.errors import DeviceError
from fusion_mlir.runtime.buffers import Buffer, SkippedWrite
from fusion_mlir.runtime.calls import BoundExecutable
from fusion_mlir.runtime.device import Array
from fusion_mlir.runtime.executables import CallLayout, Executable
from fusion_mlir.runtime.padded import PaddedExecutable
from fusion_mlir.runtime.pool import Allocation
from fusion_mlir.runtime.staging import StagedArray


def bind(
    executable: Executable,
    weights: Mapping[str, Array | Buffer],
    error_messages: Sequence[str] = (),
) -> BoundExecutable:
    """Loads and prepares the weights. `error_messages` has one for each checked operation."""
    program = executable.program
    kind: type[BoundExecutable] = InPlaceExecutable if program.main.written else BoundExecutable
    if program.padding or program.capacities:
        kind = _PaddedInPlaceExecutable if program.main.written else PaddedExecutable
    return kind(executable, executable.load_weights(weights), error_messages)


class InPlaceExecutable(BoundExecutable):
    """The caller guarantees that each written input is writable, and overlaps no other input."""

    @functools.cached_property
    def _borrowed_weights(self) -> list[Buffer]:
        return [weight for weight in self._weights if weight.is_borrowed]

    def __call__(
        self, inputs: Sequence[Array | Buffer], scalars: Mapping[str, Any]
    ) -> list[Buffer]:
        """Raises a failed check, or leaves it pending if the call does not wait for its GPU."""
        return self._call_staged(*self._stage_inputs(inputs), scalars)

    def _call_staged(
        self, given: Sequence[Array | Buffer], staged: list[StagedArray], scalars: Mapping[str, Any]
    ) -> list[Buffer]:
        waits = bool(staged) or self.executable.device.is_host

        def load(layout: CallLayout, _: object, operands: list[Any]) -> None:
            self._load(staged, layout, operands)

        for x in given if waits else ():
            if isinstance(x, Buffer):
                x.check()
        results, status = self._wrap_results(
            *self._launch(given, scalars, before=load if staged else None)
        )
        if waits:
            if status is not None:
                status.check()
            for each in staged:
                each.store()
            return results
        written = [x for n in self.written if isinstance(x := given[n], Buffer)]
        self._propagate_errors(results + written, given, status)
        if status is not None:
            skipped = SkippedWrite(status)
            for buffer in written:
                buffer.pending = tuple(
                    [(skipped if s is status else s, n) for s, n in buffer.pending]
                )
        return results

    def arrays(self, inputs: Sequence[Array | Buffer], scalars: Mapping[str, Any]) -> list[Array]:
        given, staged = self._stage_inputs(inputs)
        if not staged and self.executable.device.is_host:
            return super().arrays(inputs, scalars)
        results = self._call_staged(given, staged, scalars)
        for buffer in (*results, *(x for n in self.written if isinstance(x := inputs[n], Buffer))):
            buffer.check()
        return [result.read_unchecked() for result in results]

    def call_donating(
        self,
        inputs: Sequence[Buffer],
        scalars: Mapping[str, Any],
        publish: Callable[[list[Buffer]], None],
    ) -> None:
        """Passes `publish` the results and the written inputs, with failed checks left pending.

        Once the inputs have changed it is called even after Ctrl-C, and so perhaps twice.
        """
        prepared: list[tuple[CallLayout, list[Allocation], list[Any]]] = []

        def finish(layout: CallLayout, allocations: list[Allocation]) -> None:
            results, status = self._wrap_results(layout, allocations)
            results += [inputs[position] for position in self.written]
            self._propagate_errors(results, inputs, status)
            publish(results)

        try:
            finish(*self._launch(inputs, scalars, before=lambda *call: prepared.append(call)))
        except DeviceError:
            raise
        except BaseException:
            for layout, allocations, operands in prepared:
                if not operands:  # The device took them, so the kernels have run.
                    finish(layout, allocations)
            raise

    def _stage_inputs(
        self, inputs: Sequence[Array | Buffer]
    ) -> tuple[list[Array | Buffer], list[StagedArray]]:
        """The inputs, with a staging buffer for each written one that kernels cannot access."""
        executable, given, staged = self.executable, list(inputs), []
        # Through DLPack, a Tensor that is read may lie in an array that is written.
        shared = [
            y.read_unchecked()
            for y in (*inputs, *self._borrowed_weights)
            if type(y) is Buffer and (y.is_borrowed or y.is_exported) and y.device.is_host
        ]
        for footprint in executable.program.footprints:
            x = inputs[position := footprint.position]
            if not isinstance(x, Buffer) and not self._is_direct(x, position, shared):
                name = executable.program.parameters[position][0]
                staged.append(StagedArray(f"input {name!r}", x, footprint, executable.device))
                given[position] = staged[-1].buffer
        return given, staged

    def _is_direct(self, x: Array, position: int, shared: Sequence[Array]) -> bool:
        dtype, misaligned = self.executable.inputs[position]
        flags = x.flags
        if not (self.executable.device.is_host and x.dtype == dtype and x.size):
            return False
        if shared and any(np.may_share_memory(x, y) for y in shared):
            return False
        is_aligned = flags.aligned if misaligned < x.itemsize else not x.ctypes.data & misaligned
        return flags.c_contiguous and is_aligned

    def _load(self, staged: Sequence[StagedArray], layout: CallLayout, operands: list[Any]) -> None:
        program = self.executable.program
        symbols = dict(zip(program.main.symbols, layout.symbols, strict=True))
        for each in staged:
            each.load(symbols)
        if waiting := [each for each in staged if each.needs_indices(symbols)]:
            assert program.indices is not None
            arguments = operands[: -1 - len(layout.results)]
            found = self.executable.run(program.indices, symbols, self._handles, arguments, False)
            indices = [buffer.read_unchecked() for buffer in found]
            for each in waiting:
                each.load(symbols, indices)


class _PaddedInPlaceExecutable(InPlaceExecutable, PaddedExecutable):
    pass
