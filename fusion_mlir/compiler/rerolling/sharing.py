"""Gives similar pieces one graph, with what differs between them as arguments."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from fusion_mlir.compiler.lifting import Split, lift, special_exponents, split
from fusion_mlir.compiler.rerolling.pieces import Piece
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


def across_numbers(pieces: Sequence[Piece]) -> list[Piece]:
    """Shares among pieces that differ only in constants and the starts of slices."""
    groups: dict[Any, list[tuple[int, Split]]] = {}
    for position, (graph, *_) in enumerate(pieces):
        parts = split(graph.operations)
        key = graph.wiring, parts.forms
        groups.setdefault(key, []).append((position, parts))
    shared = list(pieces)
    for members in groups.values():
        last, parts = members[-1]
        lifting = lift(parts.sites, [each.numbers for _, each in members], "lifted")
        graph = lifting.apply(pieces[last].graph)
        for position, each in members:
            lifted = lifting.arguments(each.numbers) or {}
            shared[position] = pieces[position]._replace(graph=graph, lifted=lifted)
    return shared


def across_sizes(pieces: Sequence[Piece]) -> list[Piece]:
    """Shares among pieces that differ in sizes too, as the rows of a triangle do."""
    groups: dict[Hashable, list[int]] = {}
    for position, piece in enumerate(pieces):
        groups.setdefault(_outline(piece.graph), []).append(position)
    shared = list(pieces)
    for positions in groups.values():
        members = [pieces[position] for position in positions]
        try:
            with guards.assuming():  # They hold for every member, and a call checks them again.
                members = _Family(members).shared()
        except FusionError:  # A primitive needs one of the sizes to be known.
            members = across_numbers(members)
        for position, member in zip(positions, members, strict=True):
            shared[position] = member
    return shared


def _outline(graph: Graph) -> Hashable:
    """All of a graph but its sizes and constants."""
    number = graph.numbering.__getitem__
    kept = special_exponents(graph.operations)

    def form(op: Operation) -> Hashable:
        if op.name == "constant" and id(op) not in kept:
            return op.outputs[0].dtype
        shape = op.outputs[0].shape
        others = tuple(item for item in op.attributes.items() if item[0] not in _SIZED[op.name])
        if op.name == "broadcast":
            others += tuple(("spread", size == 1) for size in op.inputs[0].shape)
        return op.name, tuple(map(number, op.inputs)), others, len(shape), 0 in shape

    return (
        tuple((t.dtype, len(t.shape), 0 in t.shape) for _, t in graph.parameters),
        tuple((name, weight.spec) for name, weight in graph.weights),
        tuple(map(form, graph.operations)),
        tuple(map(number, graph.returned)),
    )


class _Family:
    """Pieces of one outline. A *course* is what one size or constant is in each of them."""

    def __init__(self, members: Sequence[Piece]) -> None:
        self._members = members
        self._graphs = [member.graph for member in members]
        self._arguments: dict[str, Sequence[Size]] = {}
        self._constants: dict[Hashable, str] = {}
        self._sizes = self._name_sizes()

    def shared(self) -> list[Piece]:
        arguments = zip(*(graph.arguments for graph in self._graphs), strict=True)
        operations = zip(*(graph.operations for graph in self._graphs), strict=True)
        graph = self._graphs[0].clone(
            lambda _, inputs: self._generalised(next(operations), inputs),
            [Value(self._spec(alike)) for alike in arguments],
        )
        return [
            member._replace(
                graph=graph, lifted={name: course[n] for name, course in self._arguments.items()}
            )
            for n, member in enumerate(self._members)
        ]

    def _name_sizes(self) -> dict[Shape, Size]:
        """Courses that keep a fixed distance share a symbol, which is the least of them."""
        courses = dict.fromkeys(zip(*map(_sizes_in, self._graphs), strict=True))
        named: dict[Shape, Size] = {}
        parallel: dict[Hashable, list[Shape]] = {}
        for course in courses:
            if len(set(course)) == 1:
                named[course] = course[0]
            else:
                offset = _constant_term(course[0])
                parallel.setdefault(tuple(size - offset for size in course), []).append(course)
        for alike in parallel.values():
            least = min(alike, key=lambda course: _constant_term(course[0]))
            if any(isinstance(size, int) and size < 0 for size in least):
                raise FusionError("a symbol cannot be negative")
            symbol = sizes.symbol(self._argument(least))
            named |= {course: symbol + (course[0] - least[0]) for course in alike}
        return named

    def _argument(self, course: Sequence[Size]) -> str:
        name = f"lifted.{len(self._arguments)}"
        self._arguments[name] = course
        return name

    def _shape(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(self._sizes[course] for course in zip(*shapes, strict=True))

    def _spec(self, tensors: Sequence[Value]) -> TensorSpec:
        return TensorSpec(self._shape([tensor.shape for tensor in tensors]), tensors[0].dtype)

    def _generalised(self, alike: Sequence[Operation], inputs: tuple[Value, ...]) -> list[Value]:
        name, attributes = self._attributes(alike)
        with AtLocation(alike[0].location):
            outputs = record_all(name, *inputs, **attributes)
            # Shapes must agree in form, so a sum or product of sizes is spelt as its course is.
            return [
                output.reshape(self._spec([each.outputs[n] for each in alike]).shape)
                for n, output in enumerate(outputs)
            ]

    def _attributes(self, alike: Sequence[Operation]) -> tuple[str, dict[str, Any]]:
        op = alike[0]
        attributes = dict(op.attributes)
        if op.name == "constant":
            dtype, course = op.outputs[0].dtype, tuple(o.attributes["value"].bits for o in alike)
            if len(set(course)) > 1:
                if (dtype, course) not in self._constants:
                    self._constants[dtype, course] = self._argument(list(map(Bits, course)))
                return "scalar", {"name": self._constants[dtype, course], "dtype": dtype}
        for key in _SIZED[op.name]:
            seen = tuple(each.attributes[key] for each in alike)
            attributes[key] = self._shape(seen) if type(seen[0]) is tuple else self._sizes[seen]
        return op.name, attributes


def _sizes_in(graph: Graph) -> list[Size]:
    found = [size for _, tensor in graph.parameters + graph.weights for size in tensor.shape]
    for op in graph.operations:
        found += op.outputs[0].shape
        for key in sorted(_SIZED[op.name]):
            value = op.attributes[key]
            found += value if type(value) is tuple else [value]
    return found


def _constant_term(size: Size) -> int:
    return sum(scale for atoms, scale in sizes.terms_of(size) if not atoms)
