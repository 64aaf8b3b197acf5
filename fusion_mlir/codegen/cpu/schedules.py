"""Turns kernels into launches, each by the CPU schedule that was chosen for it."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_mlir.codegen.cpu.attention import attention_launches
from fusion_mlir.codegen.cpu.contractions import contraction_launches
from fusion_mlir.codegen.cpu.maps import map_launch, plain_map_launch
from fusion_mlir.codegen.cpu.reductions import reduction_launches
from fusion_mlir.codegen.cpu.scans import scan_launches
from fusion_mlir.codegen.cpu.scatters import scatter_launches
from fusion_mlir.codegen.cpu.sorts.launches import sort_launches
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.kernels.attention import ATTENTION, as_attention
from fusion_mlir.kernels.contractions import as_contraction
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.targets import Target


def launches(
    schedule: str, kernels: Sequence[Kernel], target: Target, *, may_split: bool = True
) -> list[Launch]:
    """Without `may_split`, for a single core, no reduction is divided among workgroups."""
    if schedule == ATTENTION:
        attention = as_attention(kernels, target)
        assert attention is not None
        return attention_launches(attention, target)
    [kernel] = kernels
    match schedule:
        case "contraction":
            contraction = as_contraction(kernel, target)
            assert contraction is not None
            return contraction_launches(contraction, target)
        case "scatter":
            return scatter_launches(kernel, target, may_split=may_split)
        case "scan":
            return scan_launches(kernel, target, may_split=may_split)
        case "sort":
            return sort_launches(kernel, target)
        case "map" if not kernel.reduction_axes:
            return [plain_map_launch(kernel, target)]
        case "transpose" if not kernel.reduction_axes:
            return [map_launch(kernel, target)]
    along_rows = {"row_reduction": True, "column_reduction": False}.get(schedule)
    return reduction_launches(kernel, target, may_split=may_split, along_rows=along_rows)
