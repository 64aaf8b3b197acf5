"""Compiles and runs a stream's operations. The cache key omits constants and slice starts."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fusion_mlir.compiler import checks, plans
from fusion_mlir.compiler.lifting import Immediate, Lifting, lift, skeleton_of
from fusion_mlir.errors import TraceError
from fusion_mlir.ir import updates
from fusion_mlir.ir.checks import checks_in
from fusion_mlir.ir.graph import Graph, toposort
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.substitution import with_short_indices
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.runtime import forks
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.calls import BoundExecutable
from fusion_mlir.runtime.device import Device
from fusion_mlir.runtime.in_place import InPlaceExecutable

# The location of constants that are random keys.
RANDOM_DRAW = Location("random key")

# An operation of more primitives than this is a composite, whose constants rarely vary.
_SMALL_OPERATION = 24
_MAX_LIFTED_CONSTANTS = 32
_MAX_LIFTED_STARTS = 6
# After this many plans, numbers stop sharing arguments; after twice as many, all are lifted.
_MAX_RECOMPILES = 3


class UnknownValue(TraceError):
    """The contents of an array were asked for in the middle of a trace."""


class _CachedPlan(NamedTuple):
    history: list[list[int]]  # The numbers for which the structure was compiled.
    lifting: Lifting
    bound: BoundExecutable


_lock = forks.Lock()
_plan_cache: collections.OrderedDict[Any, _CachedPlan] = collections.OrderedDict()


class Batch:
    """A snapshot of what `outputs` need: it stays valid when another thread computes them."""

    def __init__(self, outputs: Iterable[Value], *, may_donate: bool = False) -> None:
        outputs = list(outputs)
        operations, leaves = toposort(outputs)
        self.inputs = [leaf.data for leaf in leaves]
        if any(data is None for data in self.inputs):
            raise _not_known_yet()
        self.operations = tuple(operations)
        outputs.sort(key=_program_order)
        names = {leaf: f"in{n}" for n, leaf in enumerate(leaves)}
        updated = _updated_leaves(outputs) if may_donate else {}
        results = (
            [value for value in outputs if value not in updated.values()] if updated else outputs
        )
        self.outputs = [*results, *updated.values()]
        self._graph = Graph(
            tuple((name, leaf) for leaf, name in names.items()),
            (),
            self.operations,
            tuple((f"out{n}", value) for n, value in enumerate(results)),
            writes=tuple((names[leaf], value) for leaf, value in updated.items()),
        )
        self.donates = bool(updated)
        self._skeleton = skeleton_of(with_short_indices(self._graph).operations)

    def run(self, device: Device) -> list[Buffer]:
        """A buffer for each of `self.outputs`."""
        bound, arguments = self.plan(device)
        return bound(self.inputs, arguments)

    def is_current(self) -> bool:
        """Whether the outputs still depend on just these operations."""
        operations, _ = toposort(self.outputs)
        is_pending = all(value.defining_op is not None for value in self.outputs)
        return is_pending and tuple(operations) == self.operations

    def run_in_place(
        self, bound: BoundExecutable, arguments: Mapping[str, int], device: Device
    ) -> None:
        """Runs a batch that `donates`, and gives its outputs their data. It ends the batch.

        No other thread may take a snapshot meanwhile.
        """
        assert isinstance(bound, InPlaceExecutable)
        # The outputs move to a clone. A leaf that then dies was needed by this batch alone.
        leaves = [Value(leaf.spec, data=leaf.data) for leaf in self._graph.arguments]
        originals = [weakref.ref(leaf) for leaf in self._graph.arguments]
        self._move_outputs(leaves)
        del self._graph, self.operations, self.inputs
        inputs = []
        for position, (leaf, original) in enumerate(zip(leaves, originals, strict=True)):
            if not isinstance(leaf.data, Buffer):
                leaf.data = Buffer.sharing(leaf.data, device)
            is_usable = position not in bound.written or (original() is None and owns_buffer(leaf))
            inputs.append(leaf.data if is_usable else leaf.data.copy())
        bound.call_donating(inputs, arguments, self.publish)

    def _move_outputs(self, leaves: Sequence[Value]) -> None:
        outputs = set(self.outputs)

        def moved(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
            copy = op.with_inputs(inputs)
            for value in outputs.intersection(op.outputs):
                copy.adopt(value)
            return copy.outputs

        self._graph.inline(leaves, moved)

    def publish(self, buffers: Sequence[Buffer]) -> None:
        """Replaces the outputs' operations by their data."""
        for value, buffer in zip(self.outputs, buffers, strict=True):
            if value.defining_op is not None:
                value.data, value.defining_op = buffer, None

    def plan(self, device: Device) -> tuple[BoundExecutable, dict[str, int]]:
        """The executable for the batch, and the values of its lifted constants."""
        numbers, key = self._skeleton.numbers, (device, self._graph.wiring, self._skeleton.key)
        with _lock:
            if (cached := _plan_cache.get(key)) is not None:
                _plan_cache.move_to_end(key)
        if cached is None or (arguments := cached.lifting.arguments(numbers)) is None:
            cached = self._compile(device, [*(cached.history if cached else ()), numbers])
            arguments = cached.lifting.arguments(numbers) or {}
            with _lock:
                _plan_cache[key] = cached
                if len(_plan_cache) > plans.MAX_PLANS:
                    _plan_cache.popitem(last=False)
        bound = cached.bound
        if checked := [each for op in self.operations for each in checks_in(op)]:
            bound = bound.with_error_messages([checks.error_message(op) for op in checked])
        return bound, arguments

    def _compile(self, device: Device, history: list[list[int]]) -> _CachedPlan:
        immediates = self._skeleton.immediates
        expected = set(self._expected_to_vary(immediates))
        for number, seen in enumerate(zip(*history, strict=True)):
            if len(history) > (_MAX_RECOMPILES if len(set(seen)) > 1 else 2 * _MAX_RECOMPILES):
                expected.add(number)
        lifting = lift(immediates, history, "number", expected)
        reason = "a number in a lazy graph changed" if len(history) > 1 else "a new lazy graph"
        if self._graph.scalars or self._graph.symbols:
            raise _not_known_yet()
        graph = with_short_indices(lifting.apply(self._graph))
        plan = plans.plan_for(graph, device, guard_writes=not self.donates, reason=reason)
        return _CachedPlan(history, lifting, plan.bind({}))

    def _expected_to_vary(self, immediates: Sequence[Immediate]) -> Iterator[int]:
        """The sites to lift at once: random keys, and the user's own numbers if they are few."""
        lengths = collections.Counter(id(op.location) for op in self.operations)
        constants, starts = list[int](), list[int]()
        for number, immediate in enumerate(immediates):
            location = self.operations[immediate.position].location
            if location is RANDOM_DRAW:
                yield number
            elif lengths[id(location)] <= _SMALL_OPERATION:
                (starts if immediate.dtype is None else constants).append(number)
        yield from constants if len(constants) <= _MAX_LIFTED_CONSTANTS else ()
        yield from starts if len(starts) <= _MAX_LIFTED_STARTS else ()


def is_known(value: Value) -> bool:
    """Whether it can be computed now: it needs no argument, number or size of a traced call."""
    seen, pending = set[Operation](), [value]
    while pending:
        if (op := (value := pending.pop()).defining_op) is None:
            if value.data is None:
                return False
        elif op not in seen:
            if op.name == "scalar" or op.symbols:
                return False
            seen.add(op)
            pending += op.inputs
    return True


def owns_buffer(value: Value) -> bool:
    """Whether no other value, weight or array shares the memory of this computed value."""
    if value.data.is_shared:
        return False
    original = weakref.ref(value.data)
    try:
        value.data = value.data.alias()
        value.data = original() or value.data
    except BaseException:  # Two Buffers on one memory would each pass for its only owner.
        value.data = original() or value.data
        raise
    return original() is None


def _updated_leaves(outputs: Sequence[Value]) -> dict[Value, Value]:
    """Each leaf of which some output changes only a small part, with the last such output."""
    found, seen = dict[Value, Value](), set[Operation]()
    for value in reversed(outputs):
        if value.defining_op not in seen and (chain := updates.chain_of(value)):
            seen.update(chain)
            if updates.is_sparse(chain):
                found.setdefault(updates.base_of(chain[0]), value)
    return found


def _program_order(value: Value) -> tuple[int, int]:
    return (-1 if value.defining_op is None else value.defining_op.serial), value.index


def _not_known_yet() -> TraceError:
    return UnknownValue(
        "this value depends on an argument of a traced function, so it cannot be read here; "
        "return it from the function, or choose between values with np.where"
    )
