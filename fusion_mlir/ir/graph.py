"""A finished computation: named inputs, weights and outputs, and the operations between them."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

import attrs

from fusion_mlir.errors import TraceError
from fusion_mlir.ir import guards, sizes
from fusion_mlir.ir.build import RANDOM_KEY, random_key
from fusion_mlir.ir.descriptions import Attributes, Operation, TensorDescription
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.guards import Guard
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.primitives import PRIMITIVES
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Step, Value, record_all

Named: TypeAlias = tuple[tuple[str, TensorDescription], ...]


@attrs.frozen(cache_hash=True, repr=False)
class Graph:
    """A recorded computation. Make one with `fm.record` or `fm.load_graph`.

    Graphs compare by structure, without their weights' data or their source lines.
    """

    parameters: Named
    weights: Named
    operations: tuple[Operation, ...]
    results: Named
    # What the recording took for granted about symbolic sizes, beyond what the operations imply.
    assumed: tuple[Guard, ...] = ()
    # Each weight's ndarray, or under the JIT its buffer.
    constants: Mapping[str, Any] = attrs.field(factory=dict, eq=False)
    # How the recorded function nested its arguments and results, as JSON data.
    structure: Any = attrs.field(default=None, eq=False)

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """The type of each input, by name."""
        return MappingProxyType({name: tensor.spec for name, tensor in self.parameters})

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """The type of each output, by name."""
        return MappingProxyType({name: tensor.spec for name, tensor in self.results})

    @functools.cached_property
    def scalars(self) -> dict[str, DType]:
        """The numbers that each call supplies, in order of first use."""
        reads = (op.attributes for op in self.operations if op.name == "scalar")
        return {attributes["name"]: attributes["dtype"] for attributes in reads}

    @functools.cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """Every symbolic size, ordered by name."""
        found = set[Symbol]().union(
            *(sizes.symbols_of(*tensor.shape) for _, tensor in self.parameters),
            *(op.attributes.symbols for op in self.operations),
            *(sizes.symbols_of(guard.left, guard.right) for guard in self.assumed),
        )
        return tuple(sorted(found, key=lambda symbol: symbol.name))

    @functools.cached_property
    def guards(self) -> tuple[Guard, ...]:
        """Every relation between symbolic sizes that must hold for the operations to be valid."""
        if not self.symbols:
            return ()
        with guards.assuming() as implied:
            for op in self.operations:
                PRIMITIVES[op.name].infer([tensor.spec for tensor in op.inputs], op.attributes)
        return tuple(dict.fromkeys((*self.assumed, *implied.guards)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the graph, with its weights, as a JSON file that `fm.load_graph` reads."""
        from fusion_mlir.ir.graph_file import save_graph

        save_graph(self, path)

    def __repr__(self) -> str:
        def listed(specs: Mapping[str, TensorSpec]) -> str:
            return ", ".join(f"{name}: {spec}" for name, spec in specs.items())

        count = len(self.operations)
        return f"<Graph ({listed(self.inputs)}) -> ({listed(self.outputs)}), {count} operations>"

    def __str__(self) -> str:
        lines = [f"input {name!r} = {tensor}" for name, tensor in self.parameters]
        lines += [f"weight {name!r} = {tensor}" for name, tensor in self.weights]
        lines += [f"assume {guard}" for guard in self.assumed]
        lines += [f"{op}  # {op.location}" for op in self.operations]
        lines += [f"output {name!r} = %{tensor.id}" for name, tensor in self.results]
        return "\n".join(lines) + "\n"


def toposort(
    outputs: Iterable[Value], inputs: Iterable[Value] = ()
) -> tuple[list[Step], list[Value]]:
    """The steps that `outputs` need, in program order, and the values beyond `inputs` they read."""
    outputs, known = list(outputs), set(inputs)
    steps: set[Step] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if value.step is not None and value.step not in steps and value not in known:
            steps.add(value.step)
            pending.extend(value.step.inputs)
    ordered = sorted(steps, key=lambda step: step.serial)
    read = [*(value for step in ordered for value in step.inputs), *outputs]
    return ordered, list(dict.fromkeys(v for v in read if v.step is None and v not in known))


def collect(
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    *,
    weight_names: Mapping[Value, str] = MappingProxyType({}),
    assumed: Iterable[Guard] = (),
    structure: Any = None,
) -> Graph:
    """The graph from `inputs` to `outputs`, numbered so that equal programs give equal graphs.

    Any other value that holds data becomes a weight.
    """
    steps, held = toposort(outputs.values(), inputs.values())
    if any(value.data is None for value in held):
        raise TraceError("a tensor from another trace is used here; pass it as an argument")
    leaves = {v: TensorDescription(n, v.spec) for n, v in enumerate([*inputs.values(), *held])}
    made: dict[Step, tuple[TensorDescription, ...]] = {}

    def described(value: Value) -> TensorDescription:
        return (
            leaves[value]
            if value.step is None or value in leaves
            else made[value.step][value.index]
        )

    operations, count = [], len(inputs) + len(held)
    keys: dict[str, str] = {}
    for step in steps:
        made[step] = tuple(TensorDescription(count + n, s) for n, s in enumerate(step.results))
        count += len(step.results)
        attributes = step.attributes
        if _draws_key(step.name, attributes):
            name = keys.setdefault(attributes["name"], f"{RANDOM_KEY}{len(keys)}")
            attributes = Attributes({**attributes, "name": name})
        operands = tuple(map(described, step.inputs))
        operations.append(Operation(step.name, operands, made[step], attributes, step.location))
    weights = _name_weights(held, weight_names, inputs)
    return Graph(
        parameters=tuple((name, leaves[value]) for name, value in inputs.items()),
        weights=tuple((name, leaves[value]) for name, value in weights.items()),
        operations=tuple(operations),
        results=tuple((name, described(value)) for name, value in outputs.items()),
        assumed=tuple(assumed),
        constants={name: value.data for name, value in weights.items()},
        structure=structure,
    )


def _draws_key(name: str, attributes: Attributes) -> bool:
    return name == "scalar" and attributes["name"].startswith(RANDOM_KEY)


def _name_weights(
    held: Sequence[Value], given: Mapping[Value, str], taken: Iterable[str]
) -> dict[str, Value]:
    used = set(taken)
    weights = {}
    for position, value in enumerate(held):
        name = given.get(value, f"weight{position}")
        while name in used:
            name += "_"
        used.add(name)
        weights[name] = value
    return weights


def replay(
    graph: Graph, inputs: Sequence[Value], sizes_: Mapping[Symbol, Size] = MappingProxyType({})
) -> dict[int, Value]:
    """Records the graph again on `inputs`, with symbols replaced; gives the values by id."""
    values = {tensor.id: value for (_, tensor), value in zip(graph.parameters, inputs, strict=True)}
    for name, tensor in graph.weights:
        values[tensor.id] = Value(tensor.spec, data=graph.constants.get(name, name))
    keys: dict[str, Value] = {}
    for op in graph.operations:
        with AtLocation(op.location):
            if _draws_key(op.name, op.attributes):
                results: Sequence[Value] = [keys.setdefault(op.attributes["name"], random_key())]
            else:
                attributes = op.attributes.substitute(sizes_) if sizes_ else op.attributes
                results = record_all(op.name, *(values[t.id] for t in op.inputs), **attributes)
        values.update((tensor.id, value) for tensor, value in zip(op.outputs, results, strict=True))
    return values
