"""The schedules by name: which of them fit a kernel, and which is best."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.kernels import choice, gpu_choice, nests
from fusion_mlir.kernels.attention import ATTENTION, as_attention
from fusion_mlir.kernels.choice import PORTABLE
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.targets import Target

NAMES = (
    "map", "transpose", "row_reduction", "column_reduction", "whole_reduction", "contraction",
    ATTENTION, "scan", "scatter", "sort", PORTABLE,
)  # fmt: skip


def best(kernel: Kernel, target: Target) -> str:
    choose = choice.schedule_of if target.kind == "cpu" else gpu_choice.schedule_of
    return choose(kernel, target)


def fitting(kernels: Sequence[Kernel], target: Target) -> list[str]:
    """Every schedule that can run the loop nests of one kernel function, the best first."""
    if not kernels:
        return ["map", PORTABLE]
    if len(kernels) == 3:
        found = as_attention(kernels, target)
        fits = found and (target.kind == "cpu" or gpu_choice.as_fused_attention(found, target))
        return [ATTENTION] if fits else []
    names = [best(kernels[-1], target)]
    if names[0] not in ("scan", "scatter", "sort", PORTABLE):
        loops = nests.canonicalize_loops(kernels[-1])
        if not loops.reductions:
            names.append("map")
        elif loops.parallel_axes:
            names += ["row_reduction", "column_reduction"]
        else:
            names.append("whole_reduction")
    # An update of a slice in place has no form in `linalg`, nor has a store of only some points.
    store = kernels[-1].stores[0]
    if (len(kernels) == 1 and store.condition is None) or store.kind is not None:
        names.append(PORTABLE)
    return list(dict.fromkeys(names))
