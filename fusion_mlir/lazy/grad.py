"""Unpickles a gradient of 0.1.0."""

from fusion_mlir.api.grad import Gradient

__all__ = ["Gradient"]
