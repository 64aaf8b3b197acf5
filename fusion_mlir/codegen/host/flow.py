"""Functions at IREE's `flow` stage, for portable kernels and for IREE's own tools.

There each buffer is a tensor, and IREE places the temporaries. An update in place ties its result
to its operand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import attrs
from iree.compiler import ir
from iree.compiler.dialects import arith, cf, func, scf

from fusion_mlir.codegen.control.placement import HostControl, leaves
from fusion_mlir.codegen.host.builders import (
    bits_type,
    clamped_index,
    create,
    dynamic_dims,
    emit_size,
    flat_type,
    is_below,
    opaque,
)
from fusion_mlir.codegen.host.entry import EntryArguments
from fusion_mlir.codegen.host.frames import Frame
from fusion_mlir.codegen.host.launches import Dispatch, LaunchConstants
from fusion_mlir.dialect import encoding
from fusion_mlir.ir.values import BIND_SIZE, WHILE
from fusion_mlir.kernels.terms import MemRef
from fusion_mlir.passes.buffers import scratch
from fusion_mlir.passes.buffers.steps import BufferizedFunction, RoutineCall
from fusion_mlir.runtime.signatures import Signature

# Stands for the length of the scratch memory on a CPU, which the runtime makes large enough.
_UNBOUNDED = 1 << 48


@attrs.frozen
class PortableCall:
    """The launches of a portable kernel. Each emits itself, given the routine's own frame."""

    call: RoutineCall
    launches: Sequence[Callable[[Frame], None]]


FlowStep: TypeAlias = Dispatch | PortableCall | HostControl[Dispatch | PortableCall]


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
        _FlowEmitter(function, frame, None).emit(steps, frame)
        func.ReturnOp([values[memory] for memory in returned])


def emit_entry_body(
    function: BufferizedFunction, steps: Sequence[FlowStep], arguments: EntryArguments
) -> ir.Block | None:
    """Binds the inputs, results and temporaries to the caller's memory, so IREE allocates none.

    It gives the block in which the function goes on, if that is another.
    """
    frame = Frame(arguments.symbols, dict(arguments.scalars))
    buffers = {
        memory: arguments.buffer(place, emit_size(scratch.nbytes(memory), frame.symbols))
        for memory, place in arguments.places.items()
    }
    for memory in (*function.parameters, *function.weights, *filter(None, [arguments.mailbox])):
        type_ = frame.tensor_type(memory)
        groups = [buffers[memory]], frame.dynamic_dims(memory), arguments.wait, list[ir.Value]()
        [frame.values[memory]] = create(
            "hal.tensor.import", [type_], *groups, target_encoding=ir.TypeAttr.get(type_)
        )
    temporaries = arguments.buffer(arguments.scratch, emit_size(_UNBOUNDED, {}))
    _FlowEmitter(function, frame, arguments).emit(steps, frame)
    stored = [_stored(frame.values[m], buffers[m], arguments.wait) for m in function.results]
    results = [*stored, *(frame.values[memory] for memory in function.written)]
    # IREE cannot size the temporaries of a loop ahead, so it allocates those itself.
    if not any(isinstance(step, HostControl) for step in steps):
        results = [
            create("hal.tensor.transients", [x.type], [x, *dynamic_dims(x), temporaries])[0]
            for x in results
        ]
    create("hal.tensor.barrier", [each.type for each in results], [*results, arguments.signal])
    return _next_block() if function.has_control and arguments.address_space is not None else None


def _next_block() -> ir.Block:
    """After a load, IREE may move commands past the wait for them, but not into another block."""
    blocks = ir.InsertionPoint.current.block.region.blocks
    following, unreached = blocks.append(), blocks.append()
    zero = opaque(ir.IntegerType.get_signless(32), 0)
    always = arith.cmpi(arith.CmpIPredicate.eq, zero, arith.constant(zero.type, 0))
    cf.cond_br(always, [], [], following, unreached)
    with ir.InsertionPoint(unreached):
        create("util.return", [])
    return following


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


class _FlowEmitter:
    """Loops and branches are those of `scf`, and carry the tensors that their bodies update."""

    def __init__(
        self, function: BufferizedFunction, frame: Frame, arguments: EntryArguments | None
    ) -> None:
        self._inputs, self._arguments = function.written, arguments
        self._has_control = function.has_control
        self._scalars = {memory: frame.values[memory] for memory in function.scalars.values()}

    def emit(self, steps: Sequence[FlowStep], frame: Frame) -> None:
        # IREE would fold a constant into the kernel, where this zero must stay unknown.
        zero = lambda: opaque(ir.IntegerType.get_signless(32), 0)  # noqa: E731
        constants = LaunchConstants(frame.symbols, self._scalars, zero)
        for step in steps:
            if isinstance(step, Dispatch):
                with encoding.location(step.location):
                    _dispatch(step, frame, constants, self._inputs, is_unique=self._has_control)
            elif isinstance(step, PortableCall):
                _portable(step, frame)
            else:
                self._control(step, frame)

    def _control(self, step: HostControl[Dispatch | PortableCall], frame: Frame) -> None:
        updated = dict.fromkeys(m for leaf in leaves([step]) for m in self._updated(leaf))
        carried, index = [memory for memory in updated if memory in frame.values], step.index
        initial = [frame.values[memory] for memory in carried]
        types = [value.type for value in initial]

        def inner(values: Sequence[ir.Value], counter: ir.Value | None = None) -> Frame:
            own = Frame(dict(frame.symbols), dict(frame.values), dict(frame.indices))
            own.values.update(zip(carried, _with_shapes(carried, values, frame), strict=True))
            if index is not None and counter is not None:
                own.symbols[index.name], own.indices[index.name] = counter, index
            return own

        def run(body: Sequence[FlowStep], own: Frame) -> list[ir.Value]:
            self.emit(body, own)
            return [own.values[memory] for memory in carried]

        if index is None:
            op = scf.IfOp(_holds(step, frame), types, has_else=True)
            for block, body in zip((op.then_block, op.else_block), step.bodies, strict=True):
                with ir.InsertionPoint(block):
                    scf.yield_(run(body, inner(initial)))
            results = list(op.results)
        elif step.name == BIND_SIZE:
            size = clamped_index(_decider(step, frame), index.count, frame.symbols)
            results = run(step.bodies[0], inner(initial, size))
        else:
            types.insert(0, ir.IndexType.get())
            loop = scf.WhileOp(types, [emit_size(0, {}), *initial])
            with ir.InsertionPoint(block := loop.before.blocks.append(*types)):
                counter, *values = block.arguments
                tests = [is_below(counter, index.count, frame.symbols)]
                tests += [_holds(step, inner(values))] if step.name == WHILE else []
                tests += [self._arguments.is_not_interrupted()] if self._arguments else []
                scf.condition(functools.reduce(arith.andi, tests), list(block.arguments))
            with ir.InsertionPoint(block := loop.after.blocks.append(*types)):
                counter, *values = block.arguments
                finals = run(step.bodies[0], inner(values, counter))
                scf.yield_([arith.addi(counter, emit_size(1, {})), *finals])
            results = list(loop.results)[1:]
        frame.values.update(zip(carried, _with_shapes(carried, results, frame), strict=True))

    def _updated(self, step: Dispatch | PortableCall) -> list[MemRef]:
        if isinstance(step, PortableCall):
            return step.call.writes
        return [*step.accesses.writes, *(each for each in step.bound if each in self._inputs)]


def _with_shapes(
    memories: Sequence[MemRef], values: Sequence[ir.Value], frame: Frame
) -> Iterator[ir.Value]:
    """IREE loses track of a symbolic length where a tensor enters or leaves a region."""
    for memory, value in zip(memories, values, strict=True):
        dims = frame.dynamic_dims(memory)
        yield create("flow.tensor.tie_shape", [value.type], [value, *dims])[0] if dims else value


def _decider(step: HostControl[Dispatch | PortableCall], frame: Frame) -> ir.Value:
    assert isinstance(step.decider, MemRef)
    tensor = frame.values[step.decider]
    element = ir.RankedTensorType(tensor.type).element_type
    return create("flow.tensor.load", [element], [tensor], [], [emit_size(0, {})])[0]


def _holds(step: HostControl[Dispatch | PortableCall], frame: Frame) -> ir.Value:
    flag = _decider(step, frame)
    return arith.cmpi(arith.CmpIPredicate.ne, flag, arith.constant(flag.type, 0))


def _portable(step: PortableCall, frame: Frame) -> None:
    routine, arguments = step.call.routine, step.call.arguments
    operands = {each: frame.values[arguments[each]] for each in routine.operands}
    own = attrs.evolve(frame, values=operands)
    with encoding.location(step.call.location):
        for launch in step.launches:
            launch(own)
    frame.values.update({arguments[each]: own.values[each] for each in routine.results})


def _dispatch(
    dispatch: Dispatch,
    frame: Frame,
    constants: LaunchConstants,
    inputs: Sequence[MemRef],
    *,
    is_unique: bool,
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
    workload = [emit_size(n, frame.symbols) for n in dispatch.workload]
    if is_unique and executable.fresh:
        # IREE would merge equal dispatches, and a nest that updates both results would get one.
        workload[0] = arith.addi(workload[0], opaque(ir.IndexType.get(), 0))
    values = create(
        "flow.dispatch",
        [frame.tensor_type(memory) for memory in results],
        workload,
        [*tensors, *constants.words(dispatch)],
        [dim for tensor in tensors for dim in dynamic_dims(tensor)],
        [dim for memory in results for dim in frame.dynamic_dims(memory)],
        entry_points=executable.entry_points,
        tied_operands=ir.ArrayAttr.get([ir.IntegerAttr.get(ir.IndexType.get(), t) for t in ties]),
    )
    frame.values.update(zip(results, values, strict=True))
