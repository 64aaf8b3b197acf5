"""The ufuncs of `scipy.special` that are computed in float64, whatever their dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusion_mlir.errors import DTypeError
from fusion_mlir.frontends.numpy import arguments
from fusion_mlir.frontends.numpy.table import UFUNCS, implements
from fusion_mlir.ir.dtypes import FLOAT64
from fusion_mlir.ir.values import Value, broadcast_shapes
from fusion_mlir.ops import special

_SAME_NAME = "gamma gammaln betaln erfc erfcx erfinv erfcinv ndtr log_ndtr ndtri i0 i1 i0e i1e"


def _in_float64(function: Callable[..., Value]) -> Callable[..., Value]:
    def compute(*operands: Value) -> Value:
        shape = broadcast_shapes(*(x.shape for x in operands))
        wide = (x.astype(FLOAT64).broadcast_to(shape) for x in operands)
        return function(*wide).astype(operands[0].dtype)

    return compute


for _name in _SAME_NAME.split():
    UFUNCS[f"scipy.special.{_name}"] = _in_float64(getattr(special, _name))
UFUNCS["scipy.special.psi"] = UFUNCS["scipy.special.digamma"] = _in_float64(special.digamma)


@implements("i0", elementwise=True)
def i0(x: Any) -> Value:
    if (value := arguments.inexact(x)).is_complex:
        raise DTypeError("i0 is not supported for complex values")
    return _in_float64(special.i0)(value)
