"""Rewrites products of quantised tensors as products of the 8-bit integers themselves."""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs
import numpy as np

from fusion_mlir.ir import dtypes
from fusion_mlir.ir.dtypes import INT32, DType, Literal
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.module import Module, rewrite_graphs
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import Size, is_less, is_nonnegative, product
from fusion_mlir.ir.values import Operation, Value, broadcast_shapes
from fusion_mlir.kernels import dot_products
from fusion_mlir.passes.rules.rewriter import Rewriter, apply_rules, defined_by, literal_of
from fusion_mlir.targets import Options, Target

_BYTES = (dtypes.INT8, dtypes.UINT8)
# The dtypes that hold the difference of two bytes, and the product of two of those.
_WIDE = (INT32, dtypes.INT64, dtypes.FLOAT32, dtypes.FLOAT64)
# A deeper sum of such products might not fit in int32.
_MAX_DEPTH = (1 << 31) // 255**2


def multiply_integers(module: Module, options: Options) -> None:
    """Takes the zero points and scales out of each matmul or convolution of quantised bytes.

    `(a - y) * s @ (b - z) * t` becomes `(a @ b - z * sum(a) - y * sum(b - z)) * s * t`, whose
    product the processor's dot-product instructions compute exactly. The rest is its epilogue.
    Neither a zero point nor a scale may vary along the sum.
    """
    rules = {"matmul": [_matmul], "conv": [_conv]}

    def rewritten(graph: Graph) -> Graph:
        if not any(op.name == "cast" and op.inputs[0].dtype in _BYTES for op in graph.operations):
            return graph
        return apply_rules(
            graph,
            lambda op: [functools.partial(r, options.target) for r in rules.get(op.name, ())],
        )

    if not options.portable:
        rewrite_graphs(module, rewritten)


@attrs.frozen
class _Quantised:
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

    def mapped(self, integers: Value, change: Callable[[Value], Value]) -> _Quantised:
        zero, scale = (None if x is None else change(x) for x in (self.zero, self.scale))
        return _Quantised(integers, zero, scale, self.is_bounded)


def _apply(rewriter: Rewriter, name: str, *operands: Value) -> Value:
    shape = broadcast_shapes(*(x.shape for x in operands))
    return rewriter.make(name, *(rewriter.broadcast(x, shape) for x in operands))


def _cast(rewriter: Rewriter, x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else rewriter.make("cast", x, dtype=dtype)


def _unbroadcast(rewriter: Rewriter, x: Value) -> Value:
    if op := defined_by(x, "broadcast"):
        return _unbroadcast(rewriter, op.inputs[0])
    if op := defined_by(x, "cast"):
        return _cast(rewriter, _unbroadcast(rewriter, op.inputs[0]), x.dtype)
    return x


def _is_within(zero: Value, dtype: DType) -> bool:
    if (literal := literal_of(zero)) is not None:
        limits = np.iinfo(dtype)
        return limits.min <= literal.number <= limits.max and literal.number % 1 == 0
    op = zero.defining_op
    if zero.dtype not in _WIDE or op is None or op.name not in ("cast", "reshape", "broadcast"):
        return zero.dtype == dtype
    return _is_within(op.inputs[0], dtype)


def _match(rewriter: Rewriter, x: Value) -> _Quantised | None:
    op = x.defining_op
    if op is None or x.dtype not in _WIDE:
        return None
    if op.name == "mul" and x.dtype in dtypes.FLOATS:
        for first, second in (op.inputs, op.inputs[::-1]):
            if _starts_match(first) and (found := _match(rewriter, first)) and found.scale is None:
                return attrs.evolve(found, scale=_unbroadcast(rewriter, second))
        return None
    if op.name == "cast" and op.inputs[0].dtype in _BYTES:
        return _Quantised(op.inputs[0])
    if not _starts_match(x) or (found := _match(rewriter, op.inputs[0])) is None:
        return None
    if op.name == "cast":
        return found if found.scale is None and found.is_bounded else None
    if op.name == "sub":
        zero = op.inputs[1]
        is_bounded = _is_within(zero, found.integers.dtype)
        if found.parameters or not (is_bounded or x.dtype == INT32):
            return None
        zero = _cast(rewriter, _unbroadcast(rewriter, zero), INT32)
        return _Quantised(found.integers, zero, None, is_bounded)
    return _viewed(rewriter, found, op)


def _starts_match(x: Value) -> bool:
    """A chain of products is no match, and following both sides of each would take too long."""
    views = ("reshape", "permute", "broadcast", "slice")
    return x.defining_op is not None and x.defining_op.name in ("cast", "sub", *views)


def _viewed(rewriter: Rewriter, found: _Quantised, view: Operation) -> _Quantised | None:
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


def _operands(
    target: Target, rewriter: Rewriter, op: Operation, depth: Size
) -> tuple[_Quantised, _Quantised] | None:
    """The operands, in the dtypes that the target multiplies. None if there is nothing to do."""
    left, right = (_match(rewriter, x) for x in op.inputs)
    if left is None or right is None:
        return None
    is_wrapping = op.result_types[0].dtype == INT32
    if not is_wrapping and not is_less(depth, _MAX_DEPTH):
        return None
    if (form := dot_products.form_for(target)) is not None:
        left, right = _signed_as(rewriter, left, form.left), _signed_as(rewriter, right, form.right)
    return left, right


def _signed_as(rewriter: Rewriter, x: _Quantised, dtype: DType) -> _Quantised:
    """Flipping the top bit turns int8 into uint8 or back, and moves the zero point by 128."""
    integers, ones = x.integers, (1,) * x.integers.ndim
    if integers.dtype == dtype or dtype not in _BYTES:
        return x
    bits = rewriter.make("bitcast", _unbroadcast(rewriter, integers), dtype=dtype)
    top = rewriter.full(ones, 128 if dtype == dtypes.UINT8 else -128, dtype)
    flipped = rewriter.broadcast(_apply(rewriter, "xor", bits, top), integers.shape)
    shift = 128 if dtype == dtypes.UINT8 else -128
    if x.zero is not None and _is_within(x.zero, integers.dtype) and _number(x.zero) == -shift:
        return attrs.evolve(x, integers=flipped, zero=None)
    moved = rewriter.full(ones, shift, INT32)
    zero = moved if x.zero is None else _apply(rewriter, "add", x.zero, moved)
    return attrs.evolve(x, integers=flipped, zero=zero)


def _number(x: Value) -> float | None:
    while (op := x.defining_op) is not None and op.name in ("cast", "reshape"):
        [x] = op.inputs
    return None if (literal := literal_of(x)) is None else literal.number


def _widened(rewriter: Rewriter, x: Value, dtype: DType | None = None) -> Value:
    """As int32, through `dtype`. Fusion stores that, as the operand of the product."""
    small = _unbroadcast(rewriter, x)
    small = small if dtype is None else _cast(rewriter, small, dtype)
    return rewriter.broadcast(_cast(rewriter, small, INT32), x.shape)


def _finished(rewriter: Rewriter, total: Value, scales: list[Value | None], op: Operation) -> Value:
    total = _cast(rewriter, total, op.result_types[0].dtype)
    factors = [_cast(rewriter, scale, total.dtype) for scale in scales if scale is not None]
    multiply = functools.partial(_apply, rewriter, "mul")
    return multiply(total, functools.reduce(multiply, factors)) if factors else total


def _matmul(target: Target, rewriter: Rewriter, op: Operation) -> Value | None:
    last = op.inputs[0].ndim - 1
    depth = op.inputs[0].shape[last]
    if (operands := _operands(target, rewriter, op, depth)) is None:
        return None
    left, right = operands
    if left.varies_along(last) or right.varies_along(last - 1):
        return None

    def summed(x: Value, axis: int) -> Value:
        small = _unbroadcast(rewriter, x)
        whole = rewriter.broadcast(small, replace(small.shape, axis, depth))
        return rewriter.make("reduce", _cast(rewriter, whole, INT32), axes=(axis,), kind="sum")

    a, b = left.integers, right.integers
    total = rewriter.plain("matmul", _left(rewriter, a, target), _widened(rewriter, b))
    if right.zero is not None:
        total = _apply(rewriter, "sub", total, _apply(rewriter, "mul", right.zero, summed(a, last)))
    if left.zero is not None:
        columns = summed(b, last - 1)
        if right.zero is not None:
            count = rewriter.splat(
                _cast(rewriter, rewriter.make("size", value=depth), INT32), (1,) * a.ndim
            )
            columns = _apply(rewriter, "sub", columns, _apply(rewriter, "mul", right.zero, count))
        total = _apply(rewriter, "sub", total, _apply(rewriter, "mul", left.zero, columns))
    return _finished(rewriter, total, [left.scale, right.scale], op)


def _conv(target: Target, rewriter: Rewriter, op: Operation) -> Value | None:
    given, (x, weight) = op.attributes, op.inputs
    rank, groups = x.ndim, given["groups"]
    # A depthwise convolution has no sum over channels, and floats serve it as well.
    if (weight.shape[1] == 1 and groups > 1) or not all(
        map(is_nonnegative, given["low"] + given["high"])
    ):
        return None
    if (operands := _operands(target, rewriter, op, product(weight.shape[1:]))) is None:
        return None
    left, right = operands
    if (
        left.varies_along(*range(rank))
        or right.varies_along(*range(1, rank))
        or not left.is_bounded
    ):
        return None
    channels, none = rank - 1 if given["channels_last"] else 1, (0,) * (rank - 2)
    a, b, zeros = left.integers, right.integers, (0,) * rank

    def spatial(amounts: tuple[Size, ...]) -> tuple[Size, ...]:
        return (0, *amounts, 0) if given["channels_last"] else (0, 0, *amounts)

    # The padding is the zero point. More channels, with zero weights, make whole dot products.
    extra = -weight.shape[1] % dot_products.MAX_GROUP if groups == 1 else 0
    zero = rewriter.full((), 0, INT32) if left.zero is None else rewriter.reshape(left.zero, ())
    low, high = spatial(given["low"]), replace(spatial(given["high"]), channels, extra)
    gaps = spatial(tuple(dilation - 1 for dilation in given["input_dilations"]))
    if {*low, *high, *gaps} != {0}:
        a = rewriter.make(
            "pad", a, _cast(rewriter, zero, a.dtype), low=low, high=high, interior=gaps
        )
    attributes = {**given, "low": none, "high": none, "input_dilations": (1,) * (rank - 2)}

    def convolved(filters: Value) -> Value:
        if extra:
            fill = rewriter.make("constant", value=Literal.of(0, filters.dtype))
            high = replace(zeros, 1, extra)
            filters = rewriter.make("pad", filters, fill, low=zeros, high=high, interior=zeros)
        factors = _left(rewriter, a, target), _widened(rewriter, filters)
        return rewriter.plain("conv", *factors, **attributes)

    def per_channel(x: Value) -> Value:
        return rewriter.reshape(x, replace((1,) * rank, channels, x.shape[0]))

    total, filters = convolved(b), _cast(rewriter, b, INT32)
    if right.zero is not None:
        sums = convolved(rewriter.full((groups, *b.shape[1:]), 1, b.dtype))
        if groups > 1:
            shape = sums.shape
            sums = rewriter.reshape(sums, (*shape[: channels + 1], 1, *shape[channels + 1 :]))
            sums = rewriter.broadcast(sums, replace(sums.shape, channels + 1, b.shape[0] // groups))
            sums = rewriter.reshape(sums, total.shape)
        total = _apply(
            rewriter, "sub", total, _apply(rewriter, "mul", per_channel(right.zero), sums)
        )
        filters = _apply(rewriter, "sub", filters, right.zero)
    if left.zero is not None:
        sums = rewriter.make("reduce", filters, axes=tuple(range(1, rank)), kind="sum")
        total = _apply(
            rewriter, "sub", total, _apply(rewriter, "mul", left.zero, per_channel(sums))
        )
    scale = None if right.scale is None else per_channel(right.scale)
    return _finished(rewriter, total, [left.scale, scale], op)


def _left(rewriter: Rewriter, x: Value, target: Target) -> Value:
    form = dot_products.form_for(target)
    return _widened(rewriter, x, None if form is None else form.left)
