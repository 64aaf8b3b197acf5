"""Gives similar segments one graph, with what differs between them as arguments."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from fusion_mlir.compiler.lifting import Skeleton, lift, skeleton_of, special_exponents
from fusion_mlir.compiler.rerolling.segments import Segment
from fusion_mlir.errors import FusionError
from fusion_mlir.ir import guards, sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.primitives import PRIMITIVES, Kind
from fusion_mlir.ir.sizes import Shape, Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Operation, Value, record_all
from fusion_mlir.runtime.arguments import Bits

_SIZED = {
    name: {key for key, kind in primitive.attributes.items() if kind in (Kind.SIZE, Kind.SIZES)}
    for name, primitive in PRIMITIVES.items()
}


def across_numbers(segments: Sequence[Segment]) -> list[Segment]:
    """Shares among segments that differ only in constants and the starts of slices."""
    groups: dict[Any, list[tuple[int, Skeleton]]] = {}
    for position, (graph, *_) in enumerate(segments):
        skeleton = skeleton_of(graph.operations)
        key = graph.wiring, skeleton.key
        groups.setdefault(key, []).append((position, skeleton))
    shared = list(segments)
    for members in groups.values():
        last, skeleton = members[-1]
        lifting = lift(skeleton.immediates, [each.numbers for _, each in members], "lifted")
        graph = lifting.apply(segments[last].graph)
        for position, each in members:
            lifted = lifting.arguments(each.numbers) or {}
            shared[position] = segments[position]._replace(graph=graph, lifted=lifted)
    return shared


def across_sizes(segments: Sequence[Segment]) -> list[Segment]:
    """Shares among segments that differ in sizes too, as the rows of a triangle do."""
    groups: dict[Hashable, list[int]] = {}
    for position, segment in enumerate(segments):
        groups.setdefault(_shapeless_key(segment.graph), []).append(position)
    shared = list(segments)
    for positions in groups.values():
        members = [segments[position] for position in positions]
        try:
            with guards.assuming():  # They hold for every member, and a call checks them again.
                members = _Generaliser(members).shared()
        except FusionError:  # A primitive needs one of the sizes to be known.
            members = across_numbers(members)
        for position, member in zip(positions, members, strict=True):
            shared[position] = member
    return shared


def _shapeless_key(graph: Graph) -> Hashable:
    """A key for the graph that leaves out its sizes and constants."""
    number = graph.numbering.__getitem__
    kept = special_exponents(graph.operations)

    def op_key(op: Operation) -> Hashable:
        if op.name == "constant" and id(op) not in kept:
            return op.outputs[0].dtype
        shape = op.outputs[0].shape
        others = tuple(item for item in op.attributes.items() if item[0] not in _SIZED[op.name])
        if op.name == "broadcast":
            others += tuple(("spread", size == 1) for size in op.inputs[0].shape)
        return op.name, tuple(map(number, op.inputs)), others, len(shape), 0 in shape

    return (
        tuple((v.dtype, len(v.shape), 0 in v.shape) for _, v in graph.parameters),
        tuple((name, weight.spec) for name, weight in graph.weights),
        tuple(map(op_key, graph.operations)),
        tuple(map(number, graph.returned)),
    )


class _Generaliser:
    """Builds one graph for similar segments. A *series* is one size or constant across them."""

    def __init__(self, members: Sequence[Segment]) -> None:
        self._members = members
        self._graphs = [member.graph for member in members]
        self._arguments: dict[str, Sequence[Size]] = {}
        self._constants: dict[Hashable, str] = {}
        self._sizes = self._name_sizes()

    def shared(self) -> list[Segment]:
        arguments = zip(*(graph.arguments for graph in self._graphs), strict=True)
        operations = zip(*(graph.operations for graph in self._graphs), strict=True)
        graph = self._graphs[0].clone(
            lambda _, inputs: self._generalised(next(operations), inputs),
            [Value(self._spec(alike)) for alike in arguments],
        )
        return [
            member._replace(
                graph=graph, lifted={name: series[n] for name, series in self._arguments.items()}
            )
            for n, member in enumerate(self._members)
        ]

    def _name_sizes(self) -> dict[Shape, Size]:
        """Series that differ by a constant share a symbol, which stands for the lowest."""
        all_series = dict.fromkeys(zip(*map(_sizes_in, self._graphs), strict=True))
        named: dict[Shape, Size] = {}
        parallel: dict[Hashable, list[Shape]] = {}
        for series in all_series:
            if len(set(series)) == 1:
                named[series] = series[0]
            else:
                offset = _constant_term(series[0])
                parallel.setdefault(tuple(size - offset for size in series), []).append(series)
        for alike in parallel.values():
            least = min(alike, key=lambda series: _constant_term(series[0]))
            if any(isinstance(size, int) and size < 0 for size in least):
                raise FusionError("a symbol cannot be negative")
            symbol = sizes.symbol(self._argument(least))
            named |= {series: symbol + (series[0] - least[0]) for series in alike}
        return named

    def _argument(self, series: Sequence[Size]) -> str:
        name = f"lifted.{len(self._arguments)}"
        self._arguments[name] = series
        return name

    def _shape(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(self._sizes[series] for series in zip(*shapes, strict=True))

    def _spec(self, values: Sequence[Value]) -> TensorSpec:
        return TensorSpec(self._shape([value.shape for value in values]), values[0].dtype)

    def _generalised(self, alike: Sequence[Operation], inputs: tuple[Value, ...]) -> list[Value]:
        name, attributes = self._attributes(alike)
        with AtLocation(alike[0].location):
            outputs = record_all(name, *inputs, **attributes)
            # Shapes compare by structure, so a sum or product of sizes takes its series' symbol.
            return [
                output.reshape(self._spec([each.outputs[n] for each in alike]).shape)
                for n, output in enumerate(outputs)
            ]

    def _attributes(self, alike: Sequence[Operation]) -> tuple[str, dict[str, Any]]:
        op = alike[0]
        attributes = dict(op.attributes)
        if op.name == "constant":
            dtype, series = op.outputs[0].dtype, tuple(o.attributes["value"].bits for o in alike)
            if len(set(series)) > 1:
                if (dtype, series) not in self._constants:
                    self._constants[dtype, series] = self._argument(list(map(Bits, series)))
                return "scalar", {"name": self._constants[dtype, series], "dtype": dtype}
        for key in _SIZED[op.name]:
            seen = tuple(each.attributes[key] for each in alike)
            attributes[key] = self._shape(seen) if type(seen[0]) is tuple else self._sizes[seen]
        return op.name, attributes


def _sizes_in(graph: Graph) -> list[Size]:
    found = [size for _, value in graph.parameters + graph.weights for size in value.shape]
    for op in graph.operations:
        found += op.outputs[0].shape
        for key in sorted(_SIZED[op.name]):
            value = op.attributes[key]
            found += value if type(value) is tuple else [value]
    return found


def _constant_term(size: Size) -> int:
    return sum(scale for atoms, scale in sizes.terms_of(size) if not atoms)
