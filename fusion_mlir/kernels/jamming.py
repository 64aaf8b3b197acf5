"""Unroll-and-jam: a reduction computes several neighbouring rows at once, if they share loads.

The rows of a skinny product share its large operand, and neighbouring windows share most of
their elements and all of their weights.
"""

from __future__ import annotations

from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Symbol
from fusion_mlir.kernels.indices import estimate, extent
from fusion_mlir.kernels.kernel import Kernel, stride_of
from fusion_mlir.kernels.terms import Inside, Load, TermRewriter

_MAX_ROWS = 4
_MAX_TERMS = 200
_MIN_POINTS = 1 << 15


def jammed(kernel: Kernel, vector_axis: Symbol) -> Kernel:
    """The last group of rows overlaps the one before, if they do not come out even."""
    if (axis := _sharing_axis(kernel, vector_axis)) is None:
        return kernel
    length = estimate(extent(axis))
    groups = -(-length // _MAX_ROWS)
    rows, group = -(-length // groups), Symbol(f"{axis.name}j", groups)
    first = sizes.minimum(group.expr * rows, length - rows) if groups > 1 else 0
    copies = [TermRewriter({axis: first + n}) for n in range(rows)]
    stores = tuple(store.rewritten(copy) for copy in copies for store in kernel.stores)
    axes = [group if each == axis else each for each in kernel.parallel_axes]
    return Kernel(tuple(v for v in axes if v.extent != 1), kernel.reduction_axes, stores)


def _sharing_axis(kernel: Kernel, vector_axis: Symbol) -> Symbol | None:
    is_simple = (
        len(kernel.reductions) == 1
        and len(kernel.terms) * _MAX_ROWS <= _MAX_TERMS
        and not kernel.point_stores
        and not any(isinstance(term, Inside) or term.lookups for term in kernel.terms)
        and set(kernel.reads).isdisjoint(kernel.writes)
    )
    loads = [each for each in kernel.accesses if kernel.reduction_axes[-1] in each.variables]
    if not is_simple or not loads or estimate(kernel.points) < _MIN_POINTS:
        return None
    largest = max(loads, key=lambda load: estimate(load.buffer.size))
    for axis in reversed(kernel.parallel_axes):
        if axis == vector_axis or not isinstance(extent(axis), int):
            continue
        if axis not in largest.variables or _slides(largest, axis, kernel, vector_axis):
            return axis
    return None


def _slides(load: Load, axis: Symbol, kernel: Kernel, vector_axis: Symbol) -> bool:
    """Whether a step along `axis` moves a window by less than its width."""
    tap = kernel.reduction_axes[-1]
    step, tap_step = stride_of(load, axis), stride_of(load, tap)
    if vector_axis == tap or not isinstance(step, int) or not isinstance(tap_step, int):
        return False
    return tap_step > 0 and step % tap_step == 0 and sizes.is_less(step // tap_step, extent(tap))
