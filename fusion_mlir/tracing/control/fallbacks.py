"""What to try when a trace fails in a region: peel the loop, unroll it, then the one around it."""

from __future__ import annotations

from typing import Any

from fusion_mlir import settings
from fusion_mlir.errors import TraceError
from fusion_mlir.ir.graph import toposort
from fusion_mlir.ir.values import IF, Operation, Value
from fusion_mlir.tensor.views import LostArray
from fusion_mlir.tracing.attempts import Demotion, NotCompiled, Place, TraceTooLong
from fusion_mlir.tracing.context import Tracer
from fusion_mlir.tracing.numbers import NeededValue


def next_options(trace: Tracer, error: BaseException) -> dict[str, Any]:
    """The options to change for the next attempt, if its control flow can be of any help."""
    options, regions = trace.options, trace.flow.regions
    if not options.control:
        return {"control": True} if isinstance(error, TraceError | TraceTooLong) else {}
    if isinstance(error, TraceTooLong):
        return {}
    lost = error if isinstance(error, LostArray) else error.__cause__
    if isinstance(lost, LostArray) and (op := _last_region(trace, lost.value)) and op.name != IF:
        return _with(trace, Demotion(trace.flow.places[op], False, (), error))
    for depth, region in reversed(list(enumerate(regions))):
        earlier = options.demotion_of(region.place)
        if earlier is None or earlier.is_peeled:
            peels = (
                earlier is None and region.index is not None and not isinstance(error, NotCompiled)
            )
            within = tuple(each.place for each in regions[:depth])
            return _with(trace, Demotion(region.place, peels, within, error))
    # A demoted region can fail again in a peeled step, outside the loop that is to blame.
    for *outer, place in (x.within for x in options.demotions if x.cause is error and x.within):
        if (earlier := options.demotion_of(place)) is None or earlier.is_peeled:
            return _with(trace, Demotion(place, False, tuple(outer), error))
    if isinstance(error, NeededValue) and (op := _last_region(trace, error.value)):
        return _with(trace, Demotion(trace.flow.places[op], False, (), error))
    return {}


def _last_region(trace: Tracer, value: Value | None) -> Operation | None:
    """The latest loop or branch on which the value depends."""
    operations = [] if value is None else toposort([value])[0]
    return next((op for op in reversed(operations) if op in trace.flow.places), None)


def _with(trace: Tracer, demotion: Demotion) -> dict[str, Any]:
    """What failed inside that region gets another chance."""
    others = (x for x in trace.options.demotions if demotion.place not in (x.place, *x.within))
    return {"demotions": (*others, demotion)}


def _first_line(cause: object) -> str:
    return str(cause).partition("\n")[0]


def _named(place: Place) -> str:
    return f"the loop at {place[0]}:{place[1]}"


def log_unrolled(trace: Tracer) -> None:
    for place, cause in trace.flow.unrolled.items():
        settings.log("compiles", f"{_named(place)} is unrolled, because {cause}")


def explained(trace: Tracer, error: BaseException) -> BaseException:
    """A trace that is too long says which loop could not be rolled, and why."""
    if isinstance(error, TraceTooLong):
        log_unrolled(trace)
        causes = [
            f"{_named(x)} cannot be compiled as a loop: {y}" for x, y in trace.flow.unrolled.items()
        ]
        error.args = ("; ".join([_first_line(error), *(causes[-1:] or [_NO_SOURCE])]),)
    return error


_NO_SOURCE = "only loops over ranges and arrays, in a function whose source is known, stay loops"
