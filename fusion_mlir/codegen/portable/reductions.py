"""Lowers maps and reductions to dispatches that IREE can compile and that sum accurately."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen.combiners import Combiners, is_float_sum
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.codegen.portable import structured
from fusion_mlir.codegen.portable.generics import MAX_LOOP_TRIPS, ParallelGeneric, generics_for
from fusion_mlir.codegen.portable.regions import is_static
from fusion_mlir.codegen.portable.structured import StructuredReduction
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import nests, splitting
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel, scratch
from fusion_mlir.kernels.terms import Apply, Load, Term
from fusion_mlir.targets import Target

# The floats that one accumulator adds: in a block, in an unsplit sum, and in a contraction.
_BLOCK, _SHORT_SUM, _SHORT_CONTRACTION = 32, 128, 4096
# The fewest elements that one thread takes of a long row.
_CHUNK = 256
# With this many rows there is enough to do in parallel.
_MANY_ROWS = 1024


def launches(kernel: Kernel, target: Target) -> list[ParallelGeneric | StructuredReduction]:
    # IREE's own loops keep accumulators in memory, and NVIDIA's Vulkan driver loses those updates.
    reduce = _looped if target.kind == "vulkan" else _reduction
    found: list[ParallelGeneric | StructuredReduction] = []
    for phase in splitting.separate_phases(kernel):
        reducing = tuple(store for store in phase.stores if phase.phases[store.value])
        if mapped := tuple(store for store in phase.stores if store not in reducing):
            found += maps(attrs.evolve(phase, stores=mapped))
        if reducing:
            found += reduce(nests.canonicalize_loops(attrs.evolve(phase, stores=reducing)))
    return found


def maps(kernel: Kernel) -> list[ParallelGeneric]:
    return generics_for((nests.canonicalize_loops(kernel) if kernel.points != 0 else kernel).stores)


def _reduction(kernel: Kernel) -> list[ParallelGeneric | StructuredReduction]:
    if factors := _factors(kernel):
        return _contraction(kernel, factors)
    length = count(kernel.reduction_axes)
    max_length = _SHORT_SUM if any(map(is_float_sum, kernel.reductions)) else _CHUNK * 16
    if sizes.is_nonnegative(max_length - length):
        return _structured(kernel) if structured.fits(kernel) else _looped(kernel)
    if (split := _in_blocks(kernel, _BLOCK if max_length == _SHORT_SUM else _CHUNK)) is not None:
        return [StructuredReduction(split[0]), *_looped(split[1])]
    return [*_looped(kernel)]


def _factors(kernel: Kernel) -> Sequence[Term]:
    """The two operands, if this is a static contraction: one in which both are reused."""
    [reduction, *others] = kernel.reductions
    product, nest = reduction.operands[0], kernel.parallel_axes + kernel.reduction_axes
    if others or reduction.kind != "sum" or not structured.has_combiner(reduction):
        return ()
    if not (isinstance(product, Apply) and product.name == "mul" and is_static(nest)):
        return ()
    shared = all(
        set(kernel.reduction_axes) < factor.variables < set(nest) for factor in product.operands
    )
    return product.operands if shared and product.variables == set(nest) and kernel.points else ()


def _contraction(
    kernel: Kernel, factors: Sequence[Term]
) -> list[ParallelGeneric | StructuredReduction]:
    """Materialises each operand that is not a dense matrix, such as a convolution's windows."""
    nest = kernel.parallel_axes + kernel.reduction_axes
    found: list[ParallelGeneric | StructuredReduction] = []
    stored: dict[Term, Term] = {}
    for factor in factors:
        is_matrix = isinstance(factor, Load) and len(kernel.reduction_axes) == 1
        if not (is_matrix and structured.is_plain([factor], nest)):
            axes = _matrix_layout(kernel, factor, factors)
            store, stored[factor] = scratch("factor", factor, axes)
            found += maps(Kernel(axes, (), (store,)))
    kernel = nests.coalesce(kernel.rewritten(replaced=stored))
    if sizes.is_nonnegative(_SHORT_CONTRACTION - count(kernel.reduction_axes)):
        return [*found, *_structured(kernel)]
    if (split := _in_blocks(kernel, _SHORT_CONTRACTION // 2)) is not None:
        return [*found, StructuredReduction(split[0]), *_looped(split[1])]
    return [*found, *_looped(kernel)]


def _matrix_layout(kernel: Kernel, factor: Term, factors: Sequence[Term]) -> tuple[Symbol, ...]:
    """The layout of a plain matmul, which IREE does best: columns after the reduction axes."""
    batch = [v for v in kernel.parallel_axes if all(v in each.variables for each in factors)]
    own = [v for v in kernel.parallel_axes if v in factor.variables and v not in batch]
    if kernel.parallel_axes[-1] in own:
        return (*batch, *kernel.reduction_axes, *own)
    return (*batch, *own, *kernel.reduction_axes)


def _structured(kernel: Kernel) -> list[ParallelGeneric | StructuredReduction]:
    if structured.has_plain_epilogue(kernel):
        return [StructuredReduction(kernel)]
    [reduction] = kernel.reductions
    store, total = scratch("totals", reduction, kernel.parallel_axes)
    final = kernel.rewritten(replaced={reduction: total}, reduction_axes=())
    return [StructuredReduction(attrs.evolve(kernel, stores=(store,))), *maps(final)]


def _in_blocks(kernel: Kernel, max_block: int) -> tuple[Kernel, Kernel] | None:
    """Structured partial and final kernels, if a size near `max_block` divides a row."""
    kernel, variable = nests.merge(kernel, kernel.reduction_axes)
    if not isinstance(length := extent(variable), int):
        return None
    block = next(
        (block for block in range(max_block, max_block // 4, -1) if length % block == 0), None
    )
    if block is None:
        return None
    partial, final = splitting.split_reduction(kernel, block, padded=True)
    return (partial, final) if structured.fits(partial) else None


def _looped(kernel: Kernel) -> list[ParallelGeneric | StructuredReduction]:
    """Explicit loops: one per row, or first one per chunk where rows are long or few."""
    kernel, variable = nests.merge(kernel, kernel.reduction_axes)
    length = extent(variable)
    max_length = (
        MAX_LOOP_TRIPS if estimate(count(kernel.parallel_axes)) >= _MANY_ROWS else 4 * _CHUNK
    )
    if sizes.is_nonnegative(max_length - length):
        return [*_loop(kernel)]
    chunk = sizes.maximum(sizes.ceildiv(length, MAX_LOOP_TRIPS), max_length // 4)
    return [generic for half in splitting.split_reduction(kernel, chunk) for generic in _loop(half)]


def _loop(kernel: Kernel) -> list[ParallelGeneric]:
    [variable] = kernel.reduction_axes

    def compute(emitter: KernelEmitter, point: Point) -> list[VectorValue]:
        length = point.resolve(extent(variable))
        compensated = not sizes.is_nonnegative(_BLOCK - length)
        combiners = Combiners(emitter, kernel.reductions, 1, compensated=compensated)

        def step(position: Size, state: State) -> State:
            stepped = combiners.step(state, point.at({variable: position}), masked=False)
            return combiners.flush(stepped)

        state = emitter.loops.for_loop(0, length, combiners.start, step)
        return combiners.finish(state, across_lanes=False)

    return generics_for(kernel.stores, kernel.reductions, compute)
