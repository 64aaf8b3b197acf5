"""A tensor compiler: NumPy code and recorded graphs, fused and compiled through MLIR and IREE."""

__version__ = "0.1.0"
