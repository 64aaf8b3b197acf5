"""Decides where each loop and branch runs: inside one kernel, or on the host around launches.

A launch costs microseconds, so steps that take less than that run inside a kernel. Larger ones
gain more from all the cores. Where symbolic sizes leave it open, each call chooses.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import attrs

from fusion_mlir.codegen.control import serial
from fusion_mlir.codegen.control.nests import Nest, parallel_levels
from fusion_mlir.ir import bounds, dtypes, sizes
from fusion_mlir.ir.control import ENDLESS
from fusion_mlir.ir.sizes import LoopIndex, Size, Symbol
from fusion_mlir.ir.values import BIND_SIZE, FOR, IF, WHILE
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.choice import PORTABLE
from fusion_mlir.kernels.contractions import as_contraction
from fusion_mlir.kernels.kernel import Kernel, Store
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers.steps import (
    BufferizedFunction,
    ControlStep,
    Routine,
    RoutineCall,
    Stage,
    Step,
    calls_in,
    controls_in,
    memory_uses,
)
from fusion_mlir.targets import Target

# The instructions that one thread runs in the time of a few launches.
_MAX_WORK = {"cpu": 100_000, "cuda": 1000, "vulkan": 1000}
_CPU_CORES, _GPU_THREADS = 16, 4096  # As many steps of a parallel loop as are taken to run at once.
_MAX_PARALLEL_ARENA = 1 << 18  # In elements, for each workgroup.
# Some Vulkan drivers end a thread's loops after 65,535 steps in all.
_VULKAN_STEPS = 1 << 15
_SORT_COST = 40
_FEW_STEPS = 16
# Queued steps cannot be cancelled, so these bound the delay of Ctrl-C. Work is in instructions.
_MAX_QUEUED_STEPS = 256
_MAX_QUEUED_WORK = {"cpu": 1 << 26, "cuda": 1 << 36, "vulkan": 1 << 30}

Leaf = TypeVar("Leaf")


@attrs.frozen(eq=False)
class HostControl(Generic[Leaf]):
    """A loop or a branch that the host runs.

    The host reads a decider from memory after the steps before it. A size decides by being
    non-negative.
    """

    name: str
    index: LoopIndex | None
    decider: MemRef | Size | None
    bodies: Sequence[Sequence[Leaf | HostControl[Leaf]]]
    source: ControlStep | None = None  # The step that it runs, with a launch for each kernel.
    queued_steps: Size = 1  # How many steps of a counted loop may be waiting for the device.


Placed: TypeAlias = RoutineCall | Nest | HostControl[RoutineCall | Nest]


def leaves(steps: Sequence[Any]) -> Iterator[Any]:
    """The steps that are not a HostControl, at any depth."""
    for step in steps:
        if isinstance(step, HostControl):
            yield from (leaf for body in step.bodies for leaf in leaves(body))
        else:
            yield step


def place_steps(
    function: BufferizedFunction, target: Target, mailbox: MemRef | None, *, at_flow: bool
) -> list[Placed]:
    """Outside the `flow` stage, the host reads each decider from the second word of `mailbox`."""
    if not function.has_control:
        return list(function.calls)
    return _Placer(function, target, mailbox, at_flow).block(function.steps, in_loop=False)


def is_portable(call: RoutineCall) -> bool:
    return call.routine.stages[0].schedule == PORTABLE


def _kernels(call: RoutineCall) -> list[Kernel]:
    return [kernel for stage in call.routine.stages for kernel in stage.kernels]


def _vulkan_steps(steps: Sequence[Step]) -> Size:
    """A bound on how often the loops of a thread repeat, in all."""
    total: Size = 0
    for step in steps:
        if isinstance(step, RoutineCall):
            looping = (kernel for kernel in _kernels(step) if not serial.is_unrolled(kernel))
            total += sizes.total(8 * kernel.points for kernel in looping)
            total += sizes.total(
                4 * kernel.points for kernel in _kernels(step) if kernel.reductions
            )
            continue
        inner = sizes.total(map(_vulkan_steps, step.bodies))
        if step.index is not None:
            outer = [x for x in bounds.loop_indices(inner, step.index.count) if x != step.index]
            inner = sizes.maximum(bounds.upper_bound(inner, outer), 0)
            inner = inner if step.name == BIND_SIZE else (inner + 1) * (step.index.count + 1)
        total += sizes.maximum(inner, 0)
    return total


def _fits_only_if_short(loop: ControlStep, margin: Size) -> bool:
    """Whether a step's work grows with the count, so that only a short loop fits in a kernel.

    A version for those would save a few launches, and cost a second compile of the whole body.
    """
    if loop.name != FOR or loop.index is None or not isinstance(margin, sizes.Expr):
        return False
    count, margin = bounds.midway(loop.index.count), bounds.midway(margin)
    least, growing = {x.name: 1 for x in sizes.symbols_of(margin)}, sizes.symbols_of(count)
    for power in range(16 if growing else 0):
        values = least | {symbol.name: 1 << power for symbol in growing}
        if sizes.evaluate(count, values) >= _FEW_STEPS:
            return sizes.evaluate(margin, values) < 0
    return False


class _Placer:
    def __init__(
        self, function: BufferizedFunction, target: Target, mailbox: MemRef | None, at_flow: bool
    ) -> None:
        self._target, self._mailbox, self._at_flow = target, mailbox, at_flow
        self._uses = collections.Counter(memory_uses(function.steps))
        self._callers = set(function.parameters)
        self._given = {*self._callers, *function.weights, *function.results, mailbox}
        self._given.update(function.scalars.values())
        self._post = functools.cache(self._post_routine)
        controls = controls_in(function.steps)
        self._from_data = {step.index for step in controls if step.name == BIND_SIZE}

    def block(self, steps: Sequence[Step], *, in_loop: bool) -> list[Placed]:
        placed: list[Placed] = []
        run: list[Step] = []  # Consecutive steps for one thread.
        for step in steps:
            parallel = self._parallel(step)
            if parallel is None and sizes.is_nonnegative(self._margin([step])):
                run.append(step)
                continue
            placed += self._merged(run, in_loop)
            placed += [step] if isinstance(step, RoutineCall) else self._control(step, parallel)
            run = []
        return placed + self._merged(run, in_loop)

    def _nest(self, steps: Sequence[Step], levels: Sequence[ControlStep] = ()) -> Nest:
        uses = collections.Counter(memory_uses(steps))
        shared = {m for m, count in uses.items() if m in self._given or count < self._uses[m]}
        return Nest(steps, shared, self._callers, self._mailbox, self._target, levels)

    def _fits(self, nest: Nest) -> bool:
        used = {*nest.launch.reads, *nest.launch.writes}
        scalars = sum(memory.space == "scalar" for memory in used)
        offsets = len(used & self._callers) if self._target.kind == "cpu" else 0
        words = 2 * (scalars + len(nest.symbols)) + offsets + 1
        target = self._target
        return len(used) - scalars <= target.max_bindings and words <= target.max_constant_words

    def _merged(self, run: Sequence[Step], in_loop: bool) -> list[Placed]:
        """As few launches as the target's limits allow. Straight code outside loops stays apart."""
        calls = [step for step in run if isinstance(step, RoutineCall)]
        if len(calls) == len(run) and (len(run) < 2 or not in_loop):
            return [*calls]
        if self._fits(nest := self._nest(run)):
            return [nest]
        if len(run) == 1 and isinstance(step := run[0], ControlStep):
            return self._on_host(step)
        half = len(run) // 2
        return [*self._merged(run[:half], in_loop), *self._merged(run[half:], in_loop)]

    def _control(self, step: ControlStep, parallel: tuple[Nest, Size] | None) -> list[Placed]:
        """The first way to run it whose margin is not negative."""
        ways = [] if parallel is None else [parallel]
        if (margin := self._margin([step])) != -1 and not _fits_only_if_short(step, margin):
            ways.append((self._nest([step]), margin))
        ways = [(nest, margin) for nest, margin in ways if self._fits(nest)]

        def first(ways: Sequence[tuple[Nest, Size]]) -> list[Placed]:
            if not ways:
                return self._on_host(step)
            (nest, margin), on_cpu = ways[0], self._target.kind == "cpu"
            if sizes.is_nonnegative(margin) or (self._at_flow and on_cpu):
                return [nest]
            if self._at_flow:
                return first(ways[1:])
            return [HostControl(IF, None, margin, [[nest], first(ways[1:])])]

        return first(ways)

    def _parallel(self, step: Step) -> tuple[Nest, Size] | None:
        if not (levels := parallel_levels([step])):
            return None
        on_cpu, inner = self._target.kind == "cpu", levels[-1].bodies[0]
        # Each step of an inner level repeats the calls before it, which must write nothing shared.
        repeated = calls_in(x for level in levels[:-1] for x in level.bodies[0][:-1])
        shared = self._nest([step]).shared
        if on_cpu or any(memory in shared for call in repeated for memory in call.writes):
            levels, inner = levels[:1], levels[0].bodies[0]
        count = sizes.product(sizes.maximum(x.index.count, 0) for x in levels if x.index)
        at_once = sizes.minimum(count, _CPU_CORES if on_cpu else _GPU_THREADS)
        # With enough steps for every core, the size of a step does not matter.
        enough = count - _CPU_CORES if on_cpu else -1
        margin = self._margin([step], at_once, looping=inner, enough=enough)
        if margin == -1:
            return None
        nest = self._nest([step], levels)
        arena = sizes.total(nest.arena_layout[1].values())
        if arena != 0 and not (on_cpu and bounds.typical(arena) <= _MAX_PARALLEL_ARENA):
            return None
        return nest, margin

    def _margin(
        self,
        steps: Sequence[Step],
        threads: Size = 1,
        *,
        looping: Sequence[Step] | None = None,
        enough: Size = -1,
    ) -> Size:
        """Not negative if the steps should run inside a kernel; -1 if they never should."""
        calls, kind = calls_in(steps), self._target.kind
        if any(map(is_portable, calls)):
            return -1
        if kind != "cpu" and not all(serial.fits(k) for call in calls for k in _kernels(call)):
            return -1
        work = functools.reduce(sizes.maximum, dict.fromkeys([0, *self._work(steps, {}, 1)]))
        if self._from_data.isdisjoint(sizes.symbols_of(work)):
            # One choice serves all steps of a triangular nest. Each costs a compile of the body.
            work = midway if isinstance(midway := bounds.midway(work), int) else work
        margin = sizes.maximum(_MAX_WORK[kind] * threads - work, enough)
        if kind == "vulkan":
            looping = steps if looping is None else looping
            if any(x.index is not None and x.index.count == ENDLESS for x in controls_in(looping)):
                return -1
            repeats = _vulkan_steps(looping)
            inner = {x.index for x in controls_in(steps)}
            outer = [index for index in bounds.loop_indices(repeats) if index not in inner]
            margin = sizes.minimum(margin, _VULKAN_STEPS - bounds.upper_bound(repeats, outer))
        return -1 if sizes.is_less(margin, 0) else margin

    def _work(
        self, steps: Sequence[Step], middle: Mapping[Symbol, Size], repeats: Size
    ) -> Iterator[Size]:
        """The instructions of each kernel, midway through the loops around it."""
        for step in steps:
            if isinstance(step, RoutineCall):
                for kernel in _kernels(step):
                    yield sizes.substitute(self._instructions(kernel), middle)
                continue
            inner, times = dict(middle), repeats
            if step.index is not None:
                count = sizes.maximum(sizes.substitute(step.index.count, middle), 1)
                count = bounds.TYPICAL_SIZE if count == ENDLESS else count
                # The sizes that a loop takes from data mostly share out their bound, as rows do.
                inner[step.index] = count // (2 * repeats if step.name == BIND_SIZE else 2)
                times = repeats * count if step.name in (FOR, WHILE) and repeats == 1 else repeats
            for body in step.bodies:
                yield from self._work(body, inner, times)

    def _instructions(self, kernel: Kernel) -> Size:
        points, cost = kernel.points, terms.cost(kernel.terms) + len(kernel.accesses)
        cost += 0 if serial.fits(kernel) else _SORT_COST
        if self._target.kind != "cpu":
            return 0 if points == 1 else points * cost
        lanes = self._target.vector_bytes // max(term.dtype.itemsize for term in kernel.terms)
        if (found := as_contraction(kernel, self._target)) is not None:
            # A register tile loads the right operand once for all of its rows.
            right = indices.count([*found.kernel.reduction_axes, found.column, *found.batch])
            summand = terms.cost(terms.walk(found.reduction.operands))
            return (points * summand + right) // lanes
        return points * cost // lanes

    def _on_host(self, step: ControlStep) -> list[Placed]:
        if (chunked := self._in_chunks(step)) is not None:
            return chunked
        post = self._posted(step)
        bodies = [[*body, *(post if step.name == WHILE else ())] for body in step.bodies]
        placed = [self.block(body, in_loop=True) for body in bodies]
        queued: Size = 1
        if step.name == FOR and not any(isinstance(x, HostControl) for x in placed[0]):
            work = sizes.maximum(sizes.total(self._work([step], {}, 1)), 1)
            count = sizes.minimum(_MAX_QUEUED_WORK[self._target.kind] // work, _MAX_QUEUED_STEPS)
            queued = sizes.maximum(count, 1)
        return [
            *post,
            HostControl(step.name, step.index, self._decider(step), placed, step, queued),
        ]

    def _decider(self, step: ControlStep) -> MemRef | None:
        return step.decider if self._at_flow or step.decider is None else self._mailbox

    def _in_chunks(self, loop: ControlStep) -> list[Placed] | None:
        """A loop that is too long for one Vulkan kernel, as launches of many steps each."""
        if self._target.kind != "vulkan" or loop.name not in (FOR, WHILE) or loop.index is None:
            return None
        index, each = loop.index, bounds.typical(_vulkan_steps(loop.bodies[0])) + 1
        if not isinstance(_vulkan_steps(loop.bodies[0]), int) or 4 * each > _VULKAN_STEPS:
            return None
        if not sizes.is_nonnegative(self._margin(loop.bodies[0])):
            return None
        length, is_endless = _VULKAN_STEPS // each, index.count == ENDLESS
        count = ENDLESS if is_endless else sizes.ceildiv(index.count, length)
        chunk = LoopIndex(f"{index.name}'chunk", count=count)
        first = chunk.expr * length
        stop = first + length if is_endless else sizes.minimum(first + length, index.count)
        nest, post = attrs.evolve(self._nest([loop]), steps_taken=(first, stop)), self._posted(loop)
        if not self._fits(nest):
            return None
        return [*post, HostControl(loop.name, chunk, self._decider(loop), [[nest, *post]])]

    def _posted(self, step: ControlStep) -> list[RoutineCall]:
        """The call that puts the decider where the host can read it."""
        if step.decider is None or self._mailbox is None or self._at_flow:
            return []
        routine = self._post(step.decider.dtype)
        [operand], [result] = routine.operands, routine.results
        self._uses[step.decider] += 1
        return [RoutineCall(routine, {operand: step.decider, result: self._mailbox}, step.location)]

    def _post_routine(self, dtype: dtypes.DType) -> Routine:
        assert self._mailbox is not None
        operand, result = MemRef("in0", dtype, 1), attrs.evolve(self._mailbox)
        store = Store(terms.load(result, 1), terms.cast(terms.load(operand, 0), dtypes.INT64))
        return Routine("post", [operand], [result], [Stage("map", [Kernel((), (), (store,))])], ())
