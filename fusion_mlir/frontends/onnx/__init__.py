"""The ONNX front end, which needs the `onnx` package. Each module registers its operators."""

from fusion_mlir.frontends.onnx import (  # noqa: F401
    arithmetic,
    attention,
    block_quantisation,
    branches,
    creation,
    indexing,
    layers,
    loops,
    qlinear,
    quantisation,
    recurrent,
    reductions,
    resizing,
    selecting,
    sequences,
    shapes,
    windows,
)
from fusion_mlir.frontends.onnx.loader import load

__all__ = ["load"]
