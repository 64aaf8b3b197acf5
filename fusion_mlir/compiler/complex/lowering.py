"""Rewrites a graph with complex values as one with only real ones.

At the boundary a complex tensor becomes a real one with a last axis of 2, which is the same memory.
Inside, it stays so under views and updates, and arithmetic gives two separate parts.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fusion_mlir.compiler.complex.functions import FUNCTIONS
from fusion_mlir.ir import bounds, build, control, dtypes, guards, pairs
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.batching import batched_attributes
from fusion_mlir.ir.dtypes import COMPLEX
from fusion_mlir.ir.graph import Graph, Named, ancestors
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.pairs import Pair
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.updates import base_of
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.runtime.buffers import host_array
from fusion_mlir.runtime.programs import Program
from fusion_mlir.runtime.signatures import NamedSpecs, Signature

# The primitives that work on interleaved parts too.
_BATCHED = (
    "reshape", "permute", "broadcast", "slice", "concat", "select", "check",
    "update_slice", "store", "gather", "scatter",
)  # fmt: skip


def has_complex(graph: Graph) -> bool:
    return any(value.is_complex for value in graph.arguments) or any(
        spec.dtype.kind == "c" for op in graph.walk() for spec in op.result_types
    )


def lower_complex(graph: Graph) -> Graph:
    """The graph on reals. It has the same checks, in the same order."""
    if not has_complex(graph):
        return graph
    lowering = _RealBlock()

    def lowered(named: Named) -> Named:
        return tuple((name, lowering.operands(value, True)[0]) for name, value in named)

    with guards.assuming():  # Shuts out a trace that may be going on around this compile.
        for value in graph.arguments:
            lowering.declare(value, True)
        lowering.run(graph)
        results, writes = lowered(graph.results), lowered(graph.writes)
    return attrs.evolve(
        graph,
        parameters=lowered(graph.parameters),
        weights=lowered(graph.weights),
        operations=lowering.operations([value for _, value in results + writes]),
        results=results,
        writes=writes,
    )


def with_real_weights(graph: Graph) -> Graph:
    """`lower_complex`, which also reads the data of complex weights as reals."""
    names = [name for name, value in graph.weights if value.dtype in COMPLEX]
    arrays = {name: host_array(graph.constants[name]) for name in names if name in graph.constants}
    parts = {name: np.stack([array.real, array.imag], -1) for name, array in arrays.items()}
    return attrs.evolve(lower_complex(graph), constants={**graph.constants, **parts})


def with_complex_signatures(program: Program, graph: Graph) -> Program:
    """The program of the lowered graph, as its callers see it."""

    def retyped(specs: NamedSpecs, original: Named) -> NamedSpecs:
        kinds = {name: value.dtype for name, value in original if value.dtype in COMPLEX}
        return tuple(
            (name, TensorSpec(spec.shape[:-1], kinds[name]) if name in kinds else spec)
            for name, spec in specs
        )

    def signature(real: Signature, results: Named = ()) -> Signature:
        return attrs.evolve(
            real,
            parameters=retyped(real.parameters, graph.parameters),
            weights=retyped(real.weights, graph.weights),
            results=retyped(real.results, results),
        )

    footprints = list(program.footprints)
    for number, each in enumerate(footprints):
        if each.patterns and graph.parameters[each.position][1].dtype in COMPLEX:
            halved = (attrs.evolve(x, address=x.address // 2) for x in each.patterns)
            footprints[number] = attrs.evolve(each, patterns=tuple(halved))
    return attrs.evolve(
        program,
        main=signature(program.main, graph.results),
        prepare=program.prepare and signature(program.prepare),
        indices=program.indices and signature(program.indices),
        footprints=tuple(footprints),
    )


class _Complex:
    """A complex value in the form in which it was made. The other is derived when it is needed."""

    def __init__(self, made: Value | Pair, *, is_real: bool = False) -> None:
        self.made, self.is_interleaved, self.is_real = made, isinstance(made, Value), is_real

    @functools.cached_property
    def interleaved(self) -> Value:
        made = self.made
        return made if isinstance(made, Value) else pairs.stacked(made, made.re.ndim)

    @functools.cached_property
    def parts(self) -> Pair:
        made = self.made
        return pairs.unstacked(made, made.ndim - 1) if isinstance(made, Value) else made


def _real_specs(spec: TensorSpec, interleaved: bool) -> list[TensorSpec]:
    if spec.dtype not in COMPLEX:
        return [spec]
    part = dtypes.real_of(spec.dtype)
    return (
        [TensorSpec((*spec.shape, 2), part)] if interleaved else [TensorSpec(spec.shape, part)] * 2
    )


def _like(op: Operation, inputs: Sequence[Value], spec: TensorSpec, **changes: Any) -> Value:
    """The same primitive on other operands. Its guards hold already, so nothing is inferred."""
    attributes = Attributes({**op.attributes, **changes})
    return Operation(op.name, tuple(inputs), (spec,), attributes, op.location).outputs[0]


class _RealBlock:
    """The real values that stand for those of one block."""

    def __init__(self) -> None:
        self._reals: dict[Value, Value] = {}
        self._complexes: dict[Value, _Complex] = {}
        self._made: list[Value] = []

    def define(self, value: Value, reals: Sequence[Value]) -> None:
        self._made += reals
        if value.dtype not in COMPLEX:
            [self._reals[value]] = reals
        else:
            self._complexes[value] = _Complex(reals[0] if len(reals) == 1 else Pair(*reals))

    def declare(self, argument: Value, interleaved: bool) -> list[Value]:
        self.define(argument, reals := [*map(Value, _real_specs(argument.spec, interleaved))])
        return reals

    def operands(self, value: Value, interleaved: bool) -> Sequence[Value]:
        if (z := self._complexes.get(value)) is None:
            return [self._reals[value]]
        return [z.interleaved] if interleaved else z.parts

    def operations(self, returned: Sequence[Value]) -> tuple[Operation, ...]:
        return tuple(ancestors([*self._made, *returned]))

    def run(self, graph: Graph) -> None:
        for op in graph.operations:
            with AtLocation(op.location):
                if op.is_control:
                    self._control(op)
                elif any(x.is_complex for x in (*op.inputs, *op.outputs)):
                    self.define(result := op.outputs[0], self._primitive(op))
                    if op.name in ("cast", "reshape", "permute", "broadcast"):
                        self._note_if_real(result, op.inputs[0])
                else:
                    copy = op.with_inputs(tuple([self._reals[x] for x in op.inputs]))
                    for old, new in zip(op.outputs, copy.outputs, strict=True):
                        self.define(old, [new])

    def _note_if_real(self, result: Value, source: Value) -> None:
        if result in self._complexes:
            self._complexes[result].is_real = (
                source in self._reals or self._complexes[source].is_real
            )

    def _is_interleaved(self, value: Value) -> bool:
        return value in self._complexes and self._complexes[value].is_interleaved

    def _control(self, op: Operation) -> None:
        """A scalar is carried in two parts, which can stay in registers."""
        forms = [self._is_interleaved(x) and x.ndim > 0 for x in op.inputs]
        inputs = [
            y for x, form in zip(op.inputs, forms, strict=True) for y in self.operands(x, form)
        ]
        regions = []
        for region in op.regions:
            inner = _RealBlock()
            given = zip(region.arguments, forms, strict=True)
            parameters = [y for x, form in given for y in inner.declare(x, form)]
            inner.run(region)
            with AtLocation(op.location):
                given = zip(region.returned, forms, strict=False)
                finals = [y for x, form in given for y in inner.operands(x, form)]
            made = control.region_of(parameters, inner.operations(finals), finals)
            regions.append(attrs.evolve(made, assumed=region.assumed))
        groups = list(map(_real_specs, op.result_types, forms))
        types = tuple(spec for group in groups for spec in group)
        copy = attrs.evolve(op, inputs=tuple(inputs), result_types=types, regions=tuple(regions))
        results = iter(copy.outputs)
        for value, group in zip(op.outputs, groups, strict=True):
            self.define(value, [next(results) for _ in group])

    def _primitive(self, op: Operation) -> Sequence[Value]:
        first, dtype = op.inputs[0], op.result_types[0].dtype
        if op.name in FUNCTIONS:
            return FUNCTIONS[op.name](*(self._complexes[x].parts for x in op.inputs))
        match op.name:
            case "as_real":
                return [self._complexes[first].interleaved]
            case "as_complex":
                return _parts_if_stacked(self._reals[first])
            case "eq" | "ne":
                (a, b), (c, d) = (self._complexes[x].parts for x in op.inputs)
                equal = a.equals(c) & b.equals(d)
                return [equal if op.name == "eq" else ~equal]
            case "cast" if dtype == dtypes.BOOL:
                re, im = self._complexes[first].parts
                return [re.astype(dtype) | im.astype(dtype)]
            case "cast":
                part = dtypes.real_of(dtype)
                reals = [x.astype(part) for x in self.operands(first, False)]
                return [*reals, build.full(first.shape, 0, part)][:2]
            case "matmul":
                return _matmul(*(self._complexes[x] for x in op.inputs))
            case "conv":
                (a, b), (c, d) = (self._complexes[x].parts for x in op.inputs)
                spec = _real_specs(op.result_types[0], False)[0]
                ac, bd, ad, bc = (_like(op, x, spec) for x in ((a, c), (b, d), (a, d), (b, c)))
                return ac - bd, ad + bc
        # A write in place is a chain of updates from the input, so updates follow their base.
        if op.name in _BATCHED and self._is_interleaved(base_of(op)):
            return [self._on_interleaved(op)]
        return self._on_parts(op)

    def _on_interleaved(self, op: Operation) -> Value:
        def operand(x: Value) -> Value:
            if x in self._complexes or op.name == "check":
                return self.operands(x, True)[0]
            return self._reals[x].reshape((*x.shape, 1)).broadcast_to((*x.shape, 2))

        [spec] = _real_specs(op.result_types[0], True)
        return _like(
            op, list(map(operand, op.inputs)), spec, **batched_attributes(op, 2, first=False)
        )

    def _on_parts(self, op: Operation) -> Sequence[Value]:
        """A primitive that only moves or adds elements. One of the two keeps its check."""
        spec = _real_specs(op.result_types[0], False)[0]
        operands = [self.operands(x, False) for x in op.inputs]
        unchecked = {"checked": False} if "checked" in op.attributes else {}
        re = _like(op, [each[0] for each in operands], spec)
        return re, _like(op, [each[-1] for each in operands], spec, **unchecked)


def _parts_if_stacked(x: Value) -> Sequence[Value]:
    op = x.defining_op
    if op is None or op.name != "concat" or any(part.shape[-1] != 1 for part in op.inputs):
        return [x]
    return [part.reshape(x.shape[:-1]) for part in op.inputs]


def _matmul(x: _Complex, y: _Complex) -> Sequence[Value]:
    """One real product, which reads the larger operand where it lies."""
    if y.is_real:
        return x.parts.map(lambda part: build.matmul(part, y.parts.re))
    *batch, rows, depth = x.parts.re.shape
    columns, rank = y.parts.re.shape[-1], len(batch)
    if columns == 1 and not x.is_real:  # Two columns would leave a product's vectors empty.
        terms = x.parts * y.parts.map(lambda part: part.reshape((*batch, 1, depth)))
        return terms.map(lambda part: build.reduce(part, [rank + 1], "sum"))
    if x.is_real or bounds.typical(rows) < bounds.typical(columns):
        left = x.parts.re if x.is_real else build.concat(x.parts, rank)
        product = build.matmul(left, y.interleaved.reshape((*batch, depth, 2 * columns)))
        if x.is_real:
            return [product.reshape((*batch, rows, columns, 2))]
        halves = pairs.unstacked(product.reshape((*batch, 2, rows, columns, 2)), rank)
        of_real, of_imaginary = (pairs.unstacked(half, rank + 2) for half in halves)
        return of_real + of_imaginary.times_i()
    blocks = Pair(y.interleaved, pairs.stacked(y.parts.times_i(), rank + 2))
    right = pairs.stacked(blocks, rank + 1).reshape((*batch, 2 * depth, 2 * columns))
    product = build.matmul(x.interleaved.reshape((*batch, rows, 2 * depth)), right)
    return [product.reshape((*batch, rows, columns, 2))]
