"""Builders for the operations and types of host code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, tensor

from fusion_mlir.codegen.lanes import storage_type
from fusion_mlir.ir import sizes
from fusion_mlir.ir.control import ENDLESS
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.sizes import Atom, Call, Size, Symbol

_MAX_ELEMENTS = 1 << 44  # Beyond any memory, and far enough from overflow for sums of sizes.


def flat_type(size: Size, dtype: DType) -> ir.Type:
    """The rank-1 tensor of that many elements. It is never empty, which IREE does not cope with."""
    length = max(size, 1) if isinstance(size, int) else ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get([length], storage_type(dtype))


def flat_dims(size: Size, symbols: Mapping[str, ir.Value]) -> list[ir.Value]:
    """The dynamic length of `flat_type`, if it has one, with a bound.

    IREE's range analysis has no result for the aligned size of a tensor without a bound. Where a
    loop or a branch joins a constant offset with one made from that size, it takes the constant.
    """
    if isinstance(size, int):
        return []
    length = emit_size(sizes.maximum(size, 1), symbols)
    bounds = ir.Attribute.parse(f"[[#util.int.assumption<umin = 1, umax = {_MAX_ELEMENTS}>]]")
    return create("util.assume.int", [length.type], [length], assumptions=bounds)


def emit_size(size: Size, symbols: Mapping[str, ir.Value]) -> ir.Value:
    """`size` as a value of type index, given each symbol's."""
    return size_emitter(symbols)(size)


def size_emitter(symbols: Mapping[str, ir.Value]) -> Callable[[Size], ir.Value]:
    """`emit_size` for one stretch of a block. What its sizes have in common is emitted once."""

    @functools.cache
    def emit(size: Size | Atom) -> ir.Value:
        if isinstance(size, int):
            return arith.constant(ir.IndexType.get(), size)
        if isinstance(size, Symbol):
            return symbols[size.name]
        if isinstance(size, Call):
            return _emit_call(size, emit)
        terms = []
        for monomial, coefficient in size.terms:
            factors = list(map(emit, monomial))
            if coefficient != 1 or not factors:
                factors.append(emit(coefficient))
            terms.append(functools.reduce(arith.muli, factors))
        return functools.reduce(arith.addi, terms)

    return emit


def _emit_call(atom: Call, emit: Callable[[Size], ir.Value]) -> ir.Value:
    left, right = emit(atom.left), emit(atom.right)
    if atom.function != "floordiv":
        return (arith.minsi if atom.function == "min" else arith.maxsi)(left, right)
    zero, one = emit(0), emit(1)
    divisor = arith.maxsi(right, one)
    if not sizes.is_nonnegative(atom.left):
        # IREE's virtual machine only has the division that rounds toward zero.
        negative = arith.cmpi(arith.CmpIPredicate.slt, left, zero)
        left = arith.select(negative, arith.subi(left, arith.subi(divisor, one)), left)
    quotient = arith.divsi(left, divisor)
    if isinstance(atom.right, int):
        return quotient
    return arith.select(arith.cmpi(arith.CmpIPredicate.eq, right, zero), zero, quotient)


def is_below(index: ir.Value, size: Size, symbols: Mapping[str, ir.Value]) -> ir.Value:
    if size == ENDLESS:  # Vulkan's indices have too few bits for it.
        return arith.constant(ir.IntegerType.get_signless(1), 1)
    return arith.cmpi(arith.CmpIPredicate.slt, index, emit_size(size, symbols))


def clamped_index(number: ir.Value, count: Size, symbols: Mapping[str, ir.Value]) -> ir.Value:
    """An i64 as an index in `[0, count)`."""
    last = arith.index_cast(number.type, emit_size(count - 1, symbols))
    clamped = arith.maxsi(arith.minsi(number, last), arith.constant(number.type, 0))
    return arith.index_cast(ir.IndexType.get(), clamped)


def bits_type(dtype: DType) -> ir.Type:
    return ir.IntegerType.get_signless(64 if dtype.itemsize == 8 else 32)


def create(
    name: str, results: Sequence[ir.Type], *groups: Sequence[ir.Value], **attributes: Any
) -> list[ir.Value]:
    """An op of IREE's. Several groups of operands are the segments of its definition."""
    if len(groups) > 1:
        attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([len(g) for g in groups])
    operands = [value for group in groups for value in group]
    return list(ir.Operation.create(name, list(results), operands, attributes).results)


def opaque(type_: ir.Type, number: int | ir.Value) -> ir.Value:
    """An integer that IREE knows nothing about, made before the first launch."""
    if isinstance(number, int):
        place = ir.InsertionPoint.at_block_begin(ir.InsertionPoint.current.block)
    elif isinstance(number, ir.OpResult):
        place = ir.InsertionPoint.after(number.owner)
    else:
        place = ir.InsertionPoint.at_block_begin(number.owner)
    with place:
        convert = arith.constant if isinstance(number, int) else arith.index_cast
        return create("util.optimization_barrier", [type_], [convert(type_, number)])[0]


def dynamic_dims(value: ir.Value) -> list[ir.Value]:
    shaped = ir.RankedTensorType(value.type)
    axes = filter(shaped.is_dynamic_dim, range(shaped.rank))
    return [tensor.dim(value, emit_size(axis, {})) for axis in axes]
