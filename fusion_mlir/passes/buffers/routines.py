"""Specialises each kernel function for the results that it stores into its own operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.sizes import symbols_of
from fusion_mlir.ir.values import Operation, Value
from fusion_mlir.kernels import schedules
from fusion_mlir.kernels.choice import PORTABLE
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers import in_place
from fusion_mlir.passes.buffers.steps import Routine, RoutineCall, Stage
from fusion_mlir.passes.fusion.outlining import Unfolded, kernels_of
from fusion_mlir.targets import Target


class Routines:
    """The routines of one module, which its functions share."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._unfolded: dict[tuple[int, tuple[int, ...]], Unfolded] = {}
        self._routines: dict[object, Routine] = {}

    def unfolded(self, call: Operation) -> Unfolded:
        [function] = call.regions
        scalars = tuple(n for n, value in enumerate(call.inputs) if _is_scalar(value))
        if (key := (id(function), scalars)) not in self._unfolded:
            self._unfolded[key] = kernels_of(function, scalars)
        return self._unfolded[key]

    def specialised(self, call: Operation, aliases: Mapping[MemRef, MemRef]) -> Routine:
        """The callee, with each result in `aliases` stored into that operand."""
        unfolded = self.unfolded(call)
        if (key := (id(unfolded), *aliases.items())) not in self._routines:
            [function] = call.regions
            stages = self._stages(function.attributes["schedule"], unfolded.kernels, aliases)
            results = [aliases.get(result, result) for result in unfolded.results]
            name = call.attributes["callee"]
            self._routines[key] = Routine(
                name, unfolded.operands, results, stages, function.symbols
            )
        return self._routines[key]

    def _stages(
        self, schedule: str, kernels: Sequence[Kernel], aliases: Mapping[MemRef, MemRef]
    ) -> list[Stage]:
        if schedule == PORTABLE or len(kernels) != 2:
            nests = [in_place.redirected(k, aliases) for k in kernels] if aliases else kernels
            return [Stage(schedule, nests)]
        *before, update = kernels
        for result, base in aliases.items():
            before = []
            is_safe = schedule == "map" and in_place.reads_only_where_it_stores(
                update, base, result
            )
            if base in update.reads and not is_safe:
                *before, update = in_place.read_before_written(update, base)
                schedule = schedules.best(update, self.target)
            update = in_place.redirected(update, aliases)
        first = [Stage(schedules.best(kernel, self.target), [kernel]) for kernel in before]
        return [*first, Stage(schedule, [update])]

    def copy(self, source: MemRef, target: MemRef, location: Location) -> RoutineCall:
        if (key := (source.dtype, source.size, source.space)) not in self._routines:
            operand = MemRef("in0", source.dtype, source.size, source.space)
            result = MemRef("out0", source.dtype, source.size)
            stage = Stage(
                "map", [in_place.copy_kernel(operand, result)] if source.size != 0 else []
            )
            symbols = sorted(symbols_of(source.size), key=lambda symbol: symbol.name)
            self._routines[key] = Routine("copy", [operand], [result], [stage], symbols)
        routine = self._routines[key]
        formal = (*routine.operands, *routine.results)
        return RoutineCall(routine, dict(zip(formal, (source, target), strict=True)), location)


def _is_scalar(value: Value) -> bool:
    return value.defining_op is not None and value.defining_op.name == "scalar"
