"""The compiler driver: from a Graph to a Program. Importing this loads MLIR."""

from __future__ import annotations

import attrs
from iree.compiler import ir

from fusion_mlir import dialect
from fusion_mlir.codegen.iree import compile_module
from fusion_mlir.codegen.lower import Lowered, lower
from fusion_mlir.compiler import checks
from fusion_mlir.compiler.complex.lowering import lower_complex, with_complex_signatures
from fusion_mlir.compiler.error_codes import with_error_codes
from fusion_mlir.compiler.work import estimate_work
from fusion_mlir.ir.collector import paused_collector
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.module import inline_calls
from fusion_mlir.ir.substitution import merge_symbols
from fusion_mlir.passes import pipeline
from fusion_mlir.passes.fusion.verifier import fitted_kernels
from fusion_mlir.runtime.programs import Program
from fusion_mlir.targets import Options


def fused(
    graph: Graph,
    options: Options,
    observer: pipeline.Observer | None = None,
    *,
    with_status: bool = True,
) -> ir.Module:
    """The `fused` module. The passes read the `fusion` one once, and write their result once.

    Kernels that the graph already has are kept, unless the options ask for other kernels.
    """
    graph = lower_complex(graph)
    # As text, an output that is a written input stays that input, and gets no copy.
    outputs, aliases = list(graph.outputs), {} if with_status else graph.aliases
    graph = merge_symbols(graph.without_aliases() if aliases else graph)
    is_tuned = options.fuse and not options.portable
    graph = fitted_kernels(graph, options.target) if is_tuned else inline_calls(graph)
    module = dialect.read_module(dialect.serialise(graph))
    passes = pipeline.default_passes(module, options)
    early = [name for name in passes if name in pipeline.KEEPING_CHECKS]
    pipeline.run_passes(module, early, options, observer)
    graph = with_error_codes(module["main"])
    module["main"], found = (
        (checks.with_status(graph), []) if with_status else checks.with_conditions(graph)
    )
    pipeline.run_passes(module, passes[len(early) :], options, observer)
    if found:
        module["main"] = checks.with_checks_restored(module["main"], found)
    if aliases:
        results, writes = dict(module["main"].results), dict(module["main"].writes)
        restored = ((n, writes[aliases[n]] if n in aliases else results[n]) for n in outputs)
        module["main"] = attrs.evolve(module["main"], results=tuple(restored))
    return dialect.write_module(module)


def lowered(graph: Graph, options: Options) -> Lowered:
    with paused_collector():
        return lower(fused(graph, options), options.target)


def build_program(graph: Graph, options: Options) -> Program:
    real = lower_complex(graph)
    result = lowered(real, options)
    program = Program(
        code=compile_module(result.module, options.target),
        main=result.signatures["main"],
        prepare=result.signatures.get("prepare"),
        indices=result.signatures.get("indices"),
        footprints=tuple(result.footprints),
        parameters=tuple(graph.inputs.items()),
        guards=tuple(attrs.evolve(guard, origin="") for guard in graph.guards),
        dependencies=checks.dependencies(graph, guard_writes=options.guard_writes),
        launches=result.launches,
        work=estimate_work(inline_calls(real)) if result.is_parallel else 0,
        padding=graph.padding,
        capacities=checks.capacities(graph),
    )
    return with_complex_signatures(program, graph)
