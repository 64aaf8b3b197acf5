"""The whole way from a Graph to a Program. Importing this loads MLIR."""

from __future__ import annotations

from iree.compiler import ir

from fusion_mlir import dialect
from fusion_mlir.codegen.iree import compile_module
from fusion_mlir.codegen.lower import Lowered, lower
from fusion_mlir.compiler import checks
from fusion_mlir.compiler.work import estimate_work
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.substitution import merge_symbols
from fusion_mlir.passes.pipeline import optimise
from fusion_mlir.runtime.programs import Program
from fusion_mlir.targets import Options


def completed(graph: Graph) -> Graph:
    """The graph that is compiled: equal symbols are merged, and index checks are results."""
    return checks.with_status(merge_symbols(graph))


def optimised(graph: Graph, options: Options) -> ir.Module:
    """The `fused` module. The passes read the `fusion` one once, and write their result once."""
    module = dialect.read_module(dialect.serialise(graph))
    optimise(module, options)
    return dialect.write_module(module)


def lowered(graph: Graph, options: Options) -> Lowered:
    return lower(optimised(completed(graph), options), options)


def build_program(graph: Graph, options: Options) -> Program:
    result = lowered(graph, options)
    return Program(
        code=compile_module(result.module, options.target),
        main=result.signatures["main"],
        prepare=result.signatures.get("prepare"),
        parameters=tuple(graph.inputs.items()),
        guards=graph.guards,
        dependencies=checks.dependencies(graph),
        launches=result.launches,
        work=estimate_work(graph),
    )
