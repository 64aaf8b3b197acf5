"""Turns a graph's numbers into arguments, so that one plan serves many runs.

A number is a constant's bits or a slice's start. Lifting all of them would spend the kernels' few
argument words on things like the coefficients of GELU, and hide the offsets of a stencil from
fusion. So only those are lifted that have varied, or that the caller expects to.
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


class Site(NamedTuple):
    """Where a number stands."""

    position: int  # Of the operation.
    dtype: DType | None  # None for a slice's start.


class Binding(NamedTuple):
    """The number is `arguments[argument] + shift`, or with no argument just `shift`."""

    argument: str | None
    shift: int


@attrs.frozen
class Split:
    """Operations, taken apart into what remains of each without its numbers, and the numbers."""

    forms: tuple[Any, ...]
    sites: list[Site]
    numbers: list[int]


def split(operations: Sequence[Operation]) -> Split:
    kept = special_exponents(operations)
    forms: list[Any] = []
    sites, numbers = [], []
    for position, op in enumerate(operations):
        attributes = op.attributes
        if op.name == "constant" and id(op) not in kept:
            forms.append(None)
            sites.append(Site(position, attributes["value"].dtype))
            numbers.append(attributes["value"].bits)
        elif axes := _partial_axes(op):
            starts = attributes["starts"]
            fixed = tuple(None if axis in axes else start for axis, start in enumerate(starts))
            forms.append((op.name, fixed, attributes["steps"]))
            sites += [Site(position, None)] * len(axes)
            numbers += (starts[axis] for axis in axes)
        else:
            forms.append((op.name, attributes) if attributes else op.name)
    return Split(tuple(forms), sites, numbers)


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
    """The `id` of each constant that must stay one."""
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
    """How the numbers at some sites follow from the arguments."""

    sites: Sequence[Site]
    slots: Sequence[Binding]

    def arguments(self, numbers: Sequence[int]) -> dict[str, int] | None:
        """The scalars and symbols that give `numbers`, if there are any."""
        found: dict[str, int] = {}
        for (argument, shift), number in zip(self.slots, numbers, strict=True):
            value = number - shift
            fitting = 0 if argument is None else found.setdefault(argument, Bits(value))
            if value < 0 or value != fitting:
                return None
        return found

    def apply(self, graph: Graph) -> Graph:
        """A clone of the graph, with scalars and symbols in place of the lifted numbers."""
        slots: dict[Operation, list[Binding]] = {}
        for site, slot in zip(self.sites, self.slots, strict=True):
            slots.setdefault(graph.operations[site.position], []).append(slot)

        def lifted(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
            copy = op.with_inputs(inputs)
            return (_lifted(copy, slots[op]) if op in slots else copy).outputs

        return graph.clone(lifted)


def _lifted(op: Operation, slots: Sequence[Binding]) -> Operation:
    if op.name == "constant":
        [(argument, _)] = slots
        scalar = Attributes({"name": argument, "dtype": op.outputs[0].dtype})
        return op if argument is None else attrs.evolve(op, name="scalar", attributes=scalar)
    starts = list(op.attributes["starts"])
    for axis, (argument, shift) in zip(_partial_axes(op), slots, strict=True):
        if argument is not None:
            starts[axis] = sizes.symbol(argument) + shift
    return attrs.evolve(op, attributes=Attributes({**op.attributes, "starts": tuple(starts)}))


def lift(
    sites: Sequence[Site],
    history: Sequence[Sequence[int]],
    prefix: str,
    separate: Collection[int] = (),
) -> Lifting:
    """A lifting that fits every list of numbers in `history`. `prefix` names its arguments.

    The sites numbered in `separate` get an argument each. Of the others, constants that have
    always been equal share one, and so do starts that have moved together.
    """
    groups: dict[Hashable, list[int]] = {}
    for number, (site, seen) in enumerate(zip(sites, zip(*history, strict=True), strict=True)):
        if number in separate:
            groups[number] = [number]
        elif len(set(seen)) > 1:
            course = tuple(each - seen[0] for each in seen) if site.dtype is None else seen
            groups.setdefault((str(site.dtype), course), []).append(number)
    latest = history[-1]
    slots = [Binding(None, value) for value in latest]
    for argument, members in enumerate(groups.values()):
        least = min(latest[member] for member in members)
        for member in members:
            slots[member] = Binding(f"{prefix}.{argument}", latest[member] - least)
    return Lifting(sites, slots)
