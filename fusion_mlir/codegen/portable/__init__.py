"""Lowers kernels to `linalg`, and leaves it to IREE to schedule them, for any target.

Every launch computes each element of its results from tensors that it does not write, so nothing
is updated in place and nothing depends on the order in which a device runs its threads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from fusion_mlir.codegen.host.frames import Frame
from fusion_mlir.codegen.portable import reductions, scans, scatters, sorts
from fusion_mlir.codegen.portable.generics import ParallelGeneric, placeholders
from fusion_mlir.codegen.portable.structured import StructuredReduction
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import Target


def steps(
    kernels: Sequence[Kernel], results: Sequence[MemRef], target: Target
) -> list[Callable[[Frame], None]]:
    """One function for each dispatch of a fused function. It emits that at the insertion point."""
    launches = _launches(kernels, target) if kernels else [placeholders(results)]
    return [functools.partial(launch.dispatch, target=target) for launch in launches]


def _launches(
    kernels: Sequence[Kernel], target: Target
) -> Sequence[ParallelGeneric | StructuredReduction]:
    if len(kernels) == 2:
        return scatters.launches(*kernels)
    [kernel] = kernels
    if kernel.sorts:
        return sorts.launches(kernel)
    if kernel.scans:
        return scans.launches(kernel)
    return reductions.launches(kernel, target)
