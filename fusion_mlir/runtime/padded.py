"""Calls of a program with sizes that depend on the data: it trims results and finds capacities."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusion_mlir.errors import CapacityError
from fusion_mlir.ir.build import RANDOM_KEY
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime import random
from fusion_mlir.runtime.buffers import STATUS_BITS, Buffer
from fusion_mlir.runtime.calls import BeforeLaunch, BoundExecutable
from fusion_mlir.runtime.device import Array
from fusion_mlir.runtime.executables import CallLayout, Executable, ResultLayout
from fusion_mlir.runtime.pool import Allocation
from fusion_mlir.runtime.staging import changed_elements

FIRST_CAPACITY = 4  # It is small, since an array may have a capacity on every axis.
_MAX_CAPACITY = 1 << 40
_SMALL_BYTES = 1024  # A result may keep this much padding alive, or as much as its own size.


class PaddedExecutable(BoundExecutable):
    """Each call waits for its device, since the sizes of its results are among them."""

    def __init__(
        self, executable: Executable, weights: Sequence[Buffer], error_messages: Sequence[str]
    ) -> None:
        super().__init__(executable, weights, error_messages)
        program = executable.program
        positions = {name: n for n, (name, _) in enumerate(program.main.results)}
        self._status_start = self._result_count + len(program.padding.counts)
        self._lengths: dict[int, list[tuple[int, int]]] = {}
        for name, axis, length in program.padding.lengths:
            self._lengths.setdefault(positions[name], []).append((axis, positions[length]))
        self._checked = dict(program.capacities)
        self.capacities = dict.fromkeys(self._checked.values(), FIRST_CAPACITY)
        needs = program.padding.needs
        self._needs = {name: positions[need] for name, need in needs if name in self.capacities}
        self._keys = [name for name, _ in program.main.scalars if name.startswith(RANDOM_KEY)]

    def _launch(
        self,
        inputs: Sequence[Any],
        scalars: Mapping[str, Any],
        check: bool = False,
        before: BeforeLaunch | None = None,
    ) -> tuple[CallLayout, list[Allocation]]:
        launch = super()._launch
        if not self.capacities:
            return self._trimmed(*launch(inputs, scalars, check, before))
        # Every try has the same inputs, and draws the same random numbers.
        scalars = {**scalars, **{name: random.next_key() for name in self._keys}}
        restorers = [_backup(inputs[position]) for position in self.written]
        capacities = self.capacities
        while True:
            layout, allocations = launch(inputs, {**scalars, **capacities}, check, before)
            read = functools.partial(self._read, layout, allocations)
            needs = {name: read(position) for name, position in self._needs.items()}
            if (short := self._too_small(read, len(allocations))) is None:
                self.capacities = _shrunk(capacities, needs)
                return self._trimmed(layout, allocations)
            for restore in restorers:
                restore()
            capacities = _grown(capacities, needs, short)

    def _read(self, layout: CallLayout, allocations: Sequence[Allocation], position: int) -> int:
        return int(
            self.executable.device.read(allocations[position], layout.results[position].spec)
        )

    def _too_small(self, read: Callable[[int], int], count: int) -> str | None:
        """The capacity whose check was the first to fail."""
        words = map(read, range(self._status_start, count))
        failed = sum(word << n * STATUS_BITS for n, word in enumerate(words))
        return self._checked.get((failed & -failed).bit_length() - 1)

    def _trimmed(
        self, layout: CallLayout, allocations: list[Allocation]
    ) -> tuple[CallLayout, list[Allocation]]:
        device, results = self.executable.device, list(layout.results)
        for position, lengths in self._lengths.items():
            padded, shape = results[position], list(results[position].shape)
            for axis, length in lengths:
                shape[axis] = min(max(self._read(layout, allocations, length), 0), shape[axis])
            nbytes = math.prod(shape) * padded.dtype.itemsize
            allocations[position].nbytes = nbytes
            if padded.nbytes > 2 * nbytes + _SMALL_BYTES:
                device.copy(allocations[position], fitting := device.pool.allocate(nbytes))
                allocations[position] = fitting
            spec = TensorSpec(shape, padded.dtype)
            results[position] = ResultLayout(
                padded.size_class, nbytes, spec.shape, spec.dtype, spec
            )
        counts = slice(self._result_count, self._status_start)
        del results[counts], allocations[counts]
        return layout._replace(results=results), allocations


def _fitting(needed: int) -> int:
    """Up to a quarter more, so that sizes which vary a little share a layout."""
    step = max(1 << needed.bit_length() >> 3, 1)
    return max(-(-needed // step) * step, FIRST_CAPACITY)


def _grown(capacities: Mapping[str, int], needs: Mapping[str, int], short: str) -> dict[str, int]:
    """The others drop to what they need, since their product may be what is allocated."""
    old, needed = capacities[short], needs.get(short, 0)
    new = _fitting(needed) if needed > old else old * (4 if old < 1 << 16 else 2)
    if new > _MAX_CAPACITY:
        raise CapacityError(f"cannot allocate an array of {max(needed, old):,} elements")
    others = {name: min(capacities[name], _fitting(need)) for name, need in needs.items()}
    return {**capacities, **others, short: new}


def _shrunk(capacities: dict[str, int], needs: Mapping[str, int]) -> dict[str, int]:
    """After one large call, the small ones that follow get cheaper by halves."""
    idle = [name for name, need in needs.items() if capacities[name] > 4 * _fitting(need)]
    return capacities | {name: capacities[name] // 2 for name in idle}


def _backup(x: Array | Buffer) -> Callable[[], None]:
    """Gives the function that restores a written input."""
    if isinstance(x, Buffer) and not x.device.is_host:
        return functools.partial(x.assign, x.copy())
    array = x.read_unchecked() if isinstance(x, Buffer) else x
    saved = array.copy()
    return lambda: np.copyto(array, saved, where=changed_elements(saved, array))
