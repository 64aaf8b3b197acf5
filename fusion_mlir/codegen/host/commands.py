"""The body of an entry point at IREE's `stream` stage: one command buffer over our own memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith

from fusion_mlir.codegen.host.builders import create, emit_size
from fusion_mlir.codegen.host.entry import EntryArguments
from fusion_mlir.codegen.host.launches import Dispatch, LaunchConstants
from fusion_mlir.dialect import encoding
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers import scratch
from fusion_mlir.passes.buffers.assignment import BufferizedFunction
from fusion_mlir.runtime.signatures import ALIGNMENT

_READ, _WRITE = 1, 2


class CommandBuffer:
    """The dispatches of one function, in groups that may run at once, and its scratch layout."""

    def __init__(
        self, function: BufferizedFunction, dispatches: Sequence[Dispatch], unaligned: set[MemRef]
    ) -> None:
        self._unaligned = unaligned
        groups = scratch.concurrent_groups([each.accesses for each in dispatches])
        self._groups = [dispatches[group.start : group.stop] for group in groups]
        given = {*function.parameters, *function.weights, *function.results}
        used = [dict.fromkeys(m for each in group for m in each.bound) for group in self._groups]
        self._external = list(dict.fromkeys(m for group in used for m in group if m in given))
        self.layout = scratch.lay_out([[m for m in group if m not in given] for group in used])

    def emit(self, arguments: EntryArguments) -> None:
        size = functools.cache(lambda size: emit_size(size, arguments.symbols))
        constants = LaunchConstants(arguments.symbols, arguments.scalars)
        resources: list[ir.Value] = []
        lengths: list[ir.Value] = []
        ranges: dict[MemRef, tuple[int, ir.Value, ir.Value]] = {}  # A resource, offset and length.
        for memory in self._external:
            place, length = arguments.places[memory], size(scratch.nbytes(memory))
            if memory in self._unaligned:
                # IREE wants aligned buffers, so kernels add the distance from the address below.
                excess = arith.andi(place, arith.constant(place.type, ALIGNMENT - 1))
                count = arith.divui(excess, arith.constant(place.type, memory.dtype.itemsize))
                constants.offsets[memory] = arith.trunci(ir.IntegerType.get_signless(32), count)
                place = arith.subi(place, excess)
                length = arith.addi(length, arith.index_cast(length.type, excess))
            ranges[memory] = len(resources), size(0), length
            resources.append(_imported(arguments.buffer(place, length), length, "external"))
            lengths.append(length)
        for memory, offset in self.layout.offsets.items():
            ranges[memory] = len(resources), size(offset), size(scratch.nbytes(memory))
        if self.layout.offsets:
            lengths.append(length := size(self.layout.size))
            resources.append(
                _imported(arguments.buffer(arguments.scratch, length), length, "transient")
            )
        # The region holds nothing but commands, so their operands are computed ahead of it.
        operands = {
            each: ([size(n) for n in each.workload], constants.words(each))
            for group in self._groups
            for each in group
        }
        timepoint = ir.Type.parse("!stream.timepoint")
        wait = [create("stream.timepoint.import", [timepoint], [f])[0] for f in arguments.wait]
        segments = ir.DenseI32ArrayAttr.get([len(resources), len(lengths), len(wait)])
        execute = ir.Operation.create(
            "stream.cmd.execute",
            [timepoint],
            [*resources, *lengths, *wait],
            {"operandSegmentSizes": segments},
            regions=1,
        )
        block = execute.regions[0].blocks.append(*(resource.type for resource in resources))
        captured = list(block.arguments)

        def dispatch(each: Dispatch) -> None:
            bound = [ranges[memory] for memory in each.bound]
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
            for group in self._groups:
                if len(group) == 1:
                    dispatch(group[0])
                    continue
                concurrent = ir.Operation.create("stream.cmd.concurrent", regions=1)
                with ir.InsertionPoint(concurrent.regions[0].blocks.append()):
                    for each in group:
                        dispatch(each)
                    create("stream.yield", [])
            create("stream.yield", [])
        create("stream.timepoint.chain_external", [], [execute.result, arguments.signal])


def _imported(buffer: ir.Value, nbytes: ir.Value, lifetime: str) -> ir.Value:
    resource = ir.Type.parse(f"!stream.resource<{lifetime}>")
    bytes_ = ir.TypeAttr.get(ir.Type.parse("tensor<?xi8>"))
    operands = [buffer, nbytes, nbytes]
    return create("stream.tensor.import", [resource], operands, result_encoding=bytes_)[0]


def _accesses(dispatch: Dispatch) -> ir.Attribute:
    i32, written = ir.IntegerType.get_signless(32), dispatch.executable.launch.writes
    modes = (_READ | _WRITE * (each in written) for each in dispatch.executable.bindings)
    return ir.ArrayAttr.get([ir.IntegerAttr.get(i32, mode) for mode in modes])
