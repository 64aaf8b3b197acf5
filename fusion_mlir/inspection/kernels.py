"""The `kernels` stage: functions after buffer assignment, and the loop nests that they call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fusion_mlir.ir.module import Module
from fusion_mlir.kernels.printing import kernel_lines
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers.assignment import assign_buffers
from fusion_mlir.passes.buffers.routines import Routines
from fusion_mlir.passes.buffers.steps import ControlStep, Routine, Step
from fusion_mlir.targets import Target


def kernels_text(module: Module, target: Target) -> str:
    routines, lines = Routines(target), []
    names: dict[Routine, str] = {}
    for name, graph in module.items():
        function = assign_buffers(graph, routines)
        arguments = _declared([*function.parameters, *function.weights, *function.scalars.values()])
        written = f" writes ({_listed(function.written)})" if function.written else ""
        lines.append(f"func @{name}({arguments}) -> ({_declared(function.results)}){written}")
        lines += _step_lines(function.steps, names, "  ")
        lines.append("")
    for routine, name in names.items():
        lines += [*_routine_lines(name, routine), ""]
    return "\n".join(lines)


def _step_lines(steps: Iterable[Step], names: dict[Routine, str], indent: str) -> Iterator[str]:
    for step in steps:
        if isinstance(step, ControlStep):
            words = ["parallel"] * step.parallel + [step.name]
            words += [_name(step.decider)] if step.decider else []
            words += [f"{step.index} < {step.index.count}"] if step.index else []
            for header, body in zip((" ".join(words), "else"), step.bodies, strict=False):
                yield indent + header
                yield from _step_lines(body, names, indent + "  ")
            continue
        callee = step.routine.name
        while step.routine not in names and callee in names.values():
            callee += "_"  # The same kernel with other results in place.
        callee = names.setdefault(step.routine, callee)
        yield f"{indent}{_listed(step.writes)} = @{callee}({_listed(step.reads)})"


def _routine_lines(name: str, routine: Routine) -> Iterator[str]:
    yield f"kernel @{name}({_declared(routine.operands)}) -> ({_declared(routine.results)})"
    for schedule, kernels in routine.stages:
        yield f"  schedule {schedule}"
        yield from (f"  {line}" for kernel in kernels for line in kernel_lines(kernel))


def _name(memref: MemRef) -> str:
    return memref.name if memref.name.isprintable() else ascii(memref.name)


def _listed(memrefs: Iterable[MemRef]) -> str:
    return ", ".join(map(_name, memrefs))


def _declared(memrefs: Iterable[MemRef]) -> str:
    return ", ".join(
        f"{_name(each)}: {each.dtype}" + ("" if each.space == "scalar" else f"[{each.size}]")
        for each in memrefs
    )
