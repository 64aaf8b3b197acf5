"""Factorisations and solvers, composed of the IR's loops.

The algorithms are written for one matrix, real or complex. `functions` applies them to stacks, and
`derivatives` gives their derivatives.
"""

from fusion_mlir.ops.linalg import derivatives, functions

__all__ = ["derivatives", "functions"]
