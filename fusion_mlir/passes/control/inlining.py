"""Records a region's operations again, with each write as one update of a whole carried array."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.ir import checks
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.updates import UPDATES, base_of, versions_of
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.passes.buffers.places import as_write, is_identity, same_view, written


def owners_of(region: Graph) -> dict[Value, int]:
    """For each version of a carried array that is only updated, that array's position."""
    pairs = enumerate(zip(region.returned, region.arguments, strict=False))
    return {
        version: position
        for position, (final, initial) in pairs
        for version in (versions_of(final, initial) or () if initial.shape else ())
    }


def inline_flat(
    region: Graph, arguments: Sequence[Value], condition: Value | None = None
) -> dict[Value, Value]:
    """`region.inline`. Under a `condition` of rank 0, no write happens and no check fails."""
    owners, current = owners_of(region), list(arguments)

    def rewrite(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        with AtLocation(op.location):
            copy = checks.with_explicit_check(op, inputs, condition)
            return [
                link(owners[old], copy, new) if old in owners else new
                for old, new in zip(op.outputs, copy.outputs, strict=True)
            ]

    def link(position: int, op: Operation, result: Value) -> Value:
        before = current[position]
        if op.is_control:
            current[position] = result
            return result
        if op.name not in UPDATES:
            return before if is_identity(result, before) else result
        write = as_write(op, before)
        if 0 not in write.place.shape:
            is_masked = condition is not None or write.mask is not None
            current[position] = written(write, before, condition, in_place=is_masked)
        return same_view(base_of(op), before, current[position])

    return region.inline(arguments, rewrite)
