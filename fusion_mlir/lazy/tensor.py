"""Unpickles a Tensor of 0.1.0."""

from fusion_mlir.tensor.tensor import _unpickled

__all__ = ["_unpickled"]
