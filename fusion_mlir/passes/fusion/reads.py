"""A kernel's read of a value: which of its loops the index follows, and so how often it repeats."""

from __future__ import annotations

from typing import NamedTuple

from fusion_mlir.ir import sizes
from fusion_mlir.kernels import indices
from fusion_mlir.kernels.indices import Index, estimate
from fusion_mlir.passes.fusion.groups import FusionGroup

VECTOR_ELEMENTS = 64  # Of a CPU's unrolled vector.
# Code outside the innermost loop is not vectorised.
_SCALAR_PENALTY = 8


class Read(NamedTuple):
    group: FusionGroup
    at: Index

    @property
    def variables(self) -> set[sizes.Symbol]:
        return {symbol for symbol in sizes.symbols_of(*self.at) if symbol.extent is not None}

    @property
    def distinct_indices(self) -> int:
        return estimate(indices.count(list(self.variables)))

    @property
    def is_factor(self) -> bool:
        """Whether it is in an operand of the kernel's matmul, rather than in its epilogue."""
        group = self.group
        return group.anchor == "matmul" and not self.variables.isdisjoint(group.reduction_axes)

    @property
    def is_right_factor(self) -> bool:
        return self.is_factor and not self.variables.isdisjoint(self.group.parallel_axes[-1:])

    @property
    def is_left_factor(self) -> bool:
        return self.is_factor and not self.is_right_factor

    def is_repeated_in_order(self, size: int) -> bool:
        """Whether a reduction's vectors run along the last axis, and pass over it repeatedly."""
        group, axes = self.group, self.group.parallel_axes
        if group.anchor != "reduce" or not axes or self.at[-1] != axes[-1].expr:
            return False
        return estimate(indices.count(group.variables)) >= 2 * size

    def evaluations(self, *, is_index: bool) -> int:
        """How often the kernel computes what it reads, given that invariants are hoisted."""
        group, used = self.group, self.variables
        nest = [*group.parallel_axes, *group.reduction_axes]
        if group.anchor in ("scatter", "store", "update_slice") and used.isdisjoint(nest):
            return self.distinct_indices
        if not used <= set(nest):
            return estimate(indices.count(nest))
        unused = [variable for variable in nest if variable not in used]
        if is_index and used and unused and unused == group.parallel_axes[-1:]:
            # As the index of a row, it is one scalar for a vector, and computed beside that.
            return self.distinct_indices * -(-estimate(indices.count(unused)) // VECTOR_ELEMENTS)
        if used.isdisjoint(group.reduction_axes) and group.anchor in ("reduce", "matmul"):
            nest = group.parallel_axes
        deepest = max((n + 1 for n, variable in enumerate(nest) if variable in used), default=0)
        unrolled = group.unrolled if group.anchor is None else 1
        everywhere = estimate(indices.count(nest)) // unrolled
        return min(everywhere, estimate(indices.count(nest[:deepest])) * _SCALAR_PENALTY)
