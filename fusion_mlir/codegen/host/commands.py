"""The body of an entry point at IREE's `stream` stage: command buffers over our own memory.

Straight code is one command buffer, or on CUDA a few. Loops and branches on the host are blocks of
IREE's virtual machine, with a command buffer for each stretch between them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from iree.compiler import ir
from iree.compiler.dialects import arith, cf

from fusion_mlir.codegen.control.placement import HostControl, leaves
from fusion_mlir.codegen.host.builders import (
    clamped_index,
    create,
    emit_size,
    is_below,
    size_emitter,
)
from fusion_mlir.codegen.host.entry import EntryArguments, wait_for
from fusion_mlir.codegen.host.launches import Dispatch, LaunchConstants
from fusion_mlir.dialect import encoding
from fusion_mlir.ir.values import BIND_SIZE, FOR, WHILE
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers import scratch
from fusion_mlir.runtime.signatures import ALIGNMENT

Command: TypeAlias = Dispatch | HostControl[Dispatch]
Group: TypeAlias = Sequence[Dispatch]  # Dispatches that may run at once.
# The workload and the constants of each dispatch.
_Operands: TypeAlias = Mapping[Dispatch, tuple[list[ir.Value], list[ir.Value]]]

_READ, _WRITE = 1, 2
# A command buffer costs as much as several launches, so one holds several steps of a counted loop.
_MAX_BATCHED_STEPS, _MAX_BATCHED_LAUNCHES = 8, 32
# Where commands are recorded at each call, pieces this long run while the next is recorded.
_PIECE = 100


def _stretches(commands: Sequence[Command]) -> Iterator[list[Group] | HostControl[Dispatch]]:
    for _, run in itertools.groupby(commands, type):
        dispatches = []
        for command in run:
            if isinstance(command, HostControl):
                yield command
            else:
                dispatches.append(command)
        if groups := scratch.concurrent_groups([each.accesses for each in dispatches]):
            yield [dispatches[group.start : group.stop] for group in groups]


def _uses(commands: Sequence[Command], earlier: set[MemRef]) -> Iterator[list[MemRef]]:
    """The memory in use at each point in turn. What a loop finds defined lives until it ends."""
    for stretch in _stretches(commands):
        if isinstance(stretch, HostControl):
            found = [m for each in leaves([stretch]) for m in each.bound if m in earlier]
            yield from (used for body in stretch.bodies for used in _uses(body, earlier))
            yield list(dict.fromkeys(found))
        else:
            for group in stretch:
                yield (used := list(dict.fromkeys(m for each in group for m in each.bound)))
                earlier.update(used)


class Commands:
    """The dispatches and the control flow of one function, and its scratch layout."""

    def __init__(
        self, commands: Sequence[Command], given: set[MemRef], unaligned: set[MemRef]
    ) -> None:
        self._commands, self._unaligned = commands, unaligned
        used = list(_uses(commands, set()))
        self._external = list(dict.fromkeys(m for group in used for m in group if m in given))
        self.layout = scratch.lay_out([[m for m in group if m not in given] for group in used])

    def emit(self, arguments: EntryArguments, *, in_pieces: bool) -> ir.Block:
        """Gives the block in which the function goes on."""
        emitter = _CommandEmitter(arguments, in_pieces)
        timepoint = ir.Type.parse("!stream.timepoint")
        for memory in self._external:
            emitter.import_memory(memory, is_unaligned=memory in self._unaligned)
        emitter.import_scratch(self.layout)
        emitter.wait = [
            create("stream.timepoint.import", [timepoint], [f])[0] for f in arguments.wait
        ]
        emitter.emit(self._commands)
        with ir.InsertionPoint(emitter.block):
            create("stream.timepoint.chain_external", [], [emitter.timepoint(), arguments.signal])
        return emitter.block


class _CommandEmitter:
    def __init__(self, arguments: EntryArguments, in_pieces: bool) -> None:
        self._in_pieces = in_pieces
        self._arguments, self._symbols = arguments, dict(arguments.symbols)
        self.block = ir.InsertionPoint.current.block
        self.wait: list[ir.Value] = []  # The timepoint after the commands so far, if there are any.
        self._resources: list[ir.Value] = []
        self._lengths: list[ir.Value] = []
        self._ranges: dict[MemRef, tuple[int, ir.Value, ir.Value]] = {}  # Resource, offset, length.
        self._offsets: dict[MemRef, ir.Value] = {}
        self._size = size_emitter(arguments.symbols)

    def import_memory(self, memory: MemRef, *, is_unaligned: bool) -> None:
        place, length = self._arguments.places[memory], self._size(scratch.nbytes(memory))
        if is_unaligned:
            # IREE wants aligned buffers, so kernels add the distance from the address below.
            excess = arith.andi(place, arith.constant(place.type, ALIGNMENT - 1))
            count = arith.divui(excess, arith.constant(place.type, memory.dtype.itemsize))
            self._offsets[memory] = arith.trunci(ir.IntegerType.get_signless(32), count)
            place = arith.subi(place, excess)
            length = arith.addi(length, arith.index_cast(length.type, excess))
        self._ranges[memory] = len(self._resources), self._size(0), length
        self._import(place, length, "external")

    def import_scratch(self, layout: scratch.ScratchLayout) -> None:
        for memory, offset in layout.offsets.items():
            length = self._size(scratch.nbytes(memory))
            self._ranges[memory] = len(self._resources), self._size(offset), length
        if layout.offsets:
            self._import(self._arguments.scratch, self._size(layout.size), "transient")

    def _import(self, place: ir.Value, nbytes: ir.Value, lifetime: str) -> None:
        resource = ir.Type.parse(f"!stream.resource<{lifetime}>")
        bytes_ = ir.TypeAttr.get(ir.Type.parse("tensor<?xi8>"))
        operands = [self._arguments.buffer(place, nbytes), nbytes, nbytes]
        self._resources += create(
            "stream.tensor.import", [resource], operands, result_encoding=bytes_
        )
        self._lengths.append(nbytes)

    def timepoint(self) -> ir.Value:
        type_ = ir.Type.parse("!stream.timepoint")
        return (self.wait or create("stream.timepoint.immediate", [type_]))[0]

    def emit(self, commands: Sequence[Command]) -> None:
        for stretch in _stretches(commands):
            if not isinstance(stretch, HostControl):
                with ir.InsertionPoint(self.block):
                    count = max(len(stretch) // _PIECE, 1) if self._in_pieces else 1
                    cuts = (len(stretch) * n // count for n in range(count + 1))
                    for first, stop in itertools.pairwise(cuts):
                        self._execute(stretch[first:stop], [self._symbols])
            elif stretch.index is None:
                self._branch(stretch)
            elif stretch.name == BIND_SIZE:
                with ir.InsertionPoint(self.block):
                    size = clamped_index(self._posted(), stretch.index.count, self._symbols)
                self._symbols[stretch.index.name] = size
                self.emit(stretch.bodies[0])
            else:
                self._loop(stretch)

    def _new_block(self, *types: ir.Type) -> ir.Block:
        return self.block.region.blocks.append(*types)

    def _finish(self) -> None:
        """Waits for the commands so far."""
        fence = create("stream.timepoint.export", [ir.Type.parse("!hal.fence")], [self.timepoint()])
        wait_for(fence[0])

    def _posted(self) -> ir.Value:
        self._finish()
        return self._arguments.mailbox_word(1)

    def _is_posted_true(self) -> ir.Value:
        word = self._posted()
        return arith.cmpi(arith.CmpIPredicate.ne, word, arith.constant(word.type, 0))

    def _branch(self, step: HostControl[Dispatch]) -> None:
        with ir.InsertionPoint(self.block):
            if step.decider is None or isinstance(step.decider, MemRef):
                taken = self._is_posted_true()
            else:
                taken = is_below(emit_size(-1, {}), step.decider, self._symbols)
            before, arms = self.timepoint(), [self._new_block(), self._new_block()]
            cf.cond_br(taken, [], [], *arms)
        end = self._new_block(before.type)
        for arm, body in zip(arms, step.bodies, strict=True):
            self.block, self.wait = arm, [before]
            self.emit(body)
            with ir.InsertionPoint(self.block):
                cf.br(self.wait, end)
        self.block, self.wait = end, [end.arguments[0]]

    def _loop(self, step: HostControl[Dispatch]) -> None:
        [steps] = step.bodies
        with ir.InsertionPoint(self.block):
            counter = emit_size(0, {})
        if step.name == FOR and steps and step.queued_steps != 1:
            batch = min(_MAX_BATCHED_STEPS, _MAX_BATCHED_LAUNCHES // len(steps))
            counter = self._batches(step, counter, batch) if batch > 1 else counter
        self._batches(step, counter, 1)

    def _batches(self, step: HostControl[Dispatch], first: ir.Value, batch: int) -> ir.Value:
        """Runs a loop from step `first` while a whole batch is left. Gives the next step."""
        index = step.index
        assert index is not None
        with ir.InsertionPoint(self.block):
            queued, zero = emit_size(step.queued_steps, self._symbols), emit_size(0, {})
            start = [first, zero, self.timepoint()]
            head = self._new_block(*(value.type for value in start))
            cf.br(start, head)
        counter, pending, time = head.arguments
        check, wait, end = (self._new_block() for _ in range(3))
        body, self.wait = self._new_block(pending.type), [time]
        with ir.InsertionPoint(head):
            counters = [arith.addi(counter, emit_size(n, {})) for n in range(batch + 1)]
            tests = [is_below(counters[-2], index.count, self._symbols)]
            tests += [is_below(emit_size(batch - 1, {}), step.queued_steps, self._symbols)]
            cf.cond_br(arith.andi(*tests), [], [], check, end)
        with ir.InsertionPoint(check):
            is_due = arith.cmpi(arith.CmpIPredicate.sge, pending, zero if step.decider else queued)
            cf.cond_br(is_due, [], [pending], wait, body)
        with ir.InsertionPoint(wait):
            tests = [self._is_posted_true()] if step.name == WHILE else []
            if not tests:
                self._finish()
            tests.append(self._arguments.is_not_interrupted())
            cf.cond_br(functools.reduce(arith.andi, tests), [zero], [], body, end)
        self.block, self._symbols[index.name] = body, counter
        if batch == 1:
            self.emit(step.bodies[0])
        else:
            [groups] = _stretches(step.bodies[0])
            assert not isinstance(groups, HostControl)
            with ir.InsertionPoint(body):
                self._execute(groups, [self._symbols | {index.name: n} for n in counters[:-1]])
        with ir.InsertionPoint(self.block):
            pending = arith.addi(body.arguments[0], emit_size(batch, {}))
            cf.br([counters[-1], pending, *self.wait], head)
        self.block, self.wait = end, [time]
        return counter

    def _execute(self, groups: Sequence[Group], repeats: Sequence[Mapping[str, ir.Value]]) -> None:
        """One command buffer, which runs the groups once for each binding of the symbols."""
        resources, lengths = self._resources, self._lengths
        # The region holds nothing but commands, so their operands are computed ahead of it.
        operands = [self._operands(groups, symbols) for symbols in repeats]
        segments = ir.DenseI32ArrayAttr.get([len(resources), len(lengths), len(self.wait)])
        execute = ir.Operation.create(
            "stream.cmd.execute",
            [ir.Type.parse("!stream.timepoint")],
            [*resources, *lengths, *self.wait],
            {"operandSegmentSizes": segments},
            regions=1,
        )
        block = execute.regions[0].blocks.append(*(resource.type for resource in resources))
        captured, self.wait = list(block.arguments), [execute.result]

        def dispatch(each: Dispatch, operands: _Operands) -> None:
            bound = [self._ranges[memory] for memory in each.bound]
            with encoding.location(each.location):
                create(
                    "stream.cmd.dispatch",
                    [],
                    *operands[each],
                    [captured[resource] for resource, _, _ in bound],
                    [lengths[resource] for resource, _, _ in bound],
                    [offset for _, offset, _ in bound],
                    [length for _, _, length in bound],
                    entry_points=each.executable.entry_points,
                    resource_accesses=_accesses(each),
                )

        with ir.InsertionPoint(block):
            for given, group in itertools.product(operands, groups):
                if len(group) == 1:
                    dispatch(group[0], given)
                    continue
                concurrent = ir.Operation.create("stream.cmd.concurrent", regions=1)
                with ir.InsertionPoint(concurrent.regions[0].blocks.append()):
                    for each in group:
                        dispatch(each, given)
                    create("stream.yield", [])
            create("stream.yield", [])

    def _operands(self, groups: Sequence[Group], symbols: Mapping[str, ir.Value]) -> _Operands:
        size = size_emitter(symbols)
        constants = LaunchConstants(symbols, self._arguments.scalars)
        constants.offsets = self._offsets
        return {
            each: ([size(n) for n in each.workload], constants.words(each))
            for group in groups
            for each in group
        }


def _accesses(dispatch: Dispatch) -> ir.Attribute:
    i32, written = ir.IntegerType.get_signless(32), dispatch.executable.launch.writes
    modes = (_READ | _WRITE * (each in written) for each in dispatch.executable.bindings)
    return ir.ArrayAttr.get([ir.IntegerAttr.get(i32, mode) for mode in modes])
