"""Chooses a contraction's tile, and how its depth is split, by the time that the model predicts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Protocol

import attrs

from fusion_mlir.codegen.gpu import contractions, skinny, tensor_cores
from fusion_mlir.codegen.gpu.reductions import reduction_launches
from fusion_mlir.codegen.gpu.tiles import tile_count
from fusion_mlir.codegen.host.launches import Launch, only_if
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import gpu_choice, nests, splitting
from fusion_mlir.kernels.contractions import Contraction, as_load
from fusion_mlir.kernels.gpu_model import WorkgroupCost, assumed, model_of
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.targets import Target

# One accumulator adds at most this many terms, which bounds its rounding error.
_MAX_DEPTH = 16384
# The parts of a split depth are multiples of this, so that they are whole K tiles and aligned.
_DEPTH_UNIT = 64
# A symbolic depth is planned for as if it were this.
_LARGE_DEPTH = 1 << 16
_MIN_SYMBOLIC_PART = 256


class ContractionTiling(Protocol):
    """A workgroup computes `height` x `width` results, and takes `tile_k` terms in each step."""

    @property
    def height(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def tile_k(self) -> int: ...
    def cost(self, contraction: Contraction, target: Target) -> WorkgroupCost: ...
    def launches(self, contraction: Contraction, target: Target) -> list[Launch]: ...


@attrs.frozen
class ContractionPlan:
    """With several `parts` (split-K), each is summed apart, and one more launch adds them."""

    tiling: ContractionTiling
    parts: int


def contraction_launches(kernel: Kernel, contraction: Contraction, target: Target) -> list[Launch]:
    """Where the rows are symbolic and may be few, each call runs one of two versions."""
    row, most = contraction.row, gpu_choice.SKINNY_ROWS
    rows = extent(row)
    fewest = sizes.substitute(rows, dict.fromkeys(sizes.symbols_of(rows), 1))
    right = contraction.operand_terms(contraction.column)
    if rows == 1 and all(
        as_load(x)
        and gpu_choice.coalesces_along_depth(
            x, contraction.column, contraction.kernel.reduction_axes
        )
        for x in right
    ):
        return reduction_launches(kernel, target)  # A matrix-vector product is a row reduction.
    general = _planned_launches(kernel, contraction, target)
    may_be_few = not sizes.is_nonnegative(most - rows) and sizes.is_nonnegative(most - fewest)
    if not (may_be_few and gpu_choice.may_be_skinny(contraction, target)):
        return general
    few = Symbol(row.name, sizes.minimum(rows, most))
    axes = [few if axis == row else axis for axis in contraction.kernel.parallel_axes]
    kernel = contraction.kernel.rewritten({row: few.expr}, parallel_axes=axes)
    special = _planned_launches(kernel, attrs.evolve(contraction, kernel=kernel, row=few), target)
    has_many = sizes.is_above(rows, most)
    return [*only_if(1 - has_many, special), *only_if(has_many, general)]


def _planned_launches(kernel: Kernel, contraction: Contraction, target: Target) -> list[Launch]:
    plan, depth = best_plan(contraction, target), count(kernel.reduction_axes)
    if plan.parts == 1 and sizes.is_less(0, depth) and sizes.is_nonnegative(_MAX_DEPTH - depth):
        return plan.tiling.launches(contraction, target)
    merged = nests.merge(kernel, kernel.reduction_axes)[0]
    partial, final = splitting.split_reduction(merged, _part_length(depth, plan.parts))
    if (split := gpu_choice.as_tiled_contraction(partial, target)) is None:
        return reduction_launches(kernel, target)
    return [*plan.tiling.launches(split, target), *reduction_launches(final, target)]


def _part_length(depth: Size, parts: int) -> Size:
    fewest = 1 if isinstance(depth, int) else _MIN_SYMBOLIC_PART // _DEPTH_UNIT
    units = sizes.maximum(sizes.ceildiv(depth, parts * _DEPTH_UNIT), fewest)
    return _DEPTH_UNIT * sizes.minimum(units, _MAX_DEPTH // _DEPTH_UNIT)


def best_plan(contraction: Contraction, target: Target) -> ContractionPlan:
    found = plans(contraction, target)
    return min(found, key=lambda plan: predicted_time(plan, contraction, target))


def plans(contraction: Contraction, target: Target) -> Iterator[ContractionPlan]:
    family = tensor_cores if tensor_cores.suits(contraction, target) else contractions
    family = skinny if gpu_choice.is_skinny(contraction, target) else family
    tilings: Iterable[ContractionTiling] = family.tilings(contraction, target)
    room = 8 * model_of(target).multiprocessors
    for tiling in tilings:
        tiles = tile_count(contraction, tiling.height, tiling.width)
        # A symbolic result may be large, and then several copies of it would cost much memory.
        is_bounded = sizes.is_nonnegative(room - tiles)
        most = min(room // max(assumed(tiles), 1), _depth(contraction) // _DEPTH_UNIT) * is_bounded
        parts = 1
        while parts <= max(most, 1):
            yield ContractionPlan(tiling, parts)
            parts += 1 + parts // 8


def _depth(contraction: Contraction) -> int:
    depth = count(contraction.kernel.reduction_axes)
    return depth if isinstance(depth, int) else _LARGE_DEPTH


def predicted_time(plan: ContractionPlan, contraction: Contraction, target: Target) -> float:
    model, tiling, depth = model_of(target), plan.tiling, max(_depth(contraction), 1)
    length = min(assumed(_part_length(depth, plan.parts)), depth)
    parts, kernel = -(-depth // length), contraction.kernel
    tiles = assumed(tile_count(contraction, tiling.height, tiling.width))
    partials = parts * assumed(count(kernel.parallel_axes)) * contraction.reduction.dtype.itemsize
    moved = sum(assumed(b.size) * b.dtype.itemsize for b in (*kernel.reads, *kernel.writes))
    steps, cost = -(-length // tiling.tile_k), tiling.cost(contraction, target)
    if parts == 1:
        return model.launch_time(cost, tiles, steps, moved)
    summing = model.launch_time(cost, tiles * parts, steps, moved + partials)
    return summing + model.streaming_time(partials)
