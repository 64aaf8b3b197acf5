"""`dump`: the compiler's pipeline, stopped at a stage."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from fusion_mlir.errors import ArgumentError
from fusion_mlir.inspection.arguments import graph_and_settings, options_for
from fusion_mlir.ir.graph import Graph
from fusion_mlir.targets import Options

if TYPE_CHECKING:
    from fusion_mlir.passes.pipeline import Observer

STAGES = {
    "graph": "the recorded primitives",
    "dialect": "the same in the fusion dialect",
    "fused": "after the passes, one function per kernel",
    "kernels": "each kernel's loops and terms, and the buffers of its calls",
    "linalg": "the portable lowering",
    "lowered": "what iree-compile is given",
    "flow": "the launches as dispatches on tensors",
    "stream": "the launches as commands on buffers",
    "hal": "IREE's command buffers and executables",
    "asm": "assembly, PTX or SPIR-V",
}


def dump(
    graph: Graph | Callable[..., Any],
    *args: Any,
    stage: str = "fused",
    target: str = "cpu",
    fuse: bool = True,
    portable: bool = False,
    **kwargs: Any,
) -> str:
    """The text of a graph, or of a function on example arguments, at one stage of compiling.

    The stages are `graph`, `dialect`, `fused`, `kernels`, `linalg`, `lowered`, `flow`, `stream`,
    `hal` and `asm`. The `dialect` and `fused` texts can be edited and given back to `load_graph`.
    """
    settings = {"stage": stage, "target": target}
    graph, (stage, target) = graph_and_settings(graph, args, kwargs, settings)
    return stage_text(graph, stage, options_for(target, fuse=fuse, portable=portable))


def stage_text(graph: Graph, stage: str, options: Options, observer: Observer | None = None) -> str:
    """`observer` is called after each pass."""
    if not isinstance(stage, str) or stage not in STAGES:
        raise ArgumentError(f"there is no stage {stage!r}; use one of {', '.join(STAGES)}")
    if stage == "graph":
        return str(graph)
    from fusion_mlir import dialect
    from fusion_mlir.codegen.iree import compile_module
    from fusion_mlir.codegen.lower import lower
    from fusion_mlir.compiler import driver
    from fusion_mlir.compiler.complex.lowering import with_real_weights
    from fusion_mlir.dialect import companions
    from fusion_mlir.inspection.kernels import kernels_text

    graph = with_real_weights(graph)
    if stage == "dialect":
        companions.attach(module := dialect.serialise(graph), graph)
        return dialect.text_of(module)
    if stage == "fused":
        # Without the results that report failed checks, the text loads as the same graph.
        module = driver.fused(graph, options, observer, with_status=False)
        companions.attach(module, graph, options.target)
        return dialect.text_of(module)
    graph = graph.without_aliases()
    if stage == "kernels":
        functions = dialect.read_module(driver.fused(graph, options, observer))
        return kernels_text(functions, options.target)
    options = attrs.evolve(options, portable=options.portable or stage == "linalg")
    module = driver.fused(graph, options, observer)
    module = lower(module, options.target, at_flow=stage == "flow").module
    if stage in ("linalg", "lowered"):
        return dialect.text_of(module, locations=False)
    return compile_module(module, options.target, stop_at=stage).decode(errors="replace")
