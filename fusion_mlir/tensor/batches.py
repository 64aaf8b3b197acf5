"""Runs recorded operations. Their key leaves out constants and slice starts, as Burn's does."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fusion_mlir.compiler import checks, plans
from fusion_mlir.compiler.lifting import Lifting, Site, lift, split
from fusion_mlir.errors import TraceError
from fusion_mlir.ir.graph import Graph, toposort
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.values import Value
from fusion_mlir.runtime import forks
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.device import Device

# The origin of constants that are random keys.
RANDOM_DRAW = Location("random key")

# An operation of more primitives than this is a composition, and its numbers are mostly its own.
_SMALL_OPERATION = 24
_MOST_EAGER_CONSTANTS = 32
_MOST_EAGER_STARTS = 6
# After this many plans, numbers stop sharing arguments; after twice as many, all are lifted.
_PATIENCE = 3


class UnknownValue(TraceError):
    """The contents of an array were asked for in the middle of a trace."""


class _Known(NamedTuple):
    history: list[list[int]]  # The numbers for which the structure was compiled.
    lifting: Lifting
    bound: plans.Runner


_lock = forks.Lock()
_known: collections.OrderedDict[Any, _Known] = collections.OrderedDict()


class Batch:
    """A snapshot of what `outputs` need: it stays valid when another thread computes them."""

    def __init__(self, outputs: Iterable[Value]) -> None:
        outputs = list(outputs)
        operations, leaves = toposort(outputs)
        self.inputs = [leaf.data for leaf in leaves]
        if any(data is None for data in self.inputs):
            raise _not_known_yet()
        self.outputs = sorted(outputs, key=_program_order)
        self.operations = tuple(operations)
        self._graph = Graph(
            tuple((f"in{n}", leaf) for n, leaf in enumerate(leaves)),
            (),
            self.operations,
            tuple((f"out{n}", value) for n, value in enumerate(self.outputs)),
        )
        self._split = split(operations)

    def run(self, device: Device) -> list[Buffer]:
        """A buffer for each of `self.outputs`."""
        numbers, key = self._split.numbers, (device, self._graph.wiring, self._split.forms)
        with _lock:
            if (known := _known.get(key)) is not None:
                _known.move_to_end(key)
        if known is None or (arguments := known.lifting.arguments(numbers)) is None:
            known = self._compile(device, [*(known.history if known else ()), numbers])
            arguments = known.lifting.arguments(numbers) or {}
            with _lock:
                _known[key] = known
                if len(_known) > plans.MOST_PLANS:
                    _known.popitem(last=False)
        bound = known.bound
        if checked := [op for op in self.operations if op.attributes.get("checked")]:
            bound = bound.blaming([checks.error_message(op) for op in checked])
        return bound(self.inputs, arguments)

    def _compile(self, device: Device, history: list[list[int]]) -> _Known:
        sites = self._split.sites
        expected = set(self._expected_to_vary(sites))
        for number, seen in enumerate(zip(*history, strict=True)):
            if len(history) > (_PATIENCE if len(set(seen)) > 1 else 2 * _PATIENCE):
                expected.add(number)
        lifting = lift(sites, history, "number", expected)
        reason = "a number in a lazy graph changed" if len(history) > 1 else "a new lazy graph"
        if self._graph.scalars or self._graph.symbols:
            raise _not_known_yet()
        plan = plans.plan_for(lifting.apply(self._graph), device, reason=reason)
        return _Known(history, lifting, plan.bind({}))

    def _expected_to_vary(self, sites: Sequence[Site]) -> Iterator[int]:
        """Random keys; and the numbers that the user seems to have written, if they are few."""
        lengths = collections.Counter(id(op.location) for op in self.operations)
        constants, starts = list[int](), list[int]()
        for number, site in enumerate(sites):
            location = self.operations[site.position].location
            if location is RANDOM_DRAW:
                yield number
            elif lengths[id(location)] <= _SMALL_OPERATION:
                (starts if site.dtype is None else constants).append(number)
        yield from constants if len(constants) <= _MOST_EAGER_CONSTANTS else ()
        yield from starts if len(starts) <= _MOST_EAGER_STARTS else ()


def _program_order(value: Value) -> tuple[int, int]:
    return (-1 if value.defining_op is None else value.defining_op.serial), value.index


def _not_known_yet() -> TraceError:
    return UnknownValue(
        "this value depends on an argument of a traced function, so it cannot be read here; "
        "return it from the function, or choose between values with np.where"
    )
