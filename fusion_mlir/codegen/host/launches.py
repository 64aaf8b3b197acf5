"""Wraps a loop nest of ours as an IREE executable, and dispatches it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith, func

from fusion_mlir.codegen import grid, lanes
from fusion_mlir.codegen.elementwise import Arithmetic
from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.gpu.memory import GpuMemory
from fusion_mlir.codegen.gpu.strictness import make_strict
from fusion_mlir.codegen.host import entry
from fusion_mlir.codegen.host.entry import create
from fusion_mlir.codegen.host.frames import Frame
from fusion_mlir.codegen.subnormals import keeping_subnormals
from fusion_mlir.ir import sizes
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.targets import Target

_AS_WRITTEN = "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline{}>"


@attrs.frozen
class Launch:
    """Independent groups, each of which runs what `emit` gives for its number."""

    groups: Size
    emit: Callable[[KernelEmitter, Size], None]
    reads: Sequence[MemRef]
    writes: Sequence[MemRef]
    threads: int = 0  # Of each group, on a GPU.
    neighbours: int = 0  # On CUDA, the groups whose registers must fit a multiprocessor together.

    @staticmethod
    def of(
        kernel: Kernel, groups: Size, emit: Callable[[KernelEmitter, Size], None], threads: int = 0
    ) -> Launch:
        return Launch(groups, emit, kernel.reads, kernel.writes, threads)


@attrs.frozen
class Dispatch:
    """A defined launch. Its arguments are, in order, those of `buffers`, `offset` and `symbols`."""

    name: str
    launch: Launch
    buffers: Sequence[MemRef]  # The operands. One that is also written is updated in place.
    offset: Sequence[MemRef]
    symbols: Sequence[Symbol]
    target: Target

    @property
    def takes_zero(self) -> bool:
        """Whether a last argument is the zero that keeps Vulkan's drivers from reassociating."""
        return self.target.kind == "vulkan"

    def dispatch(self, frame: Frame) -> None:
        word = ir.IntegerType.get_signless(32)
        operands = [frame.values[buffer] for buffer in self.buffers]
        tensors = [value for value in operands if isinstance(value.type, ir.RankedTensorType)]
        operands += [arith.index_cast(word, frame.offsets[buffer]) for buffer in self.offset]
        operands += [frame.symbols[symbol.name] for symbol in self.symbols]
        operands += [entry.opaque(word, 0)] if self.takes_zero else []
        written = self.launch.writes
        ties = [self.buffers.index(buffer) if buffer in self.buffers else -1 for buffer in written]
        results = create(
            "flow.dispatch",
            [frame.tensor_type(buffer) for buffer in written],
            [
                entry.emit_size(n, frame.symbols)
                for n in grid.sides(self.launch.groups, self.target)
            ],
            operands,
            [dim for tensor in tensors for dim in entry.dynamic_dims(tensor)],
            [dim for buffer in written for dim in frame.dynamic_dims(buffer)],
            entry_points=ir.ArrayAttr.get([ir.SymbolRefAttr.get([self.name, self.name])]),
            tied_operands=ir.ArrayAttr.get(
                [ir.IntegerAttr.get(ir.IndexType.get(), t) for t in ties]
            ),
        )
        frame.values.update(zip(written, results, strict=True))


def define(
    module: ir.Module,
    name: str,
    launch: Launch,
    target: Target,
    *,
    existing: Collection[MemRef],
    offset: Collection[MemRef],
    symbols: Sequence[Symbol],
) -> Dispatch:
    """Adds the executable. It writes in place to any buffer that is `existing`."""
    buffers = [b for b in dict.fromkeys((*launch.reads, *launch.writes)) if b in existing]
    moved = [buffer for buffer in buffers if buffer in offset]
    executable = Dispatch(name, launch, buffers, moved, symbols, target)
    private = {"sym_name": ir.StringAttr.get(name), "sym_visibility": ir.StringAttr.get("private")}
    with ir.InsertionPoint.at_block_begin(module.body):
        holder = ir.Operation.create("stream.executable", attributes=private, regions=1)
    with ir.InsertionPoint(holder.regions[0].blocks.append()):
        _export(name)
        inner = ir.Operation.create("builtin.module", regions=1)
        create("stream.executable.end", [])
    with ir.InsertionPoint(inner.regions[0].blocks.append()):
        _function(executable, target)
    return executable


def _export(name: str) -> None:
    names = {"sym_name": ir.StringAttr.get(name), "function_ref": ir.FlatSymbolRefAttr.get(name)}
    export = ir.Operation.create("stream.executable.export", attributes=names, regions=1)
    block = export.regions[0].blocks.append(ir.IndexType.get(), ir.IndexType.get())
    with ir.InsertionPoint(block):
        create("stream.return", [], [*block.arguments, entry.emit_size(1, {})])


def _function(executable: Dispatch, target: Target) -> None:
    launch, index = executable.launch, ir.IndexType.get()
    binding = ir.Type.parse("!stream.binding")
    fresh = [buffer for buffer in launch.writes if buffer not in executable.buffers]
    types = [
        *(entry.bits_type(b.dtype) if b.space == "scalar" else binding for b in executable.buffers),
        *(ir.IntegerType.get_signless(32) for _ in executable.offset),
        *(index for _ in executable.symbols),
        *[ir.IntegerType.get_signless(32)] * executable.takes_zero,
        *(binding for _ in fresh),
    ]
    function = func.FuncOp(executable.name, (types, []))
    shape = f" workgroup_size = [{launch.threads}, 1, 1]" if launch.threads else ""
    function.attributes["translation_info"] = ir.Attribute.parse(_AS_WRITTEN.format(shape))
    if launch.neighbours:
        function.attributes["nvvm.minctasm"] = ir.Attribute.parse(f"{launch.neighbours} : i32")
    with ir.InsertionPoint(function.add_entry_block()):
        taken = list(function.arguments)
        zero = taken.pop(-1 - len(fresh)) if executable.takes_zero else None
        body, given = KernelEmitter(Arithmetic(target, portable=False, zero=zero)), iter(taken)
        if launch.threads:
            body.memory = GpuMemory(body.loops, body.indices, body.arithmetic)
        arguments = {buffer: next(given) for buffer in executable.buffers}
        offsets = {
            b: body.loops.name(arith.index_castui(index, next(given))) for b in executable.offset
        }
        for symbol in executable.symbols:
            body.loops.bind(symbol, next(given))
        arguments.update(zip(fresh, given, strict=True))
        for buffer, argument in arguments.items():
            if buffer.space == "scalar":
                body.bind_scalar(buffer, argument)
                continue
            start = offsets.get(buffer, 0)
            type_ = ir.MemRefType.get(
                [ir.ShapedType.get_dynamic_size()], lanes.storage_type(buffer.dtype)
            )
            span = [argument, *map(body.loops.index, (0, sizes.maximum(buffer.size, 1) + start))]
            [reference] = create("stream.binding.subspan", [type_], span)
            body.memory.bind(buffer, reference, start, written=buffer in launch.writes)

        def emit(group: Size) -> None:
            with keeping_subnormals(body.loops, target):
                launch.emit(body, group)

        grid.in_each_group(body, launch.groups, target, emit)
        func.ReturnOp([])
        make_strict(function.entry_block, body.arithmetic.machine)
