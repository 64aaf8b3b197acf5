"""The op table: each primitive's operands, attributes, results and meaning.

The checks at recording time, the file format, the dialect's verifier, its IRDL definition and its
reference all derive from this table.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fusion_mlir.errors import CHECK_ERRORS, ArgumentError, DTypeError
from fusion_mlir.ir import dtypes, shape_rules
from fusion_mlir.ir.dtypes import ALL, BITS, COMPLEX, FLOATS, INTEGERS, NUMBERS, DType, Literal
from fusion_mlir.ir.sizes import Expr, Shape
from fusion_mlir.ir.specs import TensorSpec


class Kind(enum.Enum):
    """The type of an attribute. In the table, a tuple of strings is an enumeration."""

    BOOL = "bool"
    INT = "int"
    INTS = "ints"
    SIZE = "size"
    SIZES = "sizes"
    NAME = "name"
    DTYPE = "dtype"
    LITERAL = "literal"


class Family(enum.Enum):
    SOURCE = "source"  # No operands.
    ELEMENTWISE = "elementwise"  # Each element depends on the operands' at the same index.
    MOVEMENT = "movement"  # Each element is a copy of one element of an operand.
    COLLECTIVE = "collective"  # Each element depends on many: reduce, matmul, sort and so on.


@attrs.frozen
class TypeVariable:
    """A dtype constraint. Operands and results with the same variable have the same dtype."""

    name: str
    allowed: tuple[DType, ...]


@attrs.frozen
class Primitive:
    name: str
    family: Family
    summary: str
    operands: Mapping[str, TypeVariable]
    results: Mapping[str, TypeVariable]
    attributes: Mapping[str, Kind | tuple[str, ...]]
    shape_rule: Callable[..., Shape]
    # Gives the result's dtype from the operands' and the attributes, where no variable does.
    dtype_rule: Callable[..., DType] | None = None

    def infer(
        self, operands: Sequence[TensorSpec], attributes: Mapping[str, Any]
    ) -> list[TensorSpec]:
        """Checks one use of the primitive, and gives the types of its results."""
        self._check_attributes(attributes)
        bound = self._bind(operands)
        if bound.get("T") in COMPLEX and attributes.get("kind", "sum") not in ("sum", "assign"):
            raise DTypeError(f"{self.name} cannot take the {attributes['kind']} of complex numbers")
        shape = self.shape_rule(*(operand.shape for operand in operands), **attributes)
        if self.dtype_rule is not None:
            return [TensorSpec(shape, self.dtype_rule(*bound.values(), **attributes))]
        return [TensorSpec(shape, bound.get(v.name, v.allowed[0])) for v in self.results.values()]

    def _bind(self, operands: Sequence[TensorSpec]) -> dict[str, DType]:
        if len(operands) != len(self.operands):
            raise ArgumentError(
                f"{self.name} takes {len(self.operands)} operands, not {len(operands)}"
            )
        bound: dict[str, DType] = {}
        for (role, variable), operand in zip(self.operands.items(), operands, strict=True):
            is_lowered = operand.dtype in COMPLEX and variable.name == "T"
            if operand.dtype not in variable.allowed and not (
                is_lowered and self.name in TAKING_COMPLEX
            ):
                allowed = ", ".join(dtype.name for dtype in variable.allowed)
                raise DTypeError(f"{self.name} takes {allowed} as {role}, not {operand.dtype}")
            if bound.setdefault(variable.name, operand.dtype) != operand.dtype:
                raise DTypeError(
                    f"{self.name} needs one dtype, got {bound[variable.name]} and {operand.dtype}; "
                    "cast one of them"
                )
        return bound

    def _check_attributes(self, attributes: Mapping[str, Any]) -> None:
        if attributes.keys() != self.attributes.keys():
            wanted, given = sorted(self.attributes), sorted(attributes)
            raise ArgumentError(f"{self.name} takes the attributes {wanted}, not {given}")
        for name, kind in self.attributes.items():
            if not _is_of_kind(attributes[name], kind):
                allowed = kind.value if isinstance(kind, Kind) else " or ".join(kind)
                raise ArgumentError(
                    f"{self.name}: {name} must be {allowed}, not {attributes[name]!r}"
                )


def _is_of_kind(value: object, kind: Kind | tuple[str, ...]) -> bool:
    match kind:
        case Kind.INTS | Kind.SIZES:
            each = Kind.INT if kind is Kind.INTS else Kind.SIZE
            return isinstance(value, tuple) and all(_is_of_kind(item, each) for item in value)
        case Kind.INT | Kind.SIZE:
            whole = type(value) is int and abs(value) < 1 << 63
            return whole or (kind is Kind.SIZE and isinstance(value, Expr))
        case Kind.BOOL:
            return isinstance(value, bool)
        case Kind.NAME:
            return isinstance(value, str)
        case Kind.DTYPE:
            return isinstance(value, np.dtype) and value in dtypes.SUPPORTED
        case Kind.LITERAL:
            return isinstance(value, Literal)
    return isinstance(value, str) and value in kind


def _scalar_dtype(*, dtype: DType, **_: object) -> DType:
    if dtype in COMPLEX:
        raise DTypeError("a call supplies a complex number as two scalars")
    return dtype


def _cast_dtype(source: DType, *, dtype: DType) -> DType:
    if source in COMPLEX and dtype in NUMBERS:
        raise DTypeError(f"{dtype} is needed here, not {source}; take the real part")
    return dtype


def _bitcast_dtype(source: DType, *, dtype: DType) -> DType:
    if dtype not in NUMBERS or dtype.itemsize != source.itemsize:
        raise DTypeError(f"cannot read the bits of {source} as {dtype}")
    return dtype


def _iota_dtype(*, dtype: DType, **_: object) -> DType:
    if dtype not in INTEGERS:
        raise DTypeError(f"iota counts in integers, not {dtype}")
    return dtype


def _reduced_dtype(source: DType, *, kind: str, **_: object) -> DType:
    if source == dtypes.BOOL and kind in ("sum", "prod"):
        raise DTypeError(f"cannot take the {kind} of bool; cast it, or use max or min")
    return dtypes.INT64 if kind.startswith("arg") else source


def _scattered_dtype(source: DType, _: DType, *, kind: str, **__: object) -> DType:
    return _reduced_dtype(source, kind=kind)


PRIMITIVES: dict[str, Primitive] = {}

_ANY = TypeVariable("T", ALL)
_NUMBER = TypeVariable("T", NUMBERS)
_OTHER = TypeVariable("R", ALL)
_INDEX = TypeVariable("I", INTEGERS)
_BOOL = TypeVariable("B", (dtypes.BOOL,))
_INT64 = TypeVariable("L", (dtypes.INT64,))
_COMBINERS = ("sum", "prod", "max", "min")


def _define(
    name: str,
    family: Family,
    summary: str,
    operands: Mapping[str, TypeVariable],
    result: TypeVariable | Mapping[str, TypeVariable],
    shape_rule: Callable[..., Shape],
    dtype_rule: Callable[..., DType] | None = None,
    /,
    **attributes: Kind | tuple[str, ...],
) -> None:
    results = {"result": result} if isinstance(result, TypeVariable) else result
    PRIMITIVES[name] = Primitive(
        name, family, summary, operands, results, attributes, shape_rule, dtype_rule
    )


def _define_elementwise(
    roles: str,
    allowed: tuple[DType, ...],
    result: TypeVariable | None,
    summaries: Mapping[str, str],
) -> None:
    variable = TypeVariable("T", allowed)
    for name, summary in summaries.items():
        operands = dict.fromkeys(roles, variable)
        _define(name, Family.ELEMENTWISE, summary, operands, result or variable, shape_rules.same)


# fmt: off
_define("constant", Family.SOURCE, "A number known at compile time, of rank 0.",
        {}, _OTHER, shape_rules.scalar, lambda value: value.dtype, value=Kind.LITERAL)
_define("scalar", Family.SOURCE, "A number of rank 0 that each call supplies under `name`.",
        {}, _OTHER, shape_rules.scalar, _scalar_dtype, name=Kind.NAME, dtype=Kind.DTYPE)
_define("size", Family.SOURCE, "A symbolic size as a number of rank 0.",
        {}, _INT64, shape_rules.scalar, value=Kind.SIZE)
_define("iota", Family.SOURCE, "0, 1, ... up to `length`, which is left out.",
        {}, _INDEX, shape_rules.iota, _iota_dtype, length=Kind.SIZE, dtype=Kind.DTYPE)

UNARY_MATHS = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "erf",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
)
MATHS = (*UNARY_MATHS, "pow", "atan2", "hypot")

_define_elementwise("x", NUMBERS, None, {
    "neg": "`-x`; integers wrap.",
    "abs": "`abs(x)`; the lowest integer wraps to itself.",
})
_define_elementwise("x", FLOATS, None, {
    "sqrt": "The square root, correctly rounded.",
    "floor": "Rounds down.",
    "ceil": "Rounds up.",
    "trunc": "Rounds toward zero.",
    "round": "Rounds to the nearest whole number, halves to even.",
    **{name: f"C's `{name}`, within 4 ulp." for name in UNARY_MATHS},
})
_define_elementwise("x", BITS, None, {"not": "Flips every bit."})
_define_elementwise("xy", NUMBERS, None, {
    "add": "`x + y`; integers wrap.",
    "sub": "`x - y`; integers wrap.",
    "mul": "`x * y`; integers wrap.",
    "div": "`x / y`. Integers round toward zero; `x / 0` is 0 and `MIN / -1` is `MIN`.",
    "rem": "C's `fmod`: exact, with the sign of `x`. For integers `x % 0` is 0.",
    "pow": "C's `pow`, within 4 ulp. Integers wrap, and a negative power rounds toward zero.",
})
_define_elementwise("xy", FLOATS, None, {
    "atan2": "The angle of the point whose height is `x` and width `y`, within 4 ulp.",
    "hypot": "`sqrt(x*x + y*y)` without overflow, within 4 ulp.",
})
_define_elementwise("xy", ALL, None, {
    "max": "The larger; NaN if either is NaN.",
    "min": "The smaller; NaN if either is NaN.",
})
_define_elementwise("xy", BITS, None, {
    "and": "Bitwise and.", "or": "Bitwise or.", "xor": "Bitwise exclusive or.",
})
_define_elementwise("xy", INTEGERS, None, {
    "gcd": "The greatest common divisor of the magnitudes; the lowest integer wraps to itself.",
    "shl": "`x << y`; 0 for a count that is negative or not below the width.",
    "shr": "`x >> y`, arithmetic if signed; such counts shift every bit out.",
})
_define_elementwise("xy", ALL, _BOOL, {
    "eq": "`x == y`.", "ne": "`x != y`.", "lt": "`x < y`.", "le": "`x <= y`.",
})
_define("select", Family.ELEMENTWISE, "`x` where `condition` holds, else `y`.",
        {"condition": _BOOL, "x": _ANY, "y": _ANY}, _ANY, shape_rules.same)
_define("cast", Family.ELEMENTWISE,
        "NumPy's `astype`, except that a float cast to an integer saturates and NaN gives 0.",
        {"x": _ANY}, _OTHER, shape_rules.same, _cast_dtype, dtype=Kind.DTYPE)
_define("bitcast", Family.ELEMENTWISE, "The same bits as another dtype of the same width.",
        {"x": _NUMBER}, TypeVariable("R", NUMBERS), shape_rules.same, _bitcast_dtype,
        dtype=Kind.DTYPE)

_define("reshape", Family.MOVEMENT, "The same elements in row-major order, in another shape.",
        {"x": _ANY}, _ANY, shape_rules.reshape, shape=Kind.SIZES)
_define("permute", Family.MOVEMENT, "Axis `i` of the result is axis `axes[i]` of `x`.",
        {"x": _ANY}, _ANY, shape_rules.permute, axes=Kind.INTS)
_define("broadcast", Family.MOVEMENT, "Repeats axes of size 1; the rank stays.",
        {"x": _ANY}, _ANY, shape_rules.broadcast, shape=Kind.SIZES)
_define("slice", Family.MOVEMENT,
        "Element `i` of an axis is element `start + i * step` of `x`; a step may be negative.",
        {"x": _ANY}, _ANY, shape_rules.slice_, starts=Kind.SIZES, shape=Kind.SIZES, steps=Kind.INTS)
_define("pad", Family.MOVEMENT,
        "Puts `fill`, of rank 0, before, after and between the elements of each axis.",
        {"x": _ANY, "fill": _ANY}, _ANY, shape_rules.pad,
        low=Kind.SIZES, high=Kind.SIZES, interior=Kind.INTS)
_define("window", Family.MOVEMENT,
        "`axis` counts windows, and a new last axis runs inside one: "
        "element `j` of window `i` is element `i * step + j * dilation`.",
        {"x": _ANY}, _ANY, shape_rules.window,
        axis=Kind.INT, size=Kind.SIZE, step=Kind.INT, dilation=Kind.INT)
_define("concat", Family.MOVEMENT, "`x`, then `y`, along `axis`.",
        {"x": _ANY, "y": _ANY}, _ANY, shape_rules.concat, axis=Kind.INT)
_define("update_slice", Family.MOVEMENT,
        "`x` with `update` in the places that `slice` would read.",
        {"x": _ANY, "update": _ANY}, _ANY, shape_rules.update_slice,
        starts=Kind.SIZES, steps=Kind.INTS)
_define("gather", Family.MOVEMENT,
        "NumPy's `take_along_axis`. An index outside `[0, size)` gives 0, "
        "and an `IndexError` if `checked`.",
        {"x": _ANY, "indices": _INDEX}, _ANY, shape_rules.gather, axis=Kind.INT, checked=Kind.BOOL)
_define("check", Family.MOVEMENT,
        "`x` itself. If `checked`, a false element of `condition` gives `error` with `message`.",
        {"x": _ANY, "condition": _BOOL}, _ANY, shape_rules.first,
        error=tuple(CHECK_ERRORS), message=Kind.NAME, checked=Kind.BOOL)

_define("scatter", Family.COLLECTIVE,
        "`x` with each update combined, in order, into the place that `gather` would read. "
        "An index outside `[0, size)` is skipped, and gives an `IndexError` if `checked`.",
        {"x": _ANY, "indices": _INDEX, "updates": _ANY}, _ANY, shape_rules.scatter,
        _scattered_dtype, axis=Kind.INT, kind=("assign", *_COMBINERS), checked=Kind.BOOL)
_define("store", Family.COLLECTIVE,
        "`update_slice`, only where `mask` holds. It is a kernel of its own, which writes into the "
        "memory of `x` and touches no other element.",
        {"x": _ANY, "update": _ANY, "mask": _BOOL}, _ANY, shape_rules.store,
        starts=Kind.SIZES, steps=Kind.INTS)
_define("reduce", Family.COLLECTIVE,
        "Combines along `axes`, which stay with size 1. NaN propagates. `argmax` and `argmin` give "
        "the int64 row-major position within `axes` of the first NaN, else of the first tie.",
        {"x": _ANY}, _OTHER, shape_rules.reduce, _reduced_dtype,
        axes=Kind.INTS, kind=(*_COMBINERS, "argmax", "argmin"))
_define("scan", Family.COLLECTIVE, "The inclusive running combination along `axis`.",
        {"x": _ANY}, _ANY, shape_rules.along_axis, _reduced_dtype, axis=Kind.INT, kind=_COMBINERS)
_define("nonzero", Family.COLLECTIVE,
        "The positions along `axis` where `mask` holds, in order, and then unspecified numbers.",
        {"mask": _BOOL}, _INT64, shape_rules.along_axis, axis=Kind.INT)
_define("sort", Family.COLLECTIVE,
        "A stable sort along `axis`, in either direction. NaN counts as the largest value.",
        {"x": _ANY}, {"values": _ANY, "indices": _INT64}, shape_rules.along_axis,
        axis=Kind.INT, descending=Kind.BOOL)
_define("partition", Family.COLLECTIVE,
        "The `count` results of `sort` from `start` on. With `whole` they keep their places, and "
        "the others lie before and after them, with those and all ties in no particular order.",
        {"x": _ANY}, {"values": _ANY, "indices": _INT64}, shape_rules.partition,
        axis=Kind.INT, descending=Kind.BOOL, start=Kind.SIZE, count=Kind.SIZE, whole=Kind.BOOL)
_define("matmul", Family.COLLECTIVE, "`[..., m, k]` times `[..., k, n]`, with equal leading axes.",
        {"x": _NUMBER, "y": _NUMBER}, _NUMBER, shape_rules.matmul)
_define("conv", Family.COLLECTIVE,
        "Cross-correlation of `[batch, channels, space...]`, or with `channels_last` of "
        "`[batch, space..., channels]`, and a weight `[out, channels / groups, kernel...]`. "
        "The input is first spread by `input_dilations`, then padded with zeros; "
        "negative padding crops.",
        {"x": _NUMBER, "weight": _NUMBER}, _NUMBER, shape_rules.conv,
        strides=Kind.INTS, low=Kind.SIZES, high=Kind.SIZES, dilations=Kind.INTS,
        input_dilations=Kind.INTS, groups=Kind.INT, channels_last=Kind.BOOL)

# The dialect has these, on real dtypes.
REAL_PRIMITIVES = dict(PRIMITIVES)

_define("as_real", Family.MOVEMENT, "The real and imaginary parts, along a new last axis.",
        {"x": TypeVariable("T", COMPLEX)}, _OTHER, shape_rules.as_real, dtypes.real_of)
_define("as_complex", Family.MOVEMENT, "The inverse of `as_real`.",
        {"x": TypeVariable("T", (dtypes.FLOAT32, dtypes.FLOAT64))}, TypeVariable("R", COMPLEX),
        shape_rules.as_complex, dtypes.complex_of)

# In a graph these also take complex operands. None needs an order, and collectives only add.
TAKING_COMPLEX = frozenset((
    *(name for name in UNARY_MATHS if name not in ("cbrt", "erf")),
    *(name for name, each in REAL_PRIMITIVES.items() if each.family is Family.MOVEMENT),
    "neg", "add", "sub", "mul", "div", "pow", "sqrt", "eq", "ne", "select", "cast",
    "scatter", "store", "reduce", "scan", "matmul", "conv",
))
# fmt: on

# The movements that read one operand at an index that depends only on the result's index.
VIEWS = ("reshape", "permute", "broadcast", "slice", "window")
SORTS = ("sort", "partition")
COMMUTATIVE = ("add", "mul", "and", "or", "xor", "eq", "ne", "hypot")
