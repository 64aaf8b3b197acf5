"""Chooses a kernel's CPU schedule, and the axis to vectorise."""

from __future__ import annotations

from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Symbol
from fusion_mlir.kernels import cpu_model, stacks, terms
from fusion_mlir.kernels.contractions import as_contraction
from fusion_mlir.kernels.indices import estimate, extent
from fusion_mlir.kernels.kernel import Kernel, stride_of
from fusion_mlir.kernels.terms import Load
from fusion_mlir.targets import Target

PORTABLE = "portable"


def schedule_of(kernel: Kernel, target: Target) -> str:
    """The name of the kernel's schedule."""
    if any(store.kind is not None for store in kernel.stores):
        return "scatter"
    if kernel.sorts:
        return "sort"
    if kernel.scans:
        return "scan"
    if as_contraction(kernel, target) is not None:
        return "contraction"
    kernel = stacks.map_loops(kernel)
    if not kernel.reductions:
        return "map" if transposed_axis(kernel, target) is None else "transpose"
    if not kernel.parallel_axes:
        return "whole_reduction"
    return (
        "column_reduction"
        if vector_axis(kernel, target) in kernel.parallel_axes
        else "row_reduction"
    )


def vector_axis(kernel: Kernel, target: Target) -> Symbol:
    """The innermost reduction axis or the innermost parallel one, whichever costs less."""
    return min(
        (*kernel.reduction_axes[-1:], *kernel.parallel_axes[-1:]),
        key=lambda variable: cpu_model.instructions(kernel, variable, target),
    )


def transposed_loads(kernel: Kernel, across: Symbol) -> list[Load]:
    """The loads that are contiguous along `across` and widely strided along the innermost axis."""

    def is_transposed(load: Load) -> bool:
        stride = stride_of(load, kernel.parallel_axes[-1])
        is_strided = stride is not None and abs(estimate(stride)) > 4
        return is_strided and not load.lookups and stride_of(load, across) == 1

    return list(filter(is_transposed, terms.loads(kernel.values)))


def transposed_axis(kernel: Kernel, target: Target) -> Symbol | None:
    """The outer axis of a map along which most of its widely strided loads are contiguous."""
    if (
        len(kernel.parallel_axes) < 2
        or kernel.reduction_axes
        or sizes.is_less(extent(kernel.parallel_axes[-1]), 5)
    ):
        return None
    best = max(
        kernel.parallel_axes[:-1], key=lambda variable: len(transposed_loads(kernel, variable))
    )
    return best if transposed_loads(kernel, best) else None
