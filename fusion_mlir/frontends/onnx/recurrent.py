"""Recurrent layers, unrolled over a length that is known at compile time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from fusion_mlir.frontends.numpy import joining, products
from fusion_mlir.frontends.onnx import sequences, shapes
from fusion_mlir.frontends.onnx.table import meaning, one_of, operator
from fusion_mlir.ir import build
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
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@attrs.frozen
class _Direction:
    """What the cells of one direction share."""

    number: int
    recurrence: Value
    bias: Value
    activations: Sequence[Activation]


# From the projected input and the state, whose first part is the output, to the next state.
Cell: TypeAlias = Callable[[_Direction, Value, Sequence[Value]], Sequence[Value]]


def _row(x: Value, number: int) -> Value:
    return build.narrow(x, 0, number, 1).reshape(x.shape[1:])


def _gates(x: Value, count: int) -> list[Value]:
    return shapes.pieces(x, x.ndim - 1, [x.shape[-1] // count] * count)


def _unrolled(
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
    x, backwards = swap_dims(x, 0, int(layout)), meaning("direction", direction, _BACKWARDS)
    count, width, hidden = len(backwards), weights.shape[1], recurrences.shape[2]
    one_of("hidden_size", hidden_size or hidden, hidden)
    biases = build.full((count, 2 * width), 0, x.dtype) if biases is None else biases
    zeros = build.full((count, x.shape[1], hidden), 0, x.dtype)
    starts = [zeros if y is None else swap_dims(y, 0, int(layout)) for y in initial]
    functions = [meaning("an activation", name, _ACTIVATIONS) for name in activations]
    each = len(functions) // count
    outputs, finals = [], []
    for n, backward in enumerate(backwards):
        input_bias, bias = _gates(_row(biases, n), 2)
        shared = _Direction(
            n, _row(recurrences, n).permute((1, 0)), bias, functions[n * each :][:each]
        )
        projected = products.matmul(x, _row(weights, n).permute((1, 0))) + input_bias
        state, steps = [_row(build.conform(y, zeros.shape), n) for y in starts], {}
        for time in range(sequences.unrolled(x.shape[0]))[:: -1 if backward else 1]:
            following = list(cell(shared, _row(projected, time), state))
            steps[time] = following[0]
            if lengths is not None:
                live = common.along(lengths, 0, 2) > time
                steps[time] = build.select(live, steps[time], 0)
                following = [
                    build.select(live, *pair) for pair in zip(following, state, strict=True)
                ]
            state = following
        outputs.append(joining.stack([steps[time] for time in sorted(steps)]))
        finals.append(state)
    y = joining.stack(outputs, 1)
    states = (joining.stack(list(parts), int(layout)) for parts in zip(*finals, strict=True))
    return y.permute((2, 0, 1, 3)) if layout else y, *states


def _defaults(direction: str, *names: str) -> Sequence[str]:
    return names * len(meaning("direction", direction, _BACKWARDS))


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
    def cell(shared: _Direction, projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        total = projected + build.matmul(state[0], shared.recurrence) + shared.bias
        return [shared.activations[0](total)]

    return _unrolled(cell, (x, w, r, b, lengths), [h], activations, direction, layout, hidden_size)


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
    def cell(shared: _Direction, projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        [old], (gate, squash) = state, shared.activations
        new, carried = (
            _gates(projected, 3),
            _gates(build.matmul(old, shared.recurrence) + shared.bias, 3),
        )
        update, reset = gate(new[0] + carried[0]), gate(new[1] + carried[1])
        if linear_before_reset:
            memory = reset * carried[2]
        else:
            memory = build.matmul(reset * old, _gates(shared.recurrence, 3)[2])
            memory = memory + _gates(shared.bias, 3)[2]
        return [(1 - update) * squash(new[2] + memory) + update * old]

    names = activations or _defaults(direction, "Sigmoid", "Tanh")
    return _unrolled(cell, (x, w, r, b, lengths), [h], names, direction, layout, hidden_size)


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
    def cell(shared: _Direction, projected: Value, state: Sequence[Value]) -> Sequence[Value]:
        (hidden, memory), (gate, squash, emit) = state, shared.activations
        totals = _gates(projected + build.matmul(hidden, shared.recurrence) + shared.bias, 4)

        def opened(number: int, seen: Value) -> Value:
            if peepholes is None:
                return gate(totals[number])
            return gate(totals[number] + _gates(_row(peepholes, shared.number), 3)[number] * seen)

        memory = opened(2, memory) * memory + opened(0, memory) * squash(totals[3])
        return opened(1, memory) * emit(memory), memory

    names = activations or _defaults(direction, "Sigmoid", "Tanh", "Tanh")
    return _unrolled(cell, (x, w, r, b, lengths), [h, c], names, direction, layout, hidden_size)
