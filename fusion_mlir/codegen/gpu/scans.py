"""The scan schedule: a team scans each row one tile at a time, and carries the running total."""

from __future__ import annotations

import functools
import itertools

from fusion_mlir.codegen.combiners import combine
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import reductions, threads
from fusion_mlir.codegen.gpu.threads import TeamLayout, TeamMember, clamped, next_power_of_two
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import gpu_choice, nests, splitting, unfolding
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.targets import Target

# The elements that a thread loads at once.
_ITEMS_PER_THREAD = 8
_TILES_PER_CHUNK = 8
_MIN_TEAM_SIZE, _MAX_TEAM_SIZE = 8, 128


def scan_launches(kernel: Kernel, target: Target, *, may_split: bool = True) -> list[Launch]:
    kernel, variable = nests.merge(kernel, kernel.reduction_axes)
    kernel = nests.coalesce(kernel)
    length, along_rows = extent(variable), gpu_choice.coalesces_along_rows(kernel)
    teams = _teams(kernel, length, along_rows, target)
    chunk = teams.size * _ITEMS_PER_THREAD * _TILES_PER_CHUNK
    idle = sizes.is_less(4 * count(kernel.parallel_axes) * teams.size, reductions.ENOUGH_THREADS)
    is_long = not sizes.is_nonnegative(2 * chunk - length)
    should_split = is_long and (idle or reductions.is_too_long(length, teams, target))
    if not (may_split and should_split and kernel.scans[0].is_reassociable):
        return [_launch(kernel, teams, target)]
    totals, running, chunks = splitting.split_scan(kernel, chunk, chunks_outermost=not along_rows)
    chunk_teams = TeamLayout(
        teams.size, threads.max_workgroup_size(target) // teams.size, along_rows
    )
    return [
        reductions.reduction_launch(totals, chunk, target, along_rows=along_rows),
        *scan_launches(running, target, may_split=isinstance(length, int)),
        _launch(chunks, chunk_teams, target),
    ]


def _teams(kernel: Kernel, length: Size, along_rows: bool, target: Target) -> TeamLayout:
    size = reductions.teams_for(
        kernel, length, _ITEMS_PER_THREAD, target, along_rows=along_rows
    ).size
    if along_rows:  # A small team's accesses would not coalesce.
        size = max(size, next_power_of_two(sizes.ceildiv(length, 2), _MIN_TEAM_SIZE))
    size = min(size, _MAX_TEAM_SIZE) if kernel.scans[0].is_reassociable else 1
    max_teams = threads.max_workgroup_size(target) // size
    return TeamLayout(size, next_power_of_two(count(kernel.parallel_axes), max_teams), along_rows)


def _launch(kernel: Kernel, teams: TeamLayout, target: Target) -> Launch:
    [variable], scan, rows = kernel.reduction_axes, kernel.scans[0], count(kernel.parallel_axes)
    per_thread = next_power_of_two(sizes.ceildiv(extent(variable), teams.size), _ITEMS_PER_THREAD)
    per_thread = per_thread if isinstance(extent(variable), int) else _ITEMS_PER_THREAD
    # Each thread scans this many consecutive elements serially.
    serial = per_thread if scan.is_reassociable else 1
    # Coalesced accesses are striped, so elements are rearranged in shared memory.
    is_rearranged = teams.along_rows and min(teams.size, serial) > 1

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        member = TeamMember(emitter, teams)
        op = functools.partial(combine, emitter, scan.kind)
        row_index = workgroup * teams.count + member.team
        row = Point().within(kernel.parallel_axes, clamped(emitter, row_index, rows))
        length = row.resolve(extent(variable))
        identity = emitter.evaluate(unfolding.neutral(scan.kind, scan.dtype), Point())
        start = emitter.evaluate(scan.operands[1], row.at({}))

        def step(tile: Size, state: State) -> State:
            first = tile * per_thread * teams.size
            positions = [
                first + position
                for position in member.positions(per_thread, blocked=not is_rearranged)
            ]
            # Clamped elements past the end affect no earlier result.
            points = [
                row.at({variable: clamped(emitter, position, length)}) for position in positions
            ]
            threads.issue_loads(emitter, [scan.operands[0]], points)
            items: State = [emitter.evaluate(scan.operands[0], point) for point in points]
            items = member.rearranged(items, to_blocked=True) if is_rearranged else items
            [carry], prefixes = state, list[VectorValue]()
            for begin in range(0, per_thread, serial):
                running = list(itertools.accumulate(items[begin : begin + serial], op))
                before, total = member.scan(running[-1], identity, op)
                before, carry = op(carry, before), op(carry, total)
                prefixes += [op(before, x) for x in running]
            results = member.rearranged(prefixes, to_blocked=False) if is_rearranged else prefixes
            for position, point, result in zip(positions, points, results, strict=True):
                point.known[scan] = result
                threads.store_if(
                    emitter, [rows - row_index, length - position], kernel.stores, point
                )
            return [carry]

        # Exchanges span the workgroup, so a team with a short row takes as many steps as the
        # others.
        longest = splitting.max_extent(extent(variable), kernel)
        emitter.loops.for_loop(0, sizes.ceildiv(longest, per_thread * teams.size), [start], step)

    return Launch.of(kernel, sizes.ceildiv(rows, teams.count), emit, teams.threads)
