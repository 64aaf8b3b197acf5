"""ONNX models as graphs. Importing a family enters it in the table. Needs the `onnx` package."""

from fusion_mlir.frontends.onnx import (  # noqa: F401
    arithmetic,
    control,
    creation,
    indexing,
    layers,
    quantisation,
    recurrent,
    reductions,
    resizing,
    sequences,
    shapes,
    windows,
)
from fusion_mlir.frontends.onnx.loader import load

__all__ = ["load"]
