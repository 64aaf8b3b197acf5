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
from fusion_mlir.codegen.gpu.strict_math import make_strict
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
    """One dispatch: a workgroup count, and a callback that emits the body of a workgroup."""

    workgroup_count: Size
    emit: Callable[[KernelEmitter, Size], None]
    reads: Sequence[MemRef]
    writes: Sequence[MemRef]
    workgroup_size: int = 0  # In threads; 0 on a CPU.
    workgroups_per_sm: int = 0  # On CUDA, the occupancy that register allocation must allow.

    @staticmethod
    def of(
        kernel: Kernel,
        workgroup_count: Size,
        emit: Callable[[KernelEmitter, Size], None],
        workgroup_size: int = 0,
    ) -> Launch:
        return Launch(workgroup_count, emit, kernel.reads, kernel.writes, workgroup_size)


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
                for n in grid.sides(self.launch.workgroup_count, self.target)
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
    shape = f" workgroup_size = [{launch.workgroup_size}, 1, 1]" if launch.workgroup_size else ""
    function.attributes["translation_info"] = ir.Attribute.parse(_AS_WRITTEN.format(shape))
    if launch.workgroups_per_sm:
        function.attributes["nvvm.minctasm"] = ir.Attribute.parse(
            f"{launch.workgroups_per_sm} : i32"
        )
    with ir.InsertionPoint(function.add_entry_block()):
        taken = list(function.arguments)
        zero = taken.pop(-1 - len(fresh)) if executable.takes_zero else None
        emitter, given = KernelEmitter(Arithmetic(target, portable=False, zero=zero)), iter(taken)
        if launch.workgroup_size:
            emitter.memory = GpuMemory(emitter.loops, emitter.indices, emitter.arithmetic)
        arguments = {buffer: next(given) for buffer in executable.buffers}
        offsets = {
            b: emitter.loops.name(arith.index_castui(index, next(given))) for b in executable.offset
        }
        for symbol in executable.symbols:
            emitter.loops.bind(symbol, next(given))
        arguments.update(zip(fresh, given, strict=True))
        for buffer, argument in arguments.items():
            if buffer.space == "scalar":
                emitter.bind_scalar(buffer, argument)
                continue
            start = offsets.get(buffer, 0)
            type_ = ir.MemRefType.get(
                [ir.ShapedType.get_dynamic_size()], lanes.storage_type(buffer.dtype)
            )
            span = [argument, *map(emitter.loops.index, (0, sizes.maximum(buffer.size, 1) + start))]
            [reference] = create("stream.binding.subspan", [type_], span)
            emitter.memory.bind(buffer, reference, start, written=buffer in launch.writes)

        def emit(workgroup: Size) -> None:
            with keeping_subnormals(emitter.loops, target):
                launch.emit(emitter, workgroup)

        grid.for_each_workgroup(emitter, launch.workgroup_count, target, emit)
        func.ReturnOp([])
        make_strict(function.entry_block, emitter.arithmetic.machine)
