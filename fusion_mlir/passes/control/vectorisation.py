"""Turns a loop of independent steps into operations on whole arrays, or marks it `parallel`."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.errors import ShapeError
from fusion_mlir.ir import bounds, build, control, dtypes, sizes
from fusion_mlir.ir.batching import batched_attributes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.module import Module, rewrite_graphs
from fusion_mlir.ir.primitives import VIEWS
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import LoopIndex, Size
from fusion_mlir.ir.values import CALL, FOR, Operation, Value, constant, next_serial, record_all
from fusion_mlir.passes.control.branches import without_branches
from fusion_mlir.passes.control.dependence import has_independent_steps
from fusion_mlir.passes.control.inlining import inline_flat, owners_of
from fusion_mlir.targets import Options

# An intermediate of all steps may be this many times as large as the loop's largest operand.
_MAX_GROWTH = 4


def vectorise_loops(module: Module, options: Options) -> None:
    """Runs all steps of a `for` at once if they are independent, inner loops first.

    Each value gains an axis for the step, and the usual fusion and schedules then apply. A loop
    that holds other loops, or whose intermediates would grow too large, is marked `parallel`.
    """
    rewrite_graphs(module, _vectorised)


def _vectorised(graph: Graph) -> Graph:
    if not control.has_control(graph):
        return graph
    made: list[Value] = []

    def flat(region: Graph, arguments: list[Value]) -> control.Arm:
        return control.arm_of(next_serial(), region, arguments, inline_flat(region, arguments))

    def rewrite(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if not op.is_control or any(each.name == CALL for x in op.regions for each in x.walk()):
            return op.with_inputs(inputs).outputs
        loop = control.reopen(op, inputs, flat)[0].defining_op
        assert loop is not None
        index, body = loop.index, loop.regions[0]
        if loop.name != FOR or index is None or not has_independent_steps(body, index):
            return loop.outputs
        try:
            body = without_branches(body, in_vectors=True)
            mapping = body.inline(loop.inputs, _AllSteps(body, index).rewrite)
        except (_Unvectorisable, ShapeError):
            return control.reopen(loop, loop.inputs, flat, parallel=True)
        made.extend(mapping.values())
        return [mapping[final] for final in body.returned]

    return graph.clone(rewrite).extended(made)  # For their checks.


class _Unvectorisable(Exception):
    pass


class _AllSteps:
    """Records each operation for all steps. A value that varies has them along its first axis."""

    def __init__(self, body: Graph, index: LoopIndex) -> None:
        self._index, self._count = index, sizes.maximum(index.count, 0)
        self._versions = owners_of(body)
        # Only an empty array can be replaced as a whole by steps that are independent.
        carried = zip(body.returned, body.arguments, strict=False)
        if any(final is not initial and final not in self._versions for final, initial in carried):
            raise _Unvectorisable
        self._varying: set[Value] = set()  # Of the body's own values.
        self._limit = _MAX_GROWTH * max(bounds.typical(value.size) for value in body.arguments)

    def rewrite(self, op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        varies = [value in self._varying for value in op.inputs]
        shapes = (size for spec in op.result_types for size in spec.shape)
        if op.regions or op.name == "conv" or self._index in sizes.symbols_of(*shapes):
            raise _Unvectorisable
        if not any(varies) and self._index not in op.symbols and op.name != "check":
            return op.with_inputs(inputs).outputs
        with AtLocation(op.location):
            operands = [
                x if is_varying else x.broadcast_to((self._count, *x.shape))
                for x, is_varying in zip(inputs, varies, strict=True)
            ]
            if op.outputs[0] in self._versions:
                return [self._update(op, inputs[0], operands[1:])]
            self._varying.update(op.outputs)
            if self._index in op.symbols:
                return [self._indexed(op, inputs, any(varies))]
            results = self._with_step_axis(op, inputs, operands, varies)
        if op.name not in VIEWS and bounds.typical(results[0].size) > self._limit:
            raise _Unvectorisable
        return results

    def _with_step_axis(
        self, op: Operation, inputs: Sequence[Value], operands: list[Value], varies: list[bool]
    ) -> Sequence[Value]:
        if op.name == "pad":
            if varies[1]:
                raise _Unvectorisable
            operands[1] = inputs[1]
        if op.name == "matmul" and inputs[1].ndim == 2 and not varies[1]:
            rows = inputs[0].reshape((self._count * inputs[0].shape[1], inputs[0].shape[2]))
            return [build.matmul(rows, inputs[1]).reshape((self._count, *op.outputs[0].shape))]
        return record_all(op.name, *operands, **batched_attributes(op, self._count, first=True))

    def _affine(self, size: Size) -> tuple[Size, Size]:
        parts = sizes.linear_in(size, self._index)
        if parts is None or self._index in sizes.symbols_of(*parts):
            raise _Unvectorisable
        return parts

    def _moving_axis(self, op: Operation) -> tuple[int, int, Size]:
        """The one axis along which a slice or an update moves, its stride, and its first start."""
        strides = [self._affine(start) for start in op.attributes.get("starts", ())]
        moving = [axis for axis, (stride, _) in enumerate(strides) if stride != 0]
        if len(moving) != 1 or not isinstance(stride := strides[moving[0]][0], int):
            raise _Unvectorisable
        return moving[0], stride, strides[moving[0]][1]

    def _indexed(self, op: Operation, inputs: Sequence[Value], of_varying: bool) -> Value:
        count = self._count
        if op.name == "size":
            stride, first = self._affine(op.attributes["value"])
            return build.iota(count) * constant(stride, dtypes.INT64) + first
        if op.name != "slice" or of_varying:
            raise _Unvectorisable
        axis, stride, first = self._moving_axis(op)
        shape, steps = op.attributes["shape"], op.attributes["steps"]
        starts = replace(op.attributes["starts"], axis, first)
        others = [each for each in range(len(shape)) if each != axis]
        if shape[axis] == 1:
            steps = (*steps[:axis], stride, *steps[axis + 1 :])
            rows = build.slice_(inputs[0], starts, replace(shape, axis, count), steps)
            return rows.permute([axis, *others]).reshape((count, *shape))
        if stride < 0 or steps[axis] != 1 or not sizes.is_less(0, shape[axis]):
            raise _Unvectorisable
        span = sizes.maximum((count - 1) * stride + shape[axis], 0)
        spanned = build.slice_(inputs[0], starts, replace(shape, axis, span), steps)
        windows = build.window(spanned, axis, shape[axis], stride)
        order = [axis, *others[:axis], len(shape), *others[axis:]]
        return build.conform(windows.permute(order), (count, *shape))

    def _update(self, op: Operation, array: Value, parts: Sequence[Value]) -> Value:
        axis, stride, first = self._moving_axis(op)
        shape, steps = op.inputs[1].shape, op.attributes["steps"]
        if shape[axis] != 1 and (shape[axis], steps[axis]) != (stride, 1):
            raise _Unvectorisable
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)]
        joined = replace(shape, axis, self._count * shape[axis])
        [updated] = record_all(
            op.name,
            array,
            *(part.permute(order).reshape(joined) for part in parts),
            starts=replace(op.attributes["starts"], axis, first),
            steps=(*steps[:axis], stride if shape[axis] == 1 else 1, *steps[axis + 1 :]),
        )
        return updated
