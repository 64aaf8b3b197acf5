"""Turns the final value of each written input into stores of just the elements that change.

Recording is functional: `x[i][j] = v` gives a new `x`, made of slice updates, scatters and selects
under views. Each link of that chain becomes one update of the input's own memory.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import attrs

from fusion_mlir.ir import checks
from fusion_mlir.ir.control import has_control
from fusion_mlir.ir.graph import Graph, ancestors
from fusion_mlir.ir.locations import AtLocation, Location
from fusion_mlir.ir.module import Module
from fusion_mlir.ir.updates import UPDATES, base_of, is_small_part, versions_of
from fusion_mlir.ir.values import CALL, Operation, Value
from fusion_mlir.passes.buffers.places import (
    Write,
    as_write,
    is_identity,
    marked,
    same_view,
    written,
)
from fusion_mlir.passes.rules.rewriter import keeping_guards
from fusion_mlir.targets import Options

# Each store is a kernel. Up to this many are worth it whatever the array's size; and up to this
# many if that is symbolic, and so may be large.
_FEW_STORES, _FEW_SYMBOLIC_STORES = 2, 32


def narrow_writes(module: Module, options: Options) -> None:
    """Rewrites the final value of each written input as stores of only what the program writes.

    A store is masked by every check that precedes it, and by every later check that does not depend
    on a write, so a bad index leaves the input as it was wherever that is possible. The arrays that
    a loop or a branch carries are treated likewise, and are masked only if they are inputs.
    """
    for name, graph in module.items():
        # Text that has kernels says for itself what it stores.
        if (graph.writes or has_control(graph)) and all(op.name != CALL for op in graph.walk()):
            narrowing = _Narrowing(graph, options.guard_writes, callers=dict(graph.writes))
            module[name] = keeping_guards(graph, narrowing.run(is_region=False))


@attrs.define
class _Input:
    """A written input, partway through the program."""

    is_callers: bool  # Otherwise a loop carries it, and any element may be stored again.
    links_left: int
    has_few_links: bool
    stored: Value  # What its memory holds.
    current: Value  # What the program sees. It differs once a write has been left functional.
    unstored: Value | None = None  # A mask of where the two may differ.


class _Narrowing:
    def __init__(self, graph: Graph, guard_writes: bool, callers: Collection[str]) -> None:
        self._graph, self._guard_writes = graph, guard_writes and bool(callers)
        self._callers = callers
        self._inputs: dict[str, _Input] = {}
        self._owners: dict[Value, _Input] = {}
        self._passed: Value | None = None  # Whether all checks so far have passed.

    def _find_chains(self, is_region: bool) -> None:
        parameters = dict(self._graph.parameters)
        for name, final in self._graph.writes:
            parameter = parameters[name]
            chain = [] if is_region and not final.shape else versions_of(final, parameter) or []
            links = sum(v.defining_op is not None and v.defining_op.name in UPDATES for v in chain)
            few = _FEW_STORES if isinstance(parameter.size, int) else _FEW_SYMBOLIC_STORES
            state = self._inputs[name] = _Input(
                name in self._callers, links, is_region or links <= few, parameter, parameter
            )
            # Two inputs cannot share a chain, since each chain starts at its own input.
            self._owners.update(dict.fromkeys(chain, state))

    def run(self, *, is_region: bool) -> Graph:
        self._find_chains(is_region)
        graph, looks_ahead = self._graph, self._guard_writes and not is_region
        early = dict.fromkeys(checks.independent_checks(graph) if looks_ahead else ())
        # What those checks need keeps its operations, so that it precedes everything else.
        hoisted = set(ancestors(op.inputs[1] for op in early))
        for op in early:
            self._require(op)

        def rewrite(op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
            if op in hoisted:
                return op.outputs
            if op.is_control:
                return self._control(op, list(inputs))
            copy = op.with_inputs(inputs)
            if self._guard_writes and checks.is_checked(op) and op not in early:
                self._require(copy)
            state = self._owners.get(op.outputs[0]) if self._owners else None
            return copy.outputs if state is None else [self._link(state, copy)]

        graph = graph.clone(rewrite, graph.arguments)
        writes = tuple((name, self._commit(self._inputs[name], v)) for name, v in graph.writes)
        return attrs.evolve(graph, writes=writes).pruned()

    def _control(self, op: Operation, inputs: list[Value]) -> Sequence[Value]:
        """A loop or a branch gets the arrays that it carries with everything stored."""
        owned = {n: self._owners[v] for n, v in enumerate(op.outputs) if v in self._owners}
        for position, state in owned.items():
            if inputs[position] is state.current:
                inputs[position] = self._commit(state, state.current)
        regions = tuple(
            _Narrowing(
                region,
                self._guard_writes,
                [region.writes[n][0] for n, state in owned.items() if state.is_callers],
            ).run(is_region=True)
            for region in op.regions
        )
        results = attrs.evolve(op, inputs=tuple(inputs), regions=regions).outputs
        for position, state in owned.items():
            state.stored = state.current = results[position]
            state.unstored = None
        return results

    def _require(self, op: Operation) -> None:
        with AtLocation(op.location):
            passed = ~checks.failure(op)
            self._passed = passed if self._passed is None else self._passed & passed

    def _link(self, state: _Input, op: Operation) -> Value:
        """What stands for the result of one operation of an input's chain."""
        with AtLocation(op.location):
            if op.name not in UPDATES:
                [view] = op.outputs
                return state.current if is_identity(view, state.current) else view
            before, write = state.current, as_write(op, state.current)
            state.links_left -= 1
            if 0 in write.place.shape:
                return base_of(op)
            if state.unstored is None and _is_worth_a_kernel(write, state):
                passed = self._passed if state.is_callers else None
                state.stored = state.current = written(write, before, passed, in_place=True)
            else:
                state.current = written(write, before)
                state.unstored = marked(write, before, state.unstored)
            return same_view(base_of(op), before, state.current)

    def _commit(self, state: _Input, final: Value) -> Value:
        """The input's final value, with whatever was left functional stored in one kernel."""
        if final is state.stored or 0 in final.shape:
            return state.stored
        mask = state.unstored if final is state.current else None
        if not state.is_callers or (mask is None and self._passed is None):
            return final  # All of it is overwritten, so buffer assignment can place it.
        op = final.defining_op
        with AtLocation(op.location if op else Location("assignment")):
            stored = state.stored.reshape(final.shape)
            return written(Write(stored, final, mask), stored, self._passed, in_place=True)


def _is_worth_a_kernel(write: Write, state: _Input) -> bool:
    """Large writes fuse with each other instead, as the steps of a stencil do."""
    if state.links_left == 0:
        return True
    return is_small_part(write.place.size, state.current.size, any_whole=state.has_few_links)
