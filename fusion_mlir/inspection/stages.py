"""`dump`: the compiler's own way, stopped early."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from fusion_mlir.errors import ArgumentError
from fusion_mlir.inspection.subjects import graph_and_settings, options_for
from fusion_mlir.ir.graph import Graph
from fusion_mlir.targets import Options

STAGES = {
    "graph": "the recorded primitives",
    "dialect": "the same in the fusion dialect",
    "fused": "after the passes, one function per kernel",
    "linalg": "the portable lowering",
    "lowered": "what iree-compile is given",
    "flow": "IREE's dispatches",
    "stream": "IREE's scheduling and allocation",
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

    The stages are `graph`, `dialect`, `fused`, `linalg`, `lowered`, `flow`, `stream`, `hal` and
    `asm`. The `dialect` and `fused` texts can be edited and given back to `load_graph`.
    """
    settings = {"stage": stage, "target": target}
    graph, (stage, target) = graph_and_settings(graph, args, kwargs, settings)
    if not isinstance(stage, str) or stage not in STAGES:
        raise ArgumentError(f"there is no stage {stage!r}; use one of {', '.join(STAGES)}")
    options = options_for(target, fuse=fuse, portable=portable)
    if stage == "graph":
        return str(graph)
    if stage in ("dialect", "fused"):
        return _fusion_text(graph, options if stage == "fused" else None)
    if stage == "linalg":
        return _lowered_text(graph, attrs.evolve(options, portable=True), "lowered")
    return _lowered_text(graph, options, stage)


def _fusion_text(graph: Graph, options: Options | None) -> str:
    """Leaves out the results that report index errors, so that the text loads as the same graph."""
    from fusion_mlir import dialect
    from fusion_mlir.compiler.driver import optimised
    from fusion_mlir.dialect import companions
    from fusion_mlir.ir.substitution import merge_symbols

    module = optimised(merge_symbols(graph), options) if options else dialect.serialise(graph)
    companions.attach(module, graph)
    return dialect.text_of(module)


def _lowered_text(graph: Graph, options: Options, stage: str) -> str:
    from fusion_mlir import dialect
    from fusion_mlir.codegen.iree import compile_module
    from fusion_mlir.compiler.driver import lowered

    module = lowered(graph, options).module
    if stage == "lowered":
        return dialect.text_of(module, locations=False)
    return compile_module(module, options.target, stop_at=stage).decode(errors="replace")
