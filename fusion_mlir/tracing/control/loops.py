"""Rolls a Python loop: runs its body for a symbolic step, and records that as a region.

What a step carries is not known ahead. So the body runs again, from the same state, until every
variable, attribute and array that it changes was a parameter of the region, of a kind that holds
the new value too. Where that fails, one step runs as plain Python first, or else they all do.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import attrs

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import bounds, guards
from fusion_mlir.ir.control import ENDLESS
from fusion_mlir.ir.sizes import Size
from fusion_mlir.tracing import containers, context
from fusion_mlir.tracing.attempts import (
    MAX_TRACE_LENGTH,
    SHORT_LOOP,
    Demotion,
    Place,
    Restart,
    TraceTooLong,
)
from fusion_mlir.tracing.control import iterables
from fusion_mlir.tracing.control.branches import Branch
from fusion_mlir.tracing.control.conditions import choose, negated
from fusion_mlir.tracing.control.heap import Slot
from fusion_mlir.tracing.control.iterables import Steps
from fusion_mlir.tracing.control.regions import Unrollable
from fusion_mlir.tracing.control.rolling import PlainPython, Roller

_MAX_PEELED = 2
_SHORT_WITHOUT_ARRAYS = 64  # The steps of a `while` on Python's own numbers that stay plain.


@attrs.define
class Loop:
    """One execution of a `for` over `iterable`, or of a `while` on `test`."""

    place: Place
    roots: Callable[[], Sequence[Any]]
    variables: Mapping[Slot, str]
    stop: Slot | None = None  # The flag that `break` sets.
    iterable: Any = None
    test: Callable[[], Any] | None = None
    _cause: BaseException | None = None  # Why it is not rolled.

    def run(self) -> Iterator[Any]:
        """Gives the item of each step that Python is to run."""
        options = context.current().options
        if self.place in options.rolled and type(self.iterable) is containers.LAZY[list]:
            return self._run(iterables.steps_of_changing)
        items, lists = self._run(iterables.steps_of), iterables.lists_in(self.iterable)
        demotion = options.demotion_of(self.place)
        is_unrolled = demotion is not None and not demotion.is_peeled
        return self._watching(items, lists) if lists and not is_unrolled else items

    def _watching(self, items: Iterator[Any], lists: Sequence[Any]) -> Iterator[Any]:
        """Traces again if a step changes the buffers of a list that the items come from."""
        options = context.current().options
        for item in items:
            before = [mirror.buffered for mirror in lists]
            yield item
            if all(mirror.buffered is x for mirror, x in zip(lists, before, strict=True)):
                continue
            if type(self.iterable) is containers.LAZY[list]:
                raise Restart(rolled=options.rolled | {self.place})
            cause = TraceError("it changes the list that it takes its items from")
            others = (each for each in options.demotions if each.place != self.place)
            raise Restart(demotions=(*others, Demotion(self.place, False, (), cause)))

    def _run(self, steps_of: Callable[[Any], Steps | None]) -> Iterator[Any]:
        options = context.current().options
        demotion = options.demotion_of(self.place)
        if demotion is not None and not demotion.is_peeled:
            self._cause = demotion.cause
        elif self.test is not None:
            if self.place in options.rolled:
                return self._rolled(Steps(ENDLESS, lambda _: None), peeled=bool(demotion))
        elif (steps := steps_of(self.iterable)) is not None and not steps.is_short:
            return self._rolled(steps, peeled=bool(demotion))
        return self._plain(0, None)

    def _running(self, steps: Steps | None, step: Size) -> Any:
        """Whether the step is taken, given that it is below the count."""
        running = True if self.stop is None else negated(self.stop.get())
        if self.test is not None:
            return choose(self.place, running, self.test, lambda: False)
        if steps is None or steps.holds is None or running is False:
            return running
        return steps.holds(step) if running is True else running & steps.holds(step)

    def _rolled(self, steps: Steps, *, peeled: bool) -> Iterator[Any]:
        for done in itertools.count():
            if (running := self._running(steps, done)) is False:
                return
            if (has_step := self._has_step(steps.length, done)) is False:
                return
            can_peel = running is True and has_step is True and done < _MAX_PEELED
            if not (peeled and done == 0 and can_peel):
                roller = Roller(self.place, self.roots, self.variables, steps, done, can_peel)
                try:
                    yield from roller.roll(running, lambda step: self._running(steps, step))
                    return
                except Unrollable as cause:
                    self._cause = cause
                    if not can_peel or isinstance(cause, PlainPython):
                        yield from self._plain(done, running)
                        return
            yield steps.item(done)

    @staticmethod
    def _has_step(length: Size, step: int) -> bool | None:
        """Only a verdict that holds at every step of the enclosing loops counts."""
        if bounds.loop_indices(length):
            return guards.Guard(step + 1, "<=", length).verdict()
        return guards.decide(step + 1, "<=", length)

    def _plain(self, done: int, running: Any) -> Generator[Any]:
        trace = context.current()
        if self._cause is not None and not isinstance(self._cause, PlainPython):
            trace.flow.unrolled.setdefault(self.place, str(self._cause).partition("\n")[0])
        items = self._or_cause(self._items, done)
        arrays_made = trace.flow.arrays_made
        for step in itertools.count(done):
            running = self._running(None, step) if running is None else running
            if self.test is not None and running is not False:
                has_arrays = trace.flow.arrays_made > arrays_made
                running = self._while_condition(running, step, has_arrays)
            if running is False or (item := next(items, self)) is self:
                return
            if trace.program.length > MAX_TRACE_LENGTH:
                raise TraceTooLong
            if running is True:
                yield item
            elif iterables.is_sequence(self.iterable):
                with (branch := Branch(self.place, running.value, self.roots(), self.variables)):
                    yield item
                with branch:
                    pass
            else:
                self._or_cause(bool, running)
            running = None

    def _items(self, done: int) -> Iterator[Any]:
        if self.test is not None:
            return itertools.repeat(None)
        return itertools.islice(iter(self.iterable), done, None)

    def _while_condition(self, running: Any, step: int, has_arrays: bool) -> bool:
        """A `while` stays plain Python until it proves long, or its condition is traced."""
        options = context.current().options
        is_long = step >= (SHORT_LOOP if has_arrays else _SHORT_WITHOUT_ARRAYS)
        if self._cause is None and (running is not True or is_long):
            raise Restart(rolled=options.rolled | {self.place})
        return bool(self._or_cause(bool, running))

    def _or_cause(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Where plain Python cannot go on either, the reason for not rolling is the one to give."""
        try:
            return function(argument)
        except TraceError:
            if isinstance(self._cause, Unrollable):
                raise TraceError(
                    f"the steps of this loop depend on an array's values, but {self._cause}"
                ) from None
            if self._cause is None:
                raise
        raise context.again(self._cause)
