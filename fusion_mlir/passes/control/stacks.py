"""Runs the steps of a loop over a stack together, with a last axis for the step on every value."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.ir import bounds, build, control, dtypes, sizes
from fusion_mlir.ir.batching import batched_attributes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.module import Module, bottom_up
from fusion_mlir.ir.sizes import LoopIndex, Size
from fusion_mlir.ir.substitution import substitute_sizes, with_short_indices
from fusion_mlir.ir.values import BIND_SIZE, FOR, WHILE, Operation, Value, elementwise, record_all
from fusion_mlir.targets import Options, Target

# The elements of an operand, over all lanes: as many as should stay in L1, and in L2.
_CACHED_ELEMENTS, _MAX_ELEMENTS = 1 << 11, 1 << 15
_MIN_STEPS, _MAX_UNROLLED = 4, 3


def vectorise_stacks(module: Module, options: Options) -> None:
    """Runs a loop that applies a named `function` to a stack with a vector lane for each step.

    Inner loops stay, and take all lanes in step. A GPU takes the whole stack at once. A CPU takes
    as many lanes as stay in its cache, in a `parallel` loop, and leaves large steps as they are.
    The loop over a stack of one is removed.
    """

    def rewrite(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if "function" not in op.attributes or (index := op.index) is None:
            return op.with_inputs(inputs).outputs
        if index.count == 0:
            return inputs[: len(op.result_types)]
        if index.count == 1:
            return substitute_sizes(op.regions[0], {index: 0}).apply(inputs, _for_one_entry)
        try:
            with AtLocation(op.location):
                return _vectorised(op, index, inputs, options.target)
        except _NoLanes:
            return op.with_inputs(inputs).outputs

    for name, graph in module.items():
        if any("function" in op.attributes for op in graph.walk()):
            module[name] = with_short_indices(bottom_up(graph, lambda x: x.clone(rewrite)))


class _NoLanes(Exception):
    """The loop stays as it is."""


def _for_one_entry(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
    """Unrolls the short inner loops, so that a tiny matrix stays in registers."""
    index, count = op.index, len(op.result_types)
    is_inner = op.name == FOR and not control.has_control(op.regions[0])
    if is_inner and index and isinstance(index.count, int) and index.count <= _MAX_UNROLLED:
        carried = list(inputs[:count])
        for number in range(index.count):
            step = substitute_sizes(op.regions[0], {index: number})
            carried = step.apply([*carried, *inputs[count:]])
        return carried
    is_whole = op.name == "update_slice" and inputs[0].shape == inputs[1].shape
    is_forward = is_whole and set(op.attributes["steps"]) <= {1}
    return [inputs[1]] if is_forward else op.with_inputs(inputs).outputs


def _lane_count(loop: Operation, index: LoopIndex, target: Target) -> int:
    [body], lanes = loop.regions, target.vector_bytes // dtypes.FLOAT64.itemsize
    elements = max(bounds.typical(sizes.product(x.shape[1:])) for x in body.arguments)
    if bounds.typical(index.count) < _MIN_STEPS or elements * lanes > _MAX_ELEMENTS:
        raise _NoLanes
    if any(op.name == "matmul" for op in body.walk()):
        raise _NoLanes
    # A second vector hides the latency of the first. Over several loops that outweighs the cache.
    if 2 * lanes * elements <= _CACHED_ELEMENTS or sum(op.is_control for op in body.walk()) > 1:
        lanes *= 2
    return min(lanes, index.count) if isinstance(index.count, int) else lanes


def _vectorised(
    loop: Operation, index: LoopIndex, inputs: Sequence[Value], target: Target
) -> Sequence[Value]:
    [body], count, total = loop.regions, len(loop.result_types), index.count
    lanes = _lane_count(loop, index, target) if target.kind == "cpu" else total
    if lanes == total:
        return _Lanes(index, total).stack(body, inputs, 0, total)
    chunk = control.new_index(sizes.ceildiv(total, lanes))
    first = chunk.expr * lanes
    is_even = sizes.exact_quotient(total, lanes) is not None
    valid = lanes if is_even else sizes.minimum(lanes, total - first)

    def step(*results: Value) -> Sequence[Value]:
        return _Lanes(index, lanes).stack(body, [*results, *inputs[count:]], first, valid)

    arm = control.trace_arm(inputs[:count], step)
    return control.close(FOR, inputs[:count], [arm], index=chunk, parallel=True)


@attrs.define
class _Lanes:
    """Records operations for all lanes."""

    index: LoopIndex
    count: Size
    _varying: set[Value] = attrs.Factory(set)  # The new values that have the axis.

    def stack(
        self, body: Graph, arguments: Sequence[Value], first: Size, valid: Size
    ) -> list[Value]:
        """The body's results after the `valid` steps from `first` on."""

        def rewrite(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
            if self.index not in op.symbols:
                if any(x in body.arguments for x in op.inputs):
                    raise _NoLanes
                return self._rewrite(op, inputs)
            if not self._is_own_row(op, body):
                raise _NoLanes
            if op.name == "slice":
                return self._marked([self._rows(inputs[0], first, valid)])
            part = build.narrow(self._spread(inputs[1]), op.inputs[1].ndim, 0, valid)
            rows = _lanes_first(part).reshape((valid, *part.shape[1:-1]))
            return [build.update_slice(inputs[0], rows, (first, *[0] * (rows.ndim - 1)))]

        return body.apply(arguments, rewrite)

    def _is_own_row(self, op: Operation, body: Graph) -> bool:
        """Whether it reads the step's row of a captured stack, or writes that of a carried one."""
        carried = len(body.writes)
        if op.name == "slice" and op.inputs[0] in body.arguments[carried:]:
            shape = op.attributes["shape"]
        elif op.name == "update_slice" and op.outputs[0] in body.returned:
            shape = op.inputs[1].shape
        else:
            return False
        stack = op.inputs[0]
        where = [*op.attributes["starts"]], {*op.attributes["steps"]}, shape
        own = [self.index.expr, *[0] * (stack.ndim - 1)], {1}, (1, *stack.shape[1:])
        return stack in body.arguments and where == own

    def _rows(self, stack: Value, first: Size, valid: Size) -> Value:
        if valid == self.count:
            rows = build.narrow(stack, 0, first, valid)
        else:  # The lanes past the end repeat the last step.
            steps = elementwise("min", build.iota(self.count), valid - 1) + first
            rows = build.take(stack, steps, 0, checked=False)
        return _lanes_last(rows).reshape((1, *stack.shape[1:], self.count))

    def _marked(self, values: Sequence[Value]) -> Sequence[Value]:
        self._varying.update(values)
        return values

    def _spread(self, x: Value) -> Value:
        if x in self._varying:
            return x
        return self._marked([x.reshape((*x.shape, 1)).broadcast_to((*x.shape, self.count))])[0]

    def _rewrite(self, op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if self._varying.isdisjoint(inputs):
            return op.with_inputs(inputs).outputs
        with AtLocation(op.location):
            if op.regions:
                return self._marked(self._control(op, inputs))
            operands = list(map(self._spread, inputs))
            if op.name in ("conv", "window", "check") or op.attributes.get("checked"):
                raise _NoLanes
            if op.name == "matmul":
                return self._marked([_lanes_last(build.matmul(*map(_lanes_first, operands)))])
            if op.name == "pad":
                if inputs[1] in self._varying:
                    raise _NoLanes
                operands[1] = inputs[1]
            given = batched_attributes(op, self.count, first=False)
            return self._marked(record_all(op.name, *operands, **given))

    def _control(self, op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
        """Every carried value varies. A `while` goes on until its last lane has ended."""
        count, selector = len(op.result_types), control.selector(op)
        if op.name not in (FOR, WHILE, BIND_SIZE) or "parallel" in op.attributes:
            raise _NoLanes
        if selector is not None and inputs[count] in self._varying:
            raise _NoLanes
        initial, [region] = list(map(self._spread, inputs[:count])), op.regions

        def step(*carried: Value) -> list[Value]:
            finals = region.apply([*self._marked(carried), *inputs[count:]], self._rewrite)
            return list(map(self._spread, finals))

        if op.name == WHILE:
            initial = _with_any(initial)
            arm = control.trace_arm(initial, lambda _, *x: _with_any(step(*x)))
            return control.close(WHILE, initial, [arm], index=op.index)[1:]
        arm, number = control.trace_arm(initial, step), None if selector is None else inputs[count]
        return control.close(op.name, initial, [arm], index=op.index, selector=number)


def _with_any(carried: list[Value]) -> list[Value]:
    """Puts a flag in front: whether any lane of the first value is true."""
    return [build.reduce(carried[0].astype(dtypes.INT32), [0], "sum", keepdims=False) > 0, *carried]


def _lanes_first(x: Value) -> Value:
    return x.permute([x.ndim - 1, *range(x.ndim - 1)])


def _lanes_last(x: Value) -> Value:
    return x.permute([*range(1, x.ndim), 0])
