"""Checks a call's arguments, since IREE checks none, and turns them into integers."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusion_mlir.errors import ArgumentError, ShapeError
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import DType, Literal
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.runtime.programs import Program
from fusion_mlir.runtime.signatures import NamedSpecs


def solve_symbols(
    parameters: NamedSpecs,
    guards: Sequence[Guard],
    shapes: Sequence[tuple[int, ...]],
    given: Mapping[str, int],
) -> dict[str, int]:
    """The value of each symbol, from those `given` and the inputs' shapes, which must all fit."""
    if len(shapes) != len(parameters):
        names = ", ".join(name for name, _ in parameters)
        raise ArgumentError(f"expected {len(parameters)} inputs ({names}), got {len(shapes)}")
    values = dict(given)
    pairs = list(zip(parameters, shapes, strict=True))
    distinct: dict[tuple[TensorSpec, tuple[int, ...]], str] = {}  # As a model's caches are alike.
    for (name, spec), shape in pairs:
        distinct.setdefault((spec, shape), name)
    equations = [
        size - found
        for spec, shape in distinct
        if len(shape) == spec.ndim
        for size, found in zip(spec.shape, shape, strict=True)
    ]
    equations += [guard.left - guard.right for guard in guards if guard.relation == "=="]
    while sum(_solve_for_one(equation, values) for equation in equations):
        pass

    def known(*involved: Size) -> str:
        names = sorted(symbol.name for symbol in sizes.symbols_of(*involved))
        listed = ", ".join(f"{name} = {values[name]}" for name in names if name in values)
        return f", where {listed}" if listed else ""

    for (spec, shape), name in distinct.items():
        solved = all(symbol.name in values for symbol in sizes.symbols_of(*spec.shape))
        if not solved or shape != tuple(sizes.evaluate(size, values) for size in spec.shape):
            raise ShapeError(
                f"input {name!r} has shape {shape}, but {spec.shape} is expected"
                + known(*spec.shape)
            )
    for guard in guards:
        if not guard.holds(values):
            used = sizes.symbols_of(guard.left, guard.right)
            needed = f"{guard} must hold{known(guard.left, guard.right)}"
            lines = [f"the sizes do not fit: {needed}"]
            if guard.origin:
                lines = [f"the sizes do not fit {guard.origin}", needed]
            lines += [
                f"input {name!r} has shape {shape}, for {spec.shape}"
                for (name, spec), shape in pairs
                if used & sizes.symbols_of(*spec.shape)
            ]
            raise ShapeError("\n  ".join(lines))
    return values


def free_symbols(program: Program) -> list[str]:
    """The symbols that the inputs' shapes may not determine."""
    axes = [size for _, spec in program.parameters for size in spec.shape]
    sides = [side for guard in program.guards for side in (guard.left, guard.right)]
    names = {symbol.name for symbol in sizes.symbols_of(*axes, *sides, program.work)}
    return sorted((names | set(program.main.symbols)) - shape_symbols(program.parameters))


def shape_symbols(parameters: NamedSpecs) -> set[str]:
    """The symbols that are the size of an input's axis."""
    axes = (size for _, spec in parameters for size in spec.shape)
    return {symbol.name for size in axes if (symbol := sizes.as_symbol(size))}


def _solve_for_one(zero: Size, values: dict[str, int]) -> bool:
    """Solves `zero == 0` if it is linear in its one unknown."""
    unknown = [symbol for symbol in sizes.symbols_of(zero) if symbol.name not in values]
    parts = sizes.linear_in(zero, unknown[0]) if len(unknown) == 1 else None
    if parts is None or unknown[0] in sizes.symbols_of(*parts):
        return False
    coefficient, rest = (sizes.evaluate(part, values) for part in parts)
    if coefficient == 0 or rest % coefficient or -rest // coefficient < 0:
        return False
    values[unknown[0].name] = -rest // coefficient
    return True


class Bits(int):
    """A scalar given by its bits, whatever its dtype."""


def scalar_packer(dtype: DType) -> Callable[[Any], int]:
    """Gives the function from a number to its bits in `dtype`, as a signed 64-bit integer."""

    def pack_any(number: Any) -> int:
        bits = number if isinstance(number, Bits) else Literal.of(number, dtype).bits
        return bits - (bits >> 63 << 64)

    if dtype in dtypes.INTEGERS:
        low, high = int(dtypes.lowest(dtype)), min(int(dtypes.highest(dtype)), (1 << 63) - 1)
        return lambda n: n if type(n) is int and low <= n <= high else pack_any(n)
    if dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return pack_any
    pack = struct.Struct(f"<{dtype.char}").pack

    def pack_float(number: Any) -> int:
        if type(number) is Bits:
            return pack_any(number)
        try:
            return int.from_bytes(pack(number), "little", signed=True)
        except (OverflowError, struct.error):
            return pack_any(number)

    return pack_float
