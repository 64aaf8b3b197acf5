"""A function after buffer assignment: calls of routines on memory, and control flow around them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.sizes import LoopIndex, Symbol
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import MemRef


class Stage(NamedTuple):
    """Loop nests that one schedule runs: usually one, and none if the results are empty."""

    schedule: str
    kernels: Sequence[Kernel]


@attrs.frozen(eq=False)
class Routine:
    """A kernel function over memory. A result that is updated in place is one of `operands`."""

    name: str
    operands: Sequence[MemRef]
    results: Sequence[MemRef]
    stages: Sequence[Stage]
    symbols: Sequence[Symbol]


@attrs.frozen(eq=False)
class RoutineCall:
    routine: Routine
    arguments: Mapping[MemRef, MemRef]  # The caller's memory for each operand and result.
    location: Location
    source: Operation | Value | None = None  # The graph's call, or the value that is copied.

    @property
    def reads(self) -> list[MemRef]:
        return [self.arguments[operand] for operand in self.routine.operands]

    @property
    def writes(self) -> list[MemRef]:
        return [self.arguments[result] for result in self.routine.results]


@attrs.frozen(eq=False)
class ControlStep:
    """A loop or a branch. Its regions update the memory of what it carries."""

    name: str
    index: LoopIndex | None
    decider: MemRef | None  # The flag of a `while` or an `if`, or the number that is bound.
    bodies: Sequence[Sequence[Step]]
    location: Location
    parallel: bool = False


Step: TypeAlias = RoutineCall | ControlStep


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps, each followed by those in it."""
    for step in steps:
        yield step
        for body in step.bodies if isinstance(step, ControlStep) else ():
            yield from walk(body)


def calls_in(steps: Iterable[Step]) -> list[RoutineCall]:
    return [step for step in walk(steps) if isinstance(step, RoutineCall)]


def controls_in(steps: Iterable[Step]) -> list[ControlStep]:
    return [step for step in walk(steps) if isinstance(step, ControlStep)]


def memory_uses(steps: Iterable[Step]) -> Iterator[MemRef]:
    for step in walk(steps):
        if isinstance(step, RoutineCall):
            yield from step.arguments.values()
        elif step.decider is not None:
            yield step.decider


@attrs.frozen(eq=False)
class BufferizedFunction:
    """A function as calls over memory. Memory that is not listed here is a temporary."""

    parameters: Sequence[MemRef]
    weights: Sequence[MemRef]
    scalars: Mapping[str, MemRef]
    results: Sequence[MemRef]
    written: Sequence[MemRef]  # Those of `parameters` that it updates.
    overwritten: Sequence[MemRef]  # Those of `written` in which it replaces every element.
    steps: Sequence[Step]

    @property
    def calls(self) -> list[RoutineCall]:
        return calls_in(self.steps)

    @property
    def has_control(self) -> bool:
        return any(isinstance(step, ControlStep) for step in self.steps)
