"""Turns kernels into launches, each by the CPU schedule that was chosen for it."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.codegen.cpu.attention import attention_launches
from fusion_mlir.codegen.cpu.contractions import contraction_launches
from fusion_mlir.codegen.cpu.maps import map_launch
from fusion_mlir.codegen.cpu.reductions import reduction_launches
from fusion_mlir.codegen.cpu.scans import scan_launches
from fusion_mlir.codegen.cpu.scatters import scatter_launch
from fusion_mlir.codegen.cpu.sorts import sort_launches
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.kernels import choice
from fusion_mlir.kernels.attention import ATTENTION, as_attention
from fusion_mlir.kernels.contractions import as_contraction
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import Target


def launches(
    schedule: str, kernels: Sequence[Kernel], results: Sequence[MemRef], target: Target
) -> list[Launch]:
    if not kernels:  # The results are empty, but IREE wants them to come from a launch.
        return [Launch(1, lambda emitter, workgroup: None, (), results)]
    if schedule == ATTENTION and (attention := as_attention(kernels, target)) is not None:
        return attention_launches(attention, target)
    return [launch for kernel in kernels for launch in _launches(kernel, target)]


def _launches(kernel: Kernel, target: Target) -> list[Launch]:
    if (contraction := as_contraction(kernel, target)) is not None:
        return contraction_launches(contraction, target)
    match choice.schedule_of(kernel, target):
        case "scatter":
            return [scatter_launch(kernel, target)]
        case "scan":
            return scan_launches(kernel, target)
        case "sort":
            return sort_launches(kernel, target)
    if kernel.reduction_axes:
        return reduction_launches(kernel, target)
    return [map_launch(kernel, target)]
