"""The lazy Tensor: NumPy's interface over recorded values, and the streams that run them."""

# Importing these installs their functions in `hooks`.
from fusion_mlir.tensor import dispatch, subscripts

__all__ = ["dispatch", "subscripts"]
