"""`--emit vmfb`: a file that IREE runs without anything of ours."""

from __future__ import annotations

import attrs

from fusion_mlir import targets
from fusion_mlir.codegen.host.standalone import define_standalone
from fusion_mlir.codegen.iree import compile_module
from fusion_mlir.compiler.checks import error_messages
from fusion_mlir.compiler.complex.lowering import with_real_weights
from fusion_mlir.compiler.driver import lowered
from fusion_mlir.ir.graph import Graph
from fusion_mlir.runtime.buffers import host_array
from fusion_mlir.targets import Options


def build_vmfb(
    graph: Graph, target: str = "cpu", *, fuse: bool = True, portable: bool = False
) -> bytes:
    """IREE bytecode with the weights inside. IREE cannot choose among variants, so "cpu" is the
    one that runs everywhere."""
    variant = attrs.evolve(targets.resolve(target)[-1], standalone=True)
    graph = with_real_weights(graph)
    result = lowered(graph, Options(variant, fuse, portable))
    weights = {name: host_array(weight) for name, weight in graph.constants.items()}
    messages = error_messages(graph, folders=False)
    define_standalone(result.module, result.signatures, graph, weights, messages)
    return compile_module(result.module, variant)
