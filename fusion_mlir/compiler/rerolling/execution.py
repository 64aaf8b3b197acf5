"""Runs the segments of a long graph one after another, as if they were one executable."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusion_mlir.compiler.rerolling.segments import HostUpdate, Segment
from fusion_mlir.ir import sizes
from fusion_mlir.ir.build import RANDOM_KEY
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.values import Value
from fusion_mlir.runtime import arguments, random
from fusion_mlir.runtime.buffers import Buffer
from fusion_mlir.runtime.calls import BoundExecutable
from fusion_mlir.runtime.device import Array, Device
from fusion_mlir.runtime.executables import Executable
from fusion_mlir.runtime.in_place import bind
from fusion_mlir.runtime.staging import changed_elements

# An executable caches call layouts for a limited number of sizes, and each segment may differ.
_SEGMENTS_PER_EXECUTABLE = 1000


class SegmentedProgram:
    """The segments of `graph`, each with its executable. It holds no weights."""

    def __init__(
        self,
        graph: Graph,
        segments: Sequence[Segment],
        results: Sequence[Value],
        device: Device,
        executable_for: Callable[[Graph], Executable],
        written: tuple[int, ...],
    ) -> None:
        """The last results of `graph` are the new contents of the inputs at `written`."""
        self.written = written
        self.segments, self.results, self.device = segments, results, device
        graphs = {id(segment.graph): segment.graph for segment in segments}
        executables = {key: executable_for(each) for key, each in graphs.items()}
        self._executables = []
        uses = collections.Counter[int]()
        for key in (id(segment.graph) for segment in segments):
            uses[key] += 1
            if uses[key] % _SEGMENTS_PER_EXECUTABLE == 0:
                executables[key] = copy.copy(executables[key])
                executables[key].layouts = {}
            self._executables.append(executables[key])
        self.parameters = tuple(graph.inputs.items())
        self.inputs = [value for _, value in graph.parameters]
        self.guards = graph.guards
        settled = arguments.shape_symbols(self.parameters)
        self.free_symbols = {symbol.name for symbol in graph.symbols} - settled
        self.random_keys = [name for name in graph.scalars if name.startswith(RANDOM_KEY)]
        last_readers = {value: n for n, segment in enumerate(segments) for value in segment.reads}
        self.last_uses: list[list[Value]] = [[] for _ in segments]
        for value in last_readers.keys() - set(results):
            self.last_uses[last_readers[value]].append(value)
        self.in_place: set[Value] = set()  # The results of updates whose base is donated.
        for segment, dead in zip(segments, self.last_uses, strict=True):
            last_updates = {update.base: update.result for update in segment.host_updates}
            donated = last_updates.keys() & set(dead) - set(self.inputs)
            self.in_place.update(last_updates[base] for base in donated)

    def bind(self, weights: Mapping[str, Any], error_messages: Sequence[str]) -> BoundSegments:
        known: dict[Any, BoundExecutable] = {}
        callees = []
        for segment, executable in zip(self.segments, self._executables, strict=True):
            if (key := (executable, *segment.weights.values())) not in known:
                known[key] = bind(
                    executable, {own: weights[n] for own, n in segment.weights.items()}
                )
            callees.append(known[key])
        return BoundSegments(self, callees).with_error_messages(error_messages)


class BoundSegments:
    """A `SegmentedProgram` with its weights bound, called like a `BoundExecutable` executable."""

    def __init__(self, program: SegmentedProgram, callees: Sequence[BoundExecutable]) -> None:
        self._program, self._callees, self.written = program, callees, program.written

    def with_error_messages(self, error_messages: Sequence[str]) -> BoundSegments:
        left = iter(error_messages)
        callees = [
            callee.with_error_messages(list(itertools.islice(left, segment.checks)))
            if segment.checks
            else callee
            for segment, callee in zip(self._program.segments, self._callees, strict=True)
        ]
        return BoundSegments(self._program, callees)

    def __call__(
        self, inputs: Sequence[Array | Buffer], scalars: Mapping[str, Any]
    ) -> list[Buffer]:
        if not self.written:
            return self._run(inputs, scalars)
        # The segments work on snapshots, and what has changed by the end is copied back.
        given = list(inputs)
        for position in self.written:
            if not isinstance(x := inputs[position], Buffer):
                given[position] = np.array(x, x.dtype.newbyteorder("="), order="C")
        results = self._run(given, scalars)
        for result in results:
            result.check()
        for position, final in zip(self.written, results[-len(self.written) :], strict=True):
            target, before = inputs[position], given[position]
            if isinstance(target, Buffer):
                target.assign(final)
            else:
                assert not isinstance(before, Buffer)
                after = final.read_unchecked()
                np.copyto(target, after, where=changed_elements(before, after))
        return results[: -len(self.written)]

    def _run(self, inputs: Sequence[Array | Buffer], scalars: Mapping[str, Any]) -> list[Buffer]:
        program = self._program
        shapes = [x.shape for x in inputs]
        given = {name: scalars[name] for name in program.free_symbols if name in scalars}
        symbols = arguments.solve_symbols(program.parameters, program.guards, shapes, given)
        scalars = {**scalars, **{name: random.next_key() for name in program.random_keys}}
        live = {
            value: x if isinstance(x, Buffer) else Buffer.sharing(x, program.device)
            for value, x in zip(program.inputs, inputs, strict=True)
        }
        for segment, callee, dead in zip(
            program.segments, self._callees, program.last_uses, strict=True
        ):
            own = {name: scalars[outer] for name, outer in segment.scalars.items()}
            numbers = {**symbols, **segment.lifted, **own}
            for name, size in segment.lifted.items() if symbols else ():
                numbers[name] = size if isinstance(size, int) else sizes.evaluate(size, symbols)
            outputs = callee([live[n] for n in segment.inputs], numbers)
            live.update(zip(segment.outputs, outputs, strict=True))
            for update in segment.host_updates:
                reuse = update.result in program.in_place
                live[update.result] = _apply_update(
                    live[update.base], live[update.part], update, symbols, reuse=reuse
                )
            for value in dead:
                del live[value]
        return [live[value] for value in program.results]

    def arrays(self, inputs: Sequence[Array | Buffer], scalars: Mapping[str, Any]) -> list[Array]:
        results = self(inputs, scalars)
        for result in results:
            result.check()
        return [result.read_unchecked() for result in results]


def _apply_update(
    base: Buffer, part: Buffer, update: HostUpdate, symbols: Mapping[str, int], *, reuse: bool
) -> Buffer:
    """`base` with `part` copied into it, on the host. A kernel would copy all of `base` too."""
    result = base if reuse else Buffer.copy_of(base.read_unchecked(), base.device)
    result.pending = base.pending or part.pending
    key = []
    for start, step, count in zip(update.starts, update.steps, part.shape, strict=True):
        first = sizes.evaluate(start, symbols)
        stop = first + step * count
        key.append(slice(first, None if stop < 0 else stop, step))
    if 0 not in part.shape:
        result.read_unchecked()[tuple(key)] = part.read_unchecked()
    return result
