"""Recognises dequantised bytes, however they are spelt: `(integers - zero) * scale`."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import numpy as np

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import BYTES, INT32, DType
from fusion_mlir.ir.values import Operation, Value, broadcast_shapes
from fusion_mlir.passes.rules.rewriter import Rewriter, defined_by, literal_of

# The dtypes that hold the difference of two bytes. A product of those is exact too, or wraps.
_WIDE = (dtypes.INT16, INT32, dtypes.INT64, dtypes.FLOAT32, dtypes.FLOAT64)
_VIEWS = ("reshape", "permute", "broadcast", "slice")


@attrs.frozen
class Quantised:
    """`(integers - zero) * scale`. The parameters have size 1 along the axes that share them."""

    integers: Value
    zero: Value | None = None  # Of int32.
    scale: Value | None = None
    is_bounded: bool = True  # Whether `zero` is known to lie in the range of `integers`.

    @property
    def parameters(self) -> list[Value]:
        return [each for each in (self.zero, self.scale) if each is not None]

    def varies_along(self, *axes: int) -> bool:
        return any(each.shape[axis] != 1 for each in self.parameters for axis in axes)

    def mapped(self, integers: Value, change: Callable[[Value], Value]) -> Quantised:
        zero, scale = (None if x is None else change(x) for x in (self.zero, self.scale))
        return Quantised(integers, zero, scale, self.is_bounded)


def broadcasting(rewriter: Rewriter, name: str, *operands: Value) -> Value:
    shape = broadcast_shapes(*(x.shape for x in operands))
    return rewriter.make(name, *(rewriter.broadcast(x, shape) for x in operands))


def unbroadcast(rewriter: Rewriter, x: Value) -> Value:
    if op := defined_by(x, "broadcast"):
        return unbroadcast(rewriter, op.inputs[0])
    if op := defined_by(x, "cast"):
        return rewriter.cast(unbroadcast(rewriter, op.inputs[0]), x.dtype)
    return x


def _is_within(zero: Value, dtype: DType, sign: int = 1) -> bool:
    """Whether `sign * zero` is known to be a value of `dtype`."""
    if (literal := literal_of(zero)) is not None:
        limits = np.iinfo(dtype)
        return limits.min <= sign * literal.number <= limits.max and literal.number % 1 == 0
    op = zero.defining_op
    if zero.dtype not in _WIDE or op is None or op.name not in ("cast", "reshape", "broadcast"):
        return zero.dtype == dtype and sign == 1
    return _is_within(op.inputs[0], dtype, sign)


def as_quantised(
    rewriter: Rewriter, x: Value, steps: tuple[str, ...] = ("mul", "sub", "add")
) -> Quantised | None:
    """`steps` is the arithmetic that may yet be met, so a long chain of it is not followed."""
    op = x.defining_op
    if op is None or x.dtype not in _WIDE or op.name not in ("cast", *_VIEWS, *steps):
        return None
    if op.name == "mul":
        for first, second in (op.inputs, op.inputs[::-1]) if x.dtype in dtypes.FLOATS else ():
            if found := as_quantised(rewriter, first, ("sub", "add")):
                return attrs.evolve(found, scale=unbroadcast(rewriter, second))
        return None
    if op.name == "sub":
        return _centred(rewriter, op.inputs[0], op.inputs[1], 1)
    if op.name == "add":
        first, second = op.inputs
        return _centred(rewriter, first, second, -1) or _centred(rewriter, second, first, -1)
    if op.name == "cast" and op.inputs[0].dtype in BYTES:
        return Quantised(op.inputs[0])
    if (found := as_quantised(rewriter, op.inputs[0], steps)) is None:
        return None
    if op.name == "cast":
        return found if found.scale is None and found.is_bounded else None
    return _viewed(rewriter, found, op)


def _centred(rewriter: Rewriter, x: Value, zero: Value, sign: int) -> Quantised | None:
    """`x - sign * zero`. Only int32 takes any zero point, since it wraps as the product does."""
    if (found := as_quantised(rewriter, x, ())) is None:
        return None
    is_bounded = _is_within(zero, found.integers.dtype, sign)
    if not is_bounded and x.dtype != INT32:
        return None
    zero = rewriter.cast(unbroadcast(rewriter, zero), INT32)
    zero = zero if sign == 1 else rewriter.make("neg", zero)
    return Quantised(found.integers, zero, None, is_bounded)


def _viewed(rewriter: Rewriter, found: Quantised, view: Operation) -> Quantised | None:
    old, new = view.inputs[0].shape, view.result_types[0].shape
    integers = rewriter.make(view.name, found.integers, **view.attributes)
    if view.name == "broadcast":
        return attrs.evolve(found, integers=integers)
    if view.name == "permute":
        return found.mapped(integers, lambda x: rewriter.make("permute", x, **view.attributes))
    if all(each.size == 1 for each in found.parameters):
        return found.mapped(integers, lambda x: rewriter.reshape(x, (1,) * len(new)))
    if view.name == "slice" or [n for n in old if n != 1] != [n for n in new if n != 1]:
        return None

    def reshaped(x: Value) -> Value:
        kept = (own for own, whole in zip(x.shape, old, strict=True) if whole != 1)
        return rewriter.reshape(x, tuple(1 if size == 1 else next(kept) for size in new))

    return found.mapped(integers, reshaped)


def with_signedness(rewriter: Rewriter, x: Quantised, dtype: DType) -> Quantised:
    """Flipping the top bit turns int8 into uint8 or back, and moves the zero point by 128."""
    integers, ones = x.integers, (1,) * x.integers.ndim
    if integers.dtype == dtype or dtype not in BYTES:
        return x
    bits = rewriter.make("bitcast", unbroadcast(rewriter, integers), dtype=dtype)
    shift = 128 if dtype == dtypes.UINT8 else -128
    top = rewriter.full(ones, shift, dtype)
    flipped = rewriter.broadcast(broadcasting(rewriter, "xor", bits, top), integers.shape)
    if x.zero is not None and _is_within(x.zero, integers.dtype) and _number(x.zero) == -shift:
        return attrs.evolve(x, integers=flipped, zero=None)
    moved = rewriter.full(ones, shift, INT32)
    zero = moved if x.zero is None else broadcasting(rewriter, "add", x.zero, moved)
    return attrs.evolve(x, integers=flipped, zero=zero)


def _number(x: Value) -> float | None:
    while (op := x.defining_op) is not None and op.name in ("cast", "reshape"):
        [x] = op.inputs
    return None if (literal := literal_of(x)) is None else literal.number
