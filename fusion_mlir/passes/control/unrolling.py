"""Puts several steps of a loop over whole arrays into one, so that they fuse and need no copy."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.ir import bounds, control, sizes
from fusion_mlir.ir.module import Module, rewrite_graphs
from fusion_mlir.ir.primitives import Family
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.substitution import substitute_sizes
from fusion_mlir.ir.updates import chain_of, is_sparse
from fusion_mlir.ir.values import FOR, Operation, Value
from fusion_mlir.kernels.terms import arithmetic_cost
from fusion_mlir.targets import Options

_MIN_ELEMENTS = 256  # Fewer are copied in no time.
_MAX_OPERATIONS = 160
# A chain of element-wise steps is fused up to this cost, from which memory no longer bounds it.
_MAX_FUSED_COST, _MAX_FUSED_STEPS = 64, 16


def unroll_loops(module: Module, options: Options) -> None:
    """Unrolls each `for` that replaces most of a large array at each step.

    A stencil cannot write over what it reads, so a single step needs a copy. Of two steps, the
    first writes a temporary and the second writes back. Swapped buffers return to their places too.
    """

    def rewrite(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        if op.name != FOR or "parallel" in op.attributes or (factor := _factor(op)) == 1:
            return op.with_inputs(inputs).outputs
        count = sizes.maximum(op.attributes["count"], 0)
        carried = _steps(op, inputs, 0, count // factor, factor)
        remainder = sizes.minimum(count % factor, factor - 1)
        # A known remainder is one step of that many, so that it fuses too.
        rest = (1, remainder) if isinstance(remainder, int) and remainder else (remainder, 1)
        return _steps(op, [*carried, *inputs[len(carried) :]], count - count % factor, *rest)

    rewrite_graphs(module, lambda g: g.clone(rewrite) if control.has_control(g) else g)


def _factor(loop: Operation) -> int:
    [body] = loop.regions
    if len(body.operations) > _MAX_OPERATIONS or any(op.regions for op in body.operations):
        return 1
    if any(op.name in ("matmul", "conv", "sort", "partition", "check") for op in body.operations):
        return 1
    parts = (op.inputs[1] for op in body.operations if op.name == "update_slice")
    if any(loop.index in sizes.symbols_of(*part.shape) for part in parts):
        return 1  # It works in place on a part that shrinks or grows, as an elimination does.
    if not any(map(_replaces_large_array, body.returned, body.arguments)):
        return 1
    arrays = [op for op in body.operations if op.outputs[0].size != 1 and op.name != "broadcast"]
    if any(op.family is not Family.ELEMENTWISE for op in arrays):
        return 2
    steps = _MAX_FUSED_COST // max(sum(arithmetic_cost(op.name) for op in arrays), 1)
    return min(1 << max(steps.bit_length() - 1, 0), _MAX_FUSED_STEPS)


def _replaces_large_array(final: Value, initial: Value) -> bool:
    if final is initial or bounds.typical(final.size) < _MIN_ELEMENTS:
        return False
    return (chain := chain_of(final, initial)) is None or not is_sparse(chain, any_whole=True)


def _steps(
    loop: Operation, inputs: Sequence[Value], first: Size, count: Size, factor: int
) -> Sequence[Value]:
    """A loop of `count` steps, each of which is `factor` of the original's, from its `first` on."""
    old, [body], carried = loop.index, loop.regions, len(loop.result_types)
    assert old is not None
    if count == 0:
        return inputs[:carried]
    index = attrs.evolve(old, count=count)
    first += 0 if count == 1 else index.expr * factor

    def steps(*values: Value) -> Sequence[Value]:
        for offset in range(factor):
            step = substitute_sizes(body, {old: first + offset})
            values = tuple(step.apply([*values, *inputs[carried:]]))
        return values

    if count == 1:
        return steps(*inputs[:carried])
    arm = control.trace_arm(inputs[:carried], steps)
    return control.close(FOR, inputs[:carried], [arm], index=index, location=loop.location)
