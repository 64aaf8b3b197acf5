"""Every operation, as a typed function that composes primitives. One file holds one family."""

from fusion_mlir.ops import random
from fusion_mlir.ops.registry import REGISTRY

__all__ = ["REGISTRY", "random"]
