"""The reduction schedules. Vectors run along a row, or across neighbouring rows (columns)."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.codegen.combiners import Combiners, rounds
from fusion_mlir.codegen.cpu.maps import map_launch
from fusion_mlir.codegen.cpu.prefetches import Ahead, along_streams, next_rows
from fusion_mlir.codegen.cpu.tiling import GRAIN, Tiling, can_overlap, fitted_width, fold_tail
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import choice, nests, splitting, terms, variance
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel, Store
from fusion_mlir.kernels.splitting import max_extent
from fusion_mlir.kernels.terms import Reduce, Term
from fusion_mlir.targets import Target

# A sum adds this many terms in each lane before it moves them to a compensated total.
BLOCK = 32
# How many rows of a wide matrix are read side by side; prefetchers follow no more streams.
_STREAMS = 16
# A term that costs this much is kept between the passes over a row, not computed again.
_WORTH_KEEPING = 12
_ENOUGH_WORKGROUPS = 64
# A row of fewer terms than this, such as a small window, gets no loop.
_MOST_UNROLLED = 80


def reduction_launches(kernel: Kernel, target: Target, *, may_split: bool = True) -> list[Launch]:
    kernel = nests.canonicalize_loops(kernel)
    if not kernel.reductions:
        return [map_launch(each, target) for each in splitting.separate_phases(kernel)]
    lanes = choice.vector_axis(kernel, target)
    length = _chunk_length(kernel, lanes) if may_split else None
    if length is None:
        return [reduction_launch(kernel, lanes, target)]
    if len(phases := splitting.separate_phases(kernel)) == 1:
        partial, final = splitting.split_reduction(kernel, length)
    elif (found := variance.split_variance(kernel, length)) is not None:
        partial, final = found
    else:
        return [launch for each in phases for launch in reduction_launches(each, target)]
    lanes = lanes if lanes in kernel.parallel_axes else partial.reduction_axes[-1]
    again = isinstance(count(final.reduction_axes), int)
    return [
        reduction_launch(partial, lanes, target),
        *reduction_launches(final, target, may_split=again),
    ]


def _chunk_length(kernel: Kernel, lanes: Symbol) -> int | None:
    """How much of the outermost reduced variable a workgroup takes, if it is not to take all."""
    if sizes.is_less(kernel.points, 4 * GRAIN):
        return None
    rows, inner = count(kernel.parallel_axes), estimate(count(kernel.reduction_axes[1:]))
    if lanes in kernel.reduction_axes:
        # Splitting dependent reductions costs a pass over memory for each.
        several = len(splitting.separate_phases(kernel)) > 1
        if not sizes.is_less(rows, _ENOUGH_WORKGROUPS // (4 if several else 1)):
            return None
        length = max(1, GRAIN // inner)
    else:
        if sizes.is_nonnegative(4 * _STREAMS - count(kernel.reduction_axes)):
            return None
        narrow = sizes.is_nonnegative(4 * _STREAMS - extent(lanes))
        is_cached = narrow or sizes.is_less(count([*kernel.reduction_axes, lanes]), 2 * GRAIN)
        if is_cached and not sizes.is_less(count(kernel.parallel_axes[:-1]), _ENOUGH_WORKGROUPS):
            return None
        length = max(1, (GRAIN // estimate(extent(lanes)) if narrow else _STREAMS) // inner)
    if length == 1 and len(kernel.reduction_axes) == 1:
        return None
    return None if sizes.is_nonnegative(length - extent(kernel.reduction_axes[0])) else length


def _registers(terms_: Sequence[Term], reductions: int, target: Target) -> int:
    """Independent lanes hide latency, as long as their accumulators stay in registers."""
    crowded = terms.cost(terms_) > 100 or reductions * 12 > target.vector_registers + 8
    return 2 if crowded else 4


def reduction_launch(kernel: Kernel, lanes: Symbol, target: Target) -> Launch:
    weight = max_extent(count(kernel.reduction_axes), kernel)
    if lanes in kernel.parallel_axes:
        parks = any(map(kernel.varies_along_reduction, kernel.stores))
        registers = _registers(kernel.terms, len(kernel.reductions), target)
        width = fitted_width(choice.native_width(kernel, lanes, target), registers, extent(lanes))
        division = Tiling(
            kernel.parallel_axes[:-1],
            lanes,
            width,
            weight,
            can_overlap(kernel, lanes) and not parks,
        )
    else:
        division = Tiling(_for_reuse(kernel), weight=weight)

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        def visit(case: Kernel, point: Point) -> None:
            RowReduction(
                emitter, case, lanes in kernel.reduction_axes, target, _ahead(case, lanes, division)
            ).emit(point)

        division.visit_by_cases(emitter, workgroup, kernel, visit)

    return Launch.of(kernel, division.workgroup_count, emit)


def _ahead(kernel: Kernel, lanes: Symbol, division: Tiling) -> Ahead:
    """The next rows. Further passes over long columns leave the memory idle too."""
    ahead = next_rows(kernel, lanes, division.outer)
    if (
        not ahead.loads
        and lanes in kernel.parallel_axes
        and len(splitting.separate_phases(kernel)) > 1
    ):
        return along_streams(kernel, lanes)
    return ahead


def _for_reuse(kernel: Kernel) -> list[Symbol]:
    """The kept variables, with any short one innermost along which the largest operand repeats."""
    largest = max(kernel.accesses, key=lambda access: estimate(access.buffer.size))
    return sorted(
        kernel.parallel_axes,
        key=lambda v: v not in largest.variables and sizes.is_less(extent(v), _STREAMS),
    )


@attrs.frozen
class _Pass:
    reductions: Sequence[Reduce]
    stores: Sequence[Store]
    # Terms that an earlier pass left in the place of a result.
    recalled: Sequence[Store] = ()

    @property
    def roots(self) -> list[Term]:
        operands = [operand for reduction in self.reductions for operand in reduction.operands]
        return [*operands, *(store.value for store in self.stores)]


@attrs.frozen
class RowReduction:
    """Makes one pass over a row for each set of reductions that need the ones before."""

    emitter: KernelEmitter
    kernel: Kernel
    lanes_within: bool
    target: Target
    ahead: Ahead = attrs.Factory(Ahead)

    def emit(self, point: Point) -> None:
        passes = self._passes()
        dearest = max(passes, key=lambda each: terms.cost(self._computed(each)))
        for each in passes:
            results = self._run(each, point, self.ahead if each is dearest else Ahead())
            point.known.update(zip(each.reductions, results, strict=True))
        for store in self.kernel.stores:
            if not self.kernel.varies_along_reduction(store):
                self.emitter.store(store, point)

    def _needed(self, passes: Sequence[_Pass]) -> list[Term]:
        return terms.walk((r for each in passes for r in each.roots), set(self.kernel.reductions))

    def _computed(self, each: _Pass) -> list[Term]:
        """The terms that a pass evaluates at every step."""
        given = {*self.kernel.reductions, *(parked.value for parked in each.recalled)}
        found = terms.walk(each.roots, given)
        return [term for term in found if not term.variables.isdisjoint(self.kernel.reduction_axes)]

    def _passes(self) -> list[_Pass]:
        kernel, phases = self.kernel, self.kernel.phases
        wide = [store for store in kernel.stores if kernel.varies_along_reduction(store)]
        passes = [
            _Pass(
                [reduction for reduction in kernel.reductions if phases[reduction] == phase + 1],
                [store for store in wide if phases[store.value] == phase],
            )
            for phase in range(max(phases.values()) + 1)
        ]
        return self._keeping_costly_term([each for each in passes if each.roots])

    def _keeping_costly_term(self, passes: list[_Pass]) -> list[_Pass]:
        """Parks the dearest term that two passes share where the last pass will put a result."""
        if not passes[-1].stores:
            return passes
        target = passes[-1].stores[0].target
        best, saving = None, _WORTH_KEEPING
        for number, each in enumerate(passes[:-1]):
            now, later = set(self._needed([each])), self._needed(passes[number + 1 :])
            edge = {child: None for term in later if term not in now for child in term.children}
            for term in edge:
                if term in now and term.dtype == target.dtype:
                    below = terms.walk([term], set(self.kernel.reductions))
                    cost = terms.cost(
                        t for t in below if not t.variables.isdisjoint(self.kernel.reduction_axes)
                    )
                    if cost > saving:
                        best, saving = (number, Store(target, term)), cost
        if best is None:
            return passes
        number, parked = best
        parking = attrs.evolve(passes[number], stores=[*passes[number].stores, parked])
        recalling = [attrs.evolve(each, recalled=[parked]) for each in passes[number + 1 :]]
        return [*passes[:number], parking, *recalling]

    def _run(self, each: _Pass, point: Point, ahead: Ahead) -> State:
        emitter, loops, kernel = self.emitter, self.emitter.loops, self.kernel
        *outer, inner = kernel.reduction_axes
        length, width, stride = point.resolve(extent(inner)), point.width, 1
        if self.lanes_within:
            registers = _registers(self._needed([each]), len(each.reductions), self.target)
            native = choice.native_width(kernel, inner, self.target)
            width = stride = fitted_width(native, registers, length)
        most = max_extent(count(kernel.reduction_axes), kernel)
        compensated = any(map(rounds, each.reductions)) and not sizes.is_less(
            most, BLOCK * stride + 1
        )
        size = most * len(self._needed([each]))
        unrolled = not self.lanes_within and sizes.is_less(size, _MOST_UNROLLED)
        combiners = Combiners(emitter, each.reductions, width, compensated=compensated)

        def step(at: Point, state: State) -> State:
            ahead.emit(emitter, at)
            for parked in each.recalled:
                at.known[parked.value] = emitter.evaluate(parked.target, at)
            state = combiners.step(state, at, masked=self.lanes_within)
            for store in each.stores:
                emitter.store(store, at)
            return state

        def run_inner(at: Point, state: State) -> State:
            def numbered(number: Size, state: State) -> State:
                if self.lanes_within:
                    return step(at.along(inner, number * width, width), state)
                return step(at.at({inner: number}), state)

            def run_block(block: Size, state: State) -> State:
                stop = (
                    sizes.minimum((block + 1) * BLOCK, steps)
                    if steps % BLOCK != 0
                    else (block + 1) * BLOCK
                )
                return combiners.flush(loops.for_loop(block * BLOCK, stop, state, numbered))

            steps = length // stride
            if self.lanes_within and compensated and outer:
                state = combiners.flush(state)
            if compensated:
                state = loops.for_loop(0, sizes.ceildiv(steps, BLOCK), state, run_block)
            else:
                state = loops.for_loop(0, steps, state, numbered, unrolled=unrolled)
            return fold_tail(emitter, at, inner, width, state, step) if stride > 1 else state

        def run_nest(variables: Sequence[Symbol], at: Point, state: State) -> State:
            if not variables:
                return run_inner(at, state)
            first, *rest = variables
            stop = point.resolve(extent(first))
            return loops.for_loop(
                0, stop, state, lambda n, s: run_nest(rest, at.at({first: n}), s), unrolled=unrolled
            )

        state = run_nest(outer, point, combiners.start)
        return combiners.finish(state, across_lanes=self.lanes_within)
