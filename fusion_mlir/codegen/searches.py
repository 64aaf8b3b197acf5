"""Branchless binary search."""

from __future__ import annotations

from collections.abc import Callable

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir.sizes import Size


def bisect(
    emitter: KernelEmitter,
    low: VectorValue,
    high: VectorValue,
    steps: Size,
    is_before: Callable[[VectorValue], VectorValue],
) -> VectorValue:
    """The first index from `low` to `high` for which `is_before` is false, or else `high`.

    `steps` is at least the bit length of `high - low`. `is_before` may be called on `high` too.
    """

    def step(_: Size, state: State) -> State:
        low, high = state
        middle = low + ((high - low) >> 1)
        before = is_before(middle) & (low < high)
        return [lanes.select(before, middle + 1, low), lanes.select(before, high, middle)]

    return emitter.loops.for_loop(0, steps, [low, high], step)[0]
