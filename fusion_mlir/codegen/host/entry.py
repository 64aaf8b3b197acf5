"""Entry points: the functions that the runtime calls, by the convention in `runtime.signatures`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith

from fusion_mlir.codegen.host.builders import bits_type, create, emit_size
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers.steps import BufferizedFunction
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
    mailbox: MemRef | None

    def mailbox_word(self, position: int) -> ir.Value:
        assert self.mailbox is not None
        buffer = self.buffer(self.places[self.mailbox], emit_size(ALIGNMENT, {}))
        word = ir.IntegerType.get_signless(64)
        return create("hal.buffer.load", [word], [buffer, emit_size(8 * position, {})])[0]

    def is_not_interrupted(self) -> ir.Value:
        flag = self.mailbox_word(0)
        return arith.cmpi(arith.CmpIPredicate.eq, flag, arith.constant(flag.type, 0))

    def buffer(self, place: ir.Value, nbytes: ir.Value) -> ir.Value:
        """IREE's buffer at an aligned place."""
        if (memory := self.address_space) is None:
            return place
        start = arith.subi(arith.index_cast(nbytes.type, place), emit_size(ALIGNMENT, {}))
        return create("hal.buffer.subspan", [memory.type], [memory, start, nbytes])[0]


def define_entry(
    signature: Signature,
    function: BufferizedFunction,
    emit_body: Callable[[EntryArguments], ir.Block | None],
    *,
    on_host: bool,
    mailbox: MemRef | None,
) -> None:
    """Adds the entry point at the insertion point. On a CPU it returns when the work is done.

    `emit_body` gives the block in which it ends, if that is another.
    """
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
        [place] * (mailbox is not None),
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
    if function.steps:  # Otherwise the runtime does not call it.
        with ir.InsertionPoint(block):
            values = [[next(given) for _ in group] for group in groups]
            arguments = _unpack(signature, function, values, mailbox)
            block = emit_body(arguments) or block
    with ir.InsertionPoint(block):
        if function.steps and on_host:
            wait_for(arguments.signal)
        create("util.return", [])


def wait_for(fence: ir.Value) -> None:
    i32 = ir.IntegerType.get_signless(32)
    status = create("hal.fence.await", [i32], [arith.constant(i32, -1), fence], flags=_no_flags())
    create("util.status.check_ok", [], status)


def _unpack(
    signature: Signature,
    function: BufferizedFunction,
    groups: Sequence[list[ir.Value]],
    mailbox: MemRef | None,
) -> EntryArguments:
    memory, [weights], inputs, symbol_words, scalar_words, outputs, [scratch], box, fences = groups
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
    places |= {} if mailbox is None else {mailbox: box[0]}
    signal = fences[1] if fences else _new_fence()
    address_space = memory[0] if memory else None
    return EntryArguments(
        address_space, places, scratch, symbols, scalars, fences[:1], signal, mailbox
    )


def _new_fence() -> ir.Value:
    device = create("hal.devices.get", [ir.Type.parse("!hal.device")], [emit_size(0, {})])
    return create("hal.fence.create", [ir.Type.parse("!hal.fence")], device, flags=_no_flags())[0]


def _no_flags() -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 0)
