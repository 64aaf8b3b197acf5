"""Turns a finished trace into a graph, and into the code of a warm call around it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import attrs
import numpy as np

from fusion_mlir.compiler.plans import Plan
from fusion_mlir.errors import FailedAssertion, RaisedError
from fusion_mlir.ir import build, checks, sizes, updates
from fusion_mlir.ir.data_sizes import SizeScope
from fusion_mlir.ir.graph import Graph, collect, toposort
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.substitution import with_short_indices
from fusion_mlir.ir.values import Value
from fusion_mlir.runtime.staging import changed_elements
from fusion_mlir.tensor import stream
from fusion_mlir.tensor.donation import buffer_of, call_with_tensors
from fusion_mlir.tensor.tensor import Tensor
from fusion_mlir.tracing import messages
from fusion_mlir.tracing.arrays import ArrayInput
from fusion_mlir.tracing.attempts import NotCompiled
from fusion_mlir.tracing.python_arithmetic import TOO_WIDE
from fusion_mlir.tracing.results import Builder
from fusion_mlir.tracing.trace import Trace

Replay = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_DATA_ERRORS = (IndexError, ArithmeticError, TypeError, ValueError, FailedAssertion, RaisedError)
# With these a function could tell an array's byte order, which kernels do not keep.
_SHOW_BYTE_ORDER = frozenset(("view", "byteorder", "isnative", "newbyteorder", "str"))
# Whether these give their very argument depends on its layout.
_MAY_COPY = frozenset(("asarray", "ascontiguousarray", "asfortranarray"))


class TraceFinalizer:
    """What is left to do once the function has returned: the graph, and the Python around it."""

    def __init__(
        self, trace: Trace, result: Any, assumed: Iterable[Guard], scope: SizeScope
    ) -> None:
        self.trace, self.program, self.outputs = trace, trace.program, trace.outputs
        trace.flow.require_innermost(None)
        builder = Builder(trace, trace.outputs, trace.deferred_text)
        changes = trace.changes()
        returned = builder.build(result)
        for mirror, made in changes.items():
            builder.change(mirror.variable, made)
        self._written = trace.arrays.written()
        self._has_effects = bool(changes or trace.messages or self.program.can_rewind)
        self._refuse_what_would_differ(changed=bool(changes or self._written))
        trace.guard_distinct()
        trace.unchanging.guard(self.program, trace.features)
        # These may fail, and change nothing of the caller's.
        self._computing = [x for each in trace.snapshots for x in (*each.arrays(), *each.lines)]
        arrays = builder.arrays()
        self._in_place = list(filter(_is_written_in_place, self._written))
        self._assigned = [
            f"({slot.variable}, {self.outputs.add(slot.tensor._value)})"
            for slot in self._written
            if slot not in self._in_place
        ]
        self._finishing = [*trace.messages, *arrays, *builder.lines]
        self._finishing.append(f"return {returned}")
        self._checks = [self.outputs.add(value) for value in self._unused_checks()]
        self._finished = scope.finish(
            {f"out{n}": value for n, value in enumerate(self.outputs.values)},
            {slot.variable: slot.tensor._value for slot in self._in_place},
        )
        trace.arrays.note_fixed_integers()
        assumed = list(assumed)
        for guard in assumed:
            sides = self.program.size(guard.left), self.program.size(guard.right)
            self.program.guard(
                f" {guard.relation} ".join(sides), "a relation between sizes changed"
            )
        self._inputs = self._needed_inputs()
        self.graph = self._graph(assumed) if self._roots else None

    @property
    def _roots(self) -> list[Value]:
        results, writes, effects, _ = self._finished
        return [*results.values(), *writes.values(), *effects]

    def _refuse_what_would_differ(self, *, changed: bool) -> None:
        trace = self.trace
        if changed and any(builder.shows_objects for builder in trace.snapshots):
            raise NotCompiled("it prints an object and changes state", "print the attributes")
        characters = {each for builder in trace.snapshots for each in builder.characters}
        for callee, file in trace.destinations:
            messages.guard_delivery(trace, callee, file, characters)
        for slot in trace.arrays.slots:
            if trace.features.compares_identity:
                trace.arrays.guard_layout(slot.real, slot.variable, slot.label)
                if slot.tensor._storage._may_alias and _MAY_COPY & trace.features.attributes:
                    raise NotCompiled(f"`is` may depend on the layout of {slot.label}", "copy it")
            if slot.tensor._chain:
                raise NotCompiled(f"it sets the shape of {slot.label}", "use reshape")
            if not slot.real.dtype.isnative and _SHOW_BYTE_ORDER & trace.features.attributes:
                raise NotCompiled(f"{slot.label} has another byte order", "convert it with astype")

    def _unused_checks(self) -> list[Value]:
        """An empty slice of each result that nothing uses, if making it checks an index."""
        written = (slot.tensor._value for slot in self._in_place)
        used = set(toposort([*self.outputs.values, *written])[0])
        unused = (op for op in toposort(self.trace.values)[0] if op not in used)
        checked = [op.outputs[0] for op in unused if checks.checks_in(op)]
        return [build.narrow(value.reshape([value.size]), 0, 0, 0) for value in checked]

    def _needed_inputs(self) -> list[ArrayInput]:
        """Those that the outputs read, and those that give a symbolic size its value."""
        read = set(toposort(self._roots)[1])
        return [
            slot
            for slot in self.trace.arrays.slots
            if slot in self._in_place
            or (
                slot.initial.defining_op is None
                and slot.initial.data is None
                and (slot.initial in read or sizes.symbols_of(*slot.initial.shape))
            )
        ]

    def _graph(self, assumed: list[Guard]) -> Graph:
        inputs = {f"in{n}": slot.initial for n, slot in enumerate(self._inputs)}
        results, finals, effects, padding = self._finished
        names = {value: name for name, value in inputs.items()}
        writes = {names[slot.initial]: finals[slot.variable] for slot in self._in_place}
        graph = collect(inputs, results, writes=writes, effects=effects, padding=padding)
        graph = with_short_indices(graph)
        # An integer that only counted a loop's steps must not tell equal graphs apart.
        used = set(graph.symbols)
        relevant = (g for g in assumed if sizes.symbols_of(g.left, g.right) <= used)
        return attrs.evolve(graph, assumed=tuple(relevant))

    def replay(self, plan: Plan | None, plain: Callable[..., Any] | None) -> Replay:
        """There is no plan where the function made no array.

        `plain` makes a call that failed again in Python, given the error's text and the arguments.
        """
        lines = self._computing if plan is None else [*self._call(plan), *self._computing]
        flow = self.trace.flow
        backups, undo = self._backups()
        is_inexact = flow.raises or (
            flow.has_python_numbers and (not backups or self._may_outgrow_int64())
        )
        if (
            lines
            and plain
            and (self._has_effects or self.trace.features.handles_errors or is_inexact)
        ):
            # An error that the data causes has to meet the handlers, and follow the effects.
            rerun = self.program.rewound(self.program.call(plain, "failure", "args", "kwargs"))
            self._finishing.insert(0, f"if failure is not None: {undo}return {rerun}")
            indented = (f"    {line}" for line in (*lines, "failure = None"))
            lines = [
                *backups,
                "try:",
                *indented,
                f"except {self.program.constant(_DATA_ERRORS)} as error: failure = str(error)",
            ]
        return self.program.define([*lines, *self._finishing])

    def _may_outgrow_int64(self) -> bool:
        """Python would go on there, so it is worth saving the arrays that the call writes."""
        operations = () if self.graph is None else self.graph.walk()
        return any(op.name == "check" and op.attributes["message"] == TOO_WIDE for op in operations)

    def _backups(self) -> tuple[list[str], str]:
        """Code that saves and restores the written arrays, if an error can follow a write."""
        if not self._written or self.graph is None:
            return [], ""
        checked = list(filter(checks.is_checked, self.graph.walk()))
        if not self.trace.may_fail_late and checked == checks.independent_checks(self.graph):
            return [], ""
        arrays = ", ".join(slot.variable for slot in self._written)
        return [
            f"backups = [(x, x.copy()) for x in [{arrays}]]"
        ], f"{self.program.call(_restore, 'backups')}; "

    def _call(self, plan: Plan) -> list[str]:
        """The lines that run the plan, and leave its results in `out`."""
        assert self.graph is not None
        program, trace, bound = self.program, self.trace, plan.bind(self.graph.constants)
        writes_tensor = any(map(_is_tensor, self._written))
        inputs = [
            program.call(buffer_of, slot.variable)
            if _is_tensor(slot) and not writes_tensor
            else slot.variable
            for slot in self._inputs
        ]
        scalars = [
            f"{name!r}: {variable}"
            for (variable, _), name in program.scalar_names().items()
            if name in self.graph.scalars
        ]
        scalars += [f"{name!r}: {program.symbols[name]}" for name in trace.arrays.free_symbols]
        arguments = f"[{', '.join(inputs)}]", f"{{{', '.join(scalars)}}}"
        if not trace.has_tensor_arguments and not writes_tensor:
            return [f"out = {program.call(bound.arrays, *arguments)}"]
        wrap = _as_tensors if trace.has_tensor_arguments else _as_arrays
        if writes_tensor:
            given = program.constant(bound), *arguments, f"[{', '.join(self._assigned)}]"
            call = program.call(call_with_tensors, *given, repr(self._checks))
            return [f"out = {program.call(wrap, call)}"]
        return [
            f"buffers = {program.call(bound, *arguments)}",
            *(f"buffers[{position}].check()" for position in self._checks),
            f"out = {program.call(wrap, 'buffers')}",
        ]


def _is_written_in_place(slot: ArrayInput) -> bool:
    """A Tensor that changes in large parts is quicker to compute anew, and to rebind."""
    if not _is_tensor(slot):
        return True
    chain = updates.chain_of(slot.tensor._value, slot.initial)
    return chain is not None and updates.is_sparse(chain, any_whole=True)


def _restore(backups: Iterable[tuple[Any, Any]]) -> None:
    for array, saved in backups:
        if isinstance(array, Tensor):
            array[...] = saved
        else:
            np.copyto(array, saved, where=changed_elements(saved, array))


def _is_tensor(slot: ArrayInput) -> bool:
    return isinstance(slot.real, Tensor)


def _as_tensors(buffers: Iterable[Any]) -> list[Tensor]:
    return [Tensor._of(stream.leaf(buffer), buffer.device) for buffer in buffers]


def _as_arrays(buffers: Iterable[Any]) -> list[Any]:
    return [np.array(buffer.numpy()) for buffer in buffers]
