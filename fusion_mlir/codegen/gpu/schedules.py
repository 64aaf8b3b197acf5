"""Turns kernels into launches, each by the GPU schedule that was chosen for it."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen.gpu.attention import attention_launches
from fusion_mlir.codegen.gpu.contraction_plans import contraction_launches
from fusion_mlir.codegen.gpu.maps import map_launch
from fusion_mlir.codegen.gpu.reductions import reduction_launches
from fusion_mlir.codegen.gpu.scans import scan_launches
from fusion_mlir.codegen.gpu.scatters import scatter_launches
from fusion_mlir.codegen.gpu.sorts import sort_launches
from fusion_mlir.codegen.gpu.tensor_attention import tensor_attention_launches
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.errors import DeviceError
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import gpu_choice, terms
from fusion_mlir.kernels.attention import ATTENTION, as_attention
from fusion_mlir.kernels.indices import count
from fusion_mlir.kernels.kernel import Kernel, Store
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import VULKAN_REACH, Target


def launches(schedule: str, kernels: Sequence[Kernel], target: Target) -> list[Launch]:
    attention = as_attention(kernels, target) if schedule == ATTENTION else None
    if attention is not None and (online := gpu_choice.as_fused_attention(attention, target)):
        if halves := gpu_choice.half_operands(online, target):
            return tensor_attention_launches(online, halves, target)
        found, nests = attention_launches(online, target), []
    else:
        found = [launch for kernel in kernels for launch in _launches(schedule, kernel, target)]
        nests = [axes for k in kernels for axes in (k.parallel_axes, k.reduction_axes)]
    buffers = [buffer for launch in found for buffer in (*launch.reads, *launch.writes)]
    _check_index_range(buffers, [count(axes) for axes in nests], target)
    return found


def _check_index_range(buffers: Sequence[MemRef], loops: Sequence[Size], target: Target) -> None:
    if target.kind != "vulkan":
        return
    needs = {"bytes": [b.size * b.dtype.itemsize for b in buffers], "elements": loops}
    for unit, amounts in needs.items():
        for amount in amounts:
            if isinstance(amount, int) and amount >= VULKAN_REACH:
                raise DeviceError(f"vulkan cannot index {amount:,} {unit}; split the tensor")


def _launches(schedule: str, kernel: Kernel, target: Target) -> list[Launch]:
    match schedule:
        case "scatter":
            return scatter_launches(kernel, target)
        case "scan":
            return scan_launches(kernel, target)
        case "sort":
            return sort_launches(kernel, target)
        case "contraction":
            contraction = gpu_choice.as_tiled_contraction(kernel, target)
            assert contraction is not None
            return contraction_launches(kernel, contraction, target)
        case "map" | "transpose" if not kernel.reduction_axes:
            return [map_launch(_unmasked(kernel), target, may_transpose=schedule == "transpose")]
    along_rows = {"row_reduction": True, "column_reduction": False}.get(schedule)
    return reduction_launches(kernel, target, along_rows=along_rows)


def _unmasked(kernel: Kernel) -> Kernel:
    """Stores the old element back where a mask is false. No other thread can see a GPU's buffer."""

    def unmasked(store: Store) -> Store:
        if store.condition is None:
            return store
        old = attrs.evolve(store.target)
        return Store(store.target, terms.apply("select", store.condition, store.value, old))

    return attrs.evolve(kernel, stores=tuple(map(unmasked, kernel.stores)))
