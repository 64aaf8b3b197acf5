"""Emits consecutive steps, with their loops and branches, as one kernel.

The launches of its routines follow each other in one thread, so a step costs no launch. The steps
of a parallel loop are divided among workgroups.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith

from fusion_mlir.codegen.control import serial
from fusion_mlir.codegen.cpu import schedules
from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.gpu.threads import thread_id
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import bounds, dtypes, sizes
from fusion_mlir.ir.control import ENDLESS
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.sizes import LoopIndex, Size, Symbol
from fusion_mlir.ir.values import BIND_SIZE, FOR, IF, WHILE
from fusion_mlir.kernels import indices
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers.steps import (
    ControlStep,
    Routine,
    RoutineCall,
    Step,
    calls_in,
    controls_in,
    memory_uses,
)
from fusion_mlir.targets import Target

_MAX_PRIVATE_ELEMENTS = 64  # Of a temporary on the stack. Larger ones lie in an arena.
_CPU_WORKGROUPS, _CPU_WORKGROUPS_WITH_ARENAS = 512, 64
_GPU_THREADS = 64
_MAX_DISTINCT = 24  # Buffers that LLVM is told do not overlap, which takes a fact for each pair.
_ARENA_ALIGNMENT = 64  # In elements.
# A GPU reads the host's memory slowly, so it looks for Ctrl-C once in this many steps.
_STEPS_PER_POLL = 4096


@functools.lru_cache(1024)
def inline_launches(routine: Routine, target: Target) -> Sequence[Launch]:
    """What one thread runs for a routine."""
    launches = []
    for schedule, kernels in routine.stages:
        if target.kind != "cpu" or all(serial.fits(k) and serial.is_unrolled(k) for k in kernels):
            launches += [x for kernel in kernels for x in serial.serial_launches(kernel)]
        else:
            launches += schedules.launches(schedule, kernels, target, may_split=False)
    return launches


def _is_small(memory: MemRef, limit: int) -> bool:
    return memory.space == "device" and isinstance(memory.size, int) and memory.size <= limit


def parallel_levels(steps: Sequence[Step]) -> list[ControlStep]:
    """The parallel loop that `steps` are, and those that end it and have a count of their own."""
    levels: list[ControlStep] = []
    while steps and isinstance(last := steps[-1], ControlStep) and last.parallel and last.index:
        outer = {level.index for level in levels}
        if not all(isinstance(step, RoutineCall) for step in steps[:-1]):
            break
        if (steps[:-1] and not levels) or outer & sizes.symbols_of(last.index.count):
            break
        levels.append(last)
        steps = last.bodies[0]
    return levels


@attrs.frozen(eq=False)
class Nest:
    """Steps that one launch runs."""

    steps: Sequence[Step]
    shared: Collection[MemRef]  # The memory that something else uses too.
    callers: Collection[MemRef]  # The inputs, in which only what the program writes is touched.
    mailbox: MemRef | None
    target: Target
    levels: Sequence[ControlStep] = ()  # The loops whose steps are divided among threads.
    steps_taken: tuple[Size, Size] | None = None  # The range of one loop, if it runs only that.

    @property
    def location(self) -> Location:
        return next(_loops(self.steps), self.steps[-1]).location

    @functools.cached_property
    def _written(self) -> set[MemRef]:
        return {memory for call in calls_in(self.steps) for memory in call.writes}

    @functools.cached_property
    def _external(self) -> list[MemRef]:
        return [
            memory for memory in dict.fromkeys(memory_uses(self.steps)) if memory in self.shared
        ]

    @functools.cached_property
    def _temporaries(self) -> list[MemRef]:
        """Its own, and its schedules'. Calls of one routine share the latter."""
        found = [memory for memory in memory_uses(self.steps) if memory not in self.shared]
        for call in calls_in(self.steps):
            launches = inline_launches(call.routine, self.target)
            found += [m for launch in launches for m in launch.writes if m not in call.arguments]
        return list(dict.fromkeys(found))

    @functools.cached_property
    def arena_layout(self) -> tuple[dict[MemRef, Size], dict[DType, Size]]:
        """The offset of each large temporary in the arena of its dtype, and each arena's size."""
        offsets, ends = {}, dict[DType, Size]()
        for memory in self._temporaries:
            if not _is_small(memory, _MAX_PRIVATE_ELEMENTS):
                offsets[memory] = start = ends.get(memory.dtype, 0)
                blocks = bounds.capacity(memory.size) // _ARENA_ALIGNMENT + 1
                ends[memory.dtype] = start + blocks * _ARENA_ALIGNMENT
        return offsets, ends

    @functools.cached_property
    def _counts(self) -> tuple[Size, ...]:
        return tuple(sizes.maximum(x.index.count, 0) for x in self.levels if x.index)

    @functools.cached_property
    def _workgroup_count(self) -> Size:
        steps = sizes.product(self._counts)
        if self.target.kind != "cpu":
            return sizes.ceildiv(steps, _GPU_THREADS)
        has_arenas = bool(self.arena_layout[1])
        return sizes.minimum(steps, _CPU_WORKGROUPS_WITH_ARENAS if has_arenas else _CPU_WORKGROUPS)

    @functools.cached_property
    def _arenas(self) -> dict[DType, MemRef]:
        ends = self.arena_layout[1].items()
        return {dtype: MemRef("%arena", dtype, n * self._workgroup_count) for dtype, n in ends}

    @functools.cached_property
    def _polled(self) -> set[ControlStep]:
        """The loops that Ctrl-C ends: all but a `for` within another loop that holds no more."""
        if self.mailbox is None or self.target.kind == "vulkan":
            return set()
        loops = list(_loops(self.steps))
        inner = {each for loop in loops for each in _loops(loop.bodies[0])}
        return {x for x in loops if x.name == WHILE or x not in inner or any(_loops(x.bodies[0]))}

    @functools.cached_property
    def launch(self) -> Launch:
        writes = [m for m in self._external if m in self._written] + [*self._arenas.values()]
        reads = [m for m in self._external if m not in self._written]
        reads += (
            [self.mailbox] if self.mailbox and self._polled and self.mailbox not in writes else []
        )
        threads = 0 if self.target.kind == "cpu" else _GPU_THREADS if self.levels else 1
        return Launch(self._workgroup_count, self._emit, reads, writes, threads)

    @functools.cached_property
    def symbols(self) -> list[Symbol]:
        controls = controls_in(self.steps)
        needed = [
            *(self.steps_taken or ()),
            *(step.index.count for step in controls if step.index),
            *(memory.size for memory in (*self._external, *self._arenas.values())),
        ]
        found = {symbol for call in calls_in(self.steps) for symbol in call.routine.symbols}
        own = {step.index.name for step in controls if step.index}
        free = (s for s in found | sizes.symbols_of(*needed) if s.name not in own)
        return sorted(free, key=lambda symbol: symbol.name)

    def _emit(self, emitter: KernelEmitter, workgroup: Size) -> None:
        memory, (offsets, ends) = emitter.memory, self.arena_layout
        buffers = [x for x in (*self._external, *self._arenas.values()) if x.space != "scalar"]
        if self.target.kind == "cpu" and 1 < len(buffers) <= _MAX_DISTINCT:
            memory.assume_distinct(buffers)
        for each in self._temporaries:
            if each in offsets:
                start = workgroup * ends[each.dtype] + offsets[each]
                memory.alias(each, self._arenas[each.dtype], emitter.loops.named(start))
            else:
                memory.allocate_private(each)
        # Small values that it shares are kept in registers too, from its start to its end.
        cached = {}
        for each in self._external:
            may_be_stored = (
                each not in self.callers and not self.levels and each is not self.mailbox
            )
            if _is_small(each, serial.MAX_UNROLLED_POINTS) and (
                each not in self._written or may_be_stored
            ):
                memory.alias(home := attrs.evolve(each), each, 0)
                memory.allocate_private(each)
                _copy(emitter, home, each)
                cached[each] = home
        steps = _StepEmitter(emitter, self.mailbox, self._polled)
        if self.levels:
            self._emit_parallel(steps, workgroup)
        else:
            steps.emit(self.steps, self.steps_taken)
        for each, home in cached.items():
            if each in self._written:
                _copy(emitter, each, home)

    def _emit_parallel(self, steps: _StepEmitter, workgroup: Size) -> None:
        emitter, total = steps.emitter, sizes.product(self._counts)

        def visit(position: Size) -> None:
            counters = indices.unflatten(position, self._counts)
            for level, counter in zip(self.levels, counters, strict=True):
                steps.bind(level.index, counter)
                steps.emit([step for step in level.bodies[0] if step not in self.levels])

        if self.target.kind == "cpu":
            count = self._workgroup_count
            first, stop = (emitter.loops.named((workgroup + n) * total // count) for n in (0, 1))
            steps.loop(self.levels[0], first, stop, visit)
        else:
            position = workgroup * _GPU_THREADS + thread_id(emitter, _GPU_THREADS)
            emitter.loops.when_positive(total - position, lambda: visit(position))


def _loops(steps: Sequence[Step]) -> Iterator[ControlStep]:
    return (step for step in controls_in(steps) if step.name in (FOR, WHILE))


def _copy(emitter: KernelEmitter, source: MemRef, target: MemRef) -> None:
    for position in range(sizes.evaluate(source.size, {})):
        emitter.memory.store(target, position, emitter.memory.load(source, position))


class _StepEmitter:
    def __init__(
        self, emitter: KernelEmitter, mailbox: MemRef | None, polled: Collection[ControlStep]
    ) -> None:
        self.emitter = emitter
        self._mailbox, self._polled = mailbox, polled
        self._steps_to_poll = MemRef("%steps to poll", dtypes.INT32, 1)  # 0 once interrupted.
        if polled and emitter.target.kind != "cpu":
            emitter.memory.allocate_private(self._steps_to_poll)
            emitter.memory.store(self._steps_to_poll, 0, self._int32(_STEPS_PER_POLL))

    def _int32(self, number: int) -> VectorValue:
        return self.emitter.constant(number, dtypes.INT32, 1)

    def emit(self, steps: Sequence[Step], taken: tuple[Size, Size] | None = None) -> None:
        for step in steps:
            if isinstance(step, RoutineCall):
                self._call(step)
            else:
                self._control(step, taken)

    def bind(self, index: LoopIndex | None, counter: Size) -> None:
        assert index is not None
        self.emitter.loops.bind(index, self.emitter.loops.index(counter))

    def _call(self, call: RoutineCall) -> None:
        emitter = self.emitter
        for launch in inline_launches(call.routine, self.emitter.target):
            written = {call.arguments.get(each) for each in launch.writes}
            for formal, actual in call.arguments.items():
                emitter.bind_operand(formal, actual, written=actual in written)
            emitter.memory.free_stack()
            with emitter.loops.keeping_loads():
                count = emitter.loops.named(launch.workgroup_count)
                emitter.loops.for_each(0, count, functools.partial(launch.emit, emitter))

    def _decider(self, step: ControlStep) -> VectorValue:
        assert step.decider is not None
        with self.emitter.loops.keeping_loads():
            return self.emitter.memory.load(step.decider, 0)

    def _control(self, step: ControlStep, taken: tuple[Size, Size] | None) -> None:
        index = step.index

        def visit(counter: Size) -> None:
            self.bind(index, counter)
            self.emit(step.bodies[0])

        if step.name == IF or index is None:
            arms = (functools.partial(self.emit, body) for body in step.bodies)
            self._branch(self._decider(step), *arms)
        elif step.name == BIND_SIZE:
            last = self.emitter.indices.integers(index.count - 1, 1, dtypes.INT64)
            number = self._decider(step).map(arith.minsi, last).map(arith.maxsi, 0)
            visit(self.emitter.indices.name(number))
        else:
            self.loop(step, *(taken or (0, index.count)), visit)

    def _branch(self, flag: VectorValue, *arms: Callable[[], None]) -> None:
        loops, zero = self.emitter.loops, self.emitter.arithmetic.machine.zero
        if zero is None:
            return loops.if_else(flag.value, *arms)
        # MLIR merges arms that differ only in operands into one block, and SPIR-V cannot tell
        # two edges to it apart. So there are two branches, which it cannot see are opposite.
        opposite = flag.convert(dtypes.INT32).equals(VectorValue(zero, dtypes.INT32, 1))
        for condition, arm in zip((flag, opposite), arms, strict=True):
            loops.if_else(condition.value, arm, lambda: None)

    def loop(
        self, step: ControlStep, first: Size, stop: Size, visit: Callable[[Size], None]
    ) -> None:
        loops = self.emitter.loops

        def holds(counter: Size) -> ir.Value:
            tests = [] if stop == ENDLESS else [loops.compare("slt", counter, stop)]
            tests += [self._decider(step).value] if step.name == WHILE else []
            tests += [self._is_not_interrupted()] if step in self._polled else []
            return functools.reduce(arith.andi, tests)

        if step.name == WHILE or step in self._polled:
            loops.while_loop(first, holds, visit)
        else:
            loops.for_each(first, stop, visit)

    def _is_not_interrupted(self) -> ir.Value:
        memory = self.emitter.memory

        def goes_on() -> VectorValue:
            assert self._mailbox is not None
            return VectorValue(memory.load_volatile(self._mailbox), dtypes.INT64, 1).equals(0)

        def poll(_: State) -> State:
            return [goes_on().convert(dtypes.INT32) * _STEPS_PER_POLL]

        if self.emitter.target.kind == "cpu":
            return goes_on().value
        left = memory.load(self._steps_to_poll, 0) - 1
        [left] = self.emitter.loops.if_then((left <= 0).value, [left], poll)
        memory.store(self._steps_to_poll, 0, left)
        return (left > 0).value
