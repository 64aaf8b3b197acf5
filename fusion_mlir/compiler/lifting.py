"""Lifts a graph's immediates to arguments, so that one plan serves many runs.

An immediate is a constant's bits or a slice's start. Lifting all of them would use up the kernels'
few launch constants on things like the coefficients of GELU, and hide the offsets of a stencil from
fusion. So only those are lifted that have varied, or that the caller expects to vary.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import attrs

from fusion_mlir.ir import exponents, sizes
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.runtime.arguments import Bits


class Immediate(NamedTuple):
    """The operation that holds an immediate, and the immediate's type."""

    position: int  # Of the operation.
    dtype: DType | None  # None for a slice's start.


class Binding(NamedTuple):
    """An immediate's value: `arguments[argument] + offset`, or just `offset` if not lifted."""

    argument: str | None
    offset: int


@attrs.frozen
class Skeleton:
    """Operations as a cache key that leaves their immediates out, and those with their values."""

    key: tuple[Any, ...]
    immediates: list[Immediate]
    numbers: list[int]


def skeleton_of(operations: Sequence[Operation]) -> Skeleton:
    kept = special_exponents(operations)
    key: list[Any] = []
    immediates, numbers = [], []
    for position, op in enumerate(operations):
        attributes = op.attributes
        if op.name == "constant" and id(op) not in kept:
            key.append(None)
            immediates.append(Immediate(position, attributes["value"].dtype))
            numbers.append(attributes["value"].bits)
        elif axes := _partial_axes(op):
            starts = attributes["starts"]
            fixed = tuple(None if axis in axes else start for axis, start in enumerate(starts))
            key.append((op.name, fixed, attributes["steps"]))
            immediates += [Immediate(position, None)] * len(axes)
            numbers += (starts[axis] for axis in axes)
        elif op.regions:
            key.append((op.name, attributes, *(region.key for region in op.regions)))
        else:
            key.append((op.name, attributes) if attributes else op.name)
    return Skeleton(tuple(key), immediates, numbers)


def _partial_axes(op: Operation) -> list[int]:
    """The axes that a slice, or an update of one, does not span."""
    if op.name not in ("slice", "update_slice"):
        return []
    part = op.attributes["shape"] if op.name == "slice" else op.inputs[1].shape
    axes = zip(op.inputs[0].shape, part, op.attributes["starts"], strict=True)
    return [
        axis
        for axis, (whole, count, start) in enumerate(axes)
        if count not in (0, whole) and isinstance(start, int) and start >= 0
    ]


def special_exponents(operations: Sequence[Operation]) -> set[int]:
    """The `id` of each constant that must not be lifted, since `pow` is specialised on it."""
    return {id(_special_exponent(op)) for op in operations if op.name == "pow"}


def _special_exponent(power: Operation) -> Operation | None:
    """The constant exponent, if it is one that has a faster or more exact form."""
    op = power.inputs[1].defining_op
    while op is not None and op.name in ("broadcast", "reshape", "cast"):
        op = op.inputs[0].defining_op
    if op is None or op.name != "constant":
        return None
    return op if exponents.is_special(op.attributes["value"].number) else None


@attrs.frozen
class Lifting:
    """A binding to the arguments for each immediate."""

    immediates: Sequence[Immediate]
    bindings: Sequence[Binding]

    def arguments(self, numbers: Sequence[int]) -> dict[str, int] | None:
        """The scalars and symbols that give `numbers`, if there are any."""
        found: dict[str, int] = {}
        for (argument, offset), number in zip(self.bindings, numbers, strict=True):
            value = number - offset
            fitting = 0 if argument is None else found.setdefault(argument, Bits(value))
            if value < 0 or value != fitting:
                return None
        return found

    def apply(self, graph: Graph) -> Graph:
        """A clone of the graph, with scalars and symbols in place of the lifted immediates."""
        bindings: dict[Operation, list[Binding]] = {}
        for immediate, binding in zip(self.immediates, self.bindings, strict=True):
            bindings.setdefault(graph.operations[immediate.position], []).append(binding)

        def lifted(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
            copy = op.with_inputs(inputs)
            return (_lifted(copy, bindings[op]) if op in bindings else copy).outputs

        return graph.clone(lifted)


def _lifted(op: Operation, bindings: Sequence[Binding]) -> Operation:
    if op.name == "constant":
        [(argument, _)] = bindings
        scalar = Attributes({"name": argument, "dtype": op.outputs[0].dtype})
        return op if argument is None else attrs.evolve(op, name="scalar", attributes=scalar)
    starts = list(op.attributes["starts"])
    for axis, (argument, offset) in zip(_partial_axes(op), bindings, strict=True):
        if argument is not None:
            starts[axis] = sizes.symbol(argument) + offset
    return attrs.evolve(op, attributes=Attributes({**op.attributes, "starts": tuple(starts)}))


def lift(
    immediates: Sequence[Immediate],
    history: Sequence[Sequence[int]],
    prefix: str,
    separate: Collection[int] = (),
) -> Lifting:
    """A lifting that fits every list of numbers in `history`. `prefix` names its arguments.

    The immediates listed in `separate` get an argument each. Of the others, constants that have
    always been equal share one, and so do starts that have kept a constant distance.
    """
    groups: dict[Hashable, list[int]] = {}
    for number, (immediate, seen) in enumerate(
        zip(immediates, zip(*history, strict=True), strict=True)
    ):
        if number in separate:
            groups[number] = [number]
        elif len(set(seen)) > 1:
            series = tuple(each - seen[0] for each in seen) if immediate.dtype is None else seen
            groups.setdefault((str(immediate.dtype), series), []).append(number)
    latest = history[-1]
    bindings = [Binding(None, value) for value in latest]
    for argument, members in enumerate(groups.values()):
        least = min(latest[member] for member in members)
        for member in members:
            bindings[member] = Binding(f"{prefix}.{argument}", latest[member] - least)
    return Lifting(immediates, bindings)
