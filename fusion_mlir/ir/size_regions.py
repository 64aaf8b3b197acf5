"""Moves the operations that use a size from data into the region of a `bind_size`.

A region starts where its size was bound, and ends after its last use, so sizes that are used one
after another do not nest. Updates that follow at once join it: they finish a write to a view.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import attrs

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import checks, control, sizes
from fusion_mlir.ir.graph import ancestors
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.primitives import VIEWS
from fusion_mlir.ir.sizes import LoopIndex, Symbol
from fusion_mlir.ir.substitution import with_index
from fusion_mlir.ir.updates import BIJECTIVE_VIEWS, UPDATES, base_of
from fusion_mlir.ir.values import BIND_SIZE, Operation, Value, next_serial

# These cost nothing where they are read, so each region makes its own.
_FREE = (*VIEWS, "constant", "size", "iota")


@attrs.frozen(eq=False)
class SizeBinding:
    serial: int  # It precedes that of every operation that uses the size.
    number: Value
    index: LoopIndex
    location: Location
    limit: LoopIndex | None = None  # The index with a lower count, which replaces it in the end.


class _Region(NamedTuple):
    """One that is being recorded."""

    binding: SizeBinding
    start: int
    number: Value
    defined: list[Value]  # The originals of what it has computed.
    checked: list[Value]


def enclose(
    start: int,
    bindings: Sequence[SizeBinding],
    finals: Sequence[Value],
    effects: Sequence[Value],
    anchors: Mapping[Operation, int],
) -> tuple[list[Value], list[Value]]:
    """Records again what follows the first binding. `start` precedes all of the block.

    An operation in `anchors` moves up, to follow the one with that serial.
    """
    return _Enclosure(start, bindings, anchors).run(finals, effects)


def _is_update(value: Value) -> bool:
    op = value.defining_op
    while op is not None and op.name in BIJECTIVE_VIEWS:
        op = op.inputs[0].defining_op
    return op is not None and (op.is_control or op.name in UPDATES)


class _Enclosure:
    def __init__(
        self, start: int, bindings: Sequence[SizeBinding], anchors: Mapping[Operation, int]
    ) -> None:
        self._start, self._anchors = start, anchors
        self._bindings: dict[Symbol, SizeBinding] = {each.index: each for each in bindings}
        self._pinned: set[Operation | None] = set()  # Free, but a final value that needs a size.
        self._copies: dict[Value, Value] = {}
        self._free_copies: dict[Value, Value] = {}
        self._last_use: dict[Value | SizeBinding, float] = {}
        self._open: list[_Region] = []
        self._checked: list[Value] = []

    def run(
        self, finals: Sequence[Value], effects: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        for final in finals:
            if escaping := sizes.symbols_of(*final.shape) & self._bindings.keys():
                where = self._bindings[next(iter(escaping))].location
                raise TraceError(
                    "an array whose size depends on the data outlives its loop step or branch; "
                    f"write it into an array of a fixed size\n  in {where}"
                )
        self._pinned = {
            final.defining_op
            for final in finals
            if any(isinstance(each, SizeBinding) for each in self._sources([final]))
        }
        checked = [op.outputs[0] for op in ancestors(effects, self._start) if checks.checks_in(op)]
        steps = self._steps([*finals, *checked])
        if not any(isinstance(step, SizeBinding) for step in steps):
            return list(finals), checked
        first = next(n for n, step in enumerate(steps) if isinstance(step, SizeBinding))
        for position, step in enumerate(steps):
            self._last_use.update(dict.fromkeys(self._needs(step), position))
        self._last_use.update(dict.fromkeys(self._sources(finals), math.inf))
        for position, step in enumerate(steps):
            if isinstance(step, SizeBinding) or step.name not in (*UPDATES, *BIJECTIVE_VIEWS):
                while self._open and self._last_use[self._open[-1].binding] < position:
                    self._end(position)
            if isinstance(step, SizeBinding):
                self._begin(step)
            else:
                self._add(step, is_copied=position > first)
        while self._open:
            self._end(len(steps))
        return list(map(self._copy_of, finals)), self._checked

    def _is_own(self, op: Operation) -> bool:
        return op.serial > self._start and op.name != "scalar"

    def _is_free(self, op: Operation) -> bool:
        """A view within a chain of updates stays in it, so that the chain works in place."""
        if not self._is_own(op) or op.name not in _FREE or op in self._pinned:
            return False
        return op.name not in BIJECTIVE_VIEWS or not _is_update(op.inputs[0])

    def _bindings_in(self, op: Operation) -> list[SizeBinding]:
        shapes = (size for value in op.inputs for size in value.shape)
        used = op.symbols | sizes.symbols_of(*shapes)
        return [self._bindings[symbol] for symbol in used & self._bindings.keys()]

    def _sources(self, values: Iterable[Value]) -> list[Value | SizeBinding]:
        """The values, with what they are made of in place of the free ones."""
        found: list[Value | SizeBinding] = []
        for value in values:
            while (op := value.defining_op) is not None and self._is_free(op):
                found += self._bindings_in(op)
                if not op.inputs:
                    break
                [value] = op.inputs
            else:
                found.append(value)
        return found

    def _needs(self, step: Operation | SizeBinding) -> list[Value | SizeBinding]:
        if isinstance(step, Operation):
            return [*self._sources(step.inputs), *self._bindings_in(step)]
        outer = sizes.symbols_of(step.index.count) & self._bindings.keys()
        return [*self._sources([step.number]), *map(self._bindings.__getitem__, outer)]

    def _steps(self, roots: Sequence[Value]) -> list[Operation | SizeBinding]:
        """The operations that are not free and the bindings which `roots` need, in order."""
        found: dict[Operation | SizeBinding, tuple[int, int]] = {}
        pending = self._sources(roots)
        while pending:
            needed = pending.pop()
            step = needed if isinstance(needed, SizeBinding) else needed.defining_op
            if step is None or step in found:
                continue
            if isinstance(step, SizeBinding):
                found[step] = step.serial, step.serial
            elif self._is_own(step):
                found[step] = self._anchors.get(step, step.serial), step.serial
            else:
                continue
            pending += self._needs(step)
        return sorted(found, key=found.__getitem__)

    def _copy_of(self, value: Value) -> Value:
        chain = []
        while (op := value.defining_op) and self._is_free(op) and value not in self._free_copies:
            chain.append((value, op))
            if not op.inputs:
                break
            [value] = op.inputs
        copy = self._free_copies.get(value, self._copies.get(value, value))
        for original, op in reversed(chain):
            [copy] = op.with_inputs((copy,) * len(op.inputs)).outputs
            self._free_copies[original] = copy
        return copy

    def _add(self, op: Operation, *, is_copied: bool) -> None:
        outputs = op.outputs
        if is_copied:
            outputs = op.with_inputs(tuple(map(self._copy_of, op.inputs))).outputs
        self._define(op.outputs, outputs, outputs[:1] if checks.checks_in(op) else ())

    def _define(
        self, originals: Sequence[Value], copies: Sequence[Value], checked: Sequence[Value]
    ) -> None:
        self._copies.update(zip(originals, copies, strict=False))
        (self._open[-1].checked if self._open else self._checked).extend(checked)
        if self._open:
            self._open[-1].defined.extend(originals)

    def _begin(self, binding: SizeBinding) -> None:
        if len(self._open) >= control.MAX_NESTING:
            raise TraceError(
                f"more than {control.MAX_NESTING} sizes that depend on the data are in use at once"
                f"\n  in {binding.location}"
            )
        number = self._copy_of(binding.number)
        self._open.append(_Region(binding, next_serial(), number, [], []))
        self._free_copies.clear()

    def _end(self, position: int) -> None:
        region = self._open.pop()
        # Of two versions of one array, the later is the one to update in place.
        live = [v for v in reversed(region.defined) if self._last_use.get(v, -1) >= position]
        finals = [self._copies[value] for value in live] or [region.number]
        pairs = [(_initial(final, region.start), final.spec) for final in finals]
        parameters = [Value(spec) if base is None else base for base, spec in pairs]
        operands = [control.unset(spec) if base is None else base for base, spec in pairs]
        results = control.close(
            BIND_SIZE, operands, [control.Arm(region.start, parameters, finals, region.checked)],
            index=region.binding.index, selector=region.number, location=region.binding.location,
        )  # fmt: skip
        if (limit := region.binding.limit) is not None and (op := results[0].defining_op):
            results = with_index(op, limit).outputs
        self._define(live[::-1], results[: len(live)][::-1], results[:1] if region.checked else ())
        self._free_copies.clear()


def _initial(final: Value, start: int) -> Value | None:
    """The array of which `final` is an update, if that is a constant or older than `start`."""
    value = final
    while (op := value.defining_op) is not None and op.serial > start:
        if op.name == "broadcast" and _is_constant(value):
            break
        if not (op.is_control or op.name in (*UPDATES, *BIJECTIVE_VIEWS)):
            return None
        value = op.inputs[value.index] if op.is_control else base_of(op)
    return value if value.spec == final.spec and value.shape else None


def _is_constant(value: Value) -> bool:
    while (op := value.defining_op) is not None and op.name in ("broadcast", "reshape"):
        [value] = op.inputs
    return op is not None and op.name == "constant"
