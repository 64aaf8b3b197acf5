"""Turns the join of a list that a loop filled into one write for each step.

`np.array(energies)` is otherwise a kernel of thousands of operands, all alive until the end. The
writes repeat with the loop, and so are cut and shared with it.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence

import attrs

from fusion_mlir.compiler.rerolling.pieces import is_free
from fusion_mlir.ir.attributes import Attributes
from fusion_mlir.ir.dtypes import Literal
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Operation, Value

_MANY_PARTS = 64


def written_stepwise(graph: Graph) -> Graph:
    """A graph with the same results, in which no join has many computed parts."""
    if sum(op.name == "concat" for op in graph.operations) < _MANY_PARTS:
        return graph
    rewriting = _Rewriting(graph)
    previous: Sequence[Value] = ()

    def rewrite(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        nonlocal previous
        if op not in rewriting.roots:  # Each root follows the last write that replaces it.
            previous = op.with_inputs(inputs).outputs
        return previous

    return attrs.evolve(graph, operations=rewriting.operations()).clone(rewrite)


class _Rewriting:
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
                joins, parts = self._tree(op)
                seen.update(map(id, joins))
                if len({id(self._source(part)) for part in parts}) >= _MANY_PARTS:
                    self._displaced.update(map(id, joins))
                    self._write_parts(op, parts)
        ordered = self._after[-1]
        for position, op in enumerate(self._graph.operations):
            ordered += [] if id(op) in self._displaced else [op]
            ordered += self._after.get(position, ())
        # A view that two joins read was moved for both.
        return tuple({id(op): op for op in ordered}.values())

    def _tree(self, root: Operation) -> tuple[list[Operation], list[Value]]:
        joins, parts, pending = [root], [], list(reversed(root.inputs))
        while pending:
            op = (tensor := pending.pop()).defining_op
            is_join = op is not None and (op.name, op.attributes) == ("concat", root.attributes)
            if op is not None and is_join and self._uses[tensor] == 1:
                joins.append(op)
                pending += reversed(op.inputs)
            else:
                parts.append(tensor)
        return joins, parts

    def _lineage(self, part: Value) -> Iterator[Operation]:
        """The views that lead to `part`, from the last, and then what they look at."""
        op = part.defining_op
        while op is not None:
            yield op
            op = op.inputs[0].defining_op if is_free(op) and op.inputs else None

    def _source(self, part: Value) -> Operation | None:
        return next((op for op in self._lineage(part) if not is_free(op)), None)

    def _write_parts(self, root: Operation, parts: list[Value]) -> None:
        [whole], axis = root.outputs, root.attributes["axis"]

        def made(
            name: str, inputs: tuple[Value, ...], spec: TensorSpec, **given: object
        ) -> Operation:
            return Operation(name, inputs, (spec,), Attributes(given), root.location)

        ones = (1,) * len(whole.shape)
        zero = made("constant", (), TensorSpec((), whole.dtype), value=Literal.of(0, whole.dtype))
        single = made("reshape", zero.outputs, TensorSpec(ones, whole.dtype), shape=ones)
        last = made("broadcast", single.outputs, whole.spec, shape=whole.shape)
        self._after[-1] += zero, single, last

        offsets: Iterator[Size] = itertools.accumulate((p.shape[axis] for p in parts), initial=0)
        times = [self._positions.get(id(self._source(part)), -1) for part in parts]
        writes = sorted(zip(times, offsets, parts, strict=False), key=lambda write: write[0])
        for time, offset, part in writes:
            views = [op for op in self._lineage(part) if is_free(op)][::-1]
            self._displaced.update(map(id, views))
            starts = tuple(offset if each == axis else 0 for each in range(len(ones)))
            last = made(
                "update_slice", (*last.outputs, part), whole.spec, starts=starts, steps=ones
            )
            self._after[time] += *views, last
        self._after[time].append(root)
        self.roots.add(root)
