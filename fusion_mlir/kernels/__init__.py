"""Fused kernels as loop axes and terms, and the analyses of them that need no MLIR."""
