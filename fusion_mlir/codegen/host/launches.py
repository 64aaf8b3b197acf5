"""Wraps a loop nest of ours as an IREE executable, and packs the numbers that it takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith, func

from fusion_mlir.codegen import grid, lanes
from fusion_mlir.codegen.elementwise import Arithmetic
from fusion_mlir.codegen.emitter import KernelEmitter
from fusion_mlir.codegen.gpu.memory import GpuMemory
from fusion_mlir.codegen.gpu.strict_math import make_strict
from fusion_mlir.codegen.host.builders import create, emit_size
from fusion_mlir.codegen.subnormals import keeping_subnormals
from fusion_mlir.errors import CompileError
from fusion_mlir.ir import sizes
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.sizes import Size, Symbol
from fusion_mlir.kernels.kernel import Kernel
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers.scratch import Accesses
from fusion_mlir.runtime.signatures import ALIGNMENT
from fusion_mlir.targets import Target

# In a kernel that is launched several times in a row, the number of this launch.
REPETITION = Symbol("#repetition")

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
    is_needed: Size = 1  # On a GPU the host applies it to the grid, so the kernel is spared.
    repetition: int | None = None

    def repeated(self, number: int) -> Launch:
        return attrs.evolve(self, repetition=number)

    def only_if(self, is_needed: Size) -> Launch:
        """The launch, with no workgroups at the sizes for which `is_needed` is 0 and not 1."""
        if not self.workgroup_size:
            return attrs.evolve(self, workgroup_count=self.workgroup_count * is_needed)
        return attrs.evolve(self, is_needed=self.is_needed * is_needed)

    @staticmethod
    def of(
        kernel: Kernel,
        workgroup_count: Size,
        emit: Callable[[KernelEmitter, Size], None],
        workgroup_size: int = 0,
    ) -> Launch:
        return Launch(workgroup_count, emit, kernel.reads, kernel.writes, workgroup_size)


def only_if(is_needed: Size, launches: Iterable[Launch]) -> list[Launch]:
    return [launch.only_if(is_needed) for launch in launches]


class LaunchCall(NamedTuple):
    """A launch with the caller's memory for each of its buffers, and what it is a part of."""

    launch: Launch
    arguments: Mapping[MemRef, MemRef]
    name: str
    symbols: Sequence[Symbol]
    location: Location


@attrs.frozen(eq=False)
class KernelExecutable:
    """A launch as a `stream.executable`.

    Its function takes the bindings that are not `fresh`, then 32-bit words, then the fresh ones,
    which at the `flow` stage are results. The words hold the scalars, offsets and symbols in turn,
    and then the repetition.
    """

    name: str
    launch: Launch
    bindings: Sequence[MemRef]
    fresh: Sequence[MemRef]
    scalars: Sequence[MemRef]
    unaligned: Sequence[MemRef]  # The bindings that come with an offset, in elements.
    symbols: Sequence[Symbol]
    target: Target

    @property
    def is_vulkan(self) -> bool:
        """There an index is one word, and a last word is a zero that stops reassociation."""
        return self.target.kind == "vulkan"

    @property
    def entry_points(self) -> ir.Attribute:
        return ir.ArrayAttr.get([ir.SymbolRefAttr.get([self.name, self.name])])


@attrs.frozen(eq=False)
class Dispatch:
    """One use of an executable."""

    executable: KernelExecutable
    launch: Launch  # It may differ from the executable's in `is_needed` and `repetition`.
    arguments: Mapping[MemRef, MemRef]  # The caller's memory for each of the kernel's.
    location: Location

    @property
    def workload(self) -> tuple[Size, Size]:
        launch, target = self.launch, self.executable.target
        width, height = grid.sides(launch.workgroup_count, target)
        if target.kind != "cpu" and sizes.symbols_of(launch.workgroup_count, launch.is_needed):
            width *= sizes.minimum(launch.workgroup_count, 1) * launch.is_needed
        return width, height

    @property
    def bound(self) -> list[MemRef]:
        return [self.arguments[each] for each in self.executable.bindings]

    @property
    def accesses(self) -> Accesses:
        return Accesses(
            self.bound, [self.arguments[each] for each in self.executable.launch.writes]
        )


class LaunchConstants:
    """Packs the numbers that dispatches pass as 32-bit words, each once."""

    def __init__(
        self,
        symbols: Mapping[str, ir.Value],
        scalars: Mapping[MemRef, ir.Value],
        zero: Callable[[], ir.Value] | None = None,
    ) -> None:
        self._symbols, self._scalars = symbols, scalars
        self._zero = zero or (lambda: arith.constant(ir.IntegerType.get_signless(32), 0))
        self._split = functools.cache(_split)
        self.offsets: dict[MemRef, ir.Value] = {}

    def words(self, dispatch: Dispatch) -> list[ir.Value]:
        executable, actual = dispatch.executable, dispatch.arguments
        words = [w for each in executable.scalars for w in self._split(self._scalars[actual[each]])]
        words += [self.offsets[actual[each]] for each in executable.unaligned]
        for symbol in executable.symbols:
            words += self._split(self._symbols[symbol.name])[: 1 if executable.is_vulkan else 2]
        if (repetition := dispatch.launch.repetition) is not None:
            words.append(arith.constant(ir.IntegerType.get_signless(32), repetition))
        return [*words, self._zero()] if executable.is_vulkan else words


def _split(number: ir.Value) -> list[ir.Value]:
    """The words of an i32, an i64 or an index, the low one first."""
    word, wide = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
    if number.type == word:
        return [number]
    number = number if number.type == wide else arith.index_castui(wide, number)
    return [arith.trunci(word, x) for x in (number, arith.shrui(number, arith.constant(wide, 32)))]


def _joined(words: Iterator[ir.Value], count: int) -> ir.Value:
    if count == 1:
        return next(words)
    wide = ir.IntegerType.get_signless(64)
    low, high = (arith.extui(wide, next(words)) for _ in range(2))
    return arith.ori(low, arith.shli(high, arith.constant(wide, 32)))


def define(
    module: ir.Module,
    name: str,
    launch: Launch,
    target: Target,
    *,
    fresh: Collection[MemRef],
    unaligned: Collection[MemRef],
    symbols: Sequence[Symbol],
) -> KernelExecutable:
    """Adds the executable to the module."""
    used = list(dict.fromkeys((*launch.reads, *launch.writes)))
    results = [each for each in launch.writes if each in fresh]
    bindings = [each for each in used if each.space != "scalar" and each not in results] + results
    scalars = [each for each in used if each.space == "scalar"]
    if len(bindings) > target.max_bindings:
        raise CompileError(
            f"kernel {name} needs {len(bindings)} buffers, which {target.name} lacks"
        )
    moved = [each for each in bindings if each in unaligned]
    executable = KernelExecutable(name, launch, bindings, results, scalars, moved, symbols, target)
    private = {"sym_name": ir.StringAttr.get(name), "sym_visibility": ir.StringAttr.get("private")}
    with ir.InsertionPoint.at_block_begin(module.body):
        holder = ir.Operation.create("stream.executable", attributes=private, regions=1)
    with ir.InsertionPoint(holder.regions[0].blocks.append()):
        _export(name, target)
        inner = ir.Operation.create("builtin.module", regions=1)
        create("stream.executable.end", [])
    with ir.InsertionPoint(inner.regions[0].blocks.append()):
        written = _function(executable, target)
    if executable.is_vulkan and any(map(_is_loaded, written)):
        # NVIDIA's driver applies one buffer's `NonWritable` to all of that type, and then lets a
        # load miss an earlier store. So no buffer of such a kernel is declared read-only.
        writes = list(dict.fromkeys((*launch.writes, *bindings)))
        return attrs.evolve(executable, launch=attrs.evolve(launch, writes=writes))
    return executable


def _is_loaded(reference: ir.Value) -> bool:
    return any(use.owner.name in ("memref.load", "vector.load") for use in reference.uses)


def _export(name: str, target: Target) -> None:
    names = {"sym_name": ir.StringAttr.get(name), "function_ref": ir.FlatSymbolRefAttr.get(name)}
    export = ir.Operation.create("stream.executable.export", attributes=names, regions=1)
    block = export.regions[0].blocks.append(ir.IndexType.get(), ir.IndexType.get())
    with ir.InsertionPoint(block):
        (width, height), depth = block.arguments, emit_size(1, {})
        if target.kind != "cpu":  # IREE skips a dispatch only if every side of its grid is 0.
            depth = arith.minui(width, depth)
            height = arith.muli(height, depth)
        create("stream.return", [], [width, height, depth])


def _function(executable: KernelExecutable, target: Target) -> list[ir.Value]:
    """Gives the buffers that it writes."""
    launch, index = executable.launch, ir.IndexType.get()
    binding = ir.Type.parse("!stream.binding")
    index_words = 1 if executable.is_vulkan else 2
    scalar_words = {each: 2 if each.dtype.itemsize == 8 else 1 for each in executable.scalars}
    word_count = sum(scalar_words.values()) + len(executable.unaligned)
    word_count += index_words * len(executable.symbols) + executable.is_vulkan
    word_count += launch.repetition is not None
    first_word = len(executable.bindings) - len(executable.fresh)
    types = [binding] * len(executable.bindings)
    types[first_word:first_word] = [ir.IntegerType.get_signless(32)] * word_count
    function = func.FuncOp(executable.name, (types, []))
    shape = f" workgroup_size = [{launch.workgroup_size}, 1, 1]" if launch.workgroup_size else ""
    function.attributes["translation_info"] = ir.Attribute.parse(_AS_WRITTEN.format(shape))
    if launch.workgroups_per_sm:
        function.attributes["nvvm.minctasm"] = ir.Attribute.parse(
            f"{launch.workgroups_per_sm} : i32"
        )
    aligned = ir.Attribute.parse(f"{{stream.alignment = {ALIGNMENT} : index}}")
    function.arg_attrs = [aligned if each == binding else ir.DictAttr.get({}) for each in types]
    with ir.InsertionPoint(function.add_entry_block()):
        arguments = list(function.arguments)
        words = arguments[first_word : first_word + word_count]
        del arguments[first_word : first_word + word_count]
        zero, given = words[-1] if executable.is_vulkan else None, iter(words)
        emitter = KernelEmitter(Arithmetic(target, portable=False, zero=zero))
        if launch.workgroup_size:
            emitter.memory = GpuMemory(emitter.loops, emitter.indices, emitter.arithmetic)
        for scalar, count in scalar_words.items():
            emitter.bind_scalar(scalar, _joined(given, count))
        offsets = {
            each: emitter.loops.name(arith.index_castui(index, next(given)))
            for each in executable.unaligned
        }
        for symbol in executable.symbols:
            emitter.loops.bind(symbol, arith.index_castui(index, _joined(given, index_words)))
        if launch.repetition is not None:
            emitter.loops.bind(REPETITION, arith.index_castui(index, next(given)))
        written = []
        for buffer, argument in zip(executable.bindings, arguments, strict=True):
            start = offsets.get(buffer, 0)
            type_ = ir.MemRefType.get(
                [ir.ShapedType.get_dynamic_size()], lanes.storage_type(buffer.dtype)
            )
            span = [argument, *map(emitter.loops.index, (0, sizes.maximum(buffer.size, 1) + start))]
            [reference] = create("stream.binding.subspan", [type_], span)
            emitter.memory.bind(buffer, reference, start, written=buffer in launch.writes)
            written += [reference] * (buffer in launch.writes)

        def emit(workgroup: Size) -> None:
            with keeping_subnormals(emitter.loops, target):
                launch.emit(emitter, workgroup)

        grid.for_each_workgroup(emitter, launch.workgroup_count, target, emit)
        func.ReturnOp([])
        make_strict(function.entry_block, emitter.arithmetic.machine)
    return written
