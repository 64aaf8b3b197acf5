"""The ONNX front end, which needs the `onnx` package. Each module registers its operators."""

from fusion_mlir.frontends.onnx import (  # noqa: F401
    arithmetic,
    attention,
    block_quantisation,
    branches,
    creation,
    experimental,
    fused,
    grouped_attention,
    indexing,
    layers,
    loops,
    qlinear,
    quantisation,
    recurrent,
    reductions,
    resizing,
    sampling,
    selecting,
    sequences,
    shapes,
    signals,
    windows,
)
from fusion_mlir.frontends.onnx.loader import load

__all__ = ["load"]
