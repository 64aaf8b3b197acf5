"""The scan schedule: a team goes along each row, a strip at a time, and carries its total on."""

from __future__ import annotations

import functools
import itertools

from fusion_mlir.codegen.combiners import combine
from fusion_mlir.codegen.emitter import KernelEmitter, Point
from fusion_mlir.codegen.gpu import reductions, threads
from fusion_mlir.codegen.gpu.threads import Member, Teams, clamped, power_of_two
from fusion_mlir.codegen.host.launches import Launch
from fusion_mlir.codegen.lanes import VectorValue
from fusion_mlir.codegen.loops import State
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size
from fusion_mlir.kernels import gpu_choice, nests, splitting, unfolding
from fusion_mlir.kernels.indices import count, extent
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import Scan
from fusion_mlir.targets import Target

# The elements that a thread loads at once.
_BATCH = 8
_BATCHES_PER_CHUNK = 8
_LARGEST_TEAM = 128


def scan_launches(kernel: Kernel, target: Target, *, may_split: bool = True) -> list[Launch]:
    kernel, variable = nests.merge(kernel, kernel.reduction_axes)
    kernel = nests.coalesce(kernel)
    length, adjacent = extent(variable), gpu_choice.runs_along_rows(kernel)
    teams = _teams(kernel, length, adjacent, target)
    chunk = teams.size * _BATCH * _BATCHES_PER_CHUNK
    idle = sizes.is_less(4 * count(kernel.parallel_axes) * teams.size, reductions.ENOUGH_THREADS)
    is_long = not sizes.is_nonnegative(2 * chunk - length)
    gains = is_long and (idle or reductions.is_too_long(length, teams, target))
    if not (may_split and gains and gpu_choice.is_regroupable(_scan(kernel))):
        return [_launch(kernel, teams, target)]
    totals, running, chunks = splitting.split_scan(kernel, chunk)
    spread = Teams(teams.size, threads.most_threads(target) // teams.size, adjacent)
    return [
        reductions.reduction_launch(totals, chunk, target, adjacent=adjacent),
        *scan_launches(running, target, may_split=isinstance(length, int)),
        _launch(chunks, spread, target),
    ]


def _scan(kernel: Kernel) -> Scan:
    return next(term for term in kernel.terms if isinstance(term, Scan))


def _teams(kernel: Kernel, length: Size, adjacent: bool, target: Target) -> Teams:
    size = reductions.teams_for(kernel, length, _BATCH, target, adjacent=adjacent).size
    size = min(size, _LARGEST_TEAM) if gpu_choice.is_regroupable(_scan(kernel)) else 1
    room = threads.most_threads(target) // size
    return Teams(size, power_of_two(count(kernel.parallel_axes), room), adjacent)


def _launch(kernel: Kernel, teams: Teams, target: Target) -> Launch:
    [variable], scan, rows = kernel.reduction_axes, _scan(kernel), count(kernel.parallel_axes)
    batch = power_of_two(sizes.ceildiv(extent(variable), teams.size), _BATCH)
    batch = batch if isinstance(extent(variable), int) else _BATCH
    # A member joins `run` consecutive elements by itself.
    run = batch if gpu_choice.is_regroupable(scan) else 1
    # Neighbouring threads should touch neighbouring addresses, so runs pass through shared memory.
    is_redealt = teams.adjacent and min(teams.size, run) > 1

    def emit(emitter: KernelEmitter, workgroup: Size) -> None:
        member, join = (
            Member(emitter, teams, target),
            functools.partial(combine, emitter, scan.kind),
        )
        number = workgroup * teams.count + member.team
        row = Point().within(kernel.parallel_axes, clamped(emitter, number, rows))
        length = row.resolve(extent(variable))
        neutral = emitter.evaluate(unfolding.neutral(scan.kind, scan.dtype), Point())
        start = emitter.evaluate(scan.operands[1], row.at({}))

        def step(counter: Size, state: State) -> State:
            first = counter * batch * teams.size
            places = [first + place for place in member.places(batch, in_runs=not is_redealt)]
            # What lies beyond the end reaches no element before it.
            points = [row.at({variable: clamped(emitter, place, length)}) for place in places]
            threads.load_ahead(emitter, [scan.operands[0]], points)
            own: State = [emitter.evaluate(scan.operands[0], point) for point in points]
            own = member.redealt(own, into_runs=True) if is_redealt else own
            [carry], joined = state, list[VectorValue]()
            for begin in range(0, batch, run):
                running = list(itertools.accumulate(own[begin : begin + run], join))
                before, total = member.scan(running[-1], neutral, join)
                before, carry = join(carry, before), join(carry, total)
                joined += [join(before, x) for x in running]
            results = member.redealt(joined, into_runs=False) if is_redealt else joined
            for place, point, result in zip(places, points, results, strict=True):
                point.known[scan] = result
                threads.store_if(emitter, [rows - number, length - place], kernel.stores, point)
            return [carry]

        # Teams exchange values in step, so one with a short row takes as many steps as the others.
        longest = splitting.longest(extent(variable), kernel)
        emitter.loops.for_loop(0, sizes.ceildiv(longest, batch * teams.size), [start], step)

    return Launch.of(kernel, sizes.ceildiv(rows, teams.count), emit, teams.threads)
