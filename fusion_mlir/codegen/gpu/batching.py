"""Horizontal fusion: launches that do not depend on each other become one.

IREE runs CUDA's launches one after another, at microseconds each. In a joint launch each part has
its own range of workgroups, so small parts also fill the device together.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.gpu import ptx, threads
from fusion_mlir.codegen.gpu.memory import gpu_memory
from fusion_mlir.codegen.host.launches import Launch, LaunchCall
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels.gpu_model import assumed, model_of
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import Target

# A launch moves ahead of at most this many others, since its result then lives longer.
_WINDOW = 6
_MAX_PARTS = 4
# Every part gets the registers and shared memory of the largest, which would slow a long launch.
_MAX_WORKGROUPS_PER_SM = 8


class _Part(NamedTuple):
    launch: Launch
    places: tuple[int, ...]  # For each of its buffers, the number of the joint launch's.


def _buffers(launch: Launch) -> list[MemRef]:
    return list(dict.fromkeys((*launch.reads, *launch.writes)))


def _used(call: LaunchCall) -> list[MemRef]:
    return [call.arguments[each] for each in _buffers(call.launch)]


def _conflict(first: LaunchCall, second: LaunchCall) -> bool:
    return any(
        writer.arguments[each] in _used(other)
        for writer, other in ((first, second), (second, first))
        for each in writer.launch.writes
    )


class Batcher:
    """Equal batches share one launch, and so one executable."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._joint: dict[object, tuple[Launch, list[MemRef]]] = {}

    def batched(self, calls: Sequence[LaunchCall]) -> list[LaunchCall]:
        batches: list[list[LaunchCall]] = []
        for call in calls:
            chosen = None
            for batch in reversed(batches[-_WINDOW:]):
                if any(_conflict(call, other) for other in batch):
                    break
                chosen = batch if self._fits([*batch, call]) else chosen
            if chosen is None:
                batches.append([call])
            else:
                chosen.append(call)
        return [batch[0] if len(batch) == 1 else self._call(batch) for batch in batches]

    def _fits(self, batch: Sequence[LaunchCall]) -> bool:
        target, launches = self._target, [call.launch for call in batch]
        used = {memory for call in batch for memory in _used(call)}
        scalars = sum(memory.space == "scalar" for memory in used)
        symbols = {symbol for call in batch for symbol in call.symbols}
        thread_counts = {launch.workgroup_size for launch in launches}
        most = _MAX_WORKGROUPS_PER_SM * model_of(target).multiprocessors
        is_short = all(assumed(launch.workgroup_count) <= most for launch in launches)
        # Whole warps may leave early without blocking a barrier, but not from a `wgmma` kernel.
        may_differ = all(n % ptx.WARP == 0 for n in thread_counts)
        return (
            len(batch) <= _MAX_PARTS
            and all(launch.repetition is None for launch in launches)
            and len(used) - scalars <= target.max_bindings
            and 2 * (scalars + len(symbols)) <= target.max_constant_words
            and len({(launch.workgroups_per_sm, launch.is_needed) for launch in launches}) == 1
            and (len(thread_counts) == 1 or (may_differ and not launches[0].workgroups_per_sm))
            and (is_short or all(launch is launches[0] for launch in launches))
        )

    def _call(self, batch: Sequence[LaunchCall]) -> LaunchCall:
        actual = list(dict.fromkeys(memory for call in batch for memory in _used(call)))
        parts = [_Part(call.launch, tuple(map(actual.index, _used(call)))) for call in batch]
        if (key := tuple((id(part.launch), part.places) for part in parts)) not in self._joint:
            self._joint[key] = _joint_launch(parts)
        launch, formal = self._joint[key]
        symbols = dict.fromkeys(symbol for call in batch for symbol in call.symbols)
        name = "_".join(dict.fromkeys(call.name for call in batch))
        arguments = dict(zip(formal, actual, strict=True))
        return LaunchCall(launch, arguments, name, tuple(symbols), batch[0].location)


def _joint_launch(parts: Sequence[_Part]) -> tuple[Launch, list[MemRef]]:
    """The launch, and its buffers in the order of their numbers."""
    formal: dict[int, MemRef] = {}
    bindings = [
        {
            own: formal.setdefault(place, attrs.evolve(own))
            for own, place in zip(_buffers(launch), places, strict=True)
        }
        for launch, places in parts
    ]
    launches = [part.launch for part in parts]
    starts = list(itertools.accumulate((each.workgroup_count for each in launches), initial=0))
    size = max(launch.workgroup_size for launch in launches)

    def emit_part(
        emitter: KernelEmitter, launch: Launch, buffers: Mapping[MemRef, MemRef], workgroup: Size
    ) -> None:
        gpu_memory(emitter.memory).reuse_shared()
        for own, joint in buffers.items():
            emitter.bind_operand(own, joint, written=own in launch.writes)
        number = emitter.loops.name(emitter.loops.index(workgroup), launch.workgroup_count)
        launch.emit(emitter, 0 if launch.workgroup_count == 1 else number)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        thread = threads.thread_id(emitter, size)
        for launch, buffers, start in zip(launches, bindings, starts, strict=False):
            own = workgroup - start
            margins = own + 1, launch.workgroup_count - own, launch.workgroup_size - thread
            emitter.loops.when_positive(
                functools.reduce(sizes.minimum, margins),
                functools.partial(emit_part, emitter, launch, buffers, own),
            )

    pairs = zip(launches, bindings, strict=True)
    writes = [*dict.fromkeys(buffers[each] for launch, buffers in pairs for each in launch.writes)]
    buffers = list(formal.values())
    joint = attrs.evolve(
        launches[0],
        workgroup_count=starts[-1],
        emit=emit,
        reads=buffers,
        writes=writes,
        workgroup_size=size,
    )
    return joint, buffers
