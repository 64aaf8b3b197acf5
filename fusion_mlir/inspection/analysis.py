"""Builds the kernel reports by the steps that lowering takes before it emits code."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from fusion_mlir.codegen import portable
from fusion_mlir.codegen.control.nests import Nest
from fusion_mlir.codegen.control.placement import Placed, place_steps
from fusion_mlir.codegen.lower import for_flow, mailbox_for, needs_flow, routine_launches
from fusion_mlir.inspection import costs
from fusion_mlir.inspection.control_reports import (
    CHUNKS,
    HOST,
    KERNEL,
    PARALLEL,
    Case,
    ControlReport,
    Margins,
)
from fusion_mlir.inspection.kernel_reports import KernelReport, LaunchSize
from fusion_mlir.ir import sizes
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.module import inline_calls
from fusion_mlir.ir.sizes import Expr
from fusion_mlir.ir.values import CALL, Operation, Value
from fusion_mlir.kernels.choice import PORTABLE
from fusion_mlir.kernels.unfolding import is_update
from fusion_mlir.passes.buffers.assignment import assign_buffers
from fusion_mlir.passes.buffers.routines import Routines
from fusion_mlir.passes.buffers.steps import Routine, RoutineCall, Step, walk
from fusion_mlir.targets import Target


def report_function(graph: Graph, target: Target) -> tuple[list[KernelReport], list[ControlReport]]:
    """The kernels of a fused function in order, and its loops and branches.

    The kernels include the copies that buffer assignment adds.
    """
    function = assign_buffers(graph, Routines(target))
    input_names = dict(zip(function.parameters, graph.inputs, strict=True))
    launch_sizes = functools.cache(functools.partial(_launch_sizes, target=target))
    mailbox, at_flow = mailbox_for(function, target), needs_flow([function], target)
    function = for_flow(function, target) if at_flow else function
    cases: dict[Step, list[Case]] = {}
    for step, case in _cases(place_steps(function, target, mailbox, at_flow=at_flow), ()):
        cases.setdefault(step, []).append(case)
    kernels, controls = list[KernelReport](), list[ControlReport]()

    def visit(steps: Sequence[Step], enclosing: tuple[ControlReport, ...]) -> None:
        for step in steps:
            if isinstance(step, RoutineCall):
                launched = tuple(x.margins for x in cases[step] if x.placement == HOST)
                writes = tuple(input_names[each] for each in step.writes if each in input_names)
                own = launch_sizes(step.routine) if launched else ()
                kernels.append(_report(step, own, writes, enclosing, launched))
                continue
            report = ControlReport(step.name, step.index, step.location, enclosing, cases[step])
            controls.append(report)
            for body in step.bodies:
                visit(body, (*enclosing, report))

    visit(function.steps, ())
    return kernels, controls


def _cases(placed: Sequence[Placed], margins: Margins) -> Iterator[tuple[Step, Case]]:
    """Each way in which a step runs, and at which sizes."""
    for each in placed:
        if isinstance(each, RoutineCall):
            yield each, Case(HOST, margins)
        elif isinstance(each, Nest):
            for step in walk(each.steps):
                is_chunked = each.steps_taken is not None and step in each.steps
                placement = PARALLEL if step in each.levels else CHUNKS if is_chunked else KERNEL
                yield step, Case(placement, margins)
        elif isinstance(margin := each.decider, int | Expr):
            yield from _cases(each.bodies[0], (*margins, margin))
            yield from _cases(each.bodies[1], (*margins, -1 - margin))
        else:
            if each.source is not None:
                yield each.source, Case(HOST, margins)
            for body in each.bodies:
                yield from _cases(body, margins)


def _launch_sizes(routine: Routine, target: Target) -> tuple[LaunchSize, ...]:
    schedule, kernels = routine.stages[0]
    if schedule == PORTABLE:
        return (LaunchSize(None, 0),) * len(portable.steps(kernels, routine.results, target))
    return tuple(
        LaunchSize(
            launch.workgroup_count * launch.is_needed,
            sizes.total(
                each.size * each.dtype.itemsize for each in (*launch.reads, *launch.writes)
            ),
        )
        for launch in routine_launches(routine, target)
    )


def _report(
    assigned: RoutineCall,
    launch_sizes: tuple[LaunchSize, ...],
    writes: tuple[str, ...],
    enclosing: tuple[ControlReport, ...],
    launched: tuple[Margins, ...],
) -> KernelReport:
    source, routine = assigned.source, assigned.routine
    assert source is not None
    call = source if isinstance(source, Operation) else _copy_call(source, assigned)
    [function] = call.regions
    body = inline_calls(function)
    aliases = tuple(
        (position, routine.operands.index(result))
        for position, result in enumerate(routine.results)
        if result in routine.operands
    )
    root = body.returned[0].defining_op
    update = root if aliases and root and is_update(root, function.attributes) else None
    # Equal kernels share one body, so each call lists the lines that it stands for.
    places = call.attributes.get("lines") or [op.location.place for op in body.operations]
    return KernelReport(
        name=routine.name,
        schedule=function.attributes["schedule"],
        operations=tuple(op.name for op in body.operations),
        source_lines=tuple(dict.fromkeys(filter(None, places))),
        bytes_moved=costs.bytes_moved(body, update),
        flops=costs.flops(body),
        boundary=call.attributes.get("boundary", "it was given so"),
        writes=writes,
        aliases=aliases,
        launch_sizes=launch_sizes,
        enclosing=enclosing,
        launched=launched,
        call=call,
        body=body,
    )


def _copy_call(value: Value, assigned: RoutineCall) -> Operation:
    """A copy of `value`, in the form that the other kernels have in the `fused` module."""
    argument = Value(value.spec)
    nest = {"domain": value.shape, "reduced": (), "layout0": tuple(range(value.ndim))}
    function = Graph(
        parameters=(("in0", argument),),
        weights=(),
        operations=(),
        results=(("out0", argument),),
        attributes=Attributes({"schedule": "map", **nest}),
    )
    attributes = {
        "callee": assigned.routine.name,
        "boundary": "the value cannot be computed in, or stay in, the buffer that must hold it",
        "lines": (assigned.location.place,),
    }
    return Operation(
        CALL, (value,), (value.spec,), Attributes(attributes), assigned.location, (function,)
    )
