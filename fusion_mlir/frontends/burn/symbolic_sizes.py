"""Propagates symbolic sizes through a recording, in which every size is a number.

Most operations infer their result's shape. Reshape, Expand and Slice take sizes as arguments, so we
must find which of those numbers stand for symbols. `examples` gives each symbol's recorded value.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from fusion_mlir.errors import FormatError
from fusion_mlir.ir import sizes
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.sizes import Expr, Shape, Size
from fusion_mlir.ops.movement import bounds

Examples: TypeAlias = Mapping[str, int]


def recorded_shape(shape: Shape, examples: Examples) -> tuple[int, ...]:
    return tuple(sizes.evaluate(size, examples) for size in shape)


def _tie_error(size: Size, examples: Examples, cause: str) -> FormatError:
    symbols = sorted(symbol.name for symbol in sizes.symbols_of(size))
    values = " and ".join(f"{name} to {examples[name]}" for name in symbols)
    return FormatError(
        f"this operation ties {values}: {cause}. Free that axis on every input that has it, "
        "leave it fixed, or record with the fusion-mlir crate, which tries several sizes"
    )


def check_guards(guards: Iterable[Guard], examples: Examples) -> None:
    """Refuses a guard that the recorded sizes fail, or that pins a symbol to a number."""
    for guard in guards:
        if not guard.holds(examples):
            raise FormatError(f"it needs {guard}, which the recorded sizes do not meet")
        if guard.relation == "==" and not all(
            isinstance(s, Expr) for s in (guard.left, guard.right)
        ):
            raise _tie_error(guard.left - guard.right, examples, f"it needs {guard}")


def restore_symbols(variant: str, arguments: dict[str, Any], examples: Examples) -> None:
    """Puts symbols back into the arguments that name sizes."""
    if variant == "Reshape":
        arguments["shape"] = _reshaped(arguments["input"].shape, arguments["shape"], examples)
    elif variant == "Expand":
        arguments["shape"] = _expanded(arguments["input"].shape, arguments["shape"], examples)
    elif variant in ("Slice", "SliceAssign") and isinstance(arguments["ranges"], list):
        shape, ranges = arguments["tensor"].shape, arguments["ranges"]
        adapted = [_range(*pair, examples) for pair in zip(ranges, shape, strict=False)]
        arguments["ranges"] = adapted + ranges[len(shape) :]


def _expanded(source: Shape, target: Sequence[int], examples: Examples) -> list[Size]:
    shape: list[Size] = list(target)
    for back, size in enumerate(reversed(source), 1):
        if back <= len(target) and sizes.evaluate(size, examples) == target[-back]:
            shape[-back] = size
    return shape


def _range(entry: Any, size: Size, examples: Examples) -> Any:
    """A range over a whole axis grows with it; one that ends anywhere else is ambiguous."""
    start, end, step = bounds(entry)
    if isinstance(size, int) or end is None or sizes.is_less(end, 0):
        return entry
    if start == 0 and sizes.is_nonnegative(end - sizes.evaluate(size, examples)):
        return 0, None, step
    raise _tie_error(size, examples, f"it takes {start}..{end} of an axis of size {size}")


def _reshaped(source: Shape, target: Sequence[int], examples: Examples) -> Sequence[Size]:
    """Maps each symbolic axis to the target's axes that cover the same row-major strides."""
    before = recorded_shape(source, examples)
    if before == source or math.prod(before) != math.prod(target):
        return target
    prefix_products = list(itertools.accumulate(target, operator.mul, initial=1))
    shape: list[Size] = list(target)
    for axis, size in enumerate(source):
        if isinstance(size, int):
            continue
        low, high = math.prod(before[:axis]), math.prod(before[: axis + 1])
        inside = [
            n
            for n in range(len(target))
            if low <= prefix_products[n] and prefix_products[n + 1] <= high
        ]
        # An axis merges with those after it in preference to those before it.
        around = [
            n
            for n in sorted(range(len(target)), key=lambda n: prefix_products[n] != low)
            if 0 not in prefix_products
            and low % prefix_products[n] == 0
            and prefix_products[n + 1] % high == 0
        ]
        if factors := _factor_axes(size, {n: shape[n] for n in inside}, examples):
            for position, factor in factors.items():
                shape[position] = factor
        elif around:
            shape[around[0]] = shape[around[0]] // before[axis] * size
        else:
            raise _tie_error(size, examples, f"it reshapes {source} into {tuple(target)}")
    return shape


def _factor_axes(size: Expr, axes: Mapping[int, Size], examples: Examples) -> dict[int, Size]:
    """For each symbolic factor of `size`, the first of `axes` that has its recorded value."""
    atoms = size.terms[0][0] if len(size.terms) == 1 else ()
    factors = {sizes.evaluate(atom.expr, examples): atom.expr for atom in atoms}
    first = {length: axis for axis, length in reversed(list(axes.items()))}
    if len(factors) < len(atoms) or not factors.keys() <= first.keys():
        return {}
    return {first[length]: factor for length, factor in factors.items()}
