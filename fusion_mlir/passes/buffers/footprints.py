"""Finds which elements of each written input a function may touch.

The runtime needs that for an input that kernels cannot use where it lies, such as a strided array,
so as to move only those elements. Indices that come from data are computed ahead, by a function
`@indices` that writes to no input.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.kernel import Kernel, scratch
from fusion_mlir.kernels.terms import Load, Lookup, MemRef
from fusion_mlir.passes.buffers.steps import (
    BufferizedFunction,
    ControlStep,
    Routine,
    RoutineCall,
    Stage,
    memory_uses,
)
from fusion_mlir.runtime.footprints import SPARSE, AccessPattern, Footprint


def find_footprints(
    function: BufferizedFunction, *, with_indices: bool
) -> tuple[list[Footprint], BufferizedFunction | None]:
    """A footprint for each written input, and `@indices` if some footprint needs it."""
    finder = _FootprintFinder(function, with_indices and not function.has_control)
    footprints = [finder.footprint(memory) for memory in function.written]
    return footprints, finder.indices_function()


def _accesses(call: RoutineCall, memory: MemRef) -> list[tuple[Kernel, Load]]:
    kernels = (kernel for stage in call.routine.stages for kernel in stage.kernels)
    return [
        (kernel, load)
        for kernel in (kernels if memory in call.arguments.values() else ())
        for load in kernel.accesses
        if call.arguments.get(load.buffer) is memory
    ]


class _FootprintFinder:
    def __init__(self, function: BufferizedFunction, with_indices: bool) -> None:
        self._function, self._with_indices = function, with_indices
        self._needed: set[RoutineCall] = set()
        self._logs: dict[tuple[RoutineCall, Lookup], RoutineCall] = {}

    def footprint(self, memory: MemRef) -> Footprint:
        function = self._function
        position = function.parameters.index(memory)
        found = [(call, *each) for call in function.calls for each in _accesses(call, memory)]
        # A kernel that passes over much of it costs as much as moving all of it.
        loops = [step for step in function.steps if isinstance(step, ControlStep)]
        if memory in memory_uses(loops) or any(
            sizes.is_less(memory.size, SPARSE * _count(load)) for _, _, load in found
        ):
            return Footprint(position, overwrites=memory in function.overwritten)
        patterns = dict.fromkeys(self._pattern(*each) for each in found)
        return Footprint(position, tuple(patterns), memory in function.overwritten)

    def _pattern(self, call: RoutineCall, kernel: Kernel, load: Load) -> AccessPattern:
        axes = kernel.parallel_axes + kernel.reduction_axes
        loops, lookups = [axis for axis in axes if axis in load.variables], []
        for lookup in load.lookups:
            over = [axis for axis in axes if axis in lookup.term.variables]
            if (result := self._log(call, lookup, over)) is None:
                loops.append(lookup)  # It may be anywhere along its axis.
            else:
                lookups.append((lookup.name, result, tuple(axis.name for axis in over)))
        plain = {each: sizes.symbol(each.name) for each in (*loops, *load.lookups)}
        counts = tuple((axis.name, indices.extent(axis)) for axis in loops)
        return AccessPattern(sizes.substitute(load.address, plain), counts, tuple(lookups))

    def _log(self, call: RoutineCall, lookup: Lookup, over: Sequence[Symbol]) -> int | None:
        """The number of the result of `@indices` that holds the lookup, if it is known ahead."""
        if (call, lookup) not in self._logs:
            store, _ = scratch("indices", lookup.term, over)
            kernel, log = Kernel(tuple(over), (), (store,)), store.target.buffer
            collective = terms.Reduce | terms.Scan | terms.Sorted
            if not self._with_indices or any(isinstance(t, collective) for t in kernel.terms):
                return None
            if not call.arguments.keys() >= set(kernel.reads):
                return None  # It reads a temporary of the call's.
            stages, symbols = [Stage("map", [kernel])], call.routine.symbols
            arguments = {each: call.arguments[each] for each in kernel.reads} | {log: log}
            routine = Routine("indices", kernel.reads, [log], stages, symbols)
            logging = RoutineCall(routine, arguments, call.location)
            if (needed := self._slice(logging, call)) is None:
                return None
            self._needed |= needed
            self._logs[call, lookup] = logging
        return list(self._logs).index((call, lookup))

    def _slice(self, last: RoutineCall, before: RoutineCall) -> set[RoutineCall] | None:
        """The calls that `last` needs; None if it depends on a write, or on other such indices."""
        function = self._function
        needed, read = {last}, set(last.reads)
        for call in reversed(function.calls[: function.calls.index(before)]):
            if not read.isdisjoint(call.writes):
                needed.add(call)
                read.update(call.reads)
        for call in needed:
            for memory in function.written:
                if memory in call.writes or any(x.lookups for _, x in _accesses(call, memory)):
                    return None
        return needed - {last}

    def indices_function(self) -> BufferizedFunction | None:
        if not self._logs:
            return None
        calls = []
        for call in self._function.calls:
            calls += [log for (logged, _), log in self._logs.items() if logged is call]
            calls += [call] * (call in self._needed)
        results = [log.writes[0] for log in self._logs.values()]
        return attrs.evolve(
            self._function, results=results, written=(), overwritten=(), steps=calls
        )


def _count(load: Load) -> Size:
    return indices.count(list(load.variables))
