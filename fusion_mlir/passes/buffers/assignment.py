"""Gives each value of a fused function its memory, and decides which kernels work in place.

A chain of updates shares one buffer wherever each earlier version is dead. The chain that ends in a
result lives in that result's memory, and the chain of a written input in the caller's own. Where a
version is still needed after it has been overwritten, a copy is inserted.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import attrs

from fusion_mlir.ir import control
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.values import WHILE, Operation, Value
from fusion_mlir.kernels.choice import PORTABLE
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers import in_place
from fusion_mlir.passes.buffers.routines import Routines
from fusion_mlir.passes.buffers.steps import BufferizedFunction, ControlStep, RoutineCall, Step


def assign_buffers(graph: Graph, routines: Routines) -> BufferizedFunction:
    """`graph` holds only calls of kernels, loops, branches, scalars and reshapes."""
    arguments = [MemRef(f"%{n}", x.dtype, x.size) for n, x in graph.parameters + graph.weights]
    scalars = {name: MemRef(f"%{name}", x, 1, "scalar") for name, x in graph.scalars.items()}
    return _BufferAssignment(graph, arguments, scalars, routines, itertools.count()).run()


def _root(value: Value) -> Value:
    """A reshape between kernels only gives a buffer another name."""
    while (op := value.defining_op) is not None and op.name == "reshape":
        [value] = op.inputs
    return value


def _is_portable(call: Operation) -> bool:
    return bool(call.regions[0].attributes.get("schedule") == PORTABLE)


class _BufferAssignment:
    """For a function, or for a region, which is given its operation's memory."""

    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[MemRef],
        scalars: Mapping[str, MemRef],
        routines: Routines,
        temporaries: Iterator[int],
    ) -> None:
        self._graph, self._routines = graph, routines
        self._scalars, self._temporaries = scalars, temporaries
        self._calls = [op for op in graph.operations if op.regions]
        self._positions = {call: position for position, call in enumerate(self._calls)}
        self._last_use = {_root(v): n for n, call in enumerate(self._calls) for v in call.inputs}
        self._last_use |= dict.fromkeys(map(_root, graph.returned), len(self._calls))
        self._memory = dict(zip(graph.arguments, arguments, strict=True))
        self._initial = dict(self._memory)
        self._written = {self._initial[dict(graph.parameters)[name]] for name, _ in graph.writes}
        for op in graph.operations:
            if op.name == "scalar":
                self._memory[op.outputs[0]] = scalars[op.attributes["name"]]
        self._homes: dict[Value, MemRef] = {}  # For the values that must lie in given memory.
        self._emitted: list[Step] = []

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
            (self._emit_control if call.is_control else self._emit)(call)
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
        if call.is_control:
            return _root(call.inputs[value.index])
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
        if call.is_control or _is_portable(call) or not self._dies_in(parameter, call):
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

    def _emit_control(self, op: Operation) -> None:
        carried = []
        for value in op.outputs:
            base, home = _root(op.inputs[value.index]), self._homes.get(value)
            if home is None:
                is_dead = self._is_dead_temporary(base, op)
                home = self._memory[base] if is_dead else self._temporary(value)
            if not self._holds(base, home):
                self._copy(base, home)
            elif self._memory[base] is home and not self._dies_in(base, op):
                self._snapshot(base)
            carried.append(home)
        captured = [self._stored(_root(value)) for value in op.inputs[len(carried) :]]
        context = [*carried, *captured], self._scalars, self._routines, self._temporaries
        bodies = [_BufferAssignment(region, *context).run().steps for region in op.regions]
        decider = captured[0] if control.selector(op) is not None else None
        decider = carried[0] if op.name == WHILE else decider
        is_parallel = "parallel" in op.attributes
        self._emitted.append(
            ControlStep(op.name, op.index, decider, bodies, op.location, is_parallel)
        )
        self._memory.update(zip(op.outputs, carried, strict=True))

    def _stored(self, value: Value) -> MemRef:
        """The value's memory; for a launch constant, a copy."""
        if (memory := self._memory[value]).space == "scalar":
            self._copy(value, memory := self._temporary(value))
        return memory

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
