"""A stable merge sort, in which each element of a merged run finds its source by binary search."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.portable.generics import ParallelGeneric, element, generics_for
from fusion_mlir.codegen.searches import bisect
from fusion_mlir.errors import CompileError
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.dtypes import INT32
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import nests, terms
from fusion_mlir.kernels.indices import extent
from fusion_mlir.kernels.kernel import Kernel, scratch
from fusion_mlir.kernels.keys import sort_key
from fusion_mlir.kernels.terms import Load, Term

# Positions within a row are int32, and the sum of two must fit.
_MAX_MERGES = 30
_RUN, _STEPS = Symbol("#run"), Symbol("#steps")


def launches(kernel: Kernel) -> list[ParallelGeneric]:
    kernel, variable = nests.merge(kernel, kernel.reduction_axes)
    results = kernel.sorts
    [value] = results[0].operands
    key = sort_key(value, descending=results[0].descending)
    generics, _, origins = merge_sort(key, kernel.parallel_axes, variable)

    def compute(emitter: KernelEmitter, point: Point) -> list[VectorValue]:
        origin = emitter.evaluate(origins, point)
        source = {variable: emitter.indices.name(origin, extent(variable))}
        return [
            origin.convert(term.dtype)
            if term.gives_indices
            else element(emitter, value, point, source)
            for term in results
        ]

    return [*generics, *generics_for(kernel.stores, results, compute)]


def bits_of(length: Size) -> int:
    """The bit length of `length`, or an upper bound if it is symbolic."""
    return length.bit_length() if isinstance(length, int) else _MAX_MERGES + 1


def merge_sort(
    key: Term, parallel_axes: Sequence[Symbol], variable: Symbol
) -> tuple[list[ParallelGeneric], Load, Load]:
    """Dispatches that sort along `variable`, and loads of the keys and their source indices."""
    nest, length = (*parallel_axes, variable), extent(variable)
    if sizes.is_less(1 << _MAX_MERGES, length):
        raise CompileError(
            f"a portable sort or scatter takes up to 2**{_MAX_MERGES} elements along its axis, "
            f"not {length}"
        )
    key = terms.cast(key, dtypes.UINT32) if key.dtype.itemsize < 4 else key
    first = key, terms.Position(INT32, indices=(variable.expr,))
    stores, (keys, origins) = zip(*(scratch("sorted", term, nest) for term in first), strict=True)
    generics = generics_for(stores)
    for level in range(min(bits_of(sizes.maximum(length - 1, 0)), _MAX_MERGES)):
        merge = _Merge(keys, origins, variable)
        keys, origins = (scratch("sorted", term, nest)[1] for term in first)
        launch_constants = {_RUN: 1 << level, _STEPS: level + 1}
        generics.append(
            ParallelGeneric(
                nest, [keys.buffer, origins.buffer], merge.compute, (), launch_constants
            )
        )
    return generics, keys, origins


def load_at(
    emitter: KernelEmitter, load: Load, point: Point, variable: Symbol, position: VectorValue
) -> VectorValue:
    """`load` with `variable` at `position`. Outside the row, the value is arbitrary."""
    clamped = attrs.evolve(load, maybe_out_of_bounds=True)
    return element(emitter, clamped, point, {variable: emitter.indices.name(position)})


@attrs.frozen
class _Merge:
    """Merges adjacent runs. Of equal keys, those of the left run come first."""

    keys: Load
    origins: Load
    variable: Symbol

    def compute(self, emitter: KernelEmitter, point: Point) -> list[VectorValue]:
        def key(position: VectorValue) -> VectorValue:
            return load_at(emitter, self.keys, point, self.variable, position)

        given = self.variable.expr, extent(self.variable), _RUN.expr
        position, length, run = (
            emitter.indices.integers(point.resolve(n), 1, INT32) for n in given
        )
        left = position & -(run + run)
        right = left + lanes.at_most(length - left, run)
        end = right + lanes.at_most(length - right, run)
        # Earlier positions took the left run up to `split`, and the right up to `both - split`.
        both = position + right
        low, high = lanes.at_least(both - end, left), lanes.at_most(position, right)
        # A row of symbolic length is sorted long before the last merge.
        is_needed = sizes.is_above(extent(self.variable), _RUN.expr)
        steps = _STEPS.expr * is_needed
        split = bisect(emitter, low, high, steps, lambda split: key(split) <= key(both - split - 1))
        other = both - split
        from_left = (split < right) & ((other >= end) | (key(split) <= key(other)))
        source = lanes.select(from_left, split, other)
        return [key(source), load_at(emitter, self.origins, point, self.variable, source)]
