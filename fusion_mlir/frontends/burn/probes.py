"""Keeps those probes of a recording that formulas fit, and refuses the sizes beyond them.

Probes lie between, above or below the samples. A bound such as `if length > 512` shows in every
run beyond it, so one probe confirms all sizes back to the samples.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs

from fusion_mlir.errors import FormatError
from fusion_mlir.frontends.burn.samples import ADVICE
from fusion_mlir.frontends.burn.wire import Failure, Recording, Sample
from fusion_mlir.ir import sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.guards import Guard

Point: TypeAlias = Mapping[str, int]
Reader: TypeAlias = Callable[[Recording, Sequence[Guard]], Graph]

_BETWEEN, _ABOVE, _BELOW = 0, 1, -1


@attrs.frozen
class _Series:
    """Probes that move these sizes in one direction, from the nearest to the farthest."""

    names: tuple[str, ...]
    direction: int
    runs: list[Sample]


def read_confirmed(read: Reader, recording: Recording) -> Graph:
    """Reads `recording` with as many of its probes as fit, and with guards for their range."""
    return _ProbeSearch(read, recording).graph() if recording.samples else read(recording, ())


class _ProbeSearch:
    def __init__(self, read: Reader, recording: Recording) -> None:
        self._read, self._recording = read, recording
        self._base = recording.samples[0].sizes
        self._kept = list(recording.samples)
        self._failures = list(recording.failures)
        self._graph: Graph | None = None

    def graph(self) -> Graph:
        probes = [run for run in self._recording.probes if not self._is_refuted(run.sizes)]
        if self._attempt(probes) is not None:
            # Empty tensors are the usual cause, and each attempt reads the whole recording.
            empty = [run for run in probes if 0 in run.sizes.values()]
            others = [run for run in probes if 0 not in run.sizes.values()]
            if not empty or self._attempt(others) is not None:
                if (error := self._attempt([])) is not None:
                    raise error
                self._divide(self._series(others))
            for run in empty:
                if not self._is_refuted(run.sizes):
                    self._attempt([run])
        assert self._graph is not None
        return self._graph

    def _series(self, probes: Sequence[Sample]) -> list[_Series]:
        found: dict[tuple[tuple[str, ...], int], list[Sample]] = {}
        for run in sorted(probes, key=lambda run: self._distance(run.sizes)):
            found.setdefault(self._course(run.sizes), []).append(run)
        series = [_Series(*course, runs) for course, runs in found.items()]
        # A formula is found along each size, before several sizes check it.
        return sorted(series, key=lambda each: (len(each.names) > 1, each.direction == _BELOW))

    def _is_refuted(self, point: Point) -> bool:
        """Whether it lies beyond a failure."""
        return any(
            self._course(failure.sizes) == self._course(point)
            and self._distance(failure.sizes) <= self._distance(point)
            for failure in self._failures
        )

    def _course(self, point: Point) -> tuple[tuple[str, ...], int]:
        return self._moved(point), self._direction(point)

    def _distance(self, point: Point) -> int:
        return sum(abs(size - self._base[name]) for name, size in point.items())

    def _moved(self, point: Point) -> tuple[str, ...]:
        """The one size that differs from the first run's, or else all."""
        names = tuple(name for name, size in self._base.items() if point[name] != size)
        return names if len(names) == 1 else tuple(self._base)

    def _direction(self, point: Point) -> int:
        for name, size in point.items():
            sampled = [run.sizes[name] for run in self._recording.samples]
            if not min(sampled) <= size <= max(sampled):
                return _ABOVE if size > max(sampled) else _BELOW
        return _BETWEEN

    def _divide(self, series: Sequence[_Series]) -> None:
        """Keeps what it can of series that do not fit as a whole."""
        if len(series) == 1:
            self._shorten(series[0])
            return
        middle = len(series) // 2
        for half in (series[:middle], series[middle:]):
            if len(half) == 1 or self._attempt([run for each in half for run in each.runs]):
                self._divide(half)

    def _shorten(self, series: _Series) -> None:
        if series.direction == _BETWEEN:
            self._attempt(series.runs)
            return
        for count in range(len(series.runs), -1, -1):
            if (error := self._attempt(series.runs[:count])) is None:
                return
            cause = str(error).partition(". ")[0]
            self._failures.append(Failure(series.runs[count - 1].sizes, cause))

    def _attempt(self, runs: Sequence[Sample]) -> FormatError | None:
        """Keeps these runs too, or gives the reason against them."""
        kept = [*self._kept, *runs]
        needed = [*self._strides(kept), *self._bounds(kept, _BELOW), *self._bounds(kept, _ABOVE)]
        try:
            self._graph = self._read(self._recording._replace(samples=kept), needed)
        except FormatError as error:
            return error
        self._kept = kept
        return None

    def _strides(self, runs: Sequence[Sample]) -> Iterator[Guard]:
        """Runs at every k-th value of a size say nothing of the values between."""
        for name, base in self._base.items():
            line = (x.sizes[name] for x in runs if self._course(x.sizes) == ((name,), _BETWEEN))
            if (stride := math.gcd(*(size - base for size in line))) > 1:
                origin = f"the recording, whose values of {name} are all {stride} apart; {ADVICE}"
                yield Guard(sizes.symbol(name) % stride, "==", base % stride, origin)

    def _bounds(self, runs: Sequence[Sample], direction: int) -> Iterator[Guard]:
        def farthest(name: str, points: Sequence[Point]) -> int:
            return direction * max(direction * point[name] for point in points)

        def within(point: Point) -> bool:
            return all(direction * (limits[name] - point[name]) >= 0 for name in point)

        points = [run.sizes for run in runs]
        limits, causes = {}, {}
        for name in self._base:
            line = [x for x in points if self._moved(x) == (name,)]
            limits[name] = farthest(name, [self._base, *line])
        failures = [x for x in self._failures if self._direction(x.sizes) == direction]
        failures.sort(key=lambda failure: -self._distance(failure.sizes))
        for failure in failures:
            if len(names := self._moved(failure.sizes)) == 1:
                causes[names[0]] = failure
        # A bound on a sum or product cuts several sizes short, or shows where they move together.
        # Those sizes are then confirmed only as far as they have been together.
        tied = [name for name, failure in causes.items() if failure.sizes[name]]
        if joint := [x for x in failures if len(self._moved(x.sizes)) > 1 and within(x.sizes)]:
            tied = tied if len(tied) > 1 else list(self._base)
            causes |= dict.fromkeys(tied, joint[-1])
        together = [x for x in points if len(self._moved(x)) > 1 or x == self._base]
        for name in tied if len(tied) > 1 else ():
            limits[name] = sorted((limits[name], farthest(name, together)))[::direction][0]
        for name, limit in limits.items():
            side = "up" if direction == _ABOVE else "down"
            cause = f" ({causes[name].cause[:300]})" if name in causes else ""
            if len(tied) > 1 and name in tied:
                cause = f", since {' and '.join(tied)} may share a bound{cause}"
            origin = (
                f"the recording, which is confirmed {side} to {name} = {limit}{cause}; {ADVICE}, "
                "or make another recording for them"
            )
            if direction == _ABOVE:
                yield Guard(sizes.symbol(name), "<=", limit, origin)
            elif limit:
                yield Guard(limit, "<=", sizes.symbol(name), origin)
