"""Rewrites the concatenation of a list that a loop filled as one slice update per iteration.

`np.array(energies)` is otherwise a kernel of thousands of operands, all live until the end. The
updates repeat with the loop, so they are partitioned and shared with its body.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence

import attrs

from fusion_mlir.compiler.rerolling.segments import is_rematerialisable
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.dtypes import Literal
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Operation, Value

_MANY_PARTS = 64


def concats_to_updates(graph: Graph) -> Graph:
    """A graph with the same results, in which no concatenation has many computed operands."""
    if sum(op.name == "concat" for op in graph.operations) < _MANY_PARTS:
        return graph
    expansion = _ConcatExpansion(graph)
    previous: Sequence[Value] = ()

    def rewrite(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        nonlocal previous
        if op not in expansion.roots:  # Each root follows the last write that replaces it.
            previous = op.with_inputs(inputs).outputs
        return previous

    return attrs.evolve(graph, operations=expansion.operations()).clone(rewrite)


class _ConcatExpansion:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        read = [value for op in graph.operations for value in op.inputs] + graph.returned
        self._uses = collections.Counter(read)
        self._positions = {id(op): n for n, op in enumerate(graph.operations)}
        self._displaced: set[int] = set()  # The `id` of each operation that is dropped or moved.
        self._after: dict[int, list[Operation]] = collections.defaultdict(list)
        self.roots: set[Operation] = set()

    def operations(self) -> tuple[Operation, ...]:
        seen: set[int] = set()
        for op in reversed(self._graph.operations):
            if op.name == "concat" and id(op) not in seen:
                concats, parts = self._tree(op)
                seen.update(map(id, concats))
                if len({id(self._source(part)) for part in parts}) >= _MANY_PARTS:
                    self._displaced.update(map(id, concats))
                    self._write_parts(op, parts)
        ordered = self._after[-1]
        for position, op in enumerate(self._graph.operations):
            ordered += [] if id(op) in self._displaced else [op]
            ordered += self._after.get(position, ())
        # A view that two concatenations read was moved for both.
        return tuple({id(op): op for op in ordered}.values())

    def _tree(self, root: Operation) -> tuple[list[Operation], list[Value]]:
        concats, parts, pending = [root], [], list(reversed(root.inputs))
        while pending:
            op = (value := pending.pop()).defining_op
            is_concat = op is not None and (op.name, op.attributes) == ("concat", root.attributes)
            if op is not None and is_concat and self._uses[value] == 1:
                concats.append(op)
                pending += reversed(op.inputs)
            else:
                parts.append(value)
        return concats, parts

    def _producers(self, part: Value) -> Iterator[Operation]:
        """The views that define `part`, last first, and then the producer of their operand."""
        op = part.defining_op
        while op is not None:
            yield op
            op = op.inputs[0].defining_op if is_rematerialisable(op) and op.inputs else None

    def _source(self, part: Value) -> Operation | None:
        return next((op for op in self._producers(part) if not is_rematerialisable(op)), None)

    def _write_parts(self, root: Operation, parts: list[Value]) -> None:
        [whole], axis = root.outputs, root.attributes["axis"]

        def operation(
            name: str, inputs: tuple[Value, ...], spec: TensorSpec, **attributes: object
        ) -> Operation:
            return Operation(name, inputs, (spec,), Attributes(attributes), root.location)

        ones = (1,) * len(whole.shape)
        zero = operation(
            "constant", (), TensorSpec((), whole.dtype), value=Literal.of(0, whole.dtype)
        )
        single = operation("reshape", zero.outputs, TensorSpec(ones, whole.dtype), shape=ones)
        last = operation("broadcast", single.outputs, whole.spec, shape=whole.shape)
        self._after[-1] += zero, single, last

        offsets: Iterator[Size] = itertools.accumulate((p.shape[axis] for p in parts), initial=0)
        positions = [self._positions.get(id(self._source(part)), -1) for part in parts]
        writes = sorted(zip(positions, offsets, parts, strict=False), key=lambda write: write[0])
        for position, offset, part in writes:
            views = [op for op in self._producers(part) if is_rematerialisable(op)][::-1]
            self._displaced.update(map(id, views))
            starts = tuple(offset if each == axis else 0 for each in range(len(ones)))
            last = operation(
                "update_slice", (*last.outputs, part), whole.spec, starts=starts, steps=ones
            )
            self._after[position] += *views, last
        self._after[position].append(root)
        self.roots.add(root)
