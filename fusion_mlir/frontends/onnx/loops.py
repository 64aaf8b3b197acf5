"""Loop and Scan. A Loop is unrolled only if its steps cannot share one body."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from fusion_mlir.errors import ArgumentError, DTypeError, FusionError, ShapeError
from fusion_mlir.frontends.numpy import joining
from fusion_mlir.frontends.numpy.shapes import moveaxis
from fusion_mlir.frontends.onnx import known, sequences, shapes, subgraphs
from fusion_mlir.frontends.onnx.subgraphs import Recorded, Subgraph
from fusion_mlir.frontends.onnx.table import one_of, operator
from fusion_mlir.ir import build, control, data_sizes, dtypes, guards, sizes
from fusion_mlir.ir.control import ENDLESS
from fusion_mlir.ir.graph import toposort
from fusion_mlir.ir.locations import AtLocation
from fusion_mlir.ir.shape_rules import replace
from fusion_mlir.ir.sizes import LoopIndex, Size
from fusion_mlir.ir.values import FOR, WHILE, Value, constant
from fusion_mlir.ops import checks
from fusion_mlir.ops.common import reverse_axis

# A loop that may end early allocates its scan outputs for a trip count of up to this many steps.
_MAX_RESERVED_STEPS = 1024


def row(x: Value, position: Size) -> Value:
    return build.narrow(x, 0, position, 1).reshape(x.shape[1:])


def with_row(x: Value, position: Size, value: Value) -> Value:
    return build.update_slice(x, value.reshape((1, *value.shape)), (position, *[0] * value.ndim))


def _check_outputs(body: Subgraph, least: int) -> None:
    if body.output_count < least:
        raise ArgumentError(f"its subgraph gives {body.output_count} outputs, and needs {least}")


def _is_true(flag: Value) -> bool:
    return (array := known.constant_value(flag)) is not None and bool(array.all())


def _flag(x: Value) -> Value:
    one_of("the dtype of the condition", x.dtype, dtypes.BOOL)
    return known.scalar(x, "the condition")


class _Step(NamedTuple):
    """The body of a loop, recorded once."""

    recorded: Recorded
    state: list[Value]  # What stood for the carried values.
    outputs: Sequence[Value]  # Their next values, and then the step's part of each scan output.

    @property
    def keeps_shapes(self) -> bool:
        own = {binding.index for binding in self.recorded.scope.bindings}
        parts = (size for x in self.outputs[len(self.state) :] for size in x.shape)
        pairs = zip(self.state, self.outputs, strict=False)
        return all(a.shape == b.shape for a, b in pairs) and own.isdisjoint(
            sizes.symbols_of(*parts)
        )


def _close(
    step: _Step,
    initial: Sequence[Value],
    index: LoopIndex,
    rows: tuple[Size, Size],
    name: str = FOR,
) -> tuple[Value, ...]:
    """The loop's results. `rows` is the length of each scan output, and where this step writes."""
    state, parts = step.outputs[: len(initial)], step.outputs[len(initial) :]
    local = {index, *(binding.index for binding in step.recorded.scope.bindings)}
    if any(local & sizes.symbols_of(*part.shape) for part in parts):
        raise ShapeError("the shape of a scan output may change from step to step")
    finals = []
    with step.recorded.resumed():
        for final, first in zip(state, initial, strict=True):
            if final.dtype != first.dtype:
                raise DTypeError(f"a carried value changes from {first.dtype} to {final.dtype}")
            finals.append(_conformed(final, first))
    empty = [build.full((rows[0], *part.shape), 0, part.dtype) for part in parts]
    stacks = [Value(each.spec) for each in empty]
    finals += [with_row(stack, rows[1], part) for stack, part in zip(stacks, parts, strict=True)]
    arm = step.recorded.arm([*step.state, *stacks], finals)
    return control.close(name, [*initial, *empty], [arm], index=index) if finals else ()


def _conformed(final: Value, first: Value) -> Value:
    pairs = zip(final.shape, first.shape, strict=False)
    if final.ndim != first.ndim or any(
        guards.Guard(a, "==", b).verdict() is False for a, b in pairs
    ):
        raise ShapeError(f"a carried value changes from {first.spec} to {final.spec}")
    return build.conform(final, first.shape)


class _Loop:
    def __init__(
        self, limit: Value | None, condition: Value, initial: Sequence[Any], body: Subgraph
    ) -> None:
        self._condition = _flag(condition)
        self._initial, self._body = initial, body
        self._limit = None if limit is None else known.scalar(limit, "the trip count")
        count: Size = ENDLESS
        if self._limit is not None:
            one_of("the dtype of the trip count", self._limit.dtype, dtypes.INT64)
            if known.constant_value(self._limit) is not None:
                count, self._limit = known.size(self._limit, "the trip count"), None
        self._index = control.new_index(min(count, ENDLESS) if isinstance(count, int) else count)

    def record_step(self) -> _Step:
        """With the iteration number as a size, so that `x[i]` needs no check, where that is sound.

        What a size must satisfy is required of every step up to the trip count. That is too much to
        ask if the loop may end sooner, or if a branch protects the operation.
        """
        if not all(isinstance(each, Value) for each in self._initial):
            raise DTypeError("it carries something other than a tensor")
        try:
            step = self._record(index_is_size=True)
            needed, inner = step.recorded.guards, toposort(step.recorded.outputs)[0]
            has_branches = any(x.is_control and x.serial > step.recorded.start for x in inner)
            if not needed or (
                self._is_counted(step)
                and not has_branches
                and all(guard.verdict() is None for guard in needed)
            ):
                return step
        except FusionError:
            pass
        return self._record(index_is_size=False)

    def _record(self, *, index_is_size: bool) -> _Step:
        def inputs() -> list[Value]:
            number = constant(self._index.expr, dtypes.INT64)
            running = constant(True, dtypes.BOOL)
            return [number if index_is_size else known.hidden(number), running, *state]

        state = [Value(value.spec) for value in self._initial]
        recorded = subgraphs.record(self._body, inputs)
        return _Step(recorded, state, recorded.outputs[1:])

    def _is_counted(self, step: _Step) -> bool:
        flags = self._condition, step.recorded.outputs[0]
        return self._limit is None and self._index.count != ENDLESS and all(map(_is_true, flags))

    def close(self, step: _Step) -> tuple[Value, ...]:
        index, count = self._index, len(self._initial)
        rows = sizes.maximum(index.count, 0)
        if self._is_counted(step):
            return _close(step, self._initial, index, (rows, index.expr))
        # Two more values are carried: whether to go on, and how many steps have run.
        go, again = self._condition, _flag(step.recorded.outputs[0])
        zero, done = constant(0, dtypes.INT64), constant(index.expr + 1, dtypes.INT64)
        if self._limit is not None:
            go, again = go & (self._limit > 0), again & (done < self._limit)
        state = [Value(go.spec), Value(zero.spec), *step.state]
        step = _Step(step.recorded, state, [again, done, *step.outputs])
        is_open = len(step.outputs) > len(state) and sizes.is_less(_MAX_RESERVED_STEPS, rows)
        rows = data_sizes.new_capacity() if is_open else rows
        # Steps beyond a capacity share a spare row, and the call then starts again with more.
        places = (rows + 1, sizes.minimum(index.expr, rows)) if is_open else (rows, index.expr)
        _, steps, *results = _close(step, [go, zero, *self._initial], index, places, WHILE)
        if stacks := results[count:]:
            length = data_sizes.bind(data_sizes.within(steps, rows) if is_open else steps, rows)
            results[count:] = [build.narrow(stack, 0, 0, length) for stack in stacks]
        return tuple(results)


@operator("Loop")
def loop(
    limit: Value | None = None, condition: Value | None = None, *initial: Any, body: Subgraph
) -> tuple[Any, ...]:
    """As in ONNX Runtime, the body's condition counts even if the node gives no first one.

    The standard ignores it then, but that is how ONNX Script writes a `for` with a `break`.
    """
    if limit is None and condition is None:
        raise ArgumentError("it has neither a trip count nor a condition, and never ends")
    condition = constant(True, dtypes.BOOL) if condition is None else condition
    _check_outputs(body, 1 + len(initial))
    if body.appended:
        with contextlib.suppress(FusionError):
            return _appending(limit, condition, initial, body)
    rolled = _Loop(limit, condition, initial, body)
    try:
        step = rolled.record_step()
        if not step.keeps_shapes:  # Unless it can be unrolled, each call checks that they are kept.
            with contextlib.suppress(known.NotConstantError):
                return _unrolled(limit, condition, initial, body)
        with AtLocation(body.location):
            return rolled.close(step)
    except FusionError as error:
        cause = subgraphs.first_line(error)
    try:
        return _unrolled(limit, condition, initial, body)
    except known.NotConstantError as error:
        role = f"its steps cannot share one body ({cause}), so {error.role}"
        raise known.NotConstantError(role, error.value) from None


def _appending(
    limit: Value | None, condition: Value, initial: Sequence[Any], body: Subgraph
) -> tuple[Value, ...]:
    """Makes a scan output of what each step appends to a carried value, as Mask R-CNN's does."""
    axes = {n: checks.axis(initial[n], axis) for n, axis in body.appended.items()}
    others = [n for n in range(body.output_count - 1) if n not in axes]

    def record(number: Value, running: Value, *carried: Value) -> list[Value]:
        state = dict(zip(others, carried, strict=False))
        with AtLocation(body.location):
            for n, axis in axes.items():
                state[n] = build.full(replace(initial[n].shape, axis, 0), 0, initial[n].dtype)
        again, *results = body.record(number, running, *(state[n] for n in sorted(state)))
        with AtLocation(body.location):
            for n, axis in axes.items():
                checks.same_dtype(initial[n], results[n])
                shape = replace(initial[n].shape, axis, results[n].shape[axis])
                results[n] = build.conform(results[n], shape)
        return [again, *(results[n] for n in (*others, *axes))]

    kept = [x for n, x in enumerate(initial) if n not in axes]
    rolled = _Loop(limit, condition, kept, attrs.evolve(body, record=record))
    if not (step := rolled.record_step()).keeps_shapes:
        raise ShapeError("a shape changes from step to step")
    with AtLocation(body.location):
        results = dict(zip((*others, *axes), rolled.close(step), strict=True))
        for n, axis in axes.items():
            parts = moveaxis(results[n], 0, axis)
            shape = replace(initial[n].shape, axis, parts.shape[axis] * parts.shape[axis + 1])
            results[n] = shapes.concat(initial[n], parts.reshape(shape), axis=axis)
    return tuple(results[n] for n in sorted(results))


def _unrolled(
    limit: Value | None, condition: Value, initial: Sequence[Any], body: Subgraph
) -> tuple[Any, ...]:
    trip_count = math.inf if limit is None else known.number(limit, "the trip count")
    keep_going, state, steps = condition, list(initial), list[list[Value]]()
    while len(steps) < trip_count and known.number(keep_going, "the condition"):
        number = constant(sequences.unroll_count(len(steps)), dtypes.INT64)
        keep_going, *results = body.record(number, keep_going, *state)
        state = results[: len(state)]
        steps.append(results[len(state) :])
    if not steps and body.output_count > 1 + len(state):  # Only a step tells their types.
        parts = body.record(constant(0, dtypes.INT64), condition, *state)[1 + len(state) :]
        return *state, *(build.full((0, *x.shape), 0, x.dtype) for x in parts)
    return *state, *(joining.stack(list(parts)) for parts in zip(*steps, strict=True))


@operator("Scan")
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    def oriented(x: Value, direction: int) -> Value:
        return reverse_axis(x, 0) if one_of("a direction", direction, 0, 1) else x

    def with_options(tensors: Sequence[Value], *options: Sequence[int]) -> Iterator[Any]:
        return zip(tensors, *(given or [0] * len(tensors) for given in options), strict=True)

    carried = len(inputs) - one_of("num_scan_inputs", num_scan_inputs, *range(1, len(inputs) + 1))
    _check_outputs(body, carried)
    with AtLocation(body.location):
        given = with_options(inputs[carried:], scan_input_axes, scan_input_directions)
        scanned = [oriented(moveaxis(x, checks.axis(x, axis), 0), way) for x, axis, way in given]
        length = scanned[0].shape[0]
        scanned = [build.conform(x, (length, *x.shape[1:])) for x in scanned]
    index, state = control.new_index(length), [Value(x.spec) for x in inputs[:carried]]

    def step_inputs() -> list[Value]:
        with AtLocation(body.location):
            return [*state, *(row(x, index.expr) for x in scanned)]

    recorded = subgraphs.record(body, step_inputs)
    with AtLocation(body.location):
        step = _Step(recorded, state, recorded.outputs)
        results = _close(step, inputs[:carried], index, (length, index.expr))
        stacks = with_options(results[carried:], scan_output_axes, scan_output_directions)
        return *results[:carried], *(moveaxis(oriented(x, way), 0, axis) for x, axis, way in stacks)
