"""Runs recorded steps. Their key leaves out ids, constants and slice starts, as Burn's does."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

from fusion_mlir.compiler import checks
from fusion_mlir.errors import TraceError
from fusion_mlir.graph import sizes
from fusion_mlir.graph.descriptions import Attributes, Operation, TensorDescription
from fusion_mlir.graph.graph import Graph, ancestry
from fusion_mlir.graph.origins import Origin
from fusion_mlir.graph.values import Step, Value
from fusion_mlir.lazy import plans
from fusion_mlir.lazy.lifting import Lifting, Site, lift
from fusion_mlir.runtime import forks
from fusion_mlir.runtime.arguments import Bits
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.device import Device
from fusion_mlir.runtime.executables import Bound

# The origin of constants that are random keys.
RANDOM_DRAW = Origin("random key")

# An operation of more primitives than this is a composition, and its numbers are mostly its own.
_SMALL_OPERATION = 24
_LARGEST_SPECIAL_EXPONENT = 16


class _Known(NamedTuple):
    lifting: Lifting
    bound: Bound


_lock = forks.Lock()
_known: collections.OrderedDict[Any, _Known] = collections.OrderedDict()


class Batch:
    """A snapshot of what `outputs` need: it stays valid when another thread computes them."""

    def __init__(self, outputs: Iterable[Value]) -> None:
        outputs = list(outputs)
        self.steps, leaves = ancestry(outputs)
        self.inputs = [leaf.data for leaf in leaves]
        if any(data is None for data in self.inputs):
            raise _not_known_yet()
        self._specs = [leaf.spec for leaf in leaves]
        ids = {leaf: position for position, leaf in enumerate(leaves)}
        first_ids: dict[Step, int] = {}

        def id_of(value: Value) -> int:
            return ids[value] if value.step is None else first_ids[value.step] + value.index

        self._operands = []
        self._kept = {_special_exponent(step) for step in self.steps if step.name == "pow"}
        for step in self.steps:
            self._operands.append(tuple(map(id_of, step.inputs)))
            first_ids[step] = len(self._specs)
            self._specs += step.results
        self.outputs = sorted(outputs, key=id_of)
        self._results = tuple(map(id_of, self.outputs))

    def run(self, device: Device) -> list[Buffer]:
        """A buffer for each of `self.outputs`."""
        structure, numbers = self._split()
        key = device, tuple(self._specs), tuple(self._operands), self._results, structure
        with _lock:
            if (known := _known.get(key)) is not None:
                _known.move_to_end(key)
        if known is None or (arguments := known.lifting.arguments(numbers)) is None:
            history = [*(known.lifting.history if known else ()), numbers]
            lifting = lift(self._sites(), history)
            reason = "a number in a lazy graph changed" if known else "a new lazy graph"
            plan = plans.plan_for(self._graph(lifting), device, reason=reason)
            known, arguments = _Known(lifting, plan.bind({})), lifting.arguments(numbers)
            with _lock:
                _known[key] = known
                if len(_known) > plans.MOST_PLANS:
                    _known.popitem(last=False)
        assert arguments is not None
        bound = known.bound
        if checked := [step for step in self.steps if step.attributes.get("checked")]:
            bound = bound.blaming([checks.complaint(step) for step in checked])
        return bound(self.inputs, {_name(n): Bits(bits) for n, bits in arguments.items()})

    def _lifted_axes(self, step: Step) -> list[int]:
        """The axes that a slice, or an update of one, does not span."""
        if step.name not in ("slice", "update_slice"):
            return []
        part = step.results[0] if step.name == "slice" else step.inputs[1].spec
        axes = zip(step.inputs[0].shape, part.shape, step.attributes["starts"], strict=True)
        return [
            axis
            for axis, (whole, count, start) in enumerate(axes)
            if count not in (0, whole) and isinstance(start, int) and start >= 0
        ]

    def _split(self) -> tuple[tuple[Any, ...], list[int]]:
        """What is left of each step without its numbers, and those."""
        structure: list[Any] = []
        numbers: list[int] = []
        for step in self.steps:
            attributes = step.attributes
            if step.name == "constant" and step not in self._kept:
                structure.append(None)
                numbers.append(attributes["value"].bits)
            elif axes := self._lifted_axes(step):
                starts = attributes["starts"]
                fixed = tuple(None if axis in axes else n for axis, n in enumerate(starts))
                structure.append((step.name, fixed, attributes["steps"]))
                numbers += (starts[axis] for axis in axes)
            else:
                structure.append((step.name, attributes) if attributes else step.name)
        return tuple(structure), numbers

    def _sites(self) -> list[Site]:
        lengths = collections.Counter(id(step.origin) for step in self.steps)
        sites = []
        for step in self.steps:
            small = lengths[id(step.origin)] <= _SMALL_OPERATION
            if step.name == "constant" and step not in self._kept:
                drawn = step.origin is RANDOM_DRAW
                sites.append(Site(step.results[0].dtype, small and not drawn, drawn))
            sites += [Site(None, small)] * len(self._lifted_axes(step))
        return sites

    def _graph(self, lifting: Lifting) -> Graph:
        tensors = [TensorDescription(n, spec) for n, spec in enumerate(self._specs)]
        unused = iter(tensors[len(self.inputs) :])
        slots = iter(lifting.slots)
        operations = []
        for step, operands in zip(self.steps, self._operands, strict=True):
            name, attributes = step.name, step.attributes
            if name == "scalar" or attributes.symbols:
                raise _not_known_yet()
            if name == "constant" and step not in self._kept:
                if (argument := next(slots).argument) is not None:
                    dtype = step.results[0].dtype
                    name, attributes = (
                        "scalar",
                        Attributes({"name": _name(argument), "dtype": dtype}),
                    )
            elif axes := self._lifted_axes(step):
                starts = list(attributes["starts"])
                for axis, (argument, shift) in zip(axes, slots, strict=False):
                    if argument is not None:
                        starts[axis] = sizes.symbol(_name(argument)) + shift
                attributes = Attributes({**attributes, "starts": tuple(starts)})
            inputs = tuple(tensors[n] for n in operands)
            outputs = tuple(next(unused) for _ in step.results)
            operations.append(Operation(name, inputs, outputs, attributes, step.origin))
        return Graph(
            parameters=tuple((f"in{n}", tensors[n]) for n in range(len(self.inputs))),
            weights=(),
            operations=tuple(operations),
            results=tuple((f"out{n}", tensors[id_]) for n, id_ in enumerate(self._results)),
        )


def _name(argument: int) -> str:
    return f"number{argument}"


def _special_exponent(power: Step) -> Step | None:
    """The constant exponent, if it is one that has a faster or more exact form."""
    step = power.inputs[1].step
    while step is not None and step.name in ("broadcast", "reshape", "cast"):
        step = step.inputs[0].step
    if step is None or step.name != "constant":
        return None
    exponent = step.attributes["value"].number
    return step if abs(exponent) <= _LARGEST_SPECIAL_EXPONENT and 2 * exponent % 1 == 0 else None


def _not_known_yet() -> TraceError:
    return TraceError(
        "this value depends on an argument of a traced function, so it cannot be read here; "
        "return it from the function, or choose between values with np.where"
    )


def forget_batches() -> None:
    with _lock:
        _known.clear()
