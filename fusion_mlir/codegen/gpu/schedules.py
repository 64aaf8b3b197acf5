"""Turns kernels into launches, each by the GPU schedule that was chosen for it."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen.gpu import contractions, tensor_cores
from fusion_mlir.codegen.gpu.attention import attention_launch
from fusion_mlir.codegen.gpu.maps import map_launch
from fusion_mlir.codegen.gpu.reductions import reduction_launches
from fusion_mlir.codegen.gpu.scans import scan_launches
from fusion_mlir.codegen.gpu.scatters import scatter_launches
from fusion_mlir.codegen.gpu.sorts import sort_launches
from fusion_mlir.codegen.gpu.tensor_attention import tensor_attention_launches
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.errors import DeviceError
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import gpu_choice, nests, splitting, terms
from fusion_mlir.kernels.attention import ATTENTION, as_attention
from fusion_mlir.kernels.contractions import Contraction
from fusion_mlir.kernels.indices import count
from fusion_mlir.kernels.kernel import Kernel, Store
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import VULKAN_REACH, Target

# One accumulator adds at most this many terms, which bounds its rounding error.
_MAX_DEPTH = 16384
# The depth of a split-K chunk, used where the output tiles alone would leave the device idle.
_SPLIT_K_DEPTH = 1024


def launches(
    schedule: str, kernels: Sequence[Kernel], results: Sequence[MemRef], target: Target
) -> list[Launch]:
    if not kernels:  # The results are empty, but IREE wants them to come from a launch.
        return [Launch(1, lambda emitter, workgroup: None, (), results, 1)]
    attention = as_attention(kernels, target) if schedule == ATTENTION else None
    if attention is not None and (online := gpu_choice.as_fused_attention(attention, target)):
        if halves := gpu_choice.half_operands(online, target):
            return tensor_attention_launches(online, halves, target)
        launch = attention_launch(online, target)
        _check_index_range([*launch.reads, *launch.writes], [], target)
        return [launch]
    for kernel in kernels:
        loops = count(kernel.parallel_axes), count(kernel.reduction_axes)
        _check_index_range([*kernel.reads, *kernel.writes], loops, target)
    return [launch for kernel in kernels for launch in _launches(schedule, kernel, target)]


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
            return _contraction_launches(kernel, contraction, target)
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


def _contraction_launches(kernel: Kernel, contraction: Contraction, target: Target) -> list[Launch]:
    depth = count(kernel.reduction_axes)
    idle = sizes.is_less(
        4 * contractions.tile_count(contraction, 64, 64), contractions.ENOUGH_TILES
    )
    chunk = _SPLIT_K_DEPTH if idle else _MAX_DEPTH
    if sizes.is_less(0, depth) and sizes.is_nonnegative(max(chunk, 2 * _SPLIT_K_DEPTH) - depth):
        return _tiled_launches(contraction, target)
    partial, final = splitting.split_reduction(nests.merge(kernel, kernel.reduction_axes)[0], chunk)
    if (chunked := gpu_choice.as_tiled_contraction(partial, target)) is None:
        return reduction_launches(kernel, target)
    return [*_tiled_launches(chunked, target), *reduction_launches(final, target)]


def _tiled_launches(contraction: Contraction, target: Target) -> list[Launch]:
    if tensor_cores.suits(contraction, target):
        return tensor_cores.tensor_core_launches(contraction, target)
    return [contractions.contraction_launch(contraction, target)]
