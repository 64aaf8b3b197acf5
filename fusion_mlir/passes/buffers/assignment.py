"""Gives each value of a fused function its memory, and decides which kernels work in place.

A chain of updates shares one buffer wherever each earlier version is dead. The chain that ends in a
result lives in that result's memory, and the chain of a written input in the caller's own. Where a
version is still needed after it has been overwritten, a copy is inserted.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.sizes import Symbol, symbols_of
from fusion_mlir.ir.values import CALL, Operation, Value
from fusion_mlir.kernels import schedules
from fusion_mlir.kernels.choice import PORTABLE
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers import in_place
from fusion_mlir.passes.fusion.outlining import Unfolded, kernels_of
from fusion_mlir.targets import Target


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
class BufferizedFunction:
    """A function as calls over memory. Memory that is not listed here is a temporary."""

    parameters: Sequence[MemRef]
    weights: Sequence[MemRef]
    scalars: Mapping[str, MemRef]
    results: Sequence[MemRef]
    written: Sequence[MemRef]  # Those of `parameters` that it updates.
    overwritten: Sequence[MemRef]  # Those of `written` in which it replaces every element.
    calls: Sequence[RoutineCall]


class Routines:
    """The routines of one module, which its functions share."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._unfolded: dict[tuple[int, tuple[int, ...]], Unfolded] = {}
        self._routines: dict[object, Routine] = {}

    def unfolded(self, call: Operation) -> Unfolded:
        [function] = call.regions
        scalars = tuple(n for n, value in enumerate(call.inputs) if _is_scalar(value))
        if (key := (id(function), scalars)) not in self._unfolded:
            self._unfolded[key] = kernels_of(function, scalars)
        return self._unfolded[key]

    def specialised(self, call: Operation, aliases: Mapping[MemRef, MemRef]) -> Routine:
        """The callee, with each result in `aliases` stored into that operand."""
        unfolded = self.unfolded(call)
        if (key := (id(unfolded), *aliases.items())) not in self._routines:
            [function] = call.regions
            stages = self._stages(function.attributes["schedule"], unfolded.kernels, aliases)
            results = [aliases.get(result, result) for result in unfolded.results]
            name = call.attributes["callee"]
            self._routines[key] = Routine(
                name, unfolded.operands, results, stages, function.symbols
            )
        return self._routines[key]

    def _stages(
        self, schedule: str, kernels: Sequence[Kernel], aliases: Mapping[MemRef, MemRef]
    ) -> list[Stage]:
        if schedule == PORTABLE or len(kernels) != 2:
            return [
                Stage(
                    schedule,
                    [in_place.redirected(k, aliases) for k in kernels] if aliases else kernels,
                )
            ]
        *before, update = kernels
        for result, base in aliases.items():
            before = []
            is_safe = schedule == "map" and in_place.reads_only_where_it_stores(
                update, base, result
            )
            if base in update.reads and not is_safe:
                *before, update = in_place.read_before_written(update, base)
                schedule = schedules.best(update, self.target)
            update = in_place.redirected(update, aliases)
        first = [Stage(schedules.best(kernel, self.target), [kernel]) for kernel in before]
        return [*first, Stage(schedule, [update])]

    def copy(self, source: MemRef, target: MemRef, location: Location) -> RoutineCall:
        if (key := (source.dtype, source.size)) not in self._routines:
            operand, result = (MemRef(name, source.dtype, source.size) for name in ("in0", "out0"))
            stage = Stage(
                "map", [in_place.copy_kernel(operand, result)] if source.size != 0 else []
            )
            symbols = sorted(symbols_of(source.size), key=lambda symbol: symbol.name)
            self._routines[key] = Routine("copy", [operand], [result], [stage], symbols)
        routine = self._routines[key]
        formal = (*routine.operands, *routine.results)
        return RoutineCall(routine, dict(zip(formal, (source, target), strict=True)), location)


def assign_buffers(graph: Graph, routines: Routines) -> BufferizedFunction:
    """`graph` holds only calls of kernels, scalars and reshapes."""
    return _BufferAssignment(graph, routines).run()


def _is_scalar(value: Value) -> bool:
    return value.defining_op is not None and value.defining_op.name == "scalar"


def _root(value: Value) -> Value:
    """A reshape between kernels only gives a buffer another name."""
    while (op := value.defining_op) is not None and op.name == "reshape":
        [value] = op.inputs
    return value


def _is_portable(call: Operation) -> bool:
    return bool(call.regions[0].attributes["schedule"] == PORTABLE)


class _BufferAssignment:
    def __init__(self, graph: Graph, routines: Routines) -> None:
        self._graph, self._routines = graph, routines
        self._calls = [op for op in graph.operations if op.name == CALL]
        self._positions = {call: position for position, call in enumerate(self._calls)}
        self._last_use = {_root(v): n for n, call in enumerate(self._calls) for v in call.inputs}
        self._last_use |= dict.fromkeys(map(_root, graph.returned), len(self._calls))
        self._memory = {
            value: MemRef(f"%{name}", value.dtype, value.size)
            for name, value in graph.parameters + graph.weights
        }
        self._initial = dict(self._memory)
        self._written = {self._initial[dict(graph.parameters)[name]] for name, _ in graph.writes}
        self._scalars: dict[str, MemRef] = {}
        for op in graph.operations:
            if op.name == "scalar":
                name, dtype = op.attributes["name"], op.attributes["dtype"]
                scalar = MemRef(f"%{name}", dtype, 1, "scalar")
                self._memory[op.outputs[0]] = self._scalars.setdefault(name, scalar)
        self._temporaries = itertools.count()
        self._homes: dict[
            Value, MemRef
        ] = {}  # For the values that must lie in the caller's memory.
        self._emitted: list[RoutineCall] = []

    def run(self) -> BufferizedFunction:
        graph = self._graph
        parameters = [self._memory[value] for _, value in graph.parameters]
        weights = [self._memory[value] for _, value in graph.weights]
        inputs = dict(graph.parameters)
        finals = {inputs[name]: _root(value) for name, value in graph.writes}
        written = {self._memory[value]: final for value, final in finals.items()}
        overwritten = [self._memory[v] for v, final in finals.items() if self._donate(v, final)]
        results = {
            MemRef(f"%{name}", value.dtype, value.size): _root(value)
            for name, value in graph.results
        }
        for memory, value in results.items():
            self._claim(self._dead_chain(value), memory)
        for call in self._calls:
            self._emit(call)
        # An input is overwritten last, since what is copied may be its initial value.
        for memory, value in results.items():
            self._copy(value, memory)
        for memory, value in written.items():
            if self._memory[value] in written and self._memory[value] is not memory:
                self._snapshot(value)
        for memory, value in written.items():
            self._copy(value, memory)
        return BufferizedFunction(
            parameters, weights, self._scalars, [*results], [*written], overwritten, self._emitted
        )

    def _base(self, value: Value) -> Value | None:
        """The value that `value` is an update of."""
        if (call := value.defining_op) not in self._positions or call is None:
            return None
        unfolded = self._routines.unfolded(call)
        operand = in_place.updated_operand(unfolded.kernels)
        return None if operand is None else _root(call.inputs[unfolded.operands.index(operand)])

    def _dies_in(self, value: Value, call: Operation) -> bool:
        uses = sum(_root(operand) is value for operand in call.inputs)
        return self._last_use.get(value, -1) <= self._positions[call] and uses <= 1

    def _dead_chain(self, value: Value) -> list[Value]:
        """`value`, and back from it each intermediate that it can be updated from in place."""
        chain = []
        while (call := value.defining_op) in self._positions and value not in self._homes:
            chain.append(value)
            base = self._base(value)
            assert call is not None
            if base is None or _is_portable(call) or not self._dies_in(base, call):
                break
            value = base
        return chain

    def _claim(self, values: Sequence[Value], memory: MemRef) -> None:
        self._homes.update(dict.fromkeys(values, memory))

    def _donate(self, parameter: Value, final: Value) -> bool:
        """Puts what it can of an input's history in that input. True if it is all overwritten."""
        chain = [final]
        while (base := self._base(chain[-1])) is not None:
            chain.append(base)
        memory = self._memory[parameter]
        if chain[-1] is parameter:
            links = [value.defining_op for value in chain[:-1]]
            if not any(link is not None and _is_portable(link) for link in links):
                self._claim(chain[:-1], memory)
            return False
        chain = self._dead_chain(final)
        if chain and self._can_overwrite(chain[-1], parameter):
            self._claim(chain, memory)
        return True

    def _can_overwrite(self, value: Value, parameter: Value) -> bool:
        call = value.defining_op
        assert call is not None
        if _is_portable(call) or not self._dies_in(parameter, call):
            return False
        unfolded = self._routines.unfolded(call)
        read = [n for n, operand in enumerate(call.inputs) if _root(operand) is parameter]
        if not read:
            return True
        if call.regions[0].attributes["schedule"] != "map" or len(unfolded.kernels) != 1:
            return False
        [kernel], operand = unfolded.kernels, unfolded.operands[read[0]]
        result = unfolded.results[value.index]
        is_plain = not kernel.reduction_axes
        return is_plain and in_place.reads_only_where_it_stores(kernel, operand, result)

    def _temporary(self, value: Value) -> MemRef:
        return MemRef(f"%temporary{next(self._temporaries)}", value.dtype, value.size)

    def _copy(self, value: Value, target: MemRef) -> None:
        if (source := self._memory[value]) is not target:
            location = value.defining_op.location if value.defining_op else Location("copy")
            copy = self._routines.copy(source, target, location)
            self._emitted.append(attrs.evolve(copy, source=value))

    def _snapshot(self, value: Value) -> None:
        """Moves a value out of the memory of a written input, for its later readers."""
        self._copy(value, temporary := self._temporary(value))
        self._memory[value] = temporary

    def _emit(self, call: Operation) -> None:
        unfolded, roots = self._routines.unfolded(call), [_root(value) for value in call.inputs]
        if _is_portable(call):  # IREE cannot order its own kernels against updates in place.
            for value in roots:
                if self._memory[value] in self._written:
                    self._snapshot(value)
        operands = [self._memory[value] for value in roots]
        base = None if _is_portable(call) else self._base(call.outputs[0])
        aliases: dict[MemRef, MemRef] = {}
        for value, result in zip(call.outputs, unfolded.results, strict=True):
            home = self._homes.get(value)
            if home is None and base is not None and self._is_dead_temporary(base, call):
                home = self._memory[base]
            if base is not None and home is not None and self._holds(base, home):
                operand = in_place.updated_operand(unfolded.kernels)
                assert operand is not None
                aliases[result] = operand
                self._take_over(call, base, home, operands, unfolded.operands.index(operand))
            elif home in operands:
                aliases[result] = unfolded.operands[operands.index(home)]
            self._memory[value] = home or self._temporary(value)
        routine = self._routines.specialised(call, aliases)
        memory = [*operands, *(self._memory[value] for value in call.outputs)]
        arguments = dict(zip((*routine.operands, *routine.results), memory, strict=True))
        self._emitted.append(RoutineCall(routine, arguments, call.location, call))

    def _is_dead_temporary(self, value: Value, call: Operation) -> bool:
        is_temporary = value.defining_op in self._positions and value not in self._homes
        return is_temporary and self._dies_in(value, call)

    def _holds(self, base: Value, home: MemRef) -> bool:
        """Whether `home` holds the base of the update, even if a snapshot does too."""
        return home in (self._initial.get(base), self._homes.get(base), self._memory[base])

    def _take_over(
        self, call: Operation, base: Value, home: MemRef, operands: list[MemRef], position: int
    ) -> None:
        """Prepares the update of `base` in `home`. Any other reader of it gets a snapshot."""
        if self._memory[base] is home and not self._dies_in(base, call):
            self._snapshot(base)
            operands[:] = [self._memory[_root(value)] for value in call.inputs]
        operands[position] = home
