"""The reduction schedules. Vectors run along a row, or across adjacent rows (columns)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from fusion_mlir.codegen.combiners import Combiners, is_float_sum
from fusion_mlir.codegen.cpu.maps import map_launch
from fusion_mlir.codegen.cpu.prefetches import Prefetcher, row_prefetcher, stream_prefetcher
from fusion_mlir.codegen.cpu.tiling import (
    Tiling,
    can_overlap,
    emit_masked_tail,
    fitted_width,
)
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import choice, cpu_model, nests, splitting, terms, variance
from fusion_mlir.kernels.cpu_model import LINE_BYTES, STREAMS
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.jamming import jammed
from fusion_mlir.kernels.kernel import Kernel, Store
from fusion_mlir.kernels.splitting import max_extent
from fusion_mlir.kernels.terms import Reduce, Term
from fusion_mlir.targets import Target

_Step: TypeAlias = Callable[[Point, State], State]

# Skipping fewer elements than this does not pay for a mispredicted branch.
_MIN_SKIPPED = 32
_ROW, _MAX_STACK_ROW = "%row", 512
# A sum adds this many terms in each lane before it moves them to a compensated total.
_BLOCK = 32
# A row with fewer terms than this in all, such as a small window, is fully unrolled.
_MAX_UNROLLED_TERMS = 80


def reduction_launches(
    kernel: Kernel, target: Target, *, may_split: bool = True, along_rows: bool | None = None
) -> list[Launch]:
    """`along_rows` says which way the vectors run. By default, the cheaper way."""
    kernel = nests.canonicalize_loops(kernel)
    if not kernel.reductions:
        return [map_launch(each, target) for each in splitting.separate_phases(kernel)]
    vector_axis = choice.vector_axis(kernel, target)
    if along_rows is not None:
        vector_axis = (kernel.reduction_axes if along_rows else kernel.parallel_axes)[-1]
    length = _chunk_length(kernel, vector_axis, target) if may_split else None
    if length is None:
        return [reduction_launch(jammed(kernel, vector_axis), vector_axis, target)]
    if len(splitting.separate_phases(kernel)) == 1:
        partial, final = splitting.split_reduction(kernel, length)
    elif (found := variance.split_variance(kernel, length, target.max_bindings)) is not None:
        partial, final = found
    else:
        phases = splitting.separate_phases(kernel, spills=True)
        return [launch for each in phases for launch in reduction_launches(each, target)]
    vector_axis = vector_axis if vector_axis in kernel.parallel_axes else partial.reduction_axes[-1]
    may_split_again = isinstance(count(final.reduction_axes), int)
    return [
        reduction_launch(partial, vector_axis, target),
        *reduction_launches(final, target, may_split=may_split_again),
    ]


def _chunk_length(kernel: Kernel, vector_axis: Symbol, target: Target) -> int | None:
    """A workgroup's part of the outermost reduction axis, or None if that is not split."""
    grain = cpu_model.grain(kernel, vector_axis, target)
    inner = estimate(count(kernel.reduction_axes[1:]))
    if vector_axis in kernel.reduction_axes:
        rows, rereads = count(kernel.parallel_axes), len(splitting.separate_phases(kernel)) > 1
        if not cpu_model.lacks_workgroups(kernel, vector_axis, rows, target, rereads=rereads):
            return None
        length = max(1, grain // inner)
    else:
        if sizes.is_less(kernel.points, 4 * grain):
            return None
        if sizes.is_nonnegative(4 * STREAMS - count(kernel.reduction_axes)):
            return None
        # Rows of a few cache lines follow each other like one stream.
        row_bytes = extent(vector_axis) * kernel.reductions[0].operands[0].dtype.itemsize
        narrow = sizes.is_nonnegative(STREAMS * LINE_BYTES // 2 - row_bytes)
        is_cached = narrow or sizes.is_less(count([*kernel.reduction_axes, vector_axis]), 2 * grain)
        slabs = count(kernel.parallel_axes[:-1])
        if not cpu_model.walks_down_columns(kernel):
            is_cached, width = True, 4 * cpu_model.native_width(kernel, vector_axis, target)
            slabs *= sizes.ceildiv(extent(vector_axis), width)
        if is_cached and not sizes.is_less(slabs, 2 * cpu_model.ENOUGH_WORKGROUPS):
            return None
        length = max(1, (grain // estimate(extent(vector_axis)) if narrow else STREAMS) // inner)
    if length == 1 and len(kernel.reduction_axes) == 1:
        return None
    return None if sizes.is_nonnegative(length - extent(kernel.reduction_axes[0])) else length


def _with_narrow_sums(kernel: Kernel, length: Size) -> Kernel:
    """Sums of bools and bytes take twice the lanes as int32, where `length` of them fit in that."""
    narrowed: dict[Term, Term] = {}
    for reduction in kernel.reductions if sizes.is_less(length, 1 << 23) else ():
        match reduction:
            case Reduce(kind="sum", operands=[terms.Apply(name="cast", operands=[x])]):
                is_wide = reduction.dtype in (dtypes.INT64, dtypes.UINT64)
                if is_wide and x.dtype.itemsize == 1 and kernel.phases[x] == 0:
                    total = Reduce(dtypes.INT32, (terms.cast(x, dtypes.INT32),), kind="sum")
                    narrowed[reduction] = terms.cast(total, reduction.dtype)
    return kernel.rewritten(replaced=narrowed) if narrowed else kernel


def reduction_launch(kernel: Kernel, vector_axis: Symbol, target: Target) -> Launch:
    weight = max_extent(count(kernel.reduction_axes), kernel)
    kernel = _with_narrow_sums(kernel, weight)
    grain = cpu_model.grain(kernel, vector_axis, target)
    if vector_axis in kernel.parallel_axes:
        unroll = cpu_model.reduction_unroll(kernel.terms, len(kernel.reductions), target)
        native, length = cpu_model.native_width(kernel, vector_axis, target), extent(vector_axis)
        width = fitted_width(native, unroll, length)
        overlap = can_overlap(kernel, vector_axis) and not kernel.point_stores
        if overlap and isinstance(length, int) and length > native:
            width = cpu_model.column_width(native, unroll, length)
        tiling = Tiling(kernel.parallel_axes[:-1], vector_axis, width, weight, overlap, grain)
    else:
        tiling = Tiling(_order_for_reuse(kernel), weight=weight, grain=grain)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        def visit(version: Kernel, point: Point) -> None:
            along_row = vector_axis in kernel.reduction_axes
            RowReduction(
                emitter, version, along_row, _prefetcher(version, vector_axis, tiling)
            ).emit(point)

        tiling.visit_versions(emitter, workgroup, kernel, visit)

    return Launch.of(kernel, tiling.workgroup_count, emit)


def _prefetcher(kernel: Kernel, vector_axis: Symbol, tiling: Tiling) -> Prefetcher:
    """Prefetches the next rows; or along long columns, whose later passes leave memory idle."""
    prefetcher = row_prefetcher(kernel, vector_axis, tiling)
    if (
        not prefetcher.loads
        and vector_axis in kernel.parallel_axes
        and len(splitting.separate_phases(kernel)) > 1
    ):
        return stream_prefetcher(kernel, vector_axis)
    return prefetcher


def _order_for_reuse(kernel: Kernel) -> list[Symbol]:
    """The parallel axes, with any short one that the largest operand ignores innermost."""
    largest = max(kernel.accesses, key=lambda access: estimate(access.buffer.size))
    return sorted(
        kernel.parallel_axes,
        key=lambda v: v not in largest.variables and sizes.is_less(extent(v), STREAMS),
    )


def _unmasked(spill: Store, point: Point) -> Point:
    """A row on the stack has room for whole vectors. A load would wait for a masked store."""
    return attrs.evolve(point, count=None) if spill.target.buffer.name == _ROW else point


def _mask_of(reduction: Reduce) -> Term | None:
    """The condition of a `select` that otherwise gives the reduction's identity."""
    match reduction.operands:
        case [terms.Apply(name="select", operands=(mask, _, terms.Constant() as other))]:
            if other.literal.number == dtypes.identity(reduction.kind, reduction.dtype):
                return mask
    return None


@attrs.frozen
class _Pass:
    reductions: Sequence[Reduce]
    stores: Sequence[Store]
    # Terms that an earlier pass spilled.
    reloads: Sequence[Store] = ()

    @property
    def roots(self) -> list[Term]:
        operands = [operand for reduction in self.reductions for operand in reduction.operands]
        return [*operands, *(store.value for store in self.stores)]


@attrs.frozen
class RowReduction:
    """Reduces one row, in one pass for each phase of dependent reductions."""

    emitter: KernelEmitter
    kernel: Kernel
    along_row: bool
    prefetcher: Prefetcher = attrs.Factory(Prefetcher)

    def emit(self, point: Point) -> None:
        passes = self._spill_costliest_term([_Pass(*each) for each in self.kernel.passes])
        costliest = max(passes, key=lambda each: terms.cost(self._computed(each)))
        for each in passes:
            results = self._run(each, point, self.prefetcher if each is costliest else Prefetcher())
            point.known.update(zip(each.reductions, results, strict=True))
        for store in self.kernel.row_stores:
            self.emitter.store(store, point)

    def _needed(self, passes: Sequence[_Pass]) -> list[Term]:
        return terms.walk((r for each in passes for r in each.roots), set(self.kernel.reductions))

    def _computed(self, pass_: _Pass) -> list[Term]:
        """The terms that a pass evaluates at every step."""
        given = {*self.kernel.reductions, *(spill.value for spill in pass_.reloads)}
        found = terms.walk(pass_.roots, given)
        return [term for term in found if not term.variables.isdisjoint(self.kernel.reduction_axes)]

    def _spill_costliest_term(self, passes: list[_Pass]) -> list[_Pass]:
        """Stores the costliest term that two passes share, on the stack or in the output."""
        if not passes[-1].stores:
            return passes
        target = passes[-1].stores[0].target
        best, saving = None, 0
        for number, each in enumerate(passes[:-1]):
            later = [root for other in passes[number + 1 :] for root in other.roots]
            term, cost = splitting.costliest_shared(self.kernel, each.roots, later, target.dtype)
            if term is not None and cost > saving:
                best, saving = (number, Store(target, term)), cost
        if best is None:
            return passes
        number, spill = best
        [inner, *others] = self.kernel.reduction_axes
        if self.along_row and not others and sizes.is_less(extent(inner), _MAX_STACK_ROW):
            room = self.emitter.memory.allocate(_ROW, target.dtype, 2 * _MAX_STACK_ROW)
            spill = Store(terms.load(room, inner.expr), spill.value)
        spilling = attrs.evolve(passes[number], stores=[*passes[number].stores, spill])
        reloading = [attrs.evolve(each, reloads=[spill]) for each in passes[number + 1 :]]
        return [*passes[:number], spilling, *reloading]

    def _guard(self, pass_: _Pass) -> tuple[Term, Symbol] | None:
        """A mask from the data outside of which a pass does nothing, and its innermost axis."""
        kernel, masks = self.kernel, set(map(_mask_of, pass_.reductions))
        if pass_.stores or len(masks) != 1 or (mask := masks.pop()) is None:
            return None
        axes = [axis for axis in kernel.reduction_axes if axis in mask.variables]
        skipped = (kernel.reduction_axes if self.along_row else kernel.parallel_axes)[-1:]
        is_wide = estimate(count(skipped)) >= _MIN_SKIPPED and mask.variables.isdisjoint(skipped)
        return (mask, axes[-1]) if axes and is_wide and terms.loads([mask]) else None

    def _run(self, pass_: _Pass, point: Point, prefetcher: Prefetcher) -> State:
        emitter, loops, kernel = self.emitter, self.emitter.loops, self.kernel
        *outer, inner = kernel.reduction_axes
        length, width, stride = point.resolve(extent(inner)), point.width, 1
        if self.along_row:
            unroll = cpu_model.reduction_unroll(
                self._needed([pass_]), len(pass_.reductions), emitter.target
            )
            native = cpu_model.native_width(kernel, inner, emitter.target)
            width = stride = fitted_width(native, unroll, length)
            is_short = sizes.is_less(native, length) and sizes.is_less(length, 2 * native)
            if is_short and max(kernel.phases.values()) > 1:
                width = stride = 2 * native
        max_length = max_extent(count(kernel.reduction_axes), kernel)
        compensated = any(map(is_float_sum, pass_.reductions)) and not sizes.is_less(
            max_length, _BLOCK * stride + 1
        )
        size = max_length * len(self._needed([pass_]))
        unrolled = not self.along_row and sizes.is_less(size, _MAX_UNROLLED_TERMS)
        combiners = Combiners(emitter, pass_.reductions, width, compensated=compensated)

        guard = self._guard(pass_)

        def guarded(variable: Symbol, at: Point, state: State, run: _Step) -> State:
            """Skips what the guard masks, in the outermost loop that decides it."""
            if guard is None or variable != guard[1]:
                return run(at, state)
            holds = emitter.evaluate(guard[0], at)
            if holds.width > 1:
                return run(at, state)
            return loops.if_then(holds.value, state, lambda state: run(at.at({}), state))

        def step(at: Point, state: State) -> State:
            prefetcher.emit(emitter, at)
            for spill in pass_.reloads:
                at.known[spill.value] = emitter.evaluate(spill.target, _unmasked(spill, at))
            state = combiners.step(state, at, masked=self.along_row)
            for store in pass_.stores:
                emitter.evaluate(store.value, at)
                emitter.store(store, _unmasked(store, at))
            return state

        def run_inner(at: Point, state: State) -> State:
            def numbered(number: Size, state: State) -> State:
                if self.along_row:
                    return step(at.along(inner, number * width, width), state)
                return guarded(inner, at.at({inner: number}), state, step)

            def run_block(block: Size, state: State) -> State:
                stop = (
                    sizes.minimum((block + 1) * _BLOCK, steps)
                    if steps % _BLOCK != 0
                    else (block + 1) * _BLOCK
                )
                return combiners.flush(loops.for_loop(block * _BLOCK, stop, state, numbered))

            steps = length // stride
            # Unrolled, jammed windows load what they share once.
            slides = not self.along_row and len(pass_.reductions) > 1 and sizes.is_less(steps, 8)
            if self.along_row and compensated and outer:
                state = combiners.flush(state)
            if compensated:
                state = loops.for_loop(0, sizes.ceildiv(steps, _BLOCK), state, run_block)
            else:
                state = loops.for_loop(0, steps, state, numbered, unrolled=unrolled or slides)
            return emit_masked_tail(emitter, at, inner, width, state, step) if stride > 1 else state

        def run_nest(variables: Sequence[Symbol], at: Point, state: State) -> State:
            if not variables:
                return run_inner(at, state)
            first, *rest = variables
            stop = point.resolve(extent(first))
            run = functools.partial(run_nest, rest)
            return loops.for_loop(
                0,
                stop,
                state,
                lambda n, s: guarded(first, at.at({first: n}), s, run),
                unrolled=unrolled,
            )

        state = run_nest(outer, point, combiners.start)
        return combiners.finish(state, across_lanes=self.along_row)
