"""Brings the checks in loops and branches out to the function, where each gets a status bit.

A loop or a branch carries the number of the first check in it that failed, or 0. A failure ends
the loops around it, and skips whatever could then run for ever or write to an input.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs

from fusion_mlir.ir import build, checks, control, dtypes, guards, sizes
from fusion_mlir.ir.graph import Graph
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.values import FOR, IF, WHILE, Operation, Value, constant, next_serial


def with_error_codes(graph: Graph) -> Graph:
    """The graph with a `check` after each loop or branch for each one in it, in the same order.

    Those inside stay, as marks for `narrow-writes`.
    """
    if not control.has_control(graph) or not any(map(checks.is_checked, graph.walk())):
        return graph
    block = _Block(itertools.count(1), has_writes=bool(graph.writes), is_function=True)
    with guards.assuming():
        return graph.clone(block.rewrite).extended(block.marks)


def _zero() -> Value:
    return constant(0, dtypes.INT32)


@attrs.define
class _Block:
    """One function or region, while it is recorded again."""

    numbers: itertools.count[int]
    has_writes: bool
    is_function: bool = False
    code: Value | None = None  # None until something may have failed.
    # Whether the code is not 0. A loop tests this, so that the code is computed only at its end.
    failed: Value | None = None
    marks: list[Value] = attrs.Factory(list)

    def rewrite(self, op: Operation, inputs: tuple[Value, ...]) -> Sequence[Value]:
        with AtLocation(op.location):
            if op.is_control:
                return self._control(op, inputs)
            if not checks.is_checked(op):
                return op.with_inputs(inputs).outputs
            number = constant(next(self.numbers), dtypes.INT32)
            self._note(checks.failure(op.with_inputs(inputs)), number)
            if self.is_function:
                return op.with_inputs(inputs).outputs
            return checks.with_explicit_check(op, inputs).outputs

    def _note(self, fails: Value, code: Value) -> None:
        code = build.select(fails, code, 0)
        if self.code is not None and self.failed is not None:
            code, fails = build.select(self.failed, self.code, code), self.failed | fails
        self.code, self.failed = code, fails

    def _control(self, op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
        inner, count = checks.checks_in(op), len(op.result_types)
        first = next(self.numbers)
        self.numbers = itertools.count(first + len(inner))
        may_not_end = op.name == WHILE or any(x.name == WHILE for r in op.regions for x in r.walk())
        passed = None if self.failed is None else ~self.failed

        def run(*carried: Value) -> Sequence[Value]:
            operands = [*carried[:count], *inputs[count:]]
            if op.name == WHILE and passed is not None:
                operands[0] = operands[0] & passed
            if inner:
                return _with_code(op, operands, first, self.has_writes)
            return op.with_inputs(tuple(operands)).outputs

        if passed is None or op.name == WHILE or not (self.has_writes or may_not_end):
            results = run(*inputs)
        else:
            initial = [*inputs[:count], *([_zero()] if inner else [])]
            arms = [control.trace_arm(initial, run), control.trace_arm(initial, lambda *x: x)]
            results = control.close(IF, initial, arms, selector=passed, location=op.location)
        if inner:
            self._note((code := results[count]).differs(0), code)
            if not self.is_function:
                self.marks.append(build.check(code, code.equals(0), "ValueError", ""))
            for number, each in enumerate(inner if self.is_function else (), first):
                self.marks.append(_reported(each, code, number))
        return results[:count]


def _reported(op: Operation, code: Value, number: int) -> Value:
    reported = build.check(code.reshape([1]), code.differs(number), *checks.error_of(op))
    assert reported.defining_op is not None
    return attrs.evolve(reported.defining_op, location=op.location).outputs[0]


def _with_code(
    op: Operation, inputs: Sequence[Value], first: int, has_writes: bool
) -> Sequence[Value]:
    """The results of the operation, and then its error code."""
    count, index = len(op.result_types), op.index
    # The steps of a parallel loop each have a code of their own, and all run.
    is_parallel = "parallel" in op.attributes and not has_writes
    name = WHILE if op.name == FOR and not is_parallel else op.name
    flags = [constant(True, dtypes.BOOL)] * (name != op.name)
    shape = [sizes.maximum(index.count, 1)] if is_parallel and index else []
    initial = [*flags, *inputs[:count], _zero().broadcast_to(shape)]
    arms = []
    for region in op.regions:
        start, parameters = next_serial(), [Value(value.spec) for value in initial]
        block = _Block(itertools.count(first), has_writes)
        mapping = region.inline([*parameters[len(flags) : -1], *inputs[count:]], block.rewrite)
        first, code = next(block.numbers), _zero() if block.code is None else block.code
        finals = [*flags, *(mapping[value] for value in region.returned)]
        if name == WHILE and block.failed is not None:
            finals[0] = ~block.failed if flags else finals[0] & ~block.failed
        if is_parallel and index:
            code = build.update_slice(parameters[-1], code.reshape([1]), [index.expr])
        effects = [*mapping.values(), *block.marks]
        arms.append(control.Arm(start, parameters, [*finals, code], effects))
    selector = None if control.selector(op) is None else inputs[count]
    *results, code = control.close(
        name, initial, arms, index=index, selector=selector, location=op.location,
        parallel=is_parallel,
    )  # fmt: skip
    if is_parallel:
        earliest = build.reduce(code.differs(0), [0], "argmax")
        code = build.gather(code, earliest, 0, checked=False).reshape(())
    return [*results[len(flags) :], code]
