"""Turns a finished trace into the code of a warm call: run the plan, then return and store."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from fusion_mlir.compiler.plans import Plan
from fusion_mlir.errors import TraceError
from fusion_mlir.ir import sizes
from fusion_mlir.ir.graph import collect, toposort
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.values import Value
from fusion_mlir.tensor import stream
from fusion_mlir.tensor.tensor import Tensor, as_value
from fusion_mlir.tracing import numbers, proxies
from fusion_mlir.tracing.arrays import ArrayInput, buffer_of
from fusion_mlir.tracing.containers import ContainerProxy, same_items
from fusion_mlir.tracing.proxies import Assignment, Made
from fusion_mlir.tracing.sequences import Indices
from fusion_mlir.tracing.trace import CONSTANTS, Trace, tracing


@attrs.frozen
class Replay:
    """`warm(args, kwargs)` checks the guards first; `first()` finishes the traced call itself."""

    warm: Callable[..., Any]
    first: Callable[[], Any]


class TraceFinalizer:
    """What is left to do once the function has returned: the graph, and the Python around it."""

    def __init__(self, trace: Trace, result: Any, assumed: Iterable[Guard]) -> None:
        self.trace, self.program = trace, trace.program
        self.outputs: list[Value] = []
        self.variables: dict[str, None] = {}  # Those of the host program that `lines` use.
        self.lines: list[str] = []
        self._spelt: dict[int, tuple[str, Any]] = {}
        self._stored = {id(slot.tensor._cell): slot.tensor for slot in trace.arrays.slots}
        self._stores = trace.finish_stores()
        returned = self._spell(result, fresh=True)
        written = trace.arrays.written()
        self._as_buffers = trace.has_tensor_arguments or any(_is_tensor(s) for s in written)
        for slot in written:
            self._write_back(slot)
        self._update_arguments()
        self._replay_stores()
        self.lines.append(f"return {returned}")
        trace.guard_distinct()
        trace.arrays.note_fixed_integers()
        trace.review_impure_calls()
        assumed = list(assumed)
        for guard in assumed:
            sides = self.program.size(guard.left), self.program.size(guard.right)
            self.program.guard(f" {guard.relation} ".join(sides), f"{guard} no longer holds")
        self.inputs = self._needed_inputs()
        inputs = {f"in{n}": slot.initial for n, slot in enumerate(self.inputs)}
        outputs = {f"out{n}": value for n, value in enumerate(self.outputs)}
        graph = collect(inputs, outputs)
        # An integer that only counted a loop's steps must not tell equal graphs apart.
        used = set(graph.symbols)
        relevant = (g for g in assumed if sizes.symbols_of(g.left, g.right) <= used)
        self.graph = attrs.evolve(graph, assumed=tuple(relevant))

    def replay(self, plan: Plan | None) -> Replay:
        """There is no plan where the function made no array."""
        program = self.program
        lines = self.lines if plan is None else [*self._run(plan), *self.lines]
        finish = program.define(list(self.variables), lines)
        warm = program.guarded(f"{program.constant(finish)}({', '.join(self.variables)})")
        examples = [program.examples[variable] for variable in self.variables]
        return Replay(warm, functools.partial(finish, *examples))

    def make_side_effects(self) -> None:
        """Makes the assignments that later calls will not repeat."""
        with tracing(self.trace):
            for store in self._stores:
                make_store(store, self.trace)

    def _run(self, plan: Plan) -> list[str]:
        program, bound = self.program, plan.bind(self.graph.constants)
        inputs = [self._use(slot.variable) for slot in self.inputs]
        for position, slot in enumerate(self.inputs):
            if _is_tensor(slot):
                inputs[position] = f"{program.constant(buffer_of)}({inputs[position]})"
        scalars = [
            f"{name!r}: {self._use(variable)}"
            for (variable, _), name in program.scalar_names().items()
            if name in self.graph.scalars
        ]
        free = self.trace.arrays.free_symbols
        scalars += [f"{name!r}: {self._use(program.symbols[name])}" for name in free]
        arguments = f"[{', '.join(inputs)}], {{{', '.join(scalars)}}}"
        if not self._as_buffers:
            return [f"out = {program.constant(bound.arrays)}({arguments})"]
        wrap = program.constant(_as_tensors if self.trace.has_tensor_arguments else _as_arrays)
        return [f"buffers = {program.constant(bound)}({arguments})", f"out = {wrap}(buffers)"]

    def _use(self, variable: str) -> str:
        self.variables[variable] = None
        return variable

    def _output(self, value: Value) -> int:
        self.outputs.append(value)
        return len(self.outputs) - 1

    def _spell(self, value: Any, *, fresh: bool) -> str:
        """An expression for `value`. Unless `fresh`, what the caller owns stays the same object."""
        if not fresh and (known := self._owned.get(id(value))) is not None:
            return self._use(known)
        if not fresh and type(value) is Tensor:
            self._refuse_lasting_alias(value)
        if id(value) not in self._spelt:
            self._spelt[id(value)] = "", value
            name = f"made{len(self._spelt)}"
            self.lines.append(f"{name} = {self._expression(value, fresh)}")
            self._spelt[id(value)] = name, value
        if not self._spelt[id(value)][0]:
            raise TraceError("the function returns a container that holds itself")
        return self._spelt[id(value)][0]

    def _refuse_lasting_alias(self, tensor: Tensor) -> None:
        """A stored array is a fresh one, which later writes to its base would not reach."""
        if self._stored.setdefault(id(tensor._cell), tensor) is not tensor:
            raise TraceError("the function stores a view of an array that lives on; store a copy")

    @functools.cached_property
    def _owned(self) -> dict[int, str]:
        return {id(known.stand_in): known.variable for known in self.trace.known.values()}

    def _expression(self, value: Any, fresh: bool) -> str:
        constant, watched = self.program.constant, proxies.watched(value)

        def listed(items: Iterable[Any]) -> str:
            return "".join(f"{self._spell(item, fresh=fresh)}, " for item in items)

        if isinstance(watched, Made):
            watched.settle()
            if isinstance(watched.real, tuple):
                return self._expression(watched.real, fresh)
            fields = _fields(watched.real)
            blank = constant(_with_fields(watched.real, dict.fromkeys(fields)))
            return f"{constant(_with_fields)}({blank}, {self._expression(fields, fresh)})"
        if type(value) is types.SimpleNamespace:
            return f"{constant(type(value))}(**{self._expression(vars(value), fresh)})"
        if isinstance(watched, ContainerProxy):
            return self._expression(watched.snapshot(), fresh)
        if watched is not None:
            return self._use(str(watched.variable))
        if isinstance(value, numbers.Traced) and (number := value.on_host()) is not None:
            self.program.needed |= number.roots
            return self._use(number.variable)
        if isinstance(value, np.ndarray | Tensor) or hasattr(type(value), "__fusion_tensor__"):
            return self._array(value)
        if isinstance(value, dict):
            pairs = f"zip({constant(numbers.concrete(list(value)))}, [{listed(value.values())}])"
            if hasattr(value, "default_factory"):
                factory = proxies.unwrapped(value.default_factory)
                return f"{constant(type(value))}({constant(factory)}, {pairs})"
            return f"{constant(type(value))}({pairs})"
        if hasattr(value, "_fields") and isinstance(value, tuple):
            return f"{constant(type(value))}._make([{listed(value)}])"
        if type(value) in (tuple, list):
            return f"({listed(value)})" if type(value) is tuple else f"[{listed(value)}]"
        if isinstance(value, Indices):
            return constant(value.real())
        if isinstance(value, (*CONSTANTS, type)):
            return constant(value)
        raise TraceError(
            f"a traced function cannot return or store a {type(value).__name__}; "
            "use arrays, numbers, tuples, lists and dicts"
        )

    def _array(self, array: Any) -> str:
        if isinstance(array, np.ndarray):
            return f"{self.program.constant(array.copy())}.copy()"
        value = as_value(array, self.trace.arrays.device)
        is_scalar = value.ndim == 0 and not self.trace.has_tensor_arguments
        return f"out[{self._output(value)}]" + ("[()]" if is_scalar else "")

    def _write_back(self, slot: ArrayInput) -> None:
        value, target = slot.tensor._value, self._use(slot.variable)
        position = self.outputs.index(value) if value in self.outputs else self._output(value)
        if _is_tensor(slot):
            held = self.program.constant(stream.held)
            self.lines.append(f"{target}._assign({held}(buffers[{position}]))")
        else:
            self.lines.append(f"{target}[...] = out[{position}]")

    def _update_arguments(self) -> None:
        for known, before in self.trace.containers:
            now, target = known.stand_in, known.variable
            if same_items(now, before):
                continue
            items = self._expression(now, fresh=False)
            self._use(target)
            update = f"{target}.clear(); {target}.update({items})"
            self.lines.append(update if isinstance(now, dict) else f"{target}[:] = {items}")

    def _replay_stores(self) -> None:
        constant = self.program.constant
        # Replaying one store can make results depend on another.
        while due := list(filter(self._is_state, self._stores)):
            for store in due:
                self._stores.remove(store)
                owner = str(store.owner.variable)
                owner = self._use(owner) if owner in self.program.examples else owner
                key, value = constant(store.key), self._spell(store.value, fresh=False)
                self.lines.append(f"{constant(store.setter)}({owner}, {key}, {value})")

    def _is_state(self, store: Assignment) -> bool:
        """Every call makes such a store. What is left are side effects, such as counting calls."""
        value = store.value
        is_quantity = isinstance(value, numbers.Replayed) and type(value.example) is not int
        if store.owner.is_passed or is_quantity or holds_array(value):
            return True
        return self.trace.depends_on(store.previous)

    def _needed_inputs(self) -> list[ArrayInput]:
        """Those that the outputs read, and those that give a symbolic size its value."""
        read = set(toposort(self.outputs)[1])
        return [
            slot
            for slot in self.trace.arrays.slots
            if slot.initial.defining_op is None and slot.initial.data is None
            if slot.initial in read or sizes.symbols_of(*slot.initial.shape)
        ]


def make_store(store: Assignment, trace: Trace) -> None:
    store.setter(store.owner.real, store.key, trace.release(store.value))


def holds_array(value: Any) -> bool:
    if isinstance(watched := proxies.watched(value), Made):
        return True
    if watched is None and isinstance(value, tuple | list | dict):
        return any(map(holds_array, value.values() if isinstance(value, dict) else value))
    return type(value) is Tensor


def _is_tensor(slot: ArrayInput) -> bool:
    return isinstance(slot.real, Tensor)


def _fields(instance: Any) -> dict[str, Any]:
    state = object.__getstate__(instance)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def _with_fields(template: Any, fields: Mapping[str, Any]) -> Any:
    instance = copy.copy(template)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def _as_tensors(buffers: Iterable[Any]) -> list[Tensor]:
    return [Tensor._of(stream.held(buffer), buffer.device) for buffer in buffers]


def _as_arrays(buffers: Iterable[Any]) -> list[Any]:
    return [np.array(buffer.numpy()) for buffer in buffers]
