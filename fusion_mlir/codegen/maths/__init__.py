"""Our own maths functions in float32 and float64, written once for every width and target.

Each takes a `Machine` and its operands. docs/numerics.md has their measured errors.
"""

from __future__ import annotations

from collections.abc import Callable

from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.maths import (
    error_function,
    exponential,
    logarithm,
    powers,
    remainder,
    trigonometry,
)

FUNCTIONS: dict[str, Callable[..., VectorValue]] = {
    "exp": exponential.exp,
    "exp_nonpositive": exponential.exp_nonpositive,  # Not a primitive: `exp` for x <= 0.
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "erf": error_function.erf,
    "pow": powers.power,
    "cbrt": powers.cbrt,
    "hypot": powers.hypot,
    "rem": remainder.fmod,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
}
