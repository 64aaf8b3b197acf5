"""Entry points: the functions that the runtime calls, by the convention in `runtime.signatures`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith

from fusion_mlir.codegen.host.builders import bits_type, create, emit_size
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers.assignment import BufferizedFunction
from fusion_mlir.runtime.signatures import ALIGNMENT, Signature


@attrs.frozen
class EntryArguments:
    """The arguments of an entry point. A place is an address on a CPU, and a buffer on a GPU."""

    address_space: ir.Value | None  # On a CPU.
    places: dict[MemRef, ir.Value]  # Of the parameters, weights and results.
    scratch: ir.Value
    symbols: dict[str, ir.Value]
    scalars: dict[MemRef, ir.Value]  # Raw bits: i32, or i64 for dtypes of 8 bytes.
    wait: list[ir.Value]  # The fence to wait for, on a GPU.
    signal: ir.Value

    def buffer(self, place: ir.Value, nbytes: ir.Value) -> ir.Value:
        """IREE's buffer at an aligned place."""
        if (memory := self.address_space) is None:
            return place
        start = arith.subi(arith.index_cast(nbytes.type, place), emit_size(ALIGNMENT, {}))
        return create("hal.buffer.subspan", [memory.type], [memory, start, nbytes])[0]


def define_entry(
    signature: Signature,
    function: BufferizedFunction,
    emit_body: Callable[[EntryArguments], None],
    *,
    on_host: bool,
) -> None:
    """Adds the entry point at the insertion point. On a CPU it returns when the work is done."""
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
    entry = ir.Operation.create("util.func", attributes=attributes, regions=1)
    block = entry.regions[0].blocks.append(*inputs)
    given = iter(block.arguments)
    with ir.InsertionPoint(block):
        if function.calls:  # Otherwise the runtime does not call it.
            arguments = _unpack(signature, function, [[next(given) for _ in g] for g in groups])
            emit_body(arguments)
            if on_host:
                i32 = ir.IntegerType.get_signless(32)
                waiting = [arith.constant(i32, -1), arguments.signal]
                status = create("hal.fence.await", [i32], waiting, flags=_no_flags())
                create("util.status.check_ok", [], status)
        create("util.return", [])


def _unpack(
    signature: Signature, function: BufferizedFunction, groups: Sequence[list[ir.Value]]
) -> EntryArguments:
    memory, [weights], inputs, symbol_words, scalar_words, outputs, [scratch], fences = groups
    symbols = {
        name: arith.index_cast(ir.IndexType.get(), word)
        for name, word in zip(signature.symbols, symbol_words, strict=True)
    }
    scalars = {
        function.scalars[name]: word
        if dtype.itemsize == 8
        else arith.trunci(bits_type(dtype), word)
        for (name, dtype), word in zip(signature.scalars, scalar_words, strict=True)
    }
    places = dict(zip((*function.parameters, *function.results), inputs + outputs, strict=True))
    for position, weight in enumerate(function.weights):
        [places[weight]] = create(
            "util.list.get", [scratch.type], [weights, emit_size(position, {})]
        )
    signal = fences[1] if fences else _new_fence()
    address_space = memory[0] if memory else None
    return EntryArguments(address_space, places, scratch, symbols, scalars, fences[:1], signal)


def _new_fence() -> ir.Value:
    device = create("hal.devices.get", [ir.Type.parse("!hal.device")], [emit_size(0, {})])
    return create("hal.fence.create", [ir.Type.parse("!hal.fence")], device, flags=_no_flags())[0]


def _no_flags() -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 0)
