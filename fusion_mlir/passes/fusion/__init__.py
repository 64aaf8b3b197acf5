"""Operator fusion: the cost model, the grouping of operations, and outlining them as kernels."""
