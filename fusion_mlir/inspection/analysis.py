"""Builds the kernel reports by the steps that lowering takes before it emits code."""

from __future__ import annotations

import functools

from fusion_mlir.codegen import portable
from fusion_mlir.codegen.lower import routine_launches
from fusion_mlir.inspection import costs
from fusion_mlir.inspection.kernel_reports import KernelReport, LaunchSize
from fusion_mlir.ir import sizes
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.module import inline_calls
from fusion_mlir.ir.values import CALL, Operation, Value
from fusion_mlir.kernels.choice import PORTABLE
from fusion_mlir.kernels.unfolding import is_update
from fusion_mlir.passes.buffers.assignment import assign_buffers
from fusion_mlir.passes.buffers.routines import Routines
from fusion_mlir.passes.buffers.steps import Routine, RoutineCall
from fusion_mlir.targets import Target


def report_kernels(graph: Graph, target: Target) -> list[KernelReport]:
    """The kernels of a fused function in order, with the copies that buffer assignment adds."""
    function = assign_buffers(graph, Routines(target))
    input_names = dict(zip(function.parameters, graph.inputs, strict=True))
    launch_sizes = functools.cache(functools.partial(_launch_sizes, target=target))
    return [
        _report(
            call,
            launch_sizes(call.routine),
            writes=tuple(input_names[each] for each in call.writes if each in input_names),
        )
        for call in function.calls
    ]


def _launch_sizes(routine: Routine, target: Target) -> tuple[LaunchSize, ...]:
    schedule, kernels = routine.stages[0]
    if schedule == PORTABLE:
        return (LaunchSize(None, 0),) * len(portable.steps(kernels, routine.results, target))
    return tuple(
        LaunchSize(
            launch.workgroup_count,
            sizes.total(
                each.size * each.dtype.itemsize for each in (*launch.reads, *launch.writes)
            ),
        )
        for launch in routine_launches(routine, target)
    )


def _report(
    assigned: RoutineCall, launch_sizes: tuple[LaunchSize, ...], writes: tuple[str, ...]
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
