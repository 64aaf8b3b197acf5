"""Every element-wise primitive in every dtype, to the contracts in docs/numerics.md."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith

from fusion_mlir.codegen import casts, integers, maths
from fusion_mlir.codegen.lanes import VectorValue, at_least, at_most, select
from fusion_mlir.codegen.machine import Machine
from fusion_mlir.ir.dtypes import BOOL, FLOAT32, FLOATS, HALVES, DType
from fusion_mlir.targets import Target

# One instruction each, whose result needs no rounding in any dtype.
_EXACT: dict[str, Callable[..., VectorValue]] = {
    "neg": operator.neg,
    "abs": abs,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "eq": VectorValue.equals,
    "ne": VectorValue.differs,
    "lt": operator.lt,
    "le": operator.le,
    "select": select,
}

# SPIR-V has no order on bools.
_BOOL: dict[str, Callable[..., VectorValue]] = {
    "max": operator.or_,
    "min": operator.and_,
    "lt": lambda x, y: ~x & y,
    "le": lambda x, y: ~x | y,
}

_INTEGER: dict[str, Callable[..., VectorValue]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": integers.divide,
    "rem": integers.remainder,
    "pow": integers.power,
    "gcd": integers.gcd,
    "shl": integers.shift_left,
    "shr": integers.shift_right,
    "max": at_least,
    "min": at_most,
}

# Unlike VectorValue's operators, these are never contracted or reassociated. A division needs the
# fence too, since one by a power of two becomes a product.
_FLOAT: dict[str, Callable[..., VectorValue]] = {
    "add": lambda machine, x, y: machine.pin(x + y),
    "sub": lambda machine, x, y: machine.pin(x - y),
    "mul": lambda machine, x, y: machine.fence(x * y),
    "div": lambda machine, x, y: machine.fence(x / y),
    "sqrt": Machine.sqrt,
}


class Arithmetic:
    """Emits element-wise primitives for one target.

    `portable` says that the code is scalar and goes into a `linalg.generic`. There `zero`, an i32
    zero that is opaque to the compiler, keeps products from being contracted into FMAs.
    """

    def __init__(self, target: Target, portable: bool, zero: ir.Value | None = None) -> None:
        self.machine = Machine(target, portable, zero)

    def apply(self, name: str, operands: Sequence[VectorValue], dtype: DType) -> VectorValue:
        """The primitive `name` of operands of one width. `dtype` is the result's."""
        if name in _BOOL and operands[0].dtype == BOOL:
            return _BOOL[name](*operands)
        if name in _EXACT:
            return _EXACT[name](*operands)
        if name == "cast":
            return casts.cast(self.machine, operands[0], dtype)
        if name == "bitcast":
            return casts.bitcast(self.machine, operands[0], dtype)
        if dtype not in FLOATS:
            if name == "pow" and operands[1].known is None:
                # NVIDIA's Vulkan driver skips the loop for an int16 that it knows is not negative.
                operands = [operands[0], self.machine.pin(operands[1])]
            return _INTEGER[name](*operands)
        if name in ("max", "min"):
            return self._extremum(name, *operands)
        if dtype in HALVES:
            single = self.apply(name, [x.view(FLOAT32) for x in operands], FLOAT32)
            return casts.round_to_half(self.machine, single, dtype)
        if name in ("floor", "ceil", "trunc", "round"):
            return self.machine.round(operands[0], name)
        if name in _FLOAT:
            return _FLOAT[name](self.machine, *operands)
        return self.machine.fence(maths.FUNCTIONS[name](self.machine, *operands))

    def multiply_add(self, a: VectorValue, b: VectorValue, c: VectorValue) -> VectorValue:
        """`a * b + c` for sums and contractions: fused where the target can."""
        if c.dtype not in FLOATS:
            return a * b + c
        result = self.machine.fma(a, b, c).view(c.dtype)
        if c.dtype in HALVES:
            return casts.round_to_half(self.machine, result.view(FLOAT32), c.dtype)
        return result

    def from_storage(self, value: ir.Value, dtype: DType, width: int) -> VectorValue:
        """Loaded elements of `lanes.storage_type(dtype)` as a VectorValue."""
        return casts.from_storage(self.machine, value, dtype, width)

    def to_storage(self, x: VectorValue) -> ir.Value:
        """`x` as elements of `lanes.storage_type(x.dtype)`, ready to store."""
        return casts.to_storage(self.machine, x)

    def _extremum(self, name: str, x: VectorValue, y: VectorValue) -> VectorValue:
        """Max or min, NaN if either is. Between 0.0 and -0.0 it chooses as NumPy does."""
        if self.machine.target.architecture == "aarch64":
            return x.map(arith.maximumf if name == "max" else arith.minimumf, y)
        if self.machine.is_vulkan:  # A driver may fold the select to a min or max that drops NaNs.
            chosen = at_least(y, x) if name == "max" else at_most(y, x)
            return select(x.is_nan() | y.is_nan(), -1, chosen.bits).view(x.dtype)
        if y.known is not None and not math.isnan(y.known):
            return select(x <= y if name == "max" else x >= y, y, x)
        # x86's instruction propagates a NaN in y. For one in x, setting every bit gives a NaN.
        chosen = at_least(y, x) if name == "max" else at_most(y, x)
        return select(x.is_nan(), -1, chosen.bits).view(x.dtype)
