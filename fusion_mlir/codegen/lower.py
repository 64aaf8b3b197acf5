"""From a module of fused kernels to one that IREE compiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs
from iree.compiler import ir

from fusion_mlir.codegen import portable
from fusion_mlir.codegen.cpu import schedules as cpu_schedules
from fusion_mlir.codegen.gpu import schedules as gpu_schedules
from fusion_mlir.codegen.host import entry, launches
from fusion_mlir.codegen.host.frames import Frame
from fusion_mlir.dialect import encoding
from fusion_mlir.dialect.reader import read_module
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.kernels import in_place
from fusion_mlir.kernels.choice import PORTABLE
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.fusion.outlining import kernels_of
from fusion_mlir.runtime.signatures import Signature
from fusion_mlir.targets import Options


@attrs.frozen
class Lowered:
    module: ir.Module
    signatures: dict[str, Signature]
    launches: int  # In one call of `main`.


@attrs.frozen
class _Routine:
    """A fused function, lowered: each step makes one launch."""

    operands: Sequence[MemRef]
    results: Sequence[MemRef]
    steps: Sequence[Callable[[Frame], None]]
    # The operand that a result starts from, and whose memory it takes over.
    reused: Mapping[MemRef, MemRef] = attrs.Factory(dict)


def lower(module: ir.Module, options: Options) -> Lowered:
    """A new module, with an entry point for each public function and code for each kernel."""
    functions = read_module(module)
    kernels = (k for graph in functions.values() for op in graph.operations for k in op.regions)
    # IREE's own code generation takes every buffer to be aligned.
    offsets = all(kernel.attributes["schedule"] != PORTABLE for kernel in kernels)
    offsets = offsets and options.target.kind == "cpu"
    with module.context, ir.Location.unknown():
        lowering = _Lowering(ir.Module.create(), options)
        signatures = {
            name: lowering.entry_point(name, graph, offsets=offsets)
            for name, graph in functions.items()
        }
    return Lowered(lowering.module, signatures, lowering.launches["main"])


def _last_uses(graph: Graph) -> dict[Value, Operation]:
    """The last reader of each intermediate: a tensor that is neither given nor returned."""
    made = {tensor for op in graph.operations for tensor in op.outputs}
    made -= {tensor for _, tensor in graph.results}
    # A reshape outside a kernel only renames a result.
    made -= {op.inputs[0] for op in graph.operations if op.name == "reshape"}
    return {t: op for op in graph.operations for t in op.inputs if t in made}


class _Lowering:
    def __init__(self, module: ir.Module, options: Options) -> None:
        self.module = module
        self.launches: dict[str, int] = {}
        self._options = options
        self._routines: dict[tuple[str, tuple[str, ...]], _Routine] = {}

    def entry_point(self, name: str, graph: Graph, *, offsets: bool) -> Signature:
        self.launches[name] = 0
        return entry.define_entry(
            self.module,
            name,
            graph,
            self._options.target,
            offsets=offsets,
            emit=lambda arguments: self._emit(name, graph, arguments),
        )

    def _emit(self, name: str, graph: Graph, arguments: entry.Arguments) -> list[ir.Value]:
        values = dict(arguments.tensors)
        # Weights are always aligned.
        offsets = {t: arguments.offsets[t] for _, t in graph.parameters if arguments.offsets}
        kinds = dict.fromkeys(offsets, "offset")
        last_uses = _last_uses(graph)
        for op in graph.operations:
            if op.name == "scalar":
                values[op.outputs[0]] = arguments.scalars[op.attributes["name"]]
                kinds[op.outputs[0]] = "scalar"
            elif op.name == "reshape":
                values[op.outputs[0]] = values[op.inputs[0]]
            else:
                with encoding.location(op.location):
                    spent = {t: "spent" for t in op.inputs if last_uses.get(t) is op}
                    routine = self._routine(
                        op, tuple(kinds.get(t) or spent.get(t, "") for t in op.inputs)
                    )
                    frame = Frame(arguments.symbols)
                    for buffer, tensor in zip(routine.operands, op.inputs, strict=True):
                        frame.values[buffer] = values[tensor]
                        if tensor in offsets:
                            frame.offsets[buffer] = offsets[tensor]
                    frame.values.update(
                        {new: frame.values[old] for new, old in routine.reused.items()}
                    )
                    for step in routine.steps:
                        step(frame)
                for buffer, tensor in zip(routine.results, op.outputs, strict=True):
                    values[tensor] = frame.values[buffer]
                self.launches[name] += len(routine.steps)
        return [values[tensor] for _, tensor in graph.results]

    def _routine(self, call: Operation, kinds: tuple[str, ...]) -> _Routine:
        [function], name = call.regions, call.attributes["callee"]
        if function.attributes["schedule"] != "scatter" and "in_place" not in function.attributes:
            kinds = tuple("" if kind == "spent" else kind for kind in kinds)
        key = (name, kinds)
        if key not in self._routines:
            self._routines[key] = self._lower(name, function, kinds)
        return self._routines[key]

    def _lower(self, callee: str, function: Graph, kinds: Sequence[str]) -> _Routine:
        target, schedule = self._options.target, function.attributes["schedule"]
        scalars = [position for position, kind in enumerate(kinds) if kind == "scalar"]
        unfolded = kernels_of(function, scalars)
        operands, results, kernels = unfolded.operands, unfolded.results, unfolded.kernels
        if schedule == PORTABLE:
            return _Routine(operands, results, portable.steps(kernels, results, target))
        offset, spent = (
            {b for b, k in zip(operands, kinds, strict=True) if k == kind}
            for kind in ("offset", "spent")
        )
        kernels, reused = in_place.without_copy(kernels, spent)
        existing, steps = {*operands, *reused}, []
        schedules = cpu_schedules if target.kind == "cpu" else gpu_schedules
        defined: dict[int, launches.Dispatch] = {}  # A schedule may repeat a launch.
        for number, launch in enumerate(schedules.launches(schedule, kernels, results, target)):
            if id(launch) not in defined:
                defined[id(launch)] = launches.define(
                    self.module,
                    f"{callee}_{len(self._routines)}_{number}",
                    launch,
                    target,
                    existing=existing,
                    offset=offset,
                    symbols=function.symbols,
                )
            existing.update(launch.writes)
            steps.append(defined[id(launch)].dispatch)
        return _Routine(operands, results, steps, reused)
