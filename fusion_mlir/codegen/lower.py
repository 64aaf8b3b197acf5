"""From a module of fused kernels to one that IREE compiles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs
from iree.compiler import ir

from fusion_mlir.codegen import entry, launches
from fusion_mlir.codegen.cpu import schedules
from fusion_mlir.codegen.frames import Frame
from fusion_mlir.dialect import encoding
from fusion_mlir.dialect.functions import CALL, Function, read_functions
from fusion_mlir.graph import sizes
from fusion_mlir.graph.descriptions import Operation
from fusion_mlir.graph.graph import Graph
from fusion_mlir.graph.sizes import Symbol
from fusion_mlir.kernels import unfolding
from fusion_mlir.kernels.choice import PORTABLE
from fusion_mlir.kernels.terms import Buffer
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

    operands: Sequence[Buffer]
    results: Sequence[Buffer]
    steps: Sequence[Callable[[Frame], None]]


def lower(module: ir.Module, options: Options) -> Lowered:
    """A new module, with an entry point for each public function and code for each kernel."""
    functions = read_functions(module)
    entries = [function for function in functions.values() if function.public]
    # IREE's own code generation takes every buffer to be aligned.
    offsets = all(f.attributes["schedule"] != PORTABLE for f in functions.values() if not f.public)
    with module.context, ir.Location.unknown():
        lowering = _Lowering(ir.Module.create(), functions, options)
        signatures = {f.name: lowering.entry_point(f, offsets=offsets) for f in entries}
    return Lowered(lowering.module, signatures, lowering.launches["main"])


def _symbols(function: Function) -> set[Symbol]:
    return {*function.graph.symbols, *sizes.symbols_of(*function.attributes.get("domain", ()))}


class _Lowering:
    def __init__(
        self, module: ir.Module, functions: Mapping[str, Function], options: Options
    ) -> None:
        self.module = module
        self.launches: dict[str, int] = {}
        self._functions, self._options = functions, options
        self._routines: dict[tuple[str, tuple[str, ...]], _Routine] = {}

    def entry_point(self, function: Function, *, offsets: bool) -> Signature:
        graph = function.graph
        callees = {op.attributes["callee"] for op in graph.operations if op.name == CALL}
        used = _symbols(function).union(*(_symbols(self._functions[name]) for name in callees))
        self.launches[function.name] = 0
        return entry.define_entry(
            self.module,
            function.name,
            graph,
            self._options.target,
            offsets=offsets,
            emit=lambda arguments: self._emit(function.name, graph, arguments),
            symbols=sorted(used, key=lambda symbol: symbol.name),
        )

    def _emit(self, name: str, graph: Graph, arguments: entry.Arguments) -> list[ir.Value]:
        values = dict(arguments.tensors)
        # Weights are always aligned.
        offsets = {t.id: arguments.offsets[t.id] for _, t in graph.parameters if arguments.offsets}
        kinds = dict.fromkeys(offsets, "offset")
        for op in graph.operations:
            if op.name == "scalar":
                values[op.outputs[0].id] = arguments.scalars[op.attributes["name"]]
                kinds[op.outputs[0].id] = "scalar"
            elif op.name == "reshape":
                values[op.outputs[0].id] = values[op.inputs[0].id]
            else:
                with encoding.location(op.origin):
                    routine = self._routine(op, tuple(kinds.get(t.id, "") for t in op.inputs))
                    frame = Frame(arguments.symbols)
                    for buffer, tensor in zip(routine.operands, op.inputs, strict=True):
                        frame.values[buffer] = values[tensor.id]
                        if tensor.id in offsets:
                            frame.offsets[buffer] = offsets[tensor.id]
                    for step in routine.steps:
                        step(frame)
                for buffer, tensor in zip(routine.results, op.outputs, strict=True):
                    values[tensor.id] = frame.values[buffer]
                self.launches[name] += len(routine.steps)
        return [values[tensor.id] for _, tensor in graph.results]

    def _routine(self, call: Operation, kinds: tuple[str, ...]) -> _Routine:
        key = (call.attributes["callee"], kinds)
        if key not in self._routines:
            self._routines[key] = self._lower(self._functions[key[0]], kinds)
        return self._routines[key]

    def _lower(self, function: Function, kinds: Sequence[str]) -> _Routine:
        target = self._options.target
        operands, results = unfolding.buffers_of(function.graph, [k == "scalar" for k in kinds])
        kernels = unfolding.unfold(function.graph, function.attributes, operands, results)
        if function.attributes["schedule"] == PORTABLE:
            from fusion_mlir.codegen import portable

            return _Routine(operands, results, portable.steps(kernels, results, target))
        offset = {b for b, kind in zip(operands, kinds, strict=True) if kind == "offset"}
        symbols = sorted(_symbols(function), key=lambda symbol: symbol.name)
        existing, steps = set(operands), []
        for number, launch in enumerate(schedules.launches(kernels, results, target)):
            name = f"{function.name}_{len(self._routines)}_{number}"
            executable = launches.define(
                self.module, name, launch, target, existing=existing, offset=offset, symbols=symbols
            )
            existing.update(launch.writes)
            steps.append(executable.dispatch)
        return _Routine(operands, results, steps)
