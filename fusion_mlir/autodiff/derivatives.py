"""Reverse-mode differentiation: one backward sweep, which records more primitives."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from fusion_mlir.autodiff import composites, cotangents
from fusion_mlir.autodiff.cotangents import Cotangent
from fusion_mlir.ir import build, dtypes
from fusion_mlir.ir.graph import toposort
from fusion_mlir.ir.locations import AtLocation, Location
from fusion_mlir.ir.values import Operation, Value, record


def variable(x: Value) -> Value:
    """A copy of `x` to differentiate by. Other uses of `x` then count as constants."""
    return record("reshape", x, shape=x.shape)


def gradients(total: Value, variables: Sequence[Value]) -> list[Value]:
    """The gradient of `total`, of rank 0, with respect to each result of `variable`."""
    # Only an operation's first result can hold floats, so the operation can stand for it.
    active = {x.defining_op for x in variables}
    needs_mask: set[Operation | None] = set()
    operations = []
    for op in toposort([total], variables)[0]:
        if op.result_types[0].dtype in dtypes.FLOATS and any(
            x.defining_op in active for x in op.inputs
        ):
            active.add(op)
            operations.append(op)
            if cotangents.scales(op) or (not cotangents.mixes(op) and _reads(op, needs_mask)):
                needs_mask.add(op)
    found: dict[Operation | None, Cotangent] = {
        total.defining_op: Cotangent(build.full((), 1, total.dtype))
    }
    for op in reversed(operations):
        if op not in found:
            continue
        where = op.location
        with AtLocation(Location(f"grad of {where.operation}", where.file, where.line)):
            for x, part in _backward(op, found.pop(op), with_masks=op in needs_mask):
                if x.defining_op in active and x.index == 0:
                    part = part if x.defining_op in needs_mask else Cotangent(part.value)
                    found[x.defining_op] = (
                        found[x.defining_op] + part if x.defining_op in found else part
                    )
    return [
        found[x.defining_op].value if x.defining_op in found else build.full(x.shape, 0, x.dtype)
        for x in variables
    ]


def _reads(op: Operation, producers: Collection[Operation | None]) -> bool:
    return any(x.defining_op in producers for x in op.inputs)


def _backward(
    op: Operation, cotangent: Cotangent, *, with_masks: bool
) -> Iterator[tuple[Value, Cotangent]]:
    """The operands of `op`, or of the composite function that ends in it, with their cotangents."""
    result = op.outputs[0]
    if (composite := composites.match(result)) is None:
        parts = cotangents.pull_back(op, cotangent, with_masks=with_masks)
        yield from ((x, p) for x, p in zip(op.inputs, parts, strict=False) if p is not None)
        return
    partials, operands = composite
    derivatives = partials(result, *(operand.applied() for operand in operands))
    for operand, derivative in zip(operands, derivatives, strict=True):
        if derivative is not None:
            part = cotangent.masked(cotangent.value * derivative)
            for view in operand.views:
                [pulled] = cotangents.pull_back(view, part, with_masks=with_masks)
                assert pulled is not None
                part = pulled
            yield operand.source, part
