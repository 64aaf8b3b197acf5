"""Lowers the `fused` module to one that IREE compiles: executables, and entry points."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import attrs
from iree.compiler import ir

from fusion_mlir.codegen.control.nests import Nest
from fusion_mlir.codegen.control.placement import (
    HostControl,
    Placed,
    is_portable,
    leaves,
    place_steps,
)
from fusion_mlir.codegen.control.working_copies import on_working_copies
from fusion_mlir.codegen.gpu.batching import Batcher
from fusion_mlir.codegen.host import flow, launches
from fusion_mlir.codegen.host.commands import Command, Commands
from fusion_mlir.codegen.host.entry import define_entry
from fusion_mlir.codegen.host.flow import FlowStep, PortableCall
from fusion_mlir.codegen.host.launches import Dispatch, KernelExecutable, Launch, LaunchCall
from fusion_mlir.dialect import encoding, read_module
from fusion_mlir.ir import dtypes
from fusion_mlir.ir.graph import Graph, Named
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers.assignment import assign_buffers
from fusion_mlir.passes.buffers.footprints import find_footprints
from fusion_mlir.passes.buffers.routines import Routines
from fusion_mlir.passes.buffers.steps import (
    BufferizedFunction,
    ControlStep,
    Routine,
    RoutineCall,
    memory_uses,
)
from fusion_mlir.runtime.footprints import Footprint
from fusion_mlir.runtime.signatures import NamedSpecs, Signature
from fusion_mlir.targets import Target


@attrs.frozen
class Lowered:
    module: ir.Module
    signatures: dict[str, Signature]
    footprints: Sequence[Footprint]  # Of the inputs that `main` writes.
    launches: int  # In `main`. Those in a loop count once.
    is_parallel: bool  # Whether any of them has work for several cores.


def lower(module: ir.Module, target: Target, *, at_flow: bool = False) -> Lowered:
    """A new module, with an entry point for each public function and code for each kernel.

    Entry points are at IREE's `stream` stage, unless something needs them `at_flow`.
    """
    graphs, routines = read_module(module), Routines(target)
    functions = {name: assign_buffers(graph, routines) for name, graph in graphs.items()}
    at_flow = at_flow or needs_flow(functions.values(), target)
    footprints, indices = find_footprints(functions["main"], with_indices=not at_flow)
    signatures = {name: _signature(name, graphs[name], each) for name, each in functions.items()}
    if indices is not None:
        results = tuple(
            (each.name, TensorSpec((each.size,), each.dtype)) for each in indices.results
        )
        functions["indices"] = indices
        signatures["indices"] = attrs.evolve(
            signatures["main"], name="indices", results=results, written=()
        )
    with module.context, ir.Location.unknown():
        lowering = _Lowering(ir.Module.create(), target, at_flow)
        defined = {
            name: lowering.define(signatures[name], each) for name, each in functions.items()
        }
        if any(function.has_control for function in functions.values()):
            _keep_executables(lowering.module)
    return Lowered(
        lowering.module, defined, footprints, lowering.launch_counts["main"], lowering.is_parallel
    )


def _keep_executables(module: ir.Module) -> None:
    """IREE may fold a branch away, and then fails on a private executable that nothing launches."""
    for op in module.body.operations:
        if op.operation.name == "stream.executable":
            del op.attributes["sym_visibility"]


def needs_flow(functions: Iterable[BufferizedFunction], target: Target) -> bool:
    calls = (call for function in functions for call in function.calls)
    return target.standalone or any(map(is_portable, calls))


def mailbox_for(function: BufferizedFunction, target: Target) -> MemRef | None:
    has_mailbox = function.has_control and not target.standalone
    return MemRef("%mailbox", dtypes.INT64, 2) if has_mailbox else None


def for_flow(function: BufferizedFunction, target: Target) -> BufferizedFunction:
    """The function as it runs at the `flow` stage."""
    controls = [step for step in function.steps if isinstance(step, ControlStep)]
    if set(function.written).isdisjoint(memory_uses(controls)):
        return function
    placed = place_steps(function, target, mailbox_for(function, target), at_flow=True)
    is_on_host = any(isinstance(step, HostControl) for step in placed)
    return on_working_copies(function) if is_on_host else function


def routine_launches(routine: Routine, target: Target) -> list[Launch]:
    """What the routine's schedules launch. No code is emitted until a launch is defined."""
    # A first call waits for every import, so only the target's own schedules are imported.
    if target.kind == "cpu":
        from fusion_mlir.codegen.cpu.schedules import launches as launches_of
    else:
        from fusion_mlir.codegen.gpu.schedules import launches as launches_of  # type: ignore[assignment]
    # IREE wants even empty results to come from a launch.
    empty = Launch(1, lambda *_: None, (), routine.results, int(target.kind != "cpu"))
    return [
        launch
        for schedule, kernels in routine.stages
        for launch in (launches_of(schedule, kernels, target) if kernels else [empty])
    ]


def _signature(name: str, graph: Graph, function: BufferizedFunction) -> Signature:
    def specs(named: Named) -> NamedSpecs:
        return tuple((name, value.spec) for name, value in named)

    return Signature(
        name,
        specs(graph.parameters),
        specs(graph.weights),
        specs(graph.results),
        tuple(symbol.name for symbol in graph.symbols),
        tuple(graph.scalars.items()),
        written=tuple(map(function.parameters.index, function.written)),
    )


class _Lowering:
    def __init__(self, module: ir.Module, target: Target, at_flow: bool) -> None:
        self.module = module
        self.launch_counts: dict[str, int] = {}
        self.is_parallel = False
        self._target, self._at_flow = target, at_flow
        self._launches = functools.cache(functools.partial(routine_launches, target=target))
        self._executables: dict[tuple[int, frozenset[MemRef]], KernelExecutable] = {}
        self._batcher = Batcher(target) if target.kind == "cuda" and not at_flow else None

    def define(self, signature: Signature, function: BufferizedFunction) -> Signature:
        """Adds the entry point, and gives its signature complete."""
        on_host = self._target.kind == "cpu"
        function = for_flow(function, self._target) if self._at_flow else function
        # IREE's own code generation takes every buffer to be aligned.
        unaligned = set(function.parameters if on_host and not self._at_flow else ())
        mailbox = mailbox_for(function, self._target)
        defined = {*function.parameters, *function.weights, *filter(None, [mailbox])}
        given = defined | {*function.results}
        placed = place_steps(function, self._target, mailbox, at_flow=self._at_flow)
        steps = self._steps(placed, defined, unaligned)
        counts = (len(x.launches) if isinstance(x, PortableCall) else 1 for x in leaves(steps))
        self.launch_counts[signature.name] = sum(counts)
        signature = attrs.evolve(signature, mailbox=mailbox is not None)
        with ir.InsertionPoint(self.module.body):
            if self._target.standalone:
                flow.define_pure(signature, function, steps)
                return signature
            if self._at_flow:
                body = functools.partial(flow.emit_entry_body, function, steps)
                define_entry(signature, function, body, on_host=on_host, mailbox=mailbox)
                return signature
            commands = Commands(cast("list[Command]", steps), given, unaligned)
            # Without sizes or scalars to pass, IREE records the commands only once.
            varies = bool(signature.symbols or signature.scalars)
            body = functools.partial(
                commands.emit, in_pieces=varies and self._target.kind == "cuda"
            )
            define_entry(signature, function, body, on_host=on_host, mailbox=mailbox)
        return attrs.evolve(signature, offsets=on_host, scratch=commands.layout.size)

    def _steps(
        self, placed: Sequence[Placed], defined: set[MemRef], unaligned: set[MemRef]
    ) -> list[FlowStep]:
        """`defined` is the memory that holds something so far, and gains what the steps write."""
        steps: list[FlowStep] = []
        for step in self._with_launches(placed):
            if isinstance(step, LaunchCall):
                steps.append(self._dispatch(step, defined, unaligned))
            elif isinstance(step, HostControl):
                bodies = [self._steps(body, defined, unaligned) for body in step.bodies]
                queued = step.queued_steps
                steps.append(HostControl(step.name, step.index, step.decider, bodies, None, queued))
            elif isinstance(step, Nest):
                memory = {each: each for each in (*step.launch.reads, *step.launch.writes)}
                call = LaunchCall(step.launch, memory, "nest", step.symbols, step.location)
                steps.append(self._dispatch(call, defined, unaligned))
            else:
                from fusion_mlir.codegen import portable  # Importing `linalg` takes 0.1 s.

                defined.update(step.writes)
                [stage], results, self.is_parallel = step.routine.stages, step.routine.results, True
                steps.append(
                    PortableCall(step, portable.steps(stage.kernels, results, self._target))
                )
        return steps

    def _with_launches(self, placed: Sequence[Placed]) -> Iterator[Placed | LaunchCall]:
        """Replaces each call of a routine with our own schedules by its launches."""

        def is_scheduled(step: Placed) -> bool:
            return isinstance(step, RoutineCall) and not is_portable(step)

        for are_scheduled, run in itertools.groupby(placed, is_scheduled):
            if not are_scheduled:
                yield from run
                continue
            calls = []
            for step in cast("Iterator[RoutineCall]", run):
                routine, memory = step.routine, dict(step.arguments)
                for launch in self._launches(routine):
                    # A schedule's own temporaries are new in each call.
                    memory |= {x: attrs.evolve(x) for x in launch.writes if x not in memory}
                    source = routine.name, routine.symbols, step.location
                    calls.append(LaunchCall(launch, dict(memory), *source))
            yield from self._batcher.batched(calls) if self._batcher else calls

    def _dispatch(self, call: LaunchCall, defined: set[MemRef], unaligned: set[MemRef]) -> Dispatch:
        launch, actual = call.launch, call.arguments
        fresh = [each for each in launch.writes if self._at_flow and actual[each] not in defined]
        moved = [each for each, memory in actual.items() if memory in unaligned]
        if (key := (id(launch.emit), frozenset((*fresh, *moved)))) not in self._executables:
            with encoding.location(call.location):
                self._executables[key] = launches.define(
                    self.module,
                    f"{call.name}_{len(self._executables)}",
                    launch,
                    self._target,
                    fresh=fresh,
                    unaligned=moved,
                    symbols=call.symbols,
                )
        defined.update(actual[each] for each in launch.writes)
        self.is_parallel |= launch.workgroup_count != 1
        return Dispatch(self._executables[key], launch, actual, call.location)
