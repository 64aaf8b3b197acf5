"""NumPy's functions and ufuncs on graph values. Importing a module registers its functions."""

from fusion_mlir.frontends.numpy import (  # noqa: F401
    arithmetic,
    complexes,
    creation,
    einsum,
    elements,
    fourier,
    histograms,
    joining,
    linalg,
    lookups,
    ordering,
    padding,
    products,
    reductions,
    scipy_linalg,
    sets,
    shapes,
    signals,
    special,
    statistics,
    ufunc_methods,
)
from fusion_mlir.frontends.numpy.table import FUNCTIONS, UFUNCS

__all__ = ["FUNCTIONS", "UFUNCS"]
