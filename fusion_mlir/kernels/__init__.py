"""Fused kernels as loop variables and terms, and what can be said of them without any MLIR."""
