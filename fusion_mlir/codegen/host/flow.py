"""Functions at IREE's `flow` stage, for portable kernels and for IREE's own tools.

There each buffer is a tensor, and IREE places the temporaries. An update in place ties its result
to its operand.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs
from iree.compiler import ir
from iree.compiler.dialects import func

from fusion_mlir.codegen.host.builders import (
    bits_type,
    create,
    dynamic_dims,
    emit_size,
    flat_type,
    opaque,
)
from fusion_mlir.codegen.host.entry import EntryArguments
from fusion_mlir.codegen.host.frames import Frame
from fusion_mlir.codegen.host.launches import Dispatch, LaunchConstants
from fusion_mlir.dialect import encoding
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers import scratch
from fusion_mlir.passes.buffers.assignment import BufferizedFunction, RoutineCall
from fusion_mlir.runtime.signatures import Signature

# Stands for the length of the scratch memory on a CPU, which the runtime makes large enough.
_UNBOUNDED = 1 << 48


@attrs.frozen
class PortableCall:
    """The launches of a portable kernel. Each emits itself, given the routine's own frame."""

    call: RoutineCall
    launches: Sequence[Callable[[Frame], None]]


FlowStep: TypeAlias = Dispatch | PortableCall


def define_pure(
    signature: Signature, function: BufferizedFunction, steps: Sequence[FlowStep]
) -> None:
    """A private function of flat tensors, symbols and scalars, for `standalone` to wrap."""
    tensors = [*function.parameters, *function.weights]
    returned = [*function.results, *function.written]
    inputs = [
        *(flat_type(memory.size, memory.dtype) for memory in tensors),
        *(ir.IndexType.get() for _ in signature.symbols),
        *(bits_type(dtype) for _, dtype in signature.scalars),
    ]
    outputs = [flat_type(memory.size, memory.dtype) for memory in returned]
    pure = func.FuncOp(f"{signature.name}_flat", (inputs, outputs), visibility="private")
    with ir.InsertionPoint(pure.add_entry_block()):
        given = iter(pure.arguments)
        values = {memory: next(given) for memory in tensors}
        frame = Frame({name: next(given) for name in signature.symbols}, values)
        values |= {function.scalars[name]: next(given) for name, _ in signature.scalars}
        _emit_steps(function, steps, frame)
        func.ReturnOp([values[memory] for memory in returned])


def emit_entry_body(
    function: BufferizedFunction, steps: Sequence[FlowStep], arguments: EntryArguments
) -> None:
    """Binds the inputs, results and temporaries to the caller's memory, so IREE allocates none."""
    frame = Frame(arguments.symbols, dict(arguments.scalars))
    buffers = {
        memory: arguments.buffer(place, emit_size(scratch.nbytes(memory), frame.symbols))
        for memory, place in arguments.places.items()
    }
    for memory in (*function.parameters, *function.weights):
        type_ = frame.tensor_type(memory)
        groups = [buffers[memory]], frame.dynamic_dims(memory), arguments.wait, list[ir.Value]()
        [frame.values[memory]] = create(
            "hal.tensor.import", [type_], *groups, target_encoding=ir.TypeAttr.get(type_)
        )
    temporaries = arguments.buffer(arguments.scratch, emit_size(_UNBOUNDED, {}))
    _emit_steps(function, steps, frame)
    stored = [_stored(frame.values[m], buffers[m], arguments.wait) for m in function.results]
    results = [
        create("hal.tensor.transients", [each.type], [each, *dynamic_dims(each), temporaries])[0]
        for each in (*stored, *(frame.values[memory] for memory in function.written))
    ]
    create("hal.tensor.barrier", [each.type for each in results], [*results, arguments.signal])


def _stored(result: ir.Value, buffer: ir.Value, wait: list[ir.Value]) -> ir.Value:
    """Places `result` in `buffer`.

    IREE has the kernel write there only if nothing else uses the result, so later kernels are made
    to read it from there too.
    """
    uses = [(use.owner, use.operand_number) for use in result.uses]
    with ir.InsertionPoint.after(result.owner):
        groups = [result], dynamic_dims(result), [buffer], wait
        [stored] = create("hal.tensor.alias", [result.type], *groups)
    for user, position in uses:
        user.operands[position] = stored
    return stored


def _emit_steps(function: BufferizedFunction, steps: Sequence[FlowStep], frame: Frame) -> None:
    scalars = {memory: frame.values[memory] for memory in function.scalars.values()}
    # IREE would fold a constant into the kernel, where this zero must stay unknown.
    zero = lambda: opaque(ir.IntegerType.get_signless(32), 0)  # noqa: E731
    constants = LaunchConstants(frame.symbols, scalars, zero)
    for step in steps:
        if isinstance(step, Dispatch):
            with encoding.location(step.location):
                _dispatch(step, frame, constants, function.written)
            continue
        routine, arguments = step.call.routine, step.call.arguments
        own = Frame(
            frame.symbols, {each: frame.values[arguments[each]] for each in routine.operands}
        )
        with encoding.location(step.call.location):
            for launch in step.launches:
                launch(own)
        frame.values.update({arguments[each]: own.values[each] for each in routine.results})


def _dispatch(
    dispatch: Dispatch, frame: Frame, constants: LaunchConstants, inputs: Sequence[MemRef]
) -> None:
    executable, actual = dispatch.executable, dispatch.arguments
    operands = [actual[each] for each in executable.bindings if each not in executable.fresh]
    written = [actual[each] for each in executable.launch.writes]
    # A written input is tied even where it is only read. Each version then has one use, so IREE
    # neither copies it nor reorders its accesses.
    tied = [memory for memory in operands if memory in written or memory in inputs]
    results = [*dict.fromkeys(tied), *(actual[each] for each in executable.fresh)]
    tensors = [frame.values[memory] for memory in operands]
    ties = [operands.index(memory) if memory in operands else -1 for memory in results]
    values = create(
        "flow.dispatch",
        [frame.tensor_type(memory) for memory in results],
        [emit_size(n, frame.symbols) for n in dispatch.workload],
        [*tensors, *constants.words(dispatch)],
        [dim for tensor in tensors for dim in dynamic_dims(tensor)],
        [dim for memory in results for dim in frame.dynamic_dims(memory)],
        entry_points=executable.entry_points,
        tied_operands=ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IndexType.get(), t) for t in ties]),
    )
    frame.values.update(zip(results, values, strict=True))
