"""The `fusion` dialect: the typed IR as MLIR modules, and back."""

from fusion_mlir.dialect.reader import read_graph, read_module
from fusion_mlir.dialect.text import parse, text_of
from fusion_mlir.dialect.verifier import verify
from fusion_mlir.dialect.writer import serialise, write_module

__all__ = ["parse", "read_graph", "read_module", "serialise", "text_of", "verify", "write_module"]
