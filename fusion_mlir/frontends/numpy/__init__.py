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
    lookups,
    ordering,
    padding,
    products,
    reductions,
    sets,
    shapes,
    signals,
    statistics,
    ufunc_methods,
)
from fusion_mlir.frontends.numpy.table import FUNCTIONS, UFUNCS

__all__ = ["FUNCTIONS", "UFUNCS"]
