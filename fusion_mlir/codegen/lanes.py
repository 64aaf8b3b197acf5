"""Typed MLIR scalars and vectors, with operators that each emit one instruction.

These operators are the raw hardware ones: a product may be contracted into an FMA, a 16-bit float
is not rounded, and division and shifts are not guarded. `elementwise.Arithmetic` builds the
numerical contracts on top of them. Everything is emitted at the current insertion point.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith, math, vector

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import BOOL, FLOATS, HALVES, SIGNED, DType, Literal, Number

Operand: TypeAlias = "VectorValue | int | float"
_BinaryOp: TypeAlias = Callable[[ir.Value, ir.Value], ir.Value]


@attrs.frozen(order=False)
class VectorValue:
    """`width` numbers of one dtype in registers: a scalar at width 1, else a vector."""

    value: ir.Value
    dtype: DType
    width: int

    def like(self, other: Operand) -> VectorValue:
        """A Python number as a constant of this dtype and width. A `VectorValue` is unchanged."""
        return other if isinstance(other, VectorValue) else constant(other, self.dtype, self.width)

    def view(self, dtype: DType) -> VectorValue:
        """A bitcast to another dtype with the same register size."""
        wanted = register_type(dtype, self.width)
        value = self.value if self.value.type == wanted else arith.bitcast(wanted, self.value)
        return VectorValue(value, dtype, self.width)

    def convert(self, dtype: DType) -> VectorValue:
        """The nearest value in `dtype`. Integers wrap; a float made an integer must fit."""
        wanted = register_type(dtype, self.width)
        if self.value.type == wanted:
            return VectorValue(self.value, dtype, self.width)
        widens = _register_bits(dtype) > _register_bits(self.dtype)
        if self.dtype in FLOATS and dtype in FLOATS:
            emit = arith.extf if widens else arith.truncf
        elif self.dtype in FLOATS:
            emit = arith.fptosi if dtype in SIGNED else arith.fptoui
        elif dtype in FLOATS:
            emit = arith.sitofp if self.dtype in SIGNED else arith.uitofp
        elif widens:
            emit = arith.extsi if self.dtype in SIGNED else arith.extui
        else:
            emit = arith.trunci
        return VectorValue(emit(wanted, self.value), dtype, self.width)

    def map(self, emit: Callable[..., ir.Value], *others: Operand) -> VectorValue:
        """Emits an op whose operands and result all have this type."""
        value = emit(self.value, *(self.like(other).value for other in others))
        return VectorValue(value, self.dtype, self.width)

    @property
    def bits(self) -> VectorValue:
        """The register as a signed integer."""
        return self.view(dtypes.signed_like(dtypes.accumulator(self.dtype)))

    @property
    def unsigned(self) -> VectorValue:
        """The register as an unsigned integer."""
        return self.view(dtypes.unsigned_like(dtypes.accumulator(self.dtype)))

    @property
    def known(self) -> int | float | None:
        """The value of every lane, if this is a splat constant."""
        owner = self.value.owner
        if isinstance(owner, ir.Block) or owner.name != "arith.constant":
            return None
        attribute = owner.attributes["value"]
        if isinstance(attribute, ir.DenseElementsAttr):
            if not attribute.is_splat:
                return None
            attribute = attribute.get_splat_value()
        number: int | float = attribute.value
        if self.dtype in dtypes.UNSIGNED:
            return int(number) % (1 << _register_bits(self.dtype))
        return number

    def _pick(self, floating: _BinaryOp, signed: _BinaryOp, unsigned: _BinaryOp) -> _BinaryOp:
        return floating if self.dtype in FLOATS else signed if self.dtype in SIGNED else unsigned

    def __add__(self, other: Operand) -> VectorValue:
        return self.map(self._pick(arith.addf, arith.addi, arith.addi), other)

    def __sub__(self, other: Operand) -> VectorValue:
        return self.map(self._pick(arith.subf, arith.subi, arith.subi), other)

    def __mul__(self, other: Operand) -> VectorValue:
        return self.map(self._pick(arith.mulf, arith.muli, arith.muli), other)

    def __truediv__(self, other: Operand) -> VectorValue:
        return self.map(self._pick(arith.divf, arith.divsi, arith.divui), other)

    def __radd__(self, other: float) -> VectorValue:
        return self + other

    def __rsub__(self, other: float) -> VectorValue:
        return self.like(other) - self

    def __rmul__(self, other: float) -> VectorValue:
        return self * other

    def __rtruediv__(self, other: float) -> VectorValue:
        return self.like(other) / self

    def __neg__(self) -> VectorValue:
        return self.map(arith.negf) if self.dtype in FLOATS else 0 - self

    def __abs__(self) -> VectorValue:
        if self.dtype in FLOATS:
            return self.map(math.absf)
        return self.map(arith.maxsi, -self) if self.dtype in SIGNED else self

    def __and__(self, other: Operand) -> VectorValue:
        return self.map(arith.andi, other)

    def __or__(self, other: Operand) -> VectorValue:
        return self.map(arith.ori, other)

    def __xor__(self, other: Operand) -> VectorValue:
        return self.map(arith.xori, other)

    def __invert__(self) -> VectorValue:
        return self ^ (-1 if self.dtype in SIGNED else int(dtypes.highest(self.dtype)))

    def __lshift__(self, count: Operand) -> VectorValue:
        return self.map(arith.shli, count)

    def __rshift__(self, count: Operand) -> VectorValue:
        return self.map(arith.shrsi if self.dtype in SIGNED else arith.shrui, count)

    def _compare(self, other: Operand, floating: str, integral: str) -> VectorValue:
        right = self.like(other).value
        if self.dtype in FLOATS:
            value = arith.cmpf(arith.CmpFPredicate[floating], self.value, right)
        else:
            prefix = "" if integral in ("eq", "ne") else "s" if self.dtype in SIGNED else "u"
            value = arith.cmpi(arith.CmpIPredicate[prefix + integral], self.value, right)
        return VectorValue(value, BOOL, self.width)

    def __lt__(self, other: Operand) -> VectorValue:
        return self._compare(other, "OLT", "lt")

    def __le__(self, other: Operand) -> VectorValue:
        return self._compare(other, "OLE", "le")

    def __gt__(self, other: Operand) -> VectorValue:
        return self._compare(other, "OGT", "gt")

    def __ge__(self, other: Operand) -> VectorValue:
        return self._compare(other, "OGE", "ge")

    def equals(self, other: Operand) -> VectorValue:
        """`==`, lane by lane."""
        return self._compare(other, "OEQ", "eq")

    def differs(self, other: Operand) -> VectorValue:
        """`!=`, lane by lane."""
        return self._compare(other, "UNE", "ne")

    def is_nan(self) -> VectorValue:
        """Whether each lane is a NaN."""
        return self._compare(self, "UNO", "ne")


def storage_type(dtype: DType) -> ir.Type:
    """The type of an element in memory. A bool is a byte, and a bfloat16 is its 16 bits."""
    if dtype == dtypes.FLOAT16:
        return ir.F16Type.get()
    if dtype == dtypes.FLOAT32:
        return ir.F32Type.get()
    if dtype == dtypes.FLOAT64:
        return ir.F64Type.get()
    return ir.IntegerType.get_signless(8 * dtype.itemsize)


def register_type(dtype: DType, width: int) -> ir.Type:
    """The type of `VectorValue.value`. A 16-bit float is held as the float32 of equal value."""
    if dtype == BOOL:
        return widened(ir.IntegerType.get_signless(1), width)
    return widened(storage_type(dtypes.accumulator(dtype)), width)


def widened(element: ir.Type, width: int) -> ir.Type:
    """A vector of `width` such elements, or at width 1 the element itself."""
    return element if width == 1 else ir.VectorType.get([width], element)


def _register_bits(dtype: DType) -> int:
    return 1 if dtype == BOOL else 32 if dtype in HALVES else 8 * dtype.itemsize


@functools.lru_cache(1 << 12, typed=True)
def _rounded(number: Number, dtype: DType) -> Number:
    """Zeros do not come here, since the cache would take -0.0 for 0.0."""
    return Literal.of(number, dtype).number


def constant(number: Number | Literal, dtype: DType, width: int) -> VectorValue:
    """`number`, rounded to `dtype`, in every lane."""
    exact = number.number if isinstance(number, Literal) else number and _rounded(number, dtype)
    element = register_type(dtype, 1)
    attribute: ir.Attribute
    if dtype in FLOATS:
        attribute = ir.FloatAttr.get(element, exact)
    elif dtype == BOOL:
        attribute = ir.BoolAttr.get(bool(exact))
    else:
        half = 1 << (_register_bits(dtype) - 1)
        attribute = ir.IntegerAttr.get(element, (int(exact) + half) % (2 * half) - half)
    result = widened(element, width)
    if width > 1:
        attribute = ir.DenseElementsAttr.get_splat(result, attribute)
    return VectorValue(arith.ConstantOp(result, attribute).result, dtype, width)


def splat(x: VectorValue, width: int) -> VectorValue:
    """Broadcasts a scalar to `width` lanes. A value of that width is unchanged."""
    if x.width == width:
        return x
    if (number := x.known) is not None:
        return constant(number, x.dtype, width)
    return VectorValue(vector.broadcast(register_type(x.dtype, width), x.value), x.dtype, width)


def select(condition: VectorValue, x: Operand, y: Operand) -> VectorValue:
    """`x` where `condition` holds, else `y`. One of the two may be a Python number."""
    model = x if isinstance(x, VectorValue) else y
    assert isinstance(model, VectorValue)
    value = arith.select(condition.value, model.like(x).value, model.like(y).value)
    return VectorValue(value, model.dtype, model.width)


def select_all(
    condition: VectorValue, first: Iterable[VectorValue], second: Iterable[VectorValue]
) -> list[VectorValue]:
    """`select` between each pair."""
    return [select(condition, x, y) for x, y in zip(first, second, strict=True)]


def at_least(x: VectorValue, bound: Operand) -> VectorValue:
    """`max(x, bound)`, keeping a NaN in `x`. One instruction on x86."""
    bound = x.like(bound)
    return select(bound > x, bound, x)


def at_most(x: VectorValue, bound: Operand) -> VectorValue:
    """`min(x, bound)`, keeping a NaN in `x`. One instruction on x86."""
    bound = x.like(bound)
    return select(bound < x, bound, x)


def sign_bit(x: VectorValue) -> VectorValue:
    """The bits of a float with all but the sign cleared."""
    bits = x.bits
    return bits & int(dtypes.lowest(bits.dtype))


def times_sign(x: VectorValue, sign: VectorValue) -> VectorValue:
    """`x`, negated where the float `sign` has its sign bit set."""
    return (x.bits ^ sign_bit(sign)).view(x.dtype)
