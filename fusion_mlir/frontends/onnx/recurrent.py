"""Recurrent layers: a loop over the sequence for each direction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from fusion_mlir.frontends.numpy import joining
from fusion_mlir.frontends.onnx import shapes
from fusion_mlir.frontends.onnx.loops import row, with_row
from fusion_mlir.frontends.onnx.table import choose, one_of, operator
from fusion_mlir.ir import build, control
from fusion_mlir.ir.sizes import Size
from fusion_mlir.ir.values import Value, elementwise
from fusion_mlir.ops import checks, common
from fusion_mlir.ops.activations import relu, sigmoid
from fusion_mlir.ops.movement import swap_dims

Activation: TypeAlias = Callable[[Value], Value]

_ACTIVATIONS: dict[str, Activation] = {
    "Relu": relu,
    "Sigmoid": sigmoid,
    "Tanh": functools.partial(elementwise, "tanh"),
}
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@attrs.frozen
class _DirectionParams:
    """The weights and activations of one direction."""

    number: int
    recurrence: Value
    bias: Value
    activations: Sequence[Activation]


# From the projected input and the state, whose first part is the output, to the next state.
Cell: TypeAlias = Callable[[_DirectionParams, Value, Sequence[Value]], Sequence[Value]]


def _gates(x: Value, count: int) -> list[Value]:
    return shapes.split_into(x, x.ndim - 1, [x.shape[-1] // count] * count)


def _recur(
    cell: Cell,
    inputs: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    activations: Sequence[str],
    direction: str,
    layout: bool,
    hidden_size: int | None,
) -> tuple[Value, ...]:
    x, weights, recurrences, biases, lengths = inputs
    checks.rank(x, 3, "X")
    x, backwards = swap_dims(x, 0, int(layout)), choose("direction", direction, _IS_REVERSED)
    count, width, hidden = len(backwards), weights.shape[1], recurrences.shape[2]
    one_of("hidden_size", hidden_size or hidden, hidden)
    biases = build.full((count, 2 * width), 0, x.dtype) if biases is None else biases
    zeros = build.full((count, x.shape[1], hidden), 0, x.dtype)
    starts = [zeros if y is None else swap_dims(y, 0, int(layout)) for y in initial]
    functions = [choose("an activation", name, _ACTIVATIONS) for name in activations]
    per_direction = len(functions) // count
    length, outputs, finals = x.shape[0], [], []

    def run(n: int, backward: bool) -> tuple[Value, ...]:
        input_bias, bias = _gates(row(biases, n), 2)
        recurrence = row(recurrences, n).permute((1, 0))
        params = _DirectionParams(
            n, recurrence, bias, functions[n * per_direction :][:per_direction]
        )
        # One product serves all steps.
        rows = x.reshape((length * x.shape[1], x.shape[2]))
        projected = build.matmul(rows, row(weights, n).permute((1, 0))) + input_bias
        projected = projected.reshape((*x.shape[:2], width))

        def step(index: Size, y: Value, *state: Value) -> list[Value]:
            time = length - 1 - index if backward else index
            following = cell(params, row(projected, time), state)
            if lengths is None:
                return [with_row(y, time, following[0]), *following]
            is_inside = common.along(lengths, 0, 2) > time
            pairs = zip(following, state, strict=True)
            output = with_row(y, time, build.select(is_inside, following[0], 0))
            return [output, *(build.select(is_inside, *pair) for pair in pairs)]

        empty = build.full((length, *zeros.shape[1:]), 0, x.dtype)
        first = [row(build.conform(y, zeros.shape), n) for y in starts]
        return control.for_loop(length, [empty, *first], step)

    for n, backward in enumerate(backwards):
        output, *state = run(n, backward)
        outputs.append(output)
        finals.append(state)
    y = joining.stack(outputs, 1)
    states = (joining.stack(list(parts), int(layout)) for parts in zip(*finals, strict=True))
    return y.permute((2, 0, 1, 3)) if layout else y, *states


def _default_activations(direction: str, *names: str) -> Sequence[str]:
    return names * len(choose("direction", direction, _IS_REVERSED))


@operator("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    direction: str,
    activations: Sequence[str],
    layout: bool = False,
    hidden_size: int | None = None,
) -> tuple[Value, ...]:
    def cell(params: _DirectionParams, projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        total = projected + build.matmul(state[0], params.recurrence) + params.bias
        return [params.activations[0](total)]

    return _recur(cell, (x, w, r, b, lengths), [h], activations, direction, layout, hidden_size)


@operator("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    direction: str,
    linear_before_reset: bool,
    activations: Sequence[str] = (),
    layout: bool = False,
    hidden_size: int | None = None,
) -> tuple[Value, ...]:
    def cell(params: _DirectionParams, projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        [hidden], (gate, activation) = state, params.activations
        from_input, recurrent = (
            _gates(projected, 3),
            _gates(build.matmul(hidden, params.recurrence) + params.bias, 3),
        )
        update, reset = gate(from_input[0] + recurrent[0]), gate(from_input[1] + recurrent[1])
        if linear_before_reset:
            memory = reset * recurrent[2]
        else:
            memory = build.matmul(reset * hidden, _gates(params.recurrence, 3)[2])
            memory = memory + _gates(params.bias, 3)[2]
        return [(1 - update) * activation(from_input[2] + memory) + update * hidden]

    names = activations or _default_activations(direction, "Sigmoid", "Tanh")
    return _recur(cell, (x, w, r, b, lengths), [h], names, direction, layout, hidden_size)


@operator("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str,
    activations: Sequence[str] = (),
    layout: bool = False,
    hidden_size: int | None = None,
) -> tuple[Value, ...]:
    def cell(params: _DirectionParams, projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        (hidden, memory), (gate, activation, output_activation) = state, params.activations
        totals = _gates(projected + build.matmul(hidden, params.recurrence) + params.bias, 4)

        def gate_value(number: int, cell_state: Value) -> Value:
            if peepholes is None:
                return gate(totals[number])
            return gate(
                totals[number] + _gates(row(peepholes, params.number), 3)[number] * cell_state
            )

        memory = gate_value(2, memory) * memory + gate_value(0, memory) * activation(totals[3])
        return gate_value(1, memory) * output_activation(memory), memory

    names = activations or _default_activations(direction, "Sigmoid", "Tanh", "Tanh")
    return _recur(cell, (x, w, r, b, lengths), [h, c], names, direction, layout, hidden_size)
