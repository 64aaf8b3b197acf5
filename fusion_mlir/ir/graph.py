"""A graph: an ordered block of operations, with named arguments and results."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

import attrs

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import graph_writer, guards, sizes
from fusion_mlir.ir.attributes import NO_ATTRIBUTES, Attributes
from fusion_mlir.ir.build import RANDOM_KEY
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.padding import Padding
from fusion_mlir.ir.primitives import PRIMITIVES
from fusion_mlir.ir.sizes import Symbol
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Operation, Value

Named: TypeAlias = tuple[tuple[str, Value], ...]
# Given an operation and the clones of its operands, returns the replacements of its results.
Rewrite: TypeAlias = Callable[[Operation, tuple[Value, ...]], Sequence[Value]]


def copy_operation(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
    return op.with_inputs(inputs).outputs


@attrs.frozen(eq=False, repr=False)
class Graph:
    """A recorded computation. Make one with `fm.record` or `fm.load_graph`.

    Graphs compare by structure, without their weights' data or their source locations.
    """

    parameters: Named
    weights: Named
    operations: tuple[Operation, ...]
    results: Named
    # Relations between symbolic sizes that the recording relied on, and no operation implies.
    assumed: tuple[Guard, ...] = ()
    # Each weight's ndarray, or under the JIT its buffer.
    constants: Mapping[str, Any] = attrs.Factory(dict)
    # The pytree of the recorded function's arguments and results, as JSON data.
    structure: Any = None
    # The final value of each input that the graph updates in place, by the input's name.
    writes: Named = ()
    # As a function of a module: its attributes, such as a kernel's schedule, and its location.
    attributes: Attributes = NO_ATTRIBUTES
    location: Location | None = None
    # Which results are padded because their size depends on the data, and which hold the lengths.
    padding: Padding = Padding()  # noqa: RUF009

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """The type of each input, by name."""
        return MappingProxyType({name: value.spec for name, value in self.parameters})

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """The type of each output, by name. A length that depends on the data is a symbol."""
        specs = {name: value.spec for name, value in self.results}
        return MappingProxyType(self.padding.outputs(specs) if self.padding else specs)

    @property
    def aliases(self) -> dict[str, str]:
        """For each output that is a written input itself, that input's name."""
        written = {value: name for name, value in self.writes}
        return {name: written[value] for name, value in self.results if value in written}

    def without_aliases(self) -> Graph:
        """What an artifact compiles: for those outputs it returns the caller's own objects."""
        aliases = self.aliases
        return attrs.evolve(self, results=tuple(r for r in self.results if r[0] not in aliases))

    @property
    def arguments(self) -> list[Value]:
        """The block's arguments: the parameters, then the weights."""
        return [value for _, value in (*self.parameters, *self.weights)]

    @property
    def returned(self) -> list[Value]:
        """The operands of the block's terminator: the results, then the writes."""
        return [value for _, value in (*self.results, *self.writes)]

    @functools.cached_property
    def numbering(self) -> dict[Value, int]:
        """The SSA number of each value."""
        values = [*self.arguments, *(value for op in self.operations for value in op.outputs)]
        return dict(zip(values, range(len(values)), strict=True))

    @functools.cached_property
    def wiring(self) -> tuple[Any, ...]:
        """The names and types of the values, and the operands of each operation."""
        number = self.numbering.__getitem__
        boundary = [
            tuple([(name, number(value), value.spec) for name, value in named])
            for named in (self.parameters, self.weights, self.results, self.writes)
        ]
        uses = [(op.result_types, *map(number, op.inputs)) for op in self.operations]
        return (*boundary, tuple(uses))

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        """The structure as nested tuples, which are equal for equal programs."""
        operations = tuple([(op.name, op.attributes) for op in self.operations])
        regions = tuple([region.key for op in self.operations for region in op.regions])
        return self.wiring, operations, regions, self.assumed, self.attributes, self.padding

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and (self is other or self.key == other.key)

    def __hash__(self) -> int:
        return hash(self.key)

    @functools.cached_property
    def scalars(self) -> dict[str, DType]:
        """The numbers that each call supplies, in order of first use."""
        reads = (op.attributes for op in self.walk() if op.name == "scalar")
        return {attributes["name"]: attributes["dtype"] for attributes in reads}

    def walk(self) -> Iterator[Operation]:
        """The operations, each followed by those in its loop or branches."""
        for op in self.operations:
            yield op
            for region in op.regions if op.is_control else ():
                yield from region.walk()

    @functools.cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """Every symbolic size, ordered by name."""
        found = set[Symbol]().union(
            *(sizes.symbols_of(*value.shape) for _, value in self.parameters),
            *(each.symbols for each in {op.attributes for op in self.operations}),
            *(op.symbols for op in self.operations if op.regions),
            *(sizes.symbols_of(guard.left, guard.right) for guard in self.assumed),
            self.attributes.symbols,
        )
        return tuple(sorted(found, key=lambda symbol: symbol.name))

    @functools.cached_property
    def guards(self) -> tuple[Guard, ...]:
        """Every relation between symbolic sizes that must hold for the operations to be valid."""
        if not self.symbols and not any(op.is_control for op in self.operations):
            return ()
        with guards.assuming() as implied:
            seen = set()
            for op in self.operations:
                operands = tuple([value.spec for value in op.inputs])
                if op.regions:
                    for guard in (guard for region in op.regions for guard in region.guards):
                        implied.admit(guard)
                elif (use := (op.name, operands, op.attributes)) not in seen:
                    seen.add(use)
                    PRIMITIVES[op.name].infer(operands, op.attributes)
        return tuple(dict.fromkeys((*self.assumed, *implied.guards)))

    def inline(
        self, arguments: Sequence[Value], rewrite: Rewrite = copy_operation
    ) -> dict[Value, Value]:
        """Clones the operations onto `arguments`, and returns the map from old values to new."""
        mapping = dict(zip(self.arguments, arguments, strict=True))
        for op in self.operations:
            inputs = tuple([mapping.get(value, value) for value in op.inputs])
            mapping.update(zip(op.outputs, rewrite(op, inputs), strict=True))
        return mapping

    def apply(self, arguments: Sequence[Value], rewrite: Rewrite = copy_operation) -> list[Value]:
        """`inline`, which gives only what the graph returns."""
        mapping = self.inline(arguments, rewrite)
        return [mapping[value] for value in self.returned]

    def pruned(self) -> Graph:
        """The graph with just the operations that lead to what it returns, old or new."""
        return attrs.evolve(self, operations=tuple(ancestors(self.returned)))

    def extended(self, values: Iterable[Value]) -> Graph:
        """The graph with the operations that lead to `values` too, such as unused checks."""
        own = (value for op in self.operations for value in op.outputs)
        return attrs.evolve(self, operations=tuple(ancestors([*own, *values])))

    def clone(
        self,
        rewrite: Rewrite = copy_operation,
        arguments: Sequence[Value] | None = None,
        *,
        prune: bool = False,
    ) -> Graph:
        """A copy that shares no value with this graph. `prune` leaves dead operations out.

        The arguments of this graph may be values from the middle of another, so cloning also
        extracts a subgraph.
        """
        if arguments is None:
            arguments = [Value(value.spec) for value in self.arguments]
        mapping = self.inline(arguments, rewrite)

        def cloned(named: Named) -> Named:
            return tuple((name, mapping[value]) for name, value in named)

        live = map(mapping.__getitem__, self.returned) if prune else mapping.values()
        return attrs.evolve(
            self,
            parameters=cloned(self.parameters),
            weights=cloned(self.weights),
            operations=tuple(ancestors(live)),
            results=cloned(self.results),
            writes=cloned(self.writes),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the graph, with its weights, as a JSON file that `fm.load_graph` reads."""
        graph_writer.save_graph(self, path)

    def __repr__(self) -> str:
        def listed(specs: Mapping[str, TensorSpec]) -> str:
            return ", ".join(f"{name}: {spec}" for name, spec in specs.items())

        count = len(self.operations)
        return f"<Graph ({listed(self.inputs)}) -> ({listed(self.outputs)}), {count} operations>"

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in graph_writer.listing(self))


def ancestors(
    roots: Iterable[Value], start: int = -1, inputs: Iterable[Value] = ()
) -> list[Operation]:
    """The operations after the serial `start` that lead from `inputs` to the values, in order."""
    found, pending, known = set[Operation](), list(roots), set(inputs)
    while pending:
        op = None if (value := pending.pop()) in known else value.defining_op
        if op is not None and op not in found and op.serial > start:
            found.add(op)
            pending += op.inputs
    return sorted(found, key=lambda op: op.serial)


def toposort(
    outputs: Iterable[Value], inputs: Iterable[Value] = ()
) -> tuple[list[Operation], list[Value]]:
    """The operations from `inputs` to `outputs` in program order, and their other leaves."""
    outputs, known = list(outputs), set(inputs)
    ordered = ancestors(outputs, inputs=known)
    read = [*(value for op in ordered for value in op.inputs), *outputs]
    return ordered, list(dict.fromkeys(v for v in read if v.defining_op is None and v not in known))


def copy_operations(
    operations: Iterable[Operation], mapping: dict[Value, Value]
) -> list[Operation]:
    """Copies that read what `mapping` gives for their operands. It gains their results."""
    copies = []
    for op in operations:
        copies.append(op.with_inputs(tuple([mapping.get(value, value) for value in op.inputs])))
        mapping.update(zip(op.outputs, copies[-1].outputs, strict=True))
    return copies


def users_of(operations: Iterable[Operation]) -> defaultdict[Value, list[Operation]]:
    """The operations that read each value, once for each use."""
    users = defaultdict(list)
    for op in operations:
        for value in op.inputs:
            users[value].append(op)
    return users


def collect(
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    *,
    writes: Mapping[str, Value] = MappingProxyType({}),
    weight_names: Mapping[Value, str] = MappingProxyType({}),
    assumed: Iterable[Guard] = (),
    structure: Any = None,
    effects: Iterable[Value] = (),
    padding: Padding = Padding(),  # noqa: B008
) -> Graph:
    """Finishes a recording: the graph from `inputs` to `outputs`. Other leaves become weights.

    It is a clone, because a stream replaces the values that it computes by their data. `effects`
    are kept for their checks alone.
    """
    roots = [*outputs.values(), *writes.values(), *effects]
    operations, leaves = toposort(roots, inputs.values())
    if any(value.data is None for value in leaves):
        raise TraceError("a tensor from another trace is used here; pass it as an argument")
    weights = _name_weights(leaves, weight_names, inputs)
    keys: dict[str, str] = {}

    def with_keys_numbered(op: Operation, operands: tuple[Value, ...]) -> Sequence[Value]:
        if not draws_key(op):
            return op.with_inputs(operands).outputs
        name = keys.setdefault(op.attributes["name"], f"{RANDOM_KEY}{len(keys)}")
        return attrs.evolve(op, attributes=Attributes({**op.attributes, "name": name})).outputs

    recorded = Graph(
        parameters=tuple(inputs.items()),
        weights=tuple(weights.items()),
        operations=tuple(operations),
        results=tuple(outputs.items()),
        assumed=tuple(assumed),
        constants={name: value.data for name, value in weights.items()},
        structure=structure,
        writes=tuple(writes.items()),
        padding=padding,
    )
    return recorded.clone(with_keys_numbered)


def draws_key(op: Operation) -> bool:
    return op.name == "scalar" and op.attributes["name"].startswith(RANDOM_KEY)


def _name_weights(
    leaves: Sequence[Value], given: Mapping[Value, str], taken: Iterable[str]
) -> dict[str, Value]:
    used = set(taken)
    weights = {}
    for position, value in enumerate(leaves):
        name = given.get(value, f"weight{position}")
        while name in used:
            name += "_"
        used.add(name)
        weights[name] = value
    return weights
