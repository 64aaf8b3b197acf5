"""Entry points: the functions that the runtime calls, by the convention in `runtime.signatures`.

Inputs, results and intermediates are all bound to the caller's memory, so that IREE neither copies
nor allocates anything.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith, func, tensor

from fusion_mlir.codegen.lanes import storage_type
from fusion_mlir.ir import sizes
from fusion_mlir.ir.dtypes import DType
from fusion_mlir.ir.graph import Graph, Named
from fusion_mlir.ir.sizes import Atom, Size, Symbol
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Value
from fusion_mlir.runtime.signatures import ALIGNMENT, NamedSpecs, Signature
from fusion_mlir.targets import Target

# Stands for the length of the scratch memory on a CPU, which the runtime makes large enough.
_UNBOUNDED = 1 << 48


@attrs.frozen
class Arguments:
    """What the body of an entry point works from."""

    tensors: dict[Value, ir.Value]  # Flat, and starting at the offset if there is one.
    offsets: dict[Value, ir.Value]  # In elements.
    symbols: dict[str, ir.Value]
    scalars: dict[str, ir.Value]  # Raw bits: i32, or i64 for dtypes of 8 bytes.


def flat_type(spec: TensorSpec, *, offset: bool = False) -> ir.Type:
    """The rank-1 tensor that holds `spec`. It is never empty, which IREE does not cope with."""
    size = spec.size
    static = isinstance(size, int) and not offset
    length = sizes.maximum(size, 1) if static else ir.ShapedType.get_dynamic_size()
    return ir.RankedTensorType.get([length], storage_type(spec.dtype))


def emit_size(size: Size, symbols: Mapping[str, ir.Value]) -> ir.Value:
    """`size` as a value of type index, given each symbol's."""
    if isinstance(size, int):
        return arith.constant(ir.IndexType.get(), size)
    terms = []
    for monomial, coefficient in size.terms:
        factors = [_emit_atom(atom, symbols) for atom in monomial]
        if coefficient != 1 or not factors:
            factors.append(emit_size(coefficient, symbols))
        terms.append(functools.reduce(arith.muli, factors))
    return functools.reduce(arith.addi, terms)


def _emit_atom(atom: Atom, symbols: Mapping[str, ir.Value]) -> ir.Value:
    if isinstance(atom, Symbol):
        return symbols[atom.name]
    left, right = emit_size(atom.left, symbols), emit_size(atom.right, symbols)
    if atom.function != "floordiv":
        return (arith.minsi if atom.function == "min" else arith.maxsi)(left, right)
    zero, one = emit_size(0, symbols), emit_size(1, symbols)
    divisor = arith.maxsi(right, one)
    if not sizes.is_nonnegative(atom.left):
        # IREE's virtual machine only has the division that rounds toward zero.
        negative = arith.cmpi(arith.CmpIPredicate.slt, left, zero)
        left = arith.select(negative, arith.subi(left, arith.subi(divisor, one)), left)
    quotient = arith.divsi(left, divisor)
    if isinstance(atom.right, int):
        return quotient
    return arith.select(arith.cmpi(arith.CmpIPredicate.eq, right, zero), zero, quotient)


Emit: TypeAlias = Callable[[Arguments], Sequence[ir.Value]]


def define_entry(
    module: ir.Module,
    name: str,
    graph: Graph,
    target: Target,
    *,
    offsets: bool,
    emit: Emit,
    symbols: Sequence[Symbol] | None = None,
) -> Signature:
    """Appends the entry point for `graph`, whose results `emit` computes as flat tensors."""
    signature = Signature(
        name,
        _specs(graph.parameters),
        _specs(graph.weights),
        _specs(graph.results),
        tuple(symbol.name for symbol in (graph.symbols if symbols is None else symbols)),
        tuple(graph.scalars.items()),
        offsets,
    )
    ids = [each for _, each in (*graph.parameters, *graph.weights)]
    with module.context, ir.Location.unknown(), ir.InsertionPoint(module.body):
        if target.standalone:
            _define_pure(signature, ids, emit)
        else:
            _define_bound(signature, ids, emit, on_host=target.kind == "cpu")
    return signature


def _specs(tensors: Named) -> NamedSpecs:
    return tuple((name, each.spec) for name, each in tensors)


def bits_type(dtype: DType) -> ir.Type:
    return ir.IntegerType.get_signless(64 if dtype.itemsize == 8 else 32)


def create(
    name: str, results: Sequence[ir.Type], *groups: Sequence[ir.Value], **attributes: Any
) -> list[ir.Value]:
    """An op of IREE's. Several groups of operands are the segments of its definition."""
    if len(groups) > 1:
        attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([len(g) for g in groups])
    operands = [value for group in groups for value in group]
    return list(ir.Operation.create(name, list(results), operands, attributes).results)


def opaque(type_: ir.Type, number: int | ir.Value) -> ir.Value:
    """An integer that IREE knows nothing about, made before the first launch."""
    if isinstance(number, int):
        place = ir.InsertionPoint.at_block_begin(ir.InsertionPoint.current.block)
    elif isinstance(number, ir.OpResult):
        place = ir.InsertionPoint.after(number.owner)
    else:
        place = ir.InsertionPoint.at_block_begin(number.owner)
    with place:
        convert = arith.constant if isinstance(number, int) else arith.index_cast
        return create("util.optimization_barrier", [type_], [convert(type_, number)])[0]


def dynamic_dims(value: ir.Value) -> list[ir.Value]:
    shaped = ir.RankedTensorType(value.type)
    axes = filter(shaped.is_dynamic_dim, range(shaped.rank))
    return [tensor.dim(value, emit_size(axis, {})) for axis in axes]


def _define_pure(signature: Signature, ids: Sequence[Value], emit: Emit) -> None:
    """A private function of flat tensors, symbols and scalars, for `standalone` to wrap."""
    inputs = [
        *(flat_type(spec) for _, spec in (*signature.parameters, *signature.weights)),
        *(ir.IndexType.get() for _ in signature.symbols),
        *(bits_type(dtype) for _, dtype in signature.scalars),
    ]
    outputs = [flat_type(spec) for _, spec in signature.results]
    function = func.FuncOp(f"{signature.name}_flat", (inputs, outputs), visibility="private")
    with ir.InsertionPoint(function.add_entry_block()):
        given = iter(function.arguments)
        arguments = Arguments(
            tensors={id_: next(given) for id_ in ids},
            offsets=dict.fromkeys(ids, emit_size(0, {})) if signature.offsets else {},
            symbols={name: next(given) for name in signature.symbols},
            scalars={name: next(given) for name, _ in signature.scalars},
        )
        func.ReturnOp(list(emit(arguments)))


def _define_bound(signature: Signature, ids: Sequence[Value], emit: Emit, *, on_host: bool) -> None:
    buffer, fence = ir.Type.parse("!hal.buffer"), ir.Type.parse("!hal.fence")
    word = ir.IntegerType.get_signless(64)
    place = word if on_host else buffer
    groups = [
        [buffer] if on_host else [],
        [ir.Type.parse(f"!util.list<{place}>")],
        [place] * len(signature.parameters),
        [word] * len(signature.symbols),
        [word] * len(signature.scalars),
        [place] * len(signature.results),
        [place],
        [] if on_host else [fence, fence],
    ]
    inputs = [type_ for group in groups for type_ in group]
    attributes = {
        "sym_name": ir.StringAttr.get(signature.name),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(inputs, [])),
        "iree.abi.stub": ir.UnitAttr.get(),  # Tells IREE not to wrap it in its own convention.
    }
    function = ir.Operation.create("util.func", attributes=attributes, regions=1)
    block = function.regions[0].blocks.append(*inputs)
    given = iter(block.arguments)
    with ir.InsertionPoint(block):
        if signature.results:  # Otherwise the runtime does not call it.
            _emit_bound(signature, ids, emit, *([next(given) for _ in group] for group in groups))
        create("util.return", [])


def _emit_bound(
    signature: Signature, ids: Sequence[Value], emit: Emit, *groups: list[ir.Value]
) -> None:
    memory, [weights], inputs, symbol_words, scalar_words, outputs, [scratch], fences = groups
    symbols = {
        name: arith.index_cast(ir.IndexType.get(), word)
        for name, word in zip(signature.symbols, symbol_words, strict=True)
    }
    scalars = {
        name: word if dtype.itemsize == 8 else arith.trunci(bits_type(dtype), word)
        for (name, dtype), word in zip(signature.scalars, scalar_words, strict=True)
    }
    binder = _Binder(memory[0] if memory else None, symbols, fences[:1])
    tensors, offsets = [], []
    for place, (_, spec) in zip(inputs, signature.parameters, strict=True):
        start, offset = binder.align(place, spec) if signature.offsets else (place, None)
        tensors.append(binder.load(start, spec, offset))
        offsets.append(offset)
    for position, (_, spec) in enumerate(signature.weights):
        [place] = create("util.list.get", [scratch.type], [weights, binder.size(position)])
        tensors.append(binder.load(place, spec))
        offsets.append(binder.size(0))
    destinations = [
        binder.buffer(place, binder.length(spec), spec.dtype.itemsize)
        for place, (_, spec) in zip(outputs, signature.results, strict=True)
    ]
    scratch = binder.buffer(scratch, binder.size(_UNBOUNDED), 1)
    done = fences[1] if fences else _new_fence()

    starts = dict(zip(ids, offsets, strict=True)) if signature.offsets else {}
    computed = emit(Arguments(dict(zip(ids, tensors, strict=True)), starts, symbols, scalars))
    stored = [binder.store(*pair) for pair in zip(computed, destinations, strict=True)]
    results = [
        create("hal.tensor.transients", [each.type], [each, *dynamic_dims(each), scratch])[0]
        for each in stored
    ]
    create("hal.tensor.barrier", [each.type for each in results], [*results, done])
    if not fences:
        i32 = ir.IntegerType.get_signless(32)
        forever = arith.constant(i32, -1)
        status = create("hal.fence.await", [i32], [forever, done], flags=_no_flags())
        create("util.status.check_ok", [], status)


def _new_fence() -> ir.Value:
    device = create("hal.devices.get", [ir.Type.parse("!hal.device")], [emit_size(0, {})])
    return create("hal.fence.create", [ir.Type.parse("!hal.fence")], device, flags=_no_flags())[0]


def _no_flags() -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 0)


@attrs.frozen
class _Binder:
    """Ties flat tensors to the places that the caller passed."""

    memory: ir.Value | None
    symbols: Mapping[str, ir.Value]
    wait: list[ir.Value]

    def size(self, size: Size) -> ir.Value:
        return emit_size(size, self.symbols)

    def length(self, spec: TensorSpec) -> ir.Value:
        return self.size(sizes.maximum(spec.size, 1))

    def dims(self, spec: TensorSpec) -> list[ir.Value]:
        return [] if isinstance(spec.size, int) else [self.length(spec)]

    def buffer(self, place: ir.Value, length: ir.Value, itemsize: int) -> ir.Value:
        if self.memory is None:
            return place
        start = arith.subi(arith.index_cast(length.type, place), self.size(ALIGNMENT))
        span = [self.memory, start, arith.muli(length, self.size(itemsize))]
        return create("hal.buffer.subspan", [self.memory.type], span)[0]

    def load(self, place: ir.Value, spec: TensorSpec, offset: ir.Value | None = None) -> ir.Value:
        type_ = flat_type(spec, offset=offset is not None)
        length, dims = self.length(spec), self.dims(spec)
        if offset is not None:
            length = arith.addi(length, offset)
            dims = [length]
        buffer = self.buffer(place, length, spec.dtype.itemsize)
        encoding = ir.TypeAttr.get(type_)
        groups: list[list[ir.Value]] = [[buffer], dims, self.wait, []]
        return create("hal.tensor.import", [type_], *groups, target_encoding=encoding)[0]

    def align(self, place: ir.Value, spec: TensorSpec) -> tuple[ir.Value, ir.Value]:
        """The aligned place at or below `place`, and the number of elements between the two."""
        if self.memory is None:
            return place, self.size(0)
        excess = arith.andi(place, arith.constant(place.type, ALIGNMENT - 1))
        count = arith.divui(excess, arith.constant(place.type, spec.dtype.itemsize))
        return arith.subi(place, excess), arith.index_cast(ir.IndexType.get(), count)

    def store(self, result: ir.Value, buffer: ir.Value) -> ir.Value:
        """Places `result` in `buffer`.

        IREE has the kernel write there only if nothing else uses the result, so later kernels are
        made to read it from there too.
        """
        uses = [(use.owner, use.operand_number) for use in result.uses]
        made = isinstance(result, ir.OpResult)
        with ir.InsertionPoint.after(result.owner) if made else ir.InsertionPoint.current:
            groups = [result], dynamic_dims(result), [buffer], self.wait
            [stored] = create("hal.tensor.alias", [result.type], *groups)
        for user, position in uses if made else ():
            user.operands[position] = stored
        return stored
