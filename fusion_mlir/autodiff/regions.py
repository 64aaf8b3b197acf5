"""The derivative of a loop, a branch or a bound size, given those of its regions.

The forward operation gains *tapes*: carried arrays in which it saves what the backward one cannot
recompute, with a row for each step of a loop. The backward operation is of the same kind, takes the
steps in reverse, and carries the cotangents. Both are ordinary, so they can be differentiated too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol

import attrs

from fusion_mlir.autodiff import accumulators, activity, undo_logs
from fusion_mlir.autodiff.activity import Activity
from fusion_mlir.autodiff.checkpoints import cheapest_cut
from fusion_mlir.autodiff.cotangents import Cotangent
from fusion_mlir.autodiff.undo_logs import Place, Scattered
from fusion_mlir.errors import TraceError
from fusion_mlir.ir import bounds, build, control, dtypes, sizes
from fusion_mlir.ir.graph import Graph, toposort
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.substitution import substitute_sizes
from fusion_mlir.ir.values import FOR, WHILE, Operation, Value, next_serial

# Restoring an array may cost a copy of it at each step, so it has to save this much more memory.
_UNDO_PENALTY = 16


class Sweep(Protocol):
    """The differentiation of one block. See `derivatives`."""

    operations: list[Operation]
    results: list[Value]

    def add(self, value: Value, part: Cotangent) -> None: ...
    def take(self, value: Value) -> Cotangent | None: ...
    def run(self) -> None: ...


MakeSweep = Callable[[Graph, Sequence[Activity], Collection[int]], Sweep]


class Seed(Value):
    """A placeholder for a cotangent that enters a region from outside."""

    __slots__ = ()


@attrs.frozen
class _Slot:
    """An operand whose cotangent the backward operation carries."""

    position: int
    has_mask: bool

    def parts(self, cotangent: Cotangent) -> list[Value]:
        return [cotangent.value, *([cotangent.mask] if self.has_mask else [])]

    def cotangent(self, parts: Iterator[Value]) -> Cotangent:
        return Cotangent(next(parts), next(parts) if self.has_mask else None, explicit=True)


@attrs.frozen(eq=False)
class _Tape:
    spec: TensorSpec  # Of what it holds.
    row: tuple[Size, ...]  # The index, in a loop.
    shape: Shape

    def _starts(self) -> list[Size]:
        return [*self.row, *[0] * len(self.spec.shape)]

    def write(self, tape: Value, value: Value) -> Value:
        if not self.row:
            return value
        return build.update_slice(tape, value.reshape((1, *value.shape)), self._starts())

    def read(self, tape: Value) -> Value:
        shape = (*[1] * len(self.row), *self.spec.shape)
        return build.slice_(tape, self._starts(), shape).reshape(self.spec.shape)


class Linearised:
    """A control operation that has been recorded again on `inputs`, with its tapes."""

    def __init__(
        self,
        op: Operation,
        inputs: Sequence[Value],
        operands: Sequence[Activity],
        wanted: Collection[int],
        make_sweep: MakeSweep,
    ) -> None:
        if op.name == WHILE:
            raise TraceError(
                "grad cannot differentiate a loop that ends on a condition, as a `while` or a "
                "`break` does; give it a fixed number of steps, and keep the values that have "
                f"converged with `if` or np.where\n  in {op.location}"
            )
        self._op, self._inputs, self._count = op, inputs, len(op.result_types)
        parameters, results = activity.across(op, operands)
        reached, finals = activity.useful_across(op, wanted)
        finals = {n for n in finals if results[n]}
        self._reached = {n for n in reached if parameters[n]}
        self._slots = [
            _Slot(n, Activity.MASKED in (parameters[n], *results[n : n + 1]))
            for n in sorted(self._reached | finals)
        ]
        self._arms = [
            _RegionDerivative(
                op,
                region,
                make_sweep(region, parameters, finals),
                self._slots,
                finals,
                self._reached,
            )
            for region in op.regions
        ]
        self._forward = self._record_forward()
        self.outputs = self._forward[: self._count]

    def _record_forward(self) -> Sequence[Value]:
        op, count = self._op, self._count
        tapes = [tape for arm in self._arms for tape in arm.tapes]
        with AtLocation(op.location.of_gradient()):
            empty = [control.unset(TensorSpec(tape.shape, tape.spec.dtype)) for tape in tapes]
            initial, arms = [*self._inputs[:count], *empty], []
            for arm in self._arms:
                start, parameters = next_serial(), [Value(value.spec) for value in initial]
                filled = dict(zip(tapes, parameters[count:], strict=True))
                finals, effects = arm.forward([*parameters[:count], *self._inputs[count:]], filled)
                arms.append(control.Arm(start, parameters, [*finals, *filled.values()], effects))
        return control.close(
            op.name, initial, arms, index=op.index, selector=self._selector(), location=op.location
        )

    def _selector(self) -> Value | None:
        return None if control.selector(self._op) is None else self._inputs[self._count]

    def pull_back(self, sweep: Sweep) -> None:
        """Turns the cotangents of the results into those of the operands.

        What a captured value has gathered so far is carried through, and added to in place.
        """
        op, count = self._op, self._count
        tapes = [tape for arm in self._arms for tape in arm.tapes]
        filled = dict(zip(tapes, self._forward[count:], strict=True))
        with AtLocation(where := op.location.of_gradient()):
            initial = []
            for slot in self._slots:
                value = (self.outputs if slot.position < count else self._inputs)[slot.position]
                initial += slot.parts(sweep.take(value) or accumulators.zero(value, with_mask=True))
            initial += [self.outputs[n] for n in self._arms[0].undone]
            arms = [
                control.trace_arm(initial, arm.backward(self._inputs, filled)) for arm in self._arms
            ]
            results = control.close(
                op.name, initial, arms, index=op.index, selector=self._selector(), location=where
            )
            parts = iter(_reversed(results) if op.name == FOR else results)
            for slot in self._slots:
                cotangent = slot.cotangent(parts)
                if slot.position in self._reached:
                    sweep.add(self._inputs[slot.position], cotangent)


def _reversed(results: Sequence[Value]) -> Sequence[Value]:
    """The results of the same loop with its steps in the opposite order."""
    loop = results[0].defining_op
    assert loop is not None and loop.index is not None
    mirrored = {loop.index: loop.index.count - 1 - loop.index.expr}
    return attrs.evolve(loop, regions=(substitute_sizes(loop.regions[0], mirrored),)).outputs  # type: ignore[arg-type]


class _RegionDerivative:
    """One region's forward and backward operations, and what passes between them."""

    def __init__(
        self,
        op: Operation,
        region: Graph,
        sweep: Sweep,
        slots: Sequence[_Slot],
        finals: Collection[int],
        reached: Collection[int],
    ) -> None:
        self._op, self._parameters = op, region.arguments
        self._forward, self._finals = sweep.operations, sweep.results
        self._seeds, self._cotangents = self._record_backward(sweep, slots, finals, reached)
        computed = {*self._parameters, *(value for each in self._forward for value in each.outputs)}
        backward, _ = toposort(self._cotangents, computed)
        needed = computed.intersection(value for each in backward for value in each.inputs)
        # A loop's backward pass has what it captures. A branch is given only what it needs, since a
        # loop around it would have to save that.
        lost = self._parameters[: len(self._finals)] if op.name == FOR else self._parameters
        self._changing = lost if op.name == FOR else []
        self._logs = self._cheap_logs() if op.name == FOR else {}
        cut = cheapest_cut(lost, needed, self._cost)
        self._logs = {value: log for value, log in self._logs.items() if value in cut}
        self.undone = [self._parameters.index(value) for value in self._logs]
        at_hand = self._logs if op.name == FOR else self._parameters
        self._saved = {value: self._tape(value.spec) for value in cut if value not in at_hand}
        self.tapes = [*self._saved.values()]
        self.tapes += [x for log in self._logs.values() for entry in log for x in entry.tapes]

    def _record_backward(
        self,
        sweep: Sweep,
        slots: Sequence[_Slot],
        finals: Collection[int],
        reached: Collection[int],
    ) -> tuple[list[Value], list[Value]]:
        """Placeholders for the slots' parts before the backward step, and their values after it."""
        seeds, given = list[Value](), []
        for slot in slots:
            parameter = self._parameters[n := slot.position]
            parts = [Seed(parameter.spec), Value(TensorSpec(parameter.shape, dtypes.BOOL))]
            given.append(slot.cotangent(iter(parts)))
            seeds += slot.parts(given[-1])
            if n in finals or n >= len(self._finals):
                sweep.add(self._finals[n] if n in finals else parameter, given[-1])
        sweep.run()
        results = []
        with AtLocation(self._op.location.of_gradient()):
            for slot, before in zip(slots, given, strict=True):
                parameter = self._parameters[slot.position]
                if self._op.name == FOR or slot.position in reached:
                    after = sweep.take(parameter) or accumulators.zero(parameter, with_mask=True)
                    results += slot.parts(after)
                else:
                    results += slot.parts(before)
        return seeds, results

    def _tape(self, spec: TensorSpec) -> _Tape:
        if (index := self._op.index) is None or self._op.name != FOR:
            return _Tape(spec, (), spec.shape)
        outer = set(bounds.loop_indices(*spec.shape, index.count)) - {index}
        room = (
            sizes.maximum(bounds.upper_bound(size, outer), 0)
            if index in sizes.symbols_of(size)
            else size
            for size in spec.shape
        )
        return _Tape(spec, (index.expr,), (sizes.maximum(index.count, 0), *room))

    def _bytes(self, tape: _Tape) -> float:
        """What it takes for each step. An array of a bound size cannot leave its region."""
        if self._op.index in sizes.symbols_of(*tape.shape):
            return math.inf
        elements = bounds.typical(sizes.product(tape.shape[len(tape.row) :]))
        return max(elements, 1) * tape.spec.dtype.itemsize

    def _log_cost(self, log: Sequence[_LogEntry]) -> float:
        return _UNDO_PENALTY * sum(self._bytes(tape) for entry in log for tape in entry.tapes)

    def _cost(self, value: Value) -> float:
        if value in self._logs:
            return self._log_cost(self._logs[value])
        return self._bytes(self._tape(value.spec))

    def _cheap_logs(self) -> dict[Value, list[_LogEntry]]:
        """The carried arrays that cost less to restore than to save, with their undo logs."""
        logs = {}
        for initial, final in zip(self._parameters, self._finals, strict=False):
            if (places := undo_logs.overwritten(final, initial)) is None:
                continue
            log = [
                _LogEntry(version, place, [self._tape(x.spec) for x in place.read(initial)])
                for version, place in places
            ]
            if self._log_cost(log) < self._bytes(self._tape(initial.spec)):
                logs[initial] = log
        return logs

    def forward(
        self, arguments: Sequence[Value], tapes: dict[_Tape, Value]
    ) -> tuple[list[Value], list[Value]]:
        """Records the region, and updates `tapes`. Gives its final values, and all the others."""
        copies = dict(zip(self._parameters, arguments, strict=True))
        entries = [entry for log in self._logs.values() for entry in log]

        def save(values: Sequence[Value]) -> None:
            for value in filter(self._saved.__contains__, values):
                tape = self._saved[value]
                tapes[tape] = tape.write(tapes[tape], copies[value])

        # Each is saved at once, before an update in place can overwrite it.
        save(self._parameters)
        for op in self._forward:
            inputs = tuple([copies[value] for value in op.inputs])
            for entry in (entry for entry in entries if entry.version.defining_op is op):
                place = entry.place
                if isinstance(place, Scattered):
                    place = attrs.evolve(place, indices=copies[place.indices])
                log = place.read(inputs[entry.version.index])
                for tape, value in zip(entry.tapes, log, strict=True):
                    tapes[tape] = tape.write(tapes[tape], value)
            copies.update(zip(op.outputs, op.with_inputs(inputs).outputs, strict=True))
            save(op.outputs)
        return [copies[value] for value in self._finals], list(copies.values())

    def backward(
        self, operands: Sequence[Value], tapes: dict[_Tape, Value]
    ) -> Callable[..., list[Value]]:
        """A function from what the backward operation carries to its next values."""

        def step(*carried: Value) -> list[Value]:
            pairs = zip(self._parameters, operands, strict=True)
            known = dict(list(pairs)[len(self._changing) :])
            known.update(zip(self._seeds, carried, strict=False))
            known.update((value, tape.read(tapes[tape])) for value, tape in self._saved.items())
            arrays = carried[len(self._seeds) :]
            for (initial, log), array in zip(self._logs.items(), arrays, strict=True):
                for entry in reversed(log):
                    array = entry.place.restore(array, [x.read(tapes[x]) for x in entry.tapes])
                known[initial] = array.reshape(initial.shape)
            for op in toposort(self._cotangents, known)[0]:
                copies = op.with_inputs(tuple([known[value] for value in op.inputs])).outputs
                for value, copy in zip(op.outputs, copies, strict=True):
                    known.setdefault(value, copy)
            return [known[value] for value in (*self._cotangents, *self._logs)]

        return step


@attrs.frozen
class _LogEntry:
    """A part of an undo log: the place in which `version` differs from the one before it."""

    version: Value
    place: Place
    tapes: Sequence[_Tape]
