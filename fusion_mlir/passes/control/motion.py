"""Loop-invariant code motion, and its reverse for the values that are free to recompute."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence

from fusion_mlir.ir import bounds, control, sizes
from fusion_mlir.ir.graph import Graph, ancestors, copy_operations
from fusion_mlir.ir.module import Module, bottom_up, map_regions
from fusion_mlir.ir.primitives import VIEWS, Family
from fusion_mlir.ir.values import BIND_SIZE, FOR, WHILE, Operation, Value, next_serial
from fusion_mlir.kernels.terms import arithmetic_cost
from fusion_mlir.targets import Options

_FEW_ELEMENTS = 16  # LLVM hoists the work on these, which stay in registers.
_MAX_SUNK = 32  # The longest chain of operations that moves into a region.


def hoist_invariants(module: Module, options: Options) -> None:
    """Moves costly work that is the same at every step out of loops, and constants into regions.

    Cheap element-wise work stays, since it fuses into its consumers for less than a load costs.
    """
    for name, graph in module.items():
        module[name] = _with_constants_sunk(bottom_up(graph, _hoisted))


def _is_costly(op: Operation, users: Sequence[Operation]) -> bool:
    if op.regions:
        return op.is_control
    if not op.inputs or bounds.typical(op.inputs[0].size) <= _FEW_ELEMENTS:
        return False
    if op.name == "permute":  # A matmul reads its right operand fastest in rows.
        return any(user.name == "matmul" and user.inputs[1] in op.outputs for user in users)
    return op.family is Family.COLLECTIVE or arithmetic_cost(op.name) > 1


def _hoisted(graph: Graph) -> Graph:
    def rewrite(loop: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if loop.name not in (FOR, WHILE):
            return loop.with_inputs(inputs).outputs
        return control.reopen(loop, inputs, functools.partial(_step_without_invariants, loop))

    return graph.clone(rewrite) if control.has_control(graph) else graph


def _step_without_invariants(loop: Operation, body: Graph, arguments: list[Value]) -> control.Arm:
    invariant, matmuls = set(body.arguments[len(body.writes) :]), []
    surely_runs = loop.name == FOR and sizes.is_less(0, loop.attributes["count"])
    for op in body.operations:
        matmuls += [op] * (op.name == "matmul")
        may_move = surely_runs or not control.may_not_end(op)
        if may_move and invariant.issuperset(op.inputs) and loop.index not in op.symbols:
            invariant.update(op.outputs)
    moved = {op for op in body.operations if op.outputs[0] in invariant and _is_costly(op, matmuls)}
    outside = dict(zip(body.arguments, arguments, strict=True))
    copy_operations(ancestors(value for each in moved for value in each.outputs), outside)

    def inside(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        return [outside[v] for v in op.outputs] if op in moved else op.with_inputs(inputs).outputs

    return control.arm_of(next_serial(), body, arguments, body.inline(arguments, inside))


def _rematerialised(value: Value) -> Value:
    """A new copy of `value` if it is a constant, a size, an iota or one of those repeated."""
    op = source = value.defining_op
    while source is not None and source.name in ("reshape", "broadcast"):
        source = source.inputs[0].defining_op
    if op is None or source is None or source.name not in ("constant", "size", "iota"):
        return value
    return op.with_inputs(tuple(map(_rematerialised, op.inputs))).outputs[0]


def _fuses(op: Operation) -> bool:
    if op.regions or bounds.typical(op.outputs[0].size) <= _FEW_ELEMENTS:
        return False
    return op.name in (*VIEWS, "concat") or op.family is Family.ELEMENTWISE


def _with_constants_sunk(graph: Graph) -> Graph:
    def sunk(old: Value, new: Value, depth: int = 0) -> Value:
        """A new copy of a value that has one use and would fuse, as `x + 1` in `(x + 1)[mask]`."""
        op, copy = old.defining_op, new.defining_op
        if op is None or copy is None or not _fuses(op) or uses[old] > 1 or depth == _MAX_SUNK:
            return _rematerialised(new)
        inputs = (sunk(*pair, depth + 1) for pair in zip(op.inputs, copy.inputs, strict=True))
        return copy.with_inputs(tuple(inputs)).outputs[0]

    def rewrite(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if not op.is_control:
            return op.with_inputs(inputs).outputs
        # A `bind_size` runs once, so work that moves into it is not repeated.
        originals = dict(zip(inputs, op.inputs, strict=True)) if op.name == BIND_SIZE else {}

        def body(region: Graph, arguments: list[Value]) -> control.Arm:
            start = next_serial()
            arguments = [sunk(originals.get(x, Value(x.spec)), x) for x in arguments]
            return control.arm_of(start, region, arguments, region.inline(arguments))

        return control.reopen(op, inputs, body)

    if not control.has_control(graph):
        return graph
    uses = collections.Counter(x for op in graph.operations for x in set(op.inputs))
    uses.update(graph.returned)
    return map_regions(graph.clone(rewrite), _with_constants_sunk)
