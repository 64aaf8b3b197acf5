"""Whole modules: from a graph, from text, and back to each."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

import attrs
from iree.compiler import ir

from fusion_mlir.dialect.functions import CALL, Function, write_function
from fusion_mlir.dialect.verifier import diagnostic_text, verified_functions
from fusion_mlir.errors import FormatError
from fusion_mlir.ir.descriptions import Operation, TensorDescription
from fusion_mlir.ir.graph import Graph

MAX_NESTING = 64
MAX_OPERATIONS = 2_000_000

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_BRACKETS = re.compile(_STRING + r"|//[^\n]*|->|([(\[{<])|([)\]}>])")
_ESCAPES = re.compile(r"//[^\n\"]*$|\\\\|((?:\\[89A-Fa-f][0-9A-Fa-f])+)", re.MULTILINE)
_UNKNOWN_LOCATION = re.compile(rf"({_STRING})| loc\(unknown\)")


def new_context() -> ir.Context:
    context = ir.Context()
    context.allow_unregistered_dialects = True
    context.enable_multithreading(False)  # A thread pool would not survive a fork.
    return context


def serialise(graph: Graph) -> ir.Module:
    """The graph as the function `@main` of a module with a context of its own."""
    module = ir.Module.create(ir.Location.unknown(new_context()))
    write_function(module, Function("main", graph, public=True))
    return module


def text_of(module: ir.Module, *, locations: bool = True) -> str:
    """Text that `parse` reads, with each operation's origin at the end of its line."""
    text: str = module.operation.get_asm(enable_debug_info=locations, use_local_scope=True)
    return _UNKNOWN_LOCATION.sub(lambda match: match[1] or "", text).rstrip("\n") + "\n"


def parse(text: str) -> ir.Module:
    """The verified module that `text` spells. Raises FormatError."""
    _check_nesting(text)
    _check_strings(text)
    try:
        module = ir.Module.parse(text, new_context())
    except ir.MLIRError as error:
        raise FormatError(diagnostic_text(error)) from None
    verified_functions(module)
    return module


def _check_nesting(text: str) -> None:
    """MLIR's parser recurses, and would overflow the stack."""
    depth = 0
    for match in _BRACKETS.finditer(text):
        if match.lastindex:
            depth = max(depth + (1 if match.lastindex == 1 else -1), 0)
            if depth > MAX_NESTING:
                raise FormatError(f"brackets nest deeper than the limit of {MAX_NESTING}")


def _check_strings(text: str) -> None:
    """The bindings abort the process on a string that is not UTF-8."""
    for match in _ESCAPES.finditer(text):
        try:
            bytes.fromhex((match[1] or "").replace("\\", "")).decode()
        except UnicodeDecodeError:
            raise FormatError(f"the escape {match[1][:40]} is not UTF-8") from None


def read(module: ir.Module) -> Graph:
    """`@main` as one graph, without its weights' data. `@prepare` and all calls are inlined."""
    functions = verified_functions(module)
    if "main" not in functions:
        raise FormatError("the module has no function @main")
    return _Inliner(functions).graph()


def inlined(function: Function, functions: Mapping[str, Function]) -> Graph:
    """The body of a kernel, with the bodies of those that it calls."""
    callees = {name: each for name, each in functions.items() if not each.public}
    return _Inliner({**callees, "main": function}).graph()


class _Inliner:
    def __init__(self, functions: Mapping[str, Function]) -> None:
        self._functions = functions
        self._operations: list[Operation] = []
        self._ids = itertools.count()
        self._visits = itertools.count()

    def graph(self) -> Graph:
        main = self._functions["main"].graph
        prepare = Graph((), (), (), ())
        if "prepare" in self._functions:
            prepare = self._functions["prepare"].graph
        if prepare.parameters:
            raise FormatError("@prepare takes only weights")
        parameters = {name: self._fresh(tensor) for name, tensor in main.parameters}
        derived = prepare.outputs
        stored = {name: tensor for name, tensor in main.weights if name not in derived}
        weights = {name: self._fresh(t) for name, t in (stored | dict(prepare.weights)).items()}
        prepared = self._inline(prepare, [weights[name] for name, _ in prepare.weights], 0)
        available = weights | dict(zip(derived, prepared, strict=True))
        for name, tensor in main.weights:
            if available[name].spec != tensor.spec:
                found = available[name].spec
                raise FormatError(f"weight {name!r} is {tensor.spec} in @main, {found} in @prepare")
        arguments = [*parameters.values(), *(available[name] for name, _ in main.weights)]
        results = self._inline(main, arguments, 0)
        assumed = (guard for f in self._functions.values() for guard in f.graph.assumed)
        return Graph(
            tuple(parameters.items()),
            tuple(weights.items()),
            tuple(self._operations),
            tuple(zip(main.outputs, results, strict=True)),
            tuple(dict.fromkeys(assumed)),
        )

    def _fresh(self, tensor: TensorDescription) -> TensorDescription:
        return TensorDescription(next(self._ids), tensor.spec)

    def _inline(
        self, graph: Graph, arguments: Sequence[TensorDescription], depth: int
    ) -> list[TensorDescription]:
        if depth > MAX_NESTING:
            raise FormatError(f"calls are recursive, or nest deeper than {MAX_NESTING}")
        formal = (tensor.id for _, tensor in graph.parameters + graph.weights)
        tensors = dict(zip(formal, arguments, strict=True))
        for op in graph.operations:
            if next(self._visits) > MAX_OPERATIONS:
                raise FormatError(f"the calls expand to over {MAX_OPERATIONS:,} operations")
            inputs = tuple(tensors[tensor.id] for tensor in op.inputs)
            if op.name == CALL:
                callee = self._functions[op.attributes["callee"]].graph
                outputs = tuple(self._inline(callee, inputs, depth + 1))
            else:
                outputs = tuple(map(self._fresh, op.outputs))
                self._operations.append(attrs.evolve(op, inputs=inputs, outputs=outputs))
            tensors.update(zip((tensor.id for tensor in op.outputs), outputs, strict=True))
        return [tensors[tensor.id] for _, tensor in graph.results]
