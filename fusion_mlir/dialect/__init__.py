"""The `fusion` dialect: graphs as MLIR modules, and back."""

from fusion_mlir.dialect.modules import parse, read, serialise, text_of
from fusion_mlir.dialect.verifier import verify

__all__ = ["parse", "read", "serialise", "text_of", "verify"]
