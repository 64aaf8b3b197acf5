"""Tensors that record what is done to them, and the JIT."""
