"""Makes a function write to copies of its inputs, and at its end store what has changed.

At the `flow` stage IREE may move a tensor that a loop or a branch carries to other memory. Later
writes would then miss the caller's buffer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from fusion_mlir.ir import dtypes, sizes
from fusion_mlir.ir.locations import Location
from fusion_mlir.ir.specs import TensorSpec
from fusion_mlir.ir.values import Value
from fusion_mlir.kernels import indices, terms
from fusion_mlir.kernels.kernel import Kernel, Store
from fusion_mlir.kernels.terms import MemRef, Term
from fusion_mlir.passes.buffers.steps import BufferizedFunction, Routine, RoutineCall, Stage, Step


def on_working_copies(function: BufferizedFunction) -> BufferizedFunction:
    written = [memory for memory in function.written if memory.size != 0]
    old, new = (
        {memory: attrs.evolve(memory, name=f"{memory.name}.{role}") for memory in written}
        for role in ("old", "new")
    )
    steps = [
        *(_copy(memory, old[memory], new[memory]) for memory in written),
        *_renamed(function.steps, new),
        *(_store_changes(memory, old[memory], new[memory]) for memory in written),
    ]
    return attrs.evolve(function, steps=steps)


def _renamed(steps: Sequence[Step], new: Mapping[MemRef, MemRef]) -> list[Step]:
    return [
        attrs.evolve(step, arguments={x: new.get(y, y) for x, y in step.arguments.items()})
        if isinstance(step, RoutineCall)
        else attrs.evolve(
            step,
            decider=step.decider and new.get(step.decider, step.decider),
            bodies=[_renamed(body, new) for body in step.bodies],
        )
        for step in steps
    ]


def _call(
    name: str, operands: Sequence[MemRef], results: Sequence[MemRef], kernel: Kernel
) -> RoutineCall:
    symbols = sorted(sizes.symbols_of(operands[0].size), key=lambda symbol: symbol.name)
    routine = Routine(name, operands, results, [Stage("map", [kernel])], symbols)
    copied = Value(TensorSpec((operands[0].size,), operands[0].dtype))
    return RoutineCall(routine, {x: x for x in (*operands, *results)}, Location(name), copied)


def _copy(source: MemRef, *targets: MemRef) -> RoutineCall:
    axes = indices.variables_for((source.size,) * (source.size != 1))
    element, *places = (terms.load(each, indices.position(axes)) for each in (source, *targets))
    stores = tuple(Store(place, element) for place in places)
    return _call("copy", [source], targets, Kernel(axes, (), stores))


def _store_changes(target: MemRef, old: MemRef, new: MemRef) -> RoutineCall:
    axes = indices.variables_for((target.size,) * (target.size != 1))
    place, before, after = (terms.load(x, indices.position(axes)) for x in (target, old, new))
    changed = terms.apply("ne", _bits(before), _bits(after), dtype=dtypes.BOOL)
    kernel = Kernel(axes, (), (Store(place, after, condition=changed),))
    return _call("store_changes", [target, old, new], [target], kernel)


def _bits(term: Term) -> Term:
    if term.dtype not in dtypes.FLOATS:
        return term
    return terms.apply("bitcast", term, dtype=dtypes.unsigned_like(term.dtype))
