"""Lowers fused kernels to loops that IREE compiles."""
