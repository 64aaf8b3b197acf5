"""The reduction schedules: a team of threads for each row, or for each chunk of a long row."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from fusion_mlir.codegen import lanes
from fusion_mlir.codegen.combiners import Combiners
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import threads
from fusion_mlir.codegen.gpu.maps import map_launch
from fusion_mlir.codegen.gpu.threads import TeamLayout, TeamMember, clamped, next_power_of_two
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import gpu_choice, indices, nests, splitting, terms, variance
from fusion_mlir.kernels.gpu_model import assumed
from fusion_mlir.kernels.indices import count, estimate, extent
from fusion_mlir.kernels.kernel import Kernel, Store
from fusion_mlir.kernels.terms import Reduce, Term
from fusion_mlir.targets import Target

# A thread keeps up to this many elements of a row in registers, from one pass to the next.
_MAX_RESIDENT = 32
# A thread takes up to this many elements of a chunk, and adds that many without compensation.
_MAX_PER_THREAD = 64
_MIN_PER_THREAD = 4
# Roughly the threads that fill a large GPU.
ENOUGH_THREADS = 1 << 17
_COALESCED_COLUMNS = 32
_SECTOR_BYTES = 32  # The unit in which memory is read.
# A large team takes up to this many steps if that saves a second launch.
_MAX_UNSPLIT_STEPS = 32
_MAX_TAPS, _MAX_UNROLLED_COST = 64, 256


def teams_for(
    kernel: Kernel, length: Size, per_thread: int, target: Target, *, along_rows: bool
) -> TeamLayout:
    """A layout in which each thread takes about `per_thread` elements of a row of `length`."""
    workgroup_size, rows = threads.max_workgroup_size(target), count(kernel.parallel_axes)
    max_team_size = workgroup_size
    if not along_rows:
        max_team_size //= next_power_of_two(extent(kernel.parallel_axes[-1]), _COALESCED_COLUMNS)
    size = next_power_of_two(sizes.ceildiv(length, per_thread), max_team_size)
    if not along_rows and sizes.is_less(4 * ENOUGH_THREADS, rows) and gpu_choice.is_short(length):
        size = 1
    elif not isinstance(length, int) and sizes.is_less(rows * max_team_size, ENOUGH_THREADS):
        size = max_team_size
    return TeamLayout(size, next_power_of_two(rows, workgroup_size // size), along_rows)


def is_too_long(length: Size, teams: TeamLayout, target: Target) -> bool:
    """Whether a thread's loop over its part of a row could exceed Vulkan's trip limit."""
    return target.kind == "vulkan" and not gpu_choice.is_short(length // teams.size)


def reduction_launches(
    kernel: Kernel, target: Target, *, may_split: bool = True, along_rows: bool | None = None
) -> list[Launch]:
    """One launch; or, where long rows would leave the device idle, partial and final ones."""
    kernel = nests.canonicalize_loops(kernel)
    phases = splitting.separate_phases(kernel)
    if not kernel.reductions:
        return [map_launch(each, target) for each in phases]
    if unrolled := _unrolled_windows(kernel, target):
        return [map_launch(unrolled, target, may_transpose=False)]
    if along_rows is None:
        along_rows = gpu_choice.coalesces_along_rows(kernel)
    kernel, variable = nests.merge(kernel, kernel.reduction_axes)
    length = extent(variable)
    teams = teams_for(kernel, length, 8, target, along_rows=along_rows)
    active_threads = count(kernel.parallel_axes) * teams.size
    if not along_rows and (launch := _few_columns_launch(kernel, teams, target, may_split)):
        return [launch]
    # Splitting dependent reductions costs two launches for each, so it is done only where the
    # device is provably underused.
    idle = (
        sizes.is_less(active_threads, ENOUGH_THREADS)
        if len(phases) > 1
        else not sizes.is_less(ENOUGH_THREADS, active_threads)
    )
    is_long = not sizes.is_nonnegative(2 * _MAX_PER_THREAD * teams.size - length)
    if not (may_split and is_long and (idle or is_too_long(length, teams, target))):
        return [reduction_launch(kernel, length, target, along_rows=along_rows)]
    if len(phases) == 1:
        chunk = teams.size * _chunk_per_thread(kernel, teams)
        partial, final = splitting.split_reduction(kernel, chunk)
    elif found := variance.split_variance(kernel, teams.size * _MAX_RESIDENT, target.max_bindings):
        partial, final = found
    else:
        return [launch for each in phases for launch in reduction_launches(each, target)]
    teams = attrs.evolve(teams, count=threads.max_workgroup_size(target) // teams.size)
    return [
        _launch(partial, teams, target),
        *reduction_launches(final, target, may_split=isinstance(length, int)),
    ]


def _unrolled_windows(kernel: Kernel, target: Target) -> Kernel | None:
    """Many small, overlapping windows as a stencil, whose neighbouring points share their loads."""
    axes, taps = kernel.reduction_axes, count(kernel.reduction_axes)
    if not isinstance(taps, int) or not 0 < taps <= _MAX_TAPS:
        return None
    if (
        sizes.is_less(count(kernel.parallel_axes), ENOUGH_THREADS)
        or 2 * max(estimate(each.size) for each in kernel.reads or kernel.writes)
        > estimate(kernel.points)
        or taps * terms.cost(terms.walk(kernel.reductions)) > _MAX_UNROLLED_COST
        or any(kernel.phases[x] > 1 or len(x.operands) > 1 for x in kernel.reductions)
        or kernel.point_stores
        or any(each.lookups for each in kernel.accesses)
        or threads.exact_width(kernel.roots, kernel.parallel_axes[-1], target) > 1
    ):
        return None
    places = (indices.unflatten(n, tuple(map(extent, axes))) for n in range(taps))
    at_taps = [terms.TermRewriter(dict(zip(axes, place, strict=True))) for place in places]

    def unrolled(reduction: Reduce) -> Term:
        total = terms.constant(dtypes.identity(reduction.kind, reduction.dtype), reduction.dtype)
        for at_tap in at_taps:
            total = terms.apply(terms.COMBINERS[reduction.kind], at_tap(*reduction.operands), total)
        return total

    return kernel.rewritten(replaced={x: unrolled(x) for x in kernel.reductions}, reduction_axes=[])


def _few_columns_launch(
    kernel: Kernel, usual: TeamLayout, target: Target, may_split: bool
) -> Launch | None:
    """Where `usual` leaves the device idle, larger teams: a workgroup is then one sector wide."""
    columns, length = count(kernel.parallel_axes), extent(kernel.reduction_axes[0])
    if not sizes.is_less(4 * columns * usual.size, ENOUGH_THREADS):
        return None
    width = threads.exact_width(kernel.roots, kernel.parallel_axes[-1], target)
    itemsize = max(kernel.accesses, key=lambda access: estimate(access.buffer.size)).dtype.itemsize
    workgroup_size = threads.max_workgroup_size(target)
    most = workgroup_size // next_power_of_two(
        _SECTOR_BYTES // (width * itemsize), _COALESCED_COLUMNS
    )
    size = next_power_of_two(assumed(length) // _MIN_PER_THREAD, most)
    is_short = sizes.is_nonnegative(size * _MAX_UNSPLIT_STEPS - length)
    if size <= usual.size or (may_split and not is_short):
        return None
    teams = TeamLayout(size, next_power_of_two(columns // width, workgroup_size // size), False)
    return _launch(kernel, teams, target, width)


def _chunk_per_thread(kernel: Kernel, teams: TeamLayout) -> int:
    """Elements per thread in a chunk. Small inputs get fewer, so more threads hide latency."""
    if not isinstance(points := kernel.points, int):
        return _MAX_PER_THREAD
    # With fewer, the final reduction over the chunks would have the longer loop.
    balanced = math.isqrt(estimate(count(kernel.reduction_axes))) // teams.size
    return next_power_of_two(
        max(points // ENOUGH_THREADS, balanced, _MIN_PER_THREAD), _MAX_PER_THREAD
    )


def reduction_launch(kernel: Kernel, length: Size, target: Target, *, along_rows: bool) -> Launch:
    """One launch for a kernel with one reduction axis, whose extent is at most `length`."""
    per_thread = 4 * max(4, _width(kernel, along_rows, target))
    if along_rows and _suits_small_teams(kernel, target):
        per_thread = _MAX_RESIDENT
    if along_rows and kernel.point_stores:
        # A thread that stored a short row by itself would write parts of sectors.
        per_thread = min(per_thread, max(estimate(length) // 4, 4))
    teams, columns = teams_for(kernel, length, per_thread, target, along_rows=along_rows), 1
    if not along_rows and teams.size == 1 and isinstance(extent(kernel.reduction_axes[0]), int):
        columns = threads.exact_width(kernel.roots, kernel.parallel_axes[-1], target)
    return _launch(kernel, teams, target, columns)


def _suits_small_teams(kernel: Kernel, target: Target) -> bool:
    """Small teams exchange less, but need many rows and more registers than suits Vulkan."""
    loads = terms.loads(kernel.values)
    loaded = sum(
        x.dtype.itemsize for x in loads if not x.variables.isdisjoint(kernel.reduction_axes)
    )
    fills_device = estimate(kernel.points) >= _MAX_RESIDENT * ENOUGH_THREADS
    return (
        fills_device and loaded <= 4 and (target.kind == "cuda" or max(kernel.phases.values()) == 1)
    )


def _width(kernel: Kernel, along_rows: bool, target: Target) -> int:
    return threads.exact_width(kernel.roots, kernel.reduction_axes[0], target) if along_rows else 1


def _launch(kernel: Kernel, teams: TeamLayout, target: Target, rows_per_thread: int = 1) -> Launch:
    width = _width(kernel, teams.along_rows, target)
    rows = count(kernel.parallel_axes) // rows_per_thread

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        member = TeamMember(emitter, teams)
        row = workgroup * teams.count + member.team
        point = Point().within(kernel.parallel_axes, clamped(emitter, row, rows) * rows_per_thread)
        if rows_per_thread > 1:
            point = point.along(
                kernel.parallel_axes[-1], point.bindings[kernel.parallel_axes[-1]], rows_per_thread
            )
        _TeamReduction(emitter, kernel, member, teams.size, width, point, rows - row).emit()

    return Launch.of(kernel, sizes.ceildiv(rows, teams.count), emit, teams.threads)


@attrs.define
class _TeamReduction:
    """One thread's part in each pass over a row. The row exists if `remaining` is positive.

    Vectors run either along the row, `width` long, or across the consecutive rows of `point`.
    """

    emitter: KernelEmitter
    kernel: Kernel
    member: TeamMember
    team_size: int
    width: int
    point: Point
    remaining: Size

    @property
    def _vector_count(self) -> Size:
        return self.point.resolve(extent(self.kernel.reduction_axes[0])) // self.width

    @property
    def _lanes(self) -> int:
        return max(self.width, self.point.width)

    def _items(self, first: Size, steps: int) -> list[tuple[Size, Point]]:
        """The thread's points in these steps, each with a count that is positive if in bounds."""
        items = []
        for step in range(steps):
            position = (first + step) * self.team_size + self.member.rank
            start = clamped(self.emitter, position, self._vector_count) * self.width
            point = self.point.along(self.kernel.reduction_axes[0], start, self.width)
            point = attrs.evolve(point, width=self._lanes)
            items.append((self._vector_count - position, point))
        return items

    def emit(self) -> None:
        steps = sizes.ceildiv(self._vector_count, self.team_size)
        resident = None
        max_steps = steps if isinstance(steps, int) else _MAX_RESIDENT // self._lanes
        # The last chunk of a split row is shorter than the others.
        fits = sizes.is_less(0, self._vector_count) and sizes.is_nonnegative(
            max_steps * self.team_size - self._vector_count
        )
        if fits and max_steps * self._lanes <= _MAX_RESIDENT:
            resident = self._items(0, max_steps)
        for reductions, stores in self.kernel.passes:
            results = self._pass(reductions, stores, steps, resident)
            for point in (self.point, *(point for _, point in resident or ())):
                point.known.update(zip(reductions, results, strict=True))
        is_first = self.remaining, 1 - self.member.rank
        threads.store_if(self.emitter, is_first, self.kernel.row_stores, self.point)

    def _pass(
        self,
        reductions: Sequence[Reduce],
        stores: Sequence[Store],
        steps: Size,
        resident: Sequence[tuple[Size, Point]] | None,
    ) -> State:
        emitter = self.emitter
        combiners = Combiners(
            emitter,
            reductions,
            self._lanes,
            compensated=not sizes.is_less(steps, _MAX_PER_THREAD + 1),
        )
        roots = [*(x for each in reductions for x in each.operands), *(s.value for s in stores)]

        def accumulate(items: Sequence[tuple[Size, Point]], state: State) -> State:
            threads.issue_loads(emitter, roots, [point for _, point in items])
            for remaining, point in items:
                stepped = combiners.step(state, point, masked=False)
                if not sizes.is_less(0, remaining):
                    in_bounds = emitter.indices.nonnegative(remaining - 1, 1)
                    stepped = lanes.select_all(in_bounds, stepped, state)
                state = stepped
                threads.store_if(emitter, [self.remaining, remaining], stores, point)
            return combiners.flush(state)

        if resident is not None:
            state = accumulate(resident, combiners.start)
        else:
            batch = 8 if self.width == 1 else 4
            state = emitter.loops.for_loop(
                0,
                sizes.ceildiv(steps, batch),
                combiners.start,
                lambda number, state: accumulate(self._items(number * batch, batch), state),
            )
        return combiners.finish(
            state, across_lanes=self.width > 1, across_threads=self.member.reduce
        )
