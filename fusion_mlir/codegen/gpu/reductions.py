"""The reduction schedules: a team of threads for each row, or for each chunk of a long one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.combiners import Combiners
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.maps import map_launch
from fusion_mlir.codegen.gpu.threads import Member, Teams, clamped, power_of_two
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import gpu_choice, nests, splitting, terms, variance
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel, Store
from fusion_mlir.kernels.terms import Load, Reduce, Term
from fusion_mlir.targets import Target

# A thread keeps up to this many elements of a row in registers, from one pass to the next.
_RESIDENT = 32
# A thread takes up to this many elements of a chunk, and adds that many without compensation.
_SHARE = 64
_LEAST_SHARE = 4
# Roughly what fills a large GPU.
ENOUGH_THREADS = 1 << 17
_COLUMNS = 32


def teams_for(kernel: Kernel, length: Size, share: int, target: Target, *, adjacent: bool) -> Teams:
    """Teams whose members take about `share` elements each, of rows of this length."""
    most, rows = threads.most_threads(target), count(kernel.parallel_axes)
    room = most if adjacent else most // power_of_two(extent(kernel.parallel_axes[-1]), _COLUMNS)
    size = power_of_two(sizes.ceildiv(length, share), room)
    if not adjacent and sizes.is_less(4 * ENOUGH_THREADS, rows) and gpu_choice.is_short(length):
        size = 1
    elif not isinstance(length, int) and sizes.is_less(rows * room, ENOUGH_THREADS):
        size = room
    return Teams(size, power_of_two(rows, most // size), adjacent)


def is_too_long(length: Size, teams: Teams, target: Target) -> bool:
    return target.kind == "vulkan" and not gpu_choice.is_short(length // teams.size)


def reduction_launches(kernel: Kernel, target: Target, *, may_split: bool = True) -> list[Launch]:
    kernel = nests.canonicalize_loops(kernel)
    phases = splitting.separate_phases(kernel)
    if not kernel.reductions:
        return [map_launch(each, target) for each in phases]
    adjacent = gpu_choice.runs_along_rows(kernel)
    kernel, variable = nests.merge(kernel, kernel.reduction_axes)
    length = extent(variable)
    teams = teams_for(kernel, length, 8, target, adjacent=adjacent)
    busy = count(kernel.parallel_axes) * teams.size
    # Splitting dependent reductions takes two launches for each, so it needs a proof of idleness.
    idle = (
        sizes.is_less(busy, ENOUGH_THREADS)
        if len(phases) > 1
        else not sizes.is_less(ENOUGH_THREADS, busy)
    )
    is_long = not sizes.is_nonnegative(2 * _SHARE * teams.size - length)
    if not (may_split and is_long and (idle or is_too_long(length, teams, target))):
        return [reduction_launch(kernel, length, target, adjacent=adjacent)]
    if len(phases) == 1:
        chunk = teams.size * _chunk_share(kernel, teams)
        partial, ending = splitting.split_reduction(kernel, chunk)
    elif (found := variance.split_variance(kernel, teams.size * _RESIDENT)) is not None:
        partial, ending = found
    else:
        return [launch for each in phases for launch in reduction_launches(each, target)]
    return [
        _launch(
            partial, attrs.evolve(teams, count=threads.most_threads(target) // teams.size), target
        ),
        *reduction_launches(ending, target, may_split=isinstance(length, int)),
    ]


def _chunk_share(kernel: Kernel, teams: Teams) -> int:
    """A thread's part of a chunk. With little work, more threads wait for memory side by side."""
    if not isinstance(points := kernel.points, int):
        return _SHARE
    # With less, the launch that ends the chunks would have the longer loop.
    balanced = math.isqrt(estimate(count(kernel.reduction_axes))) // teams.size
    return power_of_two(max(points // ENOUGH_THREADS, balanced, _LEAST_SHARE), _SHARE)


def reduction_launch(kernel: Kernel, length: Size, target: Target, *, adjacent: bool) -> Launch:
    """One launch for a kernel with one reduced variable, whose rows are at most `length` long."""
    share = 4 * max(4, _width(kernel, adjacent, target))
    if adjacent and _suits_small_teams(kernel, target):
        share = _RESIDENT
    return _launch(kernel, teams_for(kernel, length, share, target, adjacent=adjacent), target)


def _suits_small_teams(kernel: Kernel, target: Target) -> bool:
    """Those exchange less, but need many rows, and more registers than Vulkan keeps well."""
    loads = [x for x in terms.walk(store.value for store in kernel.stores) if isinstance(x, Load)]
    loaded = sum(
        x.dtype.itemsize for x in loads if not x.variables.isdisjoint(kernel.reduction_axes)
    )
    is_busy = estimate(kernel.points) >= _RESIDENT * ENOUGH_THREADS
    return is_busy and loaded <= 4 and (target.kind == "cuda" or max(kernel.phases.values()) == 1)


def _width(kernel: Kernel, adjacent: bool, target: Target) -> int:
    return threads.exact_width(_roots(kernel), kernel.reduction_axes[0], target) if adjacent else 1


def _roots(kernel: Kernel) -> list[Term]:
    return [root for store in kernel.stores for root in store.roots]


def _launch(kernel: Kernel, teams: Teams, target: Target) -> Launch:
    width, side_by_side = _width(kernel, teams.adjacent, target), 1
    if not teams.adjacent and teams.size == 1 and isinstance(extent(kernel.reduction_axes[0]), int):
        side_by_side = threads.exact_width(_roots(kernel), kernel.parallel_axes[-1], target)
    rows = count(kernel.parallel_axes) // side_by_side

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        member = Member(emitter, teams, target)
        number = workgroup * teams.count + member.team
        point = Point().within(kernel.parallel_axes, clamped(emitter, number, rows) * side_by_side)
        if side_by_side > 1:
            point = point.along(
                kernel.parallel_axes[-1], point.bindings[kernel.parallel_axes[-1]], side_by_side
            )
        _TeamReduction(emitter, kernel, member, teams.size, width, point, rows - number).emit()

    return Launch.of(kernel, sizes.ceildiv(rows, teams.count), emit, teams.threads)


@attrs.define
class _TeamReduction:
    """A member's part in each pass over a row, which is a spare one unless `margin` is positive.

    Its vectors run along the row, `width` long, or across the neighbouring rows of `point`.
    """

    emitter: KernelEmitter
    kernel: Kernel
    member: Member
    team_size: int
    width: int
    point: Point
    margin: Size

    @property
    def _vectors(self) -> Size:
        return self.point.resolve(extent(self.kernel.reduction_axes[0])) // self.width

    @property
    def _lanes(self) -> int:
        return max(self.width, self.point.width)

    def _items(self, first: Size, steps: int) -> list[tuple[Size, Point]]:
        """The member's points in these steps, each with a margin that is positive if it is real."""
        items = []
        for step in range(steps):
            place = (first + step) * self.team_size + self.member.rank
            start = clamped(self.emitter, place, self._vectors) * self.width
            point = self.point.along(self.kernel.reduction_axes[0], start, self.width)
            point = attrs.evolve(point, width=self._lanes)
            items.append((self._vectors - place, point))
        return items

    def emit(self) -> None:
        kernel, phases = self.kernel, self.kernel.phases
        wide = [store for store in kernel.stores if kernel.varies_within_row(store)]
        steps = sizes.ceildiv(self._vectors, self.team_size)
        resident, most = None, steps if isinstance(steps, int) else _RESIDENT // self._lanes
        # The last chunk of a split row is shorter than the others.
        fits = sizes.is_less(0, self._vectors) and sizes.is_nonnegative(
            most * self.team_size - self._vectors
        )
        if fits and most * self._lanes <= _RESIDENT:
            resident = self._items(0, most)
        for phase in range(max(phases.values()) + 1):
            reductions = [each for each in kernel.reductions if phases[each] == phase + 1]
            stores = [store for store in wide if phases[store.value] == phase]
            if reductions or stores:
                results = self._pass(reductions, stores, steps, resident)
                for point in (self.point, *(point for _, point in resident or ())):
                    point.known.update(zip(reductions, results, strict=True))
        narrow = [store for store in kernel.stores if store not in wide]
        threads.store_if(self.emitter, [self.margin, 1 - self.member.rank], narrow, self.point)

    def _pass(
        self,
        reductions: Sequence[Reduce],
        stores: Sequence[Store],
        steps: Size,
        resident: Sequence[tuple[Size, Point]] | None,
    ) -> State:
        emitter = self.emitter
        combiners = Combiners(
            emitter, reductions, self._lanes, in_blocks=not sizes.is_less(steps, _SHARE + 1)
        )
        roots = [*(x for each in reductions for x in each.operands), *(s.value for s in stores)]

        def take(items: Sequence[tuple[Size, Point]], state: State) -> State:
            threads.load_ahead(emitter, roots, [point for _, point in items])
            for margin, point in items:
                stepped = combiners.step(state, point, only_active=False)
                if not sizes.is_less(0, margin):
                    real = emitter.indices.nonnegative(margin - 1, 1)
                    pairs = zip(stepped, state, strict=True)
                    stepped = [lanes.select(real, new, old) for new, old in pairs]
                state = stepped
                threads.store_if(emitter, [self.margin, margin], stores, point)
            return combiners.flush(state)

        if resident is not None:
            state = take(resident, combiners.start)
        else:
            batch = 8 if self.width == 1 else 4
            state = emitter.loops.for_loop(
                0,
                sizes.ceildiv(steps, batch),
                combiners.start,
                lambda number, state: take(self._items(number * batch, batch), state),
            )
        return combiners.finish(
            state, across_lanes=self.width > 1, across_threads=self.member.reduce
        )
