"""Lets a scatter or a slice update work on its base itself, where nothing reads that later."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import attrs

from fusion_mlir.kernels.kernel import Kernel, scratch
from fusion_mlir.kernels.terms import Load, MemRef


def without_copy(
    kernels: Sequence[Kernel], spent: Collection[MemRef]
) -> tuple[Sequence[Kernel], dict[MemRef, MemRef]]:
    """The kernels, less an initial copy of a `spent` operand; and then that operand by result."""
    if len(kernels) != 2:
        return kernels, {}
    copy, update = kernels
    [initial], [store] = copy.stores, update.stores
    base, result = initial.value, initial.target
    if not isinstance(base, Load) or base.buffer not in spent:
        return kernels, {}
    if (base.address, base.buffer.size) != (result.address, result.buffer.size):
        return kernels, {}
    reused = {result.buffer: base.buffer}
    if base.buffer not in update.reads:
        return [update], reused
    if store.kind is not None:
        return kernels, {}
    # Every read must see the base as it was, so the update is computed before any is written.
    save, saved = scratch("update", store.value, update.parallel_axes)
    written = attrs.evolve(store, value=saved)
    return [attrs.evolve(update, stores=(save,)), attrs.evolve(update, stores=(written,))], reused
